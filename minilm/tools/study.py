"""The runs of a study: found in folders, grouped where they differ only in their seed, and ranked."""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from minilm.errors import InputError, brief, log
from minilm.files import RUN_FILE
from minilm.run.folder import RunFolder, keeper_of
from minilm.run.metrics import SCORES, History


@dataclass
class Group:
    runs: list[History]
    name: str = ""
    differing: dict[str, str] = field(default_factory=dict)  # the settings that are not the same in all groups

    @property
    def step(self) -> int | None:
        """The last step that all the group's runs have evaluated. A mean over unequal lengths would say nothing."""
        common = set.intersection(*(set(run.evaluated_steps.tolist()) for run in self.runs))
        return int(max(common)) if common else None

    def figure(self, name: str) -> tuple[float | None, float | None]:
        """Return a metric's mean and standard deviation over the seeds. Each is None if missing or not finite."""
        step, values = self.step, []
        for steps, each in (run[name] for run in self.runs):
            values += (each[-1:] if step is None else each[steps == step]).tolist()
        if not values or not all(map(math.isfinite, values)):
            return None, None
        return statistics.fmean(values), statistics.stdev(values) if values[1:] else None

    @property
    def unfinished(self) -> int:
        return sum(not run.is_finished for run in self.runs)

    def to_json(self) -> dict[str, Any]:
        mean, deviation = self.figure("val_loss")
        return {
            "name": self.name,
            "runs": [str(run.path) for run in self.runs],
            "val_loss": mean,
            "val_loss_std": deviation,
            "val_bpb": self.figure("val_bpb")[0],
            **{name: self.figure(name)[0] for name in score_names(self.runs)},
            "step": self.step,
            "unfinished": self.unfinished,
            "settings": {name: self.runs[0].settings.get(name) for name in self.differing},
        }


def find_runs(paths: Sequence[Path]) -> list[History]:
    """Read the runs at or under `paths`. An unreadable run under a path gets only a warning: it may have just begun."""
    runs: dict[Path, History] = {}
    for path in paths:
        inner = [] if (path / RUN_FILE).exists() else _run_folders(path)
        if not inner:
            runs[path.resolve()] = RunFolder(path).history()
        for folder in inner:
            try:
                runs[folder.resolve()] = RunFolder(folder).history()
            except InputError as error:
                log.warning("left out: %s", error)
    if not runs:
        raise InputError(f"no run in {paths[0]} has a step yet")
    return list(runs.values())


def _run_folders(root: Path) -> list[Path]:
    found = []
    for folder, inner, files in os.walk(root):
        if RUN_FILE in files:
            inner[:] = [
                name for name in inner if name not in ("checkpoints", "incidents") and not keeper_of(Path(name))
            ]
        inner.sort()
        linked = [Path(folder, name) for name in inner if Path(folder, name).is_symlink()]  # os.walk skips links
        found += [Path(folder)] * (RUN_FILE in files) + [each for each in linked if (each / RUN_FILE).exists()]
    return found


def ranked(runs: Sequence[History], metric: str = "val_loss") -> list[Group]:
    """Group the runs that differ only in their seed, and sort them by `metric`. Groups without it come last."""
    known = ["val_loss", "val_bpb", *score_names(runs)]
    if metric not in known:
        raise InputError(f"--rank_by takes one of {', '.join(known)}, not {brief(metric)}")
    alike = defaultdict(list)
    for run in runs:
        alike[repr([sorted(settings_of(run).items()), run.lineage])].append(run)
    groups = [Group(each) for each in alike.values()]
    settings, names = [settings_of(group.runs[0]) for group in groups], short_names(runs)
    keys = dict.fromkeys(key for each in settings for key in each)
    differing = [key for key in keys if len({each.get(key, "") for each in settings}) > 1]
    for group, own in zip(groups, settings, strict=True):
        group.differing = {key: own.get(key, "") for key in differing}
        first, *others = (names[run.path] for run in group.runs)
        shared = os.path.commonprefix([first, *others])  # noqa: RUF071 (seed-0 and seed-1 share more than a folder)
        group.name = first if not others else f"{shared}*" if shared else f"{first} and {len(others)} more"

    def badness(group: Group) -> float:
        mean = group.figure(metric)[0]
        return math.inf if mean is None else -mean if metric.startswith("score/") else mean

    return sorted(groups, key=badness)


def score_names(runs: Sequence[History]) -> list[str]:
    """Return the metrics that `--eval_tasks` has logged in any of the runs."""
    return list(dict.fromkeys(name for run in runs for name in run.series if name.startswith(SCORES)))


def settings_of(run: History) -> dict[str, str]:
    """Return a run's settings as text, without what differs between seeds: the seed, and the parent run's path."""
    settings = run.settings | {"branch_from": run.lineage.get("step") and f"step {run.lineage['step']}"}
    settings |= {"extended after step": run.lineage["extensions"]} if run.lineage["extensions"] else {}
    return {
        name: "" if value is None else " ".join(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in settings.items()
        if name not in ("seed", "optimizer_fn")
    }


def short_names(runs: Sequence[History]) -> dict[Path, str]:
    """Name each run by the end of its path, with as few parts as tell all the runs apart."""
    paths = {run.path for run in runs}
    depth = next(depth for depth in count(1) if len({path.parts[-depth:] for path in paths}) == len(paths))
    return {path: "/".join(path.parts[-depth:]) for path in paths}


def cautions(groups: Sequence[Group]) -> list[str]:
    """Return warnings about whatever makes the ranking unfair."""
    runs, notes = [run for group in groups for run in group.runs], []
    if len({run.lineage["tokenizer"] for run in runs}) > 1:
        notes.append("The tokenizers differ, so compare bits per byte, and not the loss.")
    if len({str(run.settings["val_path"] or run.lineage["data_path"]) for run in runs}) > 1:
        notes.append("The runs are validated on different data; give them one --val_path to compare them.")
    for group in groups:
        if len({run.settings["seed"] for run in group.runs}) < len(group.runs):
            notes.append(f"A seed repeats in {group.name}; its runs may differ in something that they do not record.")
    if runs[1:] and any(group.unfinished for group in groups):
        notes.append("Some runs are unfinished. A group is measured at the last step that all its runs have evaluated.")
    return notes


def ranking(groups: Sequence[Group]) -> list[list[str]]:
    """Return the ranking as the rows of a table, beginning with the column headings."""
    scores = score_names([run for group in groups for run in group.runs])
    rows = [["", "validation loss", "bits per byte", *scores, "step", "runs", "name", *groups[0].differing]]
    for place, group in enumerate(groups, 1):
        bpb = group.figure("val_bpb")[0]
        figures = [_shown(group, "val_loss"), f"{bpb:.4f}" if bpb else "", *(_shown(group, name) for name in scores)]
        runs = str(len(group.runs)) + (f", {group.unfinished} unfinished" if group.unfinished else "")
        step = f"{group.step:,}" if group.step else ""
        rows.append([str(place), *figures, step, runs, group.name, *group.differing.values()])
    return rows


def _shown(group: Group, metric: str) -> str:
    mean, deviation = group.figure(metric)
    return "none" if mean is None else f"{mean:.4f}" + ("" if deviation is None else f" +- {deviation:.4f}")
