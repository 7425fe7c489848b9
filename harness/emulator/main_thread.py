"""Run the firmware's main thread: the code that starts at reset, and goes on through main and its tasks."""

import contextlib
from collections.abc import Collection, Iterator

from harness.emulator import guessing, start_up, uncleared
from harness.emulator.batches import Batches
from harness.emulator.faults import function_at
from harness.emulator.machine import Stopped
from harness.errors import HarnessError


class MainThread:
    """Runs the main thread on from wherever it was stopped. Until it is in service, what it lacks is guessed."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._chip = batches.chip
        self._image = batches.image

    def reset(self) -> None:
        start_up.go_to_reset_handler(self._chip, self._image)

    def run(self, stops: Collection[int], cycles: int | None, goal: str) -> None:
        """Run to one of the addresses, or for so many cycles. `goal` names that in a message."""
        chip = self._chip
        image = self._image
        until = None if cycles is None else chip.around.clock + cycles
        try:
            reached = self._run_past_main({*stops}, until)
        except Stopped as stopped:
            guesses = guessing.described(chip)
            context = "\n    ".join([f"{goal}, having guessed", *guesses]) if guesses else goal
            reset_handler = function_at(image, image.vectors.reset_handler if image.vectors else 0)
            fault = self._batches.fault(stopped, reset_handler)
            fault.args = (f"{fault}\n  {context}",)
            raise fault from None
        if reached == chip.main_end:
            raise HarnessError(f"the reset handler of {image.name} returned {goal}; boot=False skips it")

    @contextlib.contextmanager
    def tracking_uncleared(self) -> Iterator[None]:
        """If start-up code has left .bss uncleared, note which of its bytes the with block writes or reads."""
        before = self._chip.around.uncleared
        if before is None:
            yield
            return
        with uncleared.Tracker(self._chip.cpu, before) as tracker:
            yield
        self._chip.around.uncleared = tracker.outcome

    def _run_past_main(self, stops: set[int], until: int | None) -> int | None:
        """Run as `System.run_main` does, with a halt at main to see what start-up code has made of .bss."""
        chip = self._chip
        if not chip.around.has_started:
            main = self._image.address_of("main")
            reached = self._run_guessing(stops | {main or chip.main_end}, until)
            if reached == main or main is None or self._image.debug.inlined("main"):
                chip.around.has_started = True
                chip.around.uncleared = uncleared.find(chip.cpu, self._image)
            if reached in stops or reached != main:
                return reached
        with self.tracking_uncleared():
            return self._run_guessing(stops, until)

    def _run_guessing(self, stops: set[int], until: int | None) -> int | None:
        if self._chip.around.is_in_service:
            return self._chip.run_main(stops, until)
        return guessing.GuessingRun(self._chip, self._image, stops, until).run()
