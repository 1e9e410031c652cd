"""A run keeps what it needs of other models in its own folder: LoRA's or DPO's base, and a branch's first checkpoint.

Those models may then be trained further, overwritten, moved or deleted.
"""

import os
import shutil
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path

from minilm.errors import InputError
from minilm.files import is_hub_name, staging_folder, sync, writing
from minilm.run import checkpoint
from minilm.run.branch import trunks_checkpoint
from minilm.run.folder import RunFolder
from minilm.run.saved import SavedModel, explaining
from minilm.run.setup import Setup


def keep_what_it_needs(setup: Setup) -> None:
    """On one rank, once the run's folder exists. A base on the hub is held by its revision instead."""
    base, run_id = setup.record.base, setup.record.id
    if base and not is_hub_name(base["source"]):
        # A stored DPO run can finish on its scores, even if it has lost its reference.
        with suppress(InputError) if setup.previous else nullcontext():
            _keep_base(setup.found_base, setup.folder, run_id)

    kept = setup.folder.kept("trunk", run_id)
    if setup.branch and setup.starts_from_trunk and not kept.exists():
        with trunks_checkpoint(setup.branch) as path:
            _keep_files(checkpoint.files(path), kept)


def _keep_base(source: str, run: RunFolder, run_id: str) -> None:
    kept = run.kept("base", run_id)
    if source == str(kept):
        return
    with explaining(f"--init_from {source}"):
        origin = SavedModel(source)
        with origin.held() as held:
            run.drop_kept("base", run_id)  # one whose weights are damaged
            _keep_files(origin.files(held), kept)


def _keep_files(files: Mapping[str, Path], folder: Path) -> None:
    """Make `folder` appear with these files under these names, whatever happens to the originals later.

    A checkpoint's shards get hard links, which take no room. Other programs may rewrite their files in place, which
    would reach a link too. So those are copied, unless that takes more than a tenth of the disk's free space.
    """
    stage = staging_folder(folder)
    with writing(folder):
        shutil.rmtree(stage, ignore_errors=True)
        is_large = sum(file.stat().st_size for file in files.values()) > shutil.disk_usage(folder.parent).free / 10
        for name, original in files.items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            if original.suffix == ".safetensors" and (is_large or original.name.startswith("shard-")):
                with suppress(OSError):  # on another disk, say
                    os.link(original.resolve(), stage / name)
            if not (stage / name).exists():
                sync(shutil.copyfile(original, stage / name))
        stage.rename(folder)
        sync(folder.parent)
