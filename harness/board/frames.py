"""Load a job into a board, and run its rows a frame at a time. A *frame* is the rows that one request runs."""

import numpy as np

from harness.board.counter import Counter
from harness.board.failures import INTO_THE_AGENT
from harness.board.free_ram import FreeRam
from harness.board.job import Job, Order, make_job
from harness.board.session import Crashed, Session
from harness.board.spans import Span
from harness.board.workspace import SUM_BYTES
from harness.calling.values import Array

_FRAME_CYCLES = 4_000_000  # at most, so that a stand-in that is slower than its clock keeps up too
_MOST_FRAME_TICKS = 1 << 30
_MOST_CONSTANT_BYTES = 4096  # that are looked at to choose a paint
_PAINT_STRIDE = 7  # by which each frame moves on in the list below
# Paint avoids the bytes that programs like: small numbers of either sign, masks, and markers such as 0xA5.
_PAINTS = np.array([b for b in range(0x83, 0xEC) if b & 15 not in (0, 5, 10, 15, b >> 4) and b not in (0xC3, 0xCD)])


class Frames:
    """Loads jobs into a board and runs them."""

    def __init__(self, session: Session, counter: Counter, free_ram: FreeRam) -> None:
        self.session = session
        self.counter = counter
        self.free_ram = free_ram
        self.stack_top = counter.stack_pointer + session.image.traits.stack_top_offset  # depths are counted from here
        self._paint_turn = 0
        self._cycles_per_frame = 0.0  # after which the loaded job ends a frame
        self._slowest = (0.0, 0)  # the seconds and ticks of the longest frame since `check_counts`

    def load(self, order: Order) -> Job:
        """Put the job of this order into the workspace, with its constants as they were given."""
        session = self.session
        job = make_job(order, session.workspace, self.free_ram.stack)
        writes = job.first_writes
        if job.once:
            session.take(job.once, writes=writes)
            writes = []
        cycles = min(_FRAME_CYCLES, session.clock_hz * session.timeout / 4)
        most_ticks = min(int(cycles * self.counter.ticks_per_unit), _MOST_FRAME_TICKS)
        function = session.image.code_pointer(order.plan.function.address)
        packed = session.workspace.pack(job.each, job.outer, function, bytes(job.arguments), most_ticks)
        session.loaded = None
        session.run([*writes, packed], 0)
        session.loaded = job
        self._cycles_per_frame = cycles
        return job

    def job_for(self, order: Order) -> Job:
        """Return the job of this order, and load it unless it is in the workspace already."""
        job = self.session.loaded
        return job if isinstance(job, Job) and job.order == order else self.load(order)

    def rows_that_fit(self, job: Job, last: Array) -> int:
        """Return how many rows to send next, given the results of the last frame."""
        row_cycles = int(last["cycles"].mean()) + self.session.cycles_for(job.each)
        return min(job.most_rows, max(int(self._cycles_per_frame // row_cycles), 1))

    def run(self, job: Job, rows: Array) -> Array:
        """Return the results of these rows, or of as many as the agent had time for. Raise Crashed at any damage."""
        session = self.session
        cycles: float = 2 * session.cycles_for(job.outer) + len(rows) * session.cycles_for(job.each)
        if len(rows) > 1:  # the timeout is for one call, and the calls before the last may take this long
            cycles += self._cycles_per_frame
        read = Span(job.results, SUM_BYTES + len(rows) * job.result_bytes)
        reply = session.run(job.writes(rows), len(rows), read, cycles, self._paints(job, rows))

        # Results replace the paint, so only their sum shows whether a later row has written over them.
        data = reply.data[SUM_BYTES:][: reply.row * job.result_bytes]
        total = int(np.frombuffer(data, np.uint8).sum(dtype=np.uint32))
        if not 0 < reply.row <= len(rows) or total != int.from_bytes(reply.data[:SUM_BYTES], "little"):
            raise Crashed(None, INTO_THE_AGENT)
        depth = self._stack_depth(reply.detail)
        ticks, records = job.unpack(data)
        counts = self.counter.counts(ticks)
        records["cycles"] = records["instructions"] = counts
        records["stack"] = depth
        session.learn_clock(int(counts.sum()))
        self._slowest = max(self._slowest, (session.last_seconds, int(ticks.sum(dtype=np.int64))))
        return records

    def check_counts(self) -> None:
        """Refuse the counts since the last check if an overflow could hide in one. This may overwrite the job."""
        seconds, ticks = self._slowest
        self._slowest = (0.0, 0)
        self.counter.check_silence(seconds, ticks)

    def _stack_depth(self, lowest_change: int) -> int:
        stack = self.free_ram.stack
        lowest_word = lowest_change - lowest_change % self.session.workspace.word_bytes
        if lowest_word <= stack.address:
            raise Crashed(None, f"stack overflow: all {stack.size:,} painted bytes of the stack were used")
        return 0 if lowest_word >= stack.end else self.stack_top - lowest_word

    def _paints(self, job: Job, rows: Array) -> list[int]:
        """Return two bytes to paint a frame with, the better first.

        A write of the paint itself would not show. So the paint changes with every frame, and is none of the bytes
        that the function is given, if there is such a byte.
        """
        constants = job.order.setup.constants[:_MOST_CONSTANT_BYTES] if job.order.setup else b""
        uses = np.bincount(rows.ravel(), minlength=256) + np.bincount(np.frombuffer(constants, np.uint8), minlength=256)
        self._paint_turn += _PAINT_STRIDE
        paints = np.roll(_PAINTS, self._paint_turn)
        return [int(paint) for paint in paints[np.argsort(uses[paints], kind="stable")[:2]]]
