"""What can be found in a run that may be the cause of a failure."""

import enum
from dataclasses import dataclass

from harness.checks.why.formulas import SIGNED, OperationKind, View


class Unclear(Exception):
    """The cause cannot be told. The message says why, to the user."""


class Cause(enum.Enum):
    WRAP = enum.auto()  # an exact result leaves the range in which it is read
    NARROWING = enum.auto()  # a cast or a store drops upper bits
    SIGN = enum.auto()  # a negative number is read as unsigned, or a large one as signed
    NOT_FINITE = enum.auto()
    SATURATION = enum.auto()
    CONVERSION = enum.auto()  # of a float that is out of the integer's range
    BRANCH = enum.auto()  # or a comparison whose result is used as a number
    CHOICE = enum.auto()  # a branch that the reference has too leads to a wrong value
    LIMIT = enum.auto()  # a branch beyond which the error grows
    BITS = enum.auto()  # a bitwise operation
    LOOKUP = enum.auto()  # a load from another address
    ROUNDING = enum.auto()  # low bits are dropped, and what is left moves by one


OVERFLOWS = (Cause.WRAP, Cause.NARROWING, Cause.SIGN, Cause.NOT_FINITE)


@dataclass(frozen=True)
class Explanation:
    """Moments are those of the failing run."""

    cause: Cause
    moment: int
    value: float  # the exact one
    passing: float  # the same in the passing run
    view: View = SIGNED  # the range that it has left
    is_sure: bool = False
    weight: float = 0  # by how much the difference between the two runs grows here
    kind: OperationKind | None = None  # of the operation
    reader: int | None = None  # the moment that takes the value for signed or unsigned
    source: int | None = None  # the moment that computed the value, or that gave the result after a branch
    field: View = SIGNED  # the part of a sum that later code reads
    limit: float | None = None  # what the value is compared with, or held to
