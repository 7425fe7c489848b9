"""Bring a release behind a probe to the place from which its functions are called, and check that it can run them."""

import struct

from harness.board.halts import EXCEPTION_BITS, FAULTS, fault_cause, whereabouts
from harness.board.probe import Probe
from harness.emulator.system import places
from harness.errors import Fault, HarnessError
from harness.firmware.image import Function, Image
from harness.gdb.client import Client
from harness.gdb.packets import PointKind, Refused, StopPoint

_START_SECONDS = 5  # at least, for the firmware to reach its place
_VTOR, _CCR, _CPACR = 0xE000_ED08, 0xE000_ED14, 0xE000_ED88
_CACHES = 3 << 16  # in CCR
_FPU_ACCESS = 0xF << 20  # in CPACR
_THUMB = 1 << 24  # in xPSR


class ProbeBoot:
    """Runs an image from reset to `place`, which is a function or "file.c:line"."""

    def __init__(self, probe: Probe, image: Image, place: str, timeout: float) -> None:
        assert image.vectors
        self.place = place
        self.reset_handler = image.vectors.reset_handler
        self.fault_handlers: list[int] = []  # that the firmware has at its place; HardFault's comes first
        self._probe = probe
        self._image = image
        self._stops = places.addresses(image, place)
        self._seconds = max(timeout, _START_SECONDS)

    def compare_flash(self, client: Client) -> None:
        """Refuse a board that holds another image, before anything of it is run."""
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
                    f"the flash of {self._probe.name} at {address:#010x} {seen}; "
                    f"the chip is locked against debuggers, or is not the one that {self._image.name} is for"
                )
            first = next(n for n, (one, other) in enumerate(zip(found, expected, strict=True)) if one != other)
            raise self.other_firmware(f", from {address + first:#010x} on")

    def other_firmware(self, where: str = "") -> HarnessError:
        return HarnessError(f"the firmware on {self._probe.name} is not {self._image.path}{where}; flash that first")

    def run_to_place(self, client: Client) -> None:
        """Run a core that has just been reset. It is left halted, with breakpoints at its reset and fault handlers."""
        image = self._image
        assert image.vector_table is not None
        early_handlers = self._read_fault_handlers(client, image.vector_table)
        self._probe.set_points(self._breakpoints(self._stops), self._breakpoints(early_handlers[:1]))
        client.resume()
        has_halted = client.wait(self._seconds)
        if not has_halted:
            client.halt()
        pc = client.register("pc")
        if pc not in self._stops:
            raise self._stopped_short(client, has_halted, is_at_handler=pc in early_handlers)
        self._check_settings(client)

        # The place may be inside an IT block, whose conditions must not reach the loop.
        client.set_register("xpsr", client.register("xpsr") & EXCEPTION_BITS | _THUMB)
        self.fault_handlers = self._read_fault_handlers(client, client.read_word(_VTOR) or image.vector_table)
        points = self._breakpoints([self.reset_handler, *self.fault_handlers])
        self._probe.set_points(needed=points[:2], welcome=points[2:])

    def _stopped_short(self, client: Client, has_halted: bool, is_at_handler: bool) -> Fault:
        image = self._image
        where = whereabouts(client, image, is_at_handler)
        if where.exception in FAULTS:
            cause = f"{fault_cause(client, image)}, on the way to {self.place}"
        elif has_halted:
            cause = f"the core halted on the way to {self.place}"
        else:
            cause = f"{self.place} was not reached within {self._seconds:g} s of a reset; look for a wait or a watchdog"
        symbol = image.function_at(self.reset_handler)
        start_up = Function(symbol.display_name if symbol else "start-up", self.reset_handler, None)
        return image.fault(cause, where.site, start_up, self._probe.name, where.callers)

    def _check_settings(self, client: Client) -> None:
        name = self._probe.name
        if self._image.architecture.core().fpu and not client.read_word(_CPACR) & _FPU_ACCESS:
            raise HarnessError(f"the FPU of {name} is still off at {self.place}; give boot= a later place")
        if client.read_word(_CCR) & _CACHES:
            raise HarnessError(
                f"the caches of {name} are on at {self.place}, and could hide what a probe writes to RAM; "
                "give boot= an earlier place"
            )

    def _read_fault_handlers(self, client: Client, vector_table: int) -> list[int]:
        """A baseline core has only HardFault, and may have anything in the places of the others."""
        count = 1 if self._image.architecture.core().is_baseline else len(FAULTS)
        pointers = struct.unpack(f"<{count}I", client.read(vector_table + 4 * FAULTS[0], 4 * count))
        return [pointer - 1 for pointer in pointers if pointer & 1 and self._image.function_at(pointer - 1)]

    def _breakpoints(self, addresses: list[int]) -> list[StopPoint]:
        """A server might rewrite the flash for a software breakpoint there, and comparators may not reach RAM."""
        points = []
        for address in addresses:
            in_ram = any(s.in_ram and s.address <= address < s.end for s in self._image.sections)
            points.append(StopPoint(PointKind.SOFTWARE if in_ram else PointKind.HARDWARE, address, 2))
        return points
