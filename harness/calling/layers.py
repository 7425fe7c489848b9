"""The layers of a model: calls that each prediction makes, and the buffers that they leave their results in."""

from collections.abc import Iterable
from dataclasses import dataclass

from harness.calling.expressions import Expressions
from harness.calling.values import Output
from harness.errors import HarnessError


class Layer:
    """One call that every prediction makes. Each `Output` says with `at=` where a result lies when that call returns.

    `function` is a name or an address, and `name` replaces it in messages.
    """

    def __init__(self, function: str | int, *outputs: Output, name: str | None = None) -> None:
        if not all(isinstance(output, Output) and output.at is not None for output in outputs):
            raise HarnessError(f"a Layer takes a function, then Outputs that have at=; got {outputs!r:.80}")
        self.function = function
        self.outputs = outputs
        self.name = name or str(function)


@dataclass(frozen=True, eq=False)
class Tap:
    """A `Layer` with its names resolved to addresses in one image."""

    number: int  # among the model's layers, from 0
    kind: str  # the name of its operator or its function
    function: int  # its address
    outputs: tuple[Output, ...]
    addresses: tuple[int, ...]  # of those outputs

    def __str__(self) -> str:
        return f"layer {self.number} ({self.kind})"


def taps_of(expressions: Expressions, layers: Iterable[Layer] | None) -> list[Tap]:
    """Resolve the value of a `layers=` option, which may also be a single layer."""
    if layers is None:
        return []
    taps = []
    for number, layer in enumerate(layers if isinstance(layers, Iterable) else [layers]):
        if not isinstance(layer, Layer):
            raise HarnessError(f'layers= is a list such as [Layer("conv", Output(..., at="ping"))]; got {layer!r:.60}')
        function = layer.function
        address = expressions.image.function(function).address if isinstance(function, str) else function
        places = [expressions.region(out.at or 0, out.dtype, out.shape, whole=False) for out in layer.outputs]
        taps.append(Tap(number, layer.name, address, layer.outputs, tuple(place.address for place in places)))
    return taps
