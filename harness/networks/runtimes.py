"""Run a model file on the host, in its maker's runtime. These packages are the `models` extra."""

import contextlib
import importlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from harness.calling.values import Array
from harness.errors import HarnessError
from harness.networks.graph import Graph, Operator, Tensor, graph_of
from harness.networks.multipliers import rounding_operators, with_rounded_products

MAX_FILE_BYTES = 1 << 30

ModelFile = str | os.PathLike[str] | bytes  # a path, or the contents of a .tflite file

_ARENA_BYTES_PER_VALUE = 16  # of every tensor, as all are kept; that is twice the widest type
_SPARE_ARENA_BYTES = 4 << 20  # for the host interpreter's own records and scratch buffers
# Nominal seconds, by which a search sizes its work. TFLite Micro's plain kernels are slower than the emulator.
_SECONDS_PER_RUN = 3e-5
_SECONDS_PER_PRODUCT = 3e-9
_SECONDS_TO_OPEN_A_TENSOR = 1e-4
_ONNX_TYPES = {"float": "float32", "double": "float64"}  # the others have NumPy's names


class Runtime(ABC):
    """A model file that is ready to run on the host. There is a subclass for each package that can run one."""

    def __init__(self, name: str, graph: Graph) -> None:
        self.name = name  # as messages call the file
        self.graph = graph
        self.inputs = [graph.tensors[index] for index in graph.inputs]
        self.outputs = [graph.tensors[index] for index in graph.outputs]
        self.is_integer = _is_integer(graph)
        self.seconds_per_run = _SECONDS_PER_RUN  # nominal

    def run(self, inputs: Sequence[Array], tensors: Sequence[int], *, afresh: bool = True) -> list[Array]:
        """Run one inference, and return the tensors with these indices. `afresh` first clears any state."""
        with _refusal_reported(self.name):
            return self._run(inputs, tensors, afresh)

    @abstractmethod
    def _run(self, inputs: Sequence[Array], tensors: Sequence[int], afresh: bool) -> list[Array]: ...


def open_runtime(file: ModelFile, *, with_layers: bool = False, multipliers: bytes = b"") -> Runtime:
    """Open a model file in the runtime that suits it.

    `with_layers` lets an ONNX model give its inner tensors, as a .tflite model always can. `multipliers` is memory of
    the firmware that may hold its kernels' multipliers, which tell how the host has to round.
    """
    if isinstance(file, bytes):
        return _open_tflite(name_of(file), file, multipliers)
    path = Path(file)
    if path.suffix.lower() not in (".tflite", ".onnx"):
        raise HarnessError(f"a reference file must be a .tflite or .onnx model, got {path}; convert it")
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise HarnessError(f"{path} holds {size:,} bytes, and the limit for a model is {MAX_FILE_BYTES:,}")
        if path.suffix.lower() == ".tflite":
            return _open_tflite(path.name, path.read_bytes(), multipliers)
    except OSError as error:
        raise HarnessError(f"cannot read {path}: {error.strerror or error}; correct the path") from None
    with _refusal_reported(path.name):
        return _Onnx(path, with_layers)


def name_of(file: ModelFile) -> str:
    """Return what messages call a model file."""
    return "the .tflite file in the image" if isinstance(file, bytes) else Path(file).name


def _open_tflite(name: str, contents: bytes, multipliers: bytes) -> Runtime:
    try:
        graph = graph_of(contents)
    except (ValueError, IndexError) as error:
        raise HarnessError(f"{name} is damaged ({error}); export it again") from None
    with _refusal_reported(name):
        return _Micro(name, graph, contents, multipliers) if _is_integer(graph) else _LiteRT(name, graph, contents)


def _is_integer(graph: Graph) -> bool:
    """Return whether a graph computes in integers, even if it takes and gives floats."""
    return any(graph.tensors[index].is_quantised for index in graph.results())


class _Micro(Runtime):
    """Runs an integer network in TFLite Micro. LiteRT is not exact, as it rounds once where that rounds twice."""

    def __init__(self, name: str, graph: Graph, contents: bytes, multipliers: bytes) -> None:
        super().__init__(name, graph)
        runtime = _package("tflite_micro.python.tflite_micro.runtime", "tflite-micro", name)
        if numbers := rounding_operators(graph, multipliers):
            flatbuffers = _package("flatbuffers", "tflite-micro", name)
            contents = with_rounded_products(contents, numbers, runtime.schema_fb, flatbuffers)
        values = sum(math.prod(graph.tensors[index].shape) for index in [*graph.inputs, *graph.results()])
        self._new_interpreter = partial(
            runtime.Interpreter.from_bytes,
            contents,
            arena_size=_ARENA_BYTES_PER_VALUE * values + 4 * len(contents) + _SPARE_ARENA_BYTES,
            intrepreter_config=runtime.InterpreterConfig.kPreserveAllTensors,  # so spelt by the package
        )
        self._interpreter = self._new_interpreter()
        self.seconds_per_run += _SECONDS_PER_PRODUCT * graph.products
        if graph.has_resources:
            self.seconds_per_run += _SECONDS_TO_OPEN_A_TENSOR * len(graph.tensors)

    def _run(self, inputs: Sequence[Array], tensors: Sequence[int], afresh: bool) -> list[Array]:
        if afresh and self.graph.has_resources:  # a reset would clear them, and not give them their first values again
            self._interpreter = self._new_interpreter()
        elif afresh:
            self._interpreter.reset()
        for number, values in enumerate(inputs):
            self._interpreter.set_input(np.ascontiguousarray(values), number)
        self._interpreter.invoke()
        return [np.array(self._interpreter.GetTensor(index, 0)["tensor_data"]) for index in tensors]


class _LiteRT(Runtime):
    """Runs a float network in LiteRT. TFLite Micro lacks many of its operators, such as those with int8 weights."""

    def __init__(self, name: str, graph: Graph, contents: bytes) -> None:
        super().__init__(name, graph)
        litert = _package("ai_edge_litert.interpreter", "ai-edge-litert", name)
        self._interpreter = litert.Interpreter(
            model_content=contents,
            experimental_op_resolver_type=litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            experimental_preserve_all_tensors=True,
        )
        self._interpreter.allocate_tensors()

    def _run(self, inputs: Sequence[Array], tensors: Sequence[int], afresh: bool) -> list[Array]:
        if afresh:
            self._interpreter.reset_all_variables()
        for index, values in zip(self.graph.inputs, inputs, strict=True):
            self._interpreter.set_tensor(index, np.ascontiguousarray(values))
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(index) for index in tensors]


class _Onnx(Runtime):
    """Runs a model in ONNX Runtime. That gives only a graph's outputs, so for layers each node's result is made one."""

    def __init__(self, path: Path, with_layers: bool) -> None:
        runtime = _package("onnxruntime", "onnxruntime", path.name)
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # errors arrive as exceptions too
        options.intra_op_num_threads = 1  # idle threads would spin on the cores that the emulator uses
        self._session = runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        output_count = len(self._session.get_outputs())
        if with_layers:
            onnx = _package("onnx", "onnx", path.name)
            model = onnx.load(path)
            outputs = {output.name for output in model.graph.output}
            inner = [name for node in model.graph.node for name in node.output if name and name not in outputs]
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
            self._session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        ports = [*self._session.get_inputs(), *self._session.get_outputs()]
        self._names = [port.name for port in ports]
        tensors = [_onnx_tensor(port) for port in ports]
        first = len(self._session.get_inputs())
        operators = [Operator("node", (), (n,)) for n in range(first, len(ports)) if with_layers and tensors[n].dtype]
        graph = Graph(tensors, list(range(first)), list(range(first, first + output_count)), operators)
        super().__init__(path.name, graph)

    def _run(self, inputs: Sequence[Array], tensors: Sequence[int], afresh: bool) -> list[Array]:
        feeds = {name: np.ascontiguousarray(values) for name, values in zip(self._names, inputs, strict=False)}
        return list(self._session.run([self._names[index] for index in tensors], feeds))


def _onnx_tensor(port: Any) -> Tensor:
    name = port.type.removeprefix("tensor(").removesuffix(")")
    name = _ONNX_TYPES.get(name, name)
    is_number = name in np.sctypeDict and np.dtype(name).kind in "biuf"
    shape = tuple(size if isinstance(size, int) else -1 for size in port.shape or ())
    return Tensor(np.dtype(name) if is_number else None, shape)


def _package(module: str, distribution: str, file: str) -> Any:
    """Import a module of the `models` extra, or say that running the file needs its distribution."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise HarnessError(
            f"running {file} needs the package {distribution} ({error}); pip install 'mcu-harness[models]'"
        ) from None


@contextlib.contextmanager
def _refusal_reported(name: str) -> Iterator[None]:
    """Turn whatever a runtime raises into a HarnessError, as each has exceptions of its own."""
    try:
        yield
    except HarnessError:
        raise
    except Exception as error:
        raise HarnessError(
            f"the host cannot run {name}: {error!s:.300}\n"
            "  if the file is sound but has an operator that the runtime lacks, give a function as the reference"
        ) from None
