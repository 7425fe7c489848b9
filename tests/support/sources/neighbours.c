/* Routines that write to variables which lie side by side. `count` says how far some of them go.
 * The variables get their places from their sections' names, whatever the compiler's own order is. */
#include <stddef.h>
#include <stdint.h>

#define AT(place) __attribute__((section(".data.row" #place), used))
void *memset(void *, int, size_t);
void *memcpy(void *, const void *, size_t);

AT(1) int32_t hidden[11] = {1};
AT(2) int32_t threshold = 1000;
AT(3) int16_t ping[16] = {1};
AT(4) int16_t pong[16] = {1};
AT(5) uint8_t flags[3] = {1};
AT(6) uint8_t mode = 1;
AT(7) uint8_t spare[60] = {1};
AT(8) int count = 1;
AT(9) int16_t *buffers[2] = {ping, pong};

#define DONE(x) __asm volatile("" ::: "memory"); return x

/* These run off an end if `count` is too large. */

int32_t by_name(int8_t x) {
    for (int i = 0; i < count; i++) {
        hidden[i] = x * i;
    }
    DONE(x);
}

__attribute__((noinline)) static void layer(int32_t *out, int n, int8_t x) {
    for (int i = 0; i < n; i++) {
        out[i] = x * i;
    }
}

int32_t by_pointer(int8_t x) {
    layer(hidden, count, x);
    layer((int32_t *)(void *)spare + 1, count / 4, x);
    DONE(x);
}

int32_t by_memset(int8_t x) {
    memset(hidden, x, 4 * count);
    DONE(x);
}

int32_t by_memcpy(int8_t x) {
    memcpy(hidden, spare, 4 * count);
    DONE(x);
}

int32_t into_its_twin(int8_t x) {
    for (int i = 0; i < count + 5; i++) {
        ping[i] = x + i;
    }
    DONE(x);
}

int32_t with_a_relu(int8_t x) {
    for (int i = 0; i < count; i++) {
        int32_t sum = x * (i & 1 ? 3 : -5);
        hidden[i] = sum > 0 ? sum : 0;
    }
    DONE(x);
}

/* These are sound when `count` is 16. */

__attribute__((noinline)) static void fill(int16_t *out, int n, int8_t x) {
    for (int i = 0; i < n; i++) out[i] = x + i;
}

static inline __attribute__((always_inline)) void fill_inline(int16_t *out, int n, int8_t x) {
    for (int i = 0; i < n; i++) out[i] = x + i;
}

int32_t one_after_the_other(int8_t x) {
    fill(ping, count, x);
    fill(pong, count, x);
    DONE(x);
}

int32_t inlined_twice(int8_t x) {
    fill_inline(ping, count, x); fill_inline(pong, count / 2, x);
    DONE(x);
}

int32_t from_a_table(int8_t x) {
    for (int k = 0; k < 2; k++) {
        int16_t *out = buffers[k];
        for (int i = 0; i < count; i++) out[i] = x + i;
    }
    DONE(x);
}

int32_t inlined_from_a_table(int8_t x) {
    for (int k = 0; k < 2; k++) fill_inline(buffers[k], count >> k, x);
    DONE(x);
}

int32_t swapping(int8_t x) {
    int16_t *from = pong, *to = ping;
    for (int pass = 0; pass < count / 4; pass++) {
        for (int i = 0; i < 16; i++) to[i] = from[i] + x;
        int16_t *was = from;
        from = to;
        to = was;
    }
    DONE(x);
}

int32_t double_buffer(int8_t x) {
    for (int i = 0; i < 2 * count; i++) {
        int16_t *active = buffers[i >> 4];
        active[i & 15] = x;
    }
    DONE(x);
}

int32_t chosen_without_a_branch(int8_t x) {
    for (int i = 0; i < count - 4; i++) *(i < 11 ? &hidden[i] : &threshold) = x;
    DONE(x);
}

int32_t two_memsets(int8_t x) {
    memset(ping, x, 2 * count);
    memset(pong, x, 2 * count);
    for (int k = 0; k < 2; k++) memcpy(buffers[k], spare, 2 * count);
    DONE(x);
}

int32_t on_one_line(int8_t x) {
    for (int i = 0; i < 11; i++) hidden[i] = x; threshold = x;
    flags[0] = flags[1] = flags[2] = mode = 0;
    DONE(x);
}

#define FORGET(a, n, b) do { for (int i = 0; i < n; i++) a[i] = 0; b = 0; } while (0)

int32_t by_macro(int8_t x) {
    FORGET(flags, 3, mode);
    FORGET(hidden, 11, threshold);
    DONE(x);
}

/* As start-up code clears .bss. */
extern uint32_t row_start[], row_end[];

int32_t like_start_up(int8_t x) {
    for (volatile uint32_t *word = row_start; word < row_end; word++) *word = 0;
    memset(row_start, 0, (char *)row_end - (char *)row_start);
    DONE(x);
}

/* Small statics in the compiler's own order, which it may merge and write together. */
static uint8_t level, last, peak[2], votes[4];
static int32_t sums[2], total, least;

int32_t merged(int8_t x) {
    level = last = peak[0] = peak[1] = 0;
    for (int i = 0; i < 4; i++) votes[i] = 0;
    for (int i = 0; i < 2; i++) sums[i] = x;
    total = x;
    least = x;
    DONE(x);
}

int32_t use_them(int i) { return level++ + last++ + peak[i]++ + votes[i]++ + sums[i]++ + total++ + least++; }

struct { int8_t label; int16_t scores[2]; int8_t ready; } answer;

void into_a_field(int8_t x) {
    answer = (__typeof__(answer)){0};
    answer.scores[0] = x;
    answer.scores[1] = 2 * x;
    answer.ready = 1;
}

#ifdef OWN_ROUTINES
void *memset(void *to, int byte, size_t n) {
    for (volatile char *p = to; n--;) *p++ = byte;
    return to;
}

void *memcpy(void *to, const void *from, size_t n) {
    for (volatile char *p = to; n--; from = (const char *)from + 1) *p++ = *(const char *)from;
    return to;
}
#endif
