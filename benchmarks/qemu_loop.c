/* Start-up and a main that let another emulator time predict, reading SysTick around each call. */
#include <stdint.h>

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define SYSTICK_CONTROL REGISTER(0xE000E010)
#define SYSTICK_RELOAD REGISTER(0xE000E014)
#define SYSTICK_VALUE REGISTER(0xE000E018)
#define CPACR REGISTER(0xE000ED88)
#define PREDICTIONS REGISTER(0x20000000) /* written by QEMU's loader */

#ifdef __ARM_FP
#define STACK_TOP 0x20010000
#else
#define STACK_TOP 0x20004000
#endif

void predict(const uint8_t bands[3], void *out);

static void semihost(uint32_t operation, const void *argument) {
    register uint32_t r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

__attribute__((noinline)) void finish(uint32_t sum) {
    char text[10] = {[8] = '\n'};
    for (int i = 0; i < 8; i++) text[i] = "0123456789abcdef"[sum >> (28 - 4 * i) & 15];
    semihost(0x04, text);            /* print */
    semihost(0x18, (void *)0x20026); /* exit */
}

__attribute__((noinline)) int main(void) {
    volatile uint32_t ticks;
    uint32_t sum = 0, out[2];
    SYSTICK_RELOAD = 0xFFFFFF;
    SYSTICK_CONTROL = 5;
    for (uint32_t i = 0, count = PREDICTIONS; i < count; i++) {
        uint32_t bands = i * 2654435761u >> 8, before = SYSTICK_VALUE;
        predict((const uint8_t *)&bands, out);
        ticks = before - SYSTICK_VALUE;
        sum += out[0];
    }
    (void)ticks;
    finish(sum);
    return 0;
}

void reset(void) {
#ifdef __ARM_FP
    CPACR |= 0xF << 20;
    __asm__ volatile("dsb; isb");
#endif
    main();
}

__attribute__((section(".vectors"), used)) static void *const vectors[] = {(void *)STACK_TOP, (void *)reset};
