"""The rules on a board's state. They need only a way to read its memory, and know nothing of the agent.

Every row of `model.run` must start from the same state, and a board cannot keep a copy of all its RAM. So it watches
its memory by checksums, learns what a prediction changes, and puts only that back after each row. What an interrupt
owns is left alone. What is too large to put back is *carried* from row to row, and must not show in the outputs.
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from harness.board.spans import Span, in_pieces, merged, without
from harness.firmware.image import Image

HEAP = "the heap"

_OWN_PREFIXES = ("mcu_agent_", "mcu_port_")
_SCALAR_BYTES = 8  # an interrupt's variable of at most this size cannot also hold a model's state
_SMALL_BYTES = 64  # such variables are still put back when there is no room for all
_BLOCK_BYTES = 128  # large variables are watched in blocks of at least this size,
_MOST_BLOCKS = 48  # and in at most this many
_MOST_RIDDLES = 3  # changes that could not be traced to any variable, before the watch is given up


class BoardRam(ABC):
    """A board's RAM."""

    @abstractmethod
    def read(self, address: int, size: int) -> bytes: ...

    def sums(self, spans: Sequence[Span]) -> list[int]:
        """A checksum of each span, which is 0 for zeros. A board that can work them out itself should."""
        return [zlib.crc32(data) ^ zlib.crc32(bytes(len(data))) for data in (self.read(*span) for span in spans)]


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
    """A prediction wrote into `neighbour`, just past the end of the output at `output`."""

    def __init__(self, output: Span, neighbour: str) -> None:
        self.output = output
        self.neighbour = neighbour


def heap_of(image: Image, memory: BoardRam, call: Callable[[int], int], rest_is_unused: bool) -> Span | None:
    """What malloc has taken so far, or None if that cannot be told.

    `call` calls a function pointer with a zero. Unless `rest_is_unused`, the firmware may have an allocator of its own
    in the RAM between its variables and its stack.
    """
    base = image.traits.ram_offset
    if (variable := image.address_of("__brkval")) is not None:
        end = int.from_bytes(memory.read(variable - base, image.word_bytes), "little")
    elif function := image.address_of("_sbrk") or image.address_of("sbrk"):
        end = call(image.code_pointer(function))
    else:
        return (0, 0) if rest_is_unused else None
    if end in (0, 2**32 - 1):  # nothing has been taken, or nothing can be
        return 0, 0
    start = image.stack_floor(base + end + 1) - base
    return (start, end - start) if end - start < 1 << 24 else None


def variables_of(image: Image, heap: Span) -> list[RamPart]:
    """All of the firmware's data but the agent's, the port's and the main stack, in order and without overlap."""
    wrap = 1 << 8 * image.word_bytes
    sections = [(s.address % wrap, s.size) for s in image.sections if s.in_ram and "stack" not in s.name.lower()]
    symbols = sorted(image.variables(), key=lambda symbol: (symbol.address, -symbol.size))
    found = [RamPart(HEAP, span) for span in without([heap], sections)]
    for start, size in merged(sections):
        end = start + size
        for symbol in symbols:
            address = symbol.address % wrap
            if start <= address < end:
                found.append(RamPart("memory that has no symbol", (start, address - start)))
                if not any(prefix in symbol.name for prefix in _OWN_PREFIXES):
                    found.append(RamPart(symbol.display_name, (address, symbol.size)))
                start = address + symbol.size
        found.append(RamPart("memory that has no symbol", (start, end - start)))
    return sorted((variable for variable in found if variable.span[1] > 0), key=lambda variable: variable.span)


class Changes:
    """What is known about the memory that one function changes, from one state."""

    def __init__(self, variables: list[RamPart], stack_pointer: int, unwatchable: Sequence[str] = ()) -> None:
        self.fences_outputs = True  # a change just past an output is taken for an overrun
        self._variables = variables
        self._unwatchable = list(unwatchable)
        self._ticks: set[RamPart] = set()  # scalars that interrupts own
        # These are not ours to put back, yet may hold a model's state: an RTOS's heap holds the agent's stack.
        self._shared = {v for v in variables if v.span[0] < stack_pointer <= sum(v.span)}
        self._copied: dict[RamPart, set[Span]] = {}
        self._zeroed: dict[RamPart, set[Span]] = {}
        self._riddles = 0

    def choices(self, named: Sequence[Span], ports: Sequence[Span]) -> Iterator[Upkeep]:
        """Ways to keep rows apart, best first; each needs less room than the one before.

        `named` is always put back. `ports` are the model's inputs and outputs that lie in variables.
        """
        changed = list(self._copied)
        if self._riddles < _MOST_RIDDLES:
            yield self._upkeep(named, ports, changed)
            # An allocator's variables and its heap must go back together or not at all.
            if not any(variable.name == HEAP for variable in changed):
                yield self._upkeep(
                    named, ports, [v for v in changed if v.span[1] <= _SMALL_BYTES or not self._copied[v]]
                )
            yield self._upkeep(named, ports, [])
        names = sorted({variable.name for variable in [*changed, *self._shared]}) or ["the firmware's memory"]
        yield Upkeep(copied=tuple(merged(named)), carried=tuple(names))

    def learn(self, memory: BoardRam, board: Experiment, ports: Sequence[Span], outputs: Sequence[Span]) -> None:
        """Find out why watched memory has just changed. This leaves the board at the model's start.

        `outputs` are the ports that it fills. A change just past one of them raises Overrun, unless it is a counter's.
        """
        blocks = {
            block: variable
            for variable in self._variables
            if variable not in self._ticks and variable not in self._shared
            for span in without([variable.span], ports)
            for block in in_pieces(span, max(_BLOCK_BYTES, -(-span[1] // _MOST_BLOCKS) + 3 & ~3))
        }
        found = _Snapshot(memory, list(blocks))
        board.restart()
        start = _Snapshot(memory, list(blocks))
        suspects = start.differences(found)
        edges = self._edges(outputs if self.fences_outputs else [], {blocks[block] for block in suspects}, ports)
        edges_at_start = _Snapshot(memory, list(edges))

        board.predict()
        once = _Snapshot(memory, suspects)
        edges_once = _Snapshot(memory, list(edges))
        board.idle()
        owned = once.differences(_Snapshot(memory, suspects))
        overrun = edges_once.differences(edges_at_start)
        if overrun:  # the same row makes the same overrun, whereas a counter moves on
            board.predict()
            moving = edges_once.differences(_Snapshot(memory, list(edges)))
            overrun = [edge for edge in overrun if edge not in moving]

        # A slow timer may fire just as long after this restart as it did during the prediction.
        board.restart()
        again = _Snapshot(memory, suspects)
        board.idle()
        owned += again.differences(_Snapshot(memory, suspects))

        repeated = once.differences(start)
        for variable in {blocks[block] for block in suspects}:
            own = [block for block in blocks if blocks[block] == variable]
            if any(block in owned for block in own):
                self._leave(variable, self._ticks if variable.span[1] <= _SCALAR_BYTES else self._shared)
            elif any(block in suspects and block not in repeated for block in own):
                self._leave(variable, self._shared)
            elif fenced := [edges[edge] for edge in overrun if edge[0] == variable.span[0]]:
                raise OutputOverrun(fenced[0], variable.name)
            else:  # zeros cost no room, so all of them go back, whether or not this row changed them
                self._zeroed[variable] = {block for block in own if not start.sums[block]}
                self._copied.setdefault(variable, set()).update(b for b in own if b in repeated and start.sums[b])
        self._riddles += not suspects

    def _edges(self, fenced: Sequence[Span], suspects: set[RamPart], ports: Sequence[Span]) -> dict[Span, Span]:
        """The first bytes of each suspect that starts where an output ends, with that output."""
        ends = {sum(output): output for output in fenced}
        return {
            edge: ends[address]
            for _, (address, size) in suspects
            if address in ends
            for edge in without([(address, min(size, _SCALAR_BYTES))], ports)
        }

    def _leave(self, variable: RamPart, among: set[RamPart]) -> None:
        among.add(variable)
        self._copied.pop(variable, None)
        self._zeroed.pop(variable, None)

    def _upkeep(self, named: Sequence[Span], ports: Sequence[Span], restored: list[RamPart]) -> Upkeep:
        carried = [*self._shared, *(variable for variable in self._copied if variable not in restored)]
        left = [variable.span for variable in [*carried, *self._ticks]]
        copied = without([block for variable in restored for block in self._copied[variable]], ports)
        zeroed = without([block for variable in restored for block in self._zeroed[variable]], [*ports, *named])
        watched = without([variable.span for variable in self._variables], [*left, *ports])
        names = sorted({variable.name for variable in carried if without([variable.span], [*named, *ports])})
        return Upkeep(tuple(merged([*copied, *named])), tuple(zeroed), tuple(watched), (*names, *self._unwatchable))


class _Snapshot:
    """The checksums of some spans at one moment."""

    def __init__(self, memory: BoardRam, spans: list[Span]) -> None:
        self.sums = dict(zip(spans, memory.sums(spans), strict=True))

    def differences(self, other: "_Snapshot") -> list[Span]:
        return [span for span, value in self.sums.items() if other.sums[span] != value]
