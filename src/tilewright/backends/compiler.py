"""Compiles each source once: for all threads, and through the disk cache for all processes."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, replace

from ..call import label_of
from ..errors import CompileError, OutOfResourcesError
from ..log import log
from ..plan.binary import Binary, Target
from ..store import cache
from ..store.identity import identity
from ..store.manifest import binary_from_json, binary_json
from .registry import absence, backend_named, backend_names
from .source import Constant, KernelSource
from .triton_compat import kernels, settings, versions
from .workers import Worker

WORKERS = min(len(os.sched_getaffinity(0)), 32)
_REMEMBERED = 1024  # binaries. One that is forgotten is read from the disk cache again.
_BINARIES_PER_WORKER = 4  # fewer do not repay the start of a process
_PATIENCE_SECONDS = 30  # for the threads to stop compiling, before a batch does without processes


@dataclass(frozen=True, eq=False)
class _Job:
    """One binary that is wanted."""

    source: KernelSource
    target: Target
    key: str
    future: Future[Binary]


_batch: ContextVar[list[_Job] | None] = ContextVar("batch", default=None)


class _State:
    """What a forked child must not inherit, since the threads behind it are gone."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self.compiling = 0  # the threads that are inside a backend, whose locks a child would inherit as held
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


def settings_of(source: KernelSource) -> str:
    """Returns a launch's tiles, constexprs and options as text, such as "BLOCK=64, num_warps=4"."""
    arguments = zip(kernels.parameters(source.kernel), source.arguments, strict=True)
    named = [(p.name, a.value) for p, a in arguments if p.is_constexpr and isinstance(a, Constant)]
    tiles = getattr(kernels.python_function(source.kernel), "tiles", ())  # a generated kernel has them in its text
    texts = (f"{name}={label_of(value) or '...'}" for name, value in (*named, *source.options))
    return ", ".join([*(f"{name} {shape}" for name, shape in tiles), *texts])


def _compile(source: KernelSource, target: Target) -> Binary:
    with _state.lock:
        _state.compiling += 1
    try:
        return backend_named(target.backend).compile(source, target)
    finally:
        with _state.lock:
            _state.compiling -= 1
            _state.lock.notify_all()


def _fetch_or_compile(job: _Job, compile_it: Callable[[], Binary]) -> Binary:
    """Returns the binary from the disk cache or from `compile_it`, once it is known to fit the target."""
    source, target = job.source, job.target

    def make() -> bytes:
        backend, start = backend_named(target.backend), time.perf_counter()
        if lacking := backend.missing():
            raise CompileError(f"cannot compile {source.name} for {target}: {lacking}")
        try:
            binary = compile_it()
        except CompileError as error:
            raise type(error)(_with_user_lines(str(error), source)) from None
        log(f"compile {source.name} for {target}: not in the cache, took {time.perf_counter() - start:.2f} s")
        return json.dumps(binary_json(binary)).encode() + b"\n" + binary.image

    metadata, _, image = cache.fetch("binaries", job.key, make).partition(b"\n")
    binary = binary_from_json(json.loads(metadata) | {"settings": settings_of(source)}, image)
    if (needed := binary.metadata.shared_bytes) > (limit := target.traits.shared_memory):
        raise OutOfResourcesError(
            f"{source.name} needs {needed} bytes of shared memory, and {target} has {limit}. "
            "Use smaller tiles or fewer stages."
        )
    return binary


def _finish(job: _Job, compile_it: Callable[[], Binary] | None = None) -> None:
    try:
        job.future.set_result(_fetch_or_compile(job, compile_it or functools.partial(_compile, job.source, job.target)))
    except BaseException as error:
        job.future.set_exception(error)


def _start_in_a_thread(job: _Job) -> None:
    try:
        _state.pool.submit(_finish, job)
    except RuntimeError:  # the main thread has ended, which closes every pool
        _finish(job)


def _start_in_workers(jobs: list[_Job], taken: set[_Job]) -> None:
    """Has child processes compile the jobs if that is worth it, and then adds them to `taken`."""
    if (count := min(WORKERS, len(jobs) // _BINARIES_PER_WORKER)) < 2:
        return
    tasks, queue = [functools.partial(_compile, job.source, job.target) for job in jobs], deque(enumerate(jobs))

    def feed(worker: Worker) -> None:
        with contextlib.suppress(IndexError):
            while True:
                number, job = queue.popleft()
                _finish(job, functools.partial(worker.run, number))
        worker.stop()

    with _state.lock:
        is_idle = _state.lock.wait_for(lambda: not _state.compiling, _PATIENCE_SECONDS)
        workers = [Worker(tasks) for _ in range(count * is_idle)]
    for worker in workers:
        try:
            threading.Thread(target=feed, args=(worker,), name="tilewright-worker", daemon=True).start()
            taken.update(jobs)
        except RuntimeError:  # no thread starts once the interpreter is ending
            worker.stop()


@contextlib.contextmanager
def batch() -> Iterator[None]:
    """Holds back what is submitted until it is left. If the cache lacks many of those binaries, processes make them."""
    jobs: list[_Job] = []
    token, taken = _batch.set(jobs), set[_Job]()
    try:
        yield
        _start_in_workers([job for job in jobs if not cache.has("binaries", job.key)], taken)
    finally:
        _batch.reset(token)
        for job in jobs:
            if job not in taken:
                _start_in_a_thread(job)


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
            job, held = _Job(source, target, key, future := Future[Binary]()), _batch.get()
            _start_in_a_thread(job) if held is None else held.append(job)
            _state.binaries[key] = future  # only now, so that after a Ctrl-C nobody waits for what never started
        _state.binaries.move_to_end(key)
        if len(_state.binaries) > _REMEMBERED:
            _state.binaries.popitem(last=False)
    return future
