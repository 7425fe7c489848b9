"""Work out from the first lines of a CSV file how it is laid out.

The *header* is the first line that names every column, and any lines above it are a *title*. A file need have neither.
A *name* is a cell of text that is no number, and none of the things that are written in place of a missing one.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from harness.calling.values import Input
from harness.errors import HarnessError
from harness.sensors.csv_numbers import is_number

# What loggers and spreadsheets write in place of a reading. None of it is a name or a comment.
_NO_READING = re.compile(r"|[-?]+|[+-]?(nan|inf)|#?n/?a|null|none|err(or)?|#\w+.*[!?]", re.IGNORECASE)
_HEXADECIMAL = re.compile(r"[+-]?0x[\da-f]+", re.IGNORECASE)
_HAS_NUMBER = re.compile(r"(^|[;,\t \"])[+-]?[.,]?\d")
_NOT_IN_A_DATE = re.compile(r"[^\d\s.,:/+-]")
_INDEX_HEADINGS = ("", "Unnamed: 0")  # as pandas and R write them
_DELIMITER_LINES = 20  # that settle the delimiter; they are the last of the sample, well below any title


class CsvLine(NamedTuple):
    """One line of a file."""

    number: int  # from 1
    cells: list[str]  # without spaces round them, and without empty ones at the end


class CsvLayout(NamedTuple):
    """Where the data of a file is."""

    above: list[CsvLine]  # the title and the header
    chosen: list[int]  # the columns to read
    fewest_cells: int  # of a line of data
    most_cells: int


def is_name(cell: str) -> bool:
    return not (is_number(cell) or _NO_READING.fullmatch(cell) or _HEXADECIMAL.fullmatch(cell))


def is_skipped(cells: list[str]) -> bool:
    """Tell whether a line is blank, a comment, or Excel's note of the separator."""
    if not cells:
        return True
    is_comment = cells[0].startswith("#") and not _NO_READING.fullmatch(cells[0])
    return is_comment or (len(cells) == 1 and re.fullmatch("sep=.?", cells[0]) is not None)


def header_advice(line_number: int) -> str:
    return f"if it is a heading, pass sensors.load(..., header_lines={line_number})"


def find_delimiter(lines: list[str], decimal: str | None, spec: Input) -> str:
    """Return what separates the cells. A comma may be a decimal mark, so a semicolon or a tab wins over it."""
    sample = [line for line in lines if _HAS_NUMBER.search(line) and line[0] != "#"][-_DELIMITER_LINES:]
    delimiters = (";", "\t") if decimal == "," else (";", "\t", ",")
    for delimiter in delimiters:
        if 2 * sum(delimiter in line.strip() for line in sample) > len(sample):
            return delimiter
    for delimiter in delimiters:  # a whole input among lines that were cut short is no number with a decimal comma
        if spec.size > 1 and any(sum(map(is_number, line.split(delimiter))) == spec.size for line in sample):
            return delimiter
    words = sample[-1].strip().split(" ") if sample else []
    if len(words) > 1 and all(map(is_number, filter(None, words))):
        return " "
    return ";"  # there is one column, and this leaves its decimal commas alone


def find_layout(
    sample: list[CsvLine], path: Path, spec: Input, columns: Sequence[str | int] | None, header_lines: int | None
) -> CsvLayout:
    """Return the layout of a file from its first lines, without those that are skipped. The options are `load`'s."""
    # The commonest shape of a line with numbers, as its counts of numbers and of cells, is that of the data.
    below = [line for line in sample if line.number > (header_lines or 0)]
    shapes = Counter((sum(map(is_number, line.cells)), len(line.cells)) for line in below)
    numeric_shapes = [shape for shape in shapes if shape[0]]
    if not numeric_shapes:
        start = f", and starts {sample[0].cells!s:.60}" if sample else ""
        raise HarnessError(f"{path} holds no numbers{start}; expected a table saved as CSV UTF-8")
    number_count, width = max(numeric_shapes, key=lambda shape: (shapes[shape], shape))

    start_of_data = len(sample) - len(below)
    if header_lines is None:
        start_of_data = _start_of_data(sample, number_count, width, path)
    above = sample[:start_of_data]
    headings = [line.cells for line in above]
    data = [line.cells for line in sample[start_of_data:] if line.cells not in headings]
    header = next((cells for cells in reversed(headings) if len(cells) >= width), [])
    with_notes = [cells for cells in data if all(map(is_name, cells[width:]))]
    most_cells = max(width, len(header), *map(len, with_notes))

    by_column = [[cells[column] for cells in data if column < len(cells)] for column in range(most_cells)]
    numeric = [column for column, cells in enumerate(by_column) if any(map(is_number, cells))]
    if columns is not None:
        chosen = [_column_number(column, headings, most_cells, path) for column in columns]
    else:
        chosen = [column for column, cells in enumerate(by_column) if any(cells) or column < width]
        if header and header[0] in _INDEX_HEADINGS:
            chosen = chosen[1:]
        # Columns of times or notes are left out only if the rest is what the Input takes.
        readings = [column for column in chosen if column in numeric or not any(map(is_name, by_column[column]))]
        fitting = (spec.size, *spec.shape[1:][-1:])  # a whole input in each line, or one sample of its channels
        if len(data) > 1 and (len(readings) in fitting or (len(readings) == 1 and len(chosen) not in fitting)):
            chosen = readings
    if not chosen:
        raise HarnessError(f"no column of {path} is chosen; name some with sensors.load(..., columns=)")
    return CsvLayout(above, chosen, max(chosen + numeric) + 1, most_cells)


def _start_of_data(sample: list[CsvLine], number_count: int, width: int, path: Path) -> int:
    """Return the index of the first line of data, which has `width` cells, of which `number_count` are numbers.

    That is the line below the header. A line that may be data ends the search for a header. With none, a title is made
    of lines that start with a name and are narrower than the data.
    """
    for index, (number, cells) in enumerate(sample):
        if _is_header(cells, width):
            # In a single column a title looks like a header, and only a blank line below tells it apart.
            following = sample[index + 1 : index + 2]
            if width > 1 or not any(line.number > number + 1 and _is_header(line.cells, 1) for line in following):
                return index + 1
        elif len(cells) >= width and (is_number(cells[0]) or sum(map(is_number, cells)) >= number_count):
            break
    start = next(index for index, (_, cells) in enumerate(sample) if len(cells) >= width or not is_name(cells[0]))
    if start:
        _refuse_short_header(sample[start - 1], sample[start], width, path)
    _refuse_numbered_header(sample[start], sample[start + 1 :], width, path)
    return start


def _refuse_short_header(above: CsvLine, first: CsvLine, width: int, path: Path) -> None:
    """Raise if the last line of the title looks like a header that does not match the data below it."""
    if not all(map(is_name, above.cells)):
        return
    if 2 * len(above.cells) == width:
        raise HarnessError(
            f"{path}:{first.number} has twice as many cells as the line above; if its commas are decimal "
            f'marks, pass sensors.load(..., decimal=","), and otherwise header_lines={above.number}'
        )
    if len(above.cells) == width - 1 and first.number == above.number + 1:
        raise HarnessError(
            f"{path}:{above.number} names {len(above.cells)} of {width} columns; name them all, or "
            + header_advice(above.number)
        )


def _refuse_numbered_header(first: CsvLine, rest: list[CsvLine], width: int, path: Path) -> None:
    """Raise if a file with no header starts with 0,1,2, which is how pandas heads columns that have no names.

    A single column often starts with a reading of 0. There the sign is that no other reading is written as an integer.
    """
    if first.cells != _numbered(width) or not rest:
        return
    if width > 1 or not any(line.cells[0].lstrip("+-").isdigit() for line in rest):
        raise HarnessError(
            f"{path}:{first.number} may be the columns' numbers, as pandas writes them, or data; "
            f"{header_advice(first.number)}, and otherwise header_lines={first.number - 1}"
        )


def _numbered(width: int) -> list[str]:
    return [str(column) for column in range(width)]


def _is_header(cells: list[str], width: int) -> bool:
    if len(cells) < width:
        return False
    numbers = list(filter(is_number, cells))
    if numbers:  # pandas numbers the columns that have no name, after its empty heading for the index
        return not cells[0] and numbers == _numbered(len(numbers))
    if len(cells) > 1 and len(set(cells)) == 1:  # such as OVF,OVF,OVF
        return False
    if len(cells) == 1 and re.match(r"[+-]?\d", cells[0]):  # such as "12 mV"
        return False
    return all(cells[1:width]) and any(is_name(cell) and _NOT_IN_A_DATE.search(cell) for cell in cells)


def _column_number(column: str | int, headings: list[list[str]], width: int, path: Path) -> int:
    """Return the number of a column that `columns=` gives by number or by name. The lowest line of headings wins."""
    if not isinstance(column, str):
        if column not in range(width):
            raise HarnessError(f"{path} has {width} columns, numbered from 0; got {column!r}")
        return int(column)
    for cells in reversed(headings):
        found = [index for index, cell in enumerate(cells) if cell.casefold() == column.strip().casefold()]
        if len(found) > 1:
            raise HarnessError(f"{path} has {len(found)} columns called {column!r}; choose by number: {found}")
        if found and found[0] < width:
            return found[0]
    widest = max(reversed(headings), key=len, default="missing")
    raise HarnessError(
        f"{path} has no column {column!r}; its headings are {widest!s:.300}. "
        "If they are on another line, give its number as sensors.load(..., header_lines=)"
    )
