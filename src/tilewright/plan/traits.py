"""What a target's hardware offers. Operators ask this record, and never compare architecture numbers.

Each backend keeps the records of its own targets: see `backends/cuda.py`, `backends/hip.py` and `backends/cpu/`.
"""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """The limits and features that all devices of one target share. The defaults describe a modest GPU."""

    is_cpu: bool = False
    # The most that one program may ask for, in bytes. A kernel that needs more is refused when it is compiled.
    # On a CPU it bounds the memory for a program's tiles.
    shared_memory: int = 48 * 1024
    # Of the usual device, for choosing tiles. `tw.multiprocessors()` is the exact count, which only a call knows.
    multiprocessors: int = 1
    usual_device: str = field(default="", compare=False)  # its name, for host code that asks `torch.cuda`
    # The names of the dtypes that `tl.dot` multiplies on tensor cores, with "tf32" for rounded float32.
    tensor_core_dtypes: frozenset[str] = frozenset()
    async_copy: bool = False  # loads go straight to shared memory, so deep software pipelines pay
    tma: bool = False  # tensor descriptors are served by a copy engine
    wgmma: bool = False  # Hopper's asynchronous products of a warp group
    tensor_memory_columns: int = 0  # where Blackwell's tensor cores keep their sums
    dependent_launch: bool = False  # a kernel may start while the one before it still runs
