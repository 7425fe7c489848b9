"""Explain a failure: from its input to the line of source that causes it. docs/why.md gives the method."""

from harness.calling.conditions import Conditions
from harness.checks.trial import MessageLines, Ruling, Trial
from harness.checks.why.entry import explain_leftovers, explain_ruling
from harness.target.listening import Batch


def of_verdict(trial: Trial, case: Batch, verdict: Ruling) -> MessageLines:
    return _labelled(explain_ruling(trial, case, verdict))


def of_leftovers(trial: Trial, case: Batch, conditions: Conditions, output: int) -> MessageLines:
    return _labelled(explain_leftovers(trial, case, conditions, output))


def _labelled(lines: list[str]) -> MessageLines:
    return [("" if number else "why", text) for number, text in enumerate(lines)]
