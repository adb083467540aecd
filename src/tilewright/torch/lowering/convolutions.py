"""Rules for ATen's one convolution of every rank, for transposed convolutions, and for their gradients."""

from __future__ import annotations

import functools
from typing import Any

from ... import ops
from ...ops.conv.transposed import convolve, convolve_transposed
from ...ops.core.windows import Sizes
from ...trace.calls import rule
from ...trace.tensor import SymTensor
from .declare import Results, graph_rule

Optional = SymTensor | None


@rule("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", autocast="lower")
def conv_transpose(
    input: SymTensor,
    weight: SymTensor,
    bias: Optional = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> SymTensor:
    return convolve_transposed(input, weight, bias, stride, padding, output_padding, int(groups), dilation)


@rule("convolution", autocast="lower")
def convolution(
    input: SymTensor,
    weight: SymTensor,
    bias: Optional,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> SymTensor:
    if transposed:
        return conv_transpose(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return convolve(input, weight, bias, stride, padding, dilation, groups)


graph_rule("_convolution")(lambda *args: convolution(*args[:9]))  # the rest are flags for cuDNN


@graph_rule("convolution_backward")
def convolution_backward(*args: Any) -> Results:
    *arguments, output_mask = args

    def gradient(at: int) -> Optional:
        return ops.convolution_backward(*arguments, [at == other and output_mask[at] for other in range(3)])[at]

    return Results(*(functools.partial(gradient, at) for at in range(3)))
