"""conv1d, conv2d and conv3d, as implicit matrix products. `tiles.py` chooses their tile sizes.

The product has a row for each pixel of the result and a column for each filter. Its K runs over the filter's taps and
the input's channels. Depthwise convolutions have too few channels for `dot`, and are multiplied elementwise. On Hopper,
the kernel of `matmul/hopper/` takes the convolutions that it can.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import Kernel, make
from ...errors import RefusedError
from ...trace import host, layouts
from ...trace.numbers import Size, is_integer
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import Tile
from ..core.registry import Serves, anywhere, operator_with, pick_implementation
from ..core.tiles import MIN_DOT_SIZE
from ..core.windows import Sizes, Window, batched, channels_to_end, has_channels_last, per_dimension, result_for
from ..matmul.dispatch import NARROW, may_use_wgmma, with_wgmma
from ..matmul.product import ACTIVATIONS, Product
from ..pointwise.engine import contiguous, copy_into
from .tiles import Tiling, dot_options, dot_tiling, elementwise_tiling

IMPLEMENTATIONS: dict[str, Serves] = {"wgmma": with_wgmma, "generic": anywhere}


def _tiled(tensor: Tensor, *sizes: int) -> Tensor:
    """Cuts a tensor into tiles. A size of 0 takes one element, and leaves that axis out of the tile."""
    tiles = tensor.tile([size or 1 for size in sizes])
    tiles.dtype = tiles.dtype.squeeze([axis for axis, size in enumerate(sizes) if not size])
    return tiles


def _one_loop(tiles: Tensor) -> Tensor:
    """Makes one loop of the last two dimensions. A GPU would not overlap the loads of nested loops."""
    steps = tiles.flatten(2).tile((1, 1, -1)).squeeze(2)
    steps.dtype = steps.dtype.squeeze((0, 1))
    return steps


def _arrangement(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    windows: tuple[Window, ...],
    tiling: Tiling,
    activation: str | None,
) -> tuple[Tensor | str | bool | None, ...]:
    """Gives each program a tile of pixels and filters, and a loop over the taps and the depth.

    x is (batch, *space, groups, channels), weight is (groups, filters, taps, depth) and out is (*pixels, groups,
    filters). The depth is the channels, times those of the last taps that `_convolve` has joined to them.
    """
    (block_m, block_n, block_k, _, _), block_groups, _ = tiling
    rank, (sizes, strides, dilations, *borders) = len(windows), [[w[i] for w in windows] for i in range(5)]
    x = x.pad([(0, 0), *zip(*borders, strict=True), (0, 0), (0, 0)])
    x = x.tile((1, *sizes, 1, -1), (1, *strides, 1, -1), (1, *dilations, 1, 1), floor_mode=True).ravel()
    x = x.squeeze((rank + 2, rank + 3, 2 * rank + 4)).flatten(0, rank + 1)
    looped = next(count for count in range(rank + 1) if math.prod(sizes[:count]) == weight.shape[2])
    x = x.flatten(2 + looped).flatten(2, 2 + looped).permute((1, 0, 2, 3))

    def like_results(tensor: Tensor) -> Tensor:
        return _tiled(tensor.flatten(0, -2), block_m, block_groups, block_n).permute((1, 0, 2))

    out, residual = like_results(out), None if residual is None else like_results(residual)
    x = _tiled(x, block_groups, block_m, 0, block_k)
    weight = _tiled(weight, block_groups, block_n, 0, block_k)
    if block_groups:
        x.dtype = x.dtype.permute((1, 0))
    _, rows, columns = out.shape
    if bias is not None:
        bias = _tiled(bias, block_groups, block_n).unsqueeze(1).expand((-1, rows, -1))
    x, weight = (
        _one_loop(x).unsqueeze(2).expand((-1, -1, columns)),
        _one_loop(weight).unsqueeze(1).expand((-1, rows, -1)),
    )
    return x, weight, bias, residual, out, bool(block_groups), activation


def _application(
    x: Tile, weight: Tile, bias: Tile, residual: Tile, out: Tile, elementwise: bool, activation: str | None
) -> None:
    total = ntl.zeros((x.dtype.shape[0], weight.dtype.shape[0]), ntl.float32)
    for step in range(x.shape[0]):
        if elementwise:
            total += x[step].to(ntl.float32) * weight[step].to(ntl.float32)[None, :]
        else:
            total = ntl.dot(x[step], weight[step].T, total, input_precision="ieee")
    if bias is not None:
        total += bias.to(ntl.float32)[None, :]
    if residual is not None:
        total += residual.to(ntl.float32)
    if activation is not None:
        total = ACTIVATIONS[activation](total)
    out = total


@functools.lru_cache(maxsize=512)
def _kernel(
    windows: tuple[Window, ...],
    channels: int,
    taps: int,
    depth: int,
    biased: bool,
    residual_rank: int | None,
    out_rank: int,
    tiling: Tiling,
    activation: str | None,
) -> Kernel:
    tensors = (
        Tensor(shape=(None, *[None] * len(windows), "groups", channels)),
        Tensor(shape=("groups", "filters", taps, depth)),
        Tensor(shape=("groups", "filters")) if biased else None,
        *(
            Tensor(shape=(*[None] * (rank - 2), "groups", "filters")) if rank else None
            for rank in (residual_rank, out_rank)
        ),
    )
    return make(
        functools.partial(_arrangement, windows=windows, tiling=tiling, activation=activation),
        _application,
        tensors,
        kernel_name="convolution",
        num_warps=tiling.config.num_warps,
        num_stages=tiling.config.num_stages,
        schedule=tiling.schedule,
    )


def filter_windows(sizes: Sequence[Size], stride: Sizes, padding: Sizes | str, dilation: Sizes) -> tuple[Window, ...]:
    """Checks the arguments that place a filter of these sizes, and returns its window along each dimension."""
    rank = len(sizes)
    taps = tuple(map(int, sizes))
    strides, dilations = per_dimension("stride", stride, rank), per_dimension("dilation", dilation, rank)
    if isinstance(padding, str):
        host.require(padding in ("same", "valid"), f"padding must be ints, 'same' or 'valid', not {padding!r}")
        host.require(padding == "valid" or set(strides) == {1}, "padding='same' needs a stride of 1")
        paddings = [gap * (size - 1) * (padding == "same") for size, gap in zip(taps, dilations, strict=True)]
    else:
        paddings = [2 * border for border in per_dimension("padding", padding, rank, 0)]
    before, after = [total // 2 for total in paddings], [total - total // 2 for total in paddings]
    return tuple(map(Window, taps, strides, dilations, before, after))


def _pixels_merged(x: SymTensor) -> SymTensor:
    """Returns `x` as (pixels, groups, channels) if that is a view, and otherwise as it is."""
    shape = (math.prod(x.shape[:-2]), *x.shape[-2:])
    return x if layouts.view_strides(x.shape, x.stride(), shape) is None else x.view(shape)


def _launched_wgmma(
    x: SymTensor,
    weight: SymTensor,
    bias: SymTensor | None,
    residual: SymTensor | None,
    y: SymTensor,
    windows: Sequence[Window],
    activation: str | None,
) -> bool:
    """Launches Hopper's kernel if it can and may take the convolution, whose tensors have their groups split off."""
    if not may_use_wgmma() or weight.shape[0] != 1 or any(t is not None and t.ndim > 3 for t in (y, residual)):
        return False
    from ..matmul import hopper  # the generic kernel has no need of Gluon

    bias, residual = None if bias is None else bias[0], None if residual is None else residual[:, 0]
    product = Product(x, weight[0].flatten(1), y[:, 0], bias=bias, residual=residual, activation=activation)
    job = hopper.accept_convolution(x[..., 0, :], product, windows)
    if job is None:
        return False
    filters, taps, pointwise = weight.shape[1], math.prod(window.size for window in windows), job.gathered is None
    best = "generic" if pointwise and filters <= NARROW else "wgmma"
    if pick_implementation(IMPLEMENTATIONS, best, *IMPLEMENTATIONS) != "wgmma":
        return False
    return hopper.multiply(job, dot_options(filters, taps, int(weight.shape[-1]), x.itemsize, pointwise))


def _convolve(
    rank: int,
    input: SymTensor,
    weight: SymTensor,
    bias: SymTensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: Size,
    out: SymTensor | None,
    residual: SymTensor | None = None,
    activation: str | None = None,
    force_channels_last: bool = False,
) -> SymTensor:
    x = batched(input, rank)
    checks.tensor("weight", weight, rank + 2, (x.element,))
    if not is_integer(groups) or groups < 1 or weight.shape[0] % groups or weight.shape[1] * groups != x.shape[1]:
        raise RefusedError(f"a weight of {weight.shape} in {groups} groups does not suit an input of {input.shape}")
    host.require(weight.numel() > 0, "weight must not be empty")
    filters, channels = weight.shape[0] // groups, int(weight.shape[1])
    if bias is not None:
        checks.tensor("bias", bias, 1, (x.element,))
        checks.shape("bias", bias, weight.shape[:1])
    windows = filter_windows(weight.shape[2:], stride, padding, dilation)
    shape = x.shape[0], weight.shape[0], *(w.count(n) for w, n in zip(windows, x.shape[2:], strict=True))
    channels_last = has_channels_last(x)
    if residual is not None:
        checks.tensor("residual", residual, dtypes=(x.element,))
        checks.shape("residual", residual, shape)
    out = result_for(input, out, shape, channels_last or force_channels_last, (weight, bias))
    if x.shape[0] == 0:
        return out

    elementwise = channels <= 4 and channels * filters <= 8
    # Few channels would leave most of a tile empty, so they are joined by the last taps.
    depth, looped = channels, [window.size for window in windows]
    while looped and depth < MIN_DOT_SIZE and not elementwise:
        depth *= looped.pop()
    taps, pointwise = math.prod(looped), all(window == (1, 1, 1, 0, 0) for window in windows)
    x, result = channels_to_end(x), channels_to_end(batched(out, rank))
    # Storing a product's tile across the channels is slower than a second pass that transposes.
    direct = channels_last or force_channels_last or elementwise or filters < MIN_DOT_SIZE
    y = staged = result if direct else host.empty(result.shape, x.element)
    weight = channels_to_end(weight).unflatten(0, (groups, filters))
    if not elementwise:
        # Each element is read for many taps and filters, which repays a copy that makes those reads contiguous.
        weight, x = contiguous(weight), x if channels_last or channels < MIN_DOT_SIZE else contiguous(x)
    elif channels_last:  # a tile then spans groups, so the weights of neighbouring groups are made neighbours too
        weight = contiguous(weight.permute(*range(1, weight.ndim), 0)).permute(-1, *range(weight.ndim - 1))
    x, y = x.unflatten(-1, (groups, channels)), _pixels_merged(y.unflatten(-1, (groups, filters)))
    bias = None if bias is None else bias.unflatten(0, (groups, filters))
    if residual is not None:
        residual = _pixels_merged(channels_to_end(residual).unflatten(-1, (groups, filters)))
    if channels < MIN_DOT_SIZE or not _launched_wgmma(x, weight, bias, residual, y, windows, activation):
        pick_implementation(IMPLEMENTATIONS, "generic")
        if elementwise:
            tiling = elementwise_tiling(groups, channels_last)
        else:
            tiling = dot_tiling(math.prod(y.shape[:-2]), groups, filters, taps, depth, x.itemsize, pointwise)
        x = _pixels_merged(x) if pointwise else x
        ranks = None if residual is None else residual.ndim, y.ndim
        kernel = _kernel(windows[: x.ndim - 3], channels, taps, depth, bias is not None, *ranks, tiling, activation)
        weight = weight.reshape(groups, filters, taps, depth)
        kernel(x, weight, *(addend for addend in (bias, residual) if addend is not None), y)
    if staged is not result:
        copy_into(result, staged)
    return out


@operator_with(IMPLEMENTATIONS)
def conv1d(
    input: SymTensor,
    weight: SymTensor,
    bias: SymTensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    out: SymTensor | None = None,
) -> SymTensor:
    """Correlates ([batch,] channels, length) with each filter, summing in float32 and never TF32.

    `padding` may be "same" or "valid". Channels that are last in the input's memory are last in the result's.
    """
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups, out)


@operator_with(IMPLEMENTATIONS)
def conv2d(
    input: SymTensor,
    weight: SymTensor,
    bias: SymTensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    out: SymTensor | None = None,
) -> SymTensor:
    """Correlates ([batch,] channels, height, width) with each filter, summing in float32 and never TF32.

    `padding` may be "same" or "valid". Channels that are last in the input's memory are last in the result's.
    """
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups, out)


@operator_with(IMPLEMENTATIONS)
def conv3d(
    input: SymTensor,
    weight: SymTensor,
    bias: SymTensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    out: SymTensor | None = None,
) -> SymTensor:
    """Correlates ([batch,] channels, depth, height, width) with each filter, summing in float32 and never TF32.

    `padding` may be "same" or "valid". Channels that are last in the input's memory are last in the result's.
    """
    return _convolve(3, input, weight, bias, stride, padding, dilation, groups, out)


@operator_with(IMPLEMENTATIONS)
def fused_convolution(
    input: SymTensor,
    weight: SymTensor,
    bias: SymTensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    *,
    residual: SymTensor | None = None,
    activation: str | None = None,
) -> SymTensor:
    """`activation(convolution + bias + residual)` for a batch, rounded once. The result's channels are always last.

    Models' graphs are fused into it. It is not public.
    """
    checks.tensor("input", input, (3, 4, 5), checks.FLOATS)
    if activation is not None and activation not in ACTIVATIONS:
        raise RefusedError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    arguments = input, weight, bias, stride, padding, dilation, groups
    return _convolve(input.ndim - 2, *arguments, None, residual, activation, force_channels_last=True)
