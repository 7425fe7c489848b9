"""RISC-V's control and status registers (CSRs). The counters follow the model, and the others keep what is written.

Source: the RISC-V Instruction Set Manual, volume II, "Machine-Level CSRs". No trap or interrupt is delivered.
"""

from typing import NamedTuple

from harness.emulator.machine import Hung, Stopped
from harness.emulator.unicorn.devices import READS_OF_A_HANG

MSTATUS = 0x300
MEPC = 0x341
MIE = 1 << 3  # in mstatus

_MISA = 0x301
_RV32 = 1 << 30  # in misa
_MCOUNTINHIBIT = 0x320
_MCYCLE = 0xB00
_MINSTRET = 0xB02
_HIGH_HALF = 0x80  # in the number of a counter
_COUNTER_BANKS = (0xB, 0xC)  # the highest digit of the machine's counters, and of their copies for user mode
_TIME = (0xC01, 0xC81)
_READ_ONLY = 3  # in the highest two bits of a CSR's number
_WRITE, _SET, _CLEAR = range(1, 4)  # the operations of csrrw, csrrs and csrrc
_CYCLES_OF_A_POLL = 32  # the longest lap of a loop that only waits


class Counts(NamedTuple):
    """What has been counted since reset."""

    cycles: int
    instructions: int


class CsrPolls:
    """Notices a short loop that reads one value from a CSR for ever. To run it to max_cycles would take hours."""

    def __init__(self) -> None:
        self._last: tuple[int, ...] = ()
        self._time = 0
        self._repeats = 0

    def note(self, site: int, value: int, row_start: int, now: int) -> None:
        """Count a read by the instruction at `site`, and raise Hung if it has waited too long."""
        is_repeat = (site, value, row_start) == self._last and now - self._time <= _CYCLES_OF_A_POLL
        self._last = (site, value, row_start)
        self._time = now
        self._repeats = self._repeats + 1 if is_repeat else 0
        if self._repeats == READS_OF_A_HANG:
            raise Hung(f"hang: it waits on a CSR, which stays {value:#x}; stub the function that waits", site)


def execute(word: int, source: int, csrs: dict[int, int], counts: Counts, extensions: str, site: int) -> int:
    """Run the CSR instruction with the encoding `word`, and return what it reads.

    `source` is the value of its source register, and `counts` include the instruction itself. For a counter that is
    running, `csrs` holds what to add to the count, and for one that is stopped, its value.
    """
    number = word >> 20
    operation = word >> 12 & 3
    source_field = word >> 15 & 31
    is_immediate = word >> 14 & 1
    operand = source_field if is_immediate else source
    writes = operation == _WRITE or source_field != 0
    if writes and number >> 10 == _READ_ONLY:
        raise Stopped(f"illegal instruction: the CSR {number:#05x} can only be read", site)
    if number in _TIME:
        raise Stopped("it reads the CSR `time`, which the emulator does not model; read mcycle, or stub this", site)
    if number == _MISA:
        return _RV32 | sum(1 << ord(letter) - ord("a") for letter in extensions)

    counter = _MCYCLE | number & 0x7F if number >> 8 in _COUNTER_BANKS else None
    shift = 32 if number & _HIGH_HALF else 0
    at_start = _running_counts(csrs, Counts(counts.cycles - 1, counts.instructions - 1))
    if counter in at_start:
        whole = (csrs.get(counter, 0) + at_start[counter]) % 2**64
        old = whole >> shift & 0xFFFF_FFFF
    else:
        old = csrs.get(number, 0)
    if writes:
        new = {_WRITE: operand, _SET: old | operand, _CLEAR: old & ~operand}[operation]
        before = _running_counts(csrs, counts)
        if counter in before:
            csrs[counter] = (whole ^ (old ^ new) << shift) - before[counter]
        else:
            csrs[number] = new
        for key, count in _running_counts(csrs, counts).items():  # a counter that starts or stops keeps its value
            csrs[key] = csrs.get(key, 0) + before[key] - count
    return old


def _running_counts(csrs: dict[int, int], counts: Counts) -> dict[int, int]:
    """Return the count of each counter by its number, or 0 if mcountinhibit has stopped it."""
    stopped = csrs.get(_MCOUNTINHIBIT, 0)
    return {_MCYCLE: 0 if stopped & 1 else counts.cycles, _MINSTRET: 0 if stopped & 4 else counts.instructions}
