"""Descriptions of memory, as far as it decides a core's cycles. docs/chips.md explains each field to users."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Flash:
    """The [flash] table of a board or a chip."""

    wait_states: int = 0
    line_bytes: int = 4  # what one read of the flash brings, and what a line of a cache holds
    prefetch: bool = False
    cache_lines: int = 0
    data_cache_lines: int = 0
    # The rest describes caches with sets. Without `cache_ways`, any line can lie anywhere in its cache.
    cache_ways: int = 0
    data_cache_ways: int = 1
    shared_cache: bool = False  # the cache of code holds data too
    refill_cycles: int = 0  # what a miss takes beyond the wait states
    burst_saving: int = 0  # how much less it takes for the line after the one that missed last

    @property
    def has_sets(self) -> bool:
        return bool(self.cache_ways and (self.cache_lines or self.data_cache_lines))

    @property
    def is_slow(self) -> bool:
        return bool(self.wait_states or (self.has_sets and self.refill_cycles))

    def __str__(self) -> str:
        if not self.is_slow:
            return "zero wait states"
        aids = ["prefetch"] * self.prefetch + ["a cold cache"] * bool(self.cache_lines or self.data_cache_lines)
        states = f"{self.wait_states} wait state{'s' * (self.wait_states != 1)}"
        return f"{states} with {' and '.join(aids)}" if aids else states


@dataclass(frozen=True)
class Region:
    """One of a chip's memories."""

    name: str
    start: int
    size: int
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
    bit: int
    width: int = 1
    at_reset: int = 0
    when_clear: int = 0  # the setting's value while a single bit is 0


@dataclass(frozen=True)
class Chip:
    name: str
    core: str
    top_clock_hz: int
    latencies: tuple[tuple[int, int], ...]  # by rising clock: the highest one in hertz, and the latency that it needs
    flash: Flash  # with all that speeds it up turned on, and no wait states yet
    flash_regions: tuple[Region, ...]
    ram_regions: tuple[Region, ...]  # the first is where data lies unless the image says otherwise
    fields: tuple[RegisterField, ...] = ()
    flash_clock_divider: int = 1  # the latency counts cycles of a clock that is so much slower than the core's
    caches_ram: bool = False  # the data cache also stands before every RAM that has wait states
    error: float | None = None  # the model's largest on programs measured on it, as a share; None if there are none
    marks: tuple[str, ...] = ()  # text in an image that shows it to be for this chip
    unconfirmed: tuple[str, ...] = ()  # the figures that we found in no vendor's document

    def wait_states(self, latency: int) -> int:
        return (latency + 1) * self.flash_clock_divider - 1

    def wait_states_at(self, clock_hz: float) -> int:
        """The fewest with which the flash works at a clock, which must not be above the top one."""
        return self.wait_states(next(latency for most_hz, latency in self.latencies if clock_hz <= most_hz))

    @property
    def most_wait_states(self) -> int:
        """Whatever the firmware sets."""
        settable = [(1 << field.width) - 1 for field in self.fields if field.setting == "wait_states"]
        return self.wait_states(max([*settable, self.latencies[-1][1]]))
