"""`mcu-harness init` for a function: find arguments with which it runs, measure it, and write that down as a test.

C does not say how large a pointer's buffer is, so the emulator's guards find out. A buffer is large enough once the
function does the same with it as with a very large one.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness.calling.values import Array
from harness.checks.budget import find_slowest
from harness.cli.generated import BUDGET_COMMENT, GeneratedTest, budget_source, failure_warning, with_margin
from harness.cli.guessed_arguments import Guesser
from harness.emulator.emulator import Emulator
from harness.errors import CheckFailed, Fault
from harness.firmware.chips import suggested
from harness.target.listening import Batch
from harness.target.target import Target

_MODEL = """@pytest.fixture
def model(mcu):
{setup}    return mcu.model(
        {function!r},
{arguments}    )


def test_stays_within_its_budget(model):
    {comment}
    harness.assert_budget(model, {budget})


# def test_agrees_with_the_float_model(model):
#     harness.assert_agrees(model, your_float_model, atol=0.01)
"""
_CALL = """def test_stays_within_its_budget(mcu):
{setup}    call = mcu.call(
        {function!r},
{arguments}    )
    # As measured, plus a tenth. To vary the inputs, make it a model: mcu.model(..., Input(np.int8, 10, at="variable")).
    assert call.{unit} <= {count}
"""
_LARGE_BYTES = 1 << 20  # of a buffer that nothing is expected to overrun
_MOST_SEARCHES = 200


def write_first_test(elf: Path, function: str, setup: Sequence[str], options: dict[str, Any]) -> str:
    """Write the test into the working directory, and return what to tell the user. `options` are the emulator's."""
    test = GeneratedTest(function, elf, options)
    with Emulator(elf, **options) as mcu:
        for name in setup:
            mcu.call(name)
        mcu.mark()
        draft = _Draft(mcu, function)
        body = draft.body("".join(f"    mcu.call({name!r})\n" for name in setup))
    message = test.write(body)
    if chips := suggested(mcu.image):
        chip = chips[0]
        message += f"\nThe image seems to be for {chip}. For its cycles and budgets in seconds, add --mcu-target {chip}"
    if draft.failure:
        message += failure_warning(draft.failure)
    if isinstance(draft.failure, Fault):
        message += "\nIf it needs an init function, name that with --setup."
    return message


class _Draft:
    """The test of one function, while the sizes of its buffers and its budget are being found."""

    def __init__(self, mcu: Target, function: str) -> None:
        self.failure: Fault | CheckFailed | None = None  # which no larger buffer mends
        self._mcu = mcu
        self._function = function
        self._guesser = Guesser(mcu.image, function)
        self._sizes: dict[str, int] = {}  # in bytes, by the name of each buffer
        self._is_model = any(guess.varies for _, guess in self._guesser.guess(self._sizes))

    def body(self, setup: str) -> str:
        """Measure the function, and return the source of its test. `setup` is the source of the calls before it."""
        self._grow_buffers(None)
        template = _MODEL if self._is_model else _CALL
        limits = self._measure_model() if self._is_model else self._measure_call()
        arguments = "".join(f"        {guess.source},  # {name}\n" for name, guess in self._guesser.guess(self._sizes))
        return template.format(setup=setup, function=self._function, arguments=arguments, **limits)

    def _measure_call(self) -> dict[str, Any]:
        count = 0
        self._mcu.reset()
        try:
            call = self._mcu.call(self._function, *self._values(self._sizes))
            count = call.cycles or call.instructions or 0
        except Fault as fault:
            self.failure = fault
        return {"unit": self._mcu.unit, "count": with_margin(count)}

    def _measure_model(self) -> dict[str, Any]:
        """Search for the slowest input. One that the search finds may reach further into a buffer than zeros do."""
        seen = None
        self.failure = self._fault_with(self._sizes, None)  # far quicker than a search, and with a shorter message
        for _ in range(0 if self.failure else _MOST_SEARCHES):
            self._mcu.reset()
            try:
                seen = find_slowest(self._mcu.model(self._function, *self._values(self._sizes)), seed=0)
                self.failure = None
                break
            except CheckFailed as failure:
                self.failure = failure
                if not (isinstance(failure, Fault) and self._grow_buffers(failure.case)):
                    break
        return {"comment": BUDGET_COMMENT, "budget": budget_source(seen)}

    def _grow_buffers(self, case: Batch | None) -> bool:
        """Make every buffer just large enough for a case, or for zeros. Return whether any has grown."""
        before = dict(self._sizes)
        if before:
            with_room = _fault_site(self._fault_with(dict.fromkeys(before, _LARGE_BYTES), case))
            self._sizes = {name: self._least_size(name, case, with_room) for name in before}
        return self._sizes != before

    def _least_size(self, name: str, case: Batch | None, with_room: object) -> int:
        """Return the least size at which one buffer leads to the same end as a large one does. The others are large."""
        low = self._sizes[name]
        high = _LARGE_BYTES
        size = low
        while low < high:
            sizes = dict.fromkeys(self._sizes, _LARGE_BYTES) | {name: size}
            if _fault_site(self._fault_with(sizes, case)) == with_room:
                high = size
            else:
                low = size + 1
            size = min(2 * low, (low + high) // 2)  # most buffers are small
        return low

    def _fault_with(self, sizes: dict[str, int], case: Batch | None) -> Fault | None:
        """Run the function with buffers of these sizes, and return its fault. The case is filled up with zeros."""
        values = self._values(sizes)
        self._mcu.reset()
        try:
            if self._is_model:
                model = self._mcu.model(self._function, *values)
                rows = [np.zeros((len(case[0]) if case else 1, *spec.shape), spec.dtype) for spec in model.inputs]
                for padded, given in zip(rows, case or (), strict=False):
                    _copy_into_corner(padded, given)
                model.stream(*rows)
            else:
                self._mcu.call(self._function, *values)
        except Fault as fault:
            return fault
        return None

    def _values(self, sizes: dict[str, int]) -> list[Any]:
        return [guess.value for _, guess in self._guesser.guess(sizes)]


def _fault_site(fault: Fault | None) -> tuple[int | None] | None:
    """Return what tells one end of a run from another: nothing for a return, and the instruction for a fault."""
    return None if fault is None else (fault.address,)


def _copy_into_corner(large: Array, small: Array) -> None:
    large[tuple(slice(size) for size in small.shape)] = small
