"""Writes files whole, so that a reader never sees a part of one, and takes their digests."""

import contextlib
import errno
import hashlib
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

PARTIAL = ".partial"
Content = bytes | Iterable[bytes | memoryview]  # whole, or in pieces


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Has an error name the file that was asked for, and not its temporary."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _write(path: Path, content: Content) -> None:
    with path.open("wb") as file:
        file.writelines([content] if isinstance(content, bytes) else content)


def _write_in_place_of(old: Path, new: Path, content: Content) -> None:
    """Writes a new file that lets in the same users as `old`, if that exists, and at no moment any others."""
    try:
        status = old.stat()
    except FileNotFoundError:
        _write(new, content)
        return
    new.touch(0o600, exist_ok=False)
    _write(new, content)
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):  # only some users may give a file away
            os.chown(new, owner, group)
    with contextlib.suppress(OSError):  # some file systems have no modes
        new.chmod(stat.S_IMODE(status.st_mode))


def write_together(files: Mapping[Path, Content]) -> None:
    """Writes files, of which none is replaced until all have been written. A replaced file keeps its mode."""
    partials: dict[Path, Path] = {}
    try:
        for path, content in files.items():
            with _blaming(path):
                if path.is_dir():
                    raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
                if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
                    _write(path, content)
                    continue
                real = Path(os.path.realpath(path))
                partials[real] = real.with_name(f".{os.urandom(8).hex()}{PARTIAL}")
                _write_in_place_of(real, partials[real], content)
        for path, partial in partials.items():
            with _blaming(path):
                partial.replace(path)
    finally:
        for partial in partials.values():
            with contextlib.suppress(OSError):
                partial.unlink()


def write_whole(path: str | os.PathLike[str], content: Content) -> None:
    """Writes a file. Readers see the old file or the new one, even if this process is killed."""
    write_together({Path(path): content})


def digest_of(path: str | os.PathLike[str]) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()
