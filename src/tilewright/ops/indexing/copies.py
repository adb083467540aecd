"""Operators that move elements. Each is a copy between views."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import Kernel, make
from ...errors import RefusedError
from ...plan.dtypes import as_dtype
from ...trace import host
from ...trace.layouts import all_of
from ...trace.numbers import Size, is_integer, is_number
from ...trace.recorder import current
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.broadcasting import broadcast_argument
from ..core.checks import Operand, Tile
from ..core.dimensions import normalize_dim
from ..core.promotion import check_fits, result_type
from ..core.registry import operator
from ..pointwise.engine import as_bits, copy_into, result_for, tile_of_rows

_PARTS_PER_LAUNCH = 8  # of cat
_MOST_GUARDED_PARTS = 64


def _copied(view: SymTensor, out: SymTensor | None) -> SymTensor:
    return copy_into(checks.output(out, view.shape, view.element, in_place=[view]), view)


def flipped(tensor: SymTensor, dim: int) -> SymTensor:
    """Views a tensor with one dimension in reverse."""
    steps = tuple(-step if at == dim else step for at, step in enumerate(tensor.stride()))
    return tensor._with(tensor.shape, steps, host.max(tensor.shape[dim] - 1, 0) * tensor.stride(dim))


def diagonal_of(matrix: SymTensor, offset: Size) -> SymTensor:
    corner = matrix[host.max(-offset, 0) :, host.max(offset, 0) :]
    return corner._with((host.min(*corner.shape),), (sum(corner.stride()),))


def _side_by_side(out: Tile, *parts: Tile) -> None:
    """What lies outside a part reads as 0."""
    rows, columns = out.offsets(0)[:, None], out.offsets(1)[None, :]
    starts = [_total([part.source.shape[1] for part in parts[:at]]) for at in range(len(parts))]
    out = _total([part.source[rows, columns - start].load() for part, start in zip(parts, starts, strict=True)])


def _total(values: Tile) -> Tile:
    return values[0] + _total(values[1:]) if len(values) else 0


@functools.lru_cache(maxsize=256)
def _cat_kernel(tile: tuple[int, int], count: int) -> Kernel:
    def arrangement(out: Tensor, *parts: Tensor) -> tuple[Tensor, ...]:
        return out.tile(tile), *parts

    tensors = [Tensor(2) for _ in range(count + 1)]
    return make(arrangement, _side_by_side, tensors, kernel_name="cat", num_warps=4, num_stages=1)


def _launching(parts: Sequence[SymTensor]) -> contextlib.AbstractContextManager[None]:
    """Returns the context for one launch of `cat`.

    A guard on a slice of the output adds up the sizes of all parts. With a guard for each launch, the cost of a long
    list would grow with the square of its length, in the trace and in every call.
    """
    return current().own_launches(guards=False) if len(parts) > _MOST_GUARDED_PARTS else contextlib.nullcontext()


def _cat_contiguous(parts: Sequence[SymTensor], dim: int, out: SymTensor) -> None:
    """Joins contiguous tensors of one dtype, seen as matrices, several to a launch."""
    rows, start = math.prod(out.shape[:dim]), 0

    def matrix(tensor: SymTensor) -> SymTensor:
        width = math.prod(tensor.shape[dim:])
        return as_bits(tensor._with((rows, width), (width, 1)))

    whole = matrix(out)
    for first in range(0, len(parts), _PARTS_PER_LAUNCH):
        some = [matrix(part) for part in parts[first : first + _PARTS_PER_LAUNCH]]
        width = sum(part.shape[1] for part in some)
        kernel = _cat_kernel(tile_of_rows(rows, width, out.itemsize), len(some))
        with _launching(parts):
            kernel(whole._with((rows, width), whole.stride(), start), *some)
        start = start + width


def _check_tensors(tensors: object) -> None:
    if not isinstance(tensors, tuple | list) or not tensors:
        raise RefusedError("tensors must be a list or a tuple of one or more tensors")
    for at, tensor in enumerate(tensors):
        checks.tensor(f"tensors[{at}]", tensor)


@operator
def copy(input: SymTensor, *, out: SymTensor | None = None) -> SymTensor:
    """A row-major copy. With `out` it is `out.copy_(input)`, which broadcasts and converts."""
    checks.tensor("input", input)
    if out is None:
        return _copied(input, None)
    checks.tensor("out", out)
    checks.writable("out", out, in_place=[broadcast_argument("input", input, out.shape)])
    return copy_into(out, input)


@operator
def cast(input: SymTensor, dtype: object, *, out: SymTensor | None = None) -> SymTensor:
    """A copy in another dtype. A float that is NaN, or too large for an integer dtype, gives any value."""
    checks.tensor("input", input)
    return copy_into(result_for([input], as_dtype(dtype), out), input)


@operator
def fill(input: SymTensor, value: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """A tensor like `input`, full of `value`: a number or a 0-D tensor. `out=input` fills in place."""
    checks.tensor("input", input)
    check_fits(input.element, value)
    if not is_number(value):
        checks.tensor("value", value, [0])
    return copy_into(input.like() if out is None else checks.output(out, input.shape, input.element, [value]), value)


@operator
def cat(tensors: Sequence[Any], dim: int = 0, *, out: SymTensor | None = None) -> SymTensor:
    """Joins tensors along a dimension, in their common dtype."""
    _check_tensors(tensors)
    rank = max(tensor.ndim for tensor in tensors)
    if not all(tensor.ndim for tensor in tensors):
        raise RefusedError("a 0-D tensor has no dimension to be joined along. Use stack.")
    # PyTorch lets a tensor of shape (0,) stand among those of any rank.
    parts = [tensor for tensor in tensors if rank == 1 or tensor.ndim > 1 or tensor.shape[0] != 0]
    dim, shape = normalize_dim(dim, rank), list(parts[0].shape)
    for part in parts:
        if part.ndim != rank or not all_of(part.shape[at] == shape[at] for at in range(len(shape)) if at != dim):
            raise RefusedError(f"the shapes {parts[0].shape} and {part.shape} may differ only in dimension {dim}")
    shape[dim] = sum(part.shape[dim] for part in parts)
    out, start = checks.output(out, shape, result_type(tensors), parts), 0
    together = len(parts) > 1 and out.numel() != 0 and all(part.element is out.element for part in parts)
    if together and all(tensor.is_contiguous() for tensor in (out, *parts)):
        _cat_contiguous(parts, dim, out)
        return out
    for part in parts:
        with _launching(parts):
            copy_into(out._with(part.shape, out.stride(), start * out.stride(dim)), part)
        start = start + part.shape[dim]
    return out


@operator
def stack(tensors: Sequence[Any], dim: int = 0, *, out: SymTensor | None = None) -> Any:
    """Joins tensors of one shape along a new dimension."""
    _check_tensors(tensors)
    for at, tensor in enumerate(tensors):
        checks.shape(f"tensors[{at}]", tensor, tensors[0].shape)
    dim = normalize_dim(dim, tensors[0].ndim + 1)
    return cat([tensor.unsqueeze(dim) for tensor in tensors], dim, out=out)


@operator
def select_copy(input: SymTensor, dim: int, index: int, *, out: SymTensor | None = None) -> SymTensor:
    """A copy of the slice at `index` along `dim`, without that dimension."""
    checks.tensor("input", input, range(1, 17))
    size = input.shape[dim := normalize_dim(dim, input.ndim)]
    if not is_integer(index) or not (-size <= index) & (index < size):
        raise RefusedError(f"index must be an int within the size {size}, not {index}")
    return _copied(input.select(dim, index), out)


@operator
def diag(input: SymTensor, diagonal: int = 0, *, out: SymTensor | None = None) -> SymTensor:
    """A matrix's diagonal, or the square matrix with a vector as its diagonal. Those above the main are positive."""
    checks.tensor("input", input, (1, 2))
    host.require(is_integer(diagonal), "diagonal must be an int")
    if input.ndim == 2:
        return _copied(diagonal_of(input, diagonal), out)
    out = copy_into(checks.output(out, (input.shape[0] + abs(diagonal),) * 2, input.element, [input]), 0)
    copy_into(diagonal_of(out, diagonal), input)
    return out


@operator
def rot90(input: SymTensor, k: int = 1, dims: Sequence[int] = (0, 1), *, out: SymTensor | None = None) -> SymTensor:
    """Turns `k` times by a right angle, from the first of `dims` towards the second."""
    checks.tensor("input", input, range(2, 17))
    host.require(is_integer(k) and isinstance(dims, tuple | list), "k must be an int, and dims a pair of dimensions")
    plane = [normalize_dim(dim, input.ndim) for dim in dims]
    if len(plane) != 2 or plane[0] == plane[1]:
        raise RefusedError(f"dims must be two different dimensions, not {plane}")
    for _ in range(k % 4):
        input = flipped(input, plane[1]).transpose(*plane)
    return _copied(input, out)
