"""Writing files whole."""

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

PARTIAL = ".partial"


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """An error names the file that was asked for, not its temporary."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_together(files: Mapping[Path, bytes]) -> None:
    """No file is replaced until all have been written beside their places."""
    partials: dict[Path, Path] = {}
    try:
        for path, content in files.items():
            with _blaming(path):
                if path.is_dir():
                    raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
                if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
                    path.write_bytes(content)
                    continue
                real = Path(os.path.realpath(path))
                partials[real] = real.with_name(f".{os.urandom(8).hex()}{PARTIAL}")
                partials[real].write_bytes(content)
        for path, partial in partials.items():
            with _blaming(path):
                partial.replace(path)
    finally:
        for partial in partials.values():
            with contextlib.suppress(OSError):
                partial.unlink()


def write_whole(path: str | os.PathLike[str], content: bytes) -> None:
    """Readers see the old file or the new one, even if this process is killed."""
    write_together({Path(path): content})
