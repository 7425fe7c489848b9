"""The 8-bit AVR. The emulator cannot run it, so there is no decoder; it runs on boards and in simavr."""

from harness.isa.traits import Traits, numbered

TRAITS = Traits(
    name="AVR",
    folder="avr",
    interrupt_mask="SREG's I bit",
    arguments=numbered("r", *range(18, 26)),
    # The agent keeps two bytes each for r1, the stack pointer and the mask, so those names stand twice.
    preserved=(*numbered("r", *range(2, 18), 28, 29, 1, 1), "sp", "sp", "mask", "mask"),
    first_argument="r22",
    first_result="r24",
    stacked_argument_bytes=0,
    word_bytes=2,
    register_bytes=1,
    ram_offset=0x80_0000,
    code_unit=2,
    stack_top_offset=1,  # the stack pointer points at the next free byte
    has_faults=False,
    needs_alignment=False,
    empty_function_cycles=6,
    has_fixed_timing=True,
    is_emulated=False,
)
