"""A *stand-in* is a simulator in the place of a board.

It is a child process whose UART is a loopback socket, and it is reset by starting that process again.
"""

import contextlib
import dataclasses
import os
import selectors
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from pkgutil import resolve_name
from typing import IO, TypeAlias

from harness.board import forking
from harness.board.bench import BenchBoard
from harness.board.port import READ_SECONDS, STALLED_SECONDS, LockedUp, PortLost, SerialLine
from harness.board.processes import python_command, start_child
from harness.board.simulators import Launch
from harness.errors import HarnessError
from harness.firmware.boards import Platform
from harness.firmware.image import Image
from harness.text import as_text

_Process: TypeAlias = "subprocess.Popen[bytes] | forking.Forked"

_LAUNCH_SECONDS = 300  # for a simulator to take our connection; it may first have to compile its engine
_START_SECONDS = 1  # for which a simulator runs after its launch without a rest, unless it has spoken
_QUIET_SECONDS = 0.4  # with no traffic for this long a stand-in rests; the link pings more often while it waits
_REST_SECONDS = 0.2
_WORK_SECONDS = 0.004  # between two rests, so that firmware which prints by itself still moves on


class _Pacer:
    """Pauses a process while nobody talks to it. Firmware polls its UART, which would keep a host's core busy."""

    def __init__(self, process: _Process) -> None:
        self._process = process
        self._needed_until = time.monotonic() + _START_SECONDS
        self._woken = threading.Event()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._pace, daemon=True)
        self._thread.start()

    def wake(self, has_spoken: bool = False) -> None:
        """Let the process run for a while. One that has spoken has started, and needs no more time for that."""
        soon = time.monotonic() + _QUIET_SECONDS
        self._needed_until = soon if has_spoken else max(self._needed_until, soon)
        self._woken.set()

    def close(self) -> None:
        self._closed.set()
        self._woken.set()
        self._thread.join()

    def _pace(self) -> None:
        while not self._closed.is_set():
            self._woken.clear()
            if time.monotonic() >= self._needed_until and not self._closed.is_set():
                self._process.send_signal(signal.SIGSTOP)
                self._woken.wait(_REST_SECONDS)
                self._process.send_signal(signal.SIGCONT)
            needed_for = self._needed_until - time.monotonic()
            self._closed.wait(min(max(needed_for, _WORK_SECONDS), _QUIET_SECONDS))


class StandIn(SerialLine):
    """The line to a simulator that runs one image."""

    is_stand_in = True

    def __init__(self, platform: Platform, image: Image, baud: int) -> None:
        super().__init__(str(platform), baud)
        if os.name != "posix":
            raise HarnessError(f"{platform} needs Linux or macOS; use the emulator or a board")
        self._launch: Launch = resolve_name(str(platform.kind.simulator))(platform, image)
        if self._launch.ticks_per_instruction:
            self.count_instructions(self._launch.ticks_per_instruction)
        self.cycle_source = self._launch.cycle_source or self.cycle_source
        self.modelled = self._launch.modelled
        self.process: _Process | None = None
        self._pacer: _Pacer | None = None
        self._socket: socket.socket | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="mcu-harness-")
        self._log = Path(self._folder.name, "log")
        self.elf = Path(self._folder.name, "image.elf")  # a copy, since a rebuild must not change what a reset loads
        try:
            shutil.copyfile(image.path, self.elf)
            self._start()
        except BaseException:
            StandIn.close(self)
            raise

    def reset(self) -> None:
        self._stop()
        self._start()

    def wake(self) -> None:
        if self._pacer:
            self._pacer.wake()

    def starved_seconds(self) -> float:
        nanoseconds = [0]
        if self.process:
            for statistics in Path(f"/proc/{self.process.pid}/task").glob("*/schedstat"):  # which only Linux has
                with contextlib.suppress(OSError):  # the thread has just ended
                    _, waited, _ = statistics.read_text().split()
                    nanoseconds.append(int(waited))
        return max(nanoseconds) / 1e9

    def read(self, size: int) -> bytes:
        try:
            if not _becomes_readable(self._connection(), READ_SECONDS):
                return b""
            data = self._connection().recv(size)
        except (OSError, ValueError):  # the second comes from a socket that another thread has closed
            data = b""
        if not data:
            raise self._why_it_ended()
        if self._pacer:
            self._pacer.wake(has_spoken=True)
        return data

    def write(self, data: bytes) -> None:
        self.wake()
        try:
            self._connection().sendall(data)
        except OSError:
            raise self._why_it_ended() from None

    def close(self) -> None:
        self._stop()
        self._folder.cleanup()

    def _connection(self) -> socket.socket:
        if self._socket is None:
            raise OSError("the simulator has not been started")
        return self._socket

    def _start(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener, self._log.open("wb") as log:
            self._socket = socket.create_connection(listener.getsockname(), STALLED_SECONDS)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.process = self._start_process(listener, log)
            # The listener is readable for as long as our connection waits for the child to accept it.
            deadline = time.monotonic() + _LAUNCH_SECONDS
            while _becomes_readable(listener, 0) and self.process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.005)
        self._pacer = _Pacer(self.process)

    def _start_process(self, listener: socket.socket, log: IO[bytes]) -> _Process:
        words = [word.replace("{elf}", str(self.elf)) for word in self._launch.command]
        if self._launch.is_module:
            module, *arguments = words
            if forking.IS_AVAILABLE:
                return forking.fork_module(module, arguments, listener, log)
            words = python_command("-c", f"import sys, {module}; {module}.main(sys.argv[1:])", *arguments)
        words = [word.replace("{fd}", str(listener.fileno())) for word in words]
        return start_child(words, pass_fds=[listener.fileno()], stdout=log, stderr=log)

    def _stop(self) -> None:
        if self._pacer:
            self._pacer.close()
        if self.process:
            self.process.send_signal(signal.SIGKILL)
            self.process.wait()
        if self._socket:
            self._socket.close()

    def _why_it_ended(self) -> PortLost:
        """Return the error for a process that has gone. Only QEMU's abort at a lock-up is the firmware's fault."""
        status = None
        if self.process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = self.process.wait(2)
        log = self._log.read_bytes() if self._log.exists() else b""
        said = f":\n{as_text(log[-600:])}".rstrip() if log.strip() else ""
        if b"fatal: Lockup" in log:
            return LockedUp(f"{self.name} has ended{said}")
        if status is None:
            how = "and closed its line"
        elif status < 0:
            how = f"by the signal {signal.Signals(-status).name}"
        else:
            how = f"with status {status}"
        return PortLost(f"the stand-in {self.name} has ended {how}, which says nothing about the firmware{said}")


class BenchStandIn(StandIn):
    """A stand-in in the place of a bench's board. It is locked like one, and its commands are run."""

    def __init__(self, entry: BenchBoard, platform: Platform, image: Image, baud: int) -> None:
        self._entry = entry
        with entry.lock() as locks:
            if entry.flash:  # a new stand-in holds nothing
                entry.run(entry.flash, image.path)
            super().__init__(dataclasses.replace(platform, where=str(entry.port)), image, baud)
            self._locks = locks.pop_all()

    def reset(self) -> None:
        if self._entry.reset:
            self._entry.run(self._entry.reset)
        super().reset()

    def close(self) -> None:
        super().close()
        self._locks.close()


def accept_host(descriptor: str) -> socket.socket:
    """In a simulator's process, return the serial line. `descriptor` is the argument that "{fd}" has become."""
    with socket.socket(fileno=int(descriptor)) as listener:
        line = listener.accept()[0]
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return line


def _becomes_readable(connection: socket.socket, seconds: float) -> bool:
    with selectors.PollSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(seconds))
