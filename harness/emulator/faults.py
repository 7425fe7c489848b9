"""Say why and where a run stopped."""

import itertools

from harness.emulator.engine import Engine
from harness.emulator.isa import Block
from harness.emulator.memory import Buffer
from harness.emulator.memory_map import WINDOW_BYTES
from harness.emulator.records import Stop, Stopped
from harness.errors import Fault, HarnessError
from harness.firmware.image import Function, Image
from harness.timing.instruction import Instruction

_NEAR_BYTES = 32 << 10  # an access this close to a buffer was meant for it
_ENDINGS = {
    "wfi": "hang: `wfi` waits for an interrupt, and the emulator raises only SysTick's",
    "wfe": "hang: `wfe` waits for an event, and none comes in the emulator",
    "svc": "supervisor call `{}`, which the emulator does not deliver; if it starts an RTOS, stop before that",
    "bkpt": "breakpoint `{}`, as from a failed assertion",
    "udf": "undefined instruction `{}`, as from __builtin_trap or a failed assertion",
}
_SERVED = {
    "wfi": "hang: `wfi` waits for an interrupt, and the emulator raises none on RISC-V",
    "ecall": "environment call `ecall`, which the emulator does not deliver; if it starts an RTOS, stop before that",
    "ebreak": "breakpoint `ebreak`, as from __builtin_trap or a failed assertion",
}


def explain(stopped: Stopped, engine: Engine, image: Image, called: Function, target: str) -> Fault:
    block = engine.edges.blocks.get(int(engine.machine["previous"]), ())
    cause, site = (stopped.cause, stopped.site) if stopped.cause else _diagnose(engine, block)
    if site is None:
        site = block[-1].address if block else called.address
    known = site >= 0 and site != engine.memory.return_address
    fault = image.fault(cause, site if known else None, called, target, _callers(engine, image, site) if known else ())
    fault.row = max(int(engine.machine["row"]), 0)
    fault.cycles = int(engine.machine["cycles"] - engine.machine["row_cycles"])
    return fault


def _callers(engine: Engine, image: Image, site: int) -> list[int]:
    """The registers are those at PC, which for most faults is the start of the site's block."""
    isa, memory, pc = engine.isa, engine.memory, engine.register("pc")
    registers = {number: engine.register(register) for number, register in enumerate(isa.ids.values())}
    sp, link = map(list(isa.ids).index, (isa.sp, isa.return_register))
    start = pc if image.function_at(pc) == image.function_at(site) else site
    try:
        found = image.unwinder.callers(
            start, registers, sp, link, lambda address: memory.read_word(address) if memory.holds(address, 4) else None
        )
    except HarnessError:  # damaged debug information must not hide the fault
        return []
    return list(itertools.takewhile(lambda at: image.function_at(at) and memory.holds_code(at), found))


def _diagnose(engine: Engine, block: Block) -> tuple[str, int | None]:
    machine = engine.machine
    stop, site, detail = Stop(int(machine["stop"])), int(machine["site"]), int(machine["detail"])
    pc = engine.register("pc")
    match stop:
        case Stop.HANG:
            limit = engine.max_cycles
            return f"hang: no return within {limit:,} cycles; if it is not an endless loop, raise max_cycles=", site
        case Stop.SERVE:
            return next(_SERVED[instruction.name] for instruction in block if instruction.address == site), site
        case Stop.STACK_OVERFLOW:
            depth, room = machine["entry_sp"] - detail, machine["entry_sp"] - machine["stack_floor"]
            return f"stack overflow: the stack grows to {depth:,} bytes, and has room for {room:,}", site
        case Stop.STACK_UNALIGNED:
            return f"unaligned stack pointer {detail:#010x}", site
        case Stop.STACK_UNBALANCED:
            return "the function returned with the stack pointer moved", site
        case Stop.UNALIGNED:
            return _unaligned(_instruction_at(engine, site)), site
        case Stop.DIVIDE_BY_ZERO:
            return "division by zero, which the firmware traps (CCR.DIV_0_TRP)", site
        case Stop.FPU_OFF:
            return "floating-point instruction while the FPU is off; start-up code must enable it in CPACR", site
        case Stop.BAD_FETCH:
            return f"jump to {max(site, detail):#010x}, which is empty flash or holds no code", None
        case Stop.BAD_READ | Stop.BAD_WRITE:
            # The hook knows only the page.
            address = max(_accessed(engine, _instruction_at(engine, site)) or 0, detail)
            return _bad_access(engine, address, stop is Stop.BAD_WRITE), site
        case Stop.BAD_TAIL:
            return _bad_tail(engine, block, pc, detail, writes=bool(site))
        case Stop.UNDERRUN:
            buffer = next(buffer for buffer in engine.memory.buffers if buffer.address == detail)
            return f"buffer underrun: write before the start of {_describe(buffer)}, found on return", site

    if found := engine.isa.why_stopped(block, pc):
        return found
    # Unicorn stopped by itself. PC is on a faulting instruction, or after one that sleeps or calls the supervisor.
    instruction = next(
        (instruction for instruction in block if instruction.address == pc), block[-1] if block else None
    )
    if instruction is None:
        return f"the core stopped at {pc:#010x}", pc
    if instruction.name in _ENDINGS:
        return _ENDINGS[instruction.name].format(instruction.text), instruction.address
    access = instruction.access
    if access and instruction.address == pc and (_accessed(engine, instruction) or 0) % min(access.nbytes, 4):
        return _unaligned(instruction), pc
    return f"the core refuses the instruction `{instruction.text}`", instruction.address


def _instruction_at(engine: Engine, address: int) -> Instruction | None:
    return next((i for block in engine.edges.blocks.values() for i in block if i.address == address), None)


def _accessed(engine: Engine, instruction: Instruction | None) -> int | None:
    """The address that a load or store would use with the registers as they are."""
    if instruction is None or (access := instruction.access) is None:
        return None
    if instruction.literal_address is not None:
        return instruction.literal_address
    base = engine.register(engine.isa.ids[access.base])
    index = 0 if access.index is None else engine.register(engine.isa.ids[access.index])
    return base + (index << access.shift) + access.offset & 0xFFFF_FFFF


def _unaligned(instruction: Instruction | None) -> str:
    return f"unaligned access by `{instruction.text if instruction else '?'}`; copy with memcpy, or align the data"


def _bad_tail(engine: Engine, block: Block, pc: int, offset: int, writes: bool) -> tuple[str, int]:
    buffer = max((b for b in engine.memory.buffers if b.offset <= offset), key=lambda buffer: buffer.offset)
    address = buffer.address + offset - buffer.offset

    def hits(instruction: Instruction) -> bool:
        start = _accessed(engine, instruction)
        return start is not None and instruction.access is not None and 0 <= address - start < instruction.access.nbytes

    # Inside IT the engine runs on for a few instructions, so the culprit may be a conditional access before PC.
    engine.uc.context_restore(engine.scene)
    alike = [i for i in block if i.access and i.access.loads != writes]
    suspects = [i for i in alike if i.address == pc] + [i for i in reversed(alike) if i.in_it]
    culprit = next(filter(hits, suspects), None)
    cause = _bad_access(engine, max(address, buffer.address + buffer.size), writes)
    return cause, culprit.address if culprit else pc


def _bad_access(engine: Engine, address: int, writes: bool) -> str:
    memory = engine.memory
    verb = "write to" if writes else "read of"
    for buffer in memory.buffers:
        if -_NEAR_BYTES < (index := address - buffer.address) < buffer.size + _NEAR_BYTES:
            where = "overrun: {} byte {:,}, past the end" if index >= 0 else "underrun: {} byte {:,}, before the start"
            return f"buffer {where.format(verb, index)} of {_describe(buffer)}"
    if memory.permissions(address):
        return f"write to flash at {address:#010x}"
    if 0 <= address - memory.layout.stack_top < _NEAR_BYTES:
        return f"{verb} {address:#010x}, above the top of the stack, as by an overrun of a local array"
    if 0 <= address - memory.layout.window < WINDOW_BYTES:
        return f"{verb} {address:#010x}, in no buffer of this call; an argument's buffer lasts for one call only"
    if address < 1024:
        return f"{verb} {address:#010x}, as through a null pointer"
    if 0x4000_0000 <= address < 0x6000_0000 or address >= 0xE000_0000:
        return f"{verb} the peripheral register at {address:#010x}, which the emulator does not model"
    return (
        f"{verb} {address:#010x}, outside the image's flash and RAM; if the chip has memory there, "
        "pass ram= or flash=, and if a register, give it a rule in registers="
    )


def _describe(buffer: Buffer) -> str:
    return f"argument {buffer.name} ({buffer.size:,} bytes)"
