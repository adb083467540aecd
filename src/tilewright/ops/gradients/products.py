"""The gradients of matrix products and of the linear layers built on them."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from ... import ops
from ...trace import host
from ...trace.numbers import Scalar
from ...trace.tensor import SymTensor
from ..core import checks
from ..matmul.operators import check_gate, gated, matmul
from ..matmul.product import ACTIVATIONS
from ..matmul.quantized.portable import dequantize
from ..matmul.quantized.weights import checked_weight
from ..norm.gradients import norm_backward
from ..pointwise.engine import apply
from .pointwise import ACTIVATION_SLOPES, through, through_gate
from .table import Gradients, rule


def _rows(tensor: SymTensor) -> SymTensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _product_like(like: SymTensor, a: SymTensor, b: SymTensor, alpha: Scalar = 1, allow_tf32: bool = False) -> Any:
    """Returns `alpha * a @ b`, column-major if `like` is. Autograd would copy a gradient of another layout."""
    if (like.stride(-2) == 1) & (like.stride(-1) != 1):
        return ops.gemm(b.mT, a.mT, alpha=alpha, allow_tf32=allow_tf32).mT
    return ops.gemm(a, b, alpha=alpha, allow_tf32=allow_tf32)


@rule("matmul")
def _matmul(grad: SymTensor, input: SymTensor, other: SymTensor, allow_tf32: bool) -> Gradients:
    left, right = input if input.ndim > 1 else input[None], other if other.ndim > 1 else other[:, None]
    grad = grad if other.ndim > 1 else grad[..., None]
    grad = grad if input.ndim > 1 else grad[..., None, :]

    def of_other() -> Any:
        if right.ndim > 2:
            return matmul(left.mT, grad, allow_tf32=allow_tf32)
        found = _product_like(right, _rows(left).mT, _rows(grad), allow_tf32=allow_tf32)
        return found if other.ndim > 1 else found[:, 0]

    return {"input": lambda: matmul(grad, right.mT, allow_tf32=allow_tf32), "other": of_other}


def _gemm(
    names: str, grad: SymTensor, a: SymTensor, b: SymTensor, alpha: Scalar, beta: Scalar, allow_tf32: bool
) -> Gradients:
    """Returns the gradients of `beta * c + alpha * a @ b`. `names` are those of a, b and perhaps c."""
    gradients = (
        lambda: _product_like(a, grad, b.mT, alpha, allow_tf32),
        lambda: _product_like(b, a.mT, grad, alpha, allow_tf32),
        lambda: grad if beta == 1 else ops.mul(grad, beta),
    )
    return dict(zip(names.split(), gradients, strict=False))


@rule("mm bmm")
def _mm(grad: SymTensor, input: SymTensor, mat2: SymTensor, allow_tf32: bool) -> Gradients:
    return _gemm("input mat2", grad, input, mat2, 1, 0, allow_tf32)


@rule("addmm")
def _addmm(
    grad: SymTensor, mat1: SymTensor, mat2: SymTensor, alpha: Scalar, beta: Scalar, allow_tf32: bool
) -> Gradients:
    return _gemm("mat1 mat2 input", grad, mat1, mat2, alpha, beta, allow_tf32)


@rule("addmv")
def _addmv(grad: SymTensor, mat: SymTensor, vec: SymTensor, alpha: Scalar, beta: Scalar) -> Gradients:
    found = _gemm("mat vec input", grad[:, None], mat, vec[:, None], alpha, beta, False)
    return {"mat": found["mat"], "vec": lambda: found["vec"]()[:, 0], "input": lambda: found["input"]()[:, 0]}


@rule("gemm")
def _transposing_gemm(
    grad: SymTensor,
    a: SymTensor,
    b: SymTensor,
    alpha: Scalar,
    beta: Scalar,
    trans_a: bool,
    trans_b: bool,
    allow_tf32: bool,
) -> Gradients:
    found = _gemm("a b c", grad, a.mT if trans_a else a, b.mT if trans_b else b, alpha, beta, allow_tf32)
    return {
        "a": lambda: found["a"]().mT if trans_a else found["a"](),
        "b": lambda: found["b"]().mT if trans_b else found["b"](),
        "c": found["c"],
    }


def _of_input(grad: SymTensor, weight: SymTensor, like: SymTensor, scales: Any, zeros: Any, tf32: bool = False) -> Any:
    """Returns the gradient of a linear layer's input, which is like `like`. The weight may be quantized."""
    if quantized := checked_weight(like, weight, scales, zeros):
        weight = dequantize(quantized, grad.element)
    return matmul(grad, weight, allow_tf32=tf32)


def _of_weight(grad: SymTensor, input: SymTensor, weight: SymTensor, tf32: bool = False) -> Any:
    return _product_like(weight, _rows(grad).mT, _rows(input), allow_tf32=tf32)


def _linear_forward(activation: str | None, residual: SymTensor | None, **others: Any) -> Any:
    """Saves what goes into the activation, if there is one."""
    if activation not in ACTIVATIONS:
        return ops.linear(activation=activation, residual=residual, **others), None
    before = ops.linear(**others)
    result = apply(activation, ACTIVATIONS[activation], before, out=None)
    if residual is not None:
        checks.tensor("residual", residual, dtypes=(result.element,))
        checks.shape("residual", residual, result.shape)
        ops.add(result, residual, out=result)
    return result, before


@rule("linear", forward=_linear_forward)
def _linear(
    grad: SymTensor,
    input: SymTensor,
    weight: SymTensor,
    saved: SymTensor | None,
    activation: str,
    scales: SymTensor | None,
    zeros: SymTensor | None,
    allow_tf32: bool,
) -> Gradients:
    inner = grad if saved is None else through(ACTIVATION_SLOPES[activation], grad, saved)
    gradients = {"input": lambda: _of_input(inner, weight, input, scales, zeros, allow_tf32), "bias": inner}
    of_weight = {"weight": lambda: _of_weight(inner, input, weight, allow_tf32)} if scales is None else {}
    return {**gradients, **of_weight, "residual": grad}


@rule("norm_linear")
def _norm_linear(
    grad: SymTensor,
    input: SymTensor,
    norm_weight: SymTensor | None,
    weight: SymTensor,
    eps: Scalar,
    scales: SymTensor | None,
    zeros: SymTensor | None,
    needs: Collection[str],
) -> Gradients:
    """The norm is computed again, which costs less than the memory to keep it. `gated_linear` may have none."""
    gradients: Gradients = {"bias": grad} if "bias" in needs else {}
    normed = input if norm_weight is None else host.empty(input.shape, input.element)
    if "input" in needs or "norm_weight" in needs:
        gradients["input"] = _of_input(grad, weight, input, scales, zeros)
        if norm_weight is not None:
            arguments = gradients["input"], input, input.shape[-1:], norm_weight, eps
            pair = norm_backward(*arguments, centered=False, normed=normed if "weight" in needs else None)
            gradients["input"], gradients["norm_weight"] = pair
    elif norm_weight is not None and "weight" in needs:
        ops.rms_norm(input, input.shape[-1:], norm_weight, eps, out=normed)
    return gradients | ({"weight": lambda: _of_weight(grad, normed, weight)} if scales is None else {})


def _gated_forward(activation: str, norm_weight: SymTensor | None, eps: Scalar, **others: Any) -> Any:
    """Saves the two halves that go into the gate."""
    both = ops.linear(**others) if norm_weight is None else ops.norm_linear(norm_weight=norm_weight, eps=eps, **others)
    check_gate(activation, others["weight"])
    return gated(activation, both), both


@rule("gated_linear", forward=_gated_forward)
def _gated_linear(
    grad: SymTensor, saved: SymTensor, activation: str, needs: Collection[str], **others: Any
) -> Gradients:
    return _norm_linear(through_gate(activation, grad, saved), needs=needs, **others)
