"""The two hooks that Unicorn calls: before every instruction, and for a page that it has not met."""

import numpy as np
from unicorn import UC_MEM_FETCH, UC_PROT_EXEC, UC_PROT_READ, UC_PROT_WRITE
from unicorn.arm_const import UC_ARM_REG_EPSR

from harness.emulator import hold, meter, pages
from harness.emulator import registers as r
from harness.emulator.machine import STEP_BYTES, BlockRecord, Machine, Step
from harness.emulator.pages import PageKind
from harness.emulator.unicorn import c_api, extensions, hand_over, instructions
from harness.native import Hook, at, compiled, hook

_PATH_BITS = 63  # of `Bus.path`, which is signed

_run_extension = extensions.run.external


@compiled
def _enter_block(data: int, address: int) -> bool:
    """Take the edge to the block at an address if that needs no driver, and return whether Unicorn is to run it."""
    machine = at(data, Machine)
    position = machine.position
    position.pc = address
    position.step = 0
    if machine.meter.cycles >= machine.reference.leave_at:
        return False
    edge = meter.find_edge(machine)
    for number in range(edge.by_address_count):  # the price looks at these registers, which only Unicorn has now
        register = at(edge.by_address, np.int64)[2 * number]
        at(machine.registers, np.uint32)[register] = c_api.read_core(data, register)
    if edge.block and not at(edge.block, BlockRecord).steps:  # the row has ended
        return False
    meter.enter(machine, edge)
    machine.bus.path |= 1 << edge.slot % _PATH_BITS
    return not machine.stop and not meter.can_enter_unit(machine, at(position.block, BlockRecord))


@compiled
def _arrive(data: int, address: int) -> bool:
    """Move the position to the instruction at an address, and return whether Unicorn is to run it."""
    machine = at(data, Machine)
    position = machine.position
    while at(position.step, Step).size and at(position.step, Step).address != address:  # IT has skipped it
        position.step += STEP_BYTES
    if machine.stop or not (at(position.step, Step).size != 0 or _enter_block(data, address)):
        return False
    if machine.reference.starting:  # the driver has looked at this one
        return True
    step = at(position.step, Step)
    if step.leaves:
        return False
    if machine.hold.active and not step.it_state:
        return not hold.stops(machine, step, instructions.accessed(data, step), True)
    return True


@Hook
def _with_work(data: int, address: int) -> int:
    """The slow path of `on_instruction`. As a function of its own, it keeps the fast path from saving registers."""
    machine = at(data, Machine)
    position = machine.position
    if machine.reference.left:
        c_api.emu_stop(machine.reference.uc)
        return 0
    instructions.finish(data)
    if _arrive(data, address):
        position.running = position.step
        position.step += STEP_BYTES
        step = at(position.running, Step)
        instructions.begin(data, step)
        if not machine.stop:
            machine.reference.starting = 0
            if not step.operation:
                return 0
            address = _run_extension(data)
    hand_over.leave(data, address)
    return 0


_instruction_with_work = _with_work.external


@hook("void(int64, int64, uint32, int64)")
def on_instruction(uc: int, address: int, size: int, data: int) -> None:
    """Follow Unicorn to the instruction that it is about to run. It is not called for one that IT skips."""
    machine = at(data, Machine)
    position = machine.position
    reference = machine.reference
    if not reference.left | reference.unfinished | reference.starting | machine.stop:
        step = at(position.step, Step)
        if step.address == address and step.size and not step.has_work:
            position.running = position.step
            position.step += STEP_BYTES
            return
    _instruction_with_work(data, address)


@hook("uint8(int64, int64, int32, int64, int64)")
def on_page(uc: int, address: int, access: int, entry: int, data: int) -> bool:
    """Fill a `uc_tlb_entry` with the page's place in the arena and its permissions, or return False to refuse it.

    An entry never allows both writing and executing, which would send every store down a slow path.
    """
    machine = at(data, Machine)
    kind = pages.kind_of(machine, address)
    fetches = access == UC_MEM_FETCH
    if kind == PageKind.NOTHING or (kind == PageKind.DEVICE and fetches) or (machine.reference.left and not fetches):
        return False
    if machine.reference.code_bit and not fetches:
        # Unicorn has just worked out the IT state of this instruction. Left there, it would leak into the next block.
        c_api.write(data, UC_ARM_REG_EPSR, r.THUMB)
    if kind == PageKind.DEVICE:
        at(entry, np.int64)[0] = c_api.DEVICES + address % pages.PAGE
    else:
        at(entry, np.int64)[0] = pages.host_of(machine, address) - machine.bus.arena
    permissions = UC_PROT_READ
    if fetches:
        permissions |= UC_PROT_EXEC
    elif kind != PageKind.FLASH:
        permissions |= UC_PROT_WRITE
    at(entry + 8, np.int32)[0] = permissions
    return True
