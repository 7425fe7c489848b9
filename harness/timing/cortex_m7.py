"""The cycle model of Cortex-M7, which starts up to two instructions a cycle, in order, and predicts its branches.

Sources, by the tags used below:
jnk0le  Measurements on an STM32H743, in `pipeline cycle test/doc/cortex_m7.md` of jnk0le/random.
LLVM    Arm's own scheduling model, `llvm/lib/Target/ARM/ARMScheduleM7.td`, where jnk0le is silent.

The two instructions of a cycle are called the older and the younger. An instruction reads each operand in one of the
stages below, counted from the cycle in which it starts, and its result can be read from a later stage on.
"""

import enum
import re
from collections import defaultdict
from typing import NamedTuple

from harness.isa.instruction import S0, Access, Instruction
from harness.isa.thumb_groups import DSP, FLOAT_ACCUMULATE, SYSTEM, has_shifted_constant, split_addends
from harness.timing import predictor
from harness.timing.model import Cost, OperandCost, StraightCode, Timing

_EARLY = 0  # addresses, the first shifter and the first adder
_LATE = 1  # the main ALU, and the multiplier's inputs
_ADDEND = 2  # what a multiply accumulates into
_STORED = 3  # a store takes any result of its own cycle

# The flags of APSR and of FPSCR are tracked as two more registers.
_FLAGS = -1
_FLOAT_FLAGS = -2

# These four are in cycles.
_MISPREDICTED = 8  # jnk0le
_MISPREDICTED_EARLY = 6  # where the branch's outcome is known ahead
_FLAGS_KNOWN_AHEAD = 3  # how long before a branch its flags must be set for that
_UNALIGNED = 3  # jnk0le. A store pays it only once the store buffer is full, which is taken to be always.

_MULTIPLY = re.compile(r"mul|ml[as]|[su]m(ull|lal)|umaal|sm(ul|la|ua|us|ls|m).*")
_SHIFTS = {"lsl", "lsr", "asr", "ror"}
_REVERSALS = {"rev", "rev16", "revsh", "rbit"}
_SHIFTS_LAST_SOURCE = re.compile(r"[su]bfx|bf[ic]|pkh..|[su]xta.*|[su]sat(16)?|qd(add|sub)|rev.*|rbit")
_SATURATES = re.compile(r"u?q.*|[su]sat(16)?|usada?8")

# jnk0le: for how long a float instruction holds the whole pipeline. Double precision depends on the operands, and
# these are its cycles for normal numbers with different exponents. The square root's 30 is LLVM's.
_SINGLE_CYCLES = {"vdiv": 16, "vsqrt": 14}
_DOUBLE_CYCLES = {"vdiv": 30, "vsqrt": 30, "vmul": 5, "vnmul": 5, "vadd": 2, "vsub": 2}
_DOUBLE_ACCUMULATE_CYCLES = 7
_FLOAT_LATENCY = 3
_FUSED_LATENCY = 5  # of VFMA and its like
_CHAINED_LATENCY = 6  # of VMLA and its like


class _Unit(enum.Flag):
    """What two instructions of one cycle cannot both use."""

    NONE = 0
    SHIFTER = enum.auto()  # the one in the early stage
    DSP = enum.auto()
    MULTIPLIER = enum.auto()  # a store takes it too, as the two cannot pair
    BRANCH = enum.auto()
    FPU = enum.auto()
    FLOAT_OLDER = enum.auto()  # a float multiply-accumulate, which pairs with no float transfer
    BOTH_SLOTS = enum.auto()


class _Use(NamedTuple):
    """How an instruction goes through the pipeline."""

    reads: list[tuple[int, int]]  # each register, and the stage that needs it
    result_stage: int  # the first in which another instruction can read its result
    units: _Unit = _Unit.NONE
    cycles: int = 1  # before the next pair can start
    older_only: bool = False  # it cannot be the younger of a pair
    needs_loads_early: bool = False  # it cannot take a word that was loaded in the cycle before


class CortexM7(Timing):
    """The Cortex-M7, with its code and data in tightly coupled memory."""

    version = 1
    error = 0.09  # on the five DSP kernels of docs/cycles.md; a test that needs more must give its own margin
    guesses = True
    queue_bytes = 16  # assumed: two of its 64-bit fetches

    def costs(self, before: StraightCode, block: StraightCode, taken: bool) -> tuple[int, list[Cost]]:
        pipeline = _Pipeline()
        pipeline.run(before)
        if taken:  # a branch that was predicted right adds nothing, but its target starts a new pair
            pipeline.end_pair()
        return 0, pipeline.run(block)

    def operand_cost(self, instruction: Instruction) -> OperandCost | None:
        return {"udiv": OperandCost.M7_UDIV, "sdiv": OperandCost.M7_SDIV}.get(instruction.name)

    def unaligned_cycles(self, access: Access) -> tuple[int, int, int]:
        # Memory is a word wide in each bank, so only an access that reaches into the next word takes two transfers.
        return (_UNALIGNED, _UNALIGNED, _UNALIGNED) if access.nbytes == 4 else (0, 0, _UNALIGNED)

    def guess(self, before: StraightCode, block: StraightCode, taken: bool) -> predictor.GuessTerm | None:
        if not before or not before[-1].is_branch:
            return None
        branch = before[-1]
        if branch.target is None and taken:
            target = block[0].address if block else 0
            return predictor.by_target(branch, target, _MISPREDICTED if branch.access else _MISPREDICTED_EARLY)
        pipeline = _Pipeline()
        pipeline.run(before)
        has_its_flags = branch.condition is None or pipeline.flags_age() >= _FLAGS_KNOWN_AHEAD
        is_known_ahead = has_its_flags and not branch.name.startswith("cb")
        return predictor.by_direction(branch, taken, _MISPREDICTED_EARLY if is_known_ahead else _MISPREDICTED)


def divide_cycles(signed: bool, dividend: int, divisor: int) -> int:
    """Return all the cycles of a divide, given its two operands as unsigned words.

    They are assumed to be three, and one more for every two bits that the quotient can have.
    """
    if signed:
        dividend = min(dividend, 2**32 - dividend)
        divisor = min(divisor, 2**32 - divisor)
    cycles = 3
    while 0 < divisor <= dividend:
        divisor <<= 2
        cycles += 1
    return cycles


class _Pipeline:
    """Pairs instructions, and keeps track of when each register is ready. Times are cycles since the first started."""

    def __init__(self) -> None:
        self._now = 0  # the first cycle in which a new pair can start
        self._ready: dict[int, int] = defaultdict(lambda: -_FLAGS_KNOWN_AHEAD)  # when each register can be read
        self._loaded: set[int] = set()  # the registers whose last writer was a word load
        self._accumulated: set[int] = set()  # those whose last writer was a float multiply-accumulate
        self._adder_free = 0  # a float multiply-accumulate uses the FPU's adder some cycles after it starts
        self._older: tuple[Instruction, _Use] | None = None  # the last instruction, while a younger can join it

    def run(self, block: StraightCode) -> list[Cost]:
        """Execute the instructions, and return the cost of each."""
        return [self._issue(instruction) for instruction in block]

    def end_pair(self) -> None:
        self._older = None

    def flags_age(self) -> int:
        """Return how many cycles before the last instruction the flags were set."""
        set_at = self._ready[_FLAGS] - (_LATE + 1)
        return self._now - 1 - set_at

    def _issue(self, instruction: Instruction) -> Cost:
        use = _use_of(instruction)
        earliest = self._earliest(instruction, use)
        is_younger = earliest < self._now and self._pairs(instruction, use)
        start = self._now - 1 if is_younger else max(self._now, earliest)
        cost = Cost(start + use.cycles - self._now, wait=start - self._now)
        self._now = start + use.cycles
        is_alone = use.cycles > 1 or _Unit.BOTH_SLOTS in use.units
        self._older = None if is_younger or is_alone else (instruction, use)
        self._write(instruction, use, start, is_younger)
        return cost

    def _earliest(self, instruction: Instruction, use: _Use) -> int:
        """Return the first cycle in which the instruction's operands, and the FPU's adder, let it start."""
        cycles = [self._now - 1]
        for register, stage in use.reads:
            if use.needs_loads_early and register in self._loaded and stage == _LATE:
                stage = _EARLY
            elif instruction.is_float and stage == _ADDEND and register not in self._accumulated:
                stage = _EARLY  # only one multiply-accumulate hands its sum straight to the next
            cycles.append(self._ready[register] - stage)
        if instruction.name in ("vadd", "vsub") or (instruction.is_float and _Unit.BOTH_SLOTS in use.units):
            cycles.append(self._adder_free)
        return max(cycles)

    def _pairs(self, instruction: Instruction, use: _Use) -> bool:
        """Return whether the instruction can start as the younger, in the cycle of the last one."""
        if self._older is None or use.older_only or _Unit.BOTH_SLOTS in use.units:
            return False
        older, older_use = self._older
        is_transfer = instruction.is_float and _Unit.FPU not in use.units
        adder_is_busy = self._adder_free >= self._now
        if use.units & older_use.units or (is_transfer and adder_is_busy):
            return False
        if _Unit.FLOAT_OLDER in use.units and older.is_float and adder_is_busy:
            return False
        return not (older.access and instruction.access and _load_from_one_bank(older.access, instruction.access))

    def _write(self, instruction: Instruction, use: _Use, start: int, is_younger: bool) -> None:
        """Note when the results of an instruction that starts in cycle `start` can be read."""
        name = instruction.name
        access = instruction.access
        stage = use.result_stage
        may_run_early = name in _SHIFTS or (name in ("add", "sub", "mov", "adr") and not is_younger)
        if may_run_early and not use.units and all(self._ready[register] <= start for register, _ in use.reads):
            stage = _LATE
        last = start + use.cycles - 1
        if access and access.step:
            self._ready[access.base] = start + 1
            self._loaded.discard(access.base)
        self._ready.update(dict.fromkeys(instruction.results, last + stage))
        if access and access.words > 2:  # the first words of a list have come earlier
            for number, register in enumerate(instruction.results):
                self._ready[register] = start + number // 2 + stage
        self._loaded.difference_update(instruction.results)
        self._accumulated.difference_update(instruction.results)
        if access and access.nbytes >= 4:
            self._loaded.update(instruction.results)
        if name in FLOAT_ACCUMULATE:
            self._accumulated.update(instruction.results)
            self._adder_free = start + _FLOAT_LATENCY
        if instruction.sets_flags or name == "vmrs":
            self._ready[_FLAGS] = last + _LATE + 1
        elif name.startswith("vcmp"):
            self._ready[_FLOAT_FLAGS] = last + 1


def _load_from_one_bank(first: Access, second: Access) -> bool:
    """Return whether both are loads that may read the same bank.

    Even and odd words lie in two banks. Where the code does not show the banks, they are taken to be the same.
    """
    if not (first.loads and second.loads):
        return False
    if first.base != second.base or first.index is not None or second.index is not None:
        return True
    return (first.step + second.offset - first.offset) % 8 != 4


def _use_of(instruction: Instruction) -> _Use:
    if instruction.access:
        use = _transfer(instruction, instruction.access)
    elif instruction.is_float:
        use = _float(instruction)
    else:
        use = _integer(instruction)
    if instruction.is_branch:
        return use._replace(units=use.units | _Unit.BRANCH)
    if instruction.condition is not None:  # jnk0le: what IT skips takes as long as if it ran
        use.reads.append((_FLAGS, _LATE))
    return use


def _transfer(instruction: Instruction, access: Access) -> _Use:
    reads = [(register, _EARLY) for register in access.address_registers]
    reads += [(register, _ADDEND if instruction.is_float else _STORED) for register in instruction.sources]
    if instruction.is_float:
        stage = 1
    elif access.nbytes < 4:
        stage = 3
    else:
        stage = 2
    if access.words > 1 or instruction.is_branch or not (access.single or instruction.name in ("vldr", "vstr")):
        return _Use(reads, stage, _Unit.BOTH_SLOTS, cycles=(access.words + 1) // 2)
    return _Use(reads, stage, _Unit.NONE if access.loads else _Unit.MULTIPLIER)


def _integer(instruction: Instruction) -> _Use:
    name = instruction.name
    sources, addends = split_addends(instruction)
    reads = [(register, _LATE) for register in sources]
    if instruction.table:
        addressing = [(register, _EARLY) for register in instruction.table.address_registers]
        return _Use(addressing, _EARLY, _Unit.BOTH_SLOTS, cycles=2)
    if name in SYSTEM or name in ("udiv", "sdiv", "cps"):
        return _Use(reads, _LATE + 1, _Unit.BOTH_SLOTS, cycles=_MISPREDICTED if name == "isb" else 1)
    if _MULTIPLY.fullmatch(name):
        reads += [(register, _ADDEND) for register in addends]
        return _Use(reads, _ADDEND + 1, _Unit.MULTIPLIER, needs_loads_early=True)

    reads += [(register, _LATE) for register in addends]
    if name in ("adc", "sbc", "rrx"):
        reads.append((_FLAGS, _LATE))
    is_extension = name.startswith(("sxt", "uxt"))
    always_shifts = bool(_SHIFTS_LAST_SOURCE.fullmatch(name))
    is_dsp = always_shifts or is_extension or name == "clz" or bool(DSP.fullmatch(name))
    shifts = always_shifts or (instruction.shift != 0 and not is_extension and name not in _SHIFTS)
    if shifts and sources:
        reads.append((sources[-1], _EARLY))
    units = _Unit.DSP if is_dsp else _Unit.NONE
    if shifts or has_shifted_constant(instruction):
        units |= _Unit.SHIFTER
    if name in _REVERSALS:
        stage = _LATE
    elif _SATURATES.fullmatch(name):
        stage = _LATE + 2
    else:
        stage = _LATE + 1
    return _Use(reads, stage, units, older_only=is_dsp, needs_loads_early=shifts)


def _float(instruction: Instruction) -> _Use:
    # The FPU's stages are its own: all its registers but an addend are read as the instruction starts.
    name = instruction.name
    reads = [(register, _EARLY if register >= S0 else _LATE) for register in instruction.sources]
    is_double = "f64" in instruction.variant
    if name in ("vmrs", "vmsr"):
        return _Use([*reads, (_FLOAT_FLAGS, _EARLY)], _LATE + 1, _Unit.BOTH_SLOTS)
    if name == "vmov":
        stage = _LATE + 1 if instruction.results[0] < S0 else _FLOAT_LATENCY
        return _Use(reads, stage, _Unit.BOTH_SLOTS if len(instruction.results) > 1 else _Unit.NONE)
    if name.startswith("vsel"):
        reads.append((_FLAGS, _EARLY))
    if name in FLOAT_ACCUMULATE:
        reads += [(register, _ADDEND) for register in instruction.results]
        if is_double:
            return _Use(reads, _FLOAT_LATENCY, _Unit.FPU, _DOUBLE_ACCUMULATE_CYCLES, older_only=True)
        return _Use(reads, _FUSED_LATENCY if name.startswith("vf") else _CHAINED_LATENCY, _Unit.FPU | _Unit.FLOAT_OLDER)
    cycles = (_DOUBLE_CYCLES if is_double else _SINGLE_CYCLES).get(name, 1)
    return _Use(reads, _FLOAT_LATENCY, _Unit.FPU, cycles, older_only=is_double)
