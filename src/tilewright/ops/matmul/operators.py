"""Matrix products. Sums are in float32, and float32 inputs keep all their bits unless `allow_tf32` is given."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from ... import ops
from ...errors import RefusedError
from ...plan.dtypes import DTYPES, as_dtype, bfloat16, float32, int8
from ...trace import host
from ...trace.layouts import all_of, view_strides
from ..core import checks
from ..core.broadcasting import broadcast_argument, broadcast_shapes
from ..core.registry import operator_with, pick_implementation
from .dispatch import WAYS, Product, by_vectors, few_vectors, multiply
from .kernels import ACTIVATIONS

_SOME = range(1, 16)  # ranks; a split product needs one more dimension
_NARROW = (int8, *(dtype for name, dtype in DTYPES.items() if name.startswith("float8")))


def _factors(names: str, a: Any, b: Any, a_ranks: Any, b_ranks: Any, dtypes: Any = checks.FLOATS) -> None:
    first, second = names.split()
    checks.tensor(first, a, a_ranks, dtypes)
    checks.tensor(second, b, b_ranks, (a.element,))


def _check_depth(names: str, a: Any, b: Any, columns: Any, rows: Any) -> None:
    if columns != rows:
        first, second = names.split()
        raise RefusedError(
            f"the sizes to sum over differ: {columns} in {first} and {rows} in {second} ({a.shape} and {b.shape})"
        )


def _check_broadcast(name: str, value: Any, sizes: tuple[Any, ...], dtypes: Any) -> None:
    checks.tensor(name, value, dtypes=dtypes)
    broadcast_argument(name, value, sizes)


def _precision(a: Any, allow_tf32: bool) -> str:
    return "tf32" if allow_tf32 and a.element is float32 and host.target().backend == "cuda" else "full"


def _as_rows(*tensors: Any) -> list[Any] | None:
    """Views with all dimensions but the last merged into one, if each tensor has such a view."""
    rows = math.prod(tensors[0].shape[:-1])
    if any(t is not None and view_strides(t.shape, t.stride(), (rows, t.shape[-1])) is None for t in tensors):
        return None
    return [t if t is None else t.view(rows, t.shape[-1]) for t in tensors]


def _projection(x: Any, weight: Any, out: Any, residual: Any = None) -> Product:
    """Of the rows of `x`, whatever its rank, by those of one matrix."""
    x, out, residual = _as_rows(x, out, residual) or (x, out, residual)
    return Product(x, weight.expand(*x.shape[:-2], *weight.shape), out, residual=residual)


@operator_with(WAYS)
def matmul(input: Any, other: Any, *, allow_tf32: bool = False, out: Any = None) -> Any:
    """The product of matrices or vectors. Dimensions before the last two are a batch, and broadcast."""
    _factors("input other", input, other, _SOME, _SOME)
    left, right = input if input.ndim > 1 else input[None], other.mT if other.ndim > 1 else other[None]
    _check_depth("input other", input, other, left.shape[-1], right.shape[-1])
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


def _scaled_sum(names: str, c: Any, a: Any, b: Any, beta: Any, alpha: Any, allow_tf32: bool, out: Any) -> Any:
    """beta * c + alpha * a @ b, where `b` is a vector or has the batch of `a`. `names` are those of c, a and b."""
    addend, factors = names.split(maxsplit=1)
    right = b.mT if b.ndim > 1 else b[None]
    _check_depth(factors, a, b, a.shape[-1], right.shape[-1])
    checks.number("alpha", alpha)
    checks.number("beta", beta)
    if not all_of(m == n for m, n in zip(a.shape[:-2], right.shape[:-2], strict=True)):
        raise RefusedError(f"the batches of {factors.replace(' ', ' and ')} differ ({a.shape} and {b.shape})")
    sizes = *a.shape[:-1], *b.shape[-1:] * (b.ndim > 1)
    if c is not None:
        _check_broadcast(addend, c, sizes, (a.element,))
    out = checks.output(out, sizes, a.element, (a, b), (c,))
    column = (...,) if b.ndim > 1 else (..., None)
    product = Product(a, right, out[column], precision=_precision(a, allow_tf32))
    if c is not None and beta != 0:
        product = replace(product, bias=c[column], beta=beta)
    multiply(product if alpha == 1 else replace(product, alpha=alpha))
    return out


@operator_with(WAYS)
def mm(input: Any, mat2: Any, *, allow_tf32: bool = False, out: Any = None) -> Any:
    """The product of two matrices."""
    _factors("input mat2", input, mat2, 2, 2)
    return _scaled_sum("- input mat2", None, input, mat2, 0, 1, allow_tf32, out)


@operator_with(WAYS)
def bmm(input: Any, mat2: Any, *, allow_tf32: bool = False, out: Any = None) -> Any:
    """The products of two equal batches of matrices."""
    _factors("input mat2", input, mat2, 3, 3)
    return _scaled_sum("- input mat2", None, input, mat2, 0, 1, allow_tf32, out)


@operator_with(WAYS)
def addmm(
    input: Any, mat1: Any, mat2: Any, *, beta: float = 1, alpha: float = 1, allow_tf32: bool = False, out: Any = None
) -> Any:
    """`beta * input + alpha * mat1 @ mat2`. `input` broadcasts, may be `out`, and is not read if `beta` is 0."""
    checks.tensor("input", input)
    _factors("mat1 mat2", mat1, mat2, 2, 2)
    return _scaled_sum("input mat1 mat2", input, mat1, mat2, beta, alpha, allow_tf32, out)


@operator_with(WAYS)
def addmv(input: Any, mat: Any, vec: Any, *, beta: float = 1, alpha: float = 1, out: Any = None) -> Any:
    """`beta * input + alpha * mat @ vec`. `input` broadcasts, may be `out`, and is not read if `beta` is 0."""
    checks.tensor("input", input)
    _factors("mat vec", mat, vec, 2, 1)
    return _scaled_sum("input mat vec", input, mat, vec, beta, alpha, False, out)


@operator_with(WAYS)
def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    trans_a: bool = False,
    trans_b: bool = False,
    allow_tf32: bool = False,
    out: Any = None,
) -> Any:
    """`alpha * a @ b + beta * c` for matrices or equal batches of them, with `a` or `b` transposed first if asked.

    `c` broadcasts, and is not read if `beta` is 0. Pass `out=c` to update it in place, as BLAS does.
    """
    _factors("a b", a, b, _SOME[1:], getattr(a, "ndim", None))
    return _scaled_sum("c a b", c, a.mT if trans_a else a, b.mT if trans_b else b, beta, alpha, allow_tf32, out)


def _check_projection(input: Any, weight: Any, activation: str | None) -> None:
    _factors("input weight", input, weight, _SOME, 2)
    _check_depth("input weight", input, weight, input.shape[-1], weight.shape[1])
    if activation is not None and activation not in ACTIVATIONS:
        raise RefusedError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")


def _linear(input: Any, weight: Any, bias: Any, activation: Any, residual: Any, out: Any, gain: Any = None) -> Any:
    """The product, and the tensor to return."""
    _check_projection(input, weight, activation)
    sizes = *input.shape[:-1], weight.shape[0]
    for name, value, wanted in (("bias", bias, sizes[-1:]), ("residual", residual, sizes)):
        if value is not None:
            checks.tensor(name, value, dtypes=(input.element,))
            checks.shape(name, value, wanted)
    out = checks.output(out, sizes, input.element, (input, weight, bias, gain), (residual,))
    return replace(_projection(input, weight, out, residual), bias=bias, activation=activation), out


@operator_with(WAYS)
def linear(
    input: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    residual: Any = None,
    allow_tf32: bool = False,
    out: Any = None,
) -> Any:
    """`activation(input @ weight.T + bias) + residual`, rounded once. `residual` may be `out`.

    `activation` is "relu", "silu", "gelu" or "gelu_tanh".
    """
    product, out = _linear(input, weight, bias, activation, residual, out)
    multiply(replace(product, precision=_precision(input, allow_tf32)))
    return out


def _check_norm(input: Any, norm_weight: Any, eps: Any) -> None:
    checks.tensor("norm_weight", norm_weight, dtypes=checks.FLOATS)
    checks.shape("norm_weight", norm_weight, input.shape[-1:])
    checks.number("eps", eps)


def _fuses(product: Product) -> bool:
    few = few_vectors(product.right, product.left.shape[-2])
    return pick_implementation(WAYS, "matrix_vector" if few else "pointers", *WAYS) == "matrix_vector"


def _normed(product: Product, norm_weight: Any, eps: Any) -> Product:
    return replace(product, left=ops.rms_norm(product.left, product.left.shape[-1:], norm_weight, eps))


@operator_with(WAYS)
def norm_linear(
    input: Any, norm_weight: Any, weight: Any, bias: Any = None, *, eps: float = 1e-6, out: Any = None
) -> Any:
    """`linear` of the RMS norm of `input` over its last dimension. For one token it is a single launch."""
    product, out = _linear(input, weight, bias, None, None, out, norm_weight)
    _check_norm(input, norm_weight, eps)
    if _fuses(product):
        by_vectors(product.transposed(), norm=(norm_weight, eps))
    else:
        multiply(_normed(product, norm_weight, eps))
    return out


@operator_with(WAYS)
def gated_linear(
    input: Any, weight: Any, *, activation: str = "silu", norm_weight: Any = None, eps: float = 1e-6, out: Any = None
) -> Any:
    """`activation(x @ gate.T) * (x @ up.T)`, where `weight` has the rows of `gate` and then those of `up`.

    `x` is `input`, RMS-normed if there is a `norm_weight`. `activation` is "silu", "gelu" or "gelu_tanh". For one token
    it is a single launch.
    """
    _check_projection(input, weight, None)
    if activation not in ("silu", "gelu", "gelu_tanh"):
        raise RefusedError(f"activation must be one of silu, gelu, gelu_tanh, not {activation!r}")
    if weight.shape[0] % 2:
        raise RefusedError(f"weight must have as many rows of up as of gate, but has {weight.shape[0]} in all")
    if norm_weight is not None:
        _check_norm(input, norm_weight, eps)
    width = weight.shape[0] // 2
    out = checks.output(out, (*input.shape[:-1], width), input.element, (input, weight, norm_weight))
    product = _projection(input, weight, out)
    if _fuses(product):
        gate, up = product.right[..., :width, :], product.right[..., width:, :]
        norm = () if norm_weight is None else (norm_weight, eps)
        by_vectors(replace(product, right=gate, activation=activation).transposed(), up, norm)
        return out
    both = replace(product, out=host.empty((*product.out.shape[:-1], weight.shape[0]), input.element))
    multiply(both if norm_weight is None else _normed(both, norm_weight, eps))
    if activation == "silu":
        ops.silu_and_mul(both.out, out=product.out)
    else:
        ops.gelu_and_mul(both.out, approximate="tanh" if activation == "gelu_tanh" else "none", out=product.out)
    return out


@operator_with(WAYS)
def scaled_mm(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    bias: Any = None,
    *,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
    out: Any = None,
) -> Any:
    """`scale_a * scale_b * (a @ b) + bias` for int8 or float8 matrices, in bfloat16 by default.

    The float32 scales have one element, or the shapes (M, 1) and (1, N). int8 sums are in int32, and so are exact while
    K is under 2**17. `use_fast_accum` leaves float8 sums to Hopper's tensor cores, which keep about 14 bits. `b` is
    best column-major.
    """
    checks.tensor("a", a, 2, _NARROW)
    checks.tensor("b", b, 2, _NARROW[:1] if a.element is int8 else _NARROW[1:])
    _check_depth("a b", a, b, a.shape[1], b.shape[0])
    m, n = a.shape[0], b.shape[1]
    _check_broadcast("scale_a", scale_a, (m, 1), (float32,))
    _check_broadcast("scale_b", scale_b, (1, n), (float32,))
    if bias is not None:
        checks.tensor("bias", bias, dtypes=checks.FLOATS)
        checks.shape("bias", bias, (n,))
    dtype = getattr(out, "element", bfloat16) if out_dtype is None else as_dtype(out_dtype)
    if dtype not in checks.FLOATS:
        raise RefusedError(f"the result must be float32, float16 or bfloat16, not {dtype}")
    out = checks.output(out, (m, n), dtype, (a, b, scale_a, scale_b, bias))
    promoted = a.element is not int8 and not use_fast_accum and host.target().backend == "cuda"
    multiply(Product(a, b.mT, out, scale_a, scale_b, bias, precision="promoted" if promoted else "full"))
    return out
