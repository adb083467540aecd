"""Index maps: what an arrangement comes down to, once its meta-operations have been followed to the source."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...errors import ArgumentError
from .algebra import OPERATIONS, Atom, Expr, Variable, call, evaluate, of, variables_in


@dataclass(frozen=True, slots=True)
class Bound:
    """An element is masked unless `0 <= index < limit`."""

    index: Expr
    limit: Expr
    assumed: bool = False  # the index's extent comes from this bound, so it proves nothing about it

    def mapped(self, apply: Callable[[Expr], Expr]) -> Bound:
        return Bound(apply(self.index), apply(self.limit), self.assumed)


@dataclass(frozen=True, slots=True)
class IndexMap:
    """Where each element of an arrangement is in its source."""

    shapes: tuple[tuple[Expr, ...], ...]  # of each level, outermost first
    coordinates: tuple[Expr, ...]  # for each dimension of the source
    bounds: tuple[Bound, ...]


def unravel(index: Expr, shape: Sequence[Expr]) -> list[Expr]:
    """Returns the row-major coordinates of a flat index, which must be below the product of the sizes."""
    found: list[Expr] = []
    for size in reversed(shape[1:]):
        found.insert(0, call("mod", index, size))
        index = call("floordiv", index, size)
    return [index, *found][: len(shape)]


def source_indices(index_map: Callable[..., IndexMap], source_shape: Sequence[Expr]) -> np.ndarray:
    """Evaluates a `Tensor.index_map` at every element, as a row-major index in the source, or -1 where masked."""
    found = index_map(lambda level, axis: of(Variable(f"{level} {axis}", "index")), lambda variable: None)
    sizes = {f"{level} {axis}": size for level, shape in enumerate(found.shapes) for axis, size in enumerate(shape)}
    everything = (*sizes.values(), *source_shape, *found.coordinates, *(bound.index for bound in found.bounds))
    if unknown := [variable.name for variable in variables_in(*everything) if variable.role != "index"]:
        raise ArgumentError(f"the arrangement is not concrete: give {', '.join(unknown)} a value through subs")
    shape = tuple(sizes.values())
    grids = dict(zip(sizes, np.indices(shape, sparse=True), strict=True))

    def value_of(atom: Atom) -> object:
        if isinstance(atom, Variable):
            return grids[atom.name]
        return OPERATIONS[atom.op](*(evaluate(operand, value_of) for operand in atom.operands))

    flat, inside = np.zeros(shape, np.int64), np.full(shape, True)
    for coordinate, size in zip(found.coordinates, source_shape, strict=True):
        flat = flat * size + evaluate(coordinate, value_of)
    for bound in found.bounds:
        index = evaluate(bound.index, value_of)
        inside = inside & (index >= 0) & (index < bound.limit)
    return np.where(inside, flat, -1)
