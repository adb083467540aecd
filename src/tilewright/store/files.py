"""Writing files whole."""

import contextlib
import os
from pathlib import Path

PARTIAL = ".partial"


def write_whole(path: str | os.PathLike[str], content: bytes) -> None:
    """Readers see the old file or the new one, even if this process is killed."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file() and not path.is_dir():  # a device or a pipe must not be replaced
        path.write_bytes(content)
        return
    partial = path.with_name(f".{os.urandom(8).hex()}{PARTIAL}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
