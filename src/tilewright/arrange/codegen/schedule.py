"""Puts a body's parameters on one grid of programs, and analyses it for the printer and the host code.

It finds which sizes must agree, which masks can be dropped, and where barriers are needed.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import triton.language as tl

from ..frontend.algebra import (
    Atom,
    Call,
    Expr,
    Variable,
    atom_of,
    atoms_in,
    call,
    evaluate,
    is_constexpr,
    is_host,
    is_natural,
    of,
    product,
    split,
    substitution,
    terms_of,
    value_range,
    variables_in,
)
from ..frontend.index_map import Bound, unravel
from ..frontend.ir import Access, Body, Use
from ..frontend.parameters import Argument, Parameter
from .independence import independent_groups


@dataclass(frozen=True)
class Agreement:
    """Two sizes that must be equal, which the host code checks."""

    left: Expr
    right: Expr
    between: str  # the parameters, for a message
    broadcasts: bool = False  # `left` may be 1 as well


@dataclass(frozen=True)
class MaskTerm:
    """One term of a mask: `index < limit`, or without a limit `index >= 0`.

    Its slack is the least room that any element has. If the host finds `slack >= 0`, the term always holds.
    """

    index: Expr
    limit: Expr | None
    slack: Expr | None


@dataclass(frozen=True)
class GridAccess:
    """An `Access` in terms of the program's place in the grid."""

    coordinates: tuple[Expr, ...]
    shape: tuple[Expr, ...]
    tests: tuple[MaskTerm, ...]
    address: tuple[tuple[Expr, Expr], ...]
    merged: Expr | None  # its offset in a contiguous tensor, if that is simpler


def _tiling(size: Expr) -> tuple[Expr, tuple[str, Expr] | None]:
    """Returns a count of tiles as the length that was tiled, and how it was divided."""
    atom = atom_of(size)
    if isinstance(atom, Call) and atom.op == "cdiv":
        return atom.operands[0], (atom.op, atom.operands[1])
    return size, None


def _is_padded(length: Expr, way: tuple[str, Expr] | None) -> bool:
    """Whether a length is a size with a border, in tiles of a fixed size. The border may be there to fill a tile."""
    size, border = split(length, lambda factors: any(v.role == "size" for a in factors for v in variables_in(of(a))))
    fixed = way is not None and not any(variable.role == "meta" for variable in variables_in(way[1]))
    return fixed and border != 0 and is_natural(border) and isinstance(atom_of(size), Variable)


def _spread_sizes(parameter: Parameter) -> list[Expr]:
    """Returns the sizes of the outermost level, without those that are always 1."""
    return [size for size in parameter.map.shapes[0] if size != 1]


def _equal_lengths(a: Expr, b: Expr) -> list[tuple[Expr, Expr]]:
    """Returns the pairs that must be equal for two counts of tiles to agree, whatever the tile's size."""
    factors = [
        [_tiling(of(atom)) for atom in terms[0][0]] if len(terms) == 1 and terms[0][1] == 1 else []
        for terms in map(terms_of, (a, b))
    ]
    ways = [[way for _, way in side] for side in factors]
    if not any(ways[0]) or any(_is_padded(*tiling) for side in factors for tiling in side):
        return [(a, b)]
    if len(set(ways[0])) != len(ways[0]) or sorted(map(str, ways[0])) != sorted(map(str, ways[1])):
        return [(a, b)]
    return [pair for length, way in factors[0] for pair in _equal_lengths(length, factors[1][ways[1].index(way)][0])]


def _flat_offset(argument: Argument, coordinates: Sequence[Expr]) -> Expr | None:
    """Returns the offset in a contiguous tensor, if the divisions that `flatten` brought cancel in it."""

    def without_remainders(atom: Atom) -> Expr:
        if not isinstance(atom, Call) or atom.op != "mod":
            return of(atom)
        value, divisor = atom.operands
        whole: Expr = evaluate(value, without_remainders)
        return whole - divisor * call("floordiv", value, divisor)

    def divisions(*exprs: Expr) -> int:
        return len(
            {atom for expr in exprs for atom in atoms_in(expr) if isinstance(atom, Call) and not is_host(of(atom))}
        )

    if argument.declared.jagged_dim or len(coordinates) != argument.rank or not divisions(*coordinates):
        return None
    flat: Expr = 0
    for coordinate, size in zip(coordinates, argument.declared.shape, strict=True):
        flat = flat * size + evaluate(coordinate, without_remainders)
    return flat if not divisions(flat) else None


class Schedule:
    """A body on its grid. `resolve` puts an expression in terms of the grid, and `placed` has each access so."""

    grid: tuple[Expr, ...]

    def __init__(self, parameters: Sequence[Parameter], body: Body) -> None:
        self.body = body
        self.order = list(dict.fromkeys(parameter.argument.name for parameter in parameters))
        self.agreements: list[Agreement] = []
        # The count of tiles of each parameter that is spread over the programs in order, whatever the grid's shape.
        self.side_tiles: dict[Parameter, Expr] = {}
        self._values: dict[Variable, Expr] = {}
        self._place_on_grid(parameters)
        for count, size in body.pairings:
            if is_host(count) and _tiling(count)[1] and _tiling(count)[1] == _tiling(size)[1]:
                self._agree(count, size, self._owners(parameters, count, size))
        for source, to in body.flows:
            self._agree_on_whole_axes(source, to)
        self.resolve = substitution(self._replacement)
        self.grid = tuple(map(self.resolve, self.grid))
        self.placed = {access: self._place(access) for access in dict.fromkeys(use.access for use in body.uses)}
        self.dots = sum(value is tl.dot or value is tl.dot_scaled for value in body.references)
        self.has_dot = self.dots > 0
        self.reads_program_id = any(value is tl.program_id or value is tl.num_programs for value in body.references)

    def _replacement(self, variable: Variable) -> Expr | None:
        return self.resolve(self._values[variable]) if variable in self._values else None

    @staticmethod
    def _owners(parameters: Sequence[Parameter], *sizes: Expr) -> str:
        wanted = {variable for variable in variables_in(*sizes) if variable.role == "size"}
        return " and ".join(p.name for p in parameters if wanted & set(variables_in(*p.argument.declared.shape)))

    def _agree(self, a: Expr, b: Expr, between: str) -> None:
        for left, right in _equal_lengths(a, b):
            if left == right:
                continue
            self.agreements.append(Agreement(left, right, between))
            known = substitution(self._values.get)
            while (left, right) != (simpler := (known(left), known(right))):
                left, right = simpler
            # Sizes that agree go by one name, so that their masks are seen to be the same.
            for old, new in ((right, left), (left, right)):
                atom = atom_of(old)
                is_simple = isinstance(new, int) or isinstance(atom_of(new), Variable)
                if not isinstance(atom, Variable) or atom.role != "size" or atom.constexpr:
                    continue
                if is_simple and atom not in variables_in(new):
                    self._values[atom] = new
                    break

    def _agree_on_whole_axes(self, source: Access, to: Access) -> None:
        """Requires equal lengths where a tile that spans an axis is stored to another.

        Many lengths are padded alike, so Triton would not see that they differ.
        """
        for pair in zip(source.shape[::-1], to.shape[::-1], strict=False):
            if pair[0] != pair[1] and all(any(v.role == "size" for v in variables_in(size)) for size in pair):
                self.agreements.append(Agreement(*pair, f"{source.argument.name} and {to.argument.name}", True))

    def _place_on_grid(self, parameters: Sequence[Parameter]) -> None:
        """Takes the grid from the outermost levels.

        A parameter that is used only through its source, or has a single tile, has no say in it.
        """
        tiled = {use.access.parameter for use in self.body.uses}
        spread = [p for p in parameters if any(size != 1 for size in p.map.shapes[0])]
        members = [p for p in spread if p in tiled] or spread[:1]
        first = members[0].map.shapes[0] if members else ()
        self.grid = tuple(size for size in first if size != 1)
        self.programs = [Variable(str(axis), "program", extent=size) for axis, size in enumerate(self.grid)]
        ids = iter(map(of, self.programs))
        first_places: list[Expr] = [0 if size == 1 else next(ids) for size in first]

        leaders = self._side_work(members)

        for parameter in parameters:
            shape, sizes = parameter.map.shapes[0], _spread_sizes(parameter)
            places: list[Expr] = [0] * len(shape)
            if parameter in leaders:
                own = _spread_sizes(leaders[parameter])
                pairs = (
                    list(zip(own, sizes, strict=True)) if len(own) == len(sizes) else [(product(own), product(sizes))]
                )
                places = unravel(self._flat_program(), [call("max", size, 1) for size in shape])
                self.side_tiles[parameter] = product(shape)
            elif len(sizes) == len(self.grid):
                ids = iter(map(of, self.programs))
                pairs, places = list(zip(self.grid, sizes, strict=True)), [0 if n == 1 else next(ids) for n in shape]
            elif len(shape) == len(first):
                pairs, places = list(zip(first, shape, strict=True)), first_places
            else:
                pairs, places = [(product(self.grid), product(shape))], unravel(self._flat_program(), shape)
            if parameter in members:
                for a, b in pairs:
                    self._agree(a, b, f"{leaders.get(parameter, members[0]).name} and {parameter.name}")
            for axis, (place, size) in enumerate(zip(places, shape, strict=True)):
                self._values[parameter.slot(0, axis)] = 0 if size == 1 else place

    def _flat_program(self) -> Expr:
        flat: Expr = 0
        for program, size in zip(self.programs, self.grid, strict=True):
            flat = flat * size + of(program)
        return flat

    def _side_work(self, members: Sequence[Parameter]) -> dict[Parameter, Parameter]:
        """Returns the parameters that need not match the grid, each with the one that it must match instead.

        They are tiled along another number of axes, and share no value with the others: say, a copy into a cache at
        the start of attention. Program n takes their tile n, if there is one.
        """
        leaders = {}
        if any(len(_spread_sizes(parameter)) != len(self.grid) for parameter in members):
            for arguments in independent_groups(self.body):
                group = [parameter for parameter in members if parameter.argument in arguments]
                if all(len(_spread_sizes(parameter)) != len(self.grid) for parameter in group):
                    leaders.update(dict.fromkeys(group, group[0]))
        return leaders

    def _place(self, access: Access) -> GridAccess:
        tests: list[MaskTerm] = []
        bounds = list(access.bounds)
        if access.parameter in self.side_tiles:
            bounds.append(Bound(self._flat_program(), self.side_tiles[access.parameter]))
        for bound in (bound.mapped(self.resolve) for bound in bounds):
            reach = None if bound.assumed else value_range(bound.index)
            if bound.assumed or not is_natural(bound.index):
                tests.append(MaskTerm(bound.index, None, reach and reach[0]))
            room = bound.limit - 1 - reach[1] if reach and is_host(bound.limit) else None
            tests.append(MaskTerm(bound.index, bound.limit, room))
        needed = (test for test in tests if test.slack is None or not is_natural(test.slack))
        address = tuple((self.resolve(index), stride) for index, stride in access.argument.address(access.coordinates))
        coordinates, merged = (
            tuple(map(self.resolve, access.coordinates)),
            _flat_offset(access.argument, access.coordinates),
        )
        shape = tuple(map(self.resolve, access.shape))
        return GridAccess(coordinates, shape, tuple(dict.fromkeys(needed)), address, merged and self.resolve(merged))

    # ---- What the host decides for each call

    def slacks(self) -> list[list[Expr]]:
        """Returns the slacks of masks in loops, of the other masks, and of the `stops`.

        Each of the three groups is proven as a whole or not at all, so that there are few plans.
        """
        groups: list[list[Expr]] = [[], []]
        for placed in self.placed.values():
            for test in placed.tests:
                if test.slack is not None:
                    groups[all(v.role != "loop" for v in variables_in(test.index))].append(test.slack)
        return [list(dict.fromkeys(group)) for group in (*groups, [stop - 1 for stop in self.stops()])]

    def stops(self) -> list[Expr]:
        """Returns the ends of the loops that should be known not to be empty.

        If such a loop may be empty, ptxas serialises Hopper's wgmma instructions.
        """
        found = dict.fromkeys(map(self.resolve, self.body.stops if self.has_dot else ()))
        return [stop for stop in found if is_host(stop) and not is_constexpr(stop)]

    def greatest_indices(self) -> list[Expr]:
        """Returns the greatest values of indices and their limits, which decide on 64-bit offsets."""
        found: list[Expr] = []
        for bound in (bound.mapped(self.resolve) for access in self.placed for bound in access.bounds):
            reach = value_range(bound.index)
            found += [bound.limit, *(reach[1:] if reach and not is_natural(bound.limit - reach[1]) else ())]
        return [expr for expr in dict.fromkeys(found) if is_host(expr)]

    def stands_in_for_another(self, size: Variable) -> bool:
        """Whether the kernel uses this size in place of one that agrees with it, or the other way round."""
        return size in self._values or size in variables_in(*self._values.values())

    def mergeable(self) -> set[Argument]:
        """Returns the arguments that have a simpler address when they are contiguous."""
        return {access.argument for access, placed in self.placed.items() if placed.merged}

    def racing_stores(self) -> Iterator[Use]:
        """Yields the stores through which every program would write the same elements."""
        for use in self.body.uses:
            roles = {variable.role for variable in variables_in(*self.placed[use.access].coordinates)}
            chosen = use.where or any(isinstance(node, ast.If | ast.While) for node in use.inside)
            varies = roles & {"program", "value"} or ("loop" in roles and any(b.assumed for b in use.access.bounds))
            if use.action == "store" and not chosen and not varies:
                yield use

    # ---- What the printer asks

    def grouped_axes(self) -> bool:
        """Whether the last two axes of the grid each have a loaded parameter that does not vary along the other."""
        if len(self.programs) < 2 or not self.has_dot or self.reads_program_id:
            return False
        names = [program.name for program in self.programs[-2:]]
        kinds = set()
        for use in self.body.uses:
            found = {v.name for v in variables_in(*self.placed[use.access].coordinates) if v.role == "program"}
            kinds.add(
                tuple(name in found for name in names) if use.action == "load" and len(use.access.shape) > 1 else ()
            )
        return {(True, False), (False, True)} <= kinds

    def needs_barrier(self, use: Use) -> bool:
        """Whether the program may touch this memory again, which on a GPU another thread may do."""
        if not use.writes:
            return False
        uses = self.body.uses
        loops = {node for node in use.inside if not isinstance(node, ast.If)}
        again = itertools.chain(
            uses[uses.index(use) + 1 :], (other for other in uses if loops.intersection(other.inside))
        )
        touching = (other for other in again if other is not use and other.moves_data)
        actions = {other.action for other in touching if other.access.argument == use.access.argument}
        return bool(actions if use.action == "store" else actions & {"load", "store"})
