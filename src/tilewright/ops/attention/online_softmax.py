"""The loop that all portable attention kernels share: a softmax that is updated as tiles of keys go by.

Everything here runs inside a kernel. `options` has the fields of `ScoreOptions`, and a position counts keys from the
start of a sequence. The softmax's state holds, for each query, its greatest score so far, the sum of its weights, and
the weighted sum of its values.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from __future__ import annotations

import math
from collections.abc import Callable

import triton
import triton.language as tl

from ... import language as ntl
from ..core.checks import Tile
from ..core.tiles import TileConfig

MASKED = -math.inf
LOWEST = -(2 - 2**-23) * 2.0**127  # the least float32: a running maximum that starts finite never gives inf - inf
_LOWEST, _LN_2 = tl.constexpr(LOWEST), tl.constexpr(math.log(2))


@triton.jit
def scale_and_shift(row_max, log2_scale):
    """Returns a and b for each row, such that score * a - b is (score - row_max) * log2_scale in one multiply-add.

    That leaves the rounding error of row_max * log2_scale in the exponent, which would overflow for huge scores. Such
    rows are scaled by a nearby power of two, which makes no error. Their scores are whole numbers far apart, so the
    change moves a weight no more than the scores' own rounding does.
    """
    natural_scale = tl.cast(log2_scale * _LN_2, tl.float32)
    power_of_two = (natural_scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    row_scale = tl.where(tl.abs(row_max * log2_scale) < 2.0**25, log2_scale, power_of_two)
    return row_scale, tl.maximum(row_max * row_scale, _LOWEST)


@triton.jit
def softmax_weights(scores, row_max, log2_scale, exact: tl.constexpr):
    """Returns 2 ** ((scores - row_max) * log2_scale). Unless `exact`, the exponent takes one fused multiply-add."""
    if exact:
        return tl.exp2((scores - row_max[:, None]) * log2_scale)
    else:
        row_scale, shift = scale_and_shift(row_max, log2_scale)
        return tl.exp2(scores * row_scale[:, None] - shift[:, None])


@triton.jit
def log_sum_exp(row_max, row_sum, log2_scale):
    """Returns the natural logarithm of the sum of each query's exponentials, which is -inf if it has seen no key."""
    return tl.where(row_sum == 0, -float("inf"), row_max * (log2_scale * _LN_2) + tl.log(row_sum))


def first_visible(position: Tile, options: Tile) -> Tile:
    """Returns the first key that the query at `position` sees."""
    _, _, left, _, _ = options
    return 0 if left is None else ntl.maximum(position - left, 0)


def end_of_visible(position: Tile, length: Tile, options: Tile) -> Tile:
    """Returns one more than the last key that the query at `position` sees, in a sequence of `length` keys."""
    _, _, _, right, _ = options
    return length if right is None else ntl.minimum(ntl.maximum(position + right + 1, 0), length)


def initial_state(rows: int, width: int) -> Tile:
    """Returns the state of `rows` queries that have seen no key."""
    return (
        ntl.full((rows,), LOWEST, ntl.float32),
        ntl.zeros((rows,), ntl.float32),
        ntl.zeros((rows, width), ntl.float32),
    )


def compute_scores(queries: Tile, keys: Tile, options: Tile, key_scale: Tile = None) -> Tile:
    """Returns the scores of a tile of queries and a tile of keys, before any mask or bias."""
    tanh_scale, scale, _, _, _ = options
    unscaled = ntl.dot(queries, ntl.trans(keys), input_precision="ieee")
    products = unscaled if key_scale is None else unscaled * key_scale
    capped = products if tanh_scale is None else ntl.libdevice.tanh(products * tanh_scale)
    return capped if scale is None else capped * scale


def apply_mask(scores: Tile, mask: Tile, is_bias: bool) -> Tile:
    """Returns the scores under a tile of a mask. A bias of -inf hides a key whatever its score."""
    if not is_bias:
        return ntl.where(mask, scores, MASKED)
    bias = mask.to(ntl.float32)
    return ntl.where(bias == MASKED, MASKED, scores + bias)


def update_state(state: Tile, scores: Tile, values: Tile, options: Tile, factors: Tile = None) -> Tile:
    """Returns the state after one more tile of keys. `factors` are those of dropout."""
    old_max, old_sum, accumulator = state
    _, scale, _, _, log2_scale = options
    row_max = ntl.maximum(old_max, ntl.max(scores, 1))
    weights = softmax_weights(scores, row_max, log2_scale, True if scale is not None else values.dtype == ntl.float32)
    rescale = ntl.exp2((old_max - row_max) * log2_scale)
    row_sum = old_sum * rescale + ntl.sum(weights, 1)
    rescaled = accumulator * rescale[:, None]
    kept = weights if factors is None else weights * factors
    return row_max, row_sum, ntl.dot(kept.to(values.dtype), values, rescaled, input_precision="ieee")


def normalize(row_sum: Tile, accumulator: Tile) -> Tile:
    """Returns the weighted mean of the values, or zeros for a query that has seen no key."""
    return accumulator * (1 / ntl.where(row_sum == 0, 1.0, row_sum))[:, None]


def attend(
    read: Callable[[Tile, Tile], Tile],
    first: Tile,
    last: Tile,
    length: Tile,
    options: Tile,
    config: TileConfig,
    width: int,
) -> Tile:
    """Returns the final state of the queries at the positions from `first` to `last`.

    `read(i, used)` gives the scores, the values and the dropout factors or None, of tile i of the keys. `used` marks
    the keys that some query sees, and is None for a tile that all of them see whole. Only the other tiles, at the
    window's edges, pay for a mask.
    """
    _, _, left, _, _ = options
    block_n = config.block_n
    positions = first + ntl.arange(0, config.block_m)[:, None]
    start, end = first_visible(first, options), end_of_visible(last, length, options)

    def masked_step(state: Tile, i: Tile) -> Tile:
        keys = i * block_n + ntl.arange(0, block_n)
        scores, values, factors = read(i, keys < end if left is None else (keys >= start) & (keys < end))
        before_end = keys[None, :] < end_of_visible(positions, length, options)
        visible = before_end if left is None else before_end & (keys[None, :] >= positions - left)
        return update_state(state, ntl.where(visible, scores, MASKED), values, options, factors)

    row_max, row_sum, accumulator = initial_state(config.block_m, width)
    stop = ntl.cdiv(end, block_n)
    whole_start = 0 if left is None else ntl.minimum(ntl.cdiv(first_visible(last, options), block_n), stop)
    whole_stop = ntl.maximum(end_of_visible(first, length, options) // block_n, whole_start)
    if left is not None:
        for i in range(start // block_n, whole_start):
            row_max, row_sum, accumulator = masked_step((row_max, row_sum, accumulator), i)
    for i in range(whole_start, whole_stop):
        scores, values, factors = read(i, None)
        row_max, row_sum, accumulator = update_state((row_max, row_sum, accumulator), scores, values, options, factors)
    for i in range(whole_stop, stop):
        row_max, row_sum, accumulator = masked_step((row_max, row_sum, accumulator), i)
    return row_max, row_sum, accumulator
