"""The adapter for PyTorch tensors. All that it takes from PyTorch's internals comes through `torch_shortcut`."""

from __future__ import annotations

import ctypes
import mmap

import torch
from torch.autograd import forward_ad
from torch.utils.dlpack import to_dlpack

from ..plan.dtypes import DTYPES, find_dtype
from . import torch_shortcut
from .adapter import Adapter, Export, Sizes
from .torch_shortcut import hidden_from_dynamo

_LARGE_RESULT = 2**22  # bytes
_DTYPES = {dtype.packed: getattr(torch, name) for name, dtype in DTYPES.items() if hasattr(torch, name)}


def _ask_for_huge_pages(address: int, size: int) -> None:
    """Asks Linux for huge pages, as NumPy does. Faulting in small ones takes longer than most kernels."""
    skipped = -address % mmap.PAGESIZE
    whole_pages = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(whole_pages), mmap.MADV_HUGEPAGE)


def _check(tensor: torch.Tensor) -> bool | str:
    """Returns why a kernel cannot be given the tensor now, or else whether the tensor requires gradients."""
    if recorder := torch_shortcut.active_recorder():
        return (
            f"is passed under {recorder}, which cannot see a kernel's launch and would leave it out. "
            "Make the function an operator with tilewright.torch.register, and call that."
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        return (
            "needs gradients, which a call would lose. Give the function a backward pass with @function.gradient, "
            "detach the tensor, or call under torch.no_grad()."
        )
    if tensor.is_neg():
        return "is a lazily negated view. Call resolve_neg() on it."
    if tensor.layout is not torch.strided or tensor.is_nested or torch_shortcut.is_wrapped(tensor):
        return False  # DLPack refuses it
    if forward_ad.unpack_dual(tensor).tangent is not None:
        return (
            "has a forward-mode tangent, which a call would lose. Pass its primal, or call from a "
            "torch.autograd.Function that defines jvp."
        )
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + reach + 1) * tensor.element_size()
    if tensor.numel() and needed > (size := tensor.untyped_storage().nbytes()):
        return f"reaches byte {needed} of a storage that has been freed or shrunk to {size} bytes"
    return bool(tensor.requires_grad)


def _count_write(tensor: torch.Tensor) -> None:
    """Tells autograd of a write, so that it refuses a backward pass that needs the old values."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


class TorchAdapter(Adapter[torch.Tensor]):
    # Results come from PyTorch itself. One that wraps the exchange API's memory could not be resized, and its
    # record_stream() would silently do nothing.
    generic = False
    dtypes = _DTYPES

    def __init__(self, kind: type[torch.Tensor]) -> None:
        super().__init__(kind)
        self.check = hidden_from_dynamo(_check)
        self.count_write = hidden_from_dynamo(_count_write)
        self.is_autocast = torch._C._is_any_autocast_enabled
        self.shortcut = torch_shortcut.find()
        self._empty_on_cpu, self.empty_on_gpu, self.current_gpu = torch_shortcut.allocators(kind)

    @staticmethod
    def hides_its_data(kind: type[torch.Tensor]) -> bool:
        return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or hasattr(kind, "_traced")

    # These two serve PyTorch 2.6 to 2.9, which lack DLPack's exchange API.

    @hidden_from_dynamo
    def export(self, array: torch.Tensor) -> Export:
        plain, packed = array.detach(), None
        if plain.element_size() == 1 and plain.is_floating_point() and (dtype := find_dtype(plain.dtype)):
            plain, packed = plain.view(torch.uint8), dtype.packed  # their DLPack has no 8-bit floats
        # `__dlpack__` would make the null stream wait, which ends a capture, and refuses a GPU that is not current.
        capsule = to_dlpack(plain) if plain.is_cuda else super().export(plain).capsule
        return Export(capsule, packed)

    @hidden_from_dynamo
    def stream(self, array: torch.Tensor) -> int:
        return int(torch.cuda.current_stream(array.device).cuda_stream) if array.is_cuda else 0

    @hidden_from_dynamo
    def empty(self, like: torch.Tensor, shape: Sizes, strides: Sizes, dtype: int, row_major: bool) -> torch.Tensor:
        if like.is_cpu and self._empty_on_cpu:
            result = self._empty_on_cpu(shape, strides, _DTYPES[dtype])
            if result.nbytes >= _LARGE_RESULT:
                _ask_for_huge_pages(result.data_ptr(), result.nbytes)
            return result
        return like.new_empty_strided(shape, strides, dtype=_DTYPES[dtype])

    @hidden_from_dynamo
    def view(self, base: torch.Tensor, shape: Sizes, strides: Sizes, offset: int, dtype: int) -> torch.Tensor:
        start = base.storage_offset() + offset // base.element_size()
        return base.as_strided(shape, strides, start).view(_DTYPES[dtype])
