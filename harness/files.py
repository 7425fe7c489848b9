"""Write files that several processes may share, and that a kill must not leave half written."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

from harness.errors import HarnessError


def write_whole(path: Path, text: str) -> None:
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name}.{os.getpid()}.new")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("w", encoding="utf-8", errors="replace", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise HarnessError(f"cannot write {path}: {error.strerror}; choose another path") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def lock_for(path: Path) -> Any:
    """Hold this from reading a file to writing it again."""
    from filelock import FileLock  # slow to import, and pytest imports this module in every run

    name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:20]
    return FileLock(Path(tempfile.gettempdir(), f"mcu-harness-{name}.lock"), mode=0o666)
