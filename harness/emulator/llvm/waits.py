"""Emit the code that pays for slow memory. It calls the model in `timing.fetch_memo` only where it must.

That module defines a key, an answer and the base, which a unit keeps in its variable "fetch_base".
"""

from harness.emulator.llvm import data_cache
from harness.emulator.llvm.frame import Frame
from harness.emulator.llvm.ir import Value
from harness.isa.instruction import Access
from harness.native import offset_of
from harness.timing import fetch_memo
from harness.timing.fetch_memo import Hint, Memo


def fetch(frame: Frame, table: str) -> Value:
    """Wait for an edge's instructions, and return whether the state of fetching is as it was before.

    `table` is a pointer to the edge's `fetch_memo.edge_table`.
    """
    code = frame.code
    hint = frame.new_hint()
    cycles = frame.cycles()
    key = frame.get("fetch_base") + cycles
    with code.aside(key != code.load("i64", hint), (1, 10)):
        frame.call(fetch_memo.fetch, frame.memo, code.address_of(table), key, code.address_of(hint))
    answer = code.load("i64", code.at(hint, offset_of(Hint.answer)))
    waits, base = fetch_memo.advance(answer, cycles)
    frame.pay(waits)
    frame.set("fetch_base", base)
    is_remembered = key == code.load("i64", hint)
    return is_remembered & ((key ^ answer) >> fetch_memo.STATE_SHIFT == 0)


def read_flash(frame: Frame, site: int, address: Value, nbytes: int, in_flash: Value) -> None:
    """Wait for the data that the instruction at `site` loads, if `in_flash` holds."""
    code = frame.code
    with code.aside(in_flash, (1, 1)), code.aside(_leaves_last_line(frame, address, nbytes), (1, 4)):
        stall(frame, data_cache.read(frame, address, nbytes), site)


def reach_ram(frame: Frame, site: int, address: Value, access: Access, predicate: Value | None) -> None:
    """Wait for the access of the instruction at `site`, if it goes to a RAM with wait states and is not skipped."""
    code = frame.code
    may_wait = (
        _is_slow_ram(frame, address) & ~frame.in_flash(address) & _leaves_last_line(frame, address, access.nbytes)
    )
    if predicate is not None:
        may_wait = may_wait & predicate
    with code.aside(may_wait, (1, 4)):
        nbytes = code.constant(access.nbytes, "i64")
        writes = code.constant(not access.loads, "i64")
        stall(frame, frame.call(fetch_memo.reach_ram, frame.memo, address.zero_extend(64), nbytes, writes), site)


def stall(frame: Frame, cycles: Value, site: int) -> None:
    """Pay the cycles for which the instruction at `site` waits for its data."""
    frame.charge(cycles, site)
    if frame.core.may_wait:
        stand_still(frame, cycles)


def stand_still(frame: Frame, cycles: Value) -> None:
    """Leave cycles that have been paid out of the time that the state of fetching goes by."""
    frame.set("fetch_base", frame.get("fetch_base") - cycles)


def _is_slow_ram(frame: Frame, address: Value) -> Value:
    """Return whether an address in RAM has wait states. One in none of the chip's regions counts as in the first."""
    first, *others = frame.core.ram
    is_slow = frame.code.constant(first.wait_states > 0, "i1")
    for region in others:
        if bool(region.wait_states) != bool(first.wait_states):
            is_slow = is_slow ^ (address - region.start).compare("ult", region.size)
    return is_slow


def _leaves_last_line(frame: Frame, address: Value, nbytes: int) -> Value:
    """Return whether an access reaches outside the line that the data cache used last. If not, it changes nothing."""
    code = frame.code
    flash = frame.core.flash
    if nbytes > flash.line_bytes or not (flash.data_cache_lines or flash.shared_cache):
        return code.constant(1, "i1")
    last_line = code.load("i32", code.at(frame.memo.as_pointer(), offset_of(Memo.data_line)))
    return (address - last_line * flash.line_bytes).compare("ugt", flash.line_bytes - nbytes)
