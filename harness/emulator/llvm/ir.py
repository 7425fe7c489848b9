"""Write LLVM IR as text, through values that have Python's operators.

Text is several times quicker to make than llvmlite's objects. An operator on a `Value` appends an instruction to the
function and returns the result, so an instruction's meaning reads like the pseudocode in an architecture's manual.
"""

import contextlib
import operator
import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Terms = frozenset[tuple[str, int]]  # the names of values, each with its factor

# The operations that are worked out at once if both operands are constants.
_FOLDS: dict[str, Callable[[int, int], int]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lshr": operator.rshift,
}
_RARELY = (1, 100_000)  # as the weights of a branch
_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}
_MOST_TERMS = 3  # a longer sum is no address, so it is not tracked


class FunctionBody:
    """The lines of IR in one function. A line may be a callable, which gives its text once all code has been seen.

    A `kind` is LLVM's name of a type, such as "i32". Pointers and labels are passed as their names in the IR.
    """

    def __init__(self) -> None:
        self.lines: list[str | Callable[[], str]] = []
        self.declarations: set[str] = set()  # the lines that must stand outside the function
        self._names = 0
        self._known: dict[str, str] = {}  # the name of each result that can be used again, by its instruction's text
        self._truths: dict[str, str] = {}  # the text of the instruction behind each truth value, by the value's name

    def name(self) -> str:
        """Return a fresh name for a value or a label."""
        self._names += 1
        return f"%v{self._names}"

    def emit(self, kind: str, text: str) -> "Value":
        """Append an instruction whose result depends on its operands alone, unless that result is at hand."""
        if text not in self._known:
            name = self.emit_always(kind, text).name
            self._known[text] = name
            if kind == "i1":
                self._truths[name] = text
        return Value(self, self._known[text], kind)

    def emit_always(self, kind: str, text: str | Callable[[], str]) -> "Value":
        """Append an instruction even if one with the same text has gone before."""
        name = self.name()
        self.lines.append(f"{name} = {text}" if isinstance(text, str) else lambda: f"{name} = {text()}")
        return Value(self, name, kind)

    def again(self, truth: "Value") -> "Value":
        """Work a truth value out anew, so that it costs nothing on the paths that do not come here."""

        def renewed(name: str) -> str:
            if name not in self._truths:
                return name
            return self.emit("i1", re.sub(r"%v\d+", lambda found: renewed(found[0]), self._truths[name])).name

        return Value(self, renewed(truth.name), "i1")

    def constant(self, number: int, kind: str = "i32") -> "Value":
        number %= 1 << int(kind[1:])
        return Value(self, str(number), kind, frozenset(), number)

    def real(self, number: float, kind: str) -> "Value":
        """Return a float constant. The number must be one that the type holds exactly."""
        return Value(self, f"0x{struct.unpack('<Q', struct.pack('<d', number))[0]:016X}", kind)

    def constant_array(self, name: str, numbers: Sequence[int]) -> str:
        """Declare an array of 64-bit constants, and return the pointer to it."""
        listed = ", ".join(f"i64 {number}" for number in numbers)
        self.declarations.add(f"{name} = private constant [{len(numbers)} x i64] [{listed}]")
        return name

    def call(self, kind: str, function: str, *arguments: "Value", attributes: str = "") -> "Value":
        self.declarations.add(f"declare {kind} @{function}({', '.join(a.kind for a in arguments)}) {attributes}")
        return self.emit_always(kind, f"call {kind} @{function}({', '.join(map(str, arguments))})")

    def at(self, pointer: str, offset: "int | Value") -> str:
        """Return the pointer that lies `offset` bytes further on."""
        index = f"i64 {offset}" if isinstance(offset, int) else offset
        return self.emit("ptr", f"getelementptr i8, ptr {pointer}, {index}").name

    def address_of(self, pointer: str) -> "Value":
        """Return a pointer's host address as an integer."""
        return Value(self, pointer, "ptr").convert("ptrtoint", "i64")

    def load(self, kind: str, pointer: str, aligned: bool = True) -> "Value":
        return self.emit_always(kind, f"load {kind}, ptr {pointer}{'' if aligned else ', align 1'}")

    def store(self, value: "Value", pointer: str, aligned: bool = True) -> None:
        self.lines.append(f"store {value}, ptr {pointer}{'' if aligned else ', align 1'}")

    def start(self, label: str) -> None:
        """Begin a block of IR. Other code may branch to it, so no earlier result is used again."""
        self.lines.append(f"{label[1:]}:")
        self._known = {}

    def jump(self, label: str) -> None:
        self.lines.append(f"br label {label}")

    def give_back(self, result: "Value") -> None:
        """Return from the function."""
        self.lines.append(f"ret {result}")

    def branch(self, condition: "Value", if_true: str, if_false: str, weights: tuple[int, int] | None = None) -> None:
        self.lines.append(f"br {condition}, label {if_true}, label {if_false}{_weighted(weights or ())}")

    def switch(self, value: "Value", default: str, cases: Mapping[int, str], weights: Sequence[int] = ()) -> None:
        """Go to the label that `cases` has for the value. `weights` starts with that of the default."""
        self.lines.append(switch_text(value, default, cases) + _weighted(weights))

    def rarely(self, condition: "Value", label: str) -> None:
        """Go to the label if the condition holds, and otherwise on."""
        onward = self.name()
        self.branch(condition, label, onward, _RARELY)
        self.lines.append(f"{onward[1:]}:")

    @contextlib.contextmanager
    def aside(self, condition: "Value", weights: tuple[int, int] = _RARELY) -> Iterator[None]:
        """Make what is emitted inside the with block run only if the condition holds."""
        known = self._known
        inside = self.name()
        onward = self.name()
        self.branch(condition, inside, onward, weights)
        self.start(inside)
        yield
        self.jump(onward)
        self.start(onward)
        self._known = known

    def text(self) -> str:
        return "\n".join(line if isinstance(line, str) else line() for line in self.lines)


def switch_text(value: "Value", default: str, cases: Mapping[int, str]) -> str:
    listed = " ".join(f"{value.kind} {number}, label {label}" for number, label in cases.items())
    return f"switch {value}, label {default} [{listed}]"


def width_of(kind: str) -> int:
    """Return the number of bits in an integer or float type."""
    return _FLOAT_BITS.get(kind) or int(kind[1:])


def signed_word(number: int) -> int:
    """Return the lowest 32 bits of a number, read as two's complement."""
    return (number + 2**31) % 2**32 - 2**31


def _weighted(weights: Sequence[int]) -> str:
    """Return the end of a branch instruction that tells LLVM how often it goes each way."""
    if not weights:
        return ""
    return ', !prof !{!"branch_weights"' + "".join(f", i32 {weight}" for weight in weights) + "}"


class Value:
    """A float or an integer in the IR. An integer wraps, and is unsigned unless a method says otherwise.

    An integer also knows itself as `offset` plus a sum of `terms`. Two addresses with the same terms lie a known
    distance apart, and a value without terms is a constant.
    """

    __slots__ = ("code", "kind", "name", "offset", "terms")

    def __init__(self, code: FunctionBody, name: str, kind: str, terms: Terms | None = None, offset: int = 0) -> None:
        self.code = code
        self.name = name
        self.kind = kind  # LLVM's name of its type
        self.terms: Terms = frozenset({(name, 1)}) if terms is None else terms
        self.offset = offset

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only when the code runs")

    @property
    def width(self) -> int:
        return width_of(self.kind)

    @property
    def is_float(self) -> bool:
        return self.kind in _FLOAT_BITS

    @property
    def is_constant(self) -> bool:
        """Whether it is an integer whose value is `offset`."""
        return not self.terms

    def _pair(self, other: Any) -> "tuple[Value, Value]":
        """Return this and another value or number as two values of one type. A truth value counts as 0 or 1."""
        if not isinstance(other, Value):
            if self.is_float:
                return self, self.code.real(other, self.kind)
            first = self.zero_extend(32) if self.kind == "i1" and not isinstance(other, bool) else self
            return first, self.code.constant(other, first.kind)
        if self.kind == "i1":
            return self.zero_extend(other.width), other
        return self, other.zero_extend(self.width) if other.kind == "i1" else other

    def binary(self, name: str, other: Any) -> "Value":
        """Apply one of LLVM's binary instructions. For floats, the "f" is put before its name."""
        a, b = self._pair(other)
        if name in _FOLDS and a.is_constant and b.is_constant:
            return self.code.constant(_FOLDS[name](a.offset, b.offset), a.kind)
        instruction = f"f{name}" if a.is_float else name
        return self.code.emit(a.kind, f"{instruction} {a}, {b.name}")

    def _sum(self, name: str, other: Any, own_factor: int, other_factor: int) -> "Value":
        """Apply an instruction whose result is own_factor * self + other_factor * other, and track its terms."""
        a, b = self._pair(other)
        if a.is_float:
            return a.binary(name, b)
        modulus = 1 << a.width
        factors = {term: factor * own_factor for term, factor in a.terms}
        for term, factor in b.terms:
            factors[term] = factors.get(term, 0) + factor * other_factor
        terms = frozenset((term, factor % modulus) for term, factor in factors.items() if factor % modulus)
        offset = (a.offset * own_factor + b.offset * other_factor) % modulus
        if not terms:
            return self.code.constant(offset, a.kind)
        result = a.binary(name, b)
        if len(terms) <= _MOST_TERMS:
            result.terms = terms
            result.offset = offset
        return result

    def __add__(self, other: Any) -> "Value":
        return self._sum("add", other, 1, 1)

    def __sub__(self, other: Any) -> "Value":
        return self._sum("sub", other, 1, -1)

    def __rsub__(self, other: int) -> "Value":
        return self.code.constant(other, self.kind) - self

    def __mul__(self, other: Any) -> "Value":
        return self._sum("mul", other, other, 0) if isinstance(other, int) else self.binary("mul", other)

    def __truediv__(self, other: "Value") -> "Value":
        return self.binary("div", other)

    def __neg__(self) -> "Value":
        return self.code.emit(self.kind, f"fneg {self}") if self.is_float else 0 - self

    def __and__(self, other: Any) -> "Value":
        return self.binary("and", other)

    def __or__(self, other: Any) -> "Value":
        return self.binary("or", other)

    def __xor__(self, other: Any) -> "Value":
        return self.binary("xor", other)

    def __invert__(self) -> "Value":
        return self ^ self.code.constant(-1, self.kind)

    def __lshift__(self, other: Any) -> "Value":
        """As with all shifts here, the amount must be less than the width."""
        return self._sum("shl", other, 1 << other, 0) if isinstance(other, int) else self.binary("shl", other)

    def __rshift__(self, other: Any) -> "Value":
        return self.binary("lshr", other)

    def __rrshift__(self, other: int) -> "Value":
        return self.code.constant(other, self.kind) >> self

    __radd__ = __add__
    __rmul__ = __mul__
    __rand__ = __and__
    __ror__ = __or__

    def asr(self, amount: Any) -> "Value":
        """Shift right, as a signed integer."""
        return self.binary("ashr", amount)

    def rotate_right(self, amount: Any) -> "Value":
        return self.intrinsic("fshr", self, self._pair(amount)[1])

    def compare(self, predicate: str, other: Any) -> "Value":
        """Compare by one of LLVM's predicates, such as `slt` and `uge`, or for floats `olt` and `uno`."""
        a, b = self._pair(other)
        return self.code.emit("i1", f"{'f' if a.is_float else 'i'}cmp {predicate} {a}, {b.name}")

    def __eq__(self, other: object) -> "Value":  # type: ignore[override]
        return self.compare("oeq" if self.is_float else "eq", other)

    def __ne__(self, other: object) -> "Value":  # type: ignore[override]
        return self.compare("une" if self.is_float else "ne", other)

    def choose(self, if_true: Any, if_false: Any) -> "Value":
        """Return `if_true` where this truth value holds, and else `if_false`. At least one of them must be a Value."""
        if isinstance(if_true, Value):
            if_true, if_false = Value._pair(if_true, if_false)
        else:
            if_false, if_true = Value._pair(if_false, if_true)
        return self.code.emit(if_true.kind, f"select {self}, {if_true}, {if_false}")

    def convert(self, operation: str, kind: str) -> "Value":
        """Apply one of LLVM's conversions, such as `bitcast`, unless the value has that type already."""
        return self if kind == self.kind else self.code.emit(kind, f"{operation} {self} to {kind}")

    def as_pointer(self) -> str:
        """Return the name of a pointer to the host address that this integer holds."""
        return self.convert("inttoptr", "ptr").name

    def zero_extend(self, width: int) -> "Value":
        return self.convert("zext", f"i{width}")

    def sign_extend(self, width: int) -> "Value":
        return self.convert("sext", f"i{width}")

    def extend(self, width: int, signed: bool) -> "Value":
        return self.sign_extend(width) if signed else self.zero_extend(width)

    def bits(self, low: int, count: int) -> "Value":
        """Return the field of `count` bits that starts at bit `low`."""
        return (self >> low if low else self).convert("trunc", f"i{count}")

    @property
    def is_negative(self) -> "Value":
        return self.compare("slt", 0)

    def bit_length(self) -> "Value":
        return self.width - self.intrinsic("ctlz", flag="false")

    def clamp(self, least: int, most: int) -> "Value":
        """Return this signed integer, held between two limits."""
        return self.intrinsic("smax", least).intrinsic("smin", most)

    def intrinsic(self, name: str, *others: Any, flag: str = "") -> "Value":
        """Call one of LLVM's intrinsics whose result has the type of its operands. Some take a `flag` after those."""
        arguments = [self, *(self._pair(other)[1] for other in others)]
        if flag:
            arguments.append(Value(self.code, flag, "i1"))
        return self.code.call(self.kind, f"llvm.{name}.{'f' if self.is_float else 'i'}{self.width}", *arguments)


def joined(*parts: Value) -> Value:
    """Return the integer whose fields are these parts, lowest first."""
    width = sum(part.width for part in parts)
    result = parts[0].zero_extend(width)
    low = parts[0].width
    for part in parts[1:]:
        result = result | part.zero_extend(width) << low
        low += part.width
    return result
