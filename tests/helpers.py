import json
import multiprocessing
import os
import pickle
import random
import socket
import tempfile
import traceback
import zlib
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from minilm import Trainer, load
from minilm.config.settings import SETTINGS
from minilm.data.stream import Position
from minilm.runtime.shards import fill

ROOT = Path(__file__).parent.parent
TINY = {
    **{"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "ffn_dim": 48, "max_seq_len": 32},
    **{"batch_size": 4, "max_steps": 12, "device": "cpu", "dtype": "float32", "compile": "false"},
}
DEEPSEEK = {
    **{"kv_lora_rank": 12, "q_lora_rank": 20, "n_layers": 3, "first_k_dense_replace": 1, "ffn_dim": 16},
    **{"use_moe": True, "n_experts": 8, "n_shared_experts": 1, "scoring_func": "sigmoid", "n_group": 4},
    **{"topk_group": 2, "routed_scaling_factor": 2.5},
}
WORDS = ["the", "a", "cat", "dog", "sees", "likes", "finds", "red", "small", "house", "tree", "and", "猫", "naïve"]


def documents(count, seed=0):
    rng = random.Random(seed)
    return [f"doc {seed}-{index}: " + " ".join(rng.choices(WORDS, k=rng.randint(1, 40))) for index in range(count)]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts), encoding="utf-8")
    return path


def as_flags(config):
    flags = []
    for name, spec in SETTINGS.items():
        value = getattr(config, name)
        if name == "extra":
            value = [f"{key}={json.dumps(each)}" for key, each in value.items()]
        if value not in (spec.default, []):
            flags += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return flags


def metrics(config):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    lines = Path(config.out_dir, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def curve(config):
    """The metrics that do not depend on the clock."""
    return [{k: v for k, v in line.items() if not k.endswith(("_ms", "_per_s"))} for line in metrics(config)]


def column(config, name):
    return [line[name] for line in metrics(config)]


def checkpoints(config):
    return sorted(int(path.name[5:]) for path in Path(config.out_dir, "checkpoints").glob("step-*"))


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in Path(folder).rglob("*")}


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def fit(config):
    Trainer(config).fit()
    return config


def fit_from_random_weights(config):
    trainer = Trainer(config)
    if not checkpoints(config):
        randomise(trainer.model)
    trainer.fit()
    return config


def assert_same_weights(first, second):
    torch.testing.assert_close(
        load(first.out_dir)[0].state_dict(), load(second.out_dir)[0].state_dict(), rtol=0, atol=0
    )


def assert_same_run(first, second):
    assert curve(first) == curve(second)
    assert_same_weights(first, second)


def randomise(model):
    """Fresh blocks have zero output projections, which would hide most wrong gradients."""
    for name, parameter in model.named_parameters():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        fill(parameter, ("norm" in name) + 0.15 * torch.randn(parameter.shape, generator=generator))
    return model


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


# Faults must be injected inside a `Trainer`. Only these functions know where its parts are.


def optimizers_of(trainer):
    return trainer._loop.state.optimizers


def ddp_of(trainer):
    return trainer._loop.state.model.wrapped


def stream_of(trainer):
    return trainer._loop.stream


def first_batch(trainer):
    return next(stream_of(trainer).batches(Position()))[0]


def step_under_way(trainer):
    return trainer._loop.progress.step + 1


def wait_for_the_save(trainer):
    trainer._loop.saver.wait()


def at_steps(trainer, steps, module, action):
    """Pass the output of `module` through `action` in the given training steps."""

    def hook(_module, _inputs, output):
        if torch.is_grad_enabled() and step_under_way(trainer) in steps:
            return action(output)

    trainer.model.get_submodule(module).register_forward_hook(hook)
    return trainer


def scale_gradient(factor):
    """An action for `at_steps` that leaves the forward pass alone."""

    def action(output):
        output.register_hook(lambda gradient: gradient * factor)

    return action


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def spawn(world_size, function, *args):
    """Each rank's result; or the exception it raised; or, if it died, its exit code."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.warm"])
    # The store is here, as it is in torchrun, so that no rank comes too early and sleeps before it tries again.
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment = {"WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(world_size)]
        processes = [
            context.Process(target=_rank_main, args=(environment | {"RANK": str(rank)}, file, function, args))
            for rank, file in enumerate(files)
        ]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join(120)
                assert process.exitcode is not None, "a rank hangs"
        finally:
            for process in processes:
                process.kill()
        return [
            pickle.loads(f.read_bytes()) if f.exists() else p.exitcode for f, p in zip(files, processes, strict=True)
        ]


def succeed(world_size, function, *args):
    results = spawn(world_size, function, *args)
    for result in results:
        assert not isinstance(result, BaseException | int), repr(result)
    return results


def _rank_main(environment, file, function, args):
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        result = function(*args)
    except Exception as error:
        traceback.print_exc()
        result = error
    file.write_bytes(pickle.dumps(result))


def rank():
    return int(os.environ.get("RANK", 0))
