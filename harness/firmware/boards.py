"""Board folders, and the targets that tests name."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import HarnessError
from harness.firmware.cores import CORES, Core, core_named

_PACKAGE = Path(__file__).parents[1]
TARGETS = _PACKAGE / "targets" if (_PACKAGE / "targets").is_dir() else _PACKAGE.parent / "targets"  # wheel, checkout
STAND_INS = ("virtual", "qemu", "simavr")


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


@dataclass(frozen=True)
class Platform:
    """The value of the `board` fixture: what a test's firmware is built for, and where it runs."""

    core: str | None = None  # None leaves it to the ELF
    where: str = "emulator"
    folder: BoardFolder | None = None  # None for a bare core

    @property
    def name(self) -> str | None:
        return self.folder.path.name if self.folder else self.core

    @property
    def baud(self) -> int:
        return self.folder.baud if self.folder else BoardFolder.baud

    @property
    def is_attached(self) -> bool:
        return self.where not in ("emulator", *STAND_INS)

    def __str__(self) -> str:
        return f"{self.name}@{self.where}" if self.name else self.where


def platform_named(text: "str | Platform", base: Path | None = None) -> Platform:
    """Read BOARD[@WHERE]. BOARD is a core, one of our boards, or the path of a board folder, relative to `base`."""
    if isinstance(text, Platform):
        return text
    name, _, where = str(text).partition("@")
    if name.lower().startswith("cortex-"):
        return Platform(core_named(name).name, where or "emulator")
    own = (base or Path()) / name
    path = TARGETS / name if Path(name).name == name and (TARGETS / name / "board.toml").is_file() else own
    if not name or not (path / "board.toml").is_file():
        known = [*CORES, *sorted(file.parent.name for file in TARGETS.glob("*/board.toml"))]
        raise HarnessError(f"{name!r} is no core, board or board folder; choose one of {', '.join(known)}")
    folder = _read_folder(path.resolve())
    return Platform(folder.core, where or "emulator", folder)


def core_at(board: "str | Platform") -> Core:
    """The core that the emulator runs for a bare core or a board."""
    return core_named(str(platform_named(board).core))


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
        if not isinstance(value, types[key]) or (
            isinstance(value, int | float) and value <= 0 and key not in _MAY_BE_0
        ):
            kind = {str: "text in quotes", list: "a list", dict: "a table"}.get(types[key], "a positive number")
            raise HarnessError(f"{where}: {key} must be {kind}, got {value!r}")


_MAY_BE_0 = ("serial", "icount_shift")


def _read_folder(path: Path) -> BoardFolder:
    file = path / "board.toml"
    table = read_toml(file)
    check_table(table, {"core": str, "clock_hz": int}, {"buffer_bytes": int, "baud": int, "qemu": dict}, str(file))
    if "qemu" in table:
        required = {"machine": str, "icount_shift": int, "ticks_per_instruction": int | float}
        check_table(table["qemu"], required, {"serial": int}, f"[qemu] in {file}")
        table["qemu"] = Qemu(**table["qemu"])
    if not table["core"].startswith("atmega"):
        table["core"] = core_named(table["core"]).name
    return BoardFolder(path, **table)
