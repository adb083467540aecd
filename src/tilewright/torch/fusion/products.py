"""Joins matrix products with each other, and with the activation and the residual after them."""

from __future__ import annotations

import itertools
from typing import Any

from torch.fx import Node

from ... import ops
from ...trace.tensor import SymTensor
from ..graph.model import Model, TensorType, arguments, aten, is_tensor, name_of, only_user, type_of, value_of
from .activations import activation_after


def fused_linear(input: SymTensor, weight: SymTensor, bias: SymTensor | None, **epilogue: Any) -> SymTensor:
    result: SymTensor = ops.linear(input, weight, bias, **epilogue)
    return result


def _transposed(model: Model, node: Node, matrix: Node) -> Node:
    """Returns a right factor as `linear` takes it. A weight is stored so, since products read that layout fastest."""
    (rows, columns), dtype = type_of(matrix)
    if name_of(matrix) == "t" or (name_of(matrix) == "permute" and list(matrix.args[1]) == [1, 0]):
        return matrix.args[0]
    if (value := value_of(matrix)) is not None:
        is_copied = len(matrix.users) == 1
        return model.weight(f"t({matrix.target})", value.t().contiguous() if is_copied else value.t())
    return model.add(node, aten.t.default, matrix, type=TensorType((columns, rows), dtype))


def _is_linear(node: Node) -> bool:
    if name_of(node) != "linear" or len(type_of(node.args[1]).shape) != 2:
        return False
    bias = arguments(node)["bias"]
    return bias is None or type_of(bias).shape == type_of(node).shape[-1:]


def as_linear(model: Model) -> None:
    """Turns each product with one matrix into `linear`, on the shape that its rows have when not flattened."""
    for node in model.calls():
        name = name_of(node)
        if name not in ("addmm", "mm", "matmul") or node.target._overloadname != "default" or node.kwargs:
            continue
        *bias, left, right = node.args
        has_plain_bias = not bias or type_of(bias[0]).shape == type_of(node).shape[-1:]
        if len(type_of(right).shape) == 2 and has_plain_bias:
            model.replace(node, model.add(node, aten.linear.default, left, _transposed(model, node, right), *bias))
    for node in filter(_is_linear, model.calls()):
        if rows := _unflattened_rows(model, node):
            flat, (shape, dtype) = node.args[0], type_of(node)
            source = model.reshaped(node, flat, (*rows, type_of(flat).shape[-1]))
            wide = TensorType((*rows, shape[-1]), dtype)
            made = model.add(node, node.target, source, *node.args[1:], type=wide, **node.kwargs)
            model.replace(node, model.reshaped(node, made, shape))


def _unflattened_rows(model: Model, node: Node) -> tuple[Any, ...]:
    """Returns the sizes that a linear layer's rows have before a reshape of its input, or after one of its result."""
    flat, user = node.args[0], only_user(node)
    neighbours = [(flat.args[0], flat)] if name_of(flat) == "reshape" else []
    # A shared input keeps its shape, or its products could not be joined.
    if user is not None and name_of(user) == "reshape" and only_user(flat) is node and len(type_of(node).shape) == 2:
        neighbours.append((user, node))
    for wide, narrow in neighbours:
        if model.has_known_shape(wide) and model.has_known_shape(node):
            shape, flat_shape = type_of(wide).shape, type_of(narrow).shape
            if len(shape) > len(flat_shape) and shape[-1] == flat_shape[-1]:
                return tuple(shape[:-1])
    return ()


def join_shared_inputs(model: Model) -> None:
    """Makes one product of those that multiply the same input by weights, as for queries, keys and values."""
    groups: dict[Node, list[Node]] = {}
    for node in filter(_is_linear, model.calls()):
        source, weight, bias = arguments(node).values()
        # A weight that is used elsewhere too would be stored twice. Each part must start at a multiple of 16 bytes.
        is_own = value_of(weight) is not None and all(name_of(user) == "linear" for user in weight.users)
        if is_own and (bias is None or value_of(bias) is not None) and type_of(weight).shape[0] % 8 == 0:
            groups.setdefault(source, []).append(node)
    for source, nodes in groups.items():
        if len(nodes) > 1:
            _join(model, source, nodes)


def _join(model: Model, source: Node, nodes: list[Node]) -> None:
    first, weights = nodes[0], [node.args[1] for node in nodes]
    (*rows, _), dtype = type_of(first)
    ends = list(itertools.accumulate(type_of(weight).shape[0] for weight in weights))
    weight = model.add(first, aten.cat.default, weights, type=TensorType((ends[-1], type_of(source).shape[-1]), dtype))
    biases, bias = [arguments(node)["bias"] for node in nodes], None
    if any(biases):
        zeros = (value_of(weight).new_zeros(type_of(weight).shape[0]) for weight in weights)
        biases = [given or model.weight("zeros", absent) for given, absent in zip(biases, zeros, strict=True)]
        bias = model.add(first, aten.cat.default, biases, type=TensorType((ends[-1],), dtype))
    joined = model.add(first, aten.linear.default, source, weight, bias, type=TensorType((*rows, ends[-1]), dtype))
    paths = [node.meta.get("label", "").split(".") for node in nodes]
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    joined.meta["label"] = ".".join(names[0] for names in shared)
    for node, (start, end) in zip(nodes, itertools.pairwise([0, *ends]), strict=True):
        model.replace(node, model.add(node, aten.slice.Tensor, joined, -1, start, end))


def residual_after(node: Node) -> tuple[Node, Node] | None:
    """Returns the tensor of its own type that is added to a node's result, and the sum, if that is its only use."""
    total = only_user(node)
    if total is None or total.target is not aten.add.Tensor or total.kwargs or total.args[0] is total.args[1]:
        return None
    other = total.args[total.args[0] is node]
    return (other, total) if is_tensor(other) and type_of(other) == type_of(node) else None


def add_epilogues(model: Model) -> None:
    for node in filter(_is_linear, model.calls()):
        last, epilogue = node, dict[str, Any]()
        if activation := activation_after(last):
            epilogue["activation"], last = activation
        if residual := residual_after(last):
            epilogue["residual"], last = residual
        if epilogue:
            made = model.add(last, fused_linear, *arguments(node).values(), **epilogue)
            made.meta |= {key: node.meta[key] for key in ("label", "place") if key in node.meta}
            model.replace(last, made)
