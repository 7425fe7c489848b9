"""Board folders, and the targets that tests name."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.errors import HarnessError
from harness.firmware.chips import TARGETS as TARGETS
from harness.firmware.chips import chip_named, chips
from harness.firmware.target_kinds import DEFAULT_WHERE, TargetKind, kind_at
from harness.isa.cores import CORES, Core, core_named
from harness.isa.memory import Flash
from harness.isa.sets import traits_of


@dataclass(frozen=True)
class Qemu:
    machine: str
    icount_shift: int
    ticks_per_instruction: float
    serial: int = 0  # which of the machine's UARTs the port uses


@dataclass(frozen=True)
class BoardFolder:
    path: Path
    core: str
    clock_hz: int
    buffer_bytes: int = 2048
    baud: int = 115_200
    qemu: Qemu | None = None
    flash: Flash | None = None  # None if board.toml does not describe it
    chip: str | None = None

    @property
    def wait_states(self) -> int:
        on_chip = chip_named(self.chip, self.clock_hz) if self.chip else None
        return on_chip.flash.wait_states if on_chip else self.flash.wait_states if self.flash else 0


@dataclass(frozen=True)
class Platform:
    """The value of the `board` fixture: what a test's firmware is built for, and where it runs."""

    core: str | None = None  # None leaves it to the ELF
    where: str = DEFAULT_WHERE
    folder: BoardFolder | None = None  # None for a bare core or a chip
    chip: str | None = None  # as the user has named it, with any clock

    @property
    def name(self) -> str | None:
        return self.folder.path.name if self.folder else self.chip or self.core

    @property
    def baud(self) -> int:
        return self.folder.baud if self.folder else BoardFolder.baud

    @property
    def kind(self) -> TargetKind:
        return kind_at(self.where)

    def __str__(self) -> str:
        return f"{self.name}@{self.where}" if self.name else self.where


def platform_named(text: "str | Platform", base: Path | None = None) -> Platform:
    """Read BOARD[@WHERE]. BOARD is a core, a chip, one of our boards, or a board folder's path from `base`."""
    if isinstance(text, Platform):
        return text
    name, _, where = str(text).partition("@")
    if name.lower().startswith("cortex-") or name.lower() in CORES:
        return Platform(core_named(name).name, where or DEFAULT_WHERE)
    own = (base or Path()) / name
    if not (own / "board.toml").is_file() and (on_chip := chip_named(name)):
        return Platform(on_chip.name, where or DEFAULT_WHERE, chip=name.lower())
    path = TARGETS / name if Path(name).name == name and (TARGETS / name / "board.toml").is_file() else own
    if not name or not (path / "board.toml").is_file():
        known = [*CORES, *chips(), *sorted(file.parent.name for file in TARGETS.glob("*/board.toml"))]
        raise HarnessError(f"{name!r} is no chip, and no core, board or board folder; choose one of {', '.join(known)}")
    folder = _read_folder(path.resolve())
    return Platform(folder.core, where or DEFAULT_WHERE, folder)


def core_at(board: "str | Platform") -> Core:
    """The core that the emulator runs for a bare core, a chip or a board."""
    platform = platform_named(board)
    folder = platform.folder
    chip = folder.chip if folder else platform.chip
    core = (chip and chip_named(chip, folder.clock_hz if folder else None)) or core_named(str(platform.core))
    return replace(core, flash=folder.flash, clock_hz=folder.clock_hz) if folder and folder.flash else core


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig", errors="replace"))
    except OSError as error:
        raise HarnessError(f"cannot read {path}: {error.strerror}") from None
    except tomllib.TOMLDecodeError as error:
        raise HarnessError(f"{path} is not valid TOML: {error}") from None


def check_table(table: Any, required: dict[str, Any], optional: dict[str, Any], where: str) -> None:
    """Refuse a missing or unknown key, a value of the wrong type, and a negative number."""
    types = required | optional
    if not isinstance(table, dict):
        raise HarnessError(f"{where} must be a table with {', '.join(required)}")
    for key in table.keys() - types.keys():
        raise HarnessError(f"{where} has the unknown key {key!r}; its keys are {', '.join(types)}")
    for key in required.keys() - table.keys():
        raise HarnessError(f"{where} lacks the key {key!r}; add it")
    for key, value in table.items():
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        wrong_type = not isinstance(value, types[key]) or isinstance(value, bool) != (types[key] is bool)
        if wrong_type or (is_number and (value < 0 or (value == 0 and key not in _MAY_BE_0))):
            kinds = {str: "text in quotes", list: "a list", dict: "a table", bool: "true or false"}
            raise HarnessError(f"{where}: {key} must be {kinds.get(types[key], 'a positive number')}, got {value!r}")


_MAY_BE_0 = ("serial", "icount_shift", "wait_states", "cache_lines", "data_cache_lines", "refill_cycles")
_FLASH_LIMITS = {"wait_states": 255, "line_bytes": 256, "cache_lines": 4096, "data_cache_lines": 4096}
_FLASH_LIMITS |= {"cache_ways": 64, "data_cache_ways": 64, "refill_cycles": 255, "burst_saving": 255}
_ONLY_WITH_SETS = {"data_cache_ways", "shared_cache", "refill_cycles", "burst_saving"}


def _read_folder(path: Path) -> BoardFolder:
    file = path / "board.toml"
    table = read_toml(file)
    optional = {"buffer_bytes": int, "baud": int, "multiply_cycles": int, "flash": dict, "qemu": dict}
    check_table(table, {"core": str, "clock_hz": int}, optional, str(file))
    if "qemu" in table:
        required = {"machine": str, "icount_shift": int, "ticks_per_instruction": int | float}
        check_table(table["qemu"], required, {"serial": int}, f"[qemu] in {file}")
        table["qemu"] = Qemu(**table["qemu"])
    if on_chip := chip_named(table["core"], table["clock_hz"]):
        if table.keys() & {"multiply_cycles", "flash"}:
            raise HarnessError(
                f"{file}: a chip has its own multiplier and flash; name its bare core to describe others"
            )
        table["chip"] = table["core"]
        table["core"] = on_chip.name
    core = core_named(table["core"]) if traits_of(table["core"]).is_emulated else None
    if (core is None or core.is_riscv) and table.keys() & {"multiply_cycles", "flash"}:
        raise HarnessError(f"{file}: multiply_cycles and [flash] are for Cortex-M; remove them")
    if core is not None:
        table["core"] = _with_multiplier(core, table.pop("multiply_cycles", None), file).name
    if "flash" in table:
        table["flash"] = _read_flash(table["flash"], f"[flash] in {file}")
    return BoardFolder(path, **table)


def _with_multiplier(core: Core, cycles: int | None, file: Path) -> Core:
    choices = {
        other.multiply_cycles: other for other in CORES.values() if (other.cpu, other.fpu) == (core.cpu, core.fpu)
    }
    if cycles is not None and cycles not in choices:
        raise HarnessError(f"{file}: multiply_cycles on {core.cpu} is {' or '.join(map(str, choices))}, got {cycles}")
    if cycles == 1 and core.multiply_cycles != 1:
        raise HarnessError(f"{file}: multiply_cycles = 1 contradicts the core {core.name}; remove one of them")
    return core if cycles is None else choices[cycles]


def _read_flash(table: Any, where: str) -> Flash:
    optional = dict.fromkeys(_FLASH_LIMITS, int) | {"prefetch": bool, "shared_cache": bool}
    check_table(table, {"wait_states": int}, optional, where)
    for key, limit in _FLASH_LIMITS.items():
        if table.get(key, 0) > limit:
            raise HarnessError(f"{where}: {key} is at most {limit}, got {table[key]}")
    flash = Flash(**table)
    if flash.line_bytes < 4 or flash.line_bytes.bit_count() != 1:
        raise HarnessError(f"{where}: line_bytes must be 4, 8, 16 or a higher power of two, got {flash.line_bytes}")
    if not flash.cache_ways and (needing := table.keys() & _ONLY_WITH_SETS):
        raise HarnessError(f"{where}: {min(needing)} describes a cache with sets; give its cache_ways too")
    for lines, ways in ((flash.cache_lines, flash.cache_ways), (flash.data_cache_lines, flash.data_cache_ways)):
        if flash.cache_ways and lines and (lines % ways or (lines // ways).bit_count() != 1):
            raise HarnessError(
                f"{where}: {lines} lines in {ways} ways must make a number of sets that is a power of two"
            )
    if flash.shared_cache and flash.data_cache_lines:
        raise HarnessError(f"{where}: a shared cache holds the data too; remove data_cache_lines")
    if flash.burst_saving > flash.wait_states + flash.refill_cycles:
        raise HarnessError(f"{where}: burst_saving is more than a whole miss takes")
    return flash
