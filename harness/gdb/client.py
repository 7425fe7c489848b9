"""The client's end of GDB's remote protocol, kept to what the servers of debug probes have in common."""

import re
import time
from typing import NamedTuple
from xml.parsers import expat

from harness.gdb.packets import Channel, Disconnected, Refused, StopPoint

_REPLY_SECONDS = 10.0
_DEFAULT_PACKET_BYTES = 400  # what GDB assumes of a server that names no size
_HEADER_BYTES = 32  # more than the longest `M` packet has besides its data
_MOST_INCLUDES = 32  # files in one target description
_HEX = re.compile(r"[0-9a-fA-F]+")
_STOP_REPLY = re.compile(r"[ST][0-9a-fA-F]{2}.*")
_OUTPUT = re.compile(r"O((?:[0-9a-fA-F]{2})*)")
_ERROR = re.compile(r"E([0-9a-fA-F]{2}|\..*)")


class _Register(NamedTuple):
    """Where a server keeps a register."""

    number: int
    nbytes: int


class Client:
    """Controls one core through a server.

    Any method may raise Refused or Disconnected, and all but `wait` and `halt` need the core halted.
    """

    def __init__(self, channel: Channel) -> None:
        self.output = bytearray()  # what the server has printed while the core ran
        self.registers: dict[str, _Register] = {}  # by name in lower case, since OpenOCD has spelt one `xPSR`
        self.is_running = False
        self._channel = channel
        self._all_registers = ""  # the reply to `g`, for as long as nothing can have changed them
        self._chunk_bytes = 4  # of memory in one packet
        self._next_register_number = 0
        self._files_read = 0

    def connect(self) -> None:
        """Agree on a packet size, and learn the registers' numbers. Servers halt the core when a client connects."""
        self._channel.greet()
        supported = self._ask("qSupported:xmlRegisters=arm")
        if _STOP_REPLY.fullmatch(supported):  # QEMU reports that halt unasked
            supported = self._reply()
        size = re.search(r"PacketSize=([0-9a-fA-F]+)", supported)
        packet_bytes = int(size[1], 16) if size else _DEFAULT_PACKET_BYTES
        self._chunk_bytes = max((packet_bytes - _HEADER_BYTES) // 8 * 4, 4)  # whole words, at two digits a byte
        if "QStartNoAckMode+" in supported and self._ask("QStartNoAckMode") == "OK":
            self._channel.acknowledges = False
        self._describe("target.xml")
        self._ask("?")

    def read(self, address: int, size: int) -> bytes:
        data = b""
        while len(data) < size:  # a server may send less than it was asked for
            data += self._bytes(f"m{address + len(data):x},{min(size - len(data), self._chunk_bytes):x}")
        return data[:size]

    def read_word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 4), "little")

    def write(self, address: int, data: bytes) -> None:
        for start in range(0, len(data), self._chunk_bytes):
            part = data[start : start + self._chunk_bytes]
            self._order(f"M{address + start:x},{len(part):x}:{part.hex()}")

    def register(self, name: str) -> int:
        """Return a register's value.

        Like GDB, this asks for the register alone only if the `g` packet lacks it. pyOCD 0.47 answers no such request.
        """
        number, nbytes = self.registers[name]
        self._all_registers = self._all_registers or self._ask("g")
        start = 2 * sum(other.nbytes for other in self.registers.values() if other.number < number)
        digits = self._all_registers[start : start + 2 * nbytes]
        if len(digits) == 2 * nbytes and _HEX.fullmatch(digits):
            return int.from_bytes(bytes.fromhex(digits), "little")
        return int.from_bytes(self._bytes(f"p{number:x}"), "little")

    def set_register(self, name: str, value: int) -> None:
        number, nbytes = self.registers[name]
        self._order(f"P{number:x}={value.to_bytes(nbytes, 'little').hex()}")

    def insert(self, point: StopPoint) -> None:
        self._order(f"Z{point.kind:d},{point.address:x},{point.size:x}")

    def remove(self, point: StopPoint) -> None:
        self._order(f"z{point.kind:d},{point.address:x},{point.size:x}")

    def monitor(self, command: str) -> None:
        """Send one of the server's own commands. Not every server reports a refusal, so judge it by its effect."""
        self._ask(f"qRcmd,{command.encode().hex()}")

    def resume(self) -> None:
        self.is_running = True
        self._all_registers = ""
        self._channel.send(b"c")

    def wait(self, seconds: float) -> bool:
        """Return whether the core halts in this time."""
        reply = self._next(seconds, self.output)
        if reply is not None and not _STOP_REPLY.fullmatch(reply):
            raise Disconnected(f"the server has lost the core, and answered {reply!r:.40}")
        self.is_running = reply is None
        return not self.is_running

    def halt(self) -> None:
        self._channel.interrupt()
        if not self.wait(_REPLY_SECONDS):
            raise Disconnected(f"the core did not halt within {_REPLY_SECONDS:g} s")

    def detach(self) -> None:
        self._order("D")

    def _describe(self, file: str) -> None:
        """Note the registers of one file of the target description. One without a number follows the one before."""
        text = self._read_file(file)

        def note(tag: str, attributes: dict[str, str]) -> None:
            if tag == "xi:include":
                self._describe(attributes["href"])
            elif tag == "reg":
                number = int(attributes.get("regnum", str(self._next_register_number)), 0)
                self.registers[attributes["name"].lower()] = _Register(number, -(-int(attributes["bitsize"]) // 8))
                self._next_register_number = number + 1

        parser = expat.ParserCreate()  # ElementTree would refuse `xi:`, whose namespace servers do not declare
        parser.StartElementHandler = note
        try:
            parser.Parse(text.encode("latin-1"), True)
        except (expat.ExpatError, KeyError, ValueError) as error:
            raise Refused(f"its {file} is malformed ({error})") from None

    def _read_file(self, file: str) -> str:
        """Return a file of the target description. Each piece starts with `m` if more follow, and the last with `l`."""
        self._files_read += 1
        text = ""
        while True:
            reply = self._ask(f"qXfer:features:read:{file}:{len(text):x},{self._chunk_bytes:x}")
            if not reply.startswith(("m", "l")) or self._files_read > _MOST_INCLUDES:
                raise Refused(f"it gives no {file} to describe its registers")
            text += reply[1:]
            if reply.startswith("l"):
                return text

    def _order(self, request: str) -> None:
        """Send a request whose only good reply is OK."""
        if (reply := self._ask(request)) != "OK":
            raise _refusal(request, reply)

    def _bytes(self, request: str) -> bytes:
        """Send a request whose reply is bytes in hexadecimal, and return those."""
        reply = self._ask(request)
        if _ERROR.fullmatch(reply) or not _HEX.fullmatch(reply) or len(reply) % 2:
            raise _refusal(request, reply)
        return bytes.fromhex(reply)

    def _ask(self, request: str) -> str:
        if request[0] != "m":  # anything but a read of memory may change them
            self._all_registers = ""
        self._channel.send(request.encode("latin-1"))
        reply = self._reply()
        if request[0] in "gmMpPZz" and _STOP_REPLY.fullmatch(reply):  # the core was reset, and has halted again
            return self._reply()
        return reply

    def _reply(self) -> str:
        reply = self._next(_REPLY_SECONDS, bytearray())
        if reply is None:
            raise Disconnected(f"no answer within {_REPLY_SECONDS:g} s")
        return reply

    def _next(self, seconds: float, output: bytearray) -> str | None:
        """Return the next packet that is not text to print, or None if none comes in time. Text goes to `output`."""
        deadline = time.monotonic() + seconds
        while (packet := self._channel.receive(deadline - time.monotonic(), expands_runs=True)) is not None:
            reply = packet.decode("latin-1")
            if not (text := _OUTPUT.fullmatch(reply)):
                return reply
            output += bytes.fromhex(text[1])
        return None


def _refusal(request: str, reply: str) -> Refused:
    return Refused(f"it answered {reply!r:.40} to {request.partition(':')[0]}")
