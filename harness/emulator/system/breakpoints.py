"""The addresses before which the Cpu must return to Python, and what Python does at them."""

from collections.abc import Collection, Mapping

from harness.emulator.cpu import Cpu
from harness.emulator.system.heap import Heap
from harness.emulator.system.pico.rom import Routine
from harness.emulator.system.timeline import Timeline


class Breakpoints:
    """Keeps the Cpu's breakpoints in step with the stubs, the heap, the ROM's routines and the places to stop at."""

    def __init__(
        self, cpu: Cpu, timeline: Timeline, heap: Heap, routines: Mapping[int, Routine], fixed: Collection[int]
    ) -> None:
        """`fixed` are addresses that the caller handles itself."""
        self.stops: Collection[int] = ()  # where the run is to end
        self.stubs_run: set[int] = set()  # by address, in this run
        self.routines_run = 0  # in this run
        self._cpu = cpu
        self._timeline = timeline
        self._heap = heap
        self._routines = routines
        self._fixed = {*fixed, *routines}
        self.update()

    def stop_at(self, addresses: Collection[int]) -> None:
        self.stops = addresses
        self.update()

    def update(self) -> None:
        """Give the Cpu its breakpoints. That is due whenever the stubs have changed."""
        self._cpu.set_breakpoints({*self._fixed, *self.stops, *self._timeline.around.stubs, *self._heap.breakpoints})

    def forget_last_run(self) -> None:
        self.stubs_run.clear()
        self.routines_run = 0

    def serve(self, address: int) -> None:
        """Run the stub or ROM routine at an address and return from it. If there is none, let the code there run."""
        cpu = self._cpu
        around = self._timeline.around
        if self._heap.on_breakpoint(address, around):
            self.update()
        if stub := around.stubs.get(address):
            self.stubs_run.add(address)
            stub.run(cpu)
        elif routine := self._routines.get(address):
            self.routines_run += 1
            routine()
        else:
            cpu.position.passing = True
            return
        cpu.branch(int(cpu.registers[cpu.isa.link]) & ~1)
