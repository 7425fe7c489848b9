/* The sections of every image that harness.build links. A board's link.ld defines FLASH and RAM, and includes this. */
SECTIONS {
    /* harness.build names the user's objects *.kept.o. All their functions stay, as a test may call any of them;
       of the rest, only what is used. */
    .text : { KEEP(*(.vectors)) KEEP(*.kept.o(.text .text.*)) *(.text .text.*) } > FLASH
    .rodata : { *(.rodata .rodata.* .srodata .srodata.*) } > FLASH
    .init_array : {
        __init_array_start = .;
        KEEP(*(SORT_BY_INIT_PRIORITY(.init_array.*))) KEEP(*(.init_array))
        __init_array_end = .;
    } > FLASH
    .data : ALIGN(4) { KEEP(*(.ramfunc .ramfunc.*)) *(.data .data.* .sdata .sdata.*) . = ALIGN(4); } > RAM AT > FLASH
    .bss (NOLOAD) : ALIGN(4) { *(.sbss .sbss.* .bss .bss.* COMMON) . = ALIGN(4); } > RAM
    /DISCARD/ : { *(.ARM.exidx* .ARM.extab*) }
}

PROVIDE(__global_pointer$ = ADDR(.data) + 0x800); /* of RISC-V */
mcu_data_start = ADDR(.data);
mcu_data_end = ADDR(.data) + SIZEOF(.data);
mcu_data_load = LOADADDR(.data);
mcu_bss_start = ADDR(.bss);
mcu_bss_end = ADDR(.bss) + SIZEOF(.bss);
