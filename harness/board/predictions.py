"""Run a model's rows on a board so that each starts from the model's state, by the rules of `state`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from harness.board.failures import FailureReporter, FrameFailure
from harness.board.frames import Frames
from harness.board.history import History, Rewinder
from harness.board.job import Job
from harness.board.model_request import ModelRequest, differs, terminals
from harness.board.session import Crashed
from harness.board.spans import EMPTY, Span
from harness.board.state import HEAP, Changes, Experiment, OutputOverrun, heap_of, variables_of
from harness.board.twin import Twin
from harness.calling.plan import Role
from harness.calling.values import Array
from harness.errors import Fault, HarnessError, NoRoom
from harness.target.backend import Setup

_ROWS_PER_REPEAT = 16  # where memory is carried, one row in so many runs again,
_MOST_REPEATS = 8  # and at most this many of a batch
_IDLE_SECONDS = 0.25  # for which the board idles, so that interrupts show what they own,
_MOST_IDLE_CYCLES = 1 << 22  # or for this long on a fast core
_HUNT_PARTS = 16  # into which a frame that has failed is cut


class _Hunt(NamedTuple):
    """A frame has failed without saying at which row, so its rows run again in smaller frames."""

    fault: Fault  # stands if none of those fails
    rows: range
    frame_rows: int

    def most_rows(self, done: int) -> int:
        """Return how large the frame may be that follows `done` rows."""
        return self.rows.start - done if done < self.rows.start else self.frame_rows


class Predictions:
    """Runs the rows of a board's models, and learns what each model changes.

    `rest_is_unused` says that nothing can live in the RAM between the variables and the stack.
    """

    def __init__(
        self, frames: Frames, rewinder: Rewinder, reporter: FailureReporter, twin: Twin, rest_is_unused: bool
    ) -> None:
        self.last_job: Job  # of the last batch
        self._frames = frames
        self._rewinder = rewinder
        self._reporter = reporter
        self._twin = twin
        self._rest_is_unused = rest_is_unused
        self._leftovers_of: Setup | None = None  # a model that may have left data behind, which only it may see
        # By a model's start, then by its function's address and whether it lacks `state=`.
        self._changes: WeakKeyDictionary[History, dict[tuple[int, bool], Changes]] = WeakKeyDictionary()

    def hide_leftovers_from(self, setup: Setup | None) -> None:
        """Have the board restart if another model has left data on it. `setup` is None for a plain call or a read."""
        if self._leftovers_of not in (None, setup):
            self._rewinder.forget()
            self._leftovers_of = None

    def run(self, request: ModelRequest, rows: Array, alone_from: int | None = None) -> Array:
        """Return the result of each row. Those from the number `alone_from` on each get a frame of their own."""
        self._rewinder.restore(request.setup.start)
        results = self._batch(request, rows, alone_from)
        upkeep = self.last_job.order.upkeep
        if upkeep is None:
            self._rewinder.forget()
            return results
        if upkeep.carried or terminals(request.plan, Role.INPUT):
            self._leftovers_of = request.setup
        if upkeep.carried and self._depends_on_order(request, rows, results):
            raise HarnessError(
                f"{request.plan.function.name} gave other outputs for the same input, so it depends on what earlier "
                f"rows left in {', '.join(upkeep.carried)}. {self._reporter.target_name} cannot put all that back: it "
                "has no room for a copy, or interrupts use it too. If the firmware is meant to remember, name the part "
                "that does in state=, or raise buffer_bytes"
            )
        return results

    def ask_twin(self, request: ModelRequest, rows: Array, results: Array) -> bool:
        """Raise a Fault if the emulator sees these rows overrun a variable. Return False if it cannot tell."""
        opinion = self._twin.audit(request, rows, results)
        if seen := opinion.fault:
            cause = f"{seen.cause}, as the emulator sees when it runs the same row"
            raise self._reporter.fault(FrameFailure(cause, site=seen.address), request.plan, seen.row)
        return opinion.counts

    def _batch(self, request: ModelRequest, rows: Array, alone_from: int | None = None) -> Array:
        """Run rows in as few frames as they fit in. The board must be at the model's start."""
        job = self._job_for(request)
        hunt: _Hunt | None = None
        parts: list[Array] = []
        done = 0
        while done < len(rows):
            size = self._frames.rows_that_fit(job, parts[-1]) if parts else 1
            if alone_from is not None:
                size = min(size, max(alone_from - done, 1))
            if hunt:
                size = min(size, hunt.most_rows(done))
            frame = range(done, min(done + size, len(rows)))
            try:
                parts.append(self._frames.run(job, rows[frame.start : frame.stop]))
                done += len(parts[-1])
            except Crashed as crashed:
                failure = self._reporter.explain(crashed, job)
                row = frame[-1] if failure.row is None else min(done + failure.row, frame[-1])
                if failure.changed_variable:
                    with rows_numbered([row]):
                        self._learn(request, rows[row : row + 1])
                else:
                    hunt = self._begin_hunt(request, failure, frame, row)
                    if request.stream:  # which must be run from its start
                        parts.clear()
                        done = 0
                job = self._job_for(request)
            if hunt and done >= hunt.rows.stop:
                raise hunt.fault
        self.last_job = job
        return request.plan.joined(parts)

    def _begin_hunt(self, request: ModelRequest, failure: FrameFailure, frame: range, row: int) -> _Hunt:
        """Raise the failure if its row is known. If not, restart the board in order to find that row."""
        fault = self._reporter.fault(failure, request.plan, row)
        if failure.row is not None or len(frame) == 1:
            raise fault from None
        self._rewinder.restart(request.setup.start)
        # Each hang costs a timeout, whereas other failures show at once.
        return _Hunt(fault, frame, 1 if failure.hung else max(len(frame) // _HUNT_PARTS, 1))

    def _job_for(self, request: ModelRequest) -> Job:
        """Load a job. Unless it is a stream's, it gets the best upkeep that there is room for."""
        if request.stream:  # afresh, since the last stream may have changed its constants
            return self._frames.load(request.order(None))
        named = [Span(region.address, region.size) for region in request.setup.state or ()]
        *better, last = self._changes_of(request).choices(named, terminals(request.plan))
        for upkeep in better:
            with contextlib.suppress(NoRoom):
                return self._frames.job_for(request.order(upkeep))
        return self._frames.job_for(request.order(last))

    def _depends_on_order(self, request: ModelRequest, rows: Array, results: Array) -> bool:
        """Whether carried memory shows in the outputs. To find out, some rows run again, last first."""

        def run_again(picks: Array) -> Array:
            with rows_numbered(picks.tolist()):
                return self._batch(request, rows[picks]) if len(picks) else results[:0]

        count = -(-len(rows) // _ROWS_PER_REPEAT)
        if len(rows) > 1:  # both the last row and the first
            count += 1
        sample = np.linspace(len(rows) - 1, 0, min(count, _MOST_REPEATS)).round().astype(int)
        first_results = request.plan.joined(results[row : row + 1] for row in sample)
        changed = np.flatnonzero(differs(run_again(sample), first_results))
        if not changed.size:
            return False

        # A struct's padding may come from the stack, which only the first row of a frame finds freshly painted.
        # So the row runs in a frame of its own: first of all, and then after each of the histories that it had.
        row = sample[changed[0]]
        before_repeat = np.concatenate([np.arange(len(rows)), sample[: changed[0]]])
        outcomes = []
        for earlier_rows in (np.arange(0), np.arange(row), before_repeat):
            self._rewinder.restart(request.setup.start)
            run_again(earlier_rows)
            outcomes.append(run_again(np.array([row])))
        return any(differs(outcomes[0], other).any() for other in outcomes[1:])

    def _changes_of(self, request: ModelRequest) -> Changes:
        session = self._frames.session
        known = self._changes.setdefault(request.setup.start, {})
        lacks_state = request.setup.state is None
        key = request.plan.function.address, lacks_state
        if key not in known:
            heap = heap_of(session.image, session, lambda pointer: session.call(pointer).returned, self._rest_is_unused)
            variables = variables_of(session.image, heap or EMPTY)
            known[key] = Changes(variables, self._frames.counter.stack_pointer, [HEAP] if heap is None else [])
            known[key].fences_outputs = lacks_state
        return known[key]

    def _learn(self, request: ModelRequest, row: Array) -> None:
        """Learn what has just changed watched memory during one row, and leave the board at the model's start."""
        plan = request.plan
        session = self._frames.session
        changes = self._changes_of(request)
        results: list[Array] = []

        def restart() -> None:
            self._rewinder.restart(request.setup.start)

        def predict() -> None:
            results.append(self._batch(request._replace(stream=True), row))

        def idle() -> None:
            row_cycles = int(results[0]["cycles"][0])
            self._frames.counter.spin(max(2 * row_cycles, min(_IDLE_SECONDS * session.clock_hz, _MOST_IDLE_CYCLES)))

        try:
            changes.learn(session, Experiment(restart, predict, idle), terminals(plan), terminals(plan, Role.OUTPUT))
            return
        except OutputOverrun as error:
            overrun = error
        if self.ask_twin(request, row, results[0]):  # it is a proper write, which is learnt when the row runs again
            changes.fences_outputs = False
            restart()
            return
        name = next(a.form.name for a in plan.in_place if a.form.within == (None, overrun.output.address))
        cause = (
            f"buffer overrun: write past the end of {name} ({overrun.output.size:,} bytes), "
            f"into {overrun.neighbour}. If the function is meant to change what follows that output, pass state=[]"
        )
        raise self._reporter.fault(FrameFailure(cause), plan, 0)


@contextlib.contextmanager
def rows_numbered(numbers: Sequence[int]) -> Iterator[None]:
    """Run some rows of a batch in the with block, and have a Fault give its row by these numbers in the whole batch."""
    try:
        yield
    except Fault as fault:
        fault.row = numbers[min(fault.row, len(numbers) - 1)]
        raise fault from None
