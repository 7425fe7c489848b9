"""Reach the predictions that lie beyond any history that can be run, by setting the firmware's counters forward.

A *counter* is an integer in a variable that moves by the same step in each prediction while one row is repeated: a
count of calls, a time stamp or a sum. A prediction's *age* is the number of predictions before it. A counter's value at
any age follows from its step, so the harness can write that value and run the few predictions on either side of a wrap.

A counter that affects no output, status or budget passes at any age. What looks like a counter may also be an index
that is set back before it gets far, and would break if it were set forward. So an integer is given up as soon as it
leaves its course, and a problem is reported only if a real history repeats it, or if no index could have caused it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from harness.calling.conditions import Conditions
from harness.calling.layout import Column, Piece
from harness.calling.plan import Form, Role, Within
from harness.calling.values import Array, Input, Output
from harness.checks.blame import blamed_failure, failure_for, name_in_source
from harness.checks.rerun import Attempt, Problem, Reruns
from harness.errors import Fault, NoRoom
from harness.firmware.image import Image
from harness.firmware.types import CType, TypeKind, number
from harness.target.capability import Capability
from harness.target.rehearsal import Rehearsal
from harness.target.results import Results

_OLDEST_AGE = (1 << 32) + 1  # a week at 7,000 predictions a second, and enough to wrap 32 bits
_WAYPOINTS = [1 << bits for bits in range(8, 33, 4)]  # ages on the way there, at which an index would go astray
_WARM_UP_ROWS = 3  # at their true ages: one for what the first prediction sets up, and two to see equal steps
_LEAD_IN_ROWS = 8  # that must pass just before a problem
_LONG_LEAD_IN_ROWS = 4096  # in which a variable that follows a counter from time to time can catch up with it
_ROUND_PRIMES = (2, 3, 5, 7)  # the factors of limits such as 1 << 20, 44,100 and the milliseconds of a day

_MOST_WATCHED_BYTES = 4 << 20  # of one section of RAM
_MOST_MOVING_BYTES = 256  # that are looked up in the debug information

# Real histories, in rows and in nominal seconds: the first that a counter must follow, and the longest.
_FIRST_HISTORY_ROWS = 300
_FIRST_HISTORY_SECONDS = 0.002
_MOST_HISTORY_ROWS = 1 << 18
_MOST_HISTORY_SECONDS = 5
_MOST_HISTORY_BYTES = 32 << 20
_SECOND_LOOK_SECONDS = 2  # for each attempt to explain away a problem that no real history reaches


class _Region(NamedTuple):
    """Memory that is read after each row, or written before it, as unsigned integers."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()


class _Counter(NamedTuple):
    """An integer that has moved by equal steps."""

    name: str  # as a C expression
    region: _Region
    step: int  # for each prediction; negative if it counts down
    origin: int = 0  # its value at age 0, had it always moved so

    def at(self, ages: Array) -> Array:
        """Return its value before the predictions of these ages, wrapped to its size."""
        values = ages.astype(np.uint64) * np.uint64(self.step % 2**64) + np.uint64(self.origin % 2**64)
        return np.asarray(values.astype(self.region.dtype))

    def wraps(self) -> list[int]:
        """Return the ages of the first predictions in which it would wrap, as a signed and as an unsigned number."""
        half = 1 << 8 * self.region.dtype.itemsize - 1
        to_go = half - self.origin % half if self.step > 0 else self.origin % half + 1
        return [(distance - 1) // abs(self.step) for distance in (to_go, to_go + half)]

    def round_ages(self) -> set[int]:
        """Return the ages of the predictions in which it would rise to a round number, or from one."""
        if self.step < 0:
            return set()
        distances = (limit - self.origin for limit in _round_numbers())
        arrivals = [distance // self.step for distance in distances if distance % self.step == 0]
        return {age - before for age in arrivals for before in (0, 1)}


@cache
def _round_numbers() -> list[int]:
    """Return the numbers of 32 bits that have only small factors, as do most limits that people choose."""
    numbers = [1]
    for prime in _ROUND_PRIMES:
        powers = [prime**exponent for exponent in range(32)]
        numbers = [number * power for number in numbers for power in powers if number * power < 1 << 32]
    return numbers


class _Astray(Exception):
    """Some counters have left their course, and so are no counters."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


def fail_if_counters_go_wrong(reruns: Reruns, conditions: Conditions, picks: Sequence[int]) -> None:
    """Raise if repeating one of these rows of the sample would go wrong once the firmware's counters have grown.

    `conditions` are those of the history. A board is left alone: reading all its RAM for each row would take too long.
    """
    target = reruns.rehearsal.target
    if Capability.NO_LATENCY not in target.has or not target.image.has_debug:
        return
    with target.lock:
        present = target.save_state()
        try:
            for pick, counters in _find_counters(reruns, conditions, picks).items():
                _age_those_on_course(reruns, conditions, pick, counters)
        finally:
            target.load_state(present)  # a fault resets the target, also one that is then put down to an index


def _age_those_on_course(reruns: Reruns, conditions: Conditions, pick: int, counters: list[_Counter]) -> None:
    """Examine the counters that one row moves, and start again without any that turn out to be none."""
    while counters:
        try:
            _Ageing(reruns, conditions, pick, counters).examine()
            return
        except _Astray as astray:
            counters = [counter for counter in counters if counter.name not in astray.names]


def _find_counters(reruns: Reruns, conditions: Conditions, picks: Sequence[int]) -> dict[int, list[_Counter]]:
    """Return the counters that each row moves, by the row. A row that moves them just as another does is left out."""
    image = reruns.rehearsal.target.image
    regions = [
        _Region(section.address, np.dtype(np.uint8), (section.size,))
        for section in image.sections
        if section.in_ram and 0 < section.size <= _MOST_WATCHED_BYTES
        if not any(word in section.name.lower() for word in ("stack", "heap"))
    ]
    if not regions:
        return {}
    picks = list(dict.fromkeys(picks))
    try:
        _, contents = _run(reruns, Attempt(np.repeat(picks, _WARM_UP_ROWS), conditions, True), regions)
    except NoRoom:
        return {}
    found: dict[int, list[_Counter]] = {}
    for index, pick in enumerate(picks):
        counters = []
        for region, content in zip(regions, contents, strict=False):  # a fault leaves none
            counters += _counters_in(image, region.address, content[index * _WARM_UP_ROWS :][:_WARM_UP_ROWS])
        if counters not in found.values():
            found[pick] = counters
    return found


def _counters_in(image: Image, address: int, snapshots: Array) -> list[_Counter]:
    """Return the integers that move by equal steps through snapshots of the bytes at an address."""
    moving = np.flatnonzero((snapshots[1:] != snapshots[:-1]).all(0))[:_MOST_MOVING_BYTES] + address
    if not len(moving):
        return []
    counters = {}
    for variable in image.variables():
        inside = moving[(variable.address <= moving) & (moving < variable.address + variable.size)]
        known = image.names.described(variable) if len(inside) else None
        if known is None or known.type.size != variable.size:
            continue
        name = name_in_source(image, variable)
        integers = (_integer_at(name, variable.address, known.type, byte) for byte in inside.tolist())
        for path, region in filter(None, integers):
            values = snapshots[:, region.address - address :][:, : region.dtype.itemsize].copy().view(region.dtype)
            steps = np.diff(values[:, 0]).view(f"i{region.dtype.itemsize}")
            if (steps == steps[0]).all():
                counters[region.address] = _Counter(path, region, int(steps[0]))
    return list(counters.values())


def _integer_at(path: str, address: int, ctype: CType, byte: int) -> tuple[str, _Region] | None:
    """Return the expression and the place of the integer that holds a byte, within the value at an address."""
    if ctype.kind is TypeKind.ARRAY and ctype.target.size:
        index = (byte - address) // ctype.target.size
        return _integer_at(f"{path}[{index}]", address + index * ctype.target.size, ctype.target, byte)
    if ctype.kind is TypeKind.STRUCT:
        for field in ctype.fields.values():
            if not field.bits and field.offset <= byte - address < field.offset + field.type.size:
                return _integer_at(f"{path}.{field.name}", address + field.offset, field.type, byte)
    if ctype.kind is TypeKind.NUMBER and ctype.dtype is not None and ctype.dtype.kind in "iu" and not ctype.enumerators:
        return path, _Region(address, np.dtype(f"u{ctype.size}"))
    return None


class _Ageing:
    """Repeats one row, with all of its counters set forward together, since firmware may compare one with another."""

    def __init__(self, reruns: Reruns, conditions: Conditions, pick: int, counters: list[_Counter]) -> None:
        self._reruns = reruns
        self._conditions = conditions
        self._pick = pick
        self._counters = counters

    def examine(self) -> None:
        """Raise a failure if a prediction goes wrong at some age, or `_Astray` if some counters are none."""
        self._run_history(self._affordable(_FIRST_HISTORY_ROWS, _FIRST_HISTORY_SECONDS))
        wraps = {wrap for counter in self._counters for wrap in counter.wraps()}
        stops = wraps | {waypoint for waypoint in _WAYPOINTS if waypoint < max(wraps)}
        near_stops = {stop + offset for stop in stops for offset in (-1, 0, 1)}
        ages = sorted(age for age in near_stops if _WARM_UP_ROWS <= age <= _OLDEST_AGE)
        problem = self._problem_at(ages)
        if problem is None or problem.row < _WARM_UP_ROWS:
            return
        index = problem.row - _WARM_UP_ROWS
        age = self._youngest_failing(ages[index - 1] if index else _WARM_UP_ROWS - 1, ages[index])

        rows = _FIRST_HISTORY_ROWS
        longest = self._affordable(min(age + 1, _MOST_HISTORY_ROWS), _MOST_HISTORY_SECONDS)
        while True:  # in growing lengths, so that an index is soon seen to be set back
            rows = min(16 * rows, longest)
            self._run_history(rows)
            if rows == longest:
                break
        if age >= longest:  # otherwise, a real history has shown that nothing goes wrong there
            self._fail_if_no_index_explains(age)

    def _affordable(self, rows: int, seconds: float) -> int:
        by_time = int(seconds / self._reruns.trial.seconds_per_further_row())
        plan = self._reruns.rehearsal.bound.plan
        return max(min(rows, by_time, _MOST_HISTORY_BYTES // (plan.row_bytes + plan.result.itemsize)), _WARM_UP_ROWS)

    def _attempt(self, rows: int) -> Attempt:
        return Attempt(np.full(rows, self._pick), self._conditions, True)

    def _run_history(self, rows: int) -> None:
        """Repeat the row with no counter set, and learn where each starts. A problem here is a real one."""
        attempt = self._attempt(rows)
        outcome, values = _run(self._reruns, attempt, [counter.region for counter in self._counters])
        problem = self._reruns.assess(attempt, outcome)
        if isinstance(problem, Problem):
            raise blamed_failure(self._reruns, problem)
        self._counters = [
            counter._replace(origin=int(after[0]) - counter.step)
            for counter, after in zip(self._counters, values, strict=True)
        ]
        self._require_on_course(np.arange(rows), values)

    def _run_at(self, ages: Array) -> tuple[Results | Fault, list[Array]]:
        """Run the row once at each age, and return the outcome and each counter's values after each prediction."""
        before = [counter.at(ages) for counter in self._counters]
        for values, counter in zip(before, self._counters, strict=True):
            values[0] = self._first_value(counter)
        return _run(self._reruns, self._attempt(len(ages)), [counter.region for counter in self._counters], before)

    def _first_value(self, counter: _Counter) -> int:
        """Return what a counter holds in the model's own state, which its first prediction may treat specially."""
        rehearsal = self._reruns.rehearsal
        rehearsal.target.load_state(rehearsal.setup.start)
        data = rehearsal.target.read_memory(counter.region.address, counter.region.dtype.itemsize)
        return int.from_bytes(data, "little")

    def _problem_at(self, later_ages: Sequence[int]) -> Problem | None:
        """Run the warm-up and then these ages, and return the first problem."""
        ages = np.array([*range(_WARM_UP_ROWS), *later_ages])
        outcome, values = self._run_at(ages)
        problem = self._reruns.assess(self._attempt(len(ages)), outcome)
        if not isinstance(problem, Problem):
            self._require_on_course(ages, values)
            return None
        if not isinstance(outcome, Fault):
            # The row that goes wrong may itself set a counter back. That only excuses it if it follows a jump in age.
            follows_jump = problem.row > 0 and ages[problem.row] - ages[problem.row - 1] > 1
            self._require_on_course(ages[: problem.row + 1 if follows_jump else problem.row], values)
        elif problem.row > _WARM_UP_ROWS:  # a fault hides what the rows before it did
            return self._problem_at(later_ages[: problem.row - _WARM_UP_ROWS]) or problem
        return problem

    def _require_on_course(self, ages: Array, values: list[Array]) -> None:
        astray = {
            counter.name
            for counter, after in zip(self._counters, values, strict=True)
            if not np.array_equal(after[: len(ages)], counter.at(ages + 1))
        }
        if astray:
            raise _Astray(astray)

    def _youngest_failing(self, passing: int, failing: int) -> int:
        """Halve the way between an age that passes and one that fails, down to neighbours."""
        while failing - passing > 1:
            middle = (passing + failing) // 2
            if self._problem_at([middle]):
                failing = middle
            else:
                passing = middle
        return failing

    def _look_for_limits(self, failing: int) -> None:
        """Raise `_Astray` if a counter starts again at a round number, which a jump in age has passed unseen.

        No other change excuses it, as an index that has left its array may write over the counter.
        """
        round_ages = {age for counter in self._counters for age in counter.round_ages()}
        ages = [*range(_WARM_UP_ROWS), *sorted(age for age in round_ages if _WARM_UP_ROWS <= age < failing)]
        tried = np.array(ages[: self._affordable(len(ages), _SECOND_LOOK_SECONDS)])
        outcome, values = self._run_at(tried)
        if isinstance(outcome, Fault):
            return
        astray = set()
        for counter, after in zip(self._counters, values, strict=True):
            starts = [0, counter.step, counter.origin]
            if np.isin(after[after != counter.at(tried + 1)], starts).any():
                astray.add(counter.name)
        if astray:
            raise _Astray(astray)

    def _fail_if_no_index_explains(self, age: int) -> None:
        """Raise for a problem at an age that no real history reaches, if a counter wraps there or it is out of RAM.

        An index that was set forward too far fails once it leaves its array, which is at a smaller age than RAM has
        bytes, and for no reason of its type.
        """
        image = self._reruns.rehearsal.target.image
        ram_bytes = sum(section.size for section in image.sections if section.in_ram)
        wrapping = [counter for counter in self._counters if {age - 1, age} & set(counter.wraps())]
        if not wrapping and age <= max(ram_bytes, _MOST_HISTORY_ROWS):
            return
        lead_in = range(max(age - _LEAD_IN_ROWS, _WARM_UP_ROWS), age + 1)
        problem = self._problem_at(lead_in)
        if problem is None or problem.row != _WARM_UP_ROWS + len(lead_in) - 1:
            return
        self._look_for_limits(age)
        rows = self._affordable(_LONG_LEAD_IN_ROWS, _SECOND_LOOK_SECONDS)
        if rows > _LEAD_IN_ROWS and not self._problem_at(range(max(age - rows, _WARM_UP_ROWS), age + 1)):
            return

        suspects = wrapping or self._counters
        names = [counter.name for counter in suspects]
        cause = f"how many predictions came before, through the variable {' or '.join(names)}"
        advice = [("grows", f"{counter.name} by {counter.step:,} with each prediction") for counter in suspects]
        state = [variable.name for variable in self._conditions.restored] + names
        remedy = f"let it wrap or stop safely; if other code sets it back in time, make the model with state={state}"
        advice.append(("remedy", remedy))
        found = f"at prediction {age + 1:,} of this input repeated, with the counting variables set forward to there"
        rerun = partial(self._run_at, np.array([*range(_WARM_UP_ROWS), *lead_in]))
        raise failure_for(self._reruns, problem, np.array([self._pick]), cause, advice, found, rerun)


def _run(
    reruns: Reruns, attempt: Attempt, regions: list[_Region], before: Sequence[Array] = ()
) -> tuple[Results | Fault, list[Array]]:
    """Run an attempt, and also return what each region holds after each row. A fault leaves no such values.

    `before` has an array for each region, with the values to write there before each row.
    """
    original = reruns.rehearsal
    names = [f"watched region {index}" for index in range(len(regions))]
    layout = original.bound.layout.copy()
    layout.input_order = layout.input_order + names
    layout.output_order = layout.output_order + names
    for name, (address, dtype, shape) in zip(names, regions, strict=True):
        output = Output(dtype, shape)
        form = Form(name, Role.OUTPUT, output.nbytes, within=Within(None, address))
        if before:
            column = Column(name, Input(dtype, shape), 0, number(dtype))
            layout.add(Piece(form._replace(role=Role.INPUT), bytes(output.nbytes), inputs=(column,)))
        layout.add(Piece(form, output=Column(name, output, 0, number(dtype))))
    watching = Rehearsal(original.target, layout.bound(), original.setup, original.state_buffers, original.returns)
    try:
        results = watching.run((*reruns.batch(attempt.picks), *before), attempt.conditions, stream=True)
    except Fault as fault:
        return fault, []
    # Beside any Output, a rehearsal no longer lists the return value among the outputs, so that is put back.
    named = {} if original.bound.outputs else original.named_outputs(results.values, [])
    named |= zip(watching.blank_outputs(), results.outputs, strict=True)
    own = [named[name] for name in original.blank_outputs()]
    return replace(results, outputs=own), [named[name] for name in names]
