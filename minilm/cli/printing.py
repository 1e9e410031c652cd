"""Printing lines, tables and quotations, so that no text of the user's can steer the terminal."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from minilm.data.source import Source
from minilm.errors import printable


def say(line: str) -> None:
    print(printable(line))


def say_table(rows: Sequence[Sequence[str]], notes: Sequence[str]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in [*("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells), *notes]:
        say(line)


def quoted(text: str) -> str:
    """Quote text as JSON, escaping line breaks and terminal controls, and all non-ASCII unless the output is UTF-8."""
    string = json.dumps(text, ensure_ascii=(sys.stdout.encoding or "").lower() != "utf-8")
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", string)


def show_survey(sources: Sequence[Source], found: dict[str, Any], rows: Mapping[str, list[str]], as_json: bool) -> None:
    """Print the files that `inspect` has read, and then what it `found` as JSON, or else the labelled `rows`."""
    files = [str(file) for source in sources for file in source.files]
    passed_over = {str(file): why for source in sources for file, why in source.passed_over.items()}
    if as_json:
        print(json.dumps(found | {"files": len(files), "passed_over": list(passed_over)}))
        return
    reasons = [f"{file}, {why}" for file, why in passed_over.items()]
    for label, lines in {"files": _first_few(files), "passed over": _first_few(reasons), **rows}.items():
        for number, line in enumerate(lines):
            say(f"{'' if number else label:13}{line}".rstrip())


def _first_few(names: list[str]) -> list[str]:
    return [*names[:5], f"and {len(names) - 5:,} more"] if len(names) > 5 else names


def skipped_lines(found: dict[str, Any]) -> list[str]:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in found["skipped"].items())
    return [reasons or "none", *found["skipped_examples"]]
