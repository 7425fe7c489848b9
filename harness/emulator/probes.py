"""Decide what must be checked while a block runs, and where.

A probe at the start of a block costs a register read. A code hook on one instruction costs far more, and more with
every other hook. So registers are followed through the block, and a probe moves to its start whenever its operand
can be told from there.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from harness.emulator.isa import Isa
from harness.emulator.records import PAGE, Check
from harness.timing.instruction import PC, Instruction

_TABLE_BRANCHES = ("tbb", "tbh")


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
    right: int = -1  # the mask of the bits that are right

    @property
    def exact(self) -> bool:
        return self.right == -1


class Prober:
    def __init__(self, isa: Isa, literal: Callable[[int], int | None]) -> None:
        """`literal` gives the word at an address, if it cannot change."""
        self._ids, self._sp, self._literal = isa.ids, isa.sp, literal
        self._followed = isa.ids.keys() - {PC}

    def memory_probes(
        self, block: Sequence[Instruction], check_singles: bool
    ) -> tuple[list[Probe], list[tuple[int, Probe]]]:
        """Stack and alignment probes: those for the block's start, and those for a code hook with its address.

        Unicorn lets LDRD, LDM, VLDR and their like take any address. `check_singles` extends the check to LDR and STR.
        """
        early: dict[object, Probe] = {}
        hooked: list[tuple[int, Probe]] = []
        values: dict[int, _Value | None] = {n: _Value((n,), 0) for n in self._followed}
        sp, deepest = self._sp, 0
        for instruction in block:
            site, access = instruction.address, instruction.access
            mask = 0 if access is None or (access.single and not check_singles) else min(access.nbytes, 4) - 1
            if access and mask and (access.base not in (sp, PC) or access.index is not None or access.offset & mask):
                known = None if access.index is not None or instruction.in_it else values.get(access.base)
                if known is None or mask & ~known.right:
                    second = 0 if access.index is None else self._ids[access.index]
                    base = self._ids[access.base]
                    hooked.append((site, Probe(Check.ALIGNED, site, base, second, access.shift, access.offset, mask)))
                else:
                    registers = tuple(register for register in known.registers if register != sp)
                    offset = known.offset + access.offset & mask
                    if registers or offset:
                        probe = self._probe(Check.ALIGNED, site, _Value(registers, offset), mask)
                        early.setdefault((registers, offset, mask), probe)

            changes = self._changes(instruction, values)
            values.update(dict.fromkeys(changes) if instruction.in_it else changes)
            if sp not in changes or (instruction.name == "mov" and instruction.immediate is not None):
                # RISC-V's start-up code loads it in two steps, and the first leaves no valid pointer.
                continue
            pointer = values[sp]
            if pointer and pointer.exact:
                if pointer.registers != (sp,) or pointer.offset < deepest or pointer.offset & 3:
                    early[site] = self._probe(Check.STACK, site, pointer)
                deepest = min(deepest, pointer.offset) if pointer.registers == (sp,) else deepest
            elif (step := self._changes(instruction, {sp: _Value((sp,), 0)})[sp]) and step.exact:
                if step.offset < 0:
                    hooked.append((site, self._probe(Check.STACK, site, step)))
            else:
                hooked.append((instruction.end, Probe(Check.STACK, site, self._ids[sp])))
        return list(early.values()), hooked

    def read_probes(self, block: Sequence[Instruction]) -> tuple[list[Probe], dict[int, list[Probe]]]:
        """Probes of the addresses that may be read from flash: for the block's start, and for code hooks by address.

        A hook lies as early as it can, so it serves all loads through one pointer and stays out of a loop that follows.
        """
        told = cache(lambda start: self._told_reads(block[start:]))
        early: list[Probe] = []
        hooked: dict[int, list[Probe]] = {}
        for number, instruction in enumerate(block):
            site, access = instruction.address, instruction.access
            if instruction.name not in _TABLE_BRANCHES and not (access and access.loads and access.base != self._sp):
                continue
            if instruction.in_it:
                hooked.setdefault(site, []).append(self._told_reads([instruction])[site])
            elif site in told(0):
                early.append(told(0)[site])
            else:
                assert access is not None
                writes = (n + 1 for n in reversed(range(number)) if access.address_registers & {*block[n].results})
                starts = takewhile(lambda n: site in told(n) and not block[n].in_it, writes)  # noqa: B023
                start = min(starts, default=number)
                hooked.setdefault(block[start].address, []).append(told(start)[site])
        return early, hooked

    def _told_reads(self, code: Sequence[Instruction]) -> dict[int, Probe]:
        """The loads whose address can be told from the registers at the start."""
        probes = {}
        for instruction, values in self._walk(code):
            site, access = instruction.address, instruction.access
            if instruction.name in _TABLE_BRANCHES:  # taken to read the start of a table that follows
                probes[site] = Probe(Check.READ, site, offset=instruction.end, value=1)
            elif access and instruction.literal_address is not None:
                probes[site] = Probe(Check.READ, site, offset=instruction.literal_address, value=access.nbytes)
            elif access and access.loads:
                named = [access.base] if access.index is None else [access.base, access.index]
                known = [value for r in named if (value := values.get(r)) and value.exact and len(value.registers) < 2]
                if len(known) == len(named):
                    base, index, *_ = *known, _Value((), 0)
                    first, second = (self._ids[value.registers[0]] if value.registers else 0 for value in (base, index))
                    offset = base.offset + (index.offset << access.shift) + access.offset
                    probes[site] = Probe(Check.READ, site, first, second, access.shift, offset, access.nbytes)
        return probes

    def loads_by_pointer(self, block: Sequence[Instruction]) -> dict[Probe, set[int]]:
        """The loads whose base comes from a constant, or from one register at the block's start, by a probe of that."""
        loads: dict[Probe, set[int]] = {}
        for instruction, values in self._walk(block):
            access = instruction.access
            base = values.get(access.base) if access and access.loads and not instruction.in_it else None
            if base and base.right & 2 and len(base.registers) < 2 and self._sp not in base.registers:
                pointer = _Value(base.registers, 0 if base.registers else base.offset & 0xFFFF_FFFF & -PAGE)
                probe = self._probe(Check.FLASH_CYCLES, block[0].address, pointer)
                loads.setdefault(probe, set()).add(instruction.address)
        return loads

    def stepped_registers(self, block: Sequence[Instruction]) -> set[int]:
        """The ids of the registers to which the block at most adds, so that a pointer there stays in its memory."""
        *_, (_, values) = self._walk(block)  # the walk has gone on to the end, in the same dictionary
        return {self._ids[n] for n in self._followed if (value := values[n]) and value.registers == (n,)}

    def _walk(self, block: Sequence[Instruction]) -> Iterator[tuple[Instruction, dict[int, _Value | None]]]:
        """Each instruction, with the registers as they are before it."""
        values: dict[int, _Value | None] = {n: _Value((n,), 0) for n in self._followed}
        for instruction in block:
            yield instruction, values
            changes = self._changes(instruction, values)
            values.update(dict.fromkeys(changes) if instruction.in_it else changes)

    def _probe(self, check: Check, site: int, operand: _Value, value: int = 0) -> Probe:
        first, second, *_ = *(self._ids[register] for register in operand.registers), 0, 0
        return Probe(check, site, first, second, 0, operand.offset, value)

    def _changes(self, instruction: Instruction, values: dict[int, _Value | None]) -> dict[int, _Value | None]:
        """The core registers that an instruction writes, with their new values where those can be told."""
        changes: dict[int, _Value | None] = {
            register: None for register in instruction.results if register in self._followed
        }
        access = instruction.access
        if access is None and len(changes) == 1:
            changes[instruction.results[0]] = _computed(instruction, [values.get(r) for r in instruction.sources])
        elif instruction.name == "ldr" and instruction.literal_address is not None and changes:
            word = self._literal(instruction.literal_address)
            changes[instruction.results[0]] = None if word is None else _Value((), word - (word >> 31 << 32))
        elif access and access.step:
            changes[access.base] = _sum(values.get(access.base), _Value((), access.step))
        if instruction.name == "msr" and instruction.text.split()[1].startswith(("msp", "psp", "control")):
            changes[self._sp] = None
        return changes


def _computed(instruction: Instruction, sources: list[_Value | None]) -> _Value | None:
    name, immediate = instruction.name, instruction.immediate
    shift = immediate if name == "lsl" else instruction.shift
    if name not in ("lsl", "mov", "add", "sub") or shift is None:
        return None
    shifted = _Value((), 0, right=(1 << min(shift, 2)) - 1)
    if name == "lsl":
        return shifted
    last = _Value((), immediate) if immediate is not None else shifted if shift else sources[-1]
    if name == "sub":
        last = last._replace(offset=-last.offset) if last and not last.registers else None
    return last if name == "mov" else _sum(sources[0], last)


def _sum(left: _Value | None, right: _Value | None) -> _Value | None:
    if left is None or right is None or len(left.registers + right.registers) > 2:
        return None
    return _Value(left.registers + right.registers, left.offset + right.offset, left.right & right.right)
