"""Run a loop of one block without guards or metering, where one look ahead can vouch for many laps.

A lap is one run of the block. The block is emitted twice, and the usual copy runs the first lap. Its pointers move by
fixed strides, so its guards also tell how many more laps stay inside their windows, and its edge tells what a lap
costs. The second copy runs that many laps with only a counter, and they are paid for together when it ends.
"""

from collections.abc import Sequence

from harness.emulator.code import KnownEdge
from harness.emulator.llvm import waits
from harness.emulator.llvm.emitter import Emitter
from harness.emulator.llvm.frame import Frame
from harness.emulator.llvm.guards import Proofs
from harness.emulator.llvm.ir import Value


class Laps:
    """The counter of the laps that the second copy may run. The first of them has been paid for."""

    def __init__(self, frame: Frame, slot: int, count: Value, price: Value) -> None:
        self._frame = frame
        self._slot = slot  # of the loop's edge
        self._count = count
        self._price = price  # of each lap, as it comes off `Frame.balance`
        frame.code.store(count, "%laps")

    def count_down(self) -> Value:
        """Start another lap, and return whether that is one too many."""
        code = self._frame.code
        left = code.load("i32", "%laps") - 1
        code.store(left, "%laps")
        return left == 0

    def settle(self, overshot: bool = False) -> None:
        """Pay for the laps that have started, but not for the one too many if `count_down` has `overshot`."""
        frame = self._frame
        # Frozen, or LLVM would work the price out lap by lap, inside the loop.
        left = frame.code.emit_always("i32", f"freeze {frame.code.load('i32', '%laps')}")
        unpaid = (self._count - left - int(overshot)).zero_extend(64)
        frame.pay(unpaid * self._price)
        frame.count_edge(self._slot, unpaid)
        if frame.core.may_wait:
            waits.stand_still(frame, unpaid * self._price.bits(0, 32).zero_extend(64))


def can_vouch_for(edge: KnownEdge, first: Emitter) -> bool:
    """Return whether an edge from a block to itself costs the same in every lap, once it has settled."""
    # Cycles that vary from lap to lap would change how long the next lap waits for its code.
    cycles_vary = any(terms.if_executed or terms.by_operands for terms in edge.block.terms)
    if (cycles_vary and edge.price.fetches) or edge.block.ram_code:
        return False
    return all(first.stride_of(first.at_start(register)) is not None for register, _ in edge.price.by_address)


def look_ahead(edge: KnownEdge, first: Emitter, most_cycles: int, steady: Sequence[Value]) -> tuple[Value, Proofs]:
    """Return how many laps can follow the one that `first` has run, and what is known to hold in them.

    A lap takes at most `most_cycles`. `steady` are the conditions without which no lap is like the last.
    """
    frame = first.frame
    guards = first.guards
    count = frame.cycles_left().intrinsic("smax", 0) >> most_cycles.bit_length()  # these surely fit the budget

    distances = {}
    for site, group in guards.groups.items():
        stride = first.stride_of(group.first)
        if stride is not None:
            distances[site] = guards.distance(group)
        if stride:
            count = count.intrinsic("umin", guards.laps_within(group, stride))

    aligned = set()
    for site, (address, mask) in guards.alignments.items():
        stride = first.stride_of(address)
        if stride is not None and not stride & mask:
            aligned.add(site)

    conditions = list(steady)
    for register, _ in edge.price.by_address:  # a pointer that the price depends on must stay in one memory
        if stride := first.stride_of(first.at_start(register)):
            pointer = frame.get(register)
            conditions.append(frame.in_flash(pointer) == frame.in_flash(pointer + (count - 1) * stride))
    for condition in conditions:
        count = condition.choose(count, 0)
    return count, Proofs(distances, aligned, {site: guards.groups[site].in_flash for site in distances})
