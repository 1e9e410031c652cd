import math
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from minilm import InputError, Trainer, load
from minilm.runtime import devices
from tests.helpers import as_flags, checkpoints, column, documents, fit, metrics, randomise, write_jsonl


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"optimizer": "adamw", "lr_schedule": "cosine", "learning_rate": 0.01},
        {"use_moe": True, "n_shared_experts": 1, "document_mask": True},
        {"dtype": "bfloat16", "use_moe": True},
        {"dtype": "float16", "tie_embeddings": False},
    ],
    ids=str,
)
def test_it_learns(make_config, changes):
    config = fit(make_config(max_steps=40, eval_interval=15, **changes))
    lines = metrics(config)
    keys = {"step", "loss", "grad_norm", "lr", "tokens", "step_time_ms", "tokens_per_s", "skipped"}
    keys |= {"aux_loss", "expert_load_max", "expert_load_min"} if config.use_moe else set()
    assert lines[0].keys() == keys
    assert [(line["step"], line["tokens"]) for line in lines] == [(step, 128 * step) for step in range(1, 41)]
    assert [line["step"] for line in lines if "val_loss" in line and "val_bpb" in line] == [15, 30, 40]
    assert lines[0]["loss"] == pytest.approx(math.log(300), abs=0.1)
    assert lines[-1]["val_loss"] < 3.2
    assert {parameter.dtype for parameter in load(config.out_dir)[0].parameters()} == {torch.float32}


def test_steps_equal_a_plain_pytorch_loop(make_config):
    config = make_config(optimizer="adamw", batch_size=2, accumulation_steps=3, grad_clip=0.5, weight_decay=0.3)
    trainer = Trainer(config)
    model, plain, batches = randomise(trainer.model), randomise(Trainer(config).model), []
    model.register_forward_pre_hook(lambda _, args: batches.append(vars(*args)))
    groups = [[p for name, p in plain.named_parameters() if ("_proj" in name) == decays] for decays in (True, False)]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0], "weight_decay": 0.3}, {"params": groups[1], "weight_decay": 0}],
        betas=(0.9, 0.95),
        eps=1e-10,
    )
    for stats in trainer.steps():
        tokens, targets = (torch.cat([batch[name] for batch in batches[:3]]) for name in ("tokens", "targets"))
        batches.clear()
        optimizer.zero_grad()
        loss = F.cross_entropy(plain(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = stats.lr
        optimizer.step()
        assert (stats.loss, stats.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        assert norm > 0.5
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


def test_bits_per_byte_is_as_defined(make_config, tmp_path):
    texts = documents(9, seed=5)
    config = fit(make_config(val_path=write_jsonl(tmp_path / "val.jsonl", texts)))
    model, tokenizer = load(config.out_dir)
    ids = torch.tensor(
        [tokenizer.eos_id] + [token for text in texts for token in [*tokenizer.encode(text), tokenizer.eos_id]]
    )
    pairs = zip(ids[:-1].split(32), ids[1:].split(32), strict=True)
    total = sum(F.cross_entropy(model(tokens[None])[0], targets, reduction="sum").item() for tokens, targets in pairs)
    assert metrics(config)[-1]["val_loss"] == pytest.approx(total / (len(ids) - 1), rel=1e-5)
    assert metrics(config)[-1]["val_bpb"] == pytest.approx(total / math.log(2) / len("".join(texts).encode()), rel=1e-5)


@pytest.mark.parametrize(("epochs", "max_steps", "passes"), [(None, None, 1), (2, None, 2), (1, 1000, 1)])
def test_the_run_ends_with_the_data_and_says_so(make_config, tokenizer, tmp_path, capsys, epochs, max_steps, passes):
    val = write_jsonl(tmp_path / "val.jsonl", documents(3, seed=5))
    config = fit(make_config(epochs=epochs, max_steps=max_steps, batch_size=32, val_path=val, min_lr=1e-4))
    steps = passes * sum(len(tokenizer.encode(text)) + 1 for text in documents(400)) // (32 * 32)
    last = metrics(config)[-1]
    assert (last["step"], last["lr"], checkpoints(config)) == (steps, pytest.approx(1e-4), [steps])
    assert "val_loss" in last
    assert f"finished at --epochs {passes}" in capsys.readouterr().out


def test_recomputation_keeps_fewer_activations(make_config):
    def peak(mode):
        model, tokens = Trainer(make_config(recompute=mode)).model, torch.zeros(8, 32, dtype=torch.long)
        with torch.profiler.profile(profile_memory=True) as profile:
            kept = model(tokens, tokens)
        assert kept["cross_entropy"].requires_grad
        return sum(event.self_cpu_memory_usage for event in profile.events())

    assert peak("none") > 1.3 * peak("selective") > 2 * peak("full")


@pytest.mark.slow
def test_compiled_blocks_share_one_graph_and_match_eager(make_config):
    torch._dynamo.reset()
    graphs = torch._dynamo.utils.counters["stats"]
    before, curves = graphs["unique_graphs"], []
    for compile in ("true", "false"):
        config = make_config(compile, compile=compile, recompute="selective", n_layers=3, eval_interval=5)
        trainer = Trainer(config)
        randomise(trainer.model)
        trainer.fit()
        curves.append(column(config, "loss") + column(config, "grad_norm"))
    assert curves[0] == pytest.approx(curves[1], rel=1e-4)
    assert graphs["unique_graphs"] - before == 3  # the trial of the compiler, the block and the loss


def test_auto_compiles_long_runs_only_and_goes_on_without_a_compiler(make_config, capsys, caplog):
    torch._dynamo.reset()
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}):
        fit(make_config("short", compile="auto"))
        assert not caplog.text
        long = fit(make_config("long", compile="auto", max_steps=10**9, stop_step=2))
        assert "going on without torch.compile" in caplog.text
        assert len(metrics(long)) == 2 and capsys.readouterr().out.count("eager") == 2
        with pytest.raises(InputError, match="--compile false"):
            Trainer(replace(long, compile="true"))


@pytest.mark.parametrize(("instructions", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_auto_dtype_follows_the_hardware(monkeypatch, instructions, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: instructions)
    assert devices.describe(torch.device("cpu")).fastest_dtype == expected


def test_a_step_reads_from_the_device_once(make_config, monkeypatch):
    steps, reads = Trainer(make_config(use_moe=True, accumulation_steps=2, dtype="float16")).steps(), []
    next(steps)
    for name in ("item", "tolist", "numpy", "__bool__", "__float__", "__int__"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, name=name, read=original: reads.append(name) or read(self))
    next(steps)
    assert reads == ["tolist"]
    steps.close()


def test_leaving_early_saves_and_cleans_up(make_config):
    config, handler, random_state = make_config(), signal.getsignal(signal.SIGTERM), torch.get_rng_state()
    for stats in Trainer(config).steps():
        if stats.step == 3:
            break
    assert checkpoints(config) == [3]
    assert signal.getsignal(signal.SIGTERM) == handler and torch.equal(torch.get_rng_state(), random_state)
    assert not [thread for thread in threading.enumerate() if "minilm" in thread.name]
    assert column(fit(config), "step") == list(range(1, 13))


@pytest.mark.parametrize(
    "changes", [{"dtype": "bfloat16", "use_moe": True, "experts_per_token": 4}, {"recompute": "selective"}], ids=str
)
def test_a_step_compiles_without_a_break_and_only_once(make_config, monkeypatch, changes):
    """Tracing is the same under any backend, and this one needs no C++."""
    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    curves = []
    for compile in ("true", "false"):
        trainer = Trainer(make_config(compile, compile=compile, max_steps=4, accumulation_steps=2, **changes))
        randomise(trainer.model)
        with torch._dynamo.config.patch(error_on_recompile=True):
            curves.append([value for stats in trainer.steps() for value in (stats.loss, stats.grad_norm)])
    assert curves[0] == pytest.approx(curves[1], rel=2e-2 if "dtype" in changes else 1e-4)


@pytest.mark.slow
def test_only_the_command_changes_the_process(make_config):
    program = "import sys, torch, minilm.cli; {}; sys.exit(torch.backends.cuda.matmul.allow_tf32)"
    flags = as_flags(make_config(max_steps=1, overwrite=True))
    ways = [
        "minilm.Trainer(minilm.Config.from_args(sys.argv[1:])).fit()",
        "minilm.cli.main(['pretrain', *sys.argv[1:]])",
    ]
    done = [subprocess.run([sys.executable, "-c", program.format(way), *flags], capture_output=True) for way in ways]
    assert [(each.returncode, each.stderr) for each in done] == [(0, b""), (1, b"")]
