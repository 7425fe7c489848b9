/* A bare core in the emulator, which needs no vector table and no start-up code, and supplies the stack. */
MEMORY {
    FLASH (rx) : ORIGIN = 0x08000000, LENGTH = 16M
    RAM (rwx) : ORIGIN = 0x20000000, LENGTH = 16M
}

INCLUDE sections.ld
