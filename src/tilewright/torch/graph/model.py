"""A graph with its weights, and what fusion needs to read and rewrite its nodes.

The graph is functional. A node's `meta` may hold:

- "type": the `TensorType` of a tensor, or "extent": the expression of an integer;
- "value": a tensor that is known when the model is built, and "strides": those of a weight;
- "label" and "place": the user's module and line;
- "source": the name of the node of PyTorch's graph that has the same value.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node

from .sizes import Shape, is_computable

aten = torch.ops.aten
SEEDS = 2**62  # a seed is less than this


class TensorType(NamedTuple):
    shape: Shape
    dtype: torch.dtype


def type_of(node: Node) -> TensorType:
    found: TensorType = node.meta["type"]
    return found


def is_tensor(value: object) -> bool:
    return isinstance(value, Node) and "type" in value.meta


def value_of(value: object) -> Any:
    """Returns the tensor that a node always gives, or None."""
    return value.meta.get("value") if isinstance(value, Node) else None


def name_of(value: object) -> str:
    """Returns the name of a node's ATen operator without the overload, or "" for anything else."""
    target = getattr(value, "target", None)
    is_aten = isinstance(target, torch._ops.OpOverload) and target.namespace == "aten"
    return target.overloadpacket.__name__ if target and is_aten else ""


def arguments(node: Node) -> dict[str, Any]:
    """Returns the arguments of an ATen operator by name, with the defaults filled in."""
    declared = node.target._schema.arguments
    given = dict(zip((parameter.name for parameter in declared), node.args, strict=False)) | dict(node.kwargs)
    return {parameter.name: given.get(parameter.name, parameter.default_value) for parameter in declared}


def first_result_of(node: Node) -> Node:
    """Returns the call whose first result a node is. If a call has only one, that is the node itself."""
    return node.args[0] if node.target is operator.getitem and node.args[1] == 0 else node


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


@dataclass
class Model:
    device: torch.device
    graph: Graph = field(default_factory=Graph)
    weights: dict[str, torch.Tensor] = field(default_factory=dict)  # by the target of their `get_attr` nodes
    symbols: set[sympy.Symbol] = field(default_factory=set)  # those that the inputs' sizes determine
    implementations: list[object] = field(default_factory=list)  # the user's code, whose Python state is guarded

    def calls(self) -> Iterator[Node]:
        """Yields each call that is still in use, in order. The graph may be changed meanwhile."""
        return (node for node in list(self.graph.nodes) if node.op == "call_function" and node.users)

    def has_known_shape(self, node: object) -> bool:
        """Whether the inputs' sizes give the node's, so that they can be arguments of a new node."""
        return is_tensor(node) and all(is_computable(size, self.symbols) for size in type_of(node).shape)

    def weight(self, name: str, tensor: torch.Tensor, is_frozen: bool = True) -> Node:
        """Returns a new node for a tensor. Fusion may compute with one that is frozen."""
        with self.graph.inserting_before(next(iter(self.graph.nodes), None)):
            node = self.graph.create_node("get_attr", name)
        names = itertools.chain([name], (f"{name} ({count})" for count in itertools.count(2)))
        node.target = next(free for free in names if free not in self.weights)
        self.weights[node.target] = tensor
        node.meta |= {"type": TensorType(tuple(tensor.shape), tensor.dtype), "strides": tensor.stride()}
        node.meta |= {"value": tensor} if is_frozen else {}
        return node

    def add(
        self, before: Node, target: Callable[..., Any], *args: Any, type: TensorType | None = None, **kwargs: Any
    ) -> Node:
        """Returns a new call, with the label and by default the type of the node that it precedes."""
        with self.graph.inserting_before(before):
            node = self.graph.call_function(target, args, kwargs)
        node.meta = {key: before.meta[key] for key in ("label", "place") if key in before.meta}
        node.meta["type"] = type or type_of(before)
        return node

    def reshaped(self, before: Node, node: Node, shape: Shape, target: Any = aten.reshape.default) -> Node:
        """Returns a node with another shape: by `reshape`, or by `expand` if that is the target."""
        old = type_of(node)
        return node if old.shape == shape else self.add(before, target, node, shape, type=old._replace(shape=shape))

    def expanded(self, before: Node, node: Node, shape: Shape) -> Node:
        return self.reshaped(before, node, shape, aten.expand.default)

    def replace(self, old: Node, new: Node) -> None:
        """Gives a node's users another with the same value, and removes what only the old one needed."""
        old.replace_all_uses_with(new)
        if "source" in old.meta:
            new.meta.setdefault("source", old.meta["source"])
        self.prune(old)

    def prune(self, node: Node) -> None:
        pending = [node]
        while pending:
            node = pending.pop()
            if not (node.users or node._erased or node.op in ("placeholder", "output") or node.meta.get("checks")):
                pending += node.all_input_nodes
                if node.op == "get_attr":
                    del self.weights[node.target]
                node.meta.pop("value", None)
                self.graph.erase_node(node)
