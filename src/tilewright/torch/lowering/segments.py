"""Rules that reduce groups of elements: scatters other than sums, bags of embeddings, and the gradients of pools."""

from __future__ import annotations

from typing import Any

from ... import ops
from ...errors import RefusedError
from ...ops.core.dimensions import normalize_dim
from ...ops.indexing.segments import reduce_segments
from ...trace import host
from ...trace.calls import rule
from ...trace.layouts import all_of, statically_equal
from ...trace.tensor import SymTensor
from .declare import Results, graph_rule, internal_result
from .shapes import movedim

_COMBINE = {"mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
_SUM, _MEAN, _MAX = range(3)  # the modes of a bag


def scatter_reduced(
    input: SymTensor, dim: int, index: SymTensor, src: SymTensor, reduce: str, include_self: bool
) -> SymTensor:
    """Sorts the indices, so that the elements for each place form a segment. It needs no atomics."""
    if reduce not in _COMBINE:
        raise RefusedError(f"reduce must be sum, {', '.join(_COMBINE)}, not {reduce!r}")
    out = input.clone()
    if index.numel() == 0:
        return out
    target, index, src = (tensor if tensor.ndim else tensor[None] for tensor in (out, index, src))
    dim, corner = normalize_dim(dim, target.ndim), tuple(map(slice, index.shape))
    host.require(target.ndim == index.ndim == src.ndim, "input, index and src must have one rank")
    target, src = target[(*corner[:dim], slice(None), *corner[dim + 1 :])], src[corner]
    fits = [src.shape[at] == size and (at == dim or target.shape[at] == size) for at, size in enumerate(index.shape)]
    host.require(all_of(fits), "the shape of index must fit in those of input and src")
    repeats = [at != dim and statically_equal(step, 0) for at, step in enumerate(index.stride())]
    places, order = ops.sort(index[tuple(slice(1 if is_repeated else None) for is_repeated in repeats)], dim)
    rows, size = movedim(places, dim, -1), target.shape[dim]
    bounds = movedim(ops.searchsorted(rows, ops.arange(size + 1).expand(*rows.shape[:-1], -1)), -1, dim)
    starts, ends = bounds.narrow(dim, 0, size), bounds.narrow(dim, 1, size)
    found = reduce_segments("sum" if reduce == "mean" else reduce, src, dim, starts, ends, order)
    counts = ops.sub(ends, starts)
    if include_self:
        found = getattr(ops, _COMBINE[reduce])(target, found)
    if reduce == "mean":
        rounding = None if src.is_floating_point() else "floor"
        found = ops.div(found, ops.clamp(counts + int(include_self), 1), rounding_mode=rounding).to(src.element)
    ops.where(ops.gt(counts, 0), found, target, out=target)
    return out


@rule("index_reduce")
def index_reduce(
    input: SymTensor, dim: int, index: SymTensor, source: SymTensor, reduce: str, *, include_self: bool = True
) -> SymTensor:
    trailing = [None] * (source.ndim - 1 - normalize_dim(dim, source.ndim))
    spread = index.flatten()[(..., *trailing)].expand(source.shape or (1,))
    return scatter_reduced(input, dim, spread, source, reduce, include_self)


@graph_rule("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: SymTensor,
    indices: SymTensor,
    offsets: SymTensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: SymTensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Results:
    bounds = offsets if include_last_offset else ops.pad(offsets, (0, 1), value=indices.shape[0])
    starts, ends, rows = bounds[:-1, None], bounds[1:, None], indices[:, None]
    if is_padded := padding_idx >= 0:
        rows = ops.masked_fill(rows, ops.eq(rows, padding_idx), -1)

    def bags() -> SymTensor:
        if per_sample_weights is not None:
            scaled = ops.mul(ops.index_select(weight, 0, rows[:, 0]), per_sample_weights[:, None])
            return reduce_segments("sum", scaled, 0, starts, ends)
        found = reduce_segments("amax" if mode == _MAX else "sum", weight, 0, starts, ends, rows)
        if mode != _MEAN:
            return found
        counts = (
            reduce_segments("sum", ops.ge(rows, 0).to("int64"), 0, starts, ends) if is_padded else ops.sub(ends, starts)
        )
        return ops.div(found, ops.clamp(counts, 1))

    return Results(bags, *[internal_result] * 3)


# ---- The gradients of pools


def _enter_pool_gradients(rank: int) -> None:
    @graph_rule(f"avg_pool{rank}d_backward")
    def fixed(grad: SymTensor, input: SymTensor, *others: Any) -> SymTensor:
        return ops.avg_pool_backward(grad, input.shape[-rank:], *others)

    @graph_rule(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive(grad: SymTensor, input: SymTensor) -> SymTensor:
        return ops.adaptive_avg_pool_backward(grad, input.shape[-rank:])

    @graph_rule(f"max_pool{rank}d_with_indices_backward", f"adaptive_max_pool{rank}d_backward")
    def greatest(grad: SymTensor, input: SymTensor, *others: Any) -> SymTensor:
        """The last argument has the position of each window's greatest element."""
        return ops.max_pool_backward(grad, input.shape[-rank:], others[-1])


_enter_pool_gradients(2)
_enter_pool_gradients(3)
