/* Small functions to step through in a debugger. */
#include <stdint.h>

volatile int32_t peak;
volatile uint32_t spins;

__attribute__((noinline)) int16_t product(int16_t a, int16_t b) {
    int16_t narrow = (int16_t)(a * b);
    return narrow;
}

int32_t score(const int16_t *x) {
    int32_t sum = 0;
    for (int i = 0; i < 3; i++) {
        sum += product(x[i], 300);
        if (sum > peak) peak = sum;
    }
    return sum;
}

float halve(float x) { return x * 0.5f; }

__attribute__((noinline)) static void put(uint8_t *to, int index) { to[index] = 1; }

void spill(uint8_t index, uint8_t *out) {
    put(out, index);
    out[0] += 2;
}

void spin(uint32_t passes) {
    while (spins != passes) spins++;
}

int32_t accumulate(int8_t x) { return peak += x; }

uint32_t collatz(uint32_t n) {
    uint32_t steps = 0;
    for (; n > 1; steps++) n = n & 1 ? 3 * n + 1 : n / 2;
    return steps;
}

#ifdef WITH_TICKS
volatile int8_t sample;
__attribute__((noinline)) void publish(void) { spins++; }
void tick(void) { peak += 1 + sample; }

__attribute__((noinline)) void rest(void) { __asm__ volatile("wfi"); }

static void start(void) {
    *(volatile uint32_t *)0xE000E100 = 1;
    for (peak = 0;; publish()) rest();
}

__attribute__((section(".vectors"), used)) static void (*const vectors[17])(void) = {(void *)0x20001000, start, [15] = tick, tick};

int32_t ticking(uint32_t n) {
    *(volatile uint32_t *)0xE000E014 = 99;
    *(volatile uint32_t *)0xE000E010 = 7;
    while (peak < 3) spins += collatz(n++);
    return spins;
}
#endif

void lazy(uint8_t x, uint8_t *out) { *out += x; }
