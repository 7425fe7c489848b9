"""An Input whose values arrive one at a time, each with a read of a peripheral's register."""

from harness.calling.plan import Argument
from harness.calling.values import Array
from harness.emulator.machine import BatchRecord, Stopped


class Feed:
    def __init__(self, argument: Argument, rows: Array, batch: BatchRecord) -> None:
        self.form = argument.form
        self._batch = batch
        raw = rows[:, argument.offset : argument.offset + self.form.nbytes]
        self._samples = raw.copy().view(f"<u{self.form.item_bytes}")
        self._row, self._taken = -1, 0
        self.was_read = False

    def __call__(self) -> int:
        row = self._batch.row
        self._row, self._taken, self.was_read = row, self._taken * (row == self._row) + 1, True
        if self._taken > self._samples.shape[1]:
            raise Stopped(f"it reads {self.form.name} more than the {self._taken - 1:,} time(s) that its Input has")
        return int(self._samples[row, self._taken - 1]) << 8 * (self.form.within[1] & 3) & 0xFFFF_FFFF
