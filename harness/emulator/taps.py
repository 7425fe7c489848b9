"""Count the cycles of each layer of a prediction, and copy its results before a later layer reuses their memory."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from harness.calling.layers import Tap
from harness.emulator.cpu import Cpu
from harness.target.results import LayerResults


@contextlib.contextmanager
def tapped(cpu: Cpu, taps: Sequence[Tap], layers: Sequence[LayerResults]) -> Iterator[None]:
    """Fill `layers` from the one batch that runs inside the with block."""
    try:
        _Tapper(cpu, taps, layers).observe()
        yield
    finally:
        cpu.observe({})


class _Tapper:
    """Waits for the next layer's function to be called, and then for that very call to return.

    Calls that are made meanwhile belong to the open layer, even if another layer has the same function.
    """

    def __init__(self, cpu: Cpu, taps: Sequence[Tap], layers: Sequence[LayerResults]) -> None:
        self._cpu = cpu
        self._taps = taps
        self._layers = layers
        self._addresses = {tap.function for tap in taps}  # and each return address, once it is known
        self._row = -1
        self._number = 0  # of the layer that is open, or that comes next
        self._end: tuple[int, int] | None = None  # the return address and the stack pointer of the open layer
        self._start_cycles = 0

    def observe(self) -> None:
        """Have the core report each arrival at a layer's function, or at a known return address."""
        self._cpu.observe(dict.fromkeys(self._addresses, self._reached))

    def _reached(self, address: int) -> None:
        cpu = self._cpu
        if not cpu.code.is_counting:  # an audit is running rows again
            return
        if cpu.batch.row != self._row:
            self._row = cpu.batch.row
            self._number = 0
            self._end = None
        stack_pointer = int(cpu.registers[cpu.isa.sp])
        now = self._cycles_before(cpu.memory.return_address if address == cpu.detour else address)
        if self._end == (address, stack_pointer):
            self._close(now)
        if self._end is None and self._number < len(self._taps) and address == self._taps[self._number].function:
            return_address = int(cpu.registers[cpu.isa.link]) & ~1
            if return_address == cpu.memory.return_address:  # a tail call, with which the prediction ends
                cpu.registers[cpu.isa.link] += cpu.detour - return_address
                return_address = cpu.detour
            self._end = return_address, stack_pointer
            self._start_cycles = now
            if return_address not in self._addresses:
                self._addresses.add(return_address)
                self.observe()

    def _cycles_before(self, address: int) -> int:
        """Return the cycles up to an instruction. They include the branch to it, as a plain call counts its return."""
        cpu = self._cpu
        if cpu.position.step:  # inside a block, which was paid for as a whole
            return cpu.meter.cycles - cpu.code.cycles_from(address)
        edge = cpu.code.edge(cpu.code.current, address, bool(cpu.position.taken))
        return cpu.meter.cycles + sum(cycles for _, cycles in edge.branch_charges)

    def _close(self, now: int) -> None:
        """Note the cycles and the outputs of the open layer, which has just returned."""
        tap = self._taps[self._number]
        layer = self._layers[self._number]
        layer.counts[self._row] = now - self._start_cycles
        for tensor, spec, address in zip(layer.outputs, tap.outputs, tap.addresses, strict=False):
            data = self._cpu.memory.read_checked(address, spec.nbytes)
            tensor[self._row] = np.frombuffer(data, spec.dtype).reshape(spec.shape)
        self._number += 1
        self._end = None
