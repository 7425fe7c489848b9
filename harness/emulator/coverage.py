"""Work out how often each instruction and each line of source has run."""

from collections import Counter
from collections.abc import Iterable

from harness.emulator.code import Code
from harness.firmware.image import Image
from harness.isa.instruction import Instruction
from harness.target.profile import Coverage, line_coverage


def coverage_of(image: Image, codes: Iterable[Code]) -> Coverage:
    """Return how often each line has run, in all the chips that these are the code of."""
    runs: Counter[int] = Counter()
    conditional: dict[int, Instruction] = {}
    for code in codes:
        in_it: dict[int, Instruction] = {}
        for edge, count in zip(code.edges, code.counts()[0].tolist(), strict=True):
            for instruction in edge.block.instructions if count else ():
                if instruction.in_it or instruction.name == "it":
                    in_it[instruction.address] = instruction
                else:
                    runs[instruction.address] += count
        runs.update({address: code.executions(address) for address in in_it})
        conditional |= in_it

    # A row of the line table counts as its first instruction. Where that is an IT, which does no line's work, or one
    # that IT may skip, the row counts as the busiest of its instructions up to the first that always runs.
    row_starts = {row.address for rows in image.lines.rows() for row in rows}
    for address, instruction in sorted(conditional.items(), reverse=True):
        if instruction.end not in row_starts and not instruction.is_branch:
            runs[address] = max(runs[address], runs[instruction.end])
    return line_coverage(image, runs)
