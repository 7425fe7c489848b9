"""The agent's workspace as the host sees it: `struct job` of mcu_agent.c, its registers and its steps.

The *workspace* is the RAM in which the agent holds its job, and after that all the data that the job uses. To *paint*
memory is to fill it with one byte, so that a later write shows.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from harness.board.link import Agent, Write
from harness.board.spans import Span
from harness.errors import HarnessError
from harness.firmware.abi import Location
from harness.firmware.image import Image

MASK = "mask"  # stands for the interrupt mask among the names of registers
TICKS_BYTES = 4  # of a reading of the counter
SUM_BYTES = 4  # of a checksum

_NO_LIMIT = 2**32 - 1  # on the ticks of a run
_STEP_WORDS = 5


class StepKind(enum.IntEnum):
    """What a step does; docs/protocol.md has the details.

    An outer step is taken before and after the rows of a run. The second time, FILL, PAINT and SUM each act as the
    kind that follows them, which checks on their work.
    """

    CALL = 0
    GATHER = enum.auto()  # copy from a place that moves on with each row
    SCATTER = enum.auto()  # copy to such a place, and fail unless that was paint
    COMPARE = enum.auto()
    SUM_FLASH = enum.auto()
    FILL = enum.auto()  # with the word `source`
    SURVEY = enum.auto()  # note the first address that is no longer so filled, and fill again
    PAINT = enum.auto()  # with the run's number
    GUARD = enum.auto()  # fail unless the paint is whole
    SUM = enum.auto()  # store a checksum
    WATCH = enum.auto()  # fail unless the checksum is still the stored one


class Breach(enum.Enum):
    """What the firmware has done if a step fails."""

    STRAY_WRITE = enum.auto()  # it wrote outside the call's buffers
    REGISTER = enum.auto()  # it changed a register that it must preserve
    CONST_INPUT = enum.auto()  # it changed a const argument
    VARIABLE = enum.auto()  # it changed a variable that is not yet put back


class AgentStep(NamedTuple):
    """One thing that the agent does. The last two fields stay on the host."""

    kind: StepKind
    to: int = 0  # an address
    source: int = 0  # an address, or the word to fill with
    size: int = 0  # in bytes
    stride: int = 0  # the bytes by which an address moves on with each row
    breach: Breach = Breach.STRAY_WRITE
    subject: str = ""  # the name of the argument that it watches


class Workspace:
    """The addresses of the job's fields, and the bytes of a job."""

    def __init__(self, agent: Agent, image: Image, advice: str) -> None:
        traits = image.traits
        self.advice = advice  # on how to make it larger
        self.word_bytes = agent.word_bytes
        self.start = agent.workspace
        self.end = agent.workspace + agent.workspace_bytes
        self.request_buffer = Span(agent.workspace - agent.frame_bytes, agent.frame_bytes)

        preserved = [*traits.preserved, *(traits.preserved_floats if agent.has_fpu else ())]
        self._register_names = [*traits.arguments, *preserved, *(traits.float_arguments if agent.has_fpu else ())]
        self._register_bytes = traits.register_bytes
        self._stacked_bytes = traits.stacked_argument_bytes
        # Where, within one set of registers, lie those that a function must preserve.
        self.preserved = Span(len(traits.arguments) * self._register_bytes, len(preserved) * self._register_bytes)

        # The fields of `struct job`, in order. The host writes all from `stacked` on.
        registers_bytes = len(self._register_names) * self._register_bytes
        self.total = self.start  # the sum of all bytes that the run has scattered
        self.ticks = self.total + SUM_BYTES  # of the last call
        self.after = self.ticks + TICKS_BYTES  # the registers as the last call left them
        self.stacked = self.after + registers_bytes  # the arguments that go on the stack
        self.before = self.stacked + self._stacked_bytes  # the registers as a call gets them
        self.header = self.before + registers_bytes  # a limit in ticks, the function, and two counts of steps
        self.steps = self.header + TICKS_BYTES + 3 * self.word_bytes
        self.step_bytes = _STEP_WORDS * self.word_bytes

    def end_of(self, steps: int) -> int:
        """Return the first address after a job of so many steps."""
        return self.steps + self.step_bytes * steps

    def pack(
        self,
        each: Sequence[AgentStep],
        outer: Sequence[AgentStep] = (),
        function: int = 0,
        arguments: bytes = b"",
        most_ticks: int = _NO_LIMIT,
    ) -> Write:
        """Return the write that loads a job. `each` is taken for every row, and `outer` before and after them all."""
        words = [function, len(outer), len(outer) + len(each)]
        for step in [*outer, *each]:
            words += [step.kind, step.to, step.source, step.size, step.stride]
        wrap = 1 << 8 * self.word_bytes
        body = b"".join((word % wrap).to_bytes(self.word_bytes, "little") for word in words)
        return self.header - len(arguments), arguments + most_ticks.to_bytes(TICKS_BYTES, "little") + body

    def leftovers(self, seed: int) -> bytearray:
        """Return stacked arguments and registers that all differ, and that no function is likely to compute."""
        data = bytearray(0x80 | (seed + 37 * n + n // 128) % 127 for n in range(self.header - self.stacked))
        if self.word_bytes == 2:  # avr-gcc keeps r1 at zero
            offset = self.argument_at("r1") - self.stacked
            data[offset : offset + 2] = bytes(2)
        return data

    def argument_at(self, location: Location) -> int:
        """Return the address from which the agent loads a word of the arguments."""
        if isinstance(location, str):
            return self.before + self._offset_of(location)
        if location >= self._stacked_bytes:
            raise HarnessError(
                f"a board passes {self._stacked_bytes} bytes of arguments on the stack at most; pass an array"
            )
        return self.stacked + location

    def result_at(self, register: Location) -> int:
        """Return the address at which the agent stores a register after the call."""
        return self.after + self._offset_of(str(register))

    def changed_registers(self, before: bytes, after: bytes) -> list[str]:
        """Return the names of the registers that differ between two readings of those that must be preserved."""
        names = [
            self._register_names[(self.preserved.address + offset) // self._register_bytes]
            for offset, (old, new) in enumerate(zip(before, after, strict=True))
            if old != new
        ]
        return list(dict.fromkeys(names))

    def _offset_of(self, register: str) -> int:
        return self._register_names.index(register) * self._register_bytes


def repeated(byte: int) -> int:
    """Return the word with which FILL and SURVEY paint one byte."""
    return byte * 0x0101_0101
