/* Fits QEMU's microbit and mps2-an386. Every emulator starts with RAM cleared, so no start-up code does that. */
SECTIONS {
    .text 0 : { KEEP(*(.vectors)) *(.text .text.* .rodata .rodata.*) }
    .bss 0x20000400 (NOLOAD) : { *(.bss .bss.*) }
    /DISCARD/ : { *(.ARM.exidx* .ARM.extab*) }
}
