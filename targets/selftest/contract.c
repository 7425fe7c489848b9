/* The firmware of the contract tests, which every target must pass. It is small enough for an ATmega328P. */
#include <stdint.h>

int32_t total = 100;
uint8_t flag;
uint8_t scratch[8];

/* Arguments and results of every width. */
int64_t mac(int32_t a, int64_t b) { return a * b + 1; }
int8_t negate(int8_t x) { return -x; }
int32_t six(int8_t a, uint16_t b, int32_t c, uint8_t d, int16_t e, int32_t f) { return a + 2L * b + 3 * c + 4 * d + 5L * e + 6 * f; }
float blend(float a, int16_t n, float b) { return a * n + b; }

void scale(const int16_t *in, int16_t by, int16_t *out) {
    for (uint8_t i = 0; i < 3; i++) out[i] = in[i] * by;
}

void maybe(uint8_t x, uint8_t *out) {
    if (x) *out = x;
}

/* Functions that remember something. */
int32_t add(int16_t x) { return total += x; }
int32_t get(uint8_t x) { return total + x; }
uint8_t toggle(uint8_t x) { return (flag ^= 1) + x; }
uint8_t use_scratch(uint8_t x) { return ((volatile uint8_t *)scratch)[x & 7] = x; }
int16_t carry(int16_t *state, int16_t x) { return *state += x; }

/* Work of a chosen length, and of a chosen depth of stack. */
void wait(uint32_t n) {
    while (n--) __asm__ volatile("nop");
}

__attribute__((noinline)) static void fill_frame(void) {
    volatile uint8_t frame[200];
    for (uint8_t i = 0; i < 200; i++) frame[i] = 0;
}

void deep(uint8_t really) {
    if (really > 100) fill_frame();
}

/* Ways to go wrong. */
void poke(uint8_t *buffer, int16_t index) { buffer[index] = 1; }

uint8_t crash(uint8_t bad) {
#ifdef __AVR__
    if (bad) ((void (*)(void))0)(); /* it has no faults: a wild jump ends at the reset vector */
#else
    if (bad) __builtin_trap();
#endif
    return 1;
}

uint8_t hang(uint8_t bad) {
    while (bad) __asm__ volatile("nop");
    return 1;
}
