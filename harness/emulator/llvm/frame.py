"""The frame of a unit's function: its arguments, the variables that stand for the machine, and its one way out.

    int64 unit(machine, registers, tables, counts, hints, entry, budget)

A unit starts at the block that `entry` numbers, runs for about `budget` cycles at most, and returns the number of an
`ExitPoint`. `tables` are the page tables, and `counts` has a counter for each of the unit's edges. In `hints`, the unit
keeps what it has looked up, so that it need not look again.

A variable is a register, a flag or a field of the meter. It is loaded as the unit starts, and stored back as it ends.
In between it is an `alloca`, which LLVM keeps in a host register, or drops where nothing reads it.
"""

from collections.abc import Collection
from typing import NamedTuple

from harness.emulator import meter, pages, profile_table
from harness.emulator import registers as r
from harness.emulator.code import KnownBlock
from harness.emulator.llvm.ir import FunctionBody, Value
from harness.emulator.machine import Bus, Machine, Meter, Position
from harness.emulator.memory import Memory
from harness.isa.cores import Core
from harness.isa.instruction import S0
from harness.native import Hook, offset_of

FUNCTION_NAME = "unit"
_ARGUMENTS = (
    "ptr noalias %machine, ptr noalias %registers, ptr noalias readonly %tables, ptr noalias %counts,"
    " ptr noalias %hints, i64 %entry, i64 %budget"
)

VariableKey = int | str  # a place in the register file, or a key of `FLAGS` or of `_METERED`

# The register that holds each flag, and the flag's bit.
FLAGS = {
    **{name: (r.APSR, 31 - number) for number, name in enumerate("NZCVQ")},
    **{f"GE{number}": (r.APSR, 16 + number) for number in range(4)},
    **{f"FPSCR_{name}": (r.FPSCR, 31 - number) for number, name in enumerate("NZCV")},
    "FPCA": (r.CONTROL, 2),
}
# The fields of the meter that are variables, and the types that hold them.
_METERED = {"lowest_sp": "i32", "predicted": "i32", "level": "i32", "fetch_base": "i64"}

SCRATCH = "%scratch"  # a pointer to host memory that takes the accesses of instructions which IT skips
_SCRATCH_BYTES = 128  # the most that one instruction moves
_HINT_BYTES = 16


class ExitPoint(NamedTuple):
    """Where the firmware is after a unit has returned."""

    block: int  # the address of the block that was entered last
    step: int | None  # the number of that block's next instruction; None if the block has ended
    pc: int  # -1 after a branch through a register, for which the unit stores it
    taken: bool  # the block has ended in a branch that was taken


class VisibleFlags(NamedTuple):
    """Which sticky flags the firmware has an instruction to read. A unit does not keep the others up to date."""

    saturation: bool  # Q, in APSR
    float_exceptions: bool  # FPSCR's record of them


class Frame:
    """One unit's function while it is being written. `code` takes its body, and `function` returns the whole.

    The unit is valid in one `mode`: the state of the core that it takes for constant, as meter.py defines it.
    """

    def __init__(self, core: Core, memory: Memory, mode: int, visible: VisibleFlags) -> None:
        self.core = core
        self.isa = memory.layout.isa
        self.memory = memory
        self.mode = mode
        self.visible = visible
        self.code = FunctionBody()
        self.exits: list[ExitPoint] = []
        self.hint_count = 0
        # These two are sets that keep their order.
        self._used: dict[VariableKey, None] = {}
        self._written: dict[VariableKey, None] = {}
        # These three are loaded once, at the function's start.
        floor = self.meter_field(Meter.stack_floor).bits(0, 32)
        self.stack_floor = floor.intrinsic("umax", self.code.load("i32", self._register_pointer(r.SP_LIMIT)))
        self.memo = self.meter_field(Meter.wait_states)  # the host address of the `fetch_memo.Memo`
        self._first_cycles = self.meter_field(Meter.cycles)

    def get(self, variable: VariableKey) -> Value:
        self._used[variable] = None
        return self.code.load(_kind(variable), _alloca(variable))

    def set(self, variable: VariableKey, value: Value) -> None:
        self._used[variable] = None
        self._written[variable] = None
        self.code.store(value, _alloca(variable))

    def meter_field(self, field: object) -> Value:
        """Load a field of the machine's meter, which is given as an attribute of the class `Meter`."""
        return self.code.load("i64", self._field_pointer(Machine.meter, field))

    def balance(self) -> Value:
        """Return the one number that meters the unit.

        It starts as the budget. Cycles are taken off its low half, and instructions off its high half.
        """
        return self.code.load("i64", "%balance")

    def pay(self, cycles: Value | int, instructions: int = 0) -> None:
        self.code.store(self.balance() - (cycles + (instructions << 32)), "%balance")

    def charge(self, cycles: Value, site: int) -> None:
        """Pay what the terms of the instruction at the address `site` have come to, and tell an open profile."""
        self.pay(cycles)
        if self.mode & meter.PROFILING:
            self._tell_profiler(self.code.constant(~site, "i64"))

    def cycles_left(self) -> Value:
        """Return the cycles that remain of the budget, as a signed integer."""
        return self.balance().bits(0, 32)

    def cycles(self) -> Value:
        """Return what the meter's count of cycles would be at this point."""
        return self._first_cycles + self._spent().bits(0, 32).zero_extend(64)

    def count_edge(self, slot: int, times: Value | int = 1) -> None:
        counter = self.code.at("%counts", 8 * slot)
        self.code.store(self.code.load("i64", counter) + times, counter)

    def count_execution(self, counter: int, times: Value) -> None:
        """Do the work of `meter.count_execution`. `times` is 0 where IT skips the instruction."""
        pointer = (self.meter_field(Meter.executions) + counter).as_pointer()
        self.code.store(self.code.load("i64", pointer) + times, pointer)

    def profile_edge(self, slot: int) -> None:
        """Tell an open profile that the unit's edge in this slot has been paid for."""
        if self.mode & meter.PROFILING:
            first_slot = (self.code.address_of("%counts") - self.meter_field(Meter.counts)) >> 3
            self._tell_profiler(first_slot + slot)

    def call(self, hook: Hook, *arguments: Value, is_pure: bool = False) -> Value:
        attributes = "nounwind willreturn memory(none)" if is_pure else "nounwind"
        return self.code.call("i64", hook.name, *arguments, attributes=attributes)

    def new_hint(self) -> str:
        """Return a pointer to 16 bytes that last from call to call of the unit, unless they are cleared in between."""
        self.hint_count += 1
        return self.code.at("%hints", _HINT_BYTES * (self.hint_count - 1))

    def window(self, address: Value, writes: bool) -> tuple[Value, Value]:
        """Return the start and the size of the range in which an address's page allows reads, or writes."""
        starts = pages.WRITE_STARTS if writes else pages.READ_STARTS
        sizes = pages.WRITE_SIZES if writes else pages.READ_SIZES
        start = self._page_entry(starts, "i32", address)
        size = self._page_entry(sizes, "i32", address)
        if not self.mode & meter.AVOIDS_DMA:
            return start, size
        # Write windows are cut too, as the guard of a group of stores also vouches for loads between them.
        bars = (self.code.load("i64", self._field_pointer(Machine.bus, field)) for field in (Bus.bars, Bus.bar_count))
        window = (value.zero_extend(64) for value in (address, start, size))
        cut = self.call(meter.cut_window, *bars, *window, is_pure=True)
        return cut.bits(32, 32), cut.bits(0, 32)

    def distance(self, address: Value) -> Value:
        """Return what must be added to a guest address to give the host's."""
        return self._page_entry(pages.DISTANCES, "i64", address)

    def in_flash(self, address: Value) -> Value:
        if address.is_constant:
            return self.code.constant(self.memory.in_flash(address.offset), "i1")
        return self._page_entry(pages.KINDS, "i8", address) == pages.PageKind.FLASH.value

    def leave(
        self, block: KnownBlock, step: int | None, pc: Value | int, taken: bool, dead: Collection[VariableKey] = ()
    ) -> None:
        """Return from the unit at a new `ExitPoint`. The `dead` variables may be handed over with any value."""
        code = self.code
        for variable in sorted(dead, key=str):
            code.store(Value(code, "undef", _kind(variable)), _alloca(variable))
        if isinstance(pc, Value):
            code.store(pc.zero_extend(64), self._field_pointer(Machine.position, Position.pc))
            pc = -1
        code.store(code.constant(len(self.exits), "i64"), "%exit_number")
        code.jump("%exit")
        self.exits.append(ExitPoint(block.address, step, pc, taken))

    def function(self) -> str:
        """Return the text of the whole function. All of its body must have been emitted."""
        code = self.code
        self._emit_exit()
        body = code.lines
        code.lines = []
        self._emit_start()
        code.lines += body
        return f"define i64 @{FUNCTION_NAME}({_ARGUMENTS}) nounwind {{\n{code.text()}\n}}"

    def _emit_start(self) -> None:
        code = self.code
        code.start("%start")
        code.lines += [f"{_alloca(variable)} = alloca {_kind(variable)}" for variable in self._used]
        code.lines += [
            "%balance = alloca i64",
            "%exit_number = alloca i64",
            "%laps = alloca i32",  # see laps.py
            f"{SCRATCH} = alloca [{_SCRATCH_BYTES} x i8]",
            "store i64 %budget, ptr %balance",
        ]
        for variable in self._used:
            code.store(self._load_variable(variable), _alloca(variable))

    def _emit_exit(self) -> None:
        code = self.code
        code.start("%exit")
        for variable in self._written:
            self._store_variable(variable)
        instructions = self.meter_field(Meter.instructions) + (self._spent() >> 32)
        code.store(self.cycles(), self._field_pointer(Machine.meter, Meter.cycles))
        code.store(instructions, self._field_pointer(Machine.meter, Meter.instructions))
        code.give_back(code.load("i64", "%exit_number"))

    def _load_variable(self, variable: VariableKey) -> Value:
        """Load a variable from the machine."""
        if isinstance(variable, int):
            return self.code.load(_kind(variable), self._register_pointer(variable))
        if variable in _METERED:
            return self.meter_field(getattr(Meter, variable)).convert("trunc", _kind(variable))
        place, bit = FLAGS[variable]
        return self.code.load("i32", self._register_pointer(place)).bits(bit, 1)

    def _store_variable(self, variable: VariableKey) -> None:
        """Store a variable back into the machine."""
        code = self.code
        value = self.get(variable)
        if isinstance(variable, int):
            code.store(value, self._register_pointer(variable))
        elif variable in _METERED:
            code.store(value.zero_extend(64), self._field_pointer(Machine.meter, getattr(Meter, variable)))
        else:
            place, bit = FLAGS[variable]
            word = self._register_pointer(place)
            code.store((code.load("i32", word) & ~(1 << bit)) | (value.zero_extend(32) << bit), word)

    def _spent(self) -> Value:
        return Value(self.code, "%budget", "i64") - self.balance()

    def _tell_profiler(self, event: Value) -> None:
        self.call(profile_table.note, self.meter_field(Meter.profile), event, self.cycles())

    def _page_entry(self, table: int, kind: str, address: Value) -> Value:
        page = (address >> pages.PAGE_BITS).zero_extend(64)
        pointer = self.code.emit("ptr", f"getelementptr {kind}, ptr {self.code.at('%tables', table)}, {page}")
        return self.code.emit(kind, f"load {kind}, ptr {pointer.name}")  # no table changes while a unit runs

    def _register_pointer(self, place: int) -> str:
        return self.code.at("%registers", 4 * place)

    def _field_pointer(self, record: object, field: object) -> str:
        return self.code.at("%machine", offset_of(record) + offset_of(field))


def _alloca(variable: VariableKey) -> str:
    return f"%r{variable}"


def _kind(variable: VariableKey) -> str:
    if isinstance(variable, str):
        return _METERED.get(variable, "i1")
    return "float" if S0 <= variable < r.APSR else "i32"
