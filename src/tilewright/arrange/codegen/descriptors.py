"""Finds the parameters whose tiles are boxes in their sources, which a tensor descriptor (TMA) can move."""

from __future__ import annotations

from dataclasses import dataclass

from ..frontend.algebra import Expr, Variable, atom_of, call, divide, is_natural, of, split, variables_in
from ..frontend.ir import Use
from ..frontend.parameters import Parameter
from .schedule import GridAccess, MaskTerm, Schedule

_MAX_RANK = 5


@dataclass(frozen=True)
class Box:
    """A tile that is a rectangular block of its source."""

    axes: tuple[int | None, ...]  # for each dimension of the source, the tile's axis that runs along it
    sizes: tuple[Expr, ...]  # for each dimension of the source
    slacks: frozenset[Expr]  # of the masks that a descriptor cannot apply, which must be needless
    stored: bool


def corner(coordinate: Expr) -> tuple[Expr, Expr]:
    """Splits a coordinate into where the tile starts, and the element's place within the tile."""
    rest, start = split(
        coordinate, lambda factors: any(v.role == "lane" for atom in factors for v in variables_in(of(atom)))
    )
    return start, rest


def _is_clipped(test: MaskTerm, placed: GridAccess, shape: tuple[Expr, ...]) -> bool:
    """Whether a mask term fails only outside the source, where a descriptor reads zeros and writes nothing."""
    for coordinate, size in zip(placed.coordinates, shape, strict=True):
        start, rest = corner(coordinate)
        step = lane.extent if isinstance(lane := atom_of(rest), Variable) else None
        if test.index == coordinate and test.limit in (None, size):
            return True
        if step and start == test.index * step and test.limit in (None, call("cdiv", size, step)):
            return True
    return False


def _box(use: Use, schedule: Schedule) -> Box | None:
    placed, declared = schedule.placed[use.access], use.access.argument.declared
    if use.action not in ("load", "store") or use.where or declared.jagged_dim or len(placed.coordinates) > _MAX_RANK:
        return None
    if len(placed.shape) != 2 or (use.action == "load" and getattr(use.values[0], "value", None) != 0):
        return None
    axes: list[int | None] = []
    sizes: list[Expr] = []
    for coordinate in placed.coordinates:
        start, rest = corner(coordinate)
        lane = atom_of(rest)
        if any(variable.role == "value" for variable in variables_in(start)) or (use.writes and not is_natural(start)):
            return None
        if rest != 0 and not (isinstance(lane, Variable) and lane.extent and divide(start, lane.extent)[1] == 0):
            return None
        axes.append(int(lane.name.split()[0]) if isinstance(lane, Variable) else None)
        sizes.append(lane.extent or 1 if isinstance(lane, Variable) else 1)
    shape = tuple(map(schedule.resolve, declared.shape))
    slacks = [test.slack for test in placed.tests if not _is_clipped(test, placed, shape)]
    if sorted(axis for axis in axes if axis is not None) != [0, 1] or None in slacks:
        return None
    return Box(tuple(axes), tuple(sizes), frozenset(slack for slack in slacks if slack is not None), use.writes)


def boxes_of(schedule: Schedule) -> dict[Parameter, Box]:
    """Returns the parameters that may use descriptors.

    An argument that is both read and written, or is reached in any other way, keeps to pointers.
    """
    moves = [use for use in schedule.body.uses if use.moves_data]
    found = {}
    for use in moves:
        argument, parameter = use.access.argument, use.access.parameter
        boxes = {
            (other.access.parameter, _box(other, schedule)) for other in moves if other.access.argument == argument
        }
        box = boxes.pop()[1] if len(boxes) == 1 and argument not in schedule.body.pointers else None
        if parameter and box and not schedule.needs_barrier(use):
            found[parameter] = box
    return found
