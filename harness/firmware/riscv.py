"""What a RISC-V image says of itself: its ABI, its extensions and where it starts."""

import itertools
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.errors import HarnessError
from harness.firmware.architecture import Architecture, Vectors
from harness.firmware.contents import Contents
from harness.isa import riscv
from harness.isa.cores import CORES, Core
from harness.isa.riscv_extensions import EXTENSIONS

_ADVISED_FLAGS = "-march=rv32imac_zicsr -mabi=ilp32"
_ABI_BITS = 0b1110  # of e_flags
_OTHER_ABIS = {2: "ilp32f", 4: "ilp32d", 6: "ilp32q", 8: "ilp32e"}  # by those bits

# The extensions that the emulator runs, each with the letter that a core needs for it. Hints do nothing.
_LETTERS = {"m": "m", "zmmul": "m", "a": "a", "zaamo": "a", "zalrsc": "a", "c": "c", "zca": "c"}
_LETTERS |= dict.fromkeys(["i", "zicsr", "zifencei", "zicntr", "zihpm", "zihintpause", "zihintntl"], "i")
_LETTERS |= dict.fromkeys([*EXTENSIONS, "b"], "z")  # B is Zba, Zbb and Zbs; Z stands for `Core.has_z_extensions`

_RESET_HANDLERS = ("_start", "_reset_handler", "Reset_Handler", "reset_handler")  # tried after the entry point
# How far to look for the first stack pointer: so many branch targets, and so many instructions from each.
_MOST_TARGETS = 16
_MOST_INSTRUCTIONS = 256


class RiscvArchitecture(Architecture):
    """An image for RV32 with the ILP32 ABI. Any other RISC-V image is refused."""

    traits = riscv.TRAITS
    instruction_set = riscv.RV32
    abi = "ilp32"
    is_riscv = True

    def __init__(self, elf: Any, path: Path) -> None:
        super().__init__(elf, path)
        advice = f"build it with {_ADVISED_FLAGS}"
        if elf.elfclass != 32:
            raise HarnessError(f"{path} is built for RV64, and only RV32 is supported; {advice}")
        if bits := elf["e_flags"] & _ABI_BITS:
            abi = _OTHER_ABIS.get(bits, "ilp32e")
            raise HarnessError(f"{path} is built for the ABI {abi}, and only ilp32 is supported; {advice}")

    def core(self) -> Core:
        """Return the smallest core that has all the image's extensions. No image names the maker of its core."""
        if lacking := [name.capitalize() for name in self._extensions if name not in _LETTERS]:
            raise HarnessError(
                f"{self._path} is built with RISC-V's {', '.join(lacking)}, which the emulator cannot "
                f"run; build it and its libraries with {_ADVISED_FLAGS}, or use a board"
            )
        needed = {_LETTERS[name] for name in self._extensions}
        return next(core for core in CORES.values() if self.runs_on(core) and needed <= _letters_of(core))

    def vectors(self, contents: Contents) -> Vectors | None:
        """RISC-V has no vector table, so start-up code is known by its loading the stack pointer, or by its name."""
        entries = [contents.entry_point] if contents.entry_point else []
        entries += [address for address in map(contents.address_of, _RESET_HANDLERS) if address is not None]
        for entry in entries:
            if stack_top := _loaded_stack_pointer(contents, entry):
                return Vectors(stack_top, entry)
        start = contents.address_of("_start")
        return Vectors(0, start) if start is not None and contents.entry_point in (0, start) else None

    @cached_property
    def _extensions(self) -> list[str]:
        """The names in Tag_RISCV_arch, such as rv32i2p1_m2p0_zicsr2p0, without their versions."""
        text = self._build_attributes("SHT_RISCV_ATTRIBUTES", "riscv").get("TAG_ARCH") or "rv32imac"
        names = []
        for part in text.lower()[len("rv32") :].split("_"):
            if part.startswith(("z", "s", "x")):  # these have long names
                names.append(re.sub(r"\d+p\d+$", "", part))
            else:
                names += re.findall(r"([a-z])(?:\d+p\d+)?", part)
        return names


def _letters_of(core: Core) -> set[str]:
    return {*core.extensions, "z"} if core.has_z_extensions else set(core.extensions)


def _loaded_stack_pointer(contents: Contents, entry: int) -> int:
    """Return the constant that the code at `entry`, or code that it branches to, puts into sp; or else 0."""
    starts = [entry]
    for start in starts:  # the list grows on the way
        pointer = 0
        for instruction in itertools.islice(riscv.decode(contents.read, start), _MOST_INSTRUCTIONS):
            value = (instruction.immediate or 0) % 2**32
            if instruction.name == "mov" and riscv.SP in instruction.results:
                pointer = value
            elif instruction.name in ("b", "cb") and value not in starts and len(starts) < _MOST_TARGETS:
                starts.append(value)
            if instruction.name in ("b", "bx", "mret") or (pointer and instruction.is_branch):
                break
        if pointer:
            return pointer
    return 0
