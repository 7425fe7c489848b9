"""A judgement as text for a terminal, or as Markdown."""

import re

from harness.gate.comparing import Severity
from harness.gate.judgement import Judgement
from harness.gate.table import aligned
from harness.text import as_text

TableRows = list[tuple[str, ...]]


def tables(judgement: Judgement) -> list[TableRows]:
    """The findings, worst first, and the functions that changed most. Each starts with its headings."""
    alike: dict[tuple[bool, tuple[str, ...]], list[str]] = {}  # an image's size is found by every check of it
    for finding in judgement.findings:
        row = (finding.status.value, finding.what, *finding.figures, finding.limit)
        alike.setdefault((finding.of_image, row), []).append(str(finding.key or "the run"))
    findings: TableRows = [("verdict", "check", "what", "baseline", "now", "change", "limit")]
    for (of_image, (status, *rest)), keys in alike.items():
        shared = of_image and len(keys) > 1
        findings += [(status, key, *rest) for key in ([f"{keys[0]}, and {len(keys) - 1} more"] if shared else keys)]
    order = [status.value for status in Severity]
    findings[1:] = sorted(findings[1:], key=lambda row: (order.index(row[0]), row[1]))
    functions: TableRows = [("function", "unit", "baseline", "now", "change")]
    functions += [
        (c.name, c.unit, f"{c.before:,}", f"{c.after:,}", f"{c.after - c.before:+,}") for c in judgement.functions
    ]
    return [table for table in (findings, functions) if len(table) > 1]


def as_table(judgement: Judgement) -> list[str]:
    lines = [judgement.headline]
    for rows in tables(judgement):
        if rows[0][0] == "function":
            lines += ["", *aligned(rows, 2)]
            continue
        # A check's name and a reason are both long, so each gets a line of its own.
        figures = iter(aligned([(f"{status:<7}", *rest) for status, _, *rest in rows[1:] if rest[1]], 2))
        by_check: dict[str, list[str]] = {}
        for status, check, what, before, *_ in rows[1:]:
            by_check.setdefault(check, []).append(next(figures) if before else f"{status:<7}  {what}")
        lines += ["", "Figures are the baseline's, this run's, the change and its limit."] * any(r[3] for r in rows[1:])
        lines += [line for check, found in by_check.items() for line in (check, *(f"  {text}" for text in found))]
    return [as_text(line.encode(errors="replace")) for line in lines]


def as_markdown(judgement: Judgement) -> list[str]:
    lines = [f"### {judgement.headline}"]
    for headings, *rows in tables(judgement):
        rule = ["---:" if heading in ("baseline", "now", "change", "limit") else "---" for heading in headings]
        lines += ["", *(f"| {' | '.join(row)} |" for row in (headings, rule, *([*map(_inert, row)] for row in rows)))]
    return lines


def _inert(text: str) -> str:
    """Names go into code spans, where neither markup, links nor mentions act."""
    text = " ".join(as_text(text.encode(errors="replace")).split())
    if re.fullmatch(r"[A-Za-z\d ,%+-]*|[\d,.%+e-]+", text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}".replace("|", "\\|")
