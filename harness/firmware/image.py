"""A linked firmware: its sections, symbols, functions and sizes."""

import bisect
import difflib
import hashlib
import os
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.errors import Fault, HarnessError
from harness.firmware import vendors
from harness.firmware.architecture import Architecture, Vectors
from harness.firmware.arm import ArmArchitecture
from harness.firmware.avr import AvrArchitecture
from harness.firmware.contents import Contents, ElfInMemory
from harness.firmware.dwarf import DebugInfo, Signature
from harness.firmware.files import read_firmware
from harness.firmware.lines import Lines
from harness.firmware.names import Names
from harness.firmware.riscv import RiscvArchitecture
from harness.firmware.symbols import Symbol, last_word
from harness.firmware.units import Units, reading
from harness.firmware.unwind import Unwinder

_ARCHITECTURES: dict[str, type[Architecture]] = {  # by e_machine
    "EM_ARM": ArmArchitecture,
    "EM_RISCV": RiscvArchitecture,
    "EM_AVR": AvrArchitecture,
}
_STACK_SIZE_SYMBOLS = ("_Min_Stack_Size", "__stack_size__", "__STACK_SIZE", "STACK_SIZE")


@dataclass(frozen=True, eq=False)
class Function:
    """A function that a test has named."""

    name: str
    address: int
    signature: Signature | None  # None without DWARF
    # The cache of `harness.calling.plan`. It lies here so that it is freed with the image, which each plan refers to.
    plans: dict[object, Any] = field(default_factory=dict, init=False, repr=False)


class Image:
    """A linked program. The file is read once, so a rebuild does not disturb a running test.

    `path` is an ELF file, or a release file (.hex, .srec or .bin). A release must match the ELF that `symbols` names,
    by default the one of the same name beside it.
    """

    def __init__(self, path: str | os.PathLike[str], symbols: str | os.PathLike[str] | None = None) -> None:
        self.path, elf_bytes, release = read_firmware(path, symbols)  # the path is always the ELF's
        self.name = Path(path).name
        self.sha256 = hashlib.sha256(release or elf_bytes).hexdigest()
        with reading(self.path):
            self._elf = ElfInMemory(elf_bytes)
            self.architecture = _architecture_of(self._elf, self.path)
            self._contents = Contents(self._elf, self.path, self.architecture.memory_end)
        self.traits = self.architecture.traits
        self.abi = self.architecture.abi
        self.word_bytes = self.traits.word_bytes
        self.symbols = self._contents.symbols
        self.sections = self._contents.sections
        self.flash_bytes = sum(len(section.data) for section in self.sections)
        self.ram_bytes = sum(section.size for section in self.sections if section.in_ram)

        # What a programmer writes to the chip, as pairs of an address and its bytes.
        self.stored = [(section.load_address, section.data) for section in self.sections if section.data]
        if release is not None:
            from harness.firmware.release import further_bytes  # its library takes 30 ms to import

            self.stored += further_bytes(Path(path), release, self.path, self.stored, self._name_at)

        has_code_at_zero = any(symbol.is_code and symbol.size and not symbol.address for symbol in self.symbols)
        self.units = Units(self._elf, self.path, has_code_at_zero)
        self.unwinder = Unwinder(self.units)
        self.debug = DebugInfo(self.units, self.architecture, self.unwinder)
        self.lines = Lines(self.units, self.debug)
        self.names = Names(self.name, self.symbols, self.debug)
        self._functions: dict[str, Function] = {}

    def without_debug(self) -> "Image":
        """Return a copy that is small, can be pickled, and has just enough for an emulator to run it."""
        slim = object.__new__(Image)
        kept = ("path", "sections", "stored", "vector_table", "_contents", "symbols")
        slim.__dict__.update({name: getattr(self, name) for name in kept})
        return slim

    @property
    def has_debug(self) -> bool:
        """False for a copy from `without_debug`. It does not tell whether the file has DWARF."""
        return hasattr(self, "debug")

    @cached_property
    def flash_sha256(self) -> str:
        """A digest of what goes onto the chip, which unlike `sha256` ignores the debug information."""
        return hashlib.sha256(b"".join(at.to_bytes(4, "little") + data for at, data in sorted(self.stored))).hexdigest()

    @cached_property
    def compiler(self) -> str:
        """The names and versions of the tools that built the image."""
        with reading(self.path):
            comments = vendors.comments(self._elf)
        named = sorted({text.partition(" (http")[0] for text in comments.split("\n") if text})
        return vendors.vendor_tool(comments) or "; ".join(named) or "an unknown compiler"

    # Start-up

    @cached_property
    def vectors(self) -> Vectors | None:
        """The first stack pointer and the reset handler, or None if the image has no start-up code."""
        return self.architecture.vectors(self._contents)

    @cached_property
    def vector_table(self) -> int | None:
        """The address of the Cortex-M vector table, if there is one."""
        return self.architecture.vector_table(self._contents)

    @property
    def needs_start_up(self) -> bool:
        """Whether only the start-up code can initialise the variables, as IAR and Keil compress their first values."""
        is_compressed = any(0 < len(section.data) < section.size for section in self.sections)
        return is_compressed or self.address_of("__iar_data_init3") is not None

    def constructors(self) -> list[int]:
        """Return the addresses of the functions in .init_array.

        Those in .preinit_array are left out. SDKs use it to set the chip up, so it counts as start-up code.
        """
        start = self.address_of("__init_array_start")
        end = self.address_of("__init_array_end")
        if start is None or end is None:
            table = b"".join(section.data() for section in self._elf.iter_sections("SHT_INIT_ARRAY"))
        else:
            table = self._contents.read(start, end - start)
        return [pointer & ~1 for (pointer,) in struct.iter_unpack("<I", table)]

    # Variables and the stack

    def address_of(self, name: str) -> int | None:
        """Return the address of the symbol with exactly this name, if there is one."""
        return self._contents.address_of(name)

    def variables(self, name: str | None = None) -> list[Symbol]:
        """Return the variables in RAM: all of them, or every one that is called `name`, in any scope."""
        ram = [range(section.address, section.end) for section in self.sections if section.in_ram]
        sized = [symbol for symbol in self.symbols if symbol.is_variable and symbol.size]
        in_ram = [symbol for symbol in sized if any(symbol.address in addresses for addresses in ram)]
        if name is None:
            return in_ram
        named = [symbol for symbol in in_ram if name in _names_of_variable(symbol)]
        if not named:
            near = difflib.get_close_matches(name, [symbol.name for symbol in in_ram], 1)
            advice = f"did you mean {near[0]!r}?" if near else "check the name, and that the firmware writes to it"
            raise HarnessError(f"{self.path.name} has no variable {name!r} in RAM; {advice}")
        return named

    def stack_floor(self, pointer: int) -> int:
        """Return the end of the nearest data below a stack pointer. A section or array that holds it is the stack."""
        ends = [section.end for section in self.sections if "stack" not in section.name.lower()]
        ends += [symbol.address + symbol.size for symbol in self.symbols if symbol.is_variable]
        return max((end for end in ends if end < pointer), default=0)

    @cached_property
    def stack_reserved(self) -> int | None:
        """The bytes that the linker script sets aside for the stack, if it says so in one of the usual ways."""
        sizes = [self.address_of(name) for name in _STACK_SIZE_SYMBOLS]
        sizes += [symbol.size for symbol in self.symbols if symbol.name == "Stack_Mem"]  # Keil's
        sizes += [section.size for section in self.sections if re.fullmatch(r"\.stack\w*", section.name)]
        limit = self.address_of("__StackLimit") or self.address_of("CSTACK$$Base")
        top = self.address_of("__StackTop") or self.address_of("CSTACK$$Limit")
        return next(filter(None, sizes), top - limit if top and limit else None)

    # Functions

    def function(self, name: str) -> Function:
        """Return the one function that a user's name means, or raise with the reason why there is none."""
        if not isinstance(name, str):
            raise HarnessError(f"expected a function's name as text, got {name!r}")
        if name not in self._functions:
            symbol = self.names.function(name)
            self._functions[name] = Function(name, symbol.address, self.signature(symbol))
        return self._functions[name]

    def signature(self, symbol: Symbol) -> Signature | None:
        """Return what a function takes and returns, or None if the debug information does not tell."""
        code = self._contents.read(symbol.address, symbol.size)
        return self.debug.signature(symbol, code, lambda: self._is_pointed_at(symbol.address))

    def code_pointer(self, address: int) -> int:
        """Return the value of a pointer to the function at an address."""
        return self.traits.pointer_to(address)

    def function_at(self, address: int) -> Symbol | None:
        """Return the function that holds an address. Assembly often gives no size, and then runs up to the next."""
        code = self._code_by_address
        count = bisect.bisect_right(code, address, key=lambda symbol: symbol.address)
        for index in reversed(range(count)):
            if address < code[index].address + code[index].size:
                return code[index]
        return code[count - 1] if count and not code[count - 1].size else None

    def frames(self, address: int) -> list[str]:
        """Return an address's lines of a backtrace: any functions inlined there, and then the one that holds them."""
        symbol = self.function_at(address)
        line = self.lines.at(address)
        frames = []
        for name, call in self.lines.inlined_at(address):
            frames.append(f"{name} at {line}, inlined")
            line = call
        return [*frames, f"{symbol.display_name if symbol else 'unknown code'} at {line or f'{address:#010x}'}"]

    def fault(self, cause: str, site: int | None, called: Function, target: str, callers: Sequence[int] = ()) -> Fault:
        """Return the exception for a fault at the instruction `site`, or if that is None, in the called function."""
        if site is None:
            site = called.address
        function = None
        if symbol := self.function_at(site):
            function = called.name if symbol.address == called.address else symbol.display_name
        try:
            line = self.lines.at(site)
            backtrace = [frame for address in (site, *callers) for frame in self.frames(address)]
        except HarnessError:  # damaged debug information must not hide the fault
            line = None
            backtrace = []
        place = f"{function or 'unknown code'} ({line or 'no line information'}, {site:#010x})"
        if function != called.name:
            place += f", during {called.name}"
        listed = "".join(f"\n    {frame}" for frame in backtrace) if len(backtrace) > 1 else ""
        fault = Fault(f"{cause}\n  in {place}{listed}\n  of {self.name} on {target}")
        fault.cause = cause
        fault.place = place
        fault.address = site
        fault.backtrace = backtrace
        fault.function = function
        fault.file = line.file if line else None
        fault.line = line.number if line else None
        return fault

    @cached_property
    def _code_by_address(self) -> list[Symbol]:
        """Of several names for one address, the shortest comes last, which is where `function_at` looks first."""
        code = [symbol for symbol in self.symbols if symbol.is_code]
        return sorted(code, key=lambda symbol: (symbol.address, -len(symbol.name)))

    def _is_pointed_at(self, address: int) -> bool:
        """Whether the image holds a pointer to a function: as a word, or as the constant of a Thumb `movw`."""
        pointer = self.code_pointer(address)
        marks = [struct.pack("<I", pointer), *(_movw(register, pointer) for register in range(15))]
        return any(mark in section.data for section in self.sections for mark in marks)

    def _name_at(self, address: int) -> str:
        holding = (symbol for symbol in self.symbols if symbol.address <= address < symbol.address + symbol.size)
        return next((symbol.display_name for symbol in holding), "no symbol")


def _architecture_of(elf: Any, path: Path) -> Architecture:
    kind = _ARCHITECTURES.get(elf["e_machine"])
    architecture = kind(elf, path) if kind else None  # it may refuse the image with better advice
    if architecture is None or elf.elfclass != 32 or not elf.little_endian:
        order = "" if elf.little_endian else "big-endian "
        raise HarnessError(
            f"{path} is built for {order}{elf.get_machine_arch()}; "
            "expected little-endian Arm Cortex-M, RISC-V or AVR, so pass the cross-compiled firmware"
        )
    return architecture


def _names_of_variable(symbol: Symbol) -> tuple[str, ...]:
    """Compilers join the name of a function's static to a number, or to the function's name, with a dot."""
    return (symbol.name, *symbol.name.split("."), symbol.source_name, last_word(symbol.source_name))


def _movw(register: int, value: int) -> bytes:
    """Encode the Thumb instruction that loads the low half of a value (DDI 0403E, A7.7.76, encoding T3)."""
    first = 0xF240 | (value >> 11 & 1) << 10 | value >> 12 & 0xF
    second = (value >> 8 & 7) << 12 | register << 8 | value & 0xFF
    return struct.pack("<HH", first, second)
