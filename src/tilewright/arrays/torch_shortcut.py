"""Finds what `runtime/python/torch_shortcut.h` needs in the PyTorch that is loaded.

The public ways to ask whether a tensor needs gradients, whether it is negated and where it lies each go through
PyTorch's bindings, and two of them touch the GIL. For three tensors that takes longer than all else in a call. The
functions behind them are looked up by their mangled names, which fix the types of their parameters. The layout is
found by looking in tensors for the values that PyTorch reports. If anything is missing, the public ways are used.
"""

from __future__ import annotations

import ctypes
import functools
import struct

_FUNCTIONS = (
    "_ZNK3c1010TensorImpl13requires_gradEv",
    "_ZN3c108GradMode10is_enabledEv",
    "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor",
)
_IMPL_BYTES = 208  # PyTorch asserts that a TensorImpl is no larger


def _offset(value: int, address: int, size: int) -> int:
    return next(at for at in range(0, size, 8) if ctypes.c_uint64.from_address(address + at).value == value)


@functools.cache
def find() -> bytes | None:
    """The bytes of a `TorchShortcut`."""
    import torch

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
