"""A session with the agent in a test build, over a serial line: greetings, restarts and the proof of its image."""

import contextlib
import time
from collections.abc import Sequence

from harness.board.bench import BenchBoard
from harness.board.link import Agent, Link, Reply, RunStatus, Silent, Write
from harness.board.places import claim
from harness.board.port import RETURN_SECONDS, LockedUp, PortLost, SerialLine
from harness.board.session import Crashed, Session
from harness.board.spans import EMPTY, Span
from harness.board.workspace import AgentStep, StepKind, Workspace
from harness.errors import HarnessError
from harness.firmware.boards import platform_named
from harness.firmware.image import Image
from harness.text import as_text

_START_SECONDS = 5  # for an agent to answer after a restart
_GREETING_SECONDS = 3
_FOR_MORE_ROOM = "raise buffer_bytes in board.toml, or MCU_AGENT_BUFFER_BYTES"


def greet(entry: BenchBoard) -> str | None:
    """Return why a bench's serial board does not answer, or None if it does. It is neither reset nor flashed."""
    try:
        with contextlib.closing(claim([entry], platform_named(entry.board, entry.folder), None, None, 0)) as port:
            assert isinstance(port, SerialLine)
            Link(port).hello(_GREETING_SECONDS, reset=False)
    except Silent:
        return "no agent answers; it has hung, holds other firmware or uses another baud rate"
    except HarnessError as error:
        return str(error)
    return None


class SerialSession(Session):
    """A session over a serial line. Making one connects, and flashes a board that holds another image if it can."""

    port: SerialLine

    def __init__(self, port: SerialLine, image: Image, timeout: float, clock_hz: float | None) -> None:
        super().__init__(port, image, timeout, clock_hz)
        self._link = Link(port)
        self._answers = True  # if not, asking the agent to restart itself would only waste time
        try:
            self.restart()
        except HarnessError as error:
            if isinstance(error, PortLost) or not port.flash(image.path):
                raise
            self.restart()

    def restart(self) -> None:
        self.loaded = None
        agent = self._hello() if self._answers else None
        if agent is None:
            self.port.reset()
            agent = self._hello()
        if agent is None and self.port.is_stale() and self.port.reopen():
            agent = self._hello()
        if agent is None:
            heard = f"\nIt sent: {as_text(self.port.output[-300:])}" if self.port.output else ""
            raise HarnessError(
                f"no agent answers on {self.port.name} at {self.port.baud} baud; flash {self.image.path}, "
                f"or if the board has hung, give it a reset command in the bench file{heard}"
            )
        if not self._is_of_our_image(agent):  # asked every time, as a crash or another tool may have changed the flash
            raise HarnessError(
                f"the firmware on {self.port.name} is not {self.image.path}; "
                "flash that, or give the bench file a flash command"
            )
        self.agent = agent
        self._answers = True

    def run(
        self, writes: Sequence[Write], rows: int, read: Span = EMPTY, cycles: float = 0, paints: Sequence[int] = ()
    ) -> Reply:
        crc_of_a_request = AgentStep(StepKind.SUM_FLASH, size=self.workspace.request_buffer.size)
        seconds = self.timeout + self.seconds_for(cycles + self.cycles_for([crc_of_a_request]))
        try:
            reply = self._link.exchange(writes, rows, read, seconds, paints)
        except Silent:
            self._answers = False
            cause = f"hang: no answer within {self.timeout:g} s; if it only needs longer, raise timeout="
            raise Crashed(None, cause, hung=True) from None
        except PortLost as error:
            self._answers = False
            if isinstance(error, LockedUp):
                raise Crashed(None, f"lock-up, as from a fault with no stack left: {error}") from None
            raise
        self.last_seconds = max(self._link.longest_wait, 0.001)
        if reply.status != RunStatus.OK:
            raise Crashed(reply)
        return reply

    def _hello(self) -> Agent | None:
        """Ask the agent to restart, and wait for it. A native USB port vanishes with the reset, and comes back."""
        deadline = time.monotonic() + RETURN_SECONDS
        while True:
            try:
                return self._link.hello(_START_SECONDS, reset=True)
            except Silent:
                return None
            except PortLost:
                if time.monotonic() > deadline or not self.port.reopen():
                    raise

    def _is_of_our_image(self, agent: Agent) -> bool:
        # Ask nothing of an agent that is plainly another image's, since our addresses could make it fault.
        image = self.image
        yardstick = image.function_at(image.traits.code_address(agent.yardstick))
        if not (yardstick and yardstick.name.startswith("mcu_agent_yardstick")) or agent.word_bytes != image.word_bytes:
            return False
        self.workspace = Workspace(agent, image, _FOR_MORE_ROOM)
        try:
            return self.holds_image()
        except Crashed:
            return False
