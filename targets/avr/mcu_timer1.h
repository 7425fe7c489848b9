/* The cycle counter of a port for any ATmega: the 16-bit Timer1, extended by its interrupts. Include it in one file. */
#include <avr/interrupt.h>
#include <avr/io.h>

#include "mcu_agent.h"

#define MCU_TIMER1_FLAGS (1 << TOV1 | 1 << OCF1B)
#define MCU_TIMER1_INTERRUPTS (1 << TOIE1 | 1 << OCIE1B)

static volatile struct {
    uint32_t total;           /* cycles up to the last reading */
    uint16_t halves;          /* of the timer's period, since the last reading */
    uint8_t doubtful;         /* a half may have gone uncounted */
    uint8_t interrupt_cycles; /* what the interrupt itself takes */
} mcu_port_timer;

/* Two interrupts take turns, half a period apart. If one finds the other waiting, they were masked for so long that
 * an overflow may have been lost. One interrupt alone could not tell. */
ISR(TIMER1_OVF_vect) {
    if (!++mcu_port_timer.halves || TIFR1 & MCU_TIMER1_FLAGS) mcu_port_timer.doubtful = 1;
}
ISR(TIMER1_COMPB_vect, ISR_ALIASOF(TIMER1_OVF_vect));

/* The timer starts again from 0 at each reading, so a wrap never falls inside one. */
__attribute__((noinline)) uint32_t mcu_port_cycles(void) {
    uint8_t status = SREG;
    cli();
    uint16_t count = TCNT1;
    uint32_t halves = mcu_port_timer.halves;
    uint8_t uncounted = (halves ^ count >> 15) & 1; /* a half has ended, and its interrupt still waits */
    uint8_t is_ours = !TCCR1A && TCCR1B == 1 << CS10 && (TIMSK1 & MCU_TIMER1_INTERRUPTS) == MCU_TIMER1_INTERRUPTS;
    uint32_t cycles = ((halves + uncounted) << 15) + (count & 0x7FFF) - halves * mcu_port_timer.interrupt_cycles;
    if (mcu_port_timer.doubtful || !is_ours || (TIFR1 & MCU_TIMER1_FLAGS) == MCU_TIMER1_FLAGS) cycles |= 0x80000000;
    mcu_port_timer.total += cycles;
    mcu_port_timer.halves = mcu_port_timer.doubtful = 0;
    TCNT1 = 0;
    TIFR1 = MCU_TIMER1_FLAGS;
    SREG = status;
    return mcu_port_timer.total;
}

/* Time a fixed wait that begins with the timer at `start`. The least of a few tries counts, since other interrupts may
 * fall into one. */
__attribute__((noinline)) static uint16_t mcu_time_a_wait(uint16_t start) {
    uint16_t least = 0xFFFF;
    for (uint8_t i = 0; i < 3; i++) {
        uint32_t before = mcu_port_cycles();
        TCNT1 = start;
        __builtin_avr_delay_cycles(200);
        uint16_t cycles = (uint16_t)(mcu_port_cycles() - before - start);
        if (cycles < least) least = cycles;
    }
    return least;
}

static void mcu_start_timer1(void) {
    TCCR1A = 0;
    TCCR1B = 1 << CS10;
    OCR1B = 0x7FFF;
    TIMSK1 |= MCU_TIMER1_INTERRUPTS;
    sei();
    /* The same wait with and without an interrupt in it gives that one's cost, on this chip or a simulator. */
    uint16_t plain = mcu_time_a_wait(1);
    mcu_port_timer.interrupt_cycles = (uint8_t)(mcu_time_a_wait(0x7FA0) - plain);
}
