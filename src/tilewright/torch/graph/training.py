"""Decides what PyTorch's autograd sees while it traces a graph for the backend of `torch.compile`.

PyTorch would take attention, dropout, norms and losses apart, and differently on each device. Within `intercepted()`,
each of `layers.py` becomes one node of the forward graph and one of the backward graph.
"""

# mypy: disable-error-code="untyped-decorator"

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace as Arguments
from typing import Any

import torch
from torch._C import DispatchKey
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...ops.attention.options import MAX_HEAD_SIZE
from .layers import LAYERS
from .model import SEEDS, aten

Tensors = Sequence[torch.Tensor | None]
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_ATTENTION, _CROSS_ENTROPY = "scaled_dot_product_attention", "cross_entropy_loss"
_RUNNING = ("running_mean", "running_var")


def _tensor_names(name: str) -> list[str]:
    parameters = getattr(aten, name).default._schema.arguments
    return [*(parameter.name for parameter in parameters if "Tensor" in str(parameter.type)), "seed"]


def _arguments(name: str, tensors: Sequence[Any], options: str) -> Arguments:
    return Arguments(**dict(zip(_tensor_names(name), tensors, strict=True)), **json.loads(options))


def _pytorchs(name: str, a: Arguments) -> torch.Tensor:
    """Calls PyTorch's own implementation of a layer."""
    operator = getattr(aten, name).default
    parameters = operator._schema.arguments
    named = {p.name: getattr(a, p.name) for p in parameters if p.kwarg_only}
    positional = [getattr(a, p.name) for p in parameters if not p.kwarg_only]
    with torch._C._DisableAutocast():
        return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *positional, **named)


# ---- The two operators. Their bodies are host code, and `options` is JSON for the arguments that are not tensors.


@torch.library.custom_op(
    "tilewright_layer::forward", mutates_args=(), schema="(str name, Tensor?[] tensors, str options) -> Tensor[]"
)
def _forward(name: str, tensors: Sequence[Any], options: str) -> list[Any]:
    return list(LAYERS[name].forward(_arguments(name, tensors, options)))


@_forward.register_fake
def _forward_types(name: str, tensors: Tensors, options: str) -> list[torch.Tensor]:
    """The result has the strides that PyTorch gives it, since the model may go on to view it."""
    a = _arguments(name, tensors, options)
    if name == "dropout":
        return [torch.empty_like(a.input)]
    result = _pytorchs(name, a)
    if name == _ATTENTION:
        return [result, result.new_empty(result.shape[:-1], dtype=torch.float32)]
    is_updated = name == "batch_norm" and a.training and a.running_mean is not None
    return [result, *(torch.empty_like(getattr(a, running)) for running in _RUNNING if is_updated)]


@torch.library.custom_op(
    "tilewright_layer::backward",
    mutates_args=(),
    schema="(str name, Tensor grad, Tensor?[] tensors, Tensor[] results, str options, str needs) -> Tensor[]",
)
def _backward(name: str, grad: Any, tensors: Sequence[Any], results: list[Any], options: str, needs: str) -> list[Any]:
    found: Any = LAYERS[name].backward(grad, a := _arguments(name, tensors, options), results, needs.split())
    return [found[key].to(grad.element if (x := getattr(a, key)) is None else x.element) for key in needs.split()]


@_backward.register_fake
def _backward_types(name: str, grad: torch.Tensor, tensors: Tensors, _: Tensors, options: str, needs: str) -> Tensors:
    a = _arguments(name, tensors, options)
    return [torch.empty_like(grad if (x := getattr(a, key)) is None else x) for key in needs.split()]


class _Layer(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, name: str, options: str, *tensors: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        results = _forward(name, list(tensors), options)
        ignored = LAYERS[name].ignores(_arguments(name, tensors, options))
        kept = [None if key in ignored else tensor for key, tensor in zip(_tensor_names(name), tensors, strict=True)]
        ctx.save_for_backward(*kept, *(() if "results" in ignored else results))
        ctx.mark_non_differentiable(*results[1:])
        ctx.name, ctx.options = name, options
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor, *_: torch.Tensor) -> Tensors:
        names, saved = _tensor_names(ctx.name), list(ctx.saved_tensors)
        needs = [key for key, is_needed in zip(names, ctx.needs_input_grad[2:], strict=True) if is_needed]
        found = _backward(ctx.name, grad, saved[: len(names)], saved[len(names) :], ctx.options, " ".join(needs))
        return None, None, *map(dict(zip(needs, found, strict=True)).get, names)


# ---- Interception


def _needs_gradient(*values: object) -> bool:
    return torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in values)


def _kernels_serve(name: str, a: Arguments) -> bool:
    """Whether the kernels can take a call of floats. They give no gradient to a mask, a target or a class's weight."""
    if name == _CROSS_ENTROPY:
        return not _needs_gradient(a.target, a.weight)
    if name != _ATTENTION:
        return True
    shapes = query, key, value = a.query.shape, a.key.shape, a.value.shape
    is_alike = len(query) == len(key) and query[:-3] == key[:-3] and key[:-1] == value[:-1]
    has_groups = is_alike and (len(query) == 2 or query[-3] % key[-3] == 0)
    return has_groups and all(shape[-1] <= MAX_HEAD_SIZE for shape in shapes) and not _needs_gradient(a.attn_mask)


def _layer(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Does a call of one of `LAYERS`. One that draws is ours without gradients too, as checkpointing may repeat it."""
    parameters, names = getattr(aten, name).default._schema.arguments, _tensor_names(name)
    given: dict[str, Any] = {"seed": None, **{p.name: p.default_value for p in parameters}, **kwargs}
    given |= zip((parameter.name for parameter in parameters), args, strict=False)
    first = given[names[0]]
    draws = given.get("dropout_p") or (given.get("train") and given["p"])
    if not (draws or (name != "dropout" and _needs_gradient(*given.values()))):
        return original(*args, **kwargs)
    if first.dtype not in _FLOATS or not _kernels_serve(name, Arguments(**given)):
        with sdpa_kernel(SDPBackend.MATH):  # PyTorch's other kernels of attention have no gradient here
            return original(*args, **kwargs)
    if name == _CROSS_ENTROPY and torch.is_autocast_enabled(first.device.type):  # on a GPU, it casts only the parts
        given["self"] = first.float()
    if draws:
        given["seed"] = torch.randint(SEEDS, (), device=first.device)
    tensors = {key: given.pop(key) for key in names}
    result, *others = _Layer.apply(name, json.dumps(given, default=int), *tensors.values())
    for key, updated in zip(_RUNNING, others if name == "batch_norm" else (), strict=False):
        tensors[key].copy_(updated)
    return result


@contextlib.contextmanager
def _replaced(operator: Any, replacement: Callable[..., Any]) -> Iterator[None]:
    """Gives an operator another kernel in PyTorch's Python dispatcher, which only tracing uses, as export does."""
    before = dict(operator.py_kernels)
    composite = DispatchKey.CompositeImplicitAutograd
    kernel = functools.partial(replacement, before.get(composite) or functools.partial(operator._op_dk, composite))
    operator.py_kernels.update({composite: kernel, DispatchKey.Autograd: kernel})
    operator._dispatch_cache.clear()
    try:
        yield
    finally:
        operator.py_kernels.clear()
        operator.py_kernels.update(before)
        operator._dispatch_cache.clear()


@contextlib.contextmanager
def intercepted() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in LAYERS:
            stack.enter_context(_replaced(getattr(aten, name).default, functools.partial(_layer, name)))
        yield
