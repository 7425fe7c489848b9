"""An ELF file: its sections, symbols, core and sizes."""

import bisect
import difflib
import hashlib
import io
import os
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from harness.errors import Fault, HarnessError
from harness.firmware import riscv, vendors
from harness.firmware.architecture import Architecture
from harness.firmware.dwarf import DebugInfo, Signature
from harness.firmware.files import read_firmware
from harness.firmware.lines import Lines
from harness.firmware.names import Names
from harness.firmware.symbols import Symbol, last_word, read_symbols
from harness.firmware.units import Units, reading
from harness.firmware.unwind import Unwinder
from harness.isa import avr

_AVR_EEPROM = 0x81_0000  # where avr-gcc puts it among its addresses

_RESET_HANDLERS = ("_start", "_reset_handler", "Reset_Handler", "reset_handler")  # of RISC-V, if not the entry point
_VECTOR_TABLES = ("_vector_table", "__vector_table", "__Vectors", "__vectors", "__isr_vector", "g_pfnVectors")
_BOOT2_BYTES = 256  # of the boot stage that comes before an RP2040's vector table
_CONSTRUCTOR_TYPES = ("SHT_PREINIT_ARRAY", "SHT_INIT_ARRAY")


@dataclass(frozen=True)
class Section:
    """A part of the image that takes up flash or RAM."""

    name: str
    address: int  # where it is when the firmware runs
    load_address: int  # where its contents are in flash
    size: int
    data: bytes  # empty for .bss and its like, and shorter than `size` if Keil compressed it
    in_ram: bool

    @property
    def end(self) -> int:
        return self.address + self.size


@dataclass(frozen=True, eq=False)
class Function:
    """A function that a test has named."""

    name: str
    address: int
    signature: Signature | None  # None without DWARF


class Image:
    """A linked program. The file is read once, so a rebuild does not disturb a running test.

    `path` is an ELF file, or a release file that `symbols`, by default the ELF of the same name, must match.
    """

    def __init__(self, path: str | os.PathLike[str], symbols: str | os.PathLike[str] | None = None) -> None:
        self.path, contents, release = read_firmware(path, symbols)
        self.name = Path(path).name
        self.sha256 = hashlib.sha256(release or contents).hexdigest()
        with reading(self.path):
            self._elf = ELFFile(io.BytesIO(contents))
            self.architecture = Architecture(self._elf, self.path)
            self.traits = self.architecture.traits
            self.abi = self.architecture.abi
            self._check_header(len(contents))
            self.symbols = self._read_symbols()
            self.sections = self._read_sections()
        units = Units(self._elf, self.path, any(s.is_code and s.size and not s.address for s in self.symbols))
        self.units = units
        self.debug = DebugInfo(units)
        self.lines = Lines(units, self.debug)
        self.unwinder = Unwinder(units)
        self.names = Names(self.name, self.symbols, self.debug)
        self.word_bytes = self.traits.word_bytes
        self.flash_bytes = sum(len(section.data) for section in self.sections)
        self.ram_bytes = sum(section.size for section in self.sections if section.in_ram)
        self.stored = [(section.load_address, section.data) for section in self.sections if section.data]
        if release is not None:
            from harness.firmware.release import further_bytes  # its library takes 30 ms to import

            self.stored += further_bytes(Path(path), release, self.path, self.stored, self._name_at)
        self._addresses = {symbol.name: symbol.address for symbol in reversed(self.symbols)}
        self._functions: dict[str, Function] = {}

    def variables(self, name: str | None = None) -> list[Symbol]:
        """Those in RAM, or those called `name`. Compilers add a dot and a word to the name of a function's static."""
        ram = [section for section in self.sections if section.in_ram]
        found = [
            s for s in self.symbols if s.is_variable and s.size and any(r.address <= s.address < r.end for r in ram)
        ]
        named = [
            s for s in found if name in (None, s.name, *s.name.split("."), s.source_name, last_word(s.source_name))
        ]
        if name is not None and not named:
            near = difflib.get_close_matches(name, [symbol.name for symbol in found], 1)
            advice = f"did you mean {near[0]!r}?" if near else "check the name, and that the firmware writes to it"
            raise HarnessError(f"{self.path.name} has no variable {name!r} in RAM; {advice}")
        return named

    def stack_floor(self, pointer: int) -> int:
        """The end of the nearest data below a stack. A section or array that holds the pointer is the stack itself."""
        ends = [s.end for s in self.sections if "stack" not in s.name.lower()]
        ends += [symbol.address + symbol.size for symbol in self.symbols if symbol.is_variable]
        return max((end for end in ends if end < pointer), default=0)

    def without_debug(self) -> "Image":
        """A copy that is small, can be pickled, and is enough to run."""
        slim = object.__new__(Image)
        kept = ("path", "sections", "stored", "vector_table", "_addresses", "symbols")
        slim.__dict__.update({name: getattr(self, name) for name in kept})
        return slim

    @property
    def has_debug(self) -> bool:
        """False for a copy from `without_debug`."""
        return hasattr(self, "debug")

    @cached_property
    def flash_sha256(self) -> str:
        return hashlib.sha256(b"".join(at.to_bytes(4, "little") + data for at, data in sorted(self.stored))).hexdigest()

    @cached_property
    def compiler(self) -> str:
        with reading(self.path):
            comments = vendors.comments(self._elf)
        named = sorted({text.partition(" (http")[0] for text in comments.split("\n") if text})
        return vendors.vendor_tool(comments) or "; ".join(named) or "an unknown compiler"

    @property
    def needs_start_up(self) -> bool:
        """Whether only its start-up code can set its variables, as IAR and Keil pack their first values."""
        packed = any(0 < len(section.data) < section.size for section in self.sections)
        return packed or self.address_of("__iar_data_init3") is not None

    @cached_property
    def stack_reserved(self) -> int | None:
        """The bytes that the linker script sets aside for the stack, if it says so in one of the usual ways."""
        sizes = [self.address_of(name) for name in ("_Min_Stack_Size", "__stack_size__", "__STACK_SIZE", "STACK_SIZE")]
        limit = self.address_of("__StackLimit") or self.address_of("CSTACK$$Base")
        top = self.address_of("__StackTop") or self.address_of("CSTACK$$Limit")
        sizes += [symbol.size for symbol in self.symbols if symbol.name == "Stack_Mem"]  # Keil's
        sizes += [s.size for s in self.sections if re.fullmatch(r"\.stack\w*", s.name)]
        return next(filter(None, sizes), top - limit if top and limit else None)

    def fault(self, cause: str, site: int | None, called: Function, target: str, callers: Sequence[int] = ()) -> Fault:
        """A fault at the instruction `site`, or if that is not known, somewhere in the called function."""
        site = called.address if site is None else site
        symbol = self.function_at(site)
        function = None if symbol is None else called.name if symbol.address == called.address else symbol.display_name
        try:
            line = self.lines.at(site)
            backtrace = [frame for address in (site, *callers) for frame in self.frames(address)]
        except HarnessError:  # damaged debug information must not hide the fault
            line, backtrace = None, []
        place = f"{function or 'unknown code'} ({line or 'no line information'}, {site:#010x})"
        place += "" if function == called.name else f", during {called.name}"
        listed = "".join(f"\n    {frame}" for frame in backtrace if len(backtrace) > 1)
        fault = Fault(f"{cause}\n  in {place}{listed}\n  of {self.name} on {target}")
        fault.cause, fault.place, fault.address, fault.backtrace = cause, place, site, backtrace
        fault.function, fault.file, fault.line = function, line and line.file, line and line.number
        return fault

    def frames(self, address: int) -> list[str]:
        """The function and line of an address, after those of the functions that were inlined there."""
        symbol, line, frames = self.function_at(address), self.lines.at(address), []
        for name, call in self.lines.inlined_at(address):
            frames.append(f"{name} at {line}, inlined")
            line = call
        return [*frames, f"{symbol.display_name if symbol else 'unknown code'} at {line or f'{address:#010x}'}"]

    def function(self, name: str) -> Function:
        if not isinstance(name, str):
            raise HarnessError(f"expected a function's name as text, got {name!r}")
        if name not in self._functions:
            symbol = self.names.function(name)
            self._functions[name] = Function(name, symbol.address, self.signature(symbol))
        return self._functions[name]

    def signature(self, symbol: Symbol) -> Signature | None:
        code = self._stored_at(symbol.address, symbol.size)
        return self.debug.signature(symbol, code, self.abi, lambda: self._is_pointed_at(symbol.address))

    def _is_pointed_at(self, address: int) -> bool:
        """Whether the image holds a pointer to a function: as a word, or as the constant of a Thumb `movw`."""
        pointer = self.code_pointer(address)
        first = struct.pack("<HB", 0xF240 | (pointer >> 11 & 1) << 10 | pointer >> 12 & 15, pointer & 255)
        moves = [first + bytes([(pointer >> 8 & 7) << 4 | register]) for register in range(15)]
        return any(mark in section.data for section in self.sections for mark in [struct.pack("<I", pointer), *moves])

    def code_pointer(self, address: int) -> int:
        """The value of a pointer to the function at an address."""
        return self.traits.pointer_to(address)

    def address_of(self, name: str) -> int | None:
        return self._addresses.get(name)

    def function_at(self, address: int) -> Symbol | None:
        """The function that holds `address`. Assembly often gives no size, so a sizeless one runs up to the next."""
        code = self._code
        count = bisect.bisect_right(code, address, key=lambda symbol: symbol.address)
        holding = (code[i] for i in reversed(range(count)) if address < code[i].address + code[i].size)
        return next(holding, code[count - 1] if count and not code[count - 1].size else None)

    @cached_property
    def _code(self) -> list[Symbol]:
        return sorted((s for s in self.symbols if s.is_code), key=lambda symbol: (symbol.address, -len(symbol.name)))

    def _name_at(self, address: int) -> str:
        holding = (s.display_name for s in self.symbols if s.address <= address < s.address + s.size)
        return next(holding, "no symbol")

    @cached_property
    def vectors(self) -> tuple[int, int] | None:
        """The first stack pointer and the reset handler, if the image has start-up code. The first is 0 if unknown."""
        if self.architecture.is_riscv:
            entry, start = self._elf["e_entry"], self.address_of("_start")
            named = [address for name in _RESET_HANDLERS if (address := self.address_of(name)) is not None]
            plain = (0, start) if start is not None and entry in (0, start) else None
            return riscv.first_stack([entry] * bool(entry) + named, self._stored_at) or plain
        if self.vector_table is None:
            return None
        stack, reset = struct.unpack_from("<II", self._stored_at(self.vector_table, 8))
        return stack, reset - 1

    def _stored_at(self, address: int, size: int) -> bytes:
        return b"".join(s.data[address - s.address :][:size] for s in self.sections if s.address <= address < s.end)

    @cached_property
    def vector_table(self) -> int | None:
        loaded = [section for section in self.sections if len(section.data) >= 8]
        code = {symbol.address | 1 for symbol in self.symbols if symbol.is_code}
        for section in loaded:
            stack, reset = struct.unpack_from("<II", section.data)
            placed = section is loaded[0] or re.search("vec|isr", section.name) or reset == self._elf["e_entry"]
            placed = placed or (section.address, loaded[0].size) == (loaded[0].end, _BOOT2_BYTES)
            if placed and reset in code and stack and stack % 4 == 0:
                return section.address
        for address in filter(None, map(self.address_of, _VECTOR_TABLES)):  # after a header for a boot loader
            if len(words := self._stored_at(address, 8)) == 8 and struct.unpack("<II", words)[1] in code:
                return address
        return None

    def constructors(self) -> list[int]:
        """Those of .init_array. What SDKs put in .preinit_array sets the chip up, and so is start-up code."""
        start, end = self.address_of("__init_array_start"), self.address_of("__init_array_end")
        if start is None or end is None:
            table = b"".join(section.data() for section in self._elf.iter_sections("SHT_INIT_ARRAY"))
        else:
            table = self._stored_at(start, end - start)
        return [address & ~1 for (address,) in struct.iter_unpack("<I", table)]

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
        is_keil = any(symbol.name.startswith("__decompress") for symbol in self.symbols)
        for number, raw in enumerate(self._elf.iter_sections()):
            flags, address, kind = raw["sh_flags"], raw["sh_addr"], raw["sh_type"]
            if (
                not flags & SH_FLAGS.SHF_ALLOC
                or not raw["sh_size"]
                or (self.traits is avr.TRAITS and address >= _AVR_EEPROM)
            ):
                continue
            data = b"" if kind == "SHT_NOBITS" else raw.data()
            homes = [s for s in segments if data and 0 <= raw["sh_offset"] - s["p_offset"] < s["p_filesz"]]
            load_address = homes[0]["p_paddr"] + raw["sh_offset"] - homes[0]["p_offset"] if homes else address
            # Constructor tables are marked writable though they live in flash, and so is a .text that takes them in.
            only_marked = flags & SH_FLAGS.SHF_EXECINSTR or kind in (*_CONSTRUCTOR_TYPES, "SHT_FINI_ARRAY")
            writable = flags & SH_FLAGS.SHF_WRITE and (not only_marked or address >> 29 == 1)
            in_ram = bool(writable) or not data or load_address != address
            size = raw["sh_size"]
            if is_keil and in_ram and data:  # the header gives the size of compressed data, and the symbols the rest
                size = max([size, *(s.address + s.size - address for s in self.symbols if s.section == number)])
            sections.append(Section(raw.name, address, load_address, size, data, in_ram))
        if not any(section.data for section in sections):
            raise HarnessError(f"{self.path} holds no code; pass the linked firmware, not a file of debug information")
        return sorted(sections, key=lambda section: section.address)

    def _read_symbols(self) -> list[Symbol]:
        table = next(self._elf.iter_sections("SHT_SYMTAB"), None)
        if table is None:
            raise HarnessError(f"{self.path} is stripped of its symbols; pass the ELF from before strip, built with -g")
        return read_symbols(self._elf, table)
