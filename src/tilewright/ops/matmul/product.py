"""One matrix product with its epilogue: what the operators describe, and every implementation carries out."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ...plan.dtypes import int8
from ...trace.numbers import Scalar, Size
from ...trace.tensor import SymTensor
from ..core import scalars

ACTIVATIONS = {"relu": scalars.relu, "silu": scalars.silu, "gelu": scalars.gelu, "gelu_tanh": scalars.gelu_by_tanh}

# "tf32" rounds float32 inputs for the tensor cores. "promoted" moves the sums of float8 inputs to float32 at each step.
# "widened" multiplies 8-bit inputs as float16, on a GPU that lacks their dtype. float8_e4m3fn is then given as uint8.
Precision = Literal["full", "tf32", "promoted", "widened"]
SCALE_BLOCK = 128  # the side of the blocks that `Product.block_scales` apply to
# The last two sizes of a tensor of the epilogue: "M" and "N", or 1 where it broadcasts.
OperandShape = tuple[str | int, str | int]


class Signature(NamedTuple):
    """What a kernel must know of a product when it is built, apart from the tile sizes."""

    batch_rank: int
    integer: bool
    operands: tuple[OperandShape | None, ...] = (None,) * 4  # for scale_a, scale_b, bias and residual
    numbers: tuple[bool, bool] = (False, False)  # whether there is an alpha, and a beta
    activation: str | None = None
    block_scaled: bool = False


@dataclass(frozen=True)
class Product:
    """out = activation(alpha * scale_a * scale_b * (left @ right.mT) + beta * bias) + residual

    `left` is (..., M, K) and `right` is (..., N, K), with the batch of `out`. The other tensors broadcast to `out`.

    A single matrix may have `block_scales`, which multiply the factors. Those of `left` are (M, blocks along K), and
    those of `right` are (blocks along N, blocks along K).
    """

    left: SymTensor
    right: SymTensor
    out: SymTensor
    scale_a: SymTensor | None = None
    scale_b: SymTensor | None = None
    bias: SymTensor | None = None
    residual: SymTensor | None = None
    alpha: Scalar | None = None
    beta: Scalar | None = None
    activation: str | None = None
    precision: Precision = "full"
    block_scales: tuple[SymTensor, SymTensor] | None = None

    @property
    def sizes(self) -> tuple[Size, Size, Size, Size]:
        """The number of matrices in the batch, M, N and K."""
        *batch, m, k = self.left.shape
        return math.prod(batch), m, self.right.shape[-2], k

    @property
    def operands(self) -> list[SymTensor | None]:
        """scale_a, scale_b, bias and residual, each with the rank of `out`."""
        given = self.scale_a, self.scale_b, self.bias, self.residual
        return [t if t is None else t[(None,) * (self.out.ndim - t.ndim)] for t in given]

    def transposed(self) -> Product:
        """Returns the same work with the roles of `left` and `right` exchanged, which writes to `out.mT`."""
        assert not self.block_scales, "the two factors have blocks of different shapes"
        scale_a, scale_b, bias, residual = (t if t is None else t.mT for t in self.operands)
        swapped = replace(self, left=self.right, right=self.left, out=self.out.mT)
        return replace(swapped, scale_a=scale_a, scale_b=scale_b, bias=bias, residual=residual)

    def signature(self) -> Signature:
        shapes = tuple(
            t if t is None else (1 if t.shape[-2] == 1 else "M", 1 if t.shape[-1] == 1 else "N") for t in self.operands
        )
        numbers = self.alpha is not None, self.beta is not None
        integer, block_scaled = self.left.element is int8, self.block_scales is not None
        return Signature(self.out.ndim - 2, integer, shapes, numbers, self.activation, block_scaled)

    def epilogue_arguments(self) -> list[SymTensor | Scalar]:
        """Returns the arguments that follow `out` in a kernel with this product's signature."""
        tensors = [t.expand(*self.out.shape[:-2], *t.shape[-2:]) for t in self.operands if t is not None]
        return [*tensors, *(number * 1.0 for number in (self.alpha, self.beta) if number is not None)]
