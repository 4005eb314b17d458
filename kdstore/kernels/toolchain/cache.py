"""The folder of compiled code. Nothing here raises: with nowhere to write, each process compiles for itself."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import xxhash

from kdstore.system import files, lock

UNUSED_SECONDS = 30 * 24 * 3600  # after which a folder is removed
PATIENCE_SECONDS = 120  # after which a lock's holder is taken to be suspended
_POLL_SECONDS = 0.05
_OWN_FOLDER = re.compile(r"[0-9a-f]{16}")
_OWN_FILE = re.compile(r"\.?\w+\.\w+-[0-9a-f]{16}\.(o|ir)(\.lock|\.kdstore-\w+)?")


def read(path: Path) -> bytes | None:
    """Return what `write` stored, or None if it is missing or damaged. This counts as a use of the folder."""
    with contextlib.suppress(OSError):
        os.utime(path.parent)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:8] == xxhash.xxh3_64_digest(stored[8:]):
            return stored[8:]
    return None


def write(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.writing(path) as file:
            file.write(xxhash.xxh3_64_digest(content) + content)


def is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK | os.X_OK)


def fetch(path: Path, make: Callable[[], bytes], may_keep: Callable[[], bool]) -> bytes:
    """Return the content of `path`. If it is missing, one process makes it while the others wait."""
    if (content := read(path)) is None:
        with _turn(path.with_name(f"{path.name}.lock")):
            if (content := read(path)) is None:
                content = make()
                if may_keep():
                    write(path, content)
    return content


@contextlib.contextmanager
def _turn(marker: Path) -> Iterator[None]:
    """Hold a lock on `marker`, or go ahead without if that can't be had. The file means nothing unless it is locked."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline and is_writable(marker.parent):
        with contextlib.ExitStack() as stack:
            try:
                with contextlib.suppress(FileExistsError):
                    marker.touch(exist_ok=False)
                is_held = stack.enter_context(lock.attempt(str(marker), alone=True))
            except FileNotFoundError:  # its holder has just finished
                is_held = False
            except OSError:
                break
            if is_held:
                stack.callback(_remove, marker)
                yield
                return
        time.sleep(_POLL_SECONDS)
    yield


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def prune(current: Path) -> None:
    """Remove the folders beside `current` that have long been unused, if they hold nothing but compiled code."""
    with contextlib.suppress(OSError):
        for folder in list(current.parent.iterdir()):
            if folder == current or not _OWN_FOLDER.fullmatch(folder.name):
                continue
            with contextlib.suppress(OSError):
                if folder.is_symlink() or time.time() - folder.stat().st_mtime < UNUSED_SECONDS:
                    continue
                contents = list(folder.iterdir())
                if all(_OWN_FILE.fullmatch(path.name) for path in contents):
                    for path in contents:
                        path.unlink()
                    folder.rmdir()
