"""Elementwise arithmetic."""

from __future__ import annotations

from typing import Any

from ... import language as ntl
from ...errors import RefusedError
from ...language import libdevice
from ...trace.numbers import Scalar, is_integer, is_number
from ...trace.tensor import SymTensor
from ..core import scalars
from ..core.checks import Operand
from ..core.promotion import boolean, check_fits, dtype_of, result_type
from ..core.registry import operator
from .engine import apply

_DIVISIONS = {None: scalars.quotient, "trunc": scalars.truncated_quotient, "floor": scalars.floored_quotient}


def _refuse_bools(*operands: Operand) -> None:
    if result_type(operands) is boolean:
        raise RefusedError("it is not defined for bools. Use the bitwise operators, or cast them.")


@operator
def add(input: Operand, other: Operand, *, alpha: Scalar = 1, out: SymTensor | None = None) -> SymTensor:
    """`input + alpha * other`."""
    return apply("add", lambda a, b, alpha: a + alpha * b, input, other, parameters=[alpha], out=out)


@operator
def sub(input: Operand, other: Operand, *, alpha: Scalar = 1, out: SymTensor | None = None) -> SymTensor:
    """`input - alpha * other`."""
    _refuse_bools(input, other)
    return apply("sub", lambda a, b, alpha: a - alpha * b, input, other, parameters=[alpha], out=out)


@operator
def mul(input: Operand, other: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """`input * other`."""
    return apply("mul", lambda a, b: a * b, input, other, out=out)


@operator
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None, out: SymTensor | None = None) -> SymTensor:
    """`input / other`, or with `rounding_mode` its "trunc" or "floor". An integer rounded by 0 gives any value."""
    if rounding_mode not in _DIVISIONS:
        raise RefusedError(f"rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}")
    return apply("div", _DIVISIONS[rounding_mode], input, other, to_float=not rounding_mode, out=out)


@operator
def remainder(input: Operand, other: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """Python's `input % other`, which has the sign of `other`. An integer modulo 0 gives any value."""
    return apply("remainder", scalars.remainder, input, other, out=out, rounds=True)


@operator
def neg(input: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """`-input`."""
    _refuse_bools(input)
    return apply("neg", scalars.negated, input, out=out)


@operator
def abs(input: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """The magnitude."""
    return apply("abs", ntl.abs, input, out=out)


@operator
def pow(input: Operand, exponent: Operand, *, out: SymTensor | None = None) -> Any:
    """`input ** exponent`. For integers, a negative exponent must come in a tensor, and truncates the result."""
    if is_number(exponent) and exponent == 2:
        return apply("square", lambda x, _: x * x, input, exponent, out=out)
    if result_type([input, exponent]).is_floating_point:
        if is_number(exponent) and exponent == 0.5:
            return sqrt(input, out=out)
        return apply("pow", libdevice.pow, input, exponent, rounds=True, out=out)
    if not isinstance(exponent, SymTensor) and exponent < 0:
        raise RefusedError("integers cannot be raised to a negative power. Cast them to a float.")
    return apply("pow", scalars.integer_power, input, exponent, out=out)


@operator
def clamp(
    input: Operand, min: Operand | None = None, max: Operand | None = None, *, out: SymTensor | None = None
) -> Any:
    """`minimum(maximum(input, min), max)`. Each bound is a number, a tensor or `None`."""
    if min is None and max is None:
        raise RefusedError("give min, max or both")
    check_fits(result_type([value for value in (input, min, max) if value is not None]), min, max)
    if min is None or max is None:
        return minimum(input, max, out=out) if min is None else maximum(input, min, out=out)
    return apply("clamp", lambda x, low, high: scalars.smaller(scalars.larger(x, low), high), input, min, max, out=out)


@operator
def round(input: Operand, *, decimals: int = 0, out: SymTensor | None = None) -> SymTensor:
    """Rounds to `decimals` places, with ties to even. For integers, `decimals` must be 0."""
    is_float = dtype_of(input).is_floating_point
    if decimals == 0:
        return apply("round", libdevice.rint if is_float else lambda x: x, input, out=out)
    if not is_float or not is_integer(decimals) or not -308 <= decimals <= 308:
        raise RefusedError("decimals needs a floating-point input, and must be an int from -308 to 308")
    function = scalars.rounded_after_point if decimals > 0 else scalars.rounded_before_point
    return apply("round", function, input, parameters=[10.0 ** (decimals if decimals > 0 else -decimals)], out=out)


@operator
def sign(input: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """-1, 0 or 1. A NaN gives 0."""
    return apply("sign", scalars.sign, input, out=out)


@operator
def sgn(input: Operand, *, out: SymTensor | None = None) -> Any:
    """`sign`, since there are no complex dtypes."""
    return sign(input, out=out)


@operator
def maximum(input: Operand, other: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """The larger, or NaN if either is."""
    check_fits(result_type([input, other]), input, other)
    return apply("maximum", scalars.larger, input, other, out=out)


@operator
def minimum(input: Operand, other: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """The smaller, or NaN if either is."""
    check_fits(result_type([input, other]), input, other)
    return apply("minimum", scalars.smaller, input, other, out=out)


@operator
def fmax(input: Operand, other: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """The larger, or the one that is not NaN."""
    check_fits(result_type([input, other]), input, other)
    return apply("fmax", lambda a, b: ntl.where((a >= b) | (b != b), a, b), input, other, out=out)


@operator
def exp(input: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """e to the power of `input`."""
    return apply("exp", libdevice.exp, input, out=out, to_float=True)


@operator
def log(input: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """The natural logarithm."""
    return apply("log", libdevice.log, input, out=out, to_float=True)


@operator
def sqrt(input: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """The square root."""
    return apply("sqrt", scalars.root, input, out=out, to_float=True)


@operator
def rsqrt(input: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """`1 / sqrt(input)`."""
    return apply("rsqrt", libdevice.rsqrt, input, out=out, to_float=True)


@operator
def sin(input: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """The sine, of radians."""
    return apply("sin", libdevice.sin, input, out=out, to_float=True)


@operator
def cos(input: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """The cosine, of radians."""
    return apply("cos", libdevice.cos, input, out=out, to_float=True)


@operator
def tanh(input: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """The hyperbolic tangent."""
    return apply("tanh", libdevice.tanh, input, out=out, to_float=True)


@operator
def cosh(input: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """The hyperbolic cosine."""
    return apply("cosh", libdevice.cosh, input, out=out, to_float=True)


@operator
def acosh(input: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """The inverse of `cosh`; NaN below 1."""
    return apply("acosh", libdevice.acosh, input, out=out, to_float=True)


@operator
def atan(input: Operand, *, out: SymTensor | None = None) -> SymTensor:
    """The inverse tangent, in radians."""
    return apply("atan", libdevice.atan, input, out=out, to_float=True)
