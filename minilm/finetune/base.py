"""The base of a run: the pretrained model that it needs throughout, as LoRA's frozen weights or as DPO's reference.

Such a run keeps that model in its own folder, or names its revision on the hub. It records the weights' checksum,
and refuses any other weights in their place.
"""

import os
from contextlib import suppress
from pathlib import Path

from minilm.config.settings import Config
from minilm.errors import InputError
from minilm.files import absolute_path, explaining, is_hub_name, is_same_source
from minilm.pretrained.model_files import ModelFiles, places_of, require_weights
from minilm.run.folder import RunFolder
from minilm.run.keep import keep_files
from minilm.run.record import RunRecord


def base_of(config: Config, earlier: RunRecord | None) -> dict[str, str]:
    """Return the value of `RunRecord.base`. Refuse an `--init_from` whose weights are not the `earlier` run's base."""
    source, folder = config.init_from or "", RunFolder(config.out_dir)
    if earlier and any(is_same_source(source, name) for name in _names_of(earlier.base, folder)):
        base = earlier.base | {"init_from": source}
        if is_hub_name(base["source"]) and "@" not in base["source"]:  # a stored run may lack the revision
            with suppress(InputError):  # the error is raised later, where the weights are needed
                base["source"] = require_weights(base["source"], base["checksum"])
        return base
    base = _describe(source, folder) | {"init_from": source}
    if earlier and earlier.base["checksum"] != base["checksum"]:
        raise different_run(folder, f"its base was {earlier.base['source']}, with other weights")
    return base


def different_run(folder: RunFolder, difference: str) -> InputError:
    advice = "Omit --init_from to resume it; or use another --out_dir, or --overwrite"
    return InputError(f"{folder.path} holds a different run: {difference}. {advice}")


def _names_of(base: dict[str, str], folder: RunFolder) -> list[str | None]:
    """Return the values of `--init_from` that name this base. A run's folder stands for its checkpoint."""
    places = [Path(each) for each in places_of(base, folder)[1:]]
    runs = [each.parent.parent for each in places if each.parent.name == "checkpoints"]
    return [base.get("init_from"), *map(str, places + runs)]


def _describe(source: str, run: RunFolder) -> dict[str, str]:
    """Return a base's location and checksum. A run is pinned to its newest checkpoint, as it may save later ones."""
    with explaining(f"--init_from {source}"):
        model = ModelFiles(source)
        with model.held() as held:
            checksum = model.checksum(held)
    if is_hub_name(source):
        return {"source": model.source, "checksum": checksum}
    base = {"source": absolute_path(str(held)), "checksum": checksum}
    with suppress(ValueError):  # Windows has no relative path from one drive to another
        base["relative"] = os.path.relpath(base["source"], run.path)
    return base


def keep_base(source: str, run: RunFolder, run_id: str) -> None:
    kept = run.kept("base", run_id)
    if source == str(kept):
        return
    with explaining(f"--init_from {source}"):
        model = ModelFiles(source)
        with model.held() as held:
            run.drop_kept("base", run_id)  # an earlier copy, whose weights are damaged
            keep_files(model.files(held), kept)
