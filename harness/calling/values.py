"""The descriptions of what goes into and comes out of a model, and exact conversion to C's number types.

A *raw* value is a number as the firmware holds it. It stands for the *real* value (raw - zero_point) * scale.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from harness.errors import HarnessError

Array = NDArray[Any]
Shape = int | Sequence[int]

MAX_BUFFER_BYTES = 16 << 20  # all buffers of one call together


class _Tensor:
    """What an Input and an Output have in common."""

    def __init__(
        self, dtype: DTypeLike, shape: Shape, scale: float, zero_point: float, at: str | int | None, align: int | None
    ) -> None:
        self.dtype = number_type(dtype)
        sizes: Any = shape if isinstance(shape, Sequence) else (shape,)
        if not all(isinstance(size, numbers.Integral) and int(size) > 0 for size in sizes):
            raise HarnessError(f"a shape is a positive integer or a tuple of them, got {shape!r}")
        self.shape = tuple(map(int, sizes))
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize
        if self.nbytes > MAX_BUFFER_BYTES:
            raise HarnessError(f"shape {self.shape} needs {self.nbytes:,} bytes; the limit is {MAX_BUFFER_BYTES:,}")
        self.whole = np.dtype((self.dtype, self.shape))  # all its elements as one item
        if not (is_finite(scale) and is_finite(zero_point) and scale):
            raise HarnessError(
                f"expected a finite, non-zero scale and a finite zero_point, got {scale!r}, {zero_point!r}"
            )
        self.scale = scale
        self.zero_point = zero_point
        self.at = None if at is None else location(at)
        self.align = alignment(align)

    @property
    def is_plain(self) -> bool:
        """Whether its raw values are its real ones."""
        return (self.scale, self.zero_point) == (1, 0)

    @property
    def is_quantised(self) -> bool:
        """Whether its whole numbers stand for other, real ones."""
        return self.dtype.kind in "iu" and not self.is_plain

    def real(self, raw: Array) -> Array:
        """Return the real values that raw ones stand for."""
        reals = raw.astype(np.float64)
        if self.zero_point:
            reals -= self.zero_point
        reals *= self.scale
        return reals


class Input(_Tensor):
    """An argument that changes with each prediction. An empty shape is passed by value, any other by pointer.

    With `at`, a C expression or an address, it is no argument but is put there before each prediction.
    A bound is one number, or one for each element. `align` promises that the buffer lies at a multiple of it.
    """

    def __init__(
        self,
        dtype: DTypeLike,
        shape: Shape = (),
        *,
        min_value: ArrayLike | None = None,
        max_value: ArrayLike | None = None,
        scale: float = 1,
        zero_point: float = 0,
        at: str | int | None = None,
        align: int | None = None,
    ) -> None:
        super().__init__(dtype, shape, scale, zero_point, at, align)
        low, high = limits(self.dtype)
        self._bounded = min_value is not None or max_value is not None
        # Each is a Python number, or if the elements differ, an array of this Input's shape.
        self.min_value = low if min_value is None else self._bound(min_value, "min_value")
        self.max_value = high if max_value is None else self._bound(max_value, "max_value")
        if not np.all((low <= self.min_value) & (self.min_value <= self.max_value) & (self.max_value <= high)):
            raise HarnessError(
                f"expected finite bounds with min_value <= max_value, got {min_value!s} and {max_value!s}"
            )
        self.is_uniform = not (np.ndim(self.min_value) or np.ndim(self.max_value))  # all elements have one range

    def _bound(self, given: ArrayLike, what: str) -> Any:
        array = convert(given, self.dtype, what)
        try:
            array = np.broadcast_to(array, self.shape) if array.ndim else array
        except ValueError:
            raise HarnessError(
                f"{what} has shape {array.shape}; give one number, or an array that broadcasts to {self.shape}"
            ) from None
        elements_differ = (array > array.flat[0]).any() or (array < array.flat[0]).any()
        return array if elements_differ else _number(array.min())

    def rails(self) -> tuple[Array, Array]:
        """Return the least and the largest value of each element, as two flat arrays."""
        low = np.full(self.shape, self.min_value, self.dtype).ravel()
        high = np.full(self.shape, self.max_value, self.dtype).ravel()
        return low, high

    def batch(self, values: object, what: str) -> Array:
        """Return `values` as raw ones, with a row per prediction. For a quantised Input, floats are real values."""
        if self.is_quantised and holds_floats(values):
            values = quantise(values, self.dtype, self.scale, self.zero_point, what)
        rows = convert(values, self.dtype, what)
        if rows.ndim == 0 or rows.shape[1:] != self.shape:
            wanted = str(("n", *self.shape)).replace("'", "")
            advice = "wrap a single input in a list" if rows.shape == self.shape else "reshape it, or correct the Input"
            raise HarnessError(f"{what} needs shape {wanted}, one row per prediction, but has {rows.shape}; {advice}")
        self._check_range(rows, what)
        return rows

    def _check_range(self, rows: Array, what: str) -> None:
        if not self.is_uniform:
            outside = ~((self.min_value <= rows) & (rows <= self.max_value))
            if outside.any():
                index = int(outside.argmax())
                low, high = (rail[index % self.size] for rail in self.rails())
                raise HarnessError(
                    f"element {index % self.size} of {what} must lie in {low}..{high}, but is {rows.flat[index]}; "
                    "clip it, or widen the Input"
                )
        elif self._bounded and rows.size and not self.min_value <= rows.min() <= rows.max() <= self.max_value:
            raise HarnessError(
                f"{what} must lie in {self.min_value}..{self.max_value}, but spans {rows.min()}..{rows.max()}; "
                "clip it, or widen the Input"
            )

    @property
    def simplest(self) -> Any:
        """The value in range that is nearest to zero. If the elements' ranges differ, it is an array."""
        if self.is_uniform:
            return min(max(0, self.min_value), self.max_value)
        return self.nearest(np.zeros(self.shape))

    def nearest(self, reals: Any) -> Array:
        """Return the raw values in range that are nearest to some floats, in their shape. No scale is applied."""
        low = np.asarray(self.min_value, self.dtype)
        high = np.asarray(self.max_value, self.dtype)
        shape = np.shape(reals)
        reals = np.asarray(reals) if self.is_uniform else np.reshape(reals, (-1, *self.shape))
        reals = np.nan_to_num(np.rint(reals) if self.dtype.kind != "f" else reals)
        with np.errstate(all="ignore"):  # as floats, the limits of a 64-bit type round to beyond them
            held = np.where(reals >= high, high, np.where(reals <= low, low, np.asarray(reals).astype(self.dtype)))
        return held.reshape(shape)

    def from_unit(self, shares: Array) -> Array:
        """Map -1..1 to the range, and clip what lies outside. For integers, 0 maps to the upper middle value."""
        middle = self.min_value / 2 + self.max_value / 2  # halved first, as the sum may overflow
        half = self.max_value / 2 - self.min_value / 2
        rows = shares if self.is_uniform else shares.reshape(-1, *self.shape)
        reals = middle + half * np.clip(rows, -1, 1) + (0 if self.dtype.kind == "f" else 1e-6)
        return self.nearest(reals).reshape(np.shape(shares))

    def __repr__(self) -> str:
        low = np.asarray(self.min_value).tolist()
        high = np.asarray(self.max_value).tolist()
        bounds = f", min_value={low}, max_value={high}" if self._bounded else ""
        return f"{type(self).__name__}(np.{self.dtype}, {self.shape}{bounds})"


class InOut(Input):
    """An Input that the function works on in place. What it then holds is an output, with this scale and zero point."""


class Output(_Tensor):
    """A buffer that the function fills. Real value = (raw - zero_point) * scale.

    `Output(dict)` is the struct that the parameter points at. With `at`, it is read from there after the call.
    It starts as zeros, but checks also try other contents, unless `fill` says what the caller sets its elements to.
    """

    def __init__(
        self,
        dtype: DTypeLike,
        shape: Shape = (),
        *,
        scale: float = 1,
        zero_point: float = 0,
        at: str | int | None = None,
        fill: float | None = None,
        align: int | None = None,
    ) -> None:
        self.is_struct = dtype is dict
        if self.is_struct and (shape != () or at is not None):
            raise HarnessError("Output(dict) is one struct behind a parameter, and takes neither a shape nor at=")
        super().__init__(np.uint8 if self.is_struct else dtype, shape, scale, zero_point, at, align)
        self.fill: Any = None if fill is None else scalar(fill, self.dtype, "fill")

    def __repr__(self) -> str:
        return f"Output(np.{self.dtype}, {self.shape}, scale={self.scale}, zero_point={self.zero_point})"


class Scratch:
    """Working memory for the function: guarded at both ends, and not returned.

    It starts as zeros, but checks also try other contents, unless `fill` says what the caller sets its bytes to.
    """

    dtype = np.dtype(np.uint8)

    def __init__(self, nbytes: int, *, fill: int | None = None, align: int | None = None) -> None:
        if not (isinstance(nbytes, numbers.Integral) and 0 <= nbytes <= MAX_BUFFER_BYTES):
            raise HarnessError(f"Scratch takes a number of bytes from 0 to {MAX_BUFFER_BYTES:,}, got {nbytes!r}")
        self.nbytes: int = int(nbytes)
        self.fill: Any = None if fill is None else scalar(fill, self.dtype, "fill")
        self.align = alignment(align)

    def __repr__(self) -> str:
        return f"Scratch({self.nbytes})"


def alignment(align: Any) -> int | None:
    """Return the value of an `align=` option, having checked it."""
    if align is None:
        return None
    if not (isinstance(align, numbers.Integral) and int(align) > 0 and int(align).bit_count() == 1):
        raise HarnessError(f"align is a number of bytes that is a power of two, got {align!r}")
    return int(align)


def has_own_place(argument: object) -> bool:
    """Whether an argument is an Input or Output at a variable, which no parameter takes."""
    return isinstance(argument, _Tensor) and argument.at is not None


def location(at: Any) -> str | int:
    """Return the value of an `at=` option, having checked it."""
    if not (isinstance(at, str) or (isinstance(at, numbers.Integral) and 0 <= int(at) < 2**32)):
        raise HarnessError(f"expected a C expression as text, or a 32-bit address; got {at!r:.60}")
    return at if isinstance(at, str) else int(at)


def is_finite(value: object) -> bool:
    """Whether a value of any type is one finite number."""
    return isinstance(value, numbers.Real) and math.isfinite(value)


def number_type(dtype: Any) -> np.dtype[Any]:
    """Return a NumPy type that C has too, in the host's byte order. Python's int and float state no size."""
    try:
        found: np.dtype[Any] = np.dtype(dtype)
    except TypeError:
        found = np.dtype(object)
    if dtype is None or dtype is int or dtype is float or found.kind not in "biuf" or found.itemsize > 8:
        raise HarnessError(f"expected a sized number type such as np.int16 or np.float32, got {dtype!r}")
    return found.newbyteorder("=")


def limits(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """Return the least and the largest finite value of a type, as Python numbers."""
    if dtype.kind == "f":
        return -float(np.finfo(dtype).max), float(np.finfo(dtype).max)
    return integer_limits(1 if dtype.kind == "b" else 8 * dtype.itemsize, is_signed=dtype.kind == "i")


def integer_limits(bits: int, is_signed: bool) -> tuple[int, int]:
    low = -(1 << (bits - 1)) if is_signed else 0
    return low, low + (1 << bits) - 1


def convert(values: object, dtype: np.dtype[Any], what: str) -> Array:
    """Return `values` as `dtype`. Floats round to a narrower float, but to wrap, truncate or overflow is an error."""
    if isinstance(values, np.ndarray) and values.dtype == dtype:
        return np.asarray(values)
    try:
        array = np.asarray(values)
        if array.dtype.kind == "f" and dtype.kind != "f" and dtype.itemsize == 8 and isinstance(values, list | tuple):
            array = np.asarray(values, object)  # NumPy rounds a mix of small and huge integers to floats
    except ValueError:
        raise HarnessError(f"{what} has rows of different lengths; expected a rectangular array of {dtype}") from None
    python_numbers = array.dtype.kind == "O" and all(map(is_finite, array.flat))
    if array.dtype.kind not in "biuf" and not python_numbers:
        raise HarnessError(f"{what} must be numbers of type {dtype}, got {values!r:.60}")
    low, high = limits(dtype)
    checked = array[np.isfinite(array)] if dtype.kind == array.dtype.kind == "f" else array
    if checked.size:
        for extreme in np.array([checked.min(), checked.max()], checked.dtype).tolist():
            if not low <= extreme <= high:
                raise HarnessError(f"{what} has the value {extreme}, outside {dtype}'s {low}..{high}; scale or clip it")
    converted = array.astype(dtype)
    if dtype.kind != "f" and array.dtype.kind in "fO":
        inexact = array[converted != array]
        if inexact.size:
            raise HarnessError(f"{what} has the value {inexact[0]}, but {dtype} holds whole numbers; quantise it first")
    return converted


def holds_floats(values: object) -> bool:
    try:
        return np.asarray(values).dtype.kind == "f"
    except ValueError:  # rows of different lengths, which `convert` explains
        return False


def quantise(reals: Any, dtype: np.dtype[Any], scale: float, zero_point: float, what: str) -> Array:
    """Return the nearest raw values, clipped to the type. Halves round away from zero, as in TFLite's QUANTIZE."""
    steps = np.asarray(reals, np.float64) / scale
    if np.isnan(steps).any():
        raise HarnessError(f"{what} holds NaN, which cannot be quantised; leave those rows out")
    rounded = np.trunc(steps + np.copysign(0.5, steps))
    return Input(dtype).nearest(rounded + zero_point)


def scalar(value: object, dtype: np.dtype[Any], what: str) -> Any:
    """Return a value as one Python number that `dtype` can hold, by the rules of `convert`."""
    array = convert(value, dtype, what)
    if array.ndim:
        raise HarnessError(f"{what} must be one number, got an array of shape {array.shape}")
    return _number(array)


def _number(value: Any) -> Any:
    return int(value) if value.dtype.kind == "b" else value.item()
