"""Model files and arrays of expected outputs, as the functions that checks take for a reference."""

import hashlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.calling.values import Array, Input, Output, holds_floats, quantise
from harness.errors import HarnessError
from harness.networks.graph import RESHAPES, Tensor
from harness.networks.layouts import arranged, is_order_in_doubt
from harness.networks.runtimes import ModelFile, open_runtime
from harness.sensors.datasets import Dataset, recordings_at
from harness.sensors.recordings import NUMPY_SUFFIXES, read_numpy
from harness.target.model import Model
from harness.target.target import Target

_RowsByNumber = Callable[[Array], Array]  # gives the rows of a data set that have these numbers

_SAME_SCALE = 1e-5  # scales that differ by a smaller share are one number, typed with fewer digits


class Reference(ABC):
    """A reference that the harness makes from a file or an array.

    It takes one batch of raw values per Input, as a user's function does, but may need to know which rows of the data
    set those are.
    """

    seconds_per_row = 0.0  # nominal

    def __init__(self) -> None:
        self._announced: tuple[Sequence[Array], Array] | None = None  # the last batch, with its rows' numbers
        self._seen: dict[bytes, int] = {}  # a row's number by its hash, for rows that are run again

    @abstractmethod
    def __call__(self, *batch: Array) -> Any: ...

    def announce(self, batch: Sequence[Array], numbers: Array) -> None:
        """Learn which rows of the data set are about to be judged. Equal rows may have different originals."""
        self._announced = batch, numbers
        for key, number in zip(_hashes(batch), numbers.tolist(), strict=True):
            self._seen.setdefault(key, number)

    def check_row_count(self, rows: int) -> None:  # noqa: B027 - a model file takes any number
        """Refuse a data set of this length, if it cannot be the reference's."""

    def _numbers(self, batch: Sequence[Array]) -> Array:
        """Return the number of each row in the data set, or -1 for one that is not from there."""
        rows = len(batch[0])
        if self._announced:
            announced, numbers = self._announced
            if all(np.array_equal(known[:rows], given) for known, given in zip(announced, batch, strict=True)):
                return numbers[:rows]
        return np.array([self._seen.get(key, -1) for key in _hashes(batch)])


def parts_of(model: Model, inputs: Any) -> tuple[Any, ...]:
    """Return a check's `inputs=` as one part for each Input, or as a single part if it is no tuple of that length."""
    return inputs if isinstance(inputs, tuple) and len(model.inputs) == len(inputs) > 1 else (inputs,)


def opened(model: Model, inputs: Any) -> Any:
    """Return a check's `inputs=` with data sets in place of paths, so that floats can be read again unquantised."""

    def open_part(part: Any, spec: Input) -> Any:
        if not isinstance(part, str | os.PathLike) or part == "all":
            return part
        return Dataset(part, spec) if Path(part).suffix.lower() in NUMPY_SUFFIXES else recordings_at(part, spec)

    return _one_or_all(list(map(open_part, parts_of(model, inputs), model.inputs)))


def as_reference(model: Model, reference: Any, inputs: Any, *, raw: bool, stream: bool) -> tuple[Any, Any]:
    """Return a function for whatever a check was given as its reference, and the `inputs=` to go on with."""
    if callable(reference):
        return reference, inputs
    if isinstance(reference, str | os.PathLike) and Path(reference).suffix.lower() in NUMPY_SUFFIXES:
        try:
            reference = read_numpy(Path(reference), None)
        except OSError as error:
            raise HarnessError(f"cannot read {reference}: {error.strerror or error}; correct the path") from None
    if isinstance(reference, str | os.PathLike | bytes):
        inputs = opened(model, inputs)
        return FileReference(model, reference, inputs, raw=raw, stream=stream), inputs
    if isinstance(reference, np.ndarray | list | tuple):
        return ExpectedOutputs(model, reference), inputs
    raise HarnessError(
        "the reference must be a function that takes a batch, a .tflite or .onnx file, "
        f"or an array of expected outputs; got {reference!r:.60}"
    )


class ExpectedOutputs(Reference):
    """A reference that looks its answers up in arrays, which have a row of outputs for each row of the data set."""

    def __init__(self, model: Model, expected: Any) -> None:
        super().__init__()
        count = len(model.outputs)
        if count > 1 and len(expected) != count:
            raise HarnessError(f"{model.name} has {count} outputs; give a tuple of as many arrays as the reference")
        self._arrays = list(map(_expected_rows, model.outputs, expected if count > 1 else [expected]))

    def check_row_count(self, rows: int) -> None:
        for array in self._arrays:
            if len(array) != rows:
                raise HarnessError(f"there are {rows:,} inputs but {len(array):,} expected outputs; give one for each")

    def __call__(self, *batch: Array) -> Any:
        numbers = self._numbers(batch)
        if (numbers < 0).any():
            raise HarnessError(
                "an array of expected outputs serves only the rows that it was made for; pass those as inputs=, "
                "or give a function or a model file as the reference"
            )
        return _one_or_all([array[numbers] for array in self._arrays])


class _InputForm(NamedTuple):
    """How a model file takes one of its inputs."""

    row_shape: tuple[int, ...]
    batch_rows: int | None  # -1 for any number, and None if the input has no batch axis


class FileReference(Reference):
    """A reference that runs a .tflite or .onnx model, fitted to the firmware's types, scales and shapes."""

    def __init__(
        self,
        model: Model,
        file: ModelFile,
        inputs: Any = None,
        *,
        raw: bool = False,
        stream: bool = False,
        with_layers: bool = False,
    ) -> None:
        """`inputs` is what the check was given. If that holds floats, a float model gets them unquantised."""
        super().__init__()
        self.runtime = runtime = open_runtime(file, with_layers=with_layers, multipliers=_multipliers(model))
        self.gives_layers = False  # then it returns the outputs of every layer before those of the model
        self._model = model
        self._raw = raw
        self._stream = stream
        for side, ours, theirs in (("input", model.inputs, runtime.inputs), ("output", model.outputs, runtime.outputs)):
            if len(ours) != len(theirs) or any(tensor.dtype is None for tensor in theirs):
                raise HarnessError(
                    f"the {side}s of {runtime.name} must be plain numbers, and as many as those of {model.name}, but "
                    f"it has {len(theirs)} against {len(ours)}; give a function that runs the file as the reference"
                )
        forms = [self._form(spec, tensor) for spec, tensor in zip(model.inputs, runtime.inputs, strict=True)]
        self._row_shapes = [form.row_shape for form in forms]
        self._has_batch_axis = all(form.batch_rows is not None for form in forms)
        fixed_sizes = [form.batch_rows for form in forms if form.batch_rows and form.batch_rows > 0]
        self._rows_at_once = min(fixed_sizes, default=None) if self._has_batch_axis else 1  # None is any number
        if self._rows_at_once:
            self.seconds_per_row = runtime.seconds_per_run
        self._originals = list(map(self._unquantised, parts_of(model, inputs), model.inputs, runtime.inputs))
        self.layer_tensors = self._match_layers()  # None unless the file has the same layers as the firmware

    @property
    def is_exact(self) -> bool:
        """Whether sound firmware gives the very same bits: the file computes in integers, but for its two ends."""
        graph = self.runtime.graph
        computed = [graph.tensors[index] for index in graph.results(skipped=("DEQUANTIZE",))]
        return self.runtime.is_integer and all(np.dtype(tensor.dtype).kind != "f" for tensor in computed)

    def require_layers(self) -> bool:
        """Give the outputs of the layers too if they can be compared, and return whether they can.

        Layers that the user has named must not go unchecked in silence, so for those it is an error if they cannot.
        An interpreter's own layers were not asked for.
        """
        model = self._model
        self.gives_layers = model.shows_layers and self.layer_tensors is not None
        if self.gives_layers or not model.layer_outputs or model.tflite is not None:
            return self.gives_layers
        if not model.shows_layers:
            raise HarnessError(
                f"{model.target.name} cannot show the layers of {model.name}; mark the test mcu_needs('layers'), "
                "or make the model without layers= to compare only its outputs"
            )
        raise HarnessError(
            f"{self.layer_mismatch()}; list each layer, or make the model without layers= to compare only its outputs"
        )

    def layer_mismatch(self) -> str:
        """Say what the layers of the firmware and of the file are, for when they do not match."""
        graph = self.runtime.graph
        ours = ", ".join(f"{spec.dtype}[{spec.size}]" for spec in self._model.layer_outputs)
        tensors = [graph.tensors[index] for index in graph.results(skipped=RESHAPES)]
        theirs = ", ".join(f"{tensor.dtype}[{math.prod(tensor.shape)}]" for tensor in tensors)
        return f"the layers of {self._model.name} give {ours}, but those of {self.runtime.name} give {theirs}"

    def announce(self, batch: Sequence[Array], numbers: Array) -> None:
        if any(source is not None for source in self._originals):
            super().announce(batch, numbers)

    def advice(self) -> list[tuple[str, str]]:
        """Return lines for a failure that may come from a wrong guess at the layout."""
        return [
            (
                "layout",
                f"{self.runtime.name} takes {tensor.shape}, and got the firmware's {spec.shape} in the same order; "
                "if the firmware has its channels at the other end, give the Input its own shape, or transpose "
                "in a function",
            )
            for spec, tensor, shape in zip(self._model.inputs, self.runtime.inputs, self._row_shapes, strict=True)
            if is_order_in_doubt(spec.shape, shape) and self._model.tflite is None
        ]

    def __call__(self, *batch: Array) -> Any:
        graph = self.runtime.graph
        indices = graph.outputs
        specs = self._model.outputs
        if self.gives_layers:
            indices = [*(self.layer_tensors or ()), *indices]
            specs = [*self._model.layer_outputs, *specs]
        arrays = zip(self.tensors(batch, indices), indices, specs, strict=True)
        return _one_or_all([self._for_firmware(array, graph.tensors[index], spec) for array, index, spec in arrays])

    def tensors(self, batch: Sequence[Array], indices: Sequence[int]) -> list[Array]:
        """Return the file's own values of the tensors with these indices, with one row per prediction."""
        inputs = [self._for_file(batch, number) for number in range(len(batch))]
        rows = len(batch[0])
        step = self._rows_at_once or rows
        parts = []
        for start in range(0, rows, step):
            picks = np.minimum(np.arange(start, start + step), rows - 1)  # the last row fills up a fixed batch
            given = [array[picks] if self._has_batch_axis else array[start] for array in inputs]
            results = self.runtime.run(given, indices, afresh=not (self._stream and start))
            parts.append([_as_rows(result, step) for result in results])
        return [np.concatenate(arrays)[:rows] for arrays in zip(*parts, strict=True)]

    def _form(self, spec: Input, tensor: Tensor) -> _InputForm:
        row = np.zeros((1, *spec.shape), bool)
        if tensor.shape and arranged(row, tensor.shape[1:]) is not None:
            return _InputForm(tensor.shape[1:], tensor.shape[0])
        if arranged(row, tensor.shape) is not None:
            return _InputForm(tensor.shape, None)
        raise HarnessError(
            f"{self.runtime.name} takes the shape {tensor.shape}, which does not fit {spec!r} of {self._model.name}, "
            "with its channels either first or last; correct the Input, or choose another file"
        )

    def _unquantised(self, given: Any, spec: Input, tensor: Tensor) -> _RowsByNumber | None:
        """Return the data as it was before it was quantised for the firmware, if the file is to get that."""
        floats = None if spec.dtype.kind == "f" else _floats_given(given)
        if floats is None:
            return None
        if tensor.is_quantised and spec.is_plain:
            raise HarnessError(
                f"the data is float, but {spec!r} does not say how to quantise it; "
                f"{self.runtime.name} has scale={tensor.scale:.9g}, zero_point={tensor.zero_point}"
            )
        return floats if spec.is_quantised and not _is_same(spec, tensor) else None

    def _for_file(self, batch: Sequence[Array], number: int) -> Array:
        """Return the rows of one Input in the file's type, scale and shape."""
        spec = self._model.inputs[number]
        tensor = self.runtime.inputs[number]
        assert tensor.dtype is not None
        values = batch[number]
        if not _is_same(spec, tensor):
            values = spec.real(values)
            originals = self._originals[number] if number < len(self._originals) else None
            if originals is not None:
                rows = self._numbers(batch)
                values[rows >= 0] = originals(rows[rows >= 0])
            if tensor.dtype.kind in "iu":
                values = quantise(values, tensor.dtype, tensor.scale, tensor.zero_point, "the input")
        fitted = arranged(values.astype(tensor.dtype, copy=False), self._row_shapes[number])
        assert fitted is not None
        return fitted

    def _for_firmware(self, values: Array, tensor: Tensor, spec: Output) -> Array:
        """Return the values of a file's tensor in the shape of an Output, and raw or real as the check wants them."""
        fitted = arranged(values, spec.shape)
        if fitted is None:
            raise HarnessError(
                f"{self.runtime.name} gives the shape {values.shape[1:]}, but {self._model.name} gives {spec.shape}; "
                "correct the Output, or choose another file"
            )
        if _is_same(spec, tensor):
            return fitted if self._raw or spec.is_plain else spec.real(fitted)
        reals = tensor.real(fitted)
        return reals / spec.scale + spec.zero_point if self._raw else reals

    def _match_layers(self) -> list[int] | None:
        """Return the file's tensor for each output of each layer. The firmware may leave the reshapes out."""
        graph = self.runtime.graph
        specs = self._model.layer_outputs
        for skipped in ((), RESHAPES):
            indices = graph.results(skipped)
            tensors = [graph.tensors[index] for index in indices]
            if [(t.dtype, math.prod(t.shape)) for t in tensors] == [(spec.dtype, spec.size) for spec in specs]:
                return indices or None
        return None


def _expected_rows(spec: Output, values: Any) -> Array:
    try:
        array = np.asarray(values)
    except ValueError:  # rows of unequal lengths
        array = np.array(None)
    fitted = arranged(array, spec.shape) if array.ndim and array.size and array.dtype.kind in "biuf" else None
    if fitted is None:
        raise HarnessError(
            f"expected outputs must be numbers, with a row of shape {spec.shape} for each input; "
            f"got {array.dtype} of shape {array.shape}"
        )
    return fitted


def _multipliers(model: Model) -> bytes:
    """Return memory with the multipliers. An interpreter works them out, and generated code has them as constants."""
    if model.multipliers or not isinstance(model.target, Target):
        return model.multipliers
    return b"".join(section.data for section in model.target.image.sections)


def _is_same(spec: Input | Output, tensor: Tensor) -> bool:
    """Return whether raw values mean the same on both sides. A side that states no quantisation has the other's."""
    if spec.dtype != tensor.dtype:
        return False
    is_alike = spec.zero_point == tensor.zero_point and math.isclose(spec.scale, tensor.scale, rel_tol=_SAME_SCALE)
    return is_alike or spec.is_plain or (spec.is_quantised and not tensor.is_quantised)


def _floats_given(given: Any) -> _RowsByNumber | None:
    """Return a part of a check's inputs, if it holds floats."""
    if isinstance(given, Dataset):
        return given.real if given.holds_floats else None
    if isinstance(given, np.ndarray | list | tuple) and holds_floats(given):
        return np.asarray(given).__getitem__
    return None


def _as_rows(values: Array, rows: int) -> Array:
    """Return a tensor with one row per prediction. One without a batch axis, such as a constant, is repeated."""
    values = np.asarray(values)
    return values if values.shape[:1] == (rows,) else np.broadcast_to(values, (rows, *values.shape))


def _one_or_all(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)


def _hashes(batch: Sequence[Array]) -> list[bytes]:
    rows = zip(*batch, strict=True)
    return [hashlib.blake2b(b"".join(part.tobytes() for part in row), digest_size=12).digest() for row in rows]
