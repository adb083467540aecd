"""The gradients of elementwise operators, gates and dropout. At a tie or a kink they are those of PyTorch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from ... import language as ntl
from ... import ops
from ...language import libdevice
from ...trace import host
from ...trace.numbers import Scalar, is_number
from ...trace.tensor import SymTensor
from ..core import scalars
from ..core.checks import Operand, Tile
from ..core.promotion import compute_dtype
from ..matmul.product import ACTIVATIONS
from ..pointwise import engine
from ..pointwise.dropout import alpha_scale
from ..reduce import rows
from .table import Gradients, constant, rule

constant("eq ne lt le gt ge isinf isnan signbit bitwise_and bitwise_or bitwise_not")


def chain(function: engine.ScalarFunction, grad: SymTensor, *operands: Operand) -> SymTensor:
    """Returns `function(grad, *operands)` from one kernel. As going forward, tensors are first rounded to one dtype."""
    inner = compute_dtype(grad.element)
    routed = [
        (x, (grad.element, inner) if isinstance(x, SymTensor) and x.ndim else (inner,)) for x in (grad, *operands)
    ]
    out = engine.result_for([grad, *operands], grad.element, None)
    engine.run("backward", function, routed, out)
    return out


def _sigmoid_slope(x: Tile) -> Tile:
    small = ntl.exp(-ntl.abs(x))
    return small / ((1 + small) * (1 + small))


def _silu_slope(x: Tile) -> Tile:
    share = scalars.sigmoid(x)
    return share * (1 + x * (1 - share))


def _gelu_slope(x: Tile) -> Tile:
    return 0.5 * (1 + ntl.erf(x * 0.7071067811865476)) + x * ntl.exp(-0.5 * x * x) * 0.3989422804014327


def _gelu_tanh_slope(x: Tile) -> Tile:
    inner = x * (1.5957691216057308 + 0.07135481627260025 * x * x)
    return scalars.sigmoid(inner) + x * _sigmoid_slope(inner) * (1.5957691216057308 + 0.21406444881780076 * x * x)


# The derivative of each of the `ACTIVATIONS` that a product or a gate can end with.
ACTIVATION_SLOPES: dict[str, Callable[[Tile], Tile]] = {
    "relu": lambda x: ntl.where(x <= 0, 0.0, 1.0),
    "silu": _silu_slope,
    "gelu": _gelu_slope,
    "gelu_tanh": _gelu_tanh_slope,
}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_SLOPES: dict[str, Callable[[Tile], Tile]] = {
    "abs": scalars.sign,
    "exp": libdevice.exp,
    "log": lambda x: scalars.quotient(ntl.full((), 1, x.dtype), x),
    "sqrt": lambda x: 0.5 / scalars.root(x),
    "rsqrt": lambda x: -0.5 * libdevice.rsqrt(x) ** 3,
    "sin": libdevice.cos,
    "cos": lambda x: -libdevice.sin(x),
    "tanh": lambda x: 4 * _sigmoid_slope(2 * x),
    "cosh": libdevice.sinh,
    "acosh": lambda x: libdevice.rsqrt(x * x - 1),
    "atan": lambda x: 1 / (x * x + 1),
    "sigmoid": _sigmoid_slope,
    "silu": _silu_slope,
}


def _times(slope: Callable[[Tile], Tile], grad: Tile, x: Tile) -> Tile:
    return grad * slope(x)


def through(slope: Callable[[Tile], Tile], grad: SymTensor, input: SymTensor) -> SymTensor:
    """Returns `grad * slope(input)`."""
    return chain(functools.partial(_times, slope), grad, input)


for _name, _slope in _SLOPES.items():
    rule(_name)(functools.partial(through, _slope))


@rule("gelu")
def _gelu(grad: SymTensor, input: SymTensor, approximate: str) -> SymTensor:
    return through(ACTIVATION_SLOPES[_GELUS[approximate]], grad, input)


@rule("relu")
def _relu(grad: SymTensor, result: SymTensor) -> SymTensor:
    return chain(lambda grad, y: ntl.where(y <= 0, 0, grad), grad, result)


@rule("celu")
def _celu(grad: SymTensor, input: SymTensor, alpha: Scalar) -> SymTensor:
    return chain(lambda grad, x, alpha: ntl.where(x > 0, grad, grad * libdevice.exp(x / alpha)), grad, input, alpha)


@rule("threshold")
def _threshold(grad: SymTensor, input: SymTensor, threshold: Scalar) -> SymTensor:
    return chain(lambda grad, x, edge: ntl.where(x <= edge, 0, grad), grad, input, threshold)


@rule("round sign sgn")
def _step(grad: SymTensor) -> SymTensor:
    return host.zeros_like(grad)


@rule("neg")
def _neg(grad: SymTensor) -> Any:
    return ops.neg(grad)


@rule("add")
def _add(grad: SymTensor, alpha: Scalar) -> Gradients:
    return {"input": grad, "other": lambda: grad if alpha == 1 else ops.mul(grad, alpha)}


@rule("sub")
def _sub(grad: SymTensor, alpha: Scalar) -> Gradients:
    return {"input": grad, "other": lambda: ops.mul(grad, -alpha)}


@rule("mul")
def _mul(grad: SymTensor, input: Operand, other: Operand) -> Gradients:
    return {"input": lambda: ops.mul(grad, other), "other": lambda: ops.mul(grad, input)}


@rule("div")
def _div(grad: SymTensor, input: Operand, other: Operand, rounding_mode: str | None) -> Gradients:
    if rounding_mode:
        return dict.fromkeys(("input", "other"), host.zeros_like(grad))
    return {
        "input": lambda: ops.div(grad, other),
        "other": lambda: chain(lambda grad, a, b: -grad * (a / b / b), grad, input, other),
    }


@rule("remainder")
def _remainder(grad: SymTensor, input: Operand, other: Operand) -> Gradients:
    return {
        "input": grad,
        "other": lambda: chain(lambda grad, a, b: -grad * scalars.floored_quotient(a, b), grad, input, other),
    }


def _by_base(grad: Tile, x: Tile, y: Tile) -> Tile:
    return ntl.where(y == 0, 0, grad * y * libdevice.pow(x, y - 1))


def _by_exponent(grad: Tile, x: Tile, y: Tile) -> Tile:
    return grad * ntl.where((x == 0) & (y >= 0), 0, libdevice.pow(x, y) * libdevice.log(x))


@rule("pow")
def _pow(grad: SymTensor, input: Operand, exponent: Operand) -> Gradients:
    if is_number(exponent) and exponent == 2:
        return {"input": chain(lambda grad, x: 2 * grad * x, grad, input)}
    return {
        "input": lambda: chain(_by_base, grad, input, exponent),
        "exponent": lambda: chain(_by_exponent, grad, input, exponent),
    }


def _unless_less(grad: Tile, a: Tile, b: Tile) -> Tile:
    return ntl.where(a < b, 0, ntl.where(a == b, grad / 2, grad))


@rule("maximum")
def maximum(grad: SymTensor, input: Operand, other: Operand) -> Gradients:
    return {
        "input": lambda: chain(_unless_less, grad, input, other),
        "other": lambda: chain(_unless_less, grad, other, input),
    }


@rule("minimum")
def minimum(grad: SymTensor, input: Operand, other: Operand) -> Gradients:
    return maximum(grad, other, input)


@rule("fmax")
def _fmax(grad: SymTensor, input: Operand, other: Operand) -> Gradients:
    return {
        "input": lambda: chain(lambda grad, a, b: ntl.where((a >= b) | (b != b), grad, 0), grad, input, other),
        "other": lambda: chain(lambda grad, a, b: ntl.where((a >= b) | (b != b), 0, grad), grad, input, other),
    }


@rule("clamp")
def _clamp(grad: SymTensor, input: Operand, min: Operand | None, max: Operand | None) -> Gradients:
    operands = grad, input, -math.inf if min is None else min, math.inf if max is None else max
    return {
        "input": lambda: chain(lambda grad, x, low, high: ntl.where((x >= low) & (x <= high), grad, 0), *operands),
        "min": lambda: chain(lambda grad, x, low, high: ntl.where((x < low) & (low < high), grad, 0), *operands),
        "max": lambda: chain(lambda grad, x, low, high: ntl.where((x > high) | (high < low), grad, 0), *operands),
    }


@rule("where")
def _where(grad: SymTensor, condition: SymTensor) -> Gradients:
    return {"input": lambda: ops.where(condition, grad, 0), "other": lambda: ops.where(condition, 0, grad)}


@rule("masked_fill")
def _masked_fill(grad: SymTensor, mask: SymTensor) -> Gradients:
    return {"input": lambda: ops.where(mask, 0, grad), "value": lambda: ops.where(mask, grad, 0)}


@rule("dropout")
def _dropout(grad: SymTensor, p: Scalar, training: bool, seed: Operand | None) -> Any:
    return ops.dropout(grad, p, seed=seed) if training else grad


@rule("alpha_dropout")
def _alpha_dropout(grad: SymTensor, p: Scalar, training: bool, seed: Operand | None) -> Any:
    return ops.mul(ops.dropout(grad, p, seed=seed), alpha_scale(p) * (1 - p)) if training else grad


def _gate(activation: str, grad: Tile, gate: Tile, up: Tile, to_gate: Tile, to_up: Tile) -> None:
    function, slope = ACTIVATIONS[activation], ACTIVATION_SLOPES[activation]
    x, y, outer = gate.to(ntl.float32), up.to(ntl.float32), grad.to(ntl.float32)
    to_gate.store(outer * y * slope(x))
    to_up.store(outer * function(x))


_GATES = {name: functools.partial(_gate, name) for name in ACTIVATIONS}


def through_gate(activation: str, grad: SymTensor, input: SymTensor) -> SymTensor:
    """Returns the gradient of `input`, given that of `activation(gate) * up` for the halves of its last dimension."""
    out, half = host.empty(input.shape, input.element), grad.shape[-1]
    halves = [tensor.narrow(-1, start, half) for tensor in (input, out) for start in (0, half)]
    rows.map_rows(f"{activation}_and_mul_backward", _GATES[activation], grad, *halves)
    return out


rule("silu_and_mul")(functools.partial(through_gate, "silu"))


@rule("gelu_and_mul")
def _gelu_and_mul(grad: SymTensor, input: SymTensor, approximate: str) -> SymTensor:
    return through_gate(_GELUS[approximate], grad, input)
