"""The online softmax of the Hopper kernel. It does not look for the maximum of each tile of scores.

Weights are taken relative to a *base*, which starts as the row's maximum in the first tile. They may exceed 1, and
only if they grow too large does a warp raise its bases, rescale what it has, and weigh the tile again. The usual step
thus has no maximum, no shuffle and no rescaling, which would be a third of its instructions.

A true maximum has the weight 1, which rounding to 16 bits leaves alone. To be as accurate, a warp that meets weights
which could dominate a row notes what rounding added to them, and divides by that too.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

from __future__ import annotations

from typing import NamedTuple

from ....backends.triton_compat.gluon import gl, jit
from ...core.checks import Tile
from ..online_softmax import LOWEST, log_sum_exp, scale_and_shift
from .pipeline import ROWS

_LOWEST = gl.constexpr(LOWEST)
_MAX_WEIGHT = gl.constexpr(2.0**15)  # float16 holds it


class Softmax(NamedTuple):
    """The state of a consumer's rows. Each row has four partial sums, one in each thread that holds part of it."""

    base: Tile
    scale: Tile  # a weight is 2 ** (score * scale - shift)
    shift: Tile
    sums: Tile
    rounding: Tile


@jit
def _thread_sums(weights):
    return gl.sum(gl.sum(weights.reshape([ROWS, weights.shape[1] // 8, 4, 2]), 1), 2)


@jit
def _scale_rows(tile, factors):
    return tile * gl.convert_layout(factors, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@jit
def _weigh(scores, scale, shift, dtype: gl.constexpr):
    """Returns the sums of the weights, and the weights rounded to `dtype`, each pair in the first of two int32s.

    LLVM would carry 16-bit values around the loop one to a register, and spend an instruction on joining each pair.
    """
    weights = gl.exp2(scores * scale[:, None] - shift[:, None])
    convert: gl.constexpr = "cvt.rn.bf16x2.f32" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32"
    pack: gl.constexpr = convert + " $0, $3, $2; mov.b32 $1, 0;"
    return _thread_sums(weights), gl.inline_asm_elementwise(pack, "=r,=r,f,f", [weights], gl.int32, False, 2)


@jit
def unpack_weights(pairs, dtype: gl.constexpr):
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pairs], dtype.value, True, 2)


@jit
def _any_in_warp(sums, limits):
    """Returns whether any of a warp's partial sums is over its limit, as a scalar that may differ between warps.

    Gluon's reductions would go through shared memory. Here the braces carry a predicate from a tile to a scalar.
    """
    compare: gl.constexpr = "{ .reg .pred over; setp.gt.f32 over, $2, $4; setp.gt.or.f32 over, $3, $5, over;"
    vote: gl.constexpr = "vote.sync.any.pred over, over, -1; selp.b32 $0, 1, 0, over; }"
    gl.inline_asm_elementwise(compare, "=r,=r,f,f,f,f", [sums, limits], gl.int32, False, 2)
    return gl.inline_asm_elementwise(vote, "=r", [], gl.int32, False, 1) != 0


@jit
def start_softmax(scores, log2_scale, dtype: gl.constexpr):
    """Returns the state after the first tile of scores, and that tile's packed weights."""
    base = gl.maximum(gl.max(scores, 1), _LOWEST)
    scale, shift = scale_and_shift(base, log2_scale)
    sums, pairs = _weigh(scores, scale, shift, dtype)
    return Softmax(base, scale, shift, sums, gl.zeros_like(sums)), pairs


@jit
def update_softmax(state, scores, accumulator, log2_scale, dtype: gl.constexpr):
    """Returns the state after one more tile, that tile's packed weights, and the accumulator on their scale."""
    base, scale, shift, sums, rounding = state
    added, pairs = _weigh(scores, scale, shift, dtype)
    # A weight may dominate if it is over 1, and a thread's part of the tile outweighs its parts of all earlier ones.
    if _any_in_warp(added, gl.minimum(gl.maximum(4 * sums, 1.0), _MAX_WEIGHT)):
        if _any_in_warp(added, gl.to_tensor(_MAX_WEIGHT)):
            base = gl.maximum(base, gl.max(scores, 1))
            rescale = gl.exp2((state.base - base) * log2_scale)
            sums, rounding = _scale_rows(sums, rescale), _scale_rows(rounding, rescale)
            accumulator = _scale_rows(accumulator, rescale)
            scale, shift = scale_and_shift(base, log2_scale)
            added, pairs = _weigh(scores, scale, shift, dtype)
        else:
            rounding += _thread_sums(unpack_weights(pairs, dtype).to(gl.float32)) - added
    return Softmax(base, scale, shift, sums + added, rounding), pairs, accumulator


@jit
def _row_sums(state, sums):
    return gl.convert_layout(gl.sum(sums, 1), state.base.type.layout, assert_trivial=True)


@jit
def normalize(state, accumulator):
    """Returns the weighted mean of the values, or zeros for a query that has seen no key."""
    total = _row_sums(state, state.sums + state.rounding)
    return _scale_rows(accumulator, 1 / gl.where(total == 0, 1.0, total))


@jit
def final_log_sum_exp(state, log2_scale):
    return log_sum_exp(state.base, _row_sums(state, state.sums), log2_scale)
