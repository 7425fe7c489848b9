"""Load recordings as the rows of one Input."""

import os
import wave
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from harness.calling.values import Array, Input, convert
from harness.errors import HarnessError
from harness.sensors.csv_table import read_table

MAX_FILE_BYTES = 2 << 30
MAX_CSV_BYTES = 256 << 20


def load(
    path: str | os.PathLike[str],
    spec: Input,
    *,
    key: str | None = None,
    columns: Sequence[str | int] | None = None,
    decimal: str | None = None,
) -> Array:
    """The recordings in a .npy, .npz, .wav or .csv file, with the type and shape of `spec` and one row each.

    `key` chooses an array of an .npz. `columns` chooses those of a .csv, by heading or by number from 0, and `decimal`
    says whether it writes "." or "," where that is unclear.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if not isinstance(spec, Input):
        raise HarnessError(f"load needs the Input that the recordings are for, such as model.inputs[0]; got {spec!r}")
    if suffix not in (".npy", ".npz", ".wav", ".csv", ".tsv", ".txt"):
        raise HarnessError(f"cannot tell the format of {path}; recordings load from .npy, .npz, .wav and .csv")
    try:
        _check_size(path, path.stat().st_size, MAX_FILE_BYTES if suffix in (".npy", ".npz", ".wav") else MAX_CSV_BYTES)
        if suffix == ".wav":
            array = _windows(convert(_read_wav(path), spec.dtype, str(path)), spec, path, pad=True)
        elif suffix in (".npy", ".npz"):
            array = _read_numpy(path, key)
            array = array[None] if array.shape == spec.shape else array
        else:
            array = _windows(read_table(path, spec, columns, decimal), spec, path, pad=False)
    except OSError as error:
        raise HarnessError(f"cannot read {path}: {error.strerror or error}; correct the path") from None
    if not array.size:
        raise HarnessError(f"{path} holds no recordings")
    return spec.batch(array, str(path))


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise HarnessError(f"{path} holds {size:,} bytes, and the limit is {limit:,}; split it")


def _read_numpy(path: Path, key: str | None) -> Array:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            _check_size(path, sum(member.file_size for member in loaded.zip.infolist()), MAX_FILE_BYTES)
            if key not in loaded.files and (key is not None or len(loaded.files) != 1):
                raise HarnessError(f"{path} holds the arrays {loaded.files}; choose one with sensors.load(..., key=)")
            return np.asarray(loaded[key or loaded.files[0]])
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise HarnessError(
            f"{path} is damaged, or holds Python objects, which are never unpickled; save plain numbers"
        ) from None


def _read_wav(path: Path) -> Array:
    try:
        with wave.open(str(path)) as file:
            channels, width, frames = file.getnchannels(), file.getsampwidth(), file.getnframes()
            data = file.readframes(frames)
    except (wave.Error, EOFError, RuntimeError) as error:
        raise HarnessError(f"{path} is not a plain PCM WAV file ({error}); export it as 16-bit PCM") from None
    if len(data) != channels * width * frames:
        raise HarnessError(
            f"{path} is cut short: {len(data) // (channels * width):,} of {frames:,} frames; save it again"
        )
    if width == 3:
        words = np.pad(np.frombuffer(data, np.uint8).reshape(-1, 3), ((0, 0), (1, 0))).view("<i4")
        return np.reshape(words >> 8, (-1, channels))
    return np.frombuffer(data, "u1" if width == 1 else f"<i{width}").reshape(-1, channels)


def _windows(table: Array, spec: Input, path: Path, pad: bool) -> Array:
    """A table has one input per line, or one sample per line, which is then cut into windows."""
    lines, width = table.shape
    if width != spec.size and width != (spec.shape[-1] if len(spec.shape) > 1 else 1):
        advice = "export it with the Input's channels" if pad else "choose some with sensors.load(..., columns=)"
        raise HarnessError(
            f"{path} has {width} {'channels' if pad else 'columns'}, which do not fit {spec!r}; {advice}"
        )
    missing = -lines % (spec.size // width)
    if missing and not pad:
        raise HarnessError(
            f"{path} has {lines:,} lines of data, which is no multiple of the {spec.size // width:,} in one input"
        )
    silence = 128 if table.dtype == np.uint8 else 0
    return np.pad(table, ((0, missing), (0, 0)), constant_values=silence).reshape(-1, *spec.shape)
