"""Functions of scalars that Triton lacks, or has with other results than PyTorch's."""

from __future__ import annotations

import triton
import triton.language as tl

from ... import language as ntl
from ...language import libdevice
from .checks import Tile


def quotient(a: Tile, b: Tile) -> Tile:
    """Returns `a / b` correctly rounded, which `/` is not in float32."""
    if a.dtype.is_fp32():
        return ntl.div_rn(a, b)
    return a / b


def root(x: Tile) -> Tile:
    if x.dtype.is_fp32():
        return ntl.sqrt_rn(x)
    return ntl.sqrt(x)


def truncated_remainder(a: Tile, b: Tile) -> Tile:
    if a.dtype.is_floating():
        return libdevice.fmod(a, b)
    return a % b


def _signs_differ(rest: Tile, b: Tile) -> Tile:
    return (rest != 0) & ((rest < 0) != (b < 0))


def remainder(a: Tile, b: Tile) -> Tile:
    rest = truncated_remainder(a, b)
    return ntl.where(_signs_differ(rest, b), rest + b, rest)


def truncated_quotient(a: Tile, b: Tile) -> Tile:
    if a.dtype.is_floating():
        return libdevice.trunc(quotient(a, b))
    return a // b


def floored_quotient(a: Tile, b: Tile) -> Tile:
    rest = truncated_remainder(a, b)
    step = _signs_differ(rest, b).to(a.dtype)
    if a.dtype.is_floating():
        # The floor of the rounded quotient would be one too many for 1 / 0.1.
        whole = quotient(a - rest, b) - step
        below = ntl.floor(whole)
        plain = quotient(a, b)
        return ntl.where(b == 0, plain, ntl.where(whole == 0, plain * 0, below + (whole - below > 0.5).to(a.dtype)))
    return a // b - step


def integer_power(base: Tile, exponent: Tile) -> Tile:
    square, bits = ntl.broadcast(base, exponent)
    power = ntl.zeros_like(square) + 1
    for _ in range(bits.dtype.primitive_bitwidth):
        power = ntl.where((bits & 1) != 0, power * square, power)
        square, bits = square * square, bits >> 1
    return ntl.where((exponent < 0) & (ntl.abs(base) != 1), 0, power)


@triton.jit
def larger(a, b):  # type: ignore[no-untyped-def]
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def smaller(a, b):  # type: ignore[no-untyped-def]
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def product(a, b):  # type: ignore[no-untyped-def]
    return a * b


def negated(x: Tile) -> Tile:
    """Triton's `-x` is `0 - x`, which gives a zero the wrong sign."""
    if x.dtype.is_floating():
        return x * -1
    return 0 - x


def sign(x: Tile) -> Tile:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def sigmoid(x: Tile) -> Tile:
    return 1 / (1 + ntl.exp(-x))


def relu(x: Tile) -> Tile:
    return ntl.where(x < 0, 0, x)


def silu(x: Tile) -> Tile:
    return x * sigmoid(x)


def gelu(x: Tile) -> Tile:
    if x.dtype.is_fp64():
        return 0.5 * x * (1 + ntl.erf(x * 0.7071067811865476))
    # Abramowitz and Stegun's 26.2.17 gives the normal tail within 7.5e-8, in half the instructions of erf.
    t = 1 / (1 + 0.2316419 * ntl.abs(x))
    series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    tail = series * ntl.exp2(-0.7213475204444817 * x * x - 1.3257480647361595)
    return x * ntl.where(x > 0, 1 - tail, tail)


def gelu_by_tanh(x: Tile) -> Tile:
    return x * sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))


def rounded_after_point(x: Tile, scale: Tile) -> Tile:
    return quotient(libdevice.rint(x * scale), scale)


def rounded_before_point(x: Tile, scale: Tile) -> Tile:
    return libdevice.rint(quotient(x, scale)) * scale
