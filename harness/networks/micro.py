"""A TFLite Micro interpreter in the firmware, as a model."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from harness.calling.layers import Layer
from harness.calling.values import Array, Input, Output
from harness.errors import Fault, HarnessError
from harness.firmware.symbols import Symbol
from harness.firmware.types import CType, TypeKind
from harness.networks.graph import IDENTIFIER, Graph, graphs_at
from harness.target.capability import Capability
from harness.target.listening import Action, step
from harness.target.model import Model
from harness.target.results import Results
from harness.target.target import Target

# TfLiteType, in tensorflow/lite/core/c/c_api_types.h.
_TYPES = {
    1: "f4",
    2: "i4",
    3: "u1",
    4: "i8",
    6: "b1",
    7: "i2",
    9: "i1",
    10: "f2",
    11: "f8",
    13: "u8",
    16: "u4",
    17: "u2",
}
_MOST_HEADER_BYTES = 4096  # of a .tflite file, before its Model table
_ALLOCATOR = "SingleArenaBufferAllocator::GetPersistentUsedBytes"  # virtual, and so always linked
_ARENA_MARKS = ("buffer_head_", "head_", "tail_", "buffer_tail_")  # it is in use from both its ends
_CALL_ONCE_BYTES = 8  # the number of the subgraph that gives resource variables their first values, and whether it ran


@step(Action.MODEL)
def tflite_micro(
    mcu: Target,
    interpreter: str | None = None,
    *,
    state: Iterable[str] | None = None,
    min_value: ArrayLike | None = None,
    max_value: ArrayLike | None = None,
) -> Model:
    """The model that `MicroInterpreter::Invoke` runs, with its tensors' types and quantisation, and its layers.

    `interpreter` is a C expression for it; by default, the one that a variable holds. What the network remembers, as
    an LSTM or an SVDF does, is its state: each row of `run` starts afresh, and `stream` carries it on. `min_value` and
    `max_value` bound every input.
    """
    name = interpreter or find_interpreter(mcu)
    _check_allocated(mcu, name)
    table = mcu.read(f"{name}.model_")
    graphs = graphs_at(partial(_stored, mcu), table)
    bounded = partial(Input, min_value=min_value, max_value=max_value)
    tensors = [
        _describe(mcu, kind, f"{name}.{side}_tensors_[{index}]")
        for side, kind, indices in (("input", bounded, graphs[0].inputs), ("output", Output, graphs[0].outputs))
        for index in range(len(indices))
    ]
    named = [state] if isinstance(state, str) else state or []
    remembered = [*named, *_variable_tensors(mcu, name, graphs), *_resource_variables(mcu, name)]
    remembered += [
        Symbol("CALL_ONCE", address, _CALL_ONCE_BYTES, is_code=False, is_variable=True)
        for address in _kernel_data(mcu, name, graphs[0], "CALL_ONCE")
    ]
    # A board cannot show layers, and each read of it is a round trip.
    layers = _layers(mcu, name, graphs[0]) if Capability.LAYERS in mcu.has else []
    model = _Checked(mcu, mcu.model("MicroInterpreter::Invoke", name, *tensors, state=remembered, layers=layers))
    model.tflite = _file_around(mcu, table)
    model.arena_bytes = _arena_bytes(mcu, name)
    dense = _kernel_data(mcu, name, graphs[0], "FULLY_CONNECTED")
    model.multipliers = b"".join(bytes(mcu.read(address, 4, np.uint8)) for address in dense)  # it comes first there
    return model


def _check_allocated(mcu: Target, interpreter: str) -> None:
    """Raise a Fault if AllocateTensors has failed, and a HarnessError if it has not run."""
    if mcu.read(f"{interpreter}.tensors_allocated_"):
        return
    if has_tried_to_allocate(mcu, interpreter):
        fault = Fault(
            f"AllocateTensors has failed in {mcu}; make the tensor arena larger, "
            "and see that the op resolver has every operator of the model"
        )
        fault.cause = "AllocateTensors has failed"
        raise fault
    raise HarnessError(
        f"{interpreter} has no tensors yet; first call the function that runs AllocateTensors, or run past it"
    )


def has_tried_to_allocate(mcu: Target, interpreter: str) -> bool:
    traces = ("tensors_allocated_", "initialization_status_", "graph_.subgraph_allocations_")
    return any(_read_if_there(mcu, f"{interpreter}.{field}") for field in traces)


class _Checked(Model):
    """After a failed Invoke, the output tensors hold whatever was in the arena."""

    def __init__(self, mcu: Target, model: Model) -> None:
        inputs = {f"input({index})": spec for index, spec in enumerate(model.inputs)}
        super().__init__(mcu, "Invoke", inputs, {f"output({i})": spec for i, spec in enumerate(model.outputs)})
        self._model = model
        self.assumptions = model.assumptions
        self.layers = model.layers
        self.status = model.status
        self.rehearsal = model.rehearsal

    def audit(self, *inputs: object, stream: bool = False) -> None:
        self._model.audit(*inputs, stream=stream)

    def start_rows(self, executor: Executor, batches: tuple[Array, ...]) -> Any:
        return self._model.start_rows(executor, batches)

    def predict_rows(self, batches: tuple[Array, ...], stream: bool, started: Any) -> Results:
        results = self._model.predict_rows(batches, stream, started)
        if (failed := np.flatnonzero(results.values)).size:
            cause = f"Invoke returned the error status {results.values[failed[0]]}"
            fault = Fault(f"{cause}\n  in {self.target}")
            fault.cause = cause
            fault.place = fault.function = "Invoke"
            fault.row = int(failed[0])
            raise fault
        return results


def find_interpreter(mcu: Target) -> str:
    """A C expression for the one interpreter. Likely names go first, since reading a variable's type takes time."""
    variables = [symbol for symbol in mcu.image.variables() if not symbol.name.startswith("_ZGV")]  # nor guards
    likely = [symbol for symbol in variables if "interpreter" in symbol.name.lower()]
    found = _interpreters(mcu, likely) or _interpreters(mcu, variables)
    names = [name for address, name in found.items() if address] or list(found.values())
    if len(names) > 1:
        raise HarnessError(
            f"{mcu.firmware} has {len(names)} interpreters ({', '.join(names)}); "
            f"name one, as in tflite_micro(mcu, {names[0]!r}) or with --interpreter"
        )
    if not names:
        raise HarnessError(
            f"{mcu.firmware} has no variable that holds a MicroInterpreter; build it with -g, and make the "
            "interpreter static or global; if it is deep in a struct, name it, as in tflite_micro(mcu, 'app.net.tflm')"
        )
    return names[0]


def _interpreters(mcu: Target, variables: list[Symbol]) -> dict[int, str]:
    """By address, which is 0 for a pointer that is not set yet. One may be a variable, or a field of one."""
    found: dict[int, str] = {}
    for symbol in variables:
        if (described := mcu.image.names.described(symbol)) is None:
            continue
        name = symbol.source_name
        places = {name: described.type}
        if (holder := _pointee(described.type)).kind is TypeKind.STRUCT and not _is_interpreter(holder):
            with contextlib.suppress(HarnessError):  # a struct that is only declared
                places = {f"{name}.{field.name}": field.type for field in holder.complete.fields.values()}
        for place, ctype in places.items():
            if _is_interpreter(_pointee(ctype)):
                found.setdefault(
                    _read_if_there(mcu, place if ctype.kind is TypeKind.POINTER else f"&{place}") or 0, place
                )
    return found


def _pointee(ctype: CType) -> CType:
    return ctype.target if ctype.kind is TypeKind.POINTER else ctype


def _is_interpreter(ctype: CType) -> bool:
    return ctype.bare_name.endswith("MicroInterpreter")


def _layers(mcu: Target, interpreter: str, graph: Graph) -> list[Layer]:
    """Each operator is one call of the `invoke` function that the interpreter has registered for it."""
    plan = f"{interpreter}.graph_.subgraph_allocations_[0]"
    if not graph.operators or not _read_if_there(mcu, f"{plan}.node_and_registrations"):  # as before mid-2021
        return []
    layers = []
    for number, operator in enumerate(graph.operators):
        outputs = []
        for index in operator.outputs:
            tensor = graph.tensors[index]
            assert tensor.dtype is not None
            at = mcu.read(f"{plan}.tensors[{index}].data.data")
            outputs.append(
                Output(tensor.dtype, tensor.row_shape, scale=tensor.scale, zero_point=tensor.zero_point, at=at)
            )
        function = mcu.read(f"{plan}.node_and_registrations[{number}].registration.invoke") & ~1  # less the Thumb bit
        layers.append(Layer(function, *outputs, name=operator.kind))
    return layers


def _kernel_data(mcu: Target, interpreter: str, graph: Graph, kind: str) -> list[int]:
    """The address of the data that each operator of this kind keeps for itself."""
    nodes = f"{interpreter}.graph_.subgraph_allocations_[0].node_and_registrations"
    addresses = [_read_if_there(mcu, f"{nodes}[{number}].node.user_data") for number in graph.numbers_of(kind)]
    return [address for address in addresses if address]


def _arena_bytes(mcu: Target, interpreter: str) -> int | None:
    """What `arena_used_bytes` gives, which is seldom linked. None if the interpreter has an allocator of its own."""
    owner = f"{interpreter}.allocator_"
    marks = [_read_if_there(mcu, f"{owner}.memory_allocator_.{name}") for name in _ARENA_MARKS]  # as until 2022
    if None in marks:
        try:
            head_side = mcu.read(f"{owner}.non_persistent_buffer_allocator_")
            tail_side = mcu.read(f"{owner}.persistent_buffer_allocator_")
            signature = mcu.image.function(_ALLOCATOR).signature
            if not (signature and signature.parameters):
                return None
            allocator = signature.parameters[0][1].target.complete
        except HarnessError:
            return None
        if not head_side < tail_side < head_side + allocator.size:  # they are not two bases of one object
            return None
        marks = [int(mcu.read(head_side + allocator.fields[name].offset, (), np.uint32)) for name in _ARENA_MARKS]
    start, head, tail, end = map(int, marks)
    return head - start + end - tail if start <= head <= tail <= end else None


def _file_around(mcu: Target, table: int) -> bytes | None:
    """The .tflite file that has its Model table here. It does not state its length, so other bytes may follow it."""
    holders = [range(symbol.address, symbol.address + symbol.size) for symbol in mcu.image.symbols]
    holders += [range(section.address, section.end) for section in mcu.image.sections]
    span = next((span for span in holders if table in span), None)
    if span is None:
        return None
    first = max(span.start, table - _MOST_HEADER_BYTES)
    contents = _stored(mcu, first, span.stop - first)
    for start in range(table - first - 8, -1, -1):
        if contents[start : start + 8] == (table - first - start).to_bytes(4, "little") + IDENTIFIER:
            return contents[start:]
    return None


def _stored(mcu: Target, address: int, size: int) -> bytes:
    """From the image if the model is there, since every read of a board is a round trip."""
    for section in mcu.image.sections:
        is_current = not section.in_ram or Capability.NO_LATENCY not in mcu.has
        if is_current and section.address <= address <= address + size <= section.address + len(section.data):
            return section.data[address - section.address : address - section.address + size]
    return bytes(mcu.read(address, size, np.uint8))


def _read_if_there(mcu: Target, expression: str) -> Any:
    """None if a pointer on the way is null, or if this release of TFLite Micro has no such field."""
    try:
        return mcu.read(expression)
    except HarnessError:
        return None


def _describe(mcu: Target, kind: Any, tensor: str) -> Any:
    dimensions = _dimensions(mcu, tensor)
    shape = dimensions[1:] if len(dimensions) > 1 and dimensions[0] == 1 else dimensions  # less a batch of one
    params = mcu.read(f"{tensor}.params")
    scale, zero_point = (params["scale"], params["zero_point"]) if params["scale"] else (1, 0)
    return kind(_dtype(mcu, tensor), shape, scale=scale, zero_point=zero_point, at=f"{tensor}.data.data")


def _dtype(mcu: Target, tensor: str) -> np.dtype[Any]:
    if (code := mcu.read(f"{tensor}.type")) not in _TYPES:
        raise HarnessError(f"{tensor} has TfLiteType {code}, which is no plain number type")
    return np.dtype(_TYPES[code])


def _dimensions(mcu: Target, tensor: str) -> list[int]:
    return [mcu.read(f"{tensor}.dims.data[{index}]") for index in range(mcu.read(f"{tensor}.dims.size"))]


def _variable_tensors(mcu: Target, interpreter: str, graphs: list[Graph]) -> Iterator[Symbol]:
    """With the resource variables, these are what the interpreter's Reset clears."""
    for number, graph in enumerate(graphs):
        for index, described in enumerate(graph.tensors):
            if described.is_variable:
                tensor = f"{interpreter}.graph_.subgraph_allocations_[{number}].tensors[{index}]"
                size = math.prod(_dimensions(mcu, tensor)) * _dtype(mcu, tensor).itemsize
                yield Symbol(f"tensor {index}", mcu.read(f"{tensor}.data.data"), size, is_code=False, is_variable=True)


def _resource_variables(mcu: Target, interpreter: str) -> Iterator[Symbol]:
    holder = f"{interpreter}.graph_.resource_variables_"
    for index in range(_read_if_there(mcu, f"{holder}.num_resource_variables_") or 0):
        address, size = (mcu.read(f"{holder}.resource_variables_[{index}].{f}") for f in ("resource_buffer", "bytes"))
        if address and size:
            yield Symbol(f"resource variable {index}", address, size, is_code=False, is_variable=True)
