"""A folder or a pattern of files as the rows of one Input, read only when they are asked for."""

import contextlib
import glob
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.calling.values import Array, Input
from harness.errors import HarnessError
from harness.sensors.audio import AUDIO_SUFFIXES
from harness.sensors.readers import IMAGE_SUFFIXES, AudioReader, ImageReader, NumpyReader, Reader
from harness.sensors.recordings import MAX_FILE_BYTES, NUMPY_SUFFIXES, read_file

_MAX_FILES = 2_000_000
_NOTES = ("", ".txt", ".md", ".json", ".yaml", ".yml", ".ini", ".db")  # what lies beside data without being any


class _Kind(NamedTuple):
    """One kind of file that a data set may be made of."""

    name: str
    suffixes: tuple[str, ...]
    reader: Callable[..., Reader]  # takes the Input, and then the options
    options: tuple[str, ...]  # those of `Dataset` that apply


_KINDS = (
    _Kind("audio", AUDIO_SUFFIXES, AudioReader, ("channel", "hop", "sample_rate")),
    _Kind("image", IMAGE_SUFFIXES, ImageReader, ("channel",)),
    _Kind("NumPy", NUMPY_SUFFIXES, NumpyReader, ("key",)),
)


class Dataset:
    """The audio, image or NumPy files in a folder and its subfolders, or those that match a pattern.

    It has a length and can be sliced like an array of rows for `spec`, in the order of the files' paths. `channel`
    chooses one of each audio file or image. `hop` is the number of samples from one window's start to the next, and a
    file whose rate is not `sample_rate` is refused. `key` chooses an array of each .npz.

    A file's class is the name of its folder. `classes` lists the names in the order of the network's outputs, or maps
    each to its number. By default they are in alphabetical order, and names that are numbers stand for themselves.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        spec: Input,
        *,
        classes: Sequence[str] | Mapping[str, int] | None = None,
        channel: int | None = None,
        hop: int | None = None,
        sample_rate: int | None = None,
        key: str | None = None,
    ) -> None:
        if not isinstance(spec, Input):
            raise HarnessError(f"Dataset needs the Input that the files are for, such as model.inputs[0]; got {spec!r}")
        for name, value, least in (("channel", channel, 0), ("hop", hop, 1), ("sample_rate", sample_rate, 1)):
            if value is not None and not (isinstance(value, numbers.Integral) and value >= least):
                raise HarnessError(f"{name} must be a whole number of at least {least}, got {value!r}")
        self._path = os.fspath(path)
        self._spec = spec
        self._files, kind = _find_files(self._path)
        options = {"channel": channel, "hop": hop, "sample_rate": sample_rate, "key": key}
        self._reader = kind.reader(spec, *(options[name] for name in kind.options))
        if unused := [name for name, value in options.items() if value is not None and name not in kind.options]:
            raise HarnessError(f"{self._path} holds {kind.name} files, which take no {unused[0]}=; leave it out")

        folders = [os.path.basename(os.path.dirname(os.path.abspath(file))) for file in self._files]
        self._classes_are_stated = classes is not None
        self.classes = _class_numbers(set(folders), classes, self._path)  # each name's number
        counts = []
        for file in self._files:
            with _reading(file):
                counts.append(self._reader.count(file))
            if not counts[-1]:
                raise HarnessError(f"{file} holds no recordings; delete it")
        self._starts = np.cumsum([0, *counts])  # each file's first row, and then the end
        self._file_labels = np.array([self.classes[name] for name in folders]) if self.classes else None

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int | slice) -> Array:
        """Read one row, or an array of the rows in a slice."""
        chosen = range(len(self))[index]
        if isinstance(chosen, int):
            return np.asarray(self[chosen : chosen + 1][0])
        rows = np.empty((len(chosen), *self._spec.shape), self._spec.dtype)
        for places, file, read in self._read(np.arange(chosen.start, chosen.stop, chosen.step)):
            rows[places] = self._spec.batch(read, file)
        return rows

    @property
    def holds_floats(self) -> bool:
        """Whether it is NumPy files of which any holds floats, which are real values and not raw ones."""
        return isinstance(self._reader, NumpyReader) and self._reader.has_seen_floats

    def real(self, numbers: Array) -> Array:
        """Return the real values of the rows with these numbers. Floats are as their files hold them, unquantised."""
        rows = np.empty((len(numbers), *self._spec.shape))
        for places, file, read in self._read(numbers):
            rows[places] = read if read.dtype.kind == "f" else self._spec.real(self._spec.batch(read, file))
        return rows

    def _read(self, wanted: Array) -> Iterator[tuple[Array, str, Array]]:
        """Yield the wanted rows file by file: their places in `wanted`, the file's name, and their values."""
        owners = np.searchsorted(self._starts, wanted, side="right") - 1
        order = np.argsort(owners, kind="stable")
        for owner, start, count in zip(*np.unique(owners[order], return_index=True, return_counts=True), strict=True):
            places = order[start : start + count]
            file = self._files[owner]
            with _reading(file):
                read = self._reader.read(file, wanted[places] - self._starts[owner])
            yield places, file, read

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    @property
    def labels(self) -> Array | None:
        """The class number of each row, or None if one folder holds all the files."""
        return None if self._file_labels is None else np.repeat(self._file_labels, np.diff(self._starts))

    def labels_for(self, outputs: int) -> Array | None:
        """Return the labels, if they can be those of a network with so many outputs.

        With a folder missing or to spare, the alphabet would give the others wrong numbers. Folders that are named by
        numbers may be years or speakers.
        """
        if all(map(str.isdecimal, self.classes)):
            fit = all(number < outputs for number in self.classes.values())
        else:
            fit = len(self.classes) == outputs
        return self.labels if fit or self._classes_are_stated else None

    def source(self, row: int) -> str:
        """Return the name of the file that a row comes from, and its place there if the file has several."""
        row = range(len(self))[row]
        owner = int(np.searchsorted(self._starts, row, side="right")) - 1
        first, end = self._starts[owner : owner + 2]
        return self._files[owner] + (self._reader.place(int(row - first)) if end - first > 1 else "")

    def __repr__(self) -> str:
        return f"Dataset({self._path!r}: {len(self):,} rows in {len(self._files):,} files, {len(self.classes)} classes)"


def recordings_at(path: str | os.PathLike[str], spec: Input) -> Dataset | Array:
    """Open a check's `inputs=`: as a data set if it is a folder, a pattern or an image, and otherwise as one file."""
    return Dataset(path, spec) if _needs_dataset(os.fspath(path)) else load(path, spec)


def load(
    path: str | os.PathLike[str],
    spec: Input,
    *,
    key: str | None = None,
    columns: Sequence[str | int] | None = None,
    decimal: str | None = None,
    header_lines: int | None = None,
    channel: int | None = None,
    hop: int | None = None,
    sample_rate: int | None = None,
) -> Array:
    """Return the recordings in a file, a folder or a pattern, with the type and shape of `spec` and one row each.

    `key` chooses an array of an .npz. For a CSV file, `columns` chooses some by heading or by number from 0, `decimal`
    says whether it writes "." or ",", and `header_lines` how many lines come before the data. The rest are those of a
    `Dataset`, which unlike this does not hold all rows in memory.
    """
    text = os.fspath(path)
    if columns is not None and text.lower().endswith(AUDIO_SUFFIXES):  # whose columns are its channels
        if channel is not None or np.size(columns) != 1:
            raise HarnessError(f"only one channel of {text} can be chosen, as with channel=0; got columns={columns!r}")
        channel = np.ravel(columns)[0].item()
        columns = None
    if not _needs_dataset(text) and all(option is None for option in (channel, hop, sample_rate)):
        return read_file(path, spec, key, columns, decimal, header_lines)
    if any(option is not None for option in (columns, decimal, header_lines)):
        raise HarnessError(
            "columns=, decimal= and header_lines= are for one CSV file, which takes no channel=, hop= or sample_rate="
        )
    dataset = Dataset(path, spec, key=key, channel=channel, hop=hop, sample_rate=sample_rate)
    size = len(dataset) * spec.nbytes
    if size > MAX_FILE_BYTES:
        raise HarnessError(f"{text} gives {size:,} bytes, and load takes {MAX_FILE_BYTES:,}; use sensors.Dataset")
    return dataset[:]


def _needs_dataset(path: str) -> bool:
    is_pattern = not os.path.exists(path) and any(letter in path for letter in "*?[")
    return is_pattern or os.path.isdir(path) or path.lower().endswith(IMAGE_SUFFIXES)


@contextlib.contextmanager
def _reading(file: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HarnessError(f"cannot read {file}: {error.strerror or error}; restore or delete it") from None


def _find_files(path: str) -> tuple[list[str], _Kind]:
    """Return the data files at a path in order, and their kind."""
    files = []
    examples: dict[_Kind, str] = {}  # a file of each kind
    for file in _all_files(path):
        suffix = os.path.splitext(file)[1].lower()
        kind = next((kind for kind in _KINDS if suffix in kind.suffixes), None)
        if kind is None and (suffix in _NOTES or os.path.isdir(file)):
            continue
        if kind is None:
            raise HarnessError(
                f"{file} is not a WAV, FLAC, image or NumPy file; convert it, or choose the others with a pattern"
            )
        examples.setdefault(kind, file)
        files.append(file)
        if len(files) > _MAX_FILES:
            raise HarnessError(f"{path} holds more than {_MAX_FILES:,} files; choose some with a pattern")
    if not files:
        raise HarnessError(f"found no WAV, FLAC, image or NumPy file at {path}; correct the path")
    if len(examples) > 1:
        one, other, *_ = examples.values()
        pattern = os.path.join(path if os.path.isdir(path) else "data", "**", "*" + Path(one).suffix)
        raise HarnessError(f"{one} and {other} are of different kinds; choose one with a pattern, such as {pattern!r}")
    return sorted(files, key=lambda file: file.replace(os.sep, "\0")), next(iter(examples))


def _all_files(path: str) -> Iterator[str]:
    """Yield the files that a folder, a file or a pattern stands for. Hidden ones, as macOS leaves, are passed over."""
    if os.path.isdir(path):
        yield from _walk(path)
    elif os.path.exists(path):
        yield path
    else:
        yield from glob.iglob(path, recursive=True)


def _walk(folder: str) -> Iterator[str]:
    """Yield the files below a folder. A subfolder that cannot be read is an error, where glob would pass it over."""
    with _reading(folder), os.scandir(folder) as listing:
        entries = [(entry.path, entry.is_dir()) for entry in listing if not entry.name.startswith(".")]
    for path, is_folder in entries:
        yield from _walk(path) if is_folder else [path]


def _class_numbers(names: set[str], classes: Sequence[str] | Mapping[str, int] | None, path: str) -> dict[str, int]:
    """Return the number of each class, given the names of the folders that hold files. One folder gives no classes."""
    if classes is None:
        if len(names) < 2:
            return {}
        if all(map(str.isdecimal, names)):
            return {name: int(name) for name in sorted(names, key=int)}
        classes = sorted(names)
    if isinstance(classes, str) or (not isinstance(classes, Mapping) and len(set(classes)) < len(classes)):
        raise HarnessError(f"classes lists each folder's name once, or maps it to a number; got {classes!r:.80}")
    known = dict(classes) if isinstance(classes, Mapping) else {name: number for number, name in enumerate(classes)}
    if unknown := sorted(names - known.keys()):
        raise HarnessError(f"{path} has files in the folders {unknown!s:.200}, which are not in classes=; add them")
    return known
