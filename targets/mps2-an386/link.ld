/* The memory of an MPS2 with the AN386 image, whose "flash" is SRAM. */
MEMORY {
    FLASH (rx) : ORIGIN = 0, LENGTH = 4M
    RAM (rwx) : ORIGIN = 0x20000000, LENGTH = 4M
}
__stack_top = ORIGIN(RAM) + LENGTH(RAM);

INCLUDE sections.ld
