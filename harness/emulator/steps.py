"""Describe each instruction of a block as a Step, which tells the reference engine what to check and to charge."""

from collections.abc import Collection, Sequence

from harness.emulator import registers as r
from harness.emulator import special
from harness.emulator.bit_operations import operation_of
from harness.emulator.machine import Repair, Runner, Step
from harness.isa import riscv
from harness.isa.cores import Core
from harness.isa.instruction import ALWAYS, PC, Block, Instruction
from harness.isa.instruction_set import place
from harness.isa.sets import instruction_set_of
from harness.isa.thumb import next_it_state
from harness.isa.trace import traced_places
from harness.timing.prices import InstructionTerms

_RUNNERS = {
    "mrs": Runner.READ_SPECIAL,
    "msr": Runner.WRITE_SPECIAL,
    "cps": Runner.CHANGE_MASKS,
    "vmsr": Runner.WRITE_FPSCR,
    "yield": Runner.NOBODY,  # Unicorn calls it invalid
    # Unicorn's RISC-V counters follow the host's clock, and it knows no vendor's CSR.
    **dict.fromkeys(("wfi", "wfe", "sev", "svc", "bkpt", "udf", *riscv.SYSTEM), Runner.PYTHON),
    **{f"{name}{form}": Runner.PYTHON for name in ("mcr", "mrc", "mcrr", "mrrc", "cdp") for form in ("", "2")},
}
_WRITABLE = {
    special.MSP: 0xFFFF_FFFC,
    special.PSP: 0xFFFF_FFFC,
    special.MSPLIM: 0xFFFF_FFF8,
    special.PSPLIM: 0xFFFF_FFF8,
    special.PRIMASK: 1,
    special.BASEPRI: 0xFF,
    special.BASEPRI_MAX: 0xFF,
    special.FAULTMASK: 1,
}
_WRITES_FLAGS = 1 << 11  # in the encoding of an MSR
_WRITES_GE = 1 << 10
_LAST_OF_IT = 8  # the mask in ITSTATE of an IT block's last instruction


def describe(
    core: Core, block: Block, terms: Sequence[InstructionTerms], breakpoints: Collection[int], debugged: bool
) -> list[Step]:
    """Return a step for each instruction, and the empty one that follows. If `debugged`, any may be stopped at."""
    steps = [_step(core, *pair, breakpoints) for pair in zip(block, terms, strict=True)]
    it_state = 0
    for instruction, step in zip(block, steps, strict=True):
        step.it_state = it_state
        it_state = next_it_state(it_state, instruction)
    for number, instruction in enumerate(block):
        steps[number].remaining = len(block) - number
        if instruction.name == "it":
            mask = instruction.word & 15
            length = 5 - (mask & -mask).bit_length()  # the lowest set bit of the mask ends the list of conditions
            _unfold_it(steps[number], steps[number + 1 :][:length], debugged)
    for step in steps:
        checks = step.nbytes or step.divides or step.is_float or step.lowers_stack or step.branches_on or step.repair
        step.has_work = bool(
            checks or step.operation or debugged or step.leaves or step.if_executed or step.by_operands
        )
    return [*steps, Step(address=block[-1].end)]


def runner_of(instruction: Instruction) -> Runner:
    """Return who runs an instruction when it is not translated."""
    if instruction.name in ("mrs", "msr") and instruction.word & 0xFF > special.CONTROL:
        return Runner.PYTHON  # the registers of the Non-secure state
    return _RUNNERS.get(instruction.name, Runner.UNICORN)


def alignments(core: Core, instruction: Instruction) -> tuple[int, int]:
    """Return the address bits that must be clear in an access: always, and while CCR.UNALIGN_TRP is set."""
    access = instruction.access or instruction.table
    assert access is not None
    natural = min(access.nbytes, 4) - 1
    ordered = instruction.name.startswith(("ldrex", "strex", "lda", "stl"))
    tolerant = (
        access.single and instruction_set_of(core).traits.has_unaligned_access and not (ordered or core.is_baseline)
    )
    return 0 if tolerant else natural, natural


def _step(core: Core, instruction: Instruction, terms: InstructionTerms, breakpoints: Collection[int]) -> Step:
    name = instruction.name
    isa = instruction_set_of(core)
    step = Step(
        address=instruction.address,
        size=instruction.size,
        halts=instruction.address in breakpoints,
        runner=runner_of(instruction),
        word=instruction.word,
        runs_on=instruction.runs_on,
        if_executed=terms.if_executed,
        by_operands=terms.by_operands or 0,
        reads_flash=terms.reads_flash,
        reaches_ram=terms.reaches_ram,
        unaligned=terms.unaligned,
        divides=name in ("udiv", "sdiv"),
        is_float=instruction.is_float,
        lowers_stack=isa.lowers_stack(instruction),
    )
    step.leaves = bool(step.halts or step.runner)
    step.traced = int.from_bytes(bytes(n + 1 for n in traced_places(isa, instruction)), "little")
    if instruction.access or instruction.table:
        _describe_access(core, instruction, step)
    if name in ("smlad", "smladx"):
        step.repair = Repair.SMLAD
    elif name == "vcvt" and instruction.variant.startswith("f") and instruction.immediate is not None:
        step.repair = Repair.FIXED_TO_FLOAT
    if step.by_operands or step.divides or step.repair == Repair.SMLAD:
        step.first, step.second = map(place, instruction.sources[:2])
    if instruction.extension:
        _describe_extension(instruction, step)
    if name == "msr":
        step.writable = _writable(core, instruction.word)
    # The address that comes next does not tell whether a branch was taken, if it may lead to the next instruction.
    if instruction.is_branch and not name.startswith("cb") and instruction.target in (None, instruction.end):
        step.branches_on = ALWAYS if instruction.in_it else instruction.runs_on
    return step


def _describe_access(core: Core, instruction: Instruction, step: Step) -> None:
    access = instruction.access or instruction.table
    assert access is not None
    step.nbytes = access.nbytes
    if access.base == PC:
        step.base = -1
        step.offset = instruction.literal_address or instruction.end + access.offset
    else:
        step.base = place(access.base)
        step.offset = access.offset
    step.index = -1 if access.index is None else access.index
    step.shift = access.shift
    step.writes = not access.loads
    step.alignment, step.trapped_alignment = alignments(core, instruction)


def _describe_extension(instruction: Instruction, step: Step) -> None:
    """Fill in what unicorn/extensions.py needs. A missing source is -1, and a missing result is x0."""
    step.operation = operation_of(instruction)
    step.first, step.second = [*map(place, instruction.sources), -1, -1][:2]
    step.result, step.second_result = [*map(place, instruction.results), 0, 0][:2]
    step.constant = instruction.access.step if instruction.access else (instruction.immediate or 0) & 0xFFFF_FFFF


def _unfold_it(it: Step, conditional: list[Step], debugged: bool) -> None:
    """Unicorn cannot stop inside an IT block. If it must, each instruction is run as an IT block of its own."""
    if debugged or any(step.leaves for step in conditional):
        it.runner = Runner.NOBODY
        it.leaves = True
        for step in conditional:
            step.it_state = step.it_state & 0xF0 | _LAST_OF_IT
            step.leaves = True


def _writable(core: Core, word: int) -> int:
    """Return the bits of its special register that the MSR with this encoding changes."""
    number = word & 0xFF
    if number == special.CONTROL:
        optional = {r.NPRIV: not core.is_minimal, r.FPCA: bool(core.fpu)}
        return r.SPSEL | sum(bit for bit, exists in optional.items() if exists)
    if number >= special.WITHOUT_APSR:
        return _WRITABLE.get(number, 0)
    bits = 0
    if word & _WRITES_FLAGS:
        bits = r.NZCV if core.is_baseline else r.NZCV | r.Q
    if word & _WRITES_GE and core.has_dsp:
        bits |= r.GE
    return bits
