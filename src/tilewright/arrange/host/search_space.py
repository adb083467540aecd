"""What a kernel leaves to the tuner, with defaults that are good without it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import ArgumentError
from ...plan.binary import Target
from ...trace.host import choose
from ...trace.recorder import current
from ..codegen.schedule import Schedule
from ..frontend.algebra import OPERATIONS, Atom, Expr, Variable, evaluate, padded, variables_in

SCHEDULES = ("pointers", "descriptors", "persistent")
_LOWER, _UPPER = 32, 1024
_USUAL_ELEMENTS = 1024  # of a tile
_MOST_ELEMENTS = 2**15  # past this a tile spills out of registers, and takes minutes to compile


@dataclass(frozen=True)
class Options:
    """Each has its candidates, the default first, or none to leave it to us."""

    num_warps: tuple[int, ...] = ()
    num_stages: tuple[int, ...] = ()
    schedule: tuple[str, ...] = ()
    max_num_configs: int | None = None

    @staticmethod
    def of(num_warps: Any, num_stages: Any, schedule: Any, max_num_configs: Any) -> Options:
        def listed(value: Any) -> tuple[Any, ...]:
            return () if value is None else tuple(value) if isinstance(value, tuple | list | range) else (value,)

        made = Options(listed(num_warps), listed(num_stages), listed(schedule), max_num_configs)
        if not all(type(n) is int and n > 0 for n in (*made.num_warps, *made.num_stages, *listed(max_num_configs))):
            raise ArgumentError("num_warps, num_stages and max_num_configs take positive ints")
        if any(n != padded(n) for n in made.num_warps) or not set(made.schedule) <= set(SCHEDULES):
            raise ArgumentError(f"num_warps takes powers of two, and schedule takes {', '.join(map(repr, SCHEDULES))}")
        return made


def is_hopper_or_later(target: Target) -> bool:
    """These have TMA and dependent launch."""
    return target.backend == "cuda" and int(target.architecture) >= 90


def _candidates(meta: Variable) -> list[int]:
    lower = min(_LOWER, meta.upper or _LOWER) if meta.lower is None else meta.lower
    upper = max(_UPPER, lower) if meta.upper is None else meta.upper
    found = [1 << bits for bits in range(31)]
    if not meta.power_of_two:
        found = sorted({lower, upper, *found, *(size * 3 for size in found)})
    return [size for size in found if lower <= size <= upper] or [lower]


def _elements(shape: Sequence[Expr], sizes: dict[Variable, int]) -> int:
    """Of a tile, counting sizes that only a call knows as 1."""

    def value_of(atom: Atom) -> Any:
        if isinstance(atom, Variable):
            return sizes.get(atom, 1)
        operands = [max(evaluate(operand, value_of), 1) for operand in atom.operands]
        return OPERATIONS[atom.op](*operands) if atom.op in OPERATIONS else 1

    return math.prod(padded(evaluate(size, value_of)) for size in shape)


class Choices:
    def __init__(self, metas: Sequence[Variable], schedule: Schedule, options: Options, has_boxes: bool) -> None:
        self._options, self._multiplies = options, schedule.multiplies
        self._descriptors = has_boxes
        self._persists = not schedule.knows_its_program
        self._shapes = list({placed.shape for placed in schedule.placed.values()})
        self._metas = {meta: _candidates(meta) for meta in metas}
        stored = variables_in(
            *(size for use in schedule.body.uses if use.writes for size in schedule.placed[use.access].shape)
        )

        defaults = {meta: sizes[0] for meta, sizes in self._metas.items()}
        limit = _MOST_ELEMENTS // 2 if self._multiplies else _USUAL_ELEMENTS
        for size in sorted({size for sizes in self._metas.values() for size in sizes}):
            for meta in reversed(metas):
                wanted = (128 if meta in stored else 64) if self._multiplies else _USUAL_ELEMENTS
                if size in self._metas[meta] and size <= wanted and self._fits(defaults | {meta: size}, limit):
                    defaults[meta] = size
        for meta, sizes in self._metas.items():
            sizes.sort(key=lambda size: abs(math.log2((size + 0.1) / (defaults[meta] + 0.1))))

    def _fits(self, sizes: dict[Variable, int], limit: int) -> bool:
        return all(_elements(shape, sizes) <= max(limit, _elements(shape, {})) for shape in self._shapes)

    def _all(self, target: Target) -> dict[Any, list[Any]]:
        options, multiplies = self._options, self._multiplies
        found: dict[Any, list[Any]] = {meta: list(sizes) for meta, sizes in self._metas.items()}
        if target.backend != "cpu":
            found["num_warps"] = list(options.num_warps or ((8, 4) if multiplies else (4, 8, 16, 2, 1)))
            found["num_stages"] = list(
                options.num_stages or ((3, 4, 2, 5) if multiplies and target.backend == "cuda" else ())
            )
        wanted = (
            options.schedule or SCHEDULES[: 3 if is_hopper_or_later(target) and multiplies and self._descriptors else 1]
        )
        found["schedule"] = [way for way in wanted if way != "persistent" or self._persists]
        while options.max_num_configs and math.prod(len(v) or 1 for v in found.values()) > options.max_num_configs:
            max(found.values(), key=len).pop()
        return found

    def take(self, target: Target) -> dict[Any, Any]:
        """By meta symbol, and by the name of each option."""
        taken: dict[Any, Any] = {}
        current().mention("num_warps", "num_stages")  # a target may have no use for them
        least = {meta: min(sizes) for meta, sizes in self._metas.items()}
        for key, candidates in self._all(target).items():
            if isinstance(key, Variable):
                fitting = [n for n in candidates if self._fits(least | taken | {key: n}, _MOST_ELEMENTS)]
                taken[key] = choose(key.name, fitting or [least[key]])
            elif candidates:
                taken[key] = choose(key, candidates)
        return taken
