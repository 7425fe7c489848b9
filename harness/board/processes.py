"""Start child processes that end when this one does.

QEMU outlives its connection, so a test run that is killed would otherwise leave it spinning. Only Linux can tie a
child's life to its parent's.
"""

import ctypes
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1


def start_child(command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Start a command with no standard input. `options` are those of `subprocess.Popen`."""
    tie = parent_tie()

    def start() -> "subprocess.Popen[bytes]":
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=tie, **options)

    return _lasting_thread(os.getpid()).submit(start).result()


def python_command(*arguments: str) -> list[str]:
    """Return a command for this Python, in which no `signal.py` or the like in the user's folder hides a module."""
    is_in_own_clone = Path(__file__).resolve().parents[2] == Path.cwd()  # which may not have been installed
    return [sys.executable, *arguments] if is_in_own_clone else [sys.executable, "-P", *arguments]


def parent_tie() -> Callable[[], object] | None:
    """Return a function that a child calls in order to be killed when this process ends, if the system has one."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    parent = os.getpid()

    def tie() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:  # it has ended since the fork, so no signal will come
            os._exit(1)

    return tie


@functools.cache
def _lasting_thread(process_id: int) -> ThreadPoolExecutor:
    """Linux ties a child to the thread that started it, so each process starts all of its children from one."""
    return ThreadPoolExecutor(1)
