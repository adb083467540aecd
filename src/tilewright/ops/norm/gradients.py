"""The backward passes of the softmaxes, and of the norms over rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ... import language as ntl
from ... import ops
from ...plan.dtypes import float32
from ...trace import host
from ...trace.numbers import Scalar, Size
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import FLOATS, Tile
from ..core.dimensions import block_size_for, move_dim_last, on_cpu
from ..core.registry import operator, operator_with
from ..reduce import rows
from ..reduce.engine import IMPLEMENTATIONS, Reduction, per_row
from .layer_norm import FLOAT32_EPSILON, normalized_sizes

_WIDEST = 8192  # the longest row whose values and sums fit in a program's registers
_TILE = 2048


def _terms(grad: Tile, output: Tile) -> Tile:
    return grad.to(ntl.float32) if output is None else grad.to(ntl.float32) * output.to(ntl.float32)


_SUM = Reduction(
    1, _terms, lambda values, mask, size: (ntl.sum(values, -1),), lambda shares, sums: (ntl.sum(sums, -1),)
)


def _softmax(grad: Tile, output: Tile, out: Tile, *partials: Tile) -> None:
    (total,) = rows.statistics(_SUM, grad, _terms(grad, output), partials)
    out.store(output.to(ntl.float32) * (grad.to(ntl.float32) - per_row(total)))


def _log_softmax(grad: Tile, _: None, output: Tile, out: Tile, *partials: Tile) -> None:
    shares = ntl.exp(output.to(ntl.float32))
    (total,) = rows.statistics(_SUM, grad, _terms(grad, None), partials)
    out.store(grad.to(ntl.float32) - shares * per_row(total))


def _checked_gradient(grad_output: SymTensor, name: str, tensor: SymTensor) -> None:
    checks.tensor(name, tensor, dtypes=FLOATS)
    checks.tensor("grad_output", grad_output, dtypes=FLOATS)
    checks.shape("grad_output", grad_output, tensor.shape)


@operator_with(IMPLEMENTATIONS)
def softmax_backward(grad_output: SymTensor, output: SymTensor, dim: int = -1) -> SymTensor:
    """The gradient of the input of `softmax` or `causal_softmax`, given its `output` and the gradient of that."""
    _checked_gradient(grad_output, "output", output)
    out = host.empty(output.shape, output.element)
    rows.reduce_rows("softmax_backward", _SUM, _softmax, *(move_dim_last(x, dim) for x in (grad_output, output, out)))
    return out


@operator_with(IMPLEMENTATIONS)
def log_softmax_backward(grad_output: SymTensor, output: SymTensor, dim: int = -1) -> SymTensor:
    """The gradient of the input of `log_softmax`, given its `output` and the gradient of that."""
    _checked_gradient(grad_output, "output", output)
    out = host.empty(output.shape, output.element)
    grad, *others = (move_dim_last(x, dim) for x in (grad_output, output, out))
    rows.reduce_rows("log_softmax_backward", _SUM, _log_softmax, grad, None, *others)
    return out


# A program takes every n-th tile of rows. It writes their gradients, and one row of `sums` for the weight's gradient,
# which a second launch adds up. With CENTERED, that row goes on with the sums for the bias.
@triton.jit  # type: ignore[untyped-decorator]
def row_norm_backward(  # type: ignore[no-untyped-def]
    grad, x, weight, residual, out, normed, sums, count, width, eps,
    CENTERED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)[None, :]
    scale = 1.0 if weight is None else tl.load(weight + columns, columns < width, 0.0).to(tl.float32)
    of_weight, of_bias = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for first in tl.range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS, num_stages=STAGES):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        at, mask = rows * width + columns, (rows < count) & (columns < width)
        values, outer = tl.load(x + at, mask, 0.0).to(tl.float32), tl.load(grad + at, mask, 0.0).to(tl.float32)
        result = 0.0 if residual is None else tl.load(residual + at, mask, 0.0).to(tl.float32)
        inner = tl.fma(outer, scale, 0.0)  # rounded here, so that subtracting its own mean can give exactly 0
        if CENTERED:
            values = tl.where(mask, values - tl.sum(values, 1, keep_dims=True) / width, 0.0)
            inner -= tl.sum(inner, 1, keep_dims=True) / width
            of_bias += outer
        factor = tl.where(rows < count, tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps), 0.0)
        values *= factor
        of_weight += outer * values
        if normed is not None:
            tl.store(normed + at, values * scale, mask)
        result += (inner - values * (tl.sum(inner * values, 1, keep_dims=True) / width)) * factor
        tl.store(out + at, result, mask)
    sums += tl.program_id(0).to(tl.int64) * width * (1 + CENTERED) + columns
    tl.store(sums, tl.sum(of_weight, 0, keep_dims=True), columns < width)
    if CENTERED:
        tl.store(sums + width, tl.sum(of_bias, 0, keep_dims=True), columns < width)


class _Rows(NamedTuple):
    """The tensors of a backward pass, as matrices and a vector."""

    grad: SymTensor
    x: SymTensor
    weight: SymTensor | None
    residual: SymTensor | None


def _of_short_rows(given: _Rows, normed: SymTensor | None, eps: Scalar, centered: bool) -> tuple[SymTensor, SymTensor]:
    """Returns the gradient of the rows, and sums to add up along their first dimension for the weight and the bias."""
    (count, width), block = given.x.shape, block_size_for(given.x.shape[1], _WIDEST, 16)
    tile_rows = max(_TILE // block, 1)
    tile = tile_rows * block
    programs = host.min(triton.cdiv(count, tile_rows), host.multiprocessors() * (1 if on_cpu() else _WIDEST // tile))
    stages = 3 if tile * max(given.grad.itemsize, given.x.itemsize) <= 8192 else 1  # as shared memory allows anywhere
    out, sums = host.empty(given.x.shape, given.x.element), host.empty((programs, 1 + centered, width), float32)
    tensors = [tensor if tensor is None else tensor.contiguous() for tensor in given]
    row_norm_backward[(programs,)](
        *(*tensors, out, normed, sums, count, width, eps, centered, tile_rows, block, stages),
        num_warps=tile // 512,
    )
    return out, sums


def _of_long_rows(given: _Rows, normed: SymTensor | None, eps: Scalar, centered: bool) -> tuple[SymTensor, SymTensor]:
    """Does what `_of_short_rows` does, one operator at a time."""
    mean = functools.partial(ops.mean, dim=1, keepdim=True)
    values, outer, scale = given.x.float(), given.grad.float(), 1.0 if given.weight is None else given.weight
    inner = ops.mul(outer, scale)
    if centered:
        values, inner = ops.sub(values, mean(values)), ops.sub(inner, mean(inner))
    factor = ops.rsqrt(ops.add(mean(ops.mul(values, values)), eps))
    values = ops.mul(values, factor)
    if normed is not None:
        normed.copy_(ops.mul(values, scale))
    out = ops.mul(ops.sub(inner, ops.mul(values, mean(ops.mul(inner, values)))), factor)
    out = out if given.residual is None else ops.add(out, given.residual)
    return out.to(given.x.element), ops.stack([ops.mul(outer, values), *[outer] * centered], 1)


def norm_backward(
    grad: SymTensor,
    input: SymTensor,
    normalized_shape: Size | Sequence[Size],
    weight: SymTensor | None,
    eps: Scalar,
    *,
    centered: bool,
    residual: SymTensor | None = None,
    normed: SymTensor | None = None,
) -> tuple[Any, ...]:
    """Returns the gradients of the input, the weight and, if the norm is `centered`, the bias.

    The norm's result without a bias is written to `normed`, which is contiguous. That spares reading the input again.
    """
    _checked_gradient(grad, "input", input)
    sizes = normalized_sizes(input, normalized_shape, weight=weight)
    if residual is not None:
        checks.tensor("residual", residual, dtypes=FLOATS)
        checks.shape("residual", residual, input.shape)
    dtype = input.element if weight is None else weight.element
    if input.numel() == 0:
        return host.empty_like(input), *(host.zeros(sizes, dtype) for _ in range(1 + centered))
    shape = math.prod(input.shape[: -len(sizes)]), math.prod(sizes)
    residual, normed = (tensor if tensor is None else tensor.reshape(shape) for tensor in (residual, normed))
    given = _Rows(grad.reshape(shape), input.reshape(shape), None if weight is None else weight.flatten(), residual)
    out, sums = (_of_short_rows if shape[1] <= _WIDEST else _of_long_rows)(given, normed, eps * 1.0, centered)
    return out.view(input.shape), *(ops.sum(sums[:, at], 0).to(dtype).view(sizes) for at in range(1 + centered))


@operator
def rms_norm_backward(
    grad_output: SymTensor,
    input: SymTensor,
    normalized_shape: Size | Sequence[Size],
    weight: SymTensor | None = None,
    eps: Scalar | None = None,
    *,
    residual: SymTensor | None = None,
) -> tuple[Any, ...]:
    """The gradients of the input and the weight of `rms_norm`. `residual` is a gradient to add to the input's."""
    eps = FLOAT32_EPSILON if eps is None else checks.number("eps", eps)
    return norm_backward(grad_output, input, normalized_shape, weight, eps, centered=False, residual=residual)


@operator
def layer_norm_backward(
    grad_output: SymTensor,
    input: SymTensor,
    normalized_shape: Size | Sequence[Size],
    weight: SymTensor | None = None,
    eps: float = 1e-5,
    *,
    residual: SymTensor | None = None,
) -> tuple[Any, ...]:
    """The gradients of the input, the weight and the bias of `layer_norm`. `residual` is as for `rms_norm_backward`."""
    checks.number("eps", eps)
    return norm_backward(grad_output, input, normalized_shape, weight, eps, centered=True, residual=residual)
