/* The memory of an STM32F401RE, which an F411RE or F446RE has too. */
MEMORY {
    FLASH (rx) : ORIGIN = 0x08000000, LENGTH = 512K
    RAM (rwx) : ORIGIN = 0x20000000, LENGTH = 96K
}
__stack_top = ORIGIN(RAM) + LENGTH(RAM);

INCLUDE sections.ld
