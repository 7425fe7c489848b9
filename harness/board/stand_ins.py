"""Simulators that stand in for a board. Each is a child process behind a loopback socket, and is reset by a restart."""

import ctypes
import ctypes.util
import dataclasses
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness.board.port import Port, PortLost
from harness.errors import HarnessError
from harness.firmware.boards import Platform, core_at
from harness.firmware.image import Image
from harness.target import as_text

_PR_SET_PDEATHSIG = 1
_QEMU_ARM = ["qemu-system-arm"], "qemu-system-arm"
_QEMU_RISCV = ["qemu-system-riscv32", "-bios", "none"], "qemu-system-misc"


class StandIn(Port):
    ends_on_lockup = True

    def __init__(self, platform: Platform, image: Image, baud: int) -> None:
        super().__init__(str(platform), baud)
        if os.name != "posix":
            raise HarnessError(f"{platform} needs Linux or macOS; use the emulator or a board")
        self._command = self._choose(platform, image)
        self._process: subprocess.Popen[bytes] | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="mcu-harness-")
        self._elf, self._log = Path(self._folder.name, "image.elf"), Path(self._folder.name, "log")
        shutil.copyfile(image.path, self._elf)  # a rebuild must not change what a restart loads
        self._parent = ThreadPoolExecutor(1)  # Linux ties a child to the thread that started it, so this one must last
        self._port = 0
        self.reset()

    def _choose(self, platform: Platform, image: Image) -> list[str]:
        if image.is_avr != (platform.where == "simavr"):
            raise HarnessError(f"{platform} cannot run {image.path.name}; use simavr for AVR, and only for AVR")
        if platform.where == "simavr":
            if not ctypes.util.find_library("simavr"):
                raise HarnessError("simavr's library is not installed; on Debian, install simavr")
            self.cycle_source = f"counted by simavr for {platform.core}"
            return [sys.executable, "-m", "harness.board.simavr", "{elf}", "{fd}", str(platform.core)]
        if platform.where == "virtual":
            if image.address_of("mcu_port_write") is None or not image.vectors:
                raise HarnessError(f"{image.path.name} has no start-up code and port; build it for a board")
            core = core_at(platform) if platform.core else image.architecture.core()
            image.architecture.check_emulable()
            image.architecture.check_core(core)
            self.cycle_source = f"{core.cycle_source}, on a virtual board"
            self.ticks_per_instruction = None if core.is_modelled else 1
            flash = json.dumps(dataclasses.asdict(core.flash))
            return [sys.executable, "-m", "harness.board.virtual", "{elf}", "{fd}", core.name, flash]
        qemu = platform.folder and platform.folder.qemu
        if not qemu:
            raise HarnessError(
                f"{platform.name} has no QEMU machine; choose a board whose board.toml has a [qemu] table"
            )
        image.architecture.check_core(core_at(platform))
        command, package = _QEMU_RISCV if image.architecture.is_riscv else _QEMU_ARM
        if not shutil.which(command[0]):
            raise HarnessError(f"{command[0]} is not installed; on Debian, install the package {package}")
        self.cycle_source, self.ticks_per_instruction = (
            "unknown, as QEMU counts instructions",
            qemu.ticks_per_instruction,
        )
        command = [*command, "-M", qemu.machine, "-kernel", "{elf}", "-icount", f"shift={qemu.icount_shift}"]
        command += ["-display", "none", "-monitor", "none", "-nic", "none", *["-serial", "null"] * qemu.serial]
        return [*command, "-chardev", "socket,id=link,fd={fd},server=on,wait=on,nodelay=on", "-serial", "chardev:link"]

    def url(self) -> str:
        return f"socket://127.0.0.1:{self._port}"

    def reset(self) -> None:
        self._stop()
        with socket.create_server(("127.0.0.1", 0)) as listener, self._log.open("wb") as log:
            self._port, fd = listener.getsockname()[1], listener.fileno()
            self.open()  # before the child starts, since opening discards what has arrived
            command = [word.replace("{elf}", str(self._elf)).replace("{fd}", str(fd)) for word in self._command]
            options: Any = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "preexec_fn": _ending_with_us()}
            self._process = self._parent.submit(lambda: subprocess.Popen(command, pass_fds=[fd], **options)).result()

    def read(self, size: int) -> bytes:
        try:
            return super().read(size)
        except PortLost:
            raise PortLost(f"{self.name} has ended:\n{as_text(self._log.read_bytes()[-600:])}".strip()) from None

    def close(self) -> None:
        self._stop()
        self._parent.shutdown()
        self._folder.cleanup()

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self.disconnect()


def _ending_with_us() -> Any:
    """QEMU outlives its connection, so on Linux a killed test run would leave it spinning."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
