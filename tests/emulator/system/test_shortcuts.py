"""Registers that compiled code serves: the firmware must see what Python would have shown it, and Python must rest."""

import numpy as np
import pytest

import harness
from harness import Fault, Input, Register
from harness.emulator.system.peripherals import Peripherals

pytestmark = pytest.mark.quick

SOURCE = """
#include <stdint.h>
#define REGISTER(address) (*(volatile uint32_t *)(address))
#define AT(type, address) (*(volatile type *)(address))
#define PLAIN 0x40000100
#define SAME_SLOT (PLAIN + 4 * 61)
#define CONSTANT 0x40000200
#define MASKED 0x40000204
#define COUNTER 0x40000208
#define SAMPLES 0x40000302
#define SYSTICK ((volatile uint32_t *)0xE000E010)

void prepare(void) {
    REGISTER(PLAIN) = REGISTER(SAME_SLOT) = 7;
    REGISTER(0xE000EDFC) = 1 << 24;
    REGISTER(0xE0001000) = 1;
    SYSTICK[1] = 300;
    SYSTICK[0] = 1;
}

/* Accesses of every size to every kind of register, in an order that the seed chooses. */
uint32_t stir(uint32_t seed) {
    uint32_t digest = 0;
    for (int n = 0; n < 40; n++) {
        seed = seed * 1664525 + 1013904223;
        uint32_t value = seed & 0xFFFF0F0F | 1u << 31, seen = 0;
        switch ((seed >> 16) % 12) {
        case 0: REGISTER(PLAIN) = value; break;
        case 1: AT(uint8_t, PLAIN + (seed >> 30)) = value; break;
        case 2: REGISTER(SAME_SLOT) ^= value; break;
        case 3: REGISTER(MASKED) = value; break;
        case 4: REGISTER(0x42000000 + (PLAIN & 0xFFFFF) * 32 + 4 * (seed >> 27)) = seed >> 9 & 1; break;
        case 5: seen = REGISTER(PLAIN); break;
        case 6: seen = AT(int16_t, PLAIN + 2); break;
        case 7: seen = REGISTER(CONSTANT) + REGISTER(MASKED); break;
        case 8: seen = REGISTER(COUNTER); break;
        case 9: seen = AT(uint16_t, SAMPLES); break;
        default: {
            volatile uint32_t *timer = (volatile uint32_t *[]){&REGISTER(0xE0001004), SYSTICK, SYSTICK + 2}[seed % 3];
            for (uint32_t laps = seed >> 26; laps--;) seen = seen * 3 + *timer;
        }
        }
        digest = digest * 31 + seen;
    }
    return digest;
}

uint32_t plain(void) { return REGISTER(PLAIN); }
uint32_t constant(uint8_t times) { uint32_t sum = 0; while (times--) sum += REGISTER(CONSTANT); return sum; }
uint32_t write_if(uint8_t wanted) { if (wanted) REGISTER(PLAIN + 4) = 1; return REGISTER(PLAIN + 4); }
void send(uint32_t count) { while (count--) { while (!(REGISTER(CONSTANT) & 0x80)) {} REGISTER(PLAIN) = count; } }
void count_to(uint32_t count) { while (REGISTER(COUNTER) < count) {} }
void delay(uint32_t cycles) { for (uint32_t start = REGISTER(0xE0001004); REGISTER(0xE0001004) - start < cycles;) {} }
void wait(uint32_t laps) { while (!(REGISTER(MASKED) & 0x40)) if (!--laps) for (;;) {} }

uint32_t protect_after(uint8_t writes) {
    while (writes--) REGISTER(PLAIN) = writes;
    REGISTER(0xE000ED9C) = PLAIN | 16;
    REGISTER(0xE000EDA0) = 4 << 1 | 1;
    REGISTER(0xE000ED94) = 5;
    return REGISTER(PLAIN);
}

uint32_t trace_late(void) {
    REGISTER(0xE000EDFC) = 0;
    uint32_t start = REGISTER(0xE0001004);
    for (volatile int n = 0; n < 100; n++) {}
    REGISTER(0xE000EDFC) = 1 << 24;
    return REGISTER(0xE0001004) - start;
}
"""
RULES = {0x4000_0200: 0x80, 0x4000_0204: Register(ones=3, zeros=0xF00), 0x4000_0208: Register(step=3)}


@pytest.fixture(scope="module")
def prepared(compile_text, gcc):
    with harness.Emulator(compile_text(SOURCE, compiler=gcc), registers=RULES) as emulator:
        emulator.call("prepare")
        emulator.mark()
        yield emulator


@pytest.fixture
def mcu(prepared):
    prepared.reset()
    return prepared


def test_the_firmware_sees_the_same_without_shortcuts(mcu, monkeypatch):
    rng = np.random.default_rng(0)
    seeds = rng.integers(0, 2**32, 30)
    samples = rng.integers(0, 2**16, (30, 40))

    def outcomes():
        mcu.reset()
        model = mcu.model("stir", Input(np.uint32), Input(np.uint16, 40, at=0x4000_0302))
        batches = [model.run(seeds, samples), model.stream(seeds, samples)]
        mcu.register(0x4000_0300, 5)
        calls = [(mcu.call("stir", seed).value, mcu.call("plain").value) for seed in seeds.tolist()]
        return [(batch.values.tolist(), batch.cycles.tolist()) for batch in batches], calls

    with_shortcuts = outcomes()
    monkeypatch.setattr(Peripherals, "_allows_shortcuts", lambda _: False)
    assert outcomes() == with_shortcuts


@pytest.mark.parametrize("function", ["send", "count_to", "delay"])
def test_python_serves_only_the_first_accesses(mcu, monkeypatch, function):
    served = []
    for name in ("read", "write"):
        serve = getattr(Peripherals, name)
        monkeypatch.setattr(Peripherals, name, lambda *given, serve=serve: served.append(1) or serve(*given))
    assert mcu.call(function, 100_000).cycles > 100_000
    assert 0 < len(served) < 10


def test_what_one_row_writes_is_unknown_to_the_next(mcu):
    with pytest.raises(Fault, match="never written") as caught:
        mcu.model("write_if", Input(np.uint8)).run([1] * 9 + [0])
    assert caught.value.row == 9


def test_a_register_that_the_mpu_comes_to_forbid_loses_its_shortcut(mcu):
    with pytest.raises(Fault, match="read of 0x40000100, which the MPU forbids"):
        mcu.call("protect_after", 10)


@pytest.mark.parametrize(("laps", "cause"), [(0, "it waits on the register"), (1000, "endless loop")])
def test_a_wait_still_gets_its_advice(mcu, laps, cause):
    with pytest.raises(Fault, match=rf"(?s){cause}.*0x40000204: harness.Register\(ones=0x43, zeros=0xf00\)"):
        mcu.call("wait", laps)


def test_reading_a_constant_in_every_row_of_a_stream_is_no_hang(mcu):
    assert set(mcu.model("constant", Input(np.uint8)).stream([20] * 3000).values) == {20 * 0x80}


def test_the_cycle_counter_stands_still_until_tracing_is_on(mcu):
    assert mcu.call("trace_late").value < 10
