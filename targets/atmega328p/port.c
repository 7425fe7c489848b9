/* The port of the ATmega328P, which is the common one unchanged. */
#include "usart0_timer1.h"
