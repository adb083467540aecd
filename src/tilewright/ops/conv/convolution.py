"""Convolutions as implicit matrix products: a row for each pixel of the result, and a step for each filter tap."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import triton

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import Kernel, make
from ...errors import RefusedError
from ...trace import host, layouts
from ...trace.numbers import is_integer
from ..core import checks
from ..core.checks import Tile
from ..core.dimensions import block_size_for, on_cpu
from ..core.registry import operator, with_tma
from ..core.windows import Sizes, Window, batched, channels_to_end, has_channels_last, per_dimension, result_for
from ..pointwise.engine import contiguous, copy_into

_LEAST_SIDE = 16  # of a tile in `dot`


class _Tiles(NamedTuple):
    """Several `groups` in a tile are multiplied elementwise, with no `filters` or `depth`. Else `groups` is 0."""

    pixels: int
    groups: int
    filters: int
    depth: int
    warps: int = 4
    stages: int = 1
    schedule: str = "pointers"


def _tiled(tensor: Tensor, *sizes: int) -> Tensor:
    """A size of 0 takes one element, and leaves that axis out of the tile."""
    tiles = tensor.tile([size or 1 for size in sizes])
    tiles.dtype = tiles.dtype.squeeze([axis for axis, size in enumerate(sizes) if not size])
    return tiles


def _steps(tiles: Tensor) -> Tensor:
    """Makes one loop of the last two dimensions. A GPU would not overlap the loads of nested loops."""
    steps = tiles.flatten(2).tile((1, 1, -1)).squeeze(2)
    steps.dtype = steps.dtype.squeeze((0, 1))
    return steps


def _arrangement(
    x: Tensor, weight: Tensor, bias: Any, out: Tensor, windows: tuple[Window, ...], tiles: _Tiles
) -> tuple[Any, ...]:
    """x is (batch, *space, groups, channels), weight (groups, filters, taps, depth) and out (*pixels, groups, filters).

    The depth is the channels, after any of the last taps.
    """
    rank, (sizes, strides, dilations, *borders) = len(windows), [[w[i] for w in windows] for i in range(5)]
    x = x.pad([(0, 0), *zip(*borders, strict=True), (0, 0), (0, 0)])
    x = x.tile((1, *sizes, 1, -1), (1, *strides, 1, -1), (1, *dilations, 1, 1), floor_mode=True).ravel()
    x = x.squeeze((rank + 2, rank + 3, 2 * rank + 4)).flatten(0, rank + 1)
    looped = next(count for count in range(rank + 1) if math.prod(sizes[:count]) == weight.shape[2])
    x = x.flatten(2 + looped).flatten(2, 2 + looped).permute((1, 0, 2, 3))

    out = _tiled(out.flatten(0, -2), tiles.pixels, tiles.groups, tiles.filters).permute((1, 0, 2))
    x = _tiled(x, tiles.groups, tiles.pixels, 0, tiles.depth)
    weight = _tiled(weight, tiles.groups, tiles.filters, 0, tiles.depth)
    if tiles.groups:
        x.dtype = x.dtype.permute((1, 0))
    _, rows, columns = out.shape
    if bias is not None:
        bias = _tiled(bias, tiles.groups, tiles.filters).unsqueeze(1).expand((-1, rows, -1))
    x, weight = _steps(x).unsqueeze(2).expand((-1, -1, columns)), _steps(weight).unsqueeze(1).expand((-1, rows, -1))
    return x, weight, bias, out, bool(tiles.groups)


def _application(x: Tile, weight: Tile, bias: Tile, out: Tile, elementwise: bool) -> None:
    total = ntl.zeros((x.dtype.shape[0], weight.dtype.shape[0]), ntl.float32)
    for step in range(x.shape[0]):
        if elementwise:
            total += x[step].to(ntl.float32) * weight[step].to(ntl.float32)[None, :]
        else:
            total = ntl.dot(x[step], weight[step].T, total, input_precision="ieee")
    if bias is not None:
        total += bias.to(ntl.float32)[None, :]
    out = total


@functools.cache
def _kernel(windows: tuple[Window, ...], filter: tuple[int, ...], biased: bool, out_rank: int, tiles: _Tiles) -> Kernel:
    channels, taps, depth = filter
    tensors = (
        Tensor(shape=(None, *[None] * len(windows), "groups", channels)),
        Tensor(shape=("groups", "filters", taps, depth)),
        Tensor(shape=("groups", "filters")) if biased else None,
        Tensor(shape=(*[None] * (out_rank - 2), "groups", "filters")),
    )
    return make(
        functools.partial(_arrangement, windows=windows, tiles=tiles),
        _application,
        tensors,
        kernel_name="convolution",
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        schedule=tiles.schedule,
    )


def _matrix_tiles(pixels: Any, groups: Any, filters: Any, taps: int, depth: int, itemsize: int, plain: bool) -> _Tiles:
    """It is `plain` if the input is a matrix as it stands."""
    widest = block_size_for(filters, 128, _LEAST_SIDE)
    if on_cpu():
        return _Tiles(64, 0, min(widest, 64), block_size_for(depth, 64, _LEAST_SIDE))
    step, narrow = block_size_for(depth, 64 if itemsize == 2 else 16, _LEAST_SIDE), min(widest, 64)
    deepest, hopper = 4 if host.target().backend == "cuda" else 2, with_tma(host.target()) and itemsize == 2

    def tiles(rows: int, columns: int, stages: int, step: int = step) -> _Tiles:
        stages = min(taps * triton.cdiv(depth, step), stages, deepest)
        return _Tiles(rows, 0, columns, step, 8 if rows * columns > 8192 else 4, stages)

    def fills(rows: int, times: float) -> Any:
        return triton.cdiv(pixels, rows) * triton.cdiv(filters, widest) * groups >= times * host.multiprocessors()

    if hopper and plain and widest == 128 and depth <= 256 and fills(128, 2):
        best = _Tiles(128, 0, 128, step, 8, 4, "persistent")  # few steps, so one tile's store must overlap the next
    elif (widest < 128 or taps == 1) and fills(128, 1):
        best = tiles(128, widest, 3)
    elif fills(64, 1):
        best = tiles(64, widest, 3 if fills(64, 2) else 4)
    elif hopper and depth >= 128 and fills(64, 0.7):
        best = tiles(64, widest, 4, 128)
    else:
        best = tiles(64, narrow, 4)
    others = tiles(128, widest, 3), tiles(64, widest, 3), tiles(128, narrow, 3), tiles(64, narrow, 4)
    return host.choose("tiles", list(dict.fromkeys((best, *others))))


def _windows(sizes: Any, stride: Sizes, padding: Sizes | str, dilation: Sizes) -> tuple[Window, ...]:
    rank = len(sizes)
    sizes, strides, gaps = (
        tuple(map(int, sizes)),
        per_dimension("stride", stride, rank),
        per_dimension("dilation", dilation, rank),
    )
    if isinstance(padding, str):
        host.require(padding in ("same", "valid"), f"padding must be ints, 'same' or 'valid', not {padding!r}")
        host.require(padding == "valid" or set(strides) == {1}, "padding='same' needs a stride of 1")
        both = [gap * (size - 1) * (padding == "same") for size, gap in zip(sizes, gaps, strict=True)]
    else:
        both = [2 * border for border in per_dimension("padding", padding, rank, 0)]
    return tuple(Window(*w, b // 2, b - b // 2) for *w, b in zip(sizes, strides, gaps, both, strict=True))  # type: ignore[call-arg]


def _pixels_merged(x: Any) -> Any:
    """As (pixels, groups, channels), if that is a view."""
    shape = (math.prod(x.shape[:-2]), *x.shape[-2:])
    return x if layouts.view_strides(x.shape, x.stride(), shape) is None else x.view(shape)


def _convolve(
    rank: int, input: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: Any, out: Any
) -> Any:
    x = batched(input, rank)
    checks.tensor("weight", weight, rank + 2, (x.element,))
    if not is_integer(groups) or groups < 1 or weight.shape[0] % groups or weight.shape[1] * groups != x.shape[1]:
        raise RefusedError(f"a weight of {weight.shape} in {groups} groups does not suit an input of {input.shape}")
    host.require(weight.numel() > 0, "weight must not be empty")
    filters, channels = weight.shape[0] // groups, int(weight.shape[1])
    if bias is not None:
        checks.tensor("bias", bias, 1, (x.element,))
        checks.shape("bias", bias, weight.shape[:1])
    windows = _windows(weight.shape[2:], stride, padding, dilation)
    shape = x.shape[0], weight.shape[0], *(w.count(n) for w, n in zip(windows, x.shape[2:], strict=True))
    last = has_channels_last(x)
    out = result_for(input, out, shape, last, (weight, bias))
    if x.shape[0] == 0:
        return out

    elementwise = channels <= 4 and channels * filters <= 8
    # Few channels would leave most of a tile empty, so they are joined by the last taps.
    depth, looped = channels, [window.size for window in windows]
    while looped and depth < _LEAST_SIDE and not elementwise:
        depth *= looped.pop()
    taps, plain = math.prod(looped), all(window == (1, 1, 1, 0, 0) for window in windows)
    x, result = channels_to_end(x), channels_to_end(batched(out, rank))
    # Storing a product's tile across the channels is slower than a second pass that transposes.
    y = staged = result if last or elementwise or filters < _LEAST_SIDE else host.empty(result.shape, x.element)
    weight = channels_to_end(weight).unflatten(0, (groups, filters))
    if elementwise:
        width = block_size_for(groups, 64) if last else 1
        tiles = _Tiles((2048 if last else 512) // width, width, 0, 0)
        weight = (
            contiguous(weight.permute(*range(1, weight.ndim), 0)).permute(-1, *range(weight.ndim - 1))
            if last
            else weight
        )
    else:
        tiles = _matrix_tiles(math.prod(y.shape[:-1]), groups, filters, taps, depth, x.itemsize, plain)
        # Each element is read for many taps and filters, which repays a copy that makes those reads contiguous.
        weight, x = contiguous(weight), x if last or channels < _LEAST_SIDE else contiguous(x)
    x, y = x.unflatten(-1, (groups, channels)), _pixels_merged(y.unflatten(-1, (groups, filters)))
    if plain:
        x = _pixels_merged(x)
    kernel = _kernel(windows[: x.ndim - 3], (channels, taps, depth), bias is not None, y.ndim, tiles)
    weight = weight.reshape(groups, filters, taps, depth)
    kernel(x, weight, *([] if bias is None else [bias.unflatten(0, (groups, filters))]), y)
    if staged is not result:
        copy_into(result, staged)
    return out


@operator
def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    out: Any = None,
) -> Any:
    """Correlates ([batch,] channels, length) with each filter, summing in float32 and never TF32.

    `padding` may be "same" or "valid". Channels that are last in the input's memory are last in the result's.
    """
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups, out)


@operator
def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    out: Any = None,
) -> Any:
    """Correlates ([batch,] channels, height, width) with each filter, summing in float32 and never TF32.

    `padding` may be "same" or "valid". Channels that are last in the input's memory are last in the result's.
    """
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups, out)


@operator
def conv3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    out: Any = None,
) -> Any:
    """Correlates ([batch,] channels, depth, height, width) with each filter, summing in float32 and never TF32.

    `padding` may be "same" or "valid". Channels that are last in the input's memory are last in the result's.
    """
    return _convolve(3, input, weight, bias, stride, padding, dilation, groups, out)
