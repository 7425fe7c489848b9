"""The text of firmware that has no agent."""

import contextlib
import os
import re
import threading
import time
from typing import Any, AnyStr, Self

from harness.board.places import WAIT_SECONDS, is_behind_probe, open_port, platform_at
from harness.board.port import RETURN_SECONDS, PortLost
from harness.errors import HarnessError
from harness.firmware.boards import Platform
from harness.firmware.image import Image
from harness.isa import avr
from harness.isa.sets import traits_of
from harness.text import as_text

_MOST_BYTES = 16 << 20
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
        self.port = open_port(platform, image, baud, bench, wait)
        try:
            if image and port == "bench" and self.port.flash(image.path):
                self.port.reset()  # with the port open, so that its first words are heard
        except BaseException:
            self.port.close()
            raise
        is_other_kind = (platform.core and traits_of(platform.core) is not avr.TRAITS) or (
            image and image.traits is not avr.TRAITS
        )
        self._may_be_arduino = not (self.port.is_stand_in or is_other_kind)
        self._received = bytearray()
        self._matched = 0
        self._heard_at = 0.0  # the last byte
        self._line_at = 0.0  # the last end of a line
        self._lost: PortLost | None = None
        self._is_away = False  # the port has vanished, and may come back
        self._closing = False
        self._news = threading.Condition()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def output(self) -> str:
        with self._news:
            return as_text(self._received)

    def write(self, data: str | bytes) -> None:
        """Opening its port restarts an Arduino, whose bootloader would swallow the first write. So that one waits."""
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
                if (self._lost and not found) or now > deadline + _QUIET_SECONDS * bool(found):
                    reason = "the match kept growing" if found else self._lost or f"not within {timeout:g} s"
                    printed = as_text(data[-1000:]) or "(nothing)"
                    raise HarnessError(
                        f"{self.name} did not print {regex.pattern!r}: {reason}. Since the last match:\n{printed}"
                    )
                self._news.wait(0.05)

    def close(self) -> None:
        self._closing = True
        self._reader.join()
        self.port.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _booting_seconds(self) -> float:
        """How much longer a bootloader may have the line. None prints a line, so one shows that the firmware runs."""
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
        """A native USB port vanishes when its board restarts."""
        self._is_away = True
        deadline = time.monotonic() + RETURN_SECONDS
        is_back = False
        while not (is_back or self._closing or self.port.is_stand_in) and time.monotonic() < deadline:
            time.sleep(0.05)
            with contextlib.suppress(PortLost):
                self.port.open()
                is_back = True
        with self._news:
            self._lost = None if is_back else error
            self._is_away = False
            self._news.notify_all()


def _could_grow(found: "re.Match[Any]") -> bool:
    """Whether a character or two more would change the match. One that its line has ended after is taken as it is."""
    text = found.string
    is_bytes = isinstance(text, bytes)
    if (b"\n" if is_bytes else "\n") in text[max(found.end() - 1, 0) :] or len(text) - found.end() > 8:
        return False
    for code in range(256 if is_bytes else 128):
        for tail in (chr(code), chr(code) + "0") if chr(code) in "+-" else (chr(code),):
            longer = found.re.match(text + (tail.encode("latin-1") if is_bytes else tail), found.start())
            if longer and longer.end() != found.end():
                return True
    return False
