"""What the host asks of the agent's loop on a board, whether over a serial line or through a probe."""

import zlib
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from harness.board.link import Agent, Reply, Write
from harness.board.port import LATENCY_SECONDS, Port
from harness.board.spans import EMPTY, Span, in_pieces
from harness.board.state import BoardRam
from harness.board.workspace import SUM_BYTES, TICKS_BYTES, AgentStep, StepKind, Workspace, repeated
from harness.calling.values import Array
from harness.firmware.image import Image

_MARGIN = 3  # on the time that planned work may take, for slow flash, interrupts and an agent built at -O0
_PIECE_BYTES = 1 << 14  # per checksum of flash, so that its size fits an AVR's word
_SLOWEST_HZ = 1e6  # assumed of a board whose clock is unknown, until it has been seen to be faster
# Cycles that the agent takes for a step and for each of its bytes, by its bytes in a word. They are rounded up.
_STEP_CYCLES = {2: 400, 4: 120}
_BYTE_CYCLES = {
    2: dict.fromkeys(StepKind, 20)
    | {StepKind.SCATTER: 60, StepKind.SUM: 40, StepKind.WATCH: 40, StepKind.SUM_FLASH: 220},
    4: dict.fromkeys(StepKind, 3) | {StepKind.GATHER: 12, StepKind.SCATTER: 24, StepKind.SUM_FLASH: 40},
}


class Crashed(Exception):
    """A run ended badly. Either the agent's `reply` says how, or `cause` does."""

    def __init__(self, reply: Reply | None, cause: str = "", hung: bool = False) -> None:
        self.reply = reply
        self.cause = cause
        self.hung = hung
        # Only a probe can tell these without a reply.
        self.row: int | None = None
        self.site: int | None = None  # the address of the instruction
        self.callers: Sequence[int] = ()

    def __str__(self) -> str:
        return self.cause or "it faulted or was reset"


class TimedCalls(NamedTuple):
    """What repeated calls of one function gave."""

    ticks: Array  # of each call, by the port's counter
    returned: int  # the pointer that the last call returned
    register_rises: Array  # by how much the watched register rose around each call; empty if none was watched


class Session(BoardRam):
    """Runs one job at a time on a board. A subclass brings the board to its start, and carries the bytes.

    The workspace holds a single job, and each method here that makes one of its own overwrites it.
    """

    agent: Agent
    workspace: Workspace

    def __init__(self, port: Port, image: Image, timeout: float, clock_hz: float | None) -> None:
        self.port = port
        self.image = image
        self.timeout = timeout  # in seconds, for one call
        self.clock_hz = clock_hz or _SLOWEST_HZ  # the core runs at least this fast
        self.last_seconds = 0.0  # that the last run took, less its bytes' time on the line
        self.loaded: object = None  # whoever has put a job into the workspace notes it here; any other job clears it
        self._knows_clock = clock_hz is not None

    @abstractmethod
    def restart(self) -> None:
        """Return the firmware to its state after start-up."""

    @abstractmethod
    def run(
        self, writes: Sequence[Write], rows: int, read: Span = EMPTY, cycles: float = 0, paints: Sequence[int] = ()
    ) -> Reply:
        """Write memory, run the loaded job for `rows` rows, and read memory. Raise Crashed if the run ends badly.

        The board gets time for `cycles` of known work on top of the timeout. `paints` are bytes to paint with, best
        first.
        """

    def take(self, steps: Sequence[AgentStep], read: Span = EMPTY, writes: Sequence[Write] = ()) -> Reply:
        """Take some steps once, as a job of their own."""
        self.loaded = None
        return self.run([*writes, self.workspace.pack(steps)], 1, read, self.cycles_for(steps))

    def call(
        self, function: int, argument: int = 0, rows: int = 1, cycles: float = 0, register: int | None = None
    ) -> TimedCalls:
        """Call a function pointer `rows` times with one 32-bit number. `register` is the address of one to watch."""
        workspace = self.workspace
        traits = self.image.traits
        readings = 0 if register is None else 2
        record = np.dtype([("ticks", "<u4"), ("value", f"<u{workspace.word_bytes}"), ("readings", "<u4", (readings,))])
        sums = workspace.end_of(7)  # which is the most steps that this job has
        records = Span(sums + 2 * SUM_BYTES, rows * record.itemsize)
        steps = [AgentStep(StepKind.CALL)]
        sent = [
            Span(workspace.ticks, TICKS_BYTES),
            Span(workspace.result_at(traits.first_result), workspace.word_bytes),
        ]
        if register is not None:
            steps = [_reading(register, sums), *steps, _reading(register, sums + SUM_BYTES)]
            sent.append(Span(sums, 2 * SUM_BYTES))
        steps += scattering(sent, records.address)
        paint = AgentStep(StepKind.PAINT, records.address, 0, records.size, record.itemsize)

        registers = bytearray(workspace.header - workspace.before)
        offset = workspace.argument_at(traits.first_argument) - workspace.before
        registers[offset : offset + 4] = argument.to_bytes(4, "little")
        self.loaded = None
        reply = self.run([workspace.pack(steps, [paint], function, bytes(registers))], rows, records, cycles)
        found = np.frombuffer(reply.data, record)[: reply.row]
        rises = np.diff(_words_with_sums(found["readings"])).ravel()
        return TimedCalls(found["ticks"].astype(np.int64), int(found["value"][-1]), rises.astype(np.int64))

    def read(self, address: int, size: int) -> bytes:
        return self.run([], 0, Span(address, size)).data

    def read_register(self, address: int) -> int:
        """Read a register of a 32-bit chip in one access, whereas `read` goes a byte at a time."""
        return int(_words_with_sums(np.array(self.sums([Span(address, 4)]), np.uint32))[0])

    def write_register(self, address: int, value: int) -> None:
        """Write a register of a 32-bit chip in one access."""
        self.take([AgentStep(StepKind.FILL, address, value, 4)])

    def sums(self, spans: Sequence[Span], kind: StepKind = StepKind.SUM) -> list[int]:
        workspace = self.workspace
        per_job = (workspace.end - workspace.steps) // (workspace.step_bytes + SUM_BYTES)
        # An AVR's word holds only the low half of an address in flash, and the stride takes the rest.
        splits_address = kind is StepKind.SUM_FLASH and workspace.word_bytes == 2
        found: list[int] = []
        for first in range(0, len(spans), per_job):
            part = spans[first : first + per_job]
            results = Span(workspace.end_of(len(part)), SUM_BYTES * len(part))
            steps = [
                AgentStep(kind, results.address + SUM_BYTES * n, address, size, address >> 16 if splits_address else 0)
                for n, (address, size) in enumerate(part)
            ]
            found += np.frombuffer(self.take(steps, results).data, "<u4").tolist()
        return found

    def first_change(self, span: Span, paint: int) -> int | None:
        """Return the first address in a painted span that no longer holds the paint."""
        address = self.take([AgentStep(StepKind.SURVEY, span.address, repeated(paint), span.size)]).detail
        return address if address < span.end else None

    def holds_image(self) -> bool:
        """Whether the board's own checksums of its flash are those of the image."""
        spans = []
        expected = []
        for section in self.image.sections:
            for piece in in_pieces(Span(0, len(section.data)), _PIECE_BYTES):
                spans.append(Span(section.load_address + piece.address, piece.size))
                expected.append(zlib.crc32(section.data[piece.address : piece.end]))
        return self.sums(spans, StepKind.SUM_FLASH) == expected

    def cycles_for(self, steps: Sequence[AgentStep]) -> int:
        """Return at most what the agent takes for these steps, but for the function that it calls."""
        word_bytes = self.workspace.word_bytes
        return sum(_STEP_CYCLES[word_bytes] + _BYTE_CYCLES[word_bytes][step.kind] * step.size for step in steps)

    def seconds_for(self, cycles: float) -> float:
        """Return the time to allow for planned work."""
        return _MARGIN * cycles / self.clock_hz

    def learn_clock(self, cycles: int) -> None:
        """Learn how fast an unknown clock is at least, from the cycles that the last run counted."""
        if not self._knows_clock:
            self.clock_hz = max(self.clock_hz, cycles / (self.last_seconds + LATENCY_SECONDS))


def scattering(spans: Sequence[Span], first_record: int) -> list[AgentStep]:
    """Return the steps that copy some spans into one record for each row. The records follow each other."""
    record_bytes = sum(span.size for span in spans)
    steps = []
    to = first_record
    for span in spans:
        steps.append(AgentStep(StepKind.SCATTER, to, span.address, span.size, record_bytes))
        to += span.size
    return steps


def _reading(register: int, to: int) -> AgentStep:
    """Return the step that reads a register. Only a checksum loads a whole word at once and keeps all of it."""
    return AgentStep(StepKind.SUM, to, register, 4)


def _words_with_sums(sums: Array) -> Array:
    """Return the words that have these checksums, by undoing the one round of `mcu_sum` in mcu_agent.c."""
    mixed = sums
    for shift in range(6, 32, 6):  # sum ^= sum >> 6
        mixed = mixed ^ sums >> shift
    return mixed * np.uint32(pow(1 + (1 << 10), -1, 1 << 32))  # sum += sum << 10
