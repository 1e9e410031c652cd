"""CSV and TSV. The header may lie below a title, and it decides the delimiter.

This is not `pyarrow.csv`, which does not tell a row's size in the file. That size decides where windows are cut.
"""

import importlib.util
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import IO, Any, NamedTuple

from minilm.data.formats.records import JOINT, Broken, Field, NoTextField, Record, choose_field, no_text_field, to_items
from minilm.data.formats.text import BOM, UNDECODED, TextFile
from minilm.data.items import BROKEN_QUOTING, MAX_RECORD_BYTES, TOO_LONG, Part, Reading
from minilm.errors import InputError

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\uffff"  # a lone column's commas may well be unquoted, since they separate nothing
_LINES_ABOVE_A_HEADER = 20


class _Header(NamedTuple):
    line: int
    names: list[str]
    wanted: list[str]  # the text's columns
    dialect: dict[str, Any]


def looks_like_a_table(file: TextFile, head: str, how: Reading) -> bool:
    lines = head.split(file.newline)
    try:
        header = _find_header(file, lines, replace(how, notices={}))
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
    field = how.choose([dict.fromkeys(header.names, "")], file.path) if how.choose else Field(((),))
    return [file.as_part(lambda: to_items(_records(file, header, line_end, how), field, file.path, "line"))]


def _find_header(file: TextFile, lines: list[str], how: Reading) -> _Header:
    """Find the header: the first line that names a text column, preferring one with matching rows below it."""
    first = enumerate(lines[:_LINES_ABOVE_A_HEADER], 1)
    rows = [(number, each, _cells(line, each)) for number, line in first for each in _DELIMITERS]
    rows.sort(key=lambda row: (not _heads_a_table(lines[row[0] :], row[2], row[1]), row[0], -len(row[2])))
    for number, delimiter, names in rows:
        record = dict.fromkeys(["", *names], "")
        try:
            wanted = choose_field([record], file.path, replace(how, notices={})).columns
        except NoTextField:
            continue
        line, above = lines[number - 1], lines[number - 2] if number > 1 else ""
        is_lone = not any(each in line for each in _DELIMITERS)
        if not is_lone and _layout(above, delimiter) == _layout(line, delimiter):
            continue  # a row, of which a cell happens to be "text"
        for name in wanted:
            if names.count(name) > 1:
                raise InputError(f"{file.path}, line {number}: several columns are named {name!r}; rename all but one")
        choose_field([record], file.path, how)  # this is the header, so its notices count
        dialect = {
            "quoting": _csv().QUOTE_NONE if how.quoting == "none" else _csv().QUOTE_MINIMAL,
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
    with suppress(_csv().Error):
        rows = [row for row in islice(_csv().reader(below, delimiter=delimiter, skipinitialspace=True), 20) if any(row)]
        return 2 * sum(len(row) >= len(names) and not any(row[len(names) :]) for row in rows) > len(rows)
    return False


def _layout(line: str, delimiter: str) -> tuple[int, bool]:
    """Return a line's number of cells, and whether a space follows each delimiter."""
    return len(_cells(line, delimiter)), 0 < line.count(delimiter) == line.count(f"{delimiter} ")


def _cells(line: str, delimiter: str) -> list[str]:
    """Return a line's cells without the empty ones at the end, with which a spreadsheet pads a title's row."""
    reader = _csv().reader([re.sub("[\r\n]", "", line)], delimiter=delimiter, skipinitialspace=True)
    cells = [cell.strip() for cell in next(reader, [])]
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]


def _records(file: TextFile, header: _Header, line_end: str, how: Reading) -> Iterator[Record]:
    with file.open() as opened:
        lines, number = _Lines(opened, file.newline), header.line + 1
        deque(islice(lines, header.line), maxlen=0)
        while True:
            lines.taken, lines.size = [], 0
            try:
                row = next(_csv().reader(lines, strict=True, **header.dialect), None)
            except _csv().Error:
                # A stray quote swallows the rows after it, so give those back.
                too_long = len(lines.taken[0]) > MAX_RECORD_BYTES
                lines.returned.extendleft(reversed(lines.taken[1:]))
                yield number, Broken(TOO_LONG if too_long else BROKEN_QUOTING), len(lines.taken[0])
                number += 1
                continue
            if row is None:
                return
            source = "".join(lines.taken)
            cells = [cell.strip().removeprefix(BOM) for cell in row]
            if len(lines.taken) > 1 and how.quoting == "auto" and _are_rows(lines.taken, header):
                how.refuse(
                    f"{file.path}, line {number}: quotes make one cell of {len(lines.taken)} lines that look like rows",
                    "give --quoting none if its quotes are only text, or --quoting csv if they enclose cells",
                )
            # A table that was joined from several has its header again, perhaps with the columns in another order.
            names = _as_a_header(cells, header) if cells != header.names else None
            if names and how.as_release_1:
                how.notice_old_reading(f"{file.path}, line {number}: the columns change")
            elif names:
                header, cells = header._replace(names=names), names
            if (any(cells) or source.strip() == '""') and not (cells == header.names and len(cells) > 1):
                value: Any = _text(row, header, line_end)
                if how.choose and not isinstance(value, Broken):
                    value = {name: cell.replace(line_end, "\n") for name, cell in zip(header.names, row, strict=False)}
                value = Broken(file.undecodable) if UNDECODED.search(source) else value
                yield number, value, len(source.encode(errors="replace"))
            number += len(lines.taken)


def _as_a_header(cells: list[str], header: _Header) -> list[str] | None:
    """Return the cells as column names if, ignoring case, they name the text's columns and at least two known ones."""
    known = {name.lower(): name for name in header.names if name}
    names = [known.get(cell.lower(), cell) if len(cell) < 200 else cell for cell in cells]
    return names if set(header.wanted) <= set(names) and len(set(names) & set(known.values())) > 1 else None


def _are_rows(lines: list[str], header: _Header) -> bool:
    """Tell whether each of a row's lines would be a row by itself, as where dialogue was saved without quoting."""
    delimiter = header.dialect["delimiter"]
    rows = [line.rstrip("\r\n").split(delimiter) for line in lines]
    if any(len(row) != len(header.names) or not all(row) for row in rows) or len(header.names) < 2:
        return False
    numeric = {tuple(cell.strip().isdigit() for cell in row) for row in rows}
    return len(numeric) == 1 and (delimiter == "\t" or any(numeric.pop()))  # verse may well have a comma in each line


def _text(row: list[str], header: _Header, line_end: str) -> str | Broken:
    if any(cell.strip() for cell in row[len(header.names) :]):
        return Broken("more cells than the header has")
    columns = [header.names.index(name) for name in header.wanted]
    if min(columns) >= len(row):
        return Broken("too few cells")
    cells = [row[column] for column in columns if column < len(row) and row[column].strip()]
    return JOINT.join(cells).replace(line_end, "\n")


class _Lines:
    """A file's lines, with those of the present row remembered so that they can be read again."""

    def __init__(self, file: IO[str], newline: str) -> None:
        self.file, self.newline, self.size = file, newline, 0
        self.taken: list[str] = []
        self.returned: deque[str] = deque()

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self.returned.popleft() if self.returned else self._read()
        if not line:
            raise StopIteration
        self.taken.append(line)
        self.size += len(line)
        if self.size > MAX_RECORD_BYTES:
            raise _csv().Error
        return line

    def _read(self) -> str:
        line = rest = self.file.readline(MAX_RECORD_BYTES + 1)
        while len(line) > MAX_RECORD_BYTES and rest and not rest.endswith(self.newline):
            rest = self.file.readline(MAX_RECORD_BYTES)
        return line


@cache
def _csv() -> Any:
    """Load a second copy of the parser under `csv`, whose limit on a cell is too low and is a global of the module."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_RECORD_BYTES + 1)
    return module
