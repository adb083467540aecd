"""The attributes, methods and subscripts of parameters, and the Triton functions that mean more in an application."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import triton.language as tl

from . import intrinsics
from .algebra import Symbol, Variable, atom_of, call
from .emitter import Emitter, masks_of
from .ir import Element, Hole
from .values import Code, Gathered, Source, View, own_length

_ATOMICS = tuple(f"atomic_{name}" for name in ("add", "max", "min", "and", "or", "xor", "xchg"))
_OF_A_LOADED_TILE = ("shape", "ndim", "size", "source", "offsets", "mask")
_TAKE_SHAPES = ("zeros", "full", "arange", "reshape", "broadcast_to")
_MOVE_ELEMENTS = ("trans", "permute", "reshape", "ravel", "expand_dims", "broadcast_to", "flip")
_KEEP_ELEMENTS = """to cast where minimum maximum clamp abs cdiv add sub mul umulhi fma floor ceil exp exp2 log log2
sqrt rsqrt sigmoid sin cos erf fdiv div_rn sqrt_rn multiple_of max_contiguous cumsum cumprod rand randn
randint""".split()
_NEUTRAL: dict[str, Any] = {"sum": 0, "xor_sum": 0, "reduce_or": 0, "cumsum": 0, "cumprod": 1}
_NEUTRAL |= dict.fromkeys(("max", "argmax"), intrinsics.least_unless) | dict.fromkeys(
    ("min", "argmin"), intrinsics.greatest_unless
)
_ACT = ("store", "atomic", "device_print", "device_assert", "print", "inline_asm")


@dataclass(frozen=True, eq=False)
class Method:
    """Is called while reading, whatever its arguments are."""

    function: Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Member(Code):
    """An attribute of a computed value, which may turn out to be a method."""

    owner: Code | None = None


def _described(shape: tuple[Any, ...], name: str) -> Any:
    size = Method(lambda dim=None: shape if dim is None else shape[dim])
    return {"shape": shape, "ndim": len(shape), "size": size}[name]


def _source_attribute(out: Emitter, source: Source, name: str) -> Any:
    argument = source.parameter.argument
    if name in ("shape", "ndim", "size"):
        return _described(tuple(own_length(source.parameter, size) for size in argument.declared.shape), name)
    if name == "stride":
        strides = tuple(map(argument.stride, range(argument.rank)))
        return Method(lambda dim=None: strides if dim is None else strides[dim])
    if name == "data_ptr":
        out.body.pointers.add(argument)
        return Method(lambda: Code(Hole(argument), settled=True))
    if name == "dtype":
        return Code(Hole(Element(argument)), settled=True)
    raise AttributeError(f"a source has shape, ndim, size(), stride(), dtype and data_ptr(), but no {name}")


def _offsets(out: Emitter, view: View, dim: int | None = None) -> Code:
    if dim is None:
        return Code(out.use("offsets", view.access()), out.masks(view), settled=True)
    only = range(view.parameter.argument.rank)[dim]
    return Code(out.use("index", view.access(only)), out.masks(view, only), settled=True)


def attribute(out: Emitter, base: Any, name: str) -> Any:
    if isinstance(base, Code) and base.view and name in _OF_A_LOADED_TILE:
        base = base.view
    if isinstance(base, Source):
        return _source_attribute(out, base, name)
    if isinstance(base, View):
        view = base
        if name in ("shape", "ndim", "size"):
            sizes = (size if view.is_innermost else own_length(view.parameter, size) for _, size in view.open)
            return _described(tuple(sizes), name)
        if name == "dtype" and not view.is_innermost:
            return replace(view, level=view.level + 1, described=True)
        if name in ("dtype", "source"):
            return Source(view.parameter) if name == "source" else _source_attribute(out, Source(view.parameter), name)
        if name == "offsets":
            return Method(lambda dim=None: _offsets(out, view, dim))
    if isinstance(base, View | Gathered):
        place = base
        if name == "mask":
            access, where = (place.access(), ()) if isinstance(place, View) else (place.access, place.masks)
            return Code(out.use("mask", access, where=where), settled=True)
        if name in ("load", "store"):
            return Method(lambda *args, **kwargs: getattr(out, name)(place, *args, **kwargs))
        if name in _ATOMICS:
            return Method(lambda *args, **kwargs: out.atomic(name, place, *args, **kwargs))
    if not isinstance(base, View | Gathered | Code | Symbol):
        return getattr(base, name)
    owner = out.code(base)
    masks = tuple(ast.Attribute(mask, "T", ast.Load()) for mask in owner.masks if name == "T")
    # Triton would make a tensor of a size that is assigned to a variable, so these stay expressions.
    return Member(ast.Attribute(owner.node, name, ast.Load()), masks, None, owner.settled and name != "T", owner)


def subscript(out: Emitter, base: Any, index: Any) -> Any:
    parts = index if isinstance(index, tuple) else (index,)
    if isinstance(base, Source):
        return out.gather(base, parts)
    if isinstance(base, View) and any(part is not None and part != slice(None) for part in parts):
        if len(parts) > len(base.open) or any(p is None or (isinstance(p, slice) and p != slice(None)) for p in parts):
            raise IndexError(
                f"{base.parameter.name} has {len(base.open)} dimensions here, each of which takes an index or a plain :"
            )
        view = base
        for (slot, size), part in zip(base.open, parts, strict=False):
            if not isinstance(part, slice):
                position = out.index(part, single=True)
                if isinstance(loop := atom_of(position), Variable) and loop.role == "loop" and loop.extent is not None:
                    out.body.pairings.append((loop.extent, size))
                view = view.picked(slot, size, position)
        return view.entered()
    if not isinstance(base, View | Gathered | Code) and not any(
        isinstance(part, View | Code | Symbol) for part in parts
    ):
        return base[index]
    owner, node = out.code(base), out.node(index)
    masks = tuple(ast.Subscript(like(out, mask, owner), node, ast.Load()) for mask in owner.masks)
    return Code(ast.Subscript(owner.node, node, ast.Load()), masks, settled=isinstance(base, Member) and base.settled)


def like(out: Emitter, mask: ast.expr, value: Code) -> ast.expr:
    """The mask in the shape of a value that it belongs to."""
    return out.call(tl.broadcast_to, Code(mask), Code(ast.Attribute(value.node, "shape", ast.Load())))


def _padded(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_padded, value))
    return call("padded", value) if isinstance(value, Symbol) or (type(value) is int and value > 0) else value


def triton_call(out: Emitter, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Code:
    """A call that the kernel makes, of a function or of a tile's method."""
    owner = function.owner if isinstance(function, Member) else None
    name = function.node.attr if isinstance(function, Code) and isinstance(function.node, ast.Attribute) else ""
    name = name or getattr(function, "__name__", "")
    if owner and name != "to" and hasattr(tl, name) and (name in _MOVE_ELEMENTS or "where" in kwargs):
        function, args, owner = getattr(tl, name), [owner, *args], None
    if not owner and getattr(tl, name, None) is not function:
        module = str(getattr(function, "__module__", ""))
        name = "abs" if module.endswith("libdevice") else name if module.startswith(("triton", "builtins")) else "store"
    if name.startswith(_ACT):  # a function of the user's may do anything
        out.act()

    if name == "arange" and len(args) == 2 and all(isinstance(value, int | Symbol) for value in args):
        start = call("fixed", args[0])
        args = [start, start + _padded(args[1] - args[0])]
    elif name in ("zeros", "full") and args:
        args = [_padded(args[0]), *args[1:]]
    elif name in _TAKE_SHAPES:
        args, kwargs = (
            [*args[:1], *map(_padded, args[1:])],
            {k: _padded(v) if k == "shape" else v for k, v in kwargs.items()},
        )
    elif name == "static_range":
        args = [call("fixed", value) if isinstance(value, Symbol) else value for value in args]
    args = [out.code(value) if isinstance(value, View | Gathered) else value for value in args]

    if name in _NEUTRAL and (where := kwargs.pop("where", None)) is not None:
        neutral = _NEUTRAL[name]
        kept = out.call(neutral, where, args[0]) if callable(neutral) else out.call(tl.where, where, args[0], neutral)
        args[0] = Code(kept, masks_of(args[0]))
        if name.startswith("arg"):  # what is left out may tie with what is kept
            axis = args[1] if len(args) > 1 else kwargs.get("axis")
            args[0], function = (
                Code(out.call(intrinsics.marked_best, where, args[0], axis, name == "argmax")),
                tl.argmax,
            )
    masks = masks_of(owner, *args)
    if name in (*_MOVE_ELEMENTS, "histogram") and masks:
        args[0] = out.settle(args[0], "tile")
        masks = tuple(like(out, mask, args[0]) for mask in masks)
    if name == "histogram" and len(args) == 2:
        for mask in masks:
            given = kwargs.get("mask")
            kwargs["mask"] = Code(mask if given is None else ast.BinOp(out.node(given), ast.BitAnd(), mask))
    if name in _MOVE_ELEMENTS:
        masks = tuple(out.call(function, Code(mask), *args[1:], **kwargs) for mask in masks)
    return Code(out.call(function, *args, **kwargs), masks if name in _MOVE_ELEMENTS or name in _KEEP_ELEMENTS else ())
