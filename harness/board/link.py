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

from harness.board.port import Port
from harness.board.spans import Span
from harness.errors import HarnessError

VERSION = 2

_REQUEST = struct.Struct("<IBBHIIH")
_REPLY = struct.Struct("<IBBHI")
_ABOUT = struct.Struct("<BBHIIII")
_HELLO, _EXCHANGE, _RESET = range(3)
_SMALLEST_CHUNK = 16
_MOST_LOSSES = 40
_SLACK_SECONDS = 0.05


class RunStatus(enum.IntEnum):
    """How the agent's last run ended."""

    OK = 0
    NOT_CONNECTED = enum.auto()  # the board has been reset
    FAULT = enum.auto()
    STEP_FAILED = enum.auto()


class Reply(NamedTuple):
    """A frame from the agent."""

    sequence: int
    status: int
    run: int
    row: int
    detail: int
    data: bytes


class Agent(NamedTuple):
    """What an agent says of itself when it is greeted."""

    has_fpu: bool
    word_bytes: int
    frame_bytes: int
    workspace: int
    workspace_bytes: int
    yardstick: int  # this and the next are pointers to functions
    spin: int


class Silent(Exception):
    """The board has stopped answering."""


class Link:
    """Sends requests until they are answered, in frames as large as the line lets through."""

    def __init__(self, port: Port) -> None:
        self.port = port
        self._sequence = secrets.randbits(32)  # so that no reply to an earlier connection is taken for ours
        self._received = bytearray()
        self._run = 0
        self.longest_wait = 0.0  # for a reply in the last exchange, in seconds, less the line's own time
        self._most = self._chunk = _SMALLEST_CHUNK

    def hello(self, seconds: float, reset: bool) -> Agent:
        """Connect. With `reset`, only to an agent that has run nothing since it started."""
        deadline = time.monotonic() + seconds
        first = self._sequence
        wait = 0.01  # most restarts are quick
        while time.monotonic() < deadline:
            wait = min(2 * wait, 0.1) + self.port.seconds_for(64)
            self._send(_HELLO)
            for reply in self._replies(wait, 0):
                if not self._is_after(reply, first) or not reply.data:
                    continue
                if reply.data[0] != VERSION or len(reply.data) != _ABOUT.size:
                    raise HarnessError(
                        f"the agent on {self.port.name} speaks version {reply.data[0]} and this release {VERSION}. "
                        "If your project has its own mcu_agent.c and mcu_agent.h, delete them and get new ones with "
                        "`mcu-harness agent FOLDER`. Then build and flash the firmware again"
                    )
                _, word, *rest = _ABOUT.unpack(reply.data)
                agent = Agent(word > 127, word % 128, *rest)
                if not reset or (reply.run == 0 and reply.status == RunStatus.OK):
                    self._run = reply.run
                    self._most = agent.frame_bytes - _REQUEST.size - 4
                    self._chunk = self._most if self._chunk == _SMALLEST_CHUNK else self._chunk
                    return agent
                first = self._send(_RESET)
                break
        self.port.keep_text(self._received)
        self._received.clear()
        raise Silent

    def exchange(
        self, writes: Sequence[tuple[int, bytes]], rows: int, read: Span, seconds: float, numbers: Sequence[int] = ()
    ) -> Reply:
        """Write memory, run the job for `rows` rows, then read memory: in one frame if that fits and gets through.

        Of the writes, only the last can be made again after the run. The run's number is also its paint; it is the
        first of `numbers` that the last run did not have.
        """
        run = 0
        if rows:
            self._run = run = next((n for n in numbers if n != self._run), self._run % 255 + 1)
        self.longest_wait = 0
        pending = deque(write for write in writes if write[1])
        start, size = read
        data = b""
        losses = 0
        while True:
            address, whole = pending[0] if pending else (0, b"")
            part = whole[: self._chunk]
            last = len(pending) <= 1 and len(part) == len(whole)
            wanted = min(size - len(data), self._chunk) if last else 0
            answered_by = time.monotonic() + self.port.seconds_for(len(part) + wanted)
            reply = self._ask(seconds, run * last, rows, address, start + len(data), wanted, part)
            self.longest_wait = max(self.longest_wait, time.monotonic() - answered_by)
            if reply is None:
                self._chunk = max(max(len(part), wanted) // 2, _SMALLEST_CHUNK)
                losses += 1
                if losses == _MOST_LOSSES:
                    raise HarnessError(f"{losses} frames in a row were lost on {self.port.name}; check the baud rate")
                continue
            self._chunk = min(self._chunk + self._chunk // 16 + 1, self._most)
            losses = 0
            if pending:
                pending.popleft()
            if len(part) < len(whole):
                pending.appendleft((address + len(part), whole[len(part) :]))
            data += reply.data
            if not run and reply.status == RunStatus.STEP_FAILED:  # that is the last run's
                reply = reply._replace(status=RunStatus.OK)
            failed = reply.status in (RunStatus.NOT_CONNECTED, RunStatus.FAULT) or (
                last and reply.status != RunStatus.OK
            )
            if failed or (last and len(data) == size):
                return reply._replace(data=data)

    def _ask(self, seconds: float, run: int, rows: int, to: int, source: int, wanted: int, data: bytes) -> Reply | None:
        """None if the request or its reply was lost.

        A busy agent is as silent as a lost frame, so we ping it. If a ping is answered first, there was a loss.
        """
        sequence = self._send(_EXCHANGE, run, rows, to, source, wanted, data)
        wait = self.port.seconds_for(len(data) + wanted + 64) + _SLACK_SECONDS
        deadline = time.monotonic() + 2 * wait + seconds
        pause = _SLACK_SECONDS
        while time.monotonic() < deadline:
            for reply in self._replies(wait, wanted):
                if reply.sequence == sequence:
                    return reply
                if self._is_after(reply, sequence):
                    return reply if reply.status in (RunStatus.NOT_CONNECTED, RunStatus.FAULT) else None
            self._send(_EXCHANGE)
            wait = pause = min(1.2 * pause, 0.25)
        raise Silent

    def _is_after(self, reply: Reply, sequence: int) -> bool:
        return 0 < (reply.sequence - sequence) % 2**32 <= (self._sequence - sequence) % 2**32

    def _send(
        self, kind: int, run: int = 0, rows: int = 0, to: int = 0, source: int = 0, size: int = 0, data: bytes = b""
    ) -> int:
        self._sequence = (self._sequence + 1) % 2**32
        body = _REQUEST.pack(self._sequence, kind, run, rows, to, source, size) + data
        self.port.write(b"\0" + cobs.encode(body + zlib.crc32(body).to_bytes(4, "little")) + b"\0")
        return self._sequence

    def _replies(self, seconds: float, wanted: int) -> Iterator[Reply]:
        """The good frames that arrive in this time. What else arrives is the firmware's own text, or damage."""
        deadline = time.monotonic() + seconds
        due = _REPLY.size + wanted + 7
        while True:
            while (end := self._received.find(0)) >= 0:
                frame = bytes(self._received[:end])
                del self._received[: end + 1]
                if reply := _decode(frame):
                    yield reply
                else:
                    self.port.keep_text(frame)
            if time.monotonic() > deadline:
                return
            arrived = self.port.read(max(due, 1))
            self._received += arrived
            due -= len(arrived)


def _decode(frame: bytes) -> Reply | None:
    try:
        body = cobs.decode(frame)
    except cobs.DecodeError:
        return None
    if len(body) < _REPLY.size + 4 or zlib.crc32(body[:-4]) != int.from_bytes(body[-4:], "little"):
        return None
    return Reply._make((*_REPLY.unpack_from(body), body[_REPLY.size : -4]))
