/* QEMU's virt machine: the 16550 UART, and mcycle. */
#include "mcu_agent.h"

#define UART(offset) (*(volatile uint8_t *)(0x10000000 + (offset)))

void mcu_port_init(void) {
    UART(3) = 3; /* LCR: 8 bits, no parity */
    /* One locked PMP region lets the 16 MiB of code only be read and run, as if it were flash. */
    __asm__ volatile("csrw pmpaddr0, %0\n csrw pmpcfg0, %1" : : "r"((0x80000000 + (8 << 20) - 1) >> 2), "r"(0x9D));
}

uint8_t mcu_port_read(void) {
    while (!(UART(5) & 1)) {} /* LSR: data ready */
    return UART(0);
}

void mcu_port_write(uint8_t byte) {
    while (!(UART(5) & 0x20)) {} /* LSR: room to send */
    UART(0) = byte;
}

uint32_t mcu_port_cycles(void) {
    uint32_t cycles;
    __asm__ volatile("csrr %0, mcycle" : "=r"(cycles));
    return cycles;
}
