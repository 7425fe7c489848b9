"""Work out what a stuck poll is waiting for, by trying other values at a saved moment of it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from harness.emulator.cpu import Thread
from harness.emulator.machine import Step, Stop, Stopped
from harness.emulator.system.chip import System
from harness.emulator.system.moments import Moment
from harness.emulator.system.peripherals import Permission, Poll
from harness.emulator.system.rules import Register
from harness.emulator.system.state import Registers
from harness.firmware.image import Image

_WORD = 0xFFFF_FFFF
_CYCLES_TO_GIVE_UP = 1000
_NEAR_BYTES = 128
_MOST_OTHERS = 3
_WIDEST_FIELD = 8  # if any one of more bits than this ends the wait, the register is taken for a counter
_READS_OF_A_COUNT = 256  # a counter's step is chosen so that its wait takes about so many


class Wish(NamedTuple):
    """What would end a wait."""

    poll: Poll
    mask: int  # the bits that matter
    wanted: int
    is_count: bool = False


def advice(chip: System, image: Image) -> str:
    """Lines for the message of a hang."""
    if not chip.moments.kept:
        if (last := chip.peripherals.last_read) is None:
            return ""
        where = ", in ".join(image.frames(last.site))
        return f"\n  the last register that it read is {last.address:#010x}, which was {last.value:#x},\n    in {where}"
    wish = wish_of(chip, moment := chip.moments.kept[-1])
    poll = wish.poll
    text = f"\n  it polls the register at {poll.address:#010x}, which stays {poll.value:#x}"
    text += f", for {wish.wanted & wish.mask:#x} under the mask {wish.mask:#x}," if wish.mask else ","
    text += f"\n    in {', in '.join(image.frames(poll.site))}"
    if not wish.mask:
        return f"{text}\n  no value of it alone ends the wait; stub the function that waits"
    rule = rule_for(wish, poll.address, moment.state.surroundings.registers)
    return f"{text}\n  add the rule registers={{{poll.address:#010x}: harness.{rule!r}}}"


def wish_of(chip: System, moment: Moment) -> Wish:
    """It leaves the chip as it is."""
    _, state, thread, others = moment
    cpu, meter = chip.cpu, chip.cpu.meter
    entry_sp = cpu.batch.entry_sp

    def trial(poll: Poll, value: int, cycles: int) -> tuple[list[int], bool]:
        """When the register is read, and whether the firmware gives up, as in an error handler."""
        times: list[int] = []
        meter.max_cycles = cycles
        chip.load(state)
        chip.begin(isolated=False)
        chip.resume(thread)
        cpu.start_thread(entry_sp)
        cpu.batch.rows = 1
        start = meter.cycles

        def feed() -> int:
            if Step.from_address(cpu.position.running).address == poll.site:
                times.append(meter.cycles - start)
            return value

        chip.peripherals.feeds = {poll.address: feed}
        try:
            chip.advance()
        except Stopped as stopped:
            is_spinning = chip.sleep is not None and meter.cycles - start > cycles
            return times, stopped.cause is not None and (cpu.machine.stop != Stop.LIMIT or is_spinning)
        except Exception:  # the user's callbacks too may meet what they never expected
            return times, True
        return times, False

    laps = 4 * moment.poll.period + 20

    def search(poll: Poll, must_end: bool) -> Wish:
        """Unless the wait `must_end`, any change of course will do: the same code may go on to wait again."""
        stuck = trial(poll, poll.value, laps)[0]

        def fails(value: int) -> bool:
            return trial(poll, value, laps + _CYCLES_TO_GIVE_UP)[1]

        def frees(value: int) -> bool:
            times = trial(poll, value, laps)[0]
            return len(times) <= 1 < len(stuck) and not fails(value) if must_end else times != stuck

        return _search(
            poll,
            _constants_near(chip, poll.site, thread),
            frees,
            fails,
        )

    with undone(chip):
        ends = (search(poll, must_end=True) for poll in [moment.poll, *others[:_MOST_OTHERS]] if others)
        return next((wish for wish in ends if wish.mask), None) or search(moment.poll, must_end=False)


def rule_for(wish: Wish, address: int, registers: Registers) -> Register:
    """The register's rule so far, with what grants the wish."""
    _, mask, wanted, is_count = wish
    old = registers.guesses.get(address) or (registers.rules or {}).get(address) or Register()
    if is_count:
        return replace(old, ones=0, zeros=0, step=max((mask & -mask) // _READS_OF_A_COUNT, 1))
    bits = [bit for bit in range(32) if mask >> bit & 1]
    followers = {bit: leader for bit, leader in old.follows.items() if bit not in bits}
    rest = replace(old, ones=old.ones & ~mask, zeros=old.zeros & ~mask, follows=followers)
    # A ready flag tends to lie just above the bit that asks for it, and must fall again when that does.
    stored, changed = registers.values.get(address, 0), registers.changed.get(address, 0)
    for shift in range(len(bits), min(bits[0], 3) + 1):
        if changed << shift & mask and (stored << shift ^ wanted) & mask == 0 and not mask & old.fixed_bits:
            return replace(rest, follows={**followers, **{bit: bit - shift for bit in bits}})
    if address in registers.guesses and mask & old.fixed_bits:  # an earlier wait wanted these bits the other way
        return replace(rest, changes=old.changes | mask)
    return replace(rest, ones=rest.ones | wanted & mask, zeros=rest.zeros | ~wanted & mask)


@contextlib.contextmanager
def undone(chip: System) -> Iterator[None]:
    """Trials run as start-up does, and then all is put back that the message of a fault is made from."""
    cpu, peripherals = chip.cpu, chip.peripherals
    state, thread = chip.save(), cpu.suspend()
    fields = [
        (cpu.machine, ("stop", "site", "detail")),
        (cpu.meter, ("cycles", "instructions", "max_cycles", "profile")),
        (cpu.batch, ("row", "start_cycles")),
        (chip, ("output",)),
        (chip.moments, ("kept",)),
        (chip.stacks, ("deepest",)),
        (peripherals, ("access", "feeds", "last_read", "unknown")),
    ]
    before = [(holder, name, getattr(holder, name)) for holder, names in fields for name in names]
    peripherals.access = Permission.START_UP
    cpu.meter.profile = 0
    chip.output = bytearray()
    chip.stacks.deepest = {}
    chip.stop_at({chip.main_end})
    try:
        yield
    finally:
        chip.stop_at(())
        chip.load(state)
        cpu.resume(thread)
        for holder, name, value in before:
            setattr(holder, name, value)


def _search(poll: Poll, constants: list[int], frees: Callable[[int], bool], fails: Callable[[int], bool]) -> Wish:
    value = poll.value
    if singles := [1 << bit for bit in range(32) if frees(value ^ 1 << bit)]:
        mask = sum(bit for bit in singles if not fails(value ^ bit)) or sum(singles)  # an error flag ends a wait too
        if mask == _WORD and not value:  # it waits for anything but zero, as for a flag with a register to itself
            return Wish(poll, 1, 1)
        return Wish(poll, mask, value ^ mask, mask.bit_count() > _WIDEST_FIELD)
    wanted = next((candidate for candidate in _candidates(value, constants) if frees(candidate)), None)
    if wanted is None:
        return Wish(poll, 0, 0)
    return Wish(poll, sum(1 << bit for bit in range(32) if not frees(wanted ^ 1 << bit)), wanted)


def _constants_near(chip: System, site: int, thread: Thread) -> list[int]:
    """What a wait for one exact value may compare with: the core's registers, and the literals around it."""
    cpu = chip.cpu
    blocks = [block for address, block in cpu.code.blocks.items() if abs(address - site) < _NEAR_BYTES]
    places = sorted({each.literal_address for block in blocks for each in block.instructions if each.literal_address})
    return [*thread.registers[: cpu.isa.core_registers].tolist(), *(cpu.memory.literal(at) or 0 for at in places)]


def _candidates(value: int, constants: list[int]) -> Iterator[int]:
    yield from (_WORD, 0, value ^ _WORD, *constants)
    for pattern in range(3, 16, 2):
        yield from (value ^ pattern << shift for shift in range(33 - pattern.bit_length()))
    yield from (value ^ 1 << low ^ 1 << high for low, high in itertools.combinations(range(32), 2) if high > low + 3)
