"""Turn a plan into the agent's job: a layout of its workspace, and the steps that it takes for each row.

In order, the workspace holds the steps, copies of what is put back, a queue of inputs, the results, and the call's
buffers, which are spread over all that is left. A run paints every byte around the buffers and checks the paint
afterwards, and a checksum seals the rest. So a stray write shows however far it goes.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from harness.board.spans import Span
from harness.board.state import Upkeep
from harness.board.workspace import AgentStep, Breach, StepKind, Workspace
from harness.calling.plan import VALUE_OFFSET, Argument, Plan, Role, linked
from harness.calling.values import Array
from harness.errors import NoRoom
from harness.target.backend import Setup

STACK_PAINT = 0xC5C5C5C5

_LEAST_GAP = 4  # bytes on either side of a buffer
_QUEUE_BYTES = 8192  # of inputs and results; with more, the line's latency no longer matters
_HEADER_BYTES = 18  # of the request that started the run, which the agent still needs


class Order(NamedTuple):
    """All that a job is made from."""

    plan: Plan
    setup: Setup | None  # None for a plain call, which may change what it likes but not stray
    upkeep: Upkeep | None  # None for a stream, in which nothing is put back
    moved: bool = False  # the buffers lie elsewhere than usual, and in reverse order


@dataclass
class Job:
    """An order as the agent carries it out."""

    order: Order
    outer: list[AgentStep] = field(default_factory=list)  # taken before and after the rows of a frame
    each: list[AgentStep] = field(default_factory=list)  # taken for every row
    once: list[AgentStep] = field(default_factory=list)  # taken when the job is loaded, after `first_writes`
    first_writes: list[tuple[int, bytes]] = field(default_factory=list)
    arguments: bytearray = field(default_factory=bytearray)  # the stack and registers of a call
    homes: dict[Argument, int] = field(default_factory=dict)  # where each buffer is
    inputs: list[tuple[int, int, int]] = field(default_factory=list)  # address, and its bytes of a row
    returned: list[Span] = field(default_factory=list)  # offset in a result and size, of what comes back
    results: int = 0  # the address of a sum of all results' bytes, which the results follow
    result_bytes: int = 0
    most_rows: int = 1

    def writes(self, rows: Array) -> list[tuple[int, bytes]]:
        rows = linked(rows, self.order.plan.pointers(Role.INPUT, self.homes))
        return [(address, rows[:, start:end].tobytes()) for address, start, end in self.inputs]

    def unpack(self, data: bytes) -> tuple[Array, Array]:
        """The ticks of each row, and its result but for the counts."""
        result = self.order.plan.result
        rows = np.frombuffer(data, np.uint8).reshape(-1, self.result_bytes)
        records = np.zeros((len(rows), result.itemsize), np.uint8)
        start = 4
        for offset, size in self.returned:
            records[:, offset : offset + size] = rows[:, start : start + size]
            start += size
        return rows[:, :4].copy().view("<u4")[:, 0], records.view(result)[:, 0]


def make_job(order: Order, space: Workspace, stack: Span) -> Job:
    """`stack` is the part to paint."""
    plan = order.plan
    # How much room the steps and copies take does not depend on where the buffers are, so a draft measures it.
    draft = _Builder(order, space, stack, 0, dict.fromkeys(plan.buffers, 0), 1)
    steps = max(len(draft.job.outer) + len(draft.job.each), len(draft.job.once))
    result_bytes = draft.job.result_bytes
    fixed = space.end_of(steps) + draft.free - space.end_of(0) - plan.row_bytes - result_bytes + 4
    padded = sum(buffer.form.nbytes + 7 + _LEAST_GAP for buffer in plan.buffers) + _LEAST_GAP
    room = space.end - fixed - padded
    if room < result_bytes:
        raise NoRoom(
            f"{plan.function.name} needs {fixed + padded + result_bytes - space.start:,} bytes of the agent's "
            f"workspace, which has {space.end - space.start:,}; {space.advice}"
        )
    row_bytes = plan.row_bytes + result_bytes
    queued = min(room * 7 // 8 // row_bytes, max(_QUEUE_BYTES // row_bytes, 1) if order.setup else 1)
    first = fixed + (queued * row_bytes or result_bytes)
    gap = _LEAST_GAP + (space.end - first - padded) // (len(plan.buffers) + 1) // (3 if order.moved else 1)
    homes = {}
    for buffer in plan.buffers[:: -1 if order.moved else 1]:
        first += gap
        homes[buffer] = first + (buffer.form.skew - first) % 8
        first = homes[buffer] + buffer.form.nbytes
    return _Builder(order, space, stack, steps, homes, queued).job


class _Builder:
    """Makes the steps of a job, given where its buffers are. With no queue, the host writes inputs to their homes."""

    def __init__(
        self, order: Order, space: Workspace, stack: Span, steps: int, homes: dict[Argument, int], queued: int
    ) -> None:
        self._plan = plan = order.plan
        self._space = space
        self.free = space.end_of(steps)
        self.job = job = Job(order, homes=homes, most_rows=max(queued, 1))
        self._gathered: list[tuple[int, int, int]] = []  # home, offset in the row, size
        self._sent: list[Span] = [(space.ticks, 4)]
        self._changeable: list[Span] = []  # what the function may alter, and the next row must find as it was
        self._constants = linked(
            np.frombuffer(order.setup.constants if order.setup else b"", np.uint8), plan.pointers(Role.CONSTANT, homes)
        ).tobytes()
        if plan.value_words:
            self._sent.append((space.value_at(plan), plan.value_bytes))
            job.returned.append((VALUE_OFFSET, plan.value_bytes))
        self._place_data()
        self._place_arguments()

        upkeep = self._keep_up(order.upkeep) if order.upkeep is not None else []
        self._queue_inputs(queued)
        sealed = space.header, self.free - space.header
        checks = self._check_manners() if order.setup else []
        job.outer.append(AgentStep(StepKind.SUM, self._take(4), *sealed))
        job.each += [AgentStep(StepKind.CALL), *checks, *self._send_results(), *upkeep]
        self._paint(stack)

    def _take(self, size: int) -> int:
        self.free += size
        return self.free - size

    def _place_data(self) -> None:
        plan, job = self._plan, self.job
        for argument in plan.buffers + plan.in_place:
            form = argument.form
            home = plan.address(argument, job.homes)
            if form.role is Role.INPUT:
                self._gathered.append((home, argument.offset, form.nbytes))
            elif form.role is Role.CONSTANT:
                job.first_writes.append((home, self._constants[argument.offset :][: form.nbytes]))
                self._changeable += [] if form.read_only else [(home, form.nbytes)]
            elif form.by_pointer:
                job.each.append(AgentStep(StepKind.FILL, home, 0, form.nbytes))
            elif not self._is_overwritten(argument):  # an output that the function may leave as it found it
                self._changeable.append((home, form.nbytes))
            if form.role is Role.OUTPUT:
                self._sent.append((home, form.nbytes))
                job.returned.append((argument.offset, form.nbytes))

    def _is_overwritten(self, output: Argument) -> bool:
        """Whether every row brings the bytes that an output without a buffer of its own starts with."""
        form = output.form
        if form.within[0] is not None:
            return self._plan.arguments[form.within[0]].form.role is Role.INPUT
        inputs = [a.form for a in self._plan.in_place if a.form.role is Role.INPUT]
        return any((other.within, other.nbytes) == (form.within, form.nbytes) for other in inputs)

    def _place_arguments(self) -> None:
        space, job = self._space, self.job
        job.arguments = space.leftovers(1 + sum(self._plan.dead_stack[:4]) if self._plan.dead_stack else 0)
        for argument in self._plan.arguments:
            for number, word in enumerate(argument.words):
                slot = space.slot(word)
                offset = argument.offset + number * space.word
                if argument.form.by_pointer:
                    data = job.homes[argument].to_bytes(space.word, "little")
                elif argument.form.role is Role.INPUT:
                    self._gathered.append((slot, offset, space.word))
                    continue
                else:
                    data = self._constants[offset : offset + space.word]
                job.arguments[slot - space.given : slot - space.given + len(data)] = data

    def _keep_up(self, upkeep: Upkeep) -> list[AgentStep]:
        steps = [AgentStep(StepKind.FILL, address, 0, size) for address, size in upkeep.zeroed]
        for address, size in [*upkeep.copied, *self._changeable]:
            copy = self._take(size)
            self.job.once.append(AgentStep(StepKind.GATHER, copy, address, size))
            steps.append(AgentStep(StepKind.GATHER, address, copy, size))
        for address, size in upkeep.watched:
            reference = self._take(4)
            self.job.once.append(AgentStep(StepKind.SUM, reference, address, size))
            steps.append(AgentStep(StepKind.WATCH, reference, address, size, finding=Breach.VARIABLE))
        return steps

    def _queue_inputs(self, queued: int) -> None:
        job, row_bytes = self.job, self._plan.row_bytes
        if not queued:
            job.inputs = [(home, offset, offset + size) for home, offset, size in self._gathered]
            return
        queue = self._take(queued * row_bytes)
        job.inputs = [(queue, 0, row_bytes)]
        job.each += [AgentStep(StepKind.GATHER, home, queue + at, size, row_bytes) for home, at, size in self._gathered]
        if job.order.setup:  # or a stray zero would not show in the part that a short frame leaves unused
            job.once.append(AgentStep(StepKind.FILL, queue, STACK_PAINT, queued * row_bytes))

    def _check_manners(self) -> list[AgentStep]:
        """A prediction must leave its const inputs, its caller's registers and the interrupt mask as they were."""
        plan, space = self._plan, self._space
        offset, size = space.kept
        steps = [
            AgentStep(StepKind.COMPARE, space.after + offset, space.before + offset, size, finding=Breach.REGISTER)
        ]
        outputs = [(plan.address(a, self.job.homes), a) for a in plan.in_place if a.form.role is Role.OUTPUT]
        holders = {plan.arguments[a.form.within[0]] for _, a in outputs if a.form.within[0] is not None}
        for buffer in plan.buffers:
            form = buffer.form
            if form.read_only and form.role in (Role.INPUT, Role.CONSTANT) and buffer not in holders:
                watch = AgentStep(StepKind.WATCH, self._take(4), self.job.homes[buffer], form.nbytes)
                self.job.each.append(watch._replace(kind=StepKind.SUM))
                steps.append(watch._replace(finding=Breach.CONST_INPUT, subject=form.name))
        return steps

    def _send_results(self) -> list[AgentStep]:
        job = self.job
        job.result_bytes = sum(size for _, size in self._sent)
        job.results = self._take(4 + job.most_rows * job.result_bytes)
        job.outer.append(AgentStep(StepKind.GATHER, job.results, self._space.total, 4))
        steps = []
        to = job.results + 4
        for address, size in self._sent:
            steps.append(AgentStep(StepKind.SCATTER, to, address, size, job.result_bytes))
            to += size
        return steps

    def _paint(self, stack: Span) -> None:
        job, space = self.job, self._space
        start, stride = job.results + 4, job.result_bytes  # results take the place of the first paint, row by row
        for home, size in [*sorted((home, b.form.nbytes) for b, home in job.homes.items()), (space.end, 0)]:
            job.outer.append(AgentStep(StepKind.PAINT, start, 0, home - start, stride))
            start = home + size
            stride = 0
        job.outer.append(AgentStep(StepKind.PAINT, space.frame[0] + _HEADER_BYTES, 0, space.frame[1] - _HEADER_BYTES))

        floor, size = stack
        dead = self._plan.dead_stack
        paint = int.from_bytes(bytes(byte or 0x3B for byte in (dead * 4)[-4:]), "little") if dead else STACK_PAINT
        job.outer.append(AgentStep(StepKind.FILL, floor, paint, size))
        if dead:  # a survey also paints again
            depth = min(len(dead) + -len(dead) % space.word, size)
            job.each.append(AgentStep(StepKind.SURVEY, floor + size - depth, paint, depth))
