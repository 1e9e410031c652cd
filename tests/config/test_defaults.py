"""What a run on an accelerator chooses for itself. The runs here are on a CPU that is given a GPU's defaults."""

import json
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from minilm import Config, Decoder, InputError, Muon
from minilm.cli import main
from minilm.config.defaults import with_device_batch, with_device_intervals
from minilm.config.flags import PRESETS
from minilm.config.hardware import GIB, TARGETS, Hardware
from minilm.config.settings import SETTINGS, Layer, layer_of, with_defaults
from minilm.config.spec import resolve
from minilm.model.custom import optimizer_groups
from minilm.trainer.hooks import Hooks
from minilm.trainer.loop import TrainingLoop
from tests.helpers import as_flags, assert_same_run, checkpoints, column, fit, metrics, succeed

H100 = TARGETS["h100"].hardware


def device_defaults(config, hardware, epoch_tokens=None):
    config = with_device_batch(with_device_intervals(config, hardware), hardware, epoch_tokens)
    return {name: getattr(config, name) for name in SETTINGS if layer_of(config, name) is Layer.DEVICE}


def chosen(flags, hardware=H100, epoch_tokens=None):
    return device_defaults(Config.from_args(flags.split()), hardware, epoch_tokens)


@pytest.mark.parametrize("preset", PRESETS)
def test_muon_is_a_small_part_of_every_presets_step(preset):
    config = Config.from_args(["--preset", preset])
    spec = resolve(with_device_batch(config, H100))
    with torch.device("meta"):
        model = Decoder(replace(spec.model, n_layers=1))
    matrices = [p for p, group in optimizer_groups(model).items() if group in ("projections", "outputs")]
    for each in matrices:
        each.grad = torch.empty_like(each)
    with FlopCounterMode(display=False) as counter:
        Muon(matrices).step()
    assert (
        0 < spec.model.n_layers * counter.get_total_flops() < 0.04 * spec.model.flops_per_token * spec.tokens_per_step
    )


def test_the_batch_follows_the_models_size_and_is_lowered_for_little_data():
    def tokens(flags, epoch_tokens):
        return 2048 * chosen(f"--preset tinyllama-1b {flags}", H100, epoch_tokens)["global_batch_size"]

    assert tokens("", 10**11) == tokens("", None) == tokens("--max_steps 10", 10**8) == 2**20
    assert tokens("", 10**8) == 2**16 and tokens("--epochs 4", 10**8) == 2**18 and tokens("", 10**5) == 2048
    assert tokens("--epochs 1 --max_steps 50", 10**8) == 2**20
    assert tokens("--max_steps 5000", 10**8) == tokens("--max_minutes 5", 10**8) == 2**16
    assert tokens("--max_tokens 400M", 10**8) == 2**18 and tokens("--max_steps 10", 10**5) == 8192


@pytest.mark.parametrize("epoch_tokens", [600, 3000, 10**5])
@pytest.mark.parametrize(
    "length",
    ["", "--max_steps 1", "--max_steps 1000", "--max_tokens 2B", "--epochs 5000", "--epochs 64 --max_steps 10"],
)
def test_the_default_batch_is_never_more_than_the_data(length, epoch_tokens):
    config = with_device_batch(Config.from_args(f"--preset minimind-64m {length}".split()), H100, epoch_tokens)
    assert resolve(config, epoch_tokens=epoch_tokens).tokens_per_step <= epoch_tokens


@pytest.mark.parametrize("flag", ["batch_size 16", "accumulation_steps 1", "global_batch_size 16"])
def test_what_was_typed_stays_even_if_it_is_the_default(tmp_path, flag):
    (tmp_path / "run.yaml").write_text(flag.replace(" ", ": "))
    intervals = {"eval_interval": "5m", "save_interval": "10m"}
    assert chosen(f"--{flag}") == chosen(f"--config {tmp_path / 'run.yaml'}") == intervals
    assert chosen(f"--{flag} --eval_interval 250 --save_interval 250") == {}


def test_a_cpu_and_a_programs_keywords_are_left_alone():
    assert chosen("", Hardware("cpu")) == {}
    assert device_defaults(replace(Config(save_interval=250), seed=1), H100) == {"eval_interval": "5m"}
    assert "global_batch_size" not in device_defaults(replace(Config.from_args([]), batch_size=8), H100)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(0, 10), st.integers(1, 70), st.integers(1, 300), st.sampled_from([1, 2, 3]))
def test_our_batch_works_on_any_number_of_processes_with_little_padding(power, dp, largest, pp):
    spec = resolve(
        with_defaults(Config(batch_size=largest, pp=pp), Layer.DEVICE, {"global_batch_size": 2**power}), dp * pp
    )
    assert spec.global_batch_size == 2**power and spec.batch_size <= largest and spec.micro_steps >= pp
    assert 0 <= spec.padding < dp * (spec.micro_steps + 1)
    assert not spec.padding or 2**power % dp or 2**power < dp * pp
    assert resolve(spec.as_config(), dp * pp).batch_size == spec.batch_size


def command(config, *more):
    flags = as_flags(replace(config, batch_size=16, max_seq_len=16))
    return Config.from_args([*flags, *more])


@contextmanager
def defaults_of_a_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("minilm.trainer.setup.with_device_intervals", lambda c, _: with_device_intervals(c, H100))
        patch.setattr("minilm.trainer.task.with_device_batch", lambda c, _, tokens: with_device_batch(c, H100, tokens))
        yield


def fit_as_on_a_gpu(config):
    with defaults_of_a_gpu():
        return fit(config)


@pytest.mark.slow
@pytest.mark.parametrize("length", ["--max_steps 1000", "--max_tokens 5M"])
def test_a_dry_run_takes_the_batch_that_the_run_does_on_little_data(make_config, minilm, length):
    flags = f"--dim 256 --ffn_dim 1024 --max_seq_len 32 {length}".split()
    config = command(make_config(max_steps=None), *flags)
    real = column(fit_as_on_a_gpu(replace(config, out_dir=f"{config.out_dir}-real", stop_step=1)), "tokens")[0] // 32

    def simulated(*more):
        output = minilm("pretrain", *as_flags(config), "--dry_run", "--target", "h100", "--json", *more)[1]
        return json.loads(output)["global_batch_size"]

    assert simulated() == real < 512 and not Path(config.out_dir).exists()
    assert simulated("--data_path", "elsewhere.jsonl") == (512 if "steps" in length else real)


def test_three_processes_train_on_the_same_batches_and_resume_what_one_began(make_config):
    one = fit_as_on_a_gpu(command(make_config("one", max_steps=6)))
    assert column(one, "tokens")[0] == 64 * 16
    three = fit_as_on_a_gpu(command(make_config("three", max_steps=6), "--stop_step", "2"))
    succeed(3, fit, replace(three, stop_step=4))  # on a CPU, which by itself would take 16 sequences for each
    fit(Config.from_args(["--config", f"{three.out_dir}/config.yaml"]))
    for name in ("tokens", "loss", "grad_norm"):
        assert column(three, name) == pytest.approx(column(one, name), rel=1e-4)
    assert "save_interval: 10m" in Path(three.out_dir, "config.yaml").read_text()


def test_a_run_that_began_with_a_cpus_defaults_keeps_them_on_a_gpu(make_config):
    whole, config = fit(command(make_config("whole", max_steps=4))), command(make_config(max_steps=4))
    fit(replace(config, stop_step=2))
    assert_same_run(fit_as_on_a_gpu(config), whole)
    assert "save_interval: 250" in Path(config.out_dir, "config.yaml").read_text()


@pytest.mark.slow
def test_the_dry_run_takes_the_largest_micro_batch_that_safely_fits(capsys):
    def report(*flags):
        main(["pretrain", "--dry_run", "--json", "--dim", "512", "--n_layers", "2", "--target", "1.5GiB", *flags])
        return json.loads(capsys.readouterr().out)

    ours = report()
    assert ours["global_batch_size"] == 128 and 1 < ours["batch_size"] < 128 and ours["headroom_bytes"] > 0.1 * GIB
    assert (
        report("--global_batch_size", "128", "--batch_size", str(2 * ours["batch_size"]))["headroom_bytes"] < 0.1 * GIB
    )


@pytest.mark.parametrize(("typed", "kept"), [("10m", "10m"), (" 1.5H", "1.5h"), ("0s", 0), ("1e3", 1000), (7, 7)])
def test_an_interval_is_steps_or_a_time(typed, kept):
    assert Config(save_interval=typed).save_interval == kept


@pytest.mark.parametrize("typed", ["10 minutes", "-5m", "m", "1.5", "1h30m", "nans"])
def test_any_other_interval_is_refused(typed):
    with pytest.raises(InputError, match="eval_interval must be a whole number of steps, or a time such as"):
        Config(eval_interval=typed)


def run_by_the_clock(config):
    """A step takes a minute on the last rank, and no time on the others."""
    loop = TrainingLoop(config, Hooks())
    minute = 60 if loop.runtime.rank == loop.runtime.world_size - 1 else 0
    with pytest.MonkeyPatch.context() as patch:
        now = SimpleNamespace(seconds=0)
        patch.setattr("minilm.trainer.progress.time", SimpleNamespace(monotonic=lambda: now.seconds))
        loop.state.model.module.register_forward_hook(
            lambda module, *_: vars(now).update(seconds=now.seconds + minute * module.training)
        )
        list(loop.start())


@pytest.mark.parametrize("ranks", [1, 2])
def test_saves_and_evaluations_go_by_any_ranks_clock(make_config, ranks):
    config = make_config(save_interval="5m", eval_interval="150s", keep_checkpoints=0, max_steps=11)
    run_by_the_clock(config) if ranks == 1 else succeed(ranks, run_by_the_clock, config)
    assert checkpoints(config) == [5, 10, 11]
    assert [line["step"] for line in metrics(config) if "val_loss" in line] == [3, 6, 9, 11]


@pytest.mark.parametrize("wait", [0, 1.5])
def test_a_run_says_once_that_its_data_cannot_keep_up(make_config, monkeypatch, capsys, wait):
    now = SimpleNamespace(seconds=0.0)

    def clock():
        now.seconds += 0.001
        return now.seconds

    loop = TrainingLoop(make_config(), Hooks())
    batches = loop.stream.batches

    def slowly(position):
        for each in batches(position):
            now.seconds += wait
            yield each

    monkeypatch.setattr("minilm.trainer.step.time", SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr(loop.stream, "batches", slowly)
    list(loop.start())
    said = [line for line in capsys.readouterr().out.splitlines() if "cannot keep up" in line]
    assert len(said) == bool(wait) and all("minilm prepare" in line for line in said)
