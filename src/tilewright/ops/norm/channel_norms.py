"""Batch, instance and group norm, of a tensor that is seen as (batch, channels, length).

They take three launches: the moments of each block of each channel, those of the blocks that are normalised together,
and the normalisation itself. The first two are the reduction engine's.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import triton

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import Kernel, make
from ...errors import RefusedError
from ...plan.dtypes import float32
from ...plan.values import MAX_RANK
from ...trace import host, layouts
from ...trace.numbers import Scalar, Size, is_integer, is_number
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import Tile
from ..core.dimensions import block_size_for
from ..core.registry import operator
from ..core.windows import allocate, has_channels_last
from ..reduce import engine
from ..reduce.engine import Role, Statistics, Tiling, per_row
from . import moments
from .moments import MOMENTS

_SHAPE = ("batch", "channels", "length")
_TILE, _MERGING_TILE = 4096, 1024
Moments = tuple[SymTensor, SymTensor]  # means, and deviations or variances


def _merge_blocks(means: Tile, deviations: Tile, length: Tile, block: Tile, mean: Tile, deviation: Tile) -> None:
    def summary(step: Tile) -> tuple[Tile, Statistics]:
        sizes = ntl.where(means[step].mask, engine.part_size(length, means[step].offsets(3), block), 0.0)
        sizes = ntl.broadcast_to(sizes, means.dtype.shape)
        size = ntl.sum(sizes, -1)
        return size, MOMENTS.merge(
            sizes * per_row(1 / ntl.maximum(size, 1.0)), means[step].load(), deviations[step].load()
        )

    found = engine.fold_steps(MOMENTS, summary, means.shape[0])
    mean = found[0]
    deviation = found[1]


def _update_running(squares: bool, fresh: Tile, factor: Tile, momentum: Tile, running: Tile) -> None:
    total = ntl.zeros(running.shape, ntl.float32)
    for sample in range(fresh.source.shape[0]):
        value = fresh.source[sample, running.offsets(0)].load()
        share = value / fresh.source.shape[0]
        total += share * value if squares else share
    running = running.to(ntl.float32) * (1 - momentum) + total * factor * momentum


def mean_and_factor(measured: bool, x: Tile, means: Tile, spreads: Tile, group_size: Tile, eps: Tile) -> Tile:
    """Returns what standardizes each channel of a tile. `spreads` are deviations if `measured`, and else variances."""
    sample, group = x.offsets(0), x.offsets(1) // group_size
    mean, spread = means.source[sample, group].to(ntl.float32), spreads.source[sample, group].to(ntl.float32)
    return mean, moments.inverse(spread, eps) if measured else ntl.rsqrt(spread + eps)


def _scale(
    measured: bool,
    x: Tile,
    means: Tile,
    spreads: Tile,
    group_size: Tile,
    eps: Tile,
    weight: Tile,
    bias: Tile,
    out: Tile,
) -> None:
    channel = x.offsets(1)
    mean, factor = mean_and_factor(measured, x, means, spreads, group_size, eps)
    if weight is not None:
        factor *= weight.source[channel].to(ntl.float32)
    result = moments.standardized(x.to(ntl.float32), mean, factor)
    out = result if bias is None else result + per_row(bias.source[channel].to(ntl.float32))


@functools.lru_cache(maxsize=2)
def _running_kernel(squares: bool) -> Kernel:
    tensors = Tensor(2), Tensor(0, dtype=float32), Tensor(0, dtype=float32), Tensor(1)
    application = functools.partial(_update_running, squares)
    return make(lambda *t: (*t[:3], t[3].tile((128,))), application, tensors, kernel_name="running_moment", num_warps=4)


def tiled(x: Tensor, channels: int, block: int) -> Tensor:
    tiles = x.tile((1, channels, block))
    tiles.dtype = tiles.dtype.squeeze(0)
    return tiles


@functools.lru_cache(maxsize=128)
def _scaling_kernel(channels: int, block: int, measured: bool, weighted: bool, biased: bool) -> Kernel:
    def arrangement(*tensors: Tensor) -> tuple[Tensor, ...]:
        return tiled(tensors[0], channels, block), *tensors[1:-1], tiled(tensors[-1], channels, block)

    affine = [Tensor(1) if present else None for present in (weighted, biased)]
    numbers = Tensor(0), Tensor(0, dtype=float32)
    tensors = Tensor(shape=_SHAPE), Tensor(2), Tensor(2), *numbers, *affine, Tensor(shape=_SHAPE)
    application = functools.partial(_scale, measured)
    return make(arrangement, application, tensors, kernel_name="normalize", num_warps=4, num_stages=1)


def tile_for(x: SymTensor) -> tuple[int, int]:
    """Returns how many channels a tile has, and how long a block of each."""
    if has_channels_last(x):
        channels = block_size_for(x.shape[1], 64, 4)
        return channels, _TILE // channels
    block = 64 if x.shape[2] <= 128 else 256 if x.shape[2] <= 2048 else 1024
    return _TILE // block, block


def measure_moments(x: SymTensor, groups: Size, whole_batch: bool) -> Moments:
    """Returns the mean and the biased deviation, as (samples, groups). A whole batch counts as one sample."""
    (batch, channels, length), (width, block) = x.shape, tile_for(x)
    blocks = triton.cdiv(length, block)
    # `grouped` is (samples, groups, members, blocks), and `partials` views it as (batch, blocks, channels).
    if whole_batch:
        grouped = [host.empty((1, channels, batch, blocks), float32) for _ in range(2)]
        partials = [moment[0].permute(1, 2, 0) for moment in grouped]
    else:
        buffers = [host.empty((batch, channels, blocks), float32) for _ in range(2)]
        grouped = [moment.unflatten(1, (groups, channels // groups)) for moment in buffers]
        partials = [moment.mT for moment in buffers]
    engine.summarize_splits("moments", MOMENTS, [x.mT], partials, Tiling(1, (1, block, width), 4, as_rows=True), 1)

    mean, deviation = (host.empty((*grouped[0].shape[:2], 1), float32) for _ in range(2))
    count = grouped[0].shape[2] * blocks
    along = 8 if count <= 8 else 128 if count <= 128 else _MERGING_TILE  # a second step would wait for the first
    arguments = [
        *((Role.TILES, value) for value in (*grouped, length, block)),
        (Role.RESULT, mean),
        (Role.RESULT, deviation),
    ]
    tiling = Tiling(2, (_MERGING_TILE // along, along), 4, as_rows=True)
    engine.launch("join_moments", _merge_blocks, (), arguments, tiling, triton.cdiv(count, along))
    return mean[..., 0], deviation[..., 0]


def check_vectors(input: SymTensor, **vectors: SymTensor | None) -> None:
    for name, vector in vectors.items():
        if vector is not None:
            checks.tensor(name, vector, 1, tuple(dict.fromkeys((input.element, float32))))
            checks.shape(name, vector, input.shape[1:2])


def check_groups(input: SymTensor, groups: Size) -> None:
    if not is_integer(groups) or groups < 1 or input.shape[1] % groups:
        raise RefusedError(f"{input.shape[1]} channels cannot be divided into {groups!r} groups")


def _normalize(
    input: SymTensor,
    weight: SymTensor | None,
    bias: SymTensor | None,
    eps: Scalar,
    out: SymTensor | None,
    *,
    groups: Size | None = None,
    whole_batch: bool = False,
    running: tuple[Any, Any] = (None, None),
    measure: bool = True,
    momentum: Scalar = 0.0,
) -> SymTensor:
    vectors = {"weight": weight, "bias": bias, "running_mean": running[0], "running_var": running[1]}
    check_vectors(input, **vectors)
    tracked = running[0] is not None
    host.require(tracked == (running[1] is not None), "pass both running_mean and running_var, or neither")
    host.require(tracked or measure, "running_mean and running_var are needed unless the input's own are used")
    host.require(is_number(eps) and is_number(momentum), "eps and momentum must be numbers")
    if out is None:
        out = allocate(input.shape, input.element, has_channels_last(input))
    else:
        checks.output(out, input.shape, input.element, vectors.values(), in_place=(input,))
    for name in ("running_mean", "running_var") if tracked and measure else ():
        checks.writable(name, vectors[name], [input, *(vector for key, vector in vectors.items() if key != name)])
    if input.numel() == 0:
        return out

    batch, channels, length = shape = (*input.shape[:2], math.prod(input.shape[2:]))
    count = length * (batch if whole_batch else 1)
    if measure and groups is None and count == 1:
        raise RefusedError(f"a variance needs more than one value for each channel, but the input is {input.shape}")
    direct = layouts.view_strides(out.shape, out.stride(), shape) is not None
    x, y = input.reshape(shape), out.view(shape) if direct else host.empty(shape, input.element)
    if whole_batch and length == 1:
        x, y = x.transpose(0, 2), y.transpose(0, 2)
    groups = channels if groups is None else groups
    found = measure_moments(x, groups, whole_batch) if measure else running
    if tracked and measure:
        _running_kernel(False)(found[0], 1.0, momentum * 1.0, running[0])
        _running_kernel(True)(found[1], count / (count - 1), momentum * 1.0, running[1])
    affine = [vector for vector in (weight, bias) if vector is not None]
    kernel = _scaling_kernel(*tile_for(x), bool(measure), weight is not None, bias is not None)
    kernel(x, *(moment.expand(x.shape[0], groups) for moment in found), channels // groups, eps * 1.0, *affine, y)
    if not direct:
        out.copy_((y.transpose(0, 2) if whole_batch and length == 1 else y).view(out.shape))
    return out


@operator
def batch_norm(
    input: SymTensor,
    running_mean: SymTensor | None,
    running_var: SymTensor | None,
    weight: SymTensor | None = None,
    bias: SymTensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    out: SymTensor | None = None,
) -> SymTensor:
    """Normalizes each channel of (batch, channels, ...) by the running moments.

    With `training` it uses the batch's own, and moves the running ones, if any, toward them in place.
    """
    checks.tensor("input", input, range(2, MAX_RANK + 1), checks.FLOATS)
    running = running_mean, running_var
    return _normalize(
        input, weight, bias, eps, out, whole_batch=True, running=running, measure=training, momentum=momentum
    )


@operator
def instance_norm(
    input: SymTensor,
    running_mean: SymTensor | None = None,
    running_var: SymTensor | None = None,
    weight: SymTensor | None = None,
    bias: SymTensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    out: SymTensor | None = None,
) -> SymTensor:
    """Normalizes each channel of each sample of (batch, channels, ...), and moves any running moments in place.

    Without `use_input_stats` it uses the running moments instead.
    """
    checks.tensor("input", input, range(2, MAX_RANK + 1), checks.FLOATS)
    running = running_mean, running_var
    return _normalize(input, weight, bias, eps, out, running=running, measure=use_input_stats, momentum=momentum)


@operator
def group_norm(
    input: SymTensor,
    num_groups: int,
    weight: SymTensor | None = None,
    bias: SymTensor | None = None,
    eps: float = 1e-5,
    *,
    out: SymTensor | None = None,
) -> SymTensor:
    """Normalizes each group of channels in each sample of (batch, channels, ...), then scales and shifts it."""
    checks.tensor("input", input, range(2, MAX_RANK + 1), checks.FLOATS)
    check_groups(input, num_groups)
    return _normalize(input, weight, bias, eps, out, groups=num_groups)
