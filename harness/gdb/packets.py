"""The packets of GDB's remote protocol, and the terms that both of its ends use.

Source: "Debugging with GDB", appendix E. A packet is `$BODY#CHECKSUM`, and is acknowledged by `+` or refused by `-`
until both ends agree to leave that out. The byte 3 between packets asks a running core to halt.
"""

import enum
import re
import select
import socket
import time
from typing import NamedTuple

_INTERRUPT = b"\x03"
_PACKET = re.compile(rb"([$%])([^$#]*)#(..)", re.DOTALL)
_ESCAPE = re.compile(rb"\}(.)", re.DOTALL)
_ESCAPE_BIT = 0x20  # is flipped in the byte after a `}`
_RUN = re.compile(rb"\*(.)", re.DOTALL)  # repeats the byte before it
_RUN_BIAS = 29  # is added to the number of repeats, to make it printable
_MOST_BYTES = 1 << 20  # of one packet
_MOST_RESENDS = 8


class Disconnected(Exception):
    """The other end has gone, or does not speak the protocol."""


class Refused(Exception):
    """A request was understood, and cannot be carried out."""


class PointKind(enum.IntEnum):
    """What makes a core halt at an address. The values are those of the `Z` packet."""

    SOFTWARE = 0  # a breakpoint that a probe patches into RAM
    HARDWARE = 1  # a breakpoint in one of the core's few comparators
    WRITE = 2
    READ = 3
    ACCESS = 4


class StopPoint(NamedTuple):
    """A breakpoint or a watchpoint."""

    kind: PointKind
    address: int
    size: int  # in bytes: of the watched data, or of the instruction

    @property
    def watches_data(self) -> bool:
        return self.kind >= PointKind.WRITE


class Channel:
    """One end of a connection. The bodies that it takes and gives are free of escapes and of run-length codes."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.acknowledges = True  # until both ends agree to stop
        self._socket = connection
        self._received = b""
        self._last_sent = b""
        self._resends = 0
        self._was_interrupted = False

    def send(self, body: bytes) -> None:
        escaped = re.sub(rb"[$#}*]", lambda found: bytes([ord("}"), found[0][0] ^ _ESCAPE_BIT]), body)
        self._last_sent = b"$%s#%02x" % (escaped, sum(escaped) % 256)
        self._resends = 0
        self._write(self._last_sent)

    def receive(self, seconds: float | None = None, expands_runs: bool = False) -> bytes | None:
        """Return the next packet's body, or None if none comes in time. Only a server's packets have runs to expand."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while True:
            self._take_signals()
            if found := _PACKET.search(self._received):
                self._received = self._received[found.end() :]
                lead, body, checksum = found.groups()
                is_notification = lead == b"%"  # with which OpenOCD keeps a connection alive
                if not is_notification and self._accept(body, checksum):
                    self._was_interrupted = False
                    return _decoded(body, expands_runs)
            elif len(self._received) > _MOST_BYTES:
                raise Disconnected(f"a packet was longer than {_MOST_BYTES:,} bytes")
            elif deadline is not None and time.monotonic() > deadline:
                return None
            else:  # an endless wait would hide Ctrl-C on Windows
                self._read(0.5 if deadline is None else deadline - time.monotonic())

    def greet(self) -> None:
        """Send the acknowledgement with which a client starts. OpenOCD waits for it."""
        self._write(b"+")

    def interrupt(self) -> None:
        """Ask the other end to halt its running core."""
        self._write(_INTERRUPT)

    def is_interrupted(self) -> bool:
        """Whether the other end has asked for a halt since its last packet. This does not wait."""
        self._read(0)
        self._take_signals()
        return self._was_interrupted

    def close(self) -> None:
        self._socket.close()

    def _accept(self, body: bytes, checksum: bytes) -> bool:
        """Acknowledge a packet or ask for it again, and return whether it is whole."""
        is_whole = checksum.lower() == b"%02x" % (sum(body) % 256)
        if self.acknowledges:
            self._write(b"+" if is_whole else b"-")
        elif not is_whole:
            raise Disconnected("a packet arrived damaged")
        return is_whole

    def _take_signals(self) -> None:
        """Act on the single bytes that came before the next packet: an interrupt, or a request to send again."""
        start = re.search(rb"[$%]|\Z", self._received)
        assert start is not None
        signals = self._received[: start.start()]
        self._received = self._received[start.start() :]
        self._was_interrupted |= _INTERRUPT in signals
        if b"-" in signals and self.acknowledges:
            self._resends += 1
            if self._resends > _MOST_RESENDS:
                raise Disconnected(f"a packet was refused {self._resends} times")
            self._write(self._last_sent)

    def _read(self, seconds: float) -> None:
        try:
            if not select.select([self._socket], [], [], max(seconds, 0))[0]:
                return
            data = self._socket.recv(1 << 16)
        except OSError as error:
            raise Disconnected(str(error)) from None
        if not data:
            raise Disconnected("the other end closed the connection")
        self._received += data

    def _write(self, data: bytes) -> None:
        try:
            self._socket.sendall(data)
        except OSError as error:
            raise Disconnected(str(error)) from None


def _decoded(raw: bytes, expands_runs: bool) -> bytes:
    if expands_runs:
        first, *rest = _RUN.split(raw)
        expanded = bytearray(first)
        for count, following in zip(rest[::2], rest[1::2], strict=True):
            expanded += expanded[-1:] * (count[0] - _RUN_BIAS) + following
        raw = bytes(expanded)
    return _ESCAPE.sub(lambda found: bytes([found[1][0] ^ _ESCAPE_BIT]), raw)
