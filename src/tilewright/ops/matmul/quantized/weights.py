"""The format of a quantized matrix, which is that of one expert in `grouped_matmul`, and the checks of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from triton import cdiv

from ....errors import RefusedError
from ....plan.dtypes import DTYPES, int8, uint8
from ....trace import host
from ....trace.numbers import specialize
from ....trace.tensor import SymTensor
from ...core import checks

FLOAT8 = DTYPES["float8_e4m3fn"], DTYPES["float8_e5m2"]
GROUP_MULTIPLE = 16


class Format(NamedTuple):
    """What a kernel must know of a quantized matrix when it is built."""

    bits: int
    group_size: int  # how many neighbours in a row share a scale, or 0 for the whole row
    has_zeros: bool
    middle: int  # the level that stands for 0 if there are no zeros


@dataclass(frozen=True)
class QuantizedWeight:
    """The (N, K) matrix `(levels - zeros) * scales`.

    With 4 bits, a byte of `levels` has two neighbours in a row, and a byte of `zeros` two neighbouring rows, low first.
    """

    levels: SymTensor
    scales: SymTensor
    zeros: SymTensor | None
    format: Format

    @property
    def tensors(self) -> list[SymTensor]:
        return [self.levels, self.scales, *([] if self.zeros is None else [self.zeros])]


def checked_weight(
    input: SymTensor, weight: SymTensor, scales: SymTensor | None, zeros: SymTensor | None
) -> QuantizedWeight | None:
    """Returns the matrix that a linear layer's arguments stand for, or None if it is not quantized."""
    if scales is None:
        host.require(zeros is None, "zeros need scales beside them")
        if isinstance(weight, SymTensor) and weight.element in (int8, uint8, *FLOAT8):
            raise RefusedError(f"weight must be of the input's dtype or have scales, but is {weight.element}")
        return None
    checks.tensor("input", input, range(1, 16), checks.FLOATS)
    checks.tensor("a weight that has scales", weight, 2, (int8, uint8, *FLOAT8))
    checks.tensor("scales", scales, (1, 2), checks.FLOATS)
    checks.shape("scales", scales, (weight.shape[0], *scales.shape[1:]))
    scales = scales if scales.ndim == 2 else scales[:, None]
    host.require((input.shape[-1] > 0) | (scales.shape[1] == 1), "empty rows have one scale each")
    return QuantizedWeight(weight, scales, zeros, checked_format(input, weight, scales, zeros))


def checked_format(input: SymTensor, weight: SymTensor, scales: SymTensor, zeros: SymTensor | None) -> Format:
    """Returns the format of a quantized matrix, or of a batch of them. `scales` has the rank of `weight`."""
    (*batch, rows, stored), depth, groups = weight.shape, input.shape[-1], scales.shape[-1]
    bits = 4 if weight.element is uint8 and stored != depth else 8
    if stored * (8 // bits) != depth:
        raise RefusedError(f"a {weight.element} weight of {weight.shape} does not suit an input of {input.shape}")
    checks.shape("scales", scales, (*batch, rows, groups))
    if groups != 1 and (groups == 0 or depth % (GROUP_MULTIPLE * groups)):
        raise RefusedError(f"rows of {depth} cannot be divided into {groups} groups of a multiple of {GROUP_MULTIPLE}")
    if zeros is not None:
        host.require(weight.element not in FLOAT8, "a float8 weight takes no zeros")
        checks.tensor("zeros", zeros, weight.ndim, (weight.element,))
        checks.shape("zeros", zeros, (*batch, cdiv(rows * bits, 8), groups))
    group_size = 0 if groups == 1 else specialize(depth // groups)
    return Format(bits, group_size, zeros is not None, 1 << bits - 1 if weight.element is uint8 else 0)
