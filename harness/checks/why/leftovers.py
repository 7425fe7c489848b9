"""Name the read that takes in what memory happened to hold."""

from dataclasses import replace

import numpy as np

from harness.calling.conditions import Conditions
from harness.checks.why.places import callers_of, pass_of, place_of
from harness.checks.why.replay import Tracer
from harness.checks.why.runs import Alignment, TracedRun, Unclear
from harness.isa.instruction_set import place
from harness.target.listening import Batch
from harness.target.rehearsal import Rehearsal


def explain(rehearsal: Rehearsal, case: Batch, conditions: Conditions, output: int) -> list[str]:
    """An output of the case's last row differs from the one on clean memory.

    In a history, the clean run is that row alone. Otherwise it is all of the rows.
    """
    stream = len(case[0]) > 1
    is_history = not conditions.is_dirty
    if is_history:
        clean_case, clean = tuple(array[-1:] for array in case), conditions
    else:
        clean_case, clean = case, replace(conditions, dirty=frozenset(), dirty_stack_bytes=0)
    results = rehearsal.run(case, conditions, stream=stream), rehearsal.run(clean_case, clean, stream=stream)
    dirty_values, clean_values = (np.ravel(each.outputs[output][-1]) for each in results)
    unsigned = f"u{dirty_values.itemsize}"
    differing = np.flatnonzero(dirty_values.view(unsigned) != clean_values.view(unsigned))
    if not len(differing):
        raise Unclear("the emulator does not give the same wrong output")
    element = int(differing[0])
    replay = Tracer(rehearsal, stream)
    run = replay.run(case, results[0].instructions, conditions, last_row_only=is_history)
    alignment = Alignment(run, replay.run(clean_case, results[1].instructions, clean))
    values = dirty_values[element, ...], clean_values[element, ...]
    walk = replay.walk(alignment, output, element, values, to_the_end=True)
    if not walk.is_complete:
        raise Unclear("the difference could not be followed back to one read")
    if not walk.path:
        return [f"no instruction writes element {element} of this output"]

    # A variable that was never set may lie where a register was saved, or in a register that is only copied about.
    path = walk.path[:]
    while len(path) > 1 and _saves_registers(run, path[-1]):
        path.pop()
    reader = place_of(run, path[-1])
    what = "a register or a local variable"
    if walk.origin is not None:
        holders = [v for v in run.sites.image.variables() if 0 <= walk.origin - v.address < v.size]
        what = f"the variable {holders[0].word}" if holders else "memory"
    text = f"this reads {what} that the prediction has not written{pass_of(run, reader.moment)}"
    return [str(reader), text, *callers_of(run, reader.moment)]


def _saves_registers(run: TracedRun, moment: int) -> bool:
    site = run.site(moment)
    access = site.instruction.access
    return bool(access and not access.loads and place(access.base) == run.trace.isa.sp and access.nbytes >= 4)
