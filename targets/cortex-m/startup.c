/* Start-up for the Cortex-M boards. It enables no interrupt, so the vector table ends with the faults. */
#include "../common/start.h"

/* Report the fault to the agent on a new stack. The core has pushed PC at SP + 24, unless the stack has left RAM. */
__attribute__((naked)) static void mcu_fault_handler(void) {
    __asm__(".syntax unified\n movs r0, #0\n mov r1, sp\n ldr r2, =mcu_data_start\n cmp r1, r2\n blo 1f\n ldr r0, [r1, #24]\n"
            "1: ldr r1, =__stack_top\n mov sp, r1\n bl mcu_agent_fault\n .ltorg");
}

#define FAULT mcu_fault_handler
__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[11])(void);
} mcu_vectors = {__stack_top, {mcu_reset_handler, FAULT, FAULT, FAULT, FAULT, FAULT, 0, 0, 0, 0, FAULT}};
