/* A port on standard input and output, so that the agent can be fuzzed under sanitizers. */
#include <stdio.h>
#include <stdlib.h>

#include "mcu_agent.h"

uint8_t mcu_port_read(void) {
    int byte = getchar();
    if (byte == EOF) exit(0);
    return (uint8_t)byte;
}

void mcu_port_write(uint8_t byte) { putchar(byte); }
uint32_t mcu_port_cycles(void) { return 0; }
int main(void) { mcu_agent_run(); }
