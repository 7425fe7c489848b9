"""What the host asks of the agent's loop on a board, whether over a serial line or through a probe."""

import zlib
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from harness.board.link import Agent, Reply
from harness.board.port import LATENCY_SECONDS, Port
from harness.board.spans import Span, in_pieces
from harness.board.state import BoardRam
from harness.board.workspace import AgentStep, StepKind, Workspace
from harness.calling.values import Array
from harness.firmware.image import Image

_PIECE_BYTES = 1 << 14  # per checksum of flash, so that its size fits an AVR's word
_SLOWEST_HZ = 1e6  # assumed of a board whose clock is unknown, until it has been seen to be faster
MARGIN = 3  # on the time that planned work may take, for slow flash, interrupts and an agent built at -O0
# Cycles that the agent takes for a step and for each of its bytes, by its bytes in a word. They are rounded up.
_STEP_CYCLES = {2: 400, 4: 120}
_BYTE_CYCLES = {
    2: dict.fromkeys(StepKind, 20)
    | {StepKind.SCATTER: 60, StepKind.SUM: 40, StepKind.WATCH: 40, StepKind.SUM_FLASH: 220},
    4: dict.fromkeys(StepKind, 3) | {StepKind.GATHER: 12, StepKind.SCATTER: 24, StepKind.SUM_FLASH: 40},
}


class Crashed(Exception):
    """A run ended badly. With no reply, `cause` says how."""

    def __init__(self, reply: Reply | None, cause: str = "", hung: bool = False) -> None:
        self.reply = reply
        self.cause = cause
        self.hung = hung
        # Only a probe can tell these.
        self.row: int | None = None
        self.site: int | None = None
        self.callers: Sequence[int] = ()


class Session(BoardRam):
    """Single runs of a job. A subclass brings the board to its start, and carries the bytes."""

    def __init__(self, port: Port, image: Image, timeout: float, clock_hz: float | None) -> None:
        self.port = port
        self.timeout = timeout
        self.clock_hz = clock_hz or _SLOWEST_HZ  # the core runs at least this fast
        self.last_seconds = 0.0  # that the last run took, less its bytes' time on the line
        self.agent: Agent
        self.space: Workspace
        self.loaded: object = None  # whoever has put a job into the workspace notes it here; any other job clears it
        self._image = image
        self._knows_clock = clock_hz is not None

    @abstractmethod
    def restart(self) -> None:
        """Return the firmware to its state after start-up."""

    @abstractmethod
    def run(
        self,
        writes: Sequence[tuple[int, bytes]],
        rows: int,
        read: Span = (0, 0),
        cycles: float = 0,
        paint: Sequence[int] = (),
    ) -> Reply:
        """Write, run the job, and read. The board gets time for `cycles` of known work on top of the timeout."""

    def take(self, steps: Sequence[AgentStep], read: Span = (0, 0), writes: Sequence[tuple[int, bytes]] = ()) -> Reply:
        """Take some steps once. This overwrites the job."""
        self.loaded = None
        return self.run([*writes, self.space.pack(steps)], 1, read, self.cycles_for(steps))

    def call(self, function: int, argument: int = 0, rows: int = 1, cycles: float = 0) -> tuple[Array, int]:
        """Call a function of one 32-bit number. Gives the ticks of each row, and the pointer that the last returned."""
        space = self.space
        size = 4 + space.word
        at = space.end_of(4)
        each = [
            AgentStep(StepKind.CALL),
            AgentStep(StepKind.SCATTER, at, space.ticks, 4, size),
            AgentStep(StepKind.SCATTER, at + 4, space.result(space.first_result), space.word, size),
        ]
        arguments = bytearray(space.header - space.before)
        offset = space.slot(space.first_argument) - space.before
        arguments[offset : offset + 4] = argument.to_bytes(4, "little")
        self.loaded = None
        job = space.pack(each, [AgentStep(StepKind.PAINT, at, 0, rows * size, size)], function, bytes(arguments))
        reply = self.run([job], rows, (at, rows * size), cycles)
        records = np.frombuffer(reply.data, [("ticks", "<u4"), ("value", f"<u{space.word}")])[: reply.row]
        return records["ticks"].astype(np.int64), int(records["value"][-1])

    def read(self, address: int, size: int) -> bytes:
        return self.run([], 0, (address, size)).data

    def sums(self, spans: Sequence[Span], kind: StepKind = StepKind.SUM) -> list[int]:
        """This overwrites the job."""
        space = self.space
        found: list[int] = []
        most = (space.end - space.steps) // (5 * space.word + 4)
        for first in range(0, len(spans), most):
            part = spans[first : first + most]
            at = space.end_of(len(part))
            high = kind is StepKind.SUM_FLASH and space.word == 2
            steps = [
                AgentStep(kind, at + 4 * i, start, size, (start >> 16) * high) for i, (start, size) in enumerate(part)
            ]
            found += np.frombuffer(self.take(steps, (at, 4 * len(part))).data, "<u4").tolist()
        return found

    def first_change(self, span: Span, byte: int) -> int | None:
        """The first address in a painted span that no longer holds `byte`. This overwrites the job."""
        address = self.take([AgentStep(StepKind.SURVEY, span[0], byte * 0x01010101, span[1])]).detail
        return address if address < sum(span) else None

    def cycles_for(self, steps: Sequence[AgentStep]) -> int:
        """At most what the agent takes for these steps, but for the function that it calls."""
        return sum(_STEP_CYCLES[self.space.word] + _BYTE_CYCLES[self.space.word][s.kind] * s.size for s in steps)

    def saw(self, cycles: int) -> None:
        """Learn how fast an unknown clock is at least, from the cycles that the last run counted."""
        if not self._knows_clock:
            self.clock_hz = max(self.clock_hz, cycles / (self.last_seconds + LATENCY_SECONDS))

    def holds_image(self) -> bool:
        """Whether the board's own checksums of its flash are those of the image. This overwrites the job."""
        pieces = [
            (section.load_address + start, section.data[start : start + size])
            for section in self._image.sections
            for start, size in in_pieces((0, len(section.data)), _PIECE_BYTES)
        ]
        return self.sums([(a, len(d)) for a, d in pieces], StepKind.SUM_FLASH) == [zlib.crc32(d) for _, d in pieces]
