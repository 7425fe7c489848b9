"""`mcu-harness init` for a network: the checks of `validate`, written down as a test."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from harness.calling.layers import Layer
from harness.calling.values import Input, Output, limits
from harness.checks.budget import find_slowest
from harness.cli.emulator_options import as_fixtures, emulator_options
from harness.cli.first_test import new_test_path, write_test
from harness.cli.validate.model import LibraryCall
from harness.cli.validate.plan import Validation, make_plan
from harness.emulator.emulator import Emulator
from harness.errors import CheckFailed

_WIDTH = 116  # of a statement, after its indentation
_BUDGET_EFFORT = 0.2


def write_network_test(asked: Namespace) -> str:
    """Write it in the working directory, and say what to do next."""
    title = asked.function or asked.elf.stem
    path = new_test_path(title)
    options = emulator_options(asked)
    with Emulator(asked.elf, **options) as mcu:
        plan = make_plan(mcu, asked)
        budget, warning = _budget(plan)
    setup = [_statement(call, "mcu") for call in plan.setup]
    blocks = [_function("model(mcu)", [*setup, _statement(plan.description, "mcu", "return ")], is_fixture=True)]
    known = {id(plan.model.tflite): "model.tflite"} if plan.model.tflite else {}
    if plan.data is not None:
        known[id(plan.data)] = "data"
        parts = [
            f"harness.sensors.{call.function.__name__}({_source(call.arguments[0])}, model.inputs[{number}]"
            + "".join(f", {name}={_source(value)}" for name, value in call.options.items())
            + ")"
            for number, call in enumerate(plan.data_calls)
        ]
        blocks.append(_function("data(model)", [f"return {', '.join(parts)}"], is_fixture=True))
    for check in plan.checks:
        fixtures = "model" if check.searches else "model, data"
        blocks.append(_function(f"test_{check.test}({fixtures})", [_statement(check.call, "model", known=known)]))
    comment = "# The most that a search found, and a tenth. Put in the real limits."
    blocks.append(
        _function("test_stays_within_its_budget(model)", [comment, f"harness.assert_budget(model, {budget})"])
    )
    return write_test(path, title, asked.elf, as_fixtures(options) + "\n\n".join(blocks)) + warning


def _budget(plan: Validation) -> tuple[str, str]:
    """The arguments of `assert_budget`, and what to tell the user of them."""
    try:
        seen = find_slowest(plan.model, seed=0, effort=_BUDGET_EFFORT)
    except CheckFailed as failure:
        return "stack_bytes=0", f"\nIt fails for now, so its budget is zero: {failure}"
    most = seen.spread()[2]
    cycles = f"cycles={most + most // 10:_}, " * (seen.unit == "cycles")
    return f"{cycles}stack_bytes={seen.stack_bytes + seen.stack_bytes // 10:_}", ""


def _function(signature: str, statements: list[str], is_fixture: bool = False) -> str:
    return "@pytest.fixture\n" * is_fixture + f"def {signature}:\n" + "".join(f"    {each}\n" for each in statements)


def _statement(call: LibraryCall, subject: str, prefix: str = "", known: dict[int, str] | None = None) -> str:
    """`known` has the names that stand for some objects in the test, by their identity."""

    def source(value: Any) -> str:
        return (known or {}).get(id(value)) or _source(value)

    is_method = isinstance(call.function, str)
    start = prefix + (f"{subject}.{call.function}" if is_method else f"harness.{call.function.__name__}")
    arguments = [subject] * (not is_method) + [source(value) for value in call.arguments]
    arguments += [f"{name}={source(value)}" for name, value in call.options.items()]
    if len(line := f"{start}({', '.join(arguments)})") <= _WIDTH and "\n" not in line:
        return line
    return f"{start}(\n" + "".join(f"        {each},\n" for each in arguments) + "    )"


def _source(value: Any) -> str:
    if isinstance(value, Path):
        return f"HERE / {Path(os.path.relpath(value)).as_posix()!r}"
    if isinstance(value, list) and any(isinstance(each, Layer) for each in value):
        layers = (f"harness.Layer({layer.function!r}, {_source(layer.outputs[0])})" for layer in value)
        return "[\n" + "".join(f"            {each},\n" for each in layers) + "        ]"
    if isinstance(value, Input | Output):
        options: dict[str, Any] = {} if value.is_plain else {"scale": value.scale, "zero_point": value.zero_point}
        if isinstance(value, Input) and (value.min_value, value.max_value) != limits(value.dtype):
            options |= {"min_value": value.min_value, "max_value": value.max_value}
        options |= {} if value.at is None else {"at": value.at}
        listed = "".join(f", {name}={each!r}" for name, each in options.items())
        return f"{type(value).__name__}(np.{value.dtype}, {value.shape}{listed})"
    return repr(value.item() if isinstance(value, np.generic) else value)
