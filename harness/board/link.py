"""The agent's protocol (docs/protocol.md) over a line that may lose, damage, repeat and delay bytes."""

import enum
import secrets
import struct
import time
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cobs import cobs

from harness.board.port import SerialLine
from harness.board.spans import Span
from harness.errors import HarnessError

VERSION = 2

_REQUEST = struct.Struct("<IBBHIIH")
_REPLY = struct.Struct("<IBBHI")
_ABOUT = struct.Struct("<BBHIIII")  # the data of a hello's reply
_HAS_FPU = 0x80  # in that reply's byte for the size of a word
_CRC_BYTES = 4
_FRAMING_BYTES = 3  # a zero at either end, and the first code of COBS
_HELLO, _EXCHANGE, _RESET = range(3)
_SMALLEST_CHUNK = 16  # bytes of data in one request or reply
_MOST_LOSSES = 40  # in a row
_SLACK_SECONDS = 0.05  # by which a reply may be late before the agent is pinged
_MOST_PAUSE_SECONDS = 0.25  # between two pings

REQUEST_HEADER_BYTES = _REQUEST.size

Write = tuple[int, bytes]  # an address, and the data to put there


class RunStatus(enum.IntEnum):
    """How the agent's last run ended."""

    OK = 0
    NOT_CONNECTED = enum.auto()  # the board has been reset
    FAULT = enum.auto()
    STEP_FAILED = enum.auto()


_NEEDS_RESTART = (RunStatus.NOT_CONNECTED, RunStatus.FAULT)


class Reply(NamedTuple):
    """The agent's answer to one request."""

    sequence: int  # the request's number
    status: int  # a RunStatus
    run: int  # the number of the last run; 0 after a restart
    row: int  # how many rows that run has finished
    detail: int  # by status: the lowest address that a survey found changed, the PC of a fault, or the failed step
    data: bytes  # what was read


class Agent(NamedTuple):
    """What an agent says of itself when it is greeted."""

    has_fpu: bool
    word_bytes: int
    frame_bytes: int  # of the buffer for one request or reply, which lies just before the workspace
    workspace: int  # the address of the memory for jobs
    workspace_bytes: int
    yardstick: int  # points at a function that returns the stack pointer in a known time
    spin: int  # points at a loop of known length, whose argument is its number of passes


class Silent(Exception):
    """The board has stopped answering."""


class Link:
    """Sends requests until they are answered, with as much data in each as the line lets through."""

    def __init__(self, port: SerialLine) -> None:
        self.port = port
        self.longest_wait = 0.0  # for a reply in the last exchange, in seconds, less the line's own time
        self._sequence = secrets.randbits(32)  # so that no reply to an earlier connection is taken for ours
        self._received = bytearray()
        self._run = 0
        self._chunk_bytes = _SMALLEST_CHUNK  # of data in one request or reply; it halves at each loss, and grows back
        self._most_chunk_bytes = _SMALLEST_CHUNK

    def hello(self, seconds: float, reset: bool) -> Agent:
        """Connect, or raise Silent. With `reset`, an agent that has run anything since it started is restarted."""
        deadline = time.monotonic() + seconds
        stale_up_to = self._sequence
        wait = 0.01  # most restarts are quick
        while time.monotonic() < deadline:
            wait = min(2 * wait, 0.1) + self.port.seconds_for(64)
            self._send(_HELLO)
            for reply in self._replies(wait, 0):
                if not self._is_after(reply, stale_up_to) or not reply.data:
                    continue
                agent = self._read_about(reply.data)
                if reset and (reply.run != 0 or reply.status != RunStatus.OK):
                    stale_up_to = self._send(_RESET)
                    break
                self._run = reply.run
                self._most_chunk_bytes = agent.frame_bytes - _REQUEST.size - _CRC_BYTES
                if self._chunk_bytes == _SMALLEST_CHUNK:
                    self._chunk_bytes = self._most_chunk_bytes
                return agent
        self.port.keep_text(self._received)
        self._received.clear()
        raise Silent

    def exchange(
        self, writes: Sequence[Write], rows: int, read: Span, seconds: float, paints: Sequence[int] = ()
    ) -> Reply:
        """Write memory, run the job for `rows` rows, then read memory: in one request if that fits and gets through.

        Of the writes, only the last can be made again after the run. Raise Silent if a reply takes over `seconds`.
        """
        run = 0
        if rows:
            run = self._run = next_run_number(self._run, paints)
        self.longest_wait = 0
        unwritten = deque((address, data) for address, data in writes if data)
        data = b""
        losses = 0
        while True:
            address, whole = unwritten[0] if unwritten else (0, b"")
            part = whole[: self._chunk_bytes]
            ends_writes = len(unwritten) <= 1 and len(part) == len(whole)
            wanted = min(read.size - len(data), self._chunk_bytes) if ends_writes else 0
            due = time.monotonic() + self.port.seconds_for(len(part) + wanted)
            source = Span(read.address + len(data), wanted)
            reply = self._ask(seconds, run if ends_writes else 0, rows, (address, part), source)
            self.longest_wait = max(self.longest_wait, time.monotonic() - due)
            if reply is None:
                self._chunk_bytes = max(max(len(part), wanted) // 2, _SMALLEST_CHUNK)
                losses += 1
                if losses == _MOST_LOSSES:
                    raise HarnessError(f"{losses} frames in a row were lost on {self.port.name}; check the baud rate")
                continue
            self._chunk_bytes = min(self._chunk_bytes + self._chunk_bytes // 16 + 1, self._most_chunk_bytes)
            losses = 0
            if unwritten:
                unwritten.popleft()
            if len(part) < len(whole):
                unwritten.appendleft((address + len(part), whole[len(part) :]))
            data += reply.data
            if not run and reply.status == RunStatus.STEP_FAILED:  # that is the status of an earlier run
                reply = reply._replace(status=RunStatus.OK)
            is_complete = ends_writes and (reply.status != RunStatus.OK or len(data) == read.size)
            if is_complete or reply.status in _NEEDS_RESTART:
                return reply._replace(data=data)

    def _read_about(self, data: bytes) -> Agent:
        if data[0] != VERSION or len(data) != _ABOUT.size:
            raise HarnessError(
                f"the agent on {self.port.name} speaks version {data[0]} and this release {VERSION}. "
                "If your project has its own mcu_agent.c and mcu_agent.h, delete them and get new ones with "
                "`mcu-harness agent FOLDER`. Then build and flash the firmware again"
            )
        _, word, *rest = _ABOUT.unpack(data)
        return Agent(bool(word & _HAS_FPU), word & ~_HAS_FPU, *rest)

    def _ask(self, seconds: float, run: int, rows: int, write: Write, read: Span) -> Reply | None:
        """Send one request, and return its reply, or None if either was lost.

        A busy agent is as silent as a lost request, so we ping it. If a ping is answered first, there was a loss.
        """
        address, data = write
        sequence = self._send(_EXCHANGE, run, rows, address, read.address, read.size, data)
        wait = self.port.seconds_for(len(data) + read.size + 64) + _SLACK_SECONDS
        deadline = time.monotonic() + 2 * wait + seconds
        pause = _SLACK_SECONDS
        starved_at_first_ping: float | None = None
        starved = 0.0  # a stand-in on a busy host gets this time back, or it would seem to hang
        while time.monotonic() < deadline + starved:
            for reply in self._replies(wait, read.size):
                if reply.sequence == sequence:
                    return reply
                if self._is_after(reply, sequence):
                    return reply if reply.status in _NEEDS_RESTART else None
            self._send(_EXCHANGE)
            wait = pause = min(1.2 * pause, _MOST_PAUSE_SECONDS)
            if starved_at_first_ping is None:
                starved_at_first_ping = self.port.starved_seconds()
            starved = max(self.port.starved_seconds() - starved_at_first_ping, starved)
        raise Silent

    def _is_after(self, reply: Reply, sequence: int) -> bool:
        """Whether the reply answers a request that we have sent since the one with this number."""
        return 0 < (reply.sequence - sequence) % 2**32 <= (self._sequence - sequence) % 2**32

    def _send(
        self, kind: int, run: int = 0, rows: int = 0, to: int = 0, source: int = 0, size: int = 0, data: bytes = b""
    ) -> int:
        """Send a request, and return its sequence number."""
        self._sequence = (self._sequence + 1) % 2**32
        body = _REQUEST.pack(self._sequence, kind, run, rows, to, source, size) + data
        self.port.write(b"\0" + cobs.encode(body + zlib.crc32(body).to_bytes(_CRC_BYTES, "little")) + b"\0")
        return self._sequence

    def _replies(self, seconds: float, data_bytes: int) -> Iterator[Reply]:
        """Yield the good replies that arrive in this time. What else arrives is the firmware's own text, or damage."""
        deadline = time.monotonic() + seconds
        bytes_due = _REPLY.size + data_bytes + _CRC_BYTES + _FRAMING_BYTES  # a read of more would wait in vain
        while True:
            while (end := self._received.find(0)) >= 0:
                encoded = bytes(self._received[:end])
                del self._received[: end + 1]
                if reply := _decode(encoded):
                    yield reply
                else:
                    self.port.keep_text(encoded)
            if time.monotonic() > deadline:
                return
            arrived = self.port.read(max(bytes_due, 1))
            self._received += arrived
            bytes_due -= len(arrived)


def next_run_number(last: int, paints: Sequence[int]) -> int:
    """Choose the number of a run, which is also the byte that it paints with: the first of `paints` that will do.

    It must differ from the last, since that is how the agent tells a new run from a request that is sent again.
    """
    return next((paint for paint in paints if paint != last), last % 255 + 1)


def _decode(encoded: bytes) -> Reply | None:
    try:
        whole = cobs.decode(encoded)
    except cobs.DecodeError:
        return None
    body = whole[:-_CRC_BYTES]
    if len(body) < _REPLY.size or zlib.crc32(body) != int.from_bytes(whole[-_CRC_BYTES:], "little"):
        return None
    return Reply._make((*_REPLY.unpack_from(body), body[_REPLY.size :]))
