"""The dry run and the plan, as a user meets them."""

import json
import os
import shlex
from dataclasses import replace
from functools import partial

import pytest
import torch

from minilm import Config, InputError, Trainer, dry_run
from minilm.cli import main
from minilm.config.hardware import Hardware
from minilm.config.spec import resolve
from minilm.simulate.fit import largest_micro_batch
from minilm.simulate.routing import routing_margin
from minilm.simulate.worker import simulate
from tests.helpers import TINY, spawn, succeed
from tests.simulate.test_accuracy import SHAPE, real_peak, simulated


@pytest.fixture
def quickly(monkeypatch):
    """Simulate in processes that have torch imported already."""

    def ask(request):
        (answer,) = spawn(1, simulate, request)
        if isinstance(answer, Exception):
            raise answer
        return answer

    monkeypatch.setattr("minilm.simulate.request.ask", ask)


@pytest.fixture
def minilm(capsys, quickly, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command):
        status, said = main(shlex.split(command)), capsys.readouterr()
        assert not list(tmp_path.iterdir())
        return status, json.loads(said.out) if "--json" in command and said.out else said.out, said.err

    return run


def test_a_lambda_is_simulated_and_this_process_stays_as_it_was(tmp_path, capfd):
    width, config = 48, Config(**TINY, data_path="absent.jsonl", out_dir=tmp_path / "out", vocab_size=100)
    config.optimizer = "adamw"  # Muon would warn that this model has no blocks
    before = torch.get_rng_state(), dict(os.environ), torch.UntypedStorage.resize_, replace(config)
    report = dry_run(
        config,
        world_size=8,
        target="h100",
        model_fn=lambda c: (
            print("built") or torch.nn.Sequential(torch.nn.Embedding(c.vocab_size, width), torch.nn.Linear(width, 100))
        ),
    )
    assert (report.parameters, report.fits, len(report.ranks)) == (2 * 48 * 100 + 100, True, 1)
    assert torch.equal(before[0], torch.get_rng_state()) and not torch.distributed.is_initialized()
    assert before[1:] == (dict(os.environ), torch.UntypedStorage.resize_, config) and not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "built\n")


def masked_loss(logits, batch):
    return logits[batch.targets > 3].sum()


def reading_loss(logits, batch):
    return logits.sum() * logits.max().item()


@pytest.mark.parametrize(
    ("loss_fn", "name"), [(masked_loss, "aten.(index|nonzero)"), (reading_loss, "aten._local_scalar_dense")]
)
def test_what_cannot_be_simulated_is_named(quickly, loss_fn, name):
    with pytest.raises(InputError, match=rf"cannot simulate {name}.*test_dry_run.py:\d+: it depends on values"):
        dry_run(Config(**TINY), loss_fn=loss_fn)


class Wary(torch.optim.SGD):
    def step(self):
        if not self.param_groups[0]["params"][0].grad.isnan().any():
            super().step()


def test_an_optimizer_that_decides_by_values_is_named(quickly):
    with pytest.raises(InputError, match=r"cannot simulate aten\._local_scalar_dense"):
        dry_run(Config(**TINY), optimizer_fn=wary)


def wary(model, _config):
    return Wary(model.parameters())


def give(model, _config):
    return model


def test_weights_made_beforehand_are_refused_not_overlooked(quickly):
    with pytest.raises(InputError, match="have it build the model"):
        dry_run(Config(**TINY), model_fn=partial(give, torch.nn.Embedding(6400, 64)))


def encoder(dropout, config):
    layer = torch.nn.TransformerEncoderLayer(16, 4, 16, dropout, batch_first=True)
    return torch.nn.Sequential(torch.nn.Embedding(config.vocab_size, 16), layer, torch.nn.Linear(16, config.vocab_size))


def test_attention_dropout_keeps_no_scores_on_a_gpu(quickly):
    config = Config(max_seq_len=2048, vocab_size=16)
    plain, dropping = (dry_run(config, model_fn=partial(encoder, p)).ranks[0].peak_allocated_bytes for p in (0, 0.1))
    assert plain < dropping < 1.5 * plain


def test_the_json_answer(minilm):
    status, answer, _ = minilm("pretrain --dry_run --json --n_layers 1 --data_path absent --tokenizer absent.json")
    (rank,) = answer["ranks"]
    assert (status, answer["fits"], answer["parameters"], rank["rank"]) == (0, None, 1_016_320, 0)
    assert sum(rank["breakdown"].values()) == rank["peak_allocated_bytes"] < rank["peak_reserved_bytes"]
    assert "tokenizer is not at hand" in answer["notes"][0]


@pytest.mark.parametrize(("target", "status", "verdict"), [("rtx4090", 0, "fits: "), ("0.6GiB", 1, "does not fit: ")])
def test_the_verdict_sets_the_status(minilm, target, status, verdict):
    actual, text, _ = minilm(f"pretrain --dry_run --use_moe --n_layers 1 --batch_size 16 --target {target}")
    assert actual == status and text.startswith(verdict)
    for expected in ("peak reserved", "expandable_segments", "|backward", "For the steps and hours, give"):
        assert expected in text


@pytest.mark.parametrize("one_word", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["text", "one word"])
def test_the_verdict_allows_for_uneven_routing(quickly, make_config, tmp_path, one_word):
    config = make_config(**SHAPE | {"ffn_dim": 512}, use_moe=True, ep=2, experts_per_token=1, n_layers=1, seed=0)
    if one_word:  # all tokens then choose the same expert, which is the worst that can happen
        (tmp_path / "word.txt").write_text(" the" * 20_000)
        config = replace(config, data_path=tmp_path / "word.txt")
    (real,) = max(succeed(2, real_peak, config, {}))
    report = dry_run(config, world_size=2, target="cpu")
    error = 0.005 if one_word else 0  # the margin is then used up, and the dry run's usual error shows
    assert replace(report, usable_bytes=int((1 - error) * real) - 1).fits is False
    assert replace(report, usable_bytes=int((1.01 if one_word else 1.5) * real)).fits
    assert "uneven routing that sends a rank 2 times an even share" in report.verdict


@pytest.mark.parametrize(
    ("changes", "margin"),
    [
        ({}, 3.5),
        ({"recompute": "selective"}, 11),
        ({"pp": 2, "first_k_dense_replace": 4, "accumulation_steps": 2}, 6),  # the first rank has 4 layers of experts
        ({"experts_per_token": 32}, 2),  # no expert can get a token twice
        ({"ep": 1}, 1),
    ],
    ids=str,
)
def test_the_margin_for_routing_grows_where_fewer_layers_even_it_out(changes, margin):
    config = Config(**{"use_moe": True, "n_experts": 64, "ep": 16, "n_layers": 16} | changes)
    assert routing_margin(resolve(config, 32)) == margin


def test_the_batch_that_is_chosen_allows_for_uneven_routing(quickly):
    config = Config(**TINY | SHAPE | {"ffn_dim": 512, "n_layers": 1, "batch_size": 16}, use_moe=True, ep=2)
    spec, host = resolve(config, 2), Hardware("cpu")
    even = simulated(config, 2).peak_reserved_bytes
    assert largest_micro_batch(spec, host, usable=int(1.2 * even)) == 8


def test_a_rank_with_less_gets_its_own_entry(minilm):
    flags = "--use_moe --n_experts 6 --n_layers 1 --ffn_dim 2048 --batch_size 1 --optimizer adamw --parallel fsdp"
    _, answer, _ = minilm(f"pretrain --dry_run --json --target cpu --world_size 4 {flags}")
    first, last = answer["ranks"]
    assert (first["rank"], last["rank"]) == (0, 3)
    assert first["breakdown"]["optimizer"] - last["breakdown"]["optimizer"] == 2 * 4 * 2 * (3 * 2048 + 1) * 128


def test_each_stage_of_a_pipeline_gets_its_own_entry(minilm):
    flags = "--n_layers 3 --n_heads 4 --max_seq_len 64 --tp 2 --pp 2 --parallel fsdp --world_size 8 --target ascend910b"
    status, text, _ = minilm(f"pretrain --dry_run {flags}")
    assert status == 0 and "stage 0, layers 0 to 1: ranks 0 to 3\n" in text
    assert "stage 1, layers 2 to 2: ranks 4 to 7\n" in text and "fsdp over 2 processes, tp 2, pp 2" in text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("pretrain --dry_run --target h1000", "h100, h200, b200, ascend910b, ascend910c, or a size"),
        ("pretrain --dry_run --target 24", "such as 24GiB"),
        ("pretrain --dry_run --world_size 0", "at least 1"),
        (
            "pretrain --dry_run --world_size 3 --global_batch_size 64",
            "a multiple of 3, or one of [1, 2, 4, 8, 16, 32, 64]",
        ),
        ("pretrain --dry_run --device tpu", "unknown device"),
        ("pretrain --dry_run --world_size 8 --pp 3", "the nearest layout for 8 process(es) is --pp 4"),
        ("pretrain --world_size 8", "add --dry_run"),
        ("pretrain --target h100", "add --dry_run"),
        ("plan --world_size 8", "needs --target"),
        ("plan --target h100 --world_size 3 --global_batch_size 64", "does not divide"),
    ],
)
def test_bad_input(minilm, command, message):
    status, out, error = minilm(command)
    assert (status, out, error.count("\n")) == (2, "", 1) and message in error


def test_a_dry_runs_settings_never_train():
    with pytest.raises(InputError, match=r"minilm\.dry_run"):
        Trainer(Config(dry_run=True))


WIDE = "--dim 4096 --n_layers 2 --max_seq_len 2048 --data_path 'my data.jsonl'"


@pytest.mark.slow
def test_a_plans_commands_fit_and_keep_the_global_batch(minilm):
    status, found, _ = minilm(f"plan {WIDE} --batch-size=32 --recompute none --world_size 2 --target 9GiB --json")
    times = [option["estimated_step_seconds"] for option in found["options"]]
    assert status == 0 and len(times) == 3 and times == sorted(times)
    assert minilm(f"pretrain {WIDE} --batch_size 32 --world_size 2 --target 9GiB --dry_run")[0] == 1
    for option in found["options"]:
        launcher, _, command = option["command"].partition(" -m minilm ")
        config = Config.from_args(shlex.split(command)[1:])
        assert (launcher, config.global_batch_size, config.data_path) == (
            "torchrun --nproc_per_node 2",
            64,
            ["my data.jsonl"],
        )
        _, answer, _ = minilm(f"{command} --dry_run --json --world_size 2 --target 9GiB")
        assert answer["fits"] and answer["ranks"][0]["peak_reserved_bytes"] == option["peak_reserved_bytes"]


@pytest.mark.slow
def test_a_plan_keeps_the_degrees_that_it_is_given(minilm):
    status, found, _ = minilm(f"plan {WIDE} --tp 2 --pp 2 --global_batch_size 8 --world_size 8 --target 8GiB --json")
    assert status == 0 and found["options"]
    for option in found["options"]:
        assert "--tp 2 --pp 2" in option["command"] and option["data_parallel_ranks"] == 2
        assert option["accumulation_steps"] * option["batch_size"] == 4 and option["accumulation_steps"] >= 2


@pytest.mark.slow
def test_a_plan_says_how_many_devices_would_do(minilm):
    flags = "--dim 2048 --n_layers 12 --max_seq_len 256 --global_batch_size 8 --optimizer adamw --target 6GiB"
    status, text, error = minilm(f"plan {flags}")
    assert status == 1 and "4 devices would" in error and "torchrun --nproc_per_node 4" in text
    assert minilm(f"pretrain {flags} --dry_run --world_size 2 --batch_size 1 --parallel fsdp --recompute full")[0] == 1


def test_a_plan_says_when_no_number_would(minilm):
    status, _, error = minilm("plan --preset llama3-8b --target 4GiB --world_size 8")
    assert status == 1 and "more devices would not help" in error
