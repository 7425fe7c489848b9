"""Let the emulator make, on a board's behalf, the reruns that a board cannot make itself.

The emulator lacks the chip's peripherals. So its word counts only if it gives the board's outputs for the sample, and a
fault in it never does, since that may only mean that the firmware has reached for a peripheral.
"""

import contextlib
from collections.abc import Callable

from harness.checks.rerun import Reruns, rows_with_other_bits
from harness.checks.trial import Trial
from harness.errors import Fault, HarnessError
from harness.target.function_model import FunctionModel
from harness.target.rehearsal import Rehearsal


def in_emulator(on_board: Reruns, examine: Callable[[Reruns], None]) -> None:
    """Call `examine` with the same sample in an emulator of the board's image, and raise any failure that counts."""
    with contextlib.ExitStack() as stack:
        try:
            emulated = _same_sample(on_board, stack.enter_context(on_board.rehearsal.traceable()))
        except HarnessError:  # the emulator cannot run this image, or these rows
            return
        if _agree(on_board, emulated):
            emulated.trial.charge(emulated.clean)
            # The emulator's cycles are a model's. If they break a budget that the board keeps, they say nothing.
            emulated.holds_budget = not emulated.trial.rule.over_budget(emulated.clean).any()
            with contextlib.suppress(Fault):
                examine(emulated)


def _same_sample(on_board: Reruns, rehearsal: Rehearsal) -> Reruns:
    original = on_board.trial
    model = FunctionModel(rehearsal, original.model.status, assumptions=[], guesses=[])
    trial = Trial(model, original.rule, original.source, original.stream, original.where, executor=None)
    trial.reset_every = original.reset_every
    trial.again = original.again
    trial.summary.histogram = original.summary.histogram.copy()  # a copy, as the emulator's counts are not the board's
    trial.place = (
        f"{original.model.target.firmware} in the emulator, which gives the outputs of {original.model.target.name}"
    )
    return Reruns(trial, rehearsal, on_board.rows)


def _agree(on_board: Reruns, emulated: Reruns) -> bool:
    emulated.steady = on_board.steady
    return len(emulated) == len(on_board) and not any(
        rows_with_other_bits(on_board.clean.outputs[number], emulated.clean.outputs[number]).any()
        for number in on_board.steady
    )
