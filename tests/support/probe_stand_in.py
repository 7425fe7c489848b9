"""A probe's GDB server with a board behind it, made of our own server and the emulator.

It has the strictest habits of OpenOCD and pyOCD: small packets, register numbers with a gap, few comparators that do
not reach RAM, no software breakpoint in flash, and a core that stays halted on detach.
"""

import contextlib
import struct
import threading
import time

from harness.emulator import registers as r
from harness.emulator.core_view import CoreView
from harness.emulator.cpu import Blueprint
from harness.emulator.faults import explain
from harness.emulator.machine import NEVER, Held, Hung, Stopped
from harness.emulator.memory_map import memory_map
from harness.emulator.system.chip import Surroundings, System
from harness.emulator.system.peripherals import Permission
from harness.firmware.image import Function, Image
from harness.gdb.packets import PointKind, Refused
from harness.gdb.server import Halt, Signal, listen, serve
from harness.isa.instruction import LR, SP

CYCCNT = 0xE000_1004


class ProbeStandIn(CoreView):
    """Serves on loopback at `url`, inside a with block. `violations` lists what would have written to flash.

    Each request waits `latency` seconds. DWT counts one cycle in every `counter_divider`.
    """

    packet_bytes = 2048

    def __init__(self, elf, latency=0.0, reset_command="reset halt", counter_divider=1):
        self.image = image = Image(elf)
        core = image.architecture.core()
        self.layout = memory_map(image, core, None, None)
        super().__init__(System(Blueprint(image, core, self.layout, NEVER // 2, translate=False)))
        self.registers = [  # with a gap after the core's sixteen
            one._replace(number=one.number + 7) if one.number > 15 else one for one in self.registers
        ]
        self.comparators = 4 if core.is_baseline else 6
        self.latency = latency
        self.reset_command = reset_command
        self.is_locked = False
        self.is_running = False
        self.requests = 0
        self.points = []
        self.violations = []
        self.cpu.machine.hold.active = True
        self.cpu.machine.hold.hit_clock = -1
        if counter_divider != 1:
            read = self.chip.peripherals.read
            self.chip.peripherals.read = lambda at, *rest: read(at, *rest) // (counter_divider if at == CYCCNT else 1)
        self.reset()

    def __enter__(self):
        self._listener = listen(0)
        self._listener.settimeout(0.05)
        self.url = f"gdb://127.0.0.1:{self._listener.getsockname()[1]}"
        self._is_open = True
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._is_open = False
        self._thread.join(30)
        self._listener.close()

    def _accept(self):
        while self._is_open:
            with contextlib.suppress(TimeoutError):
                self.connection = self._listener.accept()[0]
                self.is_running = False
                self.points.clear()
                serve(self.connection, self)

    def reset(self):
        top = self.layout.stack_top
        self.cpu.registers[:] = 0
        self.cpu.registers[SP] = top
        around = Surroundings(top, registers=self.chip.registers_at_reset())
        self.chip.peripherals.access = Permission.START_UP  # in which every register acts as RAM
        self.chip.surround(around)
        self.chip.begin(isolated=False)
        self.cpu.start_thread(top)
        self.cpu.jump(self.image.vectors.reset_handler)

    def _trip(self):
        """Count one round trip, and take its time."""
        self.requests += 1
        if self.latency:
            time.sleep(self.latency)

    def read_register(self, register):
        if register.name == "r0":  # once for each `g` packet
            self._trip()
        return super().read_register(register)

    def write_register(self, register, data):
        self._trip()
        super().write_register(register, data)

    def read(self, address, size):
        self._trip()
        if self.is_locked:
            raise Refused
        return super().read(address, size)

    def write(self, address, data):
        self._trip()
        if self.cpu.memory.in_flash(address):
            self.violations.append(address)
        super().write(address, data)

    def insert(self, point):
        self._trip()
        if point.kind is PointKind.SOFTWARE and self.cpu.memory.in_flash(point.address):
            self.violations.append(point)
            raise Refused
        in_use = sum(other.kind is PointKind.HARDWARE for other in self.points)
        if point.kind is not PointKind.SOFTWARE and (point.address >= 0x2000_0000 or in_use == self.comparators):
            raise Refused
        self.points.append(point)

    def remove(self, point):
        self._trip()
        self.points.remove(point)

    def monitor(self, command):
        self._trip()
        if command == self.reset_command:
            self.reset()
        elif command == "resume":
            self.is_running = True
        else:
            raise Refused(f'invalid command name "{command}"')
        return ""

    def resume(self, steps, backwards, is_interrupted):
        self._trip()
        self.chip.stop_at({point.address for point in self.points})
        while not is_interrupted():
            self.cpu.machine.hold.until = self.cpu.meter.instructions + 500_000
            try:
                self.chip.advance()
                return Halt()
            except Held:
                pass
            except Hung:
                time.sleep(0.01)
            except Stopped as stopped:
                self._enter_hard_fault(explain(stopped, self.cpu, self.image, Function("", 0, None), "").address)
        return Halt(Signal.INTERRUPT)

    def _enter_hard_fault(self, site):
        """Do what a core does at a fault, where the emulator only stops."""
        registers = self.cpu.registers
        memory = self.cpu.memory
        frame = struct.pack("<8I", *registers[[0, 1, 2, 3, 12, LR]], site, 1 << 24)
        registers[SP] -= len(frame)
        if memory.holds(int(registers[SP]), len(frame), writable=True):
            memory.write(int(registers[SP]), frame)
        registers[LR] = 0xFFFF_FFF9
        registers[r.IPSR] = 3
        self.cpu.jump(memory.read_word(self.image.vector_table + 12) - 1)
