"""Follow what a test does to a target without a model, such as its calls of one function, and make the entry."""

import functools
import hashlib
import json
from typing import Any

import numpy as np
from msgspec.structs import replace

from harness.calling.values import Input, Output, has_own_place
from harness.firmware.types import CType
from harness.gate.addresses import passed_without_addresses, signature_of, type_of, without_addresses
from harness.gate.facts import STAND_INS, blank_entry
from harness.gate.metrics import Observation
from harness.gate.record import DIGEST_LETTERS, Case, Digest, Entry, Key, RowSet, encode
from harness.gate.totals import Accumulator
from harness.target.capability import Capability
from harness.target.listening import TargetUse
from harness.target.results import Call, Results
from harness.target.target import Target

_MOST_CASES = 8
_MOST_CASE_LETTERS = 200
_STEPS_PER_BATCH = 4096


class PlainUse:
    """Gathers steps of one kind as rows. What a test gave and got is hashed as text, since it may be of any C type."""

    def __init__(self, key: Key, target: Target) -> None:
        self._entry = blank_entry(key, target)
        self._image = target.image
        self._repeats_exactly = Capability.EXACT_REPEATS in target.has
        self._rows = 0
        self._inputs_hash = hashlib.sha256()
        self._outputs_hash = hashlib.sha256()
        self._cases: list[Case] = []
        self._accumulator = Accumulator()

    def entry(self) -> Entry:
        digests: dict[str, str] = {
            Digest.INPUTS.value: self._inputs_hash.hexdigest()[:DIGEST_LETTERS],
            Digest.OUTPUTS.value: self._outputs_hash.hexdigest()[:DIGEST_LETTERS],
        }
        return replace(
            self._entry,
            sets={RowSet.TRIED: replace(self._accumulator.totals(), rows=self._rows, digests=digests)},
            jitter_cycles=0 if self._repeats_exactly else None,
            histogram=self._accumulator.histogram(),
            cases=self._cases,
        )

    def _add_row(self, inputs: list[Any], outputs: list[Any], cycles: int = 0, stack_bytes: int = 0) -> None:
        self._rows += 1
        given = _as_text(inputs)
        got = _as_text(outputs)
        self._inputs_hash.update(given.encode())
        self._outputs_hash.update(got.encode())
        if len(self._cases) < _MOST_CASES:
            self._cases.append(Case([_shortened(given)], [_shortened(got)], None, None, cycles, stack_bytes))


class PlainReads(PlainUse):
    """The reads of one target's memory. Only their values are compared."""

    def add(self, target: Target, step: TargetUse, result: Any) -> None:
        """Add a read, with the value that it gave."""
        given = dict(zip(("at", "shape", "dtype"), step.arguments, strict=False)) | dict(step.named)
        at = given["at"] if isinstance(given["at"], str) else "an address"
        if given.get("shape") is None and given.get("dtype") is None:
            takes_address = at.lstrip().startswith("&")
            result = True if takes_address else without_addresses(result, type_of(target, at))
        self._add_row([at], [result])


class TimedUse(PlainUse):
    """Steps in which the firmware runs, with what each one costs."""

    def __init__(self, key: Key, target: Target) -> None:
        super().__init__(key, target)
        self._stand_ins: set[str] = set()  # a stub hides what the real function does and takes
        self._costs: list[tuple[int, int]] = []  # cycles and stack of the steps that the accumulator has yet to get
        self._heap_bytes: int | None = None

    def add_timed(
        self, target: Target, inputs: list[Any], outputs: list[Any], count: int, stack_bytes: int = 0
    ) -> None:
        """Add a step that took `count` cycles, or instructions where those are the unit."""
        self._add_row(inputs, outputs, count, stack_bytes)
        self._stand_ins.update(target.assumptions())
        self._costs.append((count, stack_bytes))
        if len(self._costs) == _STEPS_PER_BATCH:
            self._flush_costs()

    def entry(self) -> Entry:
        self._flush_costs()
        entry = super().entry()
        return replace(entry, facts=entry.facts | {STAND_INS: sorted(self._stand_ins)})

    def _flush_costs(self) -> None:
        """Give the accumulator the waiting steps as one batch, which is far quicker than one by one."""
        if not self._costs:
            return
        counts, depths = np.array(self._costs).T
        results = Results(
            outputs=[],
            values=None,
            cycles=counts,
            instructions=None,
            stack_depths=depths,
            new_branches=np.zeros_like(counts),
            cycle_source=self._entry.cycle_source,
            heap_bytes=self._heap_bytes,
        )
        self._accumulator.add((), Observation(results, self._image))
        self._costs.clear()


class PlainCalls(TimedUse):
    """The calls of one function, with their cycles and memory."""

    def __init__(self, key: Key, target: Target) -> None:
        super().__init__(key, target)
        signature = signature_of(target.image, key.model)
        self._return_type = signature.returns if signature else None
        self._parameters = dict(signature.parameters or ()) if signature else {}

    def add(self, target: Target, step: TargetUse, result: Call) -> None:
        """Add a call, with its result."""
        passed = self._with_types(step)
        output_types = [ctype for value, ctype in passed if isinstance(value, Output)]
        outputs = result.outputs
        if len(output_types) == len(outputs):  # or else some Outputs are inside a struct
            outputs = [
                passed_without_addresses(value, ctype) if isinstance(value, dict) else value
                for value, ctype in zip(outputs, output_types, strict=True)
            ]
        inputs = [passed_without_addresses(value, ctype) for value, ctype in passed]
        returned = without_addresses(result.value, self._return_type)
        if result.heap_bytes is not None:
            self._heap_bytes = max(result.heap_bytes, self._heap_bytes or 0)
        count = result.cycles or result.instructions or 0
        self.add_timed(target, inputs, [returned, *outputs], count, result.stack_bytes)

    def _with_types(self, step: TargetUse) -> list[tuple[Any, CType | None]]:
        """Return each argument of a call with its parameter's type, or with None if it has no known parameter."""
        in_order = iter(self._parameters.values())
        passed = [(value, None if has_own_place(value) else next(in_order, None)) for value in step.arguments[1:]]
        return passed + [(value, self._parameters.get(name)) for name, value in step.named.items()]


def _shortened(json_list: str) -> str:
    """Return the start of a list's items, without its brackets."""
    return json_list[1:-1][:_MOST_CASE_LETTERS]


def _as_json(value: Any) -> Any:
    """Return what stands for a value that JSON has no form for. It is the same in every run."""
    if isinstance(value, np.ndarray):
        return encode(value, must_decode=False)
    if isinstance(value, Input | Output):
        return _buffer_as_text(value.dtype, value.shape)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bytes | bytearray | memoryview):
        return np.frombuffer(value, np.uint8)
    return getattr(value, "__name__", type(value).__name__)


@functools.lru_cache(maxsize=256)  # NumPy takes as long to name a type as the emulator takes for a small call
def _buffer_as_text(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    return f"{dtype}{list(shape)}"


_as_text = json.JSONEncoder(default=_as_json, skipkeys=True).encode
