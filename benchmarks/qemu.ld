/* Fits QEMU's microbit and mps2-an386. The firmware has no variables. */
SECTIONS {
    .text 0 : { KEEP(*(.vectors)) *(.text .text.* .rodata .rodata.*) }
    /DISCARD/ : { *(.ARM.exidx* .ARM.extab*) }
}
