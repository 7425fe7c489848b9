"""Name the read that takes in leftovers: whatever memory happened to hold before the prediction."""

from dataclasses import replace

import numpy as np

from harness.calling.conditions import Conditions
from harness.checks.why.alignment import Alignment
from harness.checks.why.findings import Unclear
from harness.checks.why.places import callers_of, pass_of, place_of
from harness.checks.why.runs import TracedRun
from harness.checks.why.tracer import Tracer
from harness.checks.why.walk import Walk
from harness.isa.instruction_set import place
from harness.target.listening import Batch
from harness.target.rehearsal import Rehearsal


def explain(rehearsal: Rehearsal, case: Batch, conditions: Conditions, output: int) -> list[str]:
    """Return the lines that explain why an output of a case's last row differs from the one on clean memory.

    If the conditions make memory dirty, the clean run is the same rows without that. Otherwise the earlier rows are
    to blame, and the clean run is the last row alone.
    """
    stream = len(case[0]) > 1
    is_history = not conditions.is_dirty
    if is_history:
        clean_case = tuple(array[-1:] for array in case)
        clean_conditions = conditions
    else:
        clean_case = case
        clean_conditions = replace(conditions, dirty=frozenset(), dirty_stack_bytes=0)
    dirty = rehearsal.run(case, conditions, stream=stream)
    clean = rehearsal.run(clean_case, clean_conditions, stream=stream)
    dirty_values = np.ravel(dirty.outputs[output][-1])
    clean_values = np.ravel(clean.outputs[output][-1])
    as_bits = f"u{dirty_values.itemsize}"
    differing = np.flatnonzero(dirty_values.view(as_bits) != clean_values.view(as_bits))
    if not len(differing):
        raise Unclear("the emulator does not give the same wrong output")
    element = int(differing[0])

    tracer = Tracer(rehearsal, stream)
    run = tracer.run(case, dirty.instructions, conditions, last_row_only=is_history)
    alignment = Alignment(run, tracer.run(clean_case, clean.instructions, clean_conditions))
    values = dirty_values[element, ...], clean_values[element, ...]
    walk = tracer.walk(alignment, output, element, values, to_the_end=True)
    if not walk.is_complete:
        raise Unclear("the difference could not be followed back to one read")
    if not walk.path:
        return [f"no instruction writes element {element} of this output"]
    return _describe_read(run, walk)


def _describe_read(run: TracedRun, walk: Walk) -> list[str]:
    # A variable that was never set may lie where a register was saved, or in a register that is only copied about.
    path = walk.path[:]
    while len(path) > 1 and _saves_registers(run, path[-1]):
        path.pop()
    reader = place_of(run, path[-1])
    what = "a register or a local variable"
    if walk.origin is not None:
        holders = [each for each in run.sites.image.variables() if 0 <= walk.origin - each.address < each.size]
        what = f"the variable {holders[0].word}" if holders else "memory"
    text = f"this reads {what} that the prediction has not written{pass_of(run, reader.moment)}"
    return [str(reader), text, *callers_of(run, reader.moment)]


def _saves_registers(run: TracedRun, moment: int) -> bool:
    access = run.site(moment).instruction.access
    return bool(access and not access.loads and place(access.base) == run.trace.isa.sp and access.nbytes >= 4)
