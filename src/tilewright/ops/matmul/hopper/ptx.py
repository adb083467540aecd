"""Prints the PTX that `elastic.py` inlines. Gluon cannot express a wgmma or a TMA load whose size is not a constant.

Shared memory is addressed from `global_smem`, where Triton puts the largest allocation, which is the ring. A stage has
a tile's left rows and then its right rows, each 128 bytes long. If a matrix is column-major, each 64 of its rows form a
block of 8 KiB instead. The mbarriers follow the stages. A stage's slot is the ring's address plus 8 times its
number, which is a constant distance from its two mbarriers.

The descriptors are the kernel's first parameters, and are reached by the names that LLVM gives those.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

ROW_BYTES = 128
WIDTH_STEP = 16  # there is an instruction for each multiple of this
MOST_STAGES = 16
BARRIER_BYTES = 1024  # so that what follows the ring is aligned
_PARAMETERS = 7  # for each descriptor: the tensor map, three sizes and three strides
_SWIZZLED = 0x4000004000000000  # wgmma's matrix descriptor: a swizzle of 128 bytes, and 1 KiB between groups of 8 rows
_BETWEEN_BLOCKS = 0x2000000  # 8 KiB, for a column-major matrix
_COPY = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
_PROMOTED_WIDTH = 128  # the most columns whose sums for one step fit the spare registers


@dataclass(frozen=True)
class Ring:
    """The constants that the PTX is printed for."""

    block_m: int
    block_n: int
    rows: int  # of a tile, that one consumer multiplies
    chunk: int  # the columns in each of its accumulators
    left_box: int  # the rows in a block of the left descriptor
    right_boxes: tuple[int, ...]  # and in those of the right ones, each half of the one before
    descriptors: int
    left_transposed: bool
    right_transposed: bool
    types: str  # of the sums and the factors, such as "f32.bf16.bf16"
    promoted: bool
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


def _block(*lines: str) -> str:
    return "\n".join(["{", *lines, "}"])


def _statement(*lines: str) -> str:
    """Triton's inline PTX must have a result, which is $0."""
    return _block(*lines, "mov.b32 $0, 0;")


def _by_one_thread(lines: Iterable[str], warp: int | None = None) -> str:
    """`warp` counts from the block's first. It is None in a partition that has only one."""
    skip = [] if warp is None else ["mov.u32 at, %tid.x; shr.u32 at, at, 5; shfl.sync.idx.b32 at, at, 0, 31, -1;"]
    skip += [] if warp is None else [f"setp.ne.u32 p, at, {warp}; @p bra.uni done;"]
    return _block(".reg .pred p; .reg .b32 at;", *skip, "elect.sync _|p, -1; @!p bra done;", *lines, "done:")


def _descriptor(index: int) -> str:
    return f"mov.b64 map, wgmma_product_param_{index * _PARAMETERS}; cvta.param.u64 map, map;"


def address(_: Ring) -> str:
    """Gives the ring's address. Without the shuffle, ptxas would work it out again at each step, which is slow."""
    return _block(".reg .b32 base; mov.u32 base, global_smem; shfl.sync.idx.b32 $0, base, 0, 31, -1;")


def setup(ring: Ring) -> str:
    """Three warps share the work, so that the first one can soon start to load."""

    def barriers(start: int, arrivals: int) -> list[str]:
        lines = [f"mbarrier.init.shared::cta.b64 [base+{start + 8 * i}], {arrivals};" for i in range(MOST_STAGES)]
        return [*lines, "fence.mbarrier_init.release.cluster;"]

    prefetches = (f"{_descriptor(i)} prefetch.tensormap [map];" for i in range(ring.descriptors))
    return _statement(
        ".reg .b64 map; .reg .b32 base; mov.u32 base, global_smem;",
        _by_one_thread(barriers(ring.full, 1), 0),
        _by_one_thread(prefetches, 1),
        _by_one_thread(barriers(ring.empty, 4 * ring.blocks * ring.block_m // ring.rows), 2),  # each warp arrives
    )


def join(_: Ring) -> str:
    return _statement("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


def wait(ring: Ring, until: Literal["full", "empty"]) -> str:
    """The operands are a stage's slot and a phase."""
    attempt = f"mbarrier.try_wait.parity.shared::cta.b64 p, [$1+{getattr(ring, until)}], $2;"
    return _statement(".reg .pred p;", "again:", attempt, "@!p bra.uni again;")


def load(ring: Ring, early: bool) -> str:
    """Has TMA fill a stage.

    The operands are its slot and address, k, the left batch and row, the right batch, row and height, two policies, and
    whether it is this block's turn to load what the cluster shares.
    """
    shares_right, shares_left = (tiles > 1 and not early for tiles in ring.cluster)

    def copy(descriptor: int, into: str, batch: str, transposed: bool) -> str:
        place = f"row, $3, {batch}" if transposed else f"$3, row, {batch}"
        policy = "right_policy" if descriptor else "left_policy"
        multicast, mask = (
            (".multicast::cluster", "both, ") if (shares_right if descriptor else shares_left) else ("", "")
        )
        operands = f"[{into}], [map, {{{place}}}], [full], {mask}{policy}"
        return f"{_descriptor(descriptor)} {_COPY}{multicast}.L2::cache_hint {operands};"

    def in_turn(copies: list[str], is_shared: bool) -> list[str]:
        return [_block("setp.eq.u32 p, $11, 0; @p bra.uni other;", *copies, "other:")] if is_shared else copies

    left, right = [], []
    lines = [
        ".reg .b32 full, into, row, before; .reg .b64 map, left_policy, right_policy; .reg .b16 both; mov.b16 both, 3;",
        "mov.b64 left_policy, {0, $9}; mov.b64 right_policy, {0, $10};",
        f"add.u32 full, $1, {ring.full};",
        f"mad.lo.u32 at, $8, {ROW_BYTES}, {ring.block_m * ROW_BYTES};",
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [full], at;",
    ]
    for row in range(0, ring.block_m, ring.left_box):
        left += [f"add.u32 row, $5, {row};", copy(0, f"$2+{row * ROW_BYTES}", "$4", ring.left_transposed)]
    # The largest box is repeated while it fits, and each smaller one is a binary digit of the rest.
    largest, *smaller = ring.right_boxes
    ends = range(largest, ring.block_n + ring.right_boxes[-1], largest)
    tests = [(1, f"setp.ge.u32 p, $8, {end}; mov.u32 before, {end - largest};") for end in ends]
    for descriptor, box in enumerate(smaller, 2):
        tests.append((descriptor, f"and.b32 at, $8, {box}; setp.ne.u32 p, at, 0; and.b32 before, $8, {-2 * box};"))
    for descriptor, test in tests:
        placing = f"add.u32 row, $7, before; mad.lo.u32 into, before, {ROW_BYTES}, $2;"
        copying = copy(descriptor, f"into+{ring.block_m * ROW_BYTES}", "$6", ring.right_transposed)
        right.append(_block(test, "@!p bra.uni skip;", placing, copying, "skip:"))
    lines += [*in_turn(left, shares_left), *in_turn(right, shares_right)]
    return _statement(_by_one_thread(lines, 0 if early else None))


def _free(ring: Ring, slot: str) -> str:
    """One thread of each warp arrives in each block, unless `slot` is negative."""
    arrival = f"@p mbarrier.arrive.shared::cta.b64 _, [{slot}+{ring.empty}];"
    if ring.blocks > 1:
        remote = f"@p mbarrier.arrive.shared::cluster.b64 _, [mapped+{ring.empty}];"
        arrivals = (f"mapa.shared::cluster.u32 mapped, {slot}, {rank}; {remote}" for rank in range(ring.blocks))
        arrival = _block(".reg .b32 mapped;", *arrivals)
    return f"elect.sync _|p, -1; setp.ge.and.s32 p, {slot}, 0, p; {arrival}"


def _sums(ring: Ring, half: int, columns: range) -> list[str]:
    """Returns the operands that hold these columns of 64 rows, in wgmma's order. A thread has one for two columns."""
    each, numbers = ring.chunk // 2, range(columns.start // 2, columns.stop // 2)
    return [f"${i // each * ring.registers + half * each + i % each}" for i in numbers]


def _products(ring: Ring, sums: list[str], half: int, right: str, adds: bool) -> list[str]:
    """Returns the four instructions of one step."""
    depth, options = 32, "" if ring.types.startswith("s32") else ", 1, 1"
    if ring.types.endswith("f16"):
        depth, options = 16, f", 1, 1, {ring.left_transposed:d}, {ring.right_transposed:d}"
    instruction = f"wgmma.mma_async.sync.aligned.m64n{2 * len(sums)}k{depth}.{ring.types} {{{','.join(sums)}}}"
    return [f"{instruction}, left{4 * half + i}, {right}{i}, {adds or i > 0:d}{options};" for i in range(4)]


def _plain_case(ring: Ring, width: int, _: str) -> list[str]:
    lines = ["wgmma.fence.sync.aligned;"]
    for half in range(ring.rows // 64):
        lines += _products(ring, _sums(ring, half, range(width)), half, "right", True)
    return [*lines, "wgmma.commit_group.sync.aligned;"]


def _promoted_case(ring: Ring, width: int, slot: str) -> list[str]:
    """The tensor cores keep few bits of a float8 sum, so only one step is summed there."""
    first = width if width <= _PROMOTED_WIDTH else width // 16 * 8
    lines = []
    for columns in filter(None, (range(first), range(first, width))):
        totals = _sums(ring, 0, columns)
        own = [f"own{i}" for i in range(len(totals))]
        moved = (f"add.s64 moved{i}, right{i}, {columns.start * ROW_BYTES >> 4};" for i in range(4))
        lines.append(
            _block(
                f".reg .f32 own<{len(own)}>; .reg .b64 moved<4>;",
                *moved,
                "wgmma.fence.sync.aligned;",
                *_products(ring, own, 0, "moved", False),
                "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;",
                _free(ring, slot) if columns.stop == width else "",
                *(f"add.f32 {total}, {total}, {added};" for total, added in zip(totals, own, strict=True)),
            )
        )
    return lines


def _scalars(ring: Ring, count: int) -> list[str]:
    """Returns the operands after the accumulators. Triton repeats each for every register of one accumulator."""
    return [f"${(2 * ring.block_n // ring.chunk + i) * ring.registers}" for i in range(count)]


def constraints(ring: Ring, scalars: int) -> str:
    """Returns those of PTX that updates the accumulators in place."""
    count, kind = ring.block_n // ring.chunk * ring.registers, "=r" if ring.types.startswith("s32") else "=f"
    return ",".join([kind] * count + list(map(str, range(count))) + ["r"] * (scalars * ring.registers))


def multiply(ring: Ring, share: int) -> str:
    """The operands are the accumulators, a stage's address, the tile's width, and the slot of the stage to free.

    That is the stage before, whose products have ended when this one's are under way, unless the sums are promoted.
    """
    stage, width, freed = _scalars(ring, 3)
    case = _promoted_case if ring.promoted else _plain_case

    def search(widths: range) -> list[str]:
        if len(widths) == 1:
            return [*case(ring, widths[0], freed), "bra.uni done;"]
        narrow, wide = widths[: len(widths) // 2], widths[len(widths) // 2 :]
        label = f"upto{narrow[-1]}"
        branch = f"setp.le.s32 p, {width}, {narrow[-1]}; @p bra.uni {label};"
        return [branch, *search(wide), f"{label}:", *search(narrow)]

    # The descriptors are made before the branches. Where each sets the same registers, ptxas 12.8 drops some of that.
    lines = [".reg .pred p; .reg .b32 at; .reg .b64 start, left<8>, right<4>;"]
    lines.append(f"bfe.u32 at, {stage}, 4, 14; cvt.u64.u32 start, at;")
    for i in range(ring.rows // 16):
        within = (share * ring.rows + i // 4 * 64) * ROW_BYTES + i % 4 * (2048 if ring.left_transposed else 32)
        lines.append(f"add.s64 left{i}, start, {_SWIZZLED + (within >> 4)};")
    for i in range(4):
        within = ring.block_m * ROW_BYTES + i * (2048 if ring.right_transposed else 32)
        lines.append(f"add.s64 right{i}, start, {_SWIZZLED + ring.right_transposed * _BETWEEN_BLOCKS + (within >> 4)};")
    lines += [*search(range(WIDTH_STEP, ring.block_n + 1, WIDTH_STEP)), "done:"]
    return _block(*lines, *([] if ring.promoted else ["wgmma.wait_group.sync.aligned 1;", _free(ring, freed)]))


def finish(ring: Ring) -> str:
    """Waits for a tile's last products. The operands are the accumulators, and the slot of the stage to free."""
    return _block(".reg .pred p;", "wgmma.wait_group.sync.aligned 0;", _free(ring, *_scalars(ring, 1)))
