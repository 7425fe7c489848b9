"""A board as a target: batches, state and faults."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from harness.board.job import Job, Span, make_job
from harness.board.link import Status
from harness.board.places import WAIT_SECONDS, open_port, platform_at
from harness.board.port import LATENCY_SECONDS
from harness.board.session import Crashed, Session
from harness.calling.plan import Plan, Role
from harness.calling.values import Array, is_finite
from harness.errors import Fault, HarnessError
from harness.firmware.boards import Platform
from harness.firmware.image import AVR_RAM, Image, Section
from harness.firmware.symbols import Symbol
from harness.target import Costs, Setup, Target, as_text

_FRAME_CYCLES = 4_000_000  # of predictions in one frame, so that a frame ends well within the timeout
_OWN_PREFIXES = ("mcu_agent_", "mcu_port_")


@dataclass(frozen=True, eq=False)
class _State:
    """The line is too slow to save memory, so a state is the calls that led to it, which are made again."""

    parent: "_State | None" = None
    step: tuple[Plan, Array] | tuple[int, bytes] | None = None  # a call and its row, or a write


class Board(Target):
    """Runs the functions of an image that includes the agent, over a serial line.

    `port` is a pyserial port or URL; or, given the `board`, one of "bench", "virtual", "qemu" and "simavr".
    A call that is silent for `timeout` seconds has hung. A board that another run holds is awaited for `wait` seconds.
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
    ) -> None:
        if not (is_finite(timeout) and timeout > 0):
            raise HarnessError(f"timeout is a positive number of seconds, got {timeout!r}")
        image = Image(elf, symbols)
        if image.address_of("mcu_agent_buffer") is None:
            raise HarnessError(f"{image.path} does not include the agent; build it for a board, or add mcu_agent.c")
        platform = platform_at(board, port)
        self._port = open_port(platform, image, baud, bench, wait)
        try:
            self._session = Session(self._port, image, timeout, paint_bytes)
        except BaseException:
            self._port.close()
            raise
        unit = "instructions" if self._port.ticks_per_instruction else "cycles"
        self._clock_hz = platform.folder.clock_hz if platform.folder else 16e6
        self._timeout = timeout
        costs = Costs(1 / self._clock_hz, self._port.seconds_for(1), LATENCY_SECONDS)
        super().__init__(image, str(platform), self._port.cycle_source, {unit}, costs)
        self.core = platform.core or image.architecture.family()
        self._present = _State()
        self._loaded: _State | None = self._present  # what the board itself is in; None if unknown
        self._scratched_by: Setup | None = None  # a model that may have left scratch data, which only it may see
        self._job: tuple[object, Job] | None = None  # what its workspace holds, ready for another row
        self.mark()

    @property
    def output(self) -> str:
        """What the firmware has printed between the agent's frames."""
        return as_text(self._port.output)

    def take_output(self) -> str:
        text = self.output
        self._port.output.clear()
        return text

    def _release(self) -> None:
        self._port.close()

    def _save(self) -> _State:
        return self._present

    def _load(self, state: _State) -> None:
        self._present = state  # the board follows when it is next used

    def _read(self, address: int, size: int) -> bytes:
        with self._using(None):
            self._restore(self._present)
            return self._transfer(address, size, [])

    def _write(self, address: int, data: bytes) -> None:
        self._check_writable(address, len(data))
        self._present = _State(self._present, (address, data))

    def _check_writable(self, address: int, size: int) -> None:
        """The agent would write anywhere, and a byte at a time, which a peripheral may not take."""
        start = address + AVR_RAM * self.image.is_avr
        stored = any(s.address < start + size and start < s.end for s in self.image.sections if not s.in_ram)
        if stored or not any(abs(s.address - start) < 1 << 24 for s in self.image.sections if s.in_ram):
            raise HarnessError(f"on {self.name}, only RAM can be written, and {address:#010x} is not in it")

    def _run(self, plan: Plan, rows: Array, setup: Setup | None, *, stream: bool) -> Array:
        at_variables = [a.form for a in plan.in_place if a.form.within[0] is None and a.form.role is Role.INPUT]
        for form in at_variables:
            self._check_writable(form.within[1], form.nbytes)
        with self._using(setup):
            self._scratched_by = setup if setup and (setup.state is not None or at_variables) else None
            if setup is None:
                self._restore(self._present)
                results = self._batch(plan, rows, None, True)
                self._present = self._loaded = _State(self._present, (plan, rows))
                return results
            self._restore(setup.start)
            results = self._batch(plan, rows, setup, stream)
            self._loaded = None if stream else setup.start
            return results

    @contextlib.contextmanager
    def _using(self, setup: Setup | None) -> Iterator[None]:
        if self._scratched_by not in (None, setup):
            self._loaded = self._scratched_by = None
        try:
            yield
        except BaseException as error:
            self._loaded = self._job = None
            if isinstance(error, Fault):
                self.reset()
            raise

    def _restore(self, state: _State) -> None:
        steps = []
        earlier = state
        while earlier is not self._loaded and earlier.parent and earlier.step:
            steps.append(earlier.step)
            earlier = earlier.parent
        if earlier is not self._loaded:
            self._job = None
            self._session.restart()
        for step in reversed(steps):
            match step:
                case (Plan() as plan, np.ndarray() as row):
                    self._batch(plan, row, None, True)
                case (int(address), bytes(data)):
                    self._transfer(address, 0, [(address, data)])
        self._loaded = state

    def _transfer(self, address: int, size: int, writes: list[tuple[int, bytes]]) -> bytes:
        try:
            return self._session.run(writes, 0, (address, size)).data
        except Crashed:
            raise HarnessError(f"{self.name} faulted on reaching {address:#010x}; check that there is memory") from None

    def _batch(self, plan: Plan, rows: Array, setup: Setup | None, stream: bool) -> Array:
        done, size, parts = 0, 1, []
        while done < len(rows):
            frame = rows[done : done + size]
            try:
                job = self._prepare(plan, setup, stream, fresh=stream and setup is not None and not done)
                parts.append(self._frame(job, frame))
            except Crashed as crashed:
                self._loaded = None
                if crashed.reply and crashed.reply.status != Status.NOT_CONNECTED:
                    raise self._explain(crashed, plan, setup, done + min(crashed.reply.row, len(frame) - 1)) from None
                error = self._explain(crashed, plan, setup, done + len(frame) - 1)
                if len(frame) == 1 or setup is None or stream:
                    raise error from None
                # Which row it was is unknown, so take them singly. If none fails again, the failure still
                # stands, unless the frame was silent because it held more work than was planned.
                parts.append(self._singly(plan, frame, done, setup))
                if crashed.reply or (parts[-1]["cycles"] + job.checksum_cycles).sum() <= _FRAME_CYCLES:
                    raise error from None
            done += len(frame)
            row_cycles = int(parts[-1]["cycles"].max()) + job.checksum_cycles
            size = min(job.most_rows, max(_FRAME_CYCLES // row_cycles, 1))
        return plan.joined(parts)

    def _singly(self, plan: Plan, frame: Array, first_row: int, setup: Setup) -> Array:
        self._restore(setup.start)
        parts = []
        for row in range(len(frame)):
            try:
                parts.append(self._batch(plan, frame[row : row + 1], setup, False))
            except Fault as fault:
                fault.row = first_row + row
                raise
        return plan.joined(parts)

    def _prepare(self, plan: Plan, setup: Setup | None, stream: bool, fresh: bool) -> Job:
        key = plan, setup, stream
        if self._job and self._job[0] == key and not fresh:
            return self._job[1]
        self._job, space = None, self._session.space
        isolated = setup is not None and not stream
        restored = [self._span(symbol) for symbol in setup.state or ()] if setup and isolated else None
        watched = self._variable_spans(plan) if setup and isolated and setup.state is None else []
        address = self.image.code_pointer(plan.function.address)
        job = make_job(plan, setup.constants if setup else b"", space, restored, watched, address)
        if job.first_steps:
            self._session.run([*job.first_writes, (space.start, space.pack(job.first_steps))], 1)
        self._session.run([(space.start, job.packed)], 0)
        self._job = key, job
        return job

    def _frame(self, job: Job, rows: Array) -> Array:
        reply = self._session.run(job.writes(rows), len(rows), (job.results, len(rows) * job.result_bytes))
        depth = self._session.stack_bytes(reply.detail)
        if depth is None:
            floor, top = self._session.space.stack
            raise Crashed(None, f"stack overflow: all {top - floor:,} painted bytes of the stack were used")
        ticks, records = job.unpack(reply.data)
        records["cycles"] = records["instructions"] = self._session.counts(ticks, job.returns_float)
        records["stack"] = depth
        return records

    def _explain(self, crashed: Crashed, plan: Plan, setup: Setup | None, row: int) -> HarnessError:
        reply, cause, site = crashed.reply, crashed.cause, None
        if reply and reply.status == Status.NOT_CONNECTED:
            cause = "the board reset during the call, as from a wild jump, a watchdog or a dip in power"
        elif reply and reply.status == Status.FAULT:
            site = reply.detail or None
            cause = "the core faulted" if site else "stack overflow: the stack ran out of RAM"
        elif reply and self._job:
            cause = self._job[1].steps[reply.detail].subject
            if not cause and setup:
                return self._name_changes(plan, setup)
        fault = self.image.fault(cause, site, plan.function, self.name)
        fault.row, fault.cycles = row, int(self._timeout * self._clock_hz) if reply is None else 0
        return fault

    def _name_changes(self, plan: Plan, setup: Setup) -> HarnessError:
        variables = [symbol for symbol in self.image.variables() if not self._is_ours(symbol)]
        ports = {(a.form.within[1], a.form.nbytes) for a in plan.in_place}
        variables = [symbol for symbol in variables if self._span(symbol) not in ports]
        spans = list(map(self._span, variables))
        try:
            now = self._session.sums(spans)
            self._restore(setup.start)
            changed = [v.name for v, a, b in zip(variables, now, self._session.sums(spans), strict=True) if a != b]
        except Crashed:
            changed = []
        return HarnessError(
            f"{plan.function.name} changes {', '.join(changed) or 'a variable that has no symbol'}, so on a board one "
            f"prediction would affect the next; pass state={changed} to restore that, or state=[] if it is scratch"
        )

    def _is_ours(self, symbol: Symbol) -> bool:
        address, size = self._span(symbol)
        holds_stack = address < self._session.space.stack[1] <= address + size
        return holds_stack or any(prefix in symbol.name for prefix in _OWN_PREFIXES)

    def _span(self, symbol: Symbol | Section) -> Span:
        return symbol.address % (1 << 8 * self.image.word_bytes), symbol.size

    def _variable_spans(self, plan: Plan) -> list[Span]:
        """All of the image's data but the agent's, the port's, the stack, and the model's inputs and outputs."""
        holes = [self._span(symbol) for symbol in self.image.variables() if self._is_ours(symbol)]
        holes = sorted(holes + [(a.form.within[1], a.form.nbytes) for a in plan.in_place if a.form.within[0] is None])
        spans = []
        for section in self.image.sections:
            if section.in_ram and "stack" not in section.name.lower():
                start = self._span(section)[0]
                end = start + section.size
                for address, size in [*(h for h in holes if start <= h[0] < end), (end, 0)]:
                    spans.append((start, address - start))
                    start = max(start, address + size)
        return [span for span in spans if span[1] > 0]
