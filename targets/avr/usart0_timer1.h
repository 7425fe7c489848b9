/* A port for any ATmega with USART0 and the 16-bit Timer1. A board's port.c includes it. */
#include <avr/interrupt.h>
#include <avr/io.h>

#include "mcu_agent.h"

static volatile struct {
    uint32_t total;
    uint16_t overflows;
    uint8_t overflow_cycles; /* what the interrupt itself takes */
} mcu_port_timer;

ISR(TIMER1_OVF_vect) { mcu_port_timer.overflows++; }

/* The timer stands still while it is read, and starts again from 0. So a wrap never falls inside a reading. */
__attribute__((noinline)) uint32_t mcu_port_cycles(void) {
    uint8_t status = SREG;
    cli();
    uint16_t count = TCNT1;
    uint8_t pending = (TIFR1 & 1 << TOV1) && count < 0x8000;
    uint32_t overflows = mcu_port_timer.overflows;
    mcu_port_timer.total += ((overflows + pending) << 16) + count - overflows * mcu_port_timer.overflow_cycles;
    mcu_port_timer.overflows = 0;
    TCNT1 = 0;
    TIFR1 = 1 << TOV1;
    SREG = status;
    return mcu_port_timer.total;
}

__attribute__((noinline)) static uint32_t mcu_time_a_wait(uint16_t start) {
    uint32_t before = mcu_port_cycles();
    TCNT1 = start;
    __builtin_avr_delay_cycles(200);
    return mcu_port_cycles() - before - start;
}

void mcu_port_init(void) {
    UCSR0A = 1 << U2X0;
    UBRR0H = 0;
    UBRR0L = (MCU_CLOCK_HZ + 4 * MCU_BAUD) / (8 * MCU_BAUD) - 1;
    UCSR0B = 1 << RXEN0 | 1 << TXEN0;
    TCCR1A = 0;
    TCCR1B = 1 << CS10;
    TIMSK1 = 1 << TOIE1;
    sei();
    /* The same wait with and without an overflow in it gives the interrupt's cost, on this chip or a simulator. */
    uint32_t plain = mcu_time_a_wait(1);
    mcu_port_timer.overflow_cycles = (uint8_t)(mcu_time_a_wait(0xFFA0) - plain);
}

uint8_t mcu_port_read(void) {
    while (!(UCSR0A & 1 << RXC0)) {}
    return UDR0;
}

void mcu_port_write(uint8_t byte) {
    while (!(UCSR0A & 1 << UDRE0)) {}
    UDR0 = byte;
}
