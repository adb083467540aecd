"""The gradients of reductions, scans, softmaxes and the norms over rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ... import language as ntl
from ... import ops
from ...language import libdevice
from ...trace import host
from ...trace.layouts import Shape
from ...trace.numbers import Scalar, Size
from ...trace.tensor import SymTensor
from ..core import scalars
from ..core.checks import Tile
from ..core.dimensions import normalize_dim
from ..core.outputs import with_dims
from ..core.promotion import compute_dtype
from ..pointwise.engine import copy_into
from ..reduce.reductions import Dims, dimensions
from . import pointwise
from .pointwise import chain
from .table import Gradients, constant, rule, saving_indices

constant("any all argmax sample moe_align_block_size")


def _spread(reduced: SymTensor, shape: Shape, dim: Dims, keepdim: bool) -> SymTensor:
    """Views the result of a reduction, or its gradient, in the shape of the input."""
    return with_dims(reduced, dimensions(dim, len(shape)), keepdim).expand(shape)


def _count(shape: Shape, dim: Dims) -> Size:
    return math.prod(shape[at] for at in dimensions(dim, len(shape)))


def _wide(tensor: SymTensor) -> SymTensor:
    return tensor.to(compute_dtype(tensor.element))


@rule("sum")
def _sum(grad: SymTensor, input_shape: Shape, dim: Dims, keepdim: bool) -> SymTensor:
    return _spread(grad, input_shape, dim, keepdim)


@rule("mean")
def _mean(grad: SymTensor, input_shape: Shape, dim: Dims, keepdim: bool) -> SymTensor:
    return _spread(ops.div(grad, _count(input_shape, dim)), input_shape, dim, keepdim)


@rule("prod")
def _prod(grad: SymTensor, input: SymTensor, dim: Dims, keepdim: bool) -> Any:
    """An element's gradient is the product of the others. Where that leaves out a zero, it cannot be a quotient."""
    is_zero = ops.eq(input, 0)
    factors = ops.where(is_zero, 1, _wide(input))
    others = ops.div(ops.prod(factors, dim, True), factors)
    others = ops.where(ops.eq(ops.sum(is_zero, dim, True), is_zero), others, 0)
    return ops.mul(_spread(grad, input.shape, dim, keepdim), others)


def _is_extreme(input: SymTensor, extreme: SymTensor) -> Any:
    return ops.bitwise_or(ops.eq(input, extreme), ops.bitwise_and(ops.isnan(input), ops.isnan(extreme)))


@rule("amax amin")
def _extremes(grad: SymTensor, input: SymTensor, result: SymTensor, dim: Dims, keepdim: bool) -> Any:
    """Equal extremes share the gradient."""
    is_extreme = ops.eq(input, _spread(result, input.shape, dim, keepdim))
    share = ops.div(_wide(grad), ops.sum(is_extreme, dim, keepdim))
    return ops.mul(_spread(share, input.shape, dim, keepdim), is_extreme)


def _located(name: str, grad: Any, input: SymTensor, saved: SymTensor, dim: Any, keepdim: bool) -> Gradients:
    if isinstance(dim, SymTensor):
        gradients = getattr(pointwise, name)(grad, input, dim)
        return {"input": gradients["input"], "dim": gradients["other"]}
    if dim is None:
        is_extreme = _is_extreme(input, saved)
        return {"input": ops.where(is_extreme, ops.div(_wide(grad), ops.sum(is_extreme)), 0)}
    if not input.ndim:
        return {"input": grad[0]}
    dim = normalize_dim(dim, input.ndim)
    values, indices = (with_dims(tensor, [dim], keepdim) for tensor in (grad[0], saved))
    return {"input": ops.scatter(host.zeros_like(input), dim, indices, values)}


@rule("max", forward=saving_indices("max"))
def _max(grad: Any, input: SymTensor, saved: SymTensor, dim: Any, keepdim: bool) -> Gradients:
    return _located("maximum", grad, input, saved, dim, keepdim)


@rule("min", forward=saving_indices("min"))
def _min(grad: Any, input: SymTensor, saved: SymTensor, dim: Any, keepdim: bool) -> Gradients:
    return _located("minimum", grad, input, saved, dim, keepdim)


@rule("logsumexp")
def _logsumexp(grad: SymTensor, input: SymTensor, dim: Dims, keepdim: bool) -> SymTensor:
    total = ops.logsumexp(_wide(input), dim, True)  # a result of 16 bits would put its rounding into the exponent
    grad = _spread(_wide(grad), input.shape, dim, keepdim)
    return chain(lambda grad, x, total: grad * libdevice.exp(x - total), grad, input, total)


def _reversed_cumsum(values: SymTensor, dim: int) -> Any:
    if not values.ndim:
        return values
    dim = normalize_dim(dim, values.ndim)
    backwards = ops.arange(values.shape[dim] - 1, -1, -1)
    return ops.index_select(ops.cumsum(ops.index_select(values, dim, backwards), dim), dim, backwards)


@rule("cumsum")
def _cumsum(grad: SymTensor, dim: int) -> Any:
    return _reversed_cumsum(grad, dim)


@rule("cumprod")
def _cumprod(grad: SymTensor, input: SymTensor, dim: int) -> Any:
    """Before the first zero it is a quotient. That zero's own is found with a 1 in its place, and the rest have 0."""
    x, is_zero = _wide(input), ops.eq(input, 0)
    zeros = ops.cumsum(is_zero, dim)
    is_first = ops.bitwise_and(is_zero, ops.eq(zeros, 1))
    before = ops.div(_reversed_cumsum(ops.mul(ops.cumprod(x, dim), grad), dim), x)
    at_first = _reversed_cumsum(ops.mul(ops.cumprod(ops.where(is_first, 1, x), dim), grad), dim)
    return ops.where(ops.eq(zeros, 0), before, ops.where(is_first, at_first, 0))


@rule("bincount")
def _bincount(grad: SymTensor, input: SymTensor) -> Gradients:
    return {"weights": ops.embedding(input.to("int64"), grad[:, None])[:, 0]}


@rule("var")
def _var(grad: SymTensor, input: SymTensor, dim: Dims, correction: Scalar | None, keepdim: bool) -> SymTensor:
    freedom = host.max(_count(input.shape, dim) * 1.0 - (1 if correction is None else correction), 0.0)
    mean = ops.mean(input, dim, True, dtype=compute_dtype(input.element))
    grad = _spread(_wide(grad), input.shape, dim, keepdim)
    return chain(lambda grad, x, mean, freedom: 2 / freedom * grad * (x - mean), grad, input, mean, freedom)


@rule("std")
def _std(
    grad: SymTensor, input: SymTensor, result: SymTensor, dim: Dims, correction: Scalar | None, keepdim: bool
) -> SymTensor:
    of_variance = chain(lambda grad, std: ntl.where(std == 0, 0, grad / (2 * std)), _wide(grad), result)
    return _var(of_variance, input, dim, correction, keepdim)


def _of_norm(grad: Tile, x: Tile, norm: Tile, order: Tile) -> Tile:
    return ntl.where((x == 0) | (norm == 0), 0, grad * scalars.sign(x) * libdevice.pow(ntl.abs(x) / norm, order - 1))


@rule("vector_norm")
def _vector_norm(grad: SymTensor, x: SymTensor, result: SymTensor, ord: Scalar, dim: Dims, keepdim: bool) -> Any:
    if (order := float(ord)) == 0:
        return host.zeros_like(x)
    norm = _spread(result, x.shape, dim, keepdim)
    if math.isinf(order):
        is_extreme = _is_extreme(ops.abs(x), norm)
        share = _spread(ops.div(_wide(grad), ops.sum(is_extreme, dim, keepdim)), x.shape, dim, keepdim)
        return ops.mul(ops.mul(ops.sign(x), is_extreme), share)
    return chain(_of_norm, _spread(_wide(grad), x.shape, dim, keepdim), x, norm, order)


@rule("softmax")
def _softmax(grad: SymTensor, result: SymTensor, dim: int) -> Any:
    return ops.softmax_backward(grad, result, dim)


@rule("causal_softmax")
def _causal_softmax(grad: SymTensor, result: SymTensor) -> Any:
    return ops.softmax_backward(grad, result, -1)


@rule("log_softmax")
def _log_softmax(grad: SymTensor, result: SymTensor, dim: int) -> Any:
    return ops.log_softmax_backward(grad, result, dim)


@rule("rms_norm")
def _rms_norm(
    grad: SymTensor, input: SymTensor, normalized_shape: Sequence[Size], weight: SymTensor | None, eps: Scalar | None
) -> Gradients:
    return dict(
        zip(("input", "weight"), ops.rms_norm_backward(grad, input, normalized_shape, weight, eps), strict=True)
    )


@rule("layer_norm")
def _layer_norm(
    grad: SymTensor, input: SymTensor, normalized_shape: Sequence[Size], weight: SymTensor | None, eps: Scalar
) -> Gradients:
    gradients = ops.layer_norm_backward(grad, input, normalized_shape, weight, eps)
    return dict(zip(("input", "weight", "bias"), gradients, strict=True))


def _add_and_norm(input: SymTensor, residual: SymTensor, weight: SymTensor | None, epsilon: Scalar) -> Any:
    total = copy_into(host.empty_like(residual), residual)
    return ops.fused_add_rms_norm(input, total, weight, epsilon, out=host.empty_like(input)), None


@rule("fused_add_rms_norm", forward=_add_and_norm, writes=("input", "residual"))
def _fused_add_rms_norm(grad: Any, result: Any, weight: SymTensor | None, epsilon: Scalar) -> Gradients:
    (of_norm, of_sum), total = grad, result[1]
    if of_norm is None:
        return {"input": of_sum, "residual": of_sum, "weight": None}
    of_sum, of_weight = ops.rms_norm_backward(of_norm, total, total.shape[-1:], weight, epsilon, residual=of_sum)
    return {"input": of_sum, "residual": of_sum, "weight": of_weight}
