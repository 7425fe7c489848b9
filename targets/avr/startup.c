/* avr-libc starts the chip. This adds the port's set-up and a main. */
#include "mcu_agent.h"

__attribute__((constructor)) static void mcu_start_port(void) { mcu_port_init(); }

/* Firmware with a main of its own replaces this one. */
__attribute__((weak)) int main(void) {
    mcu_agent_run();
    return 0;
}
