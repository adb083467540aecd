"""Faster ways into PyTorch than its public ones, for the versions that they were tested with.

The public ways to ask whether a tensor needs gradients, whether it is negated and where it lies each go through
PyTorch's bindings, and two of them touch the GIL. For three tensors that takes longer than all else in a call. The
functions behind them are looked up by their mangled names, which fix the types of their parameters. The layout is
found by looking in tensors for the values that PyTorch reports. `runtime/python/torch_shortcut.h` uses what
is found. The public ways serve any other version, and every version under `TILEWRIGHT_TORCH_SHORTCUT=off`.
"""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.autograd import forward_ad

from ..dynamo import outside_dynamo
from ..environment import switch

TESTED_VERSIONS = ("2.11", "2.12", "2.13")
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_FUNCTIONS = (
    "_ZNK3c1010TensorImpl13requires_gradEv",
    "_ZN3c108GradMode10is_enabledEv",
    "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor",
    "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
)
# A thread includes one of these dispatch keys while PyTorch traces it or runs a dispatch mode.
_RECORDING_KEYS = ("Python", "PreDispatch", "Tracer", "Functionalize", "FuncTorchDynamicLayerFrontMode")
_AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA")  # a thread excludes these unless autocast is on
_STORAGE_BYTES = 56  # of a StorageImpl, up to and with its size
_IMPL_BYTES = 208  # PyTorch asserts that a TensorImpl is no larger


def _offset(value: int, address: int, size: int) -> int:
    return next(at for at in range(0, size, 8) if ctypes.c_uint64.from_address(address + at).value == value)


def obstacle() -> str:
    """Returns why the shortcut is not taken, or an empty string."""
    if not switch("TILEWRIGHT_TORCH_SHORTCUT", True):
        return "TILEWRIGHT_TORCH_SHORTCUT is off"
    if ".".join(torch.__version__.split(".")[:2]) not in TESTED_VERSIONS:
        return f"it is tested with PyTorch {TESTED_VERSIONS[0]} to {TESTED_VERSIONS[-1]}"
    return ""


def allocators(kind: type[torch.Tensor]) -> tuple[Allocator | None, Allocator | None, Callable[[], int]]:
    """Returns the allocators for the CPU and the current GPU, if any serve `kind`, and a way to name that GPU.

    They are those of torch.compile's generated code, which skip the dispatcher and so know nothing of subclasses.
    """
    if obstacle() or kind not in (torch.Tensor, torch.nn.Parameter):
        return None, None, torch.cuda.current_device
    private = torch._C._dynamo.guards
    on_cpu, on_gpu = (getattr(private, f"_empty_strided_{device}", None) for device in ("cpu", "cuda"))
    return on_cpu, on_gpu, getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


def hidden_from_dynamo(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Is `outside_dynamo` at no cost to a call: it marks the function's code as not to be traced."""
    if obstacle():
        return outside_dynamo(function)
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def active_recorder() -> str:
    """Returns the name of what is recording PyTorch's operators in this thread, or an empty string.

    PyTorch has no public way to ask for most of these. The names used here are in every version from 2.6 on.
    """
    if torch.jit.is_tracing():
        return "torch.jit.trace"
    keys = torch._C._TorchDispatchModeKey
    if torch._C._get_dispatch_mode(keys.PROXY) or torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY):
        return "make_fx or torch.export"
    return "FakeTensorMode" if torch._C._get_dispatch_mode(keys.FAKE) else ""


def is_wrapped(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor is a wrapper with no storage, as those of `torch.func` are."""
    return not torch._C._has_storage(tensor)


def _key_bits(*names: str) -> int:
    return sum(torch._C.DispatchKeySet(torch._C._dispatch_key_parse(name)).raw_repr() for name in names)


def _layout(tensor: torch.Tensor) -> tuple[int, ...]:
    """Returns the five offsets of a `TorchShortcut`, as found in one tensor."""
    storage = tensor.untyped_storage()
    return (
        _offset(tensor._cdata, id(tensor), torch.Tensor.__basicsize__),
        _offset(torch._C._dispatch_keys(tensor).raw_repr(), tensor._cdata, _IMPL_BYTES),
        _offset(storage._cdata, tensor._cdata, _IMPL_BYTES),
        _offset(storage.data_ptr(), storage._cdata, _STORAGE_BYTES),
        _offset(storage.nbytes(), storage._cdata, _STORAGE_BYTES),
    )


def find() -> bytes | None:
    """Returns the bytes of a `TorchShortcut`."""
    if obstacle():
        return None
    try:
        library = ctypes.CDLL(torch._C.__file__)
        functions = [ctypes.cast(library[name], ctypes.c_void_p).value for name in _FUNCTIONS]
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
            samples = torch.empty(1237, device="cpu"), torch.empty(77, device="cpu")._neg_view()
            (offsets,) = set(map(_layout, samples))
        keys = [_key_bits(*names) for names in (["Negative"], ["ADInplaceOrView"], _RECORDING_KEYS, _AUTOCAST_KEYS)]
    except Exception:  # a PyTorch that lacks these names, or lays tensors out otherwise
        return None
    level = vars(forward_ad), sys.intern("_current_level"), -1  # all three live as long as the process
    return struct.pack("9Q8P", *offsets, *keys, *functions, library._handle, *map(id, level))
