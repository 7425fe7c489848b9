"""What an image puts into flash and RAM: its sections, and the symbols that name places in them."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from harness.errors import HarnessError
from harness.firmware.symbols import Symbol, read_symbols

_FUNCTION_TABLES = ("SHT_PREINIT_ARRAY", "SHT_INIT_ARRAY", "SHT_FINI_ARRAY")
_USUAL_RAM = range(0x2000_0000, 0x4000_0000)  # in Cortex-M's map of addresses


class ElfInMemory(ELFFile):  # type: ignore[misc]
    """pyelftools' reader, made to parse the table of sections once. Parsing it at each use took most of a load."""

    def __init__(self, contents: bytes) -> None:
        super().__init__(io.BytesIO(contents))

    def iter_sections(self, type: str | None = None) -> Iterator[Any]:
        return (section for section in self._all_sections if type in (None, section["sh_type"]))

    @cached_property
    def _all_sections(self) -> list[Any]:
        return list(super().iter_sections())


@dataclass(frozen=True)
class Section:
    """A part of the image that takes up flash or RAM."""

    name: str
    address: int  # where it is when the firmware runs
    load_address: int  # where its contents are in flash
    size: int  # in bytes
    data: bytes  # empty for .bss and its like, and shorter than `size` if Keil compressed it
    in_ram: bool

    @property
    def end(self) -> int:
        return self.address + self.size


class Contents:
    """The sections and symbols of a linked ELF file, without those of its sections that lie from `memory_end` on."""

    def __init__(self, elf: Any, path: Path, memory_end: int) -> None:
        _check_whole(elf, path)
        table = next(elf.iter_sections("SHT_SYMTAB"), None)
        if table is None:
            raise HarnessError(f"{path} is stripped of its symbols; pass the ELF from before strip, built with -g")
        self.entry_point: int = elf["e_entry"]
        self.symbols = read_symbols(elf, table)
        self.sections = _read_sections(elf, self.symbols, memory_end)  # by rising address
        if not any(section.data for section in self.sections):
            raise HarnessError(f"{path} holds no code; pass the linked firmware, not a file of debug information")
        self._addresses = {symbol.name: symbol.address for symbol in reversed(self.symbols)}

    def address_of(self, name: str) -> int | None:
        """Return the address of the first symbol with exactly this name, if there is one."""
        return self._addresses.get(name)

    def read(self, address: int, size: int) -> bytes:
        """Return the first contents of memory at an address. They are cut short at the end of its section."""
        holding = [section for section in self.sections if section.address <= address < section.end]
        return b"".join(section.data[address - section.address :][:size] for section in holding)


def _check_whole(elf: Any, path: Path) -> None:
    if elf["e_type"] != "ET_EXEC":
        raise HarnessError(f"{path} is an object file or library; pass the linked firmware")
    file_bytes = len(elf.stream.getvalue())
    needed = elf["e_shoff"] + elf["e_shnum"] * elf["e_shentsize"]
    if needed <= file_bytes:  # the table of sections can be read
        stored = [section for section in elf.iter_sections() if section["sh_type"] != "SHT_NOBITS"]
        needed = max((section["sh_offset"] + section["sh_size"] for section in stored), default=0)
    if needed > file_bytes:
        raise HarnessError(f"{path} is cut short: {file_bytes:,} bytes of at least {needed:,}; copy or build it again")


def _read_sections(elf: Any, symbols: list[Symbol], memory_end: int) -> list[Section]:
    segments = list(elf.iter_segments("PT_LOAD"))
    may_be_compressed = any(symbol.name.startswith("__decompress") for symbol in symbols)  # by Keil's linker
    sections = []
    for number, raw in enumerate(elf.iter_sections()):
        address = raw["sh_addr"]
        size = raw["sh_size"]
        if not raw["sh_flags"] & SH_FLAGS.SHF_ALLOC or not size or address >= memory_end:
            continue
        data = b"" if raw["sh_type"] == "SHT_NOBITS" else raw.data()
        load_address = _load_address(raw, segments) if data else address
        in_ram = _is_writable(raw) or not data or load_address != address
        if may_be_compressed and in_ram and data:  # the header has the compressed size, so the symbols must tell
            ends = [symbol.address + symbol.size for symbol in symbols if symbol.section == number]
            size = max([address + size, *ends]) - address
        sections.append(Section(raw.name, address, load_address, size, data, in_ram))
    return sorted(sections, key=lambda section: section.address)


def _load_address(section: Any, segments: list[Any]) -> int:
    for segment in segments:
        offset = section["sh_offset"] - segment["p_offset"]
        if 0 <= offset < segment["p_filesz"]:
            return int(segment["p_paddr"] + offset)
    return int(section["sh_addr"])


def _is_writable(section: Any) -> bool:
    """Tables of constructors are marked writable though they live in flash, and so is a .text that takes them in."""
    flags = section["sh_flags"]
    may_be_mismarked = flags & SH_FLAGS.SHF_EXECINSTR or section["sh_type"] in _FUNCTION_TABLES
    return bool(flags & SH_FLAGS.SHF_WRITE) and (not may_be_mismarked or section["sh_addr"] in _USUAL_RAM)
