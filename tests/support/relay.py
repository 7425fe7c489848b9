"""A loopback relay between the host and a stand-in board, which acts as a slow or faulty line."""

import contextlib
import queue
import random
import socket
import threading
import time

from harness.board.stand_ins import StandIn
from harness.firmware.boards import platform_named
from harness.firmware.image import Image


class Relay:
    """`damage` is the chance per byte of a drop, a flip, a repeat or a delay. `burst` is the most that the board's side
    takes of one write. `latency` delays what the board sends, as a USB adapter does."""

    def __init__(self, elf, target="microbit@virtual", *, damage=0.0, baud=None, latency=0.0, burst=None, noise=b""):
        self.board = StandIn(platform_named(target), Image(elf), 115_200)
        self.damage, self.baud, self.latency, self.burst, self.noise = damage, baud, latency, burst, noise
        self.faults = self.bytes_to_board = self.bytes_to_host = 0
        self.mute = lambda data: False  # whether to drop what the board has just sent
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"socket://127.0.0.1:{self._listener.getsockname()[1]}"
        self._host = None
        self._closed = False
        self._board_lock = threading.Lock()
        self._lines = {"board": queue.Queue(), "host": queue.Queue()}
        self._free_at = {"board": 0.0, "host": 0.0}
        self._random = {"board": random.Random(1), "host": random.Random(2)}
        jobs = [self._from_host, self._from_board, lambda: self._deliver("board"), lambda: self._deliver("host")]
        self._threads = [threading.Thread(target=job, daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()

    def reset_board(self):
        with self._board_lock:
            self.board.reset()

    def close(self):
        self._closed = True
        for end in filter(None, [self._listener, self._host]):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        for line in self._lines.values():
            line.put(None)
        for thread in self._threads:
            thread.join()
        self._listener.close()
        self.board.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _from_host(self):
        with contextlib.suppress(OSError):
            while True:
                with self._listener.accept()[0] as self._host, contextlib.suppress(ConnectionError):
                    self._host.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    noise = self.noise
                    while data := self._host.recv(65536):
                        self._carry("host", noise)
                        self.bytes_to_board += len(data)
                        self._carry("board", data[: self.burst])
                        noise = b""

    def _from_board(self):
        while not self._closed:
            with self._board_lock, contextlib.suppress(OSError):
                data = b""
                line = self.board._serial._socket
                data = line.recv(65536)
            self.bytes_to_host += len(data)
            if data and not self.mute(data):
                self._carry("host", data)
            time.sleep(0.0005)

    def _carry(self, side, data):
        rng, data, delay = self._random[side], bytearray(data), 0.0
        for index in reversed(range(len(data))) if self.damage else ():
            if rng.random() < self.damage:
                self.faults += 1
                run = data[index : index + rng.choice([1, 1, 50, 5000])]
                flipped = bytes([run[0] ^ 1 << rng.randrange(8)]) + run[1:]
                data[index : index + len(run)], pause = rng.choice([(b"", 0), (flipped, 0), (run * 2, 0), (run, 0.08)])
                delay += pause
        for start in range(0, len(data), 64):
            piece = bytes(data[start : start + 64])
            wire = 10 * len(piece) / self.baud if self.baud else 0
            self._free_at[side] = max(self._free_at[side], time.monotonic() + delay) + wire
            self._lines[side].put((self._free_at[side] + self.latency * (side == "host"), piece))

    def _deliver(self, side):
        while item := self._lines[side].get():
            if (wait := item[0] - time.monotonic()) > 0:
                time.sleep(wait)
            with contextlib.suppress(Exception):  # that end has gone, as on a real line
                self.board.write(item[1]) if side == "board" else self._host.sendall(item[1])
