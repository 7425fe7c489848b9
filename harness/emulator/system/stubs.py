"""A value or a Python function that stands in for a function of the firmware."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.calling.binding import slot_of
from harness.calling.expressions import Expressions
from harness.calling.packing import Packer, unpack
from harness.calling.plan import ABIS
from harness.calling.slots import Locations, Slot
from harness.calling.values import Array
from harness.emulator.cpu import Cpu
from harness.emulator.system.rules import describe
from harness.errors import HarnessError
from harness.firmware.dwarf import WORD
from harness.firmware.symbols import last_word
from harness.firmware.types import TypeKind


@dataclass(frozen=True)
class Stub:
    address: int
    name: str
    description: str
    cycles: int | None  # that the function takes, if the test has said
    places: list[tuple[Locations, int]]  # of the arguments, each with its size if it is passed by reference
    value_words: Locations | None  # None if the result goes to memory, whose address is the first argument
    result: bytes | Callable[[list[Array]], bytes]
    is_guess: bool = False  # start-up has made it, to get past a function that needs a vendor's ROM

    def run(self, cpu: Cpu) -> None:
        """Take the arguments and leave the result, as the function would."""
        raw = []
        for words, size in self.places:
            data = b"".join(map(cpu.argument_word, words))
            data = cpu.memory.read_checked(int.from_bytes(data, "little"), size) if size else data
            raw.append(np.frombuffer(data, np.uint8))
        cpu.meter.cycles += self.cycles or 0
        home = raw.pop(0).view("<u4").item() if self.value_words is None else None
        data = self.result(raw) if callable(self.result) else self.result
        if home is not None:
            cpu.memory.write_checked(home, data)
        for number, name in enumerate(self.value_words or ()):
            cpu.registers[cpu.isa.registers[str(name)]] = int.from_bytes(data[4 * number : 4 * number + 4], "little")


def guessed_stub(address: int, name: str) -> Stub:
    return Stub(address, name, f"{name} is skipped, and returns 0", None, [], ("r0",), bytes(4), is_guess=True)


def make_stub(expressions: Expressions, name: str, result: Any, cycles: int | None) -> Stub:
    """A function is given the arguments as numbers, addresses and dicts; without DWARF, as four words."""
    if cycles is not None and not (isinstance(cycles, numbers.Real) and 0 <= cycles < 2**40 and cycles % 1 == 0):
        raise HarnessError(f"the cycles of the stub for {name} are a whole number, 0 or more; got {cycles!r}")
    image, packer, what = expressions.image, Packer(expressions), f"the result of the stub for {name}"
    function, abi = image.function(name), ABIS[image.abi]
    if copies := image.debug.inlined(last_word(name)):
        raise HarnessError(
            f"a stub would miss the copy of {name} that is inlined in {image.frames(copies[0])[-1]}; "
            "stub that caller, or give its registers a rule"
        )
    returns = function.signature.returns if function.signature else WORD
    parameters = function.signature.parameters if function.signature else None
    types = [] if not callable(result) else [WORD] * 4 if parameters is None else [ctype for _, ctype in parameters]
    value_words = () if returns.kind is TypeKind.VOID else abi.place_result(slot_of(returns, image.abi))
    slots = [Slot(4, 4)] * (value_words is None) + [slot_of(ctype, image.abi) for ctype in types]
    places = [(words, slot.size * slot.by_reference) for words, slot in zip(abi.place(slots)[0], slots, strict=True)]

    def pack(value: Any) -> bytes:
        if returns.kind is TypeKind.VOID:
            return b""
        if parameters is None and (value is None or isinstance(value, int)):
            value = (value or 0) % 2**32
        if returns.kind is TypeKind.NUMBER and returns.size < 4:  # the callee extends it
            return bytes(packer.number(returns, value, what).astype(np.int32).tobytes())
        data = bytearray(returns.size)
        packer.pack(returns, value, what, data)
        return bytes(data)

    def answer(raw: list[Array]) -> bytes:
        return pack(result(*map(unpack, types, raw)))

    description = f"stub {name}: {describe(result)}" + (f", in {int(cycles):,} cycles" if cycles else "")
    stated = None if cycles is None else int(cycles)
    packed = answer if callable(result) else pack(result)
    return Stub(function.address, name, description, stated, places, value_words, packed)
