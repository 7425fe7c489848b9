"""Follow the plain calls of one function, or the reads of one target's memory, and make their entry."""

import hashlib
import json
from typing import Any

import numpy as np
from msgspec.structs import replace

from harness.calling.values import Input, Output, has_own_place
from harness.firmware.types import CType
from harness.gate.addresses import passed_without_addresses, signature_of, type_of, without_addresses
from harness.gate.facts import blank_entry
from harness.gate.metrics import Rows
from harness.gate.record import Case, Entry, Key, RowSet, encode
from harness.gate.totals import Adder
from harness.target.capability import Capability
from harness.target.listening import TargetUse
from harness.target.results import Call, Results
from harness.target.target import Target

_MOST_CASES = 8
_MOST_CASE_LETTERS = 200
_CALLS_PER_BATCH = 4096


class PlainUse:
    """What a test gave and got is compared as text, since it may be of any C type."""

    def __init__(self, key: Key, target: Target) -> None:
        self._entry = blank_entry(key, target)
        self._image = target.image
        self._is_emulated = Capability.EXACT_REPEATS in target.has
        self._rows = 0
        self._hashes = {"inputs": hashlib.sha256(), "outputs": hashlib.sha256()}
        self._cases: list[Case] = []
        self._adder = Adder()
        self._costs: list[tuple[int, int]] = []  # cycles and stack of the calls that the adder has yet to get
        self._heap_bytes: int | None = None

    def called(self, step: TargetUse, call: Call) -> None:
        function, *arguments = step.arguments
        signature = signature_of(self._image, function)
        parameters = dict((signature and signature.parameters) or ())
        in_order = iter(parameters.values())
        passed: list[tuple[Any, CType | None]] = [
            (a, None if has_own_place(a) else next(in_order, None)) for a in arguments
        ]
        passed += [(value, parameters.get(name)) for name, value in step.named.items()]
        output_types = [ctype for value, ctype in passed if isinstance(value, Output)]
        outputs = call.outputs
        if len(output_types) == len(outputs):  # or else some are inside a struct
            outputs = [
                passed_without_addresses(value, ctype) if isinstance(value, dict) else value
                for value, ctype in zip(outputs, output_types, strict=True)
            ]
        value = without_addresses(call.value, signature.returns if signature else None)
        count = (call.instructions if call.cycles is None else call.cycles) or 0
        self._add([passed_without_addresses(*pair) for pair in passed], [value, *outputs], count, call.stack_bytes)
        self._costs.append((count, call.stack_bytes))
        if call.heap_bytes is not None:
            self._heap_bytes = max(call.heap_bytes, self._heap_bytes or 0)
        if len(self._costs) == _CALLS_PER_BATCH:
            self._add_costs()

    def read(self, target: Target, step: TargetUse, value: Any) -> None:
        given = dict(zip(("at", "shape", "dtype"), step.arguments, strict=False)) | dict(step.named)
        at = given["at"] if isinstance(given["at"], str) else "an address"
        if given.get("shape") is None and given.get("dtype") is None:
            value = True if at.lstrip().startswith("&") else without_addresses(value, type_of(target, at))
        self._add([at], [value], 0, 0)

    def entry(self) -> Entry:
        self._add_costs()
        digests = {name: found.hexdigest()[:32] for name, found in self._hashes.items()}
        return replace(
            self._entry,
            sets={RowSet.TRIED: replace(self._adder.totals(), rows=self._rows, digests=digests)},
            jitter_cycles=0 if self._is_emulated else None,
            histogram=self._adder.histogram(),
            cases=self._cases,
        )

    def _add(self, inputs: list[Any], outputs: list[Any], cycles: int, stack_bytes: int) -> None:
        self._rows += 1
        texts = {"inputs": _as_text(inputs), "outputs": _as_text(outputs)}
        for name, text in texts.items():
            self._hashes[name].update(text.encode())
        if len(self._cases) < _MOST_CASES:
            given, got = (text[1:-1][:_MOST_CASE_LETTERS] for text in texts.values())
            self._cases.append(Case([given], [got], None, None, cycles, stack_bytes))

    def _add_costs(self) -> None:
        if self._costs:
            counts, depths = np.array(self._costs).T
            results = Results([], None, counts, None, depths, np.zeros_like(counts), "", self._heap_bytes)
            self._adder.add((), Rows(results, self._image))
            self._costs.clear()


def _as_json(value: Any) -> Any:
    """What stands for a value that JSON has no form for. It is the same in every run."""
    if isinstance(value, np.ndarray):
        return encode(value, must_decode=False)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bytes | bytearray | memoryview):
        return np.frombuffer(value, np.uint8)
    if isinstance(value, Input | Output):
        return f"{value.dtype}{list(value.shape)}"
    return getattr(value, "__name__", type(value).__name__)


_as_text = json.JSONEncoder(default=_as_json, skipkeys=True).encode
