"""The layers that stay whole in a training graph: the host code of each one's forward and backward pass.

`training.py` puts them in the graph. Both passes get the arguments of PyTorch's operator by name. Forward returns its
result and then what else it makes. Backward gets those as `results`, and returns the gradients that `needs` names.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace as Arguments
from typing import NamedTuple

from ... import ops
from ...ops.gradients.attention import is_deterministic
from ...trace.tensor import SymTensor
from ..lowering.losses import REDUCTIONS

Tensors = Sequence[SymTensor]
Gradients = Mapping[str, SymTensor | None]
_AFFINE = ("input", "weight", "bias")


class Layer(NamedTuple):
    forward: Callable[[Arguments], Tensors]
    backward: Callable[[SymTensor, Arguments, Tensors, Collection[str]], Gradients]
    # Names what the backward pass does without, and so is not kept: tensors, or "results".
    ignores: Callable[[Arguments], Collection[str]] = lambda a: ["results"]


def _attention_options(a: Arguments) -> dict[str, object]:
    masking = {"attn_mask": a.attn_mask, "is_causal": a.is_causal}
    return masking | {"dropout_p": a.dropout_p, "seed": a.seed, "scale": a.scale, "enable_gqa": True}


def _attention(a: Arguments) -> Tensors:
    out = None
    if a.query.ndim == 4:  # each position's heads together, so that joining them is a view
        batch, heads, length, _ = a.query.shape
        out = a.query.new_empty(batch, length, heads, a.value.shape[-1]).transpose(1, 2)
    found: Tensors = ops.scaled_dot_product_attention(
        a.query, a.key, a.value, **_attention_options(a), return_lse=True, out=out
    )
    return found


def _attention_backward(grad: SymTensor, a: Arguments, results: Tensors, needs: Collection[str]) -> Gradients:
    found = ops.scaled_dot_product_attention_backward(
        grad, a.query, a.key, a.value, *results, **_attention_options(a), deterministic=is_deterministic()
    )
    return dict(zip(("query", "key", "value"), found, strict=True))


def _affine(backward: Callable[..., Tensors], *arguments: object, needs: Collection[str]) -> Gradients:
    return dict(zip(_AFFINE, backward(*arguments, [name in needs for name in _AFFINE]), strict=True))


def _batch_norm(a: Arguments) -> Tensors:
    """In training it also returns the new running statistics, if there are any."""
    running = [a.running_mean, a.running_var]
    updated = [x.clone() for x in running] if a.training and a.running_mean is not None else []
    return ops.batch_norm(a.input, *updated or running, a.weight, a.bias, a.training, a.momentum, a.eps), *updated


def _batch_norm_backward(grad: SymTensor, a: Arguments, results: Tensors, needs: Collection[str]) -> Gradients:
    running = a.running_mean, a.running_var
    return _affine(ops.batch_norm_backward, grad, a.input, *running, a.weight, a.training, a.eps, needs=needs)


def _row_norm(name: str) -> Layer:
    def forward(a: Arguments) -> Tensors:
        affine = [getattr(a, key) for key in _AFFINE[1:] if hasattr(a, key)]
        return [getattr(ops, name)(a.input, a.normalized_shape, *affine, a.eps)]

    def backward(grad: SymTensor, a: Arguments, results: Tensors, needs: Collection[str]) -> Gradients:
        found = getattr(ops, f"{name}_backward")(grad, a.input, a.normalized_shape, a.weight, a.eps)
        return dict(zip(_AFFINE, found, strict=False))

    return Layer(forward, backward)


def _cross_entropy(function: Callable[..., SymTensor], a: Arguments, *grad: SymTensor) -> SymTensor:
    options = {"reduction": REDUCTIONS[a.reduction], "label_smoothing": a.label_smoothing}
    return function(*grad, a.self, a.target, a.weight, ignore_index=a.ignore_index, **options)


LAYERS = {
    "scaled_dot_product_attention": Layer(_attention, _attention_backward, lambda a: []),
    "dropout": Layer(
        lambda a: [ops.dropout(a.input, a.p, seed=a.seed)],
        lambda grad, a, *_: {"input": ops.dropout(grad, a.p, seed=a.seed)},
        lambda a: ["input", "results"],
    ),
    "cross_entropy_loss": Layer(
        lambda a: [_cross_entropy(ops.cross_entropy, a)],
        lambda grad, a, *_: {"self": _cross_entropy(ops.cross_entropy_backward, a, grad)},
    ),
    "layer_norm": _row_norm("layer_norm"),
    "rms_norm": _row_norm("rms_norm"),
    "batch_norm": Layer(
        _batch_norm, _batch_norm_backward, lambda a: ["results", *("running_mean", "running_var") * a.training]
    ),
    "group_norm": Layer(
        lambda a: [ops.group_norm(a.input, a.num_groups, a.weight, a.bias, a.eps)],
        lambda grad, a, _, needs: _affine(
            ops.group_norm_backward, grad, a.input, a.num_groups, a.weight, a.eps, needs=needs
        ),
    ),
}
