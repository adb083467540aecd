"""Dropout of attention weights. The backward pass draws the same numbers again, whatever its tiles are."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ...arrange.frontend.tensor import Tensor
from ...errors import RefusedError
from ...plan.dtypes import float32, int64
from ...trace.numbers import Scalar, is_integer, is_number, select
from ..core import checks
from ..core.checks import Operand


class Dropout(NamedTuple):
    """A kernel's parameters for dropout. All are None if there is none."""

    seed: Operand | None = None
    threshold: Scalar | None = None  # a weight is kept if its draw of 16 bits is at least this
    kept_scale: Scalar | None = None

    def arguments(self) -> list[Operand]:
        """Returns what a launch passes."""
        return [value for value in self if value is not None]

    def parameters(self) -> list[Tensor | None]:
        """Returns how `make` declares them."""
        return [None if self.seed is None else Tensor(0, dtype=dtype) for dtype in (int64, float32, float32)]


def checked_dropout(p: Scalar, seed: Operand | None) -> Dropout:
    """Checks an operator's `dropout_p` and `seed`, and returns them in the form that kernels take."""
    if not is_number(p) or not (p >= 0) & (p <= 1):
        raise RefusedError(f"dropout_p must be a number from 0 to 1, not {p}")
    if p == 0:
        return Dropout()
    if seed is None:
        raise RefusedError("dropout needs seed=, an int or a 0-D int64 tensor, and a new one for each call")
    if not is_integer(seed):
        checks.tensor("seed", seed, [0], [int64])
    return Dropout(seed, p * 2.0**16, 1 / select(p < 1, 1.0 - p, 1.0))


@triton.jit
def dropout_factors(seed, threshold, kept_scale, sequence, head, rows, first_key, block_n: tl.constexpr):
    """Returns 0 or `kept_scale` for the queries at `rows`, and `block_n` keys from `first_key`, a multiple of 8.

    Philox counts by sequence, head, query and group of eight keys, and each of those keys takes 16 of its 128 bits.
    """
    groups = first_key // 8 + tl.arange(0, block_n // 8)
    zeros = tl.zeros((rows.shape[0], block_n // 8), tl.uint32)
    a, b, c, d = tl.philox(
        seed,
        zeros + groups[None, :].to(tl.uint32),
        zeros + rows[:, None].to(tl.uint32),
        zeros + tl.cast(head, tl.uint32),
        zeros + tl.cast(sequence, tl.uint32),
    )
    words = tl.join(tl.join(a, b), tl.join(c, d))
    draws = tl.reshape(tl.join(words & 0xFFFF, words >> 16), (rows.shape[0], block_n))
    return tl.where(draws >= (threshold + 0.5).to(tl.uint32), kept_scale, 0.0)
