"""A serial console, for firmware that has no agent: write to it, and wait for what it prints."""

import contextlib
import os
import re
import threading
import time
from typing import Any, AnyStr, Self

from harness.board.places import WAIT_SECONDS, is_behind_probe, open_port, platform_at
from harness.board.port import RETURN_SECONDS, PortLost, SerialLine
from harness.errors import HarnessError
from harness.firmware.boards import Platform
from harness.firmware.image import Image
from harness.isa import avr
from harness.isa.sets import traits_of
from harness.text import as_text

_MOST_BYTES = 16 << 20  # of output that is kept
_LOOKAHEAD = 8  # a match that so many more characters have followed has ended
_QUIET_SECONDS = 0.3  # after which no more of a word is to come
_BOOTLOADER_SECONDS = 2.5  # with room to spare for the slower ones, as on older Nanos


class Console:
    """Captures what a board prints, from the moment that it opens. The arguments are those of `Board`.

    A stand-in runs `elf`, and a bench board is flashed with it. Without an agent, nothing can prove what a board holds.
    """

    def __init__(
        self,
        port: str,
        *,
        elf: str | os.PathLike[str] | None = None,
        board: str | Platform | None = None,
        baud: int | None = None,
        bench: str | os.PathLike[str] = "bench.toml",
        wait: float = WAIT_SECONDS,
    ) -> None:
        platform = platform_at(board, port)
        if is_behind_probe(platform, bench):
            raise HarnessError(f"{platform} is a debug probe, which has no serial line; name the board's serial port")
        image = None if elf is None else Image(elf)
        self.name = str(platform)
        line = open_port(platform, image, baud, bench, wait)
        assert isinstance(line, SerialLine)
        self.port = line
        try:
            if image and port == "bench" and self.port.flash(image.path):
                self.port.reset()  # with the port open, so that its first words are heard
        except BaseException:
            self.port.close()
            raise
        self._may_be_arduino = not self.port.is_stand_in and _may_be_avr(platform, image)
        self._received = bytearray()
        self._matched = 0  # how many of those bytes earlier matches have used up
        self._heard_at = 0.0  # when the last byte came, by time.monotonic
        self._line_at = 0.0  # when the last line ended
        self._lost: PortLost | None = None
        self._is_away = False  # the port has vanished, and may come back
        self._closing = False
        self._news = threading.Condition()  # guards all of the above, and wakes whoever waits for output
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def output(self) -> str:
        """All that the board has printed."""
        with self._news:
            return as_text(self._received)

    def write(self, data: str | bytes) -> None:
        """Send text or bytes. Opening its port restarts an Arduino, so the first write waits out the bootloader."""
        with self._news:
            self._news.wait_for(lambda: not self._is_away)
            self._news.wait_for(lambda: not self._booting_seconds(), self._booting_seconds())
            if self._lost:
                raise self._lost
        self.port.write(data.encode() if isinstance(data, str) else data)

    def expect(self, pattern: AnyStr | re.Pattern[AnyStr], timeout: float = 5) -> re.Match[AnyStr]:
        """Wait for a regular expression, of text or of bytes, to appear after the last match.

        A match that more output could lengthen, such as a number, is given once it has ended or the board is quiet.
        """
        regex = re.compile(pattern)
        deadline = time.monotonic() + self._booting_seconds() + timeout
        with self._news:
            while True:
                self.port.wake()
                data = bytes(self._received[self._matched :])
                text: Any = data if isinstance(regex.pattern, bytes) else data.decode(errors="surrogateescape")
                found = regex.search(text)
                now = time.monotonic()
                if found and (now > self._heard_at + _QUIET_SECONDS or not _could_grow(found)):
                    taken: Any = text[: found.end()]
                    self._matched += len(taken if isinstance(taken, bytes) else taken.encode(errors="surrogateescape"))
                    return found
                if found and now > deadline + _QUIET_SECONDS:
                    raise self._not_printed(regex, "the match kept growing", data)
                if not found and (self._lost or now > deadline):
                    raise self._not_printed(regex, str(self._lost or f"not within {timeout:g} s"), data)
                self._news.wait(0.05)

    def close(self) -> None:
        self._closing = True
        self._reader.join()
        self.port.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _not_printed(self, regex: "re.Pattern[Any]", reason: str, unmatched: bytes) -> HarnessError:
        printed = as_text(unmatched[-1000:]) or "(nothing)"
        return HarnessError(f"{self.name} did not print {regex.pattern!r}: {reason}. Since the last match:\n{printed}")

    def _booting_seconds(self) -> float:
        """Return how much longer a bootloader may have the line. A line of text shows that the firmware has it."""
        if not self._may_be_arduino or self._line_at > self.port.opened_at:
            return 0
        return max(self.port.opened_at + _BOOTLOADER_SECONDS - time.monotonic(), 0)

    def _read(self) -> None:
        while not (self._closing or self._lost):
            try:
                data = self.port.read(1)
            except PortLost as error:
                self._await_port(error)
                continue
            if data:
                self._add(data)

    def _add(self, data: bytes) -> None:
        with self._news:
            self._received += data
            self._heard_at = time.monotonic()
            if b"\n" in data:
                self._line_at = self._heard_at
            if len(self._received) > _MOST_BYTES:
                del self._received[: _MOST_BYTES // 2]
                self._matched = max(self._matched - _MOST_BYTES // 2, 0)
            self._news.notify_all()

    def _await_port(self, error: PortLost) -> None:
        """Open the port again if it comes back, as a native USB port does after its board has restarted."""
        self._is_away = True
        deadline = time.monotonic() + RETURN_SECONDS
        is_back = False
        while not (is_back or self._closing or self.port.is_stand_in) and time.monotonic() < deadline:
            time.sleep(0.05)
            with contextlib.suppress(PortLost):
                is_back = self.port.reopen(0)
        with self._news:
            self._lost = None if is_back else error
            self._is_away = False
            self._news.notify_all()


def _may_be_avr(platform: Platform, image: Image | None) -> bool:
    if platform.core and traits_of(platform.core) is not avr.TRAITS:
        return False
    return image is None or image.traits is avr.TRAITS


def _could_grow(found: "re.Match[Any]") -> bool:
    """Whether a character or two more would change the match. One that its line has ended after is taken as it is."""
    text = found.string
    is_bytes = isinstance(text, bytes)
    newline = b"\n" if is_bytes else "\n"
    if newline in text[max(found.end() - 1, 0) :] or len(text) - found.end() > _LOOKAHEAD:
        return False
    tails = [*map(chr, range(256 if is_bytes else 128)), "+0", "-0"]  # the last two go on with an exponent
    for tail in tails:
        longer = found.re.match(text + (tail.encode("latin-1") if is_bytes else tail), found.start())
        if longer and longer.end() != found.end():
            return True
    return False
