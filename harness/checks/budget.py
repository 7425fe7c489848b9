"""The check that every prediction finishes in time, and within its stack."""

import math
from collections import Counter
from typing import Any

import numpy as np

from harness.calling.values import Array, is_finite
from harness.checks.arguments import require_model
from harness.checks.deadline import Deadline, deadline_on
from harness.checks.formatting import MessageLines, labelled, show
from harness.checks.rule import Explanation, Rule, Ruling
from harness.checks.run import run_check
from harness.checks.summary import Summary
from harness.errors import HarnessError
from harness.target.capability import Capability
from harness.target.listening import Batch
from harness.target.model import Model
from harness.target.results import Results
from harness.target.target import Target

_FUNCTIONS_SHOWN = 5  # those that took most cycles


def assert_budget(
    model: Model,
    *,
    cycles: float | None = None,
    seconds: float | None = None,
    clock_hz: float | None = None,
    margin: float | None = None,
    wait_states: int | None = None,
    instructions: float | None = None,
    stack_bytes: int | None = None,
    **options: Any,
) -> Summary:
    """Require every prediction to take at most `cycles`, `seconds` at `clock_hz`, `instructions` and `stack_bytes`.

    Of `seconds`, the share `margin` must be left over, which by default is the error of the cycle model.
    `wait_states=0` states that the memory of a bare core keeps up with the clock.
    """
    arguments = {
        "cycles": cycles,
        "seconds": seconds,
        "clock_hz": clock_hz,
        "margin": margin,
        "wait_states": wait_states,
        "instructions": instructions,
        "stack_bytes": stack_bytes,
    }
    stated = {name: value for name, value in arguments.items() if value is not None}
    _validate(stated)
    require_model(model)
    target = model.target
    if cycles is not None or seconds is not None:
        if Capability.CYCLES not in target.has:
            raise _cannot_count(model)
    elif target.unit is None and not isinstance(target, Target):  # a `Target` measures the stack even with no counter
        raise _cannot_count(model)
    if instructions is not None and Capability.INSTRUCTIONS not in target.has:
        raise HarnessError(
            f"{target.name} does not count instructions; "
            "check this budget on another target, and mark the test mcu_needs('instructions')"
        )
    deadline = None if seconds is None else deadline_on(target, seconds, clock_hz, margin, wait_states)
    return run_check(model, _Budget(model, stated, deadline, options.get("stream", False)), **options)


def find_slowest(model: Model, **options: Any) -> Summary:
    """Search for the input that takes most cycles. The options are those that every check has."""
    require_model(model)
    if model.target.unit is None:
        raise _cannot_count(model)
    return run_check(model, _Budget(model, {}, None, options.get("stream", False)), **options)


def _validate(stated: dict[str, float]) -> None:
    for name, value in stated.items():
        if not is_finite(value) or value < 0 or (name == "clock_hz" and value == 0):
            raise HarnessError(f"{name} must be a finite, positive number, got {value!r}")
    if not stated.keys() - {"clock_hz", "margin", "wait_states"}:
        raise HarnessError("there is no budget to check; pass cycles=, seconds=, instructions= or stack_bytes=")
    for name in ("margin", "wait_states"):
        if name in stated and "seconds" not in stated:
            raise HarnessError(f"{name} belongs to a budget in seconds; pass seconds=, or leave it out")


def _cannot_count(model: Model) -> HarnessError:
    target = model.target
    advice = "check this budget on another target, and mark the test mcu_needs('cycles')"
    if Capability.INSTRUCTIONS in target.has:
        advice += ", or give it in instructions="
    return HarnessError(f"cycles on {target.name} are {target.cycle_source}; {advice}")


class _Budget(Rule):
    """Limits cycles, instructions and stack. With no limit, it only leads a search to the most cycles."""

    name = "budget"

    def __init__(self, model: Model, stated: dict[str, float], deadline: Deadline | None, stream: bool) -> None:
        """`stated` holds the arguments that the test gave to `assert_budget`, by name."""
        self._model = model
        self._stream = stream
        self._deadline = deadline
        self._clock_hz = deadline.clock_hz if deadline else stated.get("clock_hz")
        self._stack_bytes = stated.get("stack_bytes", math.inf)
        self._instructions = stated.get("instructions", math.inf)
        self._cycles = min(stated.get("cycles", math.inf), deadline.cycles if deadline else math.inf)
        self._sure_cycles = min(self._cycles, deadline.sure_cycles if deadline else math.inf)  # less the margin
        self.budget_cycles = self._sure_cycles if self._sure_cycles < math.inf else None
        check = "assert_budget" if stated else "find_slowest"
        self.call = f"harness.{check}(model" + "".join(f", {name}={value}" for name, value in stated.items())

    def judge(self, batch: Batch, results: Results, counts: bool) -> Ruling:
        if self.budget_cycles is not None:
            self._refuse_stubs_without_cycles(results)
        too_deep = results.stack_depths > self._stack_bytes
        if Capability.STACK_PER_ROW not in self._model.target.has and too_deep.sum() > 1:
            too_deep = self._first_too_deep(batch, too_deep)
        return Ruling(
            results,
            failed=self._too_slow(results) | too_deep,
            explain=lambda row: self._explain(batch, results, row),
            own_goals=lambda: [self._nearness(results)],
        )

    def over_budget(self, results: Results) -> Array:
        return np.asarray(self._too_slow(results) | (results.stack_depths > self._stack_bytes))

    def excess(self, results: Results, row: int) -> str:
        cycles = int(results.counts[row])
        instructions = 0 if results.instructions is None else int(results.instructions[row])
        depth = int(results.stack_depths[row])
        parts = []
        if cycles > self._cycles:
            parts.append(f"takes {self._duration(cycles)}; the budget is {self._duration(int(self._cycles))}")
        elif self._deadline and cycles > self._sure_cycles:
            parts.append(self._too_close(cycles, self._deadline))
        if instructions > self._instructions:
            parts.append(f"runs {instructions:,} instructions; the budget is {int(self._instructions):,}")
        if depth > self._stack_bytes:
            parts.append(f"uses {depth:,} bytes of stack; the budget is {int(self._stack_bytes):,}")
        return "; it ".join(parts)

    def _refuse_stubs_without_cycles(self, results: Results) -> None:
        if unpriced := [name for name, cycles in results.stubs.items() if cycles is None]:
            raise HarnessError(
                f"{self._model.name} runs through a stub for {' and '.join(unpriced)}, so its cycles are unknown; "
                f"state what the real function takes, as in mcu.stub({unpriced[0]!r}, ..., cycles=200) "
                f"or stub_cycles={{{unpriced[0]!r}: 200}}"
            )

    def _too_slow(self, results: Results) -> Array:
        late = np.asarray(results.counts > self._sure_cycles)
        return late if results.instructions is None else late | (results.instructions > self._instructions)

    def _first_too_deep(self, batch: Batch, suspects: Array) -> Array:
        """Narrow the suspect rows down to one, for a board that measures its stack only once for many rows.

        The rows of a stream cannot be run alone, so there the last suspect stands for all.
        """
        rows = suspects.nonzero()[0].tolist()
        guilty = rows[-1]
        if not self._stream:
            for row in rows:
                if self._model.run(*(array[row : row + 1] for array in batch)).stack_bytes > self._stack_bytes:
                    guilty = row
                    break
        return np.asarray(np.arange(len(suspects)) == guilty)

    def _nearness(self, results: Results) -> Array:
        """Return the sum of the shares that each row uses of each limit, or with no limit, its cycles."""
        if self._cycles == self._instructions == self._stack_bytes == math.inf:
            return results.counts
        shares: Array = results.counts / (self._cycles + 1) + results.stack_depths / (self._stack_bytes + 1)
        if results.instructions is not None:
            shares += results.instructions / (self._instructions + 1)
        return shares

    def _explain(self, batch: Batch, results: Results, row: int) -> Explanation:
        target = self._model.target
        lines = [("raw output", "; ".join(show(output[row]) for output in results.outputs) or "none")]
        if target.unit:
            lines.append((target.unit, f"{int(results.counts[row]):,}; cycles are {results.cycle_source}"))
        else:
            lines.append(("cycles", results.cycle_source))
        lines.append(("stack", f"{int(results.stack_depths[row]):,} bytes"))
        if self._too_slow(results)[row] and Capability.PROFILES in target.has:
            lines += self._slowest_functions(batch, row)
        return f"{self._model.name} {self.excess(results, row)}", lines

    def _slowest_functions(self, batch: Batch, row: int) -> MessageLines:
        """List the functions in which one row spends most cycles.

        A stream cannot be profiled one row at a time, so the profile of the rows before this one is subtracted from
        that of the rows up to and including it.
        """
        spent = self._cycles_by_function(batch, 0 if self._stream else row, row + 1)
        if self._stream and row > 0:
            spent -= self._cycles_by_function(batch, 0, row)
        texts = [
            f"{cycles:,} ({cycles / spent.total():.0%}) in {name}"
            for name, cycles in spent.most_common(_FUNCTIONS_SHOWN)
            if cycles
        ]
        return labelled("spent", texts)

    def _cycles_by_function(self, batch: Batch, start: int, stop: int) -> Counter[str]:
        with self._model.target.profile() as profile:
            self._model.stream(*(array[start:stop] for array in batch))
        return Counter({name: cycles for name, (cycles, _) in profile.functions.items()})

    def _too_close(self, cycles: int, deadline: Deadline) -> str:
        found = f"takes {self._duration(cycles)}, which leaves {1 - cycles / deadline.cycles:.1%} of the budget"
        if deadline.is_own_margin:
            return f"{found}; the margin is {deadline.margin:.1%}"
        return (
            f"{found}. That is too close to call, as the cycle model can be {deadline.margin:.0%} off here; "
            "measure it on a board, or pass your own margin="
        )

    def _duration(self, cycles: int) -> str:
        at_clock = f" ({cycles / self._clock_hz:.6g} s at {self._clock_hz / 1e6:g} MHz)" if self._clock_hz else ""
        return f"{cycles:,} cycles{at_clock}"
