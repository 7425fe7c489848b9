"""Measure how close each line of source comes to overflowing, in the traces of some rows.

A line that does wrap while the check passes is left out: it is taken to wrap on purpose, as a hash or a 64-bit
sum does.
"""

from harness.calling.conditions import Conditions
from harness.checks.why.reaches import margin_of, reaches_of
from harness.checks.why.runs import TracedRun
from harness.checks.why.tracer import Tracer
from harness.firmware.lines import Line
from harness.target.listening import Batch
from harness.target.rehearsal import Rehearsal
from harness.target.results import Margin

_FEWEST_ROWS = 2  # one row alone cannot show which values depend on the input


def measure(
    rehearsal: Rehearsal, rows: Batch, stream: bool, most_instructions: int, count: int
) -> tuple[list[Margin], list[Line]]:
    """Return the `count` lines with the fewest bits to spare, and the lines that are left out.

    The rows are traced in order until they have run `most_instructions`, so those that matter most should be first.
    """
    run = _trace_first_rows(rehearsal, rows, stream, most_instructions)
    reaches, left_out = reaches_of(run, must_vary=True)
    margins: dict[Line, Margin] = {}
    # Reading a line's variables is slow, so the tightest go first, and the rest are never looked at.
    for reach in sorted(reaches, key=lambda reach: reach.unused_bits):
        if len(margins.keys() - left_out) >= 2 * count:
            break
        line = run.sites.image.lines.of_instruction(run.site(reach.moment).address)
        margin = margin_of(run, reach) if line and line not in left_out else None
        if margin is None:
            continue
        line = Line(margin.path, margin.line)  # the operation may be written on another line than its instruction has
        if margin.spare_bits < 0:
            left_out.add(line)
        elif line not in left_out and margin.spare_bits <= margins.get(line, margin).spare_bits:
            margins[line] = margin
    kept = [margin for line, margin in margins.items() if line not in left_out]
    return sorted(kept, key=lambda margin: margin.spare_bits)[:count], sorted(left_out)


def _trace_first_rows(rehearsal: Rehearsal, rows: Batch, stream: bool, most_instructions: int) -> TracedRun:
    # The first row tells about how many are worth running, and those then tell exactly how many fit.
    first = rehearsal.run(tuple(array[:1] for array in rows), Conditions(), stream=stream).instructions
    assert first is not None
    rows = tuple(array[: max(most_instructions // int(first[0]), _FEWEST_ROWS)] for array in rows)
    counts = rehearsal.run(rows, Conditions(), stream=stream).instructions
    assert counts is not None
    taken = max(int(counts.cumsum().searchsorted(most_instructions)), _FEWEST_ROWS)
    return Tracer(rehearsal, stream).run(tuple(array[:taken] for array in rows), counts[:taken])
