"""The statistics that norms divide by, for the reduction engine: the root mean square, or the mean and the deviation.

A sum of squares can overflow float32 where every value is finite, and its root cannot. So these reductions keep roots.
A tile is first measured plainly. If that overflows, or finds a row nearly constant, it is measured again with care.
"""

from __future__ import annotations

import math

from ... import language as ntl
from ..core.checks import Tile
from ..reduce.engine import Reduction, Statistics, per_row

# Scaled by this, 2**31 of the largest squares fit in float32, and a sum that had overflowed is still far from 0.
_SHRINK = 2.0**-90
_NEARLY_CONSTANT = 2.0**-12  # a deviation below this share of the mean may be only the rounding error of that mean


def _any(flags: Tile) -> Tile:
    """Returns whether a flag is set for any row of the tile."""
    if len(flags.shape) == 0:
        return flags
    return ntl.max(flags.to(ntl.int32)) > 0


def _scale_for(root: Tile) -> Tile:
    """Returns what to multiply a row by before it is measured again, given the root of its squares."""
    return ntl.where(root < math.inf, 1.0, _SHRINK)


def read(x: Tile, residual: Tile = None) -> Tile:
    """Returns `x + residual` in float32, rounded as it is stored, so that fusing the addition changes no result."""
    if residual is None:
        return x.to(ntl.float32)
    return (x.to(ntl.float32) + residual.to(ntl.float32)).to(residual.dtype).to(ntl.float32)


def _root_of_squares(values: Tile, weights: Tile, factor: Tile) -> Statistics:
    """Returns `sqrt(sum(weights * values²) * factor)`."""
    root = ntl.sqrt(ntl.sum(weights * values * values, -1) * factor)
    if _any(root == math.inf):
        scaled = values * per_row(_scale_for(root))
        root = ntl.sqrt(ntl.sum(weights * scaled * scaled, -1) * factor) / _scale_for(root)
    return (root,)


def _root_mean_square(values: Tile, mask: Tile, size: Tile) -> Statistics:
    return _root_of_squares(values, 1.0, 1 / ntl.maximum(size, 1.0))


def _merge_root_mean_squares(shares: Tile, roots: Tile) -> Statistics:
    return _root_of_squares(roots, shares, 1.0)


def _weighted_moments(values: Tile, mask: Tile, within: Tile, weights: Tile, factor: Tile) -> Statistics:
    """Returns the mean and the deviation of values that each count `weights * factor`.

    If the values are the means of parts, `within` has the parts' own deviations. It takes two passes over the tile,
    since `mean(x²) - mean(x)²` would cancel.
    """

    def offsets(scale: Tile, center: Tile) -> Tile:
        return ntl.where(mask, values * scale - per_row(center), 0.0)

    def average(terms: Tile) -> Tile:
        # After a plain product, the compiler could go on with the unrounded value in one place and not in another.
        return ntl.fma(ntl.sum(weights * terms, -1), factor, 0.0)

    def deviation_about(scale: Tile, center: Tile) -> Tile:
        apart = offsets(scale, center)
        return ntl.sqrt(average(apart * apart if within is None else apart * apart + (within * scale) ** 2))

    mean = average(values)
    deviation = deviation_about(1.0, mean)
    if _any(~((deviation < math.inf) & (deviation >= ntl.abs(mean) * _NEARLY_CONSTANT))):
        scale = _scale_for(deviation)
        estimate = average(values * per_row(scale))
        # The offsets average to the estimate's rounding error. With that added, a constant row is exactly its mean.
        corrected = estimate + average(offsets(per_row(scale), estimate))
        mean, deviation = corrected / scale, deviation_about(per_row(scale), corrected) / scale
    return mean, deviation


def _moments(values: Tile, mask: Tile, size: Tile) -> Statistics:
    return _weighted_moments(values, mask, None, 1.0, 1 / ntl.maximum(size, 1.0))


def _merge_moments(shares: Tile, means: Tile, deviations: Tile) -> Statistics:
    return _weighted_moments(means, shares > 0, deviations, shares, 1.0)


ROOT_MEAN_SQUARE = Reduction(1, read, _root_mean_square, _merge_root_mean_squares)
MOMENTS = Reduction(2, read, _moments, _merge_moments)


def inverse(deviation: Tile, eps: Tile) -> Tile:
    """Returns `rsqrt(deviation² + eps)`, also where the square would overflow."""
    shrink = ntl.where(deviation > 2.0**60, 2.0**-65, 1.0)
    scaled = deviation * shrink
    return ntl.rsqrt(scaled * scaled + eps * shrink * shrink) * shrink


def standardized(values: Tile, mean: Tile, factor: Tile) -> Tile:
    """Returns `(values - mean) * factor` for each row. It subtracts halves, whose difference cannot overflow."""
    return (values * 0.5 - per_row(mean * 0.5)) * per_row(factor * 2)
