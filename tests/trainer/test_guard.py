import copy
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from minilm import Diverged, MinilmError, Trainer, load
from minilm.runtime import launcher
from minilm.tools.replay import replay
from minilm.trainer.guard import Guard, Verdict
from tests.helpers import (
    assert_same_run,
    at_steps,
    checkpoints,
    column,
    curve,
    fit,
    metrics,
    optimizers_of,
    rank,
    scale_gradient,
    spawn,
    step_under_way,
    succeed,
    whole,
)

LAYOUTS = pytest.mark.parametrize(("world_size", "parallel"), [(1, "ddp"), (2, "ddp"), (2, "fsdp")])
MODULE = "layers.1.mlp.up_proj"
FAULTS = {"loss": lambda output: output * math.nan, "gradient": scale_gradient(math.inf), "spike": scale_gradient(1e5)}


def skipped(config):
    return [line["step"] for line in metrics(config) if line["skipped"]]


def incidents(config):
    return sorted(Path(config.out_dir, "incidents").glob("*"))


def faulty(config, steps, fault):
    """The fault strikes the last rank only."""
    trainer = Trainer(config)
    return at_steps(trainer, steps, MODULE, FAULTS[fault]) if rank() == launcher.world_size() - 1 else trainer


def fit_faulty(config, steps, fault):
    faulty(config, steps, fault).fit()


def steps_that_changed_nothing(config, fault):
    trainer, states = faulty(config, [7], fault), []
    for _ in trainer.steps():
        slots = [v for optimizer in optimizers_of(trainer) for s in optimizer.state.values() for v in s.values()]
        states.append([whole(torch.as_tensor(value)) for value in [*trainer.model.parameters(), *slots]])
    return [step for step in range(2, 13) if all(map(torch.equal, states[step - 2], states[step - 1]))]


@LAYOUTS
@pytest.mark.parametrize("fault", FAULTS)
def test_one_ranks_bad_step_is_skipped_by_all_and_recorded(make_config, tokenizer, world_size, parallel, fault):
    config = make_config(parallel=parallel, batch_size=2, global_batch_size=8)
    assert succeed(world_size, steps_that_changed_nothing, config, fault) == [[7]] * world_size
    assert skipped(config) == [7] and (metrics(config)[6]["loss"] is None) == (fault == "loss")
    assert metrics(config)[-1]["val_loss"] < metrics(config)[0]["loss"]

    (folder,) = incidents(config)
    incident, rows = (json.loads((folder / name).read_bytes()) for name in ("incident.json", "batch.json"))
    assert (folder.name, incident["step"]) == ("step-00000007", 7) and fault in incident["reason"]
    assert incident["ranks"] == [world_size - 1] if fault == "loss" else world_size - 1 in incident["ranks"]
    assert (f"{MODULE}.weight" in incident["non_finite_gradients"]) == (fault != "spike")
    assert ("norm.weight" in incident["non_finite_gradients"]) == (fault == "loss")
    assert len(rows) == 8 and all(row["text"] == tokenizer.decode(row["tokens"]) for row in rows)

    # The fault was not in the model, so a replay gives the step as it would have been.
    healthy = metrics(fit(make_config("healthy", global_batch_size=8)))[6]
    loss, norm = replay(folder).rpartition("(loss ")[2].rstrip(")").split(", gradient norm ")
    assert (float(loss), float(norm)) == pytest.approx((healthy["loss"], healthy["grad_norm"]), rel=1e-4)


def break_weights(config, changes):
    trainer = Trainer(config)
    for stats in trainer.steps():
        if stats.step == 3:
            for name, value in changes.items():
                trainer.model.get_parameter(name).detach().fill_(value)


@pytest.mark.parametrize(
    ("world_size", "changes", "place"),
    [
        (1, {f"{MODULE}.weight": math.nan}, f"{MODULE}, forward"),
        (2, {"layers.0.self_attn.k_norm.weight": math.inf}, "layers.0.self_attn.k_norm, forward"),
        # Each projection is finite, and their product is not.
        (1, {"layers.1.mlp.gate_proj.weight": 1e25, f"{MODULE}.weight": 1e25}, "layers.1.mlp, forward"),
        # Zeros hide two huge factors from the forward pass only.
        (
            1,
            {"layers.1.post_attention_layernorm.weight": 0, "layers.1.mlp.down_proj.weight": 3e38, "norm.weight": 1e6},
            "layers.1.mlp.down_proj, backward",
        ),
    ],
)
def test_replay_names_where_it_began(make_config, world_size, changes, place):
    config = make_config(parallel="fsdp", max_steps=30)
    assert all(isinstance(error, Diverged) for error in spawn(world_size, break_weights, config, changes))
    assert incidents(config)[0].name == "step-00000004"
    assert f"appears in {place} pass" in replay(incidents(config)[0])


def test_incidents_are_bounded(make_config):
    config = make_config(max_steps=30)
    fit_faulty(config, range(2, 26, 3), "loss")
    assert len(skipped(config)) == 8
    assert [int(folder.name[5:]) for folder in incidents(config)] == skipped(config)[-5:]


def test_a_lasting_shift_costs_three_steps(make_config):
    config = make_config(max_steps=20)
    fit_faulty(config, range(8, 99), "spike")
    assert skipped(config) == [8, 9, 10]


def test_float16_overflow_is_routine(make_config):
    config = make_config(dtype="float16", max_steps=30, learning_rate=1e-3)
    at_steps(Trainer(config), range(99), "norm", scale_gradient(1e4)).fit()
    settling = skipped(config)
    assert settling[:2] == [1, 2] and len(settling) < 20 and not incidents(config)
    assert column(config, "loss")[-1] < column(config, "loss")[0]


def test_the_loss_scale_grows_back():
    guard = Guard(loss_scale=8)
    assert guard.judge(1, 2.0, math.inf) is Verdict.OVERFLOW and guard.loss_scale == 4
    assert {guard.judge(step, 2.0, 1.0) for step in range(2, 1002)} == {Verdict.PASSED} and guard.loss_scale == 8


def test_failing_every_other_step_is_persistent_too():
    guard, steps = Guard(), iter(range(1, 1000))
    while not guard.gave_up:
        step = next(steps)
        guard.judge(step, math.nan if step % 2 else 1.0, 1.0)
    assert step == 99


def ruin_at_step_6(config):
    """One update at a huge rate, which leaves finite weights that no step can use."""
    trainer = Trainer(config)
    update = optimizers_of(trainer).step
    optimizers_of(trainer).step = lambda lr, decay: update(1e25 if step_under_way(trainer) == 6 else lr, decay)
    trainer.fit()


@LAYOUTS
def test_ruined_weights_stop_the_run_and_it_goes_on_from_the_proven_checkpoint(make_config, world_size, parallel):
    config = make_config(parallel=parallel, max_steps=18, save_interval=2, keep_checkpoints=1)
    for error in spawn(world_size, ruin_at_step_6, config):
        assert error.exit_status == 3 and "--learning_rate" in str(error) and "from step 4" in str(error)
    assert skipped(config) == list(range(7, 17))
    assert sorted(path.name for path in Path(config.out_dir, "checkpoints").iterdir()) == [
        "diverged-step-00000006",
        "step-00000004",
    ]
    assert [folder.name for folder in incidents(config)] == [f"step-0000000{step}" for step in (7, 8, 9)]

    before = curve(config)[:4]
    succeed(world_size, fit, replace(config, learning_rate=1e-3))
    assert curve(config)[:4] == before and column(config, "step") == list(range(1, 19)) and not skipped(config)
    assert column(config, "lr")[4] == 1e-3


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("max_steps", [3, 8, 60])
@pytest.mark.parametrize("learning_rate", [1e8, 1e30])
def test_an_absurd_rate_never_ends_in_success(make_config, dtype, max_steps, learning_rate):
    config = make_config(learning_rate=learning_rate, max_steps=max_steps, dtype=dtype)
    with pytest.raises(Diverged):
        fit(config)
    assert not checkpoints(config)
    assert not skipped(fit(replace(config, learning_rate=1e-3)))


@pytest.mark.parametrize(("optimizer", "rate"), [("muon", 100), ("adamw", 1e4)])
def test_finite_but_dead_weights_are_neither_a_success_nor_proven(make_config, optimizer, rate):
    config = fit(make_config(max_steps=80, save_interval=2, stop_step=4, optimizer=optimizer))
    with pytest.raises(Diverged, match="from step 4"):
        fit(replace(config, stop_step=None, learning_rate=rate))
    assert metrics(fit(replace(config, stop_step=None)))[-1]["val_loss"] < 4


def test_no_gradient_at_all_is_a_failure_and_no_overflow():
    guard = Guard(loss_scale=8)
    assert guard.judge(1, math.log(300), 0.0) is Verdict.NO_GRADIENT
    assert (guard.loss_scale, guard.failures_in_a_row) == (8, 1)


def test_leaving_on_a_skipped_step_says_that_nothing_was_saved(make_config, caplog):
    config = make_config()
    next(stats for stats in faulty(config, [3], "loss").steps() if stats.skipped)
    assert not checkpoints(config) and "step 3 was not saved" in caplog.text


def test_a_proven_checkpoint_survives_a_resume_that_fails_at_once(make_config):
    config = make_config(max_steps=40, save_interval=4)
    for first_bad in (7, 5):
        with pytest.raises(Diverged, match="from step 4"):
            fit_faulty(config, range(first_bad, 99), "loss")
        assert checkpoints(config) == [4]


def test_a_save_that_falls_on_a_skipped_step_waits(make_config):
    config = make_config(save_interval=4, keep_checkpoints=0)
    fit_faulty(config, [4, 5], "loss")
    assert checkpoints(config) == [6, 8, 12]


def test_one_bad_batch_at_the_very_end_does_not_cost_the_run(make_config):
    config = make_config()
    trainer, before = Trainer(config), None
    at_steps(trainer, [12], MODULE, FAULTS["loss"])
    for stats in trainer.steps():
        before = copy.deepcopy(trainer.model.state_dict()) if stats.step == 11 else before
    assert skipped(config) == [12]
    torch.testing.assert_close(load(config.out_dir)[0].state_dict(), before, rtol=0, atol=0)


def fail_at_step_5(config, ranks):
    def fail(_output):
        raise KeyError("a bug")

    trainer = Trainer(config)
    (at_steps(trainer, [5], MODULE, fail) if rank() in ranks else trainer).fit()


@pytest.mark.parametrize(
    ("world_size", "parallel", "ranks"),
    [(1, "ddp", [0]), (2, "ddp", [1]), (2, "ddp", [0, 1]), (2, "fsdp", [0]), (2, "fsdp", [0, 1])],
)
def test_another_exception_is_itself_and_the_last_step_is_saved(make_config, world_size, parallel, ranks):
    config, undisturbed = (make_config(name, parallel=parallel, max_steps=6) for name in ("run", "undisturbed"))
    errors = spawn(world_size, fail_at_step_5, config, ranks)
    assert [type(error) is KeyError for error in errors] == [rank in ranks for rank in range(world_size)]
    assert checkpoints(config) == [4] and not incidents(config)
    for each in (config, undisturbed):
        succeed(world_size, fit, each)
    assert_same_run(config, undisturbed)


def test_a_half_applied_update_is_never_saved(make_config):
    config = make_config(save_interval=2)
    trainer = Trainer(config)
    optimizers_of(trainer)[-1].register_step_pre_hook(lambda *_: 1 / (step_under_way(trainer) - 6) and None)
    with pytest.raises(ZeroDivisionError):
        trainer.fit()
    assert checkpoints(config) == [2, 4]


def test_out_of_memory_says_what_to_change(make_config):
    config = make_config()
    with pytest.raises(MinilmError, match=r"out of memory.*--batch_size 2 --global_batch_size 4, --recompute full"):
        at_steps(Trainer(config), [3], MODULE, lambda _: torch.empty(2**58)).fit()
    assert checkpoints(config) == [2]
    assert len(metrics(fit(replace(config, batch_size=2, global_batch_size=4, recompute="full")))) == 12
