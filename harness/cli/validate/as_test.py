"""`mcu-harness init` for a network: the checks of `validate`, written down as a test."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from harness.calling.layers import Layer
from harness.calling.values import Input, Output, limits
from harness.checks.budget import find_slowest
from harness.cli.emulator_options import emulator_options
from harness.cli.generated import BUDGET_COMMENT, GeneratedTest, budget_source, failure_warning, path_source
from harness.cli.validate.model import LibraryCall
from harness.cli.validate.plan import Validation, make_plan
from harness.emulator.emulator import Emulator
from harness.errors import CheckFailed

_WIDTH = 116  # of a statement, after its indentation
_BUDGET_EFFORT = 0.2
_FIXTURE = "@pytest.fixture\n"


def write_network_test(asked: Namespace) -> str:
    """Write the test into the working directory, and return what to tell the user."""
    options = emulator_options(asked)
    test = GeneratedTest(asked.function or asked.elf.stem, asked.elf, options)
    seen = None
    warning = ""
    with Emulator(asked.elf, **options) as mcu:
        plan = make_plan(mcu, asked)
        try:
            seen = find_slowest(plan.model, seed=0, effort=_BUDGET_EFFORT)
        except CheckFailed as failure:
            warning = failure_warning(failure)
    budget = [BUDGET_COMMENT, f"harness.assert_budget(model, {budget_source(seen)})"]
    functions = [*_fixtures(plan), *_tests(plan), _function("test_stays_within_its_budget(model)", budget)]
    return test.write("\n\n".join(functions)) + warning


def _fixtures(plan: Validation) -> list[str]:
    setup = [_statement(call, "mcu") for call in plan.setup]
    fixtures = [_FIXTURE + _function("model(mcu)", [*setup, _statement(plan.description, "mcu", "return ")])]
    if plan.data is not None:
        parts = [_data_source(call, number) for number, call in enumerate(plan.data_calls)]
        fixtures.append(_FIXTURE + _function("data(model)", [f"return {', '.join(parts)}"]))
    return fixtures


def _data_source(call: LibraryCall, number: int) -> str:
    arguments = [_source(call.arguments[0]), f"model.inputs[{number}]"]
    arguments += [f"{name}={_source(value)}" for name, value in call.options.items()]
    return f"harness.sensors.{call.function.__name__}({', '.join(arguments)})"


def _tests(plan: Validation) -> list[str]:
    named = {"model.tflite": plan.model.tflite, "data": plan.data}
    known = {id(value): name for name, value in named.items() if value is not None}
    tests = []
    for check in plan.checks:
        fixtures = "model" if check.searches else "model, data"
        tests.append(_function(f"test_{check.test}({fixtures})", [_statement(check.call, "model", known=known)]))
    return tests


def _function(signature: str, statements: list[str]) -> str:
    return f"def {signature}:\n" + "".join(f"    {statement}\n" for statement in statements)


def _statement(call: LibraryCall, subject: str, prefix: str = "", known: dict[int, str] | None = None) -> str:
    """Return the source of a call. `known` has the names that stand for some objects in the test, by their identity."""

    def source(value: Any) -> str:
        return (known or {}).get(id(value)) or _source(value)

    arguments = [source(value) for value in call.arguments]
    arguments += [f"{name}={source(value)}" for name, value in call.options.items()]
    if isinstance(call.function, str):
        start = f"{prefix}{subject}.{call.function}"
    else:
        start = f"{prefix}harness.{call.function.__name__}"
        arguments.insert(0, subject)
    line = f"{start}({', '.join(arguments)})"
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    return f"{start}(\n" + "".join(f"        {argument},\n" for argument in arguments) + "    )"


def _source(value: Any) -> str:
    if isinstance(value, Path):
        return path_source(value)
    if isinstance(value, list) and any(isinstance(each, Layer) for each in value):
        layers = (f"harness.Layer({layer.function!r}, {_source(layer.outputs[0])})" for layer in value)
        return "[\n" + "".join(f"            {layer},\n" for layer in layers) + "        ]"
    if isinstance(value, Input | Output):
        return _spec_source(value)
    return repr(value.item() if isinstance(value, np.generic) else value)


def _spec_source(spec: Input | Output) -> str:
    options: dict[str, Any] = {}
    if not spec.is_plain:
        options |= {"scale": spec.scale, "zero_point": spec.zero_point}
    if isinstance(spec, Input) and (spec.min_value, spec.max_value) != limits(spec.dtype):
        options |= {"min_value": spec.min_value, "max_value": spec.max_value}
    if spec.at is not None:
        options["at"] = spec.at
    listed = "".join(f", {name}={value!r}" for name, value in options.items())
    return f"{type(spec).__name__}(np.{spec.dtype}, {spec.shape}{listed})"
