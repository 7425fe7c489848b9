"""Choose the addresses that each code hook covers.

At every hooked instruction, Unicorn walks the list of all its code hooks. So where instructions that need one lie close
together, one hook over them and those between is faster than one each.
"""

import itertools

from harness.emulator.isa import Block

_HOOKS_PER_CALL = 10  # so many steps of the walk take as long as calling a hook that has nothing to do


class HookRanges:
    def __init__(self) -> None:
        self._covered: set[int] = set()  # no instruction may be under two hooks
        self._hooks = 0

    def cover(self, block: Block, sites: set[int]) -> list[tuple[int, int]]:
        """The first and last address of each new hook. A site is an instruction of the block, or its end."""
        addresses = [*(instruction.address for instruction in block), block[-1].end]
        new = [number for number, address in enumerate(addresses) if address in sites and address not in self._covered]
        free = [(b - a - 1, a, b) for a, b in itertools.pairwise(new) if self._covered.isdisjoint(addresses[a:b])]
        gaps = sorted(free)
        calls = list(itertools.accumulate((size for size, _, _ in gaps), initial=len(new)))
        joined = min(range(len(calls)), key=lambda n: calls[n] * (_HOOKS_PER_CALL + self._hooks + len(new) - n))
        firsts = [number for number in new if all(number != b for _, _, b in gaps[:joined])]
        lasts = [number for number in new if all(number != a for _, a, _ in gaps[:joined])]
        self._hooks += len(firsts)
        for first, last in zip(firsts, lasts, strict=True):
            self._covered.update(addresses[first : last + 1])
        return [(addresses[first], addresses[last]) for first, last in zip(firsts, lasts, strict=True)]
