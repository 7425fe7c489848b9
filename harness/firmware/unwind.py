"""Find the callers of stopped code, from DWARF's call frame information."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from elftools.dwarf.callframe import FDE, RegisterRule

from harness.firmware.units import Units, reading

_MOST_FRAMES = 16


class Unwinder:
    """Walks up the stack by the rules in one image's `.debug_frame`.

    The rules find a function's *frame address*, which is the stack pointer at its call, and the registers saved by it.
    """

    def __init__(self, units: Units) -> None:
        self._units = units

    def callers(
        self, pc: int, registers: dict[int, int], sp: int, link: int, read_word: Callable[[int], int | None]
    ) -> list[int]:
        """Return an address inside each call that led to `pc`, innermost first.

        `registers` has the values by DWARF's numbers, and `sp` and `link` are the numbers of those two registers.
        """
        found: list[int] = []
        while len(found) < _MOST_FRAMES:
            rules = next((row for row in reversed(self._table_at(pc)) if row["pc"] & ~1 <= pc), None)
            saved = _saved_registers(rules or {})
            if found and link not in saved:  # only the innermost function can be a leaf
                break
            if rules is not None:
                frame = registers.get(rules["cfa"].reg, 0) + (rules["cfa"].offset or 0)
                restored = {number: read_word(frame + offset) or 0 for number, offset in saved.items()}
                registers = registers | restored | {sp: frame}
            pc = (registers[link] & ~1) - 1
            found.append(pc)
        return found

    def frame_depth(self, function: int, register: int) -> int | None:
        """Return how many bytes below the frame address a register points in the body of the function at an address.

        None if the function's frame is not found through that register.
        """
        rules = [row["cfa"] for row in self._table_at(function)]
        if register not in {rule.reg for rule in rules}:
            return None
        return max(int(rule.offset or 0) for rule in rules if rule.reg == register)

    def _table_at(self, pc: int) -> list[dict[Any, Any]]:
        """Return the rules of the function at an address, with a row for each instruction at which they change."""
        with reading(self._units.path):
            for start, end, entry in self._functions:
                if start <= pc < end:
                    return list(entry.get_decoded().table)
        return []

    @cached_property
    def _functions(self) -> list[tuple[int, int, Any]]:
        """The start, the end and the undecoded rules of each linked function."""
        dwarf = self._units.dwarf
        if not (dwarf and dwarf.has_CFI()):
            return []
        starts = [(entry["initial_location"], entry) for entry in dwarf.CFI_entries() if isinstance(entry, FDE)]
        return [(at & ~1, at + entry["address_range"], entry) for at, entry in starts if self._units.is_linked(at)]


def _saved_registers(rules: dict[Any, Any]) -> dict[int, int]:
    """Return the offsets from the frame address at which registers are saved, by their numbers."""
    return {number: rule.arg for number, rule in rules.items() if getattr(rule, "type", None) == RegisterRule.OFFSET}
