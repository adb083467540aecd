"""Binds an arrangement's results to an application's parameters.

Sizes and fresh symbols get names that depend on the kernel's structure alone, so that making the same kernel twice
gives the same text.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...errors import ArgumentError
from .algebra import Expr, Symbol, Variable, atom_of, call, of, substitution
from .index_map import Bound, IndexMap
from .tensor import Declaration, Tensor


@dataclass(frozen=True)
class Argument:
    """What a caller passes: one source tensor."""

    name: str
    declared: Declaration

    @property
    def rank(self) -> int:
        return len(self.declared.shape)

    def stride(self, dim: int) -> Symbol:
        return of(Variable(f"{self.name}_stride_{dim}", "stride"))

    @property
    def rows(self) -> Symbol:
        """The size of a jagged tensor's values along its jagged dimension."""
        return of(Variable(f"{self.name}_rows", "size"))

    def start(self, batch: Expr) -> Expr:
        """Returns the row at which a jagged tensor's sequence starts."""
        return call("lookup", of(Variable(self.name, "pointer")), batch, self.declared.shape[0])

    def address(self, coordinates: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
        """Returns pairs of an index and a stride, whose products add up to an element's offset."""
        pairs: list[tuple[Expr, Expr]] = [(index, self.stride(dim)) for dim, index in enumerate(coordinates)]
        if (dim := self.declared.jagged_dim) and len(coordinates) == self.rank:  # one index alone has no address
            pairs[dim] = coordinates[dim] + self.start(coordinates[0]), self.stride(dim)
            del pairs[0]
        return pairs

    def jagged_bounds(self, coordinates: Sequence[Expr]) -> tuple[Bound, ...]:
        """Returns the bounds that keep an element within its sequence, and within the values."""
        if not (dim := self.declared.jagged_dim):
            return ()
        start, end = self.start(coordinates[0]), self.start(coordinates[0] + 1)
        return Bound(coordinates[dim], end - start), Bound(coordinates[dim] + start, self.rows)


@dataclass(frozen=True)
class Parameter:
    """What an application is given: an arrangement of an argument."""

    name: str
    argument: Argument
    map: IndexMap

    def slot(self, level: int, axis: int) -> Variable:
        """Returns the variable that stands in `map` for the index along one axis of one level."""
        return _slot(self.name, level, axis)


def _slot(name: str, level: int, axis: int) -> Variable:
    return Variable(f"{name} {level} {axis}", "index")


class Naming:
    """Names the symbols that have none. `hints` are names that the user has for some of them."""

    def __init__(self, hints: Mapping[str, object]) -> None:
        self._given: dict[Variable, Expr] = {}
        self._hints = {atom_of(value): name for name, value in hints.items() if isinstance(value, Symbol)}
        self._taken = {atom.name for atom in self._hints if isinstance(atom, Variable) and not atom.serial}
        self._apply = substitution(self.rename)

    def named(self, value: object) -> object:
        return self._apply(value) if isinstance(value, Symbol) else value

    def symbols(self) -> list[tuple[Expr, Expr]]:
        """Returns each fresh symbol with its named form. An application may refer to the former."""
        return [(of(variable), named) for variable, named in self._given.items() if variable.role != "size"]

    def rename(self, variable: Variable) -> Expr | None:
        if variable.serial and variable not in self._given:
            if variable.role == "size":
                raise ArgumentError("a size comes from a tensor that is not one of the kernel's")
            options = (self._hints.get(variable, ""), *(f"{variable.name}_{n}" for n in range(len(self._taken) + 1)))
            name = next(name for name in options if name and name not in self._taken)
            self._taken.add(name)
            self._given[variable] = of(replace(variable, name=name, serial=0))
        return self._given.get(variable)

    def sizes(self, name: str, source: Tensor) -> dict[Variable, Expr]:
        """Names the unnamed sizes of a source after an argument, and returns those names."""
        own: dict[Variable, Expr] = {}
        for dim, size in enumerate(source._declared.shape):
            if isinstance(atom := atom_of(size), Variable) and atom.role == "size" and atom.serial:
                own.setdefault(atom, of(replace(atom, name=f"{name}_size_{dim}", serial=0)))
        self._given = own | self._given
        return own


def bind(
    names: Sequence[str], results: Sequence[Any], naming: Naming, shared: bool
) -> tuple[dict[object, Argument], list[Any]]:
    """The arguments, and a `Parameter` for each tensor. With `shared` there is one argument for each source's id."""
    owners: dict[object, tuple[str, Tensor, dict[Variable, Expr]]] = {}
    keys = [
        id(result.source) if shared and isinstance(result, Tensor) else name
        for name, result in zip(names, results, strict=True)
    ]
    for key, name, result in zip(keys, names, results, strict=True):
        if isinstance(result, Tensor) and key not in owners:
            owners[key] = name, result.source, naming.sizes(name, result.source)

    arguments: dict[object, Argument] = {}
    bound: list[Any] = []
    for key, name, result in zip(keys, names, results, strict=True):
        if not isinstance(result, Tensor):
            bound.append(naming.named(result))
            continue
        owner, source, own = owners[key]

        def rename(variable: Variable, own: dict[Variable, Expr] = own) -> Expr | None:
            return own.get(variable) or naming.rename(variable)

        def slot(level: int, axis: int, name: str = name) -> Expr:
            return of(_slot(name, level, axis))

        shape = tuple(map(substitution(rename), source._declared.shape))
        argument = arguments.setdefault(key, Argument(owner, replace(source._declared, shape=shape)))
        bound.append(Parameter(name, argument, result.index_map(slot, rename)))
    return arguments, bound


def expressions_of(parameter: Parameter) -> list[Expr]:
    found = parameter.map
    limits = (part for bound in found.bounds for part in (bound.index, bound.limit))
    return [
        *parameter.argument.declared.shape,
        *(size for shape in found.shapes for size in shape),
        *found.coordinates,
        *limits,
    ]
