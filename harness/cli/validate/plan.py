"""Choose the checks of a network from what the image and the command line offer."""

import os
from argparse import Namespace
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.calling.values import Array, limits
from harness.checks.agreement import assert_agrees
from harness.checks.statistics import assert_statistics
from harness.cli.validate.model import LibraryCall, describe, set_up
from harness.cli.validate.options import given
from harness.errors import HarnessError
from harness.networks.graph import graph_of
from harness.networks.references import FileReference
from harness.networks.runtimes import ModelFile, name_of, open_runtime
from harness.sensors.datasets import Dataset, load
from harness.target.model import Model
from harness.target.target import Target

_DEFAULT_LIMITS = {"min_snr_db": 10.0}
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_FLOAT_RTOL = 1e-3
_FLOAT_ATOL = 1e-4  # as a share of the largest output on a few inputs
_SYNTHETIC_ROWS = 8
_CHUNK_ROWS = 256  # of a data set, that are read at once


class PlannedCheck(NamedTuple):
    """One check of the model."""

    test: str  # its name as a test
    title: str  # what `validate` prints of it
    call: LibraryCall
    searches: bool = False  # otherwise it takes the data


@dataclass
class Validation:
    """A network that is ready in a target, with all that was done to get there and all that is to be checked."""

    setup: list[LibraryCall]
    description: LibraryCall  # that has made the model
    model: Model
    exact: ModelFile | None  # the network that the firmware is meant to compute
    original: Path | None  # the float network that it was made from
    data: Any  # None, or what `inputs=` takes
    data_calls: list[LibraryCall]  # that opened each part of the data
    checks: list[PlannedCheck] = field(default_factory=list)
    compares_layers: bool = False  # the checks hold every layer to `exact`, and not only the outputs


def make_plan(mcu: Target, asked: Namespace) -> Validation:
    """Set the network up in a target, and return what to check. Options that cannot be honoured are errors."""
    runtimes = {path: open_runtime(path) for path in asked.reference}
    integer = [path for path, runtime in runtimes.items() if runtime.is_integer]
    floats = [path for path, runtime in runtimes.items() if not runtime.is_integer]
    if len(integer) > 1 or len(floats) > 1:
        raise HarnessError("--reference takes at most one integer model and one float model")
    setup = set_up(mcu, asked)
    bounded = partial(describe, mcu, asked, list(runtimes.values()))
    description = bounded(None)
    model = description.on(mcu)
    if asked.range:
        try:
            description = bounded(asked.range)
            model = description.on(mcu)
        except HarnessError as error:
            types = " and ".join(str(spec.dtype) for spec in model.inputs)
            raise HarnessError(
                f"--range takes the least and then the greatest raw value of {types} ({error})"
            ) from None
    data_calls = _data_calls(model, asked)
    parts = [call.function(*call.arguments, **call.options) for call in data_calls]
    if not asked.range and all(spec.dtype.kind == "f" for spec in model.inputs):
        description = bounded(_float_bounds(model, parts))
        model = description.on(mcu)
    plan = Validation(
        setup,
        description,
        model,
        exact=integer[0] if integer else model.tflite,
        original=floats[0] if floats else None,
        data=tuple(parts) if len(parts) > 1 else next(iter(parts), None),
        data_calls=data_calls,
    )
    # A single prediction never reads what another has stored, so whatever remembers is also run as a stream.
    remembers = bool(asked.state) or any(runtime.graph.remembers for runtime in runtimes.values())
    file = _file_to_agree_with(plan, asked)
    if file is not None:
        _add_agreements(plan, file, asked.atol, remembers, bool(asked.layer))
    _add_statistics(plan, asked, also_as_stream=remembers and file is None)
    return plan


def synthetic_rows(model: Model) -> tuple[Array, ...]:
    """Return a few rows of noise, from quiet to loud."""
    rng = np.random.default_rng(0)
    loudness = np.geomspace(0.05, 1, _SYNTHETIC_ROWS)[:, None]
    noises = [loudness * rng.uniform(-1, 1, (_SYNTHETIC_ROWS, spec.size)) for spec in model.inputs]
    return tuple(s.from_unit(noise).reshape(-1, *s.shape) for s, noise in zip(model.inputs, noises, strict=True))


def _file_to_agree_with(plan: Validation, asked: Namespace) -> ModelFile | None:
    """Return the file that the firmware must agree with on every input. None if only statistics can compare them."""
    model = plan.model
    if plan.original is None:
        if plan.exact is None:
            raise HarnessError(f"the .tflite file was not found in {model.target.firmware}; pass it as --reference")
        return plan.exact
    if plan.data is not None:
        if plan.exact is None and asked.atol is not None:
            raise HarnessError("--atol is for the search, and with data a float model gets statistics; pass --limit")
        return plan.exact
    computes_in_floats = plan.exact is None or not open_runtime(plan.exact).is_integer
    is_quantised = any(spec.is_quantised for spec in (*model.inputs, *model.outputs))
    if computes_in_floats and (asked.atol is not None or not is_quantised):
        return plan.original
    raise HarnessError(
        f"{plan.original.name} is a float model, which is compared by statistics over a data set; pass --data"
    )


def _add_agreements(plan: Validation, file: ModelFile, atol: float | None, remembers: bool, names_layers: bool) -> None:
    model = plan.model
    reference = FileReference(model, file)
    tolerance = {}
    if atol:
        tolerance = {"atol": atol}
    elif atol is None and not reference.is_exact:
        tolerance = _float_tolerance(model, reference)
    how = ", ".join(f"{name}={value:g}" for name, value in tolerance.items()) or "exactly"
    if not tolerance and reference.is_exact and model.shows_layers:
        if reference.layer_tensors:
            plan.compares_layers = True
            how += f" in all {len(model.layers)} layers"
        elif names_layers:
            raise HarnessError(
                f"{reference.layer_mismatch()}; give one --layer for each, or none to compare only the outputs"
            )
        else:
            how += " but only in the outputs, as it has other layers"

    def add(test: str, subject: str, searches: bool, **options: Any) -> None:
        call = LibraryCall(assert_agrees, (file,), tolerance | options)
        plan.checks.append(PlannedCheck(test, f"{subject} against {name_of(file)}, {how}", call, searches))

    if plan.data is not None:  # first, as a failure on real data tells more than one on a searched input
        add("agrees_on_the_data", "Data", False, inputs=plan.data)
    add("agrees_on_searched_inputs", "Searched inputs", True)
    if remembers or reference.runtime.graph.remembers:
        add("agrees_on_searched_sequences", "Searched sequences", True, stream=True)


def _add_statistics(plan: Validation, asked: Namespace, also_as_stream: bool) -> None:
    options = given(asked, "threshold", "background")
    is_asked_for = bool(options or asked.limit)
    if is_asked_for and plan.data is None:
        raise HarnessError("--limit, --threshold and --background are for statistics, which need --data")
    file = plan.original or (plan.exact if is_asked_for else None)
    if file is None or plan.data is None:
        return
    held_to = _DEFAULT_LIMITS | dict(asked.limit)
    if unknown := [name for name in held_to if not name.startswith(("min_", "max_"))]:
        raise HarnessError(f"the name of a limit starts with min_ or max_, as min_recall does; got {unknown[0]!r}")

    def add(test: str, subject: str, limits: dict[str, float], **more: Any) -> None:
        listed = "".join(f", {name}={value:g}" for name, value in limits.items())
        call = LibraryCall(assert_statistics, (file, plan.data), more | limits)
        plan.checks.append(PlannedCheck(test, f"{subject} against {name_of(file)}{listed}", call))

    add("statistics", "Statistics", held_to, **options)
    if also_as_stream:  # labels say nothing of a sequence, so this has only the limit on noise
        noise_limit = {name: held_to[name] for name in _DEFAULT_LIMITS}
        add("statistics_of_a_sequence", "Statistics of the data as one sequence", noise_limit, stream=True)


def _data_calls(model: Model, asked: Namespace) -> list[LibraryCall]:
    """Return the call that opens the data of each input."""
    if len(asked.data) not in (0, len(model.inputs)):
        raise HarnessError(
            f"give --data once for each input of {model.name}, which has {len(model.inputs)}; got {len(asked.data)}"
        )
    options = given(asked, "classes", "channel", "hop", "sample_rate")
    is_table = [path.lower().endswith(_TABLE_SUFFIXES) and os.path.isfile(path) for path in asked.data]
    if options and all(is_table):
        option = next(iter(options)).replace("_", "-")
        raise HarnessError(f"--{option} describes sound, image or NumPy files; pass those as --data")
    return [
        LibraryCall(load, (Path(path), spec), {}) if table else LibraryCall(Dataset, (Path(path), spec), options)
        for path, spec, table in zip(asked.data, model.inputs, is_table, strict=False)
    ]


def _float_bounds(model: Model, parts: list[Any]) -> tuple[float, float]:
    """Return the range in which to search float inputs. Any network overflows near the limits of a float."""
    low = -1.0
    high = 1.0
    graph = graph_of(model.tflite) if model.tflite else None
    if graph and graph.operators and graph.operators[0].kind == "QUANTIZE":  # twice its range, so that it has to clip
        tensor = graph.tensors[graph.operators[0].outputs[0]]
        low, high = (2 * tensor.real(np.array(limits(np.dtype(tensor.dtype))))).tolist()
    for part in parts:
        for start in range(0, len(part), _CHUNK_ROWS):
            rows = part[start : start + _CHUNK_ROWS]
            low = float(np.nanmin(rows, initial=low))
            high = float(np.nanmax(rows, initial=high))
    return low, high


def _float_tolerance(model: Model, reference: FileReference) -> dict[str, float]:
    """Return the tolerance of a float network, since chip and host add in different orders."""
    expected = reference(*synthetic_rows(model))
    largest = max(float(abs(array).max()) for array in (expected if isinstance(expected, tuple) else [expected]))
    # An integer output may also round either way.
    half_steps = [abs(spec.scale) / 2 for spec in model.outputs if spec.dtype.kind != "f"]
    atol = max([_FLOAT_ATOL * np.nan_to_num(largest, posinf=0), *half_steps])
    return {"atol": float(f"{atol:.2g}"), "rtol": _FLOAT_RTOL}
