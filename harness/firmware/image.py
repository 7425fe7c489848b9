"""An ELF file: its sections, symbols, core and sizes."""

import difflib
import hashlib
import io
import os
import re
import struct
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from harness.errors import Fault, HarnessError
from harness.firmware.architecture import Architecture
from harness.firmware.dwarf import DebugInfo, Signature, reading

MAX_FILE_BYTES = 512 << 20
AVR_RAM, _AVR_EEPROM = 0x80_0000, 0x81_0000  # where avr-gcc puts them among its addresses

_CONSTRUCTOR_TYPES = ("SHT_PREINIT_ARRAY", "SHT_INIT_ARRAY")
_STT_OBJECT, _STT_FUNC = 1, 2


@dataclass(frozen=True)
class Section:
    name: str
    address: int  # where it is when the firmware runs
    load_address: int  # where its contents are in flash
    size: int
    data: bytes  # empty for .bss and its like
    in_ram: bool

    @property
    def end(self) -> int:
        return self.address + self.size


@dataclass(frozen=True)
class Symbol:
    name: str
    address: int  # without the Thumb bit
    size: int
    is_code: bool
    is_variable: bool


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    address: int
    signature: Signature | None  # None without DWARF


class Image:
    """A linked Cortex-M or AVR program. The file is read once, so a rebuild does not disturb a running test."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        contents = read_elf(path)
        self.path = Path(path)
        self.sha256 = hashlib.sha256(contents).hexdigest()
        with reading(self.path):
            self._elf = ELFFile(io.BytesIO(contents))
            self.architecture = Architecture(self._elf, self.path)
            self.is_avr, self.abi = self.architecture.is_avr, self.architecture.abi
            self._check_header(len(contents))
            self.sections = self._read_sections()
            self.symbols = self._read_symbols()
        self.debug = DebugInfo(self._elf, self.path, any(s.is_code and s.size and not s.address for s in self.symbols))
        self.word_bytes = 2 if self.is_avr else 4
        self.flash_bytes = sum(len(section.data) for section in self.sections)
        self.ram_bytes = sum(section.size for section in self.sections if section.in_ram)
        self._named: dict[str, list[Symbol]] = defaultdict(list)
        for symbol in self.symbols:
            self._named[symbol.name].append(symbol)
        self._functions: dict[str, Function] = {}

    def variables(self, name: str | None = None) -> list[Symbol]:
        """Those in RAM, or those called `name`. Compilers add a dot and a word to the name of a function's static."""
        ram = [section for section in self.sections if section.in_ram]
        found = [
            s for s in self.symbols if s.is_variable and s.size and any(r.address <= s.address < r.end for r in ram)
        ]
        named = [symbol for symbol in found if name in (None, symbol.name, *symbol.name.split("."))]
        if name is not None and not named:
            near = difflib.get_close_matches(name, [symbol.name for symbol in found], 1)
            advice = f"did you mean {near[0]!r}?" if near else "check the name, and that the firmware writes to it"
            raise HarnessError(f"{self.path.name} has no variable {name!r} in RAM; {advice}")
        return named

    def stack_floor(self, pointer: int) -> int:
        """The end of the nearest data below a stack. A section or array that holds the pointer is the stack itself."""
        ends = [s.end for s in self.sections if s.in_ram and "stack" not in s.name.lower()]
        ends += [symbol.address + symbol.size for symbol in self.symbols if symbol.is_variable]
        return max((end for end in ends if end < pointer), default=0)

    def fault(self, cause: str, site: int | None, called: Function, target: str) -> Fault:
        """A fault at the instruction `site`, or if that is not known, somewhere in the called function."""
        site = called.address if site is None else site
        symbol = self.function_at(site)
        function = called.name if symbol and symbol.address == called.address else symbol.name if symbol else None
        try:
            file, line = self.debug.line(site) or (None, None)
        except HarnessError:  # damaged line tables must not hide the fault
            file = line = None
        place = f"{function or 'unknown code'} ({f'{file}:{line}' if file else 'no line information'}, {site:#010x})"
        place += "" if function == called.name else f", during {called.name}"
        fault = Fault(f"{cause}\n  in {place}\n  of {self.path.name} on {target}")
        fault.cause, fault.place, fault.address = cause, place, site
        fault.function, fault.file, fault.line = function, file, line
        return fault

    def function(self, name: str) -> Function:
        if not isinstance(name, str):
            raise HarnessError(f"expected a function's name as text, got {name!r}")
        if name not in self._functions:
            addresses = {symbol.address for symbol in self._named.get(name, ()) if symbol.is_code}
            if not addresses:
                raise HarnessError(self._explain_missing(name))
            if len(addresses) > 1:
                raise HarnessError(f"{self.path.name} has {len(addresses)} functions named {name!r}; rename one")
            address = addresses.pop()
            self._functions[name] = Function(name, address, self.debug.signature(name, address))
        return self._functions[name]

    def address_of(self, name: str) -> int | None:
        return self._named[name][0].address if name in self._named else None

    def function_at(self, address: int) -> Symbol | None:
        """The function that holds `address`. Assembly often gives no size, so a sizeless one runs up to the next."""
        below = [symbol for symbol in self.symbols if symbol.is_code and symbol.address <= address]
        holding = [symbol for symbol in below if address < symbol.address + symbol.size]
        nearest = max(holding or below, key=lambda symbol: (symbol.address, -len(symbol.name)), default=None)
        return nearest if nearest and (holding or not nearest.size) else None

    @cached_property
    def vectors(self) -> tuple[int, int] | None:
        """The first stack pointer and the reset handler, if the image has a vector table."""
        loaded = [section for section in self.sections if len(section.data) >= 8]
        code = {symbol.address | 1 for symbol in self.symbols if symbol.is_code}
        for section in loaded:
            stack, reset = struct.unpack_from("<II", section.data)
            placed = section is loaded[0] or re.search("vec|isr", section.name) or reset == self._elf["e_entry"]
            if placed and reset in code and stack and stack % 4 == 0:
                return stack, reset - 1
        return None

    def constructors(self) -> list[int]:
        addresses = []
        for kind, prefix in zip(_CONSTRUCTOR_TYPES, ("__preinit_array", "__init_array"), strict=True):
            start, end = self.address_of(f"{prefix}_start"), self.address_of(f"{prefix}_end")
            if start is None or end is None:
                table = b"".join(section.data() for section in self._elf.iter_sections(kind))
            else:
                holders = [section for section in self.sections if section.address <= start < section.end]
                table = b"".join(s.data[start - s.address : end - s.address] for s in holders)
            addresses += [address & ~1 for (address,) in struct.iter_unpack("<I", table)]
        return addresses

    def _explain_missing(self, name: str) -> str:
        names = sorted({symbol.name for symbol in self.symbols if symbol.is_code})
        if name in self._named:
            return f"{name!r} in {self.path.name} is data, not a function"
        if clones := [other for other in names if other.startswith(f"{name}.")]:
            return f"the compiler replaced {name!r} by {clones[0]}, with other arguments; make it non-static"
        mangled = [other for other in names if other.startswith("_Z") and f"{len(name)}{name}" in other]
        if near := mangled[:3] or difflib.get_close_matches(name, names):
            return f"{self.path.name} has no function {name!r}; did you mean {' or '.join(map(repr, near))}?"
        return (
            f"{self.path.name} has no function {name!r}; check the name, and that it was neither inlined "
            f"(make it non-static) nor discarded (link with -Wl,-u,{name})"
        )

    def _check_header(self, file_bytes: int) -> None:
        elf = self._elf
        if elf["e_type"] != "ET_EXEC":
            raise HarnessError(f"{self.path} is an object file or library; pass the linked firmware")
        needed = elf["e_shoff"] + elf["e_shnum"] * elf["e_shentsize"]
        if needed <= file_bytes:
            stored = [section for section in elf.iter_sections() if section["sh_type"] != "SHT_NOBITS"]
            needed = max((section["sh_offset"] + section["sh_size"] for section in stored), default=0)
        if needed > file_bytes:
            raise HarnessError(
                f"{self.path} is cut short: {file_bytes:,} bytes of at least {needed:,}; copy or build it again"
            )

    def _read_sections(self) -> list[Section]:
        segments = list(self._elf.iter_segments("PT_LOAD"))
        sections = []
        for raw in self._elf.iter_sections():
            flags, address, kind = raw["sh_flags"], raw["sh_addr"], raw["sh_type"]
            if not flags & SH_FLAGS.SHF_ALLOC or not raw["sh_size"] or (self.is_avr and address >= _AVR_EEPROM):
                continue
            data = b"" if kind == "SHT_NOBITS" else raw.data()
            homes = [s for s in segments if data and 0 <= raw["sh_offset"] - s["p_offset"] < s["p_filesz"]]
            load_address = homes[0]["p_paddr"] + raw["sh_offset"] - homes[0]["p_offset"] if homes else address
            # Constructor tables are marked writable though they live in flash, and so is a .text that takes them in.
            only_marked = flags & SH_FLAGS.SHF_EXECINSTR or kind in (*_CONSTRUCTOR_TYPES, "SHT_FINI_ARRAY")
            writable = flags & SH_FLAGS.SHF_WRITE and (not only_marked or address >> 29 == 1)
            in_ram = bool(writable) or not data or load_address != address
            sections.append(Section(raw.name, address, load_address, raw["sh_size"], data, in_ram))
        if not any(section.data for section in sections):
            raise HarnessError(f"{self.path} holds no code; pass the linked firmware, not a file of debug information")
        return sorted(sections, key=lambda section: section.address)

    def _read_symbols(self) -> list[Symbol]:
        table = next(self._elf.iter_sections("SHT_SYMTAB"), None)
        if table is None:
            raise HarnessError(f"{self.path} is stripped of its symbols; pass the ELF from before strip, built with -g")
        names = table.stringtable.data()
        executable = {i for i, s in enumerate(self._elf.iter_sections()) if s["sh_flags"] & SH_FLAGS.SHF_EXECINSTR}
        symbols = []
        # pyelftools takes 30 microseconds a symbol, and large images have tens of thousands.
        for offset, value, size, info, _, section in struct.iter_unpack("<IIIBBH", table.data()):
            name = names[offset : names.index(0, offset)].decode(errors="replace")
            kind, is_global = info & 15, info >> 4 != 0
            if section and name and kind <= _STT_FUNC and not name.startswith("$"):
                label = kind == 0 and is_global and section in executable  # assembly without a .type line
                is_code = kind == _STT_FUNC or label
                symbols.append(Symbol(name, value & ~1 if is_code else value, size, is_code, kind == _STT_OBJECT))
        return symbols


def read_elf(path: str | os.PathLike[str]) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise HarnessError(f"expected the path of an ELF file, got {path!r:.60}")
    path = Path(path)
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise HarnessError(f"{path} has {size:,} bytes; an ELF file may have {MAX_FILE_BYTES:,} at most")
        contents = path.read_bytes()
    except OSError as error:
        raise HarnessError(f"cannot read {path}: {error.strerror}; build the firmware or correct the path") from None
    if not contents.startswith(b"\x7fELF"):
        seen = f"starts with {contents[:8]!r}" if contents else "is empty"
        raise HarnessError(f"{path} is not an ELF file (it {seen}); pass the linker's .elf, not a .hex or .bin")
    return contents
