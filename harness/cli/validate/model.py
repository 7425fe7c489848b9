"""Work out from an image and a command line how to set a network up and describe it as a model."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from harness.calling.layers import Layer
from harness.calling.values import Input, Output
from harness.errors import HarnessError
from harness.firmware.types import CType, TypeKind
from harness.networks.graph import RESHAPES, Tensor
from harness.networks.interpreter import Interpreter
from harness.networks.micro import INVOKE, tflite_micro
from harness.networks.runtimes import Runtime
from harness.target.capability import Capability
from harness.target.target import Target

_ALLOCATE = "MicroInterpreter::AllocateTensors"
_Spec = TypeVar("_Spec", Input, Output)


class LibraryCall(NamedTuple):
    """A call of the library, less its first argument. `validate` makes it, and `init` writes it down."""

    function: Any  # or the name of a method
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def on(self, subject: Any, **more: Any) -> Any:
        """Make the call on a target or a model, and return its result. `more` are further options."""
        if isinstance(self.function, str):
            return getattr(subject, self.function)(*self.arguments, **self.options, **more)
        return self.function(subject, *self.arguments, **self.options, **more)


def set_up(mcu: Target, asked: Namespace) -> list[LibraryCall]:
    """Get the network ready, and return the calls that did it."""
    calls = []

    def make(method: str, *arguments: str) -> None:
        calls.append(LibraryCall(method, arguments, {}))
        calls[-1].on(mcu)

    def has_tried_to_allocate() -> bool:
        return Interpreter(mcu, asked.interpreter).has_tried_to_allocate()

    if not (asked.function or mcu.image.names.is_function(INVOKE)):
        raise HarnessError(
            f"{mcu.firmware} has no {INVOKE}, so name the function to test after the ELF "
            "(`mcu-harness inspect` lists them); if it does use TFLite Micro, build it without -flto"
        )
    for name in asked.setup:
        make("call", name)
    if asked.function or asked.setup or has_tried_to_allocate():
        return calls
    if _is_plain_function(mcu, "setup"):  # as in Arduino and in TFLite Micro's examples
        make("call", "setup")
        if has_tried_to_allocate():
            return calls
    try:
        make("run_to", _ALLOCATE)
    except HarnessError as error:
        raise HarnessError(
            f"{mcu.firmware} did not get from main to AllocateTensors; name the function that calls it with --setup"
            f"\n  {error}"
        ) from None
    make("call", _ALLOCATE, Interpreter(mcu, asked.interpreter).name)
    return calls


def describe(
    mcu: Target, asked: Namespace, references: Sequence[Runtime], bounds: Sequence[float] | None
) -> LibraryCall:
    """Return the call that makes the model. `bounds` are the least and the largest value of every input."""
    limits = {"min_value": bounds[0], "max_value": bounds[1]} if bounds else {}
    options: dict[str, Any] = {"state": asked.state} if asked.state else {}
    if not asked.function:
        if asked.layer or asked.input_shape or asked.input_quantisation or asked.output_quantisation:
            raise HarnessError("TFLite Micro tells its own layers, shapes and quantisation; leave those options out")
        return LibraryCall(tflite_micro, (asked.interpreter,) if asked.interpreter else (), options | limits)
    if asked.interpreter:
        raise HarnessError(f"--interpreter is for TFLite Micro; leave out either that or {asked.function}")
    signature = mcu.image.function(asked.function).signature
    if signature is None or signature.parameters is None:
        raise HarnessError(f"there is no debug information for {asked.function}; build it with -g")
    if not references:
        raise HarnessError(f"there is nothing to check {asked.function} against; pass --reference MODEL")
    reference = max(references, key=lambda each: each.is_integer)  # which knows the quantisation
    types = [ctype for _, ctype in signature.parameters]
    arguments, returned = _specs(asked, reference, types, signature.returns, limits)
    if returned is not None:
        options["returns"] = returned
    if asked.layer:
        options["layers"] = _layers(mcu, asked.layer, reference)
    return LibraryCall("model", (asked.function, *arguments), options)


def _is_plain_function(mcu: Target, name: str) -> bool:
    """Return whether the image has a function of this name that takes no arguments."""
    try:
        signature = mcu.image.function(name).signature
    except HarnessError:
        return False
    return signature is not None and not signature.parameters


def _specs(
    asked: Namespace, reference: Runtime, types: list[CType], returns: CType, limits: dict[str, float]
) -> tuple[list[Input | Output], Output | None]:
    """Return the Input or Output for each parameter of a function, and the Output that it returns, if it does."""
    inputs = len(reference.inputs)
    outputs = len(reference.outputs)
    is_returned = outputs == 1 and len(types) == inputs and returns.kind is TypeKind.NUMBER
    if not (is_returned or len(types) == inputs + outputs) or any(ctype.element is None for ctype in types):
        raise HarnessError(
            f"{asked.function} must take just the inputs and outputs of {reference.name}, which are {inputs} and "
            f"{outputs}, with a buffer of numbers for each; wrap it in such a function, or write a test with mcu.model"
        )
    shapes = _one_each(asked.input_shape, inputs, "--input-shape", "input")
    input_scales = _one_each(asked.input_quantisation, inputs, "--input-quantisation", "input")
    output_scales = _one_each(asked.output_quantisation, outputs, "--output-quantisation", "output")
    # The inputs are the const buffers, or else the first.
    order = sorted(range(len(types)), key=lambda n: types[n].kind is TypeKind.POINTER and not types[n].target.const)
    specs: dict[int, Input | Output] = {}
    for number, place in enumerate(order[:inputs]):
        tensor = reference.inputs[number]
        specs[place] = _spec(Input, types[place], tensor, input_scales[number], shapes[number], **limits)
    for number, place in enumerate(order[inputs:]):
        specs[place] = _spec(Output, types[place], reference.outputs[number], output_scales[number])
    returned = _spec(Output, returns, reference.outputs[0], output_scales[0]) if is_returned else None
    return [specs[place] for place in sorted(specs)], returned


def _one_each(values: list[Any], count: int, option: str, side: str) -> list[Any]:
    """Return an option's value for each input or output, which is None if the option is left out."""
    if len(values) not in (0, count):
        raise HarnessError(f"give {option} once for each {side} of the reference, which has {count}; got {len(values)}")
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
    if shape is None:
        has_batch = len(tensor.shape) > 1 or tensor.shape == (-1,)
        shape = tensor.shape[1:] if has_batch else tensor.shape
    if -1 in shape:
        raise HarnessError(f"the reference leaves the shape {tensor.shape} open; export it with fixed sizes")
    if quantisation is None:
        quantisation = (tensor.scale, tensor.zero_point) if dtype == tensor.dtype else (1, 0)
    scale, zero_point = quantisation
    shape = () if ctype.kind is TypeKind.NUMBER else shape or (1,)
    return kind(dtype, shape, scale=scale, zero_point=zero_point, **options)


def _layers(mcu: Target, named: list[tuple[str, str]], reference: Runtime) -> list[Layer]:
    """An integer reference with as many operators tells the shapes. Otherwise each layer fills its buffer."""
    if Capability.LAYERS not in mcu.has:
        raise HarnessError(f"{mcu.name} cannot show layers; leave --layer out to compare only the outputs there")
    graph = reference.graph
    steps = [step for step in graph.operators if step.kind not in RESHAPES and step.outputs]
    layers = []
    for number, (function, buffer) in enumerate(named):
        if len(steps) == len(named):
            output = graph.tensors[steps[number].outputs[0]].described(Output, at=buffer)
        else:
            ctype = mcu.image.names.variable(buffer)[1]
            if ctype.kind is not TypeKind.ARRAY or ctype.element is None:
                raise HarnessError(f"{buffer} is {ctype.name}, and --layer needs an array of numbers")
            output = Output(ctype.element, ctype.size // ctype.element.itemsize, at=buffer)
        layers.append(Layer(function, output))
    return layers
