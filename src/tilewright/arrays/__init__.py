"""Adapters for array libraries, one to a file. The extension asks for one the first time that it meets a type.

Read `adapter.py` first. An adapter's file is imported only once its library has been, so none is a dependency.
"""

from __future__ import annotations

import functools
import importlib
import numbers
import os
import sys
from typing import Any

from .. import _native
from ..dynamo import outside_dynamo
from ..log import warn
from ..plan.dtypes import find_dtype, unpack_dtype
from ..plan.values import TensorInfo, dense_strides
from .adapter import Adapter, Sizes

# For each library: the name of its array class, and of the adapter in the file that is named after it.
_ADAPTERS = {
    "torch": ("Tensor", "TorchAdapter"),
    "numpy": ("ndarray", "NumPyAdapter"),
    "cupy": ("ndarray", "CuPyAdapter"),
    "jax": ("Array", "JaxAdapter"),
}


def _is_subclass(kind: type, module: str, name: str) -> bool:
    return module in sys.modules and issubclass(kind, getattr(sys.modules[module], name, ()))


def _adapter_class(kind: type) -> type[Adapter[Any]] | None:
    for library, (array, name) in _ADAPTERS.items():
        if _is_subclass(kind, library, array):
            adapter: type[Adapter[Any]] = getattr(importlib.import_module(f"{__name__}.{library}"), name)
            return adapter
    return Adapter if hasattr(kind, "__dlpack__") and not _is_subclass(kind, "numpy", "generic") else None


@functools.cache
def load_drivers() -> None:
    """Loads the drivers of installed vendor packages."""
    from importlib.metadata import entry_points

    for entry in entry_points(group="tilewright.drivers"):
        try:
            _native.load_driver(os.fspath(entry.load()))
        except Exception as error:  # one broken package must not take the other devices with it
            warn(f"the driver {entry.name} cannot be loaded: {error}")


@outside_dynamo
def adapter_for(kind: type) -> Adapter[Any] | None:
    """Returns the adapter for a type, or None if a kernel cannot be given its memory."""
    load_drivers()
    adapter = _adapter_class(kind)
    return adapter(kind) if adapter and not adapter.hides_its_data(kind) else None


def simplify(value: object) -> bool | int | float | tuple[int] | str:
    """Returns a value that is no array as a number, as a packed dtype in a tuple, or as the reason to refuse it."""
    if dtype := find_dtype(value):
        return (dtype.packed,)
    kind = type(value)
    if hasattr(kind, "_traced"):
        return "comes from tracing host code, and means nothing outside that trace"
    if _is_subclass(kind, "numpy", "bool_"):
        return bool(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if (adapter := _adapter_class(kind)) and adapter.hides_its_data(kind):
        return f"is a {kind.__name__}, which has no plain memory to give a kernel. Pass an ordinary tensor."
    return (
        f"is a {kind.__name__}. An argument is a tensor, int, float, bool, None, string or dtype, "
        "or a tuple, list or dict of these."
    )


def describe_tensor(dtype: int, shape: Sizes, strides: Sizes | None, address: int) -> TensorInfo:
    """Returns the tracer's record of a tensor that the extension has read."""
    return TensorInfo(unpack_dtype(dtype), shape, dense_strides(shape) if strides is None else strides, address)
