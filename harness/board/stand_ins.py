"""Simulators that stand in for a board. Each is a child process behind a loopback socket, and is reset by a restart."""

import contextlib
import ctypes
import ctypes.util
import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from harness.board.port import LockedUp, Port, PortLost
from harness.board.simulators import Launch
from harness.errors import HarnessError
from harness.firmware.boards import Platform
from harness.firmware.image import Image
from harness.text import as_text

_PR_SET_PDEATHSIG = 1
_QUIET_SECONDS = 0.4  # with no traffic for this long a stand-in rests; the link pings more often while it waits
_LAUNCH_SECONDS = 300
_START_SECONDS = 1  # that one runs after its launch, unless it has spoken
_REST_SECONDS = 0.2
_WORK_SECONDS = 0.004  # between two rests, so that firmware which prints by itself still moves on


class _Pacer:
    """Pauses a process while nobody talks to it. Firmware polls its UART, which would keep a host's core busy."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self._process = process
        self._needed_until = time.monotonic() + _START_SECONDS
        self._woken = threading.Event()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._pace, daemon=True)
        self._thread.start()

    def wake(self, has_started: bool = False) -> None:
        soon = time.monotonic() + _QUIET_SECONDS
        self._needed_until = soon if has_started else max(self._needed_until, soon)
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
            self._closed.wait(min(max(self._needed_until - time.monotonic(), _WORK_SECONDS), _QUIET_SECONDS))


class StandIn(Port):
    """A simulator that runs one image."""

    is_stand_in = True

    def __init__(self, platform: Platform, image: Image, baud: int) -> None:
        super().__init__(str(platform), baud)
        if os.name != "posix":
            raise HarnessError(f"{platform} needs Linux or macOS; use the emulator or a board")
        launch: Launch = resolve_name(str(platform.kind.simulator))(platform, image)
        self._command = launch.command
        self.modelled = launch.modelled
        if launch.ticks_per_instruction:
            self.count_instructions(launch.ticks_per_instruction)
        self.cycle_source = launch.cycle_source or self.cycle_source
        self._process: subprocess.Popen[bytes] | None = None
        self._pacer: _Pacer | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="mcu-harness-")
        self._elf = Path(self._folder.name, "image.elf")
        self._log = Path(self._folder.name, "log")
        shutil.copyfile(image.path, self._elf)  # a rebuild must not change what a restart loads
        self._parent = ThreadPoolExecutor(1)  # Linux ties a child to the thread that started it, so this one must last
        self._port = 0
        try:
            self.reset()
        except BaseException:
            StandIn.close(self)
            raise

    def url(self) -> str:
        return f"socket://127.0.0.1:{self._port}"

    def reset(self) -> None:
        self._stop()
        with socket.create_server(("127.0.0.1", 0)) as listener, self._log.open("wb") as log:
            self._port = listener.getsockname()[1]
            fd = listener.fileno()
            self.open()  # before the child starts, since opening discards what has arrived
            command = [word.replace("{elf}", str(self._elf)).replace("{fd}", str(fd)) for word in self._command]
            options: Any = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "preexec_fn": ending_with_us()}
            self._process = self._parent.submit(lambda: subprocess.Popen(command, pass_fds=[fd], **options)).result()
            # Our connection waits at the listener until the child has started, which may mean compiling its engine.
            deadline = time.monotonic() + _LAUNCH_SECONDS
            with selectors.DefaultSelector() as waiting:
                waiting.register(listener, selectors.EVENT_READ)
                while waiting.select(0) and self._process.poll() is None and time.monotonic() < deadline:
                    time.sleep(0.01)
        self._pacer = _Pacer(self._process)

    def wake(self) -> None:
        if self._pacer:
            self._pacer.wake()

    def read(self, size: int) -> bytes:
        try:
            data = super().read(size)
        except PortLost:
            raise self._ending() from None
        if data and self._pacer:
            self._pacer.wake(has_started=True)
        return data

    def write(self, data: bytes) -> None:
        self.wake()
        try:
            super().write(data)
        except PortLost:
            raise self._ending() from None

    def _ending(self) -> PortLost:
        """Why the process has gone. QEMU aborts when the core locks up, and any other end is no fault of firmware."""
        status = None
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = self._process.wait(2)
        log = self._log.read_bytes() if self._log.exists() else b""
        said = f":\n{as_text(log[-600:])}".rstrip() if log.strip() else ""
        if b"fatal: Lockup" in log:
            return LockedUp(f"{self.name} has ended{said}")
        how = "and closed its line" if status is None else f"with status {status}"
        if status is not None and status < 0:
            how = f"by the signal {signal.Signals(-status).name}"
        return PortLost(f"the stand-in {self.name} has ended {how}, which says nothing about the firmware{said}")

    def close(self) -> None:
        self._stop()
        self._parent.shutdown()
        self._folder.cleanup()

    def _stop(self) -> None:
        if self._pacer:
            self._pacer.close()
        if self._process:
            self._process.kill()
            self._process.wait()
        self.disconnect()


def ending_with_us() -> Any:
    """QEMU outlives its connection, so on Linux a killed test run would leave it spinning."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
