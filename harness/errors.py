"""The exceptions that users see."""

from collections.abc import Sequence
from typing import Any


class HarnessError(Exception):
    """The harness could not do what was asked."""


class NoRoom(HarnessError):
    """A call's buffers do not fit in the memory that the target has for them. Nothing was run."""


class Fault(HarnessError):
    """The firmware crashed, hung, overflowed its stack or overran a buffer. The target has been reset."""

    cause: str = ""
    place: str = ""  # function, file and line as text
    function: str | None = None
    file: str | None = None
    line: int | None = None
    address: int | None = None  # of the instruction
    backtrace: Sequence[str] = ()  # innermost first
    row: int = 0  # of the batch
    cycles: int = 0  # that the row had run


class CheckFailed(AssertionError):
    """A check found an input on which the firmware is wrong or over budget."""

    input: Any = None  # shrunk; a tuple if the model has several inputs
    case: Any = None  # the same as one batch per Input
    saved_as: str | None = None  # the check under which pytest is to save it, if it fails a test
    # What the message says below its first line, as (label, text). An empty label continues the entry above it.
    entries: Sequence[tuple[str, str]] = ()

    @property
    def headline(self) -> str:
        """The first line of the message, which says what failed."""
        return str(self).partition("\n")[0]


class CheckFaulted(CheckFailed, Fault):
    """A check found an input on which the firmware faults. It is caught as either."""


class CheckRefused(CheckFailed, HarnessError):
    """A check found an input for which the firmware returns an error status. It is caught as either."""
