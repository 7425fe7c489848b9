"""The callers of stopped code, from DWARF's call frame information."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from elftools.dwarf.callframe import FDE, RegisterRule

from harness.firmware.units import Units, reading

_MOST_FRAMES = 16


class Unwinder:
    def __init__(self, units: Units) -> None:
        self._units = units

    def callers(
        self, pc: int, registers: dict[int, int], sp: int, link: int, read_word: Callable[[int], int | None]
    ) -> list[int]:
        """An address in each call that led to `pc`. `sp` and `link` are DWARF's numbers for those registers."""
        found: list[int] = []
        while len(found) < _MOST_FRAMES:
            rules = self._rules(pc)
            if rules is not None:
                frame = registers.get(rules["cfa"].reg, 0) + (rules["cfa"].offset or 0)
                saved = {n: rule for n, rule in rules.items() if getattr(rule, "type", None) == RegisterRule.OFFSET}
                if found and link not in saved:
                    break
                registers = registers | {n: read_word(frame + rule.arg) or 0 for n, rule in saved.items()} | {sp: frame}
            elif found:  # only the innermost function can be taken for a leaf
                break
            pc = (registers[link] & ~1) - 1
            found.append(pc)
        return found

    def _rules(self, pc: int) -> Any:
        with reading(self._units.path):
            for start, end, entry in self._entries:
                if start <= pc < end:
                    return next((row for row in reversed(entry.get_decoded().table) if row["pc"] & ~1 <= pc), None)
        return None

    @cached_property
    def _entries(self) -> list[tuple[int, int, Any]]:
        dwarf = self._units.dwarf
        entries = (
            [entry for entry in dwarf.CFI_entries() if isinstance(entry, FDE)] if dwarf and dwarf.has_CFI() else []
        )
        starts = [(entry["initial_location"], entry) for entry in entries]
        return [(at & ~1, at + entry["address_range"], entry) for at, entry in starts if self._units.is_linked(at)]
