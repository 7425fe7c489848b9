"""Locks by which the test runs on one machine keep out of each other's boards."""

import hashlib
import os
import tempfile
from pathlib import Path

import filelock


def lock_named(key: str, seconds: float) -> filelock.BaseFileLock:
    """Return a lock that waits for `seconds` when it is taken, and that is freed if its owner dies.

    Its file stays behind. If that were deleted, two processes could each lock a different file of the same name.
    """
    # CI jobs often have temporary folders of their own, so $TMPDIR would not do.
    shared_folder = "/tmp" if os.name == "posix" else tempfile.gettempdir()
    folder = Path(os.environ.get("MCU_HARNESS_LOCKS") or shared_folder)
    name = f"mcu-harness-{hashlib.sha256(key.encode()).hexdigest()[:20]}.lock"
    return filelock.FileLock(folder / name, seconds, mode=0o666, thread_local=False)
