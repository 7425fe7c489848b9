"""Turn a set of hot blocks, and the edges between them, into one function of LLVM IR: a unit.

Only edges that have run are built in. Any other leaves the unit, and the driver takes it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from harness.emulator import meter
from harness.emulator.code import KnownBlock, KnownEdge
from harness.emulator.llvm import dsp, edges, fpu, laps, pseudocode, riscv, thumb
from harness.emulator.llvm.emitter import Emitter, Meaning
from harness.emulator.llvm.frame import ExitPoint, Frame, VariableKey
from harness.emulator.llvm.ir import Value, switch_text

_MEANINGS: dict[str, Meaning] = {"thumb": pseudocode.Dispatcher(thumb.means, dsp.means, fpu.means), "rv32": riscv.emit}

# A loop gets the second copy of laps.py if it has run so many laps on average, and has at most so many instructions.
_FEWEST_LAPS = 4
_LONGEST_LAP = 200
_HEAVIEST = 1 << 30  # of LLVM's branch weights


@dataclass(frozen=True)
class UnitSource:
    """A unit before it is compiled."""

    text: str  # a module of LLVM IR
    entries: list[int]  # the addresses of the blocks at which it can start, by the number that the function takes
    exits: list[ExitPoint]  # by the number that the function returns
    margin: int  # the most cycles that it can run past its budget
    hint_count: int


def translate(frame: Frame, entries: Sequence[KnownBlock], counts: Mapping[KnownEdge, int]) -> UnitSource:
    """Return the unit that can start at `entries`, and has the edges of `counts` built in.

    `counts` is in the order of the edges' counters, and says how often each edge has run.
    """
    return _Builder(frame, entries, counts).build()


class _Builder:
    """Writes the blocks and edges of one unit into its frame."""

    def __init__(self, frame: Frame, entries: Sequence[KnownBlock], counts: Mapping[KnownEdge, int]) -> None:
        self._frame = frame
        self._code = frame.code
        self._meaning = _MEANINGS[frame.isa.name]
        self._counts = counts
        self._slots = {edge: slot for slot, edge in enumerate(counts)}
        self._leaving: dict[KnownBlock, list[KnownEdge]] = {block: [] for block in entries}  # for every block
        for edge in counts:
            self._leaving.setdefault(edge.block, [])
            self._leaving.setdefault(edge.before, []).append(edge)
        self._closing = _edges_that_close_loops(self._leaving)
        # A unit whose budget runs out returns where a loop closes, and must be able to take that loop up again.
        self._entries = dict.fromkeys([*entries, *(edge.block for edge in counts if edge in self._closing)])

    def build(self) -> UnitSource:
        code = self._code
        frame = self._frame
        code.lines.append(self._entry_switch)  # more entries may yet be found
        emitters = {block: self._emit_block(block) for block in self._leaving}
        for edge in self._counts:
            code.start(self._edge_label(edge))
            if self._is_worth_laps(edge, emitters[edge.block]):
                self._emit_laps(edge, emitters[edge.block])
            else:
                self._emit_edge(edge, emitters[edge.block])
                code.jump(_label(edge.block))
        text = "\n".join([frame.function(), *sorted(code.declarations)])
        entries = [block.address for block in self._entries]
        return UnitSource(text, entries, frame.exits, self._margin(), frame.hint_count)

    def _entry_switch(self) -> str:
        first, *others = map(_label, self._entries)
        return switch_text(Value(self._code, "%entry", "i64"), first, dict(enumerate(others, 1)))

    def _margin(self) -> int:
        # The budget is looked at only where a loop closes. Between two looks, no block runs twice.
        entering: dict[KnownBlock, list[KnownEdge]] = {block: [] for block in self._leaving}
        for edge in self._counts:
            entering[edge.block].append(edge)
        return sum(edges.most_cycles(self._frame.core, block, ways_in) for block, ways_in in entering.items())

    def _weight(self, chosen: Sequence[KnownEdge]) -> int:
        """Return the weight to tell LLVM for a branch that leads to these edges."""
        return min(sum(self._counts[edge] for edge in chosen), _HEAVIEST) + 1

    def _edge_label(self, edge: KnownEdge) -> str:
        return f"%edge{self._slots[edge]}"

    def _emit_block(self, block: KnownBlock) -> Emitter:
        self._code.start(_label(block))
        emitter = Emitter(self._frame, block, self._meaning)
        emitter.emit()
        if emitter.ending:
            self._emit_ending(block, emitter, self._edge_label)
        else:  # the reference engine finishes this block, so what follows is reached from outside
            self._entries.update(dict.fromkeys(edge.block for edge in self._leaving[block]))
        emitter.emit_exits()
        return emitter

    def _emit_ending(
        self,
        block: KnownBlock,
        emitter: Emitter,
        label_of: Callable[[KnownEdge], str],
        before_leaving: Callable[[], None] = lambda: None,
    ) -> None:
        """Go on to the label of the edge that the block takes, or leave the unit if that edge is not built in."""
        code = self._code
        assert emitter.ending
        taken, target = emitter.ending
        end = block.record.end
        if block.instructions[-1].name.startswith("cb") and target == end:  # the model takes it for not taken
            taken = False
        branching = [edge for edge in self._leaving[block] if edge.taken]
        running_on = [edge for edge in self._leaving[block] if not edge.taken]
        if_taken = code.name()
        if_not_taken = code.name()
        if isinstance(taken, Value):
            code.branch(taken, if_taken, if_not_taken, (self._weight(branching), self._weight(running_on)))
        else:
            code.jump(if_taken if taken else if_not_taken)

        if taken is not True:
            code.start(if_not_taken)
            emitter.emit_flags()
            if running_on:
                code.jump(label_of(running_on[0]))
            else:
                before_leaving()
                self._frame.leave(block, None, end, taken=False)

        if taken is not False:
            code.start(if_taken)
            emitter.emit_flags()
            unknown = code.name()
            address = target if isinstance(target, Value) else code.constant(target)
            cases = {edge.block.address: label_of(edge) for edge in branching}
            weights = [1, *(self._weight([edge]) for edge in branching)] if branching else []
            code.switch(address, unknown, cases, weights)
            code.start(unknown)
            before_leaving()
            self._frame.leave(block, None, target, taken=True)

    def _emit_edge(self, edge: KnownEdge, entered: Emitter) -> list[Value]:
        """Pay for an edge, unless the driver must take it. Return the conditions that `edges.pay_for` returns."""
        if edge in self._closing:
            self._leave_before_if(self._frame.cycles_left().is_negative, edge, entered.dead_at_start)
        if edge.block.ram_code:
            self._leave_before_if(self._has_changed(edge.block), edge, set())
        return edges.pay_for(self._frame, edge, self._slots[edge])

    def _leave_before_if(self, condition: Value, edge: KnownEdge, dead: set[VariableKey]) -> None:
        with self._code.aside(condition):
            self._frame.leave(edge.before, None, edge.block.address, edge.taken, dead)
            self._code.start(self._code.name())  # nothing leads here

    def _has_changed(self, block: KnownBlock) -> Value:
        """Return whether the bytes of a block in RAM differ from those that were translated."""
        code = self._code
        pointer = (self._frame.distance(code.constant(block.address)) + block.address).as_pointer()
        changed = code.constant(0, "i1")
        for offset in range(0, len(block.ram_code), 8):
            expected = block.ram_code[offset : offset + 8]
            found = code.load(f"i{8 * len(expected)}", code.at(pointer, offset), aligned=False)
            changed = changed | (found != int.from_bytes(expected, "little"))
        return changed

    def _is_worth_laps(self, edge: KnownEdge, first: Emitter) -> bool:
        block = edge.block
        if edge.before is not block or first.ending is None or self._frame.mode & meter.PROFILING:
            return False
        runs = self._weight(self._leaving[block])
        departures = runs - self._weight([edge])
        if runs < _FEWEST_LAPS * departures or len(block.instructions) > _LONGEST_LAP:
            return False
        return laps.can_vouch_for(edge, first)

    def _emit_laps(self, edge: KnownEdge, first: Emitter) -> None:
        """Emit a loop's way back, which leads into a second copy of the block where it can. See laps.py."""
        code = self._code
        frame = self._frame
        block = edge.block
        balance = frame.balance()
        steady = self._emit_edge(edge, first)
        count, proofs = laps.look_ahead(edge, first, edges.most_cycles(frame.core, block, [edge]), steady)
        vouched = laps.Laps(frame, self._slots[edge], count, price=balance - frame.balance())
        next_lap = code.name()
        no_laps_left = code.name()
        code.branch(count == 0, _label(block), next_lap, (1, 20))

        code.start(next_lap)
        second = Emitter(frame, block, self._meaning, proofs)
        second.emit()
        labels = {way_on: code.name() for way_on in self._leaving[block]}
        self._emit_ending(block, second, labels.__getitem__, vouched.settle)
        second.emit_exits(vouched.settle)
        for way_on, label in labels.items():
            code.start(label)
            if way_on is edge:
                code.branch(vouched.count_down(), no_laps_left, next_lap, (1, 1000))
            else:
                vouched.settle()
                code.jump(self._edge_label(way_on))

        code.start(no_laps_left)
        vouched.settle(overshot=True)
        self._emit_edge(edge, first)
        code.jump(_label(block))


def _edges_that_close_loops(leaving: Mapping[KnownBlock, list[KnownEdge]]) -> set[KnownEdge]:
    """Return the edges that a depth-first walk finds leading back. Every cycle of the graph has one of them."""
    closing: set[KnownEdge] = set()
    is_on_path: dict[KnownBlock, bool] = {}  # for each block that has been reached
    for root in leaving:
        path = [] if root in is_on_path else [(root, iter(leaving[root]))]
        while path:
            block, untried = path[-1]
            is_on_path[block] = True
            edge = next(untried, None)
            if edge is None:
                is_on_path[block] = False
                path.pop()
            elif edge.block not in is_on_path:
                path.append((edge.block, iter(leaving[edge.block])))
            elif is_on_path[edge.block]:
                closing.add(edge)
    return closing


def _label(block: KnownBlock) -> str:
    return f"%block{block.address:x}"
