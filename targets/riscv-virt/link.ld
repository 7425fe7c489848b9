/* The machine has only RAM. The port locks the first part of it against writes. */
MEMORY {
    FLASH (rx) : ORIGIN = 0x80000000, LENGTH = 16M
    RAM (rwx) : ORIGIN = 0x81000000, LENGTH = 4M
}
__stack_top = ORIGIN(RAM) + LENGTH(RAM);

INCLUDE sections.ld
