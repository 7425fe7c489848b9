"""A store that runs from one of the firmware's variables into the next is a fault. One that only looks so is none."""

import numpy as np
import pytest
from folders import SOURCES

import harness
from harness import Input, Output

SOURCE = SOURCES / "neighbours.c"
SCRIPT = """
MEMORY { FLASH (rx) : ORIGIN = 0x08000000, LENGTH = 64K
         RAM (rwx) : ORIGIN = 0x20000000, LENGTH = 20K }
SECTIONS {
    .text : { *(.text* .rodata* .srodata*) } > FLASH
    .data : { row_start = .; *(.data.row1) *(.data.row2) *(.data.row3) *(.data.row4) row_end = .;
              *(SORT(.data.row*)) *(.data* .sdata*) } > RAM AT > FLASH
    .bss : { *(.bss* .sbss* COMMON) } > RAM
}
"""
BUILDS = [
    ("gcc", "-O0", "cortex-m0plus"),
    ("gcc", "-Os", "cortex-m4"),
    ("gcc", "-O2", "cortex-m4"),
    ("clang", "-O0", "cortex-m0plus"),
    ("clang", "-O2", "cortex-m4"),
    ("clang", "-O2", "hazard3"),
]
OVERRUNS = ["by_name", "by_pointer", "by_memset", "by_memcpy", "with_a_relu", "into_its_twin"]
SOUND = ["one_after_the_other", "inlined_twice", "from_a_table", "inlined_from_a_table", "swapping", "double_buffer"]
SOUND += ["chosen_without_a_branch", "two_memsets", "on_one_line", "by_macro", "like_start_up", "merged"]


@pytest.fixture(scope="module", params=BUILDS, ids=" ".join)
def mcu(request, tmp_path_factory, gcc):
    compiler, level, core = request.param
    script = tmp_path_factory.mktemp("neighbours") / "link.ld"
    script.write_text(SCRIPT)
    flags = [level, "-fno-data-sections"]
    elf = harness.build(SOURCE, core, flags=flags, linker_script=script, compiler=gcc if compiler == "gcc" else None)
    with harness.Emulator(elf, core=core) as emulator:
        yield emulator


def audit(mcu, function, count):
    """The fault's cause, or None."""
    mcu.reset()
    mcu.write("count", count)
    try:
        mcu.model(function, Input(np.int8), status=None).audit([7, -3, 0])
    except harness.Fault as fault:
        return fault.cause
    return None


def test_a_store_past_the_end_names_both_variables(mcu):
    past_hidden = "overrun: write past the end of the variable hidden (44 bytes), into threshold"
    expected = dict.fromkeys(OVERRUNS, past_hidden)
    expected["into_its_twin"] = "overrun: write past the end of the variable ping (32 bytes), into pong"
    assert {function: audit(mcu, function, 12) for function in OVERRUNS} == expected


def test_filling_a_variable_to_its_end_is_no_alarm(mcu):
    assert {function: audit(mcu, function, 11) for function in OVERRUNS} == dict.fromkeys(OVERRUNS)


def test_sound_writes_to_neighbours_are_no_alarm(mcu):
    assert {function: audit(mcu, function, 16) for function in SOUND} == dict.fromkeys(SOUND)


def test_an_output_may_be_a_field_that_is_written_with_the_others(mcu):
    model = mcu.model("into_a_field", Input(np.int8), Output(np.int16, 2, at="answer.scores"))
    assert harness.assert_agrees(model, lambda x: x[:, None] * [1.0, 2.0]).covered_all


def test_a_check_audits_more_rows_than_its_worst_and_its_slowest(compile_text):
    source = """#include <stdint.h>
        int32_t __attribute__((section(".data.a"))) counts[6] = {1};
        int32_t __attribute__((section(".data.b"))) limit = 9;
        int32_t predict(int8_t x) {
            volatile int32_t *bin = counts, work = 0;
            for (int i = 0; i < (x == 77 ? 7 : 6); i++) bin[i] = x;
            for (int i = 0; i < (x == 5) * 50; i++) work++;
            return x;
        }"""
    with harness.Emulator(compile_text(source, flags=["-Os", "-fno-unroll-loops"])) as mcu:
        with pytest.raises(harness.Fault, match=r"variable counts \(24 bytes\), into limit") as caught:
            harness.assert_agrees(mcu.model("predict", Input(np.int8)), lambda x: x * 1.0)
        assert caught.value.input == 77
