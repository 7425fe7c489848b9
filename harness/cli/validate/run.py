"""`mcu-harness validate`: run the checks of a network, and print its layers and costs."""

import contextlib
import random
import textwrap
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from harness.calling.values import Input, Output, limits
from harness.checks.agreement import assert_agrees
from harness.cli.emulator_options import emulator_options
from harness.cli.validate.model import LibraryCall
from harness.cli.validate.plan import PlannedCheck, Validation, make_plan, synthetic_rows
from harness.connections import Connections
from harness.errors import CheckFailed, Fault, HarnessError
from harness.firmware.boards import Platform, platform_named
from harness.gate.judgement import Headline
from harness.gate.recorder import Parcel, Recorder
from harness.gate.watch import Brief
from harness.networks.references import parts_of
from harness.networks.table import LayerTable, measure_layers, type_and_shape
from harness.sensors.datasets import Dataset
from harness.target import listening
from harness.target.capability import Capability
from harness.target.listening import Batch
from harness.target.target import Target
from harness.text import as_text, counted

_SEEDS = 10**9  # few enough digits to type
_MOST_TABLE_ROWS = 32  # of the data, on which the layers are measured


def run_validation(asked: Namespace, bench: Path) -> int:
    """Return the exit status, which is 1 if the firmware has failed. What cannot be checked raises a HarnessError."""
    connections = Connections(bench)
    try:
        platform = Platform() if asked.target in (None, "emulator") else platform_named(asked.target)
        (mcu,) = connections.targets([asked.elf], platform, emulator_options(asked))
        return _Run(mcu, asked).finish()
    except HarnessError as error:
        if asked.report:  # or that of an earlier run would stand
            _write_report(asked.report, Headline(passed=False, summary=str(error)), Parcel(), [])
        if not isinstance(error, Fault):
            raise
        _say(f"FAILED: {error}")
        return 1
    finally:
        connections.close()


class _Run:
    """One validation of one image, which prints each result as soon as it has it."""

    def __init__(self, mcu: Target, asked: Namespace) -> None:
        self._mcu = mcu
        self._asked = asked
        self._plan = make_plan(mcu, asked)
        self._model = self._plan.model
        self._recorder = Recorder(Brief(reporting=True))
        self._seed = random.randrange(_SEEDS) if asked.seed is None else asked.seed
        self._checks_run = 0
        self._failures: dict[str, CheckFailed] = {}  # by the title of their check
        self._layer_table: LayerTable | None = None

    def finish(self) -> int:
        """Run every check, and return the exit status."""
        _say(_introduction(self._mcu, self._plan))
        for check in self._plan.checks:
            self._check(check)
        if self._model.shows_layers:
            self._show_layers()
        else:
            _say(f"\n{_why_no_layers(self._plan)}")
        _say(f"\n{_costs(self._mcu, self._plan)}")
        headline = self._headline()
        if self._asked.report:
            measured = self._recorder.take_parcel()
            _write_report(self._asked.report, headline, measured, list(self._failures), self._layer_table)
        _say(str(headline))
        return 1 if self._failures else 0

    def _check(self, check: PlannedCheck) -> None:
        options = {"seed": self._seed, "effort": self._asked.effort} if check.searches else {}
        self._checks_run += 1
        try:
            with self._recorded(check.title) if self._asked.report else contextlib.nullcontext():
                summary = check.call.on(self._model, **options)
        except CheckFailed as failure:
            self._failures[check.title] = failure
            _say(f"\n{check.title}: FAILED\n{textwrap.indent(str(failure), '  ')}")
            if check.searches and self._asked.seed is None:
                _say(f"  To repeat this search, add --seed {self._seed}.")
        else:
            _say(f"\n{check.title}: passed\n{textwrap.indent(str(summary), '  ')}")

    @contextlib.contextmanager
    def _recorded(self, title: str) -> Iterator[None]:
        """Let the report hear of a check, as if that were a test."""
        self._recorder.begin_test(title, "emulator")
        try:
            with listening.attached(self._recorder):
                yield
        except CheckFailed as failure:
            self._recorder.stopped_by(failure)
            raise
        self._recorder.end_test()

    def _show_layers(self) -> None:
        plan = self._plan
        rows, title, stream = self._rows_for_the_table()
        inputs = rows if len(rows) > 1 else rows[0]
        try:
            table = measure_layers(self._model, inputs, exact=plan.exact, original=plan.original, stream=stream)
        except Fault as fault:
            if not self._failures:
                raise
            _say(f"\nThere is no table of layers, as {self._model.name} faults on {title}: {fault.cause}")
            return
        self._layer_table = table
        _say(f"\nLayers, on {title}:\n{table}")
        if plan.compares_layers and not self._failures and any(layer.exact_error for layer in table.layers):
            # The search has not tried these rows, and an error that the table shows must not pass.
            call = LibraryCall(assert_agrees, (plan.exact,), {"inputs": inputs})
            self._check(PlannedCheck("agrees_on_the_table", "The inputs of this table", call))

    def _rows_for_the_table(self) -> tuple[Batch, str, bool]:
        """Return the most telling rows at hand, what to call them, and whether they are a stream."""
        for failure in self._failures.values():
            if failure.case is not None and not isinstance(failure, Fault):
                return failure.case, "the failing input", len(failure.case[0]) > 1
        if self._plan.data is not None:
            rows = tuple(map(_spread, parts_of(self._model, self._plan.data)))
            return rows, "the data" if len(rows[0]) < _MOST_TABLE_ROWS else f"{len(rows[0])} rows of the data", False
        rows = synthetic_rows(self._model)
        return rows, f"{len(rows[0])} synthetic inputs", False

    def _headline(self) -> Headline:
        checks = counted(self._checks_run, "check")
        if self._failures:
            return Headline(passed=False, summary=f"{len(self._failures)} of {checks}")
        return Headline(
            passed=True, summary=checks if self._plan.compares_layers else f"{checks}, of the outputs alone"
        )


def _introduction(mcu: Target, plan: Validation) -> str:
    """Return the lines that say what is checked, and what the result takes for granted."""
    model = plan.model
    lines = [("input", _described(spec)) for spec in model.inputs]
    lines += [("output", _described(spec)) for spec in model.outputs]
    lines += [("with", assumption) for assumption in model.assumptions]
    lines += [("guess", guess) for guess in model.guesses]
    data = plan.data
    if isinstance(data, Dataset) and data.classes and data.labels_for(model.outputs[-1].size) is None:
        lines.append(("labels", "none, as the data's folders do not fit the outputs; list them with --classes"))
    return f"{model.name} in {mcu}\n{textwrap.indent(_labelled(lines), '  ')}"


def _described(spec: Input | Output) -> str:
    text = type_and_shape(spec)
    if spec.is_quantised:
        text += f", scale {spec.scale:.6g}, zero point {spec.zero_point}"
    if isinstance(spec, Input) and (spec.min_value, spec.max_value) != limits(spec.dtype):
        text += f", searched from {spec.min_value:g} to {spec.max_value:g} (see --range)"
    return text


def _why_no_layers(plan: Validation) -> str:
    if Capability.LAYERS not in plan.model.target.has:
        return "Only the outputs were compared, as layers need the emulator."
    if plan.model.tflite:
        return "Only the outputs were compared, as this release of TFLite Micro does not show its layers."
    return "Only the outputs were compared. To see the layers too, name them with --layer."


def _spread(part: Any) -> Any:
    """Return rows from all through a data set. Floats stay unquantised."""
    numbers = np.linspace(0, len(part) - 1, min(len(part), _MOST_TABLE_ROWS), dtype=int)
    if isinstance(part, Dataset) and part.holds_floats:
        return part.real(numbers)
    return np.array([part[number] for number in numbers.tolist()])


def _costs(mcu: Target, plan: Validation) -> str:
    """Return the lines on time and memory, over every prediction that has run."""
    model = plan.model
    tally = mcu.tally(model.name)
    lines: list[tuple[str, str]] = []
    if tally.histogram and mcu.unit:
        least, _, most = tally.spread()
        counts = f"{most:,} for every input that ran" if least == most else f"{least:,} to {most:,}"
        lines.append((mcu.unit, f"{counts}, {mcu.cycle_source}" if mcu.unit == "cycles" else counts))
        stack = f"{tally.stack_bytes:,} bytes"
        if tally.stack_excess_bytes:
            stack += f", {tally.stack_excess_bytes:,} more than the linker script reserves"
        lines.append(("stack", stack))
    if model.arena_bytes is not None:
        lines.append(("arena", f"{model.arena_bytes:,} bytes used"))
    lines.append(("image", f"{mcu.image.flash_bytes:,} bytes of flash, {mcu.image.ram_bytes:,} of RAM"))
    return _labelled(lines)


def _labelled(lines: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label + ':':<7} {text}" for label, text in lines)


def _write_report(
    path: Path, headline: Headline, measured: Parcel, failed: list[str], layers: LayerTable | None = None
) -> None:
    from harness.gate.report import write_report  # Matplotlib takes half a second to import

    write_report(path, headline, measured, failed, layer_table=layers)
    _say(f"Wrote the report {path}.")


def _say(text: str) -> None:
    """Print at once. Names from the image and from files must not act on the terminal, so they are escaped."""
    print(as_text(text.encode(errors="replace")), flush=True)
