"""Load one file of recordings as the rows of an Input."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from harness.calling.values import Array, Input
from harness.errors import HarnessError
from harness.sensors.audio import AUDIO_SUFFIXES, open_audio, read_samples
from harness.sensors.csv_table import read_table

MAX_FILE_BYTES = 2 << 30
MAX_CSV_BYTES = 256 << 20

NUMPY_SUFFIXES = (".npy", ".npz")
NUMPY_ADVICE = "save it again as plain numbers, for objects are never unpickled"  # for a damaged file
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


def read_file(
    path: str | os.PathLike[str],
    spec: Input,
    key: str | None,
    columns: Sequence[str | int] | None,
    decimal: str | None,
    header_lines: int | None,
) -> Array:
    """Return the rows in a NumPy, audio or CSV file. The options are those of `sensors.load`."""
    path = Path(path)
    suffix = path.suffix.lower()
    if not isinstance(spec, Input):
        raise HarnessError(f"load needs the Input that the recordings are for, such as model.inputs[0]; got {spec!r}")
    if suffix not in (*NUMPY_SUFFIXES, *AUDIO_SUFFIXES, *_TABLE_SUFFIXES):
        raise HarnessError(
            f"cannot tell the format of {path}; recordings load from .npy, .npz, .wav, .flac, .csv, images and folders"
        )
    if suffix not in _TABLE_SUFFIXES and any(option is not None for option in (columns, decimal, header_lines)):
        raise HarnessError(f"columns=, decimal= and header_lines= are for a CSV file, which {path} is not")
    try:
        _check_size(path, path.stat().st_size, MAX_CSV_BYTES if suffix in _TABLE_SUFFIXES else MAX_FILE_BYTES)
        if suffix in AUDIO_SUFFIXES:
            array = _audio_windows(path, spec)
        elif suffix in NUMPY_SUFFIXES:
            array = read_numpy(path, key)
            array = array[None] if array.shape == spec.shape else array
        else:
            array = _table_windows(read_table(path, spec, columns, decimal, header_lines), spec, path)
    except OSError as error:
        raise HarnessError(f"cannot read {path}: {error.strerror or error}; correct the path") from None
    if not array.size:
        raise HarnessError(f"{path} holds no recordings")
    return spec.batch(array, str(path))


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise HarnessError(f"{path} holds {size:,} bytes, and the limit is {limit:,}; split it")


@contextlib.contextmanager
def damage_reported(path: Path, advice: str) -> Iterator[None]:
    """Report any exception as damage to a file, since NumPy, zipfile and Pillow raise whatever their parsers hit."""
    try:
        yield
    except (HarnessError, FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except Exception as error:
        raise HarnessError(f"{path} is damaged ({error!s:.100}); {advice}") from None


def read_numpy(path: Path, key: str | None) -> Array:
    """Return the array in a .npy file, or of an .npz the only one or the one called `key`."""
    with damage_reported(path, NUMPY_ADVICE), path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        _check_size(path, sum(member.file_size for member in loaded.zip.infolist()), MAX_FILE_BYTES)
        if key not in loaded.files and (key is not None or len(loaded.files) != 1):
            raise HarnessError(f"{path} holds the arrays {loaded.files}; choose one with key=")
        return np.asarray(loaded[key or loaded.files[0]])


def samples_per_input(spec: Input, width: int) -> int | None:
    """Return how many samples of `width` channels make one input, or None if they do not fit its shape."""
    fits = width in (spec.size, spec.shape[-1] if len(spec.shape) > 1 else 1)
    return spec.size // width if fits else None


def _audio_windows(path: Path, spec: Input) -> Array:
    """Cut a whole audio file into inputs, and fill the last with silence."""
    with open_audio(path) as sound:
        window = samples_per_input(spec, sound.channels)
        if window is None:
            raise HarnessError(
                f"{path} has {sound.channels} channels, which do not fit {spec!r}; choose one with channel="
            )
        _check_size(path, sound.frames * sound.channels * 2, MAX_FILE_BYTES)  # once it is decompressed
        return read_samples(sound, spec, sound.frames + -sound.frames % window).reshape(-1, *spec.shape)


def _table_windows(table: Array, spec: Input, path: Path) -> Array:
    """Cut a table into inputs. It has one input in each line, or one sample, and then must hold only whole inputs."""
    lines, width = table.shape
    window = samples_per_input(spec, width)
    if window is None:
        raise HarnessError(
            f"{path} has {width} columns of readings, which do not fit {spec!r}; "
            "choose some with sensors.load(..., columns=)"
        )
    if lines % window:
        raise HarnessError(f"{path} has {lines:,} lines of data, which is no multiple of the {window:,} in one input")
    return table.reshape(-1, *spec.shape)
