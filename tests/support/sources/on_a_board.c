/* Functions that a board must tell apart: sound ones that change memory, and ones that do damage. */
#include <stdint.h>

#include "mcu_agent.h"

uint8_t primed;
uint16_t predictions;
int16_t table[16];
int16_t sum;

/* Sound: a table that is built on first use, and a counter. */
int16_t triple(uint8_t x) {
    for (uint8_t i = 0; i < 16 && !primed; i++) table[i] += 3 * i;
    primed = 1;
    predictions++;
    return table[x & 15];
}

/* Wrong only in the first prediction after a reset. */
int16_t wrong_at_first(int16_t x) {
    int16_t y = !primed && x > 100 ? 0 : x;
    primed = 1;
    predictions++;
    return y;
}

int16_t leaky(int16_t x) { return sum += x; }

/* Accesses at any distance from a buffer. */
void put(uint8_t *y, intptr_t at, uint8_t value) { y[at] = value; }
void put_when_7(uint8_t x, uint8_t *y, intptr_t at) { y[x == 7 ? at : 0] = 0; }
void put_two(uint8_t *y, uint8_t *other, intptr_t at) { y[at] = *other = 1; }
uint8_t get(const uint8_t *x, intptr_t at) { return x[at]; }
uint8_t address_of(const uint8_t *x) { return (uintptr_t)x & 7; }

int8_t rectify(const int8_t *x) {
    if (*x < 0) *(volatile int8_t *)x = 0;
    return *x;
}

uint8_t unset(uint8_t x) {
    volatile uint8_t local[24];
    uint8_t found = local[x & 7];
    local[x & 7] = 0;
    return found;
}

/* Bad manners: a function that changes registers which it must preserve, and one that masks interrupts. */
#define NAKED __attribute__((naked))
#if defined(__AVR__)
NAKED void spoil(uint8_t x) { __asm__("mov r17, r24\n mov r29, r24\n ret"); }
void mask(uint8_t x) { if (x) __asm__ volatile("cli"); }
#elif defined(__riscv)
void spoil(uint8_t x) { __asm__ volatile("mv s0, %0\n mv s11, %0" : : "r"(x)); }
void mask(uint8_t x) { if (x) __asm__ volatile("csrci mstatus, 8"); }
#else
NAKED void spoil(uint8_t x) { __asm__("mov r11, r0\n vmov s16, r0\n push {r0, r1}\n bx lr"); }
void mask(uint8_t x) { if (x) __asm__ volatile("cpsid i"); }

/* Variables that follow each other, with functions that write to one and to its neighbour. */
#define TOGETHER __attribute__((section(".data.together")))
TOGETHER uint8_t scores[4] = {1}, settings[4] = {9, 9, 9, 9}, others[4] = {1}, calls[4] = {1};
TOGETHER uint8_t result[4] = {1}, work[4] = {1}, hidden[4] = {1}, threshold[4] = {9};
void too_many(uint8_t x) { for (volatile uint8_t i = 0; i < 6; i++) *(volatile uint8_t *)((uintptr_t)scores + i) = x; }
void counted(uint8_t x) { others[0] = x, calls[0]++; }
void tidy(uint8_t x) { *(volatile uint8_t *)work = result[0] = x; }
uint8_t one_too_many(uint8_t x) {
    for (volatile uint8_t i = 0; i < 5; i++) *(volatile uint8_t *)((uintptr_t)hidden + i) = x;
    return x;
}

/* Sound on a chip, where USART2 is ready to send. It also keeps a pointer to its buffer, as drivers do. */
uint8_t *volatile last_buffer;
void by_peripheral(uint8_t x, uint8_t *y) {
    last_buffer = y;
    y[*(volatile uint32_t *)0x40004400 & 1 << 7 ? 0 : 5000] = x;
    y[1] = (uint8_t)(*(volatile uint32_t *)0x40000024 >> 4); /* noise, from TIM2 */
}

/* It writes only the top of its frame. */
uint8_t sparse_frame(uint8_t x) {
    volatile uint8_t local[400];
    local[399 - (x & 1)] = x;
    return local[399 - (x & 1)];
}

/* Larger than the agent's workspace. */
uint8_t arena[40000];
void dirty(void) { for (unsigned i = 0; i < sizeof arena; i++) ((volatile uint8_t *)arena)[i] = 1; }
uint8_t in_arena(uint8_t x, uint8_t keep) {
    uint8_t old = arena[5];
    for (unsigned i = 5; i < sizeof arena; i += 64) arena[i] = x;
    return keep ? old : ((volatile uint8_t *)arena)[69];
}

/* A tick, as a vendor's library has. */
volatile uint32_t ticks;
static void tick(void) { ticks++; }
void start_ticking(void) {
    static void (*vectors[64])(void) __attribute__((aligned(256)));
    vectors[15] = tick;
    *(volatile uintptr_t *)0xE000ED08 = (uintptr_t)vectors; /* VTOR */
    *(volatile uint32_t *)0xE000E014 = 20000;               /* SysTick: reload, */
    *(volatile uint32_t *)0xE000E010 = 7;                   /* and run with its interrupt */
}
#endif
