"""Run the rows of a job a frame at a time, and say what damage a frame has found.

A frame is the rows that the agent runs for one request.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from harness.board.counter import Counter
from harness.board.job import Job, Order, make_job
from harness.board.link import Reply, RunStatus
from harness.board.session import Crashed, Session
from harness.board.spans import Span
from harness.board.workspace import AgentStep, Breach, StepKind
from harness.calling.values import Array
from harness.errors import HarnessError
from harness.firmware.image import Image

MOST_PAINT_BYTES = 64 << 10

_FRAME_CYCLES = 4_000_000  # at most, so that a stand-in that is slower than its clock keeps up too
_ALLOCATORS = ("malloc", "_sbrk", "pvPortMalloc")
_STRAY = "stray write: outside every buffer of the call, into the agent's own memory"
# Paint avoids the bytes that programs like: small numbers of either sign, masks, and markers such as 0xA5.
_PAINTS = np.array([b for b in range(0x83, 0xEC) if b & 15 not in (0, 5, 10, 15, b >> 4) and b not in (0xC3, 0xCD)])


class FrameFailure(NamedTuple):
    """Why a frame ended badly."""

    cause: str
    row: int | None = None  # in the frame; None if it may be any
    site: int | None = None  # the instruction
    hung: bool = False
    changed_variable: bool = False  # which is no fault, but something to learn from
    callers: Sequence[int] = ()  # of the site's function


class Frames:
    """Loads jobs into a board and runs them."""

    def __init__(self, session: Session, counter: Counter, image: Image, paint_bytes: int | None) -> None:
        self._session = session
        self._counter = counter
        self._image = image
        self.stack_top = counter.stack_pointer + image.traits.stack_top_offset
        self.stack, self.unused = _free_memory(image, self.stack_top, paint_bytes)
        self._turn = 0  # of the paint
        self._loaded_cycles = 0.0  # that the loaded job allows a frame
        self._slowest = (0.0, 0)  # the seconds and ticks of the longest frame since `check_counts`

    def load(self, order: Order) -> Job:
        """Have the job of this order in the workspace, with its constants as they were given."""
        session = self._session
        job = make_job(order, session.space, self.stack)
        if job.once:
            session.take(job.once, writes=job.first_writes)
        function = self._image.code_pointer(order.plan.function.address)
        most_ticks = min(int(self._frame_cycles() * self._counter.ticks_per_unit), 1 << 30)
        packed = session.space.pack(job.each, job.outer, function, bytes(job.arguments), most_ticks)
        session.loaded = None
        session.run([*([] if job.once else job.first_writes), packed], 0)
        session.loaded = job
        self._loaded_cycles = self._frame_cycles()
        return job

    def loaded(self, order: Order) -> Job | None:
        """The job in the workspace, if it is that of this order."""
        job = self._session.loaded
        return job if isinstance(job, Job) and job.order == order else None

    def rows_that_fit(self, job: Job, last: Array) -> int:
        """How many rows to send next, given the results of the last frame."""
        row_cycles = int(last["cycles"].mean()) + self._session.cycles_for(job.each)
        return min(job.most_rows, max(int(self._loaded_cycles // row_cycles), 1))

    def run(self, job: Job, rows: Array) -> Array:
        """The results of these rows, or of as many as the agent had time for."""
        session = self._session
        work: float = 2 * session.cycles_for(job.outer) + len(rows) * session.cycles_for(job.each)
        work += self._loaded_cycles * (len(rows) > 1)
        read = job.results, 4 + len(rows) * job.result_bytes
        reply = session.run(job.writes(rows), len(rows), read, work, self._paints(job, rows))
        data = reply.data[4 : 4 + reply.row * job.result_bytes]
        total = int(np.frombuffer(data, np.uint8).sum(dtype=np.uint32))
        if not 0 < reply.row <= len(rows) or total != int.from_bytes(reply.data[:4], "little"):
            raise Crashed(None, _STRAY)
        floor, size = self.stack
        lowest = reply.detail - reply.detail % session.space.word
        if lowest <= floor:
            raise Crashed(None, f"stack overflow: all {size:,} painted bytes of the stack were used")
        ticks, records = job.unpack(data)
        records["cycles"] = records["instructions"] = counts = self._counter.counts(ticks)
        records["stack"] = 0 if lowest >= floor + size else self.stack_top - lowest
        session.saw(int(counts.sum()))
        self._slowest = max(self._slowest, (session.last_seconds, int(ticks.sum(dtype=np.int64))))
        return records

    def check_counts(self) -> None:
        """Refuse the counts since the last check if an overflow could hide in one. This may overwrite the job."""
        slowest = self._slowest
        self._slowest = (0.0, 0)
        self._counter.check_silence(*slowest)

    def explain(self, crashed: Crashed, job: Job) -> FrameFailure:
        """Call this while the board is still as the frame left it."""
        reply = crashed.reply
        if reply is None:
            return FrameFailure(crashed.cause, crashed.row, crashed.site, crashed.hung, callers=crashed.callers)
        if reply.status == RunStatus.NOT_CONNECTED:
            return FrameFailure("the board reset during the call, as from a wild jump, a watchdog or a dip in power")
        if reply.status == RunStatus.FAULT:
            cause = "the core faulted" if reply.detail else "stack overflow: the stack ran out of RAM"
            return FrameFailure(cause, reply.row, reply.detail or None)
        steps = job.outer + job.each
        step = steps[reply.detail] if reply.detail < len(steps) else AgentStep(StepKind.CALL)
        try:
            match step.finding:
                case Breach.VARIABLE:
                    return FrameFailure("", reply.row, changed_variable=True)
                case Breach.CONST_INPUT:
                    return FrameFailure(
                        f"const input altered: the function wrote to argument {step.subject}", reply.row
                    )
                case Breach.REGISTER:
                    return FrameFailure(self._name_registers(step), reply.row)
            return FrameFailure(self._name_stray_write(job, step, reply))
        except Crashed:
            return FrameFailure(_STRAY)

    def _frame_cycles(self) -> float:
        return min(_FRAME_CYCLES, self._session.clock_hz * self._session.timeout / 4)

    def _paints(self, job: Job, rows: Array) -> list[int]:
        """Bytes to paint with, best first. A write of the paint itself would not show, so it changes with every frame,
        and is none of the bytes that the function is given, if there is such a byte."""
        constants = np.frombuffer(job.order.setup.constants[:4096] if job.order.setup else b"", np.uint8)
        given = np.bincount(rows.ravel(), minlength=256) + np.bincount(constants, minlength=256)
        self._turn += 7
        paints = np.roll(_PAINTS, self._turn)
        return list(map(int, paints[np.argsort(given[paints], kind="stable")[:2]]))

    def _name_registers(self, step: AgentStep) -> str:
        session = self._session
        names = session.space.changed_registers(session.read(step.source, step.size), session.read(step.to, step.size))
        causes = []
        if registers := [name for name in names if name != "mask"]:
            causes.append(f"callee-saved register changed: {', '.join(registers)} must be as the caller left it")
        if "mask" in names:
            mask = self._image.traits.interrupt_mask
            causes.append(f"interrupt mask changed: the function returned with {mask} other than it found it")
        return "; ".join(causes) or _STRAY

    def _name_stray_write(self, job: Job, step: AgentStep, reply: Reply) -> str:
        if step.kind is not StepKind.PAINT or step.to < job.results or not job.homes:
            return _STRAY
        skipped = step.stride * reply.row
        address = self._session.first_change((step.to + skipped, step.size - skipped), reply.run)
        return _STRAY if address is None else stray_write(job, address)


def stray_write(job: Job, address: int) -> str:
    """Describe a write by the buffer that is nearest to it."""
    causes = []
    for buffer, home in job.homes.items():
        what = f"argument {buffer.form.name} ({buffer.form.nbytes:,} bytes), at byte {address - home:,}"
        if address < home:
            causes.append((home - address, f"buffer underrun: write before the start of {what}"))
        else:
            causes.append((address - home - buffer.form.nbytes, f"buffer overrun: write past the end of {what}"))
    return min(causes, default=(0, f"stray write: to {address:#010x}, which belongs to no variable"))[1]


def free_stack_floor(image: Image, top: int, paint_bytes: int | None) -> tuple[int, bool]:
    """How far below `top` nothing but the stack can be, and whether the variables end there."""
    if paint_bytes is None and any(image.address_of(name) is not None for name in _ALLOCATORS):
        raise HarnessError(  # paint would destroy the heap, whose end no symbol gives
            f"{image.path.name} has a heap, so the free stack below {top:#x} is unknown; "
            "pass paint_bytes= (to selftest, --paint-bytes), the bytes of stack that the agent may paint"
        )
    base = image.traits.ram_offset
    data_end = image.stack_floor(base + top) - base
    bank = (top - 1) & -(16 << 20)
    return max(data_end, bank, top - paint_bytes if paint_bytes else 0), paint_bytes is None and data_end > bank


def _free_memory(image: Image, top: int, paint_bytes: int | None) -> tuple[Span, Span]:
    """The part of the stack to paint, and the RAM between that and the variables, if it is known to be unused."""
    lowest, is_known = free_stack_floor(image, top, paint_bytes)
    floor = max(lowest, top - (paint_bytes or MOST_PAINT_BYTES))
    floor += -floor % image.word_bytes
    return (floor, top - top % image.word_bytes - floor), (lowest, (floor - lowest) * is_known)
