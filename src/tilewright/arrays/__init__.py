"""Adapters for array libraries. The extension asks for one the first time that it meets a type."""

from __future__ import annotations

import functools
import numbers
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from .. import _native
from ..errors import ArgumentError
from ..log import warn
from ..plan.dtypes import DTYPES, find_dtype, unpack_dtype
from ..plan.values import TensorInfo, dense_strides

Sizes = tuple[int, ...]
_LARGE_RESULT = 2**22  # bytes


class Adapter:
    """For any array with `__dlpack__`. Dtypes arrive packed, strides in elements and offsets in bytes."""

    buffer = False  # read it through the buffer protocol
    exchange = True  # read it through DLPack's C exchange API, where the type has one
    generic = True  # take results from that API too
    # PyTorch has these, as `Library` in library.h describes them.
    requires_grad: object = None
    is_negative: object = None
    shortcut: bytes | None = None
    empty_on_gpu: object = None
    current_gpu: object = None
    dtypes: Any = None

    def export(self, array: Any) -> tuple[object, int | None]:
        """A DLPack capsule, and the true dtype if the capsule's is a stand-in."""
        try:
            return array.__dlpack__(max_version=(1, 0)), None
        except TypeError:
            return array.__dlpack__(), None

    def stream(self, array: Any) -> int:
        return 0

    def empty(self, like: Any, shape: Sizes, strides: Sizes, dtype: int, row_major: bool) -> Any:
        if not row_major or not hasattr(like, "__array_namespace__"):
            raise ArgumentError(f"cannot make this result as a {type(like).__name__}; pass an output to write into")
        namespace = like.__array_namespace__()
        return namespace.empty(shape, dtype=getattr(namespace, unpack_dtype(dtype).name), device=like.device)

    def view(self, base: Any, shape: Sizes, strides: Sizes, offset: int, dtype: int) -> Any:
        raise ArgumentError(f"cannot return a view of a {type(base).__name__}; return a whole tensor")


def _ask_for_huge_pages(address: int, size: int) -> None:
    """Faulting in small pages takes longer than most kernels. NumPy asks for its own arrays; PyTorch does not."""
    import ctypes
    import mmap

    skipped = -address % mmap.PAGESIZE
    whole_pages = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(whole_pages), mmap.MADV_HUGEPAGE)


class _Torch(Adapter):
    # Results come from PyTorch itself. One that wraps the exchange API's memory could not be resized, and its
    # record_stream() would silently do nothing.
    generic = False

    def __init__(self, kind: type) -> None:
        import torch

        from . import torch_shortcut

        self.requires_grad = torch.Tensor.requires_grad
        self.is_negative = torch.Tensor.is_neg
        self.shortcut = torch_shortcut.find()
        self.gradients_enabled = torch.is_grad_enabled
        self.dtypes = {dtype.packed: getattr(torch, name) for name, dtype in DTYPES.items() if hasattr(torch, name)}
        # The allocators of torch.compile's generated code skip the dispatcher, which is most of the cost. They are
        # private, so they may be absent, and they know nothing of subclasses or of devices but the current one.
        shortcuts = getattr(torch._C._dynamo, "guards", None) if kind in (torch.Tensor, torch.nn.Parameter) else None
        self._empty_cpu = getattr(shortcuts, "_empty_strided_cpu", None)
        self.empty_on_gpu = getattr(shortcuts, "_empty_strided_cuda", None)
        self.current_gpu = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)

    def empty(self, like: Any, shape: Sizes, strides: Sizes, dtype: int, row_major: bool) -> Any:
        if like.is_cpu and self._empty_cpu:
            result = self._empty_cpu(shape, strides, self.dtypes[dtype])
            if result.nbytes >= _LARGE_RESULT:
                _ask_for_huge_pages(result.data_ptr(), result.nbytes)
            return result
        return like.new_empty_strided(shape, strides, dtype=self.dtypes[dtype])

    def view(self, base: Any, shape: Sizes, strides: Sizes, offset: int, dtype: int) -> Any:
        start = base.storage_offset() + offset // base.element_size()
        return base.as_strided(shape, strides, start).view(self.dtypes[dtype])


@functools.cache
def _numpy_dtype(packed: int) -> Any:
    import numpy

    name = unpack_dtype(packed).name
    if hasattr(numpy, name):
        return numpy.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise ArgumentError(f"NumPy has no {name}. Install ml_dtypes, or pass PyTorch tensors.") from None
    return numpy.dtype(getattr(ml_dtypes, name))


class _NumPy(Adapter):
    buffer = True

    def __init__(self, kind: type) -> None:
        self._numpy = sys.modules["numpy"]

    def export(self, array: Any) -> tuple[object, int | None]:
        dtype = find_dtype(array.dtype)
        if dtype is None or not array.dtype.isnative:
            raise TypeError(f"its dtype {array.dtype} is not supported")
        return super().export(array.view(f"u{dtype.itemsize}"))[0], dtype.packed

    def empty(self, like: Any, shape: Sizes, strides: Sizes, dtype: int, row_major: bool) -> Any:
        array = self._numpy.empty(shape, _numpy_dtype(dtype))
        return array if row_major else self.view(array, shape, strides, 0, dtype)

    def view(self, base: Any, shape: Sizes, strides: Sizes, offset: int, dtype: int) -> Any:
        address, read_only = base.__array_interface__["data"]
        interface = {
            "version": 3,
            "data": (address + offset, read_only),
            "typestr": f"<u{base.itemsize}",
            "shape": shape,
            "strides": tuple(stride * base.itemsize for stride in strides),
        }
        return self._numpy.asarray(SimpleNamespace(__array_interface__=interface, base=base)).view(_numpy_dtype(dtype))


class _CuPy(Adapter):
    exchange = False

    def __init__(self, kind: type) -> None:
        self._cupy = sys.modules["cupy"]

    def export(self, array: Any) -> tuple[object, int | None]:
        with array.device:
            return array.__dlpack__(stream=-1), None

    def stream(self, array: Any) -> int:
        with array.device:
            return int(self._cupy.cuda.get_current_stream().ptr)

    def empty(self, like: Any, shape: Sizes, strides: Sizes, dtype: int, row_major: bool) -> Any:
        with like.device:
            array = self._cupy.empty(shape, _numpy_dtype(dtype))
        return array if row_major else self.view(array, shape, strides, 0, dtype)

    def view(self, base: Any, shape: Sizes, strides: Sizes, offset: int, dtype: int) -> Any:
        byte_strides = tuple(stride * base.itemsize for stride in strides)
        return self._cupy.ndarray(shape, _numpy_dtype(dtype), base.data + offset, byte_strides)


_ADAPTERS: tuple[tuple[str, str, Callable[[type], Adapter]], ...] = (
    ("torch", "Tensor", _Torch),
    ("numpy", "ndarray", _NumPy),
    ("cupy", "ndarray", _CuPy),
)


def _is_instance(kind: type, module: str, name: str) -> bool:
    return module in sys.modules and issubclass(kind, getattr(sys.modules[module], name, ()))


def _hides_its_data(kind: Any) -> bool:
    """Whether the array's memory alone does not say what its values are."""
    if _is_instance(kind, "torch", "Tensor"):
        return kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__ or hasattr(kind, "_traced")
    return _is_instance(kind, "numpy.ma", "MaskedArray")


@functools.cache
def load_drivers() -> None:
    """Loads the drivers of installed vendor packages."""
    from importlib.metadata import entry_points

    for entry in entry_points(group="tilewright.drivers"):
        try:
            _native.load_driver(os.fspath(entry.load()))
        except Exception as error:  # one broken package must not take the other devices with it
            warn(f"the driver {entry.name} cannot be loaded: {error}")


def adapter_for(kind: type) -> Adapter | None:
    load_drivers()
    if _hides_its_data(kind):
        return None
    for module, name, adapter in _ADAPTERS:
        if _is_instance(kind, module, name):
            return adapter(kind)
    return Adapter() if hasattr(kind, "__dlpack__") and not _is_instance(kind, "numpy", "generic") else None


def simplify(value: Any) -> bool | int | float | tuple[int] | str:
    """A number, a packed dtype in a tuple, or the reason why the value cannot be an argument."""
    if dtype := find_dtype(value):
        return (dtype.packed,)
    kind = type(value)
    if hasattr(kind, "_traced"):
        return "comes from tracing host code, and means nothing outside that trace"
    if _is_instance(kind, "numpy", "bool_"):
        return bool(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if _hides_its_data(kind):
        return f"is a {kind.__name__}, which has no plain memory to give a kernel. Pass an ordinary tensor."
    return (
        f"is a {kind.__name__}. An argument is a tensor, int, float, bool, None, string or dtype, "
        "or a tuple, list or dict of these."
    )


def describe_tensor(dtype: int, shape: Sizes, strides: Sizes | None, address: int) -> TensorInfo:
    return TensorInfo(unpack_dtype(dtype), shape, dense_strides(shape) if strides is None else strides, address)
