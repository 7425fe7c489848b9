"""Put a finding into words."""

import numpy as np

from harness.checks.why.attribution import attribute
from harness.checks.why.findings import Cause, Explanation
from harness.checks.why.formulas import Reading
from harness.checks.why.places import SourcePlace, callers_of, pass_of, place_of, variable_of
from harness.checks.why.runs import TracedRun
from harness.target.listening import Batch


def describe(run: TracedRun, finding: Explanation, passes: str) -> list[str]:
    """The place, what happens there, and the calls that lead to it. `passes` tells of the passing input."""
    finding, place = attribute(run, finding)
    text = _what(run, finding, place) + pass_of(run, place.moment)
    if not finding.is_sure:
        text = f"probably here: {text}"
    others = []
    if finding.source is not None and (source := place_of(run, finding.source)).line != place.line:
        link = {Cause.BRANCH: "the result then comes from", Cause.CHOICE: "the way here is decided at"}
        others.append(f"{link.get(finding.cause, 'the value comes from')} {source}")
    if finding.cause is Cause.WRAP and finding.reader is not None and not _name_of(run, finding, place):
        reader = place_of(run, finding.reader)
        others += [f"it is taken for {_sign(finding)} at {reader}"] * (reader.line != place.line)
    return [str(place), f"{text}; {passes}" if passes else text, *others, *callers_of(run, place.moment)]


def still_passes(failing: Batch, passing: Batch, reported: Batch, is_stream: bool) -> str:
    """How a passing input differs from a failing one, which may be another than the `reported` one."""
    changes = [
        (number, int(index))
        for number, (first, second) in enumerate(zip(failing, passing, strict=True))
        for index in np.flatnonzero(first != second)[:2]
    ]
    if len(changes) != 1:
        return "an input close by still passes"
    number, index = changes[0]
    value, other = (str(case[number].flat[index]) for case in (passing, failing))
    shape = failing[number].shape if is_stream else failing[number].shape[1:]
    where = "".join(f"[{n}]" for n in np.unravel_index(index, shape)) if shape else ""
    name = f"input{f' {number + 1}' * (len(failing) > 1)}{where}"
    if [array.shape for array in failing] != [array.shape for array in reported]:
        return f"in a stream of {len(failing[0]):,} rows, {name} = {other} fails and {value} still passes"
    differing = [first != second for first, second in zip(failing, reported, strict=True)]
    elsewhere = sum(map(np.count_nonzero, differing)) - differing[number].flat[index]
    if not any(map(np.any, differing)):
        return f"{name} = {value} still passes"
    return "with other values elsewhere, " * bool(elsewhere) + f"{name} = {other} fails and {value} still passes"


def number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.9g}"


def _sign(finding: Explanation) -> str:
    return "unsigned" if finding.view.reading is Reading.UNSIGNED else "signed"


def _name_of(run: TracedRun, finding: Explanation, place: SourcePlace) -> str:
    """That of the variable which gets the value, if its type has the very range that was left."""
    variable = variable_of(run, place)
    kind = "u" if finding.view.reading is Reading.UNSIGNED else "i"
    if variable is None or variable.type.dtype is None or variable.type.dtype.kind != kind:
        return ""
    return variable.name if 8 * variable.type.size == finding.view.width else ""


def _what(run: TracedRun, finding: Explanation, place: SourcePlace) -> str:
    value, passing = number(finding.value), number(finding.passing)
    room = f"{finding.view.width} {_sign(finding)} bits"
    limit = number(finding.limit or 0)
    compared = f" for {value} than for {passing}" * (value != passing)
    compared += f", against {limit}" * bool(compared and finding.limit is not None)
    match finding.cause:
        case Cause.WRAP | Cause.NARROWING:
            name = f" of {name}" if (name := _name_of(run, finding, place)) else ""
            if finding.value < 0 and finding.view.reading is Reading.UNSIGNED:
                return f"{value} is below zero, and so does not fit {'the ' * bool(name)}{room}{name}"
            return f"{value} does not fit {room}{name}"
        case Cause.SIGN:
            return f"{value} is read as {number(finding.view.read(int(finding.value) << finding.view.low))}, in {room}"
        case Cause.NOT_FINITE:
            return (
                "the result is not a number"
                if finding.value != finding.value
                else "the result is too large for a float"
            )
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
