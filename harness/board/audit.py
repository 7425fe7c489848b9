"""A board's most watchful ways to run rows, for stray reads and writes that one run cannot show.

They rest on two ideas. A stray write that once equalled the paint shows under another paint. And where no paint can
show it, in the stack or in a variable, it gives itself away by moving when the call's buffers are moved.
"""

from typing import NamedTuple

import numpy as np

from harness.board.failures import FailureReporter, FrameFailure, stray_write
from harness.board.frames import Frames
from harness.board.history import Rewinder
from harness.board.job import Job
from harness.board.model_request import ModelRequest, differs, terminals
from harness.board.predictions import Predictions, rows_numbered
from harness.board.spans import EMPTY, Span
from harness.board.state import Snapshot, blocks_of, variables_of
from harness.board.workspace import AgentStep, StepKind, repeated
from harness.calling.values import Array

_MOST_UNUSED_BYTES = 1 << 20  # that are painted; no microcontroller has more in one piece
_FIRST_PAINT = 0x9B  # of unused RAM
_SECOND_PAINT = 0x64
_CONFIRMATIONS = 4  # of a depth that moves with the buffers, since an interrupt may once deepen the stack by as much


class _Pass(NamedTuple):
    """One run of the audited rows."""

    job: Job
    results: Array


class BoardAudit:
    """Raises a Fault for rows that read or write outside their buffers."""

    def __init__(self, frames: Frames, rewinder: Rewinder, predictions: Predictions, reporter: FailureReporter) -> None:
        self._frames = frames
        self._session = frames.session
        self._rewinder = rewinder
        self._predictions = predictions
        self._reporter = reporter

    def examine(self, request: ModelRequest, rows: Array) -> None:
        """Audit the few rows that a check has found to be its worst."""
        self._rewinder.restore(request.setup.start)
        self._frames.counter.check_rate()  # the calls that led here may have changed a clock
        results, again = self._under_three_paints(request, rows, first_row=0)
        unsteady = differs(results, again)
        if unsteady.any():
            cause = (
                "the same input gave other outputs when only the bytes around its buffers were changed. "
                "Look for a read outside a buffer, or of a peripheral or a variable that interrupts change"
            )
            raise self._reporter.fault(FrameFailure(cause), request.plan, int(unsteady.argmax()))
        upkeep = self._predictions.last_job.order.upkeep
        changes_variables = upkeep is None or upkeep.copied or upkeep.zeroed or upkeep.carried
        if changes_variables or terminals(request.plan):
            self._predictions.ask_twin(request, rows, results)

    def examine_suspect(self, request: ModelRequest, rows: Array, suspect: int) -> None:
        """Look for stray writes in the one row of a batch on which the twin has faulted.

        Its outputs may vary, as they do if it reads the very peripheral that the twin lacks.
        """
        first = 0 if request.stream else suspect
        needed = rows[first : suspect + 1]
        with rows_numbered(range(first, suspect + 1)):
            self._under_three_paints(request, needed, first_row=len(needed) - 1)
            if request.plan.buffers:
                self._look_in_variables(request, needed)

    def _under_three_paints(self, request: ModelRequest, rows: Array, first_row: int) -> tuple[Array, Array]:
        """Run the rows three times, the last with their buffers moved, and return the results of the first two.

        Those from `first_row` on are the ones in question, and run one to a frame.
        """
        moved_request = request._replace(moved=True)
        usual = self._run(request, rows, first_row, _FIRST_PAINT)
        again = self._run(request, rows, first_row)
        moved = self._run(moved_request, rows, first_row, _SECOND_PAINT)

        # A write into the stack's paint passes for a deep stack, but that would not move with the buffers.
        depth = usual.results["stack"].astype(np.int64)
        for shift in _shifts(usual.job, moved.job):
            follows = (again.results["stack"] == depth) & (moved.results["stack"] == depth - shift)
            follows[:first_row] = False
            for _ in range(_CONFIRMATIONS):
                if follows.any():
                    follows &= self._run(moved_request, rows, first_row).results["stack"] == depth - shift
            if follows.any():
                row = int(follows.argmax())
                cause = stray_write(usual.job, self._frames.stack_top - int(depth[row]))
                raise self._reporter.fault(FrameFailure(cause), request.plan, row)
        return usual.results, again.results

    def _run(self, request: ModelRequest, rows: Array, first_row: int, paint: int | None = None) -> _Pass:
        """Run the rows once. With a `paint`, the RAM that nothing uses must keep it meanwhile."""
        address, size = self._frames.free_ram.unused
        unused = Span(address, min(size, _MOST_UNUSED_BYTES))
        if unused.size <= 0:
            paint = None
        if paint:
            self._session.take([AgentStep(StepKind.FILL, unused.address, repeated(paint), unused.size)])
        results = self._predictions.run(request, rows, alone_from=first_row)
        job = self._predictions.last_job
        changed = self._session.first_change(unused, paint) if paint else None
        if changed is not None:
            raise self._reporter.fault(FrameFailure(stray_write(job, changed)), request.plan, first_row)
        return _Pass(job, results)

    def _look_in_variables(self, request: ModelRequest, rows: Array) -> None:
        """Raise a Fault if the last row writes to a place among the variables that moves with one of its buffers."""
        session = self._session

        def run_from_start(moved: bool) -> Job:
            self._predictions.run(request._replace(stream=True, moved=moved), rows)  # a stream puts nothing back
            return self._predictions.last_job

        def contents(spans: list[Span]) -> dict[int, int]:
            return {span.address + n: byte for span in spans for n, byte in enumerate(session.read(*span))}

        blocks = [block for variable in variables_of(session.image, EMPTY) for block in blocks_of(variable.span)]
        usual_job = run_from_start(moved=False)
        usual_sums = Snapshot(session, blocks)
        moved_job = run_from_start(moved=True)
        differing = usual_sums.differences(Snapshot(session, blocks))
        if not differing:
            return
        moved = contents(differing)
        self._rewinder.restore(request.setup.start)
        start = contents(differing)
        run_from_start(moved=False)
        usual = contents(differing)

        only_usual = {at: usual[at] for at in start if usual[at] != start[at] == moved[at]}
        only_moved = {at: moved[at] for at in start if moved[at] != start[at] == usual[at]}
        for shift in _shifts(usual_job, moved_job):
            for address, byte in only_usual.items():
                if only_moved.get(address + shift) == byte:
                    cause = stray_write(usual_job, address)
                    raise self._reporter.fault(FrameFailure(cause), request.plan, len(rows) - 1)


def _shifts(usual: Job, moved: Job) -> list[int]:
    """Return by how many bytes the address rises of each buffer that has moved."""
    return [moved.homes[buffer] - home for buffer, home in usual.homes.items() if moved.homes[buffer] != home]
