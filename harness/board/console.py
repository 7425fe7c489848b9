"""The text of firmware that has no agent."""

import os
import re
import threading
from typing import Self

from harness.board.places import WAIT_SECONDS, open_port, platform_at
from harness.board.port import PortLost
from harness.errors import HarnessError
from harness.firmware.boards import Platform
from harness.firmware.image import Image
from harness.target import as_text

_MOST_BYTES = 16 << 20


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
        platform, image = platform_at(board, port), None if elf is None else Image(elf)
        self.name = str(platform)
        self.port = open_port(platform, image, baud, bench, wait)
        try:
            if image and port == "bench" and self.port.flash(image.path):
                self.port.reset()  # with the port open, so that its first words are heard
        except BaseException:
            self.port.close()
            raise
        self._received = bytearray()
        self._matched = 0
        self._lost: PortLost | None = None
        self._closing = False
        self._news = threading.Condition()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def output(self) -> str:
        with self._news:
            return as_text(self._received)

    def write(self, data: str | bytes) -> None:
        self.port.write(data.encode() if isinstance(data, str) else data)

    def expect(self, pattern: str, timeout: float = 5) -> re.Match[str]:
        """Wait for a regular expression to appear after the last match."""
        regex, found = re.compile(pattern), None

        def settled() -> bool:
            nonlocal found
            found = regex.search(self._received[self._matched :].decode(errors="surrogateescape"))
            return bool(found or self._lost)

        with self._news:
            self._news.wait_for(settled, timeout)
            if found is None:
                printed = as_text(self._received[self._matched :][-1000:]) or "(nothing)"
                reason = self._lost or f"not within {timeout:g} s"
                raise HarnessError(f"{self.name} did not print {pattern!r}: {reason}. Since the last match:\n{printed}")
            self._matched += len(found.string[: found.end()].encode(errors="surrogateescape"))
            return found

    def close(self) -> None:
        self._closing = True
        self._reader.join()
        self.port.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self) -> None:
        while not (self._closing or self._lost):
            try:
                data = self.port.read(1)
            except PortLost as error:
                data, self._lost = b"", error
            with self._news:
                self._received += data
                if len(self._received) > _MOST_BYTES:
                    del self._received[: _MOST_BYTES // 2]
                    self._matched = max(self._matched - _MOST_BYTES // 2, 0)
                self._news.notify_all()
