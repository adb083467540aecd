"""Top-k and top-p sampling, with no sort.

Both keep the logits from some level up: the highest level at which their count reaches k, or their weight reaches p of
the whole. A round of the search measures 16 levels in every part of a row, and so settles four bits. Nothing is added
atomically, so a result depends on the arguments alone.

The k greatest logits lie in the k groups that have the greatest maxima. Parts are made of the groups on that shortlist,
so with a small k most parts are empty.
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
from ...plan.dtypes import bfloat16, float16, float32, int32, int64
from ...trace import host
from ...trace.numbers import is_integer, is_number
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import FLOATS, Application, Operand, Tile
from ..core.dimensions import block_size_for
from ..core.registry import operator
from .keys import sort_key

_PART, _LEVELS, _LARGEST_VOCABULARY = 2048, 16, 2**20
_GROUP = _PART // _LEVELS  # logits; a part has as many groups as levels, so that their measures have one shape
_NO_GROUP = _LARGEST_VOCABULARY // _GROUP
_LOWEST, _HIGHEST = -(2**31), 2**31 - 1
_ROUNDS = {bfloat16: 4, float16: 5, float32: 8}  # enough for the bits of a float32 that each can set


def _values(logits: Tile) -> tuple[Tile, Tile]:
    """Returns the logits as a float32 vector with -inf for NaN and padding, and their mask."""
    x = logits.to(ntl.float32)
    present = ntl.broadcast_to(logits.mask, x.shape)
    return ntl.reshape(ntl.where(present & (x == x), x, -math.inf), (x.numel,)), ntl.reshape(present, (x.numel,))


def _places(groups: Tile) -> Tile:
    return groups[:, None] * _GROUP + ntl.arange(0, _GROUP)[None, :]


def _weights(x: Tile, largest: Tile, temperature: Tile) -> Tile:
    cooled = ntl.exp((x - largest) * (1 / temperature.to(ntl.float32)))
    return ntl.where(x == largest, 1.0, ntl.where((temperature > 0) & (x > -math.inf), cooled, 0.0))


def _levels(base: Tile, digits: Tile, step: Tile) -> Tile:
    return ntl.minimum(base + digits.to(ntl.int64) * step, _HIGHEST).to(ntl.int32)


def _digit(sums: Tile, goal: Tile) -> Tile:
    """Returns the highest of a round's levels that keeps something and reaches the goal, or else its lowest."""
    totals = ntl.sum(sums, 0)
    return ntl.max(ntl.where((totals >= goal) & (totals > 0), ntl.arange(0, _LEVELS), 0), 0)


def _column(sums: Tile, digit: Tile) -> Tile:
    return ntl.sum(sums, 1, where=ntl.arange(0, _LEVELS)[None, :] == digit)


def _top_p_goal(first_sums: Tile, top_p: Tile) -> Tile:
    return ntl.where(top_p < 1, top_p * ntl.sum(_column(first_sums, 0), 0), math.inf)


def _top_k_goal(top_k: Tile) -> Tile:
    return ntl.where(top_k > 0, top_k.to(ntl.float32), math.inf)


def _start(part: Tile, new_base: Tile, new_sums: Tile, new_maxima: Tile) -> None:
    new_maxima.store(ntl.max(ntl.reshape(_values(part)[0], (_LEVELS, _GROUP)), 1))
    new_base.store(_LOWEST)
    new_sums.store(ntl.zeros(new_sums.shape, ntl.float32))


def _shortlist(logits: Tile, maxima: Tile, top_k: Tile, peak: Tile, shortlist: Tile) -> None:
    """Lists those groups in order, and then one that is past the end of the row."""
    x, present = _values(maxima)
    keys, level = sort_key(x, float32), ntl.full((), _LOWEST, ntl.int64)
    for bit in range(31, 15, -1):  # any lower level would do as well
        higher = level + (ntl.full((), 1, ntl.int64) << bit)
        count = ntl.sum((present & (keys >= higher.to(ntl.int32))).to(ntl.float32), 0)
        level = ntl.where(count >= _top_k_goal(top_k), higher, level)
    chosen, group = (present & (keys >= level.to(ntl.int32))).to(ntl.int32), ntl.arange(0, x.shape[0])
    rank = ntl.cumsum(chosen, 0)
    place = ntl.where(chosen > 0, rank - 1, ntl.sum(chosen, 0) + group - rank)
    shortlist.source[peak.offsets(0), place // _LEVELS, place % _LEVELS] = ntl.where(chosen > 0, group, _NO_GROUP)
    peak.store(ntl.max(x, 0))


def _measured(keys: Tile, amounts: Tile, level: Tile, step: Tile, digit: int = 0, bit: int = 1) -> Tile:
    """What each 8 neighbours add to each level, with an axis for each bit of its digit. It all stays within threads."""
    if bit < _LEVELS:
        low = _measured(keys, amounts, level, step, digit, 2 * bit)
        return ntl.join(low, _measured(keys, amounts, level, step, digit + bit, 2 * bit))
    kept = keys >= _levels(level, ntl.full((), digit, ntl.int32), step)
    return ntl.sum(ntl.reshape(ntl.where(kept, amounts, 0.0), (_PART // 8, 8)), 1)


def _round(
    logits: Tile,
    groups: Tile,
    peak: Tile,
    temperature: Tile,
    top_k: Tile,
    top_p: Tile,
    first_sums: Tile,
    base: Tile,
    sums: Tile,
    step: Tile,
    stage: Tile,
    new_step: Tile,
    new_base: Tile,
    new_sums: Tile,
) -> None:
    """`stage` is below 0 while counting, and 0 in the first round that weighs, which leaves `first_sums`."""
    level = _levels(base, _digit(sums, ntl.where(stage > 0, _top_p_goal(first_sums, top_p), _top_k_goal(top_k))), step)
    listed, found = groups.load(), ntl.zeros(new_sums.shape, ntl.float32)
    if ntl.min(listed, 0) < _NO_GROUP:
        x, present = _values(logits.source[peak.offsets(0), _places(listed)])
        amounts = ntl.where(present, ntl.where(stage < 0, 1.0, _weights(x, peak, temperature)), 0.0)
        measured = _measured(sort_key(x, float32), amounts, level, new_step)
        found = ntl.reshape(ntl.sum(measured, 0), (_LEVELS,))
    new_base.store(level)
    new_sums.store(found)


def _pick_by_weight(weights: Tile, fraction: Tile) -> Tile:
    """Returns the index at which the running total passes a fraction of the whole. It never has a weight of 0."""
    reached = ntl.cumsum(weights, 0) - weights <= fraction * ntl.sum(weights, 0)
    return ntl.max(ntl.where(reached & (weights > 0), ntl.arange(0, weights.shape[0]), 0), 0)


def _draw(
    logits: Tile,
    shortlist: Tile,
    peak: Tile,
    temperature: Tile,
    top_p: Tile,
    first_sums: Tile,
    base: Tile,
    sums: Tile,
    step: Tile,
    seed: Tile,
    offset: Tile,
    out: Tile,
) -> None:
    row, count = out.offsets(0).to(ntl.uint32), offset.to(ntl.int64)
    for_part, within, _, _ = ntl.philox(
        seed.to(ntl.int64), count.to(ntl.uint32), (count >> 32).to(ntl.uint32), row, row * 0
    )
    unit = ntl.where(temperature > 0, 2.0**-24, 0.0)
    digit = _digit(sums, _top_p_goal(first_sums, top_p))
    part = _pick_by_weight(_column(sums, digit), (for_part >> 8).to(ntl.float32) * unit)
    places = _places(shortlist.source[out.offsets(0), part, ntl.arange(0, _LEVELS)])
    x, present = _values(logits.source[out.offsets(0), places])
    weights = ntl.where(
        present & (sort_key(x, float32) >= _levels(base, digit, step)), _weights(x, peak, temperature), 0.0
    )
    drawn = _pick_by_weight(weights, (within >> 8).to(ntl.float32) * unit)
    out.store(ntl.sum(ntl.reshape(places, (_PART,)), 0, where=ntl.arange(0, _PART) == drawn))


@functools.lru_cache(maxsize=256)
def _kernel(application: Application, most: int, names: tuple[str, ...], ranks: tuple[int, ...]) -> Kernel:
    """A program has one part of a row, or else a row. It reads all of the row's measures, and writes its own."""

    def arrangement(*operands: Tensor) -> tuple[Tensor, ...]:
        across = operands[1].shape[1] if application in (_start, _round) else 1

        def arranged(name: str, tensor: Tensor) -> Tensor:
            if name in ("logits", "shortlist", "new_base") or not tensor.ndim:
                return tensor
            if name in ("groups", "new_sums", "new_maxima"):
                tiles = tensor.tile((1, 1, _LEVELS)).squeeze(2)
                tiles.dtype = tiles.dtype.squeeze((0, 1))
                return tiles
            tiles = tensor.tile((1, _PART) if name == "part" else (1, most, _LEVELS)[: tensor.ndim])
            tiles.dtype = tiles.dtype.squeeze(0)
            return (
                tiles if name == "part" else tiles[(slice(None), *[0] * (tensor.ndim - 1), None)].expand((-1, across))
            )

        return tuple(map(arranged, names, operands))

    tensors = [Tensor(shape=("rows", "parts", _LEVELS)[:rank]) for rank in ranks[1:]]
    options: dict[str, Any] = {"kernel_name": f"sample{application.__name__}", "num_warps": 4, "schedule": "pointers"}
    return make(arrangement, application, [Tensor(shape=("rows", None)), *tensors], **options)


def _setting(name: str, value: Any, logits: SymTensor, integer: bool = False) -> Any:
    if is_integer(value) or (is_number(value) and not integer):
        return value * 1 if integer else value * 1.0
    checks.tensor(name, value, dtypes=(int64, int32) if integer else FLOATS)
    if value.ndim:
        checks.shape(name, value, logits.shape[:-1])
    return value.flatten() if value.ndim else value


def _counter(name: str, value: Any) -> Any:
    if is_integer(value):
        return value
    checks.tensor(name, value, dtypes=(int64,))
    if value.numel() != 1:
        raise RefusedError(f"{name} must have one element, but has the shape {value.shape}")
    return value[(0,) * value.ndim]


@operator
def sample(
    logits: SymTensor,
    temperature: Operand = 1.0,
    top_k: Operand = 0,
    top_p: Operand = 1.0,
    *,
    seed: Operand,
    offset: Operand = 0,
    out: SymTensor | None = None,
) -> SymTensor:
    """Draws an int64 index from `softmax(logits / temperature)` in each row of up to 2**20, among its `top_k` greatest
    (all, if 0) and then the fewest of those that hold `top_p` of their weight. Ties are all kept, NaN counts as -inf,
    and temperature 0 is greedy. The settings may be tensors with a value for each row. `seed` and `offset`, ints or
    int64 tensors, fix the draw: change one each time.
    """
    checks.tensor("logits", logits, range(1, 17), FLOATS)
    count, vocabulary = math.prod(logits.shape[:-1]), logits.shape[-1]
    if not (vocabulary > 0) & (vocabulary <= _LARGEST_VOCABULARY):
        raise RefusedError(f"a row must have from 1 to {_LARGEST_VOCABULARY} logits, but has {vocabulary}")
    out = checks.output(out, logits.shape[:-1], int64, (logits, temperature, top_k, top_p, seed, offset))
    temperature, top_p = _setting("temperature", temperature, logits), _setting("top_p", top_p, logits)
    top_k = _setting("top_k", top_k, logits, integer=True)
    if is_number(temperature) and not (temperature >= 0) & (temperature < math.inf):
        raise RefusedError(f"temperature must be finite and not negative, but is {temperature}")
    if is_number(top_p) and not (top_p >= 0) & (top_p <= 1):
        raise RefusedError(f"top_p must be from 0 to 1, but is {top_p}")
    x, parts = logits.reshape(count, vocabulary), triton.cdiv(vocabulary, _PART)
    most = block_size_for(parts, _LARGEST_VOCABULARY // _PART, 64)

    def run(application: Application, *operands: Operand) -> None:
        ranks = tuple(operand.ndim if isinstance(operand, SymTensor) else 0 for operand in operands)
        _kernel(application, most, application.__code__.co_varnames[: len(ranks)], ranks)(*operands)

    def measures() -> tuple[Any, Any]:
        return host.empty((count, parts), int32), host.empty((count, parts, _LEVELS), float32)

    steps = [2 ** (28 - 4 * done) for done in range(_ROUNDS[x.element])]
    counting = [] if is_number(top_k) and (top_k <= 0) | (top_k >= vocabulary) else steps
    weighing = steps[:1] if is_number(top_p) and top_p == 1 else steps
    peak, (base, sums), step = host.empty(count, float32), measures(), 0
    maxima, groups = host.empty(sums.shape, float32), host.empty(sums.shape, int32)
    run(_start, x, base, sums, maxima)
    run(_shortlist, x, maxima, top_k, peak, groups)
    first_sums = sums
    for stage, new_step in enumerate([*counting, *weighing], -len(counting)):
        new = measures()
        state = first_sums, base[:, 0], sums, step
        run(_round, x, groups, peak, temperature, top_k, top_p, *state, stage, new_step, *new)
        (base, sums), step = new, new_step
        first_sums = sums if stage <= 0 else first_sums
    direct = out.ndim < 2 or out.is_contiguous()
    to = out.view(count) if direct else host.empty(count, int64)
    counters = _counter("seed", seed), _counter("offset", offset)
    run(_draw, x, groups, peak, temperature, top_p, first_sums, base[:, 0], sums, step, *counters, to)
    if not direct:
        out.copy_(to.view(out.shape))
    return out
