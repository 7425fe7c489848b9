"""A session with a release that has no agent: the probe halts it, and runs the agent's loop in its free RAM."""

import struct
import time
from collections.abc import Sequence
from typing import NamedTuple

from harness.board.halts import FAULTS, fault_cause, whereabouts
from harness.board.link import Reply, RunStatus
from harness.board.probe import Probe
from harness.board.probe_loop import MOAT_BYTES, Loop, Places, checked_ram, find_places
from harness.board.session import MARGIN, Crashed, Session
from harness.board.spans import Span
from harness.board.workspace import Workspace
from harness.emulator.system import places
from harness.errors import HarnessError
from harness.firmware.image import Function, Image
from harness.gdb.client import Client
from harness.gdb.packets import PointKind, Refused, StopPoint

_START_SECONDS = 5
_VTOR, _CCR, _CPACR = 0xE000_ED08, 0xE000_ED14, 0xE000_ED88
_CACHES = 3 << 16  # in CCR
_FPU_ACCESS = 0xF << 20  # in CPACR
_THUMB = 1 << 24  # in xPSR
_MAILBOX = struct.Struct("<7I")  # as in loop.c, like the next two; `mcu_agent_state` follows it
_ENDED = 0x600D_F00D
_WAS_RESET = 0x0DDB_A115
_STATE = struct.Struct("<4xIHxB")  # detail, row and status
_MOAT = b"\xd9" * MOAT_BYTES


class ProbeOptions(NamedTuple):
    """Those of `Board` that say how a probe is to use the firmware."""

    boot: bool | str
    free_ram: object
    paint_bytes: int | None
    interrupts: bool


class ProbeSession(Session):
    """Making one proves that the flash holds the image. Nothing here writes to anything but RAM and core registers."""

    def __init__(
        self, probe: Probe, image: Image, timeout: float, clock_hz: float | None, options: ProbeOptions
    ) -> None:
        boot, free_ram, paint_bytes, interrupts = options
        super().__init__(probe, image, timeout, clock_hz)
        if not (image.traits.has_vector_table and image.vectors):
            raise HarnessError(f"a probe needs a Cortex-M image with a vector table, and {image.name} is none")
        if boot is False:
            raise HarnessError("a board must run its start-up code; give boot= a place to stop at, or leave it out")
        self.has_counter = False
        self.places: Places
        self._probe = probe
        self._place = "main" if boot is True else boot
        self._stops = places.addresses(image, self._place)
        self._reset_handler = image.vectors[1]
        self._free_ram = checked_ram(image, free_ram)
        self._paint_bytes = paint_bytes
        self._masks = not interrupts
        self._paint = 0
        self._stack_pointer: int | None = None
        self._compare_flash()
        self.restart()

    def restart(self) -> None:
        self.loaded = None
        self._probe.reset()
        with self._probe.talking() as client:
            self._boot(client)
            self._install_loop(client)
        # Again, and this time by the core: a crash may have changed the flash, and a server may answer from a cache.
        try:
            holds_image = self.holds_image()
        except Crashed as crashed:
            raise HarnessError(
                f"{self.port.name} cannot run the probe's loop in RAM at {self._loop.start:#010x}: "
                f"{crashed.cause or 'the chip was reset, as by a watchdog'}. The core must be privileged at "
                f"{self._place}, and that RAM executable; give boot= an earlier place, or name other RAM in free_ram="
            ) from None
        if not holds_image:
            raise self._other_firmware("")

    def run(
        self,
        writes: Sequence[tuple[int, bytes]],
        rows: int,
        read: Span = (0, 0),
        cycles: float = 0,
        paint: Sequence[int] = (),
    ) -> Reply:
        with self._probe.talking() as client:
            try:
                for address, data in writes:
                    client.write(address, data)
                if not rows:
                    return Reply(0, RunStatus.OK, 0, 0, 0, client.read(*read))
            except Refused:
                client.read_word(self._loop.mailbox)  # if this fails too, it is the chip and not the address
                raise Crashed(None) from None
            self._paint = next((byte for byte in paint if byte != self._paint), self._paint % 255 + 1)
            order = self._reset_handler | 1, self._stack_pointer, rows, self._paint, self._masks
            client.write(self._loop.mailbox, _MAILBOX.pack(*order, 0, 0))
            client.set_register("pc", self._loop.entry)
            started = time.monotonic()
            client.resume()
            has_halted = self._wait(client, MARGIN * cycles / self.clock_hz)
            self.last_seconds = max(time.monotonic() - started, 0.001)
            return self._outcome(client, order, has_halted)._replace(data=client.read(*read))

    def _compare_flash(self) -> None:
        with self._probe.talking() as client:
            for address, expected in self._image.stored:
                try:
                    found = client.read(address, len(expected))
                except Refused:
                    found = b""
                if found == expected:
                    continue
                if not any(found):
                    seen = "reads as zeros" if found else "is unreadable"
                    raise HarnessError(
                        f"the flash of {self.port.name} at {address:#010x} {seen}; "
                        f"the chip is locked against debuggers, or is not the one that {self._image.name} is for"
                    )
                first = next(n for n, (one, other) in enumerate(zip(found, expected, strict=True)) if one != other)
                raise self._other_firmware(f", from {address + first:#010x} on")

    def _other_firmware(self, where: str) -> HarnessError:
        return HarnessError(f"the firmware on {self.port.name} is not {self._image.path}{where}; flash that first")

    def _boot(self, client: Client) -> None:
        """Run from reset to the place, and note the handlers that the firmware has there."""
        image = self._image
        assert image.vector_table is not None
        handlers = self._fault_handlers(client, image.vector_table)
        self._probe.set_points([*map(self._point_at, self._stops)], [*map(self._point_at, handlers[:1])])
        client.resume()
        seconds = max(self.timeout, _START_SECONDS)
        has_halted = client.wait(seconds)
        if not has_halted:
            client.halt()
        pc = client.register("pc")
        if pc not in self._stops:
            where = whereabouts(client, image, pc in handlers)
            cause = f"{self._place} was not reached within {seconds:g} s of a reset; look for a wait or a watchdog"
            if where.exception in FAULTS:
                cause = f"{fault_cause(client, image)}, on the way to {self._place}"
            elif has_halted:
                cause = f"the core halted on the way to {self._place}"
            symbol = image.function_at(self._reset_handler)
            start_up = Function(symbol.display_name if symbol else "start-up", self._reset_handler, None)
            raise image.fault(cause, where.site, start_up, self.port.name, where.callers)
        if image.architecture.core().fpu and not client.read_word(_CPACR) & _FPU_ACCESS:
            raise HarnessError(f"the FPU of {self.port.name} is still off at {self._place}; give boot= a later place")
        if client.read_word(_CCR) & _CACHES:
            raise HarnessError(
                f"the caches of {self.port.name} are on at {self._place}, and could hide what a probe writes to RAM; "
                "give boot= an earlier place"
            )
        self._handlers = self._fault_handlers(client, client.read_word(_VTOR) or image.vector_table)

    def _fault_handlers(self, client: Client, table: int) -> list[int]:
        """HardFault's comes first. A core without the others may have anything in their places."""
        count = 1 if self._image.architecture.core().is_baseline else len(FAULTS)
        words = struct.unpack(f"<{count}I", client.read(table + 4 * FAULTS[0], 4 * count))
        return [word - 1 for word in words if word & 1 and self._image.function_at(word - 1)]

    def _point_at(self, address: int) -> StopPoint:
        """A server might rewrite the flash for a software breakpoint there, and comparators may not reach RAM."""
        in_ram = any(section.in_ram and section.address <= address < section.end for section in self._image.sections)
        return StopPoint(PointKind.SOFTWARE if in_ram else PointKind.HARDWARE, address, 2)

    def _install_loop(self, client: Client) -> None:
        top = (client.register("sp") & -8) - 8
        if self._stack_pointer is None:
            self.places = find_places(self._image, top, self._free_ram, self._paint_bytes)
            self._loop = Loop(self._image, self.places.home)
            self.agent = self._loop.agent
            self.space = Workspace(self.agent, self._image)
            self.space.advice = "name more RAM in free_ram=(origin, length)"
            self._stack_pointer = top
        elif top != self._stack_pointer:
            raise HarnessError(f"{self._place} is reached with another stack each time; give boot= another place")
        loop = self._loop
        for address, data in (loop.start, loop.code), (self.space.end - MOAT_BYTES, _MOAT), (self._moat, _MOAT):
            try:
                client.write(address, data)
                is_ram = client.read(address, len(data)) == data
            except Refused:
                is_ram = False
            if not is_ram:
                raise HarnessError(f"{self.port.name} has no RAM at {address:#010x}; name some in free_ram=")
        client.set_register("sp", top)
        client.set_register("xpsr", client.register("xpsr") & 0x1FF | _THUMB)  # the place may be inside an IT block
        caught = [*map(self._point_at, [self._reset_handler, *self._handlers])]
        self._probe.set_points(caught[:2], caught[2:])

    @property
    def _moat(self) -> int:
        return self.places.stack_floor - MOAT_BYTES

    def _wait(self, client: Client, work_seconds: float) -> bool:
        """Whether the core halts by itself. If not, it is halted.

        Many slow rows must not pass for a hang, so a core that is late is halted to see whether it is getting on. With
        a counter, the loop ends a frame before that, and so no count is disturbed.
        """
        deadline = time.monotonic() + self.timeout + work_seconds
        seconds = self.timeout + work_seconds * self.has_counter
        last_row = 0
        while not client.wait(seconds):
            client.halt()
            pc = client.register("pc")
            if pc in (self._reset_handler, *self._handlers):
                break
            row = _STATE.unpack(client.read(self._loop.state, _STATE.size))[1]
            if row > last_row:
                deadline = time.monotonic() + self.timeout + work_seconds
            elif not self._loop.holds(pc) or time.monotonic() > deadline:
                return False
            last_row = row
            seconds = self.timeout
            client.resume()
        return True

    def _outcome(self, client: Client, order: tuple[int | None, ...], has_halted: bool) -> Reply:
        loop = self._loop
        seen = client.read(loop.start, loop.state + _STATE.size - loop.start)
        *given, outcome, has_counter = _MAILBOX.unpack_from(seen, loop.mailbox - loop.start)
        detail, row, status = _STATE.unpack_from(seen, loop.state - loop.start)
        is_intact = seen.startswith(loop.code) and tuple(given) == order
        reply = Reply(0, status, self._paint, row, detail, b"")
        if is_intact and outcome == _ENDED and status == RunStatus.OK:
            self.has_counter = bool(has_counter)
            return reply
        if outcome == _WAS_RESET:
            raise HarnessError(
                f"{self.port.name} was reset while its core was halted, as by a watchdog that runs on; have the GDB "
                "server freeze the watchdog, or give boot= a place before it is started"
            )

        pc = client.register("pc")
        where = whereabouts(client, self._image, pc in self._handlers)
        has_overflowed = client.read(self._moat, MOAT_BYTES) != _MOAT
        if pc == self._reset_handler and outcome != _ENDED and not has_overflowed:
            raise Crashed(reply._replace(status=RunStatus.NOT_CONNECTED))
        if has_overflowed or (self._moat - (1 << 20) < where.stack_pointer < self.places.stack_floor):
            cause = "stack overflow: it has used all of the stack that the probe left free"
            cause += "; to leave it more, name other RAM in free_ram=" * (self._free_ram is None)
        elif not is_intact:
            raise Crashed(None, "stray write: outside every buffer of the call, into the probe's own memory")
        elif outcome == _ENDED:
            raise Crashed(reply)
        elif where.exception in FAULTS:
            cause = fault_cause(client, self._image)
        elif not has_halted:
            cause = f"hang: no return within {self.timeout:g} s; if it only needs longer, raise timeout="
            cause += ", and if it waits for an interrupt, pass interrupts=True" * self._masks
        elif pc in self._handlers:
            cause = f"exception {where.exception} has no handler of its own"
        else:
            cause = "the core halted, as at a breakpoint instruction from a failed assertion"
        crashed = Crashed(None, cause, hung=not has_halted)
        if outcome != _ENDED and is_intact and where.site is not None and not loop.holds(where.site):
            crashed.site = where.site
            crashed.callers = where.callers
            crashed.row = row
        raise crashed
