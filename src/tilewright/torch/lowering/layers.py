"""Rules for norms, attention, convolutions, pools and resizing.

PyTorch's built-in norms take `cudnn_enabled`, which changes no result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ... import ops
from ...trace.calls import rule
from ...trace.layouts import sizes_from
from ...trace.numbers import Scalar, Size
from ...trace.tensor import SymTensor
from .declare import library_rules

Optional = SymTensor | None

library_rules("scaled_dot_product_attention conv1d conv2d conv3d", autocast="lower")
library_rules("rms_norm avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")


@rule("layer_norm", autocast="float32 on GPUs")
def layer_norm(
    input: SymTensor,
    normalized_shape: Sequence[Size],
    weight: Optional = None,
    bias: Optional = None,
    eps: Scalar = 1e-5,
    cudnn_enable: bool = True,
) -> SymTensor:
    return ops.layer_norm(input, normalized_shape, weight, bias, eps)


@rule("group_norm", autocast="float32 on GPUs")
def group_norm(
    input: SymTensor,
    num_groups: Size,
    weight: Optional = None,
    bias: Optional = None,
    eps: Scalar = 1e-5,
    cudnn_enabled: bool = True,
) -> SymTensor:
    return ops.group_norm(input, num_groups, weight, bias, eps)


def _enter_channel_norm(name: str) -> None:
    @rule(name)
    def norm(
        input: SymTensor,
        weight: Optional,
        bias: Optional,
        running_mean: Optional,
        running_var: Optional,
        training: bool,
        momentum: Scalar,
        eps: Scalar,
        cudnn_enabled: bool,
    ) -> SymTensor:
        return getattr(ops, name)(input, running_mean, running_var, weight, bias, training, momentum, eps)


_enter_channel_norm("batch_norm")
_enter_channel_norm("instance_norm")


def _enter_max_pools(rank: int) -> None:
    def pool(with_indices: bool) -> Any:
        return lambda input, kernel_size, stride=(), padding=0, dilation=1, ceil_mode=False: getattr(
            ops, f"max_pool{rank}d"
        )(input, kernel_size, stride or None, padding, dilation, ceil_mode, with_indices)

    rule(f"max_pool{rank}d")(pool(False))
    rule(f"max_pool{rank}d_with_indices")(pool(True))

    @rule(f"adaptive_max_pool{rank}d")
    def adaptive(input: SymTensor, output_size: Any) -> tuple[SymTensor, SymTensor]:
        return getattr(ops, f"adaptive_max_pool{rank}d")(input, output_size, True)


for _rank in (1, 2, 3):
    _enter_max_pools(_rank)


@rule("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d")
def upsample_nearest(input: SymTensor, output_size: Any, scale_factors: Sequence[Scalar] | None) -> SymTensor:
    indices: list[Optional] = [None, None]
    for at, size in enumerate(input.shape[2:]):
        factor = None if scale_factors is None else scale_factors[at]
        count = sizes_from((output_size,))[at] if factor is None else math.floor(size * factor)
        # PyTorch finds the source in float32.
        sources = ops.mul(ops.arange(count, dtype="float32"), size / count if factor is None else 1 / factor)
        indices.append(ops.clamp(sources.to("int64"), None, size - 1)[(..., *[None] * (input.ndim - 3 - at))])
    return ops.index(input, indices)
