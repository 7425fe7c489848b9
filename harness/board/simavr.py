"""The process of a simavr board. The stock program garbles UART output, so this drives the library."""

import ctypes
import ctypes.util
import select
import socket
import sys
from collections import deque
from collections.abc import Callable
from ctypes import c_int, c_uint32, c_void_p
from typing import Any

import numba
import numpy as np

from harness.board.stand_ins import accept_host
from harness.firmware.image import Image

_INPUT, _OUTPUT, _XON, _XOFF = range(4)  # UART_IRQ_* in avr_uart.h
_DONE = 6  # cpu_Done in sim_avr.h; cpu_Crashed follows it
_SLICE = 10_000  # instructions between looks at the socket
_IDLE_POLLS = _SLICE // 10  # of the empty UART in one slice, by firmware that does nothing else
_IDLE_SECONDS = 0.1
# The fields of the array in which the callbacks note the state of the UART's receiver.
_HAS_ROOM = 0
_POLLS = 1


def _compiled(compiler: Any, signature: str) -> Callable[[Any], Any]:
    """Return a decorator that compiles a function with `numba.njit` or `numba.cfunc`, and caches it if it can."""

    def decorate(function: Any) -> Any:
        try:
            return compiler(signature, cache=True)(function)
        except RuntimeError:  # neither the package nor the home is writable
            return compiler(signature)(function)

    return decorate


@_compiled(numba.njit, "int32(int64, FunctionType(int32(int64)), int64)")
def _run(avr: int, step: Any, instructions: int) -> int:
    """Run so many instructions, or until the chip stops, and return simavr's state of it."""
    state = 0
    for _ in range(instructions):
        state = step(avr)
        if state >= _DONE:
            break
    return state


# simavr raises XON at each read of the UART's status while no input waits, which is too often for a Python callback.
@_compiled(numba.cfunc, "void(voidptr, uint32, CPointer(int64))")
def _on_xon(irq: int, value: int, receiver: Any) -> None:
    receiver[_HAS_ROOM] = 1
    receiver[_POLLS] += 1


@_compiled(numba.cfunc, "void(voidptr, uint32, CPointer(int64))")
def _on_xoff(irq: int, value: int, receiver: Any) -> None:
    if value:
        receiver[_HAS_ROOM] = 0


class _StepFunction(numba.types.WrapperAddressProtocol):  # type: ignore[misc]
    """simavr's `avr_run`, which runs one instruction, in a form that compiled code can take as an argument."""

    def __init__(self, function: Any) -> None:
        self._address = ctypes.cast(function, c_void_p).value

    def __wrapper_address__(self) -> int | None:
        return self._address

    def signature(self) -> Any:
        return numba.int32(numba.int64)


def _make_chip(library: ctypes.CDLL, chip: str, image: Image) -> c_void_p:
    library.avr_make_mcu_by_name.restype = c_void_p
    avr = c_void_p(library.avr_make_mcu_by_name(chip.encode()))
    if not avr:
        sys.exit(f"simavr has no chip called {chip}")
    library.avr_init(avr)
    for section in image.sections:
        if section.data:
            library.avr_loadcode(avr, section.data, len(section.data), section.load_address)
    # AVR_IOCTL_UART_SET_FLAGS. With no flags the UART neither prints nor sleeps.
    library.avr_ioctl(avr, int.from_bytes(b"uas0"), ctypes.byref(c_uint32(0)))
    return avr


def _serve(image: Image, chip: str, line: socket.socket) -> None:
    """Run the chip, with UART0 joined to the line, until the host closes that."""
    library = ctypes.CDLL(ctypes.util.find_library("simavr"))
    avr = _make_chip(library, chip, image)
    library.avr_io_getirq.restype = c_void_p
    irqs = [c_void_p(library.avr_io_getirq(avr, int.from_bytes(b"uar0"), number)) for number in range(4)]
    to_chip: deque[int] = deque()
    to_host = bytearray()
    receiver = np.zeros(2, np.int64)

    @ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_void_p)
    def on_output(irq: int, value: int, _: object) -> None:
        to_host.append(value & 0xFF)

    library.avr_irq_register_notify(irqs[_OUTPUT], on_output, None)
    library.avr_irq_register_notify(irqs[_XON], c_void_p(_on_xon.address), c_void_p(receiver.ctypes.data))
    library.avr_irq_register_notify(irqs[_XOFF], c_void_p(_on_xoff.address), c_void_p(receiver.ctypes.data))
    step = _StepFunction(library.avr_run)
    while True:
        receiver[_POLLS] = 0
        if _run(avr.value, step, _SLICE) >= _DONE:
            library.avr_reset(avr)  # a chip would run on through empty flash to its reset vector
        # A board that only waits for input sleeps, or a few of them would leave no processor for the one at work.
        is_idle = receiver[_POLLS] > _IDLE_POLLS and not to_host
        if to_host:
            line.sendall(to_host)
            to_host.clear()
        if not to_chip and select.select([line], [], [], _IDLE_SECONDS if is_idle else 0)[0]:
            to_chip.extend(line.recv(4096))
            if not to_chip:
                return
        while to_chip and receiver[_HAS_ROOM]:
            library.avr_raise_irq(irqs[_INPUT], c_int(to_chip.popleft()))


def main(arguments: list[str]) -> None:
    elf, descriptor, chip = arguments
    line = accept_host(descriptor)
    _serve(Image(elf), chip, line)
