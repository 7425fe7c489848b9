/* The memory of a bare core in the emulator, which needs no vector table and no start-up code. */
MEMORY {
    FLASH (rx) : ORIGIN = 0x08000000, LENGTH = 16M
    RAM (rwx) : ORIGIN = 0x20000000, LENGTH = 16M
}

SECTIONS {
    /* harness.build names the user's objects *.kept.o. All their functions stay, as a test may call any of them;
       of the compiler's libraries, only what is used. */
    .text : { KEEP(*.kept.o(.text .text.*)) *(.text .text.*) } > FLASH
    .rodata : { *(.rodata .rodata.*) } > FLASH
    .init_array : { KEEP(*(SORT_BY_INIT_PRIORITY(.init_array.*))) KEEP(*(.init_array)) } > FLASH
    .data : { KEEP(*(.ramfunc .ramfunc.*)) *(.data .data.*) } > RAM AT > FLASH
    .bss (NOLOAD) : { *(.bss .bss.* COMMON) } > RAM
    /DISCARD/ : { *(.ARM.exidx* .ARM.extab*) }
}
