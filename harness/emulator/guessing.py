"""Get start-up code past the hardware that the emulator lacks, by guessing what it needs and running it again.

There are four kinds of guess: a rule that ends a poll, a flag that is read only once, a page of erased flash, and a
function that calls into the vendor's ROM. Each is kept in the chip's surroundings, and `described` lists them.
"""

from dataclasses import replace

from harness.emulator import start_up
from harness.emulator.machine import Hung, Stop, Stopped
from harness.emulator.pages import PAGE
from harness.emulator.system import polling
from harness.emulator.system.chip import Surroundings, System
from harness.emulator.system.control import ResetRequested
from harness.emulator.system.moments import Moment, Stalled
from harness.emulator.system.rules import Register
from harness.emulator.system.stubs import guessed_stub
from harness.firmware.image import Image

_MOST_GUESSES = 100
_MOST_RESETS = 3
_MOST_SUSPECTS = 6  # polls that are kept to try
_MOST_FLAG_REGISTERS = 3  # of those that were read last, in which a flag is tried
_SHORT_START = 1_000_000  # instructions; a longer start-up is not repeated for every bit
_LONGEST_TRIAL = 20_000_000  # cycles
# Vendors put calibration, serial numbers and option bytes in flash of its own, somewhere here.
_FACTORY_DATA = range(0x0080_0000, 0x2000_0000)
_NEAR_RAM = 0x1_0000  # bytes; a read this close to RAM has missed a variable


def described(chip: System) -> list[str]:
    """Return a line for each guess, as text that is the same in every run."""
    registers = chip.around.registers
    return [
        *(f"register {address:#010x}: {rule!r}" for address, rule in sorted(registers.guesses.items())),
        *(f"the page at {page:#010x} is erased flash" for page in sorted(registers.erased)),
        *sorted(stub.description for stub in chip.around.stubs.values() if stub.is_guess),
    ]


class GuessingRun:
    """One run of the main thread from the present state, to one of `stops` or to the time `until`."""

    def __init__(self, chip: System, image: Image, stops: set[int], until: int | None) -> None:
        self._chip = chip
        self._image = image
        self._stops = stops
        self._until = until
        self._start = chip.save()
        # Firmware may give up on one poll and fail only after a later one. These are the polls still to try.
        self._suspects: list[Moment] = []

    def run(self) -> int | None:
        """Do what `System.run_main` does, but after a stop that a guess may explain, go back and try with it."""
        chip = self._chip
        resets = 0
        chip.moments.patient.clear()
        for _ in range(_MOST_GUESSES):
            try:
                return chip.run_main(self._stops, self._until)
            except ResetRequested:
                resets += 1
                if chip.around.has_started or resets > _MOST_RESETS:
                    raise
                self._reset_chip()
            except Stopped as stopped:
                if not self._guess(stopped):
                    raise
        raise Stopped(f"start-up is still stuck after {_MOST_GUESSES} guesses; stub the function that sets the chip up")

    def _guess(self, stopped: Stopped) -> bool:
        """Make one guess and put the chip where it is to go on, or return False."""
        if self._guess_erased(stopped) or self._guess_rom_call(stopped):
            return True
        # After main, only a hang or a trap may be a driver's doing. No guess may lead around any other fault.
        has_given_up = isinstance(stopped, Hung | Stalled) or self._chip.cpu.machine.stop == Stop.SERVE
        if self._chip.around.has_started and not has_given_up:
            return False
        return self._guess_rule(stopped) or self._guess_flag(stopped)

    def _reset_chip(self) -> None:
        """Start-up code resets a new chip once it has written its option bytes, which it must then find there."""
        chip = self._chip
        old = chip.around.registers
        new = chip.registers_at_reset()
        new.values |= {address: value for address, value in old.values.items() if address & -PAGE in old.erased}
        new.rules = old.rules
        new.guesses = old.guesses
        new.erased = old.erased
        chip.around.registers = new
        chip.surround(chip.around)
        start_up.go_to_reset_handler(chip, self._image)

    def _guess_erased(self, stopped: Stopped) -> bool:
        """Take a page outside the image, which has just been read, for erased flash."""
        chip = self._chip
        memory = chip.cpu.memory
        address = chip.cpu.machine.detail
        if stopped.cause or chip.cpu.machine.stop != Stop.BAD_READ or address not in _FACTORY_DATA:
            return False
        is_near_ram = any(start - _NEAR_RAM <= address < end + _NEAR_RAM for start, end in memory.layout.ram)
        if is_near_ram or memory.shares_page_with_memory(address):
            return False
        self._start_again(chip.around)
        chip.around.registers.erased |= {address & -PAGE}
        memory.map_devices(address, address + 1)
        return True

    def _guess_rom_call(self, stopped: Stopped) -> bool:
        """Skip a function that has followed a pointer from an erased page, where a chip has its vendor's ROM."""
        chip = self._chip
        image = self._image
        machine = chip.cpu.machine
        if stopped.cause or not image.traits.has_vector_table or machine.stop not in (Stop.BAD_READ, Stop.NO_THUMB):
            return False
        function = image.function_at(machine.site)
        erased = chip.around.registers.erased
        readers = [image.function_at(site) for at, site in chip.peripherals.unknown.items() if at & -PAGE in erased]
        essential = (image.address_of("main"), image.vectors and image.vectors.reset_handler)
        if function is None or function not in readers or function.address in essential:
            return False
        self._start_again(chip.around)
        stub = guessed_stub(function.address, function.display_name)
        chip.surround(replace(chip.around, stubs={**chip.around.stubs, stub.address: stub}))
        return True

    def _guess_flag(self, stopped: Stopped) -> bool:
        """Try the last few registers that were read with one more bit set, as firmware may look once and give up."""
        chip = self._chip
        failed = chip.around
        began = self._start.surroundings
        if failed.calls_python or failed.clock - began.clock > _LONGEST_TRIAL // 2:
            return False
        site = self._site_of(stopped)
        read = [address for address in chip.peripherals.unknown if address & -PAGE not in failed.registers.erased]
        bits = range(32 if failed.retired - began.retired < _SHORT_START else 1)
        flags = [(address, 1 << bit) for bit in bits for address in read[::-1][:_MOST_FLAG_REGISTERS]]

        chip.moments.patient.clear()  # or each trial would sit through the same hang
        with polling.undone(chip):
            chip.cpu.meter.max_cycles = min(chip.cpu.meter.max_cycles, _LONGEST_TRIAL)
            found = next((flag for flag in flags if self._gets_further(failed, site, *flag)), None)
        if found:
            self._start_with_flag(failed, *found)
        return found is not None

    def _gets_further(self, failed: Surroundings, site: int | None, address: int, ones: int) -> bool:
        """Whether the run that failed at `site` arrives with this flag, or meets a later obstacle that is guessable."""
        chip = self._chip
        self._start_with_flag(failed, address, ones)
        try:
            return chip.run_main(self._stops, self._until) != chip.main_end
        except Stopped as again:
            is_guessable = isinstance(again, Stalled) or chip.cpu.machine.stop == Stop.BAD_READ
            return self._site_of(again) != site and is_guessable and chip.around.retired > failed.retired

    def _site_of(self, stopped: Stopped) -> int | None:
        return stopped.site if stopped.cause else self._chip.cpu.machine.site

    def _start_with_flag(self, known: Surroundings, address: int, ones: int) -> None:
        self._start_again(known)
        old = known.registers.guesses.get(address, Register())
        self._chip.around.registers.guesses = {**known.registers.guesses, address: replace(old, ones=old.ones | ones)}

    def _start_again(self, known: Surroundings) -> None:
        """Go back to where the run began, with all that has been guessed in these surroundings."""
        chip = self._chip
        chip.load(self._start)
        chip.around.registers.guesses = known.registers.guesses
        chip.around.registers.erased = known.registers.erased
        chip.surround(replace(chip.around, stubs=known.stubs))

    def _guess_rule(self, stopped: Stopped) -> bool:
        """Go back to a moment in the middle of a poll, with the rule that ends that poll."""
        moments = self._chip.moments
        if isinstance(stopped, Stalled):
            *earlier, moment = moments.kept
            self._suspects += earlier
            if not self._end_poll(moment):  # it may be a long wait that ends by itself, so sit through it
                moments.patient |= {stopped.site or 0, *(poll.site for poll in (moment.poll, *moment.others))}
                self._go_back(moment, self._chip.around.registers.guesses)
            return True
        self._suspects = [*self._suspects, *moments.kept][-_MOST_SUSPECTS:]
        while self._suspects:
            if self._end_poll(self._suspects.pop()):
                return True
        return False

    def _end_poll(self, moment: Moment) -> bool:
        """If a new rule ends a poll, and contradicts none of the test's, go back to the poll with that rule."""
        wish = polling.wish_of(self._chip, moment)
        address = wish.poll.address
        guesses = self._chip.around.registers.guesses
        then = moment.state.surroundings.registers
        given = (then.rules or {}).get(address)
        contradicts_test = given is not None and given.fixed_bits & wish.mask
        was_guessed_since = guesses.get(address) != then.guesses.get(address)
        if not wish.mask or contradicts_test or was_guessed_since:
            return False
        rule = polling.rule_for(wish, address, then)
        if rule == guesses.get(address):
            return False
        self._go_back(moment, {**guesses, address: rule})
        return True

    def _go_back(self, moment: Moment, guesses: dict[int, Register]) -> None:
        self._chip.load(moment.state)
        around = self._chip.around
        around.main = moment.thread
        around.main_sleep = None
        around.main_has_arrived = False
        around.registers.guesses = guesses
