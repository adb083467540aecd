"""How portable kernels read quantized levels, for `linear` and `grouped_matmul`. All of it runs in a kernel."""

from __future__ import annotations

from .... import language as ntl
from ...core.checks import Tile
from .weights import Format

_BIAS = 1.5 * 2**23  # a float32 whose low bits hold any small integer that is added to it


def _biased(levels: Tile) -> Tile:
    """Returns small integers plus `_BIAS` in float32. A GPU adds integers eight times as fast as it converts them."""
    return (levels.to(ntl.int32) + 0x4B400000).to(ntl.float32, bitcast=True)


def unpacked(stored: Tile, format: Format) -> Tile:
    """Returns a level for each weight of a tile of bytes."""
    return ntl.interleave(stored & 15, stored >> 4) if format.bits == 4 else stored


def zero_points(zeros: Tile, matrix: tuple[Tile, ...], rows: Tile, group: Tile, format: Format) -> Tile:
    """Returns the level that stands for 0 in a group of each of `rows`. `matrix` has the indices before a row's."""
    if not format.has_zeros:
        return ntl.full(rows.shape, format.middle, ntl.int32)
    stored = zeros.source[(*matrix, rows * format.bits // 8, group)].to(ntl.int32)
    return (stored >> rows % 2 * 4) & 15 if format.bits == 4 else stored


def centered(levels: Tile, points: Tile) -> Tile:
    """Returns each row of levels less its zero point, in float32."""
    return levels.to(ntl.float32) if levels.dtype.is_floating() else _biased(levels) - _biased(points)[:, None]
