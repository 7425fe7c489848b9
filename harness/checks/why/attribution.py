"""Move a clue from the instruction at which it shows to the line that a programmer would change.

Compilers put casts off, need no instruction to change a sign, and give an instruction the line of the statement that
uses its result. The variables' types and the text of the lines tell where the operation was written.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from harness.checks.why.findings import Cause, Clue
from harness.checks.why.formulas import OperationKind, Reading
from harness.checks.why.places import SourcePlace, locals_of, place_of, variable_of
from harness.checks.why.runs import TracedRun
from harness.firmware.lines import Line
from harness.firmware.scopes import RETURNED
from harness.firmware.source import assigned_in, code_of

_MOST_LINES = 12  # that are searched on either side of the instruction's own
_MOST_MERGED = 7  # lines between two casts that one store may serve

# What the text of a line in C, C++ or Rust looks like if it has each kind of operation.
_CAST = r"\(\s*(?:un)?(?:signed\s+)?(?:\w+_t|char|short|int|long|[isu]\d+)\s*\)|_cast<|\bas\s+[iu]\d"
_CALL = r"\b(?!(?:if|for|while|switch|return|sizeof)\b)\w+\s*\("  # or a macro, which may hide anything
_TEST = r"\b(if|while|for|switch|case|match)\b|[?!]|==|(?<![<>-])[<>](?![<>])"
_LOOP_HEAD = r"\bfor\s*\(.*;.*;[^)]*\)"
_TIMES = r"[\w)\]+]\s*\*|<<"
_OPERATORS = {  # compilers turn a product with a constant into sums, differences and shifts
    OperationKind.SUM: rf"[+]|-(?!>)|{_TIMES}",
    OperationKind.DIFFERENCE: rf"-(?!>)|{_TIMES}",
    OperationKind.PRODUCT: _TIMES,
    OperationKind.SHIFT: rf"[+]|{_TIMES}|{_CAST}|>>",
}


def attribute(run: TracedRun, clue: Clue) -> tuple[Clue, SourcePlace]:
    """Return a clue as the source shows it, and its place. If no line has such an operation, it is no longer sure."""
    clue = _by_types(run, clue)
    place = place_of(run, clue.moment)
    if place.line is None or not place.text:
        return clue, place
    for line in _candidates(run, clue, place.line):
        candidate = place._replace(line=line)
        if _could_be_on(run, clue, line, place.address):
            cast = _cast_folded_into(run, clue)
            return (replace(_as_narrowing(clue), is_sure=False), cast) if cast else (clue, candidate)
        if _may_be_a_cast(clue) and f"int{clue.field.width}_t)" in candidate.text:
            return _as_narrowing(clue), candidate
    return replace(clue, is_sure=False), place


def _may_be_a_cast(clue: Clue) -> bool:
    """A sum of which a cast keeps only a few bits may be worked out with those at the top of a register."""
    return clue.cause is Cause.WRAP and clue.field.width in (8, 16)


def _as_narrowing(clue: Clue) -> Clue:
    """Return the wrap of a whole register as the loss of bits in the field that later code reads."""
    field = clue.field
    value = int(clue.value) >> field.low
    passing = int(clue.passing) >> field.low
    return replace(clue, cause=Cause.NARROWING, value=value, passing=passing, view=field)


def _cast_folded_into(run: TracedRun, clue: Clue) -> SourcePlace | None:
    """Return the place of a shift and a cast that the compiler has folded into the sum before them, if it has.

    For `(int16_t)(sum >> 11)` it may scale the terms by 32 and shift by 16. The register then wraps where the sum in
    the source does not. That shows as an instruction which shifts further than any line does.
    """
    if not (_may_be_a_cast(clue) and clue.field.top == 32 and clue.reader is not None):
        return None
    reader = place_of(run, clue.reader)
    if reader.line is None:
        return None
    lines = [reader.line, *_lines_feeding(reader.line)]
    shifts = {line: [int(amount) for amount in re.findall(r">>\s*(\d+)", code_of(line))] for line in lines}
    if any(amount >= clue.field.low for amounts in shifts.values() for amount in amounts):
        return None
    cast = replace(clue, view=clue.field._replace(low=0))
    for line in filter(shifts.get, lines):
        code = code_of(line)
        if f"int{cast.view.width}_t)" in code or _narrows_by_assignment(run, cast, code, reader.address):
            return reader._replace(line=line)
    return None


def _by_types(run: TracedRun, clue: Clue) -> Clue:
    """Move a clue to where the type of a variable shows that its cast or its change of sign was written."""
    if clue.cause is Cause.NARROWING and clue.source is not None:
        variable = variable_of(run, place_of(run, clue.source))
        if variable and 8 * variable.type.size == clue.view.width:
            return replace(clue, moment=clue.source, source=None)
    is_below_zero = clue.view.reading is Reading.UNSIGNED and clue.value < 0 and clue.view.top == 32
    if clue.cause in (Cause.WRAP, Cause.SIGN) and is_below_zero and clue.reader is not None:
        variable = variable_of(run, place_of(run, clue.moment))
        if variable and variable.type.dtype is not None:
            is_unsigned = variable.type.dtype.kind == "u"
        else:
            is_unsigned = clue.kind is OperationKind.DIFFERENCE
        if not is_unsigned:  # a signed number may be negative, so the mistake is its reader's
            return replace(clue, cause=Cause.SIGN, moment=clue.reader, source=clue.moment)
    return clue


def _candidates(run: TracedRun, clue: Clue, line: Line) -> Iterator[Line]:
    """Yield the lines on which the operation of an instruction with this line may be written, the likeliest first."""
    if clue.cause is Cause.NARROWING and clue.source is not None:
        yield from _merged_casts(line, place_of(run, clue.source).line)
    yield line
    if clue.cause is Cause.BRANCH:  # a comparison may have the line that works out its operand
        yield from _lines_fed_by(line)
    yield from _lines_feeding(line)


def _lines_feeding(line: Line) -> Iterator[Line]:
    """Yield the lines above that assign to what a line uses, directly or not, nearest first."""
    used = _words(line)
    for number in range(line.number - 1, max(line.number - _MOST_LINES, 0), -1):
        earlier = line._replace(number=number)
        if used.intersection(assigned_in(code_of(earlier))):
            used |= _words(earlier)
            yield earlier


def _lines_fed_by(line: Line) -> list[Line]:
    """Return the lines below that use what a line assigns to."""
    assigned = assigned_in(code_of(line))
    later = [line._replace(number=line.number + step) for step in range(1, _MOST_LINES)]
    return [each for each in later if _words(each).intersection(assigned)]


def _merged_casts(line: Line, source: Line | None) -> list[Line]:
    """Return the lines nearby that cast what `source` assigns to. Casts that are packed into one store share a line."""
    if source is None or _cast_variable(line) is None:
        return []
    names = assigned_in(code_of(source))
    steps = sorted(range(-_MOST_MERGED, _MOST_MERGED + 1), key=abs)
    nearby = [line._replace(number=line.number + step) for step in steps]
    return [each for each in nearby if _cast_variable(each) in names]


def _cast_variable(line: Line) -> str | None:
    """Return the name of x, if the line is like `... = (type)x;`."""
    found = re.search(rf"=\s*(?:{_CAST})\s*(\w+)\s*;", code_of(line))
    return found[1] if found else None


def _words(line: Line) -> set[str]:
    return set(re.findall(r"\w+", code_of(line)))


def _could_be_on(run: TracedRun, clue: Clue, line: Line, address: int) -> bool:
    """Return whether the text of a line has the operation of a clue, whose instruction is at `address`."""
    code = code_of(line)
    match clue.cause:
        case Cause.SATURATION | Cause.LIMIT:
            return _has(code, _comparison_with(clue.limit or 0))
        case Cause.BRANCH:
            return _has(code, _TEST)
        case Cause.WRAP:
            return _has(re.sub(_LOOP_HEAD, "", code), _OPERATORS.get(clue.kind or OperationKind.OTHER, "."))
        case Cause.NARROWING:
            return _has(code, f"{_CAST}|<<|&") or _narrows_by_assignment(run, clue, code, address)
    return True


def _has(code: str, operation: str) -> bool:
    """Return whether code has the pattern of an operation, or a call in which that may hide."""
    return re.search(f"{operation}|{_CALL}", code) is not None


def _comparison_with(limit: float) -> str:
    """Return the pattern of a comparison with a number or a name that could have this limit's sign."""
    if limit < 0:
        operand = "-|MIN"
    elif limit:
        operand = r"(?<![-\w])\d|MAX|\b[a-zA-Z_]"
    else:
        operand = "0"
    return rf"(?<![<>-])[<>]=?\s*\(?\s*\w*?(?:{operand})"


def _narrows_by_assignment(run: TracedRun, clue: Clue, code: str, address: int) -> bool:
    """Return whether code without a cast may still put a wider value into a narrow place."""
    widths = {local.name: 8 * local.type.size for local in reversed(locals_of(run, address))}
    copied = re.search(r"(?:=|return)\s*(\w+)\s*;", code)
    if copied and copied[1] in widths and widths[copied[1]] <= clue.view.width:
        return False
    if assigned := assigned_in(code):
        return widths.get(assigned[-1], 0) <= clue.view.top  # a variable of unknown type may be narrow
    if "return" in code:
        return widths.get(RETURNED, 0) <= clue.view.top
    return re.search(r"[]*].*=", code) is not None  # a store through a pointer or to an element
