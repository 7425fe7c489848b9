"""Put a clue into words."""

import math

import numpy as np

from harness.checks.why.attribution import attribute
from harness.checks.why.findings import Cause, Clue
from harness.checks.why.formulas import Reading
from harness.checks.why.places import SourcePlace, callers_of, pass_of, place_of, variable_of
from harness.checks.why.runs import TracedRun
from harness.target.listening import Batch

# How the line of a clue's `source` is brought in, by the clue's cause.
_SOURCE_PHRASES = {Cause.BRANCH: "the result then comes from", Cause.CHOICE: "the way here is decided at"}


def describe(run: TracedRun, clue: Clue, contrast: str) -> list[str]:
    """Return the place, what happens there, and the calls that lead to it. `contrast` tells of a passing input."""
    clue, place = attribute(run, clue)
    doubt = "" if clue.is_sure else "probably here: "
    lines = [str(place), f"{doubt}{_what_happens(run, clue, place)}{pass_of(run, place.moment)}; {contrast}"]
    if clue.source is not None:
        source = place_of(run, clue.source)
        if source.line != place.line:
            lines.append(f"{_SOURCE_PHRASES.get(clue.cause, 'the value comes from')} {source}")
    if clue.cause is Cause.WRAP and clue.reader is not None and not _variable_name(run, clue, place):
        reader = place_of(run, clue.reader)
        if reader.line != place.line:
            lines.append(f"it is taken for {_sign(clue)} at {reader}")
    return lines + callers_of(run, place.moment)


def still_passes(failing: Batch, passing: Batch, reported: Batch, is_stream: bool) -> str:
    """Say how a passing input differs from a failing one, which need not be the `reported` one."""
    changes = [
        (number, int(index))
        for number, (first, second) in enumerate(zip(failing, passing, strict=True))
        for index in np.flatnonzero(first != second)[:2]
    ]
    if len(changes) != 1:
        return "an input close by still passes"
    number, index = changes[0]
    name = _element_name(failing, number, index, is_stream)
    passing_value = str(passing[number].flat[index])
    both = f"{name} = {failing[number].flat[index]!s} fails and {passing_value} still passes"
    if [array.shape for array in failing] != [array.shape for array in reported]:
        return f"in a stream of {len(failing[0]):,} rows, {both}"
    differing = [first != second for first, second in zip(failing, reported, strict=True)]
    if not any(map(np.any, differing)):
        return f"{name} = {passing_value} still passes"
    differing[number].flat[index] = False
    return f"with other values elsewhere, {both}" if any(map(np.any, differing)) else both


def number(value: float) -> str:
    """Write an integer in full, and a float with enough digits to tell any two of 32 bits apart."""
    return f"{value:,}" if isinstance(value, int) else f"{value:,.9g}"


def _element_name(case: Batch, number: int, index: int, is_stream: bool) -> str:
    """Return a name such as "input[3]", or "input 2[0][1]" for the second of several inputs."""
    name = f"input {number + 1}" if len(case) > 1 else "input"
    shape = case[number].shape if is_stream else case[number].shape[1:]
    return name + "".join(f"[{n}]" for n in np.unravel_index(index, shape)) if shape else name


def _sign(clue: Clue) -> str:
    return "unsigned" if clue.view.reading is Reading.UNSIGNED else "signed"


def _variable_name(run: TracedRun, clue: Clue, place: SourcePlace) -> str:
    """Return the name of the variable that gets the value, if its type has the very range that was left."""
    variable = variable_of(run, place)
    kind = "u" if clue.view.reading is Reading.UNSIGNED else "i"
    if variable is None or variable.type.dtype is None or variable.type.dtype.kind != kind:
        return ""
    return variable.name if 8 * variable.type.size == clue.view.width else ""


def _what_happens(run: TracedRun, clue: Clue, place: SourcePlace) -> str:
    value = number(clue.value)
    passing = number(clue.passing)
    limit = number(clue.limit or 0)
    room = f"{clue.view.width} {_sign(clue)} bits"
    compared = ""
    if value != passing:
        compared = f" for {value} than for {passing}"
        if clue.limit is not None:
            compared += f", against {limit}"
    match clue.cause:
        case Cause.WRAP | Cause.NARROWING:
            name = _variable_name(run, clue, place)
            if clue.value < 0 and clue.view.reading is Reading.UNSIGNED:
                return f"{value} is below zero, and so does not fit " + (f"the {room} of {name}" if name else room)
            return f"{value} does not fit " + (f"{room} of {name}" if name else room)
        case Cause.SIGN:
            return f"{value} is read as {number(clue.view.read(int(clue.value) << clue.view.low))}, in {room}"
        case Cause.NOT_FINITE:
            return "the result is not a number" if math.isnan(clue.value) else "the result is too large for a float"
        case Cause.SATURATION:
            return f"{value} saturates at {limit}"
        case Cause.CONVERSION:
            return f"the float {value} is out of the integer's range, and is converted to {limit}"
        case Cause.BRANCH:
            return f"the output jumps because this branch goes another way{compared}"
        case Cause.CHOICE:
            return "the wrong result is given here, after a branch at which the reference changes too"
        case Cause.LIMIT:
            return f"the error grows once this branch goes another way{compared}, as where a value saturates"
        case Cause.BITS:
            return f"the output jumps because this operation on bits gives {value} in place of {passing}"
        case Cause.LOOKUP:
            return f"the output jumps because this reads from another address, and gets {value} in place of {passing}"
        case Cause.ROUNDING:
            return f"rounding, and no overflow: the output jumps as a rounded value steps from {passing} to {value}"
