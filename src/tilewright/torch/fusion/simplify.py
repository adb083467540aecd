"""Local rewrites that leave a graph in one form, which the other passes then match.

Every change of shape becomes `reshape`, and an `expand` moves after the elementwise operators that use it. A rule
returns the node to use in place of its own, or None.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ..graph.model import Model, TensorType, arguments, aten, is_tensor, name_of, type_of, value_of
from ..graph.sizes import Shape
from .constants import fold
from .contents import fill_value, position_axis

Rule = Callable[[Model, Node], Node | None]
_RULES: dict[str, list[Rule]] = {}
_ELEMENTWISE = frozenset(("_to_copy", "where", "masked_fill", "rsub", "__and__", "__or__", "__xor__", "softplus"))
_UNREPEATABLE = ("empty", "new_empty")  # the starts of names


def _rule(names: str) -> Callable[[Rule], Rule]:
    def enter(function: Rule) -> Rule:
        for name in names.split():
            _RULES.setdefault(name, []).append(function)
        return function

    return enter


def is_elementwise(node: Node) -> bool:
    name = name_of(node)
    is_tagged = bool(name) and torch.Tag.pointwise in node.target.tags and name != "clone"
    return is_tensor(node) and (is_tagged or name in _ELEMENTWISE or name in ("gelu", "hardtanh", "hardswish"))


def _filled(model: Model, node: Node, number: Any) -> Node:
    """Returns a tensor of the node's type that has one number everywhere, as a view of a single element."""
    shape, dtype = type_of(node)
    one = model.weight(f"the number {number}", torch.full((1,) * len(shape), number, dtype=dtype, device=model.device))
    return model.expanded(node, one, shape)


# ---- Copies and views


@_rule("clone contiguous alias detach lift_fresh_copy lift_fresh positive _to_copy to type_as")
def _copy(model: Model, node: Node) -> Node | None:
    source, dtype = node.args[0], type_of(node).dtype
    if type_of(source).dtype is dtype:
        return source
    return None if name_of(node) == "_to_copy" else model.add(node, aten._to_copy.default, source, dtype=dtype)


@_rule("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(model: Model, node: Node) -> Node | None:
    return None if arguments(node)["train"] and arguments(node)["p"] else node.args[0]


@_rule("copy")
def _overwritten(model: Model, node: Node) -> Node | None:
    return node.args[1] if type_of(node.args[1]) == type_of(node) else None


@_rule("reshape view _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as")
def _reshape(model: Model, node: Node) -> Node | None:
    source, (shape, dtype) = node.args[0], type_of(node)
    if type_of(source).dtype is not dtype:
        return None
    if type_of(source).shape != shape and name_of(source) == "reshape":
        return model.reshaped(node, source.args[0], shape)
    is_done = name_of(node) == "reshape" and tuple(node.args[1]) == shape and type_of(source).shape != shape
    return None if is_done else model.reshaped(node, source, shape)


@_rule("expand expand_as broadcast_to")
def _expand(model: Model, node: Node) -> Node | None:
    source, shape = node.args[0], type_of(node).shape
    if name_of(source) == "expand":
        return model.expanded(node, source.args[0], shape)
    is_done = name_of(node) == "expand" and tuple(node.args[1]) == shape and type_of(source).shape != shape
    return None if is_done else model.expanded(node, source, shape)


@_rule("slice")
def _whole_slice(model: Model, node: Node) -> Node | None:
    given = arguments(node)
    is_whole = not given["start"] and given["step"] == 1 and given["end"] in (None, 2**63 - 1)
    return node.args[0] if is_whole else None


def _unexpanded(node: Any) -> Any:
    """Returns what an `expand` repeats. With no dimensions, that would be promoted by other rules."""
    return node.args[0] if name_of(node) == "expand" and type_of(node.args[0]).shape else node


def _broadcast(shapes: list[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def _before_expanding(model: Model, node: Node) -> Node | None:
    """Computes each element once, and expands the result."""
    if name_of(node) == "masked_fill" or all(_unexpanded(x) is x for x in node.all_input_nodes):
        return None  # the result of `masked_fill` has the shape of its first operand
    args, kwargs = map_arg((node.args, node.kwargs), _unexpanded)
    shape = _broadcast([type_of(_unexpanded(x)).shape for x in node.all_input_nodes if is_tensor(x)])
    smaller = model.add(node, node.target, *args, type=type_of(node)._replace(shape=shape), **kwargs)
    return model.expanded(node, smaller, type_of(node).shape)


# ---- Tensors whose elements are known


@_rule("_efficientzerotensor")  # which PyTorch would fold into a tensor that has no memory
@_rule("zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full gather index_select slice")
def _uniform(model: Model, node: Node) -> Node | None:
    return None if (number := fill_value(node)) is None else _filled(model, node, number)


@_rule("add sub mul div __and__ __or__ bitwise_and bitwise_or logical_and logical_or")
def _identity(model: Model, node: Node) -> Node | None:
    name, (shape, dtype) = name_of(node), type_of(node)
    is_logic = name not in ("add", "sub", "mul", "div")
    if node.kwargs or len(node.args) != 2 or (is_logic and dtype is not torch.bool):
        return None
    if dtype.is_floating_point and name == "add":
        return None  # -0.0 + 0 is 0.0
    neutral = 1 if name in ("mul", "div") or "and" in name else 0
    for kept, other in [node.args, *[node.args[::-1]] * (name not in ("sub", "div"))]:
        number = other if isinstance(other, int | float) else fill_value(other)
        if number == neutral and is_tensor(kept) and type_of(kept).dtype is dtype:
            return model.expanded(node, kept, shape)
    return None


@_rule("ge")
def _position_is_natural(model: Model, node: Node) -> Node | None:
    return _filled(model, node, True) if position_axis(node.args[0]) and node.args[1] == 0 else None


def _placed(model: Model, node: Node, source: Node, axes: list[int]) -> Node:
    """Returns `source` with its dimensions at these axes of the node's shape, and repeated along the others."""
    shape = [1] * len(type_of(node).shape)
    for axis, size in zip(axes, type_of(source).shape, strict=True):
        shape[axis] = size
    return model.expanded(node, model.reshaped(node, source, tuple(shape)), type_of(node).shape)


@_rule("index")
def _index_by_positions(model: Model, node: Node) -> Node | None:
    source, indices = node.args
    sizes, shape = type_of(source).shape, type_of(node).shape
    if len(indices) != len(sizes) or not all(is_tensor(x) and type_of(x).dtype is torch.int64 for x in indices):
        return None
    pairs = [
        (position_axis(x), size) for x, size in zip(indices, sizes, strict=True) if size != 1 or fill_value(x) != 0
    ]
    axes = [axis for axis, size in pairs if axis and shape[axis] == size]
    if len(axes) < len(pairs) or axes != sorted(set(axes)):
        return None
    return _placed(model, node, model.reshaped(node, source, tuple(size for _, size in pairs)), axes)


@_rule("embedding")
def _rows_in_order(model: Model, node: Node) -> Node | None:
    """Takes the rows for positions, or for an index that is the same everywhere, as a view."""
    table, indices = node.args[:2]
    (rows, width), dtype = type_of(table)
    axis, row = position_axis(indices), fill_value(indices)
    if axis:
        start, count = 0, type_of(indices).shape[axis]
    elif row is not None and type_of(indices).shape and isinstance(rows, int) and 0 <= row < rows:
        start, count, axis = row, 1, -1
    else:
        return None
    part = model.add(node, aten.narrow.default, table, 0, start, count, type=TensorType((count, width), dtype))
    return _placed(model, node, part, [axis - 1, -1])


# ---- The sweep


def _rewritten(model: Model, node: Node) -> Node | None:
    if node.meta.get("written"):
        return None
    if all(map(model.has_known_shape, [node, *filter(is_tensor, node.all_input_nodes)])):
        for rule in [*_RULES.get(name_of(node), ()), *[_before_expanding] * is_elementwise(node)]:
            if found := rule(model, node):
                return found
    return fold(model, node)


def _key(node: Node) -> object:
    """Returns what equal nodes have in common. `repr` names a node, and tells 1 from 1.0 and 0.0 from -0.0."""
    name = name_of(node)
    is_pure = node.target is operator.getitem or (name and not name.startswith(_UNREPEATABLE))
    return (node.target, repr((node.args, node.kwargs))) if is_pure and not node.meta.get("written") else node


def simplify(model: Model) -> None:
    has_changed = True
    while has_changed:
        has_changed, seen = False, dict[object, Node]()
        for node in model.calls():
            first = seen.setdefault(_key(node), node)
            if found := first if first is not node and first.users else _rewritten(model, node):
                model.replace(node, found)
                has_changed = True
    _share_numbers(model)


def _share_numbers(model: Model) -> None:
    """Joins equal constants of one element. Each weight costs a call from Python a little."""
    seen: dict[object, Node] = {}
    for node in model.graph.find_nodes(op="get_attr"):
        if (value := value_of(node)) is not None and value.numel() == 1:
            first = seen.setdefault((type_of(node), repr(value.item())), node)
            if first is not node:
                model.replace(node, first)
