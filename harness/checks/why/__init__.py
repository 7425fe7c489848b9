"""Explain a failure: from its input to the line of source that causes it. docs/why.md gives the method.

The modules that do so are imported only once a check has failed.
"""

from collections.abc import Callable

from harness.calling.conditions import Conditions
from harness.checks.trial import MessageLines, Ruling, Trial
from harness.errors import HarnessError
from harness.target.listening import Batch
from harness.target.rehearsal import Rehearsal


def of_verdict(trial: Trial, case: Batch, verdict: Ruling) -> MessageLines:
    """For a case whose last row has failed the check's rule."""
    from harness.checks.why import disagreement, slowness

    row = len(case[0]) - 1
    if verdict.culprit:
        by_layer = verdict.by_layer()
        layer = next((number for number, each in enumerate(by_layer) if each.failed[row]), None)
        outputs = [output[: row + 1] for output in (verdict if layer is None else by_layer[layer]).results.outputs]
        return _lines(trial, lambda rehearsal: disagreement.explain(trial, rehearsal, case, outputs, layer))
    if trial.rule.budget_cycles is not None and verdict.results.counts[row] > trial.rule.budget_cycles:
        return _lines(trial, lambda rehearsal: slowness.explain(trial, rehearsal, case))
    return []


def of_leftovers(trial: Trial, case: Batch, conditions: Conditions, output: int) -> MessageLines:
    """For a case whose last row gives another output under these conditions than on clean memory."""
    from harness.checks.why import leftovers

    return _lines(trial, lambda rehearsal: leftovers.explain(rehearsal, case, conditions, output))


def _lines(trial: Trial, explain: Callable[[Rehearsal], list[str]]) -> MessageLines:
    """The failure is known by now, and nothing that goes wrong in explaining it may hide it."""
    from harness.checks.why.runs import Unclear

    try:
        if trial.model.rehearsal is None:
            raise Unclear("the firmware is reached through its own protocol, and cannot be traced")
        with trial.model.rehearsal.traceable() as rehearsal:
            texts = explain(rehearsal)
            if rehearsal.target is not trial.model.target:
                texts.append("(as it repeats in the emulator)")
    except (Unclear, HarnessError) as error:
        texts = [f"cannot tell: {str(error).splitlines()[0]}"]
    except Exception as error:
        texts = [f"cannot tell, as mcu-harness failed with {error!r:.80}; please report that"]
    return [("why" * (number == 0), text) for number, text in enumerate(texts)]
