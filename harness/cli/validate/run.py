"""`mcu-harness validate`: run the checks of a network, and print its layers and costs."""

import contextlib
import textwrap
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from harness.cli.emulator_options import emulator_options
from harness.cli.validate.plan import PlannedCheck, Validation, make_plan, synthetic_rows
from harness.connections import Connections
from harness.errors import CheckFailed, Fault, HarnessError
from harness.files import write_whole
from harness.firmware.boards import Platform, platform_named
from harness.gate.recorder import Recorder
from harness.gate.watch import Brief
from harness.networks.table import measure_layers
from harness.sensors.datasets import Dataset
from harness.target import listening
from harness.target.capability import Capability
from harness.target.target import Target
from harness.text import as_text

_MOST_TABLE_ROWS = 32  # of the data


def validate(asked: Namespace) -> int:
    """Give the exit status: 1 if the firmware has failed. What could not be checked raises a HarnessError."""
    connections = Connections(asked.bench or Path("bench.toml"))
    try:
        platform = Platform() if asked.target in (None, "emulator") else platform_named(asked.target)
        (mcu,) = connections.targets([asked.elf], platform, emulator_options(asked))
        return _validate(mcu, asked)
    except HarnessError as error:
        if asked.report:  # or that of an earlier run would stand
            _write_report(asked.report, f"FAILED: {error}", [], Recorder(Brief()))
        if not isinstance(error, Fault):
            raise
        _say(f"FAILED: {error}")
        return 1
    finally:
        connections.close()


def _validate(mcu: Target, asked: Namespace) -> int:
    plan = make_plan(mcu, asked)
    model = plan.model
    _say(f"{model.name} in {mcu}")
    for label, specs in (("input", model.inputs), ("output", model.outputs)):
        for spec in specs:
            quantisation = f", scale {spec.scale:.6g}, zero point {spec.zero_point}" * spec.is_quantised
            _say(f"  {label + ':':<7} {spec.dtype}[{','.join(map(str, spec.shape))}]{quantisation}")
    for assumption in model.assumptions:
        _say(f"  with:   {assumption}")
    if isinstance(data := plan.data, Dataset) and data.classes and data.labels_for(model.outputs[-1].size) is None:
        _say(f"  labels: none, as the {len(data.classes)} folders do not fit the outputs; list them with --classes")

    recorder = Recorder(Brief(reporting=True))
    failures: dict[str, CheckFailed] = {}
    for check in plan.checks:
        options = {"seed": asked.seed, "effort": asked.effort} if check.searches else {}
        try:
            with _recorded(recorder, check) if asked.report else contextlib.nullcontext():
                outcome = f"passed\n{textwrap.indent(str(check.call.on(model, **options)), '  ')}"
        except CheckFailed as failure:
            failures[check.title] = failure
            outcome = f"FAILED\n{textwrap.indent(str(failure), '  ')}"
        _say(f"\n{check.title}: {outcome}")

    _say(f"\n{_layers(plan, list(failures.values()))}")
    _say(f"\n{_costs(mcu, plan)}")
    count = len(plan.checks)
    headline = f"FAILED: {len(failures)} of {count}" if failures else f"PASSED: {count}"
    headline += f" check{'s' * (count > 1)}"
    if asked.report:
        _write_report(asked.report, headline, list(failures), recorder)
    _say(headline)
    return int(bool(failures))


@contextlib.contextmanager
def _recorded(recorder: Recorder, check: PlannedCheck) -> Iterator[None]:
    recorder.begin_test(check.title, "emulator")
    try:
        with listening.attached(recorder):
            yield
    except CheckFailed as failure:
        recorder.stopped_by(failure)
        raise
    recorder.end_test()


def _layers(plan: Validation, failures: list[CheckFailed]) -> str:
    model = plan.model
    if not model.shows_layers:
        if Capability.LAYERS not in model.target.has:
            return "Only the outputs were compared, as layers need the emulator."
        remedy = "this release of TFLite Micro does not show them" if model.tflite else "name them with --layer"
        return f"Only the outputs were compared, and no layers: {remedy}."
    rows: Any
    stream = False
    if cases := [each.case for each in failures if each.case is not None and not isinstance(each, Fault)]:
        rows = cases[0]
        stream = len(rows[0]) > 1
        title = "the failing input"
    elif plan.data is not None:
        rows = tuple(map(_spread, plan.data if isinstance(plan.data, tuple) else [plan.data]))
        title = f"{len(rows[0])} rows of the data"
    else:
        rows = synthetic_rows(model)
        title = f"{len(rows[0])} synthetic inputs"
    try:
        inputs = rows if len(rows) > 1 else rows[0]
        table = measure_layers(model, inputs, exact=plan.exact, original=plan.original, stream=stream)
    except Fault as fault:
        if not failures:
            raise
        return f"There is no table of layers, as {model.name} faults on {title}: {fault.cause}"
    return f"Layers, on {title}:\n{table}"


def _spread(part: Any) -> Any:
    """Rows from all through a data set. Floats stay unquantised."""
    numbers = np.linspace(0, len(part) - 1, min(len(part), _MOST_TABLE_ROWS), dtype=int)
    if isinstance(part, Dataset) and part.holds_floats:
        return part.real(numbers)
    return np.array([part[number] for number in numbers.tolist()])


def _costs(mcu: Target, plan: Validation) -> str:
    model = plan.model
    tally = mcu.tally(model.name)
    lines: list[tuple[str, str]] = []
    if tally.histogram and mcu.unit:
        least, _, most = tally.spread()
        lines.append((mcu.unit, f"{least:,} to {most:,}" + f", {mcu.cycle_source}" * (mcu.unit == "cycles")))
        excess = f", {tally.stack_excess_bytes:,} more than the linker script reserves"
        lines.append(("stack", f"{tally.stack_bytes:,} bytes" + excess * bool(tally.stack_excess_bytes)))
    if model.arena_bytes is not None:
        lines.append(("arena", f"{model.arena_bytes:,} bytes used"))
    lines.append(("image", f"{mcu.image.flash_bytes:,} bytes of flash, {mcu.image.ram_bytes:,} of RAM"))
    return "\n".join(f"{label + ':':<7} {text}" for label, text in lines)


def _write_report(path: Path, headline: str, failed: list[str], recorder: Recorder) -> None:
    from harness.gate.report import render  # Matplotlib takes half a second to import

    parcel = recorder.take_parcel()
    write_whole(path, render(headline, None, failed, parcel.measurements, parcel.builds, {}))
    _say(f"Wrote the report {path}.")


def _say(text: str) -> None:
    """Names from the image and from files stay text in a terminal."""
    print(as_text(text.encode(errors="replace")), flush=True)
