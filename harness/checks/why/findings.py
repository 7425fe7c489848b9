"""What the search for a cause can end in: a `Clue` that points at an instruction, or `Unclear`."""

import enum
from dataclasses import dataclass

from harness.checks.why.formulas import SIGNED, OperationKind, View


class Unclear(Exception):
    """The cause cannot be told. The message tells the user why not."""


class Cause(enum.Enum):
    """What happens at an instruction that may have made an output wrong."""

    WRAP = enum.auto()  # an exact result leaves the range in which it is read
    NARROWING = enum.auto()  # a cast or a store drops upper bits
    SIGN = enum.auto()  # a negative number is read as unsigned, or a large one as signed
    NOT_FINITE = enum.auto()  # a float result is infinite or NaN
    SATURATION = enum.auto()  # a saturating instruction holds a value to its limit
    CONVERSION = enum.auto()  # a float is out of the range of the integer that it is converted to
    BRANCH = enum.auto()  # a branch goes another way, or a comparison that is used as a number changes
    CHOICE = enum.auto()  # a branch that the reference has too leads to a wrong value
    LIMIT = enum.auto()  # the error grows once a branch goes another way
    BITS = enum.auto()  # a bitwise operation turns a small difference into a large one
    LOOKUP = enum.auto()  # a load reads from another address
    ROUNDING = enum.auto()  # low bits are dropped, and what is left moves by one


OVERFLOWS = (Cause.WRAP, Cause.NARROWING, Cause.SIGN, Cause.NOT_FINITE)


@dataclass(frozen=True)
class Clue:
    """A possible cause of a failure, at one moment of the failing run. All its moments are indices in that run."""

    cause: Cause
    moment: int
    value: float  # the exact result in the failing run, before any wrap
    passing: float  # the same result in the passing run
    view: View = SIGNED  # the range that the value has left
    is_sure: bool = False  # false makes the message say "probably"
    weight: float = 0  # the factor by which the difference between the two runs grows here
    kind: OperationKind | None = None  # of the operation that overflows
    reader: int | None = None  # the moment that takes the value for signed or unsigned
    source: int | None = None  # the moment that computed the value, or that gave the result after a branch
    field: View = SIGNED  # the part of a sum that later code reads
    limit: float | None = None  # what the value is compared with, or held to
