"""Boards that are attached to this machine: the bench file, locks, and flash and reset commands."""

import contextlib
import hashlib
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import filelock
from serial.tools import list_ports

from harness.board.port import RETURN_SECONDS, Port, PortLost
from harness.board.probe import SCHEME, Probe
from harness.board.stand_ins import StandIn
from harness.errors import HarnessError
from harness.firmware.boards import Platform, check_table, read_toml
from harness.firmware.image import Image
from harness.firmware.target_kinds import kind_at
from harness.text import as_text

_COMMAND_SECONDS = 300


@dataclass(frozen=True)
class BenchBoard:
    """One table of a bench file."""

    name: str
    board: str = ""
    port: str | None = None
    usb_serial: str | None = None
    baud: int | None = None
    flash: Sequence[str] = ()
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
        if self.port:
            return self.port
        # A port may come back under another name, so it is looked up each time.
        found = sorted(port.device for port in list_ports.comports() if port.serial_number == self.usb_serial)
        if len(found) != 1:
            seen = f"several ports have it ({', '.join(found)}); name one as port" if found else "plug the board in"
            raise PortLost(f"{self.name} needs one port with the USB serial number {self.usb_serial}; {seen}")
        return str(found[0])

    def device(self) -> str:
        """The port, by the one name that all links to it share."""
        url = self.url()
        if self.is_stand_in:
            return f"{self.name} in {self.folder}"
        return url if "://" in url else os.path.realpath(url)

    def identity(self) -> str:
        """What tells this board from others, even while it is unplugged."""
        return self.usb_serial or self.device()

    def lock(self) -> contextlib.ExitStack:
        """Hold the board against other processes until the result is closed, or raise filelock.Timeout."""
        with contextlib.ExitStack() as locks:
            # The serial number holds the board while its port is away; the device name is what other users may know.
            for key in filter(None, [self.usb_serial, self.device()]):
                locks.enter_context(_lock(key, 0))
            return locks.pop_all()

    def run(self, words: Sequence[str], elf: Path | None = None) -> None:
        """Run its flash or its reset command."""
        words = [word.replace("{port}", self.url()) if "{port}" in word else word for word in words]
        words = [word.replace("{elf}", str(elf.absolute())) for word in words] if elf else words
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
    for name, table in read_toml(path).items():
        where = f"[{name}] in {path}"
        commands = dict.fromkeys(("flash", "reset", "server"), list)
        check_table(table, {"board": str}, {"port": str, "usb_serial": str, "baud": int, **commands}, where)
        if bool(table.get("port")) == bool(table.get("usb_serial")):
            raise HarnessError(f"{where} needs either port or usb_serial")
        if not all(isinstance(word, str) for key in commands for word in table.get(key, [])):
            raise HarnessError(f"{where}: server, flash and reset are lists of arguments, each in quotes")
        boards.append(BenchBoard(name, **table, folder=path.absolute().parent))
        if boards[-1].is_probe and (others := sorted(table.keys() - {"board", "port", "server"})):
            raise HarnessError(f"{where}: a probe is never flashed, and resets through its server; remove {others[0]}")
        if "server" in table and not boards[-1].is_probe:
            raise HarnessError(f"{where}: server goes with a port such as {SCHEME}127.0.0.1:3333; remove it")
    return boards


class Attached(Port):
    """One board, locked against other processes until it is closed or its owner dies."""

    def __init__(self, entry: BenchBoard, baud: int) -> None:
        super().__init__(entry.name, baud)
        self._entry = entry
        self._locks = entry.lock()
        try:
            self.open()
        except BaseException:
            self.close()
            raise

    def url(self) -> str:
        return self._entry.url()

    def reset(self) -> None:
        if self._entry.reset:  # the port stays open if it can, so that what the board prints as it starts is heard
            self._entry.run(self._entry.reset)
            return
        self.reopen()  # an Arduino resets when its port opens
        with contextlib.suppress(Exception):
            self._serial.send_break(0.05)  # and DAPLink, as on the micro:bit, at a break

    def reopen(self) -> bool:
        self.open(RETURN_SECONDS)
        return True

    def is_stale(self) -> bool:
        return bool(self._entry.reset)  # without that command, the reset has just opened the port

    def flash(self, elf: Path) -> bool:
        if self._entry.flash:
            self.disconnect()  # a bootloader needs the port
            self._entry.run(self._entry.flash, elf)
            self.reopen()
        return bool(self._entry.flash)

    def close(self) -> None:
        super().close()
        self._locks.close()


class Rehearsed(StandIn):
    """A stand-in in the place of a bench's board. It is locked like one, and its commands are run."""

    def __init__(self, entry: BenchBoard, platform: Platform, image: Image, baud: int) -> None:
        self._entry = entry
        self._has_started = False
        with entry.lock() as locks:
            if entry.flash:  # a new stand-in holds nothing
                entry.run(entry.flash, image.path)
            super().__init__(replace(platform, where=str(entry.port)), image, baud)
            self._locks = locks.pop_all()
        self._has_started = True

    def reset(self) -> None:
        if self._has_started and self._entry.reset:
            self._entry.run(self._entry.reset)
        super().reset()

    def close(self) -> None:
        super().close()
        self._locks.close()


def claim(
    entries: Sequence[BenchBoard], platform: Platform, image: Image | None, baud: int | None, seconds: float
) -> Port:
    """Open the first of these boards that is free, waiting for other test runs to finish with one."""
    deadline = time.monotonic() + seconds
    while True:
        busy = []
        for entry in entries:
            rate = entry.baud or baud or platform.baud
            try:
                if entry.is_probe:
                    elf = str(image.path.absolute()) if image else ""
                    server = [word.replace("{elf}", elf) for word in entry.server]
                    return Probe(entry.name, entry.url(), server, entry.folder, entry.lock())
                if not entry.is_stand_in:
                    return Attached(entry, rate)
                if image is None:
                    raise HarnessError(f"{entry.name} is a stand-in, which needs an image to run; pass its ELF file")
                return Rehearsed(entry, platform, image, rate)
            except filelock.Timeout:
                busy.append(entry.name)
        if time.monotonic() >= deadline:
            raise PortLost(
                f"{', '.join(busy)} is busy: another test run has held it for {seconds:g} s; wait, or end that run"
            )
        time.sleep(0.1)


@contextlib.contextmanager
def turn_to_gather(entries: Sequence[BenchBoard], seconds: float) -> Iterator[None]:
    """The right to hold some of these boards while waiting for more. Ask for it while holding none.

    One run has it at a time, and every other gives up its boards before it waits, so none can deadlock.
    """
    with contextlib.ExitStack() as locks:
        try:
            for identity in sorted({entry.identity() for entry in entries}):
                locks.enter_context(_lock(f"turn for {identity}", seconds))
        except filelock.Timeout:
            names = ", ".join(entry.name for entry in entries)
            raise PortLost(
                f"{names} are busy: another test run has waited for them for {seconds:g} s; wait, or end that run"
            ) from None
        yield


def _lock(key: str, seconds: float) -> filelock.BaseFileLock:
    # CI jobs often have temporary folders of their own, so $TMPDIR would not do.
    folder = Path(os.environ.get("MCU_HARNESS_LOCKS") or ("/tmp" if os.name == "posix" else tempfile.gettempdir()))
    name = f"mcu-harness-{hashlib.sha256(key.encode()).hexdigest()[:20]}.lock"
    return filelock.FileLock(folder / name, seconds, mode=0o666, thread_local=False)
