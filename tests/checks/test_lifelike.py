"""Checks fail firmware that only clean memory makes right, and pass firmware that is sound on a running chip."""

import numpy as np
import pytest
from hypothesis import strategies as st

import harness
from harness import CheckFailed, Fault, HarnessError, Input, Output, Scratch, assert_agrees, assert_budget
from harness.checks.context import context
from harness.checks.saved import SavedFailures
from harness.errors import NoRoom
from harness.target.model import Model
from harness.target.results import Results

SOURCE = """
#include <stdint.h>
#define memcpy __builtin_memcpy
#define KEEP __asm__ volatile("" ::: "memory")
void adds_to_output(int8_t x, int32_t *y) { *y += x; }
void skips_zeros(int8_t x, int8_t *y) { if (x > 0) *y = x; }
void skips_one(uint16_t x, uint16_t *y) { if (x) *y = x; }
void scales_by_zero(int8_t x, float *y, float beta) { *y = x + beta * *y; }
int adds_to_scratch(int8_t x, int32_t *work) { return *work += x; }
int unset_local(int8_t x) { int local[64]; __asm__ volatile("" :: "r"(local) : "memory"); return local[2] + x; }
int trusts_a_tag(int8_t x, int32_t *work) { if (work[0] != 12345) { work[0] = 12345; work[1] = x; } return work[1]; }
int total, other;
int sums(int8_t x) { other++; return total += x; }
int carries(int32_t *held, int8_t x) { return *held += x; }
uint16_t age;
int wears_out(int8_t x) { return ++age ? x : 0; }
int32_t drift;
int creeps(int8_t x) { drift += x; return drift > 200000 ? 0 : x; }
int8_t peak;
void keeps_peak(int8_t x) { if (x > peak) peak = x; }
struct { int gain, last; } filter = {2}, *current = &filter;
int delays(int8_t x) { int y = filter.gain * x + filter.last; filter.last = x; return y; }
uint8_t turns;
int tidies_up(int8_t x) { if (++turns % 8 == 0) for (volatile int i = 0; i < 500; i++) {} return x; }
__attribute__((noinline))
void deep(void) { char frame[200]; frame[0] = 1; __asm__ volatile("" :: "r"(frame) : "memory"); }
int dives(int8_t x) { if (++turns % 8 == 0) deep(); return x; }
int refuses_later(int8_t x, int8_t *y) { *y = x; return ++turns > 3; }

int8_t arena[8], table[256], built;
int predictions;
int sound(int8_t x) {
    if (!built) { for (int i = 0; i < 256; i++) table[i] = i; built = 1; }
    predictions++;
    for (int i = 0; i < 8; i++) arena[i] = table[(uint8_t)x];
    KEEP;
    return arena[x & 7];
}
struct padded { int8_t small; int32_t large; const void *self; union { int8_t tag; int32_t wide; } either; };
void copies_padding(int8_t x, struct padded *y) {
    struct padded local;
    local.small = local.large = local.either.tag = x; local.self = y;
    __asm__ volatile("" :: "r"(&local) : "memory");
    memcpy(y, &local, sizeof local);
}
union either { int8_t tag; int32_t wide; };
void sets_tag_only(int8_t x, union either *y) { y->tag = x; }
void fills_union(int8_t x, union either *y) { y->wide = x; }
struct named { int8_t value; const char *name; };
void names_some(int8_t x, struct named *y) { y->value = x; if (x > 100) y->name = "large"; }
void names_all(int8_t x, struct named *y) { y->value = x; y->name = x > 100 ? "large" : 0; }
int fails_late(int8_t x) { if (++turns == 100) __builtin_trap(); return x; }
int refuses_leaps(int8_t x) { static int last; if (last && last != x) __builtin_trap(); return last = x; }
int masks(int8_t x, uint8_t *work) { work[0] = x; KEEP; uint32_t w; memcpy(&w, work, 4); return (int8_t)w; }
int odd(const uint8_t *x, const int32_t *words) { return x[0] + (uintptr_t)x % 2 + (uintptr_t)words % 4; }
"""
LEAKS = """
#include <stdlib.h>
void *volatile held[300];
int count;
int leaks(signed char x) { held[0] = malloc(8); return x; }
int leaks_on_one_path(signed char x) { void *p = held[0] = malloc(40); if (x != -128) free(p); return x; }
int frees(signed char x) { void *p = held[0] = malloc(200 + x); free(p); return x; }
int fills_a_cache(signed char x) { if (count < 300) held[count++] = malloc(32); return x; }
char pool[40000];
void *_sbrk(int step) {
    static char *heap_end = pool;
    return heap_end + step > pool + sizeof pool ? (void *)-1 : (heap_end += step) - step;
}
"""
BYTE = Input(np.int8)


@pytest.fixture(scope="module", params=["emulator", "board"])
def opened(request, compile_text):
    elf = compile_text(SOURCE, "stm32f4")
    with (
        harness.Emulator(elf) if request.param == "emulator" else harness.Board(elf, "virtual", board="stm32f4") as mcu
    ):
        yield mcu


@pytest.fixture(scope="module")
def emulator(compile_text):
    return harness.Emulator(compile_text(SOURCE, "stm32f4"))


def same(x):
    return x


def failure(check, model, *arguments, **options):
    with pytest.raises(CheckFailed) as caught:
        check(model, *arguments, **options)
    return caught.value


def fails_again(error, model, reference=None):
    line = str(error).splitlines()[-1].split("reproduce:")[1]
    with pytest.raises(CheckFailed) as again:
        eval(line.strip())
    assert str(again.value).splitlines()[0] == str(error).splitlines()[0]


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        ("adds_to_output", [Output(np.int32)], "the Output y held"),
        ("scales_by_zero", [Output(np.float32), 0.0], "the Output y held before the call (bytes of 0xff)"),
        ("adds_to_scratch", [Scratch(4)], "the Scratch work held"),
        ("unset_local", [], "the stack"),
        ("trusts_a_tag", [Scratch(8)], "left in the buffer work"),
        ("sums", [], "left in the variable total\n"),
    ],
)
def test_failure_names_what_the_output_depends_on(opened, function, arguments, cause):
    model = opened.model(function, BYTE, *arguments)
    if function == "unset_local" and "emulator" not in opened.has:  # whose stack is never clean
        with pytest.raises(CheckFailed):
            assert_agrees(model, same, inputs=[1, 2])
        return
    error = failure(assert_agrees, model, same, inputs=[1, 2])
    assert cause in str(error)
    fails_again(error, model, same)


@pytest.mark.parametrize("stream", [False, True])
def test_every_kind_of_check_meets_dirt(emulator, stream):
    model = emulator.model("skips_zeros", BYTE, Output(np.int8))
    assert (
        failure(assert_agrees, model, lambda x: np.maximum(x, 0), stream=stream, effort=0.01).case[0].tolist()[-1] <= 0
    )
    failure(assert_budget, model, cycles=1000, stream=stream, effort=0.01)
    failure(harness.assert_statistics, model, lambda x: np.maximum(x, 0), [5, -5], max_rmse=1, stream=stream)


def test_sample_has_the_extreme_rows_of_a_large_data_set(emulator):
    rows = np.random.default_rng(0).integers(1, 60000, 50_000).astype(np.uint16)
    rows[31_234] = 0
    assert (
        failure(
            assert_agrees, emulator.model("skips_one", Input(np.uint16), Output(np.uint16)), same, inputs=rows
        ).input
        == 0
    )


def test_fill_is_the_callers_promise(opened):
    assert_agrees(opened.model("adds_to_output", BYTE, Output(np.int32, fill=0)), same, inputs=[1, 2, 3])
    assert_agrees(opened.model("adds_to_output", BYTE, Output(np.int32, fill=700)), lambda x: x + 700.0, inputs=[1, 2])
    assert_agrees(opened.model("adds_to_scratch", BYTE, Scratch(4, fill=0)), same, inputs=[1, 2, 3])
    assert opened.call("adds_to_scratch", 1, Scratch(4, fill=1)).value == 0x01010102
    assert opened.call("adds_to_output", 1, Output(np.int32)).outputs == [1]
    assert opened.model("adds_to_output", BYTE, Output(np.int32)).run([4, 5]).outputs[0].tolist() == [4, 5]


def test_output_at_a_variable_is_as_the_last_row_left_it_unless_it_is_filled(opened):
    model = opened.model("keeps_peak", BYTE, Output(np.int8, at="peak"))
    assert "the variable peak" in str(failure(assert_agrees, model, same, inputs=[1, 2]))
    assert_agrees(opened.model("keeps_peak", BYTE, Output(np.int8, at="peak", fill=-128)), same, inputs=[1, -2, -9])


def test_state_is_a_claim(opened):
    for state in ([], ["other"]):
        error = failure(assert_agrees, opened.model("sums", BYTE, state=state), same, inputs=[1, 2, 3])
        assert f"state={[*state, 'total']}" in str(error)
    assert_agrees(opened.model("sums", BYTE, state="total"), same, inputs=[1, 2, 3])
    assert_agrees(opened.model("sums", BYTE), np.cumsum, inputs=[1, 2, 3], stream=True)


@pytest.mark.parametrize("name", ["filter.last", "current->last", "*current", "&filter"])
def test_state_takes_expressions(opened, name):
    assert_agrees(opened.model("delays", BYTE, state=[name]), lambda x: 2.0 * x, inputs=[1, 2, 3])


def test_state_restores_only_what_it_names(emulator):
    failure(assert_agrees, emulator.model("delays", BYTE, state=["filter.gain"]), lambda x: 2.0 * x, inputs=[1, 2])
    with pytest.raises(HarnessError, match="takes names"):
        emulator.model("delays", BYTE, state=[4])


def test_constant_buffer_that_changes_is_state(opened):
    error = failure(assert_agrees, opened.model("carries", [0], BYTE), same, inputs=[1, 2])
    assert "left in the buffer held" in str(error)
    assert_agrees(opened.model("carries", [0], BYTE, state="held"), same, inputs=[1, 2])


@pytest.mark.parametrize(("function", "variable"), [("wears_out", "age"), ("creeps", "drift")])
def test_history_is_long_where_rows_are_cheap(emulator, function, variable):
    error = failure(assert_agrees, emulator.model(function, BYTE), same)
    assert f"the variable {variable}" in str(error)
    assert len(error.input) > 1500


def test_sound_firmware_passes_and_only_its_own_rows_count(opened):
    rows = np.arange(-128, 128, 16)
    for model in (opened.model("sound", BYTE), opened.model("sound", BYTE, state=[])):
        assert assert_agrees(model, same, inputs=rows).inputs_tried == len(rows)
    assert_agrees(opened.model("masks", BYTE, Scratch(4)), same, inputs=rows)
    harness.find_slowest(opened.model("copies_padding", BYTE, Output(dict)), inputs=rows)


@pytest.mark.parametrize(
    ("broken", "sound", "reference", "field"),
    [
        ("sets_tag_only", "fills_union", lambda x: (x, x), "y.wide"),
        ("names_some", "names_all", lambda x: (x, np.zeros(len(x))), "y.name"),
    ],
)
def test_union_or_pointer_must_agree_with_the_reference_in_dirt_too(opened, broken, sound, reference, field):
    model = opened.model(broken, BYTE, Output(dict))
    error = failure(assert_agrees, model, reference, inputs=[1, 2])
    assert "the Output y held" in error.headline
    assert dict(error.entries)["output"] == field
    assert_agrees(opened.model(sound, BYTE, Output(dict)), reference, inputs=[1, 2])
    assert_agrees(model, reference, atol=(0, 2**32), inputs=[1, 2])  # which says that any value will do


def test_fault_in_the_sample_of_a_searched_stream_is_a_failure(emulator):
    model = emulator.model("fails_late", BYTE)
    error = failure(assert_agrees, model, same, stream=True, examples=200, seed=1)
    assert isinstance(error, Fault)
    assert len(error.input) == 100


def test_short_sequences_of_a_strategy_need_a_promised_reset_to_stay_short_of_a_fault(emulator):
    model = emulator.model("fails_late", BYTE)
    options = {"stream": True, "examples": 30, "seed": 1, "inputs": st.lists(st.integers(0, 9), min_size=9, max_size=9)}
    assert_agrees(model, same, reset_every=9, **options)
    assert len(failure(assert_agrees, model, same, **options).input) == 100


def test_fault_in_the_sample_of_a_strategy_is_no_failure_as_that_may_be_no_valid_sequence(emulator):
    steady = st.integers(1, 9).map(lambda x: [x] * 9)
    assert_agrees(emulator.model("refuses_leaps", BYTE), same, stream=True, examples=30, seed=1, inputs=steady)


def test_output_that_never_repeats_is_no_sign_of_history(compile_text):
    source = (
        "__attribute__((noinline, weak)) int noise(void) { return 0; } int noisy(signed char x) { return x + noise(); }"
    )
    mcu = harness.Emulator(compile_text(source))
    draws = iter(range(10**9))
    mcu.stub("noise", lambda: next(draws), cycles=2)
    assert_budget(mcu.model("noisy", BYTE), cycles=100, inputs=[1, 2, 3])


def test_cycles_stack_and_status_of_a_history_count(opened):
    rows = np.arange(12)
    model = opened.model("tidies_up", BYTE)
    seen = harness.find_slowest(model, inputs=rows, effort=1)
    assert seen.spread()[2] > 1500 > 100 > seen.spread()[1]
    assert seen.inputs_tried == 12
    if opened.unit == "cycles":
        assert "the variable turns" in str(failure(assert_budget, model, cycles=100, inputs=rows))
    assert "bytes of stack" in str(failure(assert_budget, opened.model("dives", BYTE), stack_bytes=100, inputs=rows))
    refusing = opened.model("refuses_later", BYTE, Output(np.int8))
    assert "status 1" in str(failure(assert_agrees, refusing, same, inputs=rows))


def test_buffers_get_their_least_alignment_unless_more_is_promised(opened):
    def check(spec, **options):
        return assert_agrees(opened.model("odd", spec, [0], **options), lambda x: x[:, 0], inputs=[[1, 2, 3, 4]])

    with pytest.raises(CheckFailed, match=r"alignment of x \(1 past"):
        check(Input(np.uint8, 4))
    check(Input(np.uint8, 4, align=2))
    check(Input(np.uint8, 4), align=4)
    with pytest.raises(HarnessError, match="power of two"):
        Input(np.uint8, 4, align=3)


def test_unaligned_word_is_a_fault_on_a_baseline_core(compile_text):
    source = "unsigned first(const unsigned char *x) { return *(const volatile unsigned *)x & 255; }"
    model = harness.Emulator(compile_text(source, "cortex-m0plus")).model("first", Input(np.uint8, 4))
    with pytest.raises(Fault, match="alignment of x"):
        assert_agrees(model, lambda x: x[:, 0], examples=20)


@pytest.fixture(scope="module")
def heaps(compile_text, gcc):
    return compile_text(LEAKS, "stm32f4", compiler=gcc)


@pytest.mark.parametrize("stream", [False, True])
def test_heap_that_keeps_growing_is_a_leak(heaps, stream):
    mcu = harness.Emulator(heaps)
    options = {"inputs": np.arange(-128, 128, 4), "stream": stream}
    assert "leaks memory" in str(failure(assert_agrees, mcu.model("leaks", BYTE), same, **options))
    error = failure(assert_agrees, mcu.model("leaks_on_one_path", BYTE), same, **{**options, "inputs": [5, -128, 7]})
    assert error.case[0].tolist() == [-128]
    for function in ("frees", "fills_a_cache"):
        assert_agrees(mcu.model(function, BYTE), same, **options)


def test_leak_on_a_board(heaps):
    with harness.Board(heaps, "virtual", board="stm32f4", paint_bytes=1024) as board:
        assert_agrees(board.model("frees", BYTE), same, inputs=[1, 2])
        assert "leaks memory" in str(
            failure(assert_agrees, board.model("leaks_on_one_path", BYTE), same, inputs=[-128])
        )


def test_saved_history_is_replayed(emulator, tmp_path, monkeypatch):
    monkeypatch.setattr(context, "saved", SavedFailures(tmp_path / "test_it.py", "test_it"))
    model = emulator.model("creeps", BYTE)
    error = failure(assert_agrees, model, same)
    context.saved.add(error.saved_as, [array.tolist() for array in error.case], "")
    context.saved.start_again()
    assert "drift" in str(failure(assert_agrees, model, same, examples=1, effort=1e-6))


def test_each_kind_of_dirt_is_tried_alone_where_all_do_not_fit(emulator, monkeypatch):
    def cramped(model):
        run = model.rehearsal.run

        def run_if_it_fits(batch, conditions, stream):
            if conditions.kept or (conditions.dirty and conditions.dirty_stack_bytes):
                raise NoRoom
            return run(batch, conditions, stream=stream)

        monkeypatch.setattr(model.rehearsal, "run", run_if_it_fits)
        return model

    assert_agrees(cramped(emulator.model("masks", BYTE, Scratch(4))), same, inputs=[1, 2])
    faulty = cramped(emulator.model("adds_to_scratch", BYTE, Scratch(4)))
    assert "the Scratch work held" in str(failure(assert_agrees, faulty, same, inputs=[1, 2]))


def test_dirt_that_does_not_fit_even_alone_is_an_error(emulator, monkeypatch):
    model = emulator.model("adds_to_scratch", BYTE, Scratch(4))
    run = model.rehearsal.run

    def run_if_clean(batch, conditions, stream):
        if conditions.dirty:
            raise NoRoom("the workspace is full")
        return run(batch, conditions, stream=stream)

    monkeypatch.setattr(model.rehearsal, "run", run_if_clean)
    with pytest.raises(HarnessError, match=r"no room to try whether it depends on what the Scratch work held.*is full"):
        assert_agrees(model, same, inputs=[1, 2])


def test_model_without_a_rehearsal_is_run_in_another_order(emulator):
    class Remembering(Model):
        last = 0

        def predict_rows(self, batches, stream, started):
            outputs = batches[0] + (np.r_[self.last, batches[0][:-1]] == 2)
            self.last = batches[0][-1]
            nothing = np.zeros(len(outputs), int)
            return Results([outputs], None, nothing, nothing, nothing, nothing, "")

    model = Remembering(emulator, "remote", {"x": BYTE}, {"y": Output(np.int8)})
    assert_agrees(model, same, inputs=[1, 3])
    assert "earlier predictions" in str(failure(assert_agrees, model, same, inputs=[1, 2]))


def test_audit_has_the_last_word(emulator, monkeypatch):
    audited = []

    def audit(*batch, stream):
        audited.extend(batch[0].tolist())
        if batch[0][0] == 7:
            fault = Fault("damage")
            fault.cause = "damage"
            raise fault

    model = emulator.model("sound", BYTE)
    monkeypatch.setattr(model, "audit", audit)
    assert_agrees(model, lambda x: x + (x == 2) / 2, atol=1, inputs=[1, 2, 3])
    assert set(audited) == {1, 2, 3}
    for atol in (1, 0):
        assert "damage" in str(failure(assert_agrees, model, lambda x: x + (x == 7) / 2, atol=atol, inputs=[1, 7]))
