"""The output of `minilm inspect` that is the same for text and for conversations."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from minilm.cli import say

if TYPE_CHECKING:
    from minilm.data.source import Source


def quoted(text: str) -> str:
    """Quote text as JSON, escaping line breaks and terminal controls, and all non-ASCII unless the output is UTF-8."""
    string = json.dumps(text, ensure_ascii=(sys.stdout.encoding or "").lower() != "utf-8")
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", string)


def file_rows(sources: Sequence["Source"]) -> dict[str, list[str]]:
    def some(names: list[str]) -> list[str]:
        return [*names[:5], f"and {len(names) - 5:,} more"] if len(names) > 5 else names

    return {
        "files": some([str(file) for source in sources for file in source.files]),
        "passed over": some([f"{file}, {why}" for source in sources for file, why in source.passed_over.items()]),
    }


def show_rows(rows: Mapping[str, Sequence[str]]) -> None:
    """Print each name once, beside the first of its lines."""
    for name, lines in rows.items():
        for number, line in enumerate(lines):
            say(f"{'' if number else name:13}{line}".rstrip())
