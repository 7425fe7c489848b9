"""Run the RISC-V instructions that Unicorn lacks, on its registers. bit_operations.py says what they mean."""

from harness.emulator import pages
from harness.emulator.bit_operations import BitOperation, compute_compiled, listed_register
from harness.emulator.machine import Machine, Step
from harness.emulator.pages import PageKind
from harness.emulator.unicorn import c_api, instructions
from harness.emulator.unicorn.c_api import read_core, write_core
from harness.native import Hook, at, compiled, copy

_RA = 1
_A0 = 10


@compiled
def _transfer(data: int, address: int, nbytes: int, writes: int, value: int) -> int:
    """Store the value, or load one, and return it. The access has been guarded."""
    machine = at(data, Machine)
    scratch = data + c_api.SCRATCH
    machine.reference.word = value
    if pages.kind_of(machine, address) == PageKind.DEVICE:
        seen_at = c_api.DEVICES + address % pages.PAGE
        if writes:
            c_api.mem_write(machine.reference.uc, seen_at, scratch, nbytes)
        else:
            c_api.mem_read(machine.reference.uc, seen_at, scratch, nbytes)
    elif writes:
        copy(pages.host_of(machine, address), scratch, nbytes)
    else:
        copy(scratch, pages.host_of(machine, address), nbytes)
    return machine.reference.word & (1 << 8 * nbytes) - 1  # type: ignore[no-any-return]


@compiled
def _push_or_pop(data: int, step: Step, address: int) -> None:
    for number in range(step.nbytes // 4):
        register = listed_register(number)
        write_core(data, register, _transfer(data, address + 4 * number, 4, step.writes, read_core(data, register)))
    write_core(data, step.base, read_core(data, step.base) + step.constant)
    if step.operation == BitOperation.POPRETZ:
        write_core(data, _A0, 0)


@Hook
def run(data: int) -> int:
    """Run the instruction that has just begun, and return the address of the next."""
    position = at(data, Machine).position
    step = at(position.running, Step)
    operation = step.operation
    first = read_core(data, step.first)
    second = read_core(data, step.second) if step.second >= 0 else step.constant
    address = instructions.accessed(data, step)
    if operation <= BitOperation.STORE:
        value = _transfer(data, address, step.nbytes, step.writes, first)
        write_core(data, step.result, (value ^ 0x8000) - 0x8000 if operation == BitOperation.LOAD_SIGNED else value)
    elif operation <= BitOperation.POPRETZ:
        _push_or_pop(data, step, address)
    elif operation == BitOperation.MOVE_TWO:
        write_core(data, step.result, first)
        write_core(data, step.second_result, second)
    else:
        write_core(data, step.result, compute_compiled(operation, first, second))
    instructions.finish(data)
    if not at(position.step, Step).size:
        position.step = 0
    return read_core(data, _RA) & ~1 if step.branches_on else step.address + step.size
