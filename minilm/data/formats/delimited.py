"""CSV and TSV. The header may lie below a title, and it decides the delimiter.

This is not `pyarrow.csv`, which does not tell a row's size in the file. That size decides where windows are cut.
"""

import importlib.util
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from minilm.data.formats.records import Broken, Field, NoTextField, Record, choose_field, no_text_field, to_items
from minilm.data.formats.text import BOM, UNDECODED, TextFile
from minilm.data.items import BROKEN_QUOTING, MAX_RECORD_BYTES, TOO_LONG, Part, Reading
from minilm.errors import InputError

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\uffff"  # a lone column's commas may well be unquoted, since they separate nothing
_LINES_ABOVE_A_HEADER = 20

# This is a second copy of the parser under `csv`, whose limit on a cell is too low and is a global of the module.
csv: Any = importlib.util.module_from_spec(importlib.util.find_spec("_csv"))  # type: ignore[arg-type]
csv.__spec__.loader.exec_module(csv)
csv.field_size_limit(MAX_RECORD_BYTES + 1)


class _Header(NamedTuple):
    line: int
    names: list[str]
    wanted: list[str]  # the text's columns
    dialect: dict[str, Any]


def looks_like_a_table(file: TextFile, head: str, how: Reading) -> bool:
    lines = head.split(file.newline)
    try:
        header = _find_header(file, lines, how)
    except NoTextField:
        return False
    return _heads_a_table(lines[header.line :], header.names, header.dialect["delimiter"])


def open_delimited(file: TextFile, head: str, how: Reading) -> list[Part]:
    if not head.strip():
        return []
    if re.match(r"[^\r\n]*\r+[^\r\n]", head):  # rows end in CR, though lines within cells may end in LF
        file = replace(file, newline="\r")
    header = _find_header(file, head.split(file.newline), how)
    # Where no line ends in a bare LF, those within cells were converted with the others.
    line_end = file.newline if re.search(r"(?<!\r)\n", head) or file.newline == "\r" else "\r\n"
    field = choose_field([dict.fromkeys(header.names, "")], file.path, how)  # which also gives the notices
    if not how.choose:  # plain text takes each wanted column once and whole, however `text_field` spells it
        field = Field(tuple((name,) for name in header.wanted))
    return file.as_parts(lambda: to_items(_records(file, header, line_end, how), field, file.path, "line"))


def _find_header(file: TextFile, lines: list[str], how: Reading) -> _Header:
    """Find the header: the first line that names a text column, preferring one with matching rows below it."""
    first = enumerate(lines[:_LINES_ABOVE_A_HEADER], 1)
    rows = [(number, each, _cells(line, each)) for number, line in first for each in _DELIMITERS]
    rows.sort(key=lambda row: (not _heads_a_table(lines[row[0] :], row[2], row[1]), row[0], -len(row[2])))
    for number, delimiter, names in rows:
        try:
            wanted = choose_field([dict.fromkeys(["", *names], "")], file.path, replace(how, notices={})).columns
        except NoTextField:
            continue
        line, above = lines[number - 1], lines[number - 2] if number > 1 else ""
        is_lone = not any(each in line for each in _DELIMITERS)
        if not is_lone and _layout(above, delimiter) == _layout(line, delimiter):
            continue  # a row, of which a cell happens to be "text"
        for name in wanted:
            if names.count(name) > 1:
                raise InputError(f"{file.path}, line {number}: several columns are named {name!r}; rename all but one")
        dialect = {
            "quoting": csv.QUOTE_NONE if how.quoting == "none" else csv.QUOTE_MINIMAL,
            "delimiter": _NO_DELIMITER if is_lone else delimiter,
            "skipinitialspace": _layout(line, delimiter)[1],
        }
        return _Header(number, names, [name for name in wanted if name in names], dialect)
    tables = [names for _, _, names in rows if len(names) > 1] or [names for _, _, names in rows if names] or [[]]
    names = [name[:40] for name in tables[0][:20]]
    if how.choose:  # it raises an error of its own
        how.choose([dict.fromkeys(names, "")], file.path)
    raise no_text_field(
        f"{file.path} has no column {how.text_field or 'text'!r}; give --text_field one of {names}, or add a header",
        names,
    )


def _heads_a_table(below: list[str], names: list[str], delimiter: str) -> bool:
    if len(names) < 2:
        return False
    with suppress(csv.Error):
        rows = [row for row in islice(csv.reader(below, delimiter=delimiter, skipinitialspace=True), 20) if any(row)]
        return 2 * sum(len(row) >= len(names) and not any(row[len(names) :]) for row in rows) > len(rows)
    return False


def _layout(line: str, delimiter: str) -> tuple[int, bool]:
    """Return a line's number of cells, and whether a space follows each delimiter."""
    return len(_cells(line, delimiter)), 0 < line.count(delimiter) == line.count(f"{delimiter} ")


def _cells(line: str, delimiter: str) -> list[str]:
    """Return a line's cells without the empty ones at the end, with which a spreadsheet pads a title's row."""
    reader = csv.reader([re.sub("[\r\n]", "", line)], delimiter=delimiter, skipinitialspace=True)
    cells = [cell.strip() for cell in next(reader, [])]
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]


def _records(file: TextFile, header: _Header, line_end: str, how: Reading) -> Iterator[Record]:
    for number, row, lines in _rows(file, header):
        source = "".join(lines)
        if isinstance(row, Broken):
            yield number, row, len(source)
            continue
        if len(lines) > 1 and how.quoting == "auto" and _are_rows(lines, header):
            how.refuse(
                f"{file.path}, line {number}: quotes make one cell of {len(lines)} lines that look like rows",
                "give --quoting none if its quotes are only text, or --quoting csv if they enclose cells",
            )
        # A table that was joined from several has its header again, perhaps with the columns in another order.
        cells = [cell.strip().removeprefix(BOM) for cell in row]
        names = _as_a_header(cells, header) if cells != header.names else None
        if names and how.as_release_1:
            how.notice_old_reading(f"{file.path}, line {number}: the columns change")
        elif names:
            header, cells = header._replace(names=names), names
        if (any(cells) or source.strip() == '""') and not (cells == header.names and len(cells) > 1):
            value = _by_name(row, header, line_end, is_whole=bool(how.choose))
            value = Broken(file.undecodable) if UNDECODED.search(source) else value
            yield number, value, len(source.encode(errors="replace"))


def _rows(file: TextFile, header: _Header) -> Iterator[tuple[int, list[str] | Broken, list[str]]]:
    """Yield each row below the header: the number of its first line, its cells, and its lines."""
    lines, number = islice(file.lines(), header.line, None), header.line + 1
    returned: deque[str] = deque()

    def take(taken: list[str]) -> Iterator[str]:
        size = 0
        while line := returned.popleft() if returned else next(lines, ""):
            taken.append(line)
            if (size := size + len(line)) > MAX_RECORD_BYTES:
                raise csv.Error
            yield line

    while True:
        taken: list[str] = []
        try:
            row = next(csv.reader(take(taken), strict=True, **header.dialect), None)
        except csv.Error:  # a stray quote swallows the rows after it, so give those back
            returned.extendleft(reversed(taken[1:]))
            row, taken = Broken(TOO_LONG if len(taken[0]) > MAX_RECORD_BYTES else BROKEN_QUOTING), taken[:1]
        if row is None:
            return
        yield number, row, taken
        number += len(taken)


def _as_a_header(cells: list[str], header: _Header) -> list[str] | None:
    """Return the cells as column names if, ignoring case, they name the text's columns and at least two known ones."""
    first = header.wanted[0]
    if not any(len(cell) == len(first) and cell.lower() == first.lower() for cell in cells):  # as in most rows
        return None
    known = {name.lower(): name for name in header.names if name}
    names = [known.get(cell.lower(), cell) for cell in cells]
    return names if set(header.wanted) <= set(names) and len(set(names) & set(known.values())) > 1 else None


def _are_rows(lines: list[str], header: _Header) -> bool:
    """Tell whether each of a row's lines would be a row by itself, as where dialogue was saved without quoting."""
    delimiter = header.dialect["delimiter"]
    rows = [line.rstrip("\r\n").split(delimiter) for line in lines]
    if any(len(row) != len(header.names) or not all(row) for row in rows) or len(header.names) < 2:
        return False
    numeric = {tuple(cell.strip().isdigit() for cell in row) for row in rows}
    return len(numeric) == 1 and (delimiter == "\t" or any(numeric.pop()))  # verse may well have a comma in each line


def _by_name(row: list[str], header: _Header, line_end: str, is_whole: bool) -> dict[str, str] | Broken:
    """Return the text's cells by their names, or if `is_whole` all the cells."""
    if any(cell.strip() for cell in row[len(header.names) :]):
        return Broken("more cells than the header has")
    columns = [column for column in map(header.names.index, header.wanted) if column < len(row)]
    if not columns:
        return Broken("too few cells")
    cells = zip(header.names, row, strict=False) if is_whole else [(header.names[at], row[at]) for at in columns]
    return {name: cell.replace(line_end, "\n") for name, cell in cells}
