"""Say what the firmware has done when a run of the agent ends badly, and make the `Fault` that users see."""

from collections.abc import Sequence
from typing import NamedTuple

from harness.board.job import Job
from harness.board.link import Reply, RunStatus
from harness.board.session import Crashed, Session
from harness.board.spans import Span
from harness.board.workspace import MASK, AgentStep, Breach, StepKind
from harness.calling.plan import Plan
from harness.errors import Fault

INTO_THE_AGENT = "stray write: outside every buffer of the call, into the agent's own memory"


class FrameFailure(NamedTuple):
    """Why a frame ended badly."""

    cause: str
    row: int | None = None  # in the frame; None if it may be any
    site: int | None = None  # the address of the instruction
    hung: bool = False
    changed_variable: bool = False  # which is no fault, but something to learn from
    callers: Sequence[int] = ()  # of the site's function


class FailureReporter:
    """Explains the failures of one board. A hang is taken to have cost `hang_cycles`."""

    def __init__(self, session: Session, target_name: str, hang_cycles: int) -> None:
        self.target_name = target_name
        self._session = session
        self._hang_cycles = hang_cycles

    def explain(self, crashed: Crashed, job: Job) -> FrameFailure:
        """Find out what went wrong. This may read the board, which must still be as the frame left it."""
        reply = crashed.reply
        if reply is None:
            return FrameFailure(crashed.cause, crashed.row, crashed.site, crashed.hung, callers=crashed.callers)
        if reply.status == RunStatus.NOT_CONNECTED:
            return FrameFailure("the board reset during the call, as from a wild jump, a watchdog or a dip in power")
        if reply.status == RunStatus.FAULT:
            cause = "the core faulted" if reply.detail else "stack overflow: the stack ran out of RAM"
            return FrameFailure(cause, reply.row, reply.detail or None)
        steps = job.outer + job.each
        if reply.detail >= len(steps):
            return FrameFailure(INTO_THE_AGENT)
        try:
            return self._explain_step(steps[reply.detail], job, reply)
        except Crashed:
            return FrameFailure(INTO_THE_AGENT)

    def fault(self, failure: FrameFailure, plan: Plan, row: int) -> Fault:
        """Return the error for a failure in a row of a batch."""
        fault = self._session.image.fault(failure.cause, failure.site, plan.function, self.target_name, failure.callers)
        fault.row = row
        fault.cycles = self._hang_cycles if failure.hung else 0
        return fault

    def _explain_step(self, step: AgentStep, job: Job, reply: Reply) -> FrameFailure:
        match step.breach:
            case Breach.VARIABLE:
                return FrameFailure("", reply.row, changed_variable=True)
            case Breach.CONST_INPUT:
                return FrameFailure(f"const input altered: the function wrote to argument {step.subject}", reply.row)
            case Breach.REGISTER:
                return FrameFailure(self._name_registers(step), reply.row)
            case Breach.STRAY_WRITE:
                return FrameFailure(self._name_stray_write(step, job, reply))

    def _name_registers(self, comparison: AgentStep) -> str:
        session = self._session
        before = session.read(comparison.source, comparison.size)
        after = session.read(comparison.to, comparison.size)
        names = session.workspace.changed_registers(before, after)
        causes = []
        if registers := [name for name in names if name != MASK]:
            causes.append(f"callee-saved register changed: {', '.join(registers)} must be as the caller left it")
        if MASK in names:
            mask = session.image.traits.interrupt_mask
            causes.append(f"interrupt mask changed: the function returned with {mask} other than it found it")
        return "; ".join(causes) or INTO_THE_AGENT

    def _name_stray_write(self, step: AgentStep, job: Job, reply: Reply) -> str:
        is_around_buffers = step.kind is StepKind.PAINT and step.to >= job.results
        if not (is_around_buffers and job.homes):
            return INTO_THE_AGENT
        results_bytes = step.stride * reply.row  # which have rightly replaced paint
        address = self._session.first_change(Span(step.to + results_bytes, step.size - results_bytes), reply.run)
        return INTO_THE_AGENT if address is None else stray_write(job, address)


def stray_write(job: Job, address: int) -> str:
    """Describe a write by the buffer that is nearest to it."""
    if not job.homes:
        return f"stray write: to {address:#010x}, which belongs to no variable"
    by_distance = []
    for buffer, home in job.homes.items():
        what = f"argument {buffer.form.name} ({buffer.form.nbytes:,} bytes), at byte {address - home:,}"
        if address < home:
            by_distance.append((home - address, f"buffer underrun: write before the start of {what}"))
        else:
            by_distance.append((address - home - buffer.form.nbytes, f"buffer overrun: write past the end of {what}"))
    _, cause = min(by_distance)
    return cause
