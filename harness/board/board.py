"""A board as a target: its calls, its batches, and the state that they start from."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from harness.board.audit import audit, differs
from harness.board.counter import Counter, NoCounter
from harness.board.frames import FrameFailure, Frames
from harness.board.history import Called, History, Wrote
from harness.board.job import Job, Order
from harness.board.places import WAIT_SECONDS, is_behind_probe, open_port, platform_at
from harness.board.port import LATENCY_SECONDS
from harness.board.probe import Probe
from harness.board.probe_session import ProbeOptions, ProbeSession
from harness.board.serial_session import SerialSession
from harness.board.session import Crashed, Session
from harness.board.spans import Span
from harness.board.state import HEAP, Changes, Experiment, OutputOverrun, Upkeep, heap_of, variables_of
from harness.calling.plan import Plan, Role
from harness.calling.values import Array, is_finite
from harness.errors import Fault, HarnessError, NoRoom
from harness.firmware.boards import Platform
from harness.firmware.image import Image
from harness.target import listening
from harness.target.backend import Setup
from harness.target.capability import Capability
from harness.target.device import Costs
from harness.target.target import Target
from harness.text import as_text

if TYPE_CHECKING:
    from harness.board.twin import Twin

_NOMINAL_HZ = 16e6  # for a board whose clock is unknown
_ROWS_PER_REPEAT = 16  # where memory is carried, one row in so many runs again,
_MOST_REPEATS = 8  # and at most this many of a batch
_IDLE_SECONDS = 0.25  # at least, in which interrupts show what they own


class _Hunt(NamedTuple):
    """A frame has failed without saying at which row, so its rows run again in smaller frames."""

    fault: Fault  # stands if none of those fails
    rows: range
    frame_rows: int


class Board(Target):
    """Runs the functions of an image that includes the agent over a serial line, or of any image through a probe.

    `port` is a pyserial port or URL, or "gdb://HOST:PORT"; or, given the `board`, one of "bench", "virtual", "qemu" and
    "simavr". A call that is silent for `timeout` seconds has hung. A board that another run holds is awaited for `wait`
    seconds. The last three options are for a probe: `boot` is a function or "file.c:line" to stop at instead of main,
    `free_ram` is the (origin, length) of RAM for the calls' buffers, and `interrupts` lets the firmware's run.
    """

    def __init__(
        self,
        elf: str | os.PathLike[str],
        port: str,
        *,
        board: str | Platform | None = None,
        baud: int | None = None,
        timeout: float = 3,
        paint_bytes: int | None = None,
        bench: str | os.PathLike[str] = "bench.toml",
        wait: float = WAIT_SECONDS,
        symbols: str | os.PathLike[str] | None = None,
        boot: bool | str = True,
        free_ram: tuple[int, int] | None = None,
        interrupts: bool = False,
    ) -> None:
        if not (is_finite(timeout) and timeout > 0):
            raise HarnessError(f"timeout is a positive number of seconds, got {timeout!r}")
        if not (paint_bytes is None or (isinstance(paint_bytes, int | np.integer) and paint_bytes >= 16)):
            raise HarnessError(f"paint_bytes is a whole number of at least 16, got {paint_bytes!r}")
        image = Image(elf, symbols)
        platform = platform_at(board, port)
        has_agent = any(symbol.linkage_name == "mcu_agent_buffer" for symbol in image.symbols)
        if not (has_agent or is_behind_probe(platform, bench)):
            raise HarnessError(
                f"{image.path} does not include the agent; build it for a board, or add it with `mcu-harness agent` "
                "and call mcu_agent_run()"
            )
        clock_hz = platform.folder.clock_hz if platform.folder else None
        self._port = open_port(platform, image, baud, bench, wait)
        try:
            if isinstance(self._port, Probe):
                options = ProbeOptions(boot, free_ram, paint_bytes, interrupts)
                self._start_probe(ProbeSession(self._port, image, timeout, clock_hz, options), image, platform)
            else:
                self.session: Session = SerialSession(self._port, image, timeout, clock_hz)
                self.counter: Counter = Counter(self.session, image, platform, "correct mcu_port_cycles")
                self._frames: Frames = Frames(self.session, self.counter, image, paint_bytes)
        except BaseException:
            self._port.close()
            raise
        has = {Capability.INSTRUCTIONS if self._port.ticks_per_instruction else Capability.CYCLES}
        has = set() if isinstance(self.counter, NoCounter) else has
        costs = Costs(1 / (clock_hz or _NOMINAL_HZ), self._port.seconds_for(1), LATENCY_SECONDS)
        super().__init__(image, str(platform), self._port.cycle_source, has, costs)
        self.core = platform.core or image.architecture.family()
        self.modelled = self._port.modelled
        self.counted_at_hz = clock_hz
        self._present = History()
        self._loaded: History | None = self._present  # what the board itself is in; None if unknown
        self._place = boot if isinstance(self._port, Probe) else "mcu_agent_run"  # where calls start from
        self._paints_all = paint_bytes is None  # of the RAM beyond the variables, so nothing can live there
        self._last_job: Job  # of the last batch
        self._scratched_by: Setup | None = None  # a model that may have left data behind, which only it may see
        # By a model's start, then by its function's address and whether it has `state=`.
        self._changes: weakref.WeakKeyDictionary[History, dict[tuple[int, bool], Changes]] = weakref.WeakKeyDictionary()
        self.mark()

    @classmethod
    def open(cls, elf: Path, platform: Platform, options: dict[str, Any]) -> Self:
        return cls(elf, platform.where, board=platform, **options)

    def _start_probe(self, session: ProbeSession, image: Image, platform: Platform) -> None:
        self.session = session
        if session.has_counter:
            self.counter = Counter(session, image, platform, "check that the firmware and the server leave DWT alone")
        else:
            self.counter = NoCounter(session)
            self._port.cycle_source = "unknown, as the core's DWT cycle counter is absent or stands still"
        self._frames = Frames(session, self.counter, image, self.counter.stack_pointer - session.places.stack_floor)
        self._frames.unused = session.places.unused

    @property
    def output(self) -> str:
        """What the firmware has printed between the agent's frames."""
        return as_text(self._port.output)

    def take_output(self) -> str:
        text = self.output
        self._port.output.clear()
        return text

    def release(self) -> None:
        self._port.close()
        self.__dict__.pop("_twin", None)

    def save_state(self) -> History:
        return self._present

    def load_state(self, state: History) -> None:
        self._present = state  # the board follows when it is next used

    def read_memory(self, address: int, size: int) -> bytes:
        with self._using(None):
            self._restore(self._present)
            return self._transfer(address, size, [])

    def write_memory(self, address: int, data: bytes) -> None:
        self._check_writable(address, len(data))
        self._present = History(self._present, Wrote(address, data))

    def _check_writable(self, address: int, size: int) -> None:
        """The agent would write anywhere, and a byte at a time, which a peripheral may not take."""
        start = address + self.image.traits.ram_offset
        stored = any(s.address < start + size and start < s.end for s in self.image.sections if not s.in_ram)
        if stored or not any(abs(s.address - start) < 1 << 24 for s in self.image.sections if s.in_ram):
            raise HarnessError(f"on {self.name}, only RAM can be written, and {address:#010x} is not in it")

    def run_rows(self, plan: Plan, rows: Array, setup: Setup | None, *, stream: bool) -> Array:
        for span in _ports(plan, Role.INPUT):
            self._check_writable(*span)
        with self._using(setup):
            if setup is None:
                self._restore(self._present)
                results = self._batch(Order(plan, None, None), rows)
                self._present = self._loaded = History(self._present, Called(plan, rows))
            else:
                results = self._predict(Order(plan, setup, None if stream else Upkeep()), rows)
            self._frames.check_counts()
            return results

    def audit_rows(self, plan: Plan, rows: Array, setup: Setup, *, stream: bool) -> None:
        seen: list[Array] = []

        def predict(moved: bool) -> tuple[Job, Array]:
            results = self._predict(Order(plan, setup, None if stream else Upkeep(), moved), rows, singly=True)
            seen.append(results)
            return self._last_job, results

        with self._using(setup):
            self._restore(setup.start)
            self.counter.check_rate()  # the calls that led here may have changed a clock
            if failure := audit(self.session, self._frames, predict):
                raise self._fault(failure, plan, failure.row or 0)
            upkeep = self._last_job.order.upkeep
            if upkeep is None or upkeep.copied or upkeep.zeroed or upkeep.carried or _ports(plan):
                self._ask_twin(plan, rows, setup, stream, seen[0])

    def _ask_twin(self, plan: Plan, rows: Array, setup: Setup, stream: bool, results: Array) -> bool:
        """Raise a Fault if the emulator sees these rows overrun a variable. False if it cannot tell."""
        if self._twin is None:
            return False
        counts, seen = self._twin.opinion(plan, rows, setup, stream, results)
        if seen:
            cause = f"{seen.cause}, as the emulator sees when it runs the same row"
            raise self._fault(FrameFailure(cause, site=seen.address), plan, seen.row)
        return counts

    @cached_property
    def _twin(self) -> "Twin | None":
        if not self.image.traits.is_emulated:
            return None
        from harness.board.twin import Twin  # the emulator takes a second to import, and few models need it

        return Twin.of(self.image, self._place)

    @contextlib.contextmanager
    def traceable(self, start: History) -> Iterator[tuple[Target, object]]:
        if self._twin is None:
            raise HarnessError("the emulator cannot run this image, and a board cannot be traced")
        with listening.attached(None):  # the twin is none of the test's targets
            yield self._twin, self._twin.state_like(start)

    @contextlib.contextmanager
    def _using(self, setup: Setup | None) -> Iterator[None]:
        if self._scratched_by not in (None, setup):
            self._loaded = self._scratched_by = None
        try:
            yield
        except NoRoom:
            raise
        except BaseException as error:
            self._loaded = None
            if isinstance(error, Fault):
                self.reset()
            if isinstance(error, Crashed):
                cause = error.cause or "it faulted or was reset"
                raise HarnessError(
                    f"{self.name} failed between calls, as if an interrupt had crashed: {cause}"
                ) from None
            raise

    def _restore(self, state: History) -> None:
        if state is self._loaded:
            return
        needs_restart, events = state.way_from(self._loaded)
        self._loaded = None
        if needs_restart:
            self.session.restart()
        for event in events:
            if isinstance(event, Called):
                self._batch(Order(event.plan, None, None), event.row)
            else:
                self._transfer(event.address, 0, [event])
        self._loaded = state

    def _restart(self, state: History) -> None:
        self._loaded = None
        self._restore(state)

    def _transfer(self, address: int, size: int, writes: list[tuple[int, bytes]]) -> bytes:
        try:
            return self.session.run(writes, 0, (address, size)).data
        except Crashed:
            raise HarnessError(f"{self.name} faulted on reaching {address:#010x}; check that there is memory") from None

    def _predict(self, order: Order, rows: Array, singly: bool = False) -> Array:
        """Run a model's rows. Unless the order is a stream's, its upkeep is only a token that there is to be one."""
        assert order.setup is not None
        self._restore(order.setup.start)
        results = self._batch(order, rows, singly)
        upkeep = self._last_job.order.upkeep
        if upkeep is None:
            self._loaded = None
        elif upkeep.carried or _ports(order.plan, Role.INPUT):
            self._scratched_by = order.setup
        if upkeep is not None and upkeep.carried and self._depends_on_order(order, rows, results):
            raise HarnessError(
                f"{order.plan.function.name} gave other outputs for the same input, so it depends on what earlier "
                f"rows left in {', '.join(upkeep.carried)}. {self.name} cannot put all that back: it has no room for a "
                "copy, or interrupts use it too. If the firmware is meant to remember, name the part that does in "
                "state=, or raise buffer_bytes"
            )
        return results

    def _depends_on_order(self, order: Order, rows: Array, results: Array) -> bool:
        """Memory that is not put back must not matter, so some rows run again, last first."""
        assert order.setup is not None
        count = min(-(-len(rows) // _ROWS_PER_REPEAT) + (len(rows) > 1), _MOST_REPEATS)
        sample = np.linspace(len(rows) - 1, 0, count).round().astype(int)

        def run(picks: Array) -> Array:
            try:
                return self._batch(order, rows[picks]) if len(picks) else results[:0]
            except Fault as fault:
                fault.row = int(picks[fault.row])
                raise

        changed = np.flatnonzero(differs(run(sample), order.plan.joined(results[row : row + 1] for row in sample)))
        if not changed.size:
            return False
        # A struct's padding may come from the stack, which only the first row of a frame finds freshly painted.
        # So that row runs in a frame of its own: first of all, and then after each of the histories that it had.
        row = sample[changed[:1]]
        outcomes = []
        for history in (np.arange(0), np.arange(row[0]), np.r_[: len(rows), sample[: changed[0]]]):
            self._restart(order.setup.start)
            run(history)
            outcomes.append(run(row))
        return any(differs(outcomes[0], other).any() for other in outcomes[1:])

    def _batch(self, order: Order, rows: Array, singly: bool = False) -> Array:
        """The board must be at the start of the order's setup, if it has one."""
        plan, setup = order.plan, order.setup
        job = self._job_for(order)
        hunt: _Hunt | None = None
        parts: list[Array] = []
        done = 0
        while done < len(rows):
            size = self._frames.rows_that_fit(job, parts[-1]) if parts and not singly else 1
            if hunt:
                size = min(size, hunt.rows.start - done if done < hunt.rows.start else hunt.frame_rows)
            frame = rows[done : done + size]
            try:
                parts.append(self._frames.run(job, frame))
                done += len(parts[-1])
            except Crashed as crashed:
                failure = self._frames.explain(crashed, job)
                row = done + min(len(frame) if failure.row is None else failure.row, len(frame) - 1)
                if failure.changed_variable:
                    self._learn(order, rows[row : row + 1], row)
                elif failure.row is not None or len(frame) == 1 or setup is None:
                    raise self._fault(failure, plan, row) from None
                else:  # each hang costs a timeout, whereas other failures show at once
                    smaller = 1 if failure.hung else max(len(frame) // 16, 1)
                    hunt = _Hunt(self._fault(failure, plan, row), range(done, done + len(frame)), smaller)
                    self._restart(setup.start)
                    if order.upkeep is None:  # a stream must be run from its start
                        parts.clear()
                        done = 0
                job = self._job_for(order)
            if hunt and done >= hunt.rows.stop:
                raise hunt.fault
        self._last_job = job
        return plan.joined(parts)

    def _job_for(self, order: Order) -> Job:
        """Load a job. Unless its order is a stream's, it gets the best upkeep that there is room for."""
        plan, setup = order.plan, order.setup
        if setup is None:
            return self._frames.loaded(order) or self._frames.load(order)
        if order.upkeep is None:
            return self._frames.load(order)  # afresh, since the last stream may have changed its constants
        named = [(region.address, region.size) for region in setup.state or ()]
        for span in named:
            self._check_writable(*span)
        *better, last = (order._replace(upkeep=u) for u in self._changes_of(plan, setup).choices(named, _ports(plan)))
        for choice in better:
            with contextlib.suppress(NoRoom):
                return self._frames.loaded(choice) or self._frames.load(choice)
        return self._frames.loaded(last) or self._frames.load(last)

    def _changes_of(self, plan: Plan, setup: Setup) -> Changes:
        known = self._changes.setdefault(setup.start, {})
        key = plan.function.address, setup.state is None
        if key not in known:
            heap = heap_of(self.image, self.session, lambda pointer: self.session.call(pointer)[1], self._paints_all)
            variables = variables_of(self.image, heap or (0, 0))
            known[key] = Changes(variables, self.counter.stack_pointer, [HEAP] if heap is None else [])
            known[key].fences_outputs = setup.state is None
        return known[key]

    def _learn(self, order: Order, row: Array, number: int) -> None:
        plan, setup = order.plan, order.setup
        assert setup is not None
        changes = self._changes_of(plan, setup)
        results: list[Array] = []

        def predict() -> None:
            try:
                results.append(self._batch(order._replace(upkeep=None), row))
            except Fault as fault:
                fault.row = number
                raise

        def idle() -> None:
            self.counter.spin(max(2 * int(results[0]["cycles"][0]), min(_IDLE_SECONDS * self.session.clock_hz, 2**22)))

        experiment = Experiment(lambda: self._restart(setup.start), predict, idle)
        try:
            changes.learn(self.session, experiment, _ports(plan), _ports(plan, Role.OUTPUT))
        except OutputOverrun as overrun:
            try:
                changes.fences_outputs = not self._ask_twin(plan, row, setup, False, results[0])
            except Fault as fault:
                fault.row = number
                raise fault from None
            if not changes.fences_outputs:  # the row runs again, and what it changes is then learnt
                self._restart(setup.start)
                return
            name = next(a.form.name for a in plan.in_place if a.form.within == (None, overrun.output[0]))
            cause = (
                f"buffer overrun: write past the end of {name} ({overrun.output[1]:,} bytes), "
                f"into {overrun.neighbour}. If the function is meant to change what follows that output, pass state=[]"
            )
            raise self._fault(FrameFailure(cause), plan, number) from None

    def _fault(self, failure: FrameFailure, plan: Plan, row: int) -> Fault:
        fault = self.image.fault(failure.cause, failure.site, plan.function, self.name, failure.callers)
        fault.row = row
        fault.cycles = int(self.session.timeout / self.costs.per_cycle) if failure.hung else 0
        return fault


def _ports(plan: Plan, role: Role | None = None) -> list[Span]:
    """The inputs and outputs that lie in variables, or only those of one role."""
    forms = [argument.form for argument in plan.in_place if argument.form.within[0] is None]
    return [(form.within[1], form.nbytes) for form in forms if role in (None, form.role)]
