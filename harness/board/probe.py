"""A board behind a debug probe: the connection to the probe's GDB server, and halting and resetting the core."""

import contextlib
import socket
import subprocess
import tempfile
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.board.port import Port, PortLost
from harness.board.processes import start_child
from harness.errors import HarnessError
from harness.gdb.client import Client
from harness.gdb.packets import Channel, Disconnected, Refused, StopPoint
from harness.text import as_text

SCHEME = "gdb://"

_NOMINAL_BAUD = 1_000_000  # as if it were a serial line; checks size their work by this
_CONNECT_SECONDS = 5
_SERVER_SECONDS = 30  # for a server that we have started to listen
# The first is OpenOCD's, pyOCD's and probe-rs's, the second QEMU's, and the last J-Link's.
_RESET_COMMANDS = ("reset halt", "system_reset", "reset")
_MARKED_PC = 0x1234_5678  # put into the PC, to see whether a command resets the core
_NEEDED_REGISTERS = {*(f"r{number}" for number in range(13)), "sp", "lr", "pc", "xpsr"}


class _ServerProcess:
    """A GDB server that a bench file has us start."""

    def __init__(self, words: Sequence[str], folder: Path | None) -> None:
        self.words = list(words)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts until `stop`)
        try:
            self._process = start_child(words, stdout=self._log, stderr=self._log, cwd=folder)
        except OSError as error:
            self._log.close()
            raise HarnessError(f"cannot run {self.words}: {error}; correct the bench file") from None

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def last_words(self) -> str:
        """Return the end of what the server has printed, in a form to append to a message."""
        self._log.seek(0)
        return f"\n{self.words} printed:\n{as_text(self._log.read()[-1000:])}".rstrip()

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._log.close()


class Probe(Port):
    """The connection to a probe's GDB server at `url`. Closing it leaves the board reset and running.

    `server` is the command that starts the server in `folder`, if that is for us to do. `locks` are held until the end.
    """

    cycle_source = "measured by DWT, through a debug probe"

    def __init__(
        self, name: str, url: str, server: Sequence[str], folder: Path | None, locks: contextlib.ExitStack
    ) -> None:
        super().__init__(name, _NOMINAL_BAUD)
        self._url = url
        self._server_words = server
        self._folder = folder
        self._locks = locks
        self._server: _ServerProcess | None = None
        self._client: Client | None = None
        self._is_lost = False  # if so, closing does not connect again only to reset the board
        self._points: list[StopPoint] = []
        self._reset_commands: Sequence[str] = _RESET_COMMANDS  # only the one that works, once that is known
        try:
            self._connect()
        except BaseException:
            self._is_lost = True
            self.close()
            raise

    @contextlib.contextmanager
    def talking(self) -> Iterator[Client]:
        """Give the client, connected again if need be, and turn the protocol's errors into those that users see."""
        if self._client is None:
            self._connect()
        client = self._client
        assert client is not None
        try:
            yield client
        except Refused as refusal:
            raise HarnessError(
                f"the GDB server of {self.name} refused a request: {refusal}; check that the board has power, "
                "and is neither locked nor held in reset"
            ) from None
        except Disconnected as error:
            self._hang_up()
            self._is_lost = True
            raise PortLost(
                f"lost the connection to {self.name}: {error}; check the probe, its server and the board's power"
                f"{self._servers_words()}"
            ) from None
        except KeyboardInterrupt:
            if not client.is_running:  # a reply may be on its way, which would be taken for the next request's
                self._hang_up()
            raise
        finally:
            self.keep_text(client.output)
            client.output.clear()

    def set_points(self, needed: Sequence[StopPoint], welcome: Sequence[StopPoint] = ()) -> None:
        """Replace all breakpoints. A core has few for flash, so those that are only `welcome` may be left out."""
        with self.talking() as client:
            while self._points:
                with contextlib.suppress(Refused):  # a server may have dropped it at a reset
                    client.remove(self._points.pop())
            for point in dict.fromkeys([*needed, *welcome]):
                try:
                    client.insert(point)
                    self._points.append(point)
                except Refused as refusal:
                    if point in needed:
                        raise HarnessError(
                            f"{self.name} cannot set a breakpoint at {point.address:#010x} beside {len(self._points)} "
                            f"others: {refusal}; if boot= names a place with many copies, choose another"
                        ) from None

    def reset(self) -> None:
        """Reset the chip, and leave its core halted with no breakpoints."""
        with self.talking() as client:
            if client.is_running:
                client.halt()
            self.set_points([])
            before = client.register("pc")
            client.set_register("pc", _MARKED_PC)
            for command in self._reset_commands:
                client.monitor(command)
                if client.register("pc") != _MARKED_PC:
                    self._reset_commands = [command]
                    return
            client.set_register("pc", before)
        raise HarnessError(
            f"the GDB server of {self.name} did not reset the chip for any of the monitor commands "
            f"{', '.join(map(repr, self._reset_commands))}; check how the server is set up to reset it"
        )

    def close(self) -> None:
        try:
            if not self._is_lost:
                with contextlib.suppress(HarnessError):  # it would hide why the tests failed
                    self._let_go()
        finally:
            self._is_lost = True
            self._hang_up()
            self._stop_server()
            self._locks.close()

    def _let_go(self) -> None:
        self.reset()
        with self.talking() as client:
            client.monitor("resume")  # OpenOCD leaves the core halted when a client detaches; the others let it run
            client.detach()

    def _open_socket(self) -> socket.socket:
        """Connect to the server, after starting it if it is ours."""
        address = _address_in(self._url)
        if self._server_words:
            self._stop_server()
            self._server = _ServerProcess(self._server_words, self._folder)
        deadline = time.monotonic() + _SERVER_SECONDS
        while True:
            try:
                return socket.create_connection(address, _CONNECT_SECONDS)
            except OSError as error:
                if self._server is None or self._server.has_ended or time.monotonic() > deadline:
                    advice = self._servers_words() or "; start it, or correct the address"
                    raise PortLost(f"no GDB server answers at {self._url}: {error}{advice}") from None
            time.sleep(0.05)

    def _connect(self) -> None:
        self._channel = Channel(self._open_socket())
        client = Client(self._channel)
        self._client = client
        try:
            client.connect()
        except (Refused, Disconnected) as error:
            self._hang_up()
            raise PortLost(
                f"the server at {self._url} gives no access to a core: {error}. Check that this is its port for GDB, "
                "that no other debugger is attached, and that the chip has power and is not locked"
                f"{self._servers_words()}"
            ) from None
        if not client.registers.keys() >= _NEEDED_REGISTERS:
            self._hang_up()
            raise HarnessError(f"the core at {self._url} is no Cortex-M; correct the address")
        self._is_lost = False

    def _servers_words(self) -> str:
        return self._server.last_words() if self._server else ""

    def _hang_up(self) -> None:
        if self._client:
            self._channel.close()
        self._client = None

    def _stop_server(self) -> None:
        if self._server:
            self._server.stop()
        self._server = None


def _address_in(url: str) -> tuple[str, int]:
    """Return the host and the port. Neither has a default, so that nothing is reached but what the user has named."""
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        if parts.hostname and parts.port and not (parts.path.strip("/") or parts.query or parts.username):
            return parts.hostname, parts.port
    raise HarnessError(f"expected {SCHEME}HOST:PORT, such as {SCHEME}127.0.0.1:3333; got {url!r}")
