"""The disk cache. It only ever saves work: any entry may be missing or damaged, and the folder unwritable."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import io
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import ArgumentError
from ..log import warn
from .files import PARTIAL, write_whole

# Raise it whenever the same source would give a different entry.
SCHEMA = 1
KINDS = ("binaries", "tuning")  # in the order of eviction
_ENTRY = re.compile(r"[0-9a-f]{64}")
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}

_state = threading.Lock()
_warned: set[Path] = set()
_written_since_eviction: dict[Path, int] = {}
_lock_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def folder() -> Path:
    """Returns TILEWRIGHT_CACHE_DIR, or else our folder in the user's cache."""
    if given := os.environ.get("TILEWRIGHT_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(given)))
    import platformdirs

    return platformdirs.user_cache_path("tilewright")


def size_limit() -> int:
    """Returns TILEWRIGHT_CACHE_LIMIT in bytes."""
    text = os.environ.get("TILEWRIGHT_CACHE_LIMIT") or "2G"
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", text.strip().upper())):
        raise ArgumentError(f"TILEWRIGHT_CACHE_LIMIT is {text!r}. Give a size such as 500M or 2G.")
    return int(float(match[1]) * _UNITS[match[2]])


def _checksum(key: str, content: bytes) -> bytes:
    """Returns what an entry starts with. It fails for damage, for another schema and under another key."""
    return hashlib.sha256(f"{SCHEMA} {key}".encode() + content).digest()


def _warn_unwritable(error: OSError) -> None:
    with _state:
        first = folder() not in _warned
        _warned.add(folder())
    if first:
        warn(
            f"the cache in {folder()} cannot be written ({error.strerror}), so the next process will compile and "
            "tune again. Set TILEWRIGHT_CACHE_DIR to a writable folder."
        )


def read(kind: str, key: str) -> bytes | None:
    """Returns an entry, or None if it is missing or damaged."""
    path = folder() / kind / key
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    if entry[:32] != _checksum(key, entry[32:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by this time
    return entry[32:]


def has(kind: str, key: str) -> bool:
    """Returns whether there seems to be an entry, without checking it."""
    return os.path.exists(folder() / kind / key)


def _write(kind: str, key: str, content: bytes) -> None:
    root, limit = folder(), size_limit()
    try:
        (root / kind).mkdir(parents=True, exist_ok=True)
        write_whole(root / kind / key, _checksum(key, content) + content)
    except OSError as error:
        _warn_unwritable(error)
        return
    with _state:
        written = _written_since_eviction.get(root, limit) + len(content)
        due = written > limit // 16
        _written_since_eviction[root] = 0 if due else written
    if due:
        evict(limit * 15 // 16)


@contextlib.contextmanager
def _locked(name: str) -> Iterator[None]:
    """Holds a lock that the system drops if this process is killed.

    Where there are no such locks it holds none: work may then be done twice, but entries stay whole. A marker file in
    their place could outlive its owner, and would make every later process wait for ever.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # an unwritable folder is reported when the entry is written
            (folder() / "locks").mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(open(folder() / "locks" / name, "ab", buffering=0))
            _lock_files.add(file)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _after_fork() -> None:
    """Closes the child's copies of the lock files, which would keep the parent's locks held while the child lives."""
    global _state
    _state = threading.Lock()
    for file in list(_lock_files):
        file.close()


os.register_at_fork(after_in_child=_after_fork)


def fetch(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    """Returns an entry. If it is missing, one process makes it while the others wait."""
    if (content := read(kind, key)) is not None:
        return content
    with _locked(f"{kind}-{key[:3]}"):  # keys share lock files, so these are few and need never be deleted
        if (content := read(kind, key)) is None:
            content = make()
            _write(kind, key, content)
    return content


def entries(kind: str) -> list[tuple[Path, os.stat_result]]:
    """Lists entries, the least recently used first. It also removes what killed writers left more than an hour ago."""
    found = []
    with contextlib.suppress(OSError):
        for path in (folder() / kind).iterdir():
            with contextlib.suppress(OSError):
                if _ENTRY.fullmatch(path.name):
                    found.append((path, path.stat()))
                elif path.name.endswith(PARTIAL) and path.stat().st_mtime < time.time() - 3600:
                    path.unlink()
    return sorted(found, key=lambda entry: entry[1].st_mtime_ns)


def evict(limit: int) -> None:
    """Removes entries until the rest fit. Tuning results go last, since they cost the most to make again."""
    candidates = [entry for kind in KINDS for entry in entries(kind)]
    total = sum(status.st_size for _, status in candidates)
    for path, status in candidates:
        if total <= limit and limit:
            return
        with contextlib.suppress(OSError):
            path.unlink()
            total -= status.st_size
