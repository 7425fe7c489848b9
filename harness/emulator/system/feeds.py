"""An Input whose values arrive one at a time, each with a read of a peripheral's register."""

import numpy as np

from harness.calling.plan import Argument
from harness.calling.values import Array
from harness.emulator.machine import BatchRecord, Stopped
from harness.emulator.unicorn.devices import Samples
from harness.native import address_of


class Feed:
    """The values of such an Input for a whole batch. Calling it returns the register's next word in the running row."""

    def __init__(self, argument: Argument, rows: Array, batch: BatchRecord) -> None:
        self.form = argument.form
        self.was_read = False
        self._batch = batch
        raw = rows[:, argument.offset : argument.offset + self.form.nbytes]
        values = raw.copy().view(f"<u{self.form.item_bytes}")
        self._words = values.astype(np.uint32) << np.uint32(8 * (self.form.within[1] & 3))
        # The compiled hooks take values too, so they share this record of how many are gone.
        self.samples = Samples(words=address_of(self._words), per_row=values.shape[1], row=-1)

    def __call__(self) -> int:
        samples = self.samples
        self.was_read = True
        if samples.row != self._batch.row:
            samples.row = self._batch.row
            samples.taken = 0
        if samples.taken == samples.per_row:
            values = "1 value" if samples.per_row == 1 else f"{samples.per_row:,} values"
            raise Stopped(f"it reads {self.form.name} more often than its Input allows, which has {values}")
        samples.taken += 1
        return int(self._words[samples.row, samples.taken - 1])
