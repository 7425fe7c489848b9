"""Find a TFLite Micro interpreter in the firmware, and read its private fields through the debug information.

The fields have changed between releases, so whatever a model can do without is read only if it is there.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.calling.layers import Layer
from harness.calling.values import Output
from harness.errors import HarnessError
from harness.firmware.symbols import Symbol
from harness.firmware.types import CType, TypeKind
from harness.networks.graph import HEADER_BYTES, IDENTIFIER, Graph, Tensor, graphs_at
from harness.target.capability import Capability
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
_GUARD_PREFIX = "_ZGV"  # of the flag that C++ keeps beside a static local variable
_MOST_LEADING_BYTES = 4096  # of a .tflite file, before its Model table
_ALLOCATOR_METHOD = "SingleArenaBufferAllocator::GetPersistentUsedBytes"  # virtual, and so always linked
_ARENA_MARKS = ("buffer_head_", "head_", "tail_", "buffer_tail_")  # the arena is in use from both its ends
_CALL_ONCE_BYTES = 8  # the number of the subgraph that gives resource variables their first values, and whether it ran


class Interpreter:
    """A `MicroInterpreter` in a target. `name` is a C expression for it; by default, the one that a variable holds."""

    def __init__(self, mcu: Target, name: str | None = None) -> None:
        self._mcu = mcu
        self.name = name or _find(mcu)

    def is_allocated(self) -> bool:
        """Return whether AllocateTensors has succeeded."""
        return bool(self._read("tensors_allocated_"))

    def has_tried_to_allocate(self) -> bool:
        """Return whether AllocateTensors has run, for better or worse."""
        signs = ("tensors_allocated_", "initialization_status_", "graph_.subgraph_allocations_")
        return any(self._read_if_there(field) for field in signs)

    def graphs(self) -> list[Graph]:
        """Return the subgraphs of the model file, of which the first is the network."""
        return graphs_at(self._stored, self._read("model_"))

    def file(self) -> bytes | None:
        """Return the model's .tflite file. It does not state its length, so other bytes may follow it."""
        table = self._read("model_")
        image = self._mcu.image
        holders = [range(symbol.address, symbol.address + symbol.size) for symbol in image.symbols]
        holders += [range(section.address, section.end) for section in image.sections]
        holder = next((span for span in holders if table in span), None)
        if holder is None:
            return None
        first = max(holder.start, table - _MOST_LEADING_BYTES)
        contents = self._stored(first, holder.stop - first)
        # The interpreter points at the Model table, and the file starts with the distance to that.
        for start in range(table - first - HEADER_BYTES, -1, -1):
            if contents.startswith((table - first - start).to_bytes(4, "little") + IDENTIFIER, start):
                return contents[start:]
        return None

    def tensor(self, field: str) -> Tensor:
        """Return the type, shape and quantisation of the TfLiteTensor at a field, such as "input_tensors_[0]"."""
        shape = self._shape(field)
        params = self._read(f"{field}.params")
        if not params["scale"]:
            return Tensor(self._dtype(field), shape)
        return Tensor(self._dtype(field), shape, params["scale"], params["zero_point"])

    def layers(self, graph: Graph) -> list[Layer]:
        """Return a layer for each operator, which is one call of the `invoke` function that is registered for it."""
        nodes = f"{_subgraph(0)}.node_and_registrations"
        if not graph.operators or not self._read_if_there(nodes):  # releases before mid-2021 lack it
            return []
        layers = []
        for number, operator in enumerate(graph.operators):
            outputs = [
                graph.tensors[index].described(Output, at=self._read(f"{_subgraph(0)}.tensors[{index}].data.data"))
                for index in operator.outputs
            ]
            pointer = self._read(f"{nodes}[{number}].registration.invoke")
            layers.append(Layer(self._mcu.image.traits.code_address(pointer), *outputs, name=operator.kind))
        return layers

    def state(self, graphs: list[Graph]) -> Iterator[Symbol]:
        """Yield the memory in which the network remembers earlier inferences."""
        for number, graph in enumerate(graphs):
            for index, tensor in enumerate(graph.tensors):
                if tensor.is_variable:
                    field = f"{_subgraph(number)}.tensors[{index}]"
                    size = math.prod(self._shape(field)) * self._dtype(field).itemsize
                    yield _variable(f"tensor {index}", self._read(f"{field}.data.data"), size)
        resources = "graph_.resource_variables_"
        for index in range(self._read_if_there(f"{resources}.num_resource_variables_") or 0):
            address = self._read(f"{resources}.resource_variables_[{index}].resource_buffer")
            size = self._read(f"{resources}.resource_variables_[{index}].bytes")
            if address and size:
                yield _variable(f"resource variable {index}", address, size)
        for address in self._kernel_data(graphs[0], "CALL_ONCE"):
            yield _variable("CALL_ONCE", address, _CALL_ONCE_BYTES)

    def multipliers(self, graph: Graph) -> bytes:
        """Return the multipliers of the FULLY_CONNECTED operators. Each is the first word of its kernel's data."""
        addresses = self._kernel_data(graph, "FULLY_CONNECTED")
        return b"".join(bytes(self._mcu.read(address, 4, np.uint8)) for address in addresses)

    def arena_bytes(self) -> int | None:
        """Return what `arena_used_bytes` would, as that is seldom linked. None if the allocator is of another kind."""
        marks = [self._read_if_there(f"allocator_.memory_allocator_.{name}") for name in _ARENA_MARKS]  # until 2022
        if None in marks:
            marks = self._marks_behind_interfaces()
        if not marks:
            return None
        start, head, tail, end = map(int, marks)
        return head - start + end - tail if start <= head <= tail <= end else None

    def _marks_behind_interfaces(self) -> list[Any]:
        """Since 2022 the interpreter knows its allocator by two base classes. A method's `this` tells the real type."""
        try:
            head_side = self._read("allocator_.non_persistent_buffer_allocator_")
            tail_side = self._read("allocator_.persistent_buffer_allocator_")
            signature = self._mcu.image.function(_ALLOCATOR_METHOD).signature
            if not (signature and signature.parameters):
                return []
            allocator = signature.parameters[0][1].target.complete
        except HarnessError:
            return []
        if not head_side < tail_side < head_side + allocator.size:  # they are not two bases of one object
            return []
        return [self._mcu.read(head_side + allocator.fields[name].offset, (), np.uint32) for name in _ARENA_MARKS]

    def _kernel_data(self, graph: Graph, kind: str) -> list[int]:
        """Return the address of the data that each operator of this kind keeps for itself."""
        nodes = f"{_subgraph(0)}.node_and_registrations"
        addresses = [self._read_if_there(f"{nodes}[{number}].node.user_data") for number in graph.numbers_of(kind)]
        return [address for address in addresses if address]

    def _dtype(self, tensor: str) -> np.dtype[Any]:
        code = self._read(f"{tensor}.type")
        if code not in _TYPES:
            raise HarnessError(f"{self.name}.{tensor} has TfLiteType {code}, which is no plain number type")
        return np.dtype(_TYPES[code])

    def _shape(self, tensor: str) -> tuple[int, ...]:
        return tuple(self._read(f"{tensor}.dims.data[{axis}]") for axis in range(self._read(f"{tensor}.dims.size")))

    def _read(self, field: str) -> Any:
        return self._mcu.read(f"{self.name}.{field}")

    def _read_if_there(self, field: str) -> Any:
        return _read_if_there(self._mcu, f"{self.name}.{field}")

    def _stored(self, address: int, size: int) -> bytes:
        """Read a part of the model file, from the image if it is there, since every read of a board is a round trip."""
        for section in self._mcu.image.sections:
            prefers_image = not section.in_ram or Capability.NO_LATENCY not in self._mcu.has
            start = address - section.address
            if prefers_image and 0 <= start <= start + size <= len(section.data):
                return section.data[start : start + size]
        return bytes(self._mcu.read(address, size, np.uint8))


def _subgraph(number: int) -> str:
    """Return the field that holds a subgraph's tensors and nodes."""
    return f"graph_.subgraph_allocations_[{number}]"


def _variable(name: str, address: int, size: int) -> Symbol:
    return Symbol(name, address, size, is_code=False, is_variable=True)


def _read_if_there(mcu: Target, expression: str) -> Any:
    """Return None if a pointer on the way is null, or if this release of TFLite Micro has no such field."""
    try:
        return mcu.read(expression)
    except HarnessError:
        return None


def _find(mcu: Target) -> str:
    """Return a C expression for the firmware's one interpreter."""
    variables = [symbol for symbol in mcu.image.variables() if not symbol.name.startswith(_GUARD_PREFIX)]
    likely = [symbol for symbol in variables if "interpreter" in symbol.name.lower()]
    found = _interpreters(mcu, likely) or _interpreters(mcu, variables)  # reading a variable's type takes time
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
    """Return an expression for each interpreter among these variables and their fields, by the interpreter's address.

    A pointer that is not set yet gives the address 0.
    """
    found: dict[int, str] = {}
    for symbol in variables:
        described = mcu.image.names.described(symbol)
        if described is None:
            continue
        name = symbol.source_name
        candidates = {name: described.type}
        holder = _pointee(described.type)
        if holder.kind is TypeKind.STRUCT and not _is_interpreter(holder):
            with contextlib.suppress(HarnessError):  # a struct that is only declared
                candidates = {f"{name}.{field.name}": field.type for field in holder.complete.fields.values()}
        for expression, ctype in candidates.items():
            if _is_interpreter(_pointee(ctype)):
                pointer = expression if ctype.kind is TypeKind.POINTER else f"&{expression}"
                found.setdefault(_read_if_there(mcu, pointer) or 0, expression)
    return found


def _pointee(ctype: CType) -> CType:
    return ctype.target if ctype.kind is TypeKind.POINTER else ctype


def _is_interpreter(ctype: CType) -> bool:
    return ctype.bare_name.endswith("MicroInterpreter")
