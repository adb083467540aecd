"""`tilewright doctor`."""

from __future__ import annotations

import itertools
import platform
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import Any

from .. import _native
from ..errors import DeviceError, Error
from ..store import cache
from ..store.bundle import Contents
from .paths import prefix
from .terminal import command, show

_DEVICE_TYPES = {1: "cpu", 2: "cuda", 10: "hip"}
_INSTALLED = ("include/tilewright.h", "include/tilewright.hpp", "include/dlpack/dlpack.h", "lib/libtilewright.so")
_Check = tuple[str, Callable[[], str]]


class _Absent(Exception):
    """Something that a working installation may lack."""


def register(commands: Any) -> None:
    command(
        commands,
        "doctor",
        _doctor,
        """check the installation, the compilers, the devices and the cache

        It compiles a small kernel for each device, and runs it on the CPU. The exit status is 1 if something is
        broken. A driver or a backend that is absent is not counted as broken.""",
    )


def _versions() -> str:
    found = [f"{name} {d.version}" for name in ("tilewright", "triton", "numpy", "torch") for d in _distribution(name)]
    return ", ".join([f"Python {platform.python_version()}", *found])


def _distribution(name: str) -> Iterator[metadata.Distribution]:
    return itertools.islice(metadata.distributions(name=name), 1)


def _native_files() -> str:
    if missing := [name for name in _INSTALLED if not (prefix() / name).is_file()]:
        raise Error(f"{prefix()} lacks {', '.join(missing)}. Install tilewright again.")
    return str(prefix())


def _cache() -> str:
    cache.size_limit()
    try:
        cache.folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.folder()).close()
    except OSError as error:
        raise Error(f"{cache.folder()} cannot be written ({error.strerror}). Set TILEWRIGHT_CACHE_DIR.") from None
    return str(cache.folder())


def _backend(name: str) -> str:
    from ..backends.registry import absence, backend_named

    if lacking := absence(name):
        raise _Absent(lacking)
    return ", ".join(backend_named(name).architectures)


def _doubled(x: Any) -> Any:
    from ..trace.host import empty

    return empty((2, *x.shape), x.dtype).copy_(x.expand(2, *x.shape))


def _try_out(session: _native.Session) -> str:
    import numpy as np

    from ..backends.registry import absence
    from ..jit.function import Function, pack
    from ..trace.specs import Spec

    device = f"{session.model} ({session.target})"
    if absence(session.target.partition(":")[0]):
        return f"{device} can run bundles"
    function = Function(_doubled).prepare(Spec((64,), "float32"), targets=session.target)
    needed = max(binary.metadata.least_driver for binary in Contents.unpack(pack([function])).binaries.values())
    if needed > session.driver_version:
        raise Error(f"{device} has driver {session.driver_version}, but this Triton's binaries need {needed}")
    if not session.target.startswith("cpu"):
        return f"{device}, driver {session.driver_version}: a kernel compiles"
    x = np.arange(64, dtype=np.float32)
    if not np.array_equal(function(x), [x, x]):
        raise Error(f"{device}: a kernel gives wrong values")
    return f"{device}: a kernel compiles and runs"


def _devices(device_type: int) -> str:
    found: list[str] = []
    while True:
        try:
            session = _native.Session(device_type, len(found), 0)
        except DeviceError as error:
            if not found:
                raise _Absent(error) from None
            return "; ".join(found)
        found.append(_try_out(session))


def _checks() -> Iterator[_Check]:
    from ..arrays import load_drivers
    from ..backends.registry import backend_names

    yield from (("versions", _versions), ("native files", _native_files), ("cache", _cache))
    yield from ((f"compile for {name}", partial(_backend, name)) for name in backend_names())
    load_drivers()
    for number in _native.device_types():
        yield f"run on {_DEVICE_TYPES.get(number, f'device type {number}')}", partial(_devices, number)


def _doctor(options: Namespace) -> int:
    broken = False
    for title, check in _checks():
        try:
            verdict, detail = "ok", check()
        except _Absent as cause:
            verdict, detail = "absent", str(cause)
        except Exception as error:  # whatever is wrong, the other checks are still of use
            verdict, detail, broken = "BROKEN", str(error), True
        show(f"{verdict:8}{title:18}{detail}")
    return int(broken)
