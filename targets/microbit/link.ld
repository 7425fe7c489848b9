/* The memory of the nRF51822 of a micro:bit v1. */
MEMORY {
    FLASH (rx) : ORIGIN = 0, LENGTH = 256K
    RAM (rwx) : ORIGIN = 0x20000000, LENGTH = 16K
}
__stack_top = ORIGIN(RAM) + LENGTH(RAM);

INCLUDE sections.ld
