"""How the helpers of a split tile hand their sums to its owner, within one launch. `schedule.py` says who they are.

A helper stores its sums and then raises a flag. The owner waits for the flags, lowers them, and adds the sums in a
fixed order, so every run gives the same bits.

Clearing the flags beforehand would take another launch. So a raised flag holds a number of 64 bits made from its own
address, and any other contents count as lowered. No launch leaves one raised, and what else was last in the workspace
has that very number with a chance of one in 2**64.
"""

# Gluon has no lists, so kernels grow tuples in loops, which mypy cannot type.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment"

from __future__ import annotations

from typing import NamedTuple

from ....backends.triton_compat.gluon import barrier, constexpr_function, gl, jit
from ....trace.tensor import SymTensor
from .schedule import cluster_rank

_RAISED = "xor.b64 raised, $1, 0x9E6C63D0876A9A47;"
_RAISE = gl.constexpr(
    f"""{{ .reg .b64 raised; .reg .pred chosen; {_RAISED} setp.ne.b32 chosen, $2, 0;
    @chosen st.release.gpu.global.b64 [$1], raised; mov.b32 $0, 0; }}"""
)
_AWAIT_AND_LOWER = gl.constexpr(
    f"""{{ .reg .b64 raised, found; .reg .pred p; {_RAISED} setp.eq.b32 p, $2, 0; @p bra done;
    again: ld.acquire.gpu.global.b64 found, [$1]; setp.ne.b64 p, found, raised; @p bra again;
    st.relaxed.gpu.global.b64 [$1], 0; done: mov.b32 $0, 0; }}"""
)


class PartialSums(NamedTuple):
    """Scratch memory, with a slot for each consumer's share of each part."""

    sums: SymTensor
    flags: SymTensor


@constexpr_function
def _by_threads(warps):
    return gl.BlockedLayout([1], [32], [warps], [0])


@constexpr_function
def _parts_at_once(registers):
    """Returns how many parts are loaded together, since each load waits for the L2 cache."""
    return min(max(64 // registers, 1), 4)


@jit
def _flattened(chunk):
    """Returns a chunk as a vector in which each thread has runs of 4 neighbours. Nothing leaves its register."""
    pieces = chunk.reshape([chunk.shape[0] // 16, 2, 8, chunk.shape[1] // 8, 4, 2])
    return pieces.permute(3, 0, 2, 4, 1, 5).reshape([chunk.numel])


@jit
def _unflattened(vector, like):
    pieces = vector.reshape([like.shape[1] // 8, like.shape[0] // 16, 8, 4, 2, 2])
    chunk = pieces.permute(1, 4, 2, 0, 3, 5).reshape(like.shape)
    return gl.convert_layout(chunk, like.type.layout, assert_trivial=True)


@jit
def _slot(part, SHARE: gl.constexpr, spec):
    return (part * spec.blocks + cluster_rank(spec)) * (spec.block_m // spec.rows) + SHARE


@jit
def _pointers(scratch, slot, chunk, spec):
    within = gl.arange(0, chunk.numel, _flattened(chunk).type.layout)
    return scratch.sums + slot * (spec.rows * spec.block_n) + within


@jit
def hand_over(chunks, scratch, part, width, SHARE: gl.constexpr, spec):
    slot = _slot(part, SHARE, spec)
    pointers = _pointers(scratch, slot, chunks[0], spec)
    for i in gl.static_range(len(chunks)):
        gl.store(pointers + i * chunks[0].numel, _flattened(chunks[i]), i * spec.chunk < width)
    barrier()
    is_first = (gl.arange(0, 32 * spec.warps, _by_threads(spec.warps)) == 0).to(gl.int32)
    gl.inline_asm_elementwise(_RAISE, "=r,l,r", [scratch.flags + slot + is_first * 0, is_first], gl.int32, False, 1)


@jit
def with_helpers_sums(chunks, scratch, work, split_tile, width, SHARE: gl.constexpr, spec):
    """Returns the owner's chunks plus those of the tile's helpers."""
    slot, between = _slot(split_tile, SHARE, spec), work.split_tiles * (spec.blocks * spec.block_m // spec.rows)
    helpers = gl.arange(0, 32 * spec.warps, _by_threads(spec.warps))  # a thread watches each one's flag
    watched = [scratch.flags + slot + helpers * between, (helpers < work.helpers).to(gl.int32)]
    gl.inline_asm_elementwise(_AWAIT_AND_LOWER, "=r,l,r", watched, gl.int32, False, 1)
    barrier()
    at_once: gl.constexpr = _parts_at_once(spec.rows * spec.block_n // (32 * spec.warps))
    for first in range(0, work.helpers, at_once):
        for j in gl.static_range(at_once):
            pointers = _pointers(scratch, slot + (first + j) * between, chunks[0], spec)
            added = ()
            for i in gl.static_range(len(chunks)):
                if j == 0 and not spec.elastic:
                    sums = gl.load(pointers + i * chunks[0].numel)
                else:
                    exists = (first + j < work.helpers) & (i * spec.chunk < width)
                    sums = gl.load(pointers + i * chunks[0].numel, exists, 0)
                added += (chunks[i] + _unflattened(sums, chunks[i]),)
            chunks = added
    return chunks
