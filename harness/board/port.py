"""What every connection to a board has in common, and what a serial line adds to that."""

from abc import ABC, abstractmethod
from pathlib import Path

from harness.errors import HarnessError
from harness.isa.cores import Core

LATENCY_SECONDS = 0.016  # of a round trip through a USB serial adapter, nominally
RETURN_SECONDS = 10  # for a USB port to come back after a reset or a flash
READ_SECONDS = 0.01  # the longest that one read of a line waits
STALLED_SECONDS = 10  # after which a line that takes no more bytes is lost

_MOST_TEXT_BYTES = 1 << 20
_BITS_PER_BYTE = 10  # with the start and the stop bit


class PortLost(HarnessError):
    """The port is absent, busy or has vanished."""


class LockedUp(PortLost):
    """A stand-in has ended because the firmware locked its core up."""


class Port(ABC):
    """The connection to one board. It also knows what the firmware's counter counts there."""

    cycle_source = "measured on a board"
    ticks_per_instruction: float | None = None  # set where the counter counts instructions
    modelled: Core | None = None  # set where the counts come from the cycle model

    def __init__(self, name: str, baud: int) -> None:
        self.name = name
        self.baud = baud
        self.output = bytearray()  # what the firmware has printed

    @abstractmethod
    def reset(self) -> None:
        """Restart the board without the firmware's help, and leave the port open."""

    @abstractmethod
    def close(self) -> None:
        """Give up the connection, and any lock or process that goes with it."""

    def count_instructions(self, ticks_per_instruction: float) -> None:
        """Note that QEMU is behind this port."""
        self.cycle_source = "unknown, as QEMU counts instructions"
        self.ticks_per_instruction = ticks_per_instruction

    def seconds_for(self, nbytes: float) -> float:
        """Return the time that so many bytes take on the wire."""
        return _BITS_PER_BYTE * nbytes / self.baud

    def keep_text(self, data: bytes | bytearray) -> None:
        """Add to `output`, which keeps only the latest text."""
        self.output += data
        del self.output[:-_MOST_TEXT_BYTES]


class SerialLine(Port):
    """A port that carries bytes to and from the firmware's UART. `read` and `write` raise PortLost if it has gone."""

    is_stand_in = False
    opened_at = 0.0  # by time.monotonic; an Arduino restarts when its port opens

    @abstractmethod
    def read(self, size: int) -> bytes:
        """Return up to `size` bytes, or none if none arrive within READ_SECONDS."""

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    def flash(self, elf: Path) -> bool:
        """Put the image on the board and leave the port open. Return False if there is no way to."""
        return False

    def reopen(self, seconds: float = RETURN_SECONDS) -> bool:
        """Wait for a port that has vanished to come back. Return False if this kind of port never does."""
        return False

    def is_stale(self) -> bool:
        """Whether the open port may belong to a USB device that the last reset has replaced."""
        return False

    def starved_seconds(self) -> float:
        """Return for how long in all a stand-in has been ready to run, and has found the host's processors busy."""
        return 0.0

    def wake(self) -> None:
        """Say that someone is waiting for the board. A stand-in rests otherwise."""
