"""Descriptions of memory, as far as it decides a core's cycles. docs/chips.md explains each field to users."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Flash:
    """The timing of a flash memory and its caches, as the [flash] table of a board or a chip gives it."""

    wait_states: int = 0
    line_bytes: int = 4  # what one read of the flash brings, and what a line of a cache holds
    prefetch: bool = False
    cache_lines: int = 0  # of the cache for code
    data_cache_lines: int = 0
    # The rest describes caches with sets. Without `cache_ways`, any line can lie anywhere in its cache.
    cache_ways: int = 0
    data_cache_ways: int = 1
    shared_cache: bool = False  # the cache of code holds data too
    refill_cycles: int = 0  # what a miss takes beyond the wait states
    burst_saving: int = 0  # the cycles saved by a miss of the line after the one that missed last

    @property
    def has_sets(self) -> bool:
        """Whether there is a cache in which each line can lie only in the ways of one set."""
        return bool(self.cache_ways and (self.cache_lines or self.data_cache_lines))

    @property
    def is_slow(self) -> bool:
        """Whether a read can take longer than at zero wait states."""
        return bool(self.wait_states or (self.has_sets and self.refill_cycles))

    def __str__(self) -> str:
        if not self.is_slow:
            return "zero wait states"
        aids = []
        if self.prefetch:
            aids.append("prefetch")
        if self.cache_lines or self.data_cache_lines:
            aids.append("a cold cache")
        states = "1 wait state" if self.wait_states == 1 else f"{self.wait_states} wait states"
        return f"{states} with {' and '.join(aids)}" if aids else states


@dataclass(frozen=True)
class Region:
    """The addresses and the speed of one of a chip's memories."""

    name: str
    start: int
    size: int  # in bytes
    wait_states: int = 0  # of a load from RAM
    is_alias: bool = False  # it is a second address of another region

    @property
    def end(self) -> int:
        return self.start + self.size

    def __contains__(self, address: int) -> bool:
        return self.start <= address < self.end


@dataclass(frozen=True)
class RegisterField:
    """Bits of a register by which firmware sets up the flash or a cache."""

    setting: str  # the field of Flash that they decide
    address: int
    bit: int  # the lowest
    width: int = 1  # in bits
    at_reset: int = 0
    when_clear: int = 0  # the setting's value while a single bit is 0


@dataclass(frozen=True)
class Chip:
    """A microcontroller's core and memories, as its chip.toml under targets/ describes them.

    The latency is the number that firmware writes into the flash controller, from which the wait states follow.
    """

    name: str
    core: str  # a name in `CORES`
    top_clock_hz: int
    latencies: tuple[tuple[int, int], ...]  # by rising clock: the highest one in hertz, and the latency that it needs
    flash: Flash  # with all that speeds it up turned on, and no wait states yet
    flash_regions: tuple[Region, ...]
    ram_regions: tuple[Region, ...]  # the first is where data lies unless the image says otherwise
    fields: tuple[RegisterField, ...] = ()
    flash_clock_divider: int = 1  # the latency counts cycles of a clock that is so much slower than the core's
    caches_ram: bool = False  # the data cache also stands before every RAM that has wait states
    error: float | None = None  # the model's largest error on this chip, as a share; None if nothing was measured
    marks: tuple[str, ...] = ()  # text in an image that shows it to be for this chip
    unconfirmed: tuple[str, ...] = ()  # the figures that we found in no vendor's document

    def wait_states(self, latency: int) -> int:
        """Return the wait states, in cycles of the core, that a latency comes to."""
        return (latency + 1) * self.flash_clock_divider - 1

    def wait_states_at(self, clock_hz: float) -> int:
        """Return the fewest wait states with which the flash works at a clock of at most `top_clock_hz`."""
        return self.wait_states(next(latency for most_hz, latency in self.latencies if clock_hz <= most_hz))

    @property
    def most_wait_states(self) -> int:
        """The most wait states that the flash can have, whatever the firmware sets."""
        settable = [(1 << field.width) - 1 for field in self.fields if field.setting == "wait_states"]
        return self.wait_states(max([*settable, self.latencies[-1][1]]))
