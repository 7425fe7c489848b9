"""Function signatures and source lines from DWARF."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from harness.errors import HarnessError

_TRANSPARENT = {
    "DW_TAG_typedef",
    "DW_TAG_const_type",
    "DW_TAG_volatile_type",
    "DW_TAG_restrict_type",
    "DW_TAG_atomic_type",
}
_POINTERS = {"DW_TAG_pointer_type", "DW_TAG_reference_type"}
_KINDS = {2: "b", 4: "f", 5: "i", 6: "i", 7: "u", 8: "u", 16: "u"}  # DW_ATE_* to NumPy
_ASSEMBLY = 0x8001  # DW_LANG_Mips_Assembler, which every assembler uses
_NOCALL = 3  # DW_CC_nocall


@dataclass(frozen=True)
class CType:
    name: str
    dtype: np.dtype[Any] | None = None  # of the value; None for void and for what is not a number or a pointer
    is_pointer: bool = False
    element: np.dtype[Any] | None = None  # what a pointer points at, if that is a number
    is_text: bool = False  # const char *
    read_only: bool = False  # a pointer to const


VOID = CType("void")
WORD = CType("a 32-bit word", np.dtype(np.uint32))


@dataclass(frozen=True)
class Signature:
    returns: CType
    parameters: tuple[tuple[str, CType], ...] | None  # None for assembly, which declares none
    obstacle: str | None = None  # why the function cannot be called by this signature


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """pyelftools meets damage with whichever exception its parser happens to hit."""
    try:
        yield
    except HarnessError:
        raise
    except Exception as error:
        raise HarnessError(f"{path} is damaged or cut short ({error!r:.80}); copy or build it again") from None


class DebugInfo:
    """Reads only the compilation units that a question needs."""

    def __init__(self, elf: Any, path: Path, code_at_zero: bool) -> None:
        self._elf = elf
        self._code_at_zero = code_at_zero  # if not, what DWARF puts at address 0 was discarded by the linker
        self._path = path
        self._subprograms: dict[int, dict[int, list[Any]]] = {}
        self._lines: dict[int, tuple[str, int] | None] = {}

    def signature(self, name: str, address: int) -> Signature | None:
        with reading(self._path):
            entry = self._subprogram(name, address)
            if entry is None or entry.cu.get_top_DIE().attributes["DW_AT_language"].value == _ASSEMBLY:
                file, _ = self.line(address) or ("", 0)
                return Signature(WORD, None) if file.lower().endswith(".s") else None
            declared = entry
            while "DW_AT_abstract_origin" in declared.attributes:
                declared = declared.get_DIE_from_attribute("DW_AT_abstract_origin")
            children = list(declared.iter_children())
            listed = [child for child in children if child.tag == "DW_TAG_formal_parameter"]
            parameters = tuple((_name(child) or f"#{i + 1}", _ctype(_type_of(child))) for i, child in enumerate(listed))
            returns = _type_of(entry)
            convention = _holder(entry, "DW_AT_calling_convention")
            obstacle = None
            if any(child.tag == "DW_TAG_unspecified_parameters" for child in children):
                obstacle = "takes a variable number of arguments; wrap it in a function with fixed ones"
            elif "." in name or (convention and convention.attributes["DW_AT_calling_convention"].value == _NOCALL):
                obstacle = "had its arguments changed by the compiler; make it non-static"
            elif returns is None and not parameters and not _holder(entry, "DW_AT_prototyped") and not _typed(entry.cu):
                return None  # -g1 lists functions without their types
            return Signature(_ctype(returns), parameters, obstacle)

    def inlines(self, name: str, address: int, callee: str) -> bool:
        """Whether the function has a copy of `callee` in its body."""

        def search(entry: Any) -> bool:
            inlined = entry.tag == "DW_TAG_inlined_subroutine" and _name(entry) == callee
            return inlined or any(map(search, entry.iter_children()))

        with reading(self._path):
            entry = self._subprogram(name, address)
            return entry is not None and search(entry)

    def line(self, address: int) -> tuple[str, int] | None:
        if address not in self._lines:
            with reading(self._path):
                found = (self._line_in(unit, address) for unit in self._units(address))
                self._lines[address] = next(filter(None, found), None)
        return self._lines[address]

    @cached_property
    def _dwarf(self) -> Any:
        if not self._elf.has_section(".debug_info"):
            return None
        return self._elf.get_dwarf_info(relocate_dwarf_sections=False, follow_links=False)

    @cached_property
    def _ranges(self) -> Any:
        return self._dwarf.get_aranges()

    def _units(self, address: int) -> Iterator[Any]:
        """Every unit, the likeliest first. Clang writes no address index, and GCC's lists discarded code at 0."""
        if self._dwarf is None:
            return
        offset = self._ranges.cu_offset_at_addr(address) if self._ranges and self._ranges.entries else None
        if offset is not None:
            yield self._dwarf.get_CU_at(offset)
        yield from (unit for unit in self._dwarf.iter_CUs() if unit.cu_offset != offset)

    def _subprogram(self, name: str, address: int) -> Any:
        alias = None
        for unit in self._units(address):
            if unit.cu_offset not in self._subprograms:
                index: dict[int, list[Any]] = {}
                for entry in unit.iter_DIEs():
                    if entry.tag == "DW_TAG_subprogram":
                        index.setdefault(_entry_address(entry), []).append(entry)
                self._subprograms[unit.cu_offset] = index
            index = self._subprograms[unit.cu_offset]
            for entry in index.get(address, ()):
                if name in (_name(entry), _name(entry, "DW_AT_linkage_name")):
                    return entry
                alias = alias or (entry if address else None)  # at 0 it may be any discarded function
            # A function that GCC merged with its twin, or split in two, has no single address of its own.
            for entry in index.get(-1, ()):
                if (
                    _name(entry) == name
                    and _holder(entry, "DW_AT_external")
                    and "DW_AT_declaration" not in entry.attributes
                ):
                    return entry
        return alias

    def _line_in(self, unit: Any, address: int) -> tuple[str, int] | None:
        program = self._dwarf.line_program_for_CU(unit)
        sequence: list[Any] = []
        for state in filter(None, (entry.state for entry in program.get_entries())) if program else ():
            if not state.end_sequence:
                sequence.append(state)
                continue
            start = sequence[0].address if sequence else state.address
            if start <= address < state.address and (start or self._code_at_zero):
                # Clang gives line 0 to code that it merged. GCC lists several lines at one address.
                rows = [row for row in sequence if row.address <= address and row.line] or sequence[:1]
                row = max(reversed(rows), key=lambda row: (row.address, bool(row.is_stmt)))
                file = program["file_entry"][row.file - (program["version"] < 5)]
                return PureWindowsPath(file.name.decode(errors="replace")).name, row.line  # takes either slash
            sequence = []
        return None


def _entry_address(entry: Any) -> int:
    return int(entry.attributes["DW_AT_low_pc"].value) & ~1 if "DW_AT_low_pc" in entry.attributes else -1


def _typed(unit: Any) -> bool:
    return any(entry.tag == "DW_TAG_base_type" for entry in unit.get_top_DIE().iter_children())


def _holder(entry: Any, attribute: str) -> Any:
    """The entry that has `attribute`: this one, or the declaration that it completes."""
    while attribute not in entry.attributes:
        link = next(
            (name for name in ("DW_AT_abstract_origin", "DW_AT_specification") if name in entry.attributes), None
        )
        if link is None:
            return None
        entry = entry.get_DIE_from_attribute(link)
    return entry


def _name(entry: Any, attribute: str = "DW_AT_name") -> str:
    holder = _holder(entry, attribute)
    return str(holder.attributes[attribute].value.decode(errors="replace")) if holder else ""


def _type_of(entry: Any) -> Any:
    holder = _holder(entry, "DW_AT_type")
    return holder.get_DIE_from_attribute("DW_AT_type") if holder else None


def _bare(entry: Any, through: set[str] = _TRANSPARENT) -> Any:
    while entry is not None and entry.tag in through:
        entry = _type_of(entry)
    return entry


def _spelling(entry: Any) -> str:
    if entry is None:
        return "void"
    if entry.tag in _POINTERS:
        return f"{_spelling(_type_of(entry))} *"
    if entry.tag == "DW_TAG_structure_type":
        return f"struct {_name(entry)}".strip()
    return _name(entry) or _spelling(_type_of(entry))


def _number(entry: Any) -> np.dtype[Any] | None:
    if entry is None or entry.tag not in ("DW_TAG_base_type", "DW_TAG_enumeration_type"):
        return None
    if "DW_AT_encoding" not in entry.attributes:
        return _number(_bare(_type_of(entry)))
    kind = _KINDS.get(entry.attributes["DW_AT_encoding"].value)
    return np.dtype(f"{kind}{entry.attributes['DW_AT_byte_size'].value}") if kind else None


def _ctype(entry: Any) -> CType:
    bare = _bare(entry)
    if bare is None:
        return VOID
    if bare.tag not in _POINTERS:
        return CType(_spelling(entry), _number(bare))
    target = _bare(_type_of(bare), _TRANSPARENT | {"DW_TAG_array_type"})
    untyped = target is None or _name(target) == "char"  # plain char is C's type for raw bytes
    constant = _bare(_type_of(bare), {"DW_TAG_typedef"})
    read_only = constant is not None and constant.tag == "DW_TAG_const_type"
    is_text = untyped and target is not None and read_only
    size = bare.attributes["DW_AT_byte_size"].value if "DW_AT_byte_size" in bare.attributes else 4
    return CType(_spelling(entry), np.dtype(f"u{size}"), True, None if untyped else _number(target), is_text, read_only)
