"""Decide what must be checked while a block runs, and where.

A probe at the start of a block costs a register read. A code hook on one instruction costs far more, and more with
every other hook. So registers are followed through the block, and a probe moves to its start whenever its operand
can be told from there.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from unicorn import arm_const

from harness.emulator.records import PAGE, Check
from harness.timing.thumb import PC, SP, Instruction

REGISTER_IDS: list[int] = [getattr(arm_const, f"UC_ARM_REG_R{n}") for n in range(16)]


class Probe(NamedTuple):
    check: Check
    site: int
    first: int = 0
    second: int = 0
    shift: int = 0
    offset: int = 0
    value: int = 0


class _Value(NamedTuple):
    """A sum of registers as they were at the block's start, and a constant."""

    registers: tuple[int, ...]
    offset: int
    exact: bool = True  # if not, only its two low bits are right


def memory_probes(
    block: Sequence[Instruction], literal: Callable[[int], int | None], check_singles: bool
) -> tuple[list[Probe], list[tuple[int, Probe]]]:
    """Stack and alignment probes: those for the block's start, and those for a code hook with its address.

    Unicorn lets LDRD, LDM, VLDR and their like take any address. `check_singles` extends the check to LDR and STR.
    """
    early: dict[object, Probe] = {}
    hooked: list[tuple[int, Probe]] = []
    values: dict[int, _Value | None] = {n: _Value((n,), 0) for n in range(PC)}
    deepest = 0
    for instruction in block:
        site, access = instruction.address, instruction.access
        mask = 0 if access is None or (access.single and not check_singles) else min(access.nbytes, 4) - 1
        if access and mask and (access.base not in (SP, PC) or access.index is not None or access.offset & mask):
            known = None if access.index is not None or instruction.in_it else values.get(access.base)
            if known is None:
                second = 0 if access.index is None else REGISTER_IDS[access.index]
                base = REGISTER_IDS[access.base]
                hooked.append((site, Probe(Check.ALIGNED, site, base, second, access.shift, access.offset, mask)))
            else:
                registers = tuple(register for register in known.registers if register != SP)
                offset = known.offset + access.offset & mask
                if registers or offset:
                    probe = _probe(Check.ALIGNED, site, _Value(registers, offset), mask)
                    early.setdefault((registers, offset, mask), probe)

        changes = _changes(instruction, values, literal)
        values.update(dict.fromkeys(changes) if instruction.in_it else changes)
        if SP not in changes:
            continue
        pointer = values[SP]
        if pointer and pointer.exact:
            if pointer.registers != (SP,) or pointer.offset < deepest or pointer.offset & 3:
                early[site] = _probe(Check.STACK, site, pointer)
            deepest = min(deepest, pointer.offset) if pointer.registers == (SP,) else deepest
        elif (step := _changes(instruction, {SP: _Value((SP,), 0)}, literal)[SP]) and step.exact:
            if step.offset < 0:
                hooked.append((site, _probe(Check.STACK, site, step)))
        else:
            hooked.append((instruction.end, Probe(Check.STACK, site, REGISTER_IDS[SP])))
    return list(early.values()), hooked


def read_probes(block: Sequence[Instruction], literal: Callable[[int], int | None]) -> dict[int, tuple[Probe, bool]]:
    """For each instruction that may read flash, a probe of its address, and whether that needs a code hook."""
    probes = {}
    for instruction, values in _walk(block, literal):
        site, access = instruction.address, instruction.access
        if instruction.name in ("tbb", "tbh"):  # taken to read the start of a table that follows
            probes[site] = Probe(Check.READ, site, offset=instruction.end, value=1), instruction.in_it
        elif access and instruction.literal_address is not None:
            probe = Probe(Check.READ, site, offset=instruction.literal_address, value=access.nbytes)
            probes[site] = probe, instruction.in_it
        elif access and access.loads and access.base != SP:
            named = [access.base] if access.index is None else [access.base, access.index]
            known = [value for r in named if (value := values.get(r)) and value.exact and len(value.registers) < 2]
            hooked = instruction.in_it or len(known) < len(named)
            base, index, *_ = *([_Value((r,), 0) for r in named] if hooked else known), _Value((), 0)
            first, second = (REGISTER_IDS[value.registers[0]] if value.registers else 0 for value in (base, index))
            offset = base.offset + (index.offset << access.shift) + access.offset
            probes[site] = Probe(Check.READ, site, first, second, access.shift, offset, access.nbytes), hooked
    return probes


def loads_by_pointer(block: Sequence[Instruction], literal: Callable[[int], int | None]) -> dict[Probe, set[int]]:
    """The loads whose base comes from a constant, or from one register at the block's start, by a probe of that."""
    loads: dict[Probe, set[int]] = {}
    for instruction, values in _walk(block, literal):
        access = instruction.access
        base = values.get(access.base) if access and access.loads and not instruction.in_it else None
        if base and len(base.registers) < 2 and SP not in base.registers:
            pointer = _Value(base.registers, 0 if base.registers else base.offset & 0xFFFF_FFFF & -PAGE)
            loads.setdefault(_probe(Check.FLASH_CYCLES, block[0].address, pointer), set()).add(instruction.address)
    return loads


def stepped_registers(block: Sequence[Instruction], literal: Callable[[int], int | None]) -> set[int]:
    """The ids of the registers to which the block at most adds, so that a pointer there stays in its memory."""
    *_, (_, values) = _walk(block, literal)  # the walk has gone on to the end, in the same dictionary
    return {REGISTER_IDS[n] for n in range(PC) if (value := values[n]) and value.registers == (n,)}


def _walk(
    block: Sequence[Instruction], literal: Callable[[int], int | None]
) -> Iterator[tuple[Instruction, dict[int, _Value | None]]]:
    """Each instruction, with the registers as they are before it."""
    values: dict[int, _Value | None] = {n: _Value((n,), 0) for n in range(PC)}
    for instruction in block:
        yield instruction, values
        changes = _changes(instruction, values, literal)
        values.update(dict.fromkeys(changes) if instruction.in_it else changes)


def _probe(check: Check, site: int, operand: _Value, value: int = 0) -> Probe:
    first, second, *_ = *(REGISTER_IDS[register] for register in operand.registers), 0, 0
    return Probe(check, site, first, second, 0, operand.offset, value)


def _changes(
    instruction: Instruction, values: dict[int, _Value | None], literal: Callable[[int], int | None]
) -> dict[int, _Value | None]:
    """The core registers that an instruction writes, with their new values where those can be told."""
    changes: dict[int, _Value | None] = {register: None for register in instruction.results if register < PC}
    access = instruction.access
    if access is None and len(changes) == 1:
        changes[instruction.results[0]] = _computed(instruction, [values.get(r) for r in instruction.sources])
    elif instruction.name == "ldr" and instruction.literal_address is not None and changes:
        word = literal(instruction.literal_address)
        changes[instruction.results[0]] = None if word is None else _Value((), word - (word >> 31 << 32))
    elif access and access.step:
        changes[access.base] = _sum(values.get(access.base), _Value((), access.step))
    if instruction.name == "msr" and instruction.text.split()[1].startswith(("msp", "psp", "control")):
        changes[SP] = None
    return changes


def _computed(instruction: Instruction, sources: list[_Value | None]) -> _Value | None:
    name, immediate = instruction.name, instruction.immediate
    whole_words = _Value((), 0, exact=False)
    if name == "lsl" and immediate is not None and immediate >= 2:
        return whole_words
    if name not in ("mov", "add", "sub") or instruction.shift in (None, 1):
        return None
    last = _Value((), immediate) if immediate is not None else whole_words if instruction.shift else sources[-1]
    if name == "sub":
        last = last._replace(offset=-last.offset) if last and not last.registers else None
    return last if name == "mov" else _sum(sources[0], last)


def _sum(left: _Value | None, right: _Value | None) -> _Value | None:
    if left is None or right is None or len(left.registers + right.registers) > 2:
        return None
    return _Value(left.registers + right.registers, left.offset + right.offset, left.exact and right.exact)
