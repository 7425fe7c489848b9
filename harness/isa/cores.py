"""The cores that images are built for, named as GCC's `-mcpu` or `-march` names them.

A row of `CORES` holds all that the package knows of a core, and names its cycle model in `harness.timing`. Code
elsewhere asks a core for a fact, and does not test its name.
"""

import enum
import re
from dataclasses import dataclass, replace
from typing import Any

from harness.errors import HarnessError
from harness.isa.memory import Chip, Flash, Region


class BaseArchitecture(enum.Enum):
    """The specification that a core implements, without its optional extensions. The value is its name in messages."""

    ARMV6M = "Armv6-M"
    ARMV7M = "Armv7-M"
    ARMV8M_BASELINE = "Armv8-M Baseline"
    ARMV8M_MAINLINE = "Armv8-M Mainline"
    RV32 = "RV32"


@dataclass(frozen=True)
class Core:
    """A processor core, with as much of the memory around it as decides its cycles."""

    name: str
    architecture: BaseArchitecture
    family: str  # the kind of core that the emulator runs it as
    model: str | None = None  # its cycle model, as "module:Class" in harness.timing; None if it has none
    multiply_cycles: int = 1

    # Facts of a Cortex-M core.
    cpuid: int = 0  # the value of its CPUID register
    fpu: str | None = None  # as GCC's `-mfpu` names it
    has_dsp: bool = False
    has_bit_bands: bool = False
    is_minimal: bool = False  # it lacks what Armv6-M leaves optional: VTOR, an MPU and unprivileged code
    issues_two: bool = False  # it can keep up two instructions a cycle
    exception_entry_cycles: int = 12

    # Facts of a RISC-V core.
    extensions: str = ""  # the letters of its extensions, such as "imac"
    has_z_extensions: bool = False  # it also has all those of riscv_extensions.py

    # The memory around it. A bare core has none that waits; a board or a chip fills these in.
    flash: Flash = Flash()  # noqa: RUF009 (it is frozen)
    chip: Chip | None = None
    ram: tuple[Region, ...] = ()  # the chip's regions of RAM, if the image uses any that has wait states
    clock_hz: int | None = None  # the clock that `flash` was described for; None if nobody has described it

    @property
    def cpu(self) -> str:
        """The core's name without its options, such as "cortex-m4" for "cortex-m4+nofp"."""
        return re.split(r"[.+]", self.name)[0]

    @property
    def is_riscv(self) -> bool:
        return self.architecture is BaseArchitecture.RV32

    @property
    def is_armv8m(self) -> bool:
        return self.architecture in (BaseArchitecture.ARMV8M_BASELINE, BaseArchitecture.ARMV8M_MAINLINE)

    @property
    def is_baseline(self) -> bool:
        """Whether it is one of the small Arm cores, which lack most of Thumb-2 and fault on every unaligned access."""
        return self.architecture in (BaseArchitecture.ARMV6M, BaseArchitecture.ARMV8M_BASELINE)

    @property
    def is_modelled(self) -> bool:
        """Whether the core has a cycle model. Without one, only its instructions are counted."""
        return self.model is not None

    @property
    def may_wait(self) -> bool:
        """Whether memory can hold the core up. A chip's memory always can, as firmware may set its wait states."""
        return self.chip is not None or self.flash.is_slow

    @property
    def cycle_source(self) -> str:
        """The words that tell a user where this core's cycle counts come from."""
        if not self.is_modelled:
            return f"unknown, as {self.cpu} has no cycle model and only instructions are counted"
        if self.chip and self.clock_hz:
            return f"modelled for {self.chip.name} at {self.clock_hz / 1e6:g} MHz and {self.flash}"
        return f"modelled for {self.name} at {self.flash}"


def _with_options(core: Core, options: dict[str, dict[str, Any]]) -> list[Core]:
    """Return the core and its variants. `options` maps the suffix of each variant's name to the facts that differ."""
    return [core, *(replace(core, name=core.name + suffix, **facts) for suffix, facts in options.items())]


def _riscv(name: str, extensions: str, **facts: Any) -> Core:
    return Core(name, BaseArchitecture.RV32, "rv32", extensions=extensions, **facts)


_SMALL_MULTIPLY = {".small-multiply": {"multiply_cycles": 32}}
_NO_FPU = {"+nofp": {"fpu": None}}

# An image that names only its architecture is taken to be for the first core here that can run it.
_ROWS = [
    *_with_options(
        Core(
            "cortex-m0",
            BaseArchitecture.ARMV6M,
            family="cortex-m0",
            model="cortex_m0:CortexM0",
            cpuid=0x410C_C200,
            is_minimal=True,
            exception_entry_cycles=16,
        ),
        _SMALL_MULTIPLY,
    ),
    *_with_options(
        Core(
            "cortex-m0plus",
            BaseArchitecture.ARMV6M,
            family="cortex-m0plus",
            model="cortex_m0:CortexM0Plus",
            cpuid=0x410C_C601,
            exception_entry_cycles=15,
        ),
        _SMALL_MULTIPLY,
    ),
    Core(
        "cortex-m3",
        BaseArchitecture.ARMV7M,
        family="cortex-m3",
        model="cortex_m3:CortexM3",
        cpuid=0x412F_C231,
        has_bit_bands=True,
    ),
    *_with_options(
        Core(
            "cortex-m4",
            BaseArchitecture.ARMV7M,
            family="cortex-m4",
            model="cortex_m3:CortexM4",
            cpuid=0x410F_C241,
            fpu="fpv4-sp-d16",
            has_dsp=True,
            has_bit_bands=True,
        ),
        _NO_FPU,
    ),
    *_with_options(
        Core(
            "cortex-m7",
            BaseArchitecture.ARMV7M,
            family="cortex-m7",
            model="cortex_m7:CortexM7",
            cpuid=0x411F_C272,
            fpu="fpv5-d16",
            has_dsp=True,
            issues_two=True,
        ),
        {"+nofp.dp": {"fpu": "fpv5-sp-d16"}, **_NO_FPU},
    ),
    # Unicorn has no Cortex-M23, so it runs as an M33, and the decoder refuses what it lacks.
    Core("cortex-m23", BaseArchitecture.ARMV8M_BASELINE, family="cortex-m33", cpuid=0x411C_D200),
    *_with_options(
        Core(
            "cortex-m33",
            BaseArchitecture.ARMV8M_MAINLINE,
            family="cortex-m33",
            model="cortex_m33:CortexM33",
            cpuid=0x410F_D214,
            fpu="fpv5-sp-d16",
            has_dsp=True,
        ),
        _NO_FPU,
    ),
    _riscv("rv32i", "i"),
    _riscv("rv32im", "im"),
    _riscv("rv32imc", "imc"),
    _riscv("rv32imac", "imac"),
    _riscv("rv32imac+z", "imac", has_z_extensions=True),
    _riscv("hazard3", "imac", has_z_extensions=True, model="hazard3:Hazard3"),
]
CORES = {core.name: core for core in _ROWS}
_SPELLINGS = {"cortex-m0+": "cortex-m0plus", "cortex-m4f": "cortex-m4"}


def core_named(name: str) -> Core:
    """Return the row of `CORES` for a name in any case, or for another common spelling of it."""
    key = str(name).lower()
    core = CORES.get(_SPELLINGS.get(key, key))
    if core is None:
        raise HarnessError(f"there is no core named {name!r}; choose one of {', '.join(CORES)}")
    return core
