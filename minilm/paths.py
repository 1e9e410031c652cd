import os
from pathlib import Path

from minilm.errors import InputError


def user_path(given: str | os.PathLike[str]) -> Path:
    """With `~` expanded, and fit to be asked whether it exists."""
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib's raises for an unknown user)
    try:
        path.exists()
    except OSError as error:
        raise InputError(f"cannot use {path}: {error.strerror}") from None
    return path
