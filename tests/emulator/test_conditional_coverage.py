"""A line in an IT block counts as run only where its instructions were not skipped, in either engine."""

import numpy as np
import pytest

import harness
from harness import Input

pytestmark = pytest.mark.quick

# As GCC does, it gives the line of a conditional statement to the IT before it.
LISTING = """
.syntax unified
.thumb
.global f
.type f, %function
f:  movs r1, #3
1:  cmp r0, #100
    ite hi; movhi r2, #1 /* line 8 */
    movls r2, #2
    subs r1, #1
    bne 1b
    cmp r0, #7
    ite ne; movne r0, #0; moveq r0, #1 /* line 13 */
    bx lr
.size f, . - f
"""
CLAMP = """
volatile int alarm;
int clamp(int x) {
    if (x > 100)
        alarm = x; /* line 5 */
    return x;
}"""


def runs_by_line(mcu, file):
    [lines] = [lines for path, lines in mcu.coverage().items() if path.endswith(file)]
    return lines


@pytest.mark.parametrize("translated", [False, True])
def test_skipped_instructions_do_not_count(compile_text, translated):
    mcu = harness.Emulator(compile_text(LISTING, file="f.S"))
    model = mcu.model("f", Input(np.uint8))
    model.run([7])
    if translated:
        mcu._chip.cpu.translator.translate(everything=True)
    model.run([7])
    model.audit([200])  # a rerun counts for nothing
    lines = runs_by_line(mcu, "f.S")
    assert [lines[number] for number in (7, 8, 9, 13)] == [6, 0, 6, 2]
    model.run([200, 201])
    lines = runs_by_line(mcu, "f.S")
    assert [lines[number] for number in (7, 8, 9)] == [12, 6, 6]


def test_statement_that_the_compiler_made_conditional(compile_text, compiler):
    mcu = harness.Emulator(compile_text(CLAMP, compiler=compiler))
    mcu.call("clamp", 1)
    assert any(each.in_it for block in mcu._chip.cpu.code.blocks.values() for each in block.instructions)
    assert runs_by_line(mcu, "main.c")[5] == 0
    mcu.call("clamp", 101)
    assert runs_by_line(mcu, "main.c")[5] == 1
