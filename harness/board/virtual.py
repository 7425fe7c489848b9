"""The process of a virtual board: an image in the emulator, whose port functions are answered from here."""

import socket
from collections import deque

from harness.board.stand_ins import accept_host
from harness.emulator.cpu import Blueprint
from harness.emulator.faults import explain
from harness.emulator.machine import NEVER, Hung, Stopped
from harness.emulator.memory_map import memory_map
from harness.emulator.system.chip import Surroundings, System
from harness.firmware.boards import core_at
from harness.firmware.chips import fitted
from harness.firmware.image import Function, Image
from harness.isa.cores import Core
from harness.isa.sets import instruction_set_of

_ANSWERED = ("mcu_port_init", "mcu_port_read", "mcu_port_write", "mcu_port_cycles", "mcu_agent_reset")
_FAULT_FRAME_BYTES = 64  # with less stack than this left, a core could not have saved where it faulted


class _VirtualBoard:
    """An emulated chip that stops at each function of the port, so that its work is done here."""

    def __init__(self, image: Image, core: Core, line: socket.socket) -> None:
        assert image.vectors
        self._image = image
        self._line = line
        self._isa = instruction_set_of(core)
        self._layout = memory_map(image, core, None, None)
        self._chip = System(Blueprint(image, core, self._layout, NEVER // 2, translate=True))
        self._cpu = self._chip.cpu
        self._reset_handler = image.vectors.reset_handler
        self._answered = {address: name for name in _ANSWERED if (address := image.address_of(name)) is not None}
        self._chip.stop_at(self._answered)
        self._to_chip: deque[int] = deque()
        self._to_host = bytearray()

    def serve(self) -> None:
        """Run the firmware from reset until the host closes the line."""
        self._reset()
        while True:
            try:
                self._chip.advance()
            except Stopped as stopped:
                self._flush()
                handler = self._image.address_of("mcu_agent_fault")
                if isinstance(stopped, Hung) or handler is None:
                    while self._line.recv(4096):  # stay as silent as a board that has hung
                        pass
                    return
                self._enter_fault_handler(stopped, handler)
                continue
            if not self._answer(self._answered[self._cpu.position.pc]):
                return

    def _answer(self, function: str) -> bool:
        """Do the work of a port function, and go back to its caller. Return False if the host has closed the line."""
        registers = self._cpu.registers
        first = self._isa.arguments[0]  # which also takes the result
        self._cpu.branch(int(registers[self._isa.link]) & ~1)
        match function:
            case "mcu_port_read":
                if not self._to_chip:
                    self._flush()
                    self._to_chip.extend(self._line.recv(4096))
                if not self._to_chip:
                    return False
                registers[first] = self._to_chip.popleft()
            case "mcu_port_write":
                byte = int(registers[first]) & 0xFF
                self._to_host.append(byte)
                if byte == ord("\n"):  # firmware without the agent may never read
                    self._flush()
            case "mcu_port_cycles":
                registers[first] = self._cpu.meter.cycles % 2**32
            case "mcu_agent_reset":
                self._reset()
        return True

    def _flush(self) -> None:
        if self._to_host:
            self._line.sendall(self._to_host)
            self._to_host.clear()

    def _reset(self) -> None:
        stack_top = self._layout.stack_top
        self._cpu.registers[:] = 0
        self._cpu.registers[self._isa.sp] = stack_top
        self._chip.surround(Surroundings(stack_top, registers=self._chip.registers_at_reset()))
        self._chip.begin(isolated=False)
        self._cpu.start_thread(stack_top)
        self._cpu.jump(self._reset_handler)

    def _enter_fault_handler(self, stopped: Stopped, handler: int) -> None:
        """Call the agent's handler as start-up code does: on a new stack, and with the PC, or 0 if that is lost."""
        registers = self._cpu.registers
        fault = explain(stopped, self._cpu, self._image, Function("", self._reset_handler, None), "")
        is_stack_lost = registers[self._isa.sp] < self._layout.ram[0][0] + _FAULT_FRAME_BYTES
        registers[self._isa.arguments[0]] = 0 if is_stack_lost else fault.address or 0
        registers[self._isa.sp] = self._layout.stack_top
        self._cpu.jump(handler)


def main(arguments: list[str]) -> None:
    elf, descriptor, board = arguments
    line = accept_host(descriptor)
    image = Image(elf)
    _VirtualBoard(image, fitted(core_at(board), image), line).serve()
