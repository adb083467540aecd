"""The epilogue of the Hopper kernel: what is done to the sums before they are stored."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment"

from __future__ import annotations

from typing import NamedTuple

from ....backends.triton_compat.gluon import gl, jit
from ....trace.launches import Typed
from ....trace.numbers import Size
from ....trace.tensor import SymTensor
from .schedule import reciprocal

OPERANDS = gl.constexpr(4)  # the first fields of an `Epilogue`, which are tensors


class Strided(NamedTuple):
    """A batch of matrices that is reached through pointers."""

    pointer: SymTensor
    stride_batch: Typed
    stride_m: Size
    stride_n: Size


class Epilogue(NamedTuple):
    """The operands of `Product`'s epilogue."""

    scale_a: Strided | None
    scale_b: Strided | None
    bias: Strided | None
    residual: Strided | None
    alpha: Typed | None
    beta: Typed | None
    block_scales: tuple[Strided, ...]  # `block_scales.py` applies these at each step


@jit
def indices(row, column, ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    """Returns a block's row numbers as a column, and its column numbers as a row."""
    rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    columns = column + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return rows[:, None], columns[None, :]


@jit
def load_operand(operand, SIDES: gl.constexpr, work, batch, rows, columns):
    """Loads what a block of results needs of an operand that varies along SIDES."""
    if SIDES is None:
        return 0
    else:
        pointers = operand.pointer + batch * operand.stride_batch
        inside = True
        if SIDES == "M" or SIDES == "MN":
            pointers += rows.to(gl.int64) * operand.stride_m
            inside = rows < work.m
        if SIDES == "N" or SIDES == "MN":
            pointers += columns.to(gl.int64) * operand.stride_n
            inside = (columns < work.n) & inside
        return gl.load(pointers, inside)


@jit
def _exp2(x):
    return gl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@jit
def activate(x, NAME: gl.constexpr):
    """Applies a function of `core/scalars.py`, with subnormal terms flushed to zero, which halves its instructions."""
    if NAME == "relu":
        x = gl.where(x < 0, 0, x)
    elif NAME == "silu":
        x *= reciprocal(1 + _exp2(-1.4426950408889634 * x))
    elif NAME == "gelu_tanh":
        x *= reciprocal(1 + _exp2(x * (-2.302208198144325 - 0.10294323958002349 * (x * x))))
    elif NAME == "gelu":
        t = reciprocal(1 + 0.2316419 * gl.abs(x))
        series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
        tail = series * _exp2(-0.7213475204444817 * x * x - 1.3257480647361595)
        x *= gl.where(x > 0, 1 - tail, tail)
    else:
        gl.static_assert(NAME is None)
    return x


@jit
def apply_epilogue(total, epilogue, operands, addend, spec):
    """Returns a block's results in float32. `addend` is the block of the operand that `spec.addend` names, if any."""
    scale_a, scale_b, bias, residual = operands
    value = total.to(gl.float32)
    if epilogue.scale_a is not None:
        value *= scale_a
    if epilogue.scale_b is not None:
        value *= scale_b
    if epilogue.alpha is not None:
        value *= epilogue.alpha
    if spec.addend == "bias":
        bias = addend
    if spec.addend == "bias" or epilogue.bias is not None:
        bias = bias.to(gl.float32)
        if epilogue.beta is not None:
            bias *= epilogue.beta
        value += bias
    if not spec.residual_first:
        value = activate(value, spec.activation)
    if spec.addend == "residual":
        value += addend.to(gl.float32)
    elif epilogue.residual is not None:
        value += residual.to(gl.float32)
    if spec.residual_first:
        value = activate(value, spec.activation)
    return value
