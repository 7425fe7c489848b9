/* The port of the ATmega128. This older chip has one interrupt mask and one flag register for all timers. */
#define TIMSK1 TIMSK
#define TIFR1 TIFR

#include "usart0_timer1.h"
