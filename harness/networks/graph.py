"""Read the graph of a .tflite file, which is a tree of FlatBuffers tables. It needs none of the runtimes."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from harness.calling.values import Array, Input, Output

ByteReader = Callable[[int, int], bytes]  # gives so many bytes at an address
_Spec = TypeVar("_Spec", Input, Output)

# Every file starts with the offset of its Model table, in four bytes, and then this identifier.
IDENTIFIER = b"TFL3"
HEADER_BYTES = 8

RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")  # operators that change no value
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")  # each uses all its weights at each place of its output

# The field numbers and enumerations are those of TFLite's schema.fbs.
_MODEL = {"operator_codes": 1, "subgraphs": 2}
_SUBGRAPH = {"tensors": 0, "inputs": 1, "outputs": 2, "operators": 3}
_TENSOR = {"shape": 0, "type": 1, "quantization": 4, "is_variable": 5}
_QUANTISATION = {"scale": 2, "zero_point": 3}
_OPERATOR = {"opcode_index": 0, "inputs": 1, "outputs": 2}
_OPERATOR_CODE = {"deprecated_builtin_code": 0, "custom_code": 1, "builtin_code": 3}
_TENSOR_TYPES = {0: "f4", 1: "f2", 2: "i4", 3: "u1", 4: "i8", 6: "?", 7: "i2", 9: "i1", 10: "f8", 15: "u4", 16: "u2"}
_OPERATOR_NAMES = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP FLOOR
    FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC
    LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH
    SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER
    BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM
    ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE
    TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK
    LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL
    FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL
    REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND
    HARD_SWISH IF WHILE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS
    HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE
    ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU
    DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2
    UNSORTED_SEGMENT_MIN SIGN BITCAST
""".split()  # noqa: SIM905 - as a list it would take 160 lines


@dataclass(frozen=True)
class Tensor:
    """A tensor as a model file describes it. Real value = (raw - zero_point) * scale."""

    dtype: np.dtype[Any] | None  # None for what is no plain number, such as a handle
    shape: tuple[int, ...]  # -1 stands for a size that the file leaves open
    scale: float = 1
    zero_point: int = 0
    is_variable: bool = False  # it keeps its values from one inference to the next

    @property
    def is_quantised(self) -> bool:
        return self.dtype is not None and self.dtype.kind in "iu" and (self.scale, self.zero_point) != (1, 0)

    @property
    def has_values(self) -> bool:
        """Whether it holds at least one plain number, and has a known size."""
        return self.dtype is not None and all(size > 0 for size in self.shape)

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape less a batch of one."""
        return self.shape[1:] if len(self.shape) > 1 and self.shape[0] == 1 else self.shape

    def described(self, kind: type[_Spec], **options: Any) -> _Spec:
        """Return an Input or an Output with this tensor's type, row shape and quantisation."""
        assert self.dtype is not None
        return kind(self.dtype, self.row_shape, scale=self.scale, zero_point=self.zero_point, **options)

    def real(self, raw: Array) -> Array:
        """Return the real values that raw ones of this tensor stand for."""
        return (raw.astype(np.float64) - self.zero_point) * self.scale


@dataclass(frozen=True)
class Operator:
    """One step of a graph, with the numbers of the tensors that it reads, and of those with values that it writes."""

    kind: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Graph:
    """One subgraph. The first of a file is the network, and any others are the bodies of its loops and branches."""

    tensors: list[Tensor]
    inputs: list[int]  # indices in `tensors`, as are the outputs
    outputs: list[int]
    operators: list[Operator]

    @property
    def has_resources(self) -> bool:
        """Whether it keeps resource variables, or sets anything up in its first run."""
        return any(operator.kind in ("VAR_HANDLE", "CALL_ONCE") for operator in self.operators)

    @property
    def remembers(self) -> bool:
        """Whether an inference may depend on earlier ones."""
        return self.has_resources or any(tensor.is_variable for tensor in self.tensors)

    @property
    def products(self) -> int:
        """About how many multiplications one inference takes."""
        weighted = [step for step in self.operators if step.kind in _WEIGHTED and len(step.inputs) > 1 and step.outputs]
        return sum(
            math.prod(self.tensors[step.inputs[1]].shape) * math.prod(self.tensors[step.outputs[0]].shape[:-1])
            for step in weighted
        )

    def results(self, skipped: Container[str] = ()) -> list[int]:
        """Return the indices of the tensors that operators write, in order, less those of the `skipped` kinds."""
        return [index for operator in self.operators if operator.kind not in skipped for index in operator.outputs]

    def numbers_of(self, kind: str) -> list[int]:
        """Return the numbers of the operators of one kind."""
        return [number for number, operator in enumerate(self.operators) if operator.kind == kind]


def graphs_at(read: ByteReader, model: int) -> list[Graph]:
    """Return the subgraphs of the Model table at an address."""
    root = _Table(read, model, _MODEL)
    kinds = [_kind(code) for code in root.tables("operator_codes", _OPERATOR_CODE)]
    return [_graph(table, kinds) for table in root.tables("subgraphs", _SUBGRAPH)]


def graph_of(contents: bytes) -> Graph:
    """Return the network in a file. Damage raises ValueError or IndexError."""
    if contents[4:HEADER_BYTES] != IDENTIFIER:
        raise ValueError("it does not begin as a .tflite file does")
    return graphs_at(lambda start, size: contents[start : start + size], int.from_bytes(contents[:4], "little"))[0]


def _graph(table: "_Table", kinds: list[str]) -> Graph:
    tensors = [_tensor(each) for each in table.tables("tensors", _TENSOR)]
    operators = [
        Operator(
            kinds[each.number("opcode_index", "<u4")],
            tuple(each.numbers("inputs", "<i4")),
            tuple(index for index in each.numbers("outputs", "<i4") if index >= 0 and tensors[index].has_values),
        )
        for each in table.tables("operators", _OPERATOR)
    ]
    return Graph(tensors, table.numbers("inputs", "<i4"), table.numbers("outputs", "<i4"), operators)


def _kind(code: "_Table") -> str:
    if name := bytes(code.numbers("custom_code", "u1")):
        return name.decode("latin-1").encode("unicode_escape").decode()
    # Old files have only the one-byte code, and new ones stop that at 127.
    number = max(code.number("deprecated_builtin_code", "i1"), code.number("builtin_code", "<i4"))
    return _OPERATOR_NAMES[number] if number < len(_OPERATOR_NAMES) else f"operator {number}"


def _tensor(table: "_Table") -> Tensor:
    """Of a tensor that has a scale for each channel, only the first is kept."""
    code = _TENSOR_TYPES.get(table.number("type", "i1"))
    quantisation = table.table("quantization", _QUANTISATION)
    scales = quantisation.numbers("scale", "<f4") if quantisation else []
    zero_points = quantisation.numbers("zero_point", "<i8") if quantisation else []
    is_scaled = bool(scales and scales[0])
    return Tensor(
        dtype=np.dtype(code) if code else None,
        shape=tuple(table.numbers("shape", "<i4")),
        scale=scales[0] if is_scaled else 1,
        zero_point=zero_points[0] if is_scaled and zero_points else 0,
        is_variable=bool(table.number("is_variable", "u1")),
    )


class _Table:
    """A FlatBuffers table, whose `fields` are numbered by name. A field that is left out is 0, None or empty."""

    def __init__(self, read: ByteReader, address: int, fields: dict[str, int]) -> None:
        self._read = read
        self._address = address
        self._fields = fields

    def number(self, field: str, dtype: str) -> int:
        address = self._address_of(field)
        return 0 if address is None else self._at(address, dtype)

    def numbers(self, field: str, dtype: str) -> list[Any]:
        vector = self._target_of(field)  # its length, and then its elements
        if vector is None or not (count := self._at(vector, "<u4")):
            return []
        return list(np.frombuffer(self._read(vector + 4, count * np.dtype(dtype).itemsize), dtype, count).tolist())

    def table(self, field: str, fields: dict[str, int]) -> "_Table | None":
        address = self._target_of(field)
        return None if address is None else _Table(self._read, address, fields)

    def tables(self, field: str, fields: dict[str, int]) -> list["_Table"]:
        first = (self._target_of(field) or 0) + 4
        offsets = self.numbers(field, "<u4")  # each from its own address
        return [_Table(self._read, first + 4 * index + offset, fields) for index, offset in enumerate(offsets)]

    def _address_of(self, field: str) -> int | None:
        """A table points to its vtable, which has its own size, the table's, and then the offset of each field."""
        vtable = self._address - self._at(self._address, "<i4")
        entry = 4 + 2 * self._fields[field]
        offset = self._at(vtable + entry, "<u2") if entry < self._at(vtable, "<u2") else 0
        return self._address + offset if offset else None

    def _target_of(self, field: str) -> int | None:
        pointer = self._address_of(field)
        return None if pointer is None else pointer + self._at(pointer, "<u4")

    def _at(self, address: int, dtype: str) -> int:
        return int(np.frombuffer(self._read(address, np.dtype(dtype).itemsize), dtype, 1)[0])
