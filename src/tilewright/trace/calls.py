"""The table of PyTorch's operators that host code can call, by their ATen names. `torch/lowering/` fills it.

A rule is a function of traced tensors with PyTorch's signature. `call` derives the rest from it: the method, the form
that works in place, and `out=`.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from ..errors import RefusedError, TraceError
from ..plan.dtypes import DataType
from .recorder import current, untraceable
from .views import Strided

if TYPE_CHECKING:
    from .tensor import SymTensor

_Body = TypeVar("_Body", bound=Callable[..., Any])
# What `torch.autocast` does to an operator's floats: casts them to its dtype, or to float32 on a GPU or on any device.
Autocast = Literal["lower", "float32 on GPUs", "float32"]
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


@dataclass(frozen=True)
class Rule:
    body: Callable[..., Any]
    autocast: Autocast | None

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.body)


_RULES: dict[str, Rule] = {}
WRITES: dict[str, Callable[..., None]] = {}  # `copy_` and `fill_`, which the elementwise engine provides


def rule(*names: str, autocast: Autocast | None = None) -> Callable[[_Body], _Body]:
    """Enters a function under these names. A method's tensor becomes its parameter `input`, or else its first.

    It may take `out`, if it then writes a result of its operands' dtype there, even where `out` is one of them.
    """

    def enter(body: _Body) -> _Body:
        _RULES.update(dict.fromkeys(names, Rule(body, autocast)))
        return body

    return enter


def writer(name: str) -> Callable[..., None]:
    importlib.import_module("tilewright.ops.pointwise.engine")
    return WRITES[name]


def find(name: str) -> tuple[Rule, bool] | None:
    """Returns an operator's rule, and whether the name is that of its form in place."""
    importlib.import_module("tilewright.torch.lowering")
    if name in _RULES:
        return _RULES[name], False
    return (_RULES[name[:-1]], True) if name.endswith("_") and name[:-1] in _RULES else None


def names() -> list[str]:
    """Returns the public names of the operators that have rules."""
    importlib.import_module("tilewright.torch.lowering")
    return sorted(name for name in _RULES if not name.startswith("_"))


def no_rule(what: str, name: str) -> TraceError:
    """Returns the error for a call that cannot be traced, with the public function that comes closest."""
    operators = importlib.import_module("tilewright.ops").__all__
    known = f"tilewright.ops.{name}" if name in operators else f"torch.{name} or x.{name}()" if find(name) else ""
    remedy = f"Use {known}." if known else "Write it with tilewright.ops, tw.elementwise or a kernel of your own."
    return untraceable(f"{what} cannot be traced", f"{remedy} Or do it outside the function.")


def call_method(tensor: SymTensor, name: str, /, *args: Any, **kwargs: Any) -> Any:
    parameters = list(found[0].signature.parameters) if (found := find(name)) else []
    at = parameters.index("input") if "input" in parameters else 0
    if at > len(args):
        return call(name, *args, **kwargs, input=tensor)
    return call(name, *args[:at], tensor, *args[at:], **kwargs)


def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Does what PyTorch's operator of this name does."""
    if not (found := find(name)):
        raise no_rule(f"PyTorch's {name}", "")
    (known, in_place), tracer = found, current()
    args, kwargs = tracer.adopt((args, {_NUMPY_KEYWORDS.get(key, key): value for key, value in kwargs.items()}))
    out = kwargs.pop("out", None)
    try:
        given = known.signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        parameters = ", ".join(known.signature.parameters)
        raise untraceable(f"{name}: {error}", f"Here it takes ({parameters}).") from None
    if in_place:
        out = given.get("input", next(iter(given.values())))
    elif out is None and known.autocast and tracer.watches_torch:
        from .torch_mode import autocast

        args, kwargs = autocast(known.autocast, args, kwargs)
    if isinstance(out, Strided) and "out" in known.signature.parameters and _can_write_directly(out, given.values()):
        known.body(*args, **kwargs, out=out)
        return out
    result = known.body(*args, **kwargs)
    return result if out is None else _store(name, out, result)


def _can_write_directly(out: Strided, operands: Any) -> bool:
    tensors = [value for value in operands if isinstance(value, Strided)]
    return bool(tensors) and all(
        value is out or (value.element is out.element and value.memory is not out.memory) for value in tensors
    )


def _rank(dtype: DataType) -> int:
    return 2 if dtype.is_floating_point else int(dtype.name != "bool")


def _store(name: str, out: Any, result: Any) -> Any:
    """Copies a result to where the caller wants it. As in PyTorch, a float does not go into an integer."""
    if isinstance(out, Sequence):
        return tuple(_store(name, *pair) for pair in zip(out, result, strict=True))
    if _rank(result.element) > _rank(out.element):
        raise RefusedError(f"{name}: a result of {result.element} cannot be stored in a tensor of {out.element}")
    if result.shape != out.shape:
        raise RefusedError(f"{name}: a result of shape {result.shape} cannot be stored in one of shape {out.shape}")
    return out if result is out else out.copy_(result)
