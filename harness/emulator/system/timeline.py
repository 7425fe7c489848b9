"""Keep the present surroundings and their time, and give each row of an isolated run its own copy of them.

*Time* is counted in cycles since reset, and is part of the state. The meter's count is not, as it runs on through every
run and every restored state.

The driver starts rows without telling Python. So the surroundings are brought up to date lazily, by `now`, with which
each of Python's turns starts.
"""

from harness.emulator.cpu import Cpu
from harness.emulator.system.peripherals import Peripherals
from harness.emulator.system.sleep import Sleeper
from harness.emulator.system.stacks import Stacks
from harness.emulator.system.state import State, Surroundings


class Timeline:
    """Holds the present surroundings, and converts the meter's counts to their time."""

    def __init__(
        self, cpu: Cpu, around: Surroundings, peripherals: Peripherals, stacks: Stacks, sleeper: Sleeper
    ) -> None:
        self.around = around
        self.row_start: Surroundings | None = None  # what every row starts from, during an isolated run
        self.has_served = False  # Python has had a part in this run; most calls give it none, and are quicker for it
        self._cpu = cpu
        self._peripherals = peripherals
        self._stacks = stacks
        self._sleeper = sleeper
        self._row = 0  # the row that `around` belongs to
        # The meter's counts when the surroundings' own were right.
        self._first_cycles = 0
        self._first_instructions = 0
        peripherals.use(around.registers)

    def save(self) -> State:
        return State(self._cpu.memory.ram.copy(), self._cpu.registers.copy(), self.around.copy())

    def surround(self, around: Surroundings) -> None:
        self.around = around
        self._peripherals.use(around.registers)

    def begin(self, isolated: bool) -> None:
        """Start a run. If it is `isolated`, each row will get a fresh copy of the present surroundings."""
        meter = self._cpu.meter
        self.row_start = self.around.copy() if isolated else None
        self._row = self._cpu.batch.row = -1
        self._first_cycles = meter.cycles
        self._first_instructions = meter.instructions
        self._peripherals.registers = self.around.registers
        self._peripherals.shortcuts.row_start = self.row_start.registers if self.row_start else None
        if self.has_served:
            self.has_served = False
            self._sleeper.wakes = 0
            self._stacks.start_row()
            self._peripherals.shortcuts.clear()
            self._peripherals.polls.start_row(-1)
            self._peripherals.forget_reads()

    def end(self) -> None:
        """Finish a run: add its time to the surroundings, or if it was isolated, put back those that it found."""
        meter = self._cpu.meter
        if self.row_start is None:
            if self.has_served:
                self._peripherals.catch_up()
            self.around.clock += meter.cycles - self._first_cycles
            self.around.retired += meter.instructions - self._first_instructions
        else:
            self.surround(self.row_start)
            self.row_start = None
            self._cpu.batch.undoes = False

    def now(self) -> int:
        """Return the time, after bringing the surroundings up to date with what compiled code has done."""
        self.has_served = True
        if self._cpu.batch.row != self._row:
            self._start_row()
        self._peripherals.catch_up()
        return self.around.clock + self._cpu.meter.cycles - self._first_cycles

    def retired(self) -> int:
        """Return how many instructions have run since reset."""
        return self.around.retired + self._cpu.meter.instructions - self._first_instructions

    def _start_row(self) -> None:
        batch = self._cpu.batch
        self._row = batch.row
        self._sleeper.wakes = 0
        self._stacks.start_row()
        self._peripherals.polls.start_row(batch.row)
        if self.row_start is None:
            return
        last = self.around.registers
        self._first_cycles = batch.start_cycles
        self._first_instructions = batch.start_instructions
        self.around = self.row_start.copy()
        fresh = self._peripherals.registers = self.around.registers  # the shortcuts hold for every row
        self._peripherals.forget_reads()
        if last.mpu is not fresh.mpu or last.transfers is not fresh.transfers:
            self._peripherals.set_bars()
