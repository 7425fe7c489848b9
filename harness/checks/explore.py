"""Run a check on inputs that the harness chooses: all that there are, a search, or the draws of a strategy."""

import datetime
import sys
from typing import Any

import numpy as np

from harness.checks.candidates import Candidates
from harness.checks.context import context
from harness.checks.failure import confirmed_failure
from harness.checks.inputs import MAX_ALL_INPUTS, count_inputs, enumerate_inputs
from harness.checks.scan import scan
from harness.checks.search import search
from harness.checks.shrink import shrink
from harness.checks.trial import SECONDS_PER_VALUE, Found, Trial
from harness.errors import HarnessError
from harness.target.capability import Capability
from harness.target.listening import Batch, Source

# What an effort of 1 buys.
_SEARCH_ROWS = 1 << 19
_STRATEGY_EXAMPLES = 1000
_SECONDS = 5  # nominal; a slow or large model gets only the rows that fit
_MOST_SKIPPED_ROWS = 4 * _SEARCH_ROWS  # that do not meet `where=`
_MOST_SWEEP_SECONDS = 120  # nominal, on a board

# However slow a model is, it gets this many rows.
_FEWEST_ROWS = 100
_FEWEST_ROWS_ON_A_BOARD = 10

# A stream is searched with short sequences, to climb on, and then with long ones, for sums that creep. The limits on
# the values in one sequence bound the search's memory.
_SHORT_SEQUENCE_ROWS = 64
_SHORT_SEQUENCE_VALUES = 1 << 18
_LONG_SEQUENCE_ROWS = 4096
_LONG_SEQUENCE_VALUES = 1 << 20
_FEWEST_SEQUENCE_ROWS = 8
_FEWEST_LONG_SEQUENCES = 8

_COSTING_ROWS = 8  # that are run to learn whether a sweep is affordable
_SURVEY_ROWS = 256  # that are run after a failure, to learn how large errors get


def is_strategy(inputs: Any) -> bool:
    """Tell whether `inputs=` is a Hypothesis strategy, without importing Hypothesis."""
    strategies = sys.modules.get("hypothesis.strategies")  # if it was never imported, `inputs` is no strategy
    return strategies is not None and isinstance(inputs, strategies.SearchStrategy)


def sweep(trial: Trial) -> None:
    """Run every possible input, and raise if one fails."""
    specs = trial.model.inputs
    target = trial.model.target
    if trial.stream:
        raise HarnessError('a stream has endlessly many inputs, so "all" cannot be run; leave inputs= out to search')
    count = count_inputs(specs)
    if count is None:
        raise HarnessError(
            f'"all" takes integer inputs with at most {MAX_ALL_INPUTS:,} combinations, but got '
            f"{', '.join(map(repr, specs))}; narrow min_value and max_value, or leave inputs= out to search"
        )
    seconds = count * trial.seconds_per_row()
    if Capability.NO_LATENCY not in target.has and seconds > _MOST_SWEEP_SECONDS * context.effort:
        duration = datetime.timedelta(seconds=round(seconds))
        raise HarnessError(
            f"all {count:,} inputs would take at least {duration} (h:mm:ss) on {target.name}; "
            "sweep in the emulator, and mark the test mcu_needs('emulator')"
        )
    trial.again = 'inputs="all"'
    if chunk := scan(trial, count, lambda start, stop: enumerate_inputs(specs, start, stop)):
        case = trial.case(chunk.batch, chunk.failed[0])
        raise _shrunk_failure(trial, case, f"in a sweep of all {count:,} inputs")
    trial.summary.covered_all = True


def explore(trial: Trial, strategy: Any, seed: int | None, examples: int | None, effort: float) -> None:
    """Draw from a strategy, or without one search, and raise if an input fails. A small domain is swept instead."""
    allowance = _Allowance(trial, examples, effort)
    if strategy is None and _can_afford_sweep(trial, allowance):
        sweep(trial)
        return

    seed = context.next_seed() if seed is None else int(seed)
    trial.summary.seed = seed
    arguments = [f"seed={seed}"] if strategy is None else ["inputs=strategy", f"seed={seed}"]
    if examples:
        arguments.append(f"examples={examples}")
    if effort != 1:
        arguments.append(f"effort={effort:g}")
    trial.again = ", ".join(arguments)

    if strategy is not None:
        from harness.checks.drawn import draw  # Hypothesis takes longer to import than a small check to run

        if found := draw(trial, strategy, allowance.most, seed, allowance.rows_left):
            how = f"by Hypothesis with seed={seed}, then shrunk"
            raise confirmed_failure(trial, found.case, how, trial.again, found.drawn)
    elif found := _search(trial, np.random.default_rng(seed), allowance, effort):
        raise _shrunk_failure(trial, found.case, f"by the search with seed={seed}")


class _Allowance:
    """How many rows a search or a strategy may run. That follows what a row has cost so far, unless it is stated."""

    def __init__(self, trial: Trial, examples: int | None, effort: float) -> None:
        self._trial = trial
        self._is_stated = examples is not None
        self._seconds = _SECONDS * effort
        self._draws = trial.source is Source.STRATEGY
        usual = _STRATEGY_EXAMPLES if self._draws else _SEARCH_ROWS
        self.most = examples or max(round(usual * effort), 1)  # rows of a search, or examples of a strategy
        self._fewest = _FEWEST_ROWS if Capability.NO_LATENCY in trial.model.target.has else _FEWEST_ROWS_ON_A_BOARD
        rows_in_time = _SECONDS / SECONDS_PER_VALUE / sum(spec.size for spec in trial.model.inputs)
        self._most_skipped = max(min(_MOST_SKIPPED_ROWS, rows_in_time) * effort, examples or 0)

    def rows_in_all(self) -> int:
        if self._is_stated:
            return sys.maxsize if self._draws else self.most  # Hypothesis counts its examples itself
        affordable = max(int(self._seconds / self._trial.seconds_per_row()), self._fewest)
        if self._draws and self._trial.stream:  # where one example is many rows
            return affordable
        return min(self.most, affordable)

    def rows_left(self, share: float = 1) -> int:
        """Return how many more rows may run within a share of the allowance, and keep the progress bar's end right."""
        trial = self._trial
        if trial.summary.inputs_skipped > self._most_skipped * share:
            return 0
        rows = self.rows_in_all()
        trial.progress.total = self.most if self._draws and not trial.stream else rows
        return max(int(rows * share) - trial.summary.inputs_tried, 0)


def _can_afford_sweep(trial: Trial, allowance: _Allowance) -> bool:
    """Tell whether the allowance covers every possible input. A few are run to learn their cost, and may fail."""
    count = None if trial.stream else count_inputs(trial.model.inputs)
    if count is None or count > allowance.most:
        return False
    batch = enumerate_inputs(trial.model.inputs, count // 2, min(count // 2 + _COSTING_ROWS, count))
    if failed := trial.failures(batch):
        raise _shrunk_failure(trial, trial.case(batch, failed[0]), "by the search")
    return count <= allowance.rows_in_all()


def _search(trial: Trial, rng: np.random.Generator, allowance: _Allowance, effort: float) -> Found | None:
    if not trial.stream:
        return search(trial, rng, None, allowance.rows_left, effort)
    values = sum(spec.size for spec in trial.model.inputs)
    short = min(_SHORT_SEQUENCE_ROWS, max(_SHORT_SEQUENCE_VALUES // values, _FEWEST_SEQUENCE_ROWS), allowance.most)
    if found := search(trial, rng, short, lambda: allowance.rows_left(0.5), effort):
        return found
    long = min(_LONG_SEQUENCE_ROWS, max(_LONG_SEQUENCE_VALUES // values, _FEWEST_SEQUENCE_ROWS))
    long = max(min(long, allowance.rows_left() // _FEWEST_LONG_SEQUENCES), 1)
    return search(trial, rng, long, allowance.rows_left, effort)


def _shrunk_failure(trial: Trial, case: Batch, found: str) -> Exception:
    """Shrink a failing case towards zero, and return the exception to raise."""
    if trial.largest_error and not trial.stream:
        # A first failure is often a slight one, so a spread of inputs is run only to learn how large errors get.
        rng = np.random.default_rng(0)
        rows = min(_SURVEY_ROWS, trial.chunk_rows())
        with np.errstate(all="ignore"):
            survey = tuple(
                Candidates(spec, spec.shape, rng).fresh(rows).reshape(-1, *spec.shape) for spec in trial.model.inputs
            )
        trial.failures(survey)
    return confirmed_failure(trial, shrink(trial, case), f"{found}, then shrunk", trial.again)
