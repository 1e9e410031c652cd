import json
import math
import shutil
from base64 import b64decode
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.image import imread

from minilm import Config, Trainer
from minilm.cli import main
from minilm.run import plots
from minilm.run.folder import RunFolder
from minilm.run.metrics import Series
from tests.helpers import TINY, at_steps, column, fit, succeed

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
    differing = page.text[page.text.index("Settings that differ") : page.text.index("Settings in common")]
    assert {"use_moe", "eval_interval", "</td><script>"} <= set(differing) and "dim" not in differing


def test_a_plot_has_the_runs_values_and_marks_its_skipped_step(runs):
    curve, marks = plots.draw(plots.PANELS[0], [RunFolder(runs[1]).history()]).axes[0].lines
    lines = [json.loads(line) for line in (runs[1] / "metrics.jsonl").read_text().splitlines()]
    assert curve.get_xydata().tolist() == [[line["step"], line["loss"]] for line in lines if line["step"] != 5]
    assert marks.get_xdata().tolist() == [5]


def test_a_million_steps_stay_light_and_keep_their_spikes(runs):
    steps, history = np.arange(1.0, 1_000_001), RunFolder(runs[0]).history()
    values = 3 + np.random.RandomState(0).rand(len(steps))
    values[[17, 654_321, 654_322]] = 1, 50, math.nan
    history.series = {"loss": Series(steps, values), "skipped": Series(steps, steps % 2)}
    figure = plots.draw(plots.PANELS[0], [history])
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
        ("config.yaml", None, "config.yaml"),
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
