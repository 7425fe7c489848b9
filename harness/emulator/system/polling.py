"""Work out what a stuck poll is waiting for, by trying other values at a saved moment of it.

A *trial* runs on from the moment with the register fixed at one value. The outcome is a `Wish`: the bits that would end
the wait. Start-up grants it as a guessed rule, and the message of any other hang gives that rule as advice.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from harness.emulator.machine import Step, Stop, Stopped
from harness.emulator.system.chip import System
from harness.emulator.system.moments import Moment
from harness.emulator.system.peripherals import Permission
from harness.emulator.system.polls import Poll
from harness.emulator.system.rules import Register
from harness.emulator.system.state import Registers
from harness.firmware.image import Image

_WORD = 0xFFFF_FFFF
_LAPS_OF_A_TRIAL = 4
_SPARE_CYCLES = 20  # that a trial runs beyond its laps
_CYCLES_TO_GIVE_UP = 1000  # firmware that has left a wait for an error handler gets there within so many
_NEAR_BYTES = 128  # code this close to a poll may hold the value that it waits for
_MOST_OTHERS = 3  # of the other registers that a loop reads, so many are tried
_WIDEST_FIELD = 8  # if any one of more bits than this ends the wait, the register is taken for a counter
_READS_OF_A_COUNT = 256  # a counter's step is chosen so that its wait takes about so many
_FARTHEST_FLAG = 3  # a ready flag lies at most so many bits above the bit that asks for it


class Wish(NamedTuple):
    """What would end a wait."""

    poll: Poll
    mask: int  # the bits that matter, or 0 if no value of the register ends the wait
    wanted: int  # what those bits must be
    is_count: bool = False  # the firmware waits for the register to count up


class _Trial(NamedTuple):
    """What the firmware did with one value of the register."""

    read_times: list[int]  # the cycles from the moment to each of the poll's reads
    gives_up: bool  # it ended in a fault, or in an error handler


def advice(chip: System, image: Image) -> str:
    """Return lines for the message of a hang, which say what the firmware waits for."""
    if not chip.moments.kept:
        last = chip.peripherals.polls.last_read
        if last is None:
            return ""
        where = ", in ".join(image.frames(last.site))
        return f"\n  the last register that it read is {last.address:#010x}, which was {last.value:#x},\n    in {where}"
    moment = chip.moments.kept[-1]
    wish = wish_of(chip, moment)
    poll = wish.poll
    text = f"\n  it polls the register at {poll.address:#010x}, which stays {poll.value:#x},"
    if wish.mask:
        text += f" for {wish.wanted & wish.mask:#x} under the mask {wish.mask:#x},"
    text += f"\n    in {', in '.join(image.frames(poll.site))}"
    if not wish.mask:
        return f"{text}\n  no value of it alone ends the wait; stub the function that waits"
    rule = rule_for(wish, poll.address, moment.state.surroundings.registers)
    return f"{text}\n  add the rule registers={{{poll.address:#010x}: harness.{rule!r}}}"


def wish_of(chip: System, moment: Moment) -> Wish:
    """Return what would end the wait of a moment. The chip is left as it is."""
    trials = _Trials(chip, moment)
    with undone(chip):
        if moment.others:  # the loop reads several registers, so look for the one that ends it
            for poll in [moment.poll, *moment.others[:_MOST_OTHERS]]:
                wish = trials.search(poll, must_end=True)
                if wish.mask:
                    return wish
        return trials.search(moment.poll, must_end=False)


def rule_for(wish: Wish, address: int, registers: Registers) -> Register:
    """Return the register's rule so far, changed so that it grants the wish."""
    _, mask, wanted, is_count = wish
    old = registers.guesses.get(address) or (registers.rules or {}).get(address) or Register()
    if is_count:
        lowest_bit = mask & -mask
        return replace(old, ones=0, zeros=0, step=max(lowest_bit // _READS_OF_A_COUNT, 1))
    bits = [bit for bit in range(32) if mask >> bit & 1]
    followers = {bit: leader for bit, leader in old.follows.items() if bit not in bits}
    rest = replace(old, ones=old.ones & ~mask, zeros=old.zeros & ~mask, follows=followers)
    # A ready flag tends to lie just above the bit that asks for it, and must fall again when that does.
    stored = registers.values.get(address, 0)
    changed = registers.changed.get(address, 0)
    for shift in range(len(bits), min(bits[0], _FARTHEST_FLAG) + 1):
        if changed << shift & mask and (stored << shift ^ wanted) & mask == 0 and not mask & old.fixed_bits:
            return replace(rest, follows={**followers, **{bit: bit - shift for bit in bits}})
    if address in registers.guesses and mask & old.fixed_bits:  # an earlier wait wanted these bits the other way
        return replace(rest, changes=old.changes | mask)
    return replace(rest, ones=rest.ones | wanted & mask, zeros=rest.zeros | ~wanted & mask)


@contextlib.contextmanager
def undone(chip: System) -> Iterator[None]:
    """Let trials run as start-up does, and then put back all that the message of a fault is made from."""
    cpu = chip.cpu
    peripherals = chip.peripherals
    state = chip.save()
    thread = cpu.suspend()
    fields = [
        (cpu.machine, ("stop", "site", "detail")),
        (cpu.meter, ("cycles", "instructions", "max_cycles", "profile")),
        (cpu.batch, ("row", "start_cycles")),
        (chip, ("output",)),
        (chip.moments, ("kept",)),
        (chip.stacks, ("deepest",)),
        (peripherals, ("access", "feeds", "unknown")),
        (peripherals.polls, ("last_read",)),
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


class _Trials:
    """Runs trials from one moment. Its methods must be called inside `undone`."""

    def __init__(self, chip: System, moment: Moment) -> None:
        self._chip = chip
        self._moment = moment
        self._entry_sp = chip.cpu.batch.entry_sp
        self._cycles = _LAPS_OF_A_TRIAL * moment.poll.period + _SPARE_CYCLES

    def search(self, poll: Poll, must_end: bool) -> Wish:
        """Return what frees a poll. Unless it `must_end`, any change of course will do: the code may wait again."""
        when_stuck = self._run(poll, poll.value, self._cycles).read_times

        def fails(value: int) -> bool:
            return self._run(poll, value, self._cycles + _CYCLES_TO_GIVE_UP).gives_up

        def frees(value: int) -> bool:
            times = self._run(poll, value, self._cycles).read_times
            if must_end:
                return len(times) <= 1 < len(when_stuck) and not fails(value)
            return times != when_stuck

        return _search(poll, self._constants_near(poll.site), frees, fails)

    def _run(self, poll: Poll, value: int, cycles: int) -> _Trial:
        chip = self._chip
        cpu = chip.cpu
        meter = cpu.meter
        times: list[int] = []
        meter.max_cycles = cycles
        chip.load(self._moment.state)
        chip.begin(isolated=False)
        chip.resume(self._moment.thread)
        cpu.start_thread(self._entry_sp)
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
            is_spinning = chip.is_asleep and meter.cycles - start > cycles
            is_out_of_time = cpu.machine.stop == Stop.LIMIT and not is_spinning
            return _Trial(times, gives_up=stopped.cause is not None and not is_out_of_time)
        except Exception:  # the user's callbacks too may meet what they never expected
            return _Trial(times, gives_up=True)
        return _Trial(times, gives_up=False)

    def _constants_near(self, site: int) -> list[int]:
        """Return what a wait for one exact value may compare with: the core's registers, and the literals around."""
        cpu = self._chip.cpu
        blocks = [block for address, block in cpu.code.blocks.items() if abs(address - site) < _NEAR_BYTES]
        places = {each.literal_address for block in blocks for each in block.instructions if each.literal_address}
        literals = [cpu.memory.literal(place) or 0 for place in sorted(places)]
        return [*self._moment.thread.registers[: cpu.isa.core_registers].tolist(), *literals]


def _search(poll: Poll, constants: list[int], frees: Callable[[int], bool], fails: Callable[[int], bool]) -> Wish:
    """Try each single bit, and failing that, whole values; then find which bits of the value that works matter."""
    value = poll.value
    if singles := [1 << bit for bit in range(32) if frees(value ^ 1 << bit)]:
        mask = sum(bit for bit in singles if not fails(value ^ bit)) or sum(singles)  # an error flag ends a wait too
        if mask == _WORD and not value:  # it waits for anything but zero, as for a flag with a register to itself
            return Wish(poll, 1, 1)
        return Wish(poll, mask, value ^ mask, is_count=mask.bit_count() > _WIDEST_FIELD)
    wanted = next((candidate for candidate in _candidates(value, constants) if frees(candidate)), None)
    if wanted is None:
        return Wish(poll, 0, 0)
    return Wish(poll, sum(1 << bit for bit in range(32) if not frees(wanted ^ 1 << bit)), wanted)


def _candidates(value: int, constants: list[int]) -> Iterator[int]:
    """Yield whole words and constants, then `value` with a field of up to four bits changed, then two distant bits."""
    yield from (_WORD, 0, value ^ _WORD, *constants)
    for pattern in range(3, 16, 2):
        yield from (value ^ pattern << shift for shift in range(33 - pattern.bit_length()))
    yield from (value ^ 1 << low ^ 1 << high for low, high in itertools.combinations(range(32), 2) if high > low + 3)
