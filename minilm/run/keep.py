"""Keeping another model's files in a run's folder, so that the original may be trained further, moved or deleted."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from minilm.files import staging_folder, sync, writing


def keep_files(files: Mapping[str, Path], folder: Path) -> None:
    """Create `folder` atomically, with a copy or a hard link of each file under the given name.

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
