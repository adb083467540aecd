"""A linear layer and its cross entropy, over a chunk of the tokens at a time. Start at `_in_chunks`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import triton

from ... import ops
from ...plan.dtypes import float32, int32, int64
from ...trace import host
from ...trace.numbers import Scalar, Size
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import FLOATS
from ..core.dimensions import block_size_for
from ..core.registry import operator, operator_with
from ..matmul.dispatch import IMPLEMENTATIONS, multiply
from ..matmul.product import Product
from .cross_entropy import Criterion, checked_criterion

_FEWEST_ROWS, _MOST_CHUNKS = 256, 32
_MOST_ROUNDINGS = 4  # with more chunks than this, the weight's gradient is summed in float32


@operator_with(IMPLEMENTATIONS)
def add_product(out: SymTensor, a: SymTensor, b: SymTensor, accumulate: bool) -> None:
    """Writes or adds `a @ b` to `out`, which may be wider than they are."""
    multiply(Product(a, b.mT, out, residual=out if accumulate else None))


def _chunks(tokens: Size, width: Size) -> tuple[Size, list[slice]]:
    """Returns how many tokens a chunk has, and the chunks.

    With `width` tokens, the logits are as large as the weight. With fewer, adding to its gradient would take longer
    than computing what is added.
    """
    count = block_size_for(triton.cdiv(tokens, host.max(width, _FEWEST_ROWS)), _MOST_CHUNKS)
    rows = tokens if count == 1 else triton.cdiv(tokens, 16 * count) * 16
    return rows, [slice(at * rows, (at + 1) * rows) for at in range(count)]


def _in_chunks(
    x: SymTensor, weight: SymTensor, bias: SymTensor | None, criterion: Criterion, scale: Any, needs: Collection[str]
) -> tuple[SymTensor, dict[str, SymTensor]]:
    """Returns each token's loss, and the gradients in `needs` if those of the losses are `scale`."""
    (tokens, width), classes = x.shape, weight.shape[0]
    most, chunks = _chunks(tokens, width)
    # Rows that start at multiples of 32 bytes suit the fast products, whatever the size of the vocabulary.
    buffer, losses = host.empty((most, triton.cdiv(classes, 16) * 16), x.element), host.empty((tokens,), float32)
    wide = x.element if len(chunks) <= _MOST_ROUNDINGS else float32
    forms = {"input": (x.shape, x.element), "linear_weight": (weight.shape, wide)}
    forms["linear_bias"] = (len(chunks), classes), float32
    found = {name: host.empty(*form) for name, form in forms.items() if name in needs}
    for at, rows in enumerate(chunks):
        logits = ops.linear(x[rows], weight, bias, out=buffer[: x[rows].shape[0], :classes])
        gradient = (scale[rows], logits[..., None]) if found else ()  # it takes the place of the logits
        criterion.of_rows(rows).launch(logits[..., None], losses[rows], *gradient)
        if "input" in found:
            ops.mm(logits, weight, out=found["input"][rows])
        if "linear_weight" in found:
            add_product(found["linear_weight"], logits.mT, x[rows], at > 0)
        if "linear_bias" in found:
            ops.sum(logits, 0, dtype=float32, out=found["linear_bias"][at])
    if "linear_bias" in found:
        found["linear_bias"] = ops.sum(found["linear_bias"], 0)
    return losses, {name: tensor.to(x.element) for name, tensor in found.items()}


def loss_and_gradients(
    grad: SymTensor | None,
    needs: Collection[str],
    input: SymTensor,
    linear_weight: SymTensor,
    target: SymTensor,
    linear_bias: SymTensor | None,
    weight: SymTensor | None,
    reduction: str,
    ignore_index: Size | None,
    label_smoothing: Scalar,
) -> tuple[SymTensor, dict[str, SymTensor]]:
    """Returns the loss, and the gradients in `needs` given that of the loss. Without `grad`, that is 1."""
    checks.tensor("input", input, range(1, 17), FLOATS)
    checks.tensor("linear_weight", linear_weight, 2, (input.element,))
    checks.shape("linear_weight", linear_weight, (linear_weight.shape[0], input.shape[-1]))
    checks.tensor("target", target, dtypes=(int64, int32))
    checks.shape("target", target, input.shape[:-1])
    ignored = -100 if ignore_index is None else ignore_index
    criterion = checked_criterion(linear_weight.shape[0], target, weight, ignored, reduction, label_smoothing)
    divisor, scale = criterion.divisor(), None
    if needs:
        scale = criterion.scale(host.empty((), float32).fill_(1) if grad is None else grad, divisor)
    x = input.reshape(target.numel(), input.shape[-1])
    losses, found = _in_chunks(x, linear_weight, linear_bias, criterion, scale, needs)
    if "input" in found:
        found["input"] = found["input"].view(input.shape)
    return criterion.reduced(losses.view(target.shape), divisor, float32), found


@operator
def linear_cross_entropy(
    input: SymTensor,
    linear_weight: SymTensor,
    target: SymTensor,
    *,
    linear_bias: SymTensor | None = None,
    weight: SymTensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> SymTensor:
    """`cross_entropy` of `linear(input, linear_weight, linear_bias)` in float32, for an `input` of (..., width) and
    class indices of (...). `ignore_index` is -100 by default. It holds the logits of `width` tokens at a time, but of
    at least 256, and of at least 1/32 of them.
    """
    options = linear_bias, weight, reduction, ignore_index, label_smoothing
    return loss_and_gradients(None, (), input, linear_weight, target, *options)[0]
