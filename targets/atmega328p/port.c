#include "usart0_timer1.h"
