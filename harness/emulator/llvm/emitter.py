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
from harness.emulator.llvm.frame import FLAGS, Frame, VariableKey
from harness.emulator.llvm.guards import Guards, Proofs
from harness.emulator.llvm.ir import Value
from harness.emulator.machine import Runner
from harness.isa.instruction import PC, Access, Instruction, RegisterOperand
from harness.isa.instruction_set import place
from harness.timing import cortex_m3, terms
from harness.timing.model import OperandCost
from harness.timing.prices import InstructionTerms

Meaning = Callable[["Emitter", Instruction], None]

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
    """What one instruction does with the variables."""

    reads: set[VariableKey] = field(default_factory=set)
    overwrites: set[VariableKey] = field(default_factory=set)
    exit_label: str | None = None
    flags: dict[VariableKey, Value] = field(default_factory=dict)  # the lazy ones, as they are before it


class GuardedMemory(NamedTuple):
    """Guest memory that has been guarded: a host pointer to it, or the bytes if they are constant."""

    pointer: str
    data: bytes | None = None


class Emitter:
    def __init__(self, frame: Frame, block: KnownBlock, meaning: Meaning, proofs: Proofs | None = None) -> None:
        self.frame = frame
        self.code = frame.code
        self.ending: Ending | None = Ending(False, 0)  # None if the block never reaches its end
        self.dead_at_start: set[VariableKey] = set()  # the block overwrites these before it reads them
        self.compared: tuple[Value, Value] | None = None  # the flags are those of the first less the second
        self.guards = Guards(frame, self.leave_if, proofs)
        self._block = block
        self._meaning = meaning
        self._values: dict[VariableKey, Value] = {}
        self._first_values: dict[VariableKey, Value] = {}
        self._flags: dict[VariableKey, Value] = {}
        self._uses: list[_Use] = []
        self._start_instruction(block.instructions[0])

    def _start_instruction(self, instruction: Instruction) -> None:
        self.instruction = instruction
        self._predicate: Value | None = None
        self._writes: dict[VariableKey, Value] = {}
        self._effects: list[Callable[[], None]] = []
        self._comparison: tuple[Value, Value] | None = None
        self._ending: Ending | None = None

    def emit(self) -> None:
        for instruction, instruction_terms in zip(self._block.instructions, self._block.terms, strict=True):
            self._uses.append(_Use(flags=dict(self._flags)))
            self._start_instruction(instruction)
            try:
                self._emit_instruction(instruction_terms)
            except Declined:
                self._uses[-1].overwrites.clear()
                self.code.jump(self._exit_label())
                self.ending = None
                break

    def emit_exits(self, before_leaving: Callable[[], None] = lambda: None) -> None:
        """Emit the ways out to the reference engine. A variable that will be overwritten need not be handed over."""
        dead = self.dead_at_start
        for number, use in reversed(list(enumerate(self._uses))):
            dead = (dead | use.overwrites) - use.reads - {self.frame.isa.link}  # a backtrace needs that one
            if use.exit_label:
                self.code.start(use.exit_label)
                self._hand_flags_over({flag: value for flag, value in use.flags.items() if flag not in dead})
                before_leaving()
                self.frame.leave(self._block, number, self._block.instructions[number].address, False, dead)
        self.dead_at_start = dead

    def emit_flags(self) -> None:
        """On each way on from the block's end."""
        self._hand_flags_over(self._flags)

    def at_start(self, variable: VariableKey) -> Value:
        """A variable as the block found it. The block must have read it."""
        return self._first_values[variable]

    def stride_of(self, value: Value) -> int | None:
        """By how much a value changes from one run of the block to the next, if that is fixed."""
        stride = 0
        for name, factor in value.terms:
            variable = next((variable for variable, first in self._first_values.items() if first.name == name), None)
            if variable is None or self._values[variable].terms != {(name, 1)}:
                return None
            stride += factor * self._values[variable].offset
        return (stride + 2**31) % 2**32 - 2**31

    def __getitem__(self, key: RegisterOperand | VariableKey) -> Value:
        """A register, by its number from the decoder or as an operand, or a flag by its name."""
        variable = _variable(key)
        self._uses[-1].reads.add(variable)
        if variable not in self._values:
            self._values[variable] = self._first_values[variable] = self.frame.get(variable)
        return self._values[variable]

    def __setitem__(self, key: RegisterOperand | VariableKey, value: Value | int) -> None:
        variable = _variable(key)
        if not isinstance(value, Value):
            value = self.code.constant(value, "i1" if variable in FLAGS else "i32")
        if variable != "Q" or self.frame.shows_flags:
            self._writes[variable] = value

    def note_comparison(self, first: Value, second: Value) -> None:
        self._comparison = first, second

    def only_if(self, condition: Value) -> None:
        """Make all that the instruction does depend on a condition. It must be the first thing that it says."""
        self._predicate = condition

    def leave_if(self, condition: Value) -> None:
        """Have the reference engine run the instruction if the condition holds."""
        self.code.rarely(condition if self._predicate is None else condition & self._predicate, self._exit_label())

    def branch(self, target: Value | int, condition: Value | None = None) -> None:
        taken = self._predicate if condition is None else condition
        self._ending = Ending(True if taken is None else taken, target)

    def reach(self) -> GuardedMemory:
        """Guard the instruction's access to memory, and write its base register back."""
        instruction = self.instruction
        access = instruction.access or instruction.table
        assert access is not None
        address = self._address(access)
        if access.step:
            self[access.base] = self[access.base] + access.step
        frame, memory, site = self.frame, self.frame.memory, instruction.address
        on_stack = place(access.base) == frame.isa.sp and access.index is None
        mask = steps.alignments(frame.core, instruction)[bool(frame.mode & meter.TRAPS_UNALIGNED)]
        if mask and not (on_stack and not access.offset & mask):
            self.guards.check_alignment(site, address, mask, self._predicate)
        its_terms = self._block.terms[len(self._uses) - 1]
        if its_terms.unaligned and not mask:
            self._charge_if_unaligned(address, access.nbytes, its_terms.unaligned)
        if its_terms.reaches_ram:
            self._effects.append(lambda: frame.reach_ram(site, address, access, self._predicate))
        if its_terms.reads_flash and not on_stack:
            self._effects.append(lambda: frame.read_flash(site, address, access.nbytes, self._reads_flash(address)))
        is_constant = not address.terms and access.loads and memory.in_flash(address.offset)
        if is_constant and memory.holds(address.offset, access.nbytes):
            return GuardedMemory("", memory.read(address.offset, access.nbytes))
        return GuardedMemory(self.guards.pointer(site, address, access.nbytes, not access.loads, self._predicate))

    def load(self, at: GuardedMemory, kind: str, offset: int = 0) -> Value:
        if at.data is None:
            return self.code.load(kind, self.code.at(at.pointer, offset), aligned=False)
        width = {"float": 32, "double": 64}.get(kind) or int(kind[1:])
        number = int.from_bytes(at.data[offset : offset + width // 8], "little")
        return self.code.constant(number, f"i{width}").convert("bitcast", kind)

    def store(self, at: GuardedMemory, value: Value, offset: int = 0) -> None:
        self._effects.append(lambda: self.code.store(value, self.code.at(at.pointer, offset), aligned=False))

    def _emit_instruction(self, its_terms: InstructionTerms) -> None:
        frame, instruction = self.frame, self.instruction
        if steps.runner_of(instruction) not in (Runner.UNICORN, Runner.NOBODY):
            raise Declined
        self._meaning(self, instruction)
        if frame.isa.lowers_stack(instruction):
            self._check_stack(self._writes[frame.isa.sp])

        cycles: Value | int = its_terms.if_executed
        if its_terms.by_operands:
            cycles = self._by_operands(its_terms.by_operands) + cycles
        for effect in self._effects:
            effect()
        if isinstance(cycles, Value) or cycles:
            cycles = cycles if isinstance(cycles, Value) else self.code.constant(cycles, "i64")
            frame.charge(cycles if self._predicate is None else self._predicate.choose(cycles, 0), instruction.address)
        self._commit()

    def _reads_flash(self, address: Value) -> Value:
        in_flash = self.guards.in_flash(self.instruction.address, address)
        return in_flash if self._predicate is None else in_flash & self._predicate

    def _by_operands(self, rule: OperandCost) -> Value:
        first, second = map(self._operand, self.instruction.sources[:2])
        if rule in (OperandCost.UDIV, OperandCost.SDIV):  # the commonest rule is worth building in
            whole: Value = cortex_m3.divide_cycles(rule is OperandCost.SDIV, first, second)
            return (whole - 1).zero_extend(64)
        arguments = self.code.constant(rule, "i64"), first.zero_extend(64), second.zero_extend(64)
        return self.frame.call(terms.by_operands, *arguments, is_pure=True)

    def _operand(self, register: int) -> Value:
        return self.code.constant(0) if register and not place(register) else self[register]  # RISC-V's x0

    def _commit(self) -> None:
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
        address = self.code.constant(instruction.end) if access.base == PC else self._operand(access.base)
        if access.index is not None:
            address = address + (self[access.index] << access.shift)
        return address + access.offset

    def _check_stack(self, pointer: Value) -> None:
        frame = self.frame
        old = self[frame.isa.sp]
        self.leave_if(pointer.compare("ult", frame.stack_floor))
        if pointer.terms != old.terms or (pointer.offset - old.offset) % 4:
            self.leave_if(pointer & 3 != 0)
        reached = pointer if self._predicate is None else self._predicate.choose(pointer, -1)
        self._effects.append(lambda: frame.set("lowest_sp", frame.get("lowest_sp").intrinsic("umin", reached)))

    def _charge_if_unaligned(self, address: Value, nbytes: int, table: int) -> None:
        """Most accesses never are. For those, a guard that loops can hoist leaves the term to the reference engine."""
        site = self.instruction.address
        if not self._block.steps[len(self._uses) - 1].was_unaligned:
            self.guards.check_alignment(site, address, nbytes - 1, self._predicate)
            return
        cycles = self.code.constant(table) >> ((address & 3) << 2) & 15
        cycles = cycles if self._predicate is None else self._predicate.choose(cycles, 0)
        self._effects.append(lambda: self.frame.wait(cycles.zero_extend(64), site))

    def _hand_flags_over(self, flags: Mapping[VariableKey, Value]) -> None:
        for flag, value in flags.items():
            self.frame.set(flag, self.code.again(value))


def _variable(key: RegisterOperand | VariableKey) -> VariableKey:
    number = key.number if isinstance(key, RegisterOperand) else key
    if number == PC:  # the instructions that may name it see to it themselves
        raise Declined
    return number if isinstance(number, str) or r.APSR <= number < r.COUNT else place(number)
