"""Finding the files that a user names, here or on the hub, and writing files so that a crash spoils nothing."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from minilm.errors import InputError, MinilmError, first_line, log

RUN_FILE = "run.json"  # marks a folder as a run
DATASET_INFO = "dataset_info.json"  # in which LLaMA-Factory describes its data


def user_path(given: str | os.PathLike[str]) -> Path:
    """Return a user's path with `~` expanded. Refuse one for which even `exists()` would fail."""
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib's raises for an unknown user)
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        pass
    except OSError as error:
        raise InputError(f"cannot use {path}: {error.strerror}") from None
    return path


def absolute_path(path: str) -> str:
    return os.path.normpath(user_path(path).absolute())


def absolute_unless_hub(source: str | None) -> str | None:
    """Make a local path absolute, and return a name on the hub unchanged."""
    is_path = source and (user_path(source).exists() or source.count("/") > 1 or source.startswith((".", "~")))
    return absolute_path(source) if source and is_path else source


def holds_a_model(folder: Path) -> bool:
    return (folder / RUN_FILE).exists() or ((folder / "config.json").exists() and any(folder.glob("*.safetensors")))


def is_the_users_own(source: str) -> bool:
    """Tell whether a tokenizer or template still exists outside a model's folder, which a later model may overwrite."""
    path = user_path(source)
    return path.exists() and not holds_a_model(path if path.is_dir() else path.parent)


def is_hub_name(source: str) -> bool:
    is_a_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@[\w.-]+)*", source) and not source.endswith((".json", ".pth"))
    return bool(is_a_name) and not user_path(source).exists()


def name_and_revision(source: str) -> tuple[str, str | None]:
    """Split a hub source into its name and its revision, if any. The last counts if `at_revision` has added one."""
    name, *revisions = source.split("@")
    return name, revisions[-1] if revisions else None


def is_same_source(given: str, stored: str | None) -> bool:
    """Tell whether `given` names the source that a run stored as an absolute path, or with its revision on the hub."""
    return stored is not None and (stored in (given, absolute_path(given)) or stored.rpartition("@")[0] == given)


def download(source: str, needed: str, *wanted: str) -> Path:
    """Download the file `needed` and those of `wanted` that exist, all from one revision, and return their folder."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    name, revision = name_and_revision(source)
    try:
        folder = Path(hf_hub_download(name, needed, revision=revision)).parent
    except Exception as error:
        raise InputError(f"{source} is not a file or folder, and the hub says: {_cause(error)}") from None
    for file in wanted:
        # The cache also remembers which files a revision lacks. Offline, it is all that there is.
        if constants.HF_HUB_OFFLINE or try_to_load_from_cache(name, file, revision=folder.name) is not None:
            continue
        try:
            hf_hub_download(name, file, revision=folder.name)
        except Exception as error:
            # The library raises the same kind of error for an outage as for a file that does not exist.
            answers = (getattr(each, "response", None) for each in (error, error.__cause__))
            if not any(getattr(answer, "status_code", None) == 404 for answer in answers):
                raise InputError(
                    f"the hub is down or out of reach, so {file} cannot be had ({_cause(error)}); try again later"
                ) from None
    return folder


def _cause(error: Exception) -> str:
    return first_line(error.__cause__ or error)


def at_revision(source: str, downloaded: Path) -> str:
    """Pin a hub source to the commit that `download` named its folder after, so that it always means the same files."""
    return source if name_and_revision(source)[1] == downloaded.name else f"{source}@{downloaded.name}"


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turn an OSError while reading `path` into an InputError."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError while writing `path` into a MinilmError."""
    try:
        yield
    except OSError as error:
        raise MinilmError(
            f"cannot write {path}: {error.strerror or error}. Earlier checkpoints are whole; "
            "make room or mend the disk, then run the same command, without any --overwrite, to resume"
        ) from error


@contextmanager
def explaining(subject: str) -> Iterator[None]:
    """Turn a failure to read a model's files into an InputError that begins with `subject`, a model or a flag."""
    try:
        with damage_as_input_error():
            yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None


@contextmanager
def damage_as_input_error() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"its files lack the key {error}") from None
    except (OSError, SafetensorError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise InputError(f"a file is missing or damaged ({first_line(error)})") from None


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's list of names, to the disk."""
    if sys.platform == "win32" and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def staging_folder(path: Path) -> Path:
    return path.with_name(f".{path.name}.minilm-stage")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a hidden folder in which to write `path` and the files that belong beside it, then move them into place.

    `path` appears last, and never beside older files than its own. What a killed writer left is cleared away.
    """
    stage = staging_folder(path)
    stage.mkdir(parents=True, exist_ok=True)
    lock = stage / ".lock"
    with locked(lock, f"another job is writing {path}; wait for it, or stop it"):
        try:
            for leftover in set(stage.iterdir()) - {lock}:
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            yield stage
            companions = sorted(set(stage.iterdir()) - {lock, stage / path.name})
            files = [*companions, stage / path.name]
            for file in files:
                sync(file)
            if companions:
                path.unlink(missing_ok=True)
            for file in files:
                file.replace(path.with_name(file.name))
            sync(path.parent)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
    if sys.platform == "win32":  # which removes no open file, such as the lock
        shutil.rmtree(stage, ignore_errors=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file atomically: afterwards `path` holds either what it held or all of `content`."""
    with staged(path) as stage:
        (stage / path.name).write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_text(value))


def json_text(value: Any) -> str:
    return json.dumps(value, allow_nan=False, indent=1) + "\n"


@contextmanager
def locked(path: Path, refusal: str, shared: bool = False) -> Iterator[None]:
    """Hold a lock, which the system releases however the process ends. A `shared` one needs no right to write.

    `filelock` has no shared lock, and truncates the file even for a job that is then refused.
    """
    descriptor = os.open(path, os.O_RDONLY if shared else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            if sys.platform != "win32":
                import fcntl

                fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            elif not shared:  # on Windows an open file is enough to keep its folder in place
                import msvcrt

                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except (BlockingIOError, PermissionError):
            raise InputError(refusal) from None
        except OSError as error:
            _warn_of_no_locks(error.strerror)
        yield
    finally:
        os.close(descriptor)


@cache
def _warn_of_no_locks(reason: str) -> None:
    """Warn once that files cannot be locked, as on some cluster file systems."""
    log.warning("cannot lock files here (%s): take care to run one job on a folder", reason)
