"""The host code of a model: a loop over its nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
from torch.fx import Node
from torch.fx.node import map_aggregate

from ...errors import RefusedError, TraceError
from ...plan.values import dense_strides
from ...trace import host
from ...trace.layouts import all_of, statically_equal
from ...trace.numbers import Condition, Size, expr_of, is_integer
from ...trace.recorder import current
from ...trace.tensor import SymTensor
from .model import Model, is_tensor, type_of, value_of
from .operators import function_for
from .sizes import Sizes


def map_leaves(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """Maps the leaves of a node's arguments, and turns the graph's immutable containers into Python's."""
    if isinstance(value, dict):
        return {key: map_leaves(item, leaf) for key, item in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        return (list if isinstance(value, list) else tuple)(map_leaves(item, leaf) for item in value)
    return map_aggregate(value, leaf) if isinstance(value, slice) else leaf(value)


def learn_sizes(node: Node, value: Any, sizes: Sizes) -> None:
    """Takes the values of symbols from an input, or from a result whose size depends on data."""
    if isinstance(value, SymTensor) and "type" in node.meta:
        for extent, size in zip(type_of(node).shape, value.shape, strict=False):
            sizes.learn(extent, size)
    elif is_integer(value) and "extent" in node.meta:
        sizes.learn(node.meta["extent"], value)


def _holds_throughout(condition: Condition) -> bool:
    """Guards on a condition, unless that would give `prepare` two paths to follow."""
    return bool(current().oracle.is_single(expr_of(condition)) and condition)


def _channels_last_strides(shape: tuple[Size, ...]) -> tuple[Size, ...]:
    batch, *space, channels = dense_strides((shape[0], *shape[2:], shape[1]))
    return batch, channels, *space


def _in_known_sizes(node: Node, value: Any, sizes: Sizes) -> Any:
    """Returns a tensor with its layout written in the graph's sizes, which spares the guards of each view of it.

    An operator's result has sizes of its own, of which the trace knows nothing.
    """
    if not (isinstance(value, SymTensor) and is_tensor(node) and sizes.can_compute(type_of(node).shape)):
        return value
    shape = tuple(map(sizes.value, type_of(node).shape))
    if len(shape) != value.ndim or all(map(statically_equal, shape, value.shape)):
        return value
    # SymPy may have simplified a size past what `prepare` can prove, which then costs one path that only refuses.
    has_shape = all_of(ours == known for ours, known in zip(value.shape, shape, strict=True))
    host.require(has_shape, f"the sizes of {node.name} are not those that export found")
    layout: Callable[[tuple[Size, ...]], tuple[Size, ...]]
    for layout in (dense_strides, _channels_last_strides)[: 1 + (len(shape) > 2)]:
        if _holds_throughout(all_of(a == b for a, b in zip(value.stride(), layout(value.shape), strict=True))):
            return value._with(shape, layout(shape), whole=True)
    return value._with(shape, value.stride(), whole=True)


def run_node(node: Node, values: Mapping[Node, Any], sizes: Sizes) -> Any:
    """Returns a node's result, or the arguments of the output."""

    def leaf(value: Any) -> Any:
        return (
            values[value] if isinstance(value, Node) else sizes.value(value) if isinstance(value, sympy.Expr) else value
        )

    args, kwargs = map_leaves((node.args, node.kwargs), leaf)
    if node.op == "output":
        return args[0]
    function = function_for(node.target)
    assert function, node.target
    try:
        with current().labelled(node.meta.get("label", "")):
            return function(*args, **kwargs)
    except (RefusedError, TraceError) as error:
        if (probe := current().oracle.probe) and error is probe[1]:
            raise  # `prepare` is finding out whether a callee's refusal is caught, and would then inline that callee
        place = node.meta.get("place") or f"the node {node.name}"
        raise type(error)(f"{place}: {error}") from None


def results_of(
    model: Model, weights: Mapping[str, Any], inputs: Sequence[Any], sizes: Sizes | None = None
) -> Iterator[tuple[Node, Any]]:
    """Runs the graph on traced inputs, and yields each call with its result, and then the output."""
    sizes, tracer = sizes or Sizes(), current()
    values = dict(zip(model.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node, value in values.items():
        learn_sizes(node, value, sizes)
    for node in model.graph.nodes:
        if node.op == "get_attr":  # nothing else can reach a weight to resize it, so its layout needs no guard
            values[node] = tracer.own(weights[node.target])._with(type_of(node).shape, node.meta["strides"], whole=True)
        elif node.op == "placeholder":
            values[node] = _in_known_sizes(node, values[node], sizes)
        else:
            buffers = len(tracer.tensors)
            value = run_node(node, values, sizes)
            learn_sizes(node, value, sizes)
            is_new = isinstance(value, SymTensor) and value.memory.index >= buffers
            values[node] = _in_known_sizes(node, value, sizes) if is_new else value
            yield node, values[node]


def _count_launches() -> int:
    """Returns how many launches, and calls that have some, the host code has made."""
    tracer = current()
    return len(tracer.requests) + sum(any(trace.requests for trace in call.traces) for call in tracer.nested)


def run(model: Model, weights: Mapping[str, Any], inputs: Sequence[Any], sizes: Sizes | None = None) -> Any:
    """Returns the graph's outputs for traced inputs.

    The graph never writes the weights whose values it knows, but the kernel before it might. Its first launch waits
    for that kernel, so they count as frozen from then on.
    """
    tracer, before = current(), _count_launches()
    known = (node.target for node in model.graph.find_nodes(op="get_attr") if value_of(node) is not None)
    outer, unmarked = tracer.frozen, {tracer.own(weights[name]).memory for name in known}
    try:
        for _, result in results_of(model, weights, inputs, sizes):  # noqa: B007 (the last is the output)
            if unmarked and _count_launches() > before:
                tracer.frozen, unmarked = outer | unmarked, set()
    finally:
        tracer.frozen = outer
    return result


def separate(results: Sequence[Any]) -> list[Any]:
    """Copies each result that shares memory with an input, a weight or another result.

    Fusion removes copies and joins equal nodes, which must not show.
    """
    seen, found = set(), []
    for value in results:
        is_shared = isinstance(value, SymTensor) and (value.memory.address is not None or value.memory in seen)
        found.append(value.clone() if is_shared else value)
        seen.add(getattr(value, "memory", None))
    return found


class Subgraph:
    """A branch of `torch.cond`."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def __call__(self, *inputs: Any) -> Any:
        return run(self._model, self._model.weights, inputs)
