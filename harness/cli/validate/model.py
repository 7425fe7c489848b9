"""Work out from an image and a command line how to set a network up and describe it as a model."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from harness.calling.layers import Layer
from harness.calling.values import Input, Output
from harness.errors import HarnessError
from harness.firmware.types import CType, TypeKind
from harness.networks.graph import RESHAPES, Tensor
from harness.networks.micro import find_interpreter, has_tried_to_allocate, tflite_micro
from harness.networks.runtimes import Runtime
from harness.target.target import Target

_ALLOCATE = "MicroInterpreter::AllocateTensors"
_Spec = TypeVar("_Spec", Input, Output)


class LibraryCall(NamedTuple):
    """A call of the library, less its first argument. `validate` makes it, and `init` writes it down."""

    function: Any  # or the name of a method
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def on(self, subject: Any, **more: Any) -> Any:
        if isinstance(self.function, str):
            return getattr(subject, self.function)(*self.arguments, **self.options, **more)
        return self.function(subject, *self.arguments, **self.options, **more)


def set_up(mcu: Target, asked: Namespace) -> list[LibraryCall]:
    """Get the network ready, and give the calls that did it."""
    calls = []

    def make(method: str, *arguments: str) -> None:
        calls.append(LibraryCall(method, arguments, {}))
        calls[-1].on(mcu)

    if not (asked.function or mcu.image.names.is_function("MicroInterpreter::Invoke")):
        raise HarnessError(
            f"{mcu.firmware} has no MicroInterpreter::Invoke; for another runtime, name the function after the ELF, "
            "and for TFLite Micro, build without -flto"
        )
    for name in asked.setup:
        make("call", name)
    if asked.function or asked.setup or _has_run(mcu, asked):
        return calls
    if _is_plain_function(mcu, "setup"):  # as in Arduino and in TFLite Micro's examples
        make("call", "setup")
    if _has_run(mcu, asked):
        return calls
    try:
        make("run_to", _ALLOCATE)
    except HarnessError as error:
        raise HarnessError(
            f"{mcu.firmware} did not get from main to AllocateTensors; name the function that calls it with --setup"
            f"\n  {error}"
        ) from None
    make("call", _ALLOCATE, asked.interpreter or find_interpreter(mcu))
    return calls


def describe(
    mcu: Target, asked: Namespace, references: Sequence[Runtime], bounds: Sequence[float] | None
) -> LibraryCall:
    """The call that makes the model. `bounds` are the least and the largest value of every input."""
    limits = dict(zip(("min_value", "max_value"), bounds or (), strict=False))
    options: dict[str, Any] = {"state": asked.state} if asked.state else {}
    if not asked.function:
        if asked.layer or asked.input_shape or asked.input_quantisation or asked.output_quantisation:
            raise HarnessError("TFLite Micro tells its own layers, shapes and quantisation; leave those options out")
        return LibraryCall(tflite_micro, (asked.interpreter,) * bool(asked.interpreter), options | limits)
    if not references:
        raise HarnessError(f"there is nothing to check {asked.function} against; pass --reference MODEL")
    reference = max(references, key=lambda each: each.is_integer)  # which knows the quantisation
    inputs, outputs = len(reference.inputs), len(reference.outputs)
    signature = mcu.image.function(asked.function).signature
    if signature is None or signature.parameters is None:
        raise HarnessError(f"there is no debug information for {asked.function}; build it with -g")
    types = [ctype for _, ctype in signature.parameters]
    is_returned = outputs == 1 and len(types) == inputs and signature.returns.kind is TypeKind.NUMBER
    if len(types) != inputs + outputs - is_returned or any(ctype.element is None for ctype in types):
        raise HarnessError(
            f"{reference.name} has {inputs} input(s) and {outputs} output(s), and {asked.function} must take just a "
            "buffer of numbers for each; wrap it in such a function, or describe it in a test with mcu.model(...)"
        )
    # The inputs are the const buffers, or else the first.
    order = sorted(range(len(types)), key=lambda n: types[n].kind is TypeKind.POINTER and not types[n].target.const)
    shapes = _one_each(asked.input_shape, inputs, "--input-shape")
    quantisations = [
        *_one_each(asked.input_quantisation, inputs, "--input-quantisation"),
        *_one_each(asked.output_quantisation, outputs, "--output-quantisation"),
    ]
    specs: dict[int, Input | Output] = {}
    for number, (place, tensor) in enumerate(zip(order, [*reference.inputs, *reference.outputs], strict=False)):
        if number < inputs:
            specs[place] = _spec(Input, types[place], tensor, quantisations[number], shapes[number], **limits)
        else:
            specs[place] = _spec(Output, types[place], tensor, quantisations[number])
    if is_returned:
        options["returns"] = _spec(Output, signature.returns, reference.outputs[0], quantisations[-1])
    if asked.layer:
        options["layers"] = _layers(mcu, asked.layer, reference)
    return LibraryCall("model", (asked.function, *(specs[place] for place in sorted(specs))), options)


def _has_run(mcu: Target, asked: Namespace) -> bool:
    """Whether AllocateTensors has run, for better or worse."""
    interpreter = asked.interpreter or find_interpreter(mcu)
    return has_tried_to_allocate(mcu, interpreter)


def _is_plain_function(mcu: Target, name: str) -> bool:
    try:
        signature = mcu.image.function(name).signature
    except HarnessError:
        return False
    return signature is not None and not signature.parameters


def _one_each(values: list[Any], count: int, option: str) -> list[Any]:
    if len(values) not in (0, count):
        raise HarnessError(f"{option} is given {len(values)} time(s), and the reference needs it {count} time(s)")
    return values or [None] * count


def _spec(
    kind: type[_Spec],
    ctype: CType,
    tensor: Tensor,
    quantisation: tuple[float, int] | None,
    shape: Sequence[int] | None = None,
    **options: Any,
) -> _Spec:
    """The type comes from the firmware, and the shape and quantisation from the reference unless they are given."""
    dtype = ctype.element
    assert dtype is not None
    has_batch = len(tensor.shape) > 1 or tensor.shape == (-1,)
    shape = shape or (tensor.shape[1:] if has_batch else tensor.shape)
    if -1 in shape:
        raise HarnessError(f"the reference leaves the shape {tensor.shape} open; export it with fixed sizes")
    scale, zero_point = quantisation or ((tensor.scale, tensor.zero_point) if dtype == tensor.dtype else (1, 0))
    shape = () if ctype.kind is TypeKind.NUMBER else shape or (1,)
    return kind(dtype, shape, scale=scale, zero_point=zero_point, **options)


def _layers(mcu: Target, named: list[tuple[str, str]], reference: Runtime) -> list[Layer]:
    """An integer reference with as many operators tells the shapes. Otherwise each layer fills its buffer."""
    graph = reference.graph
    steps = [step for step in graph.operators if step.kind not in RESHAPES and step.outputs]
    layers = []
    for number, (function, buffer) in enumerate(named):
        if len(steps) == len(named):
            tensor = graph.tensors[steps[number].outputs[0]]
            assert tensor.dtype is not None
            output = Output(tensor.dtype, tensor.row_shape, scale=tensor.scale, zero_point=tensor.zero_point, at=buffer)
        else:
            ctype = mcu.image.names.variable(buffer)[1]
            if ctype.kind is not TypeKind.ARRAY or ctype.element is None:
                raise HarnessError(f"{buffer} is {ctype.name}, and --layer needs an array of numbers")
            output = Output(ctype.element, ctype.size // ctype.element.itemsize, at=buffer)
        layers.append(Layer(function, output))
    return layers
