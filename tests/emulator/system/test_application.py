"""A whole application, unchanged: its boot, peripherals, interrupts, heap and release files."""

import subprocess

import numpy as np
import pytest
from folders import SOURCES

import harness
from harness import Fault, HarnessError, Input, Register

pytestmark = pytest.mark.quick

SOURCE = SOURCES / "application.c"
ADC_DATA = 0x4001_204C
RULES = {
    0x4002_3800: Register(follows={25: 24}),
    0x4002_3808: Register(follows={2: 0, 3: 1}),
    0x4000_4400: 0x80,
    0x4000_0024: Register(step=1),
}


def line_of(text):
    return next(n for n, line in enumerate(SOURCE.read_text().splitlines(), 1) if f"/* {text} */" in line)


@pytest.fixture(scope="module")
def firmware(gcc):
    flags = ["--specs=nano.specs", "--specs=rdimon.specs"]
    return harness.build(SOURCE, "cortex-m3", compiler=gcc, flags=flags, linker_script=SOURCE.with_suffix(".ld"))


@pytest.fixture
def booted(firmware):
    return harness.Emulator(firmware, boot="loop", registers=RULES)


def test_start_up_follows_its_own_advice(firmware):
    mcu = harness.Emulator(firmware, boot="loop")
    assert mcu.start_up_rules == RULES | {0x4000_4400: Register(ones=0x80)}
    assert mcu.read("stage") == 2
    model = mcu.model("spin", Input(np.uint8))
    assert model.guesses[-1] == "register 0x40023808: Register(follows={2: 0, 3: 1})"
    assert model.assumptions == []
    assert harness.Emulator(firmware, boot="loop", registers=mcu.start_up_rules).guesses() == []


def test_start_up_does_not_overrule_the_test(firmware):
    with pytest.raises(Fault, match=r"(?s)in Error_Handler.*0x40023800.*mask 0x2000000.*on the way to loop") as caught:
        harness.Emulator(firmware, boot="loop", registers={0x4002_3800: Register(zeros=1 << 25)})
    assert f"wait_for_pll at application.c:{line_of('the poll')}, inlined, in configure_clock" in str(caught.value)


def test_run_to_a_line_and_on(firmware):
    mcu = harness.Emulator(firmware, stubs={"configure_clock": None})
    assert mcu.read("stage") == 0
    mcu.run_to(f"application.c:{line_of('after the delay')}")
    assert (mcu.read("stage"), mcu.read("ticks")) == (1, 5)
    for laps in range(3):
        mcu.run_to("loop")
        assert mcu.read("laps") == laps
        assert mcu.call("frame", 100).value == 1
    with pytest.raises(Fault, match=r"(?s)`svc #0`, for which there is no handler.*on the way to task"):
        mcu.run_to("task")
    assert mcu.read("stage") == 0
    mcu.run_to("vTaskStartScheduler")
    assert mcu.read("laps") == 3
    with pytest.raises(HarnessError, match=r"no code for application\.c:1;"):
        mcu.run_to("application.c:1")


def test_interrupts_arrive_on_time_and_alike_in_every_row(booted):
    call = booted.call("spin", 20_000)
    assert call.value == pytest.approx(call.cycles / 1000, abs=1)
    assert call.stack_bytes >= 32
    assert booted.call("spin_masked", 20_000).value in (1, 2)  # the one that waited, and perhaps the next
    model = booted.model("spin", Input(np.uint32))
    rows = [5000, 1, 700, 5000, 0, 700]
    results = model.run(rows)
    assert results.cycles.tolist() == [model.run([row]).cycles[0] for row in rows]
    assert results.cycles[0] == results.cycles[3]
    stream = model.stream([100] * 200)
    assert stream.outputs[0].sum() == pytest.approx(stream.cycles.sum() / 1000, abs=3)


def test_counters_follow_the_cycles(firmware):
    mcu = harness.Emulator(firmware)
    assert mcu.call("timed", 1000).value - mcu.call("spin", 1000).cycles in range(2, 12)
    assert mcu.call("systick_over_four_nops").value == 2 + 4


def test_bit_banding(booted):
    assert booted.model("set_flag", Input(np.uint8)).run([0, 9, 31]).outputs[0].tolist() == [1, 1 << 9, 1 << 31]
    assert [booted.call("set_pin", bit).value for bit in (1, 12)] == [2, 0x1002]
    assert booted.model("set_pin", Input(np.uint8)).run([2, 3]).outputs[0].tolist() == [0x1006, 0x100A]


def test_samples_through_a_register(firmware):
    mcu = harness.Emulator(firmware)
    with pytest.raises(Fault, match=r"peripheral register at 0x4001204c.*registers=\{0x4001204c: 0\}"):
        mcu.call("average")
    model = mcu.model("average", Input(np.uint16, 4, max_value=4095, at=ADC_DATA))
    harness.assert_agrees(model, lambda samples: samples.mean(axis=1), atol=0.75, examples=200)
    with pytest.raises(Fault, match="more often than its Input allows, which has 3 values"):
        mcu.model("average", Input(np.uint16, 3, at=ADC_DATA)).run([[1, 2, 3]])
    with pytest.raises(HarnessError, match="never read"):
        mcu.model("loop", Input(np.uint16, 3, at=ADC_DATA)).run([[1, 2, 3]])

    mcu.register(ADC_DATA, iter([1, 2, 3, 10]).__next__)
    assert mcu.call("average").value == 4
    with pytest.raises(StopIteration):
        mcu.call("average")


def test_write_callback(firmware):
    sent = []
    harness.Emulator(firmware, boot="loop", registers=RULES | {0x4000_4404: Register(write=sent.append)})
    assert sent == [ord("x")]


def test_stubs(firmware):
    mcu = harness.Emulator(firmware)
    assert mcu.call("sense", 3).value == 3
    mcu.stub("read_sensor", lambda channel, out: mcu.write(out, np.int16(-10 * channel)) or 0)
    model = mcu.model("sense", Input(np.uint8))
    mcu.stub("read_sensor", -2)
    assert mcu.call("sense", 3).value == -2
    mcu.reset()
    assert mcu.call("sense", 3).value == 3
    assert model.run([1, 2]).outputs[0].tolist() == [-10, -20]
    for name, result, message in [("read_sensor", 200, "outside int8"), ("load", 0, "inlined")]:
        with pytest.raises(HarnessError, match=message):
            mcu.stub(name, result)
    mcu.stub("read_sensor", lambda *_: mcu.call("loop"))
    with pytest.raises(HarnessError, match="may only read and write"):
        mcu.call("sense", 3)


def test_semihosting_prints_and_reaches_no_file(firmware, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mcu = harness.Emulator(firmware)
    assert mcu.call("say", 42).value == 0
    assert mcu.output == "number 42\\x1b\n"
    assert not list(tmp_path.iterdir())
    with pytest.raises(Fault, match="exited through semihosting"):
        mcu.call("leave")


def test_heap_and_reserved_stack(firmware):
    mcu = harness.Emulator(firmware)
    assert (mcu.call("frame", 100).heap_bytes, mcu.call("frame", 100).stack_excess_bytes) == (0, 0)
    assert 1000 < mcu.call("frame", 2048).stack_excess_bytes < 1100
    assert 3000 <= mcu.model("allocate", Input(np.uint16)).run([3000, 1000, 3000]).heap_bytes < 3100
    assert mcu.call("frame", 9000).heap_bytes == 0
    assert 9000 <= mcu.call("allocate", 9000).heap_bytes < 9100
    with pytest.raises(Fault, match="stack overflow"):
        mcu.call("frame", 9000)
    with pytest.raises(Fault, match="heap overflow"):
        mcu.call("allocate", 20_000)


def test_heap_of_one_row_leaves_the_next_its_stack(firmware):
    model = harness.Emulator(firmware).model("allocate_or_frame", Input(np.uint8), 9000)
    assert model.run([1, 1, 0]).outputs[0].tolist() == [1, 1, 1]


def test_row_that_reads_no_sample_may_come_first(firmware):
    model = harness.Emulator(firmware).model("average_if", Input(np.uint8), Input(np.uint16, 4, at=ADC_DATA))
    assert model.run([0, 1], [[8] * 4] * 2).outputs[0].tolist() == [0, 8]


def test_backtrace_has_inlined_frames(firmware):
    with pytest.raises(Fault, match="null pointer") as caught:
        harness.Emulator(firmware).call("outer", None)
    frames = [("load", "the load", ", inlined"), ("inner", "in inner", ""), ("outer", "in outer", "")]
    assert caught.value.backtrace == [f"{name} at application.c:{line_of(at)}{tail}" for name, at, tail in frames]
    assert all(frame in str(caught.value) for frame in caught.value.backtrace)


@pytest.mark.parametrize(("suffix", "form"), [(".hex", "ihex"), (".bin", "binary"), (".srec", "srec")])
def test_release_file(firmware, tmp_path, suffix, form):
    release, changed = tmp_path / f"app{suffix}", tmp_path / "app.elf"
    subprocess.run(["arm-none-eabi-objcopy", "-O", form, "--pad-to=0x8008000", "--gap-fill=7", firmware, release])
    mcu = harness.Emulator(release, symbols=firmware)
    assert (mcu.call("sense", 3).value, mcu.read(0x0800_7FFF, (), np.uint8)) == (3, 7)
    with pytest.raises(HarnessError, match=r"put app\.elf beside it"):
        harness.Emulator(release)

    contents = bytearray(firmware.read_bytes())
    contents[contents.index(b"secret.txt")] ^= 1
    changed.write_bytes(contents)
    with pytest.raises(HarnessError, match=r"was not made from .*app\.elf: they differ in 1 byte,"):
        harness.Emulator(release)
    release.write_bytes(release.read_bytes()[:1001])
    with pytest.raises(HarnessError, match=r"not made from|no valid"):
        harness.Emulator(release, symbols=firmware)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"registers": {0x4000_0001: 0}}, "multiple of 4"),
        ({"registers": {0x4000_0000: "1"}}, "whole number of 32 bits"),
        ({"registers": {0x2000_0000: 0}}, "is memory"),
        ({"stubs": ["delay"]}, "are dicts"),
        ({"boot": "lop"}, "did you mean 'loop'"),
    ],
)
def test_bad_option(firmware, options, message):
    with pytest.raises(HarnessError, match=message):
        harness.Emulator(firmware, **options)
