"""Turn a plan into the agent's job: a layout of its workspace, and the steps that it takes for each row."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from harness.board.link import Agent
from harness.calling.plan import ABIS, VALUE_OFFSET, Argument, Plan, Role, linked
from harness.calling.slots import Word
from harness.calling.values import Array
from harness.errors import HarnessError
from harness.firmware.image import Image

Span = tuple[int, int]  # address and size

_SLOTS = 16  # of words, and of floats
_GUARD, _GUARD_BYTES = 0xA5, 4


class Kind(enum.IntEnum):
    CALL = 0
    GATHER = enum.auto()
    SCATTER = enum.auto()
    FILL = enum.auto()
    GUARD = enum.auto()
    SUM = enum.auto()
    WATCH = enum.auto()
    SUM_FLASH = enum.auto()


@dataclass(frozen=True)
class Step:
    kind: Kind
    to: int = 0
    source: int = 0
    size: int = 0
    stride: int = 0
    subject: str = ""  # what it guards, for the message if it fails


class Workspace:
    """The layout of `struct job` in mcu_agent.c."""

    def __init__(self, agent: Agent, image: Image) -> None:
        self.word = word = agent.word_bytes
        self.start, self.end = agent.workspace, agent.workspace + agent.workspace_bytes
        self.words = self.start + 5 * word
        self.floats = self.words + _SLOTS * word
        self.ticks = self.floats + (4 * _SLOTS if image.abi == "aapcs-vfp" else 0)
        self.value = self.ticks + 4
        self.steps = self.value + 8
        self.wide_value = image.address_of("mcu_agent_floats")  # s0 to s7 after a call
        self._abi = ABIS[image.abi]
        self.stack: Span = (0, 0)  # floor and top

    def after(self, steps: int) -> int:
        return self.steps + 5 * self.word * steps

    def pack(self, steps: Sequence[Step], function: int = 0, returns_float: bool = False, slots: bytes = b"") -> bytes:
        floor, top = self.stack if function else (0, 0)
        head = self._words([function, returns_float, floor, top, len(steps)])
        body = slots.ljust(self.steps - self.words, b"\0")
        return head + body + b"".join(self._words([s.kind, s.to, s.source, s.size, s.stride]) for s in steps)

    def slot(self, word: Word) -> int:
        if isinstance(word, int):
            registers: int = self._abi.registers
            if word >= (most := 4 * (_SLOTS - registers)):
                raise HarnessError(f"a board passes {most} bytes of arguments on the stack at most; pass an array")
            return self.words + 4 * registers + word
        number = int(word[1:])
        return (
            self.floats + 4 * number if word[0] == "s" else self.words + (24 - number if self.word == 2 else 4 * number)
        )

    def value_at(self, plan: Plan) -> int:
        if plan.value_bytes <= 8:
            return self.value + (int(str(plan.value_words[0])[1:]) - 18 if self.word == 2 else 0)
        if self.wide_value is None:
            raise HarnessError(f"this agent cannot return the struct of {plan.function.name}; update mcu_agent.c")
        return self.wide_value

    def _words(self, values: list[int]) -> bytes:
        return b"".join((value % (1 << 8 * self.word)).to_bytes(self.word, "little") for value in values)


@dataclass
class Job:
    plan: Plan
    packed: bytes = b""
    steps: list[Step] = field(default_factory=list)
    returns_float: bool = False
    first_writes: list[tuple[int, bytes]] = field(default_factory=list)  # these and the first steps come once per run
    first_steps: list[Step] = field(default_factory=list)
    inputs: list[tuple[int, int, int]] = field(default_factory=list)  # address, and its bytes of a row
    pointers: list[tuple[int, Array]] = field(default_factory=list)  # to put into every row
    returned: list[tuple[int, int]] = field(default_factory=list)  # offset in a result and size, of what comes back
    results: int = 0
    result_bytes: int = 0
    most_rows: int = 1

    @property
    def checksum_cycles(self) -> int:
        """Roughly what watching the firmware's variables adds to each row."""
        return 30 * sum(step.size for step in self.steps if step.kind is Kind.WATCH)

    def writes(self, rows: Array) -> list[tuple[int, bytes]]:
        rows = linked(rows, self.pointers)
        return [(address, rows[:, start:end].tobytes()) for address, start, end in self.inputs]

    def unpack(self, data: bytes) -> tuple[Array, Array]:
        """The ticks of each row, and its result but for the counts."""
        rows = np.frombuffer(data, np.uint8).reshape(-1, self.result_bytes)
        records = np.zeros((len(rows), self.plan.result.itemsize), np.uint8)
        start = 4
        for offset, size in self.returned:
            records[:, offset : offset + size] = rows[:, start : start + size]
            start += size
        return rows[:, :4].copy().view("<u4")[:, 0], records.view(self.plan.result)[:, 0]


def make_job(
    plan: Plan, given: bytes, space: Workspace, restored: list[Span] | None, watched: list[Span], function: int
) -> Job:
    """After each row, `watched` must be unchanged, and `restored` and the constants are put back. None is a stream."""
    job = Job(plan, returns_float=any(str(word).startswith("s") for word in plan.value_words))
    most_steps = (
        3
        + len(watched)
        + len(restored or ())
        + sum(4 if a.form.by_pointer else len(a.words) or 2 for a in plan.arguments)
    )
    free = space.after(most_steps)

    def take(size: int) -> int:
        nonlocal free
        start = free + -free % 4
        free = start + size
        return start

    slots = bytearray(space.steps - space.words)
    gathered, before, after = [], [], []  # gathered: home, offset in the row, size
    homes: dict[Argument, int] = {}
    for argument in plan.buffers:
        name, nbytes, fence = argument.form.name, argument.form.nbytes, take(_GUARD_BYTES)
        homes[argument] = home = take(nbytes + _GUARD_BYTES)
        what = f"argument {name} ({nbytes:,} bytes)"
        guards = [
            (fence, f"underrun: write before the start of {what}"),
            (home + nbytes, f"overrun: write past the end of {what}"),
        ]
        job.first_steps += [Step(Kind.FILL, address, _GUARD, _GUARD_BYTES) for address, _ in guards]
        after += [Step(Kind.GUARD, address, _GUARD, _GUARD_BYTES, subject=f"buffer {text}") for address, text in guards]
    constants = linked(np.frombuffer(given, np.uint8), plan.pointers(Role.CONSTANT, homes)).tobytes()
    job.pointers = plan.pointers(Role.INPUT, homes)

    sent = [(space.ticks, 4)]
    if plan.value_words:
        sent.append((space.value_at(plan), plan.value_bytes))
        job.returned.append((VALUE_OFFSET, plan.value_bytes))
    changeable = []
    for argument in plan.buffers + plan.in_place:
        form, home = argument.form, plan.address(argument, homes)
        if form.role is Role.INPUT:
            gathered.append((home, argument.offset, form.nbytes))
        elif form.role is Role.CONSTANT:
            job.first_writes.append((home, constants[argument.offset :][: form.nbytes]))
            changeable += [] if form.read_only else [(home, form.nbytes)]
        elif form.by_pointer:
            before.append(Step(Kind.FILL, home, 0, form.nbytes))
        else:  # an output that the function may leave as it found it
            changeable.append((home, form.nbytes))
        if form.role is Role.OUTPUT:
            sent.append((home, form.nbytes))
            job.returned.append((argument.offset, form.nbytes))
    for argument in plan.arguments:
        for number, word in enumerate(argument.words):
            slot, offset = space.slot(word), argument.offset + number * space.word
            if argument.form.role is Role.INPUT and not argument.form.by_pointer:
                gathered.append((slot, offset, space.word))
                continue
            data = homes[argument].to_bytes(4, "little") if argument.form.by_pointer else constants[offset:]
            slots[slot - space.words : slot - space.words + space.word] = data[: space.word]

    for address, size in watched:
        job.first_steps.append(Step(Kind.SUM, take(4), address, size))
        after.append(Step(Kind.WATCH, job.first_steps[-1].to, address, size))
    for address, size in [] if restored is None else restored + changeable:
        job.first_steps.append(Step(Kind.GATHER, take(size), address, size))
        after.append(Step(Kind.GATHER, address, job.first_steps[-1].to, size))

    job.result_bytes, row_bytes = sum(size for _, size in sent), plan.row_bytes

    room = space.end - free - 8
    if room < job.result_bytes:
        raise HarnessError(
            f"{plan.function.name} needs {free + 8 + job.result_bytes - space.start:,} bytes of the agent's workspace, "
            f"which has {space.end - space.start:,}; raise buffer_bytes in board.toml, or MCU_AGENT_BUFFER_BYTES"
        )
    job.most_rows = min(max(room // (row_bytes + job.result_bytes), 1), 0xFFFF)
    if job.most_rows == 1:  # no room for a queue, so the host writes each input to its home
        job.inputs = [(home, offset, offset + size) for home, offset, size in gathered]
    else:
        queue = take(job.most_rows * row_bytes)
        job.inputs = [(queue, 0, row_bytes)]
        before += [Step(Kind.GATHER, home, queue + offset, size, row_bytes) for home, offset, size in gathered]
    job.results = to = take(job.most_rows * job.result_bytes)
    job.steps = [*before, Step(Kind.CALL)]
    for address, size in sent:
        job.steps.append(Step(Kind.SCATTER, to, address, size, job.result_bytes))
        to += size
    job.steps += after
    assert max(len(job.steps), len(job.first_steps)) <= most_steps
    job.packed = space.pack(job.steps, function, job.returns_float, bytes(slots))
    return job
