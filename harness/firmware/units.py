"""DWARF's compilation units: which of them a question needs, and how to read their entries.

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

_FEW_UNITS = 20
_INDEX_HEADER = struct.Struct("<IHIBB")  # length, version, unit, and the bytes of an address and of a segment

CodeRange = tuple[int, int]  # start and end


class Language(enum.Enum):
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
    """pyelftools meets damage with whichever exception its parser happens to hit."""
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
        self._unit_spans: dict[int, list[CodeRange]] = {}
        self._declared: dict[int, list[Any]] = {}

    @cached_property
    def dwarf(self) -> Any:
        if not self._elf.has_section(".debug_info"):
            return None
        return self._elf.get_dwarf_info(relocate_dwarf_sections=False, follow_links=False)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dwarf.iter_CUs() if self.dwarf else ())

    def is_linked(self, start: int) -> bool:
        """Linkers move the code that they discard to 0, 1 or the top of the addresses."""
        return 1 < start < 0xFFFF_FFFE or (start == 0 and self._code_at_zero)

    def covering(self, address: int, name: str = "") -> Iterator[Any]:
        """The units with code at an address. Clang writes no index, so its units are asked, first those with `name`."""
        unknown = sum(unit.cu_offset not in self._index and unit.cu_offset not in self._unit_spans for unit in self)
        likely = {unit.cu_offset for unit in self.naming(name)} if name and unknown > _FEW_UNITS else set()
        for unit in sorted(self, key=lambda unit: (unit.cu_offset not in self._index, unit.cu_offset not in likely)):
            if unit.cu_offset not in self._unit_spans:
                self._unit_spans[unit.cu_offset] = self._index.get(unit.cu_offset) or self.spans(unit.get_top_DIE())
            if any(start <= address < end for start, end in self._unit_spans[unit.cu_offset]):
                yield unit

    def naming(self, name: str, address: int | None = None) -> Iterator[Any]:
        """The units whose bytes may mention a name. Those that give a variable this `address` come first."""
        if self.dwarf is None:
            return
        info, text = self._bytes(self.dwarf.debug_info_sec), name.encode() + b"\0"
        offsets = [found.start() for found in re.finditer(re.escape(text), self._bytes(self.dwarf.debug_str_sec))]
        marks = [text, *(offset.to_bytes(4, "little") for offset in offsets)]
        indirect = bool(offsets and self.dwarf.debug_str_offsets_sec)  # a unit then holds only an index
        bodies = [(unit, info[unit.cu_offset : unit.cu_offset + unit.size]) for unit in self]
        if address is not None:  # after link-time optimisation, that unit does not repeat the name
            marks.append(b"\x03" + address.to_bytes(4, "little"))  # DW_OP_addr
            bodies.sort(key=lambda pair: marks[-1] not in pair[1])
        yield from (unit for unit, body in bodies if indirect or any(mark in body for mark in marks))

    def declared(self, unit: Any) -> list[Any]:
        """A unit's entries at file scope and in namespaces."""

        def walk(scope: Any) -> Iterator[Any]:
            for entry in scope.iter_children():
                yield from walk(entry) if entry.tag == "DW_TAG_namespace" else [entry]

        if unit.cu_offset not in self._declared:
            self._declared[unit.cu_offset] = list(walk(unit.get_top_DIE()))
        return self._declared[unit.cu_offset]

    def spans(self, entry: Any) -> list[CodeRange]:
        """Where the linked code of a unit, function or inlined call lies."""
        found, low = [], own(entry, "DW_AT_low_pc")
        if "DW_AT_ranges" in entry.attributes:
            base = own(entry.cu.get_top_DIE(), "DW_AT_low_pc") or 0
            for item in self.dwarf.range_lists().get_range_list_at_offset(own(entry, "DW_AT_ranges"), cu=entry.cu):
                if hasattr(item, "base_address"):
                    base = item.base_address
                elif item.is_absolute or not base or self.is_linked(base):
                    start = 0 if item.is_absolute else base
                    found.append((start + item.begin_offset, start + item.end_offset))
        elif low is not None and "DW_AT_high_pc" in entry.attributes:
            high = entry.attributes["DW_AT_high_pc"]
            found.append((low, high.value if "addr" in high.form else low + high.value))
        return [(start & ~1, end) for start, end in found if self.is_linked(start) and end > start]

    @cached_property
    def _index(self) -> dict[int, list[CodeRange]]:
        """The code of each unit that `.debug_aranges` lists. pyelftools cannot read IAR's, which has no padding."""
        index: dict[int, list[CodeRange]] = {}
        data = self._bytes(self.dwarf.debug_aranges_sec)
        offset = 0
        while offset + _INDEX_HEADER.size <= len(data):
            length, _, unit, address_bytes, _ = _INDEX_HEADER.unpack_from(data, offset)
            body = data[offset + _INDEX_HEADER.size : offset + 4 + length]
            offset += 4 + length
            for start, size in struct.iter_unpack("<II", body[len(body) % 8 :]) if address_bytes == 4 else ():
                if size:
                    spans = index.setdefault(unit, [(0, 0)])
                    spans += [(start & ~1, start + size)] if self.is_linked(start) else []
        return index

    @staticmethod
    def _bytes(section: Any) -> bytes:
        return bytes(section.stream.getvalue()) if section else b""


def own(entry: Any, attribute: str) -> Any:
    """The value of an attribute of this very entry, or None."""
    return entry.attributes[attribute].value if attribute in entry.attributes else None


def holder(entry: Any, attribute: str) -> Any:
    """The entry that has `attribute`: this one, or the declaration that it completes."""
    while attribute not in entry.attributes:
        link = next((n for n in ("DW_AT_abstract_origin", "DW_AT_specification") if n in entry.attributes), None)
        if link is None:
            return None
        entry = entry.get_DIE_from_attribute(link)
    return entry


def name_of(entry: Any, attribute: str = "DW_AT_name") -> str:
    found = holder(entry, attribute)
    return str(own(found, attribute).decode(errors="replace")) if found else ""


def linkage_name_of(entry: Any) -> str:
    """The mangled name, if it has one. Before DWARF 4 the attribute was an extension."""
    return name_of(entry, "DW_AT_linkage_name") or name_of(entry, "DW_AT_MIPS_linkage_name")


def language_of(unit: Any) -> Language:
    return _LANGUAGES.get(own(unit.get_top_DIE(), "DW_AT_language"), Language.OTHER)


def producer_of(unit: Any) -> str:
    return name_of(unit.get_top_DIE(), "DW_AT_producer")


def source_paths(unit: Any) -> dict[int, str]:
    """The paths of a unit's source files, by the numbers that its entries and lines use."""
    program = unit.dwarfinfo.line_program_for_CU(unit)
    if program is None:
        return {}
    old = program["version"] < 5  # then folders and files are numbered from 1
    folders = [b""] * old + list(program["include_directory"])
    paths = {}
    for index, file in enumerate(program["file_entry"], old):
        path = name_of(unit.get_top_DIE(), "DW_AT_comp_dir")
        for part in (folders[file.dir_index], file.name):
            text = part.decode(errors="replace")
            path = text if re.match(r"[/\\]|\w:", text) else posixpath.join(path, text)
        paths[index] = posixpath.normpath(path.replace("\\", "/"))
    return paths


def type_of(entry: Any) -> Any:
    found = holder(entry, "DW_AT_type")
    return found.get_DIE_from_attribute("DW_AT_type") if found else None


def descendants(entry: Any) -> Iterator[Any]:
    for child in entry.iter_children():
        yield child
        yield from descendants(child)
