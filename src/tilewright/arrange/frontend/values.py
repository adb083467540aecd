"""The values that an application's expressions have while it is read.

These classes stand for what exists only when the kernel runs. Any other Python object stands for itself.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, replace

from .algebra import Expr, Symbol, Variable, atom_of, of, substitute, substitution, variables_in
from .index_map import Bound
from .ir import Access, Use, lane, placeholders_in
from .parameters import Argument, Parameter


@dataclass(frozen=True, eq=False)
class Code:
    """A value that the kernel computes."""

    node: ast.expr
    masks: tuple[ast.expr, ...] = ()  # false where an element comes from padding
    view: View | None = None  # what it was loaded from, if nothing has been done to it since
    settled: bool = False  # it is a name that nothing assigns again


@dataclass(frozen=True, eq=False)
class Member(Code):
    """An attribute of a computed value, which may turn out to be a method."""

    owner: Code | None = None


@dataclass(frozen=True, eq=False)
class Method:
    """A method of a parameter, such as `p.offsets`. It runs while the application is read."""

    function: Callable[..., object]


@dataclass(frozen=True, eq=False)
class Source:
    """The tensor behind a parameter, `p.source`."""

    parameter: Parameter


@dataclass(frozen=True, eq=False)
class Gathered:
    """Elements of a source that are picked by their coordinates, `p.source[i, j]`."""

    access: Access
    masks: tuple[ast.expr, ...]


@dataclass(frozen=True, eq=False)
class View:
    """A parameter, with indices for some of its inner levels."""

    parameter: Parameter
    level: int = 1
    picks: tuple[tuple[Variable, Expr], ...] = ()
    bounds: tuple[Bound, ...] = ()
    described: bool = False  # it came from `.dtype`, so it has a shape but no place

    @property
    def is_innermost(self) -> bool:
        return self.level >= len(self.parameter.map.shapes) - 1

    @property
    def open(self) -> list[tuple[Variable, Expr]]:
        """The index and size of each dimension of this level that has no index yet."""
        shapes, picked = self.parameter.map.shapes, dict(self.picks)
        sizes = shapes[self.level] if self.level < len(shapes) else ()
        slots = ((self.parameter.slot(self.level, axis), size) for axis, size in enumerate(sizes))
        return [(slot, size) for slot, size in slots if slot not in picked]

    def entered(self) -> View:
        """Goes inward past levels that have nothing left to index."""
        return self if self.open or self.is_innermost else replace(self, level=self.level + 1).entered()

    def picked(self, slot: Variable, size: Expr, index: Expr) -> View:
        """Returns the view with an index for one more dimension of its level."""
        index, bound = bounded(index, size)
        return replace(self, picks=(*self.picks, (slot, index)), bounds=(*self.bounds, bound))

    def access(self, only: int | None = None) -> Access:
        """Returns where the tile is in its source.

        With `only`, it has just that dimension of the source, as a vector if that runs along one axis of the tile.
        """
        name, found = self.parameter.name, self.parameter.map
        if self.described or not self.is_innermost:
            raise TypeError(
                f"{name} is not a tile here but a level of {len(self.open)} dimensions. Index it, as in {name}[i]."
            )
        axes, coordinates = self.open, found.coordinates if only is None else found.coordinates[only : only + 1]
        along = [(slot, size) for slot, size in axes if slot in variables_in(*coordinates)]
        ignored = set()
        if only is not None and len(along) <= 1:
            axes, ignored = along, {slot for slot, size in axes if (slot, size) not in along and size != 1}
        lanes = {slot: lane(axis, len(axes), size) for axis, (slot, size) in enumerate(axes)}
        apply = substitution((dict.fromkeys(dict(self.open), 0) | lanes | dict(self.picks)).get)
        bounds = [*found.bounds, *self.parameter.argument.jagged_bounds(found.coordinates)]
        bounds = [bound for bound in bounds if ignored.isdisjoint(variables_in(bound.index, bound.limit))]
        bounds = [
            *self.bounds,
            *(bound.mapped(apply) for bound in bounds),
            *(Bound(lanes[slot], size) for slot, size in axes),
        ]
        shape = tuple(size for _, size in axes)
        return Access(self.parameter.argument, self.parameter, tuple(map(apply, coordinates)), tuple(bounds), shape)


def bounded(index: Expr, size: Expr) -> tuple[Expr, Bound]:
    """Returns an index as Python means it, and its bound. A variable of unknown range is given this one."""
    if isinstance(index, int) and isinstance(size, int) and not -size <= index < size:
        raise IndexError(f"index {index} is out of range for size {size}")
    if isinstance(index, int) and index < 0:
        index = size + index
    if isinstance(atom := atom_of(index), Variable) and atom.role in ("loop", "value") and atom.extent is None:
        index = of(replace(atom, extent=size, lower=None))
        return index, Bound(index, size, assumed=True)
    return index, Bound(index, size)


def sequence_length(parameter: Parameter, size: Expr) -> Expr:
    """Returns `size` with a jagged tensor's greatest length replaced by that of this program's sequence."""
    argument: Argument = parameter.argument
    if not (dim := argument.declared.jagged_dim) or not isinstance(
        longest := atom_of(argument.declared.shape[dim]), Variable
    ):
        return size
    shapes = parameter.map.shapes
    single = {
        parameter.slot(level, axis): 0 for level, shape in enumerate(shapes) for axis, n in enumerate(shape) if n == 1
    }
    batch = substitute(parameter.map.coordinates[0], single)
    outer = [parameter.slot(0, axis) for axis in range(len(shapes[0]))]
    if any(variable.role == "index" and variable not in outer for variable in variables_in(batch)):
        return size
    return substitute(size, {longest: argument.start(batch + 1) - argument.start(batch)})


def is_static(value: object) -> bool:
    """Whether Python can compute with the value while the application is read."""
    if isinstance(value, tuple | list):
        return all(map(is_static, value))
    return not isinstance(value, Code | View | Source | Gathered | Symbol)


def variables_of(value: object) -> list[Variable]:
    """Returns the variables in a symbolic integer, or in the indices of a part of a parameter."""
    match value:
        case Symbol():
            return variables_in(value)
        case View(picks=picks):
            return variables_in(*(index for _, index in picks))
        case Use(access=access):
            return variables_in(*access.expressions())
        case Code(node):
            return variables_of(tuple(placeholders_in(node)))
        case tuple() | list():
            return [variable for item in value for variable in variables_of(item)]
    return []
