"""Emit the code that pays for an edge, which is the way from one basic block into the next."""

from collections.abc import Sequence

from harness.emulator.code import KnownBlock, KnownEdge
from harness.emulator.llvm import waits
from harness.emulator.llvm.frame import Frame
from harness.emulator.llvm.ir import Value
from harness.emulator.machine import Meter
from harness.isa.cores import Core
from harness.timing import fetch_memo, hazard3, predictor, terms, wait_states
from harness.timing.model import Prediction


def pay_for(frame: Frame, edge: KnownEdge, slot: int) -> list[Value]:
    """Count an edge in the unit's `slot` and pay its price, by the same steps as `meter.enter`.

    Return the conditions under which the edge has left the predictors and the state of fetching as they were.
    """
    code = frame.code
    price = edge.price
    frame.pay(price.cycles, len(edge.block.instructions))
    frame.count_edge(slot)
    for register, cycles in price.by_address:
        frame.pay(frame.in_flash(frame.get(register)).choose(code.constant(cycles, "i64"), 0))
    steady = []
    if price.prediction:
        steady += _predict(frame, price.prediction)
    if price.guess:
        steady.append(_guess(frame, price.guess))
    if price.fetches:
        table = code.constant_array(f"@fetches{slot}", fetch_memo.edge_table(price.fetches).tolist())
        steady.append(waits.fetch(frame, table))
    frame.profile_edge(slot)
    return steady


def most_cycles(core: Core, block: KnownBlock, edges: Sequence[KnownEdge]) -> int:
    """Return a bound on the cycles that it takes to enter a block by one of these edges, and to run it."""
    prices = (edge.price.cycles + sum(term.cycles for term in edge.price.by_address) for edge in edges)
    most = max(prices, default=0) + terms.MOST_BY_PREDICTION
    for instruction_terms in block.terms:
        most += instruction_terms.if_executed
        if instruction_terms.by_operands:
            most += terms.MOST_BY_OPERANDS
        if instruction_terms.unaligned:
            most += terms.MOST_UNALIGNED
    code_words = 2 * len(block.instructions)
    data_words = sum(instruction.access.words for instruction in block.instructions if instruction.access)
    return most + wait_states.most_waits(core, code_words + data_words)


def _predict(frame: Frame, prediction: Prediction) -> list[Value]:
    """Step Hazard3's predictor, and return whether each part of its state is as it was before."""
    old_branch = frame.get("predicted")
    old_level = frame.get("level")
    cycles, branch, level = hazard3.predict(*prediction, old_branch, old_level)
    frame.pay(cycles.zero_extend(64))
    frame.set("predicted", branch)
    frame.set("level", level)
    return [old_branch == branch, old_level == level]


def _guess(frame: Frame, guess: predictor.GuessTerm) -> Value:
    """Step the predictor of one branch, and return whether its state is as it was before."""
    code = frame.code
    pointer = (frame.meter_field(Meter.guesses) + guess.slot).as_pointer()
    old_state = code.load("i8", pointer).zero_extend(64)
    cycles, state = predictor.step(code.constant(guess.rule, "i64"), old_state)
    code.store(state.bits(0, 8), pointer)
    frame.pay(cycles)
    return old_state.compare("eq", state)
