"""Turn the cells of a CSV file into numbers, with either decimal mark and with thousands separators."""

import contextlib
import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

from harness.calling.values import Array, convert
from harness.errors import HarnessError

_NUMERIC = re.compile(r"[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?")  # whichever mark is the decimal one
_PERHAPS_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # such as 1,400, which may be 1.4 or 1400
_SPACE_IN_NUMBER = re.compile(r"(?<=\d)[\u00a0\u202f'](?=\d{3})")
_OTHER_MARK = {".": ",", ",": "."}
# By the decimal mark: text that NumPy can convert at once, and a number whose thousands the other mark separates.
_PLAIN = {mark: re.compile(rf"[-+0-9eE {mark}]*") for mark in ".,"}
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}]\d{{3}})+([{mark}]\d*)?") for mark in _OTHER_MARK
}


def is_number(cell: str) -> bool:
    """Tell whether a cell is a number in any of the ways that a file may write one."""
    return _NUMERIC.fullmatch(_normalised(cell)) is not None


class CellConverter:
    """Converts the cells of one file, block by block. The first block with a point or a comma settles its meaning."""

    def __init__(self, path: Path, dtype: np.dtype[Any], decimal: str | None, points_may_group: bool) -> None:
        """`points_may_group` says that 1.400 may mean 1400, as in the countries that separate cells with semicolons."""
        self._path = path
        self._dtype = dtype
        self._mark = decimal  # None until it is known
        self._points_may_group = points_may_group

    def convert(self, cells: list[str], line_numbers: list[int], advice: str) -> Array:
        """Return a row of numbers for each line. `cells` holds equally many of each.

        `advice` ends the error for a cell that is no number.
        """
        width = len(cells) // len(line_numbers)
        text = "".join(cells)
        if self._mark is None and ("." in text or "," in text):
            self._mark = self._decimal_mark(cells, line_numbers, width)
        mark = self._mark or "."

        # NumPy converts plain cells at once, but through doubles, which cannot hold every 64-bit integer.
        if _PLAIN[mark].fullmatch(text) and (self._dtype.kind == "f" or self._dtype.itemsize < 8):
            with contextlib.suppress(ValueError, HarnessError):  # going line by line then finds the culprit
                values = np.array(cells if mark == "." else [cell.replace(",", ".") for cell in cells], np.float64)
                if np.isfinite(values).all():
                    return convert(values, self._dtype, "").reshape(-1, width)

        parsed = [_parse(cell, mark) for cell in cells]
        if None in parsed:
            index = parsed.index(None)
            place = f"{self._path}:{line_numbers[index // width]}"
            raise HarnessError(f"{place}: expected a number, got {cells[index].strip()!r:.80}; {advice}")
        try:
            return convert(parsed, self._dtype, str(self._path)).reshape(-1, width)
        except HarnessError:  # a value does not fit the type, so find its line
            for row, number in enumerate(line_numbers):
                convert(parsed[row * width : (row + 1) * width], self._dtype, f"{self._path}:{number}")
            raise

    def _decimal_mark(self, cells: list[str], line_numbers: list[int], width: int) -> str | None:
        """Return the decimal mark that these cells show, or None if no number has a mark. Raise if it is unclear."""
        numbers = enumerate(map(_normalised, cells))
        marked = [(i, cell) for i, cell in numbers if ("," in cell or "." in cell) and _NUMERIC.fullmatch(cell)]
        for _, cell in marked:
            if not _PERHAPS_GROUPED.fullmatch(cell):
                last = cell[max(cell.rfind(","), cell.rfind("."))]
                return last if cell.count(last) == 1 else _OTHER_MARK[last]
        if not marked:
            return None
        if not self._points_may_group and all("," not in cell for _, cell in marked):
            return "."
        index, cell = marked[0]
        raise HarnessError(
            f"{self._path}:{line_numbers[index // width]}: {cell} may have a decimal mark or a thousands separator; "
            'pass sensors.load(..., decimal=",") or decimal="." for the decimal mark'
        )


def _normalised(cell: str) -> str:
    """Return a cell with a typographer's minus sign, spaces between thousands and full-width digits made plain."""
    cell = cell.strip()
    if cell.isascii() and "'" not in cell:
        return cell
    return unicodedata.normalize("NFKC", _SPACE_IN_NUMBER.sub("", cell.replace("\u2212", "-").lstrip("\ufeff")))


def _parse(cell: str, mark: str) -> int | float | None:
    """Return the number in a cell whose decimal mark is `mark`, or None if it holds no finite one."""
    cell = _normalised(cell)
    group = _OTHER_MARK[mark]
    if group in cell and _GROUPED[mark].fullmatch(cell):
        cell = cell.replace(group, "")
    if not _NUMERIC.fullmatch(cell) or group in cell or cell.count(mark) > 1:
        return None
    value = float(cell.replace(",", "."))
    if not np.isfinite(value):
        return None
    return int(cell) if cell.lstrip("+-").isdigit() else value
