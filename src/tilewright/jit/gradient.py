"""A function's gradient rule, and the host code that carries it out. `torch/autograd.py` hands both to PyTorch.

A rule is host code whose first parameter is the gradient of the result. It names what else it needs, so that nothing
more is kept for it: any parameter of the function, `<parameter>_shape`, `result`, `saved` or `needs`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import ArgumentError, RefusedError
from ..trace.layouts import Shape
from ..trace.numbers import is_number
from ..trace.tensor import SymTensor

SHAPE = "_shape"
Path = tuple[Any, ...]  # the indices and keys that lead to a leaf of nested tuples, lists and dicts
# A tensor that needs a gradient: its parameter, its path within that argument, its shape and its dtype.
Target = tuple[str, Path, Shape, Any]


def leaves_with_paths(value: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields what nested tuples, lists and dicts hold, each after its path."""
    if isinstance(value, tuple | list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves_with_paths(item, (*path, key))
    else:
        yield path, value


def leaves(value: object) -> Iterator[Any]:
    return (leaf for _, leaf in leaves_with_paths(value))


def _at(value: Any, path: Path) -> Any:
    """Returns the part of a value at a path, or () if it has none there. Every part of `None` is `None`."""
    if value is None or not path:
        return value
    items = dict(enumerate(value)) if isinstance(value, tuple | list) else value
    return _at(items.get(path[0], ()), path[1:]) if isinstance(items, dict) else ()


def mapped(function: Callable[[Any], Any], value: object) -> Any:
    """Applies a function to the `leaves` of a value, in their order."""
    if isinstance(value, tuple | list):
        items = [mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return {key: mapped(function, item) for key, item in value.items()} if isinstance(value, dict) else function(value)


def shapes_of(value: object) -> Any:
    """Returns what `<parameter>_shape` stands for. A number has the shape (), and anything else has None."""
    return mapped(lambda leaf: () if is_number(leaf) else tuple(leaf.shape) if hasattr(leaf, "shape") else None, value)


@dataclass(frozen=True)
class Gradient:
    """How to differentiate a function."""

    backward: Callable[..., Any] | None  # None if no result has a gradient, as for a comparison
    forward: Callable[..., Any] | None = None  # runs instead of the function, and returns (result, saved)
    writes: tuple[str, ...] = ()  # for an operator that works in place, where each result of `forward` belongs
    zeros: bool = False  # whether a result that was not used has zeros for a gradient, and not None
    statistics: tuple[str, ...] = ()  # running moments, which a later call may move before this one's backward pass


def _run(method: Callable[..., Any], code: tuple[object, ...], /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


class Rule:
    """A `Gradient` of one function, with its names checked against that function's parameters."""

    def __init__(self, name: str, signature: inspect.Signature, gradient: Gradient) -> None:
        self.name, self.gradient, self.parameters = name, gradient, signature.parameters
        if starred := [p.name for p in self.parameters.values() if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]:
            raise ArgumentError(f"{name} takes *{starred[0]}, so it cannot have a gradient. Name its parameters.")
        extras = ["needs", "result", *(f"{key}{SHAPE}" for key in self.parameters), *["saved"] * bool(gradient.forward)]
        self.reads = self._names(gradient.backward, 1, extras)
        self._forward_reads = self._names(gradient.forward, 0, ["needs"])

    def _names(self, code: Callable[..., Any] | None, skipped: int, extras: Sequence[str]) -> list[str]:
        """Returns the names that some host code takes. `**options` stands for the function's other parameters."""
        if code is None:
            return []
        listed = list(inspect.signature(code).parameters.values())
        if len(listed) < skipped:
            raise ArgumentError(f"the gradient of {self.name} must take the gradient of the result first")
        names = [p.name for p in listed[skipped:] if p.kind is not p.VAR_KEYWORD]
        if unknown := [name for name in names if name not in self.parameters and name not in extras]:
            raise ArgumentError(
                f"the gradient of {self.name} takes {unknown[0]}, which is not one of {', '.join(self.parameters)}. "
                f"It may also take a parameter's name with {SHAPE}, result, needs, and saved if there is a forward=."
            )
        has_rest = any(p.kind is p.VAR_KEYWORD for p in listed)
        return names + [name for name in self.parameters if has_rest and name not in (*names, "out")]

    def host_code(self, method: Callable[..., Any], *code: object) -> Callable[..., Any]:
        """Returns one of its methods with the user's code in plain sight, so that the state it reads is guarded."""
        body = functools.partial(_run, method, (self.gradient.forward, self.gradient.backward, *code))
        vars(body)["__signature__"] = inspect.signature(method)
        return body

    def _picked(self, names: Sequence[str], given: Mapping[str, object], needs: Collection[str]) -> dict[str, object]:
        defaults = {name: p.default for name, p in self.parameters.items() if p.default is not p.empty}
        shapes = {f"{name}{SHAPE}": shapes_of(value) for name, value in defaults.items()}
        known = {"needs": frozenset(needs), **shapes, **defaults, **given}
        return {name: known[name] for name in names}

    def forward(self, given: Mapping[str, object], needs: Sequence[str]) -> Any:
        """Is the host code of the forward pass, if the rule has its own. It returns the result and what is saved."""
        assert self.gradient.forward
        pair = self.gradient.forward(**self._picked(self._forward_reads, given, needs))
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise ArgumentError(f"the forward= of {self.name} must return a pair: the result, and what to save")
        return pair

    def _gradients(self, grad: object, given: Mapping[str, object], needs: Collection[str]) -> dict[str, Any]:
        """Returns the gradient of each parameter that needs one, if the rule gives it."""
        assert self.gradient.backward
        found = self.gradient.backward(grad, **self._picked(self.reads, given, needs))
        if not isinstance(found, dict):
            found = found if isinstance(found, tuple) else (found,)
            if len(found) > len(self.parameters):
                raise ArgumentError(f"{self.name} has {len(self.parameters)} parameters, but {len(found)} gradients")
            found = dict(zip(self.parameters, found, strict=False))
        if unknown := [name for name in found if name not in self.parameters]:
            raise ArgumentError(f"{self.name} has no parameter {unknown[0]!r}, for which its gradient returns a value")
        # A lambda spares the work for a gradient that is not needed.
        return {name: x() if inspect.isfunction(x) else x for name, x in found.items() if name in needs}

    def backward(self, grad: object, given: Mapping[str, object], targets: Sequence[Target]) -> tuple[Any, ...]:
        """Is the host code of the backward pass. It returns a gradient for each target."""
        found = self._gradients(grad, given, {name for name, *_ in targets})
        if missing := [name for name, *_ in targets if name not in found]:
            raise RefusedError(f"{self.name} has no gradient for {missing[0]}, which needs one. Detach it.")
        return tuple(self._fitted(found, *target) for target in targets)

    def _fitted(self, found: Mapping[str, Any], name: str, path: Path, shape: Shape, dtype: object) -> Any:
        """Sums a gradient over the dimensions along which its argument was broadcast, and casts it to its dtype."""
        if not isinstance(grad := _at(found[name], path), SymTensor | None):
            raise ArgumentError(
                f"the gradient of {self.name} must give {name} a tensor for each tensor that it holds, nested as "
                "those are. Return the gradients of several parameters in a tuple, or in a dict by name."
            )
        if grad is None:
            return None
        extra = grad.ndim - len(shape)
        differing = [at for at in range(max(extra, 0), grad.ndim) if grad.shape[at] != shape[at - extra]]
        if extra < 0 or any(shape[at - extra] != 1 for at in differing):
            raise RefusedError(f"{self.name}: {name} has the shape {tuple(shape)}, but its gradient has {grad.shape}")
        if summed := [*range(extra), *differing]:
            wide = dtype if getattr(dtype, "itemsize", 0) > grad.itemsize else grad.element
            grad = grad.sum(summed, dtype=wide).view(shape)
        return grad.to(dtype)

    def standalone(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns host code for the whole backward pass, which runs the forward pass again if it needs its results."""
        kind = inspect.Parameter
        own = [p for p in self.parameters.values() if p.name != "out"]
        first, last = kind("grad_output", kind.POSITIONAL_ONLY), kind("needs", kind.KEYWORD_ONLY, default=None)
        signature = inspect.Signature([first, *own, last])
        body = self.host_code(functools.partial(self._from_arguments, function, signature), function)
        vars(body)["__signature__"] = signature
        body.__doc__ = f"Returns the gradients of the arguments of {self.name} by name, or only of those in `needs`."
        return body

    def _from_arguments(self, function: Callable[..., Any], signature: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        grad, asked = given.pop("grad_output"), given.pop("needs", None)

        def is_float(leaf: object) -> bool:
            return isinstance(leaf, SymTensor) and leaf.is_floating_point()

        if not any(map(is_float, leaves(grad))):
            raise RefusedError(f"{self.name}_backward takes the gradient of the result first, as a tensor of floats")
        floats = [name for name, value in given.items() if any(map(is_float, leaves(value)))]
        needs = floats if asked is None else [asked] if isinstance(asked, str) else list(asked)
        known = {f"{name}{SHAPE}": shapes_of(value) for name, value in given.items()}
        if {"result", "saved"} & {*self.reads} - {*self.parameters}:
            pair = self.forward(given, needs) if self.gradient.forward else (function(**given), None)
            known["result"], known["saved"] = pair
            for path, leaf in leaves_with_paths(pair[0]):
                if is_float(leaf) and (part := _at(grad, path)) is not None and shapes_of(part) != leaf.shape:
                    raise RefusedError(
                        f"{self.name}_backward: the result is {shapes_of(pair[0])} in shape and nesting, but its "
                        f"gradient is {shapes_of(grad)}. Pass None for a part that has no gradient."
                    )
        found = self._gradients(grad, known | given, {*needs} & {*floats})
        if asked is not None and (missing := [name for name in needs if name not in found]):
            raise RefusedError(f"{self.name} has no gradient for {missing[0]}")

        def gradient_of(name: str) -> Any:
            paths = (path for path, _ in leaves_with_paths(given[name]))

            def fitted(leaf: Any) -> Any:
                path = next(paths)
                return self._fitted(found, name, path, leaf.shape, leaf.element) if is_float(leaf) else None

            return mapped(fitted, given[name])

        return {name: gradient_of(name) for name in needs if name in found}
