"""Runs a call under PyTorch's autograd or `torch.autocast`. The extension sends such calls here, and no others.

The forward and the backward pass are each one call of a function. `jit/gradient.py` has their host code.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..dynamo import is_exporting
from ..errors import ArgumentError
from ..jit.function import Function
from ..jit.gradient import SHAPE, Rule, Target, leaves, leaves_with_paths, mapped, shapes_of
from ..ops.indexing.copies import cast

_TENSOR = object()  # stands for a tensor that autograd holds


def _without_tensors(value: object, tensors: list[torch.Tensor]) -> Any:
    """Moves the tensors that a value holds to a list."""

    def moved(leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        tensors.append(leaf)
        return _TENSOR

    return mapped(moved, value)


def _with_tensors(value: object, tensors: Sequence[object]) -> Any:
    rest = iter(tensors)
    return mapped(lambda leaf: next(rest) if leaf is _TENSOR else leaf, value)


def _as_views_if_shared(outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Marks as a view each result that shares memory, so that autograd refuses a write which it could not follow."""
    storages = [tensor.untyped_storage()._cdata for tensor in {*outputs, *inputs}]
    return [x.view_as(x) if storages.count(x.untyped_storage()._cdata) > 1 else x for x in outputs]


def _in_memory(grad: torch.Tensor | None) -> torch.Tensor | None:
    """Returns a gradient as a kernel can read it. Some of PyTorch's rules give sparse ones, lazy zeros or negations."""
    if grad is None:
        return None
    return grad.to_dense() if grad.is_sparse else grad.clone() if grad._is_zerotensor() or grad.is_neg() else grad


def _no_transforms(name: str) -> ArgumentError:
    return ArgumentError(f"{name} has no forward mode, and does not work under torch.func. Use torch.autograd.grad.")


class _Call:
    """One call under autograd. Once its forward pass has run, it holds no tensors."""

    def __init__(self, passes: _Passes, given: dict[str, Any]) -> None:
        self.passes, self.given = passes, given
        self.result: Any = None
        self.targets: list[Target] = []
        self.inputs: list[torch.Tensor] = []
        for name, value in given.items():
            for path, leaf in leaves_with_paths(value):
                if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
                    self.targets.append((name, path, tuple(leaf.shape), leaf.dtype))
                    self.inputs.append(leaf)


class _Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: torch.Tensor) -> Any:
        passes, given, call.given, call.inputs = call.passes, call.given, {}, []
        result, saved = passes.run(given, call, inputs)
        kept = {name: shapes_of(given[of]) for name, of in passes.shapes if of in given}
        known = {"result": result, "saved": saved, **given}
        for name in passes.rule.gradient.statistics:  # `data` has a version of its own, which no write changes
            known[name] = getattr(given.get(name), "data", None)
        kept.update((name, known[name]) for name in passes.rule.reads if name in known)
        tensors: list[torch.Tensor] = []
        call.given = _without_tensors(kept, tensors)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(passes.rule.gradient.zeros)
        ctx.call, ctx.autocast = call, None
        # The user's backward pass may call PyTorch, so it gets the forward pass's autocast, as under `custom_bwd`.
        if passes.is_users:
            device = inputs[0].device.type
            ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        outputs: list[torch.Tensor] = []
        call.result = _without_tensors(result, outputs)
        if not outputs:
            raise ArgumentError(
                f"{passes.rule.name} returns no tensor of PyTorch's, so a gradient would be lost. Results belong to "
                "the library of the first array, so pass that one as a tensor."
            )
        return tuple(_as_views_if_shared(outputs, inputs) if passes.is_users else outputs)

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> Any:
        raise _no_transforms(ctx.call.passes.rule.name)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        call: _Call = ctx.call
        if torch.is_grad_enabled():
            raise ArgumentError(f"{call.passes.rule.name} has no second derivative. Leave out create_graph=True.")
        if all(grad is None for grad in grads):
            return (None,) * (1 + len(call.targets))
        grads = tuple(map(_in_memory, grads))
        grad = grads[0] if call.result is _TENSOR else _with_tensors(call.result, grads)
        arguments = grad, _with_tensors(call.given, ctx.saved_tensors), call.targets
        if ctx.autocast and (ctx.autocast[2] or torch.is_autocast_enabled(ctx.autocast[0])):
            with torch.autocast(*ctx.autocast):
                return None, *call.passes.backward(*arguments)
        return None, *call.passes.backward(*arguments)


class _Passes:
    """The functions behind the autograd nodes of one function."""

    def __init__(self, function: Function, rule: Rule) -> None:
        self.function, self.rule, self.is_users = function, rule, not function._code.library
        self.node: Any = type(function.__name__, (_Node,), {})  # whose name profilers and errors show
        self.forward = Function(rule.host_code(rule.forward), function.__name__)._configured(
            function._function.configuration
        )
        self.backward = Function(rule.host_code(rule.backward), f"{function.__name__}_backward")
        # An operator's passes get all its arguments in one dict, whose many forms are no mistake of the user's.
        self.forward._warns_of_plans = self.backward._warns_of_plans = self.is_users
        others = [name for name in rule.reads if name not in rule.parameters]
        self.shapes = [(name, name.removesuffix(SHAPE)) for name in others if name.endswith(SHAPE)]
        self.is_positional = any(p.kind is p.POSITIONAL_ONLY for p in rule.parameters.values())

    def run(self, given: dict[str, Any], call: _Call, inputs: Sequence[torch.Tensor]) -> tuple[Any, Any]:
        """Runs the forward pass, and returns its result and what it saves."""
        versions = [tensor._version for tensor in inputs] if self.is_users else ()
        if self.rule.gradient.forward:
            pair = (ran := self.forward)(given, [name for name, *_ in call.targets])
        elif self.is_positional:
            bound = self.function._code.signature.bind_partial()
            bound.arguments.update(given)
            pair = (ran := self.function)(*bound.args, **bound.kwargs), None
        else:
            pair = (ran := self.function)(**given), None
        for (name, *_), tensor, version in zip(call.targets, inputs, versions, strict=False):
            if tensor._version != version:
                raise ArgumentError(f"{self.rule.name} wrote to {name}, which needs a gradient. Return a new tensor.")
        for place in ran._versions_of(ran._function.configuration).places() if ran._declaration.captures else ():
            if getattr(place.value(), "requires_grad", False):
                raise ArgumentError(
                    f"{self.rule.name} can read {place.text}, which needs a gradient and is not an argument. Pass it, "
                    "or detach it."
                )
        return pair  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=4096)
def _passes(function: Function, rule: Rule) -> _Passes:
    return _Passes(function, rule)


def _named(function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
    return {name: value for (name, _), value in zip(function._parameters, args, strict=False)} | dict(kwargs)


def _differentiate(function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    """Calls a function that has an argument which needs a gradient."""
    if (rule := function._rule) is None:
        raise ArgumentError(
            f"{function.__name__} has no gradient, but an argument needs gradients. Detach it, or call under "
            "torch.no_grad()."
        )
    if rule.gradient.backward is None:
        with torch.no_grad():
            return function(*args, **kwargs)
    if torch._C._are_functorch_transforms_active():
        raise _no_transforms(function.__name__)
    given = _named(function, args, kwargs)
    if not rule.gradient.zeros and given.get("out") is not None:
        raise ArgumentError(f"{function.__name__}: an argument needs gradients, which out= would lose. Leave it out.")
    call = _Call(_passes(function, rule), given)
    outputs = call.passes.node.apply(call, *call.inputs)
    result = outputs[0] if call.result is _TENSOR else _with_tensors(call.result, outputs)
    if rule.gradient.writes:  # PyTorch's own copy records a write to any view, and refuses one to a leaf
        pairs = zip(rule.gradient.writes, result, strict=True)
        return tuple(value if value is None else given[name].copy_(value) for name, value in pairs)
    return result


def _autocast(function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    """Calls an operator with its floats cast as `torch.autocast` asks. As in PyTorch, `out=` turns that off."""
    assert function._autocast
    given, (kind, names) = _named(function, args, kwargs), function._autocast
    casts = {}
    for name in names if given.get("out") is None else ():
        tensor: Any = given.get(name)
        is_cast = isinstance(tensor, torch.Tensor) and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        if is_cast and torch.is_autocast_enabled(device := tensor.device.type):
            casts[name] = torch.get_autocast_dtype(device) if kind == "lower" else torch.float32
    with torch._C._DisableAutocast():
        given |= {name: cast(given[name], dtype) for name, dtype in casts.items() if given[name].dtype != dtype}
        return function(**given)


def applies(function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Returns whether a call is one for `call`. The extension can tell that itself for plain tensors."""
    tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if function._autocast and torch._C._is_any_autocast_enabled():
        return bool(tensors)
    # An exported program is for inference, so it gets the function itself and not a forward pass that saves more.
    return torch.is_grad_enabled() and not is_exporting() and any(tensor.requires_grad for tensor in tensors)


def call(function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    is_autocast = function._autocast and torch._C._is_any_autocast_enabled()
    return (_autocast if is_autocast else _differentiate)(function, args, kwargs)
