"""What a kernel leaves to the tuner: its block sizes, warps, stages and schedule.

The defaults are meant to be good without tuning, and to fit the target's shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import ArgumentError
from ...plan.traits import Traits
from ...trace.host import choose
from ...trace.recorder import current
from ..codegen.schedule import Schedule
from ..frontend.algebra import OPERATIONS, Atom, Expr, Variable, call, evaluate, padded, substitute, variables_in
from ..frontend.parameters import Argument

Counts = int | Sequence[int] | None
Schedules = str | Sequence[str] | None
SCHEDULES = ("pointers", "descriptors", "persistent")
_LOWER, _UPPER = 32, 1024  # of a meta symbol with no bounds
_STAGES = 3, 4, 2, 5
_USUAL_ELEMENTS = 1024  # of a tile
_MOST_ELEMENTS = 2**15  # past this a tile spills out of registers, and takes minutes to compile


@dataclass(frozen=True)
class Options:
    """What the user gave `make`. Each option has its candidates, the default first, or none to leave it to us."""

    num_warps: tuple[int, ...] = ()
    num_stages: tuple[int, ...] = ()
    schedule: tuple[str, ...] = ()
    max_num_configs: int | None = None

    @staticmethod
    def of(num_warps: Counts, num_stages: Counts, schedule: Schedules, max_num_configs: int | None) -> Options:
        def listed(value: object) -> tuple[Any, ...]:
            return () if value is None else tuple(value) if isinstance(value, tuple | list | range) else (value,)

        made = Options(listed(num_warps), listed(num_stages), listed(schedule), max_num_configs)
        if not all(type(n) is int and n > 0 for n in (*made.num_warps, *made.num_stages, *listed(max_num_configs))):
            raise ArgumentError("num_warps, num_stages and max_num_configs take positive ints")
        if any(n != padded(n) for n in made.num_warps) or not set(made.schedule) <= set(SCHEDULES):
            raise ArgumentError(f"num_warps takes powers of two, and schedule takes {', '.join(map(repr, SCHEDULES))}")
        return made


def _candidates(meta: Variable) -> list[int]:
    """Returns the values that a meta symbol may take, in ascending order."""
    lower = min(_LOWER, meta.upper or _LOWER) if meta.lower is None else meta.lower
    upper = max(_UPPER, lower) if meta.upper is None else meta.upper
    found = [1 << bits for bits in range(31)]
    if not meta.power_of_two:
        found = sorted({lower, upper, *found, *(size * 3 for size in found)})
    return [size for size in found if lower <= size <= upper] or [lower]


def _elements(shape: Sequence[Expr], sizes: Mapping[Variable, int]) -> int:
    """Returns the number of elements in a tile, counting sizes that only a call knows as 1."""

    def value_of(atom: Atom) -> object:
        if isinstance(atom, Variable):
            return sizes.get(atom, 1)
        operands = [max(evaluate(operand, value_of), 1) for operand in atom.operands]
        return OPERATIONS[atom.op](*operands) if atom.op in OPERATIONS else 1

    return math.prod(padded(evaluate(size, value_of)) for size in shape)


@dataclass(frozen=True)
class Config:
    """One point of a search space."""

    block_sizes: dict[Variable, int]
    launch_options: dict[str, int]
    schedule: str


@dataclass(frozen=True)
class Footprint:
    """Estimates the shared memory of one call's kernel, from the tiles that `ntl.dot` may be given."""

    schedule: Schedule
    traits: Traits
    size_of: Callable[[Expr], int]  # evaluates a constexpr of the call
    itemsize_of: Callable[[Argument], int]

    def fits(self, block_sizes: Mapping[Variable, int], stages: int) -> bool:
        # The pipeline keeps one stage in registers, unless the tensor cores read their operands from shared memory.
        reads_shared = self.traits.wgmma or self.traits.tensor_memory_columns
        buffers = stages if reads_shared else max(stages - 1, 1) if self.traits.async_copy else 1
        loads = {use.access: use for use in self.schedule.body.uses if use.action == "load"}
        total = largest_side = itemsize = 0
        for access, use in loads.items():
            shape = [substitute(size, block_sizes) for size in self.schedule.placed[access].shape if size != 1]
            if len(shape) > 1:
                sides = [self.size_of(call("padded", size)) for size in shape]
                pipelined = use.inside and access.is_dynamic
                total += math.prod(sides) * self.itemsize_of(access.argument) * (buffers if pipelined else 1)
                largest_side, itemsize = max(largest_side, *sides), max(itemsize, self.itemsize_of(access.argument))
        if self.schedule.dots > 1:  # one product may feed the next, as in attention
            total += min(largest_side, max(block_sizes.values(), default=largest_side)) ** 2 * itemsize
        return total <= self.traits.shared_memory


def _nearest_first(candidates: Sequence[int], default: int) -> list[int]:
    return sorted(candidates, key=lambda size: abs(math.log2((size + 0.1) / (default + 0.1))))


class SearchSpace:
    """The block sizes, launch options and schedules of one kernel."""

    def __init__(self, metas: Sequence[Variable], schedule: Schedule, options: Options, has_boxes: bool) -> None:
        self._options, self._has_dot, self._has_boxes = options, schedule.has_dot, has_boxes
        self._may_persist = not schedule.reads_program_id
        self._shapes = list({placed.shape for placed in schedule.placed.values()})
        self._metas = {meta: _candidates(meta) for meta in metas}
        stores = (use for use in schedule.body.uses if use.writes)
        stored = variables_in(*(size for use in stores for size in schedule.placed[use.access].shape))

        # The block sizes grow in turn, the innermost first, until the tiles have the usual number of elements.
        self._defaults = {meta: sizes[0] for meta, sizes in self._metas.items()}
        limit = _MOST_ELEMENTS // 2 if self._has_dot else _USUAL_ELEMENTS
        for size in sorted({size for sizes in self._metas.values() for size in sizes}):
            for meta in reversed(metas):
                wanted = (128 if meta in stored else 64) if self._has_dot else _USUAL_ELEMENTS
                if size in self._metas[meta] and size <= wanted and self._within(self._defaults | {meta: size}, limit):
                    self._defaults[meta] = size

    def _within(self, sizes: Mapping[Variable, int], limit: int) -> bool:
        return all(_elements(shape, sizes) <= max(limit, _elements(shape, {})) for shape in self._shapes)

    def _default_block_sizes(self, footprint: Footprint) -> dict[Variable, int]:
        """Returns the usual block sizes, with the largest made smaller until a short pipeline of them fits."""
        sizes, stages = dict(self._defaults), (*self._options.num_stages, 2)[0]
        while self._has_dot and not footprint.traits.is_cpu:
            smaller = {meta: n for meta in sizes for n in self._metas[meta] if n < sizes[meta]}
            if not smaller or footprint.fits(sizes, stages):
                break
            largest = max(smaller, key=sizes.__getitem__)
            sizes[largest] = smaller[largest]
        return sizes

    def _all_candidates(self, footprint: Footprint) -> dict[Variable | str, list[Any]]:
        """Returns the candidates of each meta symbol and option, with the default first."""
        options, traits, defaults = self._options, footprint.traits, self._default_block_sizes(footprint)
        found: dict[Variable | str, list[Any]] = {m: _nearest_first(n, defaults[m]) for m, n in self._metas.items()}
        if not traits.is_cpu:
            found["num_warps"] = list(options.num_warps or ((8, 4) if self._has_dot else (4, 8, 16, 2, 1)))
            found["num_stages"] = list(options.num_stages)
            if not options.num_stages and self._has_dot and traits.async_copy:
                found["num_stages"] = _fitting_first(_STAGES, defaults, footprint)
        schedules = options.schedule or SCHEDULES[: 3 if traits.tma and self._has_dot and self._has_boxes else 1]
        found["schedule"] = [name for name in schedules if name != "persistent" or self._may_persist]
        while options.max_num_configs and math.prod(len(v) or 1 for v in found.values()) > options.max_num_configs:
            max(found.values(), key=len).pop()
        return found

    def choose(self, footprint: Footprint) -> Config:
        """Makes a `tw.choose` of each meta symbol and option, for the call that is being traced."""
        current().mention("num_warps", "num_stages")  # `configured` may set these on a target that has no use for them
        candidates = self._all_candidates(footprint)
        least = {meta: min(sizes) for meta, sizes in self._metas.items()}
        sizes: dict[Variable, int] = {}
        for meta in self._metas:
            fitting = [n for n in candidates[meta] if self._within(least | sizes | {meta: n}, _MOST_ELEMENTS)]
            sizes[meta] = choose(meta.name, fitting or [least[meta]])
        if candidates.get("num_stages") and not self._options.num_stages:
            candidates["num_stages"] = _fitting_first(candidates["num_stages"], sizes, footprint)
        options = {name: choose(name, candidates[name]) for name in ("num_warps", "num_stages") if candidates.get(name)}
        return Config(sizes, options, choose("schedule", candidates["schedule"] or SCHEDULES[:1]))


def _fitting_first(stages: Sequence[int], block_sizes: Mapping[Variable, int], footprint: Footprint) -> list[int]:
    """Returns the counts of stages that fit, in their order, and then the others from the least.

    None is left out, since the footprint is only an estimate and the tuner skips what does not compile.
    """
    return sorted(stages, key=lambda count: 0 if footprint.fits(block_sizes, count) else count)
