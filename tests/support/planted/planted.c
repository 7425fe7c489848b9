/* Routines with one planted fault each, for testing the search. -DFIXED builds them without it. */
#include <stdint.h>

#ifdef FIXED
#define PLANT(right, wrong) (right)
#else
#define PLANT(right, wrong) (wrong)
#endif

static int32_t limit(int64_t x, int32_t low, int32_t high) { return x < low ? low : x > high ? high : (int32_t)x; }
static int32_t weight(int i) { return (int32_t)((uint32_t)(i + 1) * 2654435761u >> 24) - 128; }

/* The one quotient that does not fit. */
int32_t safe_divide(const int32_t *in) {
    if (in[1] == 0) return 0;
    if (in[1] == -1) return PLANT(limit(-(int64_t)in[0], INT32_MIN, INT32_MAX), (int32_t)(0u - (uint32_t)in[0]));
    return in[0] / in[1];
}

/* One reading of four thousand million falls between two ranges. */
int32_t gap(const int32_t *in) {
    volatile int32_t x = in[0];
    if (x < 7340021) return x / 16;
    if (PLANT(x >= 7340021, x > 7340021)) return 458751;
    return 0;
}

/* A limit on a sum is off by one, so no single value is to blame. */
int32_t sum_edge(const int16_t *in) {
    volatile int32_t sum = in[0] + in[1] + in[2] + in[3];
    if (PLANT(sum >= 70001, sum > 70001)) return 1000;
    return sum * 10 / 700 % 1000;
}

/* A reading is mistaken for a marker. */
int32_t marker(const int16_t *in) {
    int32_t sum = 0;
    for (int i = 0; i < 12; i++) sum += PLANT(0, in[i] == 23130 && i == 7) ? 0 : in[i];
    return sum;
}

/* Only inputs with the signs of 400 weights overflow a 22-bit sum. */
int32_t wide_neuron(const int8_t *in) {
    int32_t sum = 0;
    for (int i = 0; i < 400; i++) sum += in[i] * weight(i);
    return PLANT(sum, (int32_t)((uint32_t)sum << 10) >> 10);
}

/* One of six hidden neurons overflows, behind a ReLU. */
int32_t hidden_neuron(const int8_t *in) {
    int32_t out = 0;
    for (int n = 0; n < 6; n++) {
        int32_t sum = 0;
        for (int i = 0; i < 48; i++) sum += in[i] * weight(n * 48 + i * i);
        if (n == 4) sum = PLANT(sum, sum > 330000 ? 0 : sum);
        out += sum > 0 ? sum * (n % 2 ? -1 : 2) : 0;
    }
    return out;
}

/* The variance of a quiet signal on a large offset loses its low bits. */
int32_t offset_variance(const uint16_t *in) {
    int64_t sum = 0, squares = 0;
    for (int i = 0; i < 16; i++) {
        sum += in[i];
        squares += (int64_t)in[i] * in[i];
    }
    int64_t variance = (squares * 16 - sum * sum) / 256;
    return limit(PLANT(variance, sum > 16 * 30000 ? variance & ~63 : variance), 0, 1000);
}

/* A resonator overflows on a loud tone at its own frequency. */
int32_t resonator(const int16_t *in) {
    int64_t a = 0, b = 0;
    for (int i = 0; i < 200; i++) {
        int64_t next = in[i] * 256 + a * 3 / 2 - b;
        b = a;
        a = next;
    }
    return PLANT((int32_t)(a >> 16), (int32_t)((uint32_t)a << 1) >> 17);
}

/* A leaf behind six narrow tests on 20 features. */
__attribute__((noinline)) static int within(int x, int low, int high) { return x >= low && x <= high; }
int32_t forest_leaf(const int16_t *in) {
    if (!within(in[17], -30000, -29000) || !within(in[2], 500, 1200) || !within(in[9], 14000, 15000)) return 0;
    if (!within(in[11], -700, -100) || !within(in[0], 26000, 27500) || !within(in[5], 8100, 8900)) return 0;
    return PLANT(0, 1);
}

/* The edge energy of sharp, full-contrast stripes wraps. */
int32_t edge_energy(const uint8_t *in) {
    int32_t sum = 0;
    for (int y = 0; y < 24; y++)
        for (int x = 1; x < 24; x++) sum += __builtin_abs(in[y * 24 + x] - in[y * 24 + x - 1]);
    return PLANT(sum, sum & 0x1FFFF);
}

/* Not a wrong value: Euclid's algorithm is slowest on neighbouring Fibonacci numbers. */
int32_t slow_gcd(const uint16_t *in) {
    uint32_t a = in[0], b = in[1];
    while (b) {
        uint32_t rest = a % b;
        a = b;
        b = rest;
    }
    return (int32_t)a;
}

/* Slowest when every sample sets a new peak or lies in a narrow band. */
int32_t slow_peaks(const int16_t *in) {
    volatile int32_t work = 0;
    int32_t peak = INT32_MIN;
    for (int i = 0; i < 24; i++) {
        if (in[i] > peak) for (int k = 0; k < 5; k++) work++, peak = in[i];
        if (in[i] > 9000 && in[i] < 11000) for (int k = 0; k < 9; k++) work++;
    }
    return work;
}
