"""Places the temporaries of a plan in one workspace, where those that are not needed at the same time share memory."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ..errors import LimitError
from ..plan.expr import ZERO, Evaluator, Expr, build, constant

_ALIGNMENT = 256  # of each temporary, in bytes
_TYPICAL_SIZE = 64  # that stands for every unknown number, which is enough to tell large temporaries from small


def _typical(evaluate: Evaluator, size: Expr) -> int:
    try:
        return int(evaluate(size))
    except LimitError:  # such as a division by the difference of two sizes
        return _TYPICAL_SIZE


def _lifetimes(temporaries: Iterable[int], uses: Sequence[Sequence[int]], overlaps: Sequence[bool]) -> dict[int, int]:
    """Returns, for each temporary that is used, a number with a bit for each launch or call that it must outlast."""
    wanted, spans = set(temporaries), dict[int, list[int]]()
    for index, memories in enumerate(uses):
        for memory in memories:
            if memory in wanted:
                spans.setdefault(memory, [index, index])[1] = index
    for span in spans.values():
        while span[1] + 1 < len(uses) and overlaps[span[1] + 1]:
            span[1] += 1
    return {memory: (2 << last) - (1 << first) for memory, (first, last) in spans.items()}


def place_temporaries(
    sizes: dict[int, Expr], uses: Sequence[Sequence[int]], overlaps: Sequence[bool], may_share: bool
) -> tuple[dict[int, Expr], Expr]:
    """Returns each temporary's offset in the workspace, and the workspace's size.

    For each launch or call in order, `uses` has its memories and `overlaps` whether it starts early. Temporaries whose
    lifetimes do not overlap share a slot. The largest are placed first, so that the small ones fill their gaps.
    """
    lifetimes = _lifetimes(sizes, uses, overlaps)
    registers: Any = defaultdict(lambda: _TYPICAL_SIZE)
    evaluate = Evaluator(registers)
    slots: list[list[int]] = []
    taken: list[int] = []  # the lifetimes in each slot, together
    for memory in sorted(lifetimes, key=lambda memory: -_typical(evaluate, sizes[memory])):
        free = [at for at, busy in enumerate(taken) if may_share and not busy & lifetimes[memory]]
        # A slot that already has this size does not grow, whatever the sizes are at a call.
        free.sort(key=lambda at: all(sizes[other] is not sizes[memory] for other in slots[at]))
        if free:
            slots[free[0]].append(memory)
            taken[free[0]] |= lifetimes[memory]
        else:
            slots.append([memory])
            taken.append(lifetimes[memory])

    offsets: dict[int, Expr] = {}
    total = ZERO
    for slot in slots:
        offsets |= dict.fromkeys(slot, total)
        size = functools.reduce(lambda a, b: build("max", a, b), dict.fromkeys(sizes[memory] for memory in slot))
        aligned = build("bit_and", build("add", size, constant(_ALIGNMENT - 1)), constant(-_ALIGNMENT))
        total = build("add", total, aligned)
    return offsets, total
