"""A synthetic network of two dense layers, as model files and as firmware with a stand-in for TFLite Micro."""

import math

import flatbuffers
import numpy as np
import onnx
from folders import SOURCES
from tflite_micro.tensorflow.lite.micro.python import schema_py_generated as schema

import harness

# Scale and zero point of the input, the hidden layer and the output.
QUANTISATIONS = [(0.05, 3), (0.1, -128), (0.25, -2)]
# The second of these, times the hidden layer's scale, is a power of two only once it is rounded to a float.
WEIGHT_SCALES = [0.01, 0.625 / 16]
WEIGHTS = [
    np.int8([[120, -90, 100, -110, 80, -127], [-50, 70, 20, 90, -10, 30], [9, 40, -80, -20, 60, 75], [127] * 6]),
    np.int8([[15, -9, -7, 0], [-11, 21, -5, 0], [-3, -13, 25, 0]]),
]
REAL_WEIGHTS = [np.float32(weights * scale) for weights, scale in zip(WEIGHTS, WEIGHT_SCALES, strict=True)]

_SCRIPT = """
MEMORY { FLASH (rx) : ORIGIN = 0, LENGTH = 64K  RAM (rwx) : ORIGIN = 0x20000000, LENGTH = 8K }
ENTRY(Reset_Handler)
SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
  .data : { _sdata = .; *(.data*) _edata = .; } > RAM AT > FLASH
  _sidata = LOADADDR(.data);
  .bss : { _sbss = .; *(.bss*) _ebss = .; } > RAM
}
"""


def float_outputs(x):
    """Return what the float network gives for real inputs."""
    return np.maximum(x @ REAL_WEIGHTS[0].T, 0) @ REAL_WEIGHTS[1].T


def tflite(quantised=True, weights=WEIGHTS):
    """Return the contents of its .tflite file. Tensors 0 to 3 are the input and the results of the three operators."""
    graph = schema.SubGraphT(tensors=[], inputs=[0], outputs=[3], operators=[])
    model = schema.ModelT(version=3, subgraphs=[graph], buffers=[schema.BufferT()], operatorCodes=[])

    def add_tensor(shape, scale, zero_point, values=None):
        tensor = schema.TensorT(
            shape=list(shape), type=schema.TensorType.INT8 if quantised else schema.TensorType.FLOAT32
        )
        if quantised:
            tensor.quantization = schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero_point])
        if values is not None:
            tensor.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT(data=values.ravel().view(np.uint8)))
        graph.tensors.append(tensor)

    for size, quantisation in zip((6, 4, 3, 3), [*QUANTISATIONS, QUANTISATIONS[-1]], strict=True):
        add_tensor((1, size), *quantisation)
    for number, (values, scale) in enumerate(zip(weights, WEIGHT_SCALES, strict=True)):
        add_tensor(values.shape, scale, 0, values if quantised else np.float32(values * scale))
        options = schema.FullyConnectedOptionsT(fusedActivationFunction=int(number == 0))  # 1 is RELU
        operator = schema.OperatorT(0, [number, 4 + number, -1], [number + 1])
        operator.builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions
        operator.builtinOptions = options
        graph.operators.append(operator)
    options = schema.ReshapeOptionsT(newShape=[1, 3])
    graph.operators.append(schema.OperatorT(1, [2], [3], schema.BuiltinOptions.ReshapeOptions, options))
    for code in (schema.BuiltinOperator.FULLY_CONNECTED, schema.BuiltinOperator.RESHAPE):
        model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
    return _packed(model)


def summing_tflite():
    """Return another network, whose output is 5 plus the sum of its inputs so far, kept in a resource variable."""
    kinds = schema.BuiltinOperator
    options = schema.BuiltinOptions
    used = [kinds.CALL_ONCE, kinds.VAR_HANDLE, kinds.READ_VARIABLE, kinds.ADD, kinds.ASSIGN_VARIABLE]

    def number(buffer=0):
        scale = schema.QuantizationParametersT(scale=[0.5], zeroPoint=[0])
        return schema.TensorT([1, 1], schema.TensorType.INT8, buffer, quantization=scale)

    handle = schema.TensorT([], schema.TensorType.RESOURCE)
    get_handle = schema.OperatorT(1, [], [0], options.VarHandleOptions, schema.VarHandleOptionsT("", "sum"))
    operators = [
        schema.OperatorT(0, [], [], options.CallOnceOptions, schema.CallOnceOptionsT(1)),
        get_handle,
        schema.OperatorT(2, [0], [2]),
        schema.OperatorT(3, [1, 2], [3], options.AddOptions, schema.AddOptionsT()),
        schema.OperatorT(4, [0, 3], []),
    ]
    graphs = [
        schema.SubGraphT([handle, number(), number(), number()], [1], [3], operators),
        schema.SubGraphT([handle, number(buffer=1)], [], [], [get_handle, schema.OperatorT(4, [0, 1], [])]),
    ]
    codes = [schema.OperatorCodeT(min(code, 127), builtinCode=code) for code in used]
    return _packed(schema.ModelT(3, codes, graphs, buffers=[schema.BufferT(), schema.BufferT([5])]))


def save_onnx(path, nodes, input_shape, output_shape, **constants):
    """Write a float graph from `x` to `y`. Each node is an operator, its inputs and its output."""
    helper = onnx.helper
    graph = helper.make_graph(
        [helper.make_node(operator, inputs.split(), [output]) for operator, inputs, output in nodes],
        "network",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, output_shape)],
        [onnx.numpy_helper.from_array(np.float32(values), name) for name, values in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7), path)
    return path


def save_files(folder):
    """Write int8.tflite, float.tflite and float.onnx."""
    (folder / "int8.tflite").write_bytes(tflite())
    (folder / "float.tflite").write_bytes(tflite(quantised=False))
    nodes = [("MatMul", "x a", "sums"), ("Relu", "sums", "hidden"), ("MatMul", "hidden b", "y")]
    save_onnx(folder / "float.onnx", nodes, ["n", 6], ["n", 3], a=REAL_WEIGHTS[0].T, b=REAL_WEIGHTS[1].T)


def save_data(folder):
    """Write 30 synthetic rows of real values, each into the folder of its class."""
    for number, row in enumerate(np.random.default_rng(0).normal(0, 1.5, (30, 6))):
        home = folder / "abc"[float_outputs(row).argmax()]
        home.mkdir(parents=True, exist_ok=True)
        np.save(home / f"{number}.npy", row)


def firmware(compile_text, *flags, fault=0, slow=False, rounds_product=False, core="cortex-m4"):
    """Build an image, and return its path. sources/dense.cpp describes the flags.

    With `rounds_product`, its multipliers are those of a TFLite Micro that rounds the product of two scales.
    """
    layers = []
    for number, weights in enumerate(WEIGHTS):
        (scale, zero), (next_scale, next_zero) = QUANTISATIONS[number : number + 2]
        product = float(np.float32(scale)) * float(np.float32(WEIGHT_SCALES[number]))
        product = float(np.float32(product)) if rounds_product else product
        fraction, power = math.frexp(product / float(np.float32(next_scale)))
        fields = [round(fraction * 2**31), -power, *weights.shape, zero, next_zero]
        layers.append(f"{{{_listed(fields)}, {{{_listed(weights.flat)}}}}}")
    text = f"""#include <stdint.h>
        #define FAULT {fault}
        #define SLOW {int(slow)}
        struct Dense {{ int32_t multiplier, shift, outputs, inputs, input_zero, output_zero; int8_t weights[24]; }};
        const Dense dense_layers[] = {{{_listed(layers)}}};
        alignas(16) const uint8_t model_file[] = {{{_listed(tflite())}}};
    """
    text += (SOURCES / "dense.cpp").read_text()
    script = _SCRIPT if "-DFROM_MAIN" in flags else None
    return compile_text(text, core, file="dense.cpp", script=script, flags=["-fno-rtti", *flags])


def interpreter(image):
    """Return the model of an image's interpreter, in a new emulator."""
    mcu = harness.Emulator(image)
    mcu.call("setup")
    return harness.tflite_micro(mcu)


def _packed(model):
    builder = flatbuffers.Builder(1024)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _listed(values):
    return ", ".join(map(str, values))
