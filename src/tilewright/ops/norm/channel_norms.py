"""Batch, instance and group norm. Each takes the moments of runs of a channel, and joins those that belong together."""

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
from ...trace.numbers import is_integer, is_number
from ..core import checks
from ..core.checks import Tile
from ..core.dimensions import block_size_for
from ..core.registry import operator
from ..core.windows import allocate, has_channels_last

_SHAPE = ("batch", "channels", "length")


def _boxes(x: Tensor, channels: int, run: int) -> Tensor:
    tiles = x.tile((1, channels, run))
    tiles.dtype = tiles.dtype.squeeze(0)
    return tiles


def _measure(x: Tile, means: Tile, squares: Tile) -> None:
    values = x.to(ntl.float32)
    count = ntl.minimum(x.source.shape[2] - means.offsets(2) * x.shape[1], x.shape[1])
    mean = ntl.sum(values, 1, keep_dims=True) / count
    means = mean
    squares = ntl.sum((values - mean) ** 2, 1, keep_dims=True, where=x.mask)


def _join(means: Tile, squares: Tile, length: Tile, run: Tile, mean: Tile, variance: Tile) -> None:
    def counts(part: Tile) -> Tile:
        return ntl.where(part.mask, ntl.minimum(length - part.offsets(3) * run, run), 0).to(ntl.float32)

    count = ntl.cast(length, ntl.float32) * means.source.shape[2]
    total = ntl.zeros(means.dtype.shape, ntl.float32)
    for i in range(means.shape[0]):
        total += means[i] * counts(means[i])
    centre = ntl.sum(total, 1) / count
    total = ntl.zeros(means.dtype.shape, ntl.float32)
    for i in range(means.shape[0]):
        total += squares[i] + ntl.where(means[i].mask, (means[i] - centre[:, None]) ** 2, 0) * counts(means[i])
    mean = centre
    variance = ntl.sum(total, 1) / count


def _track(fresh: Tile, factor: Tile, momentum: Tile, running: Tile) -> None:
    total = ntl.zeros(running.shape, ntl.float32)
    for sample in range(fresh.source.shape[0]):
        total += fresh.source[sample, running.offsets(0)]
    running = running.to(ntl.float32) * (1 - momentum) + total / fresh.source.shape[0] * factor * momentum


def _scale(x: Tile, mean: Tile, variance: Tile, width: Tile, eps: Tile, weight: Tile, bias: Tile, out: Tile) -> None:
    sample, channel = x.offsets(0), x.offsets(1)
    centre = mean.source[sample, channel // width].to(ntl.float32)
    factor = ntl.rsqrt(variance.source[sample, channel // width].to(ntl.float32) + eps)
    if weight is not None:
        factor *= weight.source[channel].to(ntl.float32)
    result = (x.to(ntl.float32) - centre[:, None]) * factor[:, None]
    out = result if bias is None else result + bias.source[channel].to(ntl.float32)[:, None]


@functools.cache
def _measuring(channels: int, run: int) -> Kernel:
    def arrangement(x: Tensor, *moments: Tensor) -> tuple[Tensor, ...]:
        return _boxes(x, channels, run), *(_boxes(moment, channels, 1) for moment in moments)

    tensors = Tensor(shape=_SHAPE), *(Tensor(shape=(*_SHAPE[:2], "runs")) for _ in range(2))
    return make(arrangement, _measure, tensors, kernel_name="moments", num_warps=4, num_stages=1)


@functools.cache
def _joining(parts: int) -> Kernel:
    """The parts of a set are the last two dimensions of four, of which the last counts runs."""
    sets = 1024 // parts

    def rows(moment: Tensor) -> Tensor:
        tiles = moment.flatten(2).flatten(0, 2).tile((sets, parts)).tile((1, -1)).squeeze(1)
        tiles.dtype = tiles.dtype.squeeze(0)
        return tiles

    def arrangement(means: Tensor, squares: Tensor, length: Tensor, run: Tensor, *results: Tensor) -> Any:
        return rows(means), rows(squares), length, run, *(result.flatten().tile((sets,)) for result in results)

    shapes = *[("samples", "sets", "members", "runs")] * 2, (), (), *[("samples", "sets")] * 2
    tensors = [Tensor(shape=shape) for shape in shapes]
    return make(arrangement, _join, tensors, kernel_name="join_moments", num_warps=4, num_stages=1)


@functools.cache
def _tracking() -> Kernel:
    tensors = Tensor(2), Tensor(0, dtype=float32), Tensor(0, dtype=float32), Tensor(1)
    return make(lambda *t: (*t[:3], t[3].tile((128,))), _track, tensors, kernel_name="running_moment", num_warps=4)


@functools.cache
def _scaling(channels: int, run: int, weighted: bool, biased: bool) -> Kernel:
    def arrangement(*tensors: Tensor) -> tuple[Tensor, ...]:
        return _boxes(tensors[0], channels, run), *tensors[1:-1], _boxes(tensors[-1], channels, run)

    affine = [Tensor(1) if present else None for present in (weighted, biased)]
    tensors = (
        Tensor(shape=_SHAPE),
        Tensor(2),
        Tensor(2),
        Tensor(0),
        Tensor(0, dtype=float32),
        *affine,
        Tensor(shape=_SHAPE),
    )
    return make(arrangement, _scale, tensors, kernel_name="normalize", num_warps=4, num_stages=1)


def _box(x: Any) -> tuple[int, int]:
    """How many channels a tile has, and how long a run of each."""
    if has_channels_last(x):
        channels = block_size_for(x.shape[1], 64, 4)
        return channels, 4096 // channels
    run = 64 if x.shape[2] <= 128 else 256 if x.shape[2] <= 2048 else 1024
    return 4096 // run, run


def _moments(x: Any, groups: Any, whole_batch: bool) -> tuple[Any, Any]:
    """The mean and the biased variance, as (samples, groups)."""
    (batch, channels, length), (width, run) = x.shape, _box(x)
    runs = triton.cdiv(length, run)
    if whole_batch:
        sets = [host.empty((1, channels, batch, runs), float32) for _ in range(2)]
        parts = [moment[0].transpose(0, 1) for moment in sets]
    else:
        parts = [host.empty((batch, channels, runs), float32) for _ in range(2)]
        sets = [moment.unflatten(1, (groups, channels // groups)) for moment in parts]
    _measuring(width, run)(x, *parts)
    mean, variance = (host.empty(sets[0].shape[:2], float32) for _ in range(2))
    count = sets[0].shape[2] * runs
    _joining(8 if count <= 32 else 128 if count <= 256 else 1024)(*sets, length, run, mean, variance)
    return mean, variance


def _normalize(
    input: Any,
    weight: Any,
    bias: Any,
    eps: Any,
    out: Any,
    *,
    groups: Any = None,
    whole_batch: bool = False,
    running: tuple[Any, Any] = (None, None),
    measure: bool = True,
    momentum: Any = 0.0,
) -> Any:
    vectors = {"weight": weight, "bias": bias, "running_mean": running[0], "running_var": running[1]}
    for name, vector in vectors.items():
        if vector is not None:
            checks.tensor(name, vector, 1, tuple(dict.fromkeys((input.element, float32))))
            checks.shape(name, vector, input.shape[1:2])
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
    moments = _moments(x, groups, whole_batch) if measure else running
    if tracked and measure:
        _tracking()(moments[0], 1.0, momentum * 1.0, running[0])
        _tracking()(moments[1], count / (count - 1), momentum * 1.0, running[1])
    affine = [vector for vector in (weight, bias) if vector is not None]
    spread = [moment.expand(x.shape[0], groups) for moment in moments]
    _scaling(*_box(x), weight is not None, bias is not None)(x, *spread, channels // groups, eps * 1.0, *affine, y)
    if not direct:
        out.copy_((y.transpose(0, 2) if whole_batch and length == 1 else y).view(out.shape))
    return out


@operator
def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    out: Any = None,
) -> Any:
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
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    out: Any = None,
) -> Any:
    """Normalizes each channel of each sample of (batch, channels, ...), and moves any running moments in place.

    Without `use_input_stats` it uses the running moments instead.
    """
    checks.tensor("input", input, range(2, MAX_RANK + 1), checks.FLOATS)
    running = running_mean, running_var
    return _normalize(input, weight, bias, eps, out, running=running, measure=use_input_stats, momentum=momentum)


@operator
def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> Any:
    """Normalizes each group of channels in each sample of (batch, channels, ...), then scales and shifts it."""
    checks.tensor("input", input, range(2, MAX_RANK + 1), checks.FLOATS)
    if not is_integer(num_groups) or num_groups < 1 or input.shape[1] % num_groups:
        raise RefusedError(f"{input.shape[1]} channels cannot be divided into {num_groups!r} groups")
    return _normalize(input, weight, bias, eps, out, groups=num_groups)
