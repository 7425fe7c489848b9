"""The server's end of GDB's remote protocol, for one core with one thread."""

import contextlib
import enum
import re
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from harness.errors import HarnessError
from harness.gdb.packets import Channel, Disconnected, PointKind, Refused, StopPoint

LOOPBACK = "127.0.0.1"

_WATCH_NAMES = {PointKind.WRITE: "watch", PointKind.READ: "rwatch", PointKind.ACCESS: "awatch"}
_FIXED_REPLIES = {"qAttached": "1", "qC": "QC1", "qfThreadInfo": "m1", "qsThreadInfo": "l", "vCont?": "vCont;c;C;s;S"}
# Continue or step: backwards, plainly or through vCont, and with any signal or thread, which are ignored.
_RESUME = re.compile(r"(b|vCont;)?([cs])(\w\w)?([:;].*)?", re.IGNORECASE)
_OUTPUT_BYTES = 256  # of text in one packet


class Signal(enum.IntEnum):
    """The signal by which a halt is reported. The values are GDB's own, which are the same on every host."""

    INTERRUPT = 2
    TRAP = 5
    FAULT = 11


class RecordingEnd(enum.Enum):
    """The beginning or the end of a recorded run, beyond which GDB cannot step."""

    BEGIN = "begin"
    END = "end"


class Halt(NamedTuple):
    """Why a core has halted."""

    signal: Signal = Signal.TRAP
    watched: StopPoint | None = None  # the watchpoint that was hit
    recording_end: RecordingEnd | None = None  # the end of the recording that was reached
    text: str = ""  # for GDB to print


class RegisterDescription(NamedTuple):
    """One register in the target description, which is the XML file that tells GDB what a core has."""

    name: str
    number: int
    feature: str  # GDB's name for the group of registers that it belongs to
    nbytes: int = 4
    type: str = "int"


class Debuggee(ABC):
    """The core that a server lets GDB control. Any method may raise Refused."""

    architecture: str  # as GDB names it
    registers: list[RegisterDescription]  # by rising number; those of the first feature make up the `g` packet
    packet_bytes = 0x4000
    goes_backwards = False  # it can run in reverse

    @abstractmethod
    def read_register(self, register: RegisterDescription) -> bytes: ...

    @abstractmethod
    def write_register(self, register: RegisterDescription, data: bytes) -> None: ...

    @abstractmethod
    def read(self, address: int, size: int) -> bytes: ...

    @abstractmethod
    def write(self, address: int, data: bytes) -> None: ...

    @abstractmethod
    def insert(self, point: StopPoint) -> None: ...

    @abstractmethod
    def remove(self, point: StopPoint) -> None: ...

    @abstractmethod
    def resume(self, steps: bool, backwards: bool, is_interrupted: Callable[[], bool]) -> Halt:
        """Run one instruction if `steps`, or else until there is a reason to halt."""

    @abstractmethod
    def monitor(self, command: str) -> str:
        """Carry out the text after GDB's `monitor`, and return what to print."""


def listen(port: int) -> socket.socket:
    """Return a socket that listens on a port, or with 0 on any free one.

    Whoever connects can read and change all of the firmware, so only this machine may.
    """
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise HarnessError(f"cannot listen on {LOOPBACK}:{port}: {error.strerror}; choose another port") from None


def serve(connection: socket.socket, debuggee: Debuggee) -> bool:
    """Answer one client until it leaves. Return whether it sent any packet, which a scan for open ports does not."""
    server = _Server(Channel(connection), debuggee)
    with connection, contextlib.suppress(Disconnected):
        server.run()
    return server.was_asked


class _Server:
    """One client's conversation with a debuggee."""

    def __init__(self, channel: Channel, debuggee: Debuggee) -> None:
        self.was_asked = False
        self._channel = channel
        self._debuggee = debuggee
        self._registers = {register.number: register for register in debuggee.registers}
        self._halt = Halt()

    def run(self) -> None:
        while (packet := self._channel.receive()) != b"k":
            assert packet is not None
            self.was_asked = True
            request = packet.decode("latin-1")
            try:
                reply = self._answer(request)
            except (Refused, ValueError, KeyError):  # the last two come from a malformed request
                reply = "E01"
            self._channel.send(reply.encode("latin-1"))
            if request == "QStartNoAckMode":
                self._channel.acknowledges = False
            elif request.startswith(("D", "vKill")):
                self._channel.receive(0.2)  # closing on an unread acknowledgement could discard our reply
                return

    def _answer(self, request: str) -> str:
        """Return the reply to a request. An empty one says that the request is not supported."""
        debuggee = self._debuggee
        letter = request[:1]
        rest = request[1:]
        if len(request) > debuggee.packet_bytes:
            raise Refused
        if request in _FIXED_REPLIES:
            return _FIXED_REPLIES[request]
        if request.startswith(("QStartNoAckMode", "vKill", "D", "H", "T", "!")):
            return "OK"
        if found := _RESUME.fullmatch(request):
            return self._resume(steps=found[2] in "sS", backwards=found[1] == "b")
        match letter:
            case "?":
                return _stop_reply(self._halt)
            case "g":
                first = debuggee.registers[0].feature
                return "".join(debuggee.read_register(r).hex() for r in debuggee.registers if r.feature == first)
            case "p":
                return debuggee.read_register(self._registers[int(rest, 16)]).hex()
            case "P":
                number, value = rest.split("=")
                register = self._registers[int(number, 16)]
                debuggee.write_register(register, _sized(bytes.fromhex(value), register.nbytes))
            case "m":
                address, size = _numbers(rest)
                return debuggee.read(address, min(size, debuggee.packet_bytes // 2)).hex()
            case "M":
                place, value = rest.split(":")
                address, size = _numbers(place)
                debuggee.write(address, _sized(bytes.fromhex(value), size))
            case "Z" | "z":
                kind, address, size = _numbers(rest)
                change = debuggee.insert if letter == "Z" else debuggee.remove
                change(StopPoint(PointKind(kind), address, size))
            case _:
                return self._query(request)
        return "OK"

    def _query(self, request: str) -> str:
        debuggee = self._debuggee
        if request.startswith("qSupported"):
            features = f"PacketSize={debuggee.packet_bytes:x};qXfer:features:read+;QStartNoAckMode+;vContSupported+"
            return f"{features};ReverseStep+;ReverseContinue+" if debuggee.goes_backwards else features
        if request.startswith(prefix := "qXfer:features:read:target.xml:"):
            offset, size = _numbers(request.removeprefix(prefix))
            rest = _description(debuggee)[offset:]
            size = min(size, debuggee.packet_bytes - 1)
            return ("m" if len(rest) > size else "l") + rest[:size]
        if request.startswith(prefix := "qRcmd,"):
            try:
                self._print(debuggee.monitor(bytes.fromhex(request.removeprefix(prefix)).decode().strip()))
            except Refused as refusal:
                self._print(f"{refusal}\n")
                raise
            return "OK"
        return ""

    def _resume(self, steps: bool, backwards: bool) -> str:
        self._halt = self._debuggee.resume(steps, backwards, self._channel.is_interrupted)
        self._print(self._halt.text)
        return _stop_reply(self._halt)

    def _print(self, text: str) -> None:
        data = text.encode()
        for start in range(0, len(data), _OUTPUT_BYTES):
            self._channel.send(b"O" + data[start : start + _OUTPUT_BYTES].hex().encode())


def _stop_reply(halt: Halt) -> str:
    watched = f"{_WATCH_NAMES[halt.watched.kind]}:{halt.watched.address:x};" if halt.watched else ""
    end = f"replaylog:{halt.recording_end.value};" if halt.recording_end else ""
    return f"T{halt.signal:02x}{watched}{end}thread:1;"


def _description(debuggee: Debuggee) -> str:
    """Return the target description."""
    # Without the `osabi`, a GDB that was built for Linux would take the firmware for a Linux program.
    lines = [f"<target><architecture>{debuggee.architecture}</architecture><osabi>none</osabi>"]
    for feature, registers in groupby(debuggee.registers, key=lambda register: register.feature):
        lines.append(f'<feature name="{feature}">')
        lines += [
            f'<reg name="{r.name}" bitsize="{8 * r.nbytes}" regnum="{r.number}" type="{r.type}"/>' for r in registers
        ]
        lines.append("</feature>")
    return "\n".join([*lines, "</target>"])


def _numbers(text: str) -> list[int]:
    numbers = [int(part, 16) for part in text.split(",")]
    if not all(0 <= number < 2**32 for number in numbers):
        raise Refused
    return numbers


def _sized(data: bytes, size: int) -> bytes:
    if len(data) != size:
        raise Refused
    return data
