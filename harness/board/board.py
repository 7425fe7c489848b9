"""A board as a target. This opens the connection, and passes each request to the module whose job it is."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from harness.board.audit import BoardAudit
from harness.board.counter import Counter, NoCounter
from harness.board.failures import FailureReporter
from harness.board.frames import Frames
from harness.board.free_ram import free_ram_below
from harness.board.history import Called, History, Rewinder, Wrote
from harness.board.model_request import ModelRequest, terminals
from harness.board.places import WAIT_SECONDS, is_behind_probe, open_port, platform_at
from harness.board.port import LATENCY_SECONDS, SerialLine
from harness.board.predictions import Predictions
from harness.board.probe import Probe
from harness.board.probe_session import ProbeOptions, ProbeSession
from harness.board.serial_session import SerialSession
from harness.board.session import Crashed
from harness.board.spans import Span
from harness.board.twin import Twin
from harness.calling.plan import Plan, Role
from harness.calling.values import Array, is_finite
from harness.errors import Fault, HarnessError, NoRoom
from harness.firmware.boards import BoardFolder, Platform
from harness.firmware.image import Image
from harness.target import listening
from harness.target.backend import Backend, Setup
from harness.target.capability import Capability
from harness.target.device import Costs
from harness.target.target import Target
from harness.text import as_text

_NOMINAL_HZ = 16e6  # for a board whose clock is unknown
_RAM_REACH_BYTES = 1 << 24  # an address further than this from every variable is taken to be no RAM


class Board(Target):
    """Runs the functions of an image that includes the agent over a serial line, or of any image through a probe.

    `port` is a pyserial port or URL, or "gdb://HOST:PORT"; or, given the `board`, one of "bench", "virtual", "qemu" and
    "simavr". A call that is silent for `timeout` seconds has hung. A board that another run holds is awaited for `wait`
    seconds. The last three options are for a probe: `boot` is a function or "file.c:line" to stop at instead of main,
    `free_ram` is the (origin, length) of RAM for the calls' buffers, and `interrupts` lets the firmware's run.
    """

    def __init__(
        self,
        elf: str | os.PathLike[str],
        port: str,
        *,
        board: str | Platform | None = None,
        baud: int | None = None,
        timeout: float = 3,
        paint_bytes: int | None = None,
        bench: str | os.PathLike[str] = "bench.toml",
        wait: float = WAIT_SECONDS,
        symbols: str | os.PathLike[str] | None = None,
        boot: bool | str = True,
        free_ram: tuple[int, int] | None = None,
        interrupts: bool = False,
    ) -> None:
        if not (is_finite(timeout) and timeout > 0):
            raise HarnessError(f"timeout is a positive number of seconds, got {timeout!r}")
        if not (paint_bytes is None or (isinstance(paint_bytes, int | np.integer) and paint_bytes >= 16)):
            raise HarnessError(f"paint_bytes is a whole number of at least 16, got {paint_bytes!r}")
        image = Image(elf, symbols)
        platform = platform_at(board, port)
        has_agent = any(symbol.linkage_name == "mcu_agent_buffer" for symbol in image.symbols)
        if not (has_agent or is_behind_probe(platform, bench)):
            raise HarnessError(
                f"{image.path} does not include the agent; build it for a board, or add it with `mcu-harness agent` "
                "and call mcu_agent_run()"
            )
        opened = open_port(platform, image, baud, bench, wait)
        try:
            if isinstance(opened, Probe):
                options = ProbeOptions(boot, free_ram, paint_bytes, interrupts)
                frames = _connect_by_probe(opened, image, platform.folder, timeout, options)
            else:
                frames = _connect_by_line(opened, image, platform.folder, timeout, paint_bytes)
        except BaseException:
            opened.close()
            raise

        clock_hz = _clock_of(platform.folder)
        nominal_hz = clock_hz or _NOMINAL_HZ
        costs = Costs(1 / nominal_hz, opened.seconds_for(1), LATENCY_SECONDS)
        super().__init__(image, str(platform), opened.cycle_source, _capabilities(frames), costs)
        self.core = platform.core or image.architecture.cpu()
        self.modelled = opened.modelled
        self.counted_at_hz = clock_hz
        self.session = frames.session
        self.counter = frames.counter

        reporter = FailureReporter(self.session, self.name, hang_cycles=int(timeout * nominal_hz))
        self._frames = frames
        self._present = History()  # the state that the user sees; the board follows when it is next used
        self._rewinder = Rewinder(frames, reporter, self._present)
        self._twin = Twin(image, boot if isinstance(opened, Probe) else "mcu_agent_run")
        self._predictions = Predictions(frames, self._rewinder, reporter, self._twin, paint_bytes is None)
        self._audit = BoardAudit(frames, self._rewinder, self._predictions, reporter)
        self.mark()

    @classmethod
    def open(cls, elf: Path, platform: Platform, options: dict[str, Any]) -> Self:
        return cls(elf, platform.where, board=platform, **options)

    @property
    def output(self) -> str:
        """What the firmware has printed between the agent's replies."""
        return as_text(self.session.port.output)

    def take_output(self) -> str:
        text = self.output
        self.session.port.output.clear()
        return text

    def release(self) -> None:
        self.session.port.close()
        self._twin.close()

    def save_state(self) -> History:
        return self._present

    def load_state(self, state: History) -> None:
        self._present = state

    def read_memory(self, address: int, size: int) -> bytes:
        with self._using(None):
            return self._rewinder.read(self._present, Span(address, size))

    def write_memory(self, address: int, data: bytes) -> None:
        self._check_writable(address, len(data))
        self._present = History(self._present, Wrote(address, data))

    def run_rows(self, plan: Plan, rows: Array, setup: Setup | None, *, stream: bool) -> Array:
        self._check_writes_of(plan, None if stream else setup)
        with self._using(setup):
            if setup is None:
                self._present, results = self._rewinder.call(self._present, Called(plan, rows))
                self._frames.check_counts()
                self._twin.note_counts(results)
                return results
            request = ModelRequest(plan, setup, stream)
            results = self._predictions.run(request, rows)
            self._frames.check_counts()
            for suspect in self._twin.screen(request, rows, results):
                self._audit.examine_suspect(request, rows, suspect)
            return results

    def audit_rows(self, plan: Plan, rows: Array, setup: Setup, *, stream: bool) -> None:
        self._check_writes_of(plan, None if stream else setup)
        with self._using(setup):
            self._audit.examine(ModelRequest(plan, setup, stream), rows)

    @contextlib.contextmanager
    def traceable(self, start: History) -> Iterator[tuple[Backend, object]]:
        if self._twin.emulator is None:
            raise HarnessError("the emulator cannot run this image, and a board cannot be traced")
        with listening.attached(None):  # the twin's runs are none of the test's
            yield self._twin.emulator, self._twin.state_like(start)

    @contextlib.contextmanager
    def _using(self, setup: Setup | None) -> Iterator[None]:
        """Use the board for a model, or with None for anything else. An error leaves its state unknown."""
        self._predictions.hide_leftovers_from(setup)
        try:
            yield
        except NoRoom:
            raise
        except BaseException as error:
            self._rewinder.forget()
            if isinstance(error, Fault):
                self.reset()
            if isinstance(error, Crashed):
                message = f"{self.name} failed between calls, as if an interrupt had crashed: {error}"
                raise HarnessError(message) from None
            raise

    def _check_writes_of(self, plan: Plan, restored: Setup | None) -> None:
        """Check where a plan's inputs go, and the state of a setup that is put back after each row."""
        for span in terminals(plan, Role.INPUT):
            self._check_writable(span.address, span.size)
        for region in (restored and restored.state) or ():
            self._check_writable(region.address, region.size)

    def _check_writable(self, address: int, size: int) -> None:
        """Refuse all but RAM. The agent would write anywhere, and a byte at a time, which a peripheral may not take."""
        start = address + self.image.traits.ram_offset
        sections = self.image.sections
        is_flash = any(s.address < start + size and start < s.end for s in sections if not s.in_ram)
        is_near_ram = any(abs(s.address - start) < _RAM_REACH_BYTES for s in sections if s.in_ram)
        if is_flash or not is_near_ram:
            raise HarnessError(f"on {self.name}, only RAM can be written, and {address:#010x} is not in it")


def _connect_by_line(
    line: SerialLine, image: Image, folder: BoardFolder | None, timeout: float, paint_bytes: int | None
) -> Frames:
    session = SerialSession(line, image, timeout, _clock_of(folder))
    counter = Counter(session, folder, "correct mcu_port_cycles")
    stack_top = counter.stack_pointer + image.traits.stack_top_offset
    return Frames(session, counter, free_ram_below(image, stack_top, paint_bytes))


def _connect_by_probe(
    probe: Probe, image: Image, folder: BoardFolder | None, timeout: float, options: ProbeOptions
) -> Frames:
    session = ProbeSession(probe, image, timeout, _clock_of(folder), options)
    if session.has_counter:
        counter = Counter(session, folder, "check that the firmware and the server leave DWT alone", is_dwt=True)
    else:
        counter = NoCounter(session)
        probe.cycle_source = "unknown, as the core's DWT cycle counter is absent or stands still"
    free_ram = free_ram_below(image, counter.stack_pointer, counter.stack_pointer - session.ram.stack_floor)
    return Frames(session, counter, free_ram._replace(unused=session.ram.unused))


def _clock_of(folder: BoardFolder | None) -> int | None:
    return folder.clock_hz if folder else None


def _capabilities(frames: Frames) -> set[Capability]:
    if isinstance(frames.counter, NoCounter):
        return set()
    return {Capability.INSTRUCTIONS if frames.session.port.ticks_per_instruction else Capability.CYCLES}
