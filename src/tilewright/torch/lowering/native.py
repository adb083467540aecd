"""Rules for what PyTorch's dispatcher makes of norms, pools and attention, which the graphs of `torch.compile` hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ... import ops
from ...ops.attention.options import MAX_HEAD_SIZE, broadcast_query
from ...ops.core.promotion import boolean, compute_dtype
from ...plan.dtypes import DataType
from ...trace import host
from ...trace.calls import rule
from ...trace.numbers import Scalar, Size
from ...trace.recorder import untraceable
from ...trace.tensor import SymTensor
from .declare import Results, graph_rule, internal_result

Optional = SymTensor | None

# ---- Norms


def _statistics(x: Callable[[], SymTensor], dims: Sequence[int], eps: Scalar, dtype: DataType, keepdim: bool) -> Any:
    """Returns the makers of a norm's other results: the mean, and the reciprocal of the standard deviation."""

    def wide() -> SymTensor:
        return x().to(compute_dtype(dtype))

    return (
        lambda: ops.mean(wide(), dims, keepdim).to(dtype),
        lambda: ops.rsqrt(ops.add(ops.var(wide(), dims, correction=0, keepdim=keepdim), eps)).to(dtype),
    )


def _statistics_dtype(input: SymTensor, weight: Optional) -> DataType:
    return (input if weight is None else weight).element if host.traits().is_cpu else compute_dtype(input.element)


@graph_rule("native_layer_norm")
def layer_norm(input: SymTensor, shape: Sequence[Size], weight: Optional, bias: Optional, eps: Scalar) -> Results:
    others = _statistics(lambda: input, list(range(-len(shape), 0)), eps, _statistics_dtype(input, weight), True)
    return Results(lambda: ops.layer_norm(input, shape, weight, bias, eps), *others)


@graph_rule("_fused_rms_norm")
def rms_norm(input: SymTensor, shape: Sequence[Size], weight: Optional, eps: Scalar | None) -> Results:
    return Results(lambda: ops.rms_norm(input, shape, weight, eps), internal_result)


@graph_rule("native_group_norm")
def group_norm(
    input: SymTensor, weight: Optional, bias: Optional, n: Size, channels: Size, pixels: Size, groups: int, eps: Scalar
) -> Results:
    dtype = (input if weight is None else weight).element
    others = _statistics(lambda: input.reshape(n, groups, channels // groups * pixels), [2], eps, dtype, False)
    return Results(lambda: ops.group_norm(input, groups, weight, bias, eps), *others)


@graph_rule("_native_batch_norm_legit.no_stats")
def untracked_batch_norm(
    input: SymTensor, weight: Optional, bias: Optional, training: bool, momentum: Scalar, eps: Scalar
) -> Results:
    others = _statistics(lambda: input, [0, *range(2, input.ndim)], eps, _statistics_dtype(input, weight), False)
    return Results(lambda: ops.batch_norm(input, None, None, weight, bias, training, momentum, eps), *others)


@graph_rule("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def frozen_batch_norm(
    input: SymTensor, weight: Optional, bias: Optional, mean: SymTensor, var: SymTensor, momentum: Scalar, eps: Scalar
) -> Results:
    def saved(value: Callable[[], SymTensor]) -> Callable[[], SymTensor]:
        return lambda: mean.new_empty(0) if host.traits().is_cpu else value()

    return Results(
        lambda: ops.batch_norm(input, mean, var, weight, bias, False, momentum, eps),
        saved(mean.float),
        saved(lambda: ops.rsqrt(ops.add(var.float(), eps))),
        lambda: input.new_empty(0, dtype="uint8"),
    )


# ---- Pools


def _enter_pools(rank: int) -> None:
    def both(pool: Callable[[bool], Any]) -> Results:
        return Results(lambda: pool(False), lambda: pool(True)[1])

    @graph_rule(f"max_pool{rank}d_with_indices")
    def max_pool(
        input: SymTensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
    ) -> Results:
        pool = getattr(ops, f"max_pool{rank}d")
        return both(lambda indexed: pool(input, size, stride or None, padding, dilation, ceil_mode, indexed))

    @graph_rule(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(input: SymTensor, size: Any) -> Results:
        return both(lambda indexed: getattr(ops, f"adaptive_max_pool{rank}d")(input, size, indexed))

    rule(f"_adaptive_avg_pool{rank}d")(lambda input, size: getattr(ops, f"adaptive_avg_pool{rank}d")(input, size))


for _rank in (1, 2, 3):
    _enter_pools(_rank)

# ---- Attention


@graph_rule("_safe_softmax")
def safe_softmax(input: SymTensor, dim: int, dtype: Any = None) -> SymTensor:
    """A row that is masked everywhere gives zeros."""
    input = input.to(dtype=dtype)
    return ops.masked_fill(ops.softmax(input, dim), ops.all(ops.eq(input, -math.inf), dim, True), 0)


def _causal_mask(query: SymTensor, key: SymTensor, diagonal: Size) -> SymTensor:
    return ops.le(ops.arange(key.shape[-2]), ops.arange(diagonal, diagonal + query.shape[-2])[:, None])


def _by_products(
    query: SymTensor, key: SymTensor, value: SymTensor, masks: Sequence[Optional], scale: Scalar | None
) -> SymTensor:
    """Computes attention with its scores in memory, for heads that are too large for the kernels."""
    if query.ndim > 2 and key.ndim > 2 and 1 < key.shape[-3] < query.shape[-3]:
        groups = ops.div(ops.arange(query.shape[-3]), query.shape[-3] // key.shape[-3], rounding_mode="trunc")
        key, value = (ops.index_select(x, -3, groups) for x in (key, value))
    product = ops.matmul(query.float(), key.transpose(-2, -1).float(), allow_tf32=query.itemsize == 2)
    scores = ops.mul(product, query.shape[-1] ** -0.5 if scale is None else scale)
    for mask in (mask for mask in masks if mask is not None):
        scores = ops.where(mask, scores, -math.inf) if mask.element is boolean else ops.add(scores, mask)
    return ops.matmul(safe_softmax(scores, -1, value.element), value)


@graph_rule("scaled_dot_product_attention")
def attention(
    query: SymTensor,
    key: SymTensor,
    value: SymTensor,
    attn_mask: Optional = None,
    dropout_p: Scalar = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Keeps each position's heads together in memory, as PyTorch's kernels do, so that joining them is a view."""
    if dropout_p:
        raise untraceable("attention's dropout would draw from PyTorch's generator", "Call the model's eval() first.")
    if host.max(query.shape[-1], value.shape[-1]) > MAX_HEAD_SIZE:
        masks = attn_mask, _causal_mask(query, key, 0) if is_causal else None
        return _by_products(query, key, value, masks, options.get("scale"))
    query, out = broadcast_query(query, key, value), None
    if query.ndim == 4:
        batch, heads, length, _ = query.shape
        out = query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)
    return ops.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options, out=out)


def _kernel_results(count: int, has_lse: bool, *args: Any, **options: Any) -> Results:
    """`has_lse` is whether the second result is the plain log-sum-exp. Other kernels pad or reshape theirs."""

    def lse() -> Any:
        return ops.scaled_dot_product_attention(*args, **options, enable_gqa=True, return_lse=True)[1]

    others = [lse if has_lse else internal_result, *[internal_result] * (count - 2)]
    return Results(lambda: attention(*args, **options, enable_gqa=True), *others)


@graph_rule("_scaled_dot_product_flash_attention_for_cpu")
def cpu_attention(
    query: SymTensor, key: SymTensor, value: SymTensor, *flags: Any, attn_mask: Optional = None, **options: Any
) -> Results:
    return _kernel_results(2, True, query, key, value, attn_mask, *flags, **options)


@graph_rule("_scaled_dot_product_flash_attention")
def flash_attention(
    query: SymTensor,
    key: SymTensor,
    value: SymTensor,
    dropout_p: Scalar = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    **options: Any,
) -> Results:
    """This kernel alone aligns a causal mask with the last key."""
    lead = key.shape[-2] - query.shape[-2]
    mask = _causal_mask(query, key, lead) if is_causal and lead != 0 else None
    return _kernel_results(9, True, query, key, value, mask, dropout_p, is_causal and mask is None, **options)


def _enter_biased_kernel(name: str, count: int) -> None:
    @graph_rule(f"_scaled_dot_product_{name}_attention")
    def kernel(
        query: SymTensor, key: SymTensor, value: SymTensor, bias: Optional, with_lse: bool, *flags: Any, **options: Any
    ) -> Results:
        return _kernel_results(count, False, query, key, value, bias, *flags[:2], **options)


_enter_biased_kernel("efficient", 4)
_enter_biased_kernel("cudnn", 9)
