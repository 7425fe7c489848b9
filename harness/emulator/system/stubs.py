"""A *stub* is a value or a Python function that stands in for a function of the firmware."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from harness.calling.expressions import Expressions
from harness.calling.packing import Packer, unpack
from harness.calling.values import Array
from harness.emulator.cpu import Cpu
from harness.emulator.system.rules import describe
from harness.errors import HarnessError
from harness.firmware.abi import ABIS, Locations, slot_of
from harness.firmware.conventions import VARIADIC
from harness.firmware.dwarf import WORD
from harness.firmware.symbols import last_word
from harness.firmware.types import CType, TypeKind

_MOST_CYCLES = 2**40
_WORDS_WITHOUT_DWARF = 4  # so many arguments a function is given if their types are not known


class _ArgumentPlace(NamedTuple):
    """Where a stub finds one argument."""

    words: Locations
    referenced_bytes: int  # the argument's size if those words hold its address, and otherwise 0


@dataclass(frozen=True)
class Stub:
    """What to do in place of one function."""

    address: int
    name: str
    description: str  # for a baseline, so it is the same in every run
    cycles: int | None  # that the function takes, if the test has said
    places: list[_ArgumentPlace]
    value_words: Locations | None  # None if the result goes to memory, whose address is the first argument
    result: bytes | Callable[[list[Array]], bytes]  # or a function from the bytes of each argument to those
    is_guess: bool = False  # start-up has made it, to get past a function that needs a vendor's ROM

    def run(self, cpu: Cpu) -> None:
        """Take the arguments and leave the result, as the function would."""
        arguments = []
        for words, referenced_bytes in self.places:
            data = b"".join(map(cpu.argument_word, words))
            if referenced_bytes:
                data = cpu.memory.read_checked(int.from_bytes(data, "little"), referenced_bytes)
            arguments.append(np.frombuffer(data, np.uint8))
        cpu.meter.cycles += self.cycles or 0
        result_address = arguments.pop(0).view("<u4").item() if self.value_words is None else None
        data = self.result(arguments) if callable(self.result) else self.result
        if result_address is not None:
            cpu.memory.write_checked(result_address, data)
        for number, name in enumerate(self.value_words or ()):
            cpu.registers[cpu.isa.registers[str(name)]] = int.from_bytes(data[4 * number : 4 * number + 4], "little")


def guessed_stub(address: int, name: str) -> Stub:
    """Return the stub by which start-up skips a function of a Cortex-M image."""
    return Stub(address, name, f"{name} is skipped, and returns 0", None, [], ("r0",), bytes(4), is_guess=True)


def make_stub(expressions: Expressions, name: str, result: Any, cycles: int | None) -> Stub:
    """Return a stub that gives `result`, or calls it with the arguments as numbers, addresses and dicts."""
    if cycles is not None:
        if not (isinstance(cycles, numbers.Real) and 0 <= cycles < _MOST_CYCLES and cycles % 1 == 0):
            raise HarnessError(f"the cycles of the stub for {name} are a whole number, 0 or more; got {cycles!r}")
        cycles = int(cycles)
    image = expressions.image
    function = image.function(name)
    if copies := image.debug.inlined(last_word(name)):
        raise HarnessError(
            f"a stub would miss the copy of {name} that is inlined in {image.frames(copies[0])[-1]}; "
            "stub that caller, or give its registers a rule"
        )
    obstacle = function.signature.obstacle if function.signature else None
    if callable(result) and obstacle and obstacle is not VARIADIC:  # the named arguments of such a function are sound
        raise HarnessError(f"a Python stub could be given wrong arguments, as {name} {obstacle}")
    returns = function.signature.returns if function.signature else WORD
    parameters = function.signature.parameters if function.signature else None
    types = []  # a constant needs no arguments
    if callable(result):
        types = [WORD] * _WORDS_WITHOUT_DWARF if parameters is None else [ctype for _, ctype in parameters]

    abi = ABIS[image.abi]
    value_words = () if returns.kind is TypeKind.VOID else abi.place_result(slot_of(returns, image.abi))
    slots = [slot_of(ctype, image.abi) for ctype in types]
    if value_words is None:
        slots.insert(0, abi.pointer)
    places = [
        _ArgumentPlace(words, slot.size if slot.by_reference else 0)
        for words, slot in zip(abi.place(slots)[0], slots, strict=True)
    ]
    pack = partial(_pack, Packer(expressions), returns, parameters is not None, f"the result of the stub for {name}")

    def answer(arguments: list[Array]) -> bytes:
        return pack(result(*map(unpack, types, arguments)))

    description = f"stub {name}: {describe(result)}"
    if cycles:
        description += f", in {cycles:,} cycles"
    packed = answer if callable(result) else pack(result)
    return Stub(function.address, name, description, cycles, places, value_words, packed)


def _pack(packer: Packer, returns: CType, is_typed: bool, what: str, value: Any) -> bytes:
    """Return the bytes of a stub's result. Unless the function `is_typed`, None and any integer make a word."""
    if returns.kind is TypeKind.VOID:
        return b""
    if not is_typed and (value is None or isinstance(value, int)):
        value = (value or 0) % 2**32
    if returns.kind is TypeKind.NUMBER and returns.size < 4:  # the callee extends it
        return bytes(packer.number(returns, value, what).astype(np.int32).tobytes())
    data = bytearray(returns.size)
    packer.pack(returns, value, what, data)
    return bytes(data)
