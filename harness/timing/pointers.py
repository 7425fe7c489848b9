"""Trace the loads of a block back to the pointers that they go through.

On Cortex-M3 and M4, a load costs more when it reads flash while its neighbour reads RAM. A load's pointer is a
constant, or a register as it was at the block's start. Either tells in which memory the load will read.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from harness.isa.instruction import PC, SP, Instruction

LiteralReader = Callable[[int], int | None]  # returns the word at an address, or None if that word can change


class Pointers(NamedTuple):
    """The pointers of a block's loads. A load is given by its address, and is left out if it cannot be traced."""

    by_constant: dict[int, int]  # for each load, an address in the memory that it reads
    by_register: dict[int, set[int]]  # for each register, the loads that go through it
    stepped: set[int]  # the registers to which the block at most adds, so that they stay in one memory


class _Sum(NamedTuple):
    """A value that is a constant plus registers as they were at the block's start. A scaled index counts as nothing."""

    registers: tuple[int, ...]
    offset: int


_Values = dict[int, _Sum | None]  # by core register; None for a value that cannot be told


def trace(block: Sequence[Instruction], literal: LiteralReader) -> Pointers:
    """Return the pointer of each load in the block, by following its registers from the block's start."""
    found = Pointers({}, {}, set())
    values: _Values = {register: _Sum((register,), 0) for register in range(PC)}
    for instruction in block:
        access = instruction.access
        base = values.get(access.base) if access and access.loads and not instruction.in_it else None
        if base is not None and not base.registers:
            found.by_constant[instruction.address] = base.offset & 0xFFFF_FFFF
        elif base is not None and len(base.registers) == 1 and base.registers != (SP,):
            found.by_register.setdefault(base.registers[0], set()).add(instruction.address)
        changes = _changes(instruction, values, literal)
        if instruction.in_it:  # it may be skipped, so nothing is known of what it writes
            changes = dict.fromkeys(changes)
        values.update(changes)
    found.stepped.update(register for register, value in values.items() if value and value.registers == (register,))
    return found


def _changes(instruction: Instruction, values: _Values, literal: LiteralReader) -> _Values:
    """Return the new values of the core registers that an instruction writes."""
    changes: _Values = dict.fromkeys(register for register in instruction.results if register < PC)
    access = instruction.access
    if access is None and len(changes) == 1:
        sources = [values.get(register) for register in instruction.sources]
        changes[instruction.results[0]] = _computed(instruction, sources)
    elif instruction.name == "ldr" and instruction.literal_address is not None and changes:
        word = literal(instruction.literal_address)
        changes[instruction.results[0]] = None if word is None else _Sum((), word)
    elif access and access.step:
        changes[access.base] = _add(values.get(access.base), _Sum((), access.step))
    return changes


def _computed(instruction: Instruction, sources: list[_Sum | None]) -> _Sum | None:
    """Return the result of an instruction that can form an address, and None for that of any other."""
    name = instruction.name
    shift = instruction.immediate if name == "lsl" else instruction.shift
    if name not in ("lsl", "mov", "add", "sub") or shift is None:
        return None
    scaled = _Sum((), 0) if shift >= 2 else None  # what is scaled to words is taken for an index
    if name == "lsl":
        return scaled

    last: _Sum | None
    if instruction.immediate is not None:
        last = _Sum((), instruction.immediate)
    elif shift:
        last = scaled
    else:
        last = sources[-1]
    if name == "sub":
        last = _Sum((), -last.offset) if last and not last.registers else None
    return last if name == "mov" else _add(sources[0], last)


def _add(left: _Sum | None, right: _Sum | None) -> _Sum | None:
    if left is None or right is None:
        return None
    return _Sum(left.registers + right.registers, left.offset + right.offset)
