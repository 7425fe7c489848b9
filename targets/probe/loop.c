/* The loop that a debug probe puts into free RAM. It is the agent's own, without the serial line: the host writes a
 * job and the mailbox, and lets the core run from mcu_probe_entry. The way out is to the firmware's reset handler,
 * which has a breakpoint anyway.
 * After a change here or in the agent, run build.py. */
#define MCU_AGENT_BUFFER_BYTES 1024 /* the least; the job runs on past its end, as far as the host allows */
#include "../agent/mcu_agent.c"
#include "../cortex-m/mcu_cortex_m.h"

enum { RUNNING, ENDED = 0x600DF00D, WAS_RESET = 0x0DDBA115 };

/* The host writes the first five, and the loop the last two. harness/board/probe_loop.py explains each. */
volatile struct {
    uint32_t way_out, stack_pointer, rows, paint, masks_interrupts, outcome, has_counter;
} mcu_probe_mailbox;

static const volatile uint32_t *volatile mcu_probe_counter; /* points at a constant if there is no counter */

NOINLINE uint32_t mcu_port_cycles(void) { return *mcu_probe_counter; }

/* Interrupts are turned off at their sources. PRIMASK stays the firmware's, so that a function may use it as it
 * always does, and one that forgets to restore it is still caught. */
static void mcu_probe_mask(void) {
    uint32_t words = 1;
    if (!mcu_probe_mailbox.masks_interrupts) return;
#if __ARM_ARCH_ISA_THUMB == 2
    words += MCU_REGISTER(0xE000E004) & 15; /* ICTR */
#endif
    while (words--) MCU_REGISTER(0xE000E180 + 4 * words) = 0xFFFFFFFF; /* NVIC_ICER */
    if (MCU_REGISTER(0xE000E010) & 2) MCU_REGISTER(0xE000E010) &= ~2u; /* SYST_CSR: TICKINT */
    MCU_REGISTER(0xE000ED04) = 1u << 25;                               /* ICSR: PENDSTCLR */
}

__attribute__((used)) NOINLINE void mcu_probe_run(uint32_t stack_pointer) {
    /* A reset leaves RAM as it was, but not the stack pointer. */
    if (stack_pointer != mcu_probe_mailbox.stack_pointer) {
        mcu_probe_mailbox.outcome = WAS_RESET;
        return;
    }
    mcu_probe_mask();
    mcu_probe_mailbox.has_counter = (uint32_t)mcu_start_dwt();
    mcu_probe_counter = mcu_probe_mailbox.has_counter ? &MCU_DWT_CYCCNT : &mcu_probe_mailbox.has_counter;
    STATE.run = (uint8_t)mcu_probe_mailbox.paint;
    mcu_run((uint16_t)mcu_probe_mailbox.rows);
    mcu_probe_mask(); /* the function may have enabled one, which would be taken as the next run starts */
    mcu_probe_mailbox.outcome = ENDED;
}

/* The host starts the core here. The way out is read first, so that a stray write cannot change it. */
NAKED void mcu_probe_entry(void) {
    __asm__(".syntax unified\n ldr r4, =mcu_probe_mailbox\n ldr r4, [r4]\n"
            "mov r0, sp\n bl mcu_probe_run\n bx r4\n .ltorg");
}
