"""The cases of operators.py. Each module has `cases()`, which makes a case's tensors as it yields it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Case:
    group: str
    name: str
    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]  # the first gives the expected result
    bytes: int = 0  # that must be read and written
    flops: int = 0
    # The least speed, as a multiple of a peer's, of the "best" peer's, or of "copy" bandwidth.
    target: dict[str, float] = field(default_factory=dict)
    tolerance: float = 2e-2  # of the largest expected magnitude
    check: Callable[[Any], None] | None = None  # replaces the comparison, as for a random result
    mean_target: float = 0  # for the geometric mean, over the group, of the speed against the first peer
