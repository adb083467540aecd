"""Rules for losses. PyTorch's built-in functions take the reduction as a number."""

from __future__ import annotations

from ... import ops
from ...ops.core import checks
from ...ops.core.promotion import result_type
from ...plan.dtypes import int64
from ...trace.calls import rule
from ...trace.numbers import Scalar, Size
from ...trace.tensor import SymTensor

REDUCTIONS = ("none", "mean", "sum")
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


@rule("nll_loss_nd", "nll_loss", autocast="float32")
def nll_loss(
    input: SymTensor,
    target: SymTensor,
    weight: SymTensor | None = None,
    reduction: int = _MEAN,
    ignore_index: Size = -100,
) -> SymTensor:
    """A target that is out of range, and is not `ignore_index`, has a likelihood of 1."""
    checks.tensor("target", target, dtypes=[int64])
    scores = input.permute(0, *range(2, input.ndim), 1) if input.ndim > 2 else input
    checks.shape("target", target, scores.shape[:-1])
    if weight is not None:
        checks.shape("weight", weight, scores.shape[-1:])
        scores = ops.mul(scores, weight)
    counted, picked = ops.ne(target, ignore_index), _widened(ops.gather(scores, -1, target[..., None])[..., 0])
    losses = ops.where(counted, ops.neg(picked), 0)
    if reduction != _MEAN:
        return _reduced(losses, reduction).to(input.element)
    shares = counted if weight is None else ops.where(counted, ops.index(weight, [target]), 0)
    return ops.div(ops.sum(losses), ops.sum(shares, dtype=losses.element)).to(input.element)


@rule("cross_entropy_loss", autocast="float32")
def cross_entropy_loss(
    input: SymTensor,
    target: SymTensor,
    weight: SymTensor | None = None,
    reduction: int = _MEAN,
    ignore_index: Size = -100,
    label_smoothing: Scalar = 0.0,
) -> SymTensor:
    options = {"ignore_index": ignore_index, "reduction": REDUCTIONS[reduction], "label_smoothing": label_smoothing}
    # The operator gives the dtype of the logits, but PyTorch promotes that with the dtype of probabilities.
    return ops.cross_entropy(input.to(result_type([input, target])), target, weight, **options)
