"""What the emulator needs to know of an instruction set that it runs, and the definition of a basic block."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from harness.isa.cores import Core
from harness.isa.instruction import X0, Block, Instruction
from harness.isa.traits import Traits

CodeReader = Callable[[int, int], bytes]  # takes an address and a count, and returns up to so many bytes of code

_LONGEST_BLOCK = 512  # instructions; it bounds the work of pricing and translating one


@dataclass(frozen=True, eq=False)
class InstructionSet:
    """An instruction set's decoder, registers and conventions. A register is given by its `place` or by its name."""

    name: str
    traits: Traits
    decode: Callable[[CodeReader, int], Iterator[Instruction]]  # from an address on, up to the first unknown encoding
    refusal: Callable[[Core, Instruction], str | None]  # why that core would fault on the instruction, if it would
    ending: frozenset[str]  # the instructions that end a block although they are no branches
    unknown: str  # the architecture's word for an instruction that does not exist
    no_operation: bytes  # a 16-bit instruction that does nothing
    wait_bytes: int  # the size of the instruction that waits for an interrupt
    start_pointers: Mapping[str, str]  # registers that start-up code points at a symbol, with that symbol
    registers: Mapping[str, int]  # the place of each, by its name
    core_registers: int  # how many there are; DWARF numbers them in the same way
    sp: int
    link: int  # the register that holds the return address
    arguments: tuple[int, int]  # the registers of the first two
    callee_saved: tuple[str, ...]
    scratch: tuple[str, ...]  # no function may expect anything in these registers, unless it is an argument
    stack_alignment: int  # in bytes, at a call
    devices: tuple[tuple[int, int], ...]  # the start and size of each range of addresses where chips have peripherals
    own_devices: range  # the addresses among those that belong to the core itself

    @property
    def code_bit(self) -> int:
        """The bit that is set in a pointer to code."""
        return self.traits.code_bit

    def block_at(self, read: CodeReader, address: int) -> tuple[Block, bool]:
        """Return the basic block that starts at an address, and whether it is whole and not cut by an unknown encoding.

        A block runs up to the first branch or `ending` instruction, and never ends inside an IT block. Blocks overlap
        where a branch leads into the middle of one. Nothing here depends on where the code lies.
        """
        block: list[Instruction] = []
        must_end = False  # as soon as it is outside an IT block
        for instruction in self.decode(read, address):
            if must_end and not instruction.in_it:
                return tuple(block), True
            block.append(instruction)
            must_end = must_end or instruction.name in self.ending or len(block) >= _LONGEST_BLOCK
            if instruction.is_branch or (must_end and not instruction.in_it and instruction.name != "it"):
                return tuple(block), True
        return tuple(block), must_end

    def lowers_stack(self, instruction: Instruction) -> bool:
        """Return whether the instruction may leave the stack pointer lower than it was, or unaligned."""
        access = instruction.access
        if self.sp not in map(place, instruction.results):
            return bool(access and place(access.base) == self.sp and (access.step < 0 or access.step % 4))
        if instruction.immediate is None or access:
            return True
        if instruction.name == "add" and instruction.sources == instruction.results:
            return instruction.immediate < 0 or instruction.immediate % 4 != 0
        # RISC-V's start-up code loads the stack pointer in two steps, and the first leaves no valid pointer.
        return instruction.name != "mov"


def place(register: int) -> int:
    """Return the index in the emulator's register file of a register that a decoder has numbered."""
    return register % X0
