"""Map addresses to source lines and back, with the calls that were inlined there."""

import bisect
import posixpath
from collections.abc import Iterator
from typing import Any, NamedTuple

from harness.firmware.dwarf import DebugInfo
from harness.firmware.units import Units, name_of, own, reading, source_paths


class Line(NamedTuple):
    """A line of a source file."""

    path: str  # with forward slashes, and absolute if the compiler said where it ran
    number: int

    @property
    def file(self) -> str:
        """The file's name without its folder."""
        return posixpath.basename(self.path)

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class Row(NamedTuple):
    """A row of a line table, which holds from its address up to that of the next row."""

    address: int
    is_statement: bool  # a statement starts here, so a debugger would stop at it
    line: Line | None  # None ends a stretch of code


class _Table(NamedTuple):
    """The line table of one unit."""

    rows: list[Row]  # by rising address
    paths: dict[int, str]  # of the unit's files, by their numbers


def is_file(path: str, given: str) -> bool:
    """Whether `given` is the end of `path`, in whole names of folders and with either kind of slash."""
    ending = posixpath.normpath(given.replace("\\", "/")).lstrip("/")
    return f"/{path}".replace("\\", "/").endswith(f"/{ending}")


class Lines:
    """The line tables of one image, each read when it is first needed.

    GCC lists several lines at one address: the statements that start there, which may have no code of their own, and
    last the line that the instruction comes from. `at` and `of_instruction` differ in which of them they give.
    """

    def __init__(self, units: Units, debug: DebugInfo) -> None:
        self._units = units
        self._debug = debug
        self._tables: dict[int, _Table] = {}  # by the unit's offset
        self._last_listed: dict[int, Line] = {}  # by address
        self._rows_found: dict[int, Row | None] = {}  # by address

    def at(self, address: int) -> Line | None:
        """Return the line of an address as a debugger shows it, which is the last statement that starts there."""
        row = self._row_at(address)
        return row.line if row else None

    def of_instruction(self, address: int) -> Line | None:
        """Return the line whose work the instruction at an address does."""
        row = self._row_at(address)
        return self._last_listed[row.address] if row else None

    def rows(self) -> list[list[Row]]:
        """Return every unit's table, each in order of address."""
        with reading(self._units.path):
            return [self._table(unit).rows for unit in self._units]

    def starts(self, file: str, number: int) -> dict[str, list[int]]:
        """Return where the statements on a line start, by the path of each file whose name ends as `file`."""
        found: dict[str, list[int]] = {}
        for rows in self.rows():
            for address, is_statement, line in rows:
                if line and line.number == number and is_statement and is_file(line.path, file):
                    found.setdefault(line.path, []).append(address)
        return found

    def inlined_at(self, address: int) -> list[tuple[str, Line]]:
        """Return the inlined functions that hold an address, innermost first, each with the line that calls it."""
        calls = []
        with reading(self._units.path):
            for scope in self._debug.scopes_at(address):
                if scope.tag == "DW_TAG_inlined_subroutine":
                    path = self._table(scope.cu).paths.get(own(scope, "DW_AT_call_file"), "?")
                    calls.append((name_of(scope), Line(path, own(scope, "DW_AT_call_line") or 0)))
        return calls[::-1]

    def _row_at(self, address: int) -> Row | None:
        if address not in self._rows_found:
            self._rows_found[address] = self._search(address)
        return self._rows_found[address]

    def _search(self, address: int) -> Row | None:
        with reading(self._units.path):
            for unit in self._units.covering(address):
                rows = self._table(unit).rows
                count = bisect.bisect_right(rows, address, key=lambda row: row.address)
                if count and rows[count - 1].line:
                    return rows[count - 1]
        return None

    def _table(self, unit: Any) -> _Table:
        if unit.cu_offset not in self._tables:
            paths = source_paths(unit)
            rows = []
            for states, end in self._linked_sequences(unit):
                for state in states:
                    # Clang gives line 0 to code that it merged, which then counts as the line before.
                    if state.line and state.address < end:
                        line = Line(paths.get(state.file, "?"), state.line)
                        rows.append(Row(state.address, bool(state.is_stmt), line))
                        self._last_listed[state.address] = line
                rows.append(Row(end, False, None))
            # Of the rows at one address, the last statement comes last, and so stands for it.
            rows.sort(key=lambda row: (row.address, row.line is not None, row.is_statement))
            self._tables[unit.cu_offset] = _Table(rows, paths)
        return self._tables[unit.cu_offset]

    def _linked_sequences(self, unit: Any) -> Iterator[tuple[list[Any], int]]:
        """Yield pyelftools' rows for each unbroken stretch of a unit's linked code, with the address of its end."""
        program = self._units.dwarf.line_program_for_CU(unit)
        states: list[Any] = []
        for entry in program.get_entries() if program else ():
            if entry.state is None:
                continue
            if not entry.state.end_sequence:
                states.append(entry.state)
                continue
            if states and self._units.is_linked(states[0].address):
                yield states, entry.state.address
            states = []
