"""A model's status: a return value that says whether a prediction worked, and is not one of its outputs."""

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.calling.layout import Bound
from harness.calling.values import Array, Output, scalar
from harness.errors import HarnessError
from harness.firmware.types import CType, TypeKind

_MOST_SPELT = 4  # of the values that mean success


class Unstated(enum.Enum):
    """The default of an option for which None has a meaning."""

    UNSTATED = enum.auto()


@dataclass(frozen=True)
class Status:
    """The values of a C type that mean success."""

    type: CType
    successes: tuple[Any, ...] | None  # None stands for every value but zero

    @classmethod
    def of(cls, bound: Bound, returns: Any, given: Any) -> "Status | None":
        """Return the status of a model that was made with `returns=returns` and `status=given`, if it has one.

        By default, a number that is returned beside other outputs is a status. Then 0, true or a pointer that is not
        null means success.
        """
        ctype = bound.returns
        function = bound.plan.function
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
        is_several = isinstance(given, list | tuple | set | frozenset | range) and given
        for value in given if is_several else [given]:
            if not isinstance(value, str):
                successes.append(scalar(value, ctype.dtype, "status"))
            elif value in ctype.enumerators:
                successes.append(ctype.enumerators[value])
            else:
                known = f"one of {', '.join(ctype.enumerators)}" if ctype.enumerators else "a number"
                raise HarnessError(f"the status of {function} is {known}, got {value!r}")
        return cls(ctype, tuple(successes))

    def failed(self, values: Array) -> Array:
        """Return for each return value whether it means failure."""
        if self.successes is None:
            return np.asarray(values == 0)
        if len(self.successes) == 1:  # the usual case, for which `isin` is slow
            return np.asarray(values != self.successes[0])
        return ~np.isin(values, self.successes)

    def spell(self, value: Any) -> str:
        """Return a value as messages show it, with its enumerator's name if it has one."""
        if self.type.kind is TypeKind.POINTER:
            return f"{value:#x}" if value else "a null pointer"
        if self.type.dtype == np.bool_:
            return "true" if value else "false"
        names = [name for name, number in self.type.enumerators.items() if number == value]
        return f"{value} ({names[0]})" if names else str(value)

    @property
    def success(self) -> str:
        """The values that mean success, in words."""
        if self.successes is None:
            return "any other pointer" if self.type.kind is TypeKind.POINTER else "true"
        listed = " or ".join(map(self.spell, self.successes[:_MOST_SPELT]))
        return f"{listed} or the like" if len(self.successes) > _MOST_SPELT else listed
