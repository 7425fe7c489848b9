"""The bench file, which lists the boards that are attached to a machine and says how to flash and reset each."""

import contextlib
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from serial.tools import list_ports

from harness.board.locks import lock_named
from harness.board.port import PortLost
from harness.board.probe import SCHEME
from harness.errors import HarnessError
from harness.firmware.target_kinds import kind_at
from harness.firmware.toml_files import Positive, Table, load_toml_tables
from harness.text import as_text

_COMMAND_SECONDS = 300


class _BenchTable(Table):
    """One table of a bench file, as it is written. `BenchBoard` explains the keys."""

    board: str
    port: str | None = None
    usb_serial: str | None = None
    baud: Positive | None = None
    flash: tuple[str, ...] = ()
    reset: tuple[str, ...] = ()
    server: tuple[str, ...] = ()


@dataclass(frozen=True)
class BenchBoard:
    """One board of a bench file, or a port that the user has named without one."""

    name: str
    board: str = ""  # its kind, as in BOARD@bench
    port: str | None = None  # a pyserial port or URL, a probe's URL, or a simulator's name
    usb_serial: str | None = None  # finds the port if that is not given
    baud: int | None = None
    flash: Sequence[str] = ()  # this and the next two are the words of a command
    reset: Sequence[str] = ()
    server: Sequence[str] = ()  # the GDB server of a probe, which runs while the board is in use
    folder: Path | None = None  # where the commands run

    @property
    def is_stand_in(self) -> bool:
        return kind_at(self.port).simulator is not None

    @property
    def is_probe(self) -> bool:
        return (self.port or "").startswith(SCHEME)

    def url(self) -> str:
        """Return the port to open. A USB port may come back under another name, so it is looked up each time."""
        if self.port:
            return self.port
        found = sorted(port.device for port in list_ports.comports() if port.serial_number == self.usb_serial)
        if len(found) != 1:
            seen = f"several ports have it ({', '.join(found)}); name one as port" if found else "plug the board in"
            raise PortLost(f"{self.name} needs one port with the USB serial number {self.usb_serial}; {seen}")
        return str(found[0])

    def device(self) -> str:
        """Return the one name of the port that all links to it share."""
        if self.is_stand_in:
            return f"{self.name} in {self.folder}"
        url = self.url()
        return url if "://" in url else os.path.realpath(url)

    def identity(self) -> str:
        """Return a name that tells this board from others, even while it is unplugged."""
        return self.usb_serial or self.device()

    def lock(self) -> contextlib.ExitStack:
        """Hold the board against other processes until the result is closed, or raise filelock.Timeout."""
        with contextlib.ExitStack() as locks:
            # The serial number holds the board while its port is away; the device name is what other users may know.
            for key in filter(None, [self.usb_serial, self.device()]):
                locks.enter_context(lock_named(key, 0))
            return locks.pop_all()

    def run(self, command: Sequence[str], elf: Path | None = None) -> None:
        """Run the board's flash or reset command, with `{port}` and `{elf}` filled in."""
        words = [word.replace("{port}", self.url()) if "{port}" in word else word for word in command]
        if elf:
            words = [word.replace("{elf}", str(elf.absolute())) for word in words]
        try:
            done = subprocess.run(
                words, cwd=self.folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMMAND_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise HarnessError(f"cannot run {words} for {self.name}: {error}; correct the bench file") from None
        if done.returncode:
            printed = as_text((done.stdout + done.stderr)[-2000:])
            raise HarnessError(f"{words} for {self.name} ended with status {done.returncode}:\n{printed}")


def read_bench(path: Path) -> list[BenchBoard]:
    if not path.is_file():
        raise HarnessError(f"there is no bench file {path}; write one, or name a port as in BOARD@/dev/ttyACM0")
    boards = []
    for name, table in load_toml_tables(path, _BenchTable).items():
        board = BenchBoard(name, **msgspec.structs.asdict(table), folder=path.absolute().parent)
        _check_keys_agree(board, f"[{name}] in {path}")
        boards.append(board)
    return boards


def _check_keys_agree(board: BenchBoard, where: str) -> None:
    if bool(board.port) == bool(board.usb_serial):
        raise HarnessError(f"{where} needs either port or usb_serial")
    for_serial_lines = [key for key in ("baud", "flash", "reset") if getattr(board, key)]
    if board.is_probe and for_serial_lines:
        raise HarnessError(
            f"{where}: a probe is never flashed, and resets through its server; remove {for_serial_lines[0]}"
        )
    if board.server and not board.is_probe:
        raise HarnessError(f"{where}: server goes with a port such as {SCHEME}127.0.0.1:3333; remove it")
