"""Whole programs give the same results in translated code, in Unicorn alone and in QEMU."""

import importlib.util

import numpy as np
import pytest
from folders import ROOT
from programs import program
from snippets import translate_all

import harness
from harness import Fault, Input, Output

BENCHMARKS = ROOT / "benchmarks"
ROWS = 300
# The same as qemu_loop.c gives to `predict`.
INPUTS = (np.arange(ROWS, dtype=np.uint32) * np.uint32(2654435761) >> 8).view(np.uint8).reshape(-1, 4)[:, :3]
WAITING = 'core = "cortex-m4"\nclock_hz = 1\n[flash]\nwait_states = 3\nline_bytes = 16\nprefetch = true\n'


@pytest.fixture(scope="module")
def peers():
    """The module of the benchmarks that runs an image in QEMU."""
    spec = importlib.util.spec_from_file_location("peers", BENCHMARKS / "peers.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def figures(results):
    arrays = (*results.outputs, results.counts, results.instructions, results.stack_depths, results.new_branches)
    return [array.tolist() for array in arrays]


def both_engines(image, make_model, warm_up, **options):
    """Return a model in Unicorn alone, and one in which all that `warm_up` reaches is translated."""
    exact, fast = (make_model(harness.Emulator(image, translate=translate, **options)) for translate in (False, True))
    for model in (exact, fast):
        model.run(warm_up)
    translate_all(fast.target)
    return exact, fast


def share_in_unicorn(model, rows):
    """Run the rows, and return about what share of their instructions was left to Unicorn."""
    cpu = model.target._chip.cpu
    work = cpu.machine.reference.work
    instructions = model.run(rows).instructions.sum()
    return (cpu.machine.reference.work - work) / instructions


def predictor(mcu):
    return mcu.model("predict", Input(np.uint8, 3), Output(np.uint32, 1))


def build(folder, peers, seed, core, compiler, level, fpscr=0):
    source = folder / "program.c"
    source.write_text(program(seed, dsp=core == "cortex-m4", fpscr=fpscr))
    options = {"compiler": compiler, "flags": [level, "-w"], "linker_script": peers.MACHINES[core].linker_script}
    return harness.build([source, BENCHMARKS / "qemu_loop.c"], core, **options)


@pytest.mark.parametrize(
    ("seed", "core", "gcc_builds", "level", "fpscr"),
    [
        (1, "cortex-m4", True, "-O2", 0),
        (2, "cortex-m4", False, "-Os", 3 << 24),  # flush to zero, and default NaN
        (3, "cortex-m4", True, "-Os", 2 << 22),  # round down
        (4, "cortex-m0plus", True, "-Os", 0),
        (5, "hazard3", False, "-Os", 0),
    ],
)
def test_generated_program(tmp_path, peers, require, gcc, seed, core, gcc_builds, level, fpscr):
    require("riscv@qemu" if core == "hazard3" else "arm@qemu")
    image = build(tmp_path, peers, seed, core, gcc if gcc_builds else None, level, fpscr)
    exact, fast = both_engines(image, predictor, INPUTS[:20], core=core)  # later rows take edges that are not built in
    for model in (exact, fast):
        model.target.forget_branches()
        model.target.searching = True
    results = fast.run(INPUTS)
    assert figures(results) == figures(exact.run(INPUTS))
    assert results.new_branches[20:].any()
    assert fast.target.coverage() == exact.target.coverage()
    assert fpscr or share_in_unicorn(fast, INPUTS[:20]) < 0.5
    assert results.outputs[0].sum(dtype=np.uint32) == peers.qemu_checksum(image, core, ROWS)


@pytest.fixture(scope="module")
def m4_program(tmp_path_factory, peers, gcc):
    return build(tmp_path_factory.mktemp("program"), peers, 6, "cortex-m4", gcc, "-Os")


@pytest.mark.parametrize("caches", ["", "cache_lines = 8\ndata_cache_lines = 2"])
def test_wait_states(tmp_path, m4_program, caches):
    (tmp_path / "board.toml").write_text(WAITING + caches)
    exact, fast = both_engines(m4_program, predictor, INPUTS[:20], core=str(tmp_path))
    assert figures(fast.run(INPUTS)) == figures(exact.run(INPUTS))
    assert share_in_unicorn(fast, INPUTS[:20]) < 0.5


LOOPS = """
#include <stdint.h>
const int8_t table[300] = {1, 2, 3};
int32_t total;
int32_t sum(const int8_t *x, int n) { int32_t s = 0; for (int i = 0; i < n; i++) s += x[i] * table[i]; return s; }
int32_t back(const int8_t *x, int n) { int32_t s = 0; for (int i = 99; i > 99 - n; i--) s = 3 * s + x[i]; return s; }
void fill(uint32_t *y, int n) { for (int i = 0; i < n; i++) y[i] = i * n; }
uint32_t spin(uint32_t n) { uint32_t x = 1; while (n--) x = x * 5 + 1; return x; }
"""


@pytest.mark.parametrize(
    ("function", "buffer", "cause"),
    [
        ("sum", np.ones(100, np.int8), "overrun: read of byte 100"),
        ("back", np.ones(100, np.int8), "underrun: read of byte -1"),
        ("fill", Output(np.uint32, 100), "overrun: write to byte 400"),
    ],
)
def test_loop_is_stopped_at_the_end_of_its_buffer(compile_text, gcc, function, buffer, cause):
    image = compile_text(LOOPS, compiler=gcc)
    exact, fast = both_engines(image, lambda mcu: mcu.model(function, buffer, Input(np.int32)), [90, 100])
    assert figures(fast.run(range(101))) == figures(exact.run(range(101)))
    assert share_in_unicorn(fast, [100] * 9) < 0.1
    faults = []
    for model in (exact, fast):
        with pytest.raises(Fault, match=cause) as caught:
            model.run([100, 3, 101])
        faults.append((str(caught.value), caught.value.cycles))
    assert faults[0] == faults[1]


def test_hang_is_found_at_the_same_cycle(compile_text, gcc):
    image = compile_text(LOOPS, compiler=gcc)
    spent = []
    for model in both_engines(image, lambda mcu: mcu.model("spin", Input(np.uint32)), [99], max_cycles=100_003):
        with pytest.raises(Fault, match="hang") as caught:
            model.run([5, 10**6])
        spent.append((caught.value.cycles, caught.value.row))
    assert spent[0] == spent[1]


def test_profile_is_the_same(m4_program):
    samples = []
    for translate in (False, True):
        model = predictor(harness.Emulator(m4_program, translate=translate))
        with model.target.profile() as profile:
            model.run(INPUTS[:20])
            if translate:
                translate_all(model.target)
            assert (share_in_unicorn(model, INPUTS[:20]) < 0.5) == translate
        samples.append(profile.samples)
    assert samples[0] == samples[1]


def test_code_that_is_rewritten_in_ram(compile_text):
    source = """
    static volatile unsigned short code[2];
    int run(int n) { code[0] = 0x2000 | n; code[1] = 0x4770; return ((int (*)(void))((unsigned)code | 1))() + 1; }"""
    _, fast = both_engines(compile_text(source), lambda mcu: mcu.model("run", Input(np.uint8)), [1, 1])
    assert fast.run([1, 2, 2, 1]).outputs[0].tolist() == [2, 3, 3, 2]


def test_large_image_that_runs_from_ram(compile_text):
    script = "SECTIONS { . = 0x80000000; .text : { *(.text*) *(.*rodata*) } .data : { *(.*data*) } }"
    source = "const short table[5000] = {[4999] = 7}; int more = 1; int last(int i) { return table[i] + more; }"
    image = compile_text(source, "hazard3", script=script)
    _, fast = both_engines(image, lambda mcu: mcu.model("last", Input(np.int32)), [0])
    assert fast.run([4999]).outputs[0].tolist() == [8]


def test_stub_replaces_a_function_that_has_been_translated(compile_text):
    source = "__attribute__((noinline, weak)) int one(void) { return 1; } int add(int x) { return x + one(); }"
    _, fast = both_engines(compile_text(source), lambda mcu: mcu.model("add", Input(np.int32)), [1])
    fast.target.stub("one", 10)
    assert (fast.target.call("add", 1).value, fast.run([1]).outputs[0][0]) == (11, 2)
