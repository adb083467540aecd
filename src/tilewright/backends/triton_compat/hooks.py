"""The few changes that we make to Triton. Each defers to the original outside our own tracing and compiling."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import triton.language as tl
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import CodeGenerator
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITCallable, JITFunction

from ... import _native
from ...errors import TraceError
from ...plan.binary import Target

_target: ContextVar[Target | None] = ContextVar("target", default=None)
# Is given a way to get the real driver. It returns what answers host code, or None for a question from elsewhere.
HostDriver = Callable[[Callable[[], object]], object]
_host_driver: ContextVar[HostDriver | None] = ContextVar("host driver", default=None)
INTERPRETED = (
    "TRITON_INTERPRET was set when Triton or a kernel was imported, and such kernels cannot be compiled. Unset it: "
    "a call with tensors on the CPU needs no GPU."
)


def triton_target(target: Target) -> GPUTarget:
    return GPUTarget(target.backend, target.architecture, target.warp_size)


def set_target(target: Target, host_driver: HostDriver) -> None:
    """Is `targeting` for the rest of the current `contextvars` context, in which host code runs."""
    _watch_the_interpreter()
    _host_driver.set(host_driver)
    _target.set(target)


@contextlib.contextmanager
def targeting(target: Target) -> Iterator[None]:
    """Within it, Triton answers questions about the current target with this one."""
    _watch_the_interpreter()
    token, host_token = _target.set(target), _host_driver.set(None)
    try:
        yield
    finally:
        _host_driver.reset(host_token)
        _target.reset(token)


def is_interpreting() -> bool:
    """Returns whether Triton's own library, such as `tl.zeros`, was imported under TRITON_INTERPRET."""
    return not isinstance(tl.zeros, JITFunction)


def _watch_the_interpreter() -> None:
    """Keeps traced tensors from Triton's interpreter. Importing it is slow, so this waits until it is in use."""
    if knobs.runtime.interpret or "triton.runtime.interpreter" in sys.modules:
        _refuse_interpreted_launches()


@functools.cache
def _refuse_interpreted_launches() -> None:
    from triton.runtime.interpreter import InterpretedFunction

    original = InterpretedFunction.run

    def run(kernel: InterpretedFunction, /, *args: object, **kwargs: object) -> object:
        if _native.recorder.get() is not None:
            raise TraceError(f"{kernel.__name__}: {INTERPRETED}")
        return original(kernel, *args, **kwargs)

    InterpretedFunction.run = run


def _divert(owner: type, name: str, handler: str) -> None:
    """Sends a method's calls during a trace to the recorder's method `handler`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(kernel: object, /, *args: object, **kwargs: object) -> object:
        recorder = _native.recorder.get()
        if recorder is None:
            return original(kernel, *args, **kwargs)
        return getattr(recorder, handler)(kernel, args, kwargs)

    setattr(owner, name, method)


def _best_config(tuner: Autotuner) -> object:
    """Answers host code from its own trace, since another thread may be tracing the same kernel with another config."""
    if recorder := _native.recorder.get():
        return recorder.best_config(tuner)
    if "best_config" not in vars(tuner):
        raise AttributeError("best_config")
    return vars(tuner)["best_config"]


def set_best_config(tuner: Autotuner, config: object) -> None:
    vars(tuner)["best_config"] = config


class _Driver:
    """Stands for `triton.runtime.driver.active`, which a machine without that GPU could not make."""

    def __init__(self, target: Target, real: Callable[[], object]) -> None:
        self._target, self._real = target, real

    def get_current_target(self) -> GPUTarget:
        return triton_target(self._target)

    def __getattr__(self, name: str) -> object:
        return getattr(self._real(), name)


_real_driver = type(driver).active.fget
_start_generator = CodeGenerator.__init__
_parse = JITCallable.parse


def _active_driver(config: object) -> object:
    if not (target := _target.get()):
        return _real_driver(config)
    real = functools.partial(_real_driver, config)
    if not (host_driver := _host_driver.get()):
        return _Driver(target, real)
    answering = host_driver(real)
    return _Driver(target, lambda: answering) if answering else real()


def _start_generator_without_folder(
    generator: CodeGenerator, *args: object, file_name: str | None = None, **kwargs: object
) -> None:
    # The name goes into the binary's line table, and a bundle must not depend on where it was built. ptxas would add
    # the time of any file that it found by that name, hence a folder that does not exist.
    if file_name and (target := _target.get()):
        file_name = f"<source>/{os.path.basename(file_name)}"
        if target.backend == "cuda":  # ptxas takes only ASCII, even in a comment, and no escaped quote
            file_name = re.sub(r'[^ -~]|["\\]', "_", file_name)
    _start_generator(generator, *args, file_name=file_name, **kwargs)


def _parse_again_after_a_race(function: JITCallable) -> object:
    # In early releases of Python 3.11 and 3.12, ast.parse fails if a collection lets another thread parse meanwhile.
    for _ in range(8):
        with contextlib.suppress(SystemError):
            return _parse(function)
    return _parse(function)


_divert(JITFunction, "run", "launch")
_divert(Autotuner, "run", "autotune")
Autotuner.best_config = property(_best_config, set_best_config)
type(driver).active = property(_active_driver)
CodeGenerator.__init__ = _start_generator_without_folder
JITCallable.parse = _parse_again_after_a_race
