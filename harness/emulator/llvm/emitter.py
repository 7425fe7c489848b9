"""Emit the instructions of a basic block, with their guards and their terms.

The modules that give instructions their meaning see the core through an Emitter. All that an instruction writes is held
back until its end. So it can first leave for the reference engine, which then runs it as if nothing had happened.
Faults, peripherals and every other rare case are handled in that way, and so are written only once.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.emulator import meter, steps
from harness.emulator import registers as r
from harness.emulator.code import KnownBlock
from harness.emulator.llvm import waits
from harness.emulator.llvm.frame import FLAGS, Frame, VariableKey
from harness.emulator.llvm.guards import Guards, Proofs
from harness.emulator.llvm.ir import Value, signed_word, width_of
from harness.emulator.machine import Runner
from harness.isa.instruction import PC, X0, Access, Instruction, RegisterOperand
from harness.isa.instruction_set import place
from harness.timing import cortex_m3, terms
from harness.timing.model import OperandCost

Meaning = Callable[["Emitter", Instruction], None]  # emits what an instruction does, or raises Declined

# Most instructions set these flags and few read them. So they are worked out only on the ways out of a block.
_LAZY = {*"NZCV", *(f"FPSCR_{flag}" for flag in "NZCV")}


class Declined(Exception):
    """The translator has no code for this instruction, so the reference engine runs it."""


class Ending(NamedTuple):
    """How a block ends: by branching to `target` if `taken`, and otherwise by running on."""

    taken: Value | bool
    target: Value | int


@dataclass
class _Use:
    """What one instruction does with the variables, and its way out to the reference engine."""

    reads: set[VariableKey] = field(default_factory=set)
    overwrites: set[VariableKey] = field(default_factory=set)
    exit_label: str | None = None  # None if it never leaves
    flags: dict[VariableKey, Value] = field(default_factory=dict)  # the lazy flags, as they are before it


class GuardedMemory(NamedTuple):
    """Guest memory that has been guarded: a host pointer to it, or the bytes if they are constant."""

    pointer: str
    data: bytes | None = None


class Emitter:
    """Emits one block. To the meaning of an instruction it is the core: `cpu[d] = cpu[n] + cpu[m]` is an addition."""

    def __init__(self, frame: Frame, block: KnownBlock, meaning: Meaning, proofs: Proofs | None = None) -> None:
        self.frame = frame
        self.code = frame.code
        self.ending: Ending | None = Ending(False, 0)  # None if the block never reaches its end
        self.dead_at_start: set[VariableKey] = set()  # the block overwrites these before it reads them
        self.compared: tuple[Value, Value] | None = None  # if given, the flags are those of the first less the second
        self.guards = Guards(frame, self.leave_if, proofs)
        self._block = block
        self._meaning = meaning
        self._values: dict[VariableKey, Value] = {}  # of the variables that have been read or written so far
        self._first_values: dict[VariableKey, Value] = {}  # of those that were read before they were written
        self._flags: dict[VariableKey, Value] = {}  # the lazy flags that have been written
        self._uses: list[_Use] = []  # one for each instruction so far
        self._start_instruction(0)

    def _start_instruction(self, number: int) -> None:
        self.instruction = self._block.instructions[number]
        self._terms = self._block.terms[number]
        self._step = self._block.steps[number]
        self._predicate: Value | None = None  # the instruction's condition, if it has one
        # The rest is held back until the instruction can no longer leave.
        self._writes: dict[VariableKey, Value] = {}
        self._effects: list[Callable[[], None]] = []  # each emits a store, or a change of the meter
        self._comparison: tuple[Value, Value] | None = None
        self._ending: Ending | None = None

    def emit(self) -> None:
        """Emit the block's instructions, up to the first that is declined, and set `ending`."""
        for number in range(len(self._block.instructions)):
            self._uses.append(_Use(flags=dict(self._flags)))
            self._start_instruction(number)
            try:
                self._emit_instruction()
            except Declined:
                self._uses[-1].overwrites.clear()
                self.code.jump(self._exit_label())
                self.ending = None
                break

    def emit_exits(self, before_leaving: Callable[[], None] = lambda: None) -> None:
        """Emit the ways out to the reference engine. A variable that will be overwritten need not be handed over."""
        dead = self.dead_at_start
        for number, use in reversed(list(enumerate(self._uses))):
            dead = (dead | use.overwrites) - use.reads - {self.frame.isa.link}  # a backtrace needs the link
            if use.exit_label:
                self.code.start(use.exit_label)
                self._hand_flags_over({flag: value for flag, value in use.flags.items() if flag not in dead})
                before_leaving()
                self.frame.leave(self._block, number, self._block.instructions[number].address, False, dead)
        self.dead_at_start = dead

    def emit_flags(self) -> None:
        """Work out the lazy flags. Each way on from the block's end must do so."""
        self._hand_flags_over(self._flags)

    def at_start(self, variable: VariableKey) -> Value:
        """Return a variable as the block found it. The block must have read it."""
        return self._first_values[variable]

    def stride_of(self, value: Value) -> int | None:
        """Return by how much a value changes from one run of the block to the next, or None if that is not fixed."""
        stride = 0
        for name, factor in value.terms:
            variable = next((variable for variable, first in self._first_values.items() if first.name == name), None)
            if variable is None or self._values[variable].terms != {(name, 1)}:
                return None
            stride += factor * self._values[variable].offset
        return signed_word(stride)

    def __getitem__(self, key: RegisterOperand | VariableKey) -> Value:
        """Return a register, by its number from the decoder or as an operand, or a flag by its name."""
        variable = _variable(key)
        self._uses[-1].reads.add(variable)
        if variable not in self._values:
            self._values[variable] = self._first_values[variable] = self.frame.get(variable)
        return self._values[variable]

    def __setitem__(self, key: RegisterOperand | VariableKey, value: Value | int) -> None:
        variable = _variable(key)
        if not isinstance(value, Value):
            value = self.code.constant(value, "i1" if variable in FLAGS else "i32")
        if variable != "Q" or self.frame.visible.saturation:
            self._writes[variable] = value

    def source(self, register: int) -> Value:
        """Return a register by its number from the decoder, where RISC-V's x0 reads as zero."""
        return self.code.constant(0) if register == X0 else self[register]

    def note_comparison(self, first: Value, second: Value) -> None:
        """Say that the flags which the instruction sets are those of `first` less `second`."""
        self._comparison = (first, second)

    def only_if(self, condition: Value) -> None:
        """Make all that the instruction does depend on a condition. Call this before anything else."""
        self._predicate = condition

    def leave_if(self, condition: Value) -> None:
        """Have the reference engine run the instruction if the condition holds."""
        self.code.rarely(self._and_executed(condition), self._exit_label())

    def branch(self, target: Value | int, condition: Value | None = None) -> None:
        """End the block with a branch, which is taken on `condition`, or else if the instruction executes."""
        taken = self._predicate if condition is None else condition
        self._ending = Ending(True if taken is None else taken, target)

    def reach(self) -> GuardedMemory:
        """Guard and price the instruction's access, write its base register back, and return the memory."""
        access = self.instruction.access or self.instruction.table
        assert access is not None
        address = self._address(access)
        if access.step:
            self[access.base] = self[access.base] + access.step
        on_stack = place(access.base) == self.frame.isa.sp and access.index is None
        self._check_alignment(access, address, on_stack)
        self._wait_for_memory(access, address, on_stack)

        memory = self.frame.memory
        is_constant = address.is_constant and access.loads and memory.in_flash(address.offset)
        if is_constant and memory.holds(address.offset, access.nbytes):
            return GuardedMemory("", memory.read(address.offset, access.nbytes))
        site = self.instruction.address
        return GuardedMemory(self.guards.pointer(site, address, access.nbytes, not access.loads, self._predicate))

    def load(self, memory: GuardedMemory, kind: str, offset: int = 0) -> Value:
        if memory.data is None:
            return self.code.load(kind, self.code.at(memory.pointer, offset), aligned=False)
        width = width_of(kind)
        number = int.from_bytes(memory.data[offset : offset + width // 8], "little")
        return self.code.constant(number, f"i{width}").convert("bitcast", kind)

    def store(self, memory: GuardedMemory, value: Value, offset: int = 0) -> None:
        self._effects.append(lambda: self.code.store(value, self.code.at(memory.pointer, offset), aligned=False))

    def _emit_instruction(self) -> None:
        frame = self.frame
        instruction = self.instruction
        if steps.runner_of(instruction) not in (Runner.UNICORN, Runner.NOBODY):
            raise Declined
        self._meaning(self, instruction)
        if frame.isa.lowers_stack(instruction):
            self._check_stack(self._writes[frame.isa.sp])

        cycles = self.code.constant(self._terms.if_executed, "i64")
        if self._terms.by_operands:
            cycles = self._by_operands(self._terms.by_operands) + cycles
        for effect in self._effects:
            effect()
        if self._terms.if_executed or self._terms.by_operands:
            frame.charge(self._if_executed(cycles, otherwise=0), instruction.address)
        if counter := self._step.counter:
            frame.count_execution(counter, self._if_executed(self.code.constant(1, "i64"), otherwise=0))
        self._commit()

    def _and_executed(self, condition: Value) -> Value:
        return condition if self._predicate is None else condition & self._predicate

    def _if_executed(self, value: Value, otherwise: int) -> Value:
        return value if self._predicate is None else self._predicate.choose(value, otherwise)

    def _by_operands(self, rule: OperandCost) -> Value:
        """Return the cycles that the instruction adds according to its operands."""
        first, second = map(self.source, self.instruction.sources[:2])
        if rule in (OperandCost.UDIV, OperandCost.SDIV):  # the commonest rule is worth building in
            whole: Value = cortex_m3.divide_cycles(rule is OperandCost.SDIV, first, second)
            return (whole - 1).zero_extend(64)
        arguments = (self.code.constant(rule, "i64"), first.zero_extend(64), second.zero_extend(64))
        return self.frame.call(terms.by_operands, *arguments, is_pure=True)

    def _commit(self) -> None:
        """Let the instruction's writes to variables take effect."""
        predicate = self._predicate
        if not self._writes.keys().isdisjoint("NZCV"):
            self.compared = self._comparison if predicate is None else None
        for variable, value in self._writes.items():
            if predicate is None:
                self._uses[-1].overwrites.add(variable)
            else:
                value = predicate.choose(value, self[variable])
            self._values[variable] = value
            if variable in _LAZY:
                self._flags[variable] = value
            else:
                self.frame.set(variable, value)
        self.ending = self._ending or self.ending

    def _exit_label(self) -> str:
        use = self._uses[-1]
        use.exit_label = use.exit_label or self.code.name()
        return use.exit_label

    def _address(self, access: Access) -> Value:
        instruction = self.instruction
        if instruction.literal_address is not None:
            return self.code.constant(instruction.literal_address)
        address = self.code.constant(instruction.end) if access.base == PC else self.source(access.base)
        if access.index is not None:
            address = address + (self[access.index] << access.shift)
        return address + access.offset

    def _check_stack(self, pointer: Value) -> None:
        """Leave if a new stack pointer is too low or unaligned, and otherwise note how deep it reaches."""
        frame = self.frame
        old = self[frame.isa.sp]
        self.leave_if(pointer.compare("ult", frame.stack_floor))
        if pointer.terms != old.terms or (pointer.offset - old.offset) % 4:
            self.leave_if(pointer & 3 != 0)
        reached = self._if_executed(pointer, otherwise=-1)
        self._effects.append(lambda: frame.set("lowest_sp", frame.get("lowest_sp").intrinsic("umin", reached)))

    def _check_alignment(self, access: Access, address: Value, on_stack: bool) -> None:
        """Leave if an unaligned address would fault, and otherwise see that its cycles are paid."""
        site = self.instruction.address
        always, if_trapped = steps.alignments(self.frame.core, self.instruction)
        mask = if_trapped if self.frame.mode & meter.TRAPS_UNALIGNED else always
        if mask:
            if not on_stack or access.offset & mask:  # the stack pointer itself is aligned
                self.guards.check_alignment(site, address, mask, self._predicate)
        elif self._terms.unaligned and self._step.was_unaligned:
            cycles = (self.code.constant(self._terms.unaligned) >> ((address & 3) << 2)) & 15
            cycles = self._if_executed(cycles, otherwise=0)
            self._effects.append(lambda: waits.stall(self.frame, cycles.zero_extend(64), site))
        elif self._terms.unaligned:
            # Most accesses are never unaligned. A guard, which loops can skip, leaves the term to the reference engine.
            self.guards.check_alignment(site, address, access.nbytes - 1, self._predicate)

    def _wait_for_memory(self, access: Access, address: Value, on_stack: bool) -> None:
        site = self.instruction.address

        def read_flash() -> None:
            in_flash = self._and_executed(self.guards.in_flash(site, address))
            waits.read_flash(self.frame, site, address, access.nbytes, in_flash)

        if self._terms.reaches_ram:
            self._effects.append(lambda: waits.reach_ram(self.frame, site, address, access, self._predicate))
        if self._terms.reads_flash and not on_stack:
            self._effects.append(read_flash)

    def _hand_flags_over(self, flags: Mapping[VariableKey, Value]) -> None:
        for flag, value in flags.items():
            self.frame.set(flag, self.code.again(value))


def _variable(key: RegisterOperand | VariableKey) -> VariableKey:
    number = key.number if isinstance(key, RegisterOperand) else key
    if number == PC:  # the meanings of the instructions that may name PC handle it themselves
        raise Declined
    return number if isinstance(number, str) or r.APSR <= number < r.COUNT else place(number)
