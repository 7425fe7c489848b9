"""A session with a release that has no agent: the probe halts it, and runs the agent's loop in its free RAM."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from harness.board.halts import FAULTS, fault_cause, whereabouts
from harness.board.link import Reply, RunStatus, Write, next_run_number
from harness.board.probe import Probe
from harness.board.probe_boot import ProbeBoot
from harness.board.probe_loop import LoopOrder, LoopOutcome, LoopReport, ProbeLoop
from harness.board.probe_ram import MOAT_BYTES, ProbeRam, checked_ram, share_out_ram
from harness.board.session import Crashed, Session
from harness.board.spans import EMPTY, Span
from harness.board.workspace import Workspace
from harness.errors import HarnessError
from harness.firmware.image import Image
from harness.gdb.client import Client
from harness.gdb.packets import Refused

_MOAT_PAINT = b"\xd9" * MOAT_BYTES
_MOST_OVERFLOW_BYTES = 1 << 20  # a stack pointer further below the moat is on another stack


class ProbeOptions(NamedTuple):
    """The arguments of `Board` that say how a probe is to use the firmware."""

    boot: bool | str
    free_ram: object  # as the user has given it
    paint_bytes: int | None
    interrupts: bool


class ProbeSession(Session):
    """A session through a probe, which writes only to RAM and to the core's registers.

    Making one proves that the flash holds the image.
    """

    port: Probe
    ram: ProbeRam

    def __init__(
        self, probe: Probe, image: Image, timeout: float, clock_hz: float | None, options: ProbeOptions
    ) -> None:
        super().__init__(probe, image, timeout, clock_hz)
        if not (image.traits.has_vector_table and image.vectors):
            raise HarnessError(f"a probe needs a Cortex-M image with a vector table, and {image.name} is none")
        if options.boot is False:
            raise HarnessError("a board must run its start-up code; give boot= a place to stop at, or leave it out")
        self.has_counter = False  # as the loop has found
        self._options = options
        self._boot = ProbeBoot(probe, image, "main" if options.boot is True else options.boot, timeout)
        self._free_ram = checked_ram(image, options.free_ram)
        self._paint = 0
        self._stack_pointer = 0  # that the loop starts with; 0 until the first boot
        with probe.talking() as client:
            self._boot.compare_flash(client)
        self.restart()

    def restart(self) -> None:
        self.loaded = None
        self.port.reset()
        with self.port.talking() as client:
            self._boot.run_to_place(client)
            self._install_loop(client)
        # The core compares the flash too: a crash may have changed it, and a server may answer from a cache.
        try:
            holds_image = self.holds_image()
        except Crashed as crashed:
            raise HarnessError(
                f"{self.port.name} cannot run the probe's loop in RAM at {self._loop.start:#010x}: "
                f"{crashed.cause or 'the chip was reset, as by a watchdog'}. The core must be privileged at "
                f"{self._boot.place}, and that RAM executable; give boot= an earlier place, or name other RAM in "
                "free_ram="
            ) from None
        if not holds_image:
            raise self._boot.other_firmware()

    def run(
        self, writes: Sequence[Write], rows: int, read: Span = EMPTY, cycles: float = 0, paints: Sequence[int] = ()
    ) -> Reply:
        with self.port.talking() as client:
            try:
                for address, data in writes:
                    client.write(address, data)
                if not rows:
                    return Reply(0, RunStatus.OK, 0, 0, 0, client.read(*read))
            except Refused:
                client.read_word(self._loop.mailbox)  # if this fails too, it is the chip and not the address
                raise Crashed(None) from None
            return self._run_loop(client, rows, self.seconds_for(cycles), paints)._replace(data=client.read(*read))

    def _install_loop(self, client: Client) -> None:
        top = (client.register("sp") & -8) - 8  # aligned as a call needs it, and clear of the firmware's own frame
        if not self._stack_pointer:
            self.ram = share_out_ram(self.image, top, self._free_ram, self._options.paint_bytes)
            self._loop = ProbeLoop(self.image, self.ram.home)
            self.agent = self._loop.agent
            self.workspace = Workspace(self.agent, self.image, "name more RAM in free_ram=(origin, length)")
            self._stack_pointer = top
        elif top != self._stack_pointer:
            raise HarnessError(f"{self._boot.place} is reached with another stack each time; give boot= another place")
        self._write_and_verify(client, self._loop.start, self._loop.code)
        self._write_and_verify(client, self.workspace.end - MOAT_BYTES, _MOAT_PAINT)  # to prove that RAM goes so far
        self._write_and_verify(client, self.ram.moat.address, _MOAT_PAINT)
        client.set_register("sp", top)

    def _write_and_verify(self, client: Client, address: int, data: bytes) -> None:
        try:
            client.write(address, data)
            is_ram = client.read(address, len(data)) == data
        except Refused:
            is_ram = False
        if not is_ram:
            raise HarnessError(f"{self.port.name} has no RAM at {address:#010x}; name some in free_ram=")

    def _run_loop(self, client: Client, rows: int, work_seconds: float, paints: Sequence[int]) -> Reply:
        self._paint = next_run_number(self._paint, paints)
        way_out = self.image.code_pointer(self._boot.reset_handler)
        order = LoopOrder(way_out, self._stack_pointer, rows, self._paint, not self._options.interrupts)
        self._loop.prepare(client, order)
        started = time.monotonic()
        client.resume()
        has_halted = self._wait(client, work_seconds)
        self.last_seconds = max(time.monotonic() - started, 0.001)
        report = self._loop.report(client, order)
        if report.is_intact and report.outcome == LoopOutcome.ENDED and report.reply.status == RunStatus.OK:
            self.has_counter = report.has_counter
            return report.reply
        if report.outcome == LoopOutcome.WAS_RESET:
            raise HarnessError(
                f"{self.port.name} was reset while its core was halted, as by a watchdog that runs on; have the GDB "
                "server freeze the watchdog, or give boot= a place before it is started"
            )
        raise self._diagnose(client, report, has_halted)

    def _wait(self, client: Client, work_seconds: float) -> bool:
        """Return whether the core halts by itself. If not, it is halted.

        Many slow rows must not pass for a hang, so a core that is late is halted to see whether it is getting on. With
        a counter, the loop ends a frame before that, and so no count is disturbed.
        """
        deadline = time.monotonic() + self.timeout + work_seconds
        seconds = self.timeout + work_seconds if self.has_counter else self.timeout
        last_row = 0
        while not client.wait(seconds):
            client.halt()
            pc = client.register("pc")
            if pc in (self._boot.reset_handler, *self._boot.fault_handlers):
                break
            row = self._loop.rows_done(client)
            if row > last_row:
                deadline = time.monotonic() + self.timeout + work_seconds
            elif not self._loop.holds(pc) or time.monotonic() > deadline:
                return False
            last_row = row
            seconds = self.timeout
            client.resume()
        return True

    def _diagnose(self, client: Client, report: LoopReport, has_halted: bool) -> Crashed:
        """Work out why a run has not ended well, from where the core stands."""
        pc = client.register("pc")
        is_at_handler = pc in self._boot.fault_handlers
        where = whereabouts(client, self.image, is_at_handler)
        has_ended = report.outcome == LoopOutcome.ENDED
        moat = self.ram.moat
        is_moat_whole = client.read(*moat) == _MOAT_PAINT
        if pc == self._boot.reset_handler and not has_ended and is_moat_whole:
            return Crashed(report.reply._replace(status=RunStatus.NOT_CONNECTED))
        if not is_moat_whole or moat.address - _MOST_OVERFLOW_BYTES < where.stack_pointer < moat.end:
            cause = "stack overflow: it has used all of the stack that the probe left free"
            if self._free_ram is None:
                cause += "; to leave it more, name other RAM in free_ram="
        elif not report.is_intact:
            return Crashed(None, "stray write: outside every buffer of the call, into the probe's own memory")
        elif has_ended:
            return Crashed(report.reply)
        elif where.exception in FAULTS:
            cause = fault_cause(client, self.image)
        elif not has_halted:
            cause = f"hang: no return within {self.timeout:g} s; if it only needs longer, raise timeout="
            if not self._options.interrupts:
                cause += ", and if it waits for an interrupt, pass interrupts=True"
        elif is_at_handler:
            cause = f"exception {where.exception} has no handler of its own"
        else:
            cause = "the core halted, as at a breakpoint instruction from a failed assertion"

        crashed = Crashed(None, cause, hung=not has_halted)
        is_in_firmware = where.site is not None and not self._loop.holds(where.site)
        if is_in_firmware and report.is_intact and not has_ended:
            crashed.site = where.site
            crashed.callers = where.callers
            crashed.row = report.reply.row
        return crashed
