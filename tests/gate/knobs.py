"""Firmware with knobs, each of which makes one figure better or worse, and checks of it for `Releases` to run."""

import numpy as np

import harness
from harness import Input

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

# This has too many inputs to sweep, and one rare input that a search finds only by its constant.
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


def agrees(inputs=ROWS, spec=None, output=None, **options):
    def test(mcu):
        model = mcu.model("predict", spec or Input(np.uint8), returns=output)
        harness.assert_agrees(model, lambda x: x * 1.0, **{"atol": 1000, "inputs": inputs} | options)

    return test


def scores(x):
    return np.c_[2.0 * x[:, 0], 2.0 * x[:, 1] + 1]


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
