"""The emulator as a second opinion on a board's rows. A board's *twin* is an emulator of the same image.

A board sees only that bytes have changed. The twin sees each access, and the stack pointer itself. But it lacks the
chip's peripherals, so its word counts only where it gives the board's outputs, or where the board confirms it.
"""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from harness.board.history import Called, History
from harness.board.model_request import ModelRequest, differs
from harness.calling.values import Array
from harness.emulator.emulator import Emulator
from harness.errors import Fault, HarnessError
from harness.firmware.image import Image

_MOST_MISTAKES = 3  # faults that the board does not confirm, after which the twin is taken not to suit a model

# A call may wait for a peripheral's interrupt, which never comes in the twin. So the twin gives up after some multiple
# of the board's longest call. The multiple covers a board that counts instructions, and the rest one period of SysTick.
_MOST_CYCLES_PER_COUNT = 8
_SPARE_CYCLES = 1 << 24


class Opinion(NamedTuple):
    """What the twin's audit makes of some rows."""

    counts: bool  # it has given the board's outputs
    fault: Fault | None = None


class _UnheardEmulator(Emulator):
    """An emulator that is none of the test's targets, and so tells the gate's listener nothing of itself."""

    __init__ = inspect.unwrap(Emulator.__init__)
    mark = inspect.unwrap(Emulator.mark)
    reset = inspect.unwrap(Emulator.reset)

    def limit_calls(self, cycles: int) -> None:
        """Change `max_cycles` for the calls from here on."""
        self._chip.cpu.meter.max_cycles = cycles


class Twin:
    """Runs a board's rows again in the emulator. `place` is where the board's firmware stands, as `boot=` names it."""

    def __init__(self, image: Image, place: bool | str) -> None:
        self._image = image
        self._place = place
        self._longest_count = 0  # of any call on the board; it stays 0 on a core with no counter
        self._last_history: History | None = None  # that `state_like` has reached,
        self._last_state: Any = None  # and the emulator's state for it
        self._mistakes: WeakKeyDictionary[History, dict[int, int]] = WeakKeyDictionary()  # by start and function

    @cached_property
    def emulator(self) -> _UnheardEmulator | None:
        """The emulator, started as far as the board's place or else to main. None if it cannot run the image."""
        if not self._image.traits.is_emulated:
            return None
        for boot in (self._place, True):
            try:
                emulator = _UnheardEmulator(self._image.path, boot=boot, registers={})
            except HarnessError:
                continue
            is_same_build = emulator.image.sections == self._image.sections
            return emulator if is_same_build else None
        return None

    def close(self) -> None:
        self.emulator = self._last_history = self._last_state = None

    def note_counts(self, results: Array) -> None:
        """Learn from some of the board's results how long the firmware's calls take."""
        self._longest_count = max(self._longest_count, int(results["cycles"].max(initial=0)))

    def state_like(self, history: History) -> object:
        """Repeat the calls and the writes that brought the board to a state, and return the emulator's state then."""
        emulator = self.emulator
        assert emulator is not None
        if self._longest_count:
            emulator.limit_calls(_MOST_CYCLES_PER_COUNT * self._longest_count + _SPARE_CYCLES)
        if history is self._last_history:
            return self._last_state
        needs_restart, events = history.way_from(self._last_history)
        if needs_restart:
            emulator.reset()
        else:
            emulator.load_state(self._last_state)
        for event in events:
            if isinstance(event, Called):
                emulator.run_rows(event.plan, event.row, None, stream=True)
            else:
                emulator.write_memory(event.address, event.data)
        self._last_state = emulator.save_state()
        self._last_history = history
        return self._last_state

    def screen(self, request: ModelRequest, rows: Array, results: Array) -> Iterator[int]:
        """Run the rows that gave the board `results`, and yield the number of each on which the emulator faults.

        The caller is to stop at one that the board confirms. Where a row gives the board's outputs, its stack depth
        in `results` is raised to the emulator's, since paint does not show stack that is reserved but never written.
        """
        self.note_counts(results)
        mistakes = self._mistakes.setdefault(request.setup.start, {})
        function = request.plan.function.address
        if mistakes.get(function, 0) >= _MOST_MISTAKES or not self._can_start(request):
            mistakes[function] = _MOST_MISTAKES
            return
        first = 0
        while first < len(rows) and mistakes.get(function, 0) < _MOST_MISTAKES:
            try:
                own = self._run(request, rows[first:])
            except Fault as fault:
                suspect = first + fault.row
            except HarnessError:
                return
            else:
                boards = results[first:]
                np.maximum(boards["stack"], own["stack"], out=boards["stack"], where=~differs(own, boards))
                return
            yield suspect
            mistakes[function] = mistakes.get(function, 0) + 1
            first = len(rows) if request.stream else suspect + 1

    def audit(self, request: ModelRequest, rows: Array, results: Array) -> Opinion:
        """Have the emulator watch every store of these rows, to tell an overrun of a variable from a proper write."""
        if self.emulator is None:
            return Opinion(counts=False)
        self.note_counts(results)
        try:
            if differs(self._run(request, rows), results).any():
                return Opinion(counts=False)
        except HarnessError:  # as when the firmware needs a peripheral
            return Opinion(counts=False)
        setup = replace(request.setup, start=self.state_like(request.setup.start))
        try:
            self.emulator.audit_rows(request.plan, rows, setup, stream=request.stream)
        except Fault as fault:
            return Opinion(counts=True, fault=fault)
        return Opinion(counts=True)

    def _can_start(self, request: ModelRequest) -> bool:
        if self.emulator is None:
            return False
        try:
            self.state_like(request.setup.start)
        except HarnessError:
            return False
        return True

    def _run(self, request: ModelRequest, rows: Array) -> Array:
        assert self.emulator is not None
        setup = replace(request.setup, start=self.state_like(request.setup.start))
        self.emulator.load_state(setup.start)  # which spares it two copies of all its RAM for each batch
        return self.emulator.run_rows(request.plan, rows, setup, stream=request.stream)
