"""Compiles each source once: for all threads, and through the disk cache for all processes."""

from __future__ import annotations

import json
import os
import re
import threading
import time
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from ..errors import CompileError, OutOfResourcesError
from ..log import log
from ..plan.binary import Binary, Target
from ..store import cache
from ..store.identity import identity
from ..store.manifest import binary_from_json, binary_json
from .registry import absence, backend_named, backend_names
from .source import KernelSource
from .triton_compat import kernels, settings, versions

WORKERS = min(len(os.sched_getaffinity(0)), 32)
_REMEMBERED = 1024  # binaries. One that is forgotten is read from the disk cache again.


class _State:
    """What a forked child must not inherit, since the threads behind it are gone."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.binaries: OrderedDict[str, Future[Binary]] = OrderedDict()  # the least recently used first
        self.pool = ThreadPoolExecutor(WORKERS, "tilewright-compile")


_state = _State()
os.register_at_fork(after_in_child=lambda: _State.__init__(_state))


def _with_relevant_options(source: KernelSource, target: Target) -> KernelSource:
    """Drops the options of other backends, so that the same host code serves all."""
    own = backend_named(target.backend).options
    for name, _ in source.options:
        if name not in own and not any(name in backend_named(b).options for b in backend_names() if not absence(b)):
            raise CompileError(f"{source.name} has no parameter {name!r}, and no backend has such an option")
    return replace(source, options=tuple(sorted(option for option in source.options if option[0] in own)))


def _with_user_lines(message: str, source: KernelSource) -> str:
    """Returns a message with the lines of a generated kernel replaced by the user's lines that they came from."""
    function = kernels.python_function(source.kernel)
    origins = getattr(function, "origins", {})

    def replaced(match: re.Match[str]) -> str:
        origin = origins.get(int(match[2]))
        return match[0] if origin is None else f"\n  {origin}" if match[1] else f"{origin.file}:{origin.line}{match[3]}"

    return re.sub(rf"(\n  )?{re.escape(function.__code__.co_filename)}:(\d+)(.*)", replaced, message)


def _fetch_or_compile(source: KernelSource, target: Target, key: str) -> Binary:
    """Returns the binary from the disk cache or the backend, once it is known to fit the target."""

    def make() -> bytes:
        backend, start = backend_named(target.backend), time.perf_counter()
        if lacking := backend.missing():
            raise CompileError(f"cannot compile {source.name} for {target}: {lacking}")
        try:
            binary = backend.compile(source, target)
        except CompileError as error:
            raise type(error)(_with_user_lines(str(error), source)) from None
        log(f"compile {source.name} for {target}: not in the cache, took {time.perf_counter() - start:.2f} s")
        return json.dumps(binary_json(binary)).encode() + b"\n" + binary.image

    metadata, _, image = cache.fetch("binaries", key, make).partition(b"\n")
    binary = binary_from_json(json.loads(metadata), image)
    if (needed := binary.metadata.shared_bytes) > (limit := target.traits.shared_memory):
        raise OutOfResourcesError(
            f"{source.name} needs {needed} bytes of shared memory, and {target} has {limit}. "
            "Use smaller tiles or fewer stages."
        )
    return binary


def submit(source: KernelSource, target: Target) -> Future[Binary]:
    """Starts compiling, unless that is done or under way. Failures are not remembered."""
    versions.warn_if_untested()
    source = _with_relevant_options(source, target)
    code = kernels.python_function(source.kernel).__code__
    place = os.path.basename(code.co_filename), code.co_firstlineno  # in the binary's line table
    toolchain = backend_named(target.backend).toolchain(target)
    key = identity(source, place, str(target), toolchain, settings.linked_libraries(source))
    with _state.lock:
        future = _state.binaries.get(key)
        if future is None or (future.done() and future.exception()):
            try:
                future = _state.pool.submit(_fetch_or_compile, source, target, key)
            except RuntimeError:  # the main thread has ended, which closes every pool
                future = Future()
                future.set_result(_fetch_or_compile(source, target, key))
            _state.binaries[key] = future
        _state.binaries.move_to_end(key)
        if len(_state.binaries) > _REMEMBERED:
            _state.binaries.popitem(last=False)
    return future
