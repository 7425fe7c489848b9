"""The process of a virtual board: an image in Unicorn, whose port functions are answered from here.

Arguments: the ELF, the descriptor of a listening socket, the core, and its flash as JSON.
"""

import json
import socket
import sys
from collections import deque
from dataclasses import replace

from harness.emulator.engine import Engine
from harness.emulator.faults import explain
from harness.emulator.memory_map import memory_map
from harness.emulator.records import Stopped
from harness.firmware.cores import Core, Flash, core_named
from harness.firmware.image import Function, Image

_ANSWERED = ("mcu_port_init", "mcu_port_read", "mcu_port_write", "mcu_port_cycles", "mcu_agent_reset")


def serve(image: Image, core: Core, connection: socket.socket) -> None:
    assert image.vectors
    engine = Engine(image, core, memory_map(image, None, None), 2**60)
    stack_top, reset = engine.memory.layout.stack_top, image.vectors[1]
    uc, power_on, first = engine.uc, engine.uc.context_save(), engine.isa.arguments[0]
    names = {address: name for name in _ANSWERED if (address := image.address_of(name)) is not None}
    received: deque[int] = deque()
    sent = bytearray()

    address, name = reset, "mcu_agent_reset"
    while True:
        if name == "mcu_agent_reset":
            uc.context_restore(power_on)
            engine.set_register("sp", stack_top)
            address = reset
        try:
            name = names[engine.advance(address, names)]
        except Stopped as stopped:
            connection.sendall(sent)
            sent.clear()
            fault = explain(stopped, engine, image, Function("", reset, None), "")
            handler = image.address_of("mcu_agent_fault")
            if fault.cause.startswith("hang") or handler is None:
                while connection.recv(4096):
                    pass
                return
            lost_stack = engine.register("sp") < engine.memory.layout.ram[0][0] + 64
            engine.set_register(first, 0 if lost_stack else fault.address or 0)
            engine.set_register("sp", stack_top)
            engine.isa.leave_it(uc)
            address, name = handler, ""
            continue

        address = engine.register(engine.isa.link) & ~1
        if name == "mcu_port_cycles":
            engine.set_register(first, int(engine.machine["cycles"]) % 2**32)
        elif name == "mcu_port_write":
            sent.append(engine.register(first) & 0xFF)
        if sent and (name == "mcu_port_read" or sent[-1] == ord("\n")):
            connection.sendall(sent)
            sent.clear()
        if name == "mcu_port_read":
            received.extend(b"" if received else connection.recv(4096))
            if not received:
                return
            engine.set_register(first, received.popleft())


if __name__ == "__main__":
    client = socket.socket(fileno=int(sys.argv[2])).accept()[0]
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    serve(Image(sys.argv[1]), replace(core_named(sys.argv[3]), flash=Flash(**json.loads(sys.argv[4]))), client)
