"""DWARF's compilation units: which of them a question needs, and how to read their entries.

A *unit* is the debug information of one source file, and an *entry* is one node of its tree (a DIE in DWARF's terms).
pyelftools takes seconds for all the units of a large image, so nothing here reads one that cannot hold the answer.
"""

import enum
import posixpath
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.errors import HarnessError

_FEW_UNITS = 20  # up to so many, asking each is faster than searching them all for a name
_DW_OP_ADDR = b"\x03"
_INDEX_HEADER = struct.Struct("<IHIBB")  # length, version, unit, and the bytes of an address and of a segment

CodeRange = tuple[int, int]  # the first address, and the one after the last


class Language(enum.Enum):
    """The source language of a unit."""

    C = enum.auto()
    CPP = enum.auto()
    RUST = enum.auto()
    ASSEMBLY = enum.auto()
    OTHER = enum.auto()


_LANGUAGES = {  # DW_LANG_*
    **dict.fromkeys((0x01, 0x02, 0x0C, 0x1D, 0x2C), Language.C),
    **dict.fromkeys((0x04, 0x19, 0x1A, 0x21, 0x2A, 0x2B), Language.CPP),
    0x1C: Language.RUST,
    0x8001: Language.ASSEMBLY,  # MIPS' number, which every assembler uses
}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report any exception as damage to the file. pyelftools raises whichever its parser happens to run into."""
    try:
        yield
    except HarnessError:
        raise
    except Exception as error:
        raise HarnessError(f"{path} is damaged or cut short ({error!r:.80}); copy or build it again") from None


class Units:
    """The compilation units of one image."""

    def __init__(self, elf: Any, path: Path, code_at_zero: bool) -> None:
        self._elf = elf
        self.path = path
        self._code_at_zero = code_at_zero
        self._unit_spans: dict[int, list[CodeRange]] = {}  # by the unit's offset, as is the next
        self._declared: dict[int, list[Any]] = {}

    @cached_property
    def dwarf(self) -> Any:
        """pyelftools' `DWARFInfo`, or None if the image has no debug information."""
        if not self._elf.has_section(".debug_info"):
            return None
        return self._elf.get_dwarf_info(relocate_dwarf_sections=False, follow_links=False)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dwarf.iter_CUs() if self.dwarf else ())

    def is_linked(self, start: int) -> bool:
        """Whether code that starts here is in the image. Linkers move what they discard to 0, 1 or the very top."""
        return 1 < start < 0xFFFF_FFFE or (start == 0 and self._code_at_zero)

    def covering(self, address: int, name: str = "") -> Iterator[Any]:
        """Yield the units with code at an address.

        Clang writes no index, so each of its units has to be asked. Those that mention `name` are asked first.
        """
        unread = sum(unit.cu_offset not in self._index and unit.cu_offset not in self._unit_spans for unit in self)
        likely = {unit.cu_offset for unit in self.naming(name)} if name and unread > _FEW_UNITS else set()
        for unit in sorted(self, key=lambda unit: (unit.cu_offset not in self._index, unit.cu_offset not in likely)):
            if unit.cu_offset not in self._unit_spans:
                self._unit_spans[unit.cu_offset] = self._index.get(unit.cu_offset) or self.spans(unit.get_top_DIE())
            if covers(self._unit_spans[unit.cu_offset], address):
                yield unit

    def naming(self, name: str, address: int | None = None) -> Iterator[Any]:
        """Yield the units whose bytes may mention a name. Those that give a variable this `address` come first."""
        if self.dwarf is None:
            return
        # A unit holds a name as text, as an offset in the table of strings, or as an index of such offsets.
        text = name.encode() + b"\0"
        offsets = [found.start() for found in re.finditer(re.escape(text), _bytes_of(self.dwarf.debug_str_sec))]
        marks = [text, *(offset.to_bytes(4, "little") for offset in offsets)]
        may_be_index = bool(offsets and self.dwarf.debug_str_offsets_sec)
        info = _bytes_of(self.dwarf.debug_info_sec)
        bodies = [(unit, info[unit.cu_offset : unit.cu_offset + unit.size]) for unit in self]
        if address is not None:  # after link-time optimisation, the unit with the address does not repeat the name
            location = _DW_OP_ADDR + address.to_bytes(4, "little")
            marks.append(location)
            bodies.sort(key=lambda pair: location not in pair[1])
        yield from (unit for unit, body in bodies if may_be_index or any(mark in body for mark in marks))

    def declared(self, unit: Any) -> list[Any]:
        """Return a unit's entries at file scope and in namespaces."""

        def walk(scope: Any) -> Iterator[Any]:
            for entry in scope.iter_children():
                if entry.tag == "DW_TAG_namespace":
                    yield from walk(entry)
                else:
                    yield entry

        if unit.cu_offset not in self._declared:
            self._declared[unit.cu_offset] = list(walk(unit.get_top_DIE()))
        return self._declared[unit.cu_offset]

    def spans(self, entry: Any) -> list[CodeRange]:
        """Return where the linked code of a unit, function, block or inlined call lies."""
        found = []
        low = own(entry, "DW_AT_low_pc")
        if "DW_AT_ranges" in entry.attributes:
            base = own(entry.cu.get_top_DIE(), "DW_AT_low_pc") or 0
            for item in self.dwarf.range_lists().get_range_list_at_offset(own(entry, "DW_AT_ranges"), cu=entry.cu):
                if hasattr(item, "base_address"):
                    base = item.base_address
                elif item.is_absolute or not base or self.is_linked(base):
                    start = 0 if item.is_absolute else base
                    found.append((start + item.begin_offset, start + item.end_offset))
        elif low is not None and "DW_AT_high_pc" in entry.attributes:
            high = entry.attributes["DW_AT_high_pc"]  # an address, or a size
            found.append((low, high.value if "addr" in high.form else low + high.value))
        return [(start & ~1, end) for start, end in found if self.is_linked(start) and end > start]

    @cached_property
    def _index(self) -> dict[int, list[CodeRange]]:
        """The code of each unit that `.debug_aranges` lists. pyelftools cannot read IAR's, which has no padding."""
        index: dict[int, list[CodeRange]] = {}
        data = _bytes_of(self.dwarf.debug_aranges_sec)
        offset = 0
        while offset + _INDEX_HEADER.size <= len(data):
            length, _, unit, address_bytes, _ = _INDEX_HEADER.unpack_from(data, offset)
            body = data[offset + _INDEX_HEADER.size : offset + 4 + length]
            offset += 4 + length
            if address_bytes != 4:
                continue
            for start, size in struct.iter_unpack("<II", body[len(body) % 8 :]):  # any padding comes first
                if not size:
                    continue
                spans = index.setdefault(unit, [(0, 0)])  # so that a unit whose code was all discarded counts as listed
                if self.is_linked(start):
                    spans.append((start & ~1, start + size))
        return index


def _bytes_of(section: Any) -> bytes:
    return bytes(section.stream.getvalue()) if section else b""


def covers(spans: list[CodeRange], address: int) -> bool:
    return any(start <= address < end for start, end in spans)


def own(entry: Any, attribute: str) -> Any:
    """Return the value of an attribute of this very entry, or None."""
    return entry.attributes[attribute].value if attribute in entry.attributes else None


def holder(entry: Any, attribute: str) -> Any:
    """Return the entry that has `attribute`: this one, or one that it copies or completes. None if none has it."""
    while attribute not in entry.attributes:
        link = next((n for n in ("DW_AT_abstract_origin", "DW_AT_specification") if n in entry.attributes), None)
        if link is None:
            return None
        entry = entry.get_DIE_from_attribute(link)
    return entry


def inherited(entry: Any, attribute: str) -> Any:
    """Return the value of an attribute of an entry or of its `holder`, or None."""
    found = holder(entry, attribute)
    return own(found, attribute) if found else None


def name_of(entry: Any, attribute: str = "DW_AT_name") -> str:
    """Return an entry's name, or another attribute that is text. It is empty if there is none."""
    return str((inherited(entry, attribute) or b"").decode(errors="replace"))


def linkage_name_of(entry: Any) -> str:
    """Return an entry's mangled name, if it has one. Before DWARF 4 the attribute was an extension."""
    return name_of(entry, "DW_AT_linkage_name") or name_of(entry, "DW_AT_MIPS_linkage_name")


def language_of(unit: Any) -> Language:
    return _LANGUAGES.get(own(unit.get_top_DIE(), "DW_AT_language"), Language.OTHER)


def producer_of(unit: Any) -> str:
    """Return the name of a unit's compiler, to which GCC adds its flags."""
    return name_of(unit.get_top_DIE(), "DW_AT_producer")


def is_gcc(unit: Any) -> bool:
    return producer_of(unit).startswith("GNU ")


def is_gcc_or_clang(unit: Any) -> bool:
    return is_gcc(unit) or "clang" in producer_of(unit)


def source_paths(unit: Any) -> dict[int, str]:
    """Return the paths of a unit's source files, by the numbers that its entries and lines use."""
    program = unit.dwarfinfo.line_program_for_CU(unit)
    if program is None:
        return {}
    first_number = 0 if program["version"] >= 5 else 1  # of folders and of files
    folders = {0: b""} | dict(enumerate(program["include_directory"], first_number))
    paths = {}
    for index, file in enumerate(program["file_entry"], first_number):
        path = name_of(unit.get_top_DIE(), "DW_AT_comp_dir")
        for part in (folders[file.dir_index], file.name):
            text = part.decode(errors="replace")
            is_absolute = re.match(r"[/\\]|\w:", text)  # on the system that built it, which may be Windows
            path = text if is_absolute else posixpath.join(path, text)
        paths[index] = posixpath.normpath(path.replace("\\", "/"))
    return paths


def type_of(entry: Any) -> Any:
    """Return the entry of an entry's type, or None for void."""
    found = holder(entry, "DW_AT_type")
    return found.get_DIE_from_attribute("DW_AT_type") if found else None


def descendants(entry: Any) -> Iterator[Any]:
    for child in entry.iter_children():
        yield child
        yield from descendants(child)


def parameters_of(function: Any) -> Iterator[Any]:
    """Yield the entries of a function's parameters, with those that a template's parameter pack stands for."""
    for child in function.iter_children():
        if child.tag == "DW_TAG_formal_parameter":
            yield child
        elif child.tag == "DW_TAG_GNU_formal_parameter_pack":
            yield from parameters_of(child)


def location_ranges(variable: Any) -> Iterator[tuple[int | None, int | None, list[int]]]:
    """Yield the start and end of each stretch of code in which a variable has a location, with the DWARF expression.

    Start and end are None if one location is given for its whole scope.
    """
    location = own(variable, "DW_AT_location")
    if isinstance(location, list):
        yield None, None, location
    elif location is not None:
        base = own(variable.cu.get_top_DIE(), "DW_AT_low_pc") or 0
        for item in variable.dwarfinfo.location_lists().get_location_list_at_offset(location, variable):
            if hasattr(item, "base_address"):
                base = item.base_address
            elif hasattr(item, "loc_expr"):
                start = 0 if item.is_absolute else base
                yield (start + item.begin_offset) & ~1, (start + item.end_offset) & ~1, item.loc_expr
