"""Read the numbers of a CSV file as loggers and spreadsheets save it. What is ambiguous is refused."""

import csv
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.calling.values import Array, Input, convert
from harness.errors import HarnessError

Line = tuple[int, list[str]]  # its number in the file, and its cells

_NUMERIC = re.compile(r"[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?")
_MISSING = re.compile(r"|[-?]+|[+-]?(nan|inf)|#?n/?a|null|none|err(or)?|#\w+.*[!?]", re.IGNORECASE)
_PERHAPS_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_SPACES_IN_NUMBER = re.compile(r"(?<=\d)[\u00a0\u202f'](?=\d{3})")


def read_table(path: Path, spec: Input, columns: Sequence[str | int] | None, decimal: str | None) -> Array:
    if decimal not in (None, ".", ","):
        raise HarnessError(f'decimal is "." or ",", got {decimal!r}')
    text = path.read_text("utf-8-sig", errors="replace")  # only headings hold anything but ASCII
    if "\0" in text:
        raise HarnessError(f"{path} is not UTF-8 text (perhaps it is UTF-16); save it as CSV UTF-8")
    text = unicodedata.normalize("NFKC", _SPACES_IN_NUMBER.sub("", text.replace("\u2212", "-")))
    delimiter = _delimiter(text.splitlines(), decimal)
    try:
        reader = csv.reader(text.splitlines(), delimiter=delimiter, skipinitialspace=True)
        lines = [(reader.line_num, cells) for cells in map(_trimmed, reader) if cells and not _is_comment(cells)]
    except csv.Error as error:
        raise HarnessError(f"{path}:{reader.line_num}: {error}; close the quotation mark") from None
    data = _data(lines, path, [columns] if isinstance(columns, str | int) else columns, spec)

    mark = decimal or _decimal_mark(data, delimiter, path)
    group = "," if mark == "." else "."
    grouped = re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{group}\d{{3}})+(\{mark}\d*)?")

    def number(cell: str, line: int) -> Any:
        plain = cell.replace(group, "") if group in cell and grouped.fullmatch(cell) else cell
        if not _NUMERIC.fullmatch(plain) or group in plain or plain.count(mark) > 1:
            raise HarnessError(f"{path}:{line}: expected a number, got {cell!r}; correct or delete that line")
        return int(plain) if plain.lstrip("+-").isdigit() else float(plain.replace(",", "."))

    rows = [[number(cell, line) for cell in cells] for line, cells in data]
    try:
        return convert(rows, spec.dtype, str(path))
    except HarnessError:
        for (line, _), row in zip(data, rows, strict=True):
            convert(row, spec.dtype, f"{path}:{line}")
        raise


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not _MISSING.fullmatch(cells[0])


def _delimiter(lines: list[str], decimal: str | None) -> str:
    """A comma may be a decimal mark, so a semicolon or a tab between the numbers wins over it."""
    sample = [line for line in lines[-200:] if re.search(r"(^|[;,\t \"])[+-]?[.,]?\d", line) and line[0] != "#"][-20:]
    for delimiter in (";", "\t") if decimal == "," else (";", "\t", ","):
        if 2 * sum(delimiter in line.strip() for line in sample) > len(sample):
            return delimiter
    return " " if sample and all(map(_NUMERIC.fullmatch, sample[-1].split())) and len(sample[-1].split()) > 1 else ";"


def _data(lines: list[Line], path: Path, columns: Sequence[str | int] | None, spec: Input) -> list[Line]:
    """The chosen cells of the lines below the title and the headings."""
    widths = [len(cells) for _, cells in lines if any(map(_NUMERIC.fullmatch, cells))]
    if not widths:
        raise HarnessError(f"{path} holds no numbers")
    width = max(set(widths), key=lambda width: (widths.count(width), width))

    # A title may hold numbers too, so the data start below the last line of headings that comes before most of them.
    above = [i for i, (_, cells) in enumerate(lines[: len(lines) - widths.count(width) + 1]) if _is_headings(cells)]
    headings = [lines[i][1] for i in above if len(lines[i][1]) >= width]
    starts = (i for i, (_, cells) in enumerate(lines) if _starts_data(cells, width, lines[i + 1 : i + 9], headings))
    if (first := next(starts, None)) is None:
        raise HarnessError(f"{path} holds no numbers below its headings")
    if width == 1 and first > 1 and lines[first - 2][0] + 1 == lines[first - 1][0]:
        first -= bool(re.search(r"(?<!\w)\d", lines[first - 1][1][0]))  # "12 mV" is a bad value, not a second heading
    named = [cells for _, cells in lines[:first]]
    data = [(number, cells) for number, cells in lines[first:] if cells not in named or not _is_headings(cells)]
    if named and _is_headings(named[-1]) and len(named[-1]) * 2 == width and not headings:
        raise HarnessError(
            f"{path}:{lines[first][0]} has twice as many cells as the line above; if its commas are decimal marks, "
            'pass sensors.load(..., decimal=","), and if that line is a title, add headings'
        )
    most = max(len(cells) for _, cells in data)
    chosen = _numeric_columns(data, most, spec) if columns is None else [_column(c, named, most, path) for c in columns]
    for number, cells in data:
        if len(cells) <= max(chosen) if chosen else len(cells) != width:
            raise HarnessError(f"{path}:{number}: expected {width} cells, got {cells}; correct or delete that line")
    return [(number, [cells[i] for i in chosen]) for number, cells in data] if chosen else data


def _numeric_columns(data: list[Line], most: int, spec: Input) -> list[int]:
    """Leave out columns of notes or times, if the rest is what the Input takes."""

    def is_text(column: int) -> bool:
        cells = [cells[column] for _, cells in data if column < len(cells)]
        return not any(map(_NUMERIC.fullmatch, cells)) and not all(map(_MISSING.fullmatch, cells))

    kept = [column for column in range(most) if not is_text(column)]
    return kept if len(data) > 1 and len(kept) < most and len(kept) in (spec.size, *spec.shape[1:][-1:]) else []


def _is_headings(cells: list[str]) -> bool:
    return not any(map(_NUMERIC.fullmatch, cells)) and not all(map(_MISSING.fullmatch, cells))


def _starts_data(cells: list[str], width: int, following: list[Line], headings: list[list[str]]) -> bool:
    """A line above the headings is part of the title. Without headings, only one that holds text is."""
    if _is_headings(cells):
        return False
    wholly_numeric = all(map(_NUMERIC.fullmatch, cells))
    if (
        headings
        and any(later == headings[0] for _, later in following)
        and not (wholly_numeric and len(cells) == width)
    ):
        return False
    return bool(headings) or wholly_numeric or len(cells) == width


def _column(column: str | int, named: list[list[str]], width: int, path: Path) -> int:
    if isinstance(column, int):
        if not 0 <= column < width:
            raise HarnessError(f"{path} has {width} columns, numbered from 0; got {column}")
        return column
    for cells in reversed(named):
        found = [i for i, cell in enumerate(cells) if cell.casefold() == column.strip().casefold()]
        if len(found) > 1:
            raise HarnessError(f"{path} has {len(found)} columns called {column!r}; choose by number: {found}")
        if found and found[0] < width:
            return found[0]
    raise HarnessError(f"{path} has no column {column!r}; its headings are {max(named, key=len, default='missing')}")


def _decimal_mark(data: list[Line], delimiter: str, path: Path) -> str:
    marked = [
        (line, cell)
        for line, cells in data
        for cell in cells
        if ("," in cell or "." in cell) and _NUMERIC.fullmatch(cell)
    ]
    for _, cell in marked:
        last = cell[max(cell.rfind(","), cell.rfind("."))]
        if not _PERHAPS_GROUPED.fullmatch(cell):
            return last if cell.count(last) == 1 else ",."[last == ","]
    one_column = len(data[0][1]) == 1
    if not marked or (all("," not in cell for _, cell in marked) and (delimiter != ";" or one_column)):
        return "."
    line, cell = marked[0]
    raise HarnessError(
        f"{path}:{line}: {cell} may have a decimal mark or a thousands separator; "
        'pass sensors.load(..., decimal=",") or decimal="." for the decimal mark'
    )
