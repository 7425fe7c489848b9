"""A connection to the agent on a board: proof of its image, calibration, resets and single runs of a job."""

import contextlib
import zlib
from collections.abc import Sequence

import numpy as np

from harness.board.bench import BenchBoard, claim
from harness.board.job import Kind, Span, Step, Workspace
from harness.board.link import Agent, Link, Reply, Silent, Status
from harness.board.port import Port, PortLost
from harness.calling.values import Array
from harness.errors import HarnessError
from harness.firmware.boards import platform_named
from harness.firmware.image import AVR_RAM, Image
from harness.target import as_text

_PIECE_BYTES = 1 << 14  # per checksum, so that each takes well under a second and fits an AVR's word
_MOST_PAINT_BYTES = 64 << 10
_START_SECONDS = 5
_ALLOCATORS = ("malloc", "_sbrk", "pvPortMalloc")


class Crashed(Exception):
    """A run ended badly. With no reply, the board hung or vanished, for the reason in `cause`."""

    def __init__(self, reply: Reply | None, cause: str = "") -> None:
        self.reply = reply
        self.cause = cause


def greet(entry: BenchBoard) -> str | None:
    """Why a bench board does not answer, or None if it does. It is neither reset nor flashed."""
    try:
        with contextlib.closing(claim([entry], platform_named(entry.board, entry.folder).baud, 0)) as port:
            Link(port).hello(3, reset=False)
    except Silent:
        return "no agent answers; it has hung, holds other firmware or uses another baud rate"
    except HarnessError as error:
        return str(error)
    return None


class Session:
    def __init__(self, port: Port, image: Image, timeout: float, paint_bytes: int | None) -> None:
        self.port, self._image, self._timeout = port, image, timeout
        self._link = Link(port)
        self.space: Workspace
        self._answers = True
        self._stack_top = 0
        self._overheads: dict[bool, int] = {}
        try:
            self._connect(hard=False)
        except HarnessError as error:
            if isinstance(error, PortLost) or not port.flash(image.path):
                raise
            self._connect(hard=False)
        try:
            self._calibrate(paint_bytes)
        except Crashed:
            raise HarnessError(
                f"{port.name} stopped answering while its counter was tried; check mcu_port_cycles"
            ) from None

    def restart(self) -> None:
        """Return the firmware to its state after start-up."""
        self._connect(hard=not self._answers)

    def run(self, writes: Sequence[tuple[int, bytes]], rows: int, read: Span = (0, 0)) -> Reply:
        try:
            reply = self._link.exchange(writes, rows, read, self._timeout)
        except Silent:
            self._answers = False
            raise Crashed(
                None, f"hang: no answer within {self._timeout:g} s; if it only needs longer, raise timeout="
            ) from None
        except PortLost as error:
            self._answers = False
            if not self.port.ends_on_lockup:
                raise
            raise Crashed(None, f"lock-up, as from a fault with no stack left: {error}") from None
        if reply.status != Status.OK:
            raise Crashed(reply)
        return reply

    def sums(self, spans: Sequence[Span], kind: Kind = Kind.SUM) -> list[int]:
        """The CRC-32 of each span. This overwrites the job."""
        space = self.space
        found: list[int] = []
        batch = (space.end - space.steps) // (5 * space.word + 4)
        while len(found) < len(spans):
            sizes = np.cumsum([size for _, size in spans[len(found) :][:batch]])
            part = spans[len(found) :][: max(int(np.searchsorted(sizes, _PIECE_BYTES, "right")), 1)]
            at = space.after(len(part))
            high = kind is Kind.SUM_FLASH and space.word == 2
            steps = [Step(kind, at + 4 * i, start, size, (start >> 16) * high) for i, (start, size) in enumerate(part)]
            data = self.run([(space.start, space.pack(steps))], 1, (at, 4 * len(part))).data
            found += np.frombuffer(data, "<u4").tolist()
        return found

    def counts(self, ticks: Array, returns_float: bool) -> Array:
        """Cycles or instructions from a function's first instruction through its return."""
        counts = self._units(ticks) - self._overheads[returns_float]
        if counts.min() <= 0:
            raise HarnessError(f"the counter of {self.port.name} has stopped or is unsteady; check mcu_port_cycles")
        return counts

    def stack_bytes(self, lowest: int) -> int | None:
        """None if the paint is used up."""
        floor, top = self.space.stack
        return None if lowest <= floor else 0 if lowest >= top else self._stack_top - lowest

    def _units(self, ticks: Array) -> Array:
        return np.rint(ticks / (self.port.ticks_per_instruction or 1)).astype(np.int64)

    def _connect(self, hard: bool) -> None:
        agent = None
        if not hard:
            with contextlib.suppress(Silent, PortLost):  # a USB port may vanish with the reset that it was asked for
                agent = self._link.hello(_START_SECONDS, reset=True)
        if agent is None:
            self.port.reset()
            try:
                agent = self._link.hello(_START_SECONDS, reset=True)
            except Silent:
                heard = f"\nIt sent: {as_text(self.port.output[-300:])}" if self.port.output else ""
                raise HarnessError(
                    f"no agent answers on {self.port.name} at {self.port.baud} baud; flash {self._image.path}, "
                    f"or if the board has hung, give it a reset command in the bench file{heard}"
                ) from None
        self._check_image(agent)  # every time: a crash or another tool may have changed the flash
        self._agent, self._answers = agent, True

    def _check_image(self, agent: Agent) -> None:
        image, stack = self._image, self.space.stack if self._overheads else (0, 0)
        pieces = [
            (section.load_address + start, section.data[start : start + _PIECE_BYTES])
            for section in image.sections
            for start in range(0, len(section.data), _PIECE_BYTES)
        ]
        # Ask nothing of another image's agent, since our addresses could make it fault.
        yardstick = image.function_at(agent.yardstick * 2 if image.is_avr else agent.yardstick & ~1)
        same = (
            bool(yardstick and yardstick.name.startswith("mcu_agent_yardstick"))
            and agent.word_bytes == image.word_bytes
        )
        if same:
            self.space = Workspace(agent, image)
            self.space.stack = stack
            try:
                same = self.sums([(a, len(d)) for a, d in pieces], Kind.SUM_FLASH) == [zlib.crc32(d) for _, d in pieces]
            except Crashed:
                same = False
        if not same:
            raise HarnessError(
                f"the firmware on {self.port.name} is not {image.path}; "
                "flash that, or give the bench file a flash command"
            )

    def _calibrate(self, paint_bytes: int | None) -> None:
        space, image, rows = self.space, self._image, 8
        at = space.after(2)
        steps = [Step(Kind.CALL), Step(Kind.SCATTER, at, space.ticks, 12, 12)]
        # The yardstick is a move and a return; on AVR, two moves and a return.
        known = 6 if image.is_avr else 4 if image.architecture.family() == "cortex-m0" else 3
        known = 2 if self.port.ticks_per_instruction else known
        for returns_float in (True, False):
            job = space.pack(steps, self._agent.yardstick, returns_float)
            records = np.frombuffer(self.run([(space.start, job)], rows, (at, 12 * rows)).data, "<u4").reshape(rows, 3)
            if not 0 < records[:, 0].min() < 1 << 24:
                raise HarnessError(
                    f"the cycle counter of {self.port.name} does not move, or counts down: it read {records[0, 0]:,} "
                    "for an empty call; correct mcu_port_cycles"
                )
            self._overheads[returns_float] = int(self._units(records[:, 0]).min()) - known

        # An AVR's stack pointer is on the next free byte.
        self._stack_top = top = (int(records[0, 2]) >> 16) + 1 if image.is_avr else int(records[0, 1])
        base = AVR_RAM if image.is_avr else 0
        if paint_bytes is None and any(image.address_of(name) is not None for name in _ALLOCATORS):
            raise HarnessError(  # paint would destroy the heap, whose end no symbol gives
                f"{image.path.name} has a heap, so the free stack below {top:#x} is unknown; "
                "pass paint_bytes=, the bytes of stack that the agent may paint"
            )
        bank = (top - 1) & -(16 << 20)
        floor = max(image.stack_floor(base + top) - base, top - (paint_bytes or _MOST_PAINT_BYTES), bank)
        space.stack = floor + -floor % space.word, top - top % space.word
