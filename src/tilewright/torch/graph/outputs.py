"""Gives the outputs of a forward graph of `torch.compile` the layouts and the sharing that AOTAutograd expects.

The model's own outputs come first. The rest are saved for the backward graph, which takes them in any layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from ...trace.numbers import Size
from ...trace.tensor import SymTensor
from .model import Model, type_of
from .operators import with_strides
from .run import separate
from .sizes import extent_of


def _storage(node: object) -> Any:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value.untyped_storage() if isinstance(value, torch.Tensor) else None


def _fills_storage(tensor: torch.Tensor) -> bool:
    spare = extent_of(tensor.untyped_storage().nbytes()) - extent_of(tensor.numel()) * tensor.itemsize
    return bool(sympy.expand(spare) == 0)


def _view(base: SymTensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> SymTensor:
    return base._with(shape, strides, offset)


def _is_strided(node: object) -> bool:
    return getattr(node, "target", None) is with_strides


def arrange(model: Model, module: GraphModule, public: int) -> list[bool]:
    """Rewrites the outputs, and returns for each whether in PyTorch it is a view of an input or of a public output.

    AOTAutograd makes such a public one again from its strides and offset, so those must be PyTorch's.
    """
    output, theirs = model.graph.output_node(), module.graph.output_node().args[0]
    before, placeholders = list(output.args[0]), module.graph.find_nodes(op="placeholder")
    inputs = set(map(_storage, placeholders)) - {None}
    bases: dict[object, int] = {}  # the first public output that fills each storage
    for at, node in enumerate(theirs[:public]):
        if _is_strided(before[at]) and _fills_storage(node.meta["val"]):
            bases.setdefault(_storage(node), at)

    def arranged(at: int, ours: Any) -> Any:
        base = bases.get(storage := _storage(theirs[at]), at)
        if at >= public:
            return ours.args[0] if _is_strided(ours) and ours not in before[:public] else ours
        if base == at or storage in inputs or type_of(ours).dtype is not type_of(before[base]).dtype:
            return ours
        value = theirs[at].meta["val"]
        layout = type_of(ours).shape, tuple(map(extent_of, value.stride())), extent_of(value.storage_offset())
        return model.add(output, _view, before[base], *layout, type=type_of(ours))

    output.args = ([arranged(at, ours) for at, ours in enumerate(before)],)
    for node in filter(lambda value: isinstance(value, Node), before):
        model.prune(node)
    # The partitioner may save an input that AOTAutograd overwrites after the call.
    facts = zip(placeholders, torch._guards.TracingContext.get().fw_metadata.input_info, strict=False)
    written = {_storage(node) for node, fact in facts if fact.mutates_data}
    return [
        (storage in inputs or bases.get(storage, at) != at) and (at < public or storage not in written)
        for at, storage in enumerate(map(_storage, theirs))
    ]


def separated(results: Sequence[Any], views: Sequence[bool], public: int) -> list[Any]:
    """Copies each result that a write to an input or to a public output would change, unless it is one of `views`."""
    own = iter(separate([value for value, is_view in zip(results[:public], views, strict=False) if not is_view]))
    found = [value if is_view else next(own) for value, is_view in zip(results[:public], views, strict=False)]
    shown = {value.memory for value in found if isinstance(value, SymTensor)}
    for value, is_view in zip(results[public:], views[public:], strict=True):
        is_exposed = isinstance(value, SymTensor) and (value.memory.address is not None or value.memory in shown)
        found.append(value.clone() if is_exposed and not is_view else value)
    return found
