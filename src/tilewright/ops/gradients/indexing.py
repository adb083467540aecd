"""The gradients of the operators that move elements: copies, indexing, sorting and the routing of experts."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from ... import ops
from ...plan.dtypes import float32, float64, int64
from ...trace import host
from ...trace.layouts import Shape
from ...trace.numbers import Scalar, Size
from ...trace.tensor import SymTensor
from ..core.checks import Operand
from ..core.dimensions import move_dim_last, normalize_dim
from ..core.outputs import Pair
from ..core.promotion import compute_dtype
from ..indexing.copies import diagonal_of
from ..indexing.gathers import Indices, with_a_dim
from ..moe.gradients import expert_weight_gradient
from .table import Gradients, constant, rule, saving_indices

constant("argsort searchsorted")

# ---- Copies


@rule("copy cast")
def _copy(grad: SymTensor) -> Gradients:
    return {"input": grad}


@rule("fill")
def _fill(grad: SymTensor) -> Gradients:
    return {"input": lambda: host.zeros_like(grad), "value": grad}


@rule("cat")
def _cat(grad: SymTensor, tensors_shape: Sequence[Shape], dim: int) -> Gradients:
    parts, start = [], 0
    for shape in tensors_shape:
        if len(shape) < grad.ndim:  # the shape (0,), which may stand among those of any rank
            parts.append(host.empty(shape, grad.element))
        else:
            parts.append(grad.narrow(dim, start, shape[dim]))
            start = start + shape[dim]
    return {"tensors": parts}


@rule("stack")
def _stack(grad: SymTensor, tensors_shape: Sequence[Shape], dim: int) -> Gradients:
    return {"tensors": [grad.select(dim, at) for at in range(len(tensors_shape))]}


@rule("select_copy")
def _select_copy(grad: SymTensor, input_shape: Shape, dim: int, index: Size) -> Gradients:
    whole = host.zeros(input_shape, grad.element)
    whole.select(dim, index).copy_(grad)
    return {"input": whole}


@rule("diag")
def _diag(grad: SymTensor, input_shape: Shape, diagonal: Size) -> Gradients:
    if grad.ndim == 2:
        return {"input": ops.diag(grad, diagonal)}
    whole = host.zeros(input_shape, grad.element)
    diagonal_of(whole, diagonal).copy_(grad)
    return {"input": whole}


@rule("rot90")
def _rot90(grad: SymTensor, k: Size, dims: Sequence[int]) -> Gradients:
    return {"input": ops.rot90(grad, -k, dims)}


@rule("tril")
def _tril(grad: SymTensor, diagonal: Size) -> Gradients:
    return {"input": ops.tril(grad, diagonal)}


@rule("triu")
def _triu(grad: SymTensor, diagonal: Size) -> Gradients:
    return {"input": ops.triu(grad, diagonal)}


@rule("pad")
def _pad(grad: SymTensor, input_shape: Shape, pad: Sequence[Size], mode: str) -> Gradients:
    if mode == "constant":
        return {"input": ops.pad(grad, [-width for width in pad])}
    # Padding a range in the same way tells where each element came from.
    total = grad.to(compute_dtype(grad.element))
    for dim, *widths in zip(range(grad.ndim)[::-1], pad[::2], pad[1::2], strict=False):
        total = _added_along(total, input_shape[dim], dim, ops.pad(ops.arange(input_shape[dim]), widths, mode))
    return {"input": total}


@rule("repeat")
def _repeat(grad: SymTensor, input_shape: Shape, repeats: Sequence[Size]) -> Gradients:
    """Views the copies along new first dimensions, which are summed like those of any broadcast argument."""
    extra = len(repeats) - len(input_shape)
    for dim, size in reversed(list(enumerate(input_shape, extra))):
        if repeats[dim] != 1:
            at = dim - len(repeats) + grad.ndim
            grad = grad.unflatten(at, (repeats[dim], size)).permute(at, *range(at), *range(at + 1, grad.ndim + 1))
    return {"input": grad}


# ---- Indexing by tensors


def _added_along(grad: SymTensor, size: Size, dim: int, index: SymTensor) -> Any:
    """Adds each slice along `dim` to the one of `size` slices that a vector of indices names."""
    zeros = host.zeros((*grad.shape[:dim], size, *grad.shape[dim + 1 :]), compute_dtype(grad.element))
    spread = index[(..., *[None] * (grad.ndim - 1 - dim))].expand(grad.shape)
    return ops.scatter_add(zeros, dim, spread, grad.to(zeros.element), out=zeros)


@rule("embedding")
def _embedding(grad: SymTensor, input: SymTensor, weight_shape: Shape, padding_idx: Size | None) -> Gradients:
    return {"weight": ops.embedding_backward(grad, input, weight_shape[0], padding_idx)}


@rule("gather")
def _gather(grad: SymTensor, input_shape: Shape, dim: int, index: SymTensor) -> Gradients:
    zeros = host.zeros(input_shape, compute_dtype(grad.element))
    return {"input": ops.scatter_add(zeros, dim, index, grad.to(zeros.element), out=zeros)}


@rule("index_select")
def _index_select(grad: SymTensor, input_shape: Shape, dim: int, index: SymTensor) -> Gradients:
    dim = normalize_dim(dim, grad.ndim)
    return {"input": _added_along(with_a_dim(grad), (input_shape or (1,))[dim], dim, index)}


def _gathered(grad: SymTensor, dim: int, index: SymTensor, src_shape: Shape) -> Any:
    """Returns the gradient of a scatter's `src`, which may be larger than its index."""
    if not src_shape:
        return ops.gather(grad, dim, index)
    if index.numel() == 0:
        return host.zeros(src_shape, grad.element)
    found = with_a_dim(ops.gather(grad, dim, index))
    widths = [width for whole, part in zip(src_shape, found.shape, strict=True) for width in (whole - part, 0)]
    return ops.pad(found, widths[::-1]) if sum(widths) > 0 else found


@rule("scatter")
def _scatter(grad: SymTensor, dim: int, index: SymTensor, src_shape: Shape) -> Gradients:
    return {"input": lambda: ops.scatter(grad, dim, index, 0), "src": lambda: _gathered(grad, dim, index, src_shape)}


@rule("scatter_add")
def _scatter_add(grad: SymTensor, dim: int, index: SymTensor, src_shape: Shape) -> Gradients:
    return {"input": grad, "src": lambda: _gathered(grad, dim, index, src_shape)}


@rule("index")
def _index(grad: SymTensor, input_shape: Shape, indices: Indices) -> Gradients:
    zeros = host.zeros(input_shape, compute_dtype(grad.element))
    return {"input": ops.index_put(zeros, indices, grad.to(zeros.element), True, out=zeros)}


@rule("index_put")
def _index_put(grad: SymTensor, indices: Indices, values_shape: Shape, accumulate: bool) -> Gradients:
    def for_values() -> Any:
        found = ops.index(grad, indices)
        return found[(None,) * (len(values_shape) - found.ndim)]

    return {"input": grad if accumulate else lambda: ops.index_put(grad, indices, 0), "values": for_values}


# ---- Sorting


def _put_back(grad: SymTensor, shape: Shape, dim: int, indices: SymTensor) -> Gradients:
    zeros = host.zeros(shape, grad.element)
    return {"input": ops.scatter(zeros, dim, indices, grad, out=zeros)}


@rule("sort", forward=saving_indices("sort"))
@rule("topk", forward=saving_indices("topk"))
def _sort(grad: Pair, input_shape: Shape, dim: int, saved: SymTensor) -> Gradients:
    return _put_back(grad[0], input_shape, dim, saved)


@rule("msort")
def _msort(grad: SymTensor, input: SymTensor) -> Gradients:
    return _put_back(grad, input.shape, 0, ops.argsort(input, 0))


@rule("median", forward=saving_indices("median"))
def _median(grad: Any, input: SymTensor, dim: int | None, keepdim: bool, saved: SymTensor) -> Gradients:
    if dim is None:  # as in PyTorch, equal elements share it
        is_median = ops.bitwise_or(ops.eq(input, saved), ops.isnan(input))
        return {"input": ops.where(is_median, ops.div(grad.to(compute_dtype(grad.element)), ops.sum(is_median)), 0)}
    values, indices = (one if one.ndim == input.ndim else one.unsqueeze(dim) for one in (grad[0], saved))
    return _put_back(values, input.shape, dim, indices)


@rule("quantile")
def _quantile(grad: SymTensor, input: SymTensor, q: Operand, dim: int | None, interpolation: str) -> Gradients:
    rows, real = input.flatten() if dim is None else move_dim_last(input, dim), compute_dtype(grad.element)
    length, order = rows.shape[-1], ops.argsort(rows)
    # The quantiles of a range are the ranks. As in PyTorch, a row with NaN takes its last element.
    places = ops.arange(length, dtype=real if length <= 2**24 else float64)
    ranks = with_a_dim(ops.quantile(places, q, interpolation=interpolation))
    ranks = ops.where(ops.any(ops.isnan(rows), -1, True), length - 1, ranks)
    lower = ranks.to(int64)
    weight = ops.sub(ranks, lower).to(real)
    below, above = (ops.gather(order, -1, rank) for rank in (lower, ops.add(lower, ops.gt(weight, 0))))
    given = move_dim_last(grad.to(real).reshape(ranks.shape[-1], *rows.shape[:-1]), 0)

    def for_input() -> SymTensor:
        whole = host.zeros(input.numel() if dim is None else input.shape, real)
        target, upper = whole if dim is None else move_dim_last(whole, dim), ops.mul(given, weight)
        ops.scatter_add(target, -1, below, ops.sub(given, upper), out=target)
        ops.scatter_add(target, -1, above, upper, out=target)
        return whole.view(input.shape)

    def for_q() -> Any:
        gap = ops.sub(ops.gather(rows, -1, above).to(real), ops.gather(rows, -1, below))
        return ops.mul(ops.mul(given, gap), (length - 1) * (interpolation == "linear"))

    return {"input": for_input, "q": for_q}


# ---- Mixtures of experts


@rule("moe_sum")
def _moe_sum(grad: SymTensor, input_shape: Shape) -> Gradients:
    return {"input": grad[:, None].expand(input_shape)}


def _routing(
    grad: SymTensor, logits: SymTensor, ids: SymTensor, renormalize: bool, scoring: str, factor: Scalar = 1.0
) -> Gradients:
    """The bias only sways the choice, so it has no gradient."""
    scores = ops.softmax(logits, 1, float32) if scoring == "softmax" else ops.sigmoid(logits.to(float32))
    shares, grad = ops.gather(scores, 1, ids), ops.mul(grad, factor)
    if renormalize:
        total = ops.sum(shares, 1, True)
        shares = ops.div(shares, ops.where(ops.gt(total, 0), total, 1))
        grad = ops.sub(grad, ops.sum(ops.mul(grad, shares), 1, True))
    by_log = _put_back(ops.mul(grad, shares), scores.shape, 1, ids)["input"]  # for the logarithms of the scores
    lost = ops.mul(scores, ops.sum(by_log, 1, True) if scoring == "softmax" else by_log)
    return {"gating_output": ops.sub(by_log, lost), "e_score_correction_bias": None}


@rule("topk_softmax", forward=saving_indices("topk_softmax"))
def _topk_softmax(grad: Pair, gating_output: SymTensor, renormalize: bool, saved: SymTensor) -> Gradients:
    return _routing(grad[0], gating_output, saved, renormalize, "softmax")


@rule("topk_sigmoid", forward=saving_indices("topk_sigmoid"))
def _topk_sigmoid(grad: Pair, gating_output: SymTensor, renormalize: bool, saved: SymTensor) -> Gradients:
    return _routing(grad[0], gating_output, saved, renormalize, "sigmoid")


@rule("grouped_topk", forward=saving_indices("grouped_topk"))
def _grouped_topk(
    grad: Pair,
    gating_output: SymTensor,
    renormalize: bool,
    scoring_func: str,
    routed_scaling_factor: Scalar,
    saved: SymTensor,
) -> Gradients:
    return _routing(grad[0], gating_output, saved, renormalize, scoring_func, routed_scaling_factor)


@rule("grouped_matmul")
def _grouped_matmul(
    grad: SymTensor,
    input: SymTensor,
    weight: SymTensor,
    sorted_token_ids: SymTensor,
    expert_ids: SymTensor,
    num_tokens_post_padded: SymTensor,
    block_size: int,
    topk_weights: SymTensor | None,
    needs: Collection[str],
) -> Gradients:
    host.require(weight.is_floating_point(), "grouped_matmul has no gradients when its weight is quantized")
    routes, (tokens, top_k, _) = (sorted_token_ids, expert_ids, num_tokens_post_padded), grad.shape
    factors = None if topk_weights is None else topk_weights.reshape(tokens, top_k, 1)

    def by_position(factors: SymTensor | None) -> Any:
        found = ops.grouped_matmul(grad.flatten(0, 1), weight.mT, *routes, 1, block_size, factors)
        return found.view(tokens, top_k, input.shape[1])

    def for_weight() -> Any:
        scaled = grad if factors is None else ops.mul(grad, factors).to(grad.element)
        return expert_weight_gradient(scaled.flatten(0, 1), input, weight.shape[0], routes, top_k, block_size)

    if topk_weights is None or "topk_weights" not in needs:
        return {"input": lambda: ops.moe_sum(by_position(factors)), "weight": for_weight}
    unscaled = by_position(None).to(float32)
    return {
        "input": lambda: ops.moe_sum(ops.mul(unscaled, factors)),
        "weight": for_weight,
        "topk_weights": ops.sum(ops.mul(unscaled, input[:, None]), 2).view(topk_weights.shape),
    }
