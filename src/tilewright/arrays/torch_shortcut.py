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
from collections.abc import Callable

import torch

from ..environment import switch

TESTED_VERSIONS = ("2.11", "2.12", "2.13")
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]

_FUNCTIONS = (
    "_ZNK3c1010TensorImpl13requires_gradEv",
    "_ZN3c108GradMode10is_enabledEv",
    "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor",
)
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


def find() -> bytes | None:
    """Returns the bytes of a `TorchShortcut`."""
    if obstacle():
        return None
    try:
        library = ctypes.CDLL(torch._C.__file__)
        functions = [ctypes.cast(library[name], ctypes.c_void_p).value for name in _FUNCTIONS]
        plain = torch.empty(1, device="cpu")
        tensors = plain, plain._neg_view()
        keys = [torch._C._dispatch_keys(tensor).raw_repr() for tensor in tensors]
        (offsets,) = {
            (_offset(tensor._cdata, id(tensor), torch.Tensor.__basicsize__), _offset(key, tensor._cdata, _IMPL_BYTES))
            for tensor, key in zip(tensors, keys, strict=True)
        }
    except Exception:  # a PyTorch that lacks these names, or lays tensors out otherwise
        return None
    negated = keys[1] & ~keys[0]
    return struct.pack("3Q3P", *offsets, negated, *functions) if negated.bit_count() == 1 else None
