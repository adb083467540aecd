"""The arrangement of reductions and scans, and their kernels.

A tensor is seen as (outer, reduced) or, where a kept dimension is the densest, as (outer, reduced, inner). A program
walks over a stretch of the reduced dimension. Where that would leave the device idle, there are several stretches, and
the same kernel then reduces their results. No atomics are used, so a device gives the same bits every time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from triton import cdiv

from ... import language as ntl
from ...arrange.frontend.algebra import Symbol
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import make
from ...plan.dtypes import DataType, int64
from ...trace import host
from ...trace.tensor import SymTensor
from ..core import scalars
from ..core.checks import Tile
from ..core.dimensions import coalesce, coalesced_views, coarse_block_size, on_cpu
from ..core.promotion import compute_dtype, convert, integer_limits

_STEPS = Symbol("steps")  # the tiles in a stretch
_TILE = 4096
_COLUMNS_TILE, _COLUMNS = 2048, 256  # a tile with an inner dimension, and its greatest width
_NO_INDEX = 2**63 - 1


def _arrangement(*tensors: Any, roles: str, outer: int, tile: tuple[int, ...], steps: Any = _STEPS) -> tuple[Any, ...]:
    """A role is "w" for a tensor that is walked over, "r" for one with an element for each stretch, and "p" for one
    whose element for a stretch is that of the previous stretch."""

    def arranged(tensor: Any, role: str) -> Any:
        if tensor is None or not tensor.ndim:
            return tensor
        tensor = tensor.flatten(end_dim=outer) if outer > 1 else tensor
        if (reduced := tensor.ndim - len(tile) + 1) > 1:
            tensor = tensor.flatten(start_dim=1, end_dim=1 + reduced)
        if role != "w":
            tensor = tensor.pad(((0, 0), (1, 0), (0, 0))[: len(tile)])[:, :-1] if role == "p" else tensor
            return tensor.tile((tile[0], 1, *tile[2:]))
        stretches = tensor.tile(tile).tile((1, steps, 1)[: len(tile)])
        stretches.dtype = stretches.dtype.squeeze((0, 2)[: len(tile) - 1])
        return stretches

    return tuple(map(arranged, tensors, roles))


class Walk:
    """How programs cover some tensors. The first is the input, and the others have its shape or size 1 in `dims`."""

    def __init__(
        self, tensors: Sequence[SymTensor], dims: Sequence[int], is_last: bool = False, sums: bool = False
    ) -> None:
        kept = coalesce(tensors, [dim for dim in range(tensors[0].ndim) if dim not in dims])
        reduced = coalesce(tensors[:1], dims)
        self.length = math.prod(size for size, _ in reduced)
        inner = []
        if (kept[-1][0] > 1) & (kept[-1][1][0] != 0) & (abs(kept[-1][1][0]) < abs(reduced[-1][1][0])):
            kept, inner = kept[:-1] or [(1, (0,) * len(tensors))], kept[-1:]
        self._kept, self._inner = kept, inner
        self._outer_sizes, self._inner_sizes = ([size for size, _ in runs] for runs in (kept, inner))
        # A sum over columns is fastest in few programs that each load several tiles of 8 KB ahead.
        streams = sums and bool(inner) and tensors[0].itemsize in (2, 4) and host.target().backend == "cuda"
        self.stages, crowd, wider = (4, 4, 4 // tensors[0].itemsize) if streams else (1, 8, 1)
        # Partial results are few, and narrow tiles share them among more programs.
        columns = [
            coarse_block_size(size, 16 if is_last and not on_cpu() else _COLUMNS * wider) for size in self._inner_sizes
        ]
        size, self._warps = (_COLUMNS_TILE * wider, 4) if columns else (_TILE, 8)
        along = coarse_block_size(self.length, size // math.prod(columns))
        self._tile = (size // along // math.prod(columns), along, *columns)
        own = [(size, steps * len(tensors)) for size, steps in reduced]
        self.input = coalesced_views(tensors[:1], [*kept, *own, *inner])[0]
        self._tensors, self._dims = tensors, dims

        tiles = cdiv(self.length, along)
        programs = cdiv(math.prod(self._outer_sizes), self._tile[0])
        programs = math.prod(map(cdiv, self._inner_sizes, columns), start=programs)
        self.is_split = not is_last and bool((programs < 2 * host.multiprocessors()) & (tiles > 8))
        wanted = cdiv(crowd * host.multiprocessors(), host.max(programs, 1)) if self.is_split else 1
        self._steps = host.max(cdiv(tiles, host.max(wanted, 1)), 2 if self.is_split else 1)
        self._stretches = cdiv(tiles, self._steps)

    def view(self, at: int, walked: bool = False) -> SymTensor:
        """Another of the tensors. It is `walked` if it has the input's length along the one reduced dimension."""
        count = len(self._tensors)
        middle = (self.length, (self._tensors[at].stride(self._dims[0]),) * count) if walked else (1, (1,) * count)
        return coalesced_views(self._tensors, [*self._kept, middle, *self._inner])[at]

    def partial(self, dtype: DataType) -> Any:
        """A new tensor with an element for each stretch."""
        return host.empty((*self._outer_sizes, self._stretches, *self._inner_sizes), dtype)

    def over(self, *tensors: SymTensor) -> Walk:
        """The walk over partial results, in one stretch."""
        return Walk(tensors, [len(self._kept)], is_last=True)

    def launch(self, name: str, application: Any, roles: str, *arguments: Any, dtype: Any = None) -> None:
        """`dtype` is that of the arguments that are numbers."""
        declared = [
            None if value is None else Tensor(value.ndim) if role != "n" else Tensor(0, dtype=dtype)
            for value, role in zip(arguments, roles, strict=True)
        ]
        arrangement = functools.partial(_arrangement, roles=roles, outer=len(self._kept), tile=self._tile)
        kernel = make(arrangement, application, declared, kernel_name=name, num_warps=self._warps, num_stages=1)
        kernel(*(value for value in arguments if value is not None), steps=self._steps)


@dataclass(frozen=True)
class Fold:
    """A reduction of values that are converted through `route`, which starts with their own dtype."""

    kind: str  # "sum", "max", "min" or "logsumexp"
    route: tuple[DataType, ...]

    @property
    def dtype(self) -> DataType:
        return self.route[-1]

    @property
    def neutral(self) -> Any:
        if self.kind == "sum":
            return 0
        if self.dtype.is_floating_point:
            return math.inf if self.kind == "min" else -math.inf
        return integer_limits(self.dtype)[self.kind == "min"]

    @property
    def of_partials(self) -> Fold:
        return Fold(self.kind, (self.dtype,))


def _loaded(fold: Fold, tile: Tile) -> Tile:
    if fold.kind == "sum":
        return convert(tile, *fold.route)
    return ntl.where(tile.mask, convert(tile, *fold.route), ntl.full((), fold.neutral, fold.dtype))


def _best(kind: str, values: Tile) -> Tile:
    return ntl.reduce(values, 1, scalars.larger if kind == "max" else scalars.smaller, keep_dims=True)


def _sum(fold: Fold, x: Tile, divisor: Tile, out: Tile, stages: int = 1) -> None:
    total = ntl.zeros(x.dtype.shape, fold.dtype)
    for k in ntl.range(x.shape[0], num_stages=stages):
        total += _loaded(fold, x[k])
    whole = ntl.sum(total, 1, keep_dims=True)
    out = whole if divisor is None else scalars.quotient(whole, divisor)


def _extreme(fold: Fold, x: Tile, _: None, out: Tile) -> None:
    best = ntl.full(x.dtype.shape, fold.neutral, fold.dtype)
    for k in range(x.shape[0]):
        best = (scalars.larger if fold.kind == "max" else scalars.smaller)(best, _loaded(fold, x[k]))
    out = _best(fold.kind, best)


def _shrunk(a: Tile, b: Tile) -> Tile:
    """`exp(-abs(a - b))`, which is 1 for equal infinities too."""
    return ntl.exp(ntl.where(a == b, 0, -ntl.abs(a - b)))


def _logsumexp(fold: Fold, x: Tile, _: None, out: Tile) -> None:
    largest = _loaded(fold, x[0])
    weight = ntl.full(x.dtype.shape, 1, fold.dtype)
    for k in range(1, x.shape[0]):
        value = _loaded(fold, x[k])
        ratio = _shrunk(value, largest)
        weight = ntl.where(value > largest, weight * ratio + 1, weight + ratio)
        largest = scalars.larger(largest, value)
    top = _best("max", largest)
    out = top + ntl.log(ntl.sum(weight * _shrunk(largest, top), 1, keep_dims=True))


_APPLICATIONS: dict[str, Any] = {"sum": _sum, "max": _extreme, "min": _extreme, "logsumexp": _logsumexp}


def _launch(fold: Fold, walk: Walk, divisor: Any, out: SymTensor) -> None:
    application = functools.partial(_APPLICATIONS[fold.kind], fold)
    if walk.stages > 1:
        application = functools.partial(application, stages=walk.stages)
    walk.launch(fold.kind, application, "wnr", walk.input, divisor, out, dtype=fold.dtype)


def reduce(fold: Fold, x: SymTensor, dims: Sequence[int], out: SymTensor, divisor: Any = None) -> None:
    """`out` has size 1 in `dims`. Neither tensor is empty."""
    walk = Walk([x, out], dims, sums=fold.kind == "sum")
    if walk.is_split:
        _launch(fold, walk, None, partial := walk.partial(fold.dtype))
        fold, walk = fold.of_partials, walk.over(partial, walk.view(1))
    _launch(fold, walk, divisor, walk.view(1))


def _located(fold: Fold, dim: int, x: Tile, given: Tile, values: Tile, indices: Tile) -> None:
    """The indices are those along the source's `dim`, unless they are `given`."""
    best, step = _loaded(fold, x[0]), ntl.zeros(x.dtype.shape, ntl.int32)
    for k in range(1, x.shape[0]):
        value = _loaded(fold, x[k])
        better = ~((value <= best) if fold.kind == "max" else (value >= best)) & (best == best)
        best, step = ntl.where(better, value, best), ntl.where(better, ntl.cast(k, ntl.int32), step)
    top = _best(fold.kind, best)
    first = x[0].offsets(dim)
    position = (first[None, :] if x.dtype.ndim == 2 else first[None, :, None]) + step.to(first.dtype) * x.dtype.shape[1]
    found = ntl.min(position, 1, keep_dims=True, where=(best == top) | (best != best))
    values = top
    if given is None:
        indices = found
    else:
        chosen = ntl.full(x.dtype.shape, _NO_INDEX, ntl.int64)
        for k in range(x.shape[0]):
            chosen = ntl.where((position == found) & (step == k), given[k], chosen)
        indices = ntl.min(chosen, 1, keep_dims=True)


def locate(kind: str, x: SymTensor, dim: int, values: SymTensor, indices: SymTensor) -> None:
    """The "max" or "min" along a dimension, and its first index. A NaN beats every number."""

    def launch(fold: Fold, walk: Walk, *others: Any) -> None:
        application = functools.partial(_located, fold, len(walk._kept))
        walk.launch(f"{kind}_with_index", application, "wwrr", walk.input, *others)

    fold, walk = Fold(kind, (x.element, compute_dtype(x.element))), Walk([x, values, indices], [dim])
    if not walk.is_split:
        return launch(fold, walk, None, walk.view(1), walk.view(2))
    partials = walk.partial(fold.dtype), walk.partial(int64)
    launch(fold, walk, None, *partials)
    last = walk.over(*partials, walk.view(1), walk.view(2))
    launch(fold.of_partials, last, last.view(1, walked=True), last.view(2), last.view(3))


def _cumsum(fold: Fold, x: Tile, before: Tile, out: Tile) -> None:
    carry = ntl.zeros((x.dtype.shape[0], 1, *x.dtype.shape[2:]), fold.dtype)
    if before is not None:
        carry += before
    for k in range(x.shape[0]):
        value = _loaded(fold, x[k])
        out[k] = carry + ntl.cumsum(value, 1)
        carry += ntl.sum(value, 1, keep_dims=True)


def scan(fold: Fold, x: SymTensor, dim: int, out: SymTensor) -> None:
    def launch(fold: Fold, walk: Walk, before: Any) -> None:
        walk.launch("cumsum", functools.partial(_cumsum, fold), "wpw", walk.input, before, walk.view(1, walked=True))

    walk, before = Walk([x, out], [dim]), None
    if walk.is_split:
        _launch(fold, walk, None, totals := walk.partial(fold.dtype))
        launch(fold.of_partials, walk.over(totals, before := walk.partial(fold.dtype)), None)
    launch(fold, walk, before)
