"""The gradients of the losses."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ... import ops
from ...plan.dtypes import float16
from ...trace.tensor import SymTensor
from ..loss.cross_entropy import of_probabilities
from ..loss.linear import loss_and_gradients
from .table import Gradients, rule


@rule("cross_entropy")
def _cross_entropy(grad: SymTensor, input: SymTensor, target: SymTensor, needs: Collection[str], **options: Any) -> Any:
    if "target" not in needs:
        return {"input": ops.cross_entropy_backward(grad, input, target, **options)}
    in_order = (options[name] for name in ("weight", "ignore_index", "reduction", "label_smoothing"))
    return of_probabilities(grad, input, target, *in_order)


def _with_gradients(needs: Collection[str], **arguments: Any) -> Any:
    """Computes the gradients while it has the logits, if the backward pass will only have to multiply them.

    In float16 they would underflow without the factor that a `GradScaler` brings in later.
    """
    is_early = arguments["reduction"] != "none" and arguments["input"].element is not float16
    return loss_and_gradients(None, needs if is_early else (), **arguments)


@rule("linear_cross_entropy", forward=_with_gradients)
def _linear_cross_entropy(grad: SymTensor, saved: Gradients, needs: Collection[str], **arguments: Any) -> Gradients:
    if not saved:
        return loss_and_gradients(grad, needs, **arguments)[1]
    return {name: ops.mul(gradient, grad) for name, gradient in saved.items()}
