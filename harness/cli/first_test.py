"""Write a user's first test. C does not say how large a pointer's buffer is, so the emulator's guards find out."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import harness
from harness.cli.emulator_options import as_fixtures
from harness.errors import CheckFailed, Fault, HarnessError
from harness.firmware.chips import suggested
from harness.firmware.image import Image
from harness.firmware.types import CType, TypeKind
from harness.target.target import Target

_TEMPLATE = '''"""A first test of {title}, written by `mcu-harness init`."""

from pathlib import Path

import numpy as np
import pytest

import harness
from harness import Input, Output

HERE = Path(__file__).parent


@pytest.fixture
def firmware():
    """Delete this fixture to choose the image with --mcu-firmware."""
    return HERE / {elf!r}


{body}'''
_MODEL = """@pytest.fixture
def model(mcu):
{setup}    return mcu.model(
        {function!r},
{arguments}    )


def test_stays_within_its_budget(model):
    # The most that a search found, and a tenth. Put in the real limits.
    harness.assert_budget(model, {budget})


# def test_agrees_with_the_float_model(model):
#     harness.assert_agrees(model, your_float_model, atol=0.01)
"""
_CALL = """def test_stays_within_its_budget(mcu):
{setup}    call = mcu.call(
        {function!r},
{arguments}    )
    # As measured, and a tenth. To vary the inputs, make it a model: mcu.model(..., Input(np.int8, 10, at="variable")).
    assert call.{unit} <= {count}
"""
_MOST_TRIES = 200


def write_first_test(elf: Path, function: str, setup: Sequence[str], options: dict[str, Any]) -> str:
    """Write it in the working directory, and say what to do next. `options` are the emulator's."""
    path = new_test_path(function)
    with harness.Emulator(elf, **options) as mcu:
        for name in setup:
            mcu.call(name)
        mcu.mark()
        draft = _Draft(mcu, function)
        body = draft.measured("".join(f"    mcu.call({name!r})\n" for name in setup))
    return write_test(path, function, elf, as_fixtures(options) + body) + _chip_advice(mcu.image) + draft.warning


def _chip_advice(image: Image) -> str:
    if not (names := suggested(image)):
        return ""
    return f"\nThe image seems to be for {names[0]}. For its cycles and budgets in seconds, add --mcu-target {names[0]}"


def new_test_path(subject: str) -> Path:
    """Where a test of it goes. A name that is taken is refused here, before any slow work."""
    path = Path(f"test_{_as_word(subject).lower()}.py")
    if os.path.lexists(path):
        raise _taken(path)
    return path


def write_test(path: Path, subject: str, elf: Path, body: str) -> str:
    text = _TEMPLATE.format(title=_as_word(subject), elf=Path(os.path.relpath(elf)).as_posix(), body=body)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise _taken(path) if path.exists() else HarnessError(f"cannot write {path}: {error.strerror}") from None
    return f"Wrote {path}. Check the arguments in it, then run: pytest {path}"


def _as_word(text: str) -> str:
    return re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")


def _taken(path: Path) -> HarnessError:
    return HarnessError(f"{path} exists already; rename or delete it")


class _Draft:
    def __init__(self, mcu: Target, function: str) -> None:
        signature = mcu.image.function(function).signature
        if signature is None or signature.parameters is None:
            raise HarnessError(f"there is no debug information for {function}; build it with -g")
        self._mcu, self._function, self._parameters = mcu, function, signature.parameters
        self._has_buffers = any(
            ctype.kind is TypeKind.POINTER and _holds_numbers(ctype) for _, ctype in self._parameters
        )
        self._nbytes: dict[str, int] = {}  # by the name that a fault gives a buffer
        self._inputs: set[str] = set()
        self.warning = ""

    def measured(self, setup: str) -> str:
        """The test's body, once the function runs with these arguments."""
        count = stack = 0
        for _ in range(_MOST_TRIES):
            arguments, varies = self._arguments()
            try:
                count, stack = self._measure([value for value, _ in arguments], varies)
                break
            except (Fault, CheckFailed) as fault:
                past = re.search(r"overrun: .* byte ([\d,]+), past the end of argument (\S+)", str(fault))
                if past is None:
                    self.warning = (
                        f"\nIt fails for now, so its budget is zero: {fault}"
                        "\nIf it needs an init function, name that with --setup."
                    )
                    break
                self._nbytes[past[2]] = self._grown(past[2], int(past[1].replace(",", "")) + 1, varies)
        unit, count = self._mcu.unit, count + count // 10
        budget = f"cycles={count:_}, " * (unit == "cycles") + f"stack_bytes={stack + stack // 10:_}"
        lines = "".join(
            f"        {text},  # {n}\n" for (_, text), (n, _) in zip(arguments, self._parameters, strict=True)
        )
        fields = {"setup": setup, "function": self._function, "arguments": lines}
        return (
            _MODEL.format(**fields, budget=budget) if varies else _CALL.format(**fields, unit=unit, count=f"{count:_}")
        )

    def _measure(self, values: list[Any], varies: bool, search: bool = True) -> tuple[int, int]:
        if not varies:
            self._mcu.reset()
            call = self._mcu.call(self._function, *values)
            return call.cycles or call.instructions or 0, call.stack_bytes
        model = self._mcu.model(self._function, *values)
        model.run(*(np.zeros((1, *spec.shape), spec.dtype) for spec in model.inputs))  # far quicker than a search
        seen = harness.find_slowest(model, seed=0) if search else None
        return (seen.spread()[2], seen.stack_bytes) if seen else (0, 0)

    def _grown(self, name: str, least: int, varies: bool) -> int:
        """The least size at which the buffer is not overrun. The others are made large for the time."""
        sizes, low, high = self._nbytes, least, 1 << 20
        while low < high:
            middle = min(2 * low, (low + high) // 2)
            self._nbytes = dict.fromkeys(sizes, 1 << 20) | {name: middle}
            try:
                self._measure([value for value, _ in self._arguments()[0]], varies, search=False)
                high = middle
            except Fault as fault:
                low, high = (middle + 1, high) if f"past the end of argument {name} " in fault.cause else (low, middle)
        self._nbytes = sizes
        return low

    def _arguments(self) -> tuple[list[tuple[Any, str]], bool]:
        """Each as a value and as Python, and whether any is an Input."""
        pointers = [(name, t) for name, t in self._parameters if t.kind is TypeKind.POINTER and _holds_numbers(t)]
        self._inputs = {name for name, t in pointers if t.target.const} or {name for name, _ in pointers[:1]}
        arguments = [self._argument(name, ctype, top=True) for name, ctype in self._parameters]
        return arguments, any("Input(" in text for _, text in arguments)

    def _argument(self, name: str, ctype: CType, top: bool = False) -> tuple[Any, str]:
        if name == "this":
            expression = "&" + self._object(ctype.target)
            return expression, repr(expression)
        if ctype.kind is TypeKind.POINTER and _holds_numbers(ctype):
            dtype = ctype.element or np.dtype(np.uint8)
            count = -(-self._nbytes.setdefault(name, 1) // dtype.itemsize)
            if not top:
                return np.zeros(count, dtype), f"np.zeros({count}, np.{dtype})"
            kind = harness.Input if name in self._inputs else harness.Output
            return kind(dtype, count), f"{kind.__name__}(np.{dtype}, {count})"
        if ctype.kind is TypeKind.POINTER:
            if ctype.target.kind is not TypeKind.STRUCT or not top:
                return None, "None"
            return self._argument(name, ctype.target, top)
        if ctype.kind is TypeKind.STRUCT:
            fields, end = {}, 0
            for field in ctype.fields.values():
                if field.first_bit >= end:  # of a union, the first
                    inner = top and not field.bits and field.type.kind is not TypeKind.POINTER
                    fields[field.name], end = self._argument(f"{name}.{field.name}", field.type, inner), field.end_bit
            listed = ", ".join(f"{key!r}: {text}" for key, (_, text) in fields.items())
            return {key: value for key, (value, _) in fields.items()}, f"{{{listed}}}"
        if ctype.kind is TypeKind.ARRAY:
            if top and ctype.element is not None and ctype.size and not self._has_buffers:
                count = ctype.size // ctype.element.itemsize
                return harness.Input(ctype.element, count), f"Input(np.{ctype.element}, {count})"
            item, text = self._argument(f"{name}[0]", ctype.target)
            return [item] * (ctype.count or 0), f"[{text}] * {ctype.count or 0}"
        if ctype.enumerators:
            return (first := next(iter(ctype.enumerators))), repr(first)
        if top and not self._has_buffers and ctype.dtype is not None:  # beside a buffer, a number is often its length
            return harness.Input(ctype.dtype), f"Input(np.{ctype.dtype})"
        return 1, "1"

    def _object(self, ctype: CType) -> str:
        for symbol in self._mcu.image.variables():
            described = self._mcu.image.names.described(symbol) if symbol.size == ctype.complete.size else None
            if described and described.type.bare_name == ctype.bare_name:
                return symbol.source_name
        raise HarnessError(f"{self._function} is a method, and {self._mcu.firmware} has no variable of {ctype.name}")


def _holds_numbers(pointer: CType) -> bool:
    return pointer.element is not None or pointer.target.kind is TypeKind.VOID or pointer.target.bare_name == "char"
