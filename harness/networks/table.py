"""The table of a model's layers: what each costs, how far it is from its references, and how much of it saturates."""

import math
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from harness.calling.values import Array, Input, Output, limits
from harness.errors import HarnessError
from harness.networks.layouts import arranged, is_order_in_doubt
from harness.networks.references import FileReference, opened, parts_of
from harness.sensors.datasets import Dataset
from harness.target.model import Model

_CHUNK_BYTES = 2 << 20  # of the layers' outputs in one batch


@dataclass
class LayerFigures:
    """The figures of one layer over all the inputs. If it has several outputs, they are those of the first."""

    kind: str  # its operator or its function
    output: Output | None
    cycles: int = 0  # the most that it took; instructions, where the target has no cycle model
    share: float = 0  # of all that the predictions took
    exact_error: float | None = None  # the largest against the integer network; in steps if the layer is quantised
    float_snr_db: float | None = None  # against the float network
    saturated: float | None = None  # the share of its values at a limit of their type that does not stand for 0


@dataclass(repr=False)
class LayerTable:
    """The figures of all the layers of a model, which print as a table."""

    inputs_tried: int
    unit: str  # cycles or instructions
    layers: list[LayerFigures] = field(default_factory=list)

    def __repr__(self) -> str:
        rows = [["layer", "type", "shape", self.unit, "share", "exact error", "float SNR", "saturated"]]
        for number, layer in enumerate(self.layers):
            rows.append(
                [
                    str(number),
                    layer.kind,
                    type_and_shape(layer.output) if layer.output else "",
                    f"{layer.cycles:,}",
                    f"{layer.share:.1%}",
                    "" if layer.exact_error is None else f"{layer.exact_error:.4g}",
                    "" if layer.float_snr_db is None else f"{layer.float_snr_db:.1f} dB",
                    "" if layer.saturated is None else f"{layer.saturated:.2%}",
                ]
            )
        columns = [_padded(column) for column in zip(*rows, strict=True) if any(column[1:])]
        return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))


def type_and_shape(spec: Input | Output) -> str:
    """Return a short description such as "int8[49,10,1]"."""
    return f"{spec.dtype}[{','.join(map(str, spec.shape))}]" if spec.shape else str(spec.dtype)


def _padded(column: tuple[str, ...]) -> list[str]:
    width = max(map(len, column))
    is_text = column[0] in ("type", "shape")
    return [cell.ljust(width) if is_text else cell.rjust(width) for cell in column]


def measure_layers(
    model: Model, inputs: Any, *, exact: Any = None, original: Any = None, stream: bool = False
) -> LayerTable:
    """Run a data set, and return the figures of each layer. This is no check: it holds nothing to a limit.

    `exact` is the integer network, by default the .tflite file in the image, and `original` the float one. Each is a
    model file, or a function that returns the real outputs of every layer.
    """
    if not isinstance(model, Model):
        raise HarnessError(f"expected a model from mcu.model(...), got {model!r:.60}")
    inputs = opened(model, inputs)
    parts = parts_of(model, inputs)
    if not all(isinstance(part, Dataset | np.ndarray | list | tuple) and len(part) for part in parts):
        raise HarnessError(f"measure_layers needs an array, a file or a folder with some inputs; got {inputs!r:.60}")
    exact = model.tflite if exact is None else exact
    sources = [None if each is None else _LayerSource(model, each, inputs, stream) for each in (exact, original)]
    total = max(map(len, parts))
    row_bytes = max(sum(spec.nbytes for spec in model.layer_outputs), 1)
    step = total if stream else max(_CHUNK_BYTES // row_bytes, 1)
    predict = model.stream if stream else model.run
    sums = [_Sums(spec) for spec in _first_outputs(model)]
    all_counts = 0
    for start in range(0, total, step):
        batch = model.batches(*(part[start : start + step] for part in parts))
        results = predict(*batch, layers=True)
        all_counts += int(results.counts.sum())
        raws = [layer.outputs[0] if layer.outputs else None for layer in results.layers]
        expected = [source.expected(batch, start, raws) if source else [None] * len(raws) for source in sources]
        for each, layer, *arrays in zip(sums, results.layers, raws, *expected, strict=True):
            each.add(layer.counts, *arrays)
    figures = [each.figures(tap.kind, all_counts) for each, tap in zip(sums, model.layers, strict=True)]
    return LayerTable(total, str(model.target.unit), figures)


def _first_outputs(model: Model) -> list[Output | None]:
    return [tap.outputs[0] if tap.outputs else None for tap in model.layers]


class _Sums:
    """Adds up the figures of one layer, batch by batch."""

    def __init__(self, spec: Output | None) -> None:
        self._spec = spec
        self._most_counts = 0
        self._counts = 0
        self._values = 0
        self._saturated = 0
        self._exact_error: float | None = None
        self._powers: Array | None = None  # of the float network's values, and of the errors against them

    def add(self, counts: Array, raw: Array | None, exact: Array | None, original: Array | None) -> None:
        self._most_counts = max(self._most_counts, int(counts.max()))
        self._counts += int(counts.sum())
        if self._spec is None or raw is None:
            return
        spec = self._spec
        self._values += raw.size
        # A rectifier puts its zeros at the lower limit, where nothing is lost.
        for limit in {*limits(spec.dtype)} - {spec.zero_point}:
            self._saturated += int(np.count_nonzero(raw == limit))
        reals = spec.real(raw)
        if exact is not None:
            error = float(abs(reals - exact).max()) / (abs(spec.scale) if spec.is_quantised else 1)
            self._exact_error = float(np.maximum(error, self._exact_error or 0))
        if original is not None:
            powers = np.array([np.square(original, dtype=np.float64).sum(), np.square(reals - original).sum()])
            self._powers = powers if self._powers is None else self._powers + powers

    def figures(self, kind: str, all_counts: int) -> LayerFigures:
        figures = LayerFigures(kind, self._spec, self._most_counts, self._counts / all_counts, self._exact_error)
        if self._spec and self._spec.dtype.kind in "iu":
            figures.saturated = self._saturated / self._values
        if self._powers is not None:
            figures.float_snr_db = _decibels(*self._powers.tolist())
        return figures


def _decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal else -math.inf


class _Partner(NamedTuple):
    """The tensor of a model file that stands for a layer of the firmware."""

    number: int  # among the tensors that the file's operators write
    is_turned: bool  # its channels come first, and have to go last

    def values(self, tensors: list[Array], shape: tuple[int, ...]) -> Array | None:
        """Return the partner's values in the layer's shape, or None if they do not fit it."""
        values = tensors[self.number]
        return arranged(np.moveaxis(values, 1, -1) if self.is_turned else values, shape)


class _LayerSource:
    """Gives a reference's real values for the first output of each layer."""

    def __init__(self, model: Model, reference: Any, inputs: Any, stream: bool) -> None:
        if not (callable(reference) or isinstance(reference, str | os.PathLike | bytes)):
            raise HarnessError(f"layers are compared with a model file or a function, got {reference!r:.60}")
        self._model = model
        self._function = reference
        self._file = None
        if not callable(reference):
            self._function = self._file = FileReference(model, reference, inputs, stream=stream, with_layers=True)
            self._file.gives_layers = self._file.layer_tensors is not None
        self._partners: list[_Partner | None] = []  # of each layer, as the first batch has shown them

    def expected(self, batch: tuple[Array, ...], first_row: int, raws: list[Array | None]) -> list[Array | None]:
        """Return an array for each layer. `raws` are the firmware's, for a file whose layers have to be paired up."""
        if self._file:
            self._file.announce(batch, first_row + np.arange(len(batch[0])))
            if not self._file.gives_layers:
                return self._nearest(self._file, batch, raws)
        given = self._function(*(array.copy() for array in batch))
        specs = self._model.layer_outputs
        shapes = [np.shape(array) for array in given[: len(specs)]] if isinstance(given, tuple) else None
        wanted = [(len(batch[0]), *spec.shape) for spec in specs]
        if shapes != wanted:
            raise HarnessError(f"the reference must return a tuple that starts with the layers' outputs, {wanted}")
        arrays = iter(given)
        groups = [[np.asarray(next(arrays)) for _ in tap.outputs] for tap in self._model.layers]
        return [group[0] if group else None for group in groups]

    def _nearest(self, file: FileReference, batch: tuple[Array, ...], raws: list[Array | None]) -> list[Array | None]:
        """Converters fuse, split and rename operators. So a layer's partner is the tensor that is most like it."""
        graph = file.runtime.graph
        indices = graph.results()
        tensors = zip(indices, file.tensors(batch, indices), strict=True)
        reals = [graph.tensors[index].real(values) for index, values in tensors]
        specs = _first_outputs(self._model)
        if not self._partners:
            self._partners = [
                None if spec is None or raw is None else _most_alike(spec.real(raw), reals)
                for spec, raw in zip(specs, raws, strict=True)
            ]
        return [
            partner.values(reals, spec.shape) if partner and spec else None
            for partner, spec in zip(self._partners, specs, strict=True)
        ]


def _most_alike(ours: Array, tensors: list[Array]) -> _Partner | None:
    """Return the tensor of a layer's shape that has the least squared error against it."""
    shape = ours.shape[1:]
    errors = {}
    for number, values in enumerate(tensors):
        partners = [_Partner(number, is_turned=False)]
        if is_order_in_doubt(shape, values.shape[1:]):
            partners.append(_Partner(number, is_turned=True))
        for partner in partners:
            theirs = partner.values(tensors, shape)
            if theirs is not None:
                errors[partner] = float(np.nan_to_num(np.square(ours - theirs).sum(), nan=np.inf))
    return min(errors, key=errors.__getitem__, default=None)
