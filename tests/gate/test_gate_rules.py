"""Each rule of the gate, on real builds: a release that breaks only that rule fails, and a sound one passes."""

import contextlib
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from gating import Releases
from hypothesis import strategies as st

import harness
from harness import Input, Output, timing
from harness.firmware.boards import platform_named
from harness.gate import history, metrics, storage
from harness.target.device import Costs, Device
from harness.target.model import Model
from harness.target.results import Results

# Every knob is a variable, so that turning one changes neither the code nor its size.
KNOBS = """
int32_t all_turns = %(all_turns)d, low_turns = %(low_turns)d, top_turns = %(top_turns)d, status = %(status)d;
int32_t low_error = %(low_error)d, top_error = %(top_error)d, odd_error = %(odd_error)d;
int32_t small_error = %(small_error)d, bias = %(bias)d, depth = %(depth)d;
const char stamp[4000 + %(padding)d] = "%(stamp)d";
char arena[1000 + %(arena)d];
char *last;
struct pair { char *where; int32_t count; } pair, pairs[2];
static void spin(int32_t turns) { __asm__ volatile("1: subs %%0, #1; bpl 1b" : "+l"(turns) : : "cc"); }

int32_t predict(uint8_t x) {
    volatile char *frame = __builtin_alloca(depth);
    frame[0] = x;
    spin(all_turns + (x < 128) * low_turns + (x == 255) * top_turns);
    return x + (x < 128) * (low_error + (x & 1) * odd_error) + (x == 255) * top_error;
}
int32_t by_mode(uint8_t x, int mode) { spin(mode ? top_turns : low_turns); return x; }
void two(uint8_t x, int32_t *large, int32_t *small) { *large = x + 1000; *small = x + small_error; }
void classify(const uint8_t x[2], int32_t y[2]) { y[0] = 2 * x[0] + bias; y[1] = 2 * x[1] + 1; }
int32_t checked(uint8_t x, int32_t *y) { *y = x; return status; }
char *locate(uint8_t x, int32_t *y) { *y = x; return last = (char *)&stamp[%(shift)d]; }
int32_t use(char *where, struct pair *out) {
    pairs[1] = pair = *out = (struct pair){where, bias};
    return arena[0];
}
"""
NAMES = "low_error odd_error small_error status padding arena stamp shift bias low_turns"
DEFAULTS = dict.fromkeys(NAMES.split(), 0) | {
    "all_turns": 100,
    "top_turns": 1000,
    "top_error": 50,
    "depth": 16,
}
ROWS = np.arange(256, dtype=np.uint8)
PAIRS = np.random.default_rng(0).integers(0, 64, (2000, 2), np.uint8)


@pytest.fixture
def releases(compile_text, tmp_path):
    def saved(test, source=KNOBS, defaults=DEFAULTS, options=None, **changes):
        return Releases(compile_text, tmp_path, source, defaults | changes, test, **options or {}).save()

    return saved


def agrees(inputs=ROWS, spec=None, output=None, **options):
    def test(mcu):
        model = mcu.model("predict", spec or Input(np.uint8), returns=output)
        harness.assert_agrees(model, lambda x: x * 1.0, **{"atol": 1000, "inputs": inputs} | options)

    return test


def scores(x):
    return np.c_[2.0 * x[:, 0], 2.0 * x[:, 1] + 1]


def decides(mcu):
    model = mcu.model("classify", Input(np.uint8, 2), Output(np.int32, 2))
    harness.assert_agrees(model, scores, decision=lambda y: y.argmax(1), max_changed=1000, inputs=PAIRS)


@pytest.mark.parametrize(
    ("change", "worse"),
    [
        ({"top_error": 51, "low_error": 0}, ["worst error"]),
        ({"top_error": 20, "low_error": 5}, ["mean error"]),
        ({"low_error": 0, "odd_error": 7}, ["rms error"]),
        ({"top_turns": 1020}, ["worst cycles"]),
        ({"low_turns": 10}, ["mean cycles"]),
        ({"depth": 32}, ["worst stack"]),
        ({"padding": 100}, ["flash"]),
        ({"arena": 40}, ["RAM"]),
    ],
)
def test_each_metric_fails_alone(releases, change, worse):
    project = releases(agrees(), low_error=4, top_error=50 if "mean error" not in worse else 60)
    assert not project.gate(**change)
    assert project.worse() == worse


@pytest.mark.parametrize("inputs", ["all", None], ids=["sweep", "search that sweeps"])
def test_sweep_is_judged_on_every_input(releases, inputs):
    project = releases(agrees(inputs))
    assert not project.gate(low_turns=10, odd_error=1)
    assert project.worse() == ["mean error", "rms error", "mean cycles"]


def test_same_rebuilt_and_better_images_pass(releases):
    project = releases(agrees())
    assert project.gate("outputs=identical cycles=0 flash=0")
    assert project.text == "PASSED: 1 check compared with the baseline"
    assert project.gate("outputs=identical cycles=0", stamp=1)
    assert project.gate(all_turns=50, top_error=10)
    assert [line.split()[1] for line in project.lines("better")] == ["error"] * 3 + ["cycles"] * 2
    assert project.lines("allowed")[0].startswith("outputs changed on 1 of 10 recorded inputs, such as [255]")
    assert not project.gate("outputs=identical", top_error=10)


def test_limit_is_an_amount_or_a_share_and_is_inclusive(releases):
    project = releases(agrees(), arena=0)
    assert project.gate("ram=40", arena=40)
    assert not project.gate("ram=39", arena=40)
    assert project.gate("error=10.1%", top_error=55)
    assert not project.gate("error=9.9%", top_error=55)


def test_each_output_is_judged_alone_whatever_it_is_called(releases):
    def test(mcu):
        model = mcu.model("two", Input(np.uint8), Output(np.int32, 1), Output(np.int32, 1))
        harness.assert_agrees(model, lambda x: (x[:, None] * 1.0,) * 2, atol=2000)

    project = releases(test)
    assert not project.gate(small_error=1)
    assert project.worse() == ["worst error of small", "mean error of small", "rms error of small"]
    project.path.write_text(project.path.read_text().replace('"small"', '"tiny"'))
    assert project.gate()


def test_decisions_may_change_only_if_fewer_are_wrong(releases):
    project = releases(decides, bias=4)
    assert project.gate(bias=2)
    assert not project.gate(bias=8)
    assert project.worse() == ["changed decisions"]
    assert project.gate("decisions=5%", bias=8)  # a share of the rows
    assert not project.gate("decisions=2%", bias=8)
    # As many are wrong as before, but they are others.
    project.edit(lambda entry: entry["sets"]["tried"]["digests"].update(decisions="0"))
    assert not project.gate()
    assert project.worse() == ["the decision changed on some of 2,000 inputs"]
    assert project.gate("decisions=1")


def test_accuracy_is_judged_by_the_labels(releases):
    labels = (2 * PAIRS[:, 0] + 6 < 2 * PAIRS[:, 1] + 1).astype(int)

    def test(mcu, labels=labels):
        model = mcu.model("classify", Input(np.uint8, 2), Output(np.int32, 2))
        harness.assert_statistics(model, scores, PAIRS, labels=labels, max_accuracy_loss=1)

    project = releases(test, bias=6)
    assert not project.gate(bias=2)  # which is nearer to the reference in every way
    assert project.worse() == ["accuracy in rows"]
    project.test = lambda mcu: test(mcu, 1 - labels)
    assert not project.gate()
    assert "other labels" in project.text


def test_heap(releases, gcc, compile_text):
    source = """#include <stdint.h>
        #include <stdlib.h>
        int32_t bytes = %(bytes)d; void *volatile block;
        void init(void) { block = malloc(bytes); }"""
    script = """MEMORY { FLASH (rx) : ORIGIN = 0, LENGTH = 256K  RAM (rwx) : ORIGIN = 0x20000000, LENGTH = 64K }
        _estack = 0x20010000;
        INCLUDE sections.ld
        end = mcu_bss_end;"""
    project = releases(lambda mcu: mcu.call("predict", 1))
    project.test = lambda mcu: mcu.call("init")
    project.image = lambda bytes=1000: compile_text(
        source % {"bytes": bytes}, script=script, compiler=gcc, flags=["--specs=nosys.specs"]
    )
    project.save()
    assert not project.gate("cycles=100%", bytes=10000)
    assert project.worse() == ["heap"]


@pytest.mark.parametrize(
    ("test", "reason"),
    [
        (agrees(ROWS[::-1]), "it ran on other data"),
        (agrees(ROWS[1:]), "it had 256 rows of data, and has 255"),
        (agrees(np.r_[ROWS, ROWS[:1]]), "it had 256 rows of data, and has 257"),
        (agrees(spec=Input(np.uint8, scale=2)), "its input scale was 1, and is 2"),
        (agrees(spec=Input(np.uint8, zero_point=3)), "its input zero point was 0, and is 3"),
        (agrees(output=Output(np.int32, scale=0.5)), "its output scale was 1, and is 0.5"),
        (agrees(output=Output(np.int32, zero_point=1)), "its output zero point was 0, and is 1"),
        (agrees(atol=2000), "its tolerance atol was 1000, and is 2000"),
        (agrees(rtol=0.5), "its tolerance rtol was none, and is 0.5"),
        (agrees(None), "its source of rows was 'given', and is 'search'"),
        (lambda mcu: (mcu.stub("two"), agrees()(mcu)), "its set of stubs and register rules was none"),
    ],
)
def test_what_cannot_be_compared_fails_and_says_why(releases, test, reason):
    project = releases(agrees())
    project.test = test
    assert not project.gate()
    assert f"not comparable: {reason}" in project.text
    assert "--mcu-save-baseline" in project.text
    assert project.save().gate()


def test_core_and_flash_are_facts_but_their_wording_is_not(releases):
    project = releases(agrees(), options={"core": "cortex-m4"})
    project.edit(lambda entry: entry.update(cycle_source="in other words"))
    assert project.gate()
    project.options = {"core": "cortex-m3"}
    assert not project.gate()
    assert "its core was 'cortex-m4', and is 'cortex-m3'" in project.text
    board = platform_named("stm32f4")
    project.options = {
        "core": replace(board, folder=replace(board.folder, flash=replace(board.folder.flash, wait_states=5)))
    }
    assert not project.gate()
    assert "its flash wait states was none, and is 5" in project.text


def test_new_cycle_model_of_one_core(releases, monkeypatch):
    project = releases(agrees())
    version_of = timing.version_of
    monkeypatch.setattr(timing, "version_of", lambda core: version_of(core) + (core.name == "cortex-m4"))
    assert project.gate(stamp=1)
    monkeypatch.setattr(timing, "version_of", lambda core: version_of(core) + 1)
    assert project.gate()  # the same image cannot have got worse
    assert "on the old image with --mcu-save-baseline" in project.lines("note")[0]
    assert not project.gate(all_turns=200, arena=40)
    assert [what[:24] for what in project.worse()] == ["cycles were not compared", "RAM"]
    project.edit(lambda entry: entry["sets"]["tried"]["figures"].update({"worst cycles": {"": 1}}))
    assert project.move()  # which must not keep the best of two cycle models
    assert project.gate(stamp=1)


def test_figure_that_is_no_longer_measured_fails(releases):
    project = releases(agrees())
    project.edit(lambda entry: entry["sets"]["tried"]["figures"].update({"changed decisions": {"": 0}}))
    assert not project.gate()
    assert "no longer measures the changed decisions" in project.text


def test_failure_that_the_test_catches_still_counts(releases):
    def test(mcu):
        with contextlib.suppress(harness.CheckFailed):
            agrees()(mcu)

    project = releases(test)
    assert not project.gate("error=10000", top_error=2000)
    assert [what[:19] for what in project.worse()] == ["it no longer passes"]
    assert not project.gate("error=10000", low_error=2000)  # which stops the check at its first rows
    assert [what[:19] for what in project.worse()] == ["it no longer passes"]


def test_rounding_of_a_reference_is_no_regression(releases):
    def test(mcu, drift=0.0):
        model = mcu.model("two", Input(np.uint8), Output(np.int32, 1), Output(np.int32, 1))
        harness.assert_agrees(model, lambda x: (x[:, None] + 1000.0, x[:, None] * (1 + drift)), atol=9)

    project = releases(test)
    project.test = lambda mcu: test(mcu, 2e-7)
    assert project.gate(stamp=1)
    assert not project.lines("allowed")
    project.test = lambda mcu: test(mcu, 1e-5)
    assert not project.gate(stamp=1)


def test_small_change_of_a_large_output_is_no_rounding(releases):
    def test(mcu):
        harness.assert_agrees(mcu.model("predict", Input(np.uint8)), lambda x: x + 1e9, atol=2e9, inputs=ROWS)

    assert not releases(test).gate(low_error=-1)


def test_jitter_is_allowed(releases):
    project = releases(agrees())
    assert not project.gate("cycles=0", all_turns=101)
    project.edit(lambda entry: entry.update(jitter_cycles=3))
    assert project.gate("cycles=0", all_turns=101)
    assert not project.gate("cycles=0", all_turns=102)


def test_plain_calls_on_a_board_have_unknown_jitter(releases):
    project = releases(lambda mcu: mcu.call("predict", 1))
    project.edit(lambda entry: entry["sets"]["tried"]["figures"].update({"worst cycles": {"": 200}}))
    assert not project.gate()
    project.edit(lambda entry: entry.update(jitter_cycles=None))
    assert project.gate()
    assert not project.gate(stamp=1)


# All that ran.


@pytest.mark.parametrize(
    "test",
    [
        lambda mcu: [mcu.call("predict", x) for x in (1, 255)],
        lambda mcu: mcu.model("predict", Input(np.uint8)).run([1, 255]),
        lambda mcu: mcu.model("predict", Input(np.uint8)).stream([1, 255]),
    ],
    ids=["call", "run", "stream"],
)
def test_plain_use_is_gated_and_its_outputs_may_not_change(releases, test):
    project = releases(test)
    assert project.gate(all_turns=50)
    assert not project.gate(top_turns=2000)
    assert project.worse() == ["worst cycles", "mean cycles"]
    assert not project.gate(depth=64, arena=40)
    assert project.worse() == ["worst stack", "RAM"]
    assert not project.gate(top_error=0)
    assert "outputs changed on 1 of 2 recorded inputs" in project.text or "stream" in project.text
    assert "no reference says" in project.text
    assert project.gate("outputs=any", top_error=0)


def test_recorded_outputs_only_explain(releases):
    project = releases(lambda mcu: mcu.model("predict", Input(np.uint8)).run([1]))
    project.edit(lambda entry: entry["cases"][0].update(outputs=["77"]))  # as a stub that reads a sensor would
    assert project.gate(stamp=1)


def test_many_calls_all_count(releases):
    project = releases(lambda mcu: [mcu.call("predict", 255 * (n == 20)) for n in range(4100)], all_turns=0)
    assert not project.gate(top_turns=2000, top_error=0)
    assert project.worse()[0].startswith("outputs changed on some of 4,100 inputs")
    assert "worst cycles" in project.worse()


def test_what_a_test_reads_is_gated(releases):
    project = releases(lambda mcu: (mcu.read("bias"), mcu.read("arena", 4, np.uint8)))
    assert project.gate(all_turns=1)
    assert not project.gate(bias=1)


def test_plain_use_of_other_data_fails_unless_the_image_is_the_same(releases):
    project = releases(lambda mcu: mcu.call("predict", 1))
    project.test = lambda mcu: mcu.call("predict", 2)
    assert project.gate()
    assert "seed the test's data" in project.text
    assert not project.gate(stamp=1)


def test_plain_use_of_the_same_image(releases):
    project = releases(lambda mcu: mcu.model("predict", Input(np.uint8)).run([1]))
    project.test = lambda mcu: (mcu.write("low_error", 1), mcu.model("predict", Input(np.uint8)).run([1]))
    assert project.gate()  # the test changed, and the release did not
    project.test = lambda mcu: mcu.model("predict", Input(np.uint8, scale=2)).run([1])
    assert not project.gate()


@pytest.mark.parametrize("kind", [bytes, np.uint8, lambda pair: [np.uint8(x) for x in pair]])
def test_arguments_of_every_kind_tell_data_apart(releases, kind):
    def test(pair):
        return lambda mcu: mcu.call("classify", kind(pair), Output(np.int32, 2))

    project = releases(test([1, 3]))
    assert project.gate(stamp=1)
    project.test = test([2, 4])
    assert not project.gate(stamp=1)
    assert "it ran on other data" in project.text


def test_device_with_no_image(releases):
    class Remote(Model):
        def predict_rows(self, batches, stream, started):
            nothing = np.zeros(len(batches[0]), int)
            return Results([batches[0] + self.error], None, None, None, nothing, nothing, "unknown")

    def test(error):
        device = Device("some firmware", "port", "unknown", set(), Costs())
        model = Remote(device, "remote", {"x": Input(np.uint8)}, {"y": Output(np.uint8)})
        model.error = error
        return lambda _: harness.assert_agrees(model, lambda x: x * 1.0, atol=9, inputs=ROWS[:9])

    project = releases(test(1))
    assert project.gate()
    project.test = test(2)
    assert not project.gate()


def test_fault_on_a_recorded_input_fails(releases):
    project = releases(agrees(st.just(255), examples=1), options={"max_cycles": 10**4})
    project.test = agrees(st.just(0), examples=1)
    assert not project.gate(top_turns=10**4)
    assert project.worse()[0].startswith("it faults on the baseline's inputs")


def test_addresses_may_move(releases):
    def test(mcu):
        where = mcu.call("locate", 1, Output(np.int32, 1)).value
        mcu.call("use", where, Output(dict))
        mcu.call("use", out=Output(dict), where=where)
        assert mcu.read("last") == mcu.read("pair")["where"] == where
        mcu.read("&arena")
        mcu.read("pairs")
        mcu.model("locate", Input(np.uint8), Output(np.int32, 1)).run([1])

    project = releases(test, shift=4)
    assert project.gate("outputs=identical cycles=50%", shift=8, padding=4), project.text
    assert not project.gate(bias=1)


def test_each_model_of_one_name(releases):
    project = releases(lambda mcu: [mcu.model("by_mode", Input(np.uint8), mode).run([1]) for mode in (1, 0)])
    assert not project.gate(low_turns=5)
    assert {finding.key.check for finding in project.findings} == {"run #2"}


def test_return_value_beside_outputs(releases):
    def test(mcu):
        model = mcu.model("checked", Input(np.uint8), Output(np.int32, 1), status=None)
        harness.assert_agrees(model, lambda x: x[:, None])

    project = releases(test)
    assert not project.gate(status=-4)
    assert project.worse()[0].startswith("the return value changed on some of 256 inputs")
    assert project.gate("outputs=any", status=-4)


def test_missing_check_fails_and_a_new_one_passes(releases):
    project = releases(agrees())
    project.test = lambda mcu: (agrees()(mcu), mcu.call("predict", 1))
    assert project.gate()
    assert project.lines("new") == ["it has no baseline"]
    project.save().test = agrees()
    assert not project.gate()
    assert project.worse()[0].startswith("it did not run")


# Searches, and luck.

SEARCHED = """
int32_t turns = %(turns)d, rare_error = %(rare_error)d, rare_turns = %(rare_turns)d, half_error = %(half_error)d;
int32_t offset;
const char stamp[4000] = "%(stamp)d";
char arena[1000 + %(arena)d];
static void spin(int32_t n) { __asm__ volatile("1: subs %%0, #1; bpl 1b" : "+l"(n) : : "cc"); }
__attribute__((noinline, weak)) void sense(int32_t *out) { *out = 7; }
int32_t *open_it(void) { sense(&offset); return (int32_t *)&arena[%(arena)d]; }
void set(int32_t *handle, const int32_t *value) { *handle = *value; }
int32_t predict(const int32_t *handle, uint32_t x) {
    int is_stale = (char *)handle != &arena[%(arena)d];
    uint32_t noise = x * 2654435761u;
    spin(turns + (noise >> 8 & 63) + (x == 123456) * rare_turns);
    return (noise >> 12) + (x == 123456) * rare_error + (x & 1) * half_error + *handle + offset + is_stale;
}
"""
SEARCHED_DEFAULTS = {"turns": 20, "rare_error": 0, "rare_turns": 0, "half_error": 0, "stamp": 0, "arena": 0}


def searches(examples, inputs=None, max_value=None, stream=False):
    """The errors are like noise, so a longer search finds a larger one."""

    def test(mcu):
        mcu.stub("sense", lambda out: mcu.write(out, np.int32(5)))
        start = mcu.mark()
        mcu.write("turns", 999)
        mcu.reset(start)
        handle = mcu.call("open_it").value
        value = np.array([3], np.int32)
        mcu.call("set", handle, value)
        value[0] = 4
        model = mcu.model("predict", handle, Input(np.uint32, max_value=max_value))
        options = {"examples": examples, "inputs": inputs, "stream": stream}
        harness.assert_agrees(model, lambda x: x * 0.0, atol=1e9, **options)

    return test


@pytest.fixture
def searched(releases):
    project = releases(searches(20), SEARCHED, SEARCHED_DEFAULTS, {"max_cycles": 10**5})
    project.test = searches(3000)
    return project


def test_luckier_search_of_a_sound_image_passes(searched):
    assert searched.gate("cycles=0")
    assert searched.gate("cycles=0", stamp=1), searched.text
    assert searched.gate("cycles=1 flash=16", turns=18, arena=8), searched.text
    assert not any("new input" in line for line in searched.text.splitlines())


@pytest.mark.parametrize(("change", "what"), [({"rare_error": 1 << 20}, "error"), ({"rare_turns": 70}, "cycles")])
def test_regression_that_only_the_search_finds_fails_in_a_faster_image(searched, change, what):
    searched.test = searches(20000)
    assert not searched.gate(turns=18, **change)
    assert searched.worse() == [f"worst {what}, on a new input"]


def test_luck_that_cannot_be_decided_fails(searched, monkeypatch):
    (elf,) = searched.path.parent.glob("baseline.json.images/*.elf")
    with monkeypatch.context() as patch:
        patch.setattr(history, "_MOST_BYTES", 1000)
        assert not searched.gate(stamp=1)
        assert "too many to keep" in searched.text
    for other in ({"half_error": 1}, {"turns": 21}):
        shutil.copy(searched.image(**other), elf)
        assert not searched.gate(stamp=1)
        assert "does not repeat what the baseline recorded" in searched.text
    elf.unlink()
    assert searched.gate()
    assert not searched.gate(stamp=1)
    assert searched.worse()[0].startswith("undecided: the search found a worst error")
    assert str(elf) in searched.text


def test_unlucky_search_is_no_improvement(searched):
    searched.save().test = searches(3)
    assert searched.move("ram=8 cycles=1", arena=8)
    assert not searched.lines("better")
    shutil.rmtree(searched.path.with_name("baseline.json.images"))
    searched.test = searches(3000)
    assert searched.gate(stamp=1)


def test_luck_in_a_function_that_works_in_place(releases):
    source = 'const char stamp[] = "%(stamp)d"; void mix(uint32_t *x) { *x = *x * 2654435761u >> 12; }'

    def test(examples):
        return lambda mcu: harness.assert_agrees(
            mcu.model("mix", Input(np.uint32, 1)), lambda x: x * 0.0, atol=1e9, examples=examples
        )

    project = releases(test(20), source, {"stamp": 0})
    project.test = test(3000)
    assert project.gate(stamp=1), project.text


def test_search_is_judged_on_its_fixed_set_and_its_recorded_worst(searched):
    searched.save().test = searches(3)
    assert not searched.gate(half_error=1)
    assert "mean error" in searched.worse()
    searched.test = searches(20000)
    searched.save(rare_error=1 << 20).test = searches(3)
    assert not searched.gate(rare_error=1 << 21)
    assert searched.worse() == ["worst error on the recorded inputs"]
    searched.test = searches(3, max_value=1000)
    assert not searched.gate()
    assert "its input range was [0, 4294967295], and is [0, 1000]" in searched.text


def test_search_that_once_swept_is_compared_on_every_input(releases):
    project = releases(agrees(None))
    project.test = agrees(None, examples=5)
    assert project.gate(stamp=1)
    assert not project.gate(low_turns=10)
    assert project.worse() == ["mean cycles"]
    project.save().test = agrees(None)
    assert project.gate(stamp=1)


def test_strategy_is_judged_on_what_it_once_drew(releases):
    project = releases(agrees(st.integers(0, 200), examples=30))
    assert project.gate(seed=7, all_turns=90)
    assert not project.gate(seed=7, low_turns=-50, all_turns=100, low_error=1)
    assert "mean error on the recorded inputs" in project.worse()


def test_searched_stream(releases):
    project = releases(searches(200, stream=True), SEARCHED, SEARCHED_DEFAULTS)
    project.test = searches(2000, stream=True)
    assert project.gate(seed=3, turns=19), project.text
    assert not project.gate(half_error=100)


def test_only_the_images_in_use_are_kept(searched):
    folder = searched.path.with_name("baseline.json.images")
    (folder / "mine.elf").touch()
    searched.save(stamp=1)
    assert sorted(file.read_bytes() for file in folder.iterdir()) == [b"", searched.image(stamp=1).read_bytes()]


# Moving the baseline.


@pytest.mark.parametrize("inputs", [ROWS, None], ids=["data", "search"])
def test_small_regressions_do_not_add_up_and_improvements_stay(releases, inputs):
    project = releases(agrees(inputs, examples=50), all_turns=1000)
    assert project.move(all_turns=1008, top_error=40)
    assert project.gate("outputs=identical", all_turns=1008, top_error=40)
    assert not project.move(all_turns=1016, top_error=40)
    assert "was not written: the gate failed" in project.text
    assert not project.gate(all_turns=1000, top_error=45)
    assert project.move(all_turns=500, top_error=40, arena=8)
    assert not project.gate(all_turns=1000, top_error=40)
    assert not project.gate(all_turns=500, top_error=40, arena=16)
    assert project.save(all_turns=2000).gate(all_turns=2000)


def test_best_accuracy_is_the_highest(releases):
    def test(mcu):
        model = mcu.model("classify", Input(np.uint8, 2), Output(np.int32, 2))
        harness.assert_statistics(model, scores, PAIRS, labels=scores(PAIRS).argmax(1), max_accuracy_loss=1)

    project = releases(test)
    limits = "accuracy=45 decisions=100% error=9"
    assert project.move(limits, bias=2)
    assert not project.move(limits, bias=4)
    assert project.worse() == ["accuracy in rows"]


def test_moved_baseline_takes_a_better_image_but_keeps_the_old_one_while_it_is_the_best(searched):
    def stored():
        return [file.read_bytes() for file in searched.path.parent.glob("baseline.json.images/*")]

    assert searched.move(turns=19)
    assert stored() == [searched.image(turns=19).read_bytes()]
    assert searched.move("cycles=5%", turns=20)
    assert stored() == [searched.image(turns=19).read_bytes()]


def test_metric_is_one_definition(releases, monkeypatch):
    halves = metrics.Metric(
        "layer cycles",
        metrics.Limit("layers", "0"),
        metrics.Total.WORST,
        metrics.Depends.TIMING,
        lambda rows: {"first": rows.results.counts // 2, "second": rows.results.counts * 0},
    )
    monkeypatch.setitem(metrics.METRICS, halves.name, halves)
    project = releases(agrees())
    assert not project.gate(top_turns=1002)
    assert project.worse() == ["layer cycles of first"]
    assert project.gate("layers=1%", top_turns=1002)
    monkeypatch.undo()
    assert not project.gate()
    assert "holds the metric 'layer cycles'" in project.text


def test_file_survives_reading_and_writing(searched):
    assert storage.dump(storage.load(searched.path, "baseline")) == searched.path.read_text()
    assert json.loads(searched.path.read_text())["version"] == 2
