"""The process of a virtual board: an image in the emulator, whose port functions are answered from here.

Arguments: the ELF, the descriptor of a listening socket, and the core, chip or board folder.
"""

import socket
import sys
from collections import deque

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


def serve(image: Image, core: Core, connection: socket.socket) -> None:
    assert image.vectors
    isa = instruction_set_of(core)
    layout = memory_map(image, core, None, None)
    chip = System(Blueprint(image, core, layout, NEVER // 2, translate=True))
    cpu, registers = chip.cpu, chip.cpu.registers
    first = isa.arguments[0]
    reset = image.vectors[1]
    names = {address: name for name in _ANSWERED if (address := image.address_of(name)) is not None}
    chip.stop_at(names)
    received: deque[int] = deque()
    sent = bytearray()

    name = "mcu_agent_reset"
    while True:
        if name == "mcu_agent_reset":
            registers[:] = 0
            registers[isa.sp] = layout.stack_top
            chip.surround(Surroundings(layout.stack_top, registers=chip.registers_at_reset()))
            chip.begin(isolated=False)
            cpu.start_thread(layout.stack_top)
            cpu.jump(reset)
        try:
            chip.advance()
        except Stopped as stopped:
            connection.sendall(sent)
            sent.clear()
            handler = image.address_of("mcu_agent_fault")
            if isinstance(stopped, Hung) or handler is None:
                while connection.recv(4096):
                    pass
                return
            fault = explain(stopped, cpu, image, Function("", reset, None), "")
            lost_stack = registers[isa.sp] < layout.ram[0][0] + 64
            registers[first] = 0 if lost_stack else fault.address or 0
            registers[isa.sp] = layout.stack_top
            cpu.jump(handler)
            name = ""
            continue

        name = names[cpu.position.pc]
        cpu.branch(int(registers[isa.link]) & ~1)
        if name == "mcu_port_cycles":
            registers[first] = cpu.meter.cycles % 2**32
        elif name == "mcu_port_write":
            sent.append(int(registers[first]) & 0xFF)
        if sent and (name == "mcu_port_read" or sent[-1] == ord("\n")):
            connection.sendall(sent)
            sent.clear()
        if name == "mcu_port_read":
            received.extend(b"" if received else connection.recv(4096))
            if not received:
                return
            registers[first] = received.popleft()


if __name__ == "__main__":
    client = socket.socket(fileno=int(sys.argv[2])).accept()[0]
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    firmware = Image(sys.argv[1])
    serve(firmware, fitted(core_at(sys.argv[3]), firmware), client)
