"""Answers host code's questions about the device for the target being traced, whatever the machine has.

`torch_device.py` brings PyTorch's questions here, and `backends/triton_compat/hooks.py` those put to Triton's driver.
`caches.py` keeps the answers out of the caches of the libraries that ask.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .. import _native
from ..plan.binary import Target
from ..plan.expr import Input, leaf
from ..plan.values import DEVICE_MODEL
from . import caches
from .host import multiprocessors
from .recorder import current, untraceable

_MODEL = leaf(Input(DEVICE_MODEL, "the device model"))
_STATIC_SHARED_MEMORY = 48 * 1024  # on NVIDIA's GPUs, what a block gets unless it asks for more
_REGISTERS = 64 * 1024  # of one block
# These differ among the devices of one target, or are not among its traits.
_OF_ONE_MODEL = frozenset(
    "total_memory L2_cache_size clock_rate memory_clock_rate memory_bus_width max_threads_per_multi_processor "
    "regs_per_multiprocessor shared_memory_per_multiprocessor is_integrated is_multi_gpu_board sm_clock_rate "
    "mem_clock_rate mem_bus_width max_threads_per_sm".split()
)


def is_for_the_target() -> bool:
    """Returns whether a question that is being asked now comes from host code.

    A module that host code imports outlives the trace, so its top level hears of the machine, as in any other import.
    """
    if _native.recorder.get() is None:
        return False
    frames, frame = [], sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") != "tilewright.trace.run":
        if frame.f_code.co_name == "<module>":
            return False
        frames.append(frame)
        frame = frame.f_back
    caches.note_askers(frames)
    return True


def index() -> int:
    return current().oracle.device_index or 0


def capability(target: Target) -> tuple[int, int]:
    """Returns the major and minor version as PyTorch gives them: (9, 0) for cuda:90, and (9, 4) for hip:gfx942."""
    if isinstance(target.architecture, int):
        return divmod(target.architecture, 10)
    digits = target.architecture.removeprefix("gfx")
    return (int(digits[:-2]), int(digits[-2], 16)) if target.backend == "hip" else (0, 0)


def name(target: Target) -> str:
    return target.traits.usual_device or str(target)


def _of_this_model(field: str, read: Callable[[], object]) -> object:
    """Returns a figure of the call's own device, and keeps the plan for devices of that model."""
    tracer = current()
    if tracer.oracle.device_index is None or tracer.target.traits.is_cpu:
        raise untraceable(
            f"a device's {field} is not known for the target {tracer.target}",
            "Use tw.target().traits, or pass the figure as an argument.",
        )
    tracer.pin(_MODEL)
    return read()


class Properties:
    """Stands for the result of `torch.cuda.get_device_properties`. `real` returns that of the call's device."""

    def __init__(self, target: Target, real: Callable[[], object]) -> None:
        self._real = real
        self.name, self.warp_size = name(target), target.warp_size
        self.major, self.minor = capability(target)
        self.gcnArchName = str(target.architecture) if target.backend == "hip" else self.name
        self.multi_processor_count = multiprocessors()
        self.max_threads_per_block = 1024
        self.shared_memory_per_block = most = target.traits.shared_memory
        if target.backend != "hip":
            self.shared_memory_per_block, self.shared_memory_per_block_optin = _STATIC_SHARED_MEMORY, most

    def __getattr__(self, field: str) -> object:
        if field not in _OF_ONE_MODEL:
            raise AttributeError(f"a device's properties have no {field!r} in host code")
        return _of_this_model(field, lambda: getattr(self._real(), field))


class _DriverProperties(dict[str, object]):
    """Stands for the result of Triton's `driver.active.utils.get_device_properties`."""

    def __init__(self, target: Target, real: Callable[[], dict[str, object]]) -> None:
        super().__init__(max_shared_mem=target.traits.shared_memory, multiprocessor_count=multiprocessors())
        self.update(max_num_regs=_REGISTERS, warpSize=target.warp_size)
        self.update({"arch": target.architecture} if target.backend == "hip" else {})
        self._real = real

    def __missing__(self, field: str) -> object:
        if field not in _OF_ONE_MODEL:
            raise KeyError(field)
        return _of_this_model(field, lambda: self._real()[field])

    def get(self, field: str, default: Any = None) -> Any:
        return self[field] if field in self or field in _OF_ONE_MODEL else default


class Driver:
    """Stands for `triton.runtime.driver.active`, and for its `utils`. `real` returns the machine's."""

    def __init__(self, target: Target, real: Callable[[], Any]) -> None:
        self._target, self._real = target, real

    @property
    def utils(self) -> Driver:
        return Driver(self._target, lambda: self._real().utils)

    def get_device_properties(self, device: object = None) -> dict[str, object]:
        return _DriverProperties(self._target, lambda: self._real().get_device_properties(index()))

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        return capability(self._target)

    def get_current_device(self) -> int:
        return index()

    def set_current_device(self, device: object) -> None:
        """Does nothing, since a plan runs on the device of its arguments."""

    def get_active_torch_device(self) -> object:
        return sys.modules["torch"].device("cpu" if self._target.traits.is_cpu else f"cuda:{index()}")

    def get_device_interface(self) -> object:
        return sys.modules["torch"].cuda

    def __getattr__(self, attribute: str) -> object:
        return getattr(self._real(), attribute)


def driver_for_host_code(real: Callable[[], object]) -> Driver | None:
    return Driver(current().target, real) if is_for_the_target() else None
