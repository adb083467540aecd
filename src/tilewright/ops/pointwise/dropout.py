"""Dropout. A plan is a pure function, so the seed is an argument."""

from __future__ import annotations

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import make
from ...errors import RefusedError
from ...plan.dtypes import float64, int64
from ...trace import host
from ...trace.numbers import Scalar, is_integer, is_number
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import Operand, Tile
from ..core.promotion import compute_dtype
from ..core.registry import operator
from .engine import contiguous, copy_into

_BLOCK = 2048
_SELU_FLOOR = -1.7580993408473766


def _arrangement(*tensors: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(tensor.tile((_BLOCK,)) if tensor.ndim else tensor for tensor in tensors)


def _application(x: Tile, seed: Tile, cut: Tile, scale: Tile, shift: Tile, dropped: Tile, out: Tile) -> None:
    # One round of Philox serves four elements.
    a, b, c, d = ntl.randint4x(seed, ntl.program_id(0).to(ntl.int64) * (_BLOCK // 4) + ntl.arange(0, _BLOCK // 4))
    draws = ntl.reshape(ntl.join(ntl.join(a, b), ntl.join(c, d)), (_BLOCK,)).to(ntl.uint32, bitcast=True)
    out = ntl.where((draws >> 1) >= cut.to(ntl.uint32), x.to(scale.dtype) * scale + shift, dropped)


def _checked(input: SymTensor, p: Scalar, out: SymTensor | None) -> SymTensor:
    checks.tensor("input", input, dtypes=(*checks.FLOATS, float64))
    if not is_number(p) or not (p >= 0) & (p <= 1):
        raise RefusedError(f"p must be a number from 0 to 1, not {p}")
    return checks.output(out, input.shape, input.element, in_place=[input])


def _drop(input: SymTensor, p: Scalar, seed: Operand | None, numbers: tuple[Scalar, ...], out: SymTensor) -> SymTensor:
    if not is_integer(seed):
        if seed is None:
            raise RefusedError("pass seed=, an int or a 0-D int64 tensor, and a new one for each call")
        checks.tensor("seed", seed, [0], [int64])
    real = compute_dtype(input.element)
    tensors = (Tensor(1), *(Tensor(0, dtype=dtype) for dtype in (int64, float64, real, real, real)), Tensor(1))
    kernel = make(_arrangement, _application, tensors, kernel_name="dropout", num_warps=4, num_stages=1)
    x = contiguous(input)
    target = out if out.is_contiguous() else host.empty(out.shape, out.element)
    kernel(x.view(-1), seed, p * 2.0**31, *numbers, target.view(-1))
    return out if target is out else copy_into(out, target)


@operator
def dropout(
    input: SymTensor,
    p: float = 0.5,
    training: bool = True,
    *,
    seed: Operand | None = None,
    out: SymTensor | None = None,
) -> SymTensor:
    """Zeroes each element with probability `p`, and divides the rest by `1 - p`.
    Training needs `seed`, an int or a 0-D int64 tensor. It and the row-major position decide, on every device."""
    out = _checked(input, p, out)
    if not training:
        return copy_into(out, input)
    return _drop(input, p, seed, (1 / (1 - p) if p < 1 else 0.0, -0.0, 0.0), out)


def alpha_scale(p: Scalar) -> Scalar:
    """Returns what `alpha_dropout` multiplies the kept elements by."""
    return ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5 if p < 1 else 0.0


@operator
def alpha_dropout(
    input: SymTensor,
    p: float = 0.5,
    training: bool = False,
    *,
    seed: Operand | None = None,
    out: SymTensor | None = None,
) -> SymTensor:
    """The dropout for SELU networks, which keeps a mean of 0 and a variance of 1. `seed` is as for `dropout`."""
    out = _checked(input, p, out)
    if not training:
        return copy_into(out, input)
    scale = alpha_scale(p)
    shift = -scale * _SELU_FLOOR * p
    return _drop(input, p, seed, (scale, shift, scale * _SELU_FLOOR + shift), out)
