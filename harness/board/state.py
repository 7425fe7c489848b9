"""The rules on a board's state. They need only a way to read its memory, and know nothing of the agent.

Every row of `model.run` must start from the same state, and a board cannot keep a copy of all its RAM. So it watches
its memory by checksums, learns what a prediction changes, and puts only that back after each row; this is its *upkeep*.
What an interrupt owns is left alone. What is too large to put back is *carried* from row to row, and must not show in
the outputs. A model's inputs and outputs that lie in variables are its *terminals*, which each row sets up by itself.
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from harness.board.spans import EMPTY, Span, between, in_pieces, merged, without
from harness.firmware.image import Image

HEAP = "the heap"

_UNNAMED = "memory that has no symbol"
_OWN_PREFIXES = ("mcu_agent_", "mcu_port_")
_MOST_HEAP_BYTES = 1 << 24  # a heap that seems larger lies in another RAM than the variables
_SCALAR_BYTES = 8  # an interrupt's variable of at most this size cannot also hold a model's state
_SMALL_BYTES = 64  # such variables are still put back when there is no room for all
_BLOCK_BYTES = 128  # large variables are watched in blocks of at least this size,
_MOST_BLOCKS = 48  # and in at most this many
_MOST_UNTRACED = 3  # changes that could not be traced to any variable, before the watch is given up


class BoardRam(ABC):
    """A way to read a board's RAM."""

    @abstractmethod
    def read(self, address: int, size: int) -> bytes: ...

    def sums(self, spans: Sequence[Span]) -> list[int]:
        """Return a checksum of each span, which is 0 for zeros. A board that can work them out itself should."""
        return [zlib.crc32(self.read(address, size)) ^ zlib.crc32(bytes(size)) for address, size in spans]


class Experiment(NamedTuple):
    """What a board does to find out who changed its memory."""

    restart: Callable[[], None]  # go to the state that the model starts from
    predict: Callable[[], None]  # run the row that made the change, and put nothing back
    idle: Callable[[], None]  # let interrupts run for longer than that row takes


class RamPart(NamedTuple):
    """A variable, the heap, or bytes between variables."""

    name: str
    span: Span


class Upkeep(NamedTuple):
    """What a board does after each row, so that the next starts from the same state."""

    copied: tuple[Span, ...] = ()  # put back from a copy
    zeroed: tuple[Span, ...] = ()  # put back by clearing
    watched: tuple[Span, ...] = ()  # must then be as they were at the start
    carried: tuple[str, ...] = ()  # the names of what may have changed and stays so


class OutputOverrun(Exception):
    """A prediction wrote into the variable `neighbour`, just past the end of `output`."""

    def __init__(self, output: Span, neighbour: str) -> None:
        self.output = output
        self.neighbour = neighbour


def heap_of(image: Image, memory: BoardRam, call: Callable[[int], int], rest_is_unused: bool) -> Span | None:
    """Return what malloc has taken so far, or None if that cannot be told.

    `call` calls a function pointer with a zero. Unless `rest_is_unused`, the firmware may have an allocator of its own
    in the RAM between its variables and its stack.
    """
    base = image.traits.ram_offset
    if (variable := image.address_of("__brkval")) is not None:
        end = int.from_bytes(memory.read(variable - base, image.word_bytes), "little")
    elif function := image.address_of("_sbrk") or image.address_of("sbrk"):
        end = call(image.code_pointer(function))
    else:
        return EMPTY if rest_is_unused else None
    if end in (0, 2**32 - 1):  # nothing has been taken, or nothing can be
        return EMPTY
    heap = between(image.stack_floor(base + end + 1) - base, end)
    return heap if heap.size < _MOST_HEAP_BYTES else None


def variables_of(image: Image, heap: Span) -> list[RamPart]:
    """Return all of the firmware's data but the agent's, the port's and the main stack, in order, without overlap."""
    wrap = 1 << 8 * image.word_bytes  # an AVR's ELF file moves RAM up, beyond what its pointers reach
    sections = [Span(s.address % wrap, s.size) for s in image.sections if s.in_ram and "stack" not in s.name.lower()]
    symbols = sorted(image.variables(), key=lambda symbol: (symbol.address, -symbol.size))
    found = [RamPart(HEAP, span) for span in without([heap], sections)]
    for section in merged(sections):
        covered_to = section.address
        for symbol in symbols:
            span = Span(symbol.address % wrap, symbol.size)
            if covered_to <= span.address < section.end:
                found.append(RamPart(_UNNAMED, between(covered_to, span.address)))
                if not any(prefix in symbol.name for prefix in _OWN_PREFIXES):
                    found.append(RamPart(symbol.display_name, span))
                covered_to = span.end
        found.append(RamPart(_UNNAMED, between(covered_to, section.end)))
    return sorted((part for part in found if part.span.size > 0), key=lambda part: part.span)


def blocks_of(span: Span) -> list[Span]:
    """Cut a variable into the *blocks* of whole words that each get a checksum."""
    even_share = -(-span.size // _MOST_BLOCKS)
    return in_pieces(span, max(_BLOCK_BYTES, even_share + -even_share % 4))


class Snapshot:
    """The checksums of some spans at one moment."""

    def __init__(self, memory: BoardRam, spans: Sequence[Span]) -> None:
        self.sums = dict(zip(spans, memory.sums(spans), strict=True))

    def differences(self, other: "Snapshot") -> list[Span]:
        """Return those of this snapshot's spans that have another checksum in the other, which must cover them."""
        return [span for span, value in self.sums.items() if other.sums[span] != value]


class Changes:
    """What is known about the memory that one function changes, from one state.

    `unwatchable` names memory whose place is unknown, and which is therefore always carried.
    """

    def __init__(self, variables: list[RamPart], stack_pointer: int, unwatchable: Sequence[str] = ()) -> None:
        self.fences_outputs = True  # a change just past an output is taken for an overrun
        self._variables = variables
        self._unwatchable = list(unwatchable)
        self._of_interrupts: set[RamPart] = set()  # scalars, such as a count of ticks
        # These are not ours to put back, yet may hold a model's state: an RTOS's heap holds the agent's stack.
        self._shared = {part for part in variables if part.span.address < stack_pointer <= part.span.end}
        # The blocks to put back, for each variable that the function changes.
        self._copied: dict[RamPart, set[Span]] = {}
        self._zeroed: dict[RamPart, set[Span]] = {}
        self._untraced = 0

    def choices(self, named: Sequence[Span], terminals: Sequence[Span]) -> Iterator[Upkeep]:
        """Yield ways to keep rows apart, best first. Each needs less room than the last, and all put `named` back."""
        changed = list(self._copied)
        if self._untraced < _MOST_UNTRACED:
            yield self._upkeep(named, terminals, changed)
            # An allocator's variables and its heap must go back together or not at all.
            if not any(variable.name == HEAP for variable in changed):
                cheap = [part for part in changed if part.span.size <= _SMALL_BYTES or not self._copied[part]]
                yield self._upkeep(named, terminals, cheap)
            yield self._upkeep(named, terminals, [])
        names = sorted({variable.name for variable in [*changed, *self._shared]}) or ["the firmware's memory"]
        yield Upkeep(copied=tuple(merged(named)), carried=tuple(names))

    def learn(self, memory: BoardRam, board: Experiment, terminals: Sequence[Span], outputs: Sequence[Span]) -> None:
        """Find out why watched memory has just changed. This leaves the board at the model's start.

        `outputs` are the terminals that the model fills. A change just past one of them raises OutputOverrun, unless
        it is a counter's.
        """
        variable_of = self._watched_blocks(terminals)
        as_found = Snapshot(memory, list(variable_of))
        board.restart()
        at_start = Snapshot(memory, list(variable_of))
        suspects = at_start.differences(as_found)
        suspect_variables = {variable_of[block] for block in suspects}
        fences = _fences(outputs if self.fences_outputs else [], suspect_variables, terminals)
        fences_at_start = Snapshot(memory, list(fences))

        board.predict()
        after_row = Snapshot(memory, suspects)
        fences_after_row = Snapshot(memory, list(fences))
        board.idle()
        changed_when_idle = after_row.differences(Snapshot(memory, suspects))
        broken_fences = fences_after_row.differences(fences_at_start)
        if broken_fences:  # the same row makes the same overrun, whereas a counter moves on
            board.predict()
            moving = fences_after_row.differences(Snapshot(memory, list(fences)))
            broken_fences = [fence for fence in broken_fences if fence not in moving]

        # A slow timer may fire just as long after this restart as it did during the prediction.
        board.restart()
        before_idling = Snapshot(memory, suspects)
        board.idle()
        changed_when_idle += before_idling.differences(Snapshot(memory, suspects))

        changed_by_row = after_row.differences(at_start)
        for variable in suspect_variables:
            blocks = [block for block in variable_of if variable_of[block] == variable]
            overrun = [fences[fence] for fence in broken_fences if fence.address == variable.span.address]
            if any(block in changed_when_idle for block in blocks):
                is_scalar = variable.span.size <= _SCALAR_BYTES
                self._leave_alone(variable, self._of_interrupts if is_scalar else self._shared)
            elif any(block in suspects and block not in changed_by_row for block in blocks):
                self._leave_alone(variable, self._shared)
            elif overrun:
                raise OutputOverrun(overrun[0], variable.name)
            else:  # zeros cost no room, so all of them go back, whether or not this row changed them
                self._zeroed[variable] = {block for block in blocks if not at_start.sums[block]}
                to_copy = (block for block in blocks if block in changed_by_row and at_start.sums[block])
                self._copied.setdefault(variable, set()).update(to_copy)
        if not suspects:
            self._untraced += 1

    def _watched_blocks(self, terminals: Sequence[Span]) -> dict[Span, RamPart]:
        """Return each block of the memory that is not left alone, with the variable that it is part of."""
        return {
            block: variable
            for variable in self._variables
            if variable not in self._of_interrupts and variable not in self._shared
            for span in without([variable.span], terminals)
            for block in blocks_of(span)
        }

    def _leave_alone(self, variable: RamPart, among: set[RamPart]) -> None:
        among.add(variable)
        self._copied.pop(variable, None)
        self._zeroed.pop(variable, None)

    def _upkeep(self, named: Sequence[Span], terminals: Sequence[Span], restored: list[RamPart]) -> Upkeep:
        """Return the upkeep that puts back `restored`, and carries the other variables that the function changes."""
        carried = [*self._shared, *(variable for variable in self._copied if variable not in restored)]
        left_alone = [variable.span for variable in [*carried, *self._of_interrupts]]
        copied = without([block for variable in restored for block in self._copied[variable]], terminals)
        zeroed = without([block for variable in restored for block in self._zeroed[variable]], [*terminals, *named])
        watched = without([variable.span for variable in self._variables], [*left_alone, *terminals])
        names = sorted({variable.name for variable in carried if without([variable.span], [*named, *terminals])})
        return Upkeep(tuple(merged([*copied, *named])), tuple(zeroed), tuple(watched), (*names, *self._unwatchable))


def _fences(outputs: Sequence[Span], variables: set[RamPart], terminals: Sequence[Span]) -> dict[Span, Span]:
    """Return the *fence* of each output that one of the variables follows, which is that variable's first bytes."""
    by_end = {output.end: output for output in outputs}
    return {
        fence: by_end[span.address]
        for _, span in variables
        if span.address in by_end
        for fence in without([Span(span.address, min(span.size, _SCALAR_BYTES))], terminals)
    }
