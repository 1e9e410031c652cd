import json
import math
import os
import pty
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from minilm import load
from minilm.data.tokenizer import Tokenizer
from minilm.model.generate import generate
from tests.helpers import ROOT, as_flags, checkpoints, documents, fit, free_port, metrics, snapshot, write_jsonl


def test_pretrain_summarises_then_prints_plain_lines(minilm, make_config):
    status, out, _ = minilm("pretrain", *as_flags(make_config(log_interval=4)))
    assert status == 0 and "\r" not in out
    for expected in ("25,152 parameters", "128 tokens per step", "cpu, float32", "one process", "step 8/12  loss"):
        assert expected in out
    assert "tokens/s" in out and " left" in out and "val_bpb" in out


def test_a_terminal_gets_a_progress_bar(make_config):
    screen, terminal = pty.openpty()
    command = [sys.executable, ROOT / "train/pretrain.py", *as_flags(make_config())]
    subprocess.run(command, stdout=terminal, check=True)
    shown = os.read(screen, 1 << 16).decode()
    assert "100% |" in shown and "12/12, loss" in shown and "step 10/12" not in shown


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data_path {}/corpos.jsonl", "does not exist"),
        ("--data_path {}/empty.jsonl", "is empty"),
        ("--data_path {}/one.jsonl", "less than one batch"),
        ("--data_path {}/few.jsonl --batch_size 64", "less than one batch"),
        ("--val_path {}/absent", "--val_path"),
        ("--tokenizer {}/absent.json", "cannot read the tokenizer"),
        ("--vocab_size 100", "below the tokenizer's 300"),
        ("--max_step 3", "did you mean --max_steps"),
        ("--n_heads 5", "does not divide"),
        ("--global_batch_size 6", "does not divide"),
        ("--device cuda:99", "not available"),
        ("--device tpu", "unknown device"),
        ("--data_path {0} --out_dir {0}", "is a data folder"),
        ("--out_dir {}/empty.jsonl/run", "is a file"),
    ],
)
def test_bad_input_is_one_line_and_touches_nothing(minilm, make_config, tmp_path, flags, message):
    config = fit(make_config(max_steps=1))
    for name, count in [("empty", 0), ("one", 1), ("few", 12)]:
        write_jsonl(tmp_path / f"{name}.jsonl", documents(count))
    config = replace(config, overwrite=True, data_path=[] if "--data_path" in flags else config.data_path)
    before = snapshot(tmp_path)
    status, out, err = minilm("pretrain", *as_flags(config), *flags.format(tmp_path).split())
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pretrian", "did you mean pretrain"),
        ("eval", "required"),
        ("eval {}", "not a run folder"),
        ("generate {} --temprature 1", "did you mean --temperature"),
        ("generate {} --top_p 2", "between 0 and 1"),
        ("replay {}", "not an incident"),
        ("tokenizer --out_dir {} --vocab_size many", "whole number"),
    ],
)
def test_bad_input_to_the_other_commands(minilm, tmp_path, line, message):
    status, out, err = minilm(*line.format(tmp_path).split())
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


def test_under_torchrun_bad_input_is_said_once(make_config):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={free_port()}"]
    flags = as_flags(make_config(global_batch_size=5))
    result = subprocess.run([*command, "-m", "minilm", "pretrain", *flags], capture_output=True, text=True, cwd=ROOT)
    assert result.stderr.count("does not divide among 2 processes") == 1 and "exitcode: 2" in result.stderr


def test_a_closed_pipe_and_an_unfinished_generator_cost_nothing(make_config):
    code = "import sys, minilm.cli; assert minilm.cli.main(['pretrain', *sys.argv[1:], '--stop_step', '2']) == 0\n"
    code += "steps = minilm.Trainer(minilm.Config.from_args(sys.argv[1:])).steps(); next(steps)"
    config, (reader, writer) = make_config(), os.pipe()
    os.close(reader)
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    subprocess.run([sys.executable, "-c", code, *as_flags(config)], stdout=writer, env=buffered, cwd=ROOT, check=True)
    assert checkpoints(config) == [2, 3]


def test_divergence_is_exit_3(minilm, make_config):
    status, _, err = minilm("pretrain", *as_flags(make_config(learning_rate=1e30, max_steps=50)))
    assert status == 3 and "minilm replay" in err


def test_help_and_import_need_no_heavy_library():
    commands = [["--help"], ["sft", "--help"], ["pretrain", "--help"], ["pretrain", "--dry_run", "--dim", "16"]]
    code = f"import sys, minilm.cli; assert not any(map(minilm.cli.main, {commands})) and 'torch' not in sys.modules\n"
    code += "minilm.Trainer; assert not {'datasets', 'wandb'} & sys.modules.keys()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0 and "--learning_rate" in result.stdout, result.stderr


def test_a_mistyped_flag_of_any_command_needs_no_heavy_library():
    code = "import sys; from minilm.cli import COMMANDS, main\n"
    code += "assert all(main([name, '--no_such_flag']) == 2 for name in COMMANDS) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], capture_output=True, cwd=ROOT, check=True)


def test_no_command_imports_an_extra_before_it_needs_it():
    code = "import pkgutil, sys, minilm.cli\n"
    code += "for each in pkgutil.iter_modules(minilm.cli.__path__, 'minilm.cli.'): __import__(each.name)\n"
    code += "assert not {'PIL.ImageOps', 'transformers', 'gguf'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_eval_repeats_the_last_validation_and_takes_other_data(minilm, make_config, tmp_path):
    config = fit(make_config())
    result = json.loads(minilm("eval", config.out_dir, "--json")[1])
    last = metrics(config)[-1]
    assert [result[name] for name in ("loss", "bpb", "perplexity")] == pytest.approx(
        [last["val_loss"], last["val_bpb"], math.exp(last["val_loss"])]
    )
    other = write_jsonl(tmp_path / "other.jsonl", ["the cat", "猫"])
    assert json.loads(minilm("eval", config.out_dir, "--data-path", other, "--json")[1])["bytes"] == 10


def test_generate_is_repeatable_by_seed(minilm, make_config):
    run = fit(make_config()).out_dir
    first, again, other = (
        minilm("generate", run, "--prompt", "猫 <|endoftext|>", "--seed", seed) for seed in (1, 1, 2)
    )
    assert first == again != other and first[1].startswith("猫 <|endoftext|>")


def test_cached_generation_matches_uncached_and_outlasts_the_context(make_config):
    model, tokenizer = load(fit(make_config(max_steps=30, vocab_size=320)).out_dir)
    prompt = tokenizer.encode("doc 0-1: the")
    tokens = list(prompt)
    while len(tokens) <= 32:
        tokens.append(int(model(torch.tensor([tokens]))[0, -1].argmax()))
    generated = list(generate(model, prompt, -1, tokenizer.vocab_size, 80, temperature=0))
    assert len(generated) == 80 and [*prompt, *generated][:33] == tokens
    wild = [
        list(generate(model, prompt, tokenizer.eos_id, tokenizer.vocab_size, 400, temperature=100, seed=seed))
        for seed in range(3)
    ]
    assert max(map(max, wild)) < 300 and min(map(len, wild)) < 400  # no padding id, and an end token stops it


def test_the_tokenizer_command(minilm, corpus, tmp_path):
    command = ("tokenizer", "--data_path", corpus, "--vocab_size", 290, "--out_dir", tmp_path, "--eos_token", "<end>")
    assert minilm(*command)[0] == 0
    trained = Tokenizer.load(str(tmp_path))
    assert (trained.vocab_size, trained.eos_token) == (290, "<end>")
    assert minilm(*command)[0] == 2 and minilm(*command, "--overwrite")[0] == 0


def test_chinese_text_gets_a_tokenizer_of_whole_characters(make_config, real_text):
    config = fit(make_config(data_path=real_text / "zh.val.jsonl", tokenizer=None, vocab_size=3000, max_steps=1))
    tokenizer = load(Path(config.out_dir))[1]
    assert len(tokenizer.encode("話說天下大勢")) <= 6
