"""What the attention operators share: their options, and a softmax that is kept up to date as tiles of keys go by."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...errors import RefusedError
from ...trace import host
from ...trace.numbers import is_integer, is_number, specialize
from ..core import checks
from ..core.checks import Tile
from ..core.registry import HOPPER_MULTIPROCESSORS

LOG2_E = math.log2(math.e)
MASKED = -math.inf
LOWEST = -3.4e38  # a running maximum starts finite, so that masked scores need no care
LONGEST = 2**30  # of a sequence; positions are 32-bit, and a window is added to them
_LARGEST_HEAD = 256


@dataclass(frozen=True)
class Tiling:
    rows: int  # queries, or in decoding heads
    keys: int
    warps: int = 4
    stages: int = 2


class Rules(NamedTuple):
    """What makes a score, and which keys a query sees. These are a kernel's last parameters; None is absent."""

    scale: Any  # gives scores in units of log 2, or under a cap the argument of tanh
    cap: Any
    left: Any
    right: Any
    unit: Any  # stands for a positive scale that can wait until the exponential, where it costs nothing

    def given(self) -> list[Any]:
        return [value for value in self if value is not None]

    def declared(self) -> list[Tensor | None]:
        return [None if value is None else Tensor(0) for value in self]


def rules_of(size: int, scale: Any, softcap: Any, window_size: Any, causal: bool, biased: bool = False) -> Rules:
    if not (scale is None or is_number(scale)):
        raise RefusedError(f"scale must be a number or None, not a {scale.__class__.__name__}")
    if softcap is not None and not (is_number(softcap) and softcap >= 0):
        raise RefusedError("softcap must be a positive number, or 0 or None for no cap")
    is_pair = isinstance(window_size, tuple | list) and len(window_size) == 2
    if not is_pair or not all(is_integer(side) and side >= -1 for side in window_size):
        raise RefusedError("window_size must be a pair of ints (left, right), in which -1 means no limit")
    left, right = (None if side < 0 else host.min(side, LONGEST - 1) for side in window_size)
    right, scale = 0 if causal else right, size**-0.5 if scale is None else scale
    if softcap is not None and softcap > 0:
        return Rules(scale / softcap, softcap * LOG2_E, left, right, None)
    if biased or not scale > 0:
        return Rules(scale * LOG2_E, None, left, right, None)
    return Rules(None, None, left, right, scale * LOG2_E)


def head_sizes(query: Any, key: Any, value: Any) -> tuple[int, int]:
    """Of the keys and of the values, as constants. It checks what every layout has in common."""
    checks.tensor("query", query, dtypes=checks.FLOATS)
    checks.tensor("key", key, dtypes=(query.element,))
    checks.tensor("value", value, dtypes=(query.element,))
    if key.shape[-1] != query.shape[-1]:
        raise RefusedError(f"the head size of the query is {query.shape[-1]}, but that of the keys is {key.shape[-1]}")
    for size in (query.shape[-1], value.shape[-1]):
        if size < 1 or size > _LARGEST_HEAD:
            raise RefusedError(f"a head's size must be from 1 to {_LARGEST_HEAD}, but is {size}")
    return specialize(query.shape[-1]), specialize(value.shape[-1])


def group_of(heads: Any, key_heads: Any, enable_gqa: bool = True) -> Any:
    """How many query heads share a head of keys."""
    group = heads // host.max(key_heads, 1)
    if group * key_heads != heads:
        raise RefusedError(f"the query's {heads} heads are not a multiple of the {key_heads} heads of keys")
    if not enable_gqa and (key_heads != heads) & (key_heads != 1):
        raise RefusedError(f"the query has {heads} heads and the keys have {key_heads}. Pass enable_gqa=True.")
    return host.max(group, 1)


def width_of(size: int) -> int:
    """Of a tile that holds a head. Tensor cores multiply no fewer than 16 columns."""
    return max(int(triton.next_power_of_2(size)), 16)


def tilings(
    sizes: Sequence[int], itemsize: int, length: Any, rows: Any, masked: bool = False, lean: bool = False
) -> list[Tiling]:
    """For sequences of `length` queries, and `rows` queries in all the heads of all of them. The default is first.

    A `lean` kernel has no addresses, window or cap to hold in registers.
    """
    target, width = host.target(), width_of(max(sizes))
    if target.backend == "cpu":
        return [Tiling(16 if length <= 16 else 64, 64)]
    if itemsize == 4:
        return [Tiling(32, 32 if width <= 128 else 16)]
    if target.backend != "cuda" or int(target.architecture) not in (90, 100):  # the others have less shared memory
        return [Tiling(64, 64 if width <= 64 else 32, stages=2 if target.backend == "cuda" else 1)]
    if width > 128:
        return [Tiling(64, 32) if masked else Tiling(128, 64, 8)]
    small = Tiling(64, 64, 4, 2 if masked else 3)
    if masked or (length <= 64) | (rows < 512 * HOPPER_MULTIPROCESSORS):
        return [small]
    # With 4 warps, two programs share a multiprocessor, and one's softmax overlaps the other's products.
    if width == 128:
        return [*[Tiling(128, 64, 4, 2)] * lean, small, Tiling(128, 128, 8, 3)]
    return [Tiling(128, 64, 4, 3), Tiling(64, 128, 4, 3), small]


# ---- In kernels. `rules` has the fields of `Rules`, and positions count keys from the start of a sequence.


def first_seen(position: Tile, rules: Tile) -> Tile:
    _, _, left, _, _ = rules
    return 0 if left is None else ntl.maximum(position - left, 0)


def end_seen(position: Tile, length: Tile, rules: Tile) -> Tile:
    _, _, _, right, _ = rules
    return length if right is None else ntl.minimum(ntl.maximum(position + right + 1, 0), length)


def nothing_seen(rows: int, width: int) -> Tile:
    """For each query: its greatest score, the sum of its weights, and the weighted sum of its values."""
    return (
        ntl.full((rows,), LOWEST, ntl.float32),
        ntl.zeros((rows,), ntl.float32),
        ntl.zeros((rows, width), ntl.float32),
    )


def scores_of(queries: Tile, keys: Tile, rules: Tile) -> Tile:
    scale, cap, _, _, _ = rules
    products = ntl.dot(queries, ntl.trans(keys), input_precision="ieee")
    if cap is not None:
        return ntl.libdevice.tanh(products * scale) * cap
    return products if scale is None else products * scale


def fold(state: Tile, scores: Tile, values: Tile, rules: Tile) -> Tile:
    largest, weight, total = state
    _, _, _, _, unit = rules
    peak = ntl.maximum(largest, ntl.max(scores, 1) if unit is None else ntl.max(scores, 1) * unit)
    weights = ntl.exp2((scores if unit is None else scores * unit) - peak[:, None])
    shrink = ntl.exp2(largest - peak)
    summed = weight * shrink + ntl.sum(weights, 1)
    return peak, summed, ntl.dot(weights.to(values.dtype), values, total * shrink[:, None], input_precision="ieee")


def average(weight: Tile, total: Tile) -> Tile:
    return total * (1 / ntl.where(weight == 0, 1.0, weight))[:, None]


def attend(
    read: Callable[..., Any], first: Tile, last: Tile, length: Tile, rules: Tile, tiling: Tiling, width: int
) -> Tile:
    """The result for the queries at the positions from `first` to `last`.

    `read(i, used)` gives the scores and the values of tile i of the keys. `used` marks the keys that some query sees,
    and is None for a tile that all of them see whole.
    """
    _, _, left, _, _ = rules
    rows, block = tiling.rows, tiling.keys
    positions = first + ntl.arange(0, rows)[:, None]
    start, end = first_seen(first, rules), end_seen(last, length, rules)

    def at_an_edge(state: Tile, i: Tile) -> Tile:
        keys = i * block + ntl.arange(0, block)
        scores, values = read(i, keys < end if left is None else (keys >= start) & (keys < end))
        before = keys[None, :] < end_seen(positions, length, rules)
        seen = before if left is None else before & (keys[None, :] >= positions - left)
        return fold(state, ntl.where(seen, scores, MASKED), values, rules)

    largest, weight, total = nothing_seen(rows, width)
    stop = ntl.cdiv(end, block)
    whole_start = 0 if left is None else ntl.minimum(ntl.cdiv(first_seen(last, rules), block), stop)
    whole_stop = ntl.maximum(end_seen(first, length, rules) // block, whole_start)
    if left is not None:
        for i in range(start // block, whole_start):
            largest, weight, total = at_an_edge((largest, weight, total), i)
    for i in range(whole_start, whole_stop):
        scores, values = read(i, None)
        largest, weight, total = fold((largest, weight, total), scores, values, rules)
    for i in range(whole_stop, stop):
        largest, weight, total = at_an_edge((largest, weight, total), i)
    return average(weight, total)
