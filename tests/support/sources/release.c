/* A release for Cortex-M with no agent: the contract's functions, its own start-up code, and SysTick running. */
#include "../../../targets/selftest/contract.c"

#define REGISTER(address) (*(volatile uint32_t *)(address))

extern uint32_t mcu_data_start[], mcu_data_end[], mcu_data_load[], mcu_bss_start[], mcu_bss_end[], __stack_top[];
volatile uint32_t ticks, laps, gain;

void tick(void) { ticks++; }

void stuck(void) {
    for (;;) __asm__ volatile("nop");
}

__attribute__((noinline)) void ready(void) { laps++; }

__attribute__((noinline)) int main(void) {
    gain = 7;
    for (;;) ready();
}

void start(void) {
#ifdef __ARM_FP
    REGISTER(0xE000ED88) |= 0xFu << 20;
#endif
    for (volatile uint32_t *to = mcu_data_start, *from = mcu_data_load; to < mcu_data_end;) *to++ = *from++;
    for (volatile uint32_t *to = mcu_bss_start; to < mcu_bss_end;) *to++ = 0;
    REGISTER(0xE000E014) = 20000;
    REGISTER(0xE000E010) = 7;
    main();
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[15])(void);
} vectors = {__stack_top, {start, stuck, stuck, stuck, stuck, stuck, [10] = stuck, [14] = tick}};

uint32_t await_tick(void) {
    for (uint32_t before = ticks; ticks == before;) {}
    return ticks;
}

__attribute__((noinline)) static uint32_t inner(uint32_t how) {
    if (how == 1) __builtin_trap();
    while (how == 2) laps++;
    if (how == 3) REGISTER(0xE000ED0C) = 0x05FA0004; /* as a watchdog would, this resets the chip */
    while (how == 3) __asm__ volatile("nop");
    return laps;
}

uint32_t outer(uint32_t how) { return inner(how) + 1; }

uint32_t recurse(uint32_t depth) {
    volatile uint32_t frame[8];
    for (int i = 0; i < 8; i++) frame[i] = depth;
    return depth ? recurse(depth - 1) + frame[1] : 0;
}

uint8_t critical(uint8_t forgets) {
    __asm__ volatile("cpsid i");
    if (!forgets) __asm__ volatile("cpsie i");
    return 1;
}

int8_t amplify(int8_t x) { return (int8_t)(x * gain); }

void scribble(uint32_t address) { REGISTER(address) ^= 1; }

#ifdef WITH_HEAP
void *_sbrk(int step) { return (char *)mcu_bss_end + step; }
#endif
