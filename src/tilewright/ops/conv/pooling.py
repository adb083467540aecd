"""Max, average and power-average pooling over 1 to 3 dimensions, with fixed or adaptive windows.

A program takes a run of the result's elements, in the order of memory, and reduces the window of each. The elements of
a window are its taps, of which it loads `lanes` at a time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import Kernel, make
from ...errors import RefusedError
from ...plan.dtypes import int64
from ...trace import host
from ...trace.numbers import Size, is_integer, is_number, specialize
from ...trace.tensor import SymTensor
from ..core.checks import Tile
from ..core.registry import Operator, operator
from ..core.windows import (
    Sizes,
    Window,
    allocate,
    batched,
    channels_to_end,
    has_channels_last,
    per_dimension,
    result_for,
)

Windows = tuple[Window | None, ...]  # None adapts to the size of the result
Pooled = SymTensor | tuple[SymTensor, SymTensor]  # the values, and their indices if those were asked for
OutputSize = int | Sequence[int | None]


def _arrangement(
    x: Tensor, indices: Tensor | None, out: Tensor, block: int, constants: Sequence[Hashable]
) -> tuple[object, ...]:
    return x, indices and indices.flatten().tile((block,)), out.flatten().tile((block,)), *constants


def window_span(place: Tile, length: Tile, count: Tile, window: Window | None) -> Tile:
    """Returns, for window `place` of `count`: its start and size, the greatest size, and the dilation or None."""
    if window is not None:
        size, stride, dilation, before, _ = window
        return place * stride - before, size, size, dilation
    # The products can pass 32 bits though the sizes do not.
    start = (place.to(ntl.int64) * length // count).to(place.dtype)
    end = ntl.cdiv((place.to(ntl.int64) + 1) * length, count).to(place.dtype)
    return start, end - start, ntl.cdiv(length, count) + (length % count != 0), None


def _span(x: Tile, out: Tile, dim: int, window: Window | None) -> Tile:
    return window_span(out.offsets(dim), x.source.shape[dim], out.source.shape[dim], window)


def product(values: Tile) -> Tile:
    return values[0] * product(values[1:]) if len(values) > 1 else values[0]


def _load_taps(x: Tile, out: Tile, first_dim: int, spans: Tile, tap: Tile) -> Tile:
    """Loads some taps of each window. Returns their values, whether they exist, and their indices within a channel."""
    places: Tile = ()
    present, flat, pitch = (tap < product([span[2] for span in spans]))[None, :], 0, 1
    for dim, (start, taps, most, gap) in reversed(tuple(enumerate(spans, first_dim))):
        place = start[:, None] + (tap % most * (gap or 1))[None, :]
        present &= (place >= 0) & (place < x.source.shape[dim])
        if gap is None:
            present &= (tap % most)[None, :] < taps[:, None]
        places, flat = (place, *places), flat + place.to(ntl.int64) * pitch
        tap, pitch = tap // most, pitch * x.source.shape[dim]
    batch = out.offsets(0)[:, None]
    at = (batch, *places, out.offsets(-1)[:, None]) if first_dim == 1 else (batch, out.offsets(1)[:, None], *places)
    return x.source[at].load(where=present).to(ntl.float32), present, flat


def _max_pool(x: Tile, indices: Tile, out: Tile, windows: Windows, first_dim: int, lanes: int) -> None:
    spans = [_span(x, out, dim, window) for dim, window in enumerate(windows, first_dim)]
    best = ntl.full((out.shape[0], lanes), -math.inf, ntl.float32)
    found = ntl.full((out.shape[0], lanes), -1, ntl.int64)
    for tap in range(0, product([span[2] for span in spans]), lanes):
        value, present, place = _load_taps(x, out, first_dim, spans, tap + ntl.arange(0, lanes))
        better = present & ((value > best) | (value != value))
        best = ntl.where(better, value, best)
        if indices is not None:
            found = ntl.where(better | (present & (found < 0)), place, found)
    has_nan, greatest = ntl.max((best != best).to(ntl.int32), 1) > 0, ntl.max(best, 1)
    out = ntl.where(has_nan, math.nan, greatest)
    if indices is not None:  # as in PyTorch, the first of equals but the last NaN
        earliest = ntl.min(found, 1, where=(best == greatest[:, None]) & (found >= 0))
        indices = ntl.where(has_nan, ntl.max(found, 1, where=best != best), ntl.minimum(earliest, ntl.max(found, 1)))


def count_taps(span: Tile, length: Tile, border: int) -> Tile:
    """Returns how many taps of each window lie within the input and `border` elements of its padding."""
    return (ntl.minimum(span[0] + span[1], length + border) - ntl.maximum(span[0], -border)).to(ntl.float32)


def _power(value: Tile, exponent: float) -> Tile:
    if exponent in (1, 2):
        return value if exponent == 1 else value * value
    return ntl.libdevice.pow(value, ntl.full(value.shape, exponent, ntl.float32))


def _mean_pool(
    x: Tile,
    _: None,
    out: Tile,
    windows: Windows,
    first_dim: int,
    lanes: int,
    padded: bool,
    divisor: int | None,
    power: float | None,
) -> None:
    spans = [_span(x, out, dim, window) for dim, window in enumerate(windows, first_dim)]
    taps, total = product([span[2] for span in spans]), ntl.zeros((out.shape[0], lanes), ntl.float32)
    for tap in range(0, taps, lanes):
        value, present, _place = _load_taps(x, out, first_dim, spans, tap + ntl.arange(0, lanes))
        total += value if power is None else ntl.where(present, _power(value, power), 0)
    borders = [window[3] if window and padded else 0 for window in windows]
    counts = [count_taps(spans[i], x.source.shape[first_dim + i], border) for i, border in enumerate(borders)]
    mean = ntl.sum(total, 1) / (divisor or product(counts))
    out = mean if power is None else _power(mean * taps, 1 / power)


@functools.lru_cache(maxsize=256)
def _kernel(
    application: Callable[..., None], indexed: bool, block: int, windows: Windows, *constants: Hashable
) -> Kernel:
    rank = len(windows) + 2
    sizes = [f"size_{dim}" for dim in range(rank)]
    tensors = Tensor(rank), Tensor(shape=sizes) if indexed else None, Tensor(shape=sizes)
    arrangement = functools.partial(_arrangement, block=block, constants=(windows, *constants))
    return make(arrangement, application, tensors, kernel_name="pool", num_warps=4, num_stages=1)


def _pool(
    input: SymTensor,
    out: SymTensor | None,
    windows: Windows,
    counts: Sequence[Size],
    application: Callable[..., None],
    *constants: Hashable,
    indexed: bool = False,
) -> Pooled:
    """Launches a pool with `counts` windows along each dimension. `constants` end the application's arguments."""
    x = batched(input, len(windows))
    if math.prod(x.shape[2:]) == 0:
        raise RefusedError(f"there is nothing to pool in an input of {input.shape}")
    shape, last = (*x.shape[:2], *counts), has_channels_last(x)
    out = result_for(input, out, shape, last)
    indices = [allocate(shape, int64, last)] if indexed else []
    taps = math.prod(
        w.size if w else n // host.max(count, 1) for w, n, count in zip(windows, x.shape[2:], counts, strict=True)
    )
    # Large windows leave few results to share out, so their taps are shared out too.
    lanes = 1 if taps < 32 else 8 if last and taps < 512 else 32 if last or taps < 512 else 512
    tensors = [channels_to_end(t) if last else t for t in (x, *indices, batched(out, len(windows)))]
    block = (1024 if last else 512) // lanes
    _kernel(application, indexed, block, windows, 1 if last else 2, lanes, *constants)(*tensors)
    return (out, indices[0][(0,) * (x.ndim - input.ndim)]) if indexed else out


def fixed_windows(
    lengths: Sequence[Size], size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> tuple[Windows, list[Size]]:
    """Returns the windows of an ordinary pool, and how many of them fit along each of these lengths."""
    rank = len(lengths)
    sizes, borders = per_dimension("kernel_size", size, rank), per_dimension("padding", padding, rank, 0)
    strides = sizes if stride is None or stride in ((), []) else per_dimension("stride", stride, rank)
    windows = tuple(map(Window, sizes, strides, per_dimension("dilation", dilation, rank), borders, borders))
    host.require(all(w.before <= w.size // 2 for w in windows), "padding must be at most half of kernel_size")
    return windows, [w.count(n, bool(ceil_mode)) for w, n in zip(windows, lengths, strict=True)]


def checked_divisor(divisor_override: int | None) -> Any:
    divisor = specialize(divisor_override)
    host.require(divisor is None or (is_integer(divisor) and divisor != 0), "divisor_override must be an int but 0")
    return divisor


def _adaptive_windows(rank: int, input: SymTensor, size: OutputSize) -> tuple[Windows, list[Size]]:
    wanted = size if isinstance(size, Sequence) else [size] * rank
    if len(wanted) != rank or not all(n is None or (is_integer(n) and n >= 0) for n in wanted):
        raise RefusedError(f"output_size must be an int that is not negative, or {rank} of them, not {size!r}")
    lengths = batched(input, rank).shape[2:]
    return (None,) * rank, [length if n is None else n for n, length in zip(wanted, lengths, strict=True)]


def _declare(body: Callable[..., Pooled], rank: int) -> Operator:
    """Returns the operator for one rank, with that rank in its name and its docstring."""
    body.__name__ = body.__qualname__ = f"{body.__name__}{rank}d"
    space = ("length", "height, width", "depth, height, width")[rank - 1]
    body.__doc__ = body.__doc__ and body.__doc__.format(shape=f"([batch,] channels, {space})")
    return operator(body)


def _pools(rank: int) -> list[Operator]:
    def max_pool(
        input: SymTensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        *,
        out: SymTensor | None = None,
    ) -> Pooled:
        """The greatest of each window of {shape}, or NaN if it has one. Indices are int64, within a channel."""
        windows = fixed_windows(batched(input, rank).shape[2:], kernel_size, stride, padding, dilation, ceil_mode)
        return _pool(input, out, *windows, _max_pool, indexed=bool(return_indices))

    def avg_pool(
        input: SymTensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        out: SymTensor | None = None,
    ) -> Pooled:
        """The mean of each window of {shape}. What `ceil_mode` adds beyond the padding is never counted."""
        divisor = checked_divisor(divisor_override)
        windows = fixed_windows(batched(input, rank).shape[2:], kernel_size, stride, padding, 1, ceil_mode)
        return _pool(input, out, *windows, _mean_pool, bool(count_include_pad), divisor, None)

    def lp_pool(
        input: SymTensor,
        norm_type: float,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        ceil_mode: bool = False,
        *,
        out: SymTensor | None = None,
    ) -> Pooled:
        """`sum(x ** p) ** (1 / p)` over each window of {shape}, for a finite p. A clipped one is scaled up."""
        power = float(norm_type) if is_number(norm_type) else 0
        host.require(power != 0 and math.isfinite(power), "norm_type must be a finite number other than 0")
        windows = fixed_windows(batched(input, rank).shape[2:], kernel_size, stride, 0, 1, ceil_mode)
        return _pool(input, out, *windows, _mean_pool, False, None, power)

    def adaptive_max_pool(
        input: SymTensor, output_size: OutputSize, return_indices: bool = False, *, out: SymTensor | None = None
    ) -> Pooled:
        """The greatest of each of `output_size` windows that cover {shape}. A size of None keeps the input's."""
        return _pool(input, out, *_adaptive_windows(rank, input, output_size), _max_pool, indexed=bool(return_indices))

    def adaptive_avg_pool(input: SymTensor, output_size: OutputSize, *, out: SymTensor | None = None) -> Pooled:
        """The mean of each of `output_size` windows that cover {shape}. A size of None keeps the input's."""
        return _pool(input, out, *_adaptive_windows(rank, input, output_size), _mean_pool, False, None, None)

    bodies: list[Callable[..., Pooled]] = [max_pool, avg_pool, lp_pool, adaptive_max_pool, adaptive_avg_pool]
    return [_declare(body, rank) for body in bodies]


max_pool1d, avg_pool1d, lp_pool1d, adaptive_max_pool1d, adaptive_avg_pool1d = _pools(1)
max_pool2d, avg_pool2d, lp_pool2d, adaptive_max_pool2d, adaptive_avg_pool2d = _pools(2)
max_pool3d, avg_pool3d, lp_pool3d, adaptive_max_pool3d, adaptive_avg_pool3d = _pools(3)
