"""The serial line of a physical board, through pyserial."""

import contextlib
import socket
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import serial

from harness.board.bench import BenchBoard
from harness.board.port import READ_SECONDS, RETURN_SECONDS, STALLED_SECONDS, PortLost, SerialLine
from harness.errors import HarnessError

_BREAK_SECONDS = 0.05


class Attached(SerialLine):
    """The line to one board, which is locked against other processes until it is closed or its owner dies."""

    def __init__(self, entry: BenchBoard, baud: int) -> None:
        super().__init__(entry.name, baud)
        self._entry = entry
        self._serial: Any = None  # pyserial's port; None while it is closed
        self._locks = entry.lock()
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def read(self, size: int) -> bytes:
        with self._reporting_loss("lost"):
            return bytes(self._open_port().read(size))

    def write(self, data: bytes) -> None:
        with self._reporting_loss("lost"):
            self._open_port().write(data)

    def reset(self) -> None:
        if self._entry.reset:  # the port stays open if it can, so that what the board prints as it starts is heard
            self._entry.run(self._entry.reset)
            return
        self.reopen()  # an Arduino resets when its port opens
        with contextlib.suppress(Exception):  # not every port can send a break
            self._serial.send_break(_BREAK_SECONDS)  # DAPLink, as on the micro:bit, resets at a break

    def reopen(self, seconds: float = RETURN_SECONDS) -> bool:
        self._disconnect()
        deadline = time.monotonic() + seconds
        while True:
            try:
                self._open()
                return True
            except PortLost:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.1)

    def is_stale(self) -> bool:
        return bool(self._entry.reset)  # without that command, the reset has just opened the port

    def flash(self, elf: Path) -> bool:
        if not self._entry.flash:
            return False
        self._disconnect()  # a bootloader needs the port
        self._entry.run(self._entry.flash, elf)
        return self.reopen()

    def close(self) -> None:
        self._disconnect()
        self._locks.close()

    def _open(self) -> None:
        with self._reporting_loss("cannot open"), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            url = self._entry.url()
            # The timeouts are set once: a change reconfigures the port, which loses bytes on some systems.
            write_timeout = None if url.startswith("rfc2217:") else STALLED_SECONDS
            self._serial = serial.serial_for_url(
                url, self.baud, timeout=READ_SECONDS, write_timeout=write_timeout, exclusive=True
            )
        self.opened_at = time.monotonic()
        if tcp := self._tcp_socket():  # pyserial leaves Nagle's delay on for socket://
            tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _open_port(self) -> Any:
        port = self._serial  # read once, since a console's reader may close it from another thread
        if port is None:
            raise OSError("its port has not come back")
        return port

    def _tcp_socket(self) -> socket.socket | None:
        """Return the socket behind a port on the network. pyserial has no public name for it."""
        return getattr(self._serial, "_socket", None)

    def _disconnect(self) -> None:
        if self._serial is None:
            return
        tcp = self._tcp_socket()
        with contextlib.suppress(Exception):  # the device may be gone
            self._serial.close()
        if tcp:  # pyserial leaks it if the other end has closed
            with contextlib.suppress(OSError):
                tcp.close()
        self._serial = None

    @contextlib.contextmanager
    def _reporting_loss(self, verb: str) -> Iterator[None]:
        """Raise PortLost for pyserial's SerialException, OSError, ValueError or termios.error, which vary by system."""
        try:
            yield
        except HarnessError:
            raise
        except Exception as error:
            raise PortLost(
                f"{verb} {self.name}: {error}; check that the board is plugged in and that no other program has it open"
            ) from None
