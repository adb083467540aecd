"""The gradients of batch and group norm, of a tensor that is seen as (batch, channels, length).

They measure the input's moments again, as `channel_norms.py` does. For each block of each channel, one launch then sums
the gradient and its product with the standardized input. Those sums give the gradients of the bias and the weight, and
what the last launch subtracts for the mean and the deviation.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import triton

from ... import language as ntl
from ... import ops
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import Kernel, make
from ...plan.dtypes import float32
from ...plan.values import MAX_RANK
from ...trace import host
from ...trace.numbers import Scalar, Size
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import Tile
from ..core.registry import operator
from ..core.windows import allocate, has_channels_last
from ..reduce.engine import per_row
from .channel_norms import check_groups, check_vectors, mean_and_factor, measure_moments, tile_for, tiled
from .moments import standardized

Gradients = tuple[SymTensor | None, ...]  # of the input, the weight and the bias
_SHAPE = ("batch", "channels", "length")


def _sum_blocks(measured: bool, grad: Tile, x: Tile, plain: Tile, weighted: Tile, *moments: Tile) -> None:
    values = grad.to(ntl.float32)
    products = values * standardized(x.to(ntl.float32), *mean_and_factor(measured, x, *moments))
    plain = ntl.sum(values, 1, keep_dims=True)
    weighted = ntl.sum(products, 1, keep_dims=True, where=x.mask)


def _input_gradient(
    measured: bool, grad: Tile, x: Tile, out: Tile, weight: Tile, sums: Tile, share: Tile, *moments: Tile
) -> None:
    """`sums` has the two sums of each group, times the weight. `share` is one over the number of its elements."""
    mean, factor = mean_and_factor(measured, x, *moments)
    result = grad.to(ntl.float32)
    if weight is not None:
        result *= per_row(weight.source[x.offsets(1)].to(ntl.float32))
    if measured:
        offset, slope = [per_row(sums.source[at, x.offsets(0), x.offsets(1) // moments[2]] * share) for at in (0, 1)]
        result -= offset + slope * standardized(x.to(ntl.float32), mean, factor)
    out = result * per_row(factor)


@functools.lru_cache(maxsize=128)
def _kernels(channels: int, block: int, measured: bool, weighted: bool) -> tuple[Kernel, Kernel]:
    def kernel(name: str, application: checks.Application, blocks: tuple[int, ...], *tensors: Tensor | None) -> Kernel:
        def arrangement(*given: Tensor) -> tuple[Tensor, ...]:
            return *(tiled(x, channels, size) for x, size in zip(given, blocks, strict=False)), *given[len(blocks) :]

        moments = Tensor(2), Tensor(2), Tensor(0), Tensor(0, dtype=float32)
        declared = Tensor(shape=_SHAPE), Tensor(shape=_SHAPE), *tensors, *moments
        bound = functools.partial(application, measured)
        return make(arrangement, bound, declared, kernel_name=name, num_warps=4, num_stages=1)

    sums = [Tensor(shape=(*_SHAPE[:2], "blocks")) for _ in range(2)]
    others = Tensor(1) if weighted else None, Tensor(3) if measured else None, Tensor(0, dtype=float32)
    return (
        kernel("sum_gradients", _sum_blocks, (block, block, 1, 1), *sums),
        kernel("normalize_backward", _input_gradient, (block,) * 3, Tensor(shape=_SHAPE), *others),
    )


def _gradients(
    grad: SymTensor,
    input: SymTensor,
    weight: SymTensor | None,
    eps: Scalar,
    output_mask: Sequence[bool],
    groups: Size | None = None,
    running: tuple[Any, Any] | None = None,
) -> Gradients:
    """Without `groups`, each channel is normalized over the whole batch: by `running` if that is given."""
    checks.tensor("grad_output", grad, dtypes=(input.element,))
    checks.shape("grad_output", grad, input.shape)
    check_vectors(input, weight=weight)
    wanted, dtype = checks.output_mask(output_mask), float32 if weight is None else weight.element
    eps, measured, whole_batch = checks.number("eps", eps) * 1.0, running is None, groups is None
    out = allocate(input.shape, input.element, has_channels_last(input)) if wanted[0] else None
    if input.numel() == 0:
        return out, *(host.zeros(input.shape[1], dtype) if is_wanted else None for is_wanted in wanted[1:])

    batch, channels, length = shape = (*input.shape[:2], math.prod(input.shape[2:]))
    groups, is_flat = channels if groups is None else groups, whole_batch and length == 1

    def seen(tensor: SymTensor) -> SymTensor:
        return tensor.reshape(shape).transpose(0, 2) if is_flat else tensor.reshape(shape)

    x, given = seen(input), seen(grad)
    found = running or measure_moments(x, groups, whole_batch)
    moments = *(moment.expand(x.shape[0], groups) for moment in found), channels // groups, eps
    width, block = tile_for(x)
    sum_blocks, input_gradient = _kernels(width, block, measured, weight is not None)
    if measured or any(wanted[1:]):
        blocks = host.empty((2, *x.shape[:2], triton.cdiv(x.shape[2], block)), float32)
        sum_blocks(given, x, blocks[0], blocks[1], *moments)
        sums = ops.sum(blocks, (1, 3) if whole_batch else 3, keepdim=True)[..., 0]  # (2, samples, channels)
    if out is not None:
        optional = [] if weight is None else [weight]
        if measured:
            scaled = sums if weight is None else ops.mul(sums, weight)
            by_group = scaled if whole_batch else ops.sum(scaled.unflatten(2, (groups, channels // groups)), 3)
            optional.append(by_group.expand(2, x.shape[0], groups))
        count = length * (batch if whole_batch else channels // groups)
        input_gradient(given, x, seen(out), *optional, 1 / count, *moments)
    return out, *(ops.sum(sums[2 - at], 0).to(dtype) if wanted[at] else None for at in (1, 2))


@operator
def batch_norm_backward(
    grad_output: SymTensor,
    input: SymTensor,
    running_mean: SymTensor | None,
    running_var: SymTensor | None,
    weight: SymTensor | None = None,
    training: bool = False,
    eps: float = 1e-5,
    output_mask: Sequence[bool] = (True, True, True),
) -> Gradients:
    """The gradients of `batch_norm`'s input, weight and bias, or None where `output_mask` is False.

    The last two have the weight's dtype, or are float32. With `training` the running moments are not used.
    """
    checks.tensor("input", input, range(2, MAX_RANK + 1), checks.FLOATS)
    if training:
        return _gradients(grad_output, input, weight, eps, output_mask)
    host.require(running_mean is not None and running_var is not None, "pass running_mean and running_var, or training")
    check_vectors(input, running_mean=running_mean, running_var=running_var)
    return _gradients(grad_output, input, weight, eps, output_mask, running=(running_mean, running_var))


@operator
def group_norm_backward(
    grad_output: SymTensor,
    input: SymTensor,
    num_groups: int,
    weight: SymTensor | None = None,
    eps: float = 1e-5,
    output_mask: Sequence[bool] = (True, True, True),
) -> Gradients:
    """`batch_norm_backward` for `group_norm`, and with a group for each channel for `instance_norm`."""
    checks.tensor("input", input, range(2, MAX_RANK + 1), checks.FLOATS)
    check_groups(input, num_groups)
    return _gradients(grad_output, input, weight, eps, output_mask, num_groups)
