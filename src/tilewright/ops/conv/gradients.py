"""The gradients of convolutions and pools, of any rank."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from ... import language as ntl
from ... import ops
from ...errors import RefusedError
from ...plan.dtypes import float32, int64
from ...trace.numbers import Size, is_integer
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import Tile
from ..core.registry import operator
from ..core.windows import Sizes, Window, allocate, channels_to_end, has_channels_last, per_dimension
from ..indexing.engine import generate
from ..pointwise.engine import copy_into
from .pooling import Windows, checked_divisor, count_taps, fixed_windows, product, window_span
from .transposed import convolve, convolve_transposed


def _weight_gradient(
    image: SymTensor, pixels: SymTensor, shape: Sequence[Size], windows: Sequence[Window], groups: Size
) -> Any:
    """Multiplies each of `pixels` by its window of `image`, and sums them. The windows are copied out side by side."""
    count = pixels.shape[0] * math.prod(pixels.shape[2:])
    if any(borders := [window.before for window in windows[::-1] for _ in range(2)]):
        image = ops.pad(image, borders)
    steps = list(zip(windows, image.stride()[2:], strict=True))
    taps = image._with(
        (image.shape[1], *shape[2:], image.shape[0], *pixels.shape[2:]),
        (image.stride(1), *(w.dilation * s for w, s in steps), image.stride(0), *(w.stride * s for w, s in steps)),
    )
    left = pixels.transpose(0, 1).reshape(groups, shape[0] // groups, count)
    right = ops.copy(taps).view(groups, math.prod(shape[1:]), count)
    return ops.bmm(left, right.mT).view(shape)


@operator
def convolution_backward(
    grad_output: SymTensor,
    input: SymTensor,
    weight: SymTensor,
    bias_sizes: Sequence[int] | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    transposed: bool = False,
    output_padding: Sizes = 0,
    groups: int = 1,
    output_mask: Sequence[bool] = (True, True, True),
) -> tuple[SymTensor | None, ...]:
    """The gradients of the input, weight and bias of a batch's convolution, or None where `output_mask` is False.

    The weight's takes a temporary with a copy of each window of the input. `bias_sizes` is not used.
    """
    checks.tensor("input", input, (3, 4, 5), checks.FLOATS)
    for name, tensor in {"grad_output": grad_output, "weight": weight}.items():
        checks.tensor(name, tensor, input.ndim, (input.element,))
    wanted, rank = checks.output_mask(output_mask), input.ndim - 2
    strides, gaps = per_dimension("stride", stride, rank), per_dimension("dilation", dilation, rank)
    borders = per_dimension("padding", padding, rank, 0)
    windows = list(map(Window, map(int, weight.shape[2:]), strides, gaps, borders, borders))
    image, pixels = (grad_output, input) if transposed else (input, grad_output)
    if not is_integer(groups) or groups < 1 or weight.shape[0] % groups or weight.shape[1] * groups != image.shape[1]:
        raise RefusedError(f"a weight of {weight.shape} in {groups} groups does not suit an input of {input.shape}")
    if transposed:
        extras = per_dimension("output_padding", output_padding, rank, 0)
        lengths = [
            (n - 1) * w.stride + w.dilation * (w.size - 1) + 1 - 2 * w.before + extra
            for n, w, extra in zip(input.shape[2:], windows, extras, strict=True)
        ]
        checks.shape("input", input, (input.shape[0], weight.shape[0], *input.shape[2:]))
    else:
        lengths = [window.count(n) for window, n in zip(windows, input.shape[2:], strict=True)]
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    checks.shape("grad_output", grad_output, (input.shape[0], channels, *lengths))

    def for_input() -> Any:
        if transposed:
            whole = convolve(grad_output, weight, None, strides, borders, gaps, groups)
        else:  # the greatest output_padding, so that the sizes need not be specialized
            most = [step - 1 for step in strides]
            whole = convolve_transposed(grad_output, weight, None, strides, borders, most, int(groups), gaps)
        return whole[tuple(map(slice, input.shape))]

    return (
        for_input() if wanted[0] else None,
        _weight_gradient(image, pixels, weight.shape, windows, groups) if wanted[1] else None,
        ops.sum(grad_output, [0, *range(2, input.ndim)]) if wanted[2] else None,
    )


def _batched_gradient(grad: SymTensor, input_size: Sequence[Size]) -> SymTensor:
    """Checks the first two arguments of a pool's gradient, and returns `grad` with a batch."""
    is_listed = isinstance(input_size, tuple | list) and 1 <= len(input_size) <= 3
    if not is_listed or not all(is_integer(size) and size > 0 for size in input_size):
        raise RefusedError(f"input_size must be the input's last 1, 2 or 3 sizes, not {input_size!r}")
    checks.tensor("grad_output", grad, (len(input_size) + 1, len(input_size) + 2), checks.FLOATS)
    return grad if grad.ndim == len(input_size) + 2 else grad[None]


@operator
def max_pool_backward(grad_output: SymTensor, input_size: Sequence[int], indices: SymTensor) -> SymTensor:
    """The gradient of any max pool, adaptive or not, given the input's pooled sizes and the indices that it returned.

    Where windows overlap, their gradients are summed in float32 and in any order.
    """
    given = _batched_gradient(grad_output, input_size)
    checks.tensor("indices", indices, dtypes=(int64,))
    checks.shape("indices", indices, grad_output.shape)
    last = has_channels_last(given)
    sums = copy_into(allocate((*given.shape[:2], *input_size), float32, last), 0)
    tensors = [tensor.flatten(2) for tensor in (sums, indices.expand(given.shape), given.to(float32))]
    target, places, values = (tensor.mT if last else tensor for tensor in tensors)
    ops.scatter_add(target, 1 if last else 2, places, values, out=target)
    return sums.to(grad_output.element)[(0,) * (given.ndim - grad_output.ndim)]


def _first_and_most(place: Tile, length: Tile, count: Tile, window: Window | None) -> Tile:
    """Returns the first window that may hold each element, and the greatest number that hold one."""
    if window is None:
        most = ntl.minimum(ntl.cdiv(count, length) + 1, count)
        return (place.to(ntl.int64) * count // length).to(place.dtype), most
    most = (window.size + window.stride - 1) // window.stride
    return (place + window.before) // window.stride - (most - 1), most


def _shared_out(
    windows: Windows, first_dim: int, padded: bool, divisor: int | None, position: Tile, grad: Tile, out: Tile
) -> Tile:
    """Returns each element's share of the gradients of the windows that hold it. Only the shape of `out` is used."""
    dims = tuple(enumerate(windows, first_dim))
    starts = [_first_and_most(position[d], out.source.shape[d], grad.source.shape[d], window) for d, window in dims]

    def share(step: Tile) -> Tile:
        places: Tile = ()
        rest, holds, taps = step, True, 1.0
        for dim, window in dims:
            first, most = starts[dim - first_dim]
            place, length, count = first + rest % most, out.source.shape[dim], grad.source.shape[dim]
            span, at = window_span(place, length, count, window), position[dim]
            holds = holds & (place >= 0) & (place < count) & (span[0] <= at) & (at < span[0] + span[1])
            taps = taps * count_taps(span, length, window.before if window and padded else 0)
            places, rest = (*places, place), rest // most
        given = grad.source[(*position[:first_dim], *places, *position[first_dim + len(windows) :])]
        return ntl.where(holds, given.to(ntl.float32) / (divisor or taps), 0)

    total = ntl.zeros((position[0].shape[0], position[-1].shape[1]), ntl.float32)
    for step in range(product([most for _, most in starts])):
        total += share(step)
    return total


def _mean_pool_gradient(
    grad: SymTensor, input_size: Sequence[Size], windows: Windows, padded: bool, divisor: int | None
) -> SymTensor:
    given = _batched_gradient(grad, input_size)
    last = has_channels_last(given)
    out = allocate((*given.shape[:2], *input_size), grad.element, last)
    source, target = (channels_to_end(tensor) if last else tensor for tensor in (given, out))
    function = functools.partial(_shared_out, windows, 1 if last else 2, padded, divisor)
    generate("avg_pool_backward", function, target, source, target)
    return out[(0,) * (given.ndim - grad.ndim)]


@operator
def avg_pool_backward(
    grad_output: SymTensor,
    input_size: Sequence[int],
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> SymTensor:
    """The gradient of `avg_pool1d`, `2d` or `3d`, given the input's last 1, 2 or 3 sizes."""
    _batched_gradient(grad_output, input_size)
    windows, counts = fixed_windows(input_size, kernel_size, stride, padding, 1, ceil_mode)
    checks.shape("grad_output", grad_output, (*grad_output.shape[: -len(counts)], *counts))
    return _mean_pool_gradient(
        grad_output, input_size, windows, bool(count_include_pad), checked_divisor(divisor_override)
    )


@operator
def adaptive_avg_pool_backward(grad_output: SymTensor, input_size: Sequence[int]) -> SymTensor:
    """The gradient of `adaptive_avg_pool1d`, `2d` or `3d`, given the input's last 1, 2 or 3 sizes."""
    rank = _batched_gradient(grad_output, input_size).ndim - 2
    return _mean_pool_gradient(grad_output, input_size, (None,) * rank, False, None)
