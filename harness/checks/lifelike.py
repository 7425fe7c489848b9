"""Run a sample of a check's rows as a chip that has been running for a week would meet them.

A check's own rows each start from the same state, with zeros in their buffers and on the stack. Here they meet dirty
memory and poorly aligned buffers, and then run one after another with nothing undone, which is called their history.
"""

from dataclasses import replace

import numpy as np

from harness.calling.conditions import PATTERNS, Conditions
from harness.calling.values import Array
from harness.checks import blame
from harness.checks.failure import failure, show
from harness.checks.leaks import heap_end, report_leak
from harness.checks.rerun import Attempt, Problem, Reruns, Symptom, first_difference
from harness.checks.sample import Sample
from harness.checks.trial import Trial
from harness.errors import NoRoom
from harness.target.listening import Batch
from harness.target.results import Results

_SHARE = 0.15  # of the nominal seconds that the check's own rows took
# However short a check is, its reruns may take this many nominal seconds, or as long as these round trips to a board.
_LEAST_SECONDS = 0.001
_LEAST_SECONDS_TO_SEARCH = 0.012  # where the harness chose the inputs, and times the effort
_LEAST_ROUND_TRIPS = 8
_MOST_DIRTY_ROWS = 2048
_MOST_HISTORY_ROWS = 70_000  # enough to wrap a counter of 16 bits
_MOST_BYTES = 32 << 20  # of the rows and results of one run
_FEW_ROWS = 16  # as many as hold all of the extreme ones


def examine(trial: Trial, sample: Sample | Batch, effort: float) -> None:
    """Raise if a row then faults, breaks the budget, or gives another output. A `Batch` is run whole and in order."""
    rehearsal = trial.model.rehearsal
    if isinstance(sample, Sample) and not sample.seen:
        return
    per_run = trial.model.target.costs.per_run
    least = max(_LEAST_SECONDS, effort * _LEAST_SECONDS_TO_SEARCH, _LEAST_ROUND_TRIPS * per_run)
    seconds = max(_SHARE * trial.seconds, least)
    affordable = int(seconds / trial.seconds_per_further_row())
    if rehearsal is None:
        _other_order(trial, sample.rows(max(affordable // 2, 2)) if isinstance(sample, Sample) else sample)
        return

    # A tenth of the time goes to the clean run and to each pattern, and the rest to the history.
    plan = rehearsal.bound.plan
    blank_bytes = sum(piece.form.nbytes for piece in rehearsal.bound.layout.pieces if piece.is_blank)
    by_size = _MOST_BYTES // (plan.row_bytes + blank_bytes + plan.result.itemsize)
    dirty_seconds = trial.seconds_per_further_row() + blank_bytes * (trial.model.target.costs.per_byte + 1e-9)
    each = max(min(int(seconds / (6 if trial.stream else 10) / dirty_seconds), _MOST_DIRTY_ROWS, by_size), 1)
    wanted = max(each, blame.MOST_PASTED_ROWS, 0 if trial.stream else min(len(PATTERNS) * each, _FEW_ROWS))
    reruns = Reruns(trial, rehearsal, sample.rows(wanted) if isinstance(sample, Sample) else sample)
    if not len(reruns):
        return
    if trial.stream or len(reruns) <= 2 or not isinstance(sample, Sample):
        each = len(reruns)
    _dirty(reruns, min(each, len(reruns)))
    spent = len(reruns) + len(PATTERNS) * min(each, len(reruns))
    _history(reruns, max(affordable - spent, 0))


def _other_order(trial: Trial, rows: Batch) -> None:
    """For firmware that is reached through its own protocol, whose memory can be neither dirtied nor restored."""
    if trial.stream:
        return
    forward = trial.model.run(*rows).outputs
    backward = trial.model.run(*(array[::-1] for array in rows)).outputs
    for first, second in zip(forward, backward, strict=True):
        if (row := first_difference(first, second[::-1])) is not None:
            headline = f"the output of {trial.model.name} depends on earlier predictions"
            lines = [
                ("in order", show(first[row])),
                ("reversed", show(second[::-1][row])),
                ("remedy", "reset its state in each prediction; if it is meant to be remembered, pass stream=True"),
            ]
            raise failure(trial, headline, rows, lines, "with rows run in another order", trial.again, paste=False)


def _dirty(reruns: Reruns, rows: int) -> None:
    """Give each pattern `rows` rows. If that is not all of the sample, they take turns."""
    assert reruns.clean is not None
    pieces = reruns.rehearsal.bound.layout.pieces
    depth = max(reruns.clean.stack_bytes, reruns.trial.summary.stack_bytes, 1)
    dirtiest = Conditions(
        dirty=frozenset(number for number, piece in enumerate(pieces) if piece.is_blank and piece.form.nbytes),
        dirty_stack_bytes=depth + -depth % 4,
        skewed=frozenset(number for number, piece in enumerate(pieces) if piece.alignment < 8),
    )
    for pattern in range(len(PATTERNS)):
        picks = np.arange(pattern * rows, (pattern + 1) * rows) % len(reruns)
        conditions = replace(dirtiest, pattern=pattern)
        # Where a board's workspace is nearly full, each kind of dirt may still fit alone.
        if not _passes(reruns, Attempt(picks, conditions, reruns.trial.stream)):
            for part in blame.single_causes(conditions):
                _passes(reruns, Attempt(picks, part, reruns.trial.stream))


def _history(reruns: Reruns, affordable: int) -> None:
    """A stream is its own history, so of one only the heap is left to watch."""
    rehearsal, trial = reruns.rehearsal, reruns.trial
    assert reruns.clean is not None
    end = heap_end(rehearsal) if reruns.clean.heap_bytes is None else None
    if trial.stream:
        report_leak(reruns, Attempt(np.arange(len(reruns)), Conditions(heap_end=end), True), None)
        return
    pieces = rehearsal.bound.layout.pieces
    plain = Conditions(renewed=rehearsal.state_buffers, restored=tuple(rehearsal.setup.state or ()))
    kept = frozenset(n for n, piece in enumerate(pieces) if piece.is_blank and piece.form.by_pointer)
    plan = rehearsal.bound.plan
    state_bytes = sum(v.size for v in plain.restored) + sum(pieces[n].form.nbytes for n in plain.renewed)
    slowdown = 1 + state_bytes * (trial.model.target.costs.per_byte + 1e-9) / trial.seconds_per_further_row()
    by_size = _MOST_BYTES // (plan.row_bytes + state_bytes + plan.result.itemsize)
    picks = _order(reruns, min(int(affordable / slowdown), _MOST_HISTORY_ROWS, by_size))
    for conditions in (replace(plain, kept=kept, heap_end=end), plain):
        attempt = Attempt(picks, conditions, True)
        if results := _passes(reruns, attempt):
            report_leak(reruns, attempt, results)
            return
    # The board has no room to restore the state in a stream. Its own way of doing so still shows another order.
    _passes(reruns, Attempt(picks, Conditions(), False))


def _order(reruns: Reruns, rows: int) -> Array:
    """The sample as it ran and its first row again; then shuffled; then its lowest and its highest row, many times.

    Long runs of one extreme row are what makes a sum creep.
    """
    count = len(reruns)
    spare = max(rows - count - 1, 0)
    with np.errstate(all="ignore"):
        sums = sum(array.reshape(count, -1).sum(1, np.float64) for array in reruns.rows)
    shuffled = np.random.default_rng(0).integers(0, count, spare - spare // 3 * 2)
    return np.concatenate([np.arange(count), [0], shuffled, np.repeat([np.argmax(sums), np.argmin(sums)], spare // 3)])


def _passes(reruns: Reruns, attempt: Attempt) -> Results | None:
    """Raise what goes wrong. None means that the target has no room for the attempt."""
    trial = reruns.trial
    try:
        outcome = reruns.judge(attempt)
        if isinstance(outcome, Problem) and outcome.symptom is Symptom.OUTPUT and reruns.drop_unrepeatable_outputs():
            outcome = reruns.judge(attempt)
    except NoRoom:
        return None
    if isinstance(outcome, Problem):
        if attempt.stream and outcome.row > 1:  # the heap may have run out
            report_leak(reruns, replace(attempt, picks=attempt.picks[: outcome.row]), None, runs_out=True)
        raise blame.report(reruns, outcome)
    summary = trial.summary
    if summary.histogram and outcome.counts.max() > max(summary.histogram):
        summary.slowest_input = trial.as_input(trial.case(reruns.batch(attempt.picks), int(outcome.counts.argmax())))
    summary.add_extra(outcome)
    trial.model.target.tally(trial.model.name).add_extra(outcome)
    return outcome
