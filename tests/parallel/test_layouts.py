"""Every axis and their combinations, against one process."""

import json
import shlex
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from minilm import Config, Diverged, InputError, Trainer, load
from minilm.cli import main
from minilm.config.spec import resolve
from minilm.model.custom import cross_entropy
from minilm.runtime.shards import local_part
from minilm.tools.replay import replay
from tests.helpers import (
    DEEPSEEK,
    assert_same_run,
    at_steps,
    checkpoints,
    column,
    fit,
    fit_from_random_weights,
    metrics,
    randomise,
    rank,
    spawn,
    succeed,
    whole,
)

# Nothing divides evenly that need not: three layers, and 301 entries.
DENSE = {"n_layers": 3, "vocab_size": 301, "qkv_bias": True}
MOE = DENSE | {"use_moe": True, "n_shared_experts": 1, "tie_embeddings": False, "document_mask": True}
RUN = {"global_batch_size": 8, "batch_size": 1, "max_steps": 10, "eval_interval": 5, "eval_tokens": 300}
FSDP, RING = {"parallel": "fsdp"}, {"cp_method": "ring"}
INTERLEAVED, DUALPIPEV = ({"pp": 2, "pp_schedule": name} for name in ("interleaved", "dualpipev"))
# Under two stages to a rank, the first has only dense layers.
DEEP, LATENT = {"n_layers": 5}, DEEPSEEK | {"n_layers": 5, "first_k_dense_replace": 2, "vocab_size": 301}


def first_gradients(config):
    trainer = Trainer(config)
    randomise(trainer.model)
    for stats in trainer.steps():
        if stats.step == 1:
            gradients = {name: whole(parameter.grad) for name, parameter in trainer.model.named_parameters()}
            # A fused optimizer takes for granted that a gradient is laid out as its weight is.
            assert all(local_part(parameter.grad).is_contiguous() for parameter in trainer.model.parameters())
    return gradients | dict(trainer.model.named_buffers())  # the routers' biases, at the end


def assert_same_curve(ours, theirs, rel=1e-4):
    for line, expected in zip(metrics(ours), metrics(theirs), strict=True):
        for name in expected.keys() - {"step_time_ms", "tokens_per_s"}:
            assert line[name] == pytest.approx(expected[name], rel=rel), (name, line["step"])


def case(world_size, kind, layout, slow=False):
    model = "latent" if "kv_lora_rank" in kind else "moe" if "use_moe" in kind else "dense"
    name = "-".join([str(world_size), model, *(f"{k}={v}" for k, v in layout.items())])
    return pytest.param(world_size, kind, layout, id=name, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("world_size", "kind", "layout"),
    [
        case(1, MOE, {"batch_size": 2, "recompute": "selective"}),
        case(2, MOE, {"batch_size": 2, "recompute": "full"}),
        case(2, DENSE, FSDP | {"batch_size": 4}),
        case(2, MOE, FSDP | {"batch_size": 2, "recompute": "selective", "optimizer": "adamw"}, slow=True),
        case(3, DENSE, {"global_batch_size": 6, "batch_size": 2}),  # some ranks get none of a batch of Muon's matrices
        case(3, MOE, FSDP | {"global_batch_size": 6, "batch_size": 2}),  # some shards are empty
        case(2, DENSE, {"parallel": "zero2", "batch_size": 2}),
        case(2, DENSE, {"tp": 2, "batch_size": 4}),
        case(2, MOE, {"cp": 2, "batch_size": 4}),
        case(2, MOE, {"ep": 2, "batch_size": 2}),
        case(2, DENSE, {"pp": 2, "batch_size": 8}),
        case(4, DENSE, FSDP | {"shard_size": 2}),
        case(4, DENSE, FSDP | {"tp": 2, "batch_size": 4}),
        case(4, DENSE, FSDP | {"cp": 2, "batch_size": 4}),
        case(4, MOE, FSDP | {"ep": 2, "batch_size": 2}),
        case(4, DENSE, {"tp": 2, "pp": 2, "batch_size": 4}),
        case(2, LATENT, {"tp": 2, "ep": 2, "batch_size": 8}),
        case(2, DENSE | DEEP, INTERLEAVED | {"batch_size": 2}),
        case(2, LATENT, DUALPIPEV | {"batch_size": 2}),
        case(2, MOE, RING | {"cp": 2, "batch_size": 4}),
        case(2, MOE | DEEP | {"ffn_dim": 50}, DUALPIPEV | {"optimizer": "adamw"}, slow=True),  # experts one by one
        case(2, LATENT, FSDP | {"batch_size": 4}, slow=True),
        case(2, LATENT, {"tp": 2, "batch_size": 8, "optimizer": "adamw"}, slow=True),
        case(2, LATENT, {"cp": 2, "batch_size": 8, "recompute": "selective"}, slow=True),
        case(4, MOE | {"n_experts": 2}, FSDP | {"batch_size": 2}, slow=True),  # fewer experts than ranks
        case(4, MOE | {"n_experts": 2}, FSDP | {"tp": 2, "ep": 2, "batch_size": 4, "recompute": "full"}, slow=True),
        case(8, MOE | {"n_experts": 2, "max_steps": 4}, FSDP | {"tp": 2, "batch_size": 2}, slow=True),
        case(4, MOE | {"shared_expert_gate": True}, {"tp": 2, "ep": 4, "batch_size": 4}, slow=True),
        case(4, MOE, RING | {"tp": 2, "cp": 2, "ep": 2, "batch_size": 8, "recompute": "selective"}, slow=True),
        case(4, LATENT | {"max_steps": 4}, DUALPIPEV | {"tp": 2, "ep": 2, "batch_size": 2}, slow=True),
        case(4, MOE | DEEP, DUALPIPEV | FSDP | {"recompute": "selective"}, slow=True),
        case(4, MOE | DEEP, INTERLEAVED | {"parallel": "zero2", "ep": 2, "batch_size": 2}, slow=True),
        case(4, DENSE | DEEP, DUALPIPEV | RING | {"cp": 2, "batch_size": 2, "optimizer": "adamw"}, slow=True),
        case(8, DENSE | DEEP | {"max_steps": 4}, DUALPIPEV | {"shard_size": 2, "global_batch_size": 16}, slow=True),
        case(3, MOE | {"n_layers": 7}, DUALPIPEV | {"pp": 3}, slow=True),
        case(3, DENSE | {"n_layers": 6}, INTERLEAVED | {"pp": 3, "global_batch_size": 6}, slow=True),
        case(3, MOE | {"max_seq_len": 36}, RING | FSDP | {"cp": 3, "batch_size": 8}, slow=True),  # with four heads
        case(4, LATENT, RING | {"cp": 4, "batch_size": 8, "use_flash_attn": False}, slow=True),
        case(8, DENSE, FSDP | {"tp": 2, "pp": 2, "batch_size": 2}, slow=True),
        case(2, MOE, {"tp": 2, "batch_size": 8, "recompute": "selective"}, slow=True),
        case(4, DENSE, {"cp": 4, "batch_size": 8, "recompute": "full"}, slow=True),  # more ranks than KV heads
        case(3, DENSE | {"n_layers": 4}, {"pp": 3, "batch_size": 2, "optimizer": "adamw"}, slow=True),
        case(4, MOE, {"tp": 2, "batch_size": 4, "optimizer": "adamw"}, slow=True),
        case(4, MOE, {"tp": 2, "cp": 2, "batch_size": 8, "recompute": "selective"}, slow=True),
        case(4, MOE, {"ep": 2, "batch_size": 2, "recompute": "selective"}, slow=True),
        case(4, MOE, FSDP | {"ep": 2, "batch_size": 2, "recompute": "selective"}, slow=True),
        case(4, MOE, {"parallel": "zero2", "ep": 2, "pp": 2, "recompute": "selective"}, slow=True),
        case(4, MOE, {"ep": 2, "pp": 2, "batch_size": 2, "recompute": "full"}, slow=True),
        case(4, MOE, {"ep": 2, "cp": 2, "shard_size": 2, "batch_size": 2, "recompute": "full"}, slow=True),
        case(4, MOE, {"parallel": "zero2", "pp": 2, "recompute": "selective"}, slow=True),
        case(4, DENSE, {"cp": 2, "pp": 2, "batch_size": 4}, slow=True),
        case(6, MOE | {"max_steps": 4}, FSDP | {"tp": 2, "global_batch_size": 6, "batch_size": 2}, slow=True),
        case(8, DENSE | {"max_steps": 4}, {"shard_size": 2, "pp": 2}, slow=True),
        case(
            8, DENSE | {"max_steps": 4}, {"parallel": "zero2", "shard_size": 2, "tp": 2, "recompute": "full"}, slow=True
        ),
    ],
)
def test_a_layout_gives_one_process_its_gradients_and_curve(make_config, world_size, kind, layout):
    other = make_config("other", **RUN | kind | layout)
    same = {"global_batch_size": other.global_batch_size, "batch_size": 2, "optimizer": other.optimizer}
    plain = make_config("plain", **RUN | kind | same)
    expected, by_rank = first_gradients(plain), succeed(world_size, first_gradients, other)
    assert set().union(*by_rank) == set(expected)
    for gradients in by_rank:
        for name, gradient in gradients.items():
            assert (gradient - expected[name]).abs().max() <= 1e-5 * expected[name].abs().max(), name
    assert_same_curve(other, plain)


@pytest.mark.parametrize(
    ("kind", "layouts"),
    [
        (DENSE, [(2, {"pp": 2}), (4, FSDP | {"tp": 2}), (1, {}), (2, {"pp": 2})]),
        pytest.param(
            MOE | {"optimizer": "adamw"},
            [(4, FSDP | {"ep": 2}), (4, {"tp": 2, "pp": 2}), (4, {"shard_size": 2}), (4, {"ep": 2}), (2, {"cp": 2})],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            LATENT,
            [(2, DUALPIPEV), (4, FSDP | {"tp": 2, "ep": 2}), (2, INTERLEAVED), (2, RING | {"cp": 2}), (2, DUALPIPEV)],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["dense", "moe", "latent"],
)
def test_a_checkpoint_resumes_under_any_other_layout(make_config, kind, layouts):
    settings = RUN | kind | {"batch_size": 2, "max_steps": 2 * len(layouts)}
    plain, other = fit_from_random_weights(make_config("plain", **settings)), make_config(**settings)
    for number, (world_size, layout) in enumerate(layouts, 1):
        succeed(world_size, fit_from_random_weights, replace(other, stop_step=2 * number, **layout))
    assert_same_curve(other, plain)
    torch.testing.assert_close(*(load(each.out_dir)[0].state_dict() for each in (other, plain)), rtol=0, atol=1e-4)
    assert resolve(Config.from_args(["--config", f"{other.out_dir}/config.yaml"]), 1).global_batch_size == 8


def leave_at_step_3(config):
    for stats in Trainer(config).steps():
        if stats.step == 3:
            return config


@pytest.mark.slow
def test_leaving_early_saves_each_part_once_and_resumes_exactly(make_config):
    settings = RUN | DENSE | {"pp": 2, "batch_size": 2, "max_steps": 6}
    whole_run, halves = make_config("whole", **settings), make_config(**settings)
    succeed(4, fit, whole_run)
    succeed(4, leave_at_step_3, halves)
    sizes = [file.stat().st_size for file in sorted(Path(halves.out_dir).glob("checkpoints/*3/*.safetensors"))]
    assert [size > 1000 for size in sizes] == [True, False, True, False]
    succeed(4, fit, halves)
    assert_same_run(halves, whole_run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world_size", "layout"),
    [
        (4, FSDP | {"tp": 2, "dtype": "bfloat16"}),
        (4, {"pp": 2, "cp": 2, "dtype": "float16"}),
        (4, {"parallel": "zero2", "ep": 2, "dtype": "bfloat16", "optimizer": "adamw"}),
        (2, {"tp": 2, "compile": "true", "recompute": "selective", "use_moe": False}),
        (4, DUALPIPEV | RING | {"cp": 2, "n_layers": 4, "batch_size": 1, "compile": "true", "use_moe": False}),
        (4, DUALPIPEV | RING | {"cp": 2, "n_layers": 4, "batch_size": 1, "dtype": "float16"}),
    ],
    ids=str,
)
def test_mixed_precision_and_compilation(make_config, world_size, layout):
    other = make_config(**RUN | {"use_moe": True, "batch_size": 2, "max_steps": 6} | layout)
    same = {name: getattr(other, name) for name in ("use_moe", "n_layers", "max_steps", "optimizer")}
    plain = make_config("plain", **RUN | same)
    succeed(world_size, fit, other)
    fit(plain)
    # Half precision stands against float32 here, and bfloat16 rounds each number by up to 0.4%.
    assert column(other, "loss") == pytest.approx(column(plain, "loss"), rel=4e-3)
    assert column(other, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=0.02)


def fit_with_one_popular_expert(config):
    trainer = Trainer(config)
    for block in randomise(trainer.model).layers.values():
        block.mlp.gate.register_forward_hook(lambda *values: values[2] + torch.tensor([9.0, 0, 0, 0]))
    trainer.fit()
    return config


@pytest.mark.parametrize("ffn_dim", [48, 50], ids=["grouped", "plain"])
def test_a_rank_whose_experts_get_no_token(make_config, ffn_dim):
    settings = {"use_moe": True, "experts_per_token": 1, "ffn_dim": ffn_dim, "max_steps": 3, "global_batch_size": 8}
    other = make_config(ep=2, **settings)
    succeed(2, fit_with_one_popular_expert, other)
    assert column(other, "expert_load_max") == [4, 4, 4]
    assert_same_curve(other, fit_with_one_popular_expert(make_config("plain", **settings)))


def fit_with_nan_in_the_last_layer(config, steps):
    trainer = Trainer(config)
    if rank() == 3:
        at_steps(trainer, steps, "layers.1.mlp.up_proj", lambda output: output * torch.nan)
    trainer.fit()
    return config


@pytest.mark.parametrize(
    "schedule",
    [{}, *(pytest.param(each | {"n_layers": 4}, marks=pytest.mark.slow) for each in (INTERLEAVED, DUALPIPEV))],
)
def test_the_guard_and_the_profiler_under_a_pipeline(make_config, schedule):
    config = make_config(**{"tp": 2, "pp": 2, "max_steps": 4, "profile": True} | schedule)
    succeed(4, fit_with_nan_in_the_last_layer, config, [2, 4])
    assert column(config, "skipped") == [False, True, False, True] and checkpoints(config) == [4]
    assert all(line["forward_time_ms"] > 0 < line["backward_time_ms"] for line in metrics(config))
    folder = Path(config.out_dir, "incidents/step-00000002")
    assert len(json.loads((folder / "batch.json").read_text())) == 4
    broken = json.loads((folder / "incident.json").read_text())["non_finite_gradients"]
    assert {"layers.0.mlp.up_proj.weight", "layers.1.mlp.up_proj.weight"} < set(broken)
    assert "no module gives a non-finite value" in replay(folder)  # so the stages' weights make a whole model


@pytest.mark.slow
def test_all_ranks_give_up_together(make_config):
    results = spawn(4, fit_with_nan_in_the_last_layer, make_config(pp=2, parallel="fsdp", max_steps=20), range(2, 20))
    assert all(isinstance(result, Diverged) for result in results)


def fit_with_a_stuck_rank(config):
    trainer = Trainer(config)
    if rank() == 0:
        at_steps(trainer, [2], "layers.0.mlp", lambda _: time.sleep(12))
    trainer.fit()


@pytest.mark.slow
def test_the_timeout_holds_within_an_axis(make_config):
    waiting = spawn(4, fit_with_a_stuck_rank, make_config(tp=2, dist_timeout=5))[1]
    assert "Timed out waiting 5000ms" in str(waiting) and "--dist_timeout" in str(waiting)


@pytest.mark.parametrize(
    ("world_size", "flags", "cause", "nearest"),
    [
        (1, "--tp 2", "takes a multiple of 2 processes, not 1", "--tp 1"),
        (6, "--tp 2 --pp 2", "a multiple of 4 processes, not 6", "--tp 2 --pp 3"),
        (8, "--tp 8", "does not divide n_kv_heads 4", "--tp 4"),
        (2, "--tp 2 --ffn_dim 33", "does not divide ffn_dim 33", "--tp 1"),
        (2, "--cp 2 --max_seq_len 33", "does not divide max_seq_len 33", "--cp 1"),
        (16, "--tp 4 --cp 4", "does not divide a rank's 2 head(s)", "--tp 2 --cp 4"),
        (2, "--ep 2", "needs --use_moe", "--ep 1"),
        (6, "--ep 3 --use_moe", "does not divide n_experts 4", "--ep 2"),
        (4, "--ep 4 --use_moe --shard_size 2", "the 2 rank(s)", "--shard_size 4 --ep 4"),
        (4, "--pp 4 --pp_schedule dualpipev", "two stages for each rank under dualpipev exceeds n_layers 4", "--pp 2"),
        (2, "--pp 2 --pp_schedule dualpipev --batch_size 3", "needs 4 sequences", "--accumulation_steps 4"),
        (
            2,
            "--pp 2 --pp_schedule interleaved --batch_size 1 --global_batch_size 5",
            "multiple",
            "--global_batch_size 6",
        ),
        (2, "--cp 2 --cp_method ring --max_seq_len 34", "4 chunks do not divide max_seq_len 34", "--cp 1"),
        (8, "--pp 8", "exceeds n_layers 4", "--pp 4"),
        (8, "--shard_size 3", "does not divide the 8 data-parallel", "--shard_size 4"),
        (8, "--tp 8 --global_batch_size 16", "does not divide n_kv_heads 4", "--tp 4 --batch_size 8"),
        (4, "--pp 2 --batch_size 1", "needs a sequence for each stage", "--accumulation_steps 2"),
        (4, "--pp 2 --batch_size 1 --global_batch_size 2", "needs a sequence for each stage", "--global_batch_size 4"),
    ],
)
def test_a_bad_layout_is_refused_with_the_nearest_good_one(monkeypatch, capsys, world_size, flags, cause, nearest):
    monkeypatch.setenv("WORLD_SIZE", str(world_size))  # and no address, so any attempt to connect would fail
    flags = shlex.split(f"--n_heads 8 {flags}")
    assert main(["pretrain", *flags]) == 2
    error = capsys.readouterr().err
    assert cause in error and nearest in error and error.count("\n") == 1
    resolve(Config.from_args([*flags, *nearest.split()]), world_size)


@pytest.mark.parametrize(("hook", "axis"), [("model_fn", "pp"), ("loss_fn", "tp")])
def test_a_hook_that_an_axis_cannot_serve_is_refused(make_config, monkeypatch, hook, axis):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match=f"{hook} together with --{axis}"):
        Trainer(make_config(**{axis: 2}), **{hook: cross_entropy})


def fit_naming_the_embedding(config):
    Trainer(config, optimizer_fn=lambda model, _: torch.optim.SGD([model.embed_tokens.weight]))


def test_an_optimizer_fn_is_told_that_it_sees_one_stage(make_config):
    for error in spawn(2, fit_naming_the_embedding, make_config(pp=2, tie_embeddings=False)):
        assert isinstance(error, InputError) and "only its own stage" in str(error)


def ask_for_logits(config):
    return Trainer(config).model(torch.zeros(1, 4, dtype=torch.long))


def test_a_part_of_the_logits_is_never_passed_off_as_all(make_config):
    assert all("no rank has the whole logits" in str(each) for each in spawn(2, ask_for_logits, make_config(cp=2)))


def fit_with_a_bad_loss(config):
    Trainer(config, loss_fn=lambda logits, _: logits.sum(0)).fit()


def test_what_a_stage_raises_arrives_as_it_is(make_config):
    error = spawn(2, fit_with_a_bad_loss, make_config(pp=2))[1]
    assert type(error) is InputError and "no dimensions" in str(error)
