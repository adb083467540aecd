"""What can be told of a tensor's elements before it is computed. Models build masks and positions from such tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from ..graph.model import arguments, is_tensor, name_of, type_of, value_of

_FILLS = {"zeros": 0, "ones": 1, "zeros_like": 0, "ones_like": 1, "new_zeros": 0, "new_ones": 1}
_FILLS["_efficientzerotensor"] = 0
_SELECTIONS = ("reshape", "expand", "slice", "select", "permute", "transpose", "gather", "index_select")
_MOST_ELEMENTS = 2**24  # of a constant that is looked into


def _is_small(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and 0 < tensor.numel() <= _MOST_ELEMENTS


def fill_value(node: Any) -> Any:
    """Returns the number that every element of a tensor is, or None."""
    if not is_tensor(node) or node.meta.get("written"):
        return None
    name, value = name_of(node), value_of(node)
    if value is not None:
        is_candidate = _is_small(value) and (value.numel() == 1 or not value.is_floating_point())
        return value.flatten()[0].item() if is_candidate and value.min() == value.max() else None
    if name in _SELECTIONS:
        return fill_value(node.args[0])
    number = arguments(node)["fill_value"] if name in ("full", "full_like", "new_full") else _FILLS.get(name)
    return number if isinstance(number, int | float) else None


def _only_axis(node: Node) -> int | None:
    """Returns the one dimension whose size is not 1, counted from the end."""
    shape = type_of(node).shape
    axes = [at - len(shape) for at, size in enumerate(shape) if size != 1]
    return axes[0] if len(axes) == 1 else None


def position_axis(node: Any) -> int | None:
    """Returns the dimension, counted from the end, along which a tensor is 0, 1, 2 and so on. Others only repeat it."""
    if not is_tensor(node) or type_of(node).dtype not in (torch.int64, torch.int32):
        return None
    name, value = name_of(node), value_of(node)
    if value is not None:
        counts = _is_small(value) and torch.equal(
            value.flatten().long().cpu(), torch.arange(value.numel(), device="cpu")
        )
        return _only_axis(node) if counts else None
    if name == "arange":
        given = arguments(node)
        return _only_axis(node) if (given.get("start", 0), given.get("step", 1)) == (0, 1) else None
    if name == "reshape":
        return _only_axis(node) if position_axis(node.args[0]) and _only_axis(node.args[0]) else None
    if name == "expand" or (name == "slice" and not arguments(node)["start"] and arguments(node)["step"] == 1):
        return position_axis(node.args[0])
    return None


def is_causal(node: Node) -> bool:
    """Whether a mask is true just where its column is at most its row."""
    name, value, shape = name_of(node), value_of(node), type_of(node).shape
    if len(shape) < 2 or 1 in shape[-2:] or type_of(node).dtype is not torch.bool:
        return False
    if value is not None:
        return _is_small(value) and torch.equal(value, torch.ones_like(value).tril())
    if name == "tril":
        return arguments(node)["diagonal"] == 0 and bool(fill_value(node.args[0]))
    if name == "reshape":
        return type_of(node.args[0]).shape[-2:] == shape[-2:] and is_causal(node.args[0])
    return (name, *map(position_axis, node.args[:2])) in (("le", -1, -2), ("ge", -2, -1))
