"""Tile sizes for a matrix product, from its shape and the target."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from triton import cdiv

from ...trace import host
from ...trace.numbers import guard
from ..core.dimensions import block_size_for, on_cpu
from ..core.registry import HOPPER_MULTIPROCESSORS
from .kernels import Tiles

# For 16-bit operands. Each has its speed on a full device, in hundredths of the best one's.
_HOPPER = {
    Tiles(128, 256, 64, 8, 3): 100,
    Tiles(128, 128, 64, 4, 5): 96,
    Tiles(64, 128, 128, 4, 4): 62,
    Tiles(64, 64, 128, 4, 6): 42,
}
# These fit 64 KB of shared memory.
_OTHER_GPUS = {Tiles(128, 128, 32, 4, 3): 100, Tiles(64, 64, 64, 4, 3): 60}
_WITHOUT_TENSOR_CORES = {Tiles(128, 128, 16, 8, 3): 100, Tiles(64, 64, 32, 4, 3): 75, Tiles(32, 32, 32, 4, 3): 40}
# For no more rows than it has. The time goes to reading the other operand.
_THIN = Tiles(16, 64, 128, 4, 4)


def has_large_tiles() -> bool:
    """Later architectures with TMA include those of desktop cards, which have under half the shared memory."""
    target = host.target()
    return target.backend == "cuda" and 90 <= int(target.architecture) < 120


def _multiprocessors() -> int:
    return HOPPER_MULTIPROCESSORS if has_large_tiles() else 108


def _programs(tiles: Tiles, batch: Any, m: Any, n: Any) -> Any:
    return batch * cdiv(m, tiles.rows) * cdiv(n, tiles.columns)


def _quickest(table: Mapping[Tiles, int], batch: Any, m: Any, n: Any) -> Tiles:
    """The last wave of programs takes as long as a full one."""
    waves = {tiles: cdiv(_programs(tiles, batch, m, n), _multiprocessors()) for tiles in table}
    times = {tiles: waves[tiles] * (tiles.rows * tiles.columns // speed) for tiles, speed in table.items()}
    while True:
        tiles = next(iter(times))
        time = times.pop(tiles)
        if not times or guard(time <= host.min(*times.values()), f"{_label(tiles)} tiles are the quickest"):
            return tiles


def _label(tiles: Tiles) -> str:
    return "x".join(map(str, tiles[:3]))


def _parts(tiles: Tiles, batch: Any, m: Any, n: Any, k: Any) -> Any:
    """Into how many parts K is best split. The more programs there are already, the less a second launch pays."""
    programs = _programs(tiles, batch, m, n)
    return host.max(1, host.min(_multiprocessors() // programs, k // (tiles.depth * host.max(programs // 2, 4))))


def _tables(itemsize: int, precision: str) -> tuple[dict[Tiles, int], Tiles]:
    """The tiles to choose from, and those for few rows."""
    if itemsize == 4 and precision != "tf32":
        return _WITHOUT_TENSOR_CORES, Tiles(16, 64, 32, 4, 3)
    large, promoted = has_large_tiles(), precision == "promoted"

    def sized(tiles: Tiles) -> Tiles:
        """The same bytes. Promoted sums take twice the registers."""
        warps = 8 if promoted and tiles.rows == 128 else tiles.warps
        return tiles._replace(depth=tiles.depth * 2 // itemsize, warps=warps, stages=tiles.stages if large else 2)

    table = (_HOPPER if large else _OTHER_GPUS).items()
    return {sized(t): speed for t, speed in table if not promoted or t.columns <= 128}, sized(_THIN)


def for_gpu(batch: Any, m: Any, n: Any, k: Any, itemsize: int, precision: str) -> tuple[Tiles, Any]:
    """The tiles, and the number of parts of K, or None if it is not to be split."""
    # One pin settles the choices of all the products in a model, where guards on M would multiply its plans.
    m = block_size_for(m, 2**14, 16)
    table, thin = _tables(itemsize, precision)
    tiles = thin if m <= thin.rows else None
    parts = _parts(tiles or list(table)[-1], batch, m, n, k)
    if parts > 1 or tiles:
        return tiles or list(table)[-1], parts if parts > 1 else None
    options = {_label(tiles): tiles for tiles in (_quickest(table, batch, m, n), *table)}
    tiles = options[host.choose("tiles", options)]
    if tiles.columns == 256 and _programs(tiles, batch, m, n) <= _multiprocessors():
        return tiles._replace(stages=4), None  # a single wave gains nothing by persisting, so that room is free
    return tiles, None


def across(thin: Tiles, batch: Any, n: Any) -> Tiles:
    """For the transposed product. A program that has a multiprocessor to itself must ask for more at once."""
    alone = batch * cdiv(n, thin.columns) <= _multiprocessors()
    return thin._replace(rows=thin.columns, columns=thin.rows, depth=thin.depth * (2 if alone else 1))


def for_cpu(n: Any) -> Tiles:
    return Tiles(64, 8 if n <= 8 else 16 if n <= 112 else 64, 64)


def for_vectors(k: Any) -> Tiles:
    if on_cpu():
        return Tiles(4, 1, 16)
    depth = next((depth for depth in (128, 1024) if k <= depth), 2048)
    return Tiles(min(8192 // depth, 32), 1, depth)
