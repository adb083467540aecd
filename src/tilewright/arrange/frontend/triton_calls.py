"""Calls of Triton's functions from an application.

Most pass through. Sizes are padded to powers of two, reductions take `where=`, and a tile's mask follows its elements,
so that padding is never used as an index.
"""

from __future__ import annotations

import ast

import triton.language as tl

from . import intrinsics
from .algebra import Symbol, call
from .emitter import Emitter, masks_of
from .values import Code, Gathered, Member, View

_TAKE_SHAPES = ("zeros", "full", "arange", "reshape", "broadcast_to")
_MOVE_ELEMENTS = ("trans", "permute", "reshape", "ravel", "expand_dims", "broadcast_to", "flip")
_KEEP_ELEMENTS = """to cast where minimum maximum clamp abs cdiv add sub mul umulhi fma floor ceil exp exp2 log log2
sqrt rsqrt sigmoid sin cos erf fdiv div_rn sqrt_rn multiple_of max_contiguous cumsum cumprod rand randn
randint""".split()
# What a reduction puts in place of the elements that `where=` leaves out, or the function that puts it there.
_NEUTRAL: dict[str, object] = {"sum": 0, "xor_sum": 0, "reduce_or": 0, "cumsum": 0, "cumprod": 1}
_NEUTRAL |= dict.fromkeys(("max", "argmax"), intrinsics.least_unless) | dict.fromkeys(
    ("min", "argmin"), intrinsics.greatest_unless
)
_SIDE_EFFECTS = ("store", "atomic", "device_print", "device_assert", "print", "inline_asm")


def _padded(value: object) -> object:
    if isinstance(value, tuple | list):
        return tuple(map(_padded, value))
    return call("padded", value) if isinstance(value, Symbol) or (type(value) is int and value > 0) else value


def _pad_sizes(name: str, args: list[object], kwargs: dict[str, object]) -> tuple[list[object], dict[str, object]]:
    """Returns the arguments with each size of a tile as a constexpr power of two."""
    match name, args:
        case "arange", [int() | Symbol() as start, int() | Symbol() as end]:
            first, count = call("fixed", start), end - start
            return [first, first + (call("padded", count) if isinstance(count, Symbol) or count > 0 else count)], kwargs
        case "zeros" | "full", [shape, *rest]:
            return [_padded(shape), *rest], kwargs
        case "static_range", _:
            return [call("fixed", value) if isinstance(value, Symbol) else value for value in args], kwargs
    if name in _TAKE_SHAPES:
        return [*args[:1], *map(_padded, args[1:])], {k: _padded(v) if k == "shape" else v for k, v in kwargs.items()}
    return args, kwargs


def triton_call(out: Emitter, function: object, args: list[object], kwargs: dict[str, object]) -> Code:
    """Returns a call that the kernel makes, of a function or of a tile's method."""
    owner = function.owner if isinstance(function, Member) else None
    name = function.node.attr if isinstance(function, Code) and isinstance(function.node, ast.Attribute) else ""
    name = name or getattr(function, "__name__", "")
    if owner and name != "to" and hasattr(tl, name) and (name in _MOVE_ELEMENTS or "where" in kwargs):
        function, args, owner = getattr(tl, name), [owner, *args], None
    if not owner and getattr(tl, name, None) is not function:
        # libdevice is elementwise, like abs. A function of the user's may do anything, like a store.
        module = str(getattr(function, "__module__", ""))
        name = "abs" if module.endswith("libdevice") else name if module.startswith(("triton", "builtins")) else "store"
    if name.startswith(_SIDE_EFFECTS):
        out.side_effect()

    args, kwargs = _pad_sizes(name, args, kwargs)
    args = [out.code(value) if isinstance(value, View | Gathered) else value for value in args]

    if name in _NEUTRAL and (where := kwargs.pop("where", None)) is not None:
        neutral = _NEUTRAL[name]
        kept = out.call(neutral, where, args[0]) if callable(neutral) else out.call(tl.where, where, args[0], neutral)
        args[0] = Code(kept, masks_of(args[0]))
        if name.startswith("arg"):  # what is left out may tie with what is kept
            axis = args[1] if len(args) > 1 else kwargs.get("axis")
            args[0] = Code(out.call(intrinsics.marked_best, where, args[0], axis, name == "argmax"))
            function = tl.argmax
    masks = masks_of(owner, *args)
    if name in (*_MOVE_ELEMENTS, "histogram") and masks:
        args[0] = tile = out.settle(args[0], "tile")
        masks = tuple(out.broadcast_mask(mask, tile) for mask in masks)
    if name == "histogram" and len(args) == 2:
        for mask in masks:
            given = kwargs.get("mask")
            kwargs["mask"] = Code(mask if given is None else ast.BinOp(out.node(given), ast.BitAnd(), mask))
    if name in _MOVE_ELEMENTS:
        masks = tuple(out.call(function, Code(mask), *args[1:], **kwargs) for mask in masks)
    return Code(out.call(function, *args, **kwargs), masks if name in _MOVE_ELEMENTS or name in _KEEP_ELEMENTS else ())
