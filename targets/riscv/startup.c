/* Start-up for the RISC-V boards, at the start of flash. It enables no interrupt, so every trap is a fault. */
#include "../common/start.h"

__attribute__((naked, section(".vectors"))) void _start(void) {
    __asm__(".option push\n .option norelax\n la gp, __global_pointer$\n .option pop\n la sp, __stack_top\n"
            "la t0, mcu_fault_handler\n csrw mtvec, t0\n tail mcu_reset_handler");
}

/* Report the fault to the agent on a new stack: with its PC, or with 0 if the stack has run out of RAM. */
__attribute__((naked, used, aligned(4))) static void mcu_fault_handler(void) {
    __asm__("li a0, 0\n la t0, mcu_data_start\n bltu sp, t0, 1f\n csrr a0, mepc\n"
            "1: la sp, __stack_top\n tail mcu_agent_fault");
}
