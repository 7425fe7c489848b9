"""What checks call to get the `why` entry of a failure, as lines of text.

The first line is the place in the source, if one was found. What happens there follows, and then the calls that lead
to it. The modules that do the work are imported only once a check has failed, so a passing run never loads them.
"""

from collections.abc import Callable

from harness.calling.conditions import Conditions
from harness.checks.rule import Ruling
from harness.checks.trial import Trial
from harness.checks.why.findings import Unclear
from harness.errors import HarnessError
from harness.target.listening import Batch
from harness.target.rehearsal import Rehearsal


def explain_ruling(trial: Trial, case: Batch, ruling: Ruling) -> list[str]:
    """Explain why the last row of a case disagrees or takes too many cycles. Other failures get no lines."""
    from harness.checks.why import disagreement, slowness

    row = len(case[0]) - 1
    if ruling.culprit:
        by_layer = ruling.by_layer()
        layer = next((number for number, each in enumerate(by_layer) if each.failed[row]), None)
        wrong = ruling if layer is None else by_layer[layer]
        outputs = [output[: row + 1] for output in wrong.results.outputs]
        return _attempt(trial, lambda rehearsal: disagreement.explain(trial, rehearsal, case, outputs, layer))
    if trial.rule.budget_cycles is not None and ruling.results.counts[row] > trial.rule.budget_cycles:
        return _attempt(trial, lambda rehearsal: slowness.explain(trial, rehearsal, case))
    return []


def explain_leftovers(trial: Trial, case: Batch, conditions: Conditions, output: int) -> list[str]:
    """Explain why the last row of a case gives another output under these conditions than on clean memory."""
    from harness.checks.why import leftovers

    return _attempt(trial, lambda rehearsal: leftovers.explain(rehearsal, case, conditions, output))


def _attempt(trial: Trial, explain: Callable[[Rehearsal], list[str]]) -> list[str]:
    """Run `explain` on a target that can trace. Its errors become lines too, so that none can hide the failure."""
    try:
        if trial.model.rehearsal is None:
            raise Unclear("the firmware is reached through its own protocol, and cannot be traced")
        with trial.model.rehearsal.traceable() as rehearsal:
            lines = explain(rehearsal)
            if rehearsal.target is not trial.model.target:
                lines.append("(as it repeats in the emulator)")
            return lines
    except (Unclear, HarnessError) as error:
        return [f"cannot tell: {str(error).splitlines()[0]}"]
    except Exception as error:
        return [f"cannot tell, as mcu-harness failed with {error!r:.80}; please report that"]
