"""Rules for elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import math
from typing import Any

from ... import language as ntl
from ... import ops
from ...errors import RefusedError
from ...language import libdevice
from ...ops.core import scalars
from ...ops.core.checks import Operand, Tile
from ...ops.core.promotion import boolean, result_type
from ...ops.core.registry import operator
from ...ops.pointwise.engine import apply
from ...plan.dtypes import as_dtype
from ...trace.calls import rule
from ...trace.numbers import Scalar
from ...trace.tensor import SymTensor
from .declare import library_rules, scalar_rule

_GREATEST = {"float16": 65504.0, "bfloat16": 2.0**128 - 2.0**120, "float32": 2.0**128 - 2.0**104}

library_rules(
    """add sub/subtract mul/multiply div/divide/true_divide remainder neg/negative abs/absolute clamp/clip round sign
    sgn maximum minimum fmax sqrt sin cos tanh cosh acosh/arccosh atan/arctan bitwise_and bitwise_or bitwise_not""",
    writes_out=True,
)
library_rules("exp log rsqrt pow", writes_out=True, autocast="float32 on GPUs")
library_rules("eq ne/not_equal lt/less le/less_equal gt/greater ge/greater_equal isinf isnan signbit")

# ---- Arithmetic


@rule("positive")
def positive(input: SymTensor) -> SymTensor:
    return input


@rule("rsub")
def rsub(input: Operand, other: Operand, *, alpha: Scalar = 1) -> SymTensor:
    return ops.sub(other, input, alpha=alpha)


@rule("floor_divide")
def floor_divide(input: Operand, other: Operand, *, out: SymTensor | None = None) -> SymTensor:
    return ops.div(input, other, rounding_mode="floor", out=out)


@rule("fmod")
@operator
def fmod(input: Operand, other: Operand, *, out: SymTensor | None = None) -> SymTensor:
    return apply("fmod", scalars.truncated_remainder, input, other, rounds=True, out=out)


@rule("square", autocast="float32 on GPUs")
def square(input: SymTensor, *, out: SymTensor | None = None) -> SymTensor:
    return ops.pow(input, 2, out=out)


@rule("clamp_min")
def clamp_min(input: SymTensor, min: Operand, *, out: SymTensor | None = None) -> SymTensor:
    return ops.clamp(input, min, out=out)


@rule("clamp_max")
def clamp_max(input: SymTensor, max: Operand, *, out: SymTensor | None = None) -> SymTensor:
    return ops.clamp(input, None, max, out=out)


@rule("addcmul")
@operator
def addcmul(
    input: SymTensor, tensor1: SymTensor, tensor2: SymTensor, *, value: Scalar = 1, out: SymTensor | None = None
) -> SymTensor:
    return apply("addcmul", lambda x, a, b, k: x + k * a * b, input, tensor1, tensor2, parameters=[value], out=out)


@rule("addcdiv")
@operator
def addcdiv(
    input: SymTensor, tensor1: SymTensor, tensor2: SymTensor, *, value: Scalar = 1, out: SymTensor | None = None
) -> SymTensor:
    operands = input, tensor1, tensor2
    return apply("addcdiv", _plus_quotient, *operands, parameters=[value], to_float=True, out=out)


def _plus_quotient(x: Tile, a: Tile, b: Tile, k: Tile) -> Tile:
    return x + scalars.quotient(k * a, b)


@scalar_rule("lerp")
def lerp(input: Tile, end: Tile, weight: Tile) -> Tile:
    """Starts from the nearer end, so that the weights 0 and 1 are exact."""
    return ntl.where(ntl.abs(weight) < 0.5, input + weight * (end - input), end - (end - input) * (1 - weight))


@rule("nan_to_num")
@operator
def nan_to_num(
    input: SymTensor, nan: Scalar | None = None, posinf: Scalar | None = None, neginf: Scalar | None = None
) -> SymTensor:
    if not input.is_floating_point():
        return input.clone()
    top = _GREATEST.get(input.element.name, math.nextafter(math.inf, 0))
    given = [usual if value is None else value for value, usual in ((nan, 0.0), (posinf, top), (neginf, -top))]
    return apply("nan_to_num", _finite, input, parameters=given, out=None)


def _finite(x: Tile, nan: Tile, high: Tile, low: Tile) -> Tile:
    return ntl.where(x != x, nan, ntl.where(x == math.inf, high, ntl.where(x == -math.inf, low, x)))


def _rounding(names: str, function: Tile) -> None:
    @scalar_rule(names, to_float=False)
    def rounded(input: Tile) -> Tile:
        if input.dtype.is_floating():
            return function(input)
        return input


_rounding("floor", ntl.floor)
_rounding("ceil", ntl.ceil)
_rounding("trunc fix", libdevice.trunc)
scalar_rule("frac")(lambda input: input - libdevice.trunc(input))
scalar_rule("fmin", to_float=False)(lambda input, other: ntl.where((input <= other) | (other != other), input, other))
scalar_rule("copysign")(lambda input, other: libdevice.copysign(input, other))

# ---- Functions of floats


def _from_libdevice(groups: str, autocast: Any = None) -> None:
    def enter(function: Tile, names: str) -> None:
        scalar_rule(names, autocast=autocast)(lambda input: function(input))

    for group in groups.split():
        enter(getattr(libdevice, group.partition("/")[0]), group.replace("/", " "))


_from_libdevice("exp2/special_exp2 asinh/arcsinh atanh/arctanh erf/special_erf erfc/special_erfc lgamma")
_from_libdevice(
    "expm1/special_expm1 log1p/special_log1p log2 log10 tan sinh asin/arcsin acos/arccos erfinv/special_erfinv",
    "float32 on GPUs",
)
scalar_rule("reciprocal", autocast="float32 on GPUs")(
    lambda input: scalars.quotient(ntl.full((), 1, input.dtype), input)
)
scalar_rule("atan2 arctan2")(lambda input, other: libdevice.atan2(input, other))
scalar_rule("hypot")(lambda input, other: libdevice.hypot(input, other))


@scalar_rule("xlogy special_xlogy")
def xlogy(input: Tile, other: Tile) -> Tile:
    return ntl.where((input == 0) & (other == other), 0, input * libdevice.log(other))


@scalar_rule("logaddexp")
def logaddexp(input: Tile, other: Tile) -> Tile:
    gap = ntl.where(input == other, 0, ntl.abs(input - other))  # equal infinities have no gap
    return scalars.larger(input, other) + libdevice.log1p(libdevice.exp(-gap))


# ---- Tests and logic

scalar_rule("isfinite", dtype=boolean)(lambda input: ntl.abs(input) < math.inf)
scalar_rule("isposinf", dtype=boolean)(lambda input: input == math.inf)
scalar_rule("isneginf", dtype=boolean)(lambda input: input == -math.inf)
scalar_rule("logical_not", to_float=False, dtype=boolean)(lambda input: input == 0)
scalar_rule("logical_and", to_float=False, dtype=boolean)(lambda input, other: (input != 0) & (other != 0))
scalar_rule("logical_or", to_float=False, dtype=boolean)(lambda input, other: (input != 0) | (other != 0))
scalar_rule("logical_xor", to_float=False, dtype=boolean)(lambda input, other: (input != 0) != (other != 0))


def _is_close(a: Tile, b: Tile, rtol: Tile, atol: Tile, equal_nan: Tile) -> Tile:
    near = (ntl.abs(a - b) <= atol + rtol * ntl.abs(b)) & (ntl.abs(a - b) < math.inf)
    return (a == b) | near | ((equal_nan != 0) & (a != a) & (b != b))


@rule("isclose")
@operator
def isclose(
    input: SymTensor, other: SymTensor, rtol: Scalar = 1e-5, atol: Scalar = 1e-8, equal_nan: bool = False
) -> SymTensor:
    if not input.is_floating_point():  # float32 would make neighbouring integers equal
        input, other = input.to("float64"), other.to("float64")
    return apply("isclose", _is_close, input, other, parameters=[rtol, atol, equal_nan], dtype=boolean, out=None)


def _bitwise(name: str, function: Tile) -> None:
    def body(input: Operand, other: Operand, *, out: SymTensor | None = None) -> SymTensor:
        if (dtype := result_type([input, other])).is_floating_point:
            raise RefusedError(f"it takes integers and bools, not {dtype}")
        return apply(name, function, input, other, out=out)

    body.__name__ = name
    rule(name)(operator(body))


def _is_within_width(shift: Tile) -> Tile:
    return (shift >= 0) & (shift < shift.dtype.primitive_bitwidth)


_bitwise("bitwise_xor", lambda a, b: a ^ b)
_bitwise("bitwise_left_shift", lambda a, b: ntl.where(_is_within_width(b), a << b, 0))
_bitwise("bitwise_right_shift", lambda a, b: ntl.where(_is_within_width(b), a >> b, 0 - (a < 0).to(a.dtype)))

# ---- Casts


def _cast_to(dtype: str) -> Any:
    return lambda input, *, memory_format=None: input.to(dtype, memory_format=memory_format)


_CASTS = {"double": "float64", "long": "int64", "int": "int32", "short": "int16", "char": "int8", "byte": "uint8"}
for _name, _dtype in (_CASTS | {"bool": "bool"}).items():
    rule(_name)(_cast_to(_dtype))


@rule("type_as")
def type_as(input: SymTensor, other: SymTensor) -> SymTensor:
    return input.to(other.element)


@rule("type")
def type_(input: SymTensor, dtype: Any, non_blocking: bool = False) -> SymTensor:
    return input.to(as_dtype(dtype))


@rule("is_complex")
def is_complex(input: SymTensor) -> bool:
    return False
