"""Estimates how long a product takes with each tiling, to pick the quickest without running any.

The estimate adds up the waves of tiles. A wave is bound by its arithmetic or by its share of the traffic to memory. The
constants are in `costs.py`. Sizes may be symbolic, so all times are whole nanoseconds, and nothing branches on them:
the runtime works the estimates out at each call, and one guard names the winner.
"""

from __future__ import annotations

from triton import cdiv

from ....trace import host
from ....trace.numbers import Size, guard, select, specialize
from ..product import Product
from . import costs
from .tiling import Tiling

_LEAST_PART_BYTES = 512  # of each row, in one part of a split tile
_MOST_PARTS = 32
_NEVER = 2**62


def _stages_beside_addend(product: Product, tiling: Tiling) -> int | None:
    """Returns the stages that fit beside a whole tile of the residual or the bias, or None if there is no such tile."""
    if product.residual is None and product.beta is None:
        return None
    return tiling.buffers(product.left.itemsize, product.out.itemsize, whole_tile=True)[0].num_stages


def candidates(product: Product) -> dict[Tiling, costs.Cost]:
    """Returns the tilings that are on offer for so many rows, less those that leave the epilogue no room."""
    promoted = product.precision == "promoted"
    table = costs.BLOCK_SCALED if product.block_scales else costs.PROMOTED if promoted else costs.PLAIN
    m = product.sizes[1]
    most = next(most for most in table if most is None or guard(m <= most, f"a product has at most {most} rows"))
    bare = product.activation is None and all(operand is None for operand in product.operands)
    return {
        tiling: cost
        for tiling, cost in table[most].items()
        if bare or (tiling.spare_registers >= 0 and (_stages_beside_addend(product, tiling) or 3) >= 3)
    }


def _with_epilogue(product: Product, tiling: Tiling, cost: costs.Cost) -> costs.Cost:
    step, crowding, tile, fixed = cost
    if _stages_beside_addend(product, tiling) == 3:
        step += step * costs.THREE_STAGES_PERCENT // 100
    if product.activation not in (None, "relu"):
        area = tiling.block_m * tiling.block_n
        exposed, hidden = area * costs.ACTIVATION_PS // 1000, area * costs.HIDDEN_ACTIVATION_PS // 1000
        tile += hidden if tiling.ping_pong else exposed
        fixed += exposed * tiling.ping_pong  # nothing hides the last tile's
    return costs.Cost(step, crowding, tile, fixed)


def _estimate(product: Product, tiling: Tiling, cost: costs.Cost) -> tuple[Size, Size]:
    """Returns the time with the better of two schedules, and its `split_k`. The other schedule splits no tile."""
    (batch, m, n, k), programs = product.sizes, host.multiprocessors()
    cost, row_bytes = _with_epilogue(product, tiling, cost), k * product.left.itemsize
    memory = batch * ((m + n) * row_bytes + m * n * product.out.itemsize) // costs.BYTES_PER_NS
    m, n = (n, m) if tiling.swapped else (m, n)
    tiles, steps = batch * cdiv(m, tiling.block_m) * cdiv(n, tiling.block_n), cdiv(row_bytes, tiling.step_bytes)

    def wave(count: Size, parts: Size) -> Size:
        compute = cdiv(steps, parts) * (cost.step + cost.crowding * count * parts // programs)
        traffic = memory * count // tiles
        time: Size = host.max(compute, traffic) + host.min(compute, traffic) * costs.UNHIDDEN_PERCENT // 100
        return time + cost.tile

    last = (tiles - 1) % programs + 1
    parts = host.max(host.min(programs // last, row_bytes // _LEAST_PART_BYTES, _MOST_PARTS), 1)
    partial_sums = last * tiling.block_m * tiling.block_n // costs.PARTIAL_SUMS_PER_NS
    whole, split = wave(last, 1), wave(last, parts) + costs.SECOND_LAUNCH_NS + parts * (costs.PART_NS + partial_sums)
    earlier = (tiles - 1) // programs * wave(programs, 1)
    return cost.fixed + earlier + host.min(whole, split), select(split < whole, parts, 1)


def ranked(product: Product, rank: int) -> Tiling:
    """Returns the quickest tiling for a `rank` of 0, the next quickest for 1, and so on."""
    offered = candidates(product)
    # The low digits of each time hold its position, so that the least of them names the winner.
    times = [_estimate(product, *offer)[0] * len(offered) + position for position, offer in enumerate(offered.items())]
    for _ in range(rank):
        least = host.min(*times)
        times = [select(time == least, _NEVER, time) for time in times]
    tiling: Tiling = list(offered)[specialize(host.min(*times) % len(offered))]
    return tiling


def split_k(product: Product, tiling: Tiling) -> Size:
    """Returns into how many parts the tiles of the last wave are best split. It adds no guard."""
    return _estimate(product, tiling, candidates(product)[tiling])[1]
