"""The facts about an instruction set that the rest of the package needs, even where the emulator cannot run it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    """The facts about one instruction set, as its module fills them in. The defaults are those of a 32-bit core."""

    name: str
    folder: str  # under targets/, with the start-up code and the agent's cycle counter
    interrupt_mask: str  # the register or bit that masks interrupts, as messages name it
    arguments: tuple[str, ...]  # the registers that carry arguments, in the order in which the agent holds them
    preserved: tuple[str, ...]  # those that a function must preserve, in the agent's order; "mask" is `interrupt_mask`
    first_argument: str  # the register in which a 32-bit argument starts
    first_result: str  # the register in which a returned pointer starts
    stacked_argument_bytes: int  # the most bytes of arguments that the agent can put on the stack
    preserved_floats: tuple[str, ...] = ()  # this and the next apply if the core has an FPU
    float_arguments: tuple[str, ...] = ()
    word_bytes: int = 4  # the size of a pointer
    register_bytes: int = 4
    ram_offset: int = 0  # what the ELF adds to an address in RAM, if flash and RAM are separate address spaces
    code_unit: int = 1  # the bytes in which a pointer to code counts
    code_bit: int = 0  # set in a pointer to code
    stack_top_offset: int = 0  # the bytes from the stack pointer to the last one that was pushed
    has_vector_table: bool = False  # it starts, and takes exceptions, as Cortex-M does
    has_faults: bool = True  # a bad access or instruction raises an exception
    needs_alignment: bool = True  # a value must lie at a multiple of its size, at least for some instructions
    has_unaligned_access: bool = False  # some of its cores allow a single load or store at any address
    empty_function_cycles: int = 3  # of a function that returns its argument: the moves and the return
    has_fixed_timing: bool = False  # no wait state or cache can stretch an instruction
    may_issue_two: bool = False  # some of its cores run two instructions in a cycle
    is_emulated: bool = True  # the emulator runs it
    qemu: tuple[str, ...] = ()  # the command that starts QEMU for it
    qemu_package: str = ""  # the Debian package of that command

    def pointer_to(self, address: int) -> int:
        """Return the value of a pointer to the code at an address."""
        return address // self.code_unit | self.code_bit

    def code_address(self, pointer: int) -> int:
        """Return the address of the code that a function pointer refers to."""
        return (pointer & ~self.code_bit) * self.code_unit


def numbered(prefix: str, *numbers: int) -> tuple[str, ...]:
    """Return register names such as r0, r1 and r2."""
    return tuple(f"{prefix}{number}" for number in numbers)
