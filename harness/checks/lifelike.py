"""Run a sample of a check's rows as a chip that has been running for a week would meet them.

A check's own rows each start from the same state, with zeros in their buffers and on the stack. Here they first meet
*dirt*: buffers and a stack that are full of a pattern, and buffers with the least alignment that their types allow.
Then they run one after another with nothing undone, which is their *history*. `leaks` watches the heap meanwhile, and
`ageing` reaches beyond the history's end. `blame` finds out what a problem depends on.
"""

from dataclasses import replace

import numpy as np

from harness.calling.conditions import PATTERNS, Conditions
from harness.calling.values import Array
from harness.checks import blame
from harness.checks.aged_rows import AgedRow
from harness.checks.aged_streams import AgedStream
from harness.checks.failure import confirmed_failure, failure
from harness.checks.formatting import show
from harness.checks.leaks import fail_if_heap_keeps_growing, fail_if_heap_ran_out, heap_end
from harness.checks.rerun import Attempt, Problem, Reruns, Symptom, rows_with_other_bits
from harness.checks.sample import Sample
from harness.checks.trial import Trial
from harness.errors import HarnessError, NoRoom
from harness.target.listening import Batch, Source
from harness.target.rehearsal import Rehearsal
from harness.target.results import Results

# The reruns get a share of the nominal seconds of the check's own rows, but at least the largest of the three others.
_SHARE = 0.15
_LEAST_SECONDS = 0.001
_LEAST_SECONDS_PER_EFFORT = 0.012  # where the harness chose the inputs
_LEAST_ROUND_TRIPS = 8  # to a board

# The part of that time for the clean run, and again for each pattern. The rest goes to the history, if there is one.
_SHARE_PER_PATTERN = 1 / 10
_SHARE_PER_PATTERN_OF_STREAM = 1 / 6

_SECONDS_PER_COPIED_BYTE = 1e-9  # nominal, on the host
_MOST_DIRTY_ROWS = 2048  # for each pattern
_MOST_HISTORY_ROWS = 70_000  # enough to wrap a counter of 16 bits
_MOST_BYTES = 32 << 20  # of the rows and results of one run
_EXTREME_ROWS = 16  # a sample of this many holds all of the extreme ones


def examine(trial: Trial, sample: Sample | Batch, effort: float) -> None:
    """Raise if a row that has passed faults, breaks the budget or gives another output, in dirt or in its history.

    A `Batch`, which is a saved failure, is run whole and in order. `effort` is 0 where the test gave the rows.
    """
    if isinstance(sample, Sample) and not sample.seen:
        return
    round_trips = _LEAST_ROUND_TRIPS * trial.model.target.costs.per_run
    seconds = max(_SHARE * trial.seconds, _LEAST_SECONDS, effort * _LEAST_SECONDS_PER_EFFORT, round_trips)
    affordable_rows = int(seconds / trial.seconds_per_further_row())
    rehearsal = trial.model.rehearsal
    if rehearsal is None:
        if not trial.stream:
            _run_both_ways(trial, sample.rows(max(affordable_rows // 2, 2)) if isinstance(sample, Sample) else sample)
        return

    per_pattern = _rows_per_pattern(trial, rehearsal, seconds)
    wanted = max(per_pattern, blame.MOST_PASTED_ROWS)
    if not trial.stream:  # where the patterns can take turns, so that between them they meet every extreme row
        wanted = max(wanted, min(len(PATTERNS) * per_pattern, _EXTREME_ROWS))
    reruns = Reruns(trial, rehearsal, sample.rows(wanted) if isinstance(sample, Sample) else sample)
    if reruns.failing_sequence and trial.source is Source.SEARCH:  # where any sequence within the bounds is valid
        found = "with a sample of the search's rows run as one sequence"
        raise confirmed_failure(trial, reruns.failing_sequence, found, trial.again)
    if not len(reruns):
        return
    if trial.stream or len(reruns) <= 2 or not isinstance(sample, Sample):
        per_pattern = len(reruns)
    per_pattern = min(per_pattern, len(reruns))
    _run_in_dirt(reruns, per_pattern)
    _run_history(reruns, max(affordable_rows - len(reruns) - len(PATTERNS) * per_pattern, 0))


def _rows_per_pattern(trial: Trial, rehearsal: Rehearsal, seconds: float) -> int:
    dirty_bytes = sum(piece.form.nbytes for piece in rehearsal.bound.layout.pieces if piece.is_blank)
    share = _SHARE_PER_PATTERN_OF_STREAM if trial.stream else _SHARE_PER_PATTERN
    return max(min(_rows_that_fit(trial, rehearsal, seconds * share, dirty_bytes), _MOST_DIRTY_ROWS), 1)


def _rows_that_fit(trial: Trial, rehearsal: Rehearsal, seconds: float, extra_bytes: int) -> int:
    """Return how many rows one run can have within its time and memory, if each carries `extra_bytes` more."""
    per_byte = trial.model.target.costs.per_byte + _SECONDS_PER_COPIED_BYTE
    by_time = int(seconds / (trial.seconds_per_further_row() + extra_bytes * per_byte))
    plan = rehearsal.bound.plan
    return min(by_time, _MOST_BYTES // (plan.row_bytes + extra_bytes + plan.result.itemsize))


def _run_both_ways(trial: Trial, rows: Batch) -> None:
    """Raise if rows give other outputs backwards than forwards.

    This is all that can be done for firmware that is reached through its own protocol, whose memory can be neither
    dirtied nor restored.
    """
    forward = trial.model.run(*rows).outputs
    backward = [output[::-1] for output in trial.model.run(*(array[::-1] for array in rows)).outputs]
    for first, second in zip(forward, backward, strict=True):
        differs = rows_with_other_bits(first, second)
        if differs.any():
            row = int(differs.argmax())
            headline = f"the output of {trial.model.name} depends on earlier predictions"
            lines = [
                ("in order", show(first[row])),
                ("reversed", show(second[row])),
                ("remedy", "reset its state in each prediction; if it is meant to be remembered, pass stream=True"),
            ]
            raise failure(trial, headline, rows, lines, "with rows run in another order", trial.again, paste=False)


def _run_in_dirt(reruns: Reruns, rows: int) -> None:
    """Give each pattern `rows` rows. If that is not all of the sample, the patterns take turns through it."""
    trial = reruns.trial
    pieces = reruns.rehearsal.bound.layout.pieces
    depth = max(reruns.clean.stack_bytes, trial.summary.stack_bytes, 1)
    all_dirt = Conditions(
        dirty=frozenset(number for number, piece in enumerate(pieces) if piece.is_blank and piece.form.nbytes),
        dirty_stack_bytes=depth + -depth % 4,  # in whole words
        skewed=frozenset(number for number, piece in enumerate(pieces) if piece.alignment < 8),
    )
    for pattern in range(len(PATTERNS)):
        picks = np.arange(pattern * rows, (pattern + 1) * rows) % len(reruns)
        conditions = replace(all_dirt, pattern=pattern)
        try:
            _require_pass(reruns, Attempt(picks, conditions, trial.stream))
        except NoRoom:
            _run_each_kind_of_dirt(reruns, picks, conditions)


def _run_each_kind_of_dirt(reruns: Reruns, picks: Array, conditions: Conditions) -> None:
    """Try one kind at a time, for a board whose workspace is too full for all. One that fits in no way is an error."""
    for part in blame.single_causes(conditions):
        try:
            _require_pass(reruns, Attempt(picks, part, reruns.trial.stream))
        except NoRoom as error:
            raise HarnessError(
                f"{reruns.trial.model.name} passes on clean memory, but there is no room to try whether it depends on "
                f"{blame.describe_dirt(reruns, part)}: {error}"
            ) from None


def _run_history(reruns: Reruns, affordable_rows: int) -> None:
    """Run rows one after another. A stream is its own history, so of one only the heap and the counters are left."""
    trial = reruns.trial
    rehearsal = reruns.rehearsal
    end_of_heap = heap_end(rehearsal) if reruns.clean.heap_bytes is None else None
    if trial.stream:
        fail_if_heap_keeps_growing(reruns, Attempt(np.arange(len(reruns)), Conditions(heap_end=end_of_heap), True))
        AgedStream.check(reruns, Conditions(), _highest_and_lowest(reruns))
        return

    # What `state=` names is put back before each row.
    plain = Conditions(renewed=rehearsal.state_buffers, restored=tuple(rehearsal.setup.state or ()))
    state_bytes = sum(variable.size for variable in plain.restored)
    state_bytes += sum(rehearsal.bound.layout.pieces[number].form.nbytes for number in plain.renewed)
    rows = _rows_that_fit(trial, rehearsal, affordable_rows * trial.seconds_per_further_row(), state_bytes)
    extremes = _highest_and_lowest(reruns)
    picks = _order_of_history(len(reruns), extremes, min(rows, _MOST_HISTORY_ROWS))
    for conditions in (replace(plain, kept=reruns.blank_buffers(), heap_end=end_of_heap), plain):
        attempt = Attempt(picks, conditions, True)
        try:
            results = _require_pass(reruns, attempt)
        except NoRoom:
            continue
        fail_if_heap_keeps_growing(reruns, attempt, results)
        AgedRow.check(reruns, conditions, extremes)
        return
    # The board has no room to restore the state in a stream. Its own way of doing so still shows another order.
    _require_pass(reruns, Attempt(picks, Conditions(), False))
    AgedRow.check(reruns, plain, extremes)


def _highest_and_lowest(reruns: Reruns) -> list[int]:
    """Return the two rows of the sample whose values add up to the most and to the least."""
    with np.errstate(all="ignore"):
        sums = sum(array.reshape(len(reruns), -1).sum(1, np.float64) for array in reruns.rows)
    return [int(np.argmax(sums)), int(np.argmin(sums))]


def _order_of_history(count: int, extremes: list[int], rows: int) -> Array:
    """Return about `rows` picks from a sample of `count` rows.

    They are the sample as it ran, and its first row again. What is left goes in equal parts to the sample shuffled, and
    to each extreme row repeated, since long runs of one extreme row are what makes a sum creep.
    """
    spare = max(rows - count - 1, 0)
    repeated = np.repeat(extremes, spare // 3)
    shuffled = np.random.default_rng(0).integers(0, count, spare - len(repeated))
    return np.concatenate([np.arange(count), [0], shuffled, repeated])


def _require_pass(reruns: Reruns, attempt: Attempt) -> Results:
    """Run an attempt, and raise what goes wrong. If nothing does, its cycles and memory go into the summary."""
    outcome = reruns.judge(attempt)
    if isinstance(outcome, Problem) and outcome.symptom is Symptom.OUTPUT and reruns.drop_unrepeatable_outputs():
        outcome = reruns.judge(attempt)
    if isinstance(outcome, Problem):
        if attempt.stream and outcome.row > 1:
            fail_if_heap_ran_out(reruns, replace(attempt, picks=attempt.picks[: outcome.row]))
        raise blame.blamed_failure(reruns, outcome)
    reruns.add_to_summary(attempt, outcome)
    return outcome
