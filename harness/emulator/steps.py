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
_LAST_OF_IT = 8  # the mask in ITSTATE


def describe(
    core: Core, block: Block, terms: Sequence[InstructionTerms], breakpoints: Collection[int], debugged: bool
) -> list[Step]:
    """A step for each instruction, and the empty one that follows them. A debugger may stop before any of them."""
    steps = [_step(core, *pair, breakpoints) for pair in zip(block, terms, strict=True)]
    it_state = 0
    for instruction, step in zip(block, steps, strict=True):
        step.it_state = it_state
        it_state = next_it_state(it_state, instruction)
    for number, instruction in enumerate(block):
        steps[number].remaining = len(block) - number
        if instruction.name == "it":
            mask = instruction.word & 15
            _unfold_it(steps[number], steps[number + 1 :][: 5 - (mask & -mask).bit_length()], debugged)
    for step in steps:
        checks = step.nbytes or step.divides or step.is_float or step.lowers_stack or step.branches_on or step.repair
        step.has_work = bool(
            checks or step.operation or debugged or step.leaves or step.if_executed or step.by_operands
        )
    return [*steps, Step(address=block[-1].end)]


def runner_of(instruction: Instruction) -> Runner:
    if (
        instruction.name in ("mrs", "msr") and instruction.word & 0xFF > special.CONTROL
    ):  # those of the Non-secure state
        return Runner.PYTHON
    return _RUNNERS.get(instruction.name, Runner.UNICORN)


def alignments(core: Core, instruction: Instruction) -> tuple[int, int]:
    """The address bits that must be clear in an instruction's access: always, and while CCR.UNALIGN_TRP is set."""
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
        lowers_stack=instruction_set_of(core).lowers_stack(instruction),
    )
    step.leaves = bool(step.halts or step.runner)
    step.traced = int.from_bytes(bytes(n + 1 for n in traced_places(instruction_set_of(core), instruction)), "little")
    if access := instruction.access or instruction.table:
        step.nbytes = access.nbytes
        step.base = -1 if access.base == PC else place(access.base)
        step.index = -1 if access.index is None else access.index
        step.shift = access.shift
        step.offset = instruction.literal_address or access.offset + instruction.end * (access.base == PC)
        step.writes = not access.loads
        step.alignment, step.trapped_alignment = alignments(core, instruction)
    if name in ("smlad", "smladx"):
        step.repair = Repair.SMLAD
    elif name == "vcvt" and instruction.variant.startswith("f") and instruction.immediate is not None:
        step.repair = Repair.FIXED_TO_FLOAT
    if step.by_operands or step.divides or step.repair == Repair.SMLAD:
        step.first, step.second = map(place, instruction.sources[:2])
    if instruction.extension:
        step.operation = operation_of(instruction)
        step.first, step.second = [*map(place, instruction.sources), -1, -1][:2]
        step.result, step.second_result = [*map(place, instruction.results), 0, 0][:2]
        step.constant = instruction.access.step if instruction.access else (instruction.immediate or 0) & 0xFFFF_FFFF
    if name == "msr":
        step.writable = _writable(core, instruction.word)
    if instruction.is_branch and not name.startswith("cb") and instruction.target in (None, instruction.end):
        step.branches_on = ALWAYS if instruction.in_it else instruction.runs_on
    return step


def _unfold_it(it: Step, conditional: list[Step], debugged: bool) -> None:
    """Unicorn cannot stop inside an IT block. If it must, each instruction is run as an IT block of its own."""
    if debugged or any(step.leaves for step in conditional):
        it.runner = Runner.NOBODY
        it.leaves = True
        for step in conditional:
            step.it_state = step.it_state & 0xF0 | _LAST_OF_IT
            step.leaves = True


def _writable(core: Core, word: int) -> int:
    """The bits that an MSR changes."""
    number = word & 0xFF
    if number == special.CONTROL:
        return r.SPSEL | r.NPRIV * (not core.is_minimal) | r.FPCA * bool(core.fpu)
    if number >= 4:
        return _WRITABLE.get(number, 0)
    flags = 0xF000_0000 | r.Q * (not core.is_baseline)
    return flags * (word >> 11 & 1) | 0xF_0000 * (word >> 10 & core.has_dsp)
