"""Turn a plan into the agent's job: a layout of its workspace, and the steps that it takes for each row.

In order, the workspace holds the steps, copies of what is put back, a queue of inputs, the results, and the call's
buffers, which are spread over all that is left. A buffer's address is its *home*. A run paints every byte around the
buffers and checks the paint afterwards, and a checksum seals the rest. So a stray write shows anywhere there.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from harness.board.link import REQUEST_HEADER_BYTES, Write
from harness.board.session import scattering
from harness.board.spans import Span, between
from harness.board.state import Upkeep
from harness.board.workspace import SUM_BYTES, TICKS_BYTES, AgentStep, Breach, StepKind, Workspace, repeated
from harness.calling.plan import VALUE_OFFSET, Argument, Plan, Role, linked
from harness.calling.values import Array
from harness.errors import NoRoom
from harness.target.backend import Setup

_STACK_PAINT = repeated(0xC5)
_NOT_ZERO = 0x3B  # in a dirty stack's paint, in the place of a zero, which a function is likely to write
_LEAST_GAP = 4  # bytes on either side of a buffer
_ALIGNMENT = 8  # of a buffer, but for its skew
_QUEUE_BYTES = 8192  # of inputs and results; with more, the line's latency no longer matters


class Order(NamedTuple):
    """All that a job is made from."""

    plan: Plan
    setup: Setup | None = None  # None for a plain call, which may change what it likes but not stray
    upkeep: Upkeep | None = None  # None for a plain call or a stream, in which nothing is put back
    moved: bool = False  # the buffers lie elsewhere than usual, and in reverse order


class _InputPart(NamedTuple):
    """Some bytes of each row of inputs, and where they go."""

    address: int
    offset: int  # in the row
    size: int


@dataclass
class Job:
    """An order as the agent carries it out."""

    order: Order
    homes: dict[Argument, int]
    most_rows: int  # of one frame
    outer: list[AgentStep] = field(default_factory=list)  # taken before and after the rows of a frame
    each: list[AgentStep] = field(default_factory=list)  # taken for every row
    once: list[AgentStep] = field(default_factory=list)  # taken when the job is loaded, after `first_writes`
    first_writes: list[Write] = field(default_factory=list)
    arguments: bytearray = field(default_factory=bytearray)  # the stack and registers of a call
    inputs: list[_InputPart] = field(default_factory=list)  # what the host writes for each frame
    returned: list[Span] = field(default_factory=list)  # where in a `Plan.result` go the bytes after a row's ticks
    results: int = 0  # the address of a sum of all results' bytes, which the results follow
    result_bytes: int = 0  # of one row

    def writes(self, rows: Array) -> list[Write]:
        """Return the writes that bring a frame's inputs to the board."""
        rows = linked(rows, self.order.plan.pointers(Role.INPUT, self.homes))
        return [(address, rows[:, offset : offset + size].tobytes()) for address, offset, size in self.inputs]

    def unpack(self, data: bytes) -> tuple[Array, Array]:
        """Return the ticks of each row, and its `Plan.result` with the counts still to be filled in."""
        result = self.order.plan.result
        rows = np.frombuffer(data, np.uint8).reshape(-1, self.result_bytes)
        records = np.zeros((len(rows), result.itemsize), np.uint8)
        start = TICKS_BYTES
        for offset, size in self.returned:
            records[:, offset : offset + size] = rows[:, start : start + size]
            start += size
        return rows[:, :TICKS_BYTES].copy().view("<u4")[:, 0], records.view(result)[:, 0]


def make_job(order: Order, workspace: Workspace, stack: Span) -> Job:
    """Lay an order out in the workspace, or raise NoRoom. `stack` is the part of the stack to paint."""
    plan = order.plan
    # How much room the steps and copies take does not depend on where the buffers are, so a draft measures it.
    draft = _Builder(order, workspace, stack, steps=0, homes=dict.fromkeys(plan.buffers, 0), queued_rows=1)
    steps = max(len(draft.job.outer) + len(draft.job.each), len(draft.job.once))
    result_bytes = draft.job.result_bytes
    row_bytes = plan.row_bytes + result_bytes
    fixed_end = draft.first_free + steps * workspace.step_bytes - row_bytes + SUM_BYTES
    buffers_bytes = sum(buffer.form.nbytes + _ALIGNMENT - 1 + _LEAST_GAP for buffer in plan.buffers) + _LEAST_GAP
    room = workspace.end - fixed_end - buffers_bytes
    if room < result_bytes:
        size = workspace.end - workspace.start
        raise NoRoom(
            f"{plan.function.name} needs {size - room + result_bytes:,} bytes of the agent's "
            f"workspace, which has {size:,}; {workspace.advice}"
        )

    worthwhile_rows = max(_QUEUE_BYTES // row_bytes, 1) if order.setup else 1
    queued_rows = min(room * 7 // 8 // row_bytes, worthwhile_rows)  # the last eighth widens the gaps
    start = fixed_end + (queued_rows * row_bytes or result_bytes)
    homes = _spread_buffers(order, start, spare_bytes=workspace.end - start - buffers_bytes)
    return _Builder(order, workspace, stack, steps, homes, queued_rows).job


def _spread_buffers(order: Order, start: int, spare_bytes: int) -> dict[Argument, int]:
    """Return the home of each buffer, from `start` on and with equal gaps."""
    buffers = order.plan.buffers
    spare_per_gap = spare_bytes // (len(buffers) + 1)
    if order.moved:
        buffers = buffers[::-1]
        spare_per_gap //= 3
    homes = {}
    for buffer in buffers:
        start += _LEAST_GAP + spare_per_gap
        homes[buffer] = start + (buffer.form.skew - start) % _ALIGNMENT
        start = homes[buffer] + buffer.form.nbytes
    return homes


class _Builder:
    """Makes the steps of a job, given where its buffers are. With no queue, the host writes inputs to their homes."""

    def __init__(
        self, order: Order, workspace: Workspace, stack: Span, steps: int, homes: dict[Argument, int], queued_rows: int
    ) -> None:
        plan = order.plan
        job = Job(order, homes, most_rows=max(queued_rows, 1))
        self.job = job
        self.first_free = workspace.end_of(steps)
        self._plan = plan
        self._workspace = workspace
        self._input_parts: list[_InputPart] = []
        self._sent = [Span(workspace.ticks, TICKS_BYTES)]  # what makes up the result of a row
        self._changeable: list[Span] = []  # what the function may alter, and the next row must find as it was
        constants = np.frombuffer(order.setup.constants if order.setup else b"", np.uint8)
        self._constants = linked(constants, plan.pointers(Role.CONSTANT, homes)).tobytes()
        if plan.value_words:
            self._sent.append(Span(workspace.result_at(plan.value_words[0]), plan.value_bytes))
            job.returned.append(Span(VALUE_OFFSET, plan.value_bytes))
        self._place_data()
        self._place_arguments()

        upkeep = [] if order.upkeep is None else self._keep_up(order.upkeep)
        self._queue_inputs(queued_rows)
        sealed = between(workspace.header, self.first_free)
        checks = self._check_manners() if order.setup else []
        job.outer.append(AgentStep(StepKind.SUM, self._allocate(SUM_BYTES), sealed.address, sealed.size))
        job.each += [AgentStep(StepKind.CALL), *checks, *self._send_results(), *upkeep]
        self._paint_workspace()
        self._paint_stack(stack)

    def _allocate(self, size: int) -> int:
        address = self.first_free
        self.first_free += size
        return address

    def _place_data(self) -> None:
        """Arrange for the contents of every buffer, and of each input or output that lies inside something else."""
        plan = self._plan
        job = self.job
        for argument in plan.buffers + plan.in_place:
            form = argument.form
            data = Span(plan.address(argument, job.homes), form.nbytes)
            if form.role is Role.INPUT:
                self._input_parts.append(_InputPart(data.address, argument.offset, data.size))
            elif form.role is Role.CONSTANT:
                job.first_writes.append((data.address, self._constants[argument.offset :][: data.size]))
                if not form.read_only:
                    self._changeable.append(data)
            elif form.by_pointer:
                job.each.append(AgentStep(StepKind.FILL, data.address, 0, data.size))
            elif not self._is_overwritten(argument):  # an output that the function may leave as it found it
                self._changeable.append(data)
            if form.role is Role.OUTPUT:
                self._sent.append(data)
                job.returned.append(Span(argument.offset, data.size))

    def _is_overwritten(self, output: Argument) -> bool:
        """Whether every row brings the bytes that an output without a buffer of its own starts with."""
        form = output.form
        holder = form.within.piece
        if holder is not None:
            return self._plan.arguments[holder].form.role is Role.INPUT
        inputs = [argument.form for argument in self._plan.in_place if argument.form.role is Role.INPUT]
        return any(other.within == form.within and other.nbytes == form.nbytes for other in inputs)

    def _place_arguments(self) -> None:
        """Fill in the registers and the stacked words. Those that carry an input are left to each row."""
        workspace = self._workspace
        word_bytes = workspace.word_bytes
        job = self.job
        dead_stack = self._plan.dead_stack
        job.arguments = workspace.leftovers(1 + sum(dead_stack[:4]) if dead_stack else 0)
        for argument in self._plan.arguments:
            for number, location in enumerate(argument.words):
                address = workspace.argument_at(location)
                offset = argument.offset + number * word_bytes
                if argument.form.by_pointer:
                    word = job.homes[argument].to_bytes(word_bytes, "little")
                elif argument.form.role is Role.INPUT:
                    self._input_parts.append(_InputPart(address, offset, word_bytes))
                    continue
                else:
                    word = self._constants[offset : offset + word_bytes]
                start = address - workspace.stacked
                job.arguments[start : start + len(word)] = word

    def _keep_up(self, upkeep: Upkeep) -> list[AgentStep]:
        """Return the steps that put memory back after a row, and that then check the watched memory."""
        steps = [AgentStep(StepKind.FILL, address, 0, size) for address, size in upkeep.zeroed]
        for address, size in [*upkeep.copied, *self._changeable]:
            copy = self._allocate(size)
            self.job.once.append(AgentStep(StepKind.GATHER, copy, address, size))
            steps.append(AgentStep(StepKind.GATHER, address, copy, size))
        for address, size in upkeep.watched:
            first_sum = self._allocate(SUM_BYTES)
            self.job.once.append(AgentStep(StepKind.SUM, first_sum, address, size))
            steps.append(AgentStep(StepKind.WATCH, first_sum, address, size, breach=Breach.VARIABLE))
        return steps

    def _queue_inputs(self, queued_rows: int) -> None:
        job = self.job
        row_bytes = self._plan.row_bytes
        if not queued_rows:
            job.inputs = self._input_parts
            return
        queue = self._allocate(queued_rows * row_bytes)
        job.inputs = [_InputPart(queue, 0, row_bytes)]
        for part in self._input_parts:
            job.each.append(AgentStep(StepKind.GATHER, part.address, queue + part.offset, part.size, row_bytes))
        if job.order.setup:  # or a stray zero would not show in the part that a short frame leaves unused
            job.once.append(AgentStep(StepKind.FILL, queue, _STACK_PAINT, queued_rows * row_bytes))

    def _check_manners(self) -> list[AgentStep]:
        """Return the checks that a prediction has left its const inputs, its caller's registers and the mask alone."""
        plan = self._plan
        workspace = self._workspace
        offset, size = workspace.preserved
        after = workspace.after + offset
        steps = [AgentStep(StepKind.COMPARE, after, workspace.before + offset, size, breach=Breach.REGISTER)]
        holders = [output.form.within.piece for output in plan.in_place if output.form.role is Role.OUTPUT]
        holding_outputs = {plan.arguments[number] for number in holders if number is not None}
        for buffer in plan.buffers:
            form = buffer.form
            if form.read_only and form.role in (Role.INPUT, Role.CONSTANT) and buffer not in holding_outputs:
                before_call = AgentStep(StepKind.SUM, self._allocate(SUM_BYTES), self.job.homes[buffer], form.nbytes)
                self.job.each.append(before_call)
                steps.append(before_call._replace(kind=StepKind.WATCH, breach=Breach.CONST_INPUT, subject=form.name))
        return steps

    def _send_results(self) -> list[AgentStep]:
        """Make room for the results of a frame, and return the steps that add a row's."""
        job = self.job
        job.result_bytes = sum(span.size for span in self._sent)
        job.results = self._allocate(SUM_BYTES + job.most_rows * job.result_bytes)
        job.outer.append(AgentStep(StepKind.GATHER, job.results, self._workspace.total, SUM_BYTES))
        return scattering(self._sent, job.results + SUM_BYTES)

    def _paint_workspace(self) -> None:
        """Paint from the results to the workspace's end, around the buffers, and also the buffer for requests."""
        job = self.job
        workspace = self._workspace
        buffers = sorted(Span(home, buffer.form.nbytes) for buffer, home in job.homes.items())
        start = job.results + SUM_BYTES
        stride = job.result_bytes  # results take the place of the first paint, row by row
        for buffer in [*buffers, Span(workspace.end, 0)]:
            job.outer.append(AgentStep(StepKind.PAINT, start, 0, buffer.address - start, stride))
            start = buffer.end
            stride = 0
        # The agent still needs the header of the request that has started the run.
        rest = between(workspace.request_buffer.address + REQUEST_HEADER_BYTES, workspace.request_buffer.end)
        job.outer.append(AgentStep(StepKind.PAINT, rest.address, 0, rest.size))

    def _paint_stack(self, stack: Span) -> None:
        """Paint the stack to measure its depth. Where a plan asks for a dirty stack, the paint is that dirt."""
        dirt = self._plan.dead_stack
        if not dirt:
            self.job.outer.append(AgentStep(StepKind.FILL, stack.address, _STACK_PAINT, stack.size))
            return
        last_word = (dirt * 4)[-4:]
        paint = int.from_bytes(bytes(byte or _NOT_ZERO for byte in last_word), "little")
        self.job.outer.append(AgentStep(StepKind.FILL, stack.address, paint, stack.size))
        depth = min(len(dirt) + -len(dirt) % self._workspace.word_bytes, stack.size)
        self.job.each.append(AgentStep(StepKind.SURVEY, stack.end - depth, paint, depth))  # which also paints again
