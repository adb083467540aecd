"""Reductions and scans over any dimensions of a tensor with any strides: picks their tiles, and launches them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from triton import cdiv

from ...plan.dtypes import DataType, int64
from ...trace import host
from ...trace.numbers import Scalar
from ...trace.tensor import SymTensor
from ..core.broadcasting import broadcast_to
from ..core.checks import Application
from ..core.dimensions import coalesce, coalesced_views, coarse_block_size, on_cpu
from ..core.promotion import compute_dtype
from . import engine, kernels
from .engine import Argument, Role, Tiling
from .kernels import Fold

_TILE, _SHORT_TILE, _FEW_ROWS = 4096, 1024, 256
_COLUMNS_TILE, _COLUMNS = 2048, 256  # a tile with an inner dimension, and its greatest width


class Walk:
    """How programs cover some tensors. The first is the input, and the others have its shape or size 1 in `dims`.

    `is_split` says whether one program for each tile of results would leave the device idle. A caller may change it.
    A split has at least `least_steps` tiles.
    """

    def __init__(
        self,
        tensors: Sequence[SymTensor],
        dims: Sequence[int],
        is_last: bool = False,
        sums: bool = False,
        least_steps: int = 2,
    ) -> None:
        kept = coalesce(tensors, [dim for dim in range(tensors[0].ndim) if dim not in dims])
        reduced = coalesce(tensors[:1], dims)
        self.length = math.prod(size for size, _ in reduced)
        inner = []
        if (kept[-1][0] > 1) & (kept[-1][1][0] != 0) & (abs(kept[-1][1][0]) < abs(reduced[-1][1][0])):
            kept, inner = kept[:-1] or [(1, (0,) * len(tensors))], kept[-1:]
        self._tensors, self._dims, self._kept, self._inner = tensors, dims, kept, inner
        self._outer_sizes, self._inner_sizes = ([size for size, _ in group] for group in (kept, inner))
        own = [(size, strides * len(tensors)) for size, strides in reduced]
        self.input = coalesced_views(tensors[:1], [*kept, *own, *inner])[0]

        # A sum over columns is fastest in few programs that each load several tiles of 8 KB ahead.
        pipelined = sums and bool(inner) and tensors[0].itemsize in (2, 4) and host.traits().async_copy
        self.stages, programs_per_sm, wider = (4, 4, 4 // tensors[0].itemsize) if pipelined else (1, 8, 1)
        # Partial results are few, and narrow tiles share them among more programs.
        widest = 16 if is_last and not on_cpu() else _COLUMNS * wider
        columns = [coarse_block_size(size, widest) for size in self._inner_sizes]
        elements, num_warps = (_COLUMNS_TILE * wider, 4) if columns else (_TILE, 8)
        # A GPU runs a program for each of few rows at once, so one tile serves all short lengths, with one binary.
        is_sparse = not columns and not on_cpu() and (is_last or math.prod(self._outer_sizes) <= _FEW_ROWS)
        if is_sparse:
            along = elements = _TILE if self.length > 2 * _SHORT_TILE else _SHORT_TILE
        else:
            along = coarse_block_size(self.length, elements // math.prod(columns))
        if is_last and not (columns or is_sparse):  # there are few rows, so a taller tile would be mostly masked
            elements = max(along, 256)
        self.tiling = Tiling(len(kept), (elements // along // math.prod(columns), along, *columns), num_warps)

        self._tiles = cdiv(self.length, along)
        programs = cdiv(math.prod(self._outer_sizes), self.tiling.tile[0])
        programs = math.prod(map(cdiv, self._inner_sizes, columns), start=programs)
        self.is_split = not is_last and bool((programs < 2 * host.multiprocessors()) & (self._tiles > 8))
        splits = cdiv(programs_per_sm * host.multiprocessors(), host.max(programs, 1))
        self._steps_of_split = host.max(cdiv(self._tiles, host.max(splits, 1)), least_steps)

    def view(self, at: int, full_length: bool = False) -> SymTensor:
        """Returns another of the tensors. With `full_length` it is as long as the input in the reduced dimension."""
        count = len(self._tensors)
        length, stride = (self.length, self._tensors[at].stride(self._dims[0])) if full_length else (1, 1)
        return coalesced_views(self._tensors, [*self._kept, (length, (stride,) * count), *self._inner])[at]

    def partial(self, dtype: DataType) -> SymTensor:
        """Returns a new tensor with an element for each split."""
        splits = cdiv(self._tiles, self._steps_of_split)
        return host.empty((*self._outer_sizes, splits, *self._inner_sizes), dtype)

    def over(self, *tensors: SymTensor) -> Walk:
        """Returns the walk over partial results, which is never split."""
        return Walk(tensors, [len(self._kept)], is_last=True)

    def launch(
        self, name: str, kernel: Application, fold: Fold, constants: tuple[object, ...], *others: Argument
    ) -> None:
        """Runs `kernel(fold, *constants, input, *others)`."""
        steps = self._steps_of_split if self.is_split else host.max(self._tiles, 1)
        arguments = (Role.TILES, self.input), *others
        engine.launch(name, kernel, (fold, *constants), arguments, self.tiling, steps, fold.dtype)


def _fold_splits(
    fold: Fold, walk: Walk, divisor: Scalar | None, out: SymTensor, center: SymTensor | None = None
) -> None:
    if fold.kind == "sum":
        constants = out.element, walk.stages
        centers = None if center is None else broadcast_to(center, out.shape)
        arguments = (Role.RESULT, centers), (Role.TILES, divisor), (Role.RESULT, out)
        walk.launch("sum", kernels.sum_split, fold, constants, *arguments)
    else:
        kernel = kernels.logsumexp_of_split if fold.kind == "logsumexp" else kernels.combine_split
        walk.launch(fold.kind, kernel, fold, (out.element,), (Role.RESULT, out))


def reduce(
    fold: Fold,
    x: SymTensor,
    dims: Sequence[int],
    out: SymTensor,
    divisor: Scalar | None = None,
    center: SymTensor | None = None,
) -> None:
    """Reduces `x` over `dims` into `out`, which has size 1 there. Neither tensor is empty.

    A sum first subtracts any `center`, which has the shape of `out`, from each element.
    """
    walk = Walk([x, out] if center is None else [x, out, center], dims, sums=fold.kind == "sum")
    center = None if center is None else walk.view(2)
    if walk.is_split:
        _fold_splits(replace(fold, finish=None), walk, None, partial := walk.partial(fold.dtype), center)
        fold, walk, center = fold.of_partials, walk.over(partial, walk.view(1)), None
    _fold_splits(fold, walk, divisor, walk.view(1), center)


def locate(kind: str, walk: Walk, with_values: bool) -> None:
    """Finds the first index of the "max" or "min" along one dimension. A NaN beats every number.

    The walk's tensors are the input, the indices, and `with_values` the extremes themselves.
    """

    def launch(
        fold: Fold, walk: Walk, given: SymTensor | None, indices: SymTensor, values: SymTensor | None = None
    ) -> None:
        constants = fold.dtype if values is None else values.element, walk.tiling.outer_rank
        arguments = (Role.TILES, given), (Role.RESULT, values), (Role.RESULT, indices)
        walk.launch(f"{kind}_with_index", kernels.locate_in_split, fold, constants, *arguments)

    fold = Fold(kind, (walk.input.element, compute_dtype(walk.input.element)))
    results = [walk.view(1 + at) for at in range(1 + with_values)]
    if not walk.is_split:
        return launch(fold, walk, None, *results)
    values, indices = walk.partial(fold.dtype), walk.partial(int64)
    launch(fold, walk, None, indices, values)
    last = walk.over(values, indices, *results)
    launch(fold.of_partials, last, last.view(1, full_length=True), *(last.view(2 + at) for at in range(len(results))))


def scan(fold: Fold, x: SymTensor, dim: int, out: SymTensor) -> None:
    """Writes the running sum along `dim`. Each split starts from the running sum of the totals of those before it.

    A running product is never split.
    """

    def launch(fold: Fold, walk: Walk, before: SymTensor | None) -> None:
        to = walk.view(1, full_length=True)
        walk.launch(
            f"cum{fold.kind}", kernels.scan_split, fold, (to.element,), (Role.PREVIOUS, before), (Role.TILES, to)
        )

    walk, before = Walk([x, out], [dim]), None
    walk.is_split &= fold.kind == "sum"
    if walk.is_split:
        _fold_splits(fold, walk, None, totals := walk.partial(fold.dtype))
        launch(fold.of_partials, walk.over(totals, before := walk.partial(fold.dtype)), None)
    launch(fold, walk, before)
