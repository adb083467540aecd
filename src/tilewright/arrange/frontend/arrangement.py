"""An arrangement as numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import ArgumentError
from .algebra import OPERATIONS, Atom, Variable, evaluate, of, variables_in
from .tensor import Tensor


def indices_of(tensor: Tensor) -> Any:
    found = tensor.index_map(lambda level, axis: of(Variable(f"{level} {axis}", "index")), lambda variable: None)
    sizes = {f"{level} {axis}": size for level, shape in enumerate(found.shapes) for axis, size in enumerate(shape)}
    source = tensor.source._declared.shape
    everything = (*sizes.values(), *source, *found.coordinates, *(bound.index for bound in found.bounds))
    if unknown := [variable.name for variable in variables_in(*everything) if variable.role != "index"]:
        raise ArgumentError(f"the arrangement is not concrete: give {', '.join(unknown)} a value through subs")
    shape: Any = tuple(sizes.values())
    grids = dict(zip(sizes, np.indices(shape, sparse=True), strict=True))

    def value_of(atom: Atom) -> Any:
        if isinstance(atom, Variable):
            return grids[atom.name]
        return OPERATIONS[atom.op](*(evaluate(operand, value_of) for operand in atom.operands))

    flat, inside = np.zeros(shape, np.int64), np.full(shape, True)
    for coordinate, size in zip(found.coordinates, source, strict=True):
        flat = flat * size + evaluate(coordinate, value_of)
    for bound in found.bounds:
        index = evaluate(bound.index, value_of)
        inside = inside & (index >= 0) & (index < bound.limit)
    return np.where(inside, flat, -1)


def eval(tensor: Tensor, subs: Mapping[Any, Any] | None = None) -> Any:
    """A NumPy array with all levels' dimensions: each element's row-major index in the source, or -1 if masked."""
    return tensor.eval(subs)


def subs(tensor: Tensor, subs: Mapping[Any, Any]) -> Tensor:
    """The arrangement with symbols replaced by ints, and sources' shapes by `{"shape": ...}` or another tensor's."""
    return tensor.subs(subs)


def arranged(arrangement: Callable[..., Any], tensors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The sources that the arrangement was given, and its results. One Tensor used twice becomes two."""
    if any(hasattr(tensor, "__dlpack__") for tensor in tensors):
        raise ArgumentError("an arrangement takes symbolic tensors, such as tw.Tensor(2). Give arrays to the kernel.")
    sources = [tensor.renewed() if isinstance(tensor, Tensor) else tensor for tensor in tensors]
    results = arrangement(*sources)
    return sources, [results] if isinstance(results, Tensor) or not hasattr(results, "__iter__") else list(results)
