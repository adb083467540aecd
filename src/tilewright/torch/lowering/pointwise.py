"""Rules for elementwise operators."""

from __future__ import annotations

from ... import ops
from ...ops.core.checks import Operand
from ...trace.calls import rule
from ...trace.numbers import Scalar
from ...trace.tensor import SymTensor


@rule("add")
def add(input: Operand, other: Operand, *, alpha: Scalar = 1, out: SymTensor | None = None) -> SymTensor:
    result: SymTensor = ops.add(input, other, alpha=alpha, out=out)
    return result


@rule("mul", "multiply")
def mul(input: Operand, other: Operand, *, out: SymTensor | None = None) -> SymTensor:
    result: SymTensor = ops.mul(input, other, out=out)
    return result


# An operator with PyTorch's own signature is a rule as it stands.
for _name in ("sub", "div", "neg", "abs", "gt", "where"):
    rule(_name)(getattr(ops, _name))
