"""Read the numbers of a CSV file.

Below the header, every line that is neither blank nor a comment is data, a repeat of the header, or an error that
names it. The first lines of the file settle its layout (see `csv_layout`), and the rest streams through in blocks.
"""

import csv
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np

from harness.calling.values import Array, Input
from harness.errors import HarnessError
from harness.sensors.csv_layout import (
    CsvLayout,
    CsvLine,
    find_delimiter,
    find_layout,
    header_advice,
    is_name,
    is_skipped,
)
from harness.sensors.csv_numbers import CellConverter, is_number

_SAMPLE_LINES = 1000  # that settle the layout
_BLOCK_CELLS = 20_000  # that are converted at once
_SUMMARIES = ("total", "totals", "sum", "mean", "average")  # what starts a last line that is no reading


def read_table(
    path: Path, spec: Input, columns: Sequence[str | int] | None, decimal: str | None, header_lines: int | None
) -> Array:
    """Return one row of `spec`'s type for each line of data. The options are those of `sensors.load`."""
    if decimal not in (None, ".", ","):
        raise HarnessError(f'decimal is "." or ",", got {decimal!r}')
    if header_lines is not None and not (isinstance(header_lines, int) and header_lines >= 0):
        raise HarnessError(f"header_lines is the number of lines above the data, got {header_lines!r}")
    if isinstance(columns, str | int):
        columns = [columns]
    sampled = _SAMPLE_LINES + (header_lines or 0)
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:  # numbers survive any code page
        delimiter = find_delimiter(list(islice(file, header_lines, sampled)), decimal, spec)
        lines = (CsvLine(number, _trimmed(cells)) for number, cells in _records(file, delimiter, path))
        sample = list(islice((line for line in lines if not is_skipped(line.cells)), sampled))
        layout = find_layout(sample, path, spec, columns, header_lines)
        points_may_group = delimiter == ";" and layout.most_cells > 1
        converter = CellConverter(path, spec.dtype, decimal, points_may_group)
        blocks: list[Array] = []
        for line_numbers, cells in _blocks(_records(file, delimiter, path), layout, path):
            advice = "correct or delete that line"
            if not blocks and any(map(is_name, cells[: len(layout.chosen)])):
                advice += f", or {header_advice(line_numbers[0])}"
            blocks.append(converter.convert(cells, line_numbers, advice))
    return np.concatenate(blocks)


def _records(file: TextIO, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the cells of each line from the top. A quoted cell may span several lines."""
    file.seek(0)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise HarnessError(f"{path}:{number}: {error}; correct its quotation marks") from None


def _blocks(
    records: Iterator[tuple[int, list[str]]], layout: CsvLayout, path: Path
) -> Iterator[tuple[list[int], list[str]]]:
    """Yield the lines of data in blocks, each as the lines' numbers and one list of all their chosen cells."""
    above, chosen, fewest, most = layout
    header_end = above[-1].number if above else 0
    repeats = [line.cells for line in above if not all(map(is_number, line.cells))]
    # Only a line that starts in one of these ways, or has an unusual length, takes the time of a closer look.
    notable_starts = {"", *(cells[0] for cells in repeats)}
    line_numbers: list[int] = []
    picked: list[str] = []
    last: list[str] = []
    for number, cells in records:
        if number <= header_end or not cells:
            continue
        start = cells[0].strip()
        if start in notable_starts or start[0] in "#\ufeff" or not fewest <= len(cells) <= most:
            trimmed = _trimmed(cells)
            if is_skipped(trimmed) or trimmed in repeats:
                continue
            if len(cells) < fewest or len(trimmed) > most:
                raise HarnessError(
                    f"{path}:{number}: expected {most} cells, got {trimmed!s:.200}; correct or delete that line"
                )
        if len(picked) >= _BLOCK_CELLS:
            yield line_numbers, picked
            line_numbers = []
            picked = []
        line_numbers.append(number)
        for column in chosen:
            picked.append(cells[column])
        last = cells
    if not last:
        raise HarnessError(f"{path} holds no numbers below its headings")
    yield line_numbers, picked
    if last[0].strip().casefold() in _SUMMARIES:
        raise HarnessError(f"{path}:{line_numbers[-1]}: {last[0]!r} starts a summary, not a reading; delete that line")


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip().lstrip("\ufeff") for cell in cells]  # files that were joined keep their byte-order marks
    while cells and not cells[-1]:
        cells.pop()
    return cells
