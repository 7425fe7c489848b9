"""Does every prediction finish in time, and within its stack?"""

import math
from collections import Counter
from typing import Any

import numpy as np

from harness.calling.values import Array, is_finite
from harness.checks.deadline import Deadline, deadline_on
from harness.checks.failure import show
from harness.checks.run import run_check
from harness.checks.trial import MessageLines, Rule, Ruling, Summary, check_model
from harness.errors import HarnessError
from harness.target.capability import Capability
from harness.target.listening import Batch
from harness.target.model import Model
from harness.target.results import Results
from harness.target.target import Target

_TOP = 5  # functions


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
    given = {
        "cycles": cycles,
        "seconds": seconds,
        "clock_hz": clock_hz,
        "margin": margin,
        "wait_states": wait_states,
        "instructions": instructions,
        "stack_bytes": stack_bytes,
    }
    limits = {name: value for name, value in given.items() if value is not None}
    for name, value in limits.items():
        if not is_finite(value) or value < 0 or (name == "clock_hz" and value == 0):
            raise HarnessError(f"{name} must be a finite, positive number, got {value!r}")
    if not limits.keys() - {"clock_hz", "margin", "wait_states"}:
        raise HarnessError("there is no budget to check; pass cycles=, seconds=, instructions= or stack_bytes=")
    if seconds is None and (stray := limits.keys() & {"margin", "wait_states"}):
        raise HarnessError(f"{min(stray)} belongs to a budget in seconds; pass seconds=, or leave it out")
    check_model(model)
    if cycles is not None or seconds is not None:
        _require(model, "cycles")
    elif not isinstance(model.target, Target):  # a target measures the stack even if it has no counter
        _require(model, None)
    if instructions is not None and Capability.INSTRUCTIONS not in model.target.has:
        raise HarnessError(
            f"{model.target.name} does not count instructions; "
            "check this budget on another target, and mark the test mcu_needs('instructions')"
        )
    deadline = None if seconds is None else deadline_on(model.target, seconds, clock_hz, margin, wait_states)
    return run_check(model, _Budget(model, limits, deadline, options.get("stream", False)), **options)


def find_slowest(model: Model, **options: Any) -> Summary:
    """Search for the input that takes most cycles. The options are those that every check has."""
    _require(model, None)
    return run_check(model, _Budget(model, {}, None, False), **options)


def _require(model: Model, unit: str | None) -> None:
    check_model(model)
    if model.target.unit is None or unit not in (None, model.target.unit):
        raise HarnessError(
            f"cycles on {model.target.name} are {model.target.cycle_source}; "
            "check this budget on another target, and mark the test mcu_needs('cycles')"
            + ", or give it in instructions="
            * (Capability.INSTRUCTIONS in model.target.has)
        )


class _Budget(Rule):
    """Limits on cycles, instructions and stack. With none, it only leads a search to the most cycles."""

    name = "budget"

    def __init__(self, model: Model, limits: dict[str, float], deadline: Deadline | None, stream: bool) -> None:
        self._model = model
        self._stream = stream
        self._deadline = deadline
        self._clock_hz = deadline.clock_hz if deadline else limits.get("clock_hz")
        self._stack_bytes = limits.get("stack_bytes", math.inf)
        self._instructions = limits.get("instructions", math.inf)
        self._cycles = min(limits.get("cycles", math.inf), deadline.cycles if deadline else math.inf)
        self._sure_cycles = min(self._cycles, deadline.sure_cycles if deadline else math.inf)
        self.budget_cycles = self._sure_cycles if self._sure_cycles < math.inf else None
        check = "assert_budget" if limits else "find_slowest"
        self.call = f"harness.{check}(model" + "".join(f", {name}={value}" for name, value in limits.items())

    def over_budget(self, results: Results) -> Array:
        return np.asarray(self._late(results) | (results.stack_depths > self._stack_bytes))

    def excess(self, results: Results, row: int) -> str:
        cycles = int(results.counts[row])
        depth = int(results.stack_depths[row])
        parts = []
        if cycles > self._cycles:
            parts.append(f"takes {self._time(cycles)}; the budget is {self._time(int(self._cycles))}")
        elif self._deadline and cycles > self._sure_cycles:
            parts.append(self._too_close(cycles, self._deadline))
        if results.instructions is not None and (ran := int(results.instructions[row])) > self._instructions:
            parts.append(f"runs {ran:,} instructions; the budget is {int(self._instructions):,}")
        if depth > self._stack_bytes:
            parts.append(f"uses {depth:,} bytes of stack; the budget is {int(self._stack_bytes):,}")
        return "; it ".join(parts)

    def _late(self, results: Results) -> Array:
        late = np.asarray(results.counts > self._sure_cycles)
        return late if results.instructions is None else late | (results.instructions > self._instructions)

    def _too_close(self, cycles: int, deadline: Deadline) -> str:
        found = f"takes {self._time(cycles)}, which leaves {1 - cycles / deadline.cycles:.1%} of the budget"
        if deadline.is_own_margin:
            return f"{found}; the margin is {deadline.margin:.1%}"
        return (
            f"{found}. That is too close to call, as the cycle model can be {deadline.margin:.0%} off here; "
            "measure it on a board, or pass your own margin="
        )

    def judge(self, batch: Batch, results: Results, counts: bool) -> Ruling:
        if self.budget_cycles is not None and (
            free := [name for name, cycles in results.stubs.items() if cycles is None]
        ):
            raise HarnessError(
                f"{self._model.name} runs through a stub for {' and '.join(free)}, so its cycles are unknown; "
                f"state what the real function takes, as in mcu.stub({free[0]!r}, ..., cycles=200) "
                f"or stub_cycles={{{free[0]!r}: 200}}"
            )
        late = self._late(results)
        deep = results.stack_depths > self._stack_bytes
        if Capability.STACK_PER_ROW not in self._model.target.has and deep.sum() > 1:
            deep = self._first_deep(batch, deep)

        def explain(row: int) -> tuple[str, MessageLines]:
            cycles, depth = int(results.counts[row]), int(results.stack_depths[row])
            outputs = "; ".join(show(output[row]) for output in results.outputs) or "none"
            unit = self._model.target.unit
            lines = [
                ("raw output", outputs),
                (unit or "cycles", f"{cycles:,}; cycles are {results.cycle_source}" if unit else results.cycle_source),
                ("stack", f"{depth:,} bytes"),
            ]
            if late[row] and Capability.PROFILES in self._model.target.has:
                lines += self._top_functions(batch, row)
            return f"{self._model.name} {self.excess(results, row)}", lines

        def nearness() -> list[Array]:
            if self._cycles == self._instructions == self._stack_bytes == math.inf:
                return [results.counts]
            shares = results.counts / (self._cycles + 1) + results.stack_depths / (self._stack_bytes + 1)
            return [
                shares if results.instructions is None else shares + results.instructions / (self._instructions + 1)
            ]

        return Ruling(results, late | deep, explain, nearness)

    def _top_functions(self, batch: Batch, row: int) -> MessageLines:
        """A stream cannot be profiled a row at a time, so subtract the profile of the rows before this one."""
        own: Counter[str] = Counter()
        for end, sign in [(row + 1, 1), *[(row, -1)] * (self._stream and row > 0)]:
            rows = tuple(array[0 if self._stream else row : end] for array in batch)
            with self._model.target.profile() as profile:
                self._model.stream(*rows)
            own.update({name: sign * cycles for name, (cycles, _) in profile.functions.items()})
        top = [f"{cycles:,} ({cycles / own.total():.0%}) in {name}" for name, cycles in (+own).most_common(_TOP)]
        return [("spent" * (number == 0), text) for number, text in enumerate(top)]

    def _first_deep(self, batch: Batch, suspects: Array) -> Array:
        """A board paints its stack once for many rows, so they must be told apart one by one."""
        rows = suspects.nonzero()[0].tolist()
        singles = (
            (row, self._model.run(*(array[row : row + 1] for array in batch))) for row in rows if not self._stream
        )
        deep = np.zeros_like(suspects)
        deep[next((row for row, results in singles if results.stack_bytes > self._stack_bytes), rows[-1])] = True
        return deep

    def _time(self, cycles: int) -> str:
        at_clock = f" ({cycles / self._clock_hz:.6g} s at {self._clock_hz / 1e6:g} MHz)" if self._clock_hz else ""
        return f"{cycles:,} cycles{at_clock}"
