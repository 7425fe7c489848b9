MEMORY { FLASH : ORIGIN = 0x08000000, LENGTH = 64K  RAM : ORIGIN = 0x20000000, LENGTH = 16K }
_estack = ORIGIN(RAM) + LENGTH(RAM);
_Min_Stack_Size = 0x400;
SECTIONS {
    .text : { KEEP(*(.vectors)) KEEP(*.kept.o(.text*)) *(.text* .rodata*) . = ALIGN(4); } > FLASH
    .data : { data_start = .; *(.data*) . = ALIGN(4); data_end = .; } > RAM AT > FLASH
    data_load = LOADADDR(.data);
    .bss : { *(.bss*) . = ALIGN(8); end = .; } > RAM
    /DISCARD/ : { *(.ARM.exidx* .ARM.extab* .init_array* .fini_array*) }
}
