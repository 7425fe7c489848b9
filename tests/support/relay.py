"""A loopback relay between the host and a stand-in board, which acts as a slow or faulty line."""

import contextlib
import queue
import random
import socket
import threading
import time

from harness.board.port import PortLost
from harness.board.stand_ins import StandIn
from harness.firmware.boards import platform_named
from harness.firmware.image import Image

PIECE_BYTES = 64  # that arrive together, as in a USB packet


class Wire:
    """One direction of the line. A thread of its own gives each piece to `deliver` when that is due."""

    def __init__(self, deliver, seed, damage, baud, latency=0.0):
        self.faults = 0
        self._deliver = deliver
        self._random = random.Random(seed)
        self._damage = damage
        self._baud = baud
        self._latency = latency
        self._free_at = 0.0
        self._pieces = queue.Queue()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def carry(self, data):
        data, delay = self._damaged(data)
        for start in range(0, len(data), PIECE_BYTES):
            piece = bytes(data[start : start + PIECE_BYTES])
            seconds = 10 * len(piece) / self._baud if self._baud else 0
            self._free_at = max(self._free_at, time.monotonic() + delay) + seconds
            self._pieces.put((self._free_at + self._latency, piece))

    def close(self):
        self._pieces.put(None)
        self._thread.join()

    def _damaged(self, data):
        """Return the data with runs of bytes dropped, flipped or repeated, and the seconds by which it is held up."""
        choose = self._random.choice
        data = bytearray(data)
        delay = 0.0
        for index in reversed(range(len(data))) if self._damage else ():
            if self._random.random() < self._damage:
                self.faults += 1
                run = data[index : index + choose([1, 1, 50, 5000])]
                flipped = bytes([run[0] ^ 1 << self._random.randrange(8)]) + run[1:]
                replacement, pause = choose([(b"", 0), (flipped, 0), (run * 2, 0), (run, 0.08)])
                data[index : index + len(run)] = replacement
                delay += pause
        return data, delay

    def _run(self):
        while item := self._pieces.get():
            due, piece = item
            if (wait := due - time.monotonic()) > 0:
                time.sleep(wait)
            with contextlib.suppress(Exception):  # that end has gone, as on a real line
                self._deliver(piece)


class Relay:
    """Serves a stand-in at `url`, so that the host takes it for a board on a port.

    `damage` is the chance per byte of a drop, a flip, a repeat or a delay. `latency` delays what the board sends, as a
    USB adapter does. `burst` is the most that the board takes of one write. Each new connection hears `noise` first.
    """

    def __init__(self, elf, target="microbit@virtual", *, damage=0.0, baud=None, latency=0.0, burst=None, noise=b""):
        self.board = StandIn(platform_named(target), Image(elf), 115_200)
        self.bytes_to_board = 0
        self.bytes_to_host = 0
        self.mute = lambda data: False  # whether to drop what the board has just sent
        self._burst = burst
        self._noise = noise
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"socket://127.0.0.1:{self._listener.getsockname()[1]}"
        self._host = None
        self._closed = False
        self._resets = queue.Queue()  # which the thread that reads the board carries out between two reads
        self._to_board = Wire(self.board.write, 1, damage, baud)
        self._to_host = Wire(lambda piece: self._host.sendall(piece), 2, damage, baud, latency)
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._read_host, self._read_board)]
        for thread in self._threads:
            thread.start()

    @property
    def faults(self):
        return self._to_board.faults + self._to_host.faults

    def reset_board(self):
        self._resets.put(None)
        self._resets.join()

    def flash_board(self, elf):
        """Replace the image, from the next reset on."""
        self.board.elf.write_bytes(elf.read_bytes())

    def unplug(self):
        """End the host's connection, as when a USB port vanishes. It may connect again."""
        self._host.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._closed = True
        for end in filter(None, [self._listener, self._host]):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._to_board.close()
        self._to_host.close()
        self._listener.close()
        self.board.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _read_host(self):
        with contextlib.suppress(OSError):
            while True:
                with self._listener.accept()[0] as self._host, contextlib.suppress(ConnectionError):
                    self._host.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    noise = self._noise
                    while data := self._host.recv(65536):
                        self._to_host.carry(noise)
                        self.bytes_to_board += len(data)
                        self._to_board.carry(data[: self._burst])
                        noise = b""

    def _read_board(self):
        while not self._closed:
            if not self._resets.empty():
                self._resets.get()
                try:
                    self.board.reset()
                finally:
                    self._resets.task_done()
            try:
                data = self.board.read(65536)
            except PortLost:  # the simulator has ended, and only a reset brings it back
                time.sleep(0.01)
                continue
            self.bytes_to_host += len(data)
            if data and not self.mute(data):
                self._to_host.carry(data)
