"""Input past a limit gets one short line, and a file's name cannot steer the terminal."""

import math
from pathlib import Path

import pytest

from minilm import Config, Diverged
from minilm.cli import main
from minilm.config.settings import SETTINGS, kind_of
from tests.helpers import as_flags, documents, fit, write_jsonl

NUMBERS = [name for name, spec in SETTINGS.items() if kind_of(name) in (int, float)]
LIMITED = [name for name in NUMBERS if SETTINGS[name].metadata["most"] < math.inf]


def one_line(capsys, *args):
    assert main(list(map(str, args))) == 2
    out, error = capsys.readouterr()
    assert not out and error.count("\n") == 1 and len(error) < 600
    return error


@pytest.mark.parametrize(
    "flag",
    ["dim 1e9", "batch_size 1e9", "n_layers 1e7", "max_steps 1e30", *(f"{name} 1e300" for name in LIMITED)],
)
def test_a_number_past_its_limit_is_refused(capsys, flag):
    assert f"{flag.split()[0]} must be at most" in one_line(capsys, "pretrain", *f"--{flag}".split())


def test_so_are_sizes_that_are_too_large_together(capsys):
    flags = "--dim 3e7 --n_heads 1 --ffn_dim 3e7 --use_moe --n_experts 3e7"
    assert "parameters, and the limit is" in one_line(capsys, "pretrain", *flags.split())


def test_a_number_without_a_limit_needs_none(make_config):
    huge = dict.fromkeys(set(NUMBERS) - set(LIMITED), 1e300)
    assert len(huge) > 5 and fit(make_config(max_steps=2, **huge))


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_the_largest_rates_diverge_and_do_not_crash(make_config, optimizer):
    names = ("learning_rate", "min_lr", "weight_decay", "aux_loss_weight", "rope_theta")
    with pytest.raises(Diverged):
        fit(make_config(optimizer=optimizer, **{name: SETTINGS[name].metadata["most"] for name in names}))


def test_a_model_that_the_machine_cannot_hold_is_refused_before_it_is_filled(make_config, capsys):
    assert main(["pretrain", *as_flags(make_config(dim=1 << 17, ffn_dim=1 << 20, n_layers=64))]) == 1
    assert "the weights alone take" in capsys.readouterr().err


def bomb(first, entry):
    return f"&a0 {first}, " + ", ".join(f"&a{n + 1} " + entry % ",".join([f"*a{n}"] * 9) for n in range(9))


@pytest.mark.parametrize(
    "text",
    [
        f"dim: [{bomb('[x]', '[%s]')}]",
        f"dim: [{bomb('{x: 1}', '{<<: [%s]}')}]",
        "dim: " + "[" * 5000 + "]" * 5000,
        *(f"{key}: [{'[a, b], ' * 2000}]" for key in ("dim", "preset", "split", "data_path")),
        *(f"{key}: {'9x' * 5000}" for key in ("dim", "preset", "split", "dtype", "encoding", "target")),
        "#" * (17 << 20),
    ],
    ids=lambda text: text[:16],
)
def test_settings_past_any_limit(tmp_path, capsys, text):
    (tmp_path / "a.yaml").write_text(text)
    one_line(capsys, "pretrain", "--config", tmp_path / "a.yaml")


def test_a_few_aliases_are_fine(tmp_path):
    (tmp_path / "a.yaml").write_text("eval_interval: &often 7\nsave_interval: *often\n<<: {dim: 64}")
    assert Config.from_args(["--config", tmp_path / "a.yaml"]) == Config(eval_interval=7, save_interval=7, dim=64)


def test_a_files_name_cannot_steer_the_terminal(make_config, tokenizer_file, tmp_path, capsys, caplog):
    folder = tmp_path / "\x1b[2J\x9b\nforged"
    folder.mkdir()
    data, run = write_jsonl(folder / "a.jsonl", [None, *documents(400)]), folder / "run"
    (folder / "b.pdf").touch()
    for command in [
        ["pretrain", *as_flags(make_config(data_path=folder, out_dir=run, max_steps=1))],
        ["inspect", "--data_path", folder],
        ["inspect", "--data_path", folder / "absent"],
        ["tokenizer", "--data_path", data, "--vocab_size", 260, "--out_dir", folder / "tokenizer"],
        ["prepare", "--data_path", data, "--tokenizer", tokenizer_file, "--out", folder / "ids"],
        ["export", run, folder / "hf"],
        ["report", run],
        ["baseline", run, Path(f"{run}.json")],
    ]:
        main(list(map(str, command)))
        shown = "".join(capsys.readouterr()) + "".join(caplog.messages)
        assert r"\x1b[2J\x9b\nforged" in shown and not any(raw in shown for raw in ("\x1b", "\x9b", "\nforged")), (
            command
        )
        caplog.clear()


def test_a_run_without_an_end_can_be_read(make_config):
    config = fit(make_config(max_steps=10**15, stop_step=1, dist_timeout=1e10))
    assert main(["eval", config.out_dir]) == 0


def test_a_bad_layout_of_a_large_job_is_refused(capsys):
    flags = "--dry_run --world_size 5040 --tp 11 --cp 2 --ep 2 --pp 2 --shard_size 2"
    assert "the nearest layout" in one_line(capsys, "pretrain", *flags.split())


def test_names_that_cannot_be_used(tmp_path, capsys):
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    assert "cannot use" in one_line(capsys, "pretrain", "--out_dir", tmp_path / "loop")
    assert "cannot use" in one_line(capsys, "replay", "a" * 300)
    assert "not valid text" in one_line(capsys, "pretrain", "--eos_token", "\udcff")
