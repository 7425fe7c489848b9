"""Choose the checks of a network from what the image and the command line offer."""

import os
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.calling.values import Array, limits
from harness.checks.agreement import assert_agrees
from harness.checks.statistics import assert_statistics
from harness.cli.validate.model import LibraryCall, describe, set_up
from harness.errors import HarnessError
from harness.networks.references import FileReference
from harness.networks.runtimes import ModelFile, open_runtime
from harness.sensors.datasets import Dataset, load
from harness.target.model import Model
from harness.target.target import Target

_DEFAULT_LIMITS = {"min_snr_db": 10.0}
_DATA_OPTIONS = ("classes", "channel", "hop", "sample_rate")
_TABLES = (".csv", ".tsv", ".txt")
_FLOAT_RTOL = 1e-3
_FLOAT_ATOL = 1e-4  # of the largest output on a few inputs
_SYNTHETIC_ROWS = 8
_CHUNK_ROWS = 256


class PlannedCheck(NamedTuple):
    """One check of the model."""

    test: str  # its name as a test
    title: str
    call: LibraryCall
    searches: bool = False


@dataclass
class Validation:
    """A network that is ready in a target, with all that was done to get there and all that is to be checked."""

    setup: list[LibraryCall]
    description: LibraryCall
    model: Model
    exact: ModelFile | None  # the network that the firmware is meant to compute
    original: Path | None  # the float network that it was made from
    data: Any  # None, or what `inputs=` takes
    data_calls: list[LibraryCall]  # that opened each part of the data
    checks: list[PlannedCheck]


def make_plan(mcu: Target, asked: Namespace) -> Validation:
    runtimes = {path: open_runtime(path) for path in asked.reference}
    integer = [path for path, runtime in runtimes.items() if runtime.is_integer]
    floats = [path for path, runtime in runtimes.items() if not runtime.is_integer]
    if max(len(integer), len(floats)) > 1:
        raise HarnessError("--reference takes at most one integer model and one float model")
    setup = set_up(mcu, asked)
    description = describe(mcu, asked, list(runtimes.values()), asked.range)
    model = description.on(mcu)
    data_calls = _data_calls(model, asked)
    parts = [call.function(*call.arguments, **call.options) for call in data_calls]
    if not asked.range and all(spec.dtype.kind == "f" for spec in model.inputs):
        description = describe(mcu, asked, list(runtimes.values()), _float_bounds(model, parts))
        model = description.on(mcu)
    data = None if not parts else parts[0] if len(parts) == 1 else tuple(parts)
    plan = Validation(
        setup, description, model, next(iter(integer), model.tflite), next(iter(floats), None), data, data_calls, []
    )
    plan.checks = [*_agreements(plan, asked), *_statistics(plan, asked)]
    return plan


def synthetic_rows(model: Model) -> tuple[Array, ...]:
    """A few rows of noise, from quiet to loud."""
    rng = np.random.default_rng(0)
    loudness = np.geomspace(0.05, 1, _SYNTHETIC_ROWS)[:, None]
    noises = [loudness * rng.uniform(-1, 1, (_SYNTHETIC_ROWS, spec.size)) for spec in model.inputs]
    return tuple(s.from_unit(noise).reshape(-1, *s.shape) for s, noise in zip(model.inputs, noises, strict=True))


def _agreements(plan: Validation, asked: Namespace) -> list[PlannedCheck]:
    model = plan.model
    file = plan.exact
    is_quantised = any(spec.is_quantised for spec in (*model.inputs, *model.outputs))
    is_float = file is None or not open_runtime(file).is_integer
    if is_float and plan.original and plan.data is None and (asked.atol is not None or not is_quantised):
        file = plan.original
    if file is None and plan.original is None:
        raise HarnessError(f"the .tflite file was not found in {model.target.firmware}; pass it as --reference")
    if plan.original and plan.data is None and file != plan.original:
        raise HarnessError(
            f"{plan.original.name} is a float model, which is compared by statistics over a data set; pass --data"
        )
    if file is None:
        if asked.atol is not None:
            raise HarnessError("--atol is for the search, and with data a float model gets statistics; pass --limit")
        return []
    reference = FileReference(model, file)
    tolerance = {} if asked.atol is None else {"atol": asked.atol}
    if asked.atol is None and not reference.is_exact:
        tolerance = _float_tolerance(model, reference)
    how = "".join(f", {name}={value:g}" for name, value in tolerance.items()) or ", exactly"
    if not tolerance and model.shows_layers:
        unlike = " but only in the outputs, as it has other layers"
        how += f" in all {len(model.layers)} layers" if reference.layer_tensors else unlike
    title = f"against {reference.runtime.name}{how}"
    checks = [
        PlannedCheck(
            "agrees_on_searched_inputs",
            f"Searched inputs {title}",
            LibraryCall(assert_agrees, (file,), tolerance),
            True,
        )
    ]
    if reference.runtime.graph.remembers:  # a single prediction never reads what another has stored
        call = LibraryCall(assert_agrees, (file,), {**tolerance, "stream": True})
        checks.append(PlannedCheck("agrees_on_searched_sequences", f"Searched sequences {title}", call, True))
    if plan.data is not None:  # first, as a failure on real data tells more than one on a searched input
        call = LibraryCall(assert_agrees, (file,), {**tolerance, "inputs": plan.data})
        checks.insert(0, PlannedCheck("agrees_on_the_data", f"Data {title}", call))
    return checks


def _statistics(plan: Validation, asked: Namespace) -> list[PlannedCheck]:
    options = {name: value for name in ("threshold", "background") if (value := getattr(asked, name)) is not None}
    file = plan.original or (plan.exact if options or asked.limit else None)
    if file is None or plan.data is None:
        if options or asked.limit:
            raise HarnessError("--limit, --threshold and --background are for statistics, which need --data")
        return []
    held_to = _DEFAULT_LIMITS | dict(asked.limit)
    if unknown := [name for name in held_to if not name.startswith(("min_", "max_"))]:
        raise HarnessError(f"the name of a limit starts with min_ or max_, as min_recall does; got {unknown[0]!r}")
    name = file.name if isinstance(file, Path) else "the .tflite file in the image"
    title = f"Statistics against {name}" + "".join(f", {key}={value:g}" for key, value in held_to.items())
    return [PlannedCheck("statistics", title, LibraryCall(assert_statistics, (file, plan.data), options | held_to))]


def _data_calls(model: Model, asked: Namespace) -> list[LibraryCall]:
    options = {name: value for name in _DATA_OPTIONS if (value := getattr(asked, name)) is not None}
    if len(asked.data) not in (0, len(model.inputs)):
        raise HarnessError(
            f"{model.name} has {len(model.inputs)} input(s), and --data is given {len(asked.data)} time(s)"
        )
    is_table = [path.lower().endswith(_TABLES) and os.path.isfile(path) for path in asked.data]
    if options and all(is_table):
        option = next(iter(options)).replace("_", "-")
        raise HarnessError(f"--{option} describes sound, image or NumPy files; pass those as --data")
    return [
        LibraryCall(load, (Path(path), spec), {}) if table else LibraryCall(Dataset, (Path(path), spec), options)
        for path, spec, table in zip(asked.data, model.inputs, is_table, strict=False)
    ]


def _float_bounds(model: Model, parts: list[Any]) -> tuple[float, float]:
    """Any network overflows near the limits of a float, so the search stays near the values that are expected."""
    reach = [-1.0, 1.0]
    reference = FileReference(model, model.tflite) if model.tflite else None
    graph = reference.runtime.graph if reference else None
    if graph and graph.operators[0].kind == "QUANTIZE":  # twice its range, so that it has to clip
        tensor = graph.tensors[graph.operators[0].outputs[0]]
        reach = [2 * (raw - tensor.zero_point) * tensor.scale for raw in limits(np.dtype(tensor.dtype))]
    for part in parts:
        for start in range(0, len(part), _CHUNK_ROWS):
            rows = part[start : start + _CHUNK_ROWS]
            reach = [float(np.nanmin(rows, initial=reach[0])), float(np.nanmax(rows, initial=reach[1]))]
    return reach[0], reach[1]


def _float_tolerance(model: Model, reference: FileReference) -> dict[str, float]:
    """Chip and host add floats in different orders. An integer output may also round either way."""
    expected = reference(*synthetic_rows(model))
    largest = max(float(abs(array).max()) for array in (expected if isinstance(expected, tuple) else [expected]))
    step = max(abs(spec.scale) / 2 * (spec.dtype.kind != "f") for spec in model.outputs)
    return {"atol": float(f"{max(_FLOAT_ATOL * np.nan_to_num(largest, posinf=0), step):.2g}"), "rtol": _FLOAT_RTOL}
