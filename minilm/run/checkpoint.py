"""A folder of safetensors shards and JSON, with a manifest. Checkpoints and incidents are both such folders.

Writers do not talk to each other. Each leaves its shard and a receipt in a hidden folder, and whoever finds
all the receipts there publishes it. So saving can go on in a thread, or after a failure, and cannot hang.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner, HuggingFaceStorageReader

from minilm.errors import InputError
from minilm.files import reading, sync, write_json
from minilm.runtime.devices import start_copy_to_host, wait_for_copies

VERSION = 1
MANIFEST = "manifest.json"
FOLDER_NAME = r"(damaged-|diverged-)*step-\d{8,}"
_SHARD = r"shard-\d{5,}\.safetensors"
_DOCUMENT = r"(manifest|state|stage-\d+|incident|batch)\.json"
_OWN_FILES = rf"{_SHARD}|{_DOCUMENT}|proven|\.DS_Store|\.nfs\w+"


@dataclass
class HostCopy:
    """What one of `count` writers contributes, copied to the host so that training can go on."""

    index: int
    count: int
    tensors: dict[str, Tensor]
    offsets: dict[str, list[int]]  # where each shard begins within its full tensor
    documents: Mapping[str, str]  # by file name

    @classmethod
    def of(cls, tensors: dict[str, Tensor], documents: Mapping[str, str], index: int, count: int) -> "HostCopy":
        part = cls(index, count, {}, {}, documents)
        planner = DefaultSavePlanner(flatten_state_dict=False)
        planner.set_up_planner(tensors, is_coordinator=True)
        for item in planner.create_local_plan().items:
            local = planner.resolve_data(item)
            assert isinstance(local, Tensor) and item.tensor_data is not None
            if local.numel():  # with more ranks than rows, some have none
                part.tensors[item.index.fqn] = start_copy_to_host(local.detach().contiguous())
                part.offsets[item.index.fqn] = list(item.tensor_data.chunk.offsets)
        wait_for_copies(tensors.values())
        return part


def _staging(folder: Path) -> Path:
    return folder.with_name(f".writing-{folder.name}")


def _publishing(folder: Path) -> Path:
    return folder.with_name(f".publishing-{folder.name}")


def claim(folder: Path) -> bool:
    """Try to become the writer of `folder`, when several processes could each write all of it. Only one gets True."""
    try:
        _staging(folder).mkdir(parents=True)
    except FileExistsError:
        return False
    if _publishing(folder).exists() or folder.exists():
        _staging(folder).rmdir()
        return False
    return True


def write(folder: Path, part: HostCopy) -> None:
    """Write `part`, and publish `folder` if it was the last one missing."""
    try:
        _write_part(_staging(folder), part)
        publish(folder, part.count)
    except OSError:
        shutil.rmtree(_staging(folder), ignore_errors=True)  # give a full disk its room back
        raise


def _write_part(stage: Path, part: HostCopy) -> None:
    stage.mkdir(parents=True, exist_ok=True)
    shard = stage / f"shard-{part.index:05d}.safetensors"
    # This is the layout of DCP's HuggingFaceStorageWriter. That class makes two more copies of the
    # tensors and holds the GIL meanwhile, which stops the training thread.
    layout = json.dumps({name: {"saved_offsets": offsets} for name, offsets in part.offsets.items()})
    try:
        save_file(part.tensors, shard, {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": layout})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    part.tensors.clear()
    for name, text in part.documents.items():
        (stage / name).write_bytes(text.encode())

    files = [shard, *(stage / name for name in part.documents)]
    for file in files:
        sync(file)
    receipt = stage / f"receipt-{part.index}.tmp"
    receipt.write_text(json.dumps({file.name: _describe(file) for file in files}), encoding="utf-8")
    shutil.copymode(receipt, shard)  # safetensors ignores the umask and makes its files private
    receipt.replace(receipt.with_suffix(".json"))


def publish(folder: Path, count: int) -> None:
    """Make `folder` appear, whole and durably, if all `count` parts are written."""
    stage, claimed = _staging(folder), _publishing(folder)
    try:
        if sum(file.match("receipt-*.json") for file in stage.iterdir()) < count:
            return
        stage.rename(claimed)
    except FileNotFoundError:
        return  # another writer was first
    files: dict[str, Any] = {}
    for receipt in sorted(claimed.glob("receipt-*.json")):
        files |= json.loads(receipt.read_bytes())
        receipt.unlink()
    content = {"format": VERSION, "files": files}
    write_json(claimed / MANIFEST, content | {"sha256": _digest(content)})
    claimed.rename(folder)
    sync(folder.parent)


def is_ours(folder: Path) -> bool:
    """Tell whether minilm wrote `folder`, however damaged it is now."""
    if not folder.is_dir():
        return False
    names = _names_in(folder)
    if not names or any(re.fullmatch(_SHARD, name) for name in names):
        return True
    return _read_manifest(folder) is not None


def users_file(folder: Path) -> Path | None:
    """Return an entry of `folder`, or the folder itself, that minilm did not write. Such a folder is never removed."""
    if folder.is_symlink() or not is_ours(folder):
        return folder
    return next((folder / name for name in _names_in(folder) if not re.fullmatch(_OWN_FILES, name)), None)


def _names_in(folder: Path) -> list[str]:
    with reading(folder):
        try:
            return sorted(os.listdir(folder))  # noqa: PTH208
        except FileNotFoundError:  # pruned just now
            return []


def remove(folder: Path) -> bool:
    """Remove `folder` unless it holds a user's file, and tell whether it was removed."""
    if users_file(folder):
        return False
    # Rename it first, so that a crash never leaves half a folder under its real name.
    shutil.rmtree(folder.rename(folder.with_name(f".removing-{folder.name}")))
    return True


def remove_unfinished(parent: Path) -> None:
    for folder in parent.glob(".*step-*"):
        if re.fullmatch(rf"\.(writing|publishing|removing)-{FOLDER_NAME}", folder.name):
            shutil.rmtree(folder)


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    """Return the manifest, or None if it is missing or fails its own checksum."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return manifest if manifest.pop("sha256") == _digest(manifest) else None
    except PermissionError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def find_damage(folder: Path, rank: int = 0, world_size: int = 1) -> str | None:
    """Describe what is wrong with `folder`, or return None. With several ranks, each checks a share of the files."""
    manifest = _read_manifest(folder)  # before the version, so that a flipped bit is not taken for a newer format
    if manifest is None:
        return f"{MANIFEST} is missing, or does not match its checksum"
    if manifest["format"] != VERSION:
        raise InputError(f"{folder} has format {manifest['format']}, which is newer than this minilm; upgrade it")
    for name, expected in list(manifest["files"].items())[rank::world_size]:
        try:
            if _describe(folder / name) != expected:
                return f"{name} does not match its checksum"
        except PermissionError as error:  # an unreadable file may still be intact
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
    for shard in folder.glob("*.safetensors"):
        if shard.name not in manifest["files"]:  # the reader would load it with the others
            return f"{shard.name} is not in the manifest"
    return None


def files(folder: Path) -> dict[str, Path]:
    """Return the shards and JSON documents that minilm wrote in `folder`, by name."""
    return {name: folder / name for name in _names_in(folder) if re.fullmatch(rf"{_SHARD}|{_DOCUMENT}", name)}


def shapes(folder: Path) -> dict[str, torch.Size]:
    metadata: Any = HuggingFaceStorageReader(str(folder)).read_metadata()
    return {name: entry.size for name, entry in metadata.state_dict_metadata.items()}


@torch.no_grad()
def read_into(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Fill `tensors` in place, however they and the saved ones are sharded, without communicating."""
    reader, planner = HuggingFaceStorageReader(str(folder)), DefaultLoadPlanner(flatten_state_dict=False)
    metadata = reader.read_metadata()
    reader.set_up_storage_reader(metadata, is_coordinator=True)
    planner.set_up_planner(tensors, metadata, is_coordinator=True)
    reader.read_data(planner.create_local_plan(), planner).wait()


def _describe(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        digest = hashlib.sha256()
        for chunk in iter(partial(stream.read, 1 << 22), b""):  # few chunks, since each waits its turn for the GIL
            digest.update(chunk)
        return {"bytes": stream.tell(), "sha256": digest.hexdigest()}


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
