/* Each function misbehaves when `bad` is not 0, on the line that names it in a comment. */
#include <stdint.h>

static volatile int calls;
static const int table[2] = {1, 2};

int count(void) { return ++calls; }

int spin(int bad) {
    while (bad) calls++; /* spin */
    return 1;
}

int halt(int bad) {
    if (bad) for (;;) __asm__ volatile(""); /* halt */
    return 1;
}

int sleep(int bad) {
    if (bad) __asm__ volatile("wfi"); /* sleep */
    return 1;
}

int recurse(int bad) { volatile char local[100]; local[0] = 1; if (bad) recurse(bad); return local[0]; } /* recurse */

int write_flash(int bad) {
    if (bad) *(volatile int *)&table[1] = 5; /* write_flash */
    return 1;
}

int write_null(int bad) {
    volatile int *volatile pointer = 0;
    if (bad) *pointer = 5; /* write_null */
    return 1;
}

int jump(int bad) {
    if (bad) ((void (*)(void))0x08008001)(); /* jump */
    return 1;
}

int trap(int bad) {
    if (bad) __builtin_trap(); /* trap */
    return 1;
}

int unaligned(int bad) {
    static uint64_t pair[2];
    uint64_t *volatile pointer = (uint64_t *)((char *)pair + (bad ? 2 : 0));
    *(volatile uint64_t *)pointer = 1; /* unaligned */
    return 1;
}

void poke(uint8_t *buffer, int index, uint8_t value) {
    buffer[index] = value; /* poke */
}

int peek(const uint8_t *buffer, int index) {
    return buffer[index]; /* peek */
}

static const uint8_t *volatile kept;
void keep(const uint8_t *buffer) { kept = buffer; }
int use_kept(const uint8_t *other) { return kept[0] + other[0]; }
