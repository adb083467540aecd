"""The kernels behind `copy_`, `fill_`, `zeros` and `contiguous`."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from ..plan.dtypes import DTYPES
from ..plan.values import dense_strides
from .launches import Typed
from .layouts import statically_equal
from .numbers import expr_of, is_integer
from .tensor import SymTensor

_BLOCK = 1024


@triton.jit
def offsets_of(index, sizes, strides):
    offsets = index * 0
    for dim in tl.static_range(len(sizes) - 1, 0, -1):
        offsets += index % sizes[dim] * strides[dim]
        index = index // sizes[dim]
    return offsets + index * strides[0]


@triton.jit
def _converted(values, to):
    dtype: tl.constexpr = to.dtype.element_ty
    if dtype == tl.int1:
        return values != 0
    elif values.dtype != dtype and ((dtype.primitive_bitwidth < 32 and dtype.is_floating()) or values.dtype.is_fp8()):
        return values.to(tl.float32).to(dtype)
    else:
        return values.to(dtype)


@triton.jit
def copy_kernel(to, source, count, sizes, to_strides, source_strides, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + offsets_of(index, sizes, source_strides), index < count)
    tl.store(to + offsets_of(index, sizes, to_strides), _converted(values, to), index < count)


@triton.jit
def fill_kernel(to, value, count, sizes, strides, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(to + offsets_of(index, sizes, strides), _converted(value, to), index < count)


def _as_bits(tensor: SymTensor) -> SymTensor:
    """Serves every dtype of a width with one binary, on targets that lack the dtype too."""
    return tensor.view(DTYPES[f"uint{tensor.element.bits}"])


def _walk(*tensors: SymTensor) -> list[tuple[Any, ...]]:
    """The sizes, and each tensor's strides, with one dimension where that needs no guard."""
    sizes = tensors[0].sizes
    if all(all(map(statically_equal, tensor.steps, dense_strides(sizes))) for tensor in tensors):
        return [(1,)] * (1 + len(tensors))
    return [(1, *sizes[1:]), *(tensor.steps for tensor in tensors)]  # the outermost size is never divided by


def copy(to: SymTensor, source: SymTensor) -> None:
    if to.element is source.element:
        to, source = _as_bits(to), _as_bits(source)
    copy_kernel[((to.numel() + _BLOCK - 1) // _BLOCK,)](to, source, to.numel(), *_walk(to, source), _BLOCK)


def fill(to: SymTensor, value: Any) -> None:
    if to.whole:
        to = to._with((to.numel(),), (1,))
    if expr_of(value) in (expr_of(0), expr_of(0.0)):
        to, value = _as_bits(to), 0
    typed = Typed(value * 1, "i64" if is_integer(value) else "fp64")
    fill_kernel[((to.numel() + _BLOCK - 1) // _BLOCK,)](to, typed, to.numel(), *_walk(to), _BLOCK)
