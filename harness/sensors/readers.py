"""Count and read the rows in one file of a data set. There is a reader for each kind of file."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from harness.calling.values import Array, Input
from harness.errors import HarnessError
from harness.sensors.audio import open_audio, read_samples, takes_full_scale
from harness.sensors.recordings import NUMPY_ADVICE, damage_reported, read_numpy, samples_per_input

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".pgm", ".ppm")

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # Pillow's, by the number of channels


class Reader(ABC):
    """Reads files of one kind for one Input."""

    @abstractmethod
    def count(self, file: str) -> int:
        """Return how many rows a file gives. A file that does not fit is refused here, before any check has run."""

    @abstractmethod
    def read(self, file: str, rows: Array) -> Array:
        """Return some rows of a file, which are numbered from its first."""

    def place(self, row: int) -> str:
        """Say where a row lies in its file, in words that follow the file's name."""
        return f", row {row:,}"


class AudioReader(Reader):
    """Cuts each audio file into windows of one input each, until one reaches the end. Silence fills up that one."""

    def __init__(self, spec: Input, channel: int | None, hop: int | None, sample_rate: int | None) -> None:
        self._spec = spec
        self._channel = channel
        self._hop = hop
        self._sample_rate = sample_rate
        self._window = 0  # in samples
        self._first: tuple[str, dict[str, object]] | None = None  # a file, and what all others must share with it

    def count(self, file: str) -> int:
        with open_audio(Path(file)) as sound:
            self._check(file, sound)
            frames = int(sound.frames)
        hop = self._hop or self._window
        windows = 1 + -(-max(frames - self._window, 0) // hop)
        return min(windows, -(-frames // hop))  # a hop that is longer than a window may start none beyond the end

    def read(self, file: str, rows: Array) -> Array:
        windows = []
        with open_audio(Path(file)) as sound:
            for row in rows.tolist():
                sound.seek(row * (self._hop or self._window))
                windows.append(read_samples(sound, self._spec, self._window, self._channel))
        return np.reshape(windows, (-1, *self._spec.shape))

    def place(self, row: int) -> str:
        return f", from sample {row * (self._hop or self._window):,}"

    def _check(self, file: str, sound: Any) -> None:
        """Refuse a file that does not fit the options, the Input or the first file, and learn the window's length."""
        if self._sample_rate not in (None, sound.samplerate):
            raise HarnessError(f"{file} is sampled at {sound.samplerate:,} Hz, not {self._sample_rate:,}; resample it")
        if self._channel is not None and self._channel >= sound.channels:
            raise HarnessError(f"{file} has {_channels(sound.channels)}, numbered from 0; got channel={self._channel}")
        channels = sound.channels if self._channel is None else 1
        window = samples_per_input(self._spec, channels)
        if window is None:
            advice = "choose one with sensors.Dataset(..., channel=0)" if channels > 1 else "correct the Input"
            raise HarnessError(f"{file} has {_channels(channels)}, and that does not fit {self._spec!r}; {advice}")
        self._window = window

        form: dict[str, object] = {"sample rate": sound.samplerate, "number of channels": channels}
        if not takes_full_scale(self._spec):  # the same sound would then be other numbers at another depth
            form["sample format"] = sound.subtype
        if self._first is None:
            self._first = file, form
        first_file, first_form = self._first
        for name, value in form.items():
            if value != first_form[name]:
                raise HarnessError(
                    f"the {name} of {file} is {value}, but that of {first_file} is {first_form[name]}; convert one"
                )


class ImageReader(Reader):
    """Gives one row for each image. It never resizes, as the right way to do that is the one used in training."""

    def __init__(self, spec: Input, channel: int | None) -> None:
        self._spec = spec
        self._channel = channel
        shape = spec.shape[1:] if len(spec.shape) == 4 and spec.shape[0] == 1 else spec.shape  # a batch of one
        self._channels_first = len(shape) == 3 and shape[2] not in _MODES
        if self._channels_first:
            shape = (*shape[1:], shape[0])
        elif len(shape) == 2:
            shape = (*shape, 1)
        if len(shape) != 3 or shape[2] not in _MODES:
            raise HarnessError(
                f"images need an Input of shape (height, width) or (height, width, 1, 3 or 4 channels); got {spec!r}"
            )
        self._height, self._width, self._channels = shape
        if channel is not None and (self._channels != 1 or channel > 3):
            raise HarnessError(
                f"channel= gives an Input of one channel red, green, blue or alpha as 0 to 3; got {spec!r}"
            )

    def count(self, file: str) -> int:
        with damage_reported(Path(file), "export it again"), _open_image(file) as image:
            if image.size != (self._width, self._height):
                raise HarnessError(
                    f"{file} is {image.width} pixels wide and {image.height} high, but {self._spec!r} takes "
                    f"{self._width} by {self._height}; resize it as it was for training"
                )
            if image.mode.startswith(("I", "F")):  # Pillow would clip these
                raise HarnessError(f"{file} has more than 8 bits in a pixel; save its numbers as a .npy file")
        return 1

    def read(self, file: str, rows: Array) -> Array:
        with damage_reported(Path(file), "export it again"), _open_image(file) as image:
            # By way of RGBA, as Pillow warns if a palette with transparency becomes anything else.
            whole = image.convert("RGBA") if image.mode == "P" or self._channel is not None else image
            chosen = whole.convert(_MODES[self._channels]) if self._channel is None else whole.getchannel(self._channel)
            pixels = np.asarray(chosen).reshape(self._height, self._width, -1)
        if self._channels_first:
            pixels = pixels.transpose(2, 0, 1)
        return self._in_range(pixels.reshape(1, *self._spec.shape))

    def _in_range(self, pixels: Array) -> Array:
        """Map 0..255 to the range of an int8, or of a float that is bounded by 0 or -1 and by 1. Others keep it."""
        low = self._spec.min_value
        high = self._spec.max_value
        if self._spec.dtype == np.int8:
            return np.asarray(pixels.astype(np.int16) - 128)
        if self._spec.dtype.kind == "f" and np.all(np.isin(low, (0, -1))) and np.all(np.equal(high, 1)):
            return np.asarray(low + pixels / 255 * (high - low))
        return np.asarray(pixels)


class NumpyReader(Reader):
    """Reads .npy and .npz files, each of which holds one input or an array of them."""

    def __init__(self, spec: Input, key: str | None) -> None:
        self._spec = spec
        self._key = key
        self._unpacked: tuple[str, Array] | None = None  # the last .npz, which can only be read whole
        self.has_seen_floats = False

    def count(self, file: str) -> int:
        return len(self._rows(file))

    def read(self, file: str, rows: Array) -> Array:
        return np.asarray(self._rows(file)[rows])

    def _rows(self, file: str) -> Array:
        if file.lower().endswith(".npy"):
            with damage_reported(Path(file), NUMPY_ADVICE):
                array: Array = np.lib.format.open_memmap(file, mode="r")
        else:
            if self._unpacked is None or self._unpacked[0] != file:
                self._unpacked = file, read_numpy(Path(file), self._key)
            array = self._unpacked[1]
        self.has_seen_floats |= array.dtype.kind == "f"
        array = array[None] if array.shape == self._spec.shape else array
        if array.ndim == 0 or array.shape[1:] != self._spec.shape:
            raise HarnessError(
                f"{file} has the shape {array.shape}; expected {self._spec.shape}, or any number of those"
            )
        return array


def _channels(count: int) -> str:
    return "1 channel" if count == 1 else f"{count} channels"


def _open_image(file: str) -> Any:
    from PIL import Image  # slow to import

    return Image.open(file, formats=("PNG", "JPEG", "BMP", "PPM"))
