"""The runs of a study: found in folders, grouped where they differ only in their seed, and ranked."""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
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
            "settings": {name: _flat(self.runs[0].settings).get(name) for name in self.differing},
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
    known = {run.id: run for run in runs.values()}
    for run in runs.values():
        _find_ancestors(run, known)
    return list(runs.values())


def _find_ancestors(run: History, known: dict[str, History]) -> None:
    """Link a branch to its parent: a `known` run wherever it lies now, or else the one in the folder that it names."""
    if not run.branch or run.parent:
        return
    if run.branch.parent_id not in known:
        with suppress(InputError):
            found = RunFolder(run.branch.parent).history()
            known.setdefault(found.id, found)  # another run may have taken the parent's place
    parent = known.get(run.branch.parent_id)
    if parent and parent.start.step < run.start.step <= parent.last_step:
        run.parent = parent
        _find_ancestors(parent, known)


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
        group.name = _common_name([names[run.path] for run in group.runs])
        group.differing = {"branch_from": branch_point(group.runs, names)} if any(run.branch for run in runs) else {}
        group.differing |= {key: own.get(key, "") for key in differing}

    def badness(group: Group) -> float:
        mean = group.figure(metric)[0]
        return math.inf if mean is None else -mean if metric.startswith("score/") else mean

    return sorted(groups, key=badness)


def _common_name(names: Sequence[str]) -> str:
    first, *others = dict.fromkeys(names)
    shared = os.path.commonprefix([first, *others])  # noqa: RUF071 (seed-0 and seed-1 share more than a folder)
    return first if not others else f"{shared}*" if shared else f"{first} and {len(others)} more"


def branch_point(runs: Sequence[History], names: dict[Path, str]) -> str:
    """Say where a group of branches begins. A parent without a name is called by its path from the shared folder."""
    parents = []
    for run in runs:
        if not run.branch:
            return ""
        path = run.parent.path if run.parent else Path(run.branch.parent)
        shared = len(os.path.commonprefix([path.parent.parts, run.path.parts]))  # noqa: RUF071 (these are parts)
        parents.append((run.parent and names.get(path)) or Path(*path.parts[shared:]).as_posix())
    lost = "" if all(run.parent for run in runs) else " (not found)"
    return f"{_common_name(parents)} at step {runs[0].start.step:,}{lost}"


def score_names(runs: Sequence[History]) -> list[str]:
    """Return the metrics that `--eval_tasks` has logged in any of the runs."""
    return list(dict.fromkeys(name for run in runs for name in run.series if name.startswith(SCORES)))


def settings_of(run: History) -> dict[str, str]:
    """Return a run's settings as text, without what differs between seeds: the seed, and the parent run."""
    extensions = [step for step in run.lineage["extensions"] if step > run.start.step]
    settings = _flat(run.settings) | ({"extended after step": extensions} if extensions else {})
    return {
        name: "" if value is None else " ".join(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in settings.items()
        if name not in ("seed", "branch_from", "optimizer_fn")
    }


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    """Give each of the user's own settings an entry, as `extra.NAME`."""
    own = {f"extra.{name}": value for name, value in (settings.get("extra") or {}).items()}
    return {name: value for name, value in settings.items() if name != "extra"} | own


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
