"""Make the host's FULLY_CONNECTED scale its sums as the firmware's does.

The operator's multiplier is input scale * weight scale / output scale. TFLite Micro of August 2026 rounds the product
to a float, and the host package of October 2026 does not. About one value in 100,000 then differs by a step, which a
search finds. The firmware's own multipliers tell which way it goes.
"""

import copy
import math
from typing import Any

import numpy as np

from harness.networks.graph import Graph


def rounding_operators(graph: Graph, memory: bytes) -> list[int]:
    """Return the numbers of the operators that round: `memory` has their rounded multiplier, and not the exact one."""
    numbers = []
    for number, operator in enumerate(graph.operators):
        if operator.kind != "FULLY_CONNECTED" or len(operator.inputs) < 2 or not operator.outputs:
            continue
        source, weights, result = (graph.tensors[index] for index in (*operator.inputs[:2], operator.outputs[0]))
        product = source.scale * weights.scale
        rounded = _multiplier(float(np.float32(product)) / result.scale)
        exact = _multiplier(product / result.scale)
        if result.is_quantised and rounded in memory and exact not in memory:
            numbers.append(number)
    return numbers


def with_rounded_products(contents: bytes, numbers: list[int], schema: Any, flatbuffers: Any) -> bytes:
    """Return the .tflite file, changed so that these operators round their product. Every tensor keeps its number.

    Each reads a copy of its input that has the rounded product as its scale, and weights with a scale of 1. `schema`
    and `flatbuffers` are the modules of those names, which come with the host's runtime.
    """
    model = schema.ModelT.InitFromObj(schema.Model.GetRootAsModel(contents, 0))
    graph = model.subgraphs[0]
    reshape = schema.OperatorCodeT()
    reshape.builtinCode = reshape.deprecatedBuiltinCode = schema.BuiltinOperator.RESHAPE
    model.operatorCodes.append(reshape)
    model.buffers.append(schema.BufferT())
    model.metadata = None  # it may hold a plan of the arena, which would lack the new tensors
    for number in reversed(numbers):
        operator = graph.operators[number]
        source, weights = (copy.deepcopy(graph.tensors[index]) for index in operator.inputs[:2])
        if len(weights.quantization.scale) > 1:  # a scale for each channel is never rounded
            continue
        source.buffer = len(model.buffers) - 1
        source.isVariable = False
        source.quantization.scale = source.quantization.scale * weights.quantization.scale
        weights.quantization.scale = [1.0]
        copier = schema.OperatorT()
        copier.opcodeIndex = len(model.operatorCodes) - 1
        copier.inputs = [operator.inputs[0]]
        copier.outputs = [len(graph.tensors)]
        operator.inputs = [len(graph.tensors), len(graph.tensors) + 1, *operator.inputs[2:]]
        graph.tensors += [source, weights]
        graph.operators.insert(number, copier)
    builder = flatbuffers.Builder(len(contents))
    builder.Finish(model.Pack(builder), contents[4:8])
    return bytes(builder.Output())


def _multiplier(real: float) -> bytes:
    """Return the fraction of a real multiplier in 31 bits, as a kernel stores it."""
    return round(abs(math.frexp(real)[0]) * 2**31).to_bytes(4, "little")
