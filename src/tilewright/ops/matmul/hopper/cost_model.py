"""Estimates how long a product takes with each tiling, to pick the quickest without running any.

The estimate adds up the waves of tiles. A step is bound by its arithmetic, by the latency of its loads, or by its share
of the traffic to memory. The constants are in `costs.py`. Sizes may be symbolic, so all times are whole picoseconds,
and nothing branches on them: the runtime works the estimates out at each call, and one guard names the winner.
"""

from __future__ import annotations

from typing import NamedTuple

from ....trace import host
from ....trace.numbers import Size, guard, select, specialize
from . import costs
from .job import Job
from .launch import STREAMING_ROWS, all_sides, is_transposed
from .schedule import MOST_HELPERS, NO_SPLIT, Split
from .tiling import Cost, Table, Tiling, stages_in

SMALL_WEIGHT = 2**22  # elements. Such layers have few tilings on offer, since `prepare` compiles every one.
_NEVER = 2**62
# After so long the GPU is at its power limit, which the sweep's single launches do not show. Tiles that take turns are
# small, and so spend more energy on loads. In a training step they lose 5% or more.
_THROTTLED_PS = 150_000_000
_MOST_PARTS = 4  # for one helper. With more, a split promises a few percent, and can lose fifteen.
# These two are read off a sweep, and not fitted: the fit takes the few shapes where they matter for outliers.
_SHARED_FS_PER_BYTE = 370  # the least, for a streamed weight that several programs read
_EMPTY_ROWS_PS = 15_000  # for each byte that K lacks of half of its last step


class Problem(NamedTuple):
    """What the time depends on, apart from the tiling."""

    batch: Size
    m: Size
    n: Size
    row_bytes: Size  # along K
    traffic: Size  # bytes, if each tensor is read or written once
    multiprocessors: Size
    itemsize: int
    out_itemsize: int
    has_long_epilogue: bool
    has_addend: bool
    transposed: tuple[bool, bool]  # whether the left and the right matrix are column-major
    vectors: tuple[int, int]  # the operands of the epilogue that have a value for each row, and for each column

    def stages(self, tiling: Tiling, width: Size) -> Size:
        """Returns how many stages are sure to fit beside the buffers of the results. The kernel needs three."""
        if tiling.elastic:
            room, _ = tiling.stage_room(self.out_itemsize, self.has_addend, self.vectors[not tiling.swapped])
            return stages_in(room, tiling.stage_bytes(width, self.transposed[not tiling.swapped]))
        return tiling.buffers(self.itemsize, self.out_itemsize, self.has_addend, 2)[0].num_stages


def _problem(job: Job, multiprocessors: Size) -> Problem:
    product = job.product
    (batch, m, n, k), has_addend = product.sizes, job.addend is not None
    row_bytes = k * product.left.itemsize
    left_bytes = job.gathered.pointer.numel() * 2 if job.gathered else m * row_bytes
    traffic = batch * (left_bytes + n * row_bytes + m * n * product.out.itemsize * (1 + has_addend))
    itemsizes = product.left.itemsize, product.out.itemsize
    transposed, sides = (is_transposed(product.left), is_transposed(product.right)), all_sides(product)
    epilogue, vectors = (job.has_long_epilogue, has_addend), (sides.count("M"), sides.count("N"))
    return Problem(batch, m, n, row_bytes, traffic, multiprocessors, *itemsizes, *epilogue, transposed, vectors)


def table_of(job: Job) -> Table:
    if job.gathered:
        return costs.GATHERED
    if job.product.block_scales:
        return costs.BLOCK_SCALED
    return costs.PROMOTED if job.product.precision == "promoted" else costs.PLAIN


def fits(job: Job, tiling: Tiling) -> bool:
    return _problem(job, 1).stages(tiling, tiling.block_n) >= 3


def candidates(job: Job) -> list[Tiling]:
    """Returns the tilings that are on offer for so many rows and so large a weight."""
    (_, m, n, k), table = job.product.sizes, table_of(job)
    has_weight = table.small_weights and not is_transposed(job.product.left)  # a weight's gradient has none
    is_small = has_weight and guard(n * k <= SMALL_WEIGHT, "a product's right matrix is small")
    bands = table.small_weights if is_small else table.bands
    most = next(most for most in bands if most is None or guard(m <= most, f"a product has at most {most} rows"))
    return [tiling for tiling in map(Tiling.labelled, bands[most]) if fits(job, tiling)]


def _cdiv(a: Size, b: Size) -> Size:
    return (a + (b - 1)) // b


def _positive(size: Size) -> Size:
    """Returns a size that is at least 1 anyway. Dividing by it then adds no guard, which every call would evaluate."""
    known: Size = host.max(size, 1)
    return known


def _loaded(problem: Problem, tiling: Tiling, width: Size) -> Size:
    """Returns the columns that a step loads. Those of a column-major matrix count for more if they straddle lines."""
    transposed = problem.transposed[not tiling.swapped]
    loaded = tiling.loaded_width(width, transposed)
    return loaded + select(loaded > width, loaded * costs.STRADDLING_PERCENT // 100, 0) if transposed else loaded


class Timeline:
    """The times of one problem with one tiling and one width."""

    def __init__(self, problem: Problem, tiling: Tiling, cost: Cost, width: Size) -> None:
        m, n = (problem.n, problem.m) if tiling.swapped else (problem.m, problem.n)
        tiles_m, tiles_n = tiling.tiles(m, n, width)
        tiles, area = problem.batch * tiles_m * tiles_n, tiling.block_m * width
        self.programs, self.blocks = tiling.programs(problem.multiprocessors), tiling.blocks
        self.steps = _cdiv(problem.row_bytes, tiling.step_bytes)
        self.full_waves = (tiles - 1) // self.programs
        self.last_tiles = tiles - self.full_waves * self.programs
        self.free = host.max(self.programs - self.last_tiles, 1)  # the programs that have no tile in the last wave
        all_steps = _positive(tiles * self.steps)
        self.traffic = problem.traffic * costs.FS_PER_BYTE // 1000 // all_steps  # for one step
        # The L2 cache often drops a streamed weight before all the programs that need it have read it.
        self.rereading: Size = 0
        if tiling.elastic and tiling.swapped:
            is_shared = (problem.batch * problem.m <= STREAMING_ROWS) & (tiles_n > 1)
            rereading = problem.n * problem.row_bytes * _SHARED_FS_PER_BYTE // 1000 // all_steps
            self.rereading = select(is_shared, rereading, 0)
        rows = tiling.block_n if tiling.swapped else tiling.block_m
        is_cut_short = tiling.elastic and tiling.swapped
        padding = 0 if is_cut_short else rows - problem.m // _positive(_cdiv(problem.m, rows))  # of the mean tile
        self.arithmetic = cost.step + cost.column_step * width
        self.alone = self.arithmetic + padding * (tiling.step_bytes * costs.PADDING_FS_PER_BYTE // 1000)
        past_k = self.steps * tiling.step_bytes - problem.row_bytes  # of each row, in a tile's last step
        zeros = past_k * ((tiling.block_m + width) * costs.PADDING_FS_PER_BYTE // 1000)
        # Few stages leave too few loads under way to cover their latency, which grows with the crowding.
        under_way = _positive(problem.stages(tiling, width) - 1)
        if tiling.elastic:
            loading = cost.column_crowding * _loaded(problem, tiling, width)
            self.crowding = cost.crowding + loading + costs.ELASTIC_LATENCY_PS // _positive(under_way * under_way)
        else:
            self.crowding = host.max(cost.crowding, costs.LATENCY_PS // under_way - cost.step)
        self.storing = costs.STORE_PS + area * costs.STORE_FS_PER_SUM // 1000  # a helper's sums
        self.adding = costs.ADD_PS + area * costs.ADD_FS_PER_SUM // 1000
        epilogue = area * (
            problem.has_long_epilogue * costs.ACTIVATION_FS_PER_SUM + problem.has_addend * costs.ADDEND_FS_PER_SUM
        )
        # With two consumers that take turns, only the last tile's epilogue holds up the products.
        unhidden = epilogue * (costs.TURNS_PERCENT if tiling.ping_pong else 100) // 100_000
        self.each_tile = cost.tile + cost.column_tile * width + zeros + unhidden
        if tiling.ping_pong and problem.transposed[0]:
            # Whole rows of zeros are slower still, and these tiles load too much for the other steps to make up for it.
            self.each_tile += host.max(past_k - tiling.step_bytes // 2, 0) * _EMPTY_ROWS_PS
        self.fixed = cost.fixed + cost.column_fixed * width + zeros + epilogue * (1 + tiling.ping_pong) // 1000
        if tiling.elastic:
            spared = host.min(problem.n * problem.row_bytes * costs.STREAMING_FS_PER_BYTE // 1000, costs.STREAMING_PS)
            self.fixed -= select(problem.batch * problem.m <= STREAMING_ROWS, spared, 0)

    def _step(self, busy: Size) -> Size:
        """Returns the time of a step while so many programs work."""
        arithmetic, traffic = self.alone + self.crowding * busy // (128 // self.blocks), self.traffic * busy
        both = host.max(arithmetic, traffic) + host.min(arithmetic, traffic) * costs.UNHIDDEN_128THS // 128
        time: Size = host.max(both, self.rereading * busy)
        return time

    def _parts_each(self, helpers: Size) -> Size:
        return _cdiv(self.last_tiles * helpers, self.free)

    def _shared_step(self, helpers: Size) -> Size:
        return self._step(host.min(self.last_tiles * (helpers + 1), self.programs))

    def total(self, split: Split) -> Size:
        if split is NO_SPLIT:
            last = self.steps * self._step(self.last_tiles)
        else:
            step = self._shared_step(split.helpers)
            helping = self._parts_each(split.helpers) * (split.steps * step + self.storing)
            owning = (self.steps - split.helpers * split.steps) * step
            last = host.max(owning, helping) + split.helpers * self.adding + costs.SPLIT_PS
        return self.fixed + self.full_waves * (self.steps * self._step(self.programs) + self.each_tile) + last

    def balanced_split(self) -> Split:
        """Returns the split in which the helpers' sums arrive as the owners need them. It may have no steps."""
        worthwhile = self.steps * self.arithmetic // _positive(8 * self.adding) + 1
        helpers = host.max(host.min(self.free // _positive(self.last_tiles), worthwhile, MOST_HELPERS), 1)
        each, step = self._parts_each(helpers), self._shared_step(helpers)
        shared = host.max(self.steps * step - each * self.storing, 0)
        return Split(helpers, shared // _positive(step * (each + helpers)))


def _widths(problem: Problem, tiling: Tiling) -> tuple[Size, Size]:
    """Returns the width at which an elastic tiling's tiles fill their last wave, and that of its fewest tiles."""
    m, n = (problem.n, problem.m) if tiling.swapped else (problem.m, problem.n)
    (tiles_m, fewest), programs = tiling.tiles(m, n, tiling.block_n), tiling.programs(problem.multiprocessors)
    tiles_m, fewest = _positive(problem.batch * tiles_m), _positive(fewest)
    filling = _positive(_cdiv(tiles_m * fewest, programs) * programs // tiles_m)

    def width(tiles_n: Size, step: int) -> Size:
        multiple = _positive(select(problem.batch > 1, max(step, tiling.chunk), step))
        return _cdiv(_cdiv(n, tiles_n * tiling.cluster[1]), multiple) * multiple

    transposed = problem.transposed[not tiling.swapped]
    return width(filling, tiling.width_step(transposed)), width(fewest, 64 if transposed else tiling.width_step(False))


class Estimate(NamedTuple):
    """The best way to use one tiling."""

    time: Size
    width: Size
    split: Split


def estimate(problem: Problem, tiling: Tiling, cost: Cost) -> Estimate:
    """Weighs whole tiles against a split last wave, and both against narrower tiles that fill it."""
    filling, width = _widths(problem, tiling) if tiling.elastic else (None, tiling.block_n)
    timeline = Timeline(problem, tiling, cost, width)
    time, split = timeline.total(NO_SPLIT), timeline.balanced_split()
    if filling is not None:
        narrow_time = Timeline(problem, tiling, cost, filling).total(NO_SPLIT)
        time, whole_width = host.min(time, narrow_time), select(narrow_time < time, filling, width)
    split_time = timeline.total(split)
    pays = (split.steps > 0) & (split_time < time) & (timeline.last_tiles <= _MOST_PARTS * timeline.free)
    width = width if filling is None else select(pays, width, whole_width)
    time = select(pays, split_time, time)
    if tiling.ping_pong:
        time = time + host.max(time - _THROTTLED_PS, 0) // 20
    return Estimate(time, width, Split(select(pays, split.helpers, 0), split.steps))


def ranked(job: Job, offered: list[Tiling], rank: int) -> Tiling:
    """Returns the quickest tiling for a `rank` of 0, the next quickest for 1, and so on."""
    if len(offered) == 1:
        return offered[0]
    # The target's usual count of multiprocessors leaves `prepare` one winner for fixed sizes. The device's would not.
    problem, table = _problem(job, host.traits().multiprocessors), table_of(job)
    estimates = (estimate(problem, tiling, table.costs[tiling.label]) for tiling in offered)
    # The low digits of each time hold its position, so that the least of them names the winner.
    times = [each.time * len(offered) + at for at, each in enumerate(estimates)]
    for _ in range(rank):
        least = host.min(*times)
        times = [select(time == least, _NEVER, time) for time in times]
    tiling: Tiling = offered[specialize(host.min(*times) % len(offered))]
    return tiling


def on_the_device(job: Job, tiling: Tiling) -> Estimate:
    """Returns the best width and split for the device's own count of multiprocessors. It adds no guard."""
    return estimate(_problem(job, host.multiprocessors()), tiling, table_of(job).costs[tiling.label])
