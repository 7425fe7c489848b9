"""The frame of a unit's function: its arguments, the variables that stand for registers, and its one way out.

    int64 unit(machine, registers, tables, counts, hints, entry, budget)

A unit starts at the block that `entry` numbers, and returns the number of an `ExitPoint`. Each register and flag is an
`alloca`, which LLVM keeps in a host register, or drops where nothing reads it.
"""

from collections.abc import Collection
from typing import NamedTuple

from harness.emulator import meter, pages, profiler
from harness.emulator import registers as r
from harness.emulator.code import KnownBlock
from harness.emulator.llvm.ir import FunctionBody, Value
from harness.emulator.machine import Machine, Meter, Position
from harness.emulator.memory import Memory
from harness.isa.cores import Core
from harness.isa.instruction import S0, Access
from harness.native import Hook
from harness.timing import fetch_memo, predictor

VariableKey = int | str  # a place in the register file, a flag, or one of `_METERED`

FLAGS = {
    **{name: (r.APSR, 31 - number) for number, name in enumerate("NZCVQ")},
    **{f"GE{number}": (r.APSR, 16 + number) for number in range(4)},
    **{f"FPSCR_{name}": (r.FPSCR, 31 - number) for number, name in enumerate("NZCV")},
    "FPCA": (r.CONTROL, 2),
}
_METERED = ("lowest_sp", "predicted", "level", "fetch_base")  # fields of the meter; all but the last fit 32 bits
HINT_BYTES = 16
_SCRATCH_BYTES = 128  # the most that one instruction moves


class ExitPoint(NamedTuple):
    """Where the firmware is after a unit has returned."""

    block: int  # the address of the one entered last
    step: int | None  # the number of its next instruction; None if it has ended
    pc: int  # -1 after a branch through a register, for which the unit stores it
    taken: bool


class Frame:
    def __init__(self, core: Core, memory: Memory, mode: int, shows_flags: bool, shows_float_flags: bool) -> None:
        self.core = core
        self.isa = memory.layout.isa
        self.memory = memory
        self.mode = mode
        self.shows_flags = shows_flags  # the firmware can read APSR, and so Q
        self.shows_float_flags = shows_float_flags  # the firmware can read FPSCR's record of float exceptions
        self.code = code = FunctionBody()
        self.exits: list[ExitPoint] = []
        self.hints = 0  # how many it uses
        self.scratch = "%scratch"
        self._used: dict[VariableKey, None] = {}
        self._written: dict[VariableKey, None] = {}
        floor = self._field(Machine.meter, Meter.stack_floor).bits(0, 32)
        self.stack_floor = floor.intrinsic("umax", code.load("i32", code.at("%registers", 4 * r.SP_LIMIT)))
        self._memo = self._field(Machine.meter, Meter.wait_states)
        self._first_cycles = self._field(Machine.meter, Meter.cycles)

    def get(self, variable: VariableKey) -> Value:
        self._used[variable] = None
        return self.code.load(_kind(variable), f"%r{variable}")

    def set(self, variable: VariableKey, value: Value) -> None:
        self._used[variable] = self._written[variable] = None
        self.code.store(value, f"%r{variable}")

    def pay(self, cycles: Value | int, instructions: int = 0) -> None:
        """One variable counts both down: cycles from the budget in its low half, and instructions in its high half."""
        self.code.store(self.code.load("i64", "%left") - (cycles + (instructions << 32)), "%left")

    def charge(self, cycles: Value, site: int) -> None:
        """Pay what the terms of the instruction at `site` have come to."""
        self.pay(cycles)
        self.note(self.code.constant(~site, "i64"))

    def left(self) -> Value:
        """The cycles that remain of the budget."""
        return self.code.load("i64", "%left").bits(0, 32)

    def cycles(self) -> Value:
        """What the meter's count would be now."""
        return self._first_cycles + self._spent().bits(0, 32).zero_extend(64)

    def count(self, slot: int, times: Value | int = 1) -> None:
        counter = self.code.at("%counts", 8 * slot)
        self.code.store(self.code.load("i64", counter) + times, counter)

    def note(self, what: Value) -> None:
        if self.mode & meter.PROFILING:
            self.call(profiler.note, self._field(Machine.meter, Meter.profile), what, self.cycles())

    def note_edge(self, slot: int) -> None:
        if self.mode & meter.PROFILING:
            counts = Value(self.code, "%counts", "ptr").convert("ptrtoint", "i64")
            self.note((counts - self._field(Machine.meter, Meter.counts) >> 3) + slot)

    def call(self, hook: Hook, *arguments: Value, is_pure: bool = False) -> Value:
        attributes = "nounwind willreturn memory(none)" if is_pure else "nounwind"
        return self.code.call("i64", hook.name, *arguments, attributes=attributes)

    def window(self, address: Value, writes: bool) -> tuple[Value, Value]:
        """The start and the size of the window of an address's page."""
        tables = (pages.WRITE_STARTS, pages.WRITE_SIZES) if writes else (pages.READ_STARTS, pages.READ_SIZES)
        return self._entry(tables[0], "i32", address), self._entry(tables[1], "i32", address)

    def distance(self, address: Value) -> Value:
        """From a guest address to the host's."""
        return self._entry(pages.DISTANCES, "i64", address)

    def new_hint(self) -> str:
        """A pointer to 16 bytes that last from call to call. They may be set to zero between calls."""
        self.hints += 1
        return self.code.at("%hints", HINT_BYTES * (self.hints - 1))

    def fetch(self, table: str) -> Value:
        """Wait for an edge's instructions, and say whether the state of fetching is as it was before."""
        code = self.code
        hint = self.new_hint()
        cycles = self.cycles()
        key = self.get("fetch_base") + cycles
        with code.aside(key != code.load("i64", hint), (1, 10)):
            pointers = (Value(code, name, "ptr").convert("ptrtoint", "i64") for name in (table, hint))
            self.call(fetch_memo.fetch, self._memo, next(pointers), key, next(pointers))
        answer = code.load("i64", code.at(hint, fetch_memo.Hint.answer.offset))  # type: ignore[attr-defined]
        waits, base = fetch_memo.advance(answer, cycles)
        self.pay(waits)
        self.set("fetch_base", base)
        return (key == code.load("i64", hint)) & ((key ^ answer) >> fetch_memo.STATE_SHIFT == 0)

    def guess(self, guess: predictor.Guess) -> Value:
        """Step a branch's predictor, and say whether its state is as it was before."""
        code = self.code
        pointer = (self._field(Machine.meter, Meter.guesses) + guess.slot).convert("inttoptr", "ptr").name
        before = code.load("i8", pointer).zero_extend(64)
        cycles, after = predictor.step(code.constant(guess.rule, "i64"), before)
        code.store(after.bits(0, 8), pointer)
        self.pay(cycles)
        return before == after  # type: ignore[no-any-return]

    def read_flash(self, site: int, address: Value, nbytes: int, in_flash: Value) -> None:
        """Wait for data, if it lies in flash."""
        code = self.code
        with code.aside(in_flash, (1, 1)), code.aside(self._leaves_last_line(address, nbytes), (1, 4)):
            waits = self.call(fetch_memo.read, self._memo, address.zero_extend(64), code.constant(nbytes, "i64"))
            self.wait(waits, site)

    def reach_ram(self, site: int, address: Value, access: Access, predicate: Value | None) -> None:
        """Wait for data, if it lies in a RAM with wait states."""
        code, regions = self.code, self.core.ram
        is_slow = code.constant(regions[0].wait_states > 0, "i1")
        for region in regions:
            if bool(region.wait_states) != bool(regions[0].wait_states):
                is_slow = is_slow ^ (address - region.start).compare("ult", region.size)
        may_wait = is_slow & ~self.in_flash(address) & self._leaves_last_line(address, access.nbytes)
        with code.aside(may_wait if predicate is None else may_wait & predicate, (1, 4)):
            arguments = code.constant(access.nbytes, "i64"), code.constant(not access.loads, "i64")
            self.wait(self.call(fetch_memo.reach_ram, self._memo, address.zero_extend(64), *arguments), site)

    def _leaves_last_line(self, address: Value, nbytes: int) -> Value:
        """False for an access within the line that the data cache used last, which neither waits nor changes it."""
        code, flash = self.code, self.core.flash
        if nbytes > flash.line_bytes or not (flash.data_cache_lines or flash.shared_cache):
            return code.constant(1, "i1")
        field = code.at(self._memo.convert("inttoptr", "ptr").name, fetch_memo.Memo.data_line.offset)  # type: ignore[attr-defined]
        return (address - code.load("i32", field) * flash.line_bytes).compare("ugt", flash.line_bytes - nbytes)

    def wait(self, cycles: Value, site: int) -> None:
        """Pay what the instruction at `site` waits for its data."""
        self.charge(cycles, site)
        if self.core.may_wait:
            self.stand_still(cycles)

    def stand_still(self, cycles: Value) -> None:
        """Leave cycles that have been paid out of the time that the state of fetching goes by."""
        self.set("fetch_base", self.get("fetch_base") - cycles)

    def in_flash(self, address: Value) -> Value:
        if not address.terms:
            return self.code.constant(self.memory.in_flash(address.offset), "i1")
        return self._entry(pages.KINDS, "i8", address) == pages.PageKind.FLASH.value

    def leave(
        self, block: KnownBlock, step: int | None, pc: Value | int, taken: bool, dead: Collection[VariableKey]
    ) -> None:
        """Return from the unit. Whatever is `dead` may be handed over with any value."""
        code = self.code
        for variable in sorted(dead, key=str):
            code.store(Value(code, "undef", _kind(variable)), f"%r{variable}")
        if isinstance(pc, Value):
            code.store(pc.zero_extend(64), self._field_pointer(Machine.position, Position.pc))
        code.store(code.constant(len(self.exits), "i64"), "%way")
        code.jump("%exit")
        self.exits.append(ExitPoint(block.address, step, -1 if isinstance(pc, Value) else pc, taken))

    def function(self, name: str) -> str:
        """The whole function, once all of its body has been emitted."""
        code = self.code
        self._emit_exit()
        body, code.lines = code.lines, []
        code.start("%start")
        code.lines += [f"%r{variable} = alloca {_kind(variable)}" for variable in self._used]
        code.lines += [
            "%left = alloca i64",
            "%way = alloca i64",
            "%laps = alloca i32",
            f"%scratch = alloca [{_SCRATCH_BYTES} x i8]",
        ]
        code.lines.append("store i64 %budget, ptr %left")
        for variable in self._used:
            code.store(self._load_variable(variable), f"%r{variable}")
        code.lines += body
        arguments = "ptr noalias %machine, ptr noalias %registers, ptr noalias readonly %tables, ptr noalias %counts"
        arguments += ", ptr noalias %hints"
        return f"define i64 @{name}({arguments}, i64 %entry, i64 %budget) nounwind {{\n{code.text()}\n}}"

    def _load_variable(self, variable: VariableKey) -> Value:
        code = self.code
        if isinstance(variable, int):
            return code.load(_kind(variable), code.at("%registers", 4 * variable))
        if variable in _METERED:
            return self._field(Machine.meter, getattr(Meter, variable)).convert("trunc", _kind(variable))
        place, bit = FLAGS[variable]
        return code.load("i32", code.at("%registers", 4 * place)).bits(bit, 1)

    def _emit_exit(self) -> None:
        code = self.code
        code.start("%exit")
        for variable in self._written:
            value = self.get(variable)
            if isinstance(variable, int):
                code.store(value, code.at("%registers", 4 * variable))
            elif variable in _METERED:
                code.store(value.zero_extend(64), self._field_pointer(Machine.meter, getattr(Meter, variable)))
            else:
                place, bit = FLAGS[variable]
                word = code.at("%registers", 4 * place)
                code.store(code.load("i32", word) & ~(1 << bit) | value.zero_extend(32) << bit, word)
        instructions = self._field(Machine.meter, Meter.instructions) + (self._spent() >> 32)
        code.store(self.cycles(), self._field_pointer(Machine.meter, Meter.cycles))
        code.store(instructions, self._field_pointer(Machine.meter, Meter.instructions))
        code.lines.append(f"ret {code.load('i64', '%way')}")

    def _spent(self) -> Value:
        return Value(self.code, "%budget", "i64") - self.code.load("i64", "%left")

    def _entry(self, table: int, kind: str, address: Value) -> Value:
        page = (address >> pages.PAGE_BITS).zero_extend(64)
        pointer = self.code.emit("ptr", f"getelementptr {kind}, ptr {self.code.at('%tables', table)}, {page}")
        return self.code.emit(kind, f"load {kind}, ptr {pointer.name}")  # no table changes while a unit runs

    def _field_pointer(self, record: object, field: object) -> str:
        return self.code.at("%machine", record.offset + field.offset)  # type: ignore[attr-defined]

    def _field(self, record: object, field: object) -> Value:
        return self.code.load("i64", self._field_pointer(record, field))


def _kind(variable: VariableKey) -> str:
    if isinstance(variable, str):
        return "i1" if variable in FLAGS else "i64" if variable == "fetch_base" else "i32"
    return "float" if S0 <= variable < r.APSR else "i32"
