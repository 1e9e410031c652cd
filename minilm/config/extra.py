"""`--extra NAME=VALUE`: a researcher's own settings, which minilm stores and passes on but never reads."""

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml

from minilm.errors import InputError, brief


def typed(text: str) -> Any:
    """Return the number, truth value, None or JSON that a typed text spells, or else the text itself."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text == "None":  # `none` is more often the name of a choice
        return None
    try:
        value = json.loads(re.sub(r"^(-?)\.", r"\g<1>0.", text))  # JSON lacks .5
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    return value


def as_extra(given: Any) -> dict[str, Any]:
    """Return a mapping, or words of the form NAME=VALUE, as a new dictionary that is what run.json will give back."""
    if not isinstance(given, Mapping):
        words = given if isinstance(given, list | tuple) else [] if given is None else [given]
        for word in words:
            if not isinstance(word, str) or "=" not in word:
                raise InputError(f"extra takes settings of the form NAME=VALUE, not {brief(word)}")
        given = {name: typed(text) for name, _, text in (word.partition("=") for word in words)}
    extra = {}
    for name, value in given.items():
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,199}", name):
            raise InputError(f"a name in extra must be of letters, digits, _, - and dots, not {brief(name)}")
        try:
            extra[name] = json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
        except (TypeError, ValueError, RecursionError):
            raise InputError(
                f"extra's {name} is stored, so it must be a number, text, true, false, None, or a list or "
                f"dictionary of those, not {brief(value)}"
            ) from None
    return dict(sorted(extra.items()))


class QuotingDumper(yaml.SafeDumper):
    """A YAML writer that also quotes a text such as 1e-3, which `typed` would read back as something else."""


QuotingDumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, None if typed(text) == text else "'"),
)
