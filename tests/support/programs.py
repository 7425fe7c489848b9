"""Generate C programs that mix arithmetic, loops, tables, calls and floats, with no undefined behaviour."""

import random

HEAD = """
#include <stdint.h>
#define memcpy __builtin_memcpy
#define APART __attribute__((noinline))
static const int8_t bytes[64] = {%s};
static const uint32_t specials[8] = {0, 0x80000000, 3, 0x00800000, 0x7F7FFFFF, 0x7F800000, 0xFFC00001, 0x3F800001};
int16_t halves[64];
static inline float as_float(uint32_t x) { float f; memcpy(&f, &x, 4); return f; }
static inline uint32_t as_bits(float f) { uint32_t x; memcpy(&x, &f, 4); return x; }
static inline float some_float(uint32_t x) { return x & 0x30 ? (float)(int16_t)x / 64 : as_float(specials[x & 7]); }
#define DSP(op, a, b) ({ uint32_t r; __asm__(op " %%0, %%1, %%2" : "=r"(r) : "r"(a), "r"(b)); r; })
"""
# In these forms, {a} and {b} are smaller expressions, {n} is a number, and {s} the amount of a shift.
EXPRESSIONS = [
    "({a} + {b})",
    "({a} - {b} * {n}u)",
    "({a} * {b})",
    "({a} ^ {b} >> {s})",
    "({a} << ({b} & 31))",
    "(uint32_t)((int32_t){a} >> ({b} & 31))",
    "({a} / ({b} | 1))",
    "(uint32_t)((int32_t){a} % (int32_t)({b} & 0xFFF | 2))",
    "((int32_t){a} < (int32_t){b} ? {a} : {n}u)",
    "({a} > {b} ? {b} + 1 : ~{a})",
    "(uint32_t)((uint64_t){a} * {b} + {a} >> {s})",
    "(uint32_t)((int64_t)(int32_t){a} * (int32_t){b} >> 31)",
    "(uint32_t)(bytes[{a} & 63] * (int16_t){b})",
    "(uint32_t)halves[{a} & 63]",
    "(uint32_t)__builtin_clz({a} | 1)",
    "__builtin_bswap32({a})",
    "as_bits(some_float({a}) * some_float({b}) + 1.5f)",
    "as_bits(some_float({a}) / some_float({b}) - some_float({a} >> 3))",
    "(uint32_t)(some_float({a}) < some_float({b}))",
]
DSP = [f'DSP("{name}", {{a}}, {{b}})' for name in ("qadd16", "smuad", "qsub", "uhadd8", "sxtab16", "smulwb", "smmulr")]
# In these, {v} and {w} are two variables, and {e} and {f} are expressions.
STATEMENTS = [
    "{v} = {e};",
    "{v} += {e};",
    "halves[{v} & 63] = (int16_t){e};",
    "if ({e} & 4) {v} ^= {f}; else {w} += {n};",
    "for (int i = 0; i < 20 + (int)({w} & 31); i++) {v} += (uint32_t)(bytes[i] * halves[i]);",
    "for (int i = 40 + (int)({w} & 7); i >= 0; i--) local[i] = (uint8_t)({v} += local[i + 1] * 3u);",
    "for (uint32_t i = 0; i < ({w} & 15); i++) {{ {v} = {e} + i; if ({v} % 7 == 0) break; }}",
    "switch ({v} & 7) {{ case 0: {w} = {e}; break; case 1: {w}++; case 2: {v} = {f}; break; case 4: {w} *= 3; break;"
    " case 5: {v} = ~{w}; break; default: {v} >>= 1; }}",
    "memcpy(local + ({v} & 7), halves + ({w} & 15), {w} >> 4 & 31); {v} += local[{w} & 63];",
]


def program(seed, dsp=False, fpscr=0):
    """Return the source of a `predict` function. With `fpscr`, the FPU runs in that mode during a prediction."""
    rng = random.Random(seed)
    forms = EXPRESSIONS + DSP if dsp else EXPRESSIONS

    def expression(depth):
        if not depth:
            return rng.choice("abcd")
        form = rng.choice(forms)
        operands = {name: expression(rng.randrange(depth)) for name in "ab"}
        return form.format(**operands, n=rng.randrange(300), s=rng.randrange(1, 31))

    def statement():
        v, w = rng.sample("abcd", 2)
        return rng.choice(STATEMENTS).format(v=v, w=w, e=expression(2), f=expression(1), n=rng.randrange(99))

    text = HEAD % ", ".join(str(rng.randrange(-128, 128)) for _ in range(64))
    for number in range(3):
        body = "\n    ".join(statement() for _ in range(5))
        text += f"""APART static uint32_t f{number}(uint32_t a, uint32_t b, uint8_t *local) {{
    uint32_t c = a * 77 + b, d = b ^ 0x5A5A5A5A;
    {body}
    return a + b * 3 + c * 5 + d * 7;
}}
"""

    def set_mode(value):
        return f'__asm__ volatile("vmsr fpscr, %0" : : "r"({value}) : "memory");' if fpscr else ""

    return f"""{text}
uint32_t (*const functions[4])(uint32_t, uint32_t, uint8_t *) = {{f0, f1, f2, f1}};
void predict(const uint8_t bands[3], uint32_t *out) {{
    uint8_t local[64];
    uint32_t x = (bands[0] | bands[1] << 8 | bands[2] << 16) * 2654435761u;
    {set_mode(fpscr)}
    for (int i = 0; i < 64; i++) local[i] = (uint8_t)(x >> (i & 15)), halves[i] = (int16_t)(x * (uint32_t)i >> 9);
    for (int i = 0; i < 4; i++) x += functions[(x >> 9) + i & 3](x, x >> 7 ^ bands[i % 3], local);
    *out = x;
    {set_mode(0)}
}}
"""
