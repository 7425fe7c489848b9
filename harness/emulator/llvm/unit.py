"""Turn a set of hot blocks, and the edges between them, into one function of LLVM IR: a unit.

Only edges that have run are built in. Any other leaves the unit, and the driver takes it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from harness.emulator import meter
from harness.emulator.code import KnownBlock, KnownEdge
from harness.emulator.llvm import dsp, fpu, laps, riscv, thumb  # noqa: F401  # the first two add to Thumb's meanings
from harness.emulator.llvm.emitter import Emitter
from harness.emulator.llvm.frame import ExitPoint, Frame, VariableKey
from harness.emulator.llvm.ir import Value, weighted
from harness.timing import fetch_memo, hazard3, terms, wait_states

NAME = "unit"
_MEANINGS = {"thumb": thumb.emit, "rv32": riscv.emit}
_FEWEST_LAPS, _LONGEST_LAP = 4, 200  # for a loop to get a second copy: on average, and in instructions
_HEAVIEST = 1 << 30  # of LLVM's branch weights


@dataclass(frozen=True)
class UnitSource:
    """A unit before it is compiled. Blocks are given by their addresses."""

    text: str
    entries: list[int]  # by the number that the function takes
    exits: list[ExitPoint]  # by the number that it returns
    margin: int
    hints: int


def translate(frame: Frame, entries: Sequence[KnownBlock], counts: Mapping[KnownEdge, int]) -> UnitSource:
    """`counts` gives the edges to build in, in the order of their counters, and how often each has run."""
    return _Builder(frame, entries, counts).build()


class _Builder:
    def __init__(self, frame: Frame, entries: Sequence[KnownBlock], counts: Mapping[KnownEdge, int]) -> None:
        self._frame = frame
        self._code = frame.code
        self._counts = counts
        self._slots = {edge: slot for slot, edge in enumerate(counts)}
        self._leaving: dict[KnownBlock, list[KnownEdge]] = {block: [] for block in entries}
        for edge in counts:
            self._leaving.setdefault(edge.block, [])
            self._leaving.setdefault(edge.before, []).append(edge)
        self._closing = self._edges_that_close_loops()
        # A unit gives way at the end of a lap, and must be able to take the loop up again.
        self._entries = dict.fromkeys([*entries, *(edge.block for edge in counts if edge in self._closing)])
        self._constants: set[str] = set()

    def build(self) -> UnitSource:
        code, frame = self._code, self._frame
        code.lines.append(self._entry_switch)
        emitters = {block: Emitter(frame, block, _MEANINGS[frame.isa.name]) for block in self._leaving}
        for block, emitter in emitters.items():
            code.start(_label(block))
            emitter.emit()
            if emitter.ending:
                self._emit_ending(block, emitter, self._edge_label)
            else:  # the reference engine finishes this block, and what follows is reached from outside
                self._entries.update(dict.fromkeys(edge.block for edge in self._leaving[block]))
            emitter.emit_exits()
        for edge in self._counts:
            code.start(self._edge_label(edge))
            if self._is_worth_laps(edge, emitters[edge.block]):
                self._emit_laps(edge, emitters[edge.block])
            else:
                self._emit_edge(edge, emitters[edge.block])
                code.jump(_label(edge.block))
        text = "\n".join([frame.function(NAME), *sorted(self._constants), *sorted(code.declarations)])
        return UnitSource(text, [block.address for block in self._entries], frame.exits, self._margin(), frame.hints)

    def _entry_switch(self) -> str:
        first, *others = map(_label, self._entries)
        cases = " ".join(f"i64 {number}, label {label}" for number, label in enumerate(others, 1))
        return f"switch i64 %entry, label {first} [{cases}]"

    def _edges_that_close_loops(self) -> set[KnownEdge]:
        """Every cycle of the graph has one of these: the edges that a depth-first walk finds leading back."""
        closing: set[KnownEdge] = set()
        is_open: dict[KnownBlock, bool] = {}
        for root in self._leaving:
            walk = [] if root in is_open else [(root, iter(self._leaving[root]))]
            while walk:
                block, edges = walk[-1]
                is_open[block] = True
                if (edge := next(edges, None)) is None:
                    is_open[walk.pop()[0]] = False
                elif edge.block not in is_open:
                    walk.append((edge.block, iter(self._leaving[edge.block])))
                elif is_open[edge.block]:
                    closing.add(edge)
        return closing

    def _margin(self) -> int:
        """The budget is looked at only where a loop closes. Between two looks, no block runs twice."""
        entering: dict[KnownBlock, list[KnownEdge]] = {block: [] for block in self._leaving}
        for edge in self._counts:
            entering[edge.block].append(edge)
        return sum(self._most_cycles(block, edges) for block, edges in entering.items())

    def _most_cycles(self, block: KnownBlock, edges: Sequence[KnownEdge]) -> int:
        """A bound on what it costs to enter the block by one of these edges, and to run it."""
        prices = (edge.price.cycles + sum(term.cycles for term in edge.price.by_address) for edge in edges)
        most = max(prices, default=0) + terms.MOST_BY_PREDICTION
        most += sum(each.if_executed + terms.MOST_BY_OPERANDS * bool(each.by_operands) for each in block.terms)
        most += sum(terms.MOST_UNALIGNED for each in block.terms if each.unaligned)
        words = sum(2 + (instruction.access.words if instruction.access else 0) for instruction in block.instructions)
        return most + wait_states.most_waits(self._frame.core, words)

    def _weight(self, edges: Sequence[KnownEdge]) -> int:
        return min(sum(self._counts[edge] for edge in edges), _HEAVIEST) + 1

    def _emit_ending(
        self,
        block: KnownBlock,
        emitter: Emitter,
        label_of: Callable[[KnownEdge], str],
        before_leaving: Callable[[], None] = lambda: None,
    ) -> None:
        """Go on to the label of the edge that the block takes, or leave if that edge is not built in."""
        code, frame = self._code, self._frame
        assert emitter.ending
        taken, target = emitter.ending
        end = block.record.end
        if block.instructions[-1].name.startswith("cb") and target == end:  # the model takes it for not taken
            taken = False
        branching = [edge for edge in self._leaving[block] if edge.taken]
        running_on = [edge for edge in self._leaving[block] if not edge.taken]
        branch, run_on = code.name(), code.name()
        if isinstance(taken, Value):
            code.branch(taken, branch, run_on, (self._weight(branching), self._weight(running_on)))
        else:
            code.jump(branch if taken else run_on)
        if taken is not True:
            code.start(run_on)
            emitter.emit_flags()
            if running_on:
                code.jump(label_of(running_on[0]))
            else:
                before_leaving()
                frame.leave(block, None, end, False, ())
        if taken is not False:
            code.start(branch)
            emitter.emit_flags()
            unknown = code.name()
            address = target if isinstance(target, Value) else code.constant(target)
            cases = " ".join(f"i32 {edge.block.address}, label {label_of(edge)}" for edge in branching)
            weights = weighted(1, *(self._weight([edge]) for edge in branching)) if branching else ""
            code.lines.append(f"switch {address}, label {unknown} [{cases}]{weights}")
            code.start(unknown)
            before_leaving()
            frame.leave(block, None, target, True, ())

    def _edge_label(self, edge: KnownEdge) -> str:
        return f"%edge{self._slots[edge]}"

    def _emit_edge(self, edge: KnownEdge, entered: Emitter) -> list[Value]:
        """The same steps as `meter.enter`. It gives the conditions on which they have left all state as it was."""
        code, frame = self._code, self._frame
        block, price, slot = edge.block, edge.price, self._slots[edge]
        if edge in self._closing:
            self._give_way_if(frame.left().is_negative, edge, entered.dead_at_start)
        if block.ram_code:
            self._give_way_if(self._has_changed(block), edge, set())

        steady = []
        frame.pay(price.cycles, len(block.instructions))
        frame.count(slot)
        for register, cycles in price.by_address:
            frame.pay(frame.in_flash(frame.get(register)).choose(code.constant(cycles, "i64"), 0))
        if price.prediction:
            before = frame.get("predicted"), frame.get("level")
            waited, *after = hazard3.predict(*price.prediction, *before)
            frame.pay(waited.zero_extend(64))
            frame.set("predicted", after[0])
            frame.set("level", after[1])
            steady += [old == new for old, new in zip(before, after, strict=True)]
        if price.guess:
            steady.append(frame.guess(price.guess))
        if price.fetches:
            words = [f"i64 {number}" for number in fetch_memo.edge_table(price.fetches).tolist()]
            self._constants.add(f"@fetches{slot} = private constant [{len(words)} x i64] [{', '.join(words)}]")
            steady.append(frame.fetch(f"@fetches{slot}"))
        frame.note_edge(slot)
        return steady

    def _give_way_if(self, condition: Value, edge: KnownEdge, dead: set[VariableKey]) -> None:
        with self._code.aside(condition):
            self._frame.leave(edge.before, None, edge.block.address, edge.taken, dead)
            self._code.start(self._code.name())  # nothing leads here

    def _is_worth_laps(self, edge: KnownEdge, first: Emitter) -> bool:
        block = edge.block
        if edge.before is not block or first.ending is None or self._frame.mode & meter.PROFILING:
            return False
        is_long = self._weight(self._leaving[block]) >= _FEWEST_LAPS * (
            self._weight(self._leaving[block]) - self._weight([edge])
        )
        return is_long and len(block.instructions) <= _LONGEST_LAP and laps.can_vouch_for(edge, first)

    def _emit_laps(self, edge: KnownEdge, first: Emitter) -> None:
        """A loop's way back, which leads into the block's second copy where it can. See laps.py."""
        code, frame, block = self._code, self._frame, edge.block
        left = code.load("i64", "%left")
        steady = self._emit_edge(edge, first)
        count, proofs = laps.look_ahead(edge, first, self._most_cycles(block, [edge]), steady)
        run = laps.Laps(frame, self._slots[edge], count, left - code.load("i64", "%left"))
        lap, spent = code.name(), code.name()
        code.branch(count == 0, _label(block), lap, (1, 20))

        code.start(lap)
        second = Emitter(frame, block, _MEANINGS[frame.isa.name], proofs)
        second.emit()
        labels = {each: code.name() for each in self._leaving[block]}
        self._emit_ending(block, second, labels.__getitem__, run.settle)
        second.emit_exits(run.settle)
        for each, label in labels.items():
            code.start(label)
            if each is edge:
                code.branch(run.count_down(), spent, lap, (1, 1000))
            else:
                run.settle()
                code.jump(self._edge_label(each))
        code.start(spent)
        run.settle(overshot=True)
        self._emit_edge(edge, first)
        code.jump(_label(block))

    def _has_changed(self, block: KnownBlock) -> Value:
        code = self._code
        pointer = (self._frame.distance(code.constant(block.address)) + block.address).convert("inttoptr", "ptr").name
        changed = code.constant(0, "i1")
        for offset in range(0, len(block.ram_code), 8):
            piece = block.ram_code[offset : offset + 8]
            now = code.load(f"i{8 * len(piece)}", code.at(pointer, offset), aligned=False)
            changed = changed | (now != int.from_bytes(piece, "little"))
        return changed


def _label(block: KnownBlock) -> str:
    return f"%block{block.address:x}"
