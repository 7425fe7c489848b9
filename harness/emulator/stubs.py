"""A value or a Python function that stands in for a function of the firmware."""

from typing import Any

import numpy as np

from harness.calling.binding import slot_of
from harness.calling.expressions import Expressions
from harness.calling.packing import Packer, unpack
from harness.calling.plan import ABIS
from harness.calling.slots import Slot, Words
from harness.emulator.engine import Engine
from harness.errors import HarnessError
from harness.firmware.dwarf import WORD
from harness.firmware.symbols import last_word
from harness.firmware.types import Kind


class Stub:
    """A function is given the arguments as numbers, addresses and dicts; without DWARF, as four words."""

    def __init__(self, expressions: Expressions, name: str, result: Any) -> None:
        image = expressions.image
        self.function, self.result = image.function(name), result
        if copies := image.debug.inlined(last_word(name)):
            raise HarnessError(
                f"a stub would miss the copy of {name} that is inlined in {image.frames(copies[0])[-1]}; "
                "stub that caller, or give its registers a rule"
            )
        signature, abi = self.function.signature, ABIS[image.abi]
        self._packer, self._name = Packer(expressions), f"the result of the stub for {name}"
        self._returns = signature.returns if signature else WORD
        self._typed = signature is not None and signature.parameters is not None
        declared = signature.parameters if signature and signature.parameters is not None else [("", WORD)] * 4
        self._types = [ctype for _, ctype in declared] if callable(result) else []
        self._value_words: Words | None = ()
        if self._returns.kind is not Kind.VOID:
            self._value_words = abi.place_result(slot_of(self._returns, image.abi))
        hidden = [Slot(4, 4)] if self._value_words is None else []
        self._places: list[Words] = abi.place(hidden + [slot_of(ctype, image.abi) for ctype in self._types])[0]
        if not callable(result):
            self._pack(result)

    def run(self, engine: Engine) -> None:
        """Take the arguments and leave the result, as the function would."""
        raw = [np.frombuffer(b"".join(map(engine.argument_word, words)), np.uint8) for words in self._places]
        home = raw.pop(0).view("<u4").item() if self._value_words is None else None
        value = self.result(*map(unpack, self._types, raw)) if callable(self.result) else self.result
        data = self._pack(value)
        if home is not None:
            engine.memory.write_checked(home, data)
        for number, name in reversed(list(enumerate(self._value_words or ()))):  # see make_program on this order
            engine.set_register(str(name), int.from_bytes(data[4 * number : 4 * number + 4], "little"))

    def _pack(self, value: Any) -> bytes:
        ctype = self._returns
        if ctype.kind is Kind.VOID:
            return b""
        if not self._typed:
            ctype, value = (WORD, (value or 0) % 2**32) if value is None or isinstance(value, int) else (WORD, value)
        if ctype.kind is Kind.NUMBER and ctype.size < 4:  # the callee extends it
            return bytes(self._packer.number(ctype, value, self._name).astype(np.int32).tobytes())
        data = bytearray(ctype.size)
        self._packer.pack(ctype, value, self._name, data)
        return bytes(data)
