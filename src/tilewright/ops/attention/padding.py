"""Padding masks, which are the same for every query. A small kernel finds which keys each one leaves visible.

Attention then skips the keys outside that span, and reads the mask only for tiles in which it changes something.
"""

from __future__ import annotations

import functools

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import make
from ...trace import host
from ...trace.numbers import Condition, guard
from ...trace.tensor import SymTensor
from ..core.checks import Tile
from .online_softmax import LOWEST, MASKED
from .options import ScoreOptions

_BLOCK = 1024
_NEGLIGIBLE = 1e38  # a key whose bias is this far below another's has no weight


def _has_equal_rows(mask: SymTensor) -> Condition:
    equal: Condition = (mask.stride(-2) == 0) | (mask.shape[-2] == 1)
    return equal


def without_repeated_rows(mask: SymTensor | None) -> SymTensor | None:
    """Drops the dimension of the queries if they all have the same row. A kernel then loads a row, and not a tile."""
    if mask is None or not guard(_has_equal_rows(mask), "the mask is the same for all queries"):
        return mask
    return mask._with((*mask.shape[:-2], mask.shape[-1]), (*mask.stride()[:-2], mask.stride(-1)))


def is_padding(mask: SymTensor) -> bool:
    """Returns whether a mask of (batch, heads, queries, keys) has one contiguous row for all of its queries."""
    return mask.ndim == 4 and guard(_has_equal_rows(mask) & (mask.stride(-1) == 1), "the mask is for padding")


def _arrangement(mask: Tensor, spans: Tensor, counter: Tensor) -> tuple[Tensor, ...]:
    return mask, spans.tile((1, 1, -1)), counter


def _application(is_bias: bool, sees_all: bool, mask: Tile, spans: Tile, counter: Tile) -> None:
    batch, head = spans[0, 0, 0].offsets(0), spans[0, 0, 0].offsets(1)
    length = ntl.cast(mask.source.shape[2], ntl.int32)

    def read(first: Tile) -> Tile:
        keys = first + ntl.arange(0, _BLOCK)
        row = mask.source[batch, head, keys]
        return keys, ntl.where(keys < length, row.to(ntl.float32) if is_bias else ntl.where(row, 0.0, MASKED), MASKED)

    # The least float is a common mask, but it only hides a key from a query that also sees one with a greater bias.
    largest = ntl.full((), LOWEST, ntl.float32)
    if is_bias and sees_all:
        for first in range(0, length, _BLOCK):
            largest = ntl.maximum(largest, ntl.max(read(first)[1], 0))
    start, end = length, length * 0
    for first in range(0, length, _BLOCK):
        keys, bias = read(first)
        hidden = bias <= largest - _NEGLIGIBLE
        start = ntl.minimum(start, ntl.min(ntl.where(hidden, length, keys), 0))
        end = ntl.maximum(end, ntl.max(ntl.where(hidden, 0, keys + 1), 0))
    start, plain_end = ntl.minimum(start, end), end
    for first in range(start, end, _BLOCK):
        keys, bias = read(first)
        plain_end = ntl.minimum(plain_end, ntl.min(ntl.where(bias == 0, end, keys), 0))
    spans.source[batch, head, 0] = start
    spans.source[batch, head, 1] = plain_end
    spans.source[batch, head, 2] = end
    counter.source[batch + head] = 0


def find_key_spans(mask: SymTensor, options: ScoreOptions) -> tuple[SymTensor, SymTensor]:
    """Returns a tensor of (batch, heads, 4), and a counter at zero for a kernel that hands out its work dynamically.

    A row has the first visible key, the first from there on that the mask changes, and one more than the last visible.
    """
    spans, counter = host.empty((*mask.shape[:2], 4), "int32"), host.empty((1,), "int32")
    sees_all = options.left is None and options.right is None
    kernel = make(
        _arrangement,
        functools.partial(_application, mask.is_floating_point(), sees_all),
        (Tensor(shape=("batch", "heads", None)), Tensor(shape=("batch", "heads", 4)), Tensor(1)),
        kernel_name="find_key_spans",
        num_warps=4,
    )
    kernel(mask[:, :, 0], spans, counter)
    return spans, counter
