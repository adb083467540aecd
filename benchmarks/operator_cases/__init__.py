"""The cases of operators.py. Each module has `cases()`, which makes a case's tensors as it yields it.

Every worker walks through all the cases to reach its own, so making a case must not call an operator or its peer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Case:
    group: str
    name: str
    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]  # the first gives the expected result
    bytes: int = 0  # that must be read and written
    flops: int = 0
    tolerance: float = 2e-2  # of the largest expected magnitude
    check: Callable[[Any], None] | None = None  # replaces the comparison, as for a random result
    writes_result: bool = False  # whether the size of the result is still to be added to `bytes`
