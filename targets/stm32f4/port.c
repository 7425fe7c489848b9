/* STM32F4: USART2 on PA2 and PA3, which a Nucleo-64 wires to its ST-LINK, and the 32-bit TIM2. After reset the core and
 * both run at 16 MHz. Addresses and bits are those of ST's stm32f401xe.h. */
#include "mcu_agent.h"

#define RCC(offset) (*(volatile uint32_t *)(0x40023800 + (offset)))
#define GPIOA(offset) (*(volatile uint32_t *)(0x40020000 + (offset)))
#define USART2(offset) (*(volatile uint32_t *)(0x40004400 + (offset)))
#define TIM2(offset) (*(volatile uint32_t *)(0x40000000 + (offset)))

void mcu_port_init(void) {
    RCC(0x30) |= 1;                                 /* AHB1ENR: GPIOA */
    RCC(0x40) |= 1 << 17 | 1;                       /* APB1ENR: USART2, TIM2 */
    (void)RCC(0x40);                                /* gives the clocks time to start */
    GPIOA(0x20) = (GPIOA(0x20) & ~0xFF00) | 0x7700; /* AFRL: function 7 */
    GPIOA(0x0C) = (GPIOA(0x0C) & ~0xC0) | 0x40;     /* PUPDR: pull RX up */
    GPIOA(0x00) = (GPIOA(0x00) & ~0xF0) | 0xA0;     /* MODER: alternate function */
    USART2(0x08) = (MCU_CLOCK_HZ + MCU_BAUD / 2) / MCU_BAUD; /* BRR */
    USART2(0x0C) = 1 << 13 | 1 << 3 | 1 << 2;       /* CR1: UE, TE, RE */
    TIM2(0x28) = 0;                                 /* PSC */
    TIM2(0x2C) = 0xFFFFFFFF;                        /* ARR */
    TIM2(0x14) = 1;                                 /* EGR: load them */
    TIM2(0x00) = 1;                                 /* CR1: count */
}

uint8_t mcu_port_read(void) {
    while (!(USART2(0x00) & 1 << 5)) {} /* SR: RXNE. Reading SR and then DR also clears an overrun. */
    return (uint8_t)USART2(0x04);
}

void mcu_port_write(uint8_t byte) {
    while (!(USART2(0x00) & 1 << 7)) {} /* SR: TXE */
    USART2(0x04) = byte;
}

uint32_t mcu_port_cycles(void) { return TIM2(0x24); }
