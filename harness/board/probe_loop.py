"""The loop that a probe runs in a board's RAM (targets/probe/loop.c), and the mailbox that drives it."""

import enum
import json
import struct
from typing import NamedTuple

import numpy as np

from harness.board.link import Agent, Reply
from harness.board.spans import Span
from harness.firmware.boards import TARGETS
from harness.firmware.image import Image
from harness.gdb.client import Client

_FRAME_BYTES = 96  # of the agent's buffer, before its workspace
_MAILBOX = struct.Struct("<7I")  # `mcu_probe_mailbox`: a `LoopOrder`, the outcome, and whether there is a counter
_AGENT_STATE = struct.Struct("<4xIHxB")  # detail, row and status of `mcu_agent_state`


class LoopOutcome(enum.IntEnum):
    """What the loop writes into its mailbox when it leaves."""

    ENDED = 0x600D_F00D
    WAS_RESET = 0x0DDB_A115  # the chip was reset before this run, while its core was halted


class LoopOrder(NamedTuple):
    """What the host writes into the mailbox before a run."""

    way_out: int  # points at the code that the loop ends by jumping to, which has a breakpoint
    stack_pointer: int  # as the host has set it
    rows: int
    paint: int
    masks_interrupts: bool


class LoopReport(NamedTuple):
    """What the loop's memory holds once the core has halted."""

    is_intact: bool  # its code and its order are as the host wrote them
    outcome: int  # a LoopOutcome, or 0 if the loop has not left
    has_counter: bool
    reply: Reply  # as a serial agent would send it, but without data


class ProbeLoop:
    """The loop's code for one image's core, moved to its home."""

    def __init__(self, image: Image, home: Span) -> None:
        core = image.architecture.core()
        variant = "baseline" if core.is_baseline else "mainline"
        built = json.loads((TARGETS / "probe" / "loops.json").read_bytes())["float" if core.fpu else variant]
        self.start = home.address
        words = np.frombuffer(bytes.fromhex(built["code"]), "<u4").copy()
        words[built["pointers"]] += self.start
        self.code = words.tobytes()
        symbols = {name: self.start + offset for name, offset in built["symbols"].items()}
        self.entry = symbols["probe_entry"] & ~1
        self.mailbox = symbols["probe_mailbox"]
        self._agent_state = symbols["agent_state"]
        workspace = symbols["agent_buffer"] + _FRAME_BYTES
        self.agent = Agent(
            has_fpu=bool(core.fpu),
            word_bytes=4,
            frame_bytes=_FRAME_BYTES,
            workspace=workspace,
            workspace_bytes=home.end - workspace,
            yardstick=symbols["agent_yardstick"],
            spin=symbols["agent_spin"],
        )

    def holds(self, address: int) -> bool:
        """Whether an instruction is one of the loop's own."""
        return self.start <= address < self.start + len(self.code)

    def prepare(self, client: Client, order: LoopOrder) -> None:
        """Set a halted core up to carry out an order when it is resumed."""
        client.write(self.mailbox, _MAILBOX.pack(*order, 0, 0))
        client.set_register("pc", self.entry)

    def rows_done(self, client: Client) -> int:
        _, row, _ = _AGENT_STATE.unpack(client.read(self._agent_state, _AGENT_STATE.size))
        return int(row)

    def report(self, client: Client, order: LoopOrder) -> LoopReport:
        """Read the code, the mailbox and the agent's state, which the linker script has put in one piece."""
        seen = client.read(self.start, self._agent_state + _AGENT_STATE.size - self.start)
        *order_now, outcome, has_counter = _MAILBOX.unpack_from(seen, self.mailbox - self.start)
        detail, row, status = _AGENT_STATE.unpack_from(seen, self._agent_state - self.start)
        is_intact = seen.startswith(self.code) and tuple(order_now) == order
        return LoopReport(is_intact, outcome, bool(has_counter), Reply(0, status, order.paint, row, detail, b""))
