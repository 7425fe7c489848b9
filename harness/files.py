"""Files that several processes share: the cache, locks, and writes that a kill cannot leave half done."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from harness.errors import HarnessError


def write_whole(path: Path, text: str) -> None:
    """Write a draft beside the file and rename it into place, so that a reader sees the old text or the new."""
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


def cache_folder(name: str) -> Path:
    """A folder in the cache, which is a temporary one if the user has no writable home."""
    import platformdirs  # pytest imports this module in every run

    usual = platformdirs.user_cache_path("mcu-harness")
    cache = os.environ.get("MCU_HARNESS_CACHE") or (usual if is_writable(usual) else _spare_cache())
    return Path(cache).absolute() / name


@functools.cache
def _spare_cache() -> str:
    """Make a temporary cache with a random name, since another user could plant files under a known one."""
    folder = tempfile.mkdtemp(prefix="mcu-harness-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def is_writable(folder: Path) -> bool:
    """Tell whether files can be made in a folder, after making the folder if it is missing."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # os.access says yes to any folder on Windows
    except OSError:
        return False
    return True


def lock_for(path: Path) -> Any:
    """Return a lock across processes for a file. Hold it from reading the file until it is written again."""
    from filelock import FileLock  # slow to import, and pytest imports this module in every run

    name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:20]
    return FileLock(Path(tempfile.gettempdir(), f"mcu-harness-{name}.lock"), mode=0o666)
