"""Cross entropy and its gradient. One kernel gives both for class indices, and `linear.py` runs it on chunks."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl

from ... import ops
from ...errors import RefusedError
from ...plan.dtypes import DataType, float32, int32, int64, uint8
from ...trace import host
from ...trace.layouts import Shape
from ...trace.numbers import Scalar, Size, is_integer
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import FLOATS
from ..core.dimensions import block_size_for, on_cpu
from ..core.registry import operator

_INDICES = (int64, int32, uint8)
_BLOCK_BYTES = 16384


# A program takes the logits of one sample, in a tensor of (batch, classes, positions). It reads them once for the loss.
# With `scale`, it reads them again and writes the loss's gradient times that to `out`, which may be `logits`.
@triton.jit  # type: ignore[untyped-decorator]
def cross_entropy_rows(  # type: ignore[no-untyped-def]
    logits, target, weight, losses, scale, out, strides, out_strides, scale_stride, classes, positions, ignore_index,
    smoothing, SMOOTHS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row // positions * strides[0] + row % positions * strides[2]
    label = tl.load(target + row).to(tl.int64)
    is_ignored, is_valid = label == ignore_index, (label >= 0) & (label < classes)
    picked = tl.load(logits + label * strides[1], is_valid, 0.0).to(tl.float32)
    share = tl.where(is_valid, 1.0 - smoothing, float("nan"))
    if weight is not None:
        share *= tl.load(weight + label, is_valid, 0.0).to(tl.float32)

    peak, total, weighted, mass = -float("inf"), 0.0, 0.0, 0.0
    for start in tl.range(0, classes, BLOCK, num_stages=STAGES):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(logits + at.to(tl.int64) * strides[1], at < classes, -float("inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(x))
        shift = tl.where(higher == -float("inf"), 0.0, higher)
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp(x - shift))
        peak = higher
        if SMOOTHS:
            w = (at < classes).to(tl.float32) if weight is None else tl.load(weight + at, at < classes, 0.0)
            weighted += tl.sum(tl.where(at < classes, x - picked, 0.0) * w.to(tl.float32))
            mass += tl.sum(w.to(tl.float32))
    surprise, spread = (peak - picked) + tl.log(total), smoothing / classes
    if losses is not None:
        loss = share * surprise + spread * (mass * surprise - weighted) if SMOOTHS else share * surprise
        tl.store(losses + row, tl.where(is_ignored, 0.0, loss))

    if scale is not None:
        out += row // positions * out_strides[0] + row % positions * out_strides[2]
        factor = tl.load(scale + row * scale_stride).to(tl.float32)
        height = (share + spread * mass) / total
        # The end of the row was read last, so it is the most likely to be in a cache.
        for step in tl.range(tl.cdiv(classes, BLOCK), 0, -1, num_stages=STAGES):
            at = (step - 1) * BLOCK + tl.arange(0, BLOCK)
            x = tl.load(logits + at.to(tl.int64) * strides[1], at < classes, 0.0).to(tl.float32)
            slope = tl.exp(x - peak) * height - tl.where(at == label, share, 0.0)
            if SMOOTHS:
                slope -= spread if weight is None else spread * tl.load(weight + at, at < classes, 0.0).to(tl.float32)
            tl.store(out + at.to(tl.int64) * out_strides[1], tl.where(is_ignored, 0.0, slope * factor), at < classes)


@dataclass(frozen=True)
class Criterion:
    """All that the loss depends on besides the logits. For class indices, `target` is a contiguous vector."""

    target: SymTensor
    weight: SymTensor | None
    ignore_index: Size
    reduction: str
    smoothing: Scalar

    def of_rows(self, rows: slice) -> Criterion:
        return replace(self, target=self.target[rows])

    def divisor(self) -> Any:
        """Returns the weight of the samples that count, which the mean divides by. Other reductions have None."""
        if self.reduction != "mean":
            return None
        counts = ops.ne(self.target.to(int64), self.ignore_index)
        if self.weight is None:
            return ops.sum(counts)
        return ops.sum(ops.where(counts, ops.embedding(self.target.to(int64), self.weight[:, None])[:, 0], 0).float())

    def reduced(self, losses: SymTensor, divisor: Any, dtype: DataType) -> Any:
        if self.reduction == "none":
            return losses.to(dtype)
        return (ops.sum(losses) if self.reduction == "sum" else ops.div(ops.sum(losses), divisor)).to(dtype)

    def scale(self, grad: SymTensor, divisor: Any) -> SymTensor:
        """Returns the gradient of each sample's loss as a vector, given that of the result."""
        if self.reduction == "none":
            return grad.reshape(self.target.shape)
        return (grad if self.reduction == "sum" else ops.div(grad.float(), divisor)).expand(self.target.shape)

    def launch(self, logits: SymTensor, losses: SymTensor | None, scale: Any = None, out: Any = None) -> None:
        """Runs the kernel on `logits` of (batch, classes, positions). It needs both `scale` and `out`, or neither."""
        (batch, classes, positions), smooths = logits.shape, bool(self.smoothing != 0)
        most = 1024 if on_cpu() else _BLOCK_BYTES // logits.itemsize
        block = block_size_for(classes, most, 64)
        stages = 3 if block == most and not (smooths and self.weight is not None) else 1  # weights would not fit too
        cross_entropy_rows[(batch * positions,)](
            *(logits, self.target, self.weight, losses, scale, out),
            *(logits.stride(), (logits if out is None else out).stride(), 0 if scale is None else scale.stride(0)),
            *(classes, positions, self.ignore_index, self.smoothing * 1.0, smooths, block, stages),
            num_warps=min(max(block // 512, 1), 8),
        )


def checked_criterion(
    classes: Size, target: SymTensor, weight: SymTensor | None, ignore_index: Size, reduction: str, smoothing: Scalar
) -> Criterion:
    if reduction not in ("mean", "sum", "none"):
        raise RefusedError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if not (checks.number("label_smoothing", smoothing) >= 0) & (smoothing <= 1):
        raise RefusedError(f"label_smoothing must be from 0 to 1, not {smoothing}")
    host.require(is_integer(ignore_index), "ignore_index must be an int")
    if weight is not None:
        checks.tensor("weight", weight, dtypes=FLOATS)
        checks.shape("weight", weight, (classes,))
        weight = weight.contiguous()
    target = target if target.is_floating_point() else target.contiguous().view(target.numel())
    return Criterion(target, weight, ignore_index, reduction, smoothing)


def _checked(input: SymTensor, target: SymTensor, *options: Any) -> tuple[SymTensor, Criterion, Shape]:
    """Returns the logits as (batch, classes, positions), the criterion, and the shape of the samples' losses."""
    checks.tensor("input", input, range(1, 17), FLOATS)
    checks.tensor("target", target, dtypes=(*_INDICES, *FLOATS))
    batched = input if input.ndim > 1 else input[None]
    samples = (input.shape[0], *input.shape[2:]) if input.ndim > 1 else ()
    checks.shape("target", target, input.shape if target.is_floating_point() else samples)
    logits = batched.reshape(*batched.shape[:2], math.prod(batched.shape[2:]))
    target = target.reshape(logits.shape) if target.is_floating_point() else target
    return logits, checked_criterion(logits.shape[1], target, *options), samples


def class_weights(criterion: Criterion) -> Any:
    """Returns what multiplies each logarithm, where the target is probabilities of (batch, classes, positions)."""
    smoothing, target = criterion.smoothing, criterion.target
    smoothed = ops.add(ops.mul(target.float(), 1 - smoothing), smoothing / host.max(target.shape[1], 1))
    return smoothed if criterion.weight is None else ops.mul(smoothed, criterion.weight[:, None])


@operator
def cross_entropy(
    input: SymTensor,
    target: SymTensor,
    weight: SymTensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """The loss of logits of (classes,) or (batch, classes, ...), summed in float32. `target` has class indices, or
    probabilities in the shape of `input`. An index that is out of range and not `ignore_index` gives NaN.
    """
    logits, criterion, samples = _checked(input, target, weight, ignore_index, reduction, label_smoothing)
    if target.is_floating_point():
        terms = ops.mul(ops.log_softmax(logits, 1, float32), class_weights(criterion))
        return criterion.reduced(ops.neg(ops.sum(terms, 1)).view(samples), math.prod(samples), input.element)
    losses = host.empty(samples, float32)
    criterion.launch(logits, losses)
    return criterion.reduced(losses, criterion.divisor(), input.element)


def of_probabilities(grad: SymTensor, input: SymTensor, target: SymTensor, *options: Any) -> tuple[Any, Any]:
    """Returns the gradients of the logits and of a target of probabilities. `options` are those of a `Criterion`."""
    logits, criterion, samples = _checked(input, target, *options)
    scale = ops.div(grad.float(), -math.prod(samples) if criterion.reduction == "mean" else -1)
    scale = scale.reshape(logits.shape[0], 1, logits.shape[2]) if criterion.reduction == "none" else scale
    logarithms = ops.log_softmax(logits, 1, float32)
    of_input = ops.log_softmax_backward(ops.mul(class_weights(criterion), scale), logarithms, 1)
    of_target = ops.mul(ops.mul(logarithms, scale), 1 - criterion.smoothing)
    of_target = of_target if criterion.weight is None else ops.mul(of_target, criterion.weight[:, None])
    return of_input.to(input.element).reshape(input.shape), of_target.reshape(input.shape)


@operator
def cross_entropy_backward(
    grad_output: SymTensor,
    input: SymTensor,
    target: SymTensor,
    weight: SymTensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """The gradient of the logits of `cross_entropy`, given that of its result."""
    options = weight, ignore_index, reduction, label_smoothing
    logits, criterion, samples = _checked(input, target, *options)
    checks.tensor("grad_output", grad_output, dtypes=FLOATS)
    checks.shape("grad_output", grad_output, samples if reduction == "none" else ())
    if target.is_floating_point():
        return of_probabilities(grad_output, input, target, *options)[0]
    out = host.empty(logits.shape, input.element)
    criterion.launch(logits, None, criterion.scale(grad_output, criterion.divisor()), out)
    return out.view(input.shape)
