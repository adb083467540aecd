"""Elementwise comparisons, tests and bit operations."""

from __future__ import annotations

import math
from typing import Any

from ... import language as ntl
from ...errors import RefusedError
from ...plan.dtypes import DTYPES
from ...trace.numbers import is_number
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import Operand
from ..core.promotion import boolean, check_fits, dtype_of, result_type
from ..core.registry import operator
from .engine import apply, result_for, run


def _refuse_floats(*operands: Operand) -> None:
    if (dtype := result_type(operands)).is_floating_point:
        raise RefusedError(f"it takes integers and bools, not {dtype}")


@operator
def eq(input: Operand, other: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """`input == other`, compared in their common dtype."""
    return apply("eq", lambda a, b: a == b, input, other, out=out, rounds=True, dtype=boolean)


@operator
def ne(input: Operand, other: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """`input != other`, compared in their common dtype."""
    return apply("ne", lambda a, b: a != b, input, other, out=out, rounds=True, dtype=boolean)


@operator
def lt(input: Operand, other: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """`input < other`, compared in their common dtype."""
    return apply("lt", lambda a, b: a < b, input, other, out=out, rounds=True, dtype=boolean)


@operator
def le(input: Operand, other: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """`input <= other`, compared in their common dtype."""
    return apply("le", lambda a, b: a <= b, input, other, out=out, rounds=True, dtype=boolean)


@operator
def gt(input: Operand, other: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """`input > other`, compared in their common dtype."""
    return apply("gt", lambda a, b: a > b, input, other, out=out, rounds=True, dtype=boolean)


@operator
def ge(input: Operand, other: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """`input >= other`, compared in their common dtype."""
    return apply("ge", lambda a, b: a >= b, input, other, out=out, rounds=True, dtype=boolean)


@operator
def isinf(input: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """Whether an element is infinite."""
    return apply("isinf", lambda x: ntl.abs(x) == math.inf, input, out=out, to_float=True, dtype=boolean)


@operator
def isnan(input: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """Whether an element is NaN."""
    return apply("isnan", lambda x: x != x, input, out=out, dtype=boolean)


@operator
def signbit(input: SymTensor, *, out: SymTensor | None = None) -> Any:
    """Whether the sign bit is set, as it is in -0.0."""
    checks.tensor("input", input)
    # A GPU drops the sign of a NaN that it widens.
    return lt(input.view(DTYPES[f"int{input.element.bits}"]) if input.is_floating_point() else input, 0, out=out)


@operator
def bitwise_and(input: Operand, other: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """`input & other`, of integers or bools."""
    _refuse_floats(input, other)
    return apply("bitwise_and", lambda a, b: a & b, input, other, out=out)


@operator
def bitwise_or(input: Operand, other: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """`input | other`, of integers or bools."""
    _refuse_floats(input, other)
    return apply("bitwise_or", lambda a, b: a | b, input, other, out=out)


@operator
def bitwise_not(input: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """`~input`, of integers or bools."""
    _refuse_floats(input)
    if dtype_of(input) is boolean:
        return apply("logical_not", lambda x: x == 0, input, out=out)
    return apply("bitwise_not", lambda x: ~x, input, out=out)


@operator
def where(condition: SymTensor, input: Operand, other: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """`input` where the bool tensor `condition` holds, and `other` elsewhere."""
    checks.tensor("condition", condition, dtypes=[boolean])
    check_fits(dtype := result_type([input, other]), input, other)
    out = result_for([input, other, condition], dtype, out)
    run("where", ntl.where, [(condition, ()), (input, (dtype,)), (other, (dtype,))], out)
    return out


@operator
def masked_fill(input: SymTensor, mask: SymTensor, value: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """`input`, with `value` where the bool tensor `mask` holds. `value` is a number or a 0-D tensor of any dtype."""
    checks.tensor("input", input)
    checks.tensor("mask", mask, dtypes=[boolean])
    if not is_number(value):
        checks.tensor("value", value, [0])
    check_fits(dtype := input.element, value)
    out = result_for([input, mask], dtype, out)
    run("where", ntl.where, [(mask, ()), (value, (dtype,)), (input, (dtype,))], out)
    return out
