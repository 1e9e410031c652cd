"""Writes that survive a crash, and a lock that does not."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from minilm.errors import InputError, MinilmError

log = logging.getLogger(__name__)


def sync(path: Path) -> None:
    """Put a file's content, or a folder's list of names, on the disk."""
    if sys.platform == "win32" and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_bytes(path: Path, content: bytes) -> None:
    """Afterwards `path` holds either what it held or all of `content`."""
    temporary = path.with_name(f".{path.name}.minilm-tmp")
    try:
        temporary.write_bytes(content)
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync(path.parent)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, allow_nan=False, indent=1) + "\n")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure of the disk into a message."""
    try:
        yield
    except OSError as error:
        raise MinilmError(
            f"cannot write {path}: {error.strerror or error}. Earlier checkpoints are whole; "
            "make room or mend the disk, then run the same command to resume"
        ) from error


@contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """Hold an exclusive lock, which the system releases however the process ends.

    Unlike `filelock` this neither truncates nor removes the file, so a refused job changes nothing.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise InputError(refusal) from None
        except OSError as error:  # some cluster file systems are mounted without locks
            log.warning("cannot lock %s (%s): take care to run one job on it", path.parent, error.strerror)
        yield
    finally:
        os.close(descriptor)
