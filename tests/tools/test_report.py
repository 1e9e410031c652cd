import json
import math
import re
import shutil
from base64 import b64decode
from dataclasses import replace
from html.parser import HTMLParser
from itertools import product
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from matplotlib.image import imread

from minilm import Config, Decoder, Trainer
from minilm.cli import main
from minilm.run.folder import RunFolder
from minilm.run.metrics import Series
from minilm.tools import plots, report, study
from tests.helpers import TINY, at_steps, column, fit, metrics, succeed
from tests.trainer.test_evaluation import windowed

HOSTILE = "<img src=x onerror=alert(1)> & $\\frac{ 语料"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.text = set(), {}, []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if source := dict(attributes).get("src") or dict(attributes).get("href"):
            self.images[dict(attributes)["alt"]] = b64decode(
                source.removeprefix("data:image/svg+xml;base64,"), validate=True
            )

    def handle_data(self, text):
        self.text.append(text.strip())


@pytest.fixture(scope="module")
def runs(tmp_path_factory, corpus, tokenizer_file):
    folder, base = tmp_path_factory.mktemp("runs"), TINY | {"data_path": corpus, "tokenizer": tokenizer_file}
    moe = Config(
        **base, out_dir=folder / HOSTILE, use_moe=True, profile=True, eval_interval=4, wandb_project="</td><script>"
    )
    at_steps(Trainer(moe), [5], "layers.0.self_attn", lambda output: output * math.nan).fit()
    return Path(fit(Config(**base, out_dir=folder / "dense")).out_dir), Path(moe.out_dir)


@pytest.fixture
def run(runs, tmp_path):
    return Path(shutil.copytree(runs[0], tmp_path / "copy"))


def test_the_page_has_every_plot_and_users_text_as_text(runs, tmp_path):
    assert main(["report", *map(str, runs), "--out", str(tmp_path / "new/page.html")]) == 0
    page = Page(tmp_path / "new/page.html")
    assert list(page.images) == [*(panel.title for panel in plots.PANELS), "Expert load at step 12"]
    assert not page.tags & {"script", "link", "a"} and HOSTILE in page.text
    assert not any(ElementTree.fromstring(image).findall(".//{*}img") for image in page.images.values())
    ranking = page.text[: page.text.index("Each run")]
    assert {"use_moe", "eval_interval", "</td><script>"} <= set(ranking) and "dim" not in ranking


def test_a_plot_has_the_runs_values_and_marks_its_skipped_step(runs):
    curve, _, marks = plots.draw(plots.PANELS[1], {"run": [RunFolder(runs[1]).history()]}).axes[0].lines
    lines = [json.loads(line) for line in (runs[1] / "metrics.jsonl").read_text().splitlines()]
    assert curve.get_xydata().tolist() == [[line["step"], line["loss"]] for line in lines if line["step"] != 5]
    assert marks.get_xdata().tolist() == [5]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, corpus, tokenizer_file):
    folder, base = tmp_path_factory.mktemp("sweep"), TINY | {"data_path": corpus, "tokenizer": tokenizer_file}
    for rate, seed in product([0.0001, 0.01], range(3)):
        settings = {"learning_rate": rate, "seed": seed, "sample_prompt": "<b>the", "eval_interval": 6}
        trainer = Trainer(Config(**base | settings, out_dir=folder / f"rate-{rate}/seed-{seed}"))
        for stats in trainer.steps():
            trainer.log({"mine <i> $^": stats.step * seed})
    return folder


def groups_in(minilm, *paths):
    status, out, _ = minilm("report", *paths, "--json")
    assert status == 0
    return json.loads(out)["groups"]


def test_a_sweep_is_ranked_with_its_seeds_grouped(minilm, sweep):
    for group, rate in zip(groups_in(minilm, sweep), [0.01, 0.0001], strict=True):
        assert group["runs"] == [str(sweep / f"rate-{rate}/seed-{seed}") for seed in range(3)]
        losses = [metrics(Config(out_dir=run))[-1]["val_loss"] for run in group["runs"]]
        assert (group["val_loss"], group["val_loss_std"]) == pytest.approx((np.mean(losses), np.std(losses, ddof=1)))
        assert group["settings"]["learning_rate"] == rate

    page = Page(sweep / "report.html")
    assert "mine <i> $^" in page.images and page.text.count("<b>the") > 6 and "i" not in page.tags
    assert all(b"1. rate-0.01/seed-*" in image for image in page.images.values())
    assert {"step", "tokens", "minutes"} <= set(page.text)


def test_a_line_is_the_mean_of_the_seeds_and_its_band_their_range(sweep):
    seeds = [RunFolder(run).history() for run in sorted(sweep.glob("rate-0.01/*"))]
    losses = np.array([run["loss"].values for run in seeds])
    axes = plots.draw(plots.PANELS[1], {"all": seeds}, "tokens").axes[0]
    assert axes.lines[0].get_xydata() == pytest.approx(np.c_[128 * np.arange(1, 13), losses.mean(axis=0)])
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {*losses.min(axis=0), *losses.max(axis=0)}


def test_smoothing_removes_noise_and_does_not_lag():
    steps = np.arange(1.0, 5001)
    at, values = plots.smoothed(Series(steps, steps / 1000 + np.random.RandomState(0).randn(5000)))
    assert abs(values - at / 1000)[5:-5].max() < 0.25


def test_branches_group_and_unequal_runs_are_not_mixed(minilm, sweep, tmp_path, caplog):
    for seed in range(2):
        fit(
            Config(
                branch_from=sweep / f"rate-0.01/seed-{seed}",
                max_steps=24,
                stop_step=20 + 4 * seed,
                out_dir=tmp_path / f"on/{seed}",
            )
        )
    fit(Config(branch_from=sweep / "rate-0.0001/seed-0", max_steps=24, learning_rate=0.01, out_dir=tmp_path / "other"))
    (tmp_path / "other/inner").mkdir()
    (tmp_path / "other/inner/run.json").write_text("{}")
    alone, both = sorted(groups_in(minilm, tmp_path), key=lambda group: len(group["runs"]))
    assert (alone["step"], alone["val_loss_std"]) == (24, None) and (both["step"], both["unfinished"]) == (18, 1)
    assert "left out" in caplog.text


@pytest.fixture(scope="module")
def trained_family(tmp_path_factory, corpus, tokenizer_file):
    """Two seeds of a trunk, its cooldown from step 8, and a branch of that from 16 with twice the batch."""
    folder, base = tmp_path_factory.mktemp("family"), TINY | {"data_path": corpus, "tokenizer": tokenizer_file}
    for seed in range(2):
        trunk, cooldown, last = (folder / f"{name}/seed-{seed}" for name in ("trunk", "cooldown", "last"))
        fit(Config(**base | {"seed": seed, "eval_interval": 4}, save_interval=8, out_dir=trunk))
        fit(Config(branch_from=trunk / "checkpoints/step-00000008", max_steps=16, out_dir=cooldown))
        fit(Config(branch_from=cooldown, max_steps=20, global_batch_size=8, out_dir=last))
    return folder


@pytest.fixture
def family(trained_family, tmp_path):
    """A copy in which a step of seed 0 took one minute, and one of seed 1 three."""
    folder = Path(shutil.copytree(trained_family, tmp_path / "family"))
    for run in folder.glob("*/seed-*"):
        (run / "run.json").write_text((run / "run.json").read_text().replace(str(trained_family), str(folder)))
        seconds, tokens = 60 if run.name == "seed-0" else 180, 256 if run.parent.name == "last" else 128
        timing = {"step_time_ms": 1000 * seconds, "tokens_per_s": tokens / seconds}
        lines = [json.dumps(line | timing) + "\n" for line in metrics(Config(out_dir=run))]
        (run / "metrics.jsonl").write_text("".join(lines))
    return folder


def drawn(paths, axis):
    """Return the lines of the validation loss from left to right, and where each group says that it begins."""
    groups = study.ranked(study.find_runs(paths))
    axes = plots.draw(plots.PANELS[0], {group.name: group.runs for group in groups}, axis).axes[0]
    lines = sorted((line.get_xydata() for line in axes.lines if len(line.get_xdata())), key=lambda line: line[0, 0])
    return lines, [group.differing["branch_from"] for group in groups]


@pytest.mark.parametrize("reported", [["trunk", "cooldown", "last"], ["last"], ["moved", "last"]], ids=" ".join)
@pytest.mark.parametrize(
    ("axis", "places"), [("step", [8, 16, 20]), ("tokens", [1024, 2048, 3072]), ("minutes", [16, 32, 40])]
)
def test_a_branch_goes_on_from_its_parent(family, reported, axis, places):
    if "moved" in reported:
        (family / "trunk").rename(family / "moved")
    (trunk, cooldown, last), origins = drawn([family / name for name in reported], axis)
    assert [cooldown[0, 0], last[0, 0], last[-1, 0]] == pytest.approx(places)
    assert cooldown[0] == pytest.approx(trunk[1]) and last[0] == pytest.approx(cooldown[-1])
    assert len(trunk) == (2 if reported == ["last"] else 3)
    assert "cooldown/seed-* at step 16" in origins


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_lost_parent_is_named_and_its_branch_keeps_its_place(family, runs, is_replaced):
    cooldown = family / "cooldown/seed-1"
    shutil.rmtree(family / "trunk")
    if is_replaced:
        shutil.copytree(runs[0], family / "trunk/seed-1")
    for axis, places in [("step", [12, 16]), ("tokens", [1536, 2048]), ("minutes", [36, 48])]:
        (line,), origins = drawn([cooldown], axis)
        assert line[:, 0] == pytest.approx(places) and origins == ["trunk/seed-1 at step 8 (not found)"]
    assert main(["report", str(cooldown)]) == 0
    text = Page(cooldown / "report.html").text
    assert origins[0] in text and any("minutes are estimated" in each for each in text)


def test_extra_settings_part_groups_and_a_wide_table_is_spread(sweep, monkeypatch):
    monkeypatch.setattr(report, "_plots", lambda _: [])
    seeds, names = study.find_runs([sweep / "rate-0.01"]), [f"my_setting_{number}" for number in range(20)]
    for run in seeds:
        run.settings["extra"] = {}
    assert not any("extra" in name for name in study.settings_of(seeds[0]))
    seeds[0].settings["extra"] = dict.fromkeys(names, 7)
    groups = sorted(study.ranked(seeds), key=lambda group: len(group.runs))
    assert [group.to_json()["settings"] for group in groups] == [
        {f"extra.{name}": value for name in names} for value in (7, None)
    ]
    tables = report.page(groups).partition("Each run")[0].split("<table>")[1:]
    heads = [re.findall("<th>(.*?)</th>", table) for table in tables]
    assert [head for each in heads for head in each if "extra" in head] == [f"extra.{name}" for name in names]
    assert all(len("".join(each)) < 120 for each in heads) and all(groups[0].name in table for table in tables)


def test_runs_with_another_past_are_no_seeds_of_one(minilm, make_config, tmp_path):
    fit(replace(fit(make_config("all/extended", max_steps=2)), max_steps=4))
    fit(make_config("all/straight", max_steps=4))
    for momentum in (0, 0.9):
        config = make_config(f"all/sgd-{momentum}", max_steps=4)
        Trainer(config, optimizer_fn=lambda model, _, m=momentum: torch.optim.SGD(model.parameters(), 0.1, m)).fit()
    for rate in (0.001, 0.03):
        run = fit(make_config(f"{rate}", learning_rate=rate, max_steps=1))
        for steps, name in [(2, f"{rate}-2"), (3, f"all/{rate}-3")]:
            run = fit(Config(branch_from=run.out_dir, learning_rate=0.005, max_steps=steps, out_dir=tmp_path / name))
    assert len(groups_in(minilm, tmp_path / "all")) == 6


def test_models_of_other_classes_are_told_apart(minilm, make_config, tmp_path):
    for name, model_fn in [("a", windowed), ("b", Decoder)]:
        Trainer(make_config(name), model_fn=model_fn).fit()
    assert len(groups_in(minilm, tmp_path)) == 2
    assert "Decoder with 2 Windowed" in minilm("report", tmp_path)[1]


def test_compare_points_to_the_report(minilm, sweep):
    status, _, error = minilm("compare", sweep / "rate-0.0001/seed-0", sweep / "rate-0.01/seed-0")
    assert status == 1 and "regression check" in error and "minilm report" in error


def test_a_million_steps_stay_light_and_keep_their_spikes(runs):
    steps, history = np.arange(1.0, 1_000_001), RunFolder(runs[0]).history()
    values = 3 + np.random.RandomState(0).rand(len(steps))
    values[[17, 654_321, 654_322]] = 1, 50, math.nan
    history.series = {"loss": Series(steps, values), "skipped": Series(steps, steps % 2)}
    figure = plots.draw(plots.PANELS[1], {"run": [history]})
    points = figure.axes[0].lines[0].get_xydata().tolist()
    assert [18, 1] in points and [654_322, 50] in points
    assert len(plots.encoded(figure, "svg")) < 150_000


@pytest.mark.plot
def test_a_run_in_progress_is_reported_and_left_alone(make_config):
    config = make_config(profile=True)
    folder = Path(config.out_dir)
    for stats in Trainer(config).steps():
        if stats.step == 3:
            whole = (folder / "metrics.jsonl").read_bytes()
            (folder / "metrics.jsonl").write_bytes(whole + b'{"step": 4, "lo')
            assert main(["report", str(folder)]) == 0
            assert "3 of 12" in Page(folder / "report.html").text and not (folder / "loss.png").exists()
            (folder / "metrics.jsonl").write_bytes(whole)
    picture = imread(folder / "loss.png")
    assert (picture[..., 2] - picture[..., 0] > 0.3).sum() > 300, "no blue curve"
    fit(replace(config, overwrite=True, stop_step=1))
    assert not (folder / "loss.png").exists()


@pytest.mark.parametrize("command", ["report {}", "baseline {} {}.json", "compare {} {}"])
@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("run.json", None, "not a run folder"),
        ("run.json", lambda text: text[:50], "damaged"),
        ("metrics.jsonl", None, "no step"),
        ("metrics.jsonl", lambda text: text[:400] + text[450:].replace('"', "", 1), "metrics.jsonl, line "),
        ("metrics.jsonl", lambda text: text + text, "line 13"),
        ("metrics.jsonl", lambda _: '{"epoch": 1}\n', "line 1"),
        ("metrics.jsonl", lambda text: text + '{"step": 13, "lr": 1}\n', "line 13"),
        ("run.json", lambda text: text.replace('"steps": 12', '"steps": null'), "damaged"),
        ("usage.json", lambda _: "[]", "usage.json is damaged"),
    ],
)
def test_a_torn_or_foreign_run_gets_one_message(run, capsys, command, file, change, message):
    (run / file).write_text(change((run / file).read_text())) if change else (run / file).unlink()
    assert main([word.format(run, run) for word in command.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_another_file_is_not_replaced(run):
    before = (run / "metrics.jsonl").read_bytes()
    assert main(["report", str(run), "--out", str(run / "metrics.jsonl")]) == 2
    assert main(["baseline", str(run), str(run / "metrics.jsonl")]) == 2
    assert main(["report", str(run), "--out", "."]) == main(["baseline", str(run), "."]) == 2
    assert (run / "metrics.jsonl").read_bytes() == before


def count_visits(config):
    trainer, visits = Trainer(config), torch.zeros(2, 4)

    def count(layer):
        def hook(_module, _inputs, scores):
            if torch.is_grad_enabled():
                visits[layer] += scores.topk(2).indices.flatten().bincount(minlength=4)

        return hook

    for layer in range(2):
        trainer.model.layers[str(layer)].mlp.gate.register_forward_hook(count(layer))
    trainer.fit()
    return visits


def test_expert_load_is_over_all_ranks_and_micro_batches(make_config):
    config = make_config(use_moe=True, max_steps=1, accumulation_steps=2)
    visits = sum(succeed(2, count_visits, config))
    load, usage = visits / visits.mean(), RunFolder(Path(config.out_dir)).history().usage
    assert usage["expert_load"] == pytest.approx(load.numpy()) and len(usage["memory"]) == 2
    assert [*column(config, "expert_load_min"), *column(config, "expert_load_max")] == pytest.approx(
        [load.min().item(), load.max().item()]
    )
