"""A board's most watchful way to run rows, for stray reads and writes that one run cannot show."""

from collections.abc import Callable

import numpy as np

from harness.board.frames import FrameFailure, Frames, stray_write
from harness.board.job import Job
from harness.board.session import Session
from harness.board.workspace import AgentStep, StepKind
from harness.calling.plan import VALUE_OFFSET
from harness.calling.values import Array

_MOST_UNUSED_BYTES = 1 << 20  # that are painted; no microcontroller has more in one piece
_CONFIRMATIONS = 4  # of a depth that moves with the buffers, since an interrupt may once deepen the stack by as much


def audit(session: Session, frames: Frames, predict: Callable[[bool], tuple[Job, Array]]) -> FrameFailure | None:
    """Run the rows three times, each under other paint, and the last time with their buffers moved.

    `predict` runs them one to a frame, and takes whether to move the buffers. Meanwhile the RAM that nothing uses is
    painted too. So a stray write shows even if it once wrote the paint itself, or once landed in another buffer.
    """
    start, size = frames.unused
    size = min(size, _MOST_UNUSED_BYTES)
    jobs, results = [], []
    for moved, paint in ((False, 0x9B), (False, None), (True, 0x64)):
        if paint and size > 0:
            session.take([AgentStep(StepKind.FILL, start, paint * 0x01010101, size)])
        job, result = predict(moved)
        if paint and size > 0 and (address := session.first_change((start, size), paint)) is not None:
            return FrameFailure(stray_write(job, address), 0)
        jobs.append(job)
        results.append(result)

    if (rows := np.flatnonzero(differs(results[0], results[1]))).size:
        cause = (
            "the same input gave other outputs when only the bytes around its buffers were changed. "
            "Look for a read outside a buffer, or of a peripheral or a variable that interrupts change"
        )
        return FrameFailure(cause, int(rows[0]))

    # A write into the stack's paint passes for a deep stack, but that would not move with the buffers.
    depth = results[0]["stack"].astype(np.int64)
    for buffer, home in jobs[0].homes.items():
        shift = home - jobs[2].homes[buffer]
        follows = (shift != 0) & (results[1]["stack"] == depth) & (results[2]["stack"] == depth + shift)
        for _ in range(_CONFIRMATIONS):
            if follows.any():
                follows &= predict(True)[1]["stack"] == depth + shift
        if follows.any():
            row = int(follows.argmax())
            return FrameFailure(stray_write(jobs[0], frames.stack_top - int(depth[row])), row)
    return None


def differs(results: Array, others: Array) -> Array:
    """Whether each row's return value or outputs differ."""
    first, second = (part.view(np.uint8).reshape(len(part), -1)[:, VALUE_OFFSET:] for part in (results, others))
    return np.asarray((first != second).any(axis=1))
