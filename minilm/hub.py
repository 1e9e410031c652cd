"""A model's files on the Hugging Face hub."""

import re
from pathlib import Path

from minilm.errors import InputError, first_line
from minilm.paths import user_path


def is_hub_name(source: str) -> bool:
    is_a_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) and not source.endswith(".json")
    return bool(is_a_name) and not user_path(source).exists()


def download(name: str, needed: str, *wanted: str) -> Path:
    """The folder that then holds the file `needed`, and those of `wanted` that there are."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        folder = Path(hf_hub_download(name, needed)).parent
        for file in wanted:
            try:
                hf_hub_download(name, file)
            except EntryNotFoundError:
                continue
    except Exception as error:
        raise InputError(f"{name} is not a file or folder, and the hub says: {first_line(error)}") from None
    return folder
