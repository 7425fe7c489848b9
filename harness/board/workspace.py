"""The agent's workspace as the host sees it: `struct job` of mcu_agent.c, its registers and its steps."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from harness.board.link import Agent
from harness.board.spans import Span
from harness.calling.plan import Plan
from harness.calling.slots import Location
from harness.errors import HarnessError
from harness.firmware.image import Image

NO_LIMIT = 2**32 - 1  # on the ticks of a run


class StepKind(enum.IntEnum):
    """What a step does; docs/protocol.md has the table."""

    CALL = 0
    GATHER = enum.auto()
    SCATTER = enum.auto()
    COMPARE = enum.auto()
    SUM_FLASH = enum.auto()
    FILL = enum.auto()
    SURVEY = enum.auto()
    PAINT = enum.auto()
    GUARD = enum.auto()
    SUM = enum.auto()
    WATCH = enum.auto()


class Breach(enum.Enum):
    """What it means if a step fails."""

    STRAY_WRITE = enum.auto()
    REGISTER = enum.auto()
    CONST_INPUT = enum.auto()
    VARIABLE = enum.auto()


class AgentStep(NamedTuple):
    """One thing that the agent does. The last two fields stay on the host."""

    kind: StepKind
    to: int = 0
    source: int = 0
    size: int = 0
    stride: int = 0
    finding: Breach = Breach.STRAY_WRITE
    subject: str = ""  # the argument that it watches


class Workspace:
    """The addresses of the job's fields, and the bytes of a job."""

    def __init__(self, agent: Agent, image: Image) -> None:
        self.word = word = agent.word_bytes
        self.advice = "raise buffer_bytes in board.toml, or MCU_AGENT_BUFFER_BYTES"  # for when it is too small
        self.start = agent.workspace
        self.end = agent.workspace + agent.workspace_bytes
        self.frame: Span = (agent.workspace - agent.frame_bytes, agent.frame_bytes)
        traits = image.traits
        arguments = traits.arguments
        kept = traits.preserved + traits.preserved_floats * agent.has_fpu
        self._names = [*arguments, *kept, *traits.float_arguments * agent.has_fpu]
        self._register_bytes = traits.register_bytes
        self._stacked_bytes = traits.interrupt_frame_bytes
        # Where, among the registers, lie those that a function must preserve.
        self.kept: Span = (len(arguments) * self._register_bytes, len(kept) * self._register_bytes)
        self.first_argument = traits.first_argument
        self.first_result = traits.first_result

        registers = len(self._names) * self._register_bytes
        self.total = self.start
        self.ticks = self.start + 4
        self.after = self.start + 8
        self.given = self.after + registers  # the host writes the job from here on, stacked arguments first
        self.before = self.given + self._stacked_bytes
        self.header = self.before + registers
        self.steps = self.header + 4 + 3 * word

    def end_of(self, steps: int) -> int:
        """The first address after a job of so many steps."""
        return self.steps + 5 * self.word * steps

    def pack(
        self,
        each: Sequence[AgentStep],
        outer: Sequence[AgentStep] = (),
        function: int = 0,
        arguments: bytes = b"",
        most_ticks: int = NO_LIMIT,
    ) -> tuple[int, bytes]:
        """The write that loads a job. `each` is taken for every row, and `outer` before and after them all."""
        words = [function, len(outer), len(outer) + len(each), *(n for step in [*outer, *each] for n in step[:5])]
        body = b"".join((value % (1 << 8 * self.word)).to_bytes(self.word, "little") for value in words)
        return self.header - len(arguments), arguments + most_ticks.to_bytes(4, "little") + body

    def leftovers(self, first: int) -> bytearray:
        """Stacked arguments and registers that all differ, and that no function is likely to compute."""
        data = bytearray(0x80 | (first + 37 * n + n // 128) % 127 for n in range(self.header - self.given))
        if self.word == 2:  # avr-gcc keeps r1 at zero
            at = self.slot("r1") - self.given
            data[at : at + 2] = bytes(2)
        return data

    def slot(self, word: Location) -> int:
        """Where a word of the arguments goes."""
        if isinstance(word, str):
            return self.before + self._offset(word)
        if word >= self._stacked_bytes:
            raise HarnessError(
                f"a board passes {self._stacked_bytes} bytes of arguments on the stack at most; pass an array"
            )
        return self.given + word

    def result(self, register: Location) -> int:
        """Where a register is after the call."""
        return self.after + self._offset(str(register))

    def value_at(self, plan: Plan) -> int:
        return self.result(plan.value_words[0])

    def changed_registers(self, before: bytes, after: bytes) -> list[str]:
        """The names of those that differ between two readings of the kept registers."""
        offsets = [self.kept[0] + n for n, (old, new) in enumerate(zip(before, after, strict=True)) if old != new]
        return list(dict.fromkeys(self._names[offset // self._register_bytes] for offset in offsets))

    def _offset(self, register: str) -> int:
        return self._names.index(register) * self._register_bytes
