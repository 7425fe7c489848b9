"""Board folders, and the names such as `microbit@qemu` by which a test says where its firmware runs."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from harness.errors import HarnessError
from harness.firmware.chips import TARGETS as TARGETS
from harness.firmware.chips import chip_named, chips
from harness.firmware.flash_table import Cycles, FlashTable
from harness.firmware.target_kinds import DEFAULT_WHERE, TargetKind, kind_at
from harness.firmware.toml_files import Count, Positive, Table, load_toml
from harness.isa import thumb
from harness.isa.cores import CORES, Core, core_named
from harness.isa.memory import Flash
from harness.isa.sets import traits_of

_BOARD_FILE = "board.toml"
_DEFAULT_BAUD = 115_200
_DEFAULT_BUFFER_BYTES = 2048


class Qemu(Table):
    """The [qemu] table of `board.toml`, which says how QEMU stands in for the board."""

    machine: str
    icount_shift: Count  # an instruction takes 2 to this power nanoseconds of QEMU's time
    ticks_per_instruction: Annotated[float, Meta(gt=0)]  # of the counter that the port reads
    serial: Count = 0  # which of the machine's UARTs the port uses


class _BoardFlash(FlashTable, kw_only=True):
    """A board's [flash] table, which unlike a chip's is for one clock."""

    wait_states: Cycles


class _BoardFile(Table):
    """The keys of `board.toml`."""

    core: str  # or a chip
    clock_hz: Positive
    buffer_bytes: Positive = _DEFAULT_BUFFER_BYTES
    baud: Positive = _DEFAULT_BAUD
    multiply_cycles: Positive | None = None
    flash: _BoardFlash | None = None
    qemu: Qemu | None = None


@dataclass(frozen=True)
class BoardFolder:
    """A board, as the `board.toml` in its folder describes it. The folder also has its port and linker script."""

    path: Path
    core: str  # a bare core, even if the file names a chip
    clock_hz: int
    buffer_bytes: int = _DEFAULT_BUFFER_BYTES  # the agent's room for the arguments and results of calls
    baud: int = _DEFAULT_BAUD
    qemu: Qemu | None = field(default=None, hash=False)  # None if QEMU cannot stand in for it
    flash: Flash | None = None  # None if the file has no [flash] table
    chip: str | None = None

    @property
    def wait_states(self) -> int:
        """The wait states of the flash at the board's clock, or 0 if the file does not tell."""
        if self.chip and (core := chip_named(self.chip, self.clock_hz)):
            return core.flash.wait_states
        return self.flash.wait_states if self.flash else 0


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
        return self.folder.baud if self.folder else _DEFAULT_BAUD

    @property
    def kind(self) -> TargetKind:
        return kind_at(self.where)

    def __str__(self) -> str:
        return f"{self.name}@{self.where}" if self.name else self.where


def platform_named(text: str | Platform, base: Path | None = None) -> Platform:
    """Parse BOARD[@WHERE]. BOARD is a core, a chip, one of our boards, or a board folder's path from `base`."""
    if isinstance(text, Platform):
        return text
    name, _, where = str(text).partition("@")
    where = where or DEFAULT_WHERE
    if name.lower().startswith("cortex-") or name.lower() in CORES:
        return Platform(core_named(name).name, where)
    users_folder = (base or Path()) / name
    if not _is_board(users_folder) and (core := chip_named(name)):
        return Platform(core.name, where, chip=name.lower())
    is_ours = Path(name).name == name and _is_board(TARGETS / name)
    path = TARGETS / name if is_ours else users_folder
    if not name or not _is_board(path):
        known = [*CORES, *chips(), *sorted(file.parent.name for file in TARGETS.glob(f"*/{_BOARD_FILE}"))]
        raise HarnessError(f"{name!r} is no chip, and no core, board or board folder; choose one of {', '.join(known)}")
    folder = _read_folder(path.resolve())
    return Platform(folder.core, where, folder)


def core_at(board: str | Platform) -> Core:
    """Return the core that the emulator runs for a bare core, a chip or a board, with the memory around it."""
    platform = platform_named(board)
    folder = platform.folder
    if folder is None:
        return chip_named(platform.chip or "") or core_named(str(platform.core))
    core = chip_named(folder.chip or "", folder.clock_hz) or core_named(folder.core)
    return replace(core, flash=folder.flash, clock_hz=folder.clock_hz) if folder.flash else core


def _is_board(folder: Path) -> bool:
    return (folder / _BOARD_FILE).is_file()


def _read_folder(path: Path) -> BoardFolder:
    file = path / _BOARD_FILE
    board = load_toml(file, _BoardFile)
    describes_timing = board.multiply_cycles is not None or board.flash is not None
    chip_core = chip_named(board.core, board.clock_hz)
    if chip_core and describes_timing:
        raise HarnessError(f"{file}: a chip has its own multiplier and flash; name its bare core to describe others")
    core = chip_core.name if chip_core else board.core
    traits = traits_of(core)
    if describes_timing and traits is not thumb.TRAITS:
        raise HarnessError(f"{file}: multiply_cycles and [flash] are for Cortex-M; remove them")
    if traits.is_emulated:
        core = _with_multiplier(core_named(core), board.multiply_cycles, file).name
    return BoardFolder(
        path=path,
        core=core,
        clock_hz=board.clock_hz,
        buffer_bytes=board.buffer_bytes,
        baud=board.baud,
        qemu=board.qemu,
        flash=board.flash.as_flash(board.flash.wait_states, f"[flash] in {file}") if board.flash else None,
        chip=board.core if chip_core else None,
    )


def _with_multiplier(core: Core, cycles: int | None, file: Path) -> Core:
    """Return the variant of a core whose multiplier takes so many cycles."""
    if cycles is None:
        return core
    variants = [other for other in CORES.values() if (other.cpu, other.fpu) == (core.cpu, core.fpu)]
    choices = {variant.multiply_cycles: variant for variant in variants}
    if cycles not in choices:
        raise HarnessError(f"{file}: multiply_cycles on {core.cpu} is {' or '.join(map(str, choices))}, got {cycles}")
    if cycles == 1 and core.multiply_cycles != 1:
        raise HarnessError(f"{file}: multiply_cycles = 1 contradicts the core {core.name}; remove one of them")
    return choices[cycles]
