"""The model of when instructions reach a Cortex-M3 or M4 from memory without wait states.

Source: the fetch stage of mimuw-distributed-systems-group/cmemu, which its authors derived from CYCCNT readings.
The core fetches aligned words into a queue of three. A word that is asked for in one cycle arrives in the next, is
decoded in the third and executes in the fourth.
"""

QUEUE_BYTES = 8  # a word may be asked for once it lies no further than this past the instruction in decode
_SYSTEM_BUS = 0x2000_0000  # from here up, fetches take a cycle more and share their bus with data


class FetchQueue:
    """The core's queue of fetched words, and the bus that it shares with data. Times are cycles."""

    def __init__(self, address: int, has_narrow_flash: bool) -> None:
        self._has_narrow_flash = has_narrow_flash  # a wider one has the next words in a buffer while data is read
        self._next_word = 0  # the address of the first that has not been asked for
        self._room_since: list[int] = []  # for each word from that one on that has room in the queue, since when
        self._arrivals: dict[int, int] = {}  # when each word came, by its address
        self._last_arrival = 0  # which left the bus free
        self._busy: set[int] = set()  # the cycles in which something else has the bus
        self._in_sram = False  # the code is fetched over the system bus
        self.jump(address, 0)

    def jump(self, address: int, cycle: int) -> None:
        """Empty the queue and ask for `address`. A fetch that has begun must finish first."""
        while self._room_since and self._next_slot() - self._bus_delay < cycle:
            self._fetch()
        self._next_word = address & ~3
        self._room_since = []
        self._in_sram = address >= _SYSTEM_BUS
        self.release(address, cycle)

    def release(self, address: int, cycle: int) -> None:
        """Note that all code below `address` has left the queue, which makes room for more."""
        while self._next_word + 4 * len(self._room_since) <= address + QUEUE_BYTES:
            self._room_since.append(cycle)

    def ready(self, end: int) -> int:
        """Return the first cycle in which an instruction that ends at the address `end` can execute."""
        while self._next_word < end:
            self._fetch()
        return self._arrivals[(end - 1) & ~3] + 2

    def access(self, cycle: int, length: int, in_flash: bool) -> int:
        """Give the bus to a data access of `length` cycles, and return when it starts, at `cycle` or later.

        It wins over a fetch in narrow flash, and loses in SRAM. With code in one memory and data in the other, the two
        do not meet.
        """
        both_in_sram = self._in_sram and not in_flash
        both_in_flash = in_flash and not self._in_sram
        while both_in_sram and self._room_since and self._next_slot() <= cycle:
            if self._next_slot() == cycle:
                cycle += 1
            self._fetch()
        if both_in_sram or (both_in_flash and self._has_narrow_flash):
            self._busy.update(range(cycle, cycle + length))
        return cycle

    def waste(self, cycle: int) -> None:
        """Take up the bus with a fetch that is asked for in this cycle, and that nothing needs."""
        slot = cycle + self._bus_delay
        self._busy.update(range(slot, slot + 1 + self._bus_delay))

    @property
    def _bus_delay(self) -> int:
        return 1 if self._in_sram else 0

    def _next_slot(self) -> int:
        """Return the cycle in which the next word's address goes out on the bus."""
        slot = max(self._room_since[0], self._last_arrival) + self._bus_delay
        while slot in self._busy:
            slot += 1
        return slot

    def _fetch(self) -> None:
        self._last_arrival = self._next_slot() + 1
        self._arrivals[self._next_word] = self._last_arrival
        self._next_word += 4
        del self._room_since[0]
