"""Operators that read or write the elements that a tensor of indices names."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ... import language as ntl
from ...errors import RefusedError
from ...plan.dtypes import int32, int64
from ...trace import host
from ...trace.layouts import Shape, all_of
from ...trace.numbers import is_number
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.broadcasting import broadcast_argument, broadcast_shapes, broadcast_to
from ..core.checks import Operand, Tile
from ..core.dimensions import normalize_dim
from ..core.promotion import check_fits, compute_dtype, convert, result_type
from ..core.registry import operator
from ..pointwise.engine import copy_into
from .engine import generate, move, update

_INDICES = (int64, int32)
Indices = Sequence[SymTensor | None]


def with_a_dim(tensor: SymTensor) -> SymTensor:
    return tensor if tensor.ndim else tensor[None]


def _along(tensor: SymTensor, dim: int, shape: Shape) -> SymTensor:
    """Views a tensor as the table that `move` takes, for an index of this shape along `dim`."""
    tensor = with_a_dim(tensor)
    strides = [0 if at == dim else stride for at, stride in enumerate(tensor.stride())]
    return tensor._with((tensor.shape[dim], *shape), (tensor.stride(dim), *strides))


def _check_covers(name: str, tensor: SymTensor, index: SymTensor, but: int | None = None) -> None:
    sizes, wanted = with_a_dim(tensor).shape, with_a_dim(index).shape
    if len(sizes) != len(wanted) or not all_of(wanted[at] <= sizes[at] for at in range(len(sizes)) if at != but):
        raise RefusedError(f"index has the shape {index.shape}, which does not fit in that of {name}, {tensor.shape}")


def _as_values(name: str, value: Operand, input: SymTensor) -> SymTensor:
    if is_number(value):
        check_fits(input.element, value)
        return copy_into(host.empty((), input.element), value)
    checks.tensor(name, value, dtypes=[input.element])
    assert isinstance(value, SymTensor)
    return value


@operator
def gather(input: SymTensor, dim: int, index: SymTensor, *, out: SymTensor | None = None) -> SymTensor:
    """For `dim=1`, `out[i, j, k] = input[i, index[i, j, k], k]`. An index that is negative or too large gives 0."""
    checks.tensor("input", input)
    checks.tensor("index", index, dtypes=_INDICES)
    dim = normalize_dim(dim, input.ndim)
    out = checks.output(out, index.shape, input.element, [input, index])
    if index.numel() != 0:
        _check_covers("input", input, index, but=dim)
        move("load", values := with_a_dim(out), _along(input, dim, values.shape), [index])
    return out


@operator
def index_select(input: SymTensor, dim: int, index: SymTensor, *, out: SymTensor | None = None) -> SymTensor:
    """The slices along `dim` at a vector of indices. An index that is negative or too large gives zeros."""
    checks.tensor("input", input)
    checks.tensor("index", index, (0, 1), _INDICES)
    dim = normalize_dim(dim, input.ndim)
    if not input.ndim and index.numel() != 1:
        raise RefusedError(f"a 0-D tensor takes one index, not {index.numel()}")
    shape = [index.numel() if at == dim else size for at, size in enumerate(input.shape)]
    values = with_a_dim(out := checks.output(out, shape, input.element, [input, index]))
    move("load", values, _along(input, dim, values.shape), [index[(..., *[None] * (values.ndim - 1 - dim))]])
    return out


def _scattered(
    input: SymTensor, dim: int, index: SymTensor, src: Operand, accumulate: bool, out: SymTensor | None
) -> SymTensor:
    checks.tensor("input", input)
    checks.tensor("index", index, dtypes=_INDICES)
    dim, shape = normalize_dim(dim, input.ndim), with_a_dim(index).shape
    out = checks.output(out, input.shape, input.element, [index, src], in_place=[input])
    values = _as_values("src", src, input)
    if index.numel() == 0:
        return out if out is input else copy_into(out, input)
    _check_covers("input", input, index, but=dim)
    if values is src:
        _check_covers("src", values, index)
    values = values._with(shape, values.stride() or (0,) * len(shape))
    return update(out, input, values, lambda target: _along(target, dim, shape), [index], accumulate)


@operator
def scatter(input: SymTensor, dim: int, index: SymTensor, src: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """A copy of `input` in which, for `dim=1`, `out[i, index[i, j, k], k] = src[i, j, k]`. `src` may be a number, and
    `out` may be `input`. An index that is negative or too large is skipped. Of equal indices, any one wins."""
    return _scattered(input, dim, index, src, False, out)


@operator
def scatter_add(
    input: SymTensor, dim: int, index: SymTensor, src: Operand, *, out: SymTensor | None = None
) -> SymTensor:
    """`scatter` that adds, in any order. Dtypes narrower than 32 bits are summed in a wider copy of `input`."""
    return _scattered(input, dim, index, src, True, out)


class _Selection:
    """What `input[indices]` selects, by NumPy's rules.

    The indices broadcast together. Their dimensions replace those that they index if these are neighbours, and else
    come first.
    """

    def __init__(self, input: SymTensor, indices: Indices) -> None:
        checks.tensor("input", input)
        if not isinstance(indices, tuple | list) or all(index is None for index in indices):
            raise RefusedError("indices must be a list or a tuple with at least one tensor")
        if len(indices) > input.ndim:
            raise RefusedError(f"there are {len(indices)} indices for a tensor of {input.ndim} dimensions")
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        for dim, index in given.items():
            checks.tensor(f"indices[{dim}]", index, dtypes=_INDICES)
        self._dims, self._kept = list(given), [dim for dim in range(input.ndim) if dim not in given]
        self._common = broadcast_shapes([index.shape for index in given.values()], "the indices' shapes")
        self._at = self._dims[0] if self._dims[-1] - self._dims[0] == len(given) - 1 else 0
        sizes = [input.shape[dim] for dim in self._kept]
        self.shape = (*sizes[: self._at], *self._common, *sizes[self._at :])
        self.indices = [index[(..., *[None] * (len(sizes) - self._at))] for index in given.values()]

    def table(self, tensor: SymTensor) -> SymTensor:
        """Views a tensor of the input's shape as `move` takes it."""
        strides = [tensor.stride(dim) for dim in self._kept]
        strides[self._at : self._at] = [0] * len(self._common)
        sizes = [tensor.shape[dim] for dim in self._dims]
        return tensor._with((*sizes, *self.shape), (*(tensor.stride(dim) for dim in self._dims), *strides))


@operator
def index(input: SymTensor, indices: Indices, *, out: SymTensor | None = None) -> SymTensor:
    """`input[indices]` by NumPy's rules, for a list of integer tensors in which None stands for `:`. A negative index
    counts from the end, and one that is out of range gives zeros."""
    selection = _Selection(input, indices)
    out = checks.output(out, selection.shape, input.element, [input, *indices])
    move("load", out, selection.table(input), selection.indices, wraps=True)
    return out


@operator
def index_put(
    input: SymTensor, indices: Indices, values: Operand, accumulate: bool = False, *, out: SymTensor | None = None
) -> SymTensor:
    """A copy of `input` with `out[indices] = values`, for indices as `index` takes them. One that is out of range is
    skipped. `out` may be `input`. Of equal indices any one wins, or with `accumulate` all add, as in `scatter_add`."""
    selection = _Selection(input, indices)
    out = checks.output(out, input.shape, input.element, [*indices, values], in_place=[input])
    values = _as_values("values", values, input)
    while values.ndim > len(selection.shape) and values.shape[0] == 1:
        values = values[0]
    values = broadcast_argument("values", values, selection.shape)
    return update(out, input, values, selection.table, selection.indices, bool(accumulate), wraps=True)


def _bisected(right: bool, routes: Tile, position: Tile, sequence: Tile, values: Tile, steps: Tile) -> Tile:
    value = convert(values.source[position], *routes[1])
    count = ntl.zeros(value.shape, ntl.int64)  # of the elements that are known to come before the value
    for step in range(steps):
        more = count + (ntl.full((), 1, ntl.int64) << (steps - 1 - step))
        last = convert(sequence.source[(*position[:-1], more - 1)], *routes[0])
        after = last > value if right else last >= value
        count = ntl.where((more <= sequence.source.shape[-1]) & ~after, more, count)
    return count


@operator
def searchsorted(
    sorted_sequence: SymTensor,
    input: SymTensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    out: SymTensor | None = None,
) -> SymTensor:
    """How many elements of an ascending row are less than each of `input`, or with `right` not greater. There is one
    row for all, or one for each row of `input`."""
    checks.tensor("sorted_sequence", sorted_sequence, range(1, 17))
    checks.tensor("input", input)
    values = with_a_dim(input)
    if sorted_sequence.ndim > 1:
        checks.shape("input", input, (*sorted_sequence.shape[:-1], values.shape[-1]))
    out = checks.output(out, input.shape, int32 if out_int32 else int64, [sorted_sequence, input])
    common, length = result_type([sorted_sequence, input]), sorted_sequence.shape[-1]
    routes = tuple((tensor.element, common, compute_dtype(common)) for tensor in (sorted_sequence, input))
    rows = broadcast_to(sorted_sequence, (*values.shape[:-1], length))
    function = functools.partial(_bisected, bool(right), routes)
    generate("searchsorted", function, with_a_dim(out), rows, values, length.bit_length())
    return out
