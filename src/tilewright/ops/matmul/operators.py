"""The public matrix products. Each checks its arguments, describes a `Product` and hands it to `dispatch.multiply`.

Sums are in float32, and float32 inputs keep all their bits unless `allow_tf32` is given.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from triton import cdiv

from ... import ops
from ...errors import RefusedError
from ...plan.dtypes import DTYPES, as_dtype, bfloat16, float32, int8, uint8
from ...trace import host
from ...trace.layouts import all_of, view_strides
from ...trace.numbers import Scalar, Size, guard
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.broadcasting import broadcast_argument, broadcast_shapes
from ..core.registry import operator_with
from .dispatch import IMPLEMENTATIONS, launch_matrix_vector, multiply, pick, suits_matrix_vector
from .product import ACTIVATIONS, SCALE_BLOCK, Precision, Product
from .quantized.dispatch import dequantized, launch_streamed, streams
from .quantized.weights import QuantizedWeight, checked_weight

_ANY_RANK = range(1, 16)  # a split product needs one more dimension
_FLOAT8 = tuple(dtype for name, dtype in DTYPES.items() if name.startswith("float8"))
_E4M3 = DTYPES["float8_e4m3fn"]
_Ranks = int | Iterable[int] | None


def _check_factors(names: str, a: SymTensor, b: SymTensor, a_ranks: _Ranks, b_ranks: _Ranks) -> None:
    """Checks that both are float tensors of one dtype. `names` has their names, with a space between."""
    first, second = names.split()
    checks.tensor(first, a, a_ranks, checks.FLOATS)
    checks.tensor(second, b, b_ranks, (a.element,))


def _check_inner_sizes(names: str, a: SymTensor, b: SymTensor, k_of_a: Size, k_of_b: Size) -> None:
    if k_of_a != k_of_b:
        first, second = names.split()
        raise RefusedError(
            f"the sizes to sum over differ: {k_of_a} in {first} and {k_of_b} in {second} ({a.shape} and {b.shape})"
        )


def _precision(a: SymTensor, allow_tf32: bool) -> Precision:
    return "tf32" if allow_tf32 and a.element is float32 and "tf32" in host.traits().tensor_core_dtypes else "full"


def _projection(x: SymTensor, weight: SymTensor, out: SymTensor, residual: SymTensor | None = None) -> Product:
    """Returns the product of the rows of `x`, whatever its rank, with those of one matrix.

    The dimensions before the last become one if the strides allow it, and otherwise stay a batch.
    """
    rows = math.prod(x.shape[:-1])
    tensors = [t for t in (x, out, residual) if t is not None]
    if all(view_strides(t.shape, t.stride(), (rows, t.shape[-1])) is not None for t in tensors):
        x, out = x.view(rows, x.shape[-1]), out.view(rows, out.shape[-1])
        residual = None if residual is None else residual.view(rows, residual.shape[-1])
    return Product(x, weight.expand(*x.shape[:-2], *weight.shape), out, residual=residual)


@operator_with(IMPLEMENTATIONS)
def matmul(input: SymTensor, other: SymTensor, *, allow_tf32: bool = False, out: SymTensor | None = None) -> SymTensor:
    """The product of matrices or vectors. Dimensions before the last two are a batch, and broadcast."""
    _check_factors("input other", input, other, _ANY_RANK, _ANY_RANK)
    left, right = input if input.ndim > 1 else input[None], other.mT if other.ndim > 1 else other[None]
    _check_inner_sizes("input other", input, other, left.shape[-1], right.shape[-1])
    batch = broadcast_shapes([left.shape[:-2], right.shape[:-2]], "the batches of input and other")
    sizes = *batch, *input.shape[-2:-1], *other.shape[-1:] * (other.ndim > 1)
    out = checks.output(out, sizes, input.element, (input, other))
    matrices = out if other.ndim > 1 else out[..., None]
    matrices = matrices if input.ndim > 1 else matrices[..., None, :]
    if right.ndim == 2:
        product = _projection(left, right, matrices)
    else:
        product = Product(left.expand(*batch, -1, -1), right.expand(*batch, -1, -1), matrices)
    multiply(replace(product, precision=_precision(input, allow_tf32)))
    return out


def _gemm(
    names: str,
    c: SymTensor | None,
    a: SymTensor,
    b: SymTensor,
    beta: Scalar,
    alpha: Scalar,
    allow_tf32: bool,
    out: SymTensor | None,
) -> SymTensor:
    """Returns beta * c + alpha * a @ b, where `b` is a vector or has the batch of `a`. `names` are theirs, c first."""
    addend, factors = names.split(maxsplit=1)
    right = b.mT if b.ndim > 1 else b[None]
    _check_inner_sizes(factors, a, b, a.shape[-1], right.shape[-1])
    checks.number("alpha", alpha)
    checks.number("beta", beta)
    if not all_of(m == n for m, n in zip(a.shape[:-2], right.shape[:-2], strict=True)):
        raise RefusedError(f"the batches of {factors.replace(' ', ' and ')} differ ({a.shape} and {b.shape})")
    sizes = *a.shape[:-1], *b.shape[-1:] * (b.ndim > 1)
    if c is not None:
        checks.tensor(addend, c, dtypes=(a.element,))
        broadcast_argument(addend, c, sizes)
    out = checks.output(out, sizes, a.element, (a, b), (c,))
    column = (...,) if b.ndim > 1 else (..., None)
    product = Product(a, right, out[column], precision=_precision(a, allow_tf32))
    if c is not None and beta != 0:
        product = replace(product, bias=c[column], beta=beta)
    multiply(product if alpha == 1 else replace(product, alpha=alpha))
    return out


@operator_with(IMPLEMENTATIONS)
def mm(input: SymTensor, mat2: SymTensor, *, allow_tf32: bool = False, out: SymTensor | None = None) -> SymTensor:
    """The product of two matrices."""
    _check_factors("input mat2", input, mat2, 2, 2)
    return _gemm("- input mat2", None, input, mat2, 0, 1, allow_tf32, out)


@operator_with(IMPLEMENTATIONS)
def bmm(input: SymTensor, mat2: SymTensor, *, allow_tf32: bool = False, out: SymTensor | None = None) -> SymTensor:
    """The products of two equal batches of matrices."""
    _check_factors("input mat2", input, mat2, 3, 3)
    return _gemm("- input mat2", None, input, mat2, 0, 1, allow_tf32, out)


@operator_with(IMPLEMENTATIONS)
def addmm(
    input: SymTensor,
    mat1: SymTensor,
    mat2: SymTensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    allow_tf32: bool = False,
    out: SymTensor | None = None,
) -> SymTensor:
    """`beta * input + alpha * mat1 @ mat2`. `input` broadcasts, may be `out`, and is not read if `beta` is 0."""
    checks.tensor("input", input)
    _check_factors("mat1 mat2", mat1, mat2, 2, 2)
    return _gemm("input mat1 mat2", input, mat1, mat2, beta, alpha, allow_tf32, out)


@operator_with(IMPLEMENTATIONS)
def addmv(
    input: SymTensor, mat: SymTensor, vec: SymTensor, *, beta: float = 1, alpha: float = 1, out: SymTensor | None = None
) -> SymTensor:
    """`beta * input + alpha * mat @ vec`. `input` broadcasts, may be `out`, and is not read if `beta` is 0."""
    checks.tensor("input", input)
    _check_factors("mat vec", mat, vec, 2, 1)
    return _gemm("input mat vec", input, mat, vec, beta, alpha, False, out)


@operator_with(IMPLEMENTATIONS)
def gemm(
    a: SymTensor,
    b: SymTensor,
    c: SymTensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    trans_a: bool = False,
    trans_b: bool = False,
    allow_tf32: bool = False,
    out: SymTensor | None = None,
) -> SymTensor:
    """`alpha * a @ b + beta * c` for matrices or equal batches of them, with `a` or `b` transposed first if asked.

    `c` broadcasts, and is not read if `beta` is 0. Pass `out=c` to update it in place, as BLAS does.
    """
    _check_factors("a b", a, b, _ANY_RANK[1:], getattr(a, "ndim", None))
    return _gemm("c a b", c, a.mT if trans_a else a, b.mT if trans_b else b, beta, alpha, allow_tf32, out)


def _check_weight(
    input: SymTensor, weight: SymTensor, scales: SymTensor | None, zeros: SymTensor | None
) -> QuantizedWeight | None:
    """Checks that `weight` suits `input`. Returns it with its scales if it is quantized, and otherwise None."""
    if (quantized := checked_weight(input, weight, scales, zeros)) is None:
        _check_factors("input weight", input, weight, _ANY_RANK, 2)
        _check_inner_sizes("input weight", input, weight, input.shape[-1], weight.shape[1])
    return quantized


def _linear(
    input: SymTensor,
    weight: SymTensor,
    bias: SymTensor | None,
    activation: str | None,
    residual: SymTensor | None,
    out: SymTensor | None,
    *others: SymTensor | None,
) -> tuple[Product, SymTensor]:
    """Checks a linear layer's epilogue, and returns its product and its result. `others` are its other inputs."""
    if activation is not None and activation not in ACTIVATIONS:
        raise RefusedError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    sizes = *input.shape[:-1], weight.shape[0]
    for name, value, wanted in (("bias", bias, sizes[-1:]), ("residual", residual, sizes)):
        if value is not None:
            checks.tensor(name, value, dtypes=(input.element,))
            checks.shape(name, value, wanted)
    out = checks.output(out, sizes, input.element, (input, weight, bias, *others), (residual,))
    return replace(_projection(input, weight, out, residual), bias=bias, activation=activation), out


@operator_with(IMPLEMENTATIONS, later="scales zeros")
def linear(
    input: SymTensor,
    weight: SymTensor,
    bias: SymTensor | None = None,
    *,
    activation: str | None = None,
    residual: SymTensor | None = None,
    scales: SymTensor | None = None,
    zeros: SymTensor | None = None,
    allow_tf32: bool = False,
    out: SymTensor | None = None,
) -> SymTensor:
    """`activation(input @ weight.T + bias) + residual`, rounded once. `residual` may be `out`.

    `activation` is "relu", "silu", "gelu" or "gelu_tanh". A [quantized](quantization.md) `weight` of 4 or 8 bits stands
    for `(weight - zeros) * scales`.
    """
    quantized = _check_weight(input, weight, scales, zeros)
    product, out = _linear(input, weight, bias, activation, residual, out, scales, zeros)
    if quantized and streams(product, quantized):
        launch_streamed(product, quantized)
    else:
        multiply(replace(dequantized(product, quantized), precision=_precision(input, allow_tf32)))
    return out


def _check_norm(input: SymTensor, norm_weight: SymTensor, eps: Scalar) -> None:
    checks.tensor("norm_weight", norm_weight, dtypes=checks.FLOATS)
    checks.shape("norm_weight", norm_weight, input.shape[-1:])
    checks.number("eps", eps)


def _is_one_launch(product: Product) -> bool:
    """Returns whether the matrix-vector kernel takes this product, which can fuse a norm and a gate into it."""
    few = suits_matrix_vector(product.right, product.left.shape[-2])
    return pick("matrix_vector" if few else "pointers") == "matrix_vector"


def _with_normed_input(product: Product, norm_weight: SymTensor, eps: Scalar) -> Product:
    return replace(product, left=ops.rms_norm(product.left, product.left.shape[-1:], norm_weight, eps))


@operator_with(IMPLEMENTATIONS, later="scales zeros")
def norm_linear(
    input: SymTensor,
    norm_weight: SymTensor,
    weight: SymTensor,
    bias: SymTensor | None = None,
    *,
    eps: float = 1e-6,
    scales: SymTensor | None = None,
    zeros: SymTensor | None = None,
    out: SymTensor | None = None,
) -> SymTensor:
    """`linear` of the RMS norm of `input` over its last dimension. For one token it is a single launch."""
    quantized = _check_weight(input, weight, scales, zeros)
    product, out = _linear(input, weight, bias, None, None, out, norm_weight, scales, zeros)
    _check_norm(input, norm_weight, eps)
    if quantized and streams(product, quantized):
        launch_streamed(product, quantized, (norm_weight, eps))
    elif _is_one_launch(product := dequantized(product, quantized)):
        launch_matrix_vector(product.transposed(), norm=(norm_weight, eps))
    else:
        multiply(_with_normed_input(product, norm_weight, eps))
    return out


def check_gate(activation: str, weight: SymTensor) -> None:
    if activation not in ("silu", "gelu", "gelu_tanh"):
        raise RefusedError(f"activation must be one of silu, gelu, gelu_tanh, not {activation!r}")
    if weight.shape[0] % 2:
        raise RefusedError(f"weight must have as many rows of up as of gate, but has {weight.shape[0]} in all")


def gated(activation: str, both: SymTensor, out: SymTensor | None = None) -> Any:
    """Returns `activation(gate) * up`, for the two halves of the last dimension of `both`."""
    if activation == "silu":
        return ops.silu_and_mul(both, out=out)
    return ops.gelu_and_mul(both, approximate="tanh" if activation == "gelu_tanh" else "none", out=out)


@operator_with(IMPLEMENTATIONS, later="scales zeros")
def gated_linear(
    input: SymTensor,
    weight: SymTensor,
    *,
    activation: str = "silu",
    norm_weight: SymTensor | None = None,
    eps: float = 1e-6,
    scales: SymTensor | None = None,
    zeros: SymTensor | None = None,
    out: SymTensor | None = None,
) -> SymTensor:
    """`activation(x @ gate.T) * (x @ up.T)`, where `weight` has the rows of `gate` and then those of `up`.

    `x` is `input`, RMS-normed if there is a `norm_weight`. `activation` is "silu", "gelu" or "gelu_tanh". For one token
    it is a single launch. `scales` and `zeros` are as for `linear`.
    """
    quantized = _check_weight(input, weight, scales, zeros)
    check_gate(activation, weight)
    if norm_weight is not None:
        _check_norm(input, norm_weight, eps)
    width = weight.shape[0] // 2
    out = checks.output(out, (*input.shape[:-1], width), input.element, (input, weight, norm_weight, scales, zeros))
    product, norm = _projection(input, weight, out), None if norm_weight is None else (norm_weight, eps)
    if quantized and streams(product, quantized):
        launch_streamed(replace(product, activation=activation), quantized, norm, gated=True)
        return out
    if _is_one_launch(product := dequantized(product, quantized)):
        gate, up = product.right[..., :width, :], product.right[..., width:, :]
        launch_matrix_vector(replace(product, right=gate, activation=activation).transposed(), up, norm)
        return out
    both = replace(product, out=host.empty((*product.out.shape[:-1], weight.shape[0]), input.element))
    multiply(both if norm_weight is None else _with_normed_input(both, norm_weight, eps))
    gated(activation, both.out, product.out)
    return out


def _scales_blocks(b: SymTensor, scale_a: SymTensor, scale_b: SymTensor) -> bool:
    """Returns whether `scale_b` has a number for each block of `b`, which is more than one."""
    if scale_a.ndim != 2 or scale_b.ndim != 2:
        return False
    matches = all_of(count == cdiv(size, SCALE_BLOCK) for count, size in zip(scale_b.shape, b.shape, strict=True))
    return guard(matches & (scale_b.numel() != 1), "the scales are for blocks")


def _product_of_8_bits(a: SymTensor, b: SymTensor, out: SymTensor, promoted: bool) -> Product:
    """Returns `a @ b` in the precision that the target needs for these dtypes."""
    traits = host.traits()
    lacking = {int8, _E4M3} - {DTYPES.get(name) for name in traits.tensor_core_dtypes}
    if traits.is_cpu or not lacking & {a.element, b.element}:
        return Product(a, b.mT, out, precision="promoted" if promoted and traits.wgmma else "full")
    a, b = (factor.view(uint8) if factor.element is _E4M3 else factor for factor in (a, b))
    return Product(a, b.mT, out, precision="widened")


@operator_with(IMPLEMENTATIONS)
def scaled_mm(
    a: SymTensor,
    b: SymTensor,
    scale_a: SymTensor,
    scale_b: SymTensor,
    bias: SymTensor | None = None,
    *,
    out_dtype: object = None,
    use_fast_accum: bool = False,
    out: SymTensor | None = None,
) -> SymTensor:
    """`scale_a * scale_b * (a @ b) + bias` for int8 or float8 matrices, in bfloat16 by default.

    The float32 scales have one element, or the shapes (M, 1) and (1, N). float8 may instead be scaled by blocks, 1 by
    128 of `a` and 128 by 128 of `b`, with scales of (M, ceil(K / 128)) and (ceil(K / 128), ceil(N / 128)).

    int8 sums are in int32, and so are exact while K is under 2**17. Without scales for blocks, `use_fast_accum` leaves
    float8 sums to Hopper's tensor cores, which keep about 14 bits. `b` is best column-major.
    """
    checks.tensor("a", a, 2, (int8, *_FLOAT8))
    checks.tensor("b", b, 2, (int8,) if a.element is int8 else _FLOAT8)
    _check_inner_sizes("a b", a, b, a.shape[1], b.shape[0])
    m, n = a.shape[0], b.shape[1]
    checks.tensor("scale_a", scale_a, dtypes=(float32,))
    checks.tensor("scale_b", scale_b, dtypes=(float32,))
    by_blocks = a.element is not int8 and _scales_blocks(b, scale_a, scale_b)
    if not by_blocks:
        broadcast_argument("scale_a", scale_a, (m, 1))
        broadcast_argument("scale_b", scale_b, (1, n))
    else:
        checks.shape("scale_a", scale_a, (m, cdiv(a.shape[1], SCALE_BLOCK)))
    if bias is not None:
        checks.tensor("bias", bias, dtypes=checks.FLOATS)
        checks.shape("bias", bias, (n,))
    dtype = getattr(out, "element", bfloat16) if out_dtype is None else as_dtype(out_dtype)
    if dtype not in checks.FLOATS:
        raise RefusedError(f"the result must be float32, float16 or bfloat16, not {dtype}")
    out = checks.output(out, (m, n), dtype, (a, b, scale_a, scale_b, bias))
    product = _product_of_8_bits(a, b, out, promoted=by_blocks or (a.element is not int8 and not use_fast_accum))
    if by_blocks:
        multiply(replace(product, block_scales=(scale_a, scale_b.mT), bias=bias))
    else:
        multiply(replace(product, scale_a=scale_a, scale_b=scale_b, bias=bias))
    return out
