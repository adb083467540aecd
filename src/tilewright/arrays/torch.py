"""The adapter for PyTorch tensors. All that it takes from PyTorch's internals comes through `torch_shortcut`."""

from __future__ import annotations

import ctypes
import mmap

import torch

from ..plan.dtypes import DTYPES
from . import torch_shortcut
from .adapter import Adapter, Sizes

_LARGE_RESULT = 2**22  # bytes
_DTYPES = {dtype.packed: getattr(torch, name) for name, dtype in DTYPES.items() if hasattr(torch, name)}


def _ask_for_huge_pages(address: int, size: int) -> None:
    """Asks Linux for huge pages, as NumPy does. Faulting in small ones takes longer than most kernels."""
    skipped = -address % mmap.PAGESIZE
    whole_pages = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(whole_pages), mmap.MADV_HUGEPAGE)


class TorchAdapter(Adapter[torch.Tensor]):
    # Results come from PyTorch itself. One that wraps the exchange API's memory could not be resized, and its
    # record_stream() would silently do nothing.
    generic = False
    dtypes = _DTYPES

    def __init__(self, kind: type[torch.Tensor]) -> None:
        super().__init__(kind)
        self.requires_grad = torch.Tensor.requires_grad
        self.is_negative = torch.Tensor.is_neg
        self.gradients_enabled = torch.is_grad_enabled
        self.shortcut = torch_shortcut.find()
        self._empty_on_cpu, self.empty_on_gpu, self.current_gpu = torch_shortcut.allocators(kind)

    @staticmethod
    def hides_its_data(kind: type[torch.Tensor]) -> bool:
        return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or hasattr(kind, "_traced")

    def empty(self, like: torch.Tensor, shape: Sizes, strides: Sizes, dtype: int, row_major: bool) -> torch.Tensor:
        if like.is_cpu and self._empty_on_cpu:
            result = self._empty_on_cpu(shape, strides, _DTYPES[dtype])
            if result.nbytes >= _LARGE_RESULT:
                _ask_for_huge_pages(result.data_ptr(), result.nbytes)
            return result
        return like.new_empty_strided(shape, strides, dtype=_DTYPES[dtype])

    def view(self, base: torch.Tensor, shape: Sizes, strides: Sizes, offset: int, dtype: int) -> torch.Tensor:
        start = base.storage_offset() + offset // base.element_size()
        return base.as_strided(shape, strides, start).view(_DTYPES[dtype])
