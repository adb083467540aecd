"""The gradients of convolutions, pools and the norms over channels."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from ... import ops
from ...plan.dtypes import float32
from ...trace.layouts import Shape
from ...trace.numbers import Scalar, Size
from ...trace.tensor import SymTensor
from ..conv.convolution import filter_windows
from ..core.windows import Sizes, batched, per_dimension
from .table import Gradients, rule

Optional = SymTensor | None
_LAYER = ("input", "weight", "bias")
_RUNNING = ("running_mean", "running_var")


def _mask(needs: Collection[str]) -> list[bool]:
    return [name in needs for name in _LAYER]


def _by_name(gradients: tuple[Optional, ...]) -> Gradients:
    return dict(zip(_LAYER, gradients, strict=True))


@rule("conv1d conv2d conv3d")
def _convolution(
    grad: SymTensor,
    input: SymTensor,
    weight: SymTensor,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    needs: Collection[str],
) -> Gradients:
    windows = filter_windows(weight.shape[2:], stride, padding, dilation)
    image, given = (batched(tensor, len(windows)) for tensor in (input, grad))
    inside, borders = tuple(map(slice, image.shape)), [window.before for window in windows]
    if any(extra := [width for window in windows[::-1] for width in (0, window.after - window.before)]):
        image = ops.pad(image, extra)  # "same" pads an even filter more on one side
    geometry = stride, borders, dilation, False, 0, groups
    found = _by_name(ops.convolution_backward(given, image, weight, None, *geometry, _mask(needs)))
    return found | {"input": lambda: found["input"][inside].view(input.shape)}


def _enter_max_pool(name: str, rank: int) -> None:
    def forward(input: SymTensor, return_indices: bool, **options: Any) -> tuple[Any, SymTensor]:
        values, indices = getattr(ops, name)(input, return_indices=True, **options)
        return (values, indices) if return_indices else values, indices

    @rule(name, forward=forward)
    def backward(grad: Any, input_shape: Shape, return_indices: bool, saved: SymTensor) -> Gradients:
        return {"input": ops.max_pool_backward(grad[0] if return_indices else grad, input_shape[-rank:], saved)}


def _enter_pools(rank: int) -> None:
    _enter_max_pool(f"max_pool{rank}d", rank)
    _enter_max_pool(f"adaptive_max_pool{rank}d", rank)

    @rule(f"avg_pool{rank}d")
    def avg_pool(
        grad: SymTensor,
        input_shape: Shape,
        kernel_size: Sizes,
        stride: Sizes | None,
        padding: Sizes,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor_override: int | None,
    ) -> Gradients:
        options = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
        return {"input": ops.avg_pool_backward(grad, input_shape[-rank:], *options)}

    @rule(f"adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(grad: SymTensor, input_shape: Shape) -> Gradients:
        return {"input": ops.adaptive_avg_pool_backward(grad, input_shape[-rank:])}

    @rule(f"lp_pool{rank}d")
    def lp_pool(
        grad: SymTensor,
        input: SymTensor,
        norm_type: Scalar,
        kernel_size: Sizes,
        stride: Sizes | None,
        ceil_mode: bool,
        result: SymTensor,
    ) -> Gradients:
        """As in PyTorch, a window whose result is 0 gives no gradient."""
        slopes = ops.where(ops.eq(result, 0), 0, ops.mul(ops.pow(result.to(float32), 1 - norm_type), grad))
        slopes = ops.mul(slopes, math.prod(per_dimension("kernel_size", kernel_size, rank)))
        shares = ops.avg_pool_backward(slopes, input.shape[-rank:], kernel_size, stride, 0, ceil_mode)
        return {"input": ops.mul(ops.pow(input.to(float32), norm_type - 1), shares)}


for _rank in (1, 2, 3):
    _enter_pools(_rank)


@rule("batch_norm", statistics=_RUNNING)
def _batch_norm(
    grad: SymTensor,
    input: SymTensor,
    running_mean: Optional,
    running_var: Optional,
    weight: Optional,
    training: bool,
    eps: Scalar,
    needs: Collection[str],
) -> Gradients:
    return _by_name(
        ops.batch_norm_backward(grad, input, running_mean, running_var, weight, training, eps, _mask(needs))
    )


@rule("instance_norm", statistics=_RUNNING)
def _instance_norm(
    grad: SymTensor,
    input: SymTensor,
    running_mean: Optional,
    running_var: Optional,
    weight: Optional,
    use_input_stats: bool,
    eps: Scalar,
    needs: Collection[str],
) -> Gradients:
    if use_input_stats and input.shape[1] > 0:
        return _group_norm(grad, input, input.shape[1], weight, eps, needs)
    return _batch_norm(grad, input, running_mean, running_var, weight, use_input_stats, eps, needs)


@rule("group_norm")
def _group_norm(
    grad: SymTensor, input: SymTensor, num_groups: Size, weight: Optional, eps: Scalar, needs: Collection[str]
) -> Gradients:
    return _by_name(ops.group_norm_backward(grad, input, num_groups, weight, eps, _mask(needs)))
