"""What each instruction set must tell about itself, and the definition of a basic block."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from harness.isa.cores import Core
from harness.isa.instruction import Block, Instruction
from harness.isa.traits import Traits

CodeReader = Callable[[int, int], bytes]  # gives up to so many bytes of code from an address

_LONGEST_BLOCK = 512  # instructions; it bounds the work of pricing and translating one


@dataclass(frozen=True, eq=False)
class InstructionSet:
    """Registers are named here by their place in the register file: see `place`."""

    name: str
    traits: Traits
    decode: Callable[[CodeReader, int], Iterator[Instruction]]  # from an address on, up to the first unknown encoding
    refusal: Callable[[Core, Instruction], str | None]  # why that core would fault on the instruction, if it would
    ending: frozenset[str]  # the instructions that end a block although they are no branches
    unknown: str  # its word for an instruction that does not exist
    no_operation: bytes  # a 16-bit one
    wait_bytes: int  # the size of the instruction that waits for an interrupt
    start_pointers: Mapping[str, str]  # registers that start-up code points at a symbol, with that symbol
    registers: Mapping[str, int]  # by name
    core_registers: int  # how many there are; DWARF numbers them in the same way
    sp: int
    link: int
    arguments: tuple[int, int]  # the first two
    callee_saved: tuple[str, ...]
    scratch: tuple[str, ...]  # no function may expect anything in these, unless it is an argument
    stack_alignment: int  # in bytes, at a call
    devices: tuple[tuple[int, int], ...]  # start and size of the addresses where chips have peripherals
    own_devices: range  # among those, the core's own registers

    @property
    def code_bit(self) -> int:
        """The bit that is set in a pointer to code."""
        return self.traits.code_bit

    def block_at(self, read: CodeReader, address: int) -> tuple[Block, bool]:
        """The basic block that starts at an address, and whether it is whole and not cut by an unknown encoding.

        A block runs up to the first branch or ending instruction, and never ends inside an IT block. Blocks overlap
        where a branch leads into the middle of one. Nothing here depends on where the code lies.
        """
        block: list[Instruction] = []
        may_end = False
        for instruction in self.decode(read, address):
            if may_end and not instruction.in_it:
                return tuple(block), True
            block.append(instruction)
            may_end = may_end or instruction.name in self.ending or len(block) >= _LONGEST_BLOCK
            if instruction.is_branch or (may_end and not instruction.in_it and instruction.name != "it"):
                return tuple(block), True
        return tuple(block), may_end

    def lowers_stack(self, instruction: Instruction) -> bool:
        """Whether the instruction may leave the stack pointer lower than it was, or unaligned."""
        access, name = instruction.access, instruction.name
        if self.sp not in map(place, instruction.results):
            return bool(access and place(access.base) == self.sp and (access.step < 0 or access.step % 4))
        if instruction.immediate is None or access:
            return True
        if name == "add" and instruction.sources == instruction.results:
            return instruction.immediate < 0 or instruction.immediate % 4 != 0
        return name != "mov"  # RISC-V's start-up code loads it in two steps, and the first leaves no valid pointer


def place(register: int) -> int:
    """Where a register lies in the register file. The decoders number RISC-V's from 128, apart from Arm's."""
    return register % 128
