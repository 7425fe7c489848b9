"""A session with the agent in a test build, over a serial line: greetings, restarts and the proof of its image."""

import contextlib
import time
from collections.abc import Sequence

from harness.board.bench import BenchBoard, claim
from harness.board.link import Agent, Link, Reply, RunStatus, Silent
from harness.board.port import RETURN_SECONDS, LockedUp, Port, PortLost
from harness.board.session import MARGIN, Crashed, Session
from harness.board.spans import Span
from harness.board.workspace import AgentStep, StepKind, Workspace
from harness.errors import HarnessError
from harness.firmware.boards import platform_named
from harness.firmware.image import Image
from harness.text import as_text

_START_SECONDS = 5


def greet(entry: BenchBoard) -> str | None:
    """Why a bench board does not answer, or None if it does. It is neither reset nor flashed."""
    try:
        with contextlib.closing(claim([entry], platform_named(entry.board, entry.folder), None, None, 0)) as port:
            Link(port).hello(3, reset=False)
    except Silent:
        return "no agent answers; it has hung, holds other firmware or uses another baud rate"
    except HarnessError as error:
        return str(error)
    return None


class SerialSession(Session):
    """Making one connects to the board, and flashes it if it holds another image and can be flashed."""

    def __init__(self, port: Port, image: Image, timeout: float, clock_hz: float | None) -> None:
        super().__init__(port, image, timeout, clock_hz)
        self._link = Link(port)
        self._answers = True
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
                f"no agent answers on {self.port.name} at {self.port.baud} baud; flash {self._image.path}, "
                f"or if the board has hung, give it a reset command in the bench file{heard}"
            )
        self._check_image(agent)  # every time: a crash or another tool may have changed the flash
        self.agent = agent
        self._answers = True

    def run(
        self,
        writes: Sequence[tuple[int, bytes]],
        rows: int,
        read: Span = (0, 0),
        cycles: float = 0,
        paint: Sequence[int] = (),
    ) -> Reply:
        cycles += self.cycles_for([AgentStep(StepKind.SUM_FLASH, size=self.space.frame[1])])  # for the CRC of a frame
        try:
            reply = self._link.exchange(writes, rows, read, self.timeout + MARGIN * cycles / self.clock_hz, paint)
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

    def _check_image(self, agent: Agent) -> None:
        image = self._image
        # Ask nothing of another image's agent, since our addresses could make it fault.
        yardstick = image.function_at(image.traits.code_address(agent.yardstick))
        same = (
            bool(yardstick and yardstick.name.startswith("mcu_agent_yardstick"))
            and agent.word_bytes == image.word_bytes
        )
        if same:
            self.space = Workspace(agent, image)
            try:
                same = self.holds_image()
            except Crashed:
                same = False
        if not same:
            raise HarnessError(
                f"the firmware on {self.port.name} is not {image.path}; "
                "flash that, or give the bench file a flash command"
            )
