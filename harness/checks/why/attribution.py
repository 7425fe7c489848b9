"""Move a finding from the instruction at which it shows to the line that a programmer would change.

Compilers put casts off, need no instruction to change a sign, and give an instruction the line of the statement that
uses its result. The variables' types and the text of the lines tell where the operation was written.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from harness.checks.why.findings import Cause, Explanation
from harness.checks.why.formulas import OperationKind, Reading
from harness.checks.why.places import SourcePlace, place_of, variable_of
from harness.checks.why.runs import TracedRun
from harness.firmware.scopes import RETURNED, locals_at
from harness.firmware.source import assigned_in, code_of

_MOST_LINES = 12  # that are searched, back from the instruction's own
_CAST = r"\(\s*(?:un)?(?:signed\s+)?(?:\w+_t|char|short|int|long|[isu]\d+)\s*\)|_cast<|\bas\s+[iu]\d"
_CALL = r"\b(?!(?:if|for|while|switch|return|sizeof)\b)\w+\s*\("  # or a macro, which may hide anything
_TIMES = r"[\w)\]+]\s*\*|<<"
_OPERATORS = {
    OperationKind.SUM: rf"[+]|-(?!>)|{_TIMES}",
    OperationKind.DIFFERENCE: rf"-(?!>)|{_TIMES}",
    OperationKind.PRODUCT: _TIMES,
    OperationKind.SHIFT: rf"[+]|{_TIMES}|{_CAST}|>>",
}


def attribute(run: TracedRun, finding: Explanation) -> tuple[Explanation, SourcePlace]:
    """A finding whose line shows no such operation is no longer sure."""
    finding = _by_types(run, finding)
    place = place_of(run, finding.moment)
    if place.line is None or not place.text:
        return finding, place
    candidates = list(_feeding(run, place))
    if finding.cause is Cause.BRANCH:  # a comparison may have the line that works out its operand
        candidates[1:1] = _fed(place)
    if finding.cause is Cause.NARROWING and finding.source is not None:
        candidates[:0] = _merged_with(place, place_of(run, finding.source))
    for candidate in candidates:
        if _could_be(run, finding, candidate):
            return finding, candidate
        field = finding.field
        if finding.cause is Cause.WRAP and field.width in (8, 16) and f"int{field.width}_t)" in candidate.text:
            # A sum of which a cast keeps only a few bits may be worked out with those at the top of a register.
            value, passing = (int(number) >> field.low for number in (finding.value, finding.passing))
            return replace(finding, cause=Cause.NARROWING, value=value, passing=passing, view=field), candidate
    return replace(finding, is_sure=False), place


def _by_types(run: TracedRun, finding: Explanation) -> Explanation:
    if finding.cause is Cause.NARROWING and finding.source is not None:
        variable = variable_of(run, place_of(run, finding.source))
        if variable and 8 * variable.type.size == finding.view.width:
            return replace(finding, moment=finding.source, source=None)
    is_negative = finding.view.reading is Reading.UNSIGNED and finding.value < 0 and finding.view.top == 32
    if finding.cause in (Cause.WRAP, Cause.SIGN) and is_negative and finding.reader is not None:
        variable = variable_of(run, place_of(run, finding.moment))
        is_unsigned = finding.kind is OperationKind.DIFFERENCE
        if variable and variable.type.dtype is not None:
            is_unsigned = variable.type.dtype.kind == "u"
        if not is_unsigned:
            return replace(finding, cause=Cause.SIGN, moment=finding.reader, source=finding.moment)
    return finding


def _feeding(run: TracedRun, place: SourcePlace) -> Iterator[SourcePlace]:
    """The place itself, then the lines above it that assign to what it uses, nearest first."""
    assert place.line is not None
    line = place.line
    yield place
    used = set(re.findall(r"\w+", code_of(line)))
    for number in range(line.number - 1, max(line.number - _MOST_LINES, 0), -1):
        earlier = line._replace(number=number)
        if used.intersection(assigned_in(code_of(earlier))):
            used.update(re.findall(r"\w+", code_of(earlier)))
            yield place._replace(line=earlier)


def _merged_with(place: SourcePlace, source: SourcePlace) -> list[SourcePlace]:
    """Casts that are packed into one store share a line. This gives the one that casts what `source` assigns to."""
    assert place.line is not None
    names = assigned_in(code_of(source.line)) if source.line else []
    lines = [place.line._replace(number=place.line.number + step) for step in sorted(range(-7, 8), key=abs)]
    casts = {line: found[1] for line in lines if (found := re.search(rf"=\s*(?:{_CAST})\s*(\w+)\s*;", code_of(line)))}
    return [place._replace(line=line) for line, name in casts.items() if name in names and place.line in casts]


def _fed(place: SourcePlace) -> list[SourcePlace]:
    """The next lines that use what the place assigns to."""
    assert place.line is not None
    assigned = set(assigned_in(code_of(place.line)))
    lines = [place.line._replace(number=place.line.number + step) for step in range(1, _MOST_LINES)]
    return [place._replace(line=line) for line in lines if assigned.intersection(re.findall(r"\w+", code_of(line)))]


def _could_be(run: TracedRun, finding: Explanation, place: SourcePlace) -> bool:
    assert place.line is not None
    code = code_of(place.line)
    if finding.cause in (Cause.SATURATION, Cause.LIMIT):
        sign = "-|MIN" if (finding.limit or 0) < 0 else r"(?<![-\w])\d|MAX|\b[a-zA-Z_]" if finding.limit else "0"
        return bool(re.search(_CALL, code) or re.search(rf"(?<![<>-])[<>]=?\s*\(?\s*\w*?(?:{sign})", code))
    if finding.cause is Cause.BRANCH:
        return (
            re.search(rf"\b(if|while|for|switch|case|match)\b|[?!]|==|(?<![<>-])[<>](?![<>])|{_CALL}", code) is not None
        )
    if finding.cause is Cause.WRAP:
        without_loop = re.sub(r"\bfor\s*\(.*;.*;[^)]*\)", "", code)
        return (
            re.search(f"{_OPERATORS.get(finding.kind or OperationKind.OTHER, '.')}|{_CALL}", without_loop) is not None
        )
    if finding.cause is not Cause.NARROWING or re.search(f"{_CAST}|{_CALL}|<<|&", code):
        return True
    image = run.sites.image
    sizes = {local.name: 8 * local.type.size for local in reversed(locals_at(image.units, image.debug, place.address))}
    copied = re.search(r"(?:=|return)\s*(\w+)\s*;", code)
    if copied and sizes.get(copied[1], 64) <= finding.view.width:
        return False
    targets = assigned_in(code)[-1:] or [RETURNED] * ("return" in code)
    return any(sizes.get(name, 0) <= finding.view.top for name in targets) or bool(
        re.search(r"[]*].*=", code) and not targets
    )
