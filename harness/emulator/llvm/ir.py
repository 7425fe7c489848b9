"""Write LLVM IR as text, through values that have Python's operators.

Text is several times quicker to make than llvmlite's objects. An operator on a `Value` appends an instruction to the
function and gives the result, so an instruction's meaning reads like the pseudocode in an architecture's manual.
"""

import contextlib
import operator
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any

Terms = frozenset[tuple[str, int]]  # the names of values, each with its factor

_FOLDS: dict[str, Callable[[int, int], int]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lshr": operator.rshift,
}
_RARELY = (1, 100_000)
_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}


class FunctionBody:
    """The body of one function. A line may be a function that gives its text once all code has been seen."""

    def __init__(self) -> None:
        self.lines: list[str | Callable[[], str]] = []
        self.declarations: set[str] = set()
        self._names = 0
        self._known: dict[str, str] = {}  # the names of results that can be used again, by their instructions
        self._truths: dict[str, str] = {}  # the instructions that give truth values, by their names

    def name(self) -> str:
        self._names += 1
        return f"%v{self._names}"

    def emit(self, kind: str, text: str) -> "Value":
        """Append an instruction whose result depends on its operands alone, unless that result is at hand."""
        if text not in self._known:
            self._known[text] = name = self.emit_later(kind, text).name
            if kind == "i1":
                self._truths[name] = text
        return Value(self, self._known[text], kind)

    def emit_later(self, kind: str, text: str | Callable[[], str]) -> "Value":
        """Append any instruction."""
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
        """The number must be one that the type holds exactly."""
        return Value(self, f"0x{struct.unpack('<Q', struct.pack('<d', number))[0]:016X}", kind)

    def call(self, kind: str, function: str, *arguments: "Value", attributes: str = "") -> "Value":
        self.declarations.add(f"declare {kind} @{function}({', '.join(a.kind for a in arguments)}) {attributes}")
        return self.emit_later(kind, f"call {kind} @{function}({', '.join(map(str, arguments))})")

    def at(self, pointer: str, offset: "int | Value") -> str:
        """The pointer that lies so many bytes further on."""
        index = f"i64 {offset}" if isinstance(offset, int) else offset
        return self.emit("ptr", f"getelementptr i8, ptr {pointer}, {index}").name

    def load(self, kind: str, pointer: str, aligned: bool = True) -> "Value":
        return self.emit_later(kind, f"load {kind}, ptr {pointer}{'' if aligned else ', align 1'}")

    def store(self, value: "Value", pointer: str, aligned: bool = True) -> None:
        self.lines.append(f"store {value}, ptr {pointer}{'' if aligned else ', align 1'}")

    def start(self, label: str) -> None:
        self.lines.append(f"{label[1:]}:")
        self._known = {}

    def jump(self, label: str) -> None:
        self.lines.append(f"br label {label}")

    def branch(self, condition: "Value", if_true: str, if_false: str, weights: tuple[int, int] | None = None) -> None:
        self.lines.append(f"br {condition}, label {if_true}, label {if_false}{weighted(*weights) if weights else ''}")

    def rarely(self, condition: "Value", label: str) -> None:
        """Go to the label if the condition holds, and otherwise on."""
        onward = self.name()
        self.branch(condition, label, onward, _RARELY)
        self.lines.append(f"{onward[1:]}:")

    @contextlib.contextmanager
    def aside(self, condition: "Value", weights: tuple[int, int] = _RARELY) -> Iterator[None]:
        """What is emitted inside the with block runs only if the condition holds."""
        known = self._known
        inside, onward = self.name(), self.name()
        self.branch(condition, inside, onward, weights)
        self.start(inside)
        yield
        self.jump(onward)
        self.start(onward)
        self._known = known

    def text(self) -> str:
        return "\n".join(line if isinstance(line, str) else line() for line in self.lines)


def weighted(*weights: int) -> str:
    """What tells LLVM how often a branch goes each way."""
    return ', !prof !{!"branch_weights"' + "".join(f", i32 {weight}" for weight in weights) + "}"


class Value:
    """An integer, which wraps and is unsigned unless a method says otherwise, or a float.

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
        return _FLOAT_BITS.get(self.kind) or int(self.kind[1:])

    @property
    def is_float(self) -> bool:
        return self.kind in _FLOAT_BITS

    def _pair(self, other: Any) -> "tuple[Value, Value]":
        """Both as values of one type. A truth value counts as 0 or 1."""
        if not isinstance(other, Value):
            if self.is_float:
                return self, self.code.real(other, self.kind)
            first = self.zero_extend(32) if self.kind == "i1" and not isinstance(other, bool) else self
            return first, self.code.constant(other, first.kind)
        if self.kind == "i1":
            return self.zero_extend(other.width), other
        return self, other.zero_extend(self.width) if other.kind == "i1" else other

    def binary(self, name: str, other: Any) -> "Value":
        a, b = self._pair(other)
        if name in _FOLDS and not (a.terms or b.terms):
            return self.code.constant(_FOLDS[name](a.offset, b.offset), a.kind)
        return self.code.emit(a.kind, f"{'f' * a.is_float}{name} {a}, {b.name}")

    def _sum(self, name: str, other: Any, own_factor: int, other_factor: int) -> "Value":
        """An operation whose result is own_factor * self + other_factor * other."""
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
        if len(terms) <= 3:  # a longer sum is no address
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

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def asr(self, amount: Any) -> "Value":
        return self.binary("ashr", amount)

    def rotate_right(self, amount: Any) -> "Value":
        return self.intrinsic("fshr", self, self._pair(amount)[1])

    def compare(self, predicate: str, other: Any) -> "Value":
        """The predicates are LLVM's, such as `slt` and `uge`, or for floats `olt` and `uno`."""
        a, b = self._pair(other)
        return self.code.emit("i1", f"{'f' if a.is_float else 'i'}cmp {predicate} {a}, {b.name}")

    def __eq__(self, other: object) -> "Value":  # type: ignore[override]
        return self.compare("oeq" if self.is_float else "eq", other)

    def __ne__(self, other: object) -> "Value":  # type: ignore[override]
        return self.compare("une" if self.is_float else "ne", other)

    def choose(self, if_true: Any, if_false: Any) -> "Value":
        """Of a truth value. At least one of the two must be a Value."""
        if isinstance(if_true, Value):
            if_true, if_false = if_true._pair(if_false)
        else:
            if_false, if_true = if_false._pair(if_true)
        return self.code.emit(if_true.kind, f"select {self}, {if_true}, {if_false}")

    def convert(self, operation: str, kind: str) -> "Value":
        return self if kind == self.kind else self.code.emit(kind, f"{operation} {self} to {kind}")

    def zero_extend(self, width: int) -> "Value":
        return self.convert("zext", f"i{width}")

    def sign_extend(self, width: int) -> "Value":
        return self.convert("sext", f"i{width}")

    def extend(self, width: int, signed: bool) -> "Value":
        return self.sign_extend(width) if signed else self.zero_extend(width)

    def bits(self, low: int, count: int) -> "Value":
        """The field of `count` bits that starts at bit `low`."""
        return (self >> low if low else self).convert("trunc", f"i{count}")

    @property
    def is_negative(self) -> "Value":
        return self.compare("slt", 0)

    def bit_length(self) -> "Value":
        return self.width - self.intrinsic("ctlz", flag="false")

    def clamp(self, least: int, most: int) -> "Value":
        """Of a signed integer."""
        return self.intrinsic("smax", least).intrinsic("smin", most)

    def intrinsic(self, name: str, *others: Any, flag: str = "") -> "Value":
        """One of LLVM's functions that give the type that they take."""
        arguments = [
            self,
            *(self._pair(other)[1] for other in others),
            *([Value(self.code, flag, "i1")] if flag else []),
        ]
        return self.code.call(self.kind, f"llvm.{name}.{'f' if self.is_float else 'i'}{self.width}", *arguments)


def joined(*parts: Value) -> Value:
    """The integer whose fields are these, lowest first."""
    width = sum(part.width for part in parts)
    result = parts[0].zero_extend(width)
    low = parts[0].width
    for part in parts[1:]:
        result = result | part.zero_extend(width) << low
        low += part.width
    return result
