"""Run a model's rows again under other conditions, such as dirty memory or moved buffers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from harness.calling.conditions import HEAP_END, Conditions, vary
from harness.calling.layout import Bound
from harness.calling.packing import leaves, unsteady_leaves
from harness.calling.rows import pack_rows, unpack_results
from harness.calling.values import Array, Output
from harness.firmware.symbols import Symbol
from harness.isa.trace import Trace
from harness.target.backend import Backend, Setup
from harness.target.results import Results

RETURN_VALUE = "return value"  # the name of that output


class Rehearsal:
    """Runs a model's rows under other `Conditions`, as checks do to find what only clean memory makes right.

    These runs are not inputs of the test, so neither the target's tallies nor the gate see them.
    """

    def __init__(
        self, target: Backend, bound: Bound, setup: Setup, state_buffers: frozenset[int], returns: Output | None
    ) -> None:
        self.target = target
        self.bound = bound
        self.setup = setup
        self.state_buffers = state_buffers  # the numbers of the pieces that `state=` names
        self.returns = returns
        self._contents: dict[Symbol, bytes] = {}  # what each variable held when the model was made

    def run(self, batches: tuple[Array, ...], conditions: Conditions, *, stream: bool) -> Results:
        with self.target.lock:
            bound, setup = self._varied(conditions)
            return self.results(
                bound, self.target.run_rows(bound.plan, pack_rows(bound, batches), setup, stream=stream)
            )

    def audit(self, batches: tuple[Array, ...], conditions: Conditions, *, stream: bool) -> None:
        """Run the rows in the most watchful way, as `Model.audit` does, but under the conditions."""
        with self.target.lock:
            bound, setup = self._varied(conditions)
            self.target.audit_rows(bound.plan, pack_rows(bound, batches), setup, stream=stream)

    @contextmanager
    def traceable(self) -> Iterator["Rehearsal"]:
        """Give the same model on a target that can trace it. A board lends an emulator, or raises HarnessError."""
        with self.target.traceable(self.setup.start) as (target, start):
            yield Rehearsal(target, self.bound, replace(self.setup, start=start), self.state_buffers, self.returns)

    def trace(
        self, batches: tuple[Array, ...], conditions: Conditions, *, stream: bool, room: int, repeats: int = 0
    ) -> Trace | None:
        """Record the instructions that the rows run. Return None if they fault, or need more entries than `room`.

        With `repeats`, an instruction is recorded only about that often in each row, and those of handlers are too.
        """
        with self.target.lock:
            bound, setup = self._varied(conditions)
            rows = pack_rows(bound, batches)
            return self.target.trace_rows(bound.plan, rows, setup, stream=stream, room=room, repeats=repeats)

    def results(self, bound: Bound, records: Array) -> Results:
        """Unpack the records of the target's last run. Hold its lock from that run until here."""
        target = self.target
        cycles, instructions, depths, new = (records[name].copy() for name in bound.plan.result.names or ())
        if not target.searching:
            new[:] = 0  # outside a search the figure depends on how the rows were shared among cores
        heap_bytes, excess = target.memory_used(int(depths.max()))
        values, outputs = unpack_results(bound, records, (len(records),))
        if bound.outputs and bound.outputs[-1].name == HEAP_END:
            ends = outputs.pop()
            heap_bytes = int(np.ptp(ends[ends > 0])) if ends.any() else 0
        arrays = list(self.named_outputs(values, outputs).values())
        counts = target.known_counts(cycles, instructions)
        return Results(
            arrays,
            values,
            *counts,
            depths,
            new,
            target.cycle_source,
            heap_bytes,
            excess,
            stubs=target.last_run.stubs,
            extra_seconds=target.last_run.extra_seconds,
        )

    def named_outputs(self, values: Any, outputs: list[Any]) -> dict[str, Array]:
        """Return each output by its name. Checks compare arrays, so each field of a struct is an output."""
        named = list(zip((column.name for column in self.bound.outputs), outputs, strict=True))
        if values is not None and (self.returns or not named):
            named.append((RETURN_VALUE, values))
        return {path: array for name, value in named for path, array in leaves(name, value)}

    def steady_outputs(self) -> list[int]:
        """The indices of the outputs that sound firmware gives alike under all conditions."""
        bound = self.bound
        typed = [*((column.name, column.type) for column in bound.outputs), (RETURN_VALUE, bound.returns)]
        unsteady = {path for name, ctype in typed for path in unsteady_leaves(name, ctype)}
        return [index for index, path in enumerate(self.blank_outputs()) if path not in unsteady]

    def blank_outputs(self) -> dict[str, Array]:
        """One row of zeros for each output."""
        return self.named_outputs(*unpack_results(self.bound, np.zeros(1, self.bound.plan.result), (1,)))

    def _varied(self, conditions: Conditions) -> tuple[Bound, Setup]:
        """Lay the call out under the conditions.

        The `Setup` is a new object each time, so that a board does not trust what an earlier run has left.
        """
        target = self.target
        target.check_open()
        if unread := [variable for variable in conditions.restored if variable not in self._contents]:
            present = target.save_state()
            target.load_state(self.setup.start)
            try:
                self._contents |= {variable: target.read_memory(variable.address, variable.size) for variable in unread}
            finally:
                target.load_state(present)
        bound = vary(self.bound.layout, conditions, [self._contents[variable] for variable in conditions.restored])
        return bound, replace(self.setup, constants=bound.constants)
