"""Read an audio file as the numbers that an Input takes."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from harness.calling.values import Array, Input, convert
from harness.errors import HarnessError

AUDIO_SUFFIXES = (".wav", ".flac")

_PCM_BITS = {"PCM_U8": 8, "PCM_S8": 8, "PCM_24": 24, "PCM_32": 32}  # libsndfile decodes the other integers to 16
_FLOATS = {"FLOAT": "float32", "DOUBLE": "float64"}
_UNKNOWN_LENGTH = 0x7FFF_0000  # and above: what a program that writes to a pipe puts in the header


@contextlib.contextmanager
def open_audio(path: Path) -> Iterator[Any]:
    """Open a file as a `soundfile.SoundFile`. Damage is a HarnessError, also if it only shows inside the with block."""
    import soundfile  # loading libsndfile takes time that most runs need not spend

    try:
        with soundfile.SoundFile(path) as sound:
            # libsndfile reads what is left of a file that was cut short, and says so only in its log.
            cut = re.search(r"^data : (\d+) \(should be (\d+)\)", sound.extra_info, re.MULTILINE)
            if cut:
                declared, present = map(int, cut.groups())
                if present < declared < _UNKNOWN_LENGTH:
                    raise HarnessError(f"{path} is cut short: {present:,} of {declared:,} bytes; save it again")
            yield sound
    except soundfile.LibsndfileError as error:
        raise HarnessError(f"{path} is damaged, or is not audio ({error.error_string}); export it again") from None


def takes_full_scale(spec: Input) -> bool:
    """Tell whether an Input is int16 or floats from -1 to 1, the two forms to which audio of any depth is scaled."""
    if spec.dtype.kind == "f":
        return bool(np.all(np.equal(spec.min_value, -1)) and np.all(np.equal(spec.max_value, 1)))
    return spec.dtype == np.int16


def read_samples(sound: Any, spec: Input, frames: int, channel: int | None = None) -> Array:
    """Return the next `frames` of an open file, with a column for each channel. Silence follows the file's end."""
    samples = sound.read(frames, _FLOATS.get(sound.subtype, "int32"), always_2d=True, fill_value=0)
    if channel is not None:
        samples = samples[:, channel : channel + 1]
    if sound.subtype in _FLOATS:
        if not np.isfinite(samples).all():
            raise HarnessError(f"{sound.name} has samples that are not finite; export it again")
        if spec.dtype == np.int16:
            peak = np.abs(samples).max(initial=0)
            if peak > 1:
                raise HarnessError(f"{sound.name} reaches {peak:g}, where full scale is 1; normalise or clip it")
            samples = np.rint(samples * 32768).clip(max=32767)
    elif takes_full_scale(spec):
        samples = samples / 2**31 if spec.dtype.kind == "f" else samples >> 16
    else:  # libsndfile has moved each sample to the top of 32 bits
        bits = _PCM_BITS.get(sound.subtype, 16)
        samples = samples >> (32 - bits)
        if bits == 8 and spec.dtype.kind == "u":
            samples += 128
    return convert(samples, spec.dtype, sound.name)
