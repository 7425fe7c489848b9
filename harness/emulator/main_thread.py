"""Run the firmware from reset, and on from wherever it was stopped. What start-up lacks to go on is guessed."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import replace

from harness.emulator import start_up, uncleared
from harness.emulator.batches import Batches
from harness.emulator.machine import Hung, Stop, Stopped
from harness.emulator.pages import PAGE
from harness.emulator.system import polling
from harness.emulator.system.chip import State, Surroundings, System
from harness.emulator.system.control import ResetRequested
from harness.emulator.system.moments import Moment, Stalled
from harness.emulator.system.rules import Register
from harness.emulator.system.stubs import guessed_stub
from harness.errors import HarnessError
from harness.firmware.image import Function, Image

_MOST_GUESSES = 100
_MOST_SUSPECTS = 6
_MOST_FLAGS = 3
_SHORT_START = 1_000_000  # instructions; a longer one is not repeated for every bit
_LONGEST_TRIAL = 20_000_000  # cycles
_MOST_RESETS = 3
# Vendors put calibration, serial numbers and option bytes in flash of its own, somewhere here.
_FACTORY_DATA = range(0x0080_0000, 0x2000_0000)
_NEAR_RAM = 0x1_0000  # a read this close to RAM has missed a variable


class MainThread:
    def __init__(self, chip: System, batches: Batches, image: Image) -> None:
        self._chip = chip
        self._batches = batches
        self._image = image

    def reset(self) -> None:
        """Put the core at the reset handler."""
        chip, cpu = self._chip, self._chip.cpu
        assert self._image.vectors
        cpu.registers[:] = 0
        start_up.reset_core(chip)
        cpu.jump(self._image.vectors[1])
        chip.around.main = cpu.suspend()

    def run(self, stops: Collection[int], cycles: int | None, goal: str) -> None:
        """Run to one of the addresses, or for so many cycles. `goal` names that in a message."""
        chip, image = self._chip, self._image
        until = None if cycles is None else chip.around.clock + cycles
        try:
            reached = self._run_past_main({*stops}, until)
        except Stopped as stopped:
            start = image.vectors[1] if image.vectors else 0
            symbol = image.function_at(start)
            guessed = "".join(f"\n    {line}" for line in described(chip))
            fault = self._batches.fault(
                stopped, Function(symbol.display_name if symbol else f"{start:#x}", start, None)
            )
            fault.args = (f"{fault}\n  {goal}{', having guessed' * bool(guessed)}{guessed}",)
            raise fault from None
        if reached == chip.main_end:
            raise HarnessError(f"the reset handler of {image.name} returned {goal}; boot=False skips it")

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Around a run whose changes stay, for an image whose .bss was not cleared."""
        around = self._chip.around
        if around.uncleared is None:
            yield
            return
        with uncleared.tracked(self._chip.cpu, around.uncleared) as outcome:
            yield
        self._chip.around.uncleared = outcome[0] if outcome else None

    def _run_past_main(self, stops: set[int], until: int | None) -> int | None:
        """On the way, see what start-up code has made of .bss."""
        chip, main = self._chip, self._image.address_of("main")
        if not chip.around.has_started:
            reached = self._run_guessing(stops | {main or chip.main_end}, until)
            if reached == main or main is None or self._image.debug.inlined("main"):
                chip.around.has_started = True
                chip.around.uncleared = uncleared.find(chip.cpu, self._image)
            if reached in stops or reached != main:
                return reached
        with self.setting_up():
            return self._run_guessing(stops, until)

    def _run_guessing(self, stops: set[int], until: int | None) -> int | None:
        chip = self._chip
        if chip.around.is_in_service:
            return chip.run_main(stops, until)
        start = chip.save()
        resets = 0
        suspects: list[Moment] = []
        chip.moments.patient.clear()
        for _ in range(_MOST_GUESSES):
            try:
                return chip.run_main(stops, until)
            except ResetRequested:
                resets += 1
                if chip.around.has_started or resets > _MOST_RESETS:
                    raise
                self._reset_chip()
            except Stopped as stopped:
                if self._guess_erased(stopped, start) or self._guess_rom_call(stopped, start):
                    continue
                if not self._has_given_up(stopped):
                    raise
                if not (self._guess_rule(stopped, suspects) or self._guess_flag(stopped, start, stops, until)):
                    raise
        raise Stopped(f"start-up is still stuck after {_MOST_GUESSES} guesses; stub the function that sets the chip up")

    def _has_given_up(self, stopped: Stopped) -> bool:
        """After main, only a hang or a trap may be a driver's doing. No guess may lead around any other fault."""
        is_trap = self._chip.cpu.machine.stop == Stop.SERVE
        return isinstance(stopped, Hung | Stalled) or is_trap or not self._chip.around.has_started

    def _reset_chip(self) -> None:
        """Start-up code resets a new chip once it has written its option bytes, which it must then find there."""
        chip = self._chip
        old, new = chip.around.registers, chip.registers_at_reset()
        new.values |= {address: value for address, value in old.values.items() if address & -PAGE in old.erased}
        new.rules, new.guesses, new.erased = old.rules, old.guesses, old.erased
        chip.around.registers = new
        chip.surround(chip.around)
        self.reset()

    def _guess_erased(self, stopped: Stopped, start: State) -> bool:
        """Take a page outside the image for erased flash, and go back to the start."""
        chip, machine, memory = self._chip, self._chip.cpu.machine, self._chip.cpu.memory
        address = machine.detail
        if stopped.cause or machine.stop != Stop.BAD_READ or address not in _FACTORY_DATA:
            return False
        if memory.shares_page_with_memory(address) or any(
            low - _NEAR_RAM <= address < high + _NEAR_RAM for low, high in memory.layout.ram
        ):
            return False
        self._start_again(start, chip.around)
        chip.around.registers.erased |= {address & -PAGE}
        memory.map_devices(address, address + 1)
        return True

    def _guess_rom_call(self, stopped: Stopped, start: State) -> bool:
        """Skip a function that has followed a pointer from an erased page, where a chip has its vendor's ROM."""
        chip, image, machine = self._chip, self._image, self._chip.cpu.machine
        if stopped.cause or not image.traits.has_vector_table or machine.stop not in (Stop.BAD_READ, Stop.NO_THUMB):
            return False
        function = image.function_at(machine.site)
        erased = chip.around.registers.erased
        readers = [image.function_at(site) for at, site in chip.peripherals.unknown.items() if at & -PAGE in erased]
        essential = (image.address_of("main"), image.vectors and image.vectors[1])
        if function is None or function not in readers or function.address in essential:
            return False
        self._start_again(start, chip.around)
        stub = guessed_stub(function.address, function.display_name)
        chip.surround(replace(chip.around, stubs={**chip.around.stubs, stub.address: stub}))
        return True

    def _guess_flag(self, stopped: Stopped, start: State, stops: set[int], until: int | None) -> bool:
        """Firmware may look at a register only once, and give up. Try the last few with one more bit set."""
        chip, failed = self._chip, self._chip.around
        site = stopped.site if stopped.cause else chip.cpu.machine.site
        addresses = [at for at in chip.peripherals.unknown if at & -PAGE not in failed.registers.erased]
        if failed.calls_python or failed.clock - start.surroundings.clock > _LONGEST_TRIAL // 2:
            return False

        def with_flag(address: int, ones: int) -> None:
            self._start_again(start, failed)
            old = failed.registers.guesses.get(address, Register())
            chip.around.registers.guesses = {**failed.registers.guesses, address: replace(old, ones=old.ones | ones)}

        def gets_further(address: int, ones: int) -> bool:
            with_flag(address, ones)
            try:
                return chip.run_main(stops, until) != chip.main_end
            except Stopped as again:
                is_elsewhere = (again.site if again.cause else chip.cpu.machine.site) != site
                is_hopeful = isinstance(again, Stalled) or chip.cpu.machine.stop == Stop.BAD_READ
                return is_elsewhere and is_hopeful and chip.around.retired > failed.retired

        chip.moments.patient.clear()  # or each trial would sit through the same hang
        with polling.undone(chip):
            chip.cpu.meter.max_cycles = min(chip.cpu.meter.max_cycles, _LONGEST_TRIAL)
            is_short = failed.retired - start.surroundings.retired < _SHORT_START
            flags = [
                (address, 1 << bit) for bit in range(32 if is_short else 1) for address in addresses[::-1][:_MOST_FLAGS]
            ]
            found = next((flag for flag in flags if gets_further(*flag)), None)
        if found:
            with_flag(*found)
        return found is not None

    def _start_again(self, start: State, known: Surroundings) -> None:
        """Go back to where the run began, with all that has been guessed since."""
        chip = self._chip
        chip.load(start)
        chip.around.registers.guesses = known.registers.guesses
        chip.around.registers.erased = known.registers.erased
        chip.surround(replace(chip.around, stubs=known.stubs))

    def _guess_rule(self, stopped: Stopped, suspects: list[Moment]) -> bool:
        """Go back to a moment of a poll, with the rule that ends it.

        Firmware may give up on one poll and fail after a later one, so `suspects` keeps those that are still to try.
        """
        chip = self._chip
        if isinstance(stopped, Stalled):
            moment = chip.moments.kept[-1]
            suspects += chip.moments.kept[:-1]
            if not self._grant(moment):
                chip.moments.patient |= {stopped.site or 0, *(poll.site for poll in (moment.poll, *moment.others))}
                self._go_back(moment, chip.around.registers.guesses)
            return True
        suspects += chip.moments.kept
        del suspects[:-_MOST_SUSPECTS]
        while suspects:
            if self._grant(suspects.pop()):
                return True
        return False

    def _grant(self, moment: Moment) -> bool:
        """If a new rule ends a poll, and contradicts none of the test's, go back to it with that rule."""
        wish = polling.wish_of(self._chip, moment)
        address = wish.poll.address
        guesses = self._chip.around.registers.guesses
        known = moment.state.surroundings.registers
        given = (known.rules or {}).get(address)
        if (
            not wish.mask
            or (given and given.fixed_bits & wish.mask)
            or guesses.get(address) != known.guesses.get(address)
        ):
            return False
        rule = polling.rule_for(wish, address, known)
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


def described(chip: System) -> list[str]:
    """What start-up has guessed, as text that is the same in every run."""
    registers = chip.around.registers
    return [
        *(f"register {address:#010x}: {rule!r}" for address, rule in sorted(registers.guesses.items())),
        *(f"the page at {page:#010x} is erased flash" for page in sorted(registers.erased)),
        *sorted(stub.description for stub in chip.around.stubs.values() if stub.is_guess),
    ]
