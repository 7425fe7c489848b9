"""A *rule* says what a peripheral's register gives. A test states it, or start-up guesses it."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from harness.errors import HarnessError

_MOST_COUNTING_BITS = 10  # of `changes`; more than so many would take too long to count through


@dataclass(frozen=True, kw_only=True, repr=False)
class Register:
    """A 32-bit register. It acts as RAM, but for these rules on what the firmware reads and writes."""

    ones: int = 0  # bits that always read 1
    zeros: int = 0  # bits that always read 0
    follows: Mapping[int, int] = field(default_factory=dict)  # {25: 24}: bit 25 reads as bit 24 was written
    step: int = 0  # added at every read, for a running counter
    changes: int = 0  # bits that change whenever the firmware waits on the register, as a busy flag does
    read: Callable[[], int] | None = None  # gives the value of every read
    write: Callable[[int], object] | None = None  # is called with the register's new value at every write

    def __post_init__(self) -> None:
        if not (isinstance(self.follows, Mapping) and all(map(_is_bit, [*self.follows, *self.follows.values()]))):
            raise HarnessError(f"follows maps bit numbers of 0 to 31, such as {{25: 24}}; got {self.follows!r}")
        for name in ("ones", "zeros", "step", "changes"):
            word(getattr(self, name), name)
        if not all(callback is None or callable(callback) for callback in (self.read, self.write)):
            raise HarnessError("read and write are functions; for a constant, give the number in place of a Register")

    def seen(self, stored: int) -> int:
        """Return what the firmware reads while the register holds `stored`."""
        value = word(self.read(), "what a register's callback returns") if self.read else stored
        for follower, leader in self.follows.items():
            value = value & ~(1 << follower) | (stored >> leader & 1) << follower
        return (value | self.ones) & ~self.zeros & 0xFFFF_FFFF

    def changed(self, stored: int) -> int:
        """Return what the register holds after a wait. A few bits count through their values; many flip together."""
        if self.changes.bit_count() > _MOST_COUNTING_BITS:
            return stored ^ self.changes
        return stored & ~self.changes | (stored | ~self.changes) + 1 & self.changes

    @property
    def fixed_bits(self) -> int:
        """A mask of the bits whose value the rule decides."""
        if self.read or self.step:
            return 0xFFFF_FFFF
        return (self.ones | self.zeros | self.changes | sum(1 << bit for bit in self.follows)) & 0xFFFF_FFFF

    def __repr__(self) -> str:
        arguments = []
        for name in (each.name for each in fields(self)):
            if value := getattr(self, name):
                text = f"{value:#x}" if name in ("ones", "zeros", "changes") else describe(value)
                arguments.append(f"{name}={text}")
        return f"Register({', '.join(arguments)})"


def as_rule(address: Any, rule: Any) -> Register:
    """Check what a test says of a register, and return it as a Register. It may also be a constant or a function."""
    if not isinstance(address, numbers.Integral) or not 0 <= int(address) < 2**32 or address % 4:
        raise HarnessError(f"a register's address is a 32-bit multiple of 4, got {address!r}")
    if isinstance(rule, Register):
        return rule
    if callable(rule):
        return Register(read=rule)
    constant = word(rule, f"the rule for {address:#010x}, if it is no function or Register,")
    return Register(ones=constant, zeros=constant ^ 0xFFFF_FFFF)


def word(value: Any, what: str) -> int:
    """Return a signed or unsigned 32-bit number as unsigned. `what` names it in the error for anything else."""
    if not (isinstance(value, numbers.Integral) and -(2**31) <= int(value) < 2**32):
        raise HarnessError(f"{what} must be a whole number of 32 bits, got {value!r:.60}")
    return int(value) % 2**32


def describe(value: object) -> str:
    """Return text for a value or a function that is the same in every run."""
    return getattr(value, "__qualname__", type(value).__name__) if callable(value) else repr(value)


def _is_bit(number: object) -> bool:
    return isinstance(number, numbers.Integral) and 0 <= int(number) < 32
