SECTIONS {
    .boot2 0x10000000 : { KEEP(*(.boot2)) }
    .text : { KEEP(*(.start)) KEEP(*.kept.o(.text*)) *(.text* .rodata*) }
    .bss 0x20000000 (NOLOAD) : { *(.bss*) }
    /DISCARD/ : { *(.ARM.exidx* .ARM.extab*) }
}
