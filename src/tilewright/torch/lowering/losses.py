"""Rules for losses. PyTorch's built-in functions take the reduction as a number."""

from __future__ import annotations

from ... import ops
from ...errors import RefusedError
from ...ops.core import checks
from ...ops.core.promotion import result_type
from ...plan.dtypes import int64
from ...trace.calls import rule
from ...trace.numbers import Scalar, Size
from ...trace.tensor import SymTensor

_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: SymTensor, reduction: int) -> SymTensor:
    return losses if reduction == _NONE else (ops.mean if reduction == _MEAN else ops.sum)(losses)


def _widened(x: SymTensor) -> SymTensor:
    """A sum of many losses would overflow float16, although their mean fits."""
    return x.float() if x.itemsize < 4 else x


@rule("mse_loss", autocast="float32")
def mse_loss(input: SymTensor, target: SymTensor, reduction: int = _MEAN) -> SymTensor:
    return _reduced(ops.pow(ops.sub(_widened(input), target), 2), reduction).to(result_type([input, target]))


@rule("l1_loss", autocast="float32")
def l1_loss(input: SymTensor, target: SymTensor, reduction: int = _MEAN) -> SymTensor:
    return _reduced(ops.abs(ops.sub(input, target)), reduction)


def _by_class(input: SymTensor, weight: SymTensor | None) -> SymTensor:
    """Returns (batch, classes, ...) or (classes,) with the classes last, and each scaled by its weight."""
    scores = input.permute(0, *range(2, input.ndim), 1) if input.ndim > 2 else input
    if weight is not None:
        checks.shape("weight", weight, scores.shape[-1:])
    return scores if weight is None else ops.mul(scores, weight)


def _negative_likelihood(
    input: SymTensor, target: SymTensor, weight: SymTensor | None, reduction: int, ignore_index: Size, smoothing: Scalar
) -> SymTensor:
    """A target that is out of range, and is not `ignore_index`, has a likelihood of 1."""
    checks.tensor("target", target, dtypes=[int64])
    scores, counted = _by_class(input, weight), ops.ne(target, ignore_index)
    checks.shape("target", target, scores.shape[:-1])
    picked = _widened(ops.gather(scores, -1, target[..., None])[..., 0])
    if smoothing != 0:
        picked = ops.add(ops.mul(picked, 1 - smoothing), ops.mean(scores, -1, dtype=picked.element), alpha=smoothing)
    losses = ops.where(counted, ops.neg(picked), 0)
    if reduction != _MEAN:
        return _reduced(losses, reduction).to(input.element)
    shares = counted if weight is None else ops.where(counted, ops.index(weight, [target]), 0)
    return ops.div(ops.sum(losses), ops.sum(shares, dtype=losses.element)).to(input.element)


@rule("nll_loss_nd", "nll_loss", autocast="float32")
def nll_loss(
    input: SymTensor,
    target: SymTensor,
    weight: SymTensor | None = None,
    reduction: int = _MEAN,
    ignore_index: Size = -100,
) -> SymTensor:
    return _negative_likelihood(input, target, weight, reduction, ignore_index, 0)


@rule("cross_entropy_loss", autocast="float32")
def cross_entropy_loss(
    input: SymTensor,
    target: SymTensor,
    weight: SymTensor | None = None,
    reduction: int = _MEAN,
    ignore_index: Size = -100,
    label_smoothing: Scalar = 0.0,
) -> SymTensor:
    if not (label_smoothing >= 0) & (label_smoothing <= 1):
        raise RefusedError(f"cross_entropy: label_smoothing must be from 0 to 1, not {label_smoothing}")
    logs = ops.log_softmax(input, int(input.ndim > 1))
    if not target.is_floating_point():
        return _negative_likelihood(logs, target, weight, reduction, ignore_index, label_smoothing)
    checks.shape("target", target, input.shape)
    scores, wanted = _by_class(logs, weight), _widened(_by_class(target, None))
    if label_smoothing != 0:
        wanted = ops.add(ops.mul(wanted, 1 - label_smoothing), label_smoothing / scores.shape[-1])
    return _reduced(ops.neg(ops.sum(ops.mul(wanted, scores), -1)), reduction).to(result_type([input, target]))
