"""Start a simulator that is written in Python in milliseconds, by forking a process that has already imported it.

A stand-in is reset by starting its process again, and importing the emulator takes about a second. So one
*fork server* for each simulator's module imports it, and then waits for requests. For each request it forks a
*watcher*, which forks the simulator and reports that one's process id and, later, its exit status.

The module must have a function `main(arguments)`. This file is also the server's program, whose arguments are the
module and the descriptor of the socket on which requests arrive.
"""

import atexit
import contextlib
import importlib
import json
import os
import select
import socket
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import IO, NoReturn

from harness.board.processes import parent_tie, python_command, start_child
from harness.errors import HarnessError

IS_AVAILABLE = sys.platform == "linux"  # the system libraries of macOS do not survive a fork

_NUMBER = struct.Struct("i")  # a watcher's report


class Forked:
    """A process that a fork server has started, with those methods of `subprocess.Popen` that a stand-in needs."""

    def __init__(self, watcher: socket.socket, pid: int) -> None:
        self.pid = pid
        self._watcher = watcher
        self._status: int | None = None
        self._lock = threading.Lock()

    def poll(self) -> int | None:
        """Return the exit status, or None if the process still runs."""
        return self._status_within(0)

    def wait(self, timeout: float | None = None) -> int:
        status = self._status_within(timeout)
        if status is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout or 0)
        return status

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _status_within(self, seconds: float | None) -> int | None:
        with self._lock:
            if self._status is None and _is_readable(self._watcher, seconds):
                status = _receive_number(self._watcher)
                self._status = 1 if status is None else status  # the watcher has died, and its child with it
                self._watcher.close()
            return self._status


class _ForkServer:
    """The host's end of the fork server of one module."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._requests, servers_end = socket.socketpair()
        with servers_end:
            command = python_command("-m", __name__, module, str(servers_end.fileno()))
            # In a session of its own, it does not share the Ctrl-C that is meant for a test.
            self._process = start_child(
                command,
                pass_fds=[servers_end.fileno()],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        atexit.register(self._stop)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def fork(self, arguments: Sequence[str], listener: socket.socket, log: IO[bytes]) -> Forked:
        watcher, watchers_end = socket.socketpair()
        try:
            with watchers_end:
                socket.send_fds(self._requests, [b"!"], [watchers_end.fileno(), listener.fileno(), log.fileno()])
            watcher.sendall(json.dumps([arguments, dict(os.environ), os.getcwd()]).encode())
            watcher.shutdown(socket.SHUT_WR)
            pid = _receive_number(watcher)
            if pid is None:
                raise OSError("its process has ended")
        except BaseException as error:
            watcher.close()
            if isinstance(error, OSError):
                raise HarnessError(
                    f"cannot start {self._module}: {error}; to see why, run python -c 'import {self._module}'"
                ) from None
            raise
        return Forked(watcher, pid)

    def _stop(self) -> None:
        self._requests.close()
        self._process.kill()
        self._process.wait()


_servers: dict[tuple[int, str], _ForkServer] = {}  # by the process that has started each, and by module
_servers_lock = threading.Lock()


def fork_module(module: str, arguments: Sequence[str], listener: socket.socket, log: IO[bytes]) -> Forked:
    """Run `module.main(arguments)` in a new process that prints to `log`. "{fd}" stands for its copy of `listener`."""
    key = os.getpid(), module
    with _servers_lock:
        if key not in _servers or _servers[key].has_ended:
            _servers[key] = _ForkServer(module)
        server = _servers[key]
    return server.fork(arguments, listener, log)


def _is_readable(connection: socket.socket, seconds: float | None) -> bool:
    poller = select.poll()  # unlike select.select, it takes descriptors above 1023
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(None if seconds is None else 1000 * seconds))


def _receive_number(watcher: socket.socket) -> int | None:
    """Return the watcher's next report, or None if it has gone."""
    try:
        data = watcher.recv(_NUMBER.size, socket.MSG_WAITALL)
    except ConnectionError:
        return None
    return int(_NUMBER.unpack(data)[0]) if len(data) == _NUMBER.size else None


def _fork(work: Callable[[], object]) -> int:
    """Do `work` in a child that ends with this process, and return the child's id."""
    tie = parent_tie()
    pid = os.fork()
    if not pid:
        _work_and_exit(tie, work)
    return pid


def _work_and_exit(tie: Callable[[], object] | None, work: Callable[[], object]) -> NoReturn:
    status = 1
    try:
        if tie:
            tie()
        work()
        status = 0
    except SystemExit as reason:
        print(reason, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)  # a return would run on into the parent's loop


def _watch(main: Callable[[list[str]], None], host_fd: int, listener_fd: int, log_fd: int) -> None:
    """Start one simulator, and tell the host its id and how it ends."""
    host = socket.socket(fileno=host_fd)
    arguments, environment, folder = json.load(host.makefile("rb"))
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    os.dup2(log_fd, sys.stdout.fileno())
    os.dup2(log_fd, sys.stderr.fileno())
    pid = _fork(lambda: main([word.replace("{fd}", str(listener_fd)) for word in arguments]))
    os.close(listener_fd)
    host.sendall(_NUMBER.pack(pid))
    host.sendall(_NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))


def _serve(module: str, requests: socket.socket) -> None:
    """Fork a watcher for each request, until the host has gone."""
    main = importlib.import_module(module).main
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        _fork(lambda: _watch(main, *descriptors))
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:  # collect the watchers that have ended
                pass


if __name__ == "__main__":
    _serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
