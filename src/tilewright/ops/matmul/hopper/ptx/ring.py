"""The layout of an elastic ring in shared memory, and the PTX for its mbarriers.

Shared memory is addressed from `global_smem`, where Triton puts the largest allocation, which is the ring. A stage has
a tile's left rows and then its right rows, each 128 bytes long. If a matrix is column-major, each 64 of its rows form a
block of 8 KiB instead. The mbarriers follow the stages. A stage's slot is the ring's address plus 8 times its
number, which is a constant distance from its two mbarriers.

The descriptors are the kernel's first parameters, and are reached by the names that LLVM gives those.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

ROW_BYTES = 128
WIDTH_STEP = 8  # a tile's width is a multiple of this
MOST_STAGES = 16
BARRIER_BYTES = 1024  # so that what follows the ring is aligned
# The first operands of both loops: the ring, where the loop starts on it, and how many steps it takes.
CURSOR = "base", "stages", "stage_bytes", "stage", "phase", "count"
LOOP = 'next: .pragma "nounroll";'
_PARAMETERS = 7  # for each descriptor: the tensor map, three sizes and three strides


@dataclass(frozen=True)
class Ring:
    """The constants that the PTX is printed for."""

    block_m: int
    block_n: int
    rows: int  # of a tile, that one warp group multiplies
    chunk: int  # the columns in each of its accumulators
    left_box: int  # the rows in a block of the left descriptor
    right_boxes: tuple[int, ...]  # and in those of the right ones, each half of the one before
    descriptors: int
    left_transposed: bool
    right_transposed: bool
    types: str  # of the sums and the factors, such as "f32.bf16.bf16"
    promoted_columns: int  # those whose sums for one step fit the spare registers, or 0 if no sums are promoted
    stage_room: int  # the bytes for all the stages
    cluster: tuple[int, int]

    @property
    def blocks(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def full(self) -> int:
        return self.stage_room

    @property
    def empty(self) -> int:
        return self.stage_room + 8 * MOST_STAGES

    @property
    def registers(self) -> int:
        """Those that a thread has of one accumulator."""
        return self.rows * self.chunk // 128


def block(*lines: str) -> str:
    return "\n".join(["{", *lines, "}"])


def statement(*lines: str) -> str:
    """Triton's inline PTX must have a result, which is $0."""
    return block(*lines, "mov.b32 $0, 0;")


def named(names: Iterable[str], first: int, step: int = 1) -> str:
    """Copies operands to registers with these names."""
    return "\n".join(f".reg .b32 {name}; mov.b32 {name}, ${first + i * step};" for i, name in enumerate(names))


def by_one_warp(warp: int, *lines: str) -> str:
    """`warp` counts from the block's first."""
    number = ".reg .b32 warp; mov.u32 warp, %tid.x; shr.u32 warp, warp, 5; shfl.sync.idx.b32 warp, warp, 0, 31, -1;"
    return block(number, f".reg .pred p; setp.ne.u32 p, warp, {warp}; @p bra.uni skip;", *lines, "skip:")


def _by_one_thread(lines: Iterable[str], warp: int) -> str:
    return by_one_warp(warp, "elect.sync _|p, -1; @!p bra skip;", *lines)


def descriptor(index: int) -> str:
    return f"mov.b64 map, wgmma_product_param_{index * _PARAMETERS}; cvta.param.u64 map, map;"


def wait(barrier: str, phase: str = "phase") -> str:
    attempt = f"mbarrier.try_wait.parity.shared::cta.b64 p, [{barrier}], {phase};"
    return block(".reg .pred p;", "again:", attempt, "@!p bra.uni again;")


def start_cursor(origin: str) -> str:
    """Sets `slot` and `place`, which is `origin` plus the stage's offset, in the units of `stage_bytes`."""
    return (
        ".reg .b32 slot, last_slot, place; mad.lo.u32 slot, stage, 8, base; mad.lo.u32 last_slot, stages, 8, base;"
        f"sub.u32 last_slot, last_slot, 8; mad.lo.u32 place, stage, stage_bytes, {origin};"
    )


def advance_cursor(origin: str) -> str:
    """Moves to the next stage. The phase flips with each round."""
    return block(
        ".reg .pred wraps; setp.eq.u32 wraps, slot, last_slot;",
        "add.u32 slot, slot, 8; add.u32 place, place, stage_bytes;",
        f"selp.b32 slot, base, slot, wraps; selp.b32 place, {origin}, place, wraps; @wraps xor.b32 phase, phase, 1;",
    )


def address(_: Ring) -> str:
    """Gives the ring's address. Without the shuffle, ptxas would work it out again at each step, which is slow."""
    return block(".reg .b32 base; mov.u32 base, global_smem; shfl.sync.idx.b32 $0, base, 0, 31, -1;")


def warp_group(_: Ring) -> str:
    """Gives the warp group's number. The shuffle tells ptxas that a warp's threads agree on it."""
    return block(".reg .b32 at; mov.u32 at, %tid.x; shr.u32 at, at, 7; shfl.sync.idx.b32 $0, at, 0, 31, -1;")


def setup(ring: Ring) -> str:
    """Three warps share the work, so that the first one can soon start to load."""

    def barriers(start: int, arrivals: int) -> list[str]:
        lines = [f"mbarrier.init.shared::cta.b64 [base+{start + 8 * i}], {arrivals};" for i in range(MOST_STAGES)]
        return [*lines, "fence.mbarrier_init.release.cluster;"]

    prefetches = (f"{descriptor(i)} prefetch.tensormap [map];" for i in range(ring.descriptors))
    return statement(
        ".reg .b64 map; .reg .b32 base; mov.u32 base, global_smem;",
        _by_one_thread(barriers(ring.full, 1), 0),
        _by_one_thread(prefetches, 1),
        _by_one_thread(barriers(ring.empty, 4 * ring.blocks * ring.block_m // ring.rows), 2),  # each warp arrives
    )


def join(_: Ring) -> str:
    return statement("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


def wait_until_empty(ring: Ring) -> str:
    """The operands are a stage's slot and a phase."""
    return statement(wait(f"$1+{ring.empty}", "$2"))
