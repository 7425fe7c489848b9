/* Start-up for the Cortex-M boards. It enables no interrupt, so the vector table ends with the faults. */
#include "mcu_agent.h"

extern uint32_t mcu_data_start[], mcu_data_end[], mcu_data_load[], mcu_bss_start[], mcu_bss_end[], __stack_top[];
extern void (*__init_array_start[])(void), (*__init_array_end[])(void);

/* Firmware with a main of its own replaces this one. */
__attribute__((weak, noinline)) int main(void) {
    mcu_agent_run();
    return 0;
}

static void mcu_reset_handler(void) {
#ifdef __ARM_FP
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* CPACR */
    __asm__ volatile("dsb\n isb" ::: "memory");
#endif
    const uint32_t *from = mcu_data_load;
    for (volatile uint32_t *to = mcu_data_start; to < mcu_data_end; to++) *to = *from++;
    for (volatile uint32_t *to = mcu_bss_start; to < mcu_bss_end; to++) *to = 0;
    mcu_port_init();
    for (void (**constructor)(void) = __init_array_start; constructor < __init_array_end; constructor++) (*constructor)();
    main();
    for (;;) {}
}

/* The core has pushed PC at SP + 24, unless the stack has run out of RAM. */
__attribute__((naked)) static void mcu_fault_handler(void) {
    __asm__(".syntax unified\n movs r0, #0\n mov r1, sp\n ldr r2, =mcu_data_start\n cmp r1, r2\n blo 1f\n ldr r0, [r1, #24]\n"
            "1: ldr r1, =__stack_top\n mov sp, r1\n bl mcu_agent_fault\n .ltorg");
}

#define FAULT mcu_fault_handler
__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[11])(void);
} mcu_vectors = {__stack_top, {mcu_reset_handler, FAULT, FAULT, FAULT, FAULT, FAULT, 0, 0, 0, 0, FAULT}};
