"""A judgement as rows of text, which are laid out here for a terminal and as Markdown, and in `report` as HTML."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from harness.gate.findings import Severity
from harness.gate.judgement import Judgement
from harness.gate.table import aligned
from harness.text import as_text

_VERDICT_WIDTH = max(len(severity.value) for severity in Severity)
_NUMBER_COLUMNS = ("baseline", "now", "change", "limit")


class FindingRow(NamedTuple):
    """A finding as text. The names of the fields are the headings, and the last four may be empty."""

    verdict: str  # the value of a `Severity`
    check: str
    what: str
    baseline: str
    now: str
    change: str
    limit: str


class FunctionRow(NamedTuple):
    """A function's change as text. The names of the fields are the headings."""

    function: str
    unit: str
    baseline: str
    now: str
    change: str


def finding_rows(judgement: Judgement) -> list[FindingRow]:
    """Return the findings, worst first. A change in an image's size, which every check of it finds, is one row."""
    rows = []
    checks_by_size: dict[FindingRow, list[str]] = {}
    for finding in judgement.findings:
        check = str(finding.key or "the run")
        row = FindingRow(finding.severity.value, check, finding.what, *finding.figures, finding.limit)
        if finding.of_image:
            checks_by_size.setdefault(row._replace(check=""), []).append(check)
        else:
            rows.append(row)
    for row, (first, *others) in checks_by_size.items():
        rows.append(row._replace(check=f"{first}, and {len(others)} more" if others else first))
    order = [severity.value for severity in Severity]
    return sorted(rows, key=lambda row: (order.index(row.verdict), row.check))


def by_check(rows: Sequence[FindingRow]) -> dict[str, list[FindingRow]]:
    """Group rows under their check's name, in the order of each check's first row."""
    groups: dict[str, list[FindingRow]] = {}
    for row in rows:
        groups.setdefault(row.check, []).append(row)
    return groups


def function_rows(judgement: Judgement) -> list[FunctionRow]:
    """Return a row for each of the functions that changed most."""
    return [
        FunctionRow(name, unit, f"{before:,}", f"{after:,}", f"{after - before:+,}")
        for name, unit, before, after in judgement.functions
    ]


def as_table(judgement: Judgement) -> list[str]:
    """Return the lines for a terminal."""
    lines = [str(judgement.headline), *_finding_lines(finding_rows(judgement))]
    if functions := function_rows(judgement):
        lines += ["", *aligned([FunctionRow._fields, *functions], text_columns=2)]
    return [as_text(line.encode(errors="replace")) for line in lines]


def as_markdown(judgement: Judgement) -> list[str]:
    """Return the lines of a comment for a pull request."""
    return [
        f"### {judgement.headline}",
        *_markdown_table(FindingRow._fields, finding_rows(judgement)),
        *_markdown_table(FunctionRow._fields, function_rows(judgement)),
    ]


def _finding_lines(rows: list[FindingRow]) -> list[str]:
    """Lay out findings below their check's name. Both a name and a reason are long, so each gets a line of its own."""
    with_figures = [row for row in rows if row.baseline]
    cells = [
        (row.verdict.ljust(_VERDICT_WIDTH), row.what, row.baseline, row.now, row.change, row.limit)
        for row in with_figures
    ]
    in_columns = dict(zip(with_figures, aligned(cells, text_columns=2), strict=True))
    lines = ["", "Figures are the baseline's, this run's, the change and its limit."] if with_figures else []
    for check, group in by_check(rows).items():
        lines.append(check)
        for row in group:
            lines.append("  " + in_columns.get(row, f"{row.verdict.ljust(_VERDICT_WIDTH)}  {row.what}"))
    return lines


def _markdown_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    if not rows:
        return []
    rule = ["---:" if heading in _NUMBER_COLUMNS else "---" for heading in headings]
    body = [[_inert(cell) for cell in row] for row in rows]
    return ["", *(f"| {' | '.join(cells)} |" for cells in (headings, rule, *body))]


def _inert(text: str) -> str:
    """Put any text but plain words and numbers into a code span, where neither markup, links nor mentions act."""
    text = " ".join(as_text(text.encode(errors="replace")).split())
    if re.fullmatch(r"[A-Za-z\d ,%+-]*|[\d,.%+e-]+", text):
        return text
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_run + 1)
    return f"{fence} {text} {fence}".replace("|", "\\|")
