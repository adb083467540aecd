"""Registers functions as PyTorch custom operators, for `torch.compile`, `torch.export` and autograd."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import _native
from ..errors import ArgumentError
from ..jit.function import Function
from ..jit.paths import Paths
from ..plan.tree import Interface, Path, Plan
from ..plan.values import Form, container_items
from ..trace.lower import compiled
from .fake import fake_results

_SCALARS = {"int": "Scalar", "uint": "Scalar", "float": "Scalar", "bool": "bool", "string": "str"}
_SCALARS |= {"dtype": "ScalarType", "tensor": "Tensor", "none": "Tensor?"}
_ITEMS = {"tensor": "Tensor", "int": "SymInt", "float": "float", "bool": "bool"}


def _leaves(form: Form) -> Iterator[Form]:
    if form.kind in ("tuple", "list", "dict"):
        for item in form.items:
            yield from _leaves(item)
    else:
        yield form


def _flattened(value: Any) -> list[Any]:
    container = container_items(value)
    return [leaf for item in container[1] for leaf in _flattened(item)] if container else [value]


def _owners(interface: Interface, path: Path) -> list[str]:
    """The parameter that each tensor argument belongs to."""
    pairs = zip(interface.parameters, path.root.signature, strict=True)
    return [parameter.name for parameter, form in pairs for leaf in _leaves(form) if leaf.kind == "tensor"]


def _written(interface: Interface, path: Path) -> set[str]:
    owners, launches = _owners(interface, path), path.leaf.launches if isinstance(path.leaf, Plan) else ()
    operands = (launch.operands[at] for launch in launches for v in launch.variants for at in v.binary.metadata.writes)
    return {owners[operand.memory] for operand in operands if operand.memory < len(owners)}


class _Promised(Function):
    """Takes no plan that writes to more than PyTorch was told, since a compiled program would not see that write."""

    mutated: set[str]

    def _graft(self, paths: Paths, fresh: Sequence[Path]) -> None:
        if others := sorted({name for path in fresh for name in _written(self._interface, path)} - self.mutated):
            raise ArgumentError(
                f"{self.__name__}: this call writes to {others[0]}, and the example that it was registered with does "
                "not. Register it with an example like this call."
            )
        super()._graft(paths, fresh)


def _type_of(name: str, form: Form, mutated: bool, optional: bool) -> str:
    kinds = {item.kind for item in form.items} or {"int"}
    is_list = form.kind in ("tuple", "list") and len(kinds) == 1 and kinds <= _ITEMS.keys()
    if not is_list and form.kind not in _SCALARS:
        raise ArgumentError(f"PyTorch has no type for {name}, a {form}. Pass its items as arguments of their own.")
    base = _ITEMS[kinds.pop()] if is_list else _SCALARS[form.kind]
    return base + f"(_{name}!)" * mutated + "[]" * is_list + "?" * (optional and form.kind != "none")


def _default_text(value: Any) -> str | None:
    if value is None or isinstance(value, bool | int | float):
        return repr(value)
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | tuple | list) else None


def _parameters(function: Function, path: Path, mutated: set[str]) -> str:
    """PyTorch takes no tensor by keyword alone, so every parameter can be given by position."""
    texts, has_default = [], True
    for (name, parameter), form in reversed(
        [*zip(function._code.signature.parameters.items(), path.root.signature, strict=True)]
    ):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise ArgumentError(f"{function.__name__}: an operator cannot take *{name}. Name its parameters.")
        default = _default_text(parameter.default)
        is_tensor = form.kind == "tensor" and parameter.default is not None
        has_default = has_default and default is not None and not is_tensor
        texts.append(f"{_type_of(name, form, name in mutated, parameter.default is None)} {name}")
        texts[-1] += f"={default}" * has_default
    return ", ".join(reversed(texts))


def _separate(results: list[Any], arguments: Sequence[Any]) -> list[Any]:
    """PyTorch lets no result share memory with an argument or with another result."""
    taken = [value.untyped_storage() for value in _flattened(arguments) if isinstance(value, torch.Tensor)]
    for at, value in enumerate(results):
        if isinstance(value, torch.Tensor):
            if any(value.untyped_storage() is storage for storage in taken):
                results[at] = value.clone()
            taken.append(value.untyped_storage())
    return results


def register(
    name: str,
    function: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., Any] | None = None,
) -> Any:
    """Defines the operator `name`, as "library::operator", and returns it, as `torch.library.custom_op` does.

    `args` and `kwargs` are an example of a call, which is compiled and not run. It gives the types of the parameters,
    and its plan tells which of them are written. `backward` and `setup_context` are `register_autograd`'s.
    """
    if not isinstance(function, Function):
        raise ArgumentError(f"only functions made by @tw.function can be registered, not {function!r}")
    if len(name.split("::")) != 2 or not all(part.isidentifier() and part.isascii() for part in name.split("::")):
        raise ArgumentError(f"an operator's name has the form 'library::operator', not {name!r}")
    with torch.no_grad():
        values, *place = function._function.describe_call(function._bind(*args, **kwargs or {}))
    configuration = function._function.configuration
    traced = function._tuner(configuration, values, _native.Session(*place)).trace(defaults=True)
    if traced.refusal:
        raise traced.refusal
    example, promised = compiled(traced), _Promised(function._code.body, function.__name__)
    assert isinstance(example.leaf, Plan)
    promised.mutated = mutated = _written(function._interface, example)
    promised, owners = promised._configured(configuration), _owners(function._interface, example)

    def is_returned(form: Form) -> bool:
        is_argument = form.kind == "tensor" and form.value.memory < len(owners)
        return form.kind in _ITEMS and not (is_argument and owners[form.value.memory] in mutated)

    forms = list(_leaves(example.leaf.result))
    kept = [at for at, form in enumerate(forms) if is_returned(form)]
    signature = function._code.signature

    def implementation(run: Callable[..., Any]) -> Callable[..., Any]:
        def call(*given: Any) -> Any:
            bound = inspect.BoundArguments(signature, dict(zip(signature.parameters, given, strict=False)))
            with torch.no_grad():
                results = _flattened(run(*bound.args, **bound.kwargs))
                if len(results) != len(forms):
                    raise ArgumentError(f"{name} gives {len(results)} results here, and {len(forms)} in its example")
                results = _separate([results[at] for at in kept], given)
            return results[0] if len(kept) == 1 else tuple(results) or None

        return call

    returns = ", ".join(_ITEMS[forms[at].kind] for at in kept)
    schema = f"({_parameters(function, example, mutated)}) -> {returns if len(kept) == 1 else f'({returns})'}"
    operator = torch.library.custom_op(name, implementation(promised), mutates_args=mutated, schema=schema)
    operator.register_fake(implementation(lambda *args, **kwargs: fake_results(function, args, kwargs)))
    if backward:
        operator.register_autograd(backward, setup_context=setup_context)
    return operator
