"""A return value that says whether a prediction worked."""

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.calling.layout import Bound
from harness.calling.values import Array, Output, scalar
from harness.errors import HarnessError
from harness.firmware.types import CType, TypeKind


class Unstated(enum.Enum):
    """The default of an option for which None has a meaning."""

    UNSTATED = enum.auto()


@dataclass(frozen=True)
class Status:
    """The values of a C type that mean success."""

    type: CType
    successes: tuple[Any, ...] | None  # None is any but zero

    @classmethod
    def of(cls, bound: Bound, returns: Any, given: Any) -> "Status | None":
        """The status of a model that was made with `returns=returns` and `status=given`."""
        ctype, function = bound.returns, bound.plan.function
        if given is None:
            return None
        if given is not Unstated.UNSTATED:
            if isinstance(returns, Output):
                raise HarnessError("returns= makes the return value an output, and status= a status; give one of them")
            return cls._stated(ctype, given, function.name)
        # Assembly declares no return type, so what it leaves in the register may mean nothing.
        declared = returns is not None or (function.signature and function.signature.parameters is not None)
        if not (bound.outputs and declared) or ctype.dtype is None or isinstance(returns, Output):
            return None
        return cls(ctype, None if ctype.kind is TypeKind.POINTER or ctype.dtype.kind == "b" else (0,))

    @classmethod
    def _stated(cls, ctype: CType, given: Any, function: str) -> "Status":
        """`given` is a number, an enumerator's name, or several of those."""
        if ctype.dtype is None:
            raise HarnessError(f"{function} returns {ctype.name}, which is no status; leave out status=")
        successes = []
        for value in given if isinstance(given, list | tuple | set | frozenset | range) and given else [given]:
            if not isinstance(value, str):
                successes.append(scalar(value, ctype.dtype, "status"))
            elif value in ctype.enumerators:
                successes.append(_enumerators(ctype)[value])
            else:
                known = f"one of {', '.join(ctype.enumerators)}" if ctype.enumerators else "a number"
                raise HarnessError(f"the status of {function} is {known}, got {value!r}")
        return cls(ctype, tuple(successes))

    def failed(self, values: Array) -> Array:
        if self.successes is None:
            return np.asarray(values == 0)
        return np.asarray(values != self.successes[0] if len(self.successes) == 1 else ~np.isin(values, self.successes))

    def spell(self, value: Any) -> str:
        if self.type.kind is TypeKind.POINTER:
            return f"{value:#x}" if value else "a null pointer"
        if self.type.dtype == np.bool_:
            return "true" if value else "false"
        names = [name for name, number in _enumerators(self.type).items() if number == value]
        return f"{value} ({names[0]})" if names else str(value)

    @property
    def success(self) -> str:
        if self.successes is None:
            return "any other pointer" if self.type.kind is TypeKind.POINTER else "true"
        return " or ".join(map(self.spell, self.successes[:4])) + " or the like" * (len(self.successes) > 4)


def _enumerators(ctype: CType) -> dict[str, int]:
    """As the function returns them. DWARF may give a negative one as unsigned."""
    return {n: int(np.array(v % 2**64, np.uint64).astype(ctype.dtype)) for n, v in ctype.enumerators.items()}
