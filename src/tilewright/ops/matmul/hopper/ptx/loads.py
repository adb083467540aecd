"""The PTX with which the producer has TMA fill the stages of an elastic ring.

The whole warp runs the loop, and the copies are predicated. That keeps their operands in uniform registers, with no
branch between them, which matters since a narrow tile's step takes little longer than this loop.
"""

from __future__ import annotations

from .ring import (
    CURSOR,
    LOOP,
    ROW_BYTES,
    Ring,
    advance_cursor,
    block,
    by_one_warp,
    descriptor,
    named,
    start_cursor,
    statement,
    wait,
)

_COPY = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
# `loaded` counts the right rows. `turn` is odd if this block loads what the cluster shares in the first step.
_OPERANDS = *CURSOR, *"k left_batch left_row right_batch right_row loaded left_hint right_hint turn".split()


def _copy(ring: Ring, index: int, into: str, multicast: bool) -> str:
    """Loads a box of the descriptor with this index, starting at `row`, if `p` holds."""
    side, transposed = ("right", ring.right_transposed) if index else ("left", ring.left_transposed)
    coordinates = f"row, k, {side}_batch" if transposed else f"k, row, {side}_batch"
    operands = f"[{into}], [map, {{{coordinates}}}], [slot+{ring.full}], {'both, ' * multicast}{side}_policy"
    return f"{descriptor(index)} @p {_COPY}{'.multicast::cluster' * multicast}.L2::cache_hint {operands};"


def _left_copies(ring: Ring, multicast: bool) -> list[str]:
    return [
        f"mov.pred p, chosen; add.u32 row, left_row, {row}; {_copy(ring, 0, f'place+{row * ROW_BYTES}', multicast)}"
        for row in range(0, ring.block_m, ring.left_box)
    ]


def _right_copies(ring: Ring, multicast: bool) -> list[str]:
    """The largest box is repeated while it fits, and each smaller one is a binary digit of the rest."""
    largest, *smaller = ring.right_boxes
    ends = range(largest, ring.block_n + ring.right_boxes[-1], largest)
    tests = [(1, f"setp.ge.and.u32 p, loaded, {end}, chosen; mov.u32 before, {end - largest};") for end in ends]
    for index, box in enumerate(smaller, 2):
        test = f"and.b32 at, loaded, {box}; setp.ne.and.u32 p, at, 0, chosen;"
        tests.append((index, f"{test} and.b32 before, loaded, {-2 * box};"))
    placing = f"add.u32 row, right_row, before; mad.lo.u32 into, before, {ROW_BYTES}, place;"
    into = f"into+{ring.block_m * ROW_BYTES}"
    return [f"{test} {placing} {_copy(ring, index, into, multicast)}" for index, test in tests]


def _in_turn(copies: list[str], is_shared: bool) -> list[str]:
    skip = "and.b32 at, turn, 1; setp.eq.u32 p, at, 0; @p bra.uni other;"
    return [block(skip, *copies, "other:")] if is_shared else copies


def load(ring: Ring, early: bool, only: str | None, frozen: str | None) -> str:
    """Fills `count` stages, which may be none. `early` loads fill the first stages, and so wait for nothing.

    They may take `only` the "left" or the "right" operand: the `frozen` one first, and the other in the producer.
    """
    is_first_half = only in (None, frozen)
    shares_right, shares_left = (tiles > 1 and not early for tiles in ring.cluster)
    step = ROW_BYTES // (2 if ring.types.endswith("f16") else 1)
    loop = block(
        named(_OPERANDS, 1),
        ".reg .pred p, chosen; .reg .b32 at, into, row, before, bytes; .reg .b64 map, left_policy, right_policy;",
        ".reg .b16 both; mov.b16 both, 3; mov.b64 left_policy, {0, left_hint}; mov.b64 right_policy, {0, right_hint};",
        f"mad.lo.u32 bytes, loaded, {ROW_BYTES}, {ring.block_m * ROW_BYTES};",
        start_cursor("base"),
        "setp.le.s32 p, count, 0; @p bra.uni done;",
        LOOP,
        "" if early else wait(f"slot+{ring.empty}"),
        "elect.sync _|chosen, -1;",
        f"@chosen mbarrier.arrive.expect_tx.shared::cta.b64 _, [slot+{ring.full}], bytes;" * is_first_half,
        *_in_turn(_left_copies(ring, shares_left), shares_left) * (only != "right"),
        *_in_turn(_right_copies(ring, shares_right), shares_right) * (only != "left"),
        advance_cursor("base"),
        f"add.u32 k, k, {step}; add.u32 turn, turn, 1; sub.u32 count, count, 1;",
        "setp.gt.s32 p, count, 0; @p bra.uni next;",
        "done:",
    )
    return statement(by_one_warp(0, loop) if early and is_first_half else loop)
