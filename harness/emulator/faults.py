"""Say why and where a run has ended in a fault."""

import itertools

from harness.emulator import registers as r
from harness.emulator.cpu import Cpu
from harness.emulator.machine import Stop, Stopped
from harness.emulator.memory import Buffer, Memory
from harness.emulator.memory_map import HARNESS_BYTES
from harness.emulator.pages import PageKind
from harness.errors import Fault, HarnessError
from harness.firmware.image import Function, Image

_NEAR_BYTES = 32 << 10  # an access this close to a buffer was meant for it
_NULL_BYTES = 1024  # an access below this address came through a null pointer
_PERIPHERALS = range(0x4000_0000, 0x6000_0000)
_SYSTEM_REGISTERS = range(0xE000_0000, 1 << 32)


def function_at(image: Image, address: int) -> Function:
    """Return the code at an address as a function without a signature, under its symbol's name if it has one."""
    symbol = image.function_at(address)
    return Function(symbol.display_name if symbol else f"{address:#x}", address, None)


def explain(stopped: Stopped, cpu: Cpu, image: Image, called: Function, target: str) -> Fault:
    """Return the Fault for a core that has stopped in a call of `called`. `target` is the name for its message."""
    cause = stopped.cause or _cause(cpu)
    site = stopped.site if stopped.cause else cpu.machine.site
    if site is None:
        block = cpu.code.current.instructions
        site = block[-1].address if block else called.address
    if site < 0 or site == cpu.memory.return_address:  # it was found on return
        fault = image.fault(cause, None, called, target)
    else:
        fault = image.fault(cause, site, called, target, _callers(cpu, image, site))
    fault.row = max(cpu.batch.row, 0)
    fault.cycles = cpu.meter.cycles - cpu.batch.start_cycles
    return fault


def _callers(cpu: Cpu, image: Image, site: int) -> list[int]:
    """Return the addresses of the calls that have led to the instruction at fault, innermost first."""
    isa = cpu.isa
    memory = cpu.memory
    if cpu.machine.stop == Stop.CONST_CHANGED:  # it is found on return
        return []
    registers = dict(enumerate(cpu.registers[: isa.core_registers].tolist()))
    # The registers are those before the next instruction, which is the one at fault or lies just after it.
    pc = cpu.position.pc
    start = pc if image.function_at(pc) == image.function_at(site) else site
    try:
        found = image.unwinder.callers(
            start, registers, isa.sp, isa.link, lambda at: memory.read_word(at) if memory.holds(at, 4) else None
        )
    except HarnessError:  # damaged debug information must not hide the fault
        return []
    return list(itertools.takewhile(lambda at: image.function_at(at) and memory.holds_code(at), found))


def _cause(cpu: Cpu) -> str:
    """Put the machine's own reason for stopping into words."""
    detail = cpu.machine.detail
    instruction = cpu.code.instruction_at(cpu.machine.site)
    text = instruction.text if instruction else "?"
    match Stop(cpu.machine.stop):
        case Stop.STACK_OVERFLOW:
            limit = int(cpu.registers[r.SP_LIMIT])
            depth = cpu.batch.entry_sp - detail
            room = cpu.batch.entry_sp - max(cpu.meter.stack_floor, limit)
            register = "PSPLIM" if cpu.registers[r.CONTROL] & r.SPSEL else "MSPLIM"
            above = f" above {register}" if limit > cpu.meter.stack_floor else ""
            return f"stack overflow: the stack grows to {depth:,} bytes, and has room for {room:,}{above}"
        case Stop.STACK_UNALIGNED:
            return f"unaligned stack pointer {detail:#010x}"
        case Stop.STACK_UNBALANCED:
            return "the function returned with the stack pointer moved"
        case Stop.NOT_KEPT:
            return _not_kept(cpu, detail)
        case Stop.CONST_CHANGED:
            buffer = next(buffer for buffer in cpu.memory.buffers if buffer.address == detail)
            return f"the function changed its const {_describe(buffer)}; work on a copy, or drop the const"
        case Stop.UNALIGNED:
            return f"unaligned access by `{text}` to {detail:#010x}; copy with memcpy, or align the data"
        case Stop.DIVIDE_BY_ZERO:
            return "division by zero, which the firmware traps (CCR.DIV_0_TRP)"
        case Stop.FPU_OFF:
            return "floating-point instruction while the FPU is off; start-up code must enable it in CPACR"
        case Stop.BAD_READ | Stop.BAD_WRITE as stop:
            return _bad_access(cpu.memory, detail, stop is Stop.BAD_WRITE)
        case Stop.NO_THUMB:
            return f"jump to {detail:#010x} without the Thumb bit, as through a null or damaged pointer"
    return f"the core refuses the instruction `{text}`"


def _not_kept(cpu: Cpu, place: int) -> str:
    if mask := next((name for name, number in r.MASKS.items() if number == place), None):
        mask = mask if cpu.isa.traits.has_vector_table else cpu.isa.traits.interrupt_mask  # only Cortex-M has several
        return f"the function returned with the interrupt mask {mask} changed; restore it on every path"
    name = next(name for name, number in cpu.isa.registers.items() if number == place)
    return f"the function returned with the callee-saved register {name} changed; save it on entry and restore it"


def _bad_access(memory: Memory, address: int, writes: bool) -> str:
    verb = "write to" if writes else "read of"
    for buffer in memory.buffers:
        index = address - buffer.address
        if 0 <= index < buffer.size + _NEAR_BYTES:
            return f"buffer overrun: {verb} byte {index:,}, past the end of {_describe(buffer)}"
        if -_NEAR_BYTES < index < 0:
            return f"buffer underrun: {verb} byte {index:,}, before the start of {_describe(buffer)}"
    if memory.kind(address) == PageKind.FLASH:
        return f"write to flash at {address:#010x}"
    if 0 <= address - memory.layout.stack_top < _NEAR_BYTES:
        return f"{verb} {address:#010x}, above the top of the stack, as by an overrun of a local array"
    if 0 <= address - memory.layout.harness_base < HARNESS_BYTES:
        return f"{verb} {address:#010x}, in no buffer of this call; an argument's buffer lasts for one call only"
    if address < _NULL_BYTES:
        return f"{verb} {address:#010x}, as through a null pointer"
    if address in _PERIPHERALS or address in _SYSTEM_REGISTERS:
        return f"{verb} the peripheral register at {address:#010x}, which the emulator does not model"
    return (
        f"{verb} {address:#010x}, outside the image's flash and RAM; if the chip has memory there, "
        "pass ram= or flash=, and if a register, give it a rule in registers="
    )


def _describe(buffer: Buffer) -> str:
    return f"argument {buffer.name} ({buffer.size:,} bytes)"
