"""The epilogue of the Hopper kernel, and the second kernel that adds up and finishes the tiles that were split."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

from __future__ import annotations

from typing import NamedTuple

from ....backends.triton_compat.gluon import (
    constexpr_function,
    gdc_launch_dependents,
    gdc_wait,
    gl,
    jit,
    jit_plain,
    waits_first,
)
from ....trace.launches import Typed
from ....trace.numbers import Size
from ....trace.tensor import SymTensor
from ..product import ACTIVATIONS
from .schedule import tile_origin

_relu, _silu, _gelu, _gelu_tanh = (jit_plain(ACTIVATIONS[name]) for name in ("relu", "silu", "gelu", "gelu_tanh"))
_PARTS_PER_STEP = gl.constexpr(4)  # loaded together, since each load waits for the L2 cache


class Strided(NamedTuple):
    """A batch of matrices that is reached through pointers."""

    pointer: SymTensor
    stride_batch: Typed
    stride_m: Size
    stride_n: Size


class Epilogue(NamedTuple):
    """The operands of `Product`'s epilogue."""

    scale_a: Strided | None
    scale_b: Strided | None
    bias: Strided | None
    residual: Strided | None
    alpha: Typed | None
    beta: Typed | None
    block_scales: tuple[Strided, ...]  # the consumers apply these as they go


@jit
def indices(row, column, ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    """Returns a block's row numbers as a column, and its column numbers as a row."""
    rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    columns = column + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return rows[:, None], columns[None, :]


@jit
def _load_operand(operand, SIDES: gl.constexpr, work, batch, rows, columns):
    if SIDES is None:
        return 0
    else:
        pointers = operand.pointer + batch * operand.stride_batch
        inside = True
        if SIDES == "M" or SIDES == "MN":
            pointers += rows.to(gl.int64) * operand.stride_m
            inside = rows < work.m
        if SIDES == "N" or SIDES == "MN":
            pointers += columns.to(gl.int64) * operand.stride_n
            inside = (columns < work.n) & inside
        return gl.load(pointers, inside)


@jit
def load_operands(epilogue, work, batch, rows, columns, spec):
    """Loads scale_a, scale_b, the bias and the residual for a block of results."""
    return (
        _load_operand(epilogue.scale_a, spec.scale_a, work, batch, rows, columns),
        _load_operand(epilogue.scale_b, spec.scale_b, work, batch, rows, columns),
        _load_operand(epilogue.bias, spec.bias, work, batch, rows, columns),
        _load_operand(epilogue.residual, spec.residual, work, batch, rows, columns),
    )


@jit
def apply_epilogue(total, epilogue, operands, addend, spec):
    """Returns a block's results in float32. `addend` is the block of the operand that `spec.addend` names, if any."""
    scale_a, scale_b, bias, residual = operands
    value = total.to(gl.float32)
    if spec.scale_a is not None:
        value *= scale_a
    if spec.scale_b is not None:
        value *= scale_b
    if epilogue.alpha is not None:
        value *= epilogue.alpha
    if spec.addend == "bias":
        bias = addend
    if spec.addend == "bias" or spec.bias is not None:
        bias = bias.to(gl.float32)
        if epilogue.beta is not None:
            bias *= epilogue.beta
        value += bias
    if spec.activation == "relu":
        value = _relu(value)
    elif spec.activation == "silu":
        value = _silu(value)
    elif spec.activation == "gelu":
        value = _gelu(value)
    elif spec.activation == "gelu_tanh":
        value = _gelu_tanh(value)
    if spec.addend == "residual":
        value += addend.to(gl.float32)
    elif spec.residual is not None:
        value += residual.to(gl.float32)
    return value


@jit
def part_pointers(parts, part, rows, columns, spec):
    """Points to a block of one item's partial sums, which lie in the same order as the results do."""
    start = parts + part * (spec.block_m * spec.block_n)
    if spec.out_transposed:
        return start + rows + columns * spec.block_m
    else:
        return start + rows * spec.block_n + columns


@constexpr_function
def _coalesced(rows, columns, transposed):
    """Returns the layout in which each thread of 4 warps has 4 neighbours in memory."""
    lanes = (rows if transposed else columns) // 4
    if transposed:
        return gl.BlockedLayout([4, 1], [lanes, 32 // lanes], [1, 4], [0, 1])
    return gl.BlockedLayout([1, 4], [32 // lanes, lanes], [4, 1], [1, 0])


@waits_first
@jit(do_not_specialize=["out_strides"], do_not_specialize_on_alignment=["epilogue"])
def finish_split_tiles(parts, out, out_strides, work, epilogue, ROWS: gl.constexpr, COLUMNS: gl.constexpr, spec):
    """Adds a block's partial sums in a fixed order, so that every run gives the same bits, and stores its results."""
    gdc_wait()
    gdc_launch_dependents()
    layout: gl.constexpr = _coalesced(ROWS, COLUMNS, spec.out_transposed)
    split_tile = gl.program_id(0)
    rows, columns = indices(gl.program_id(1) * ROWS, gl.program_id(2) * COLUMNS, ROWS, COLUMNS, layout)
    pointers = part_pointers(parts, split_tile, rows, columns, spec)
    batch, row, column = tile_origin(work, work.whole_tiles + split_tile, spec)
    rows += row
    columns += column
    operands = load_operands(epilogue, work, batch, rows, columns, spec)

    # TMA can write `out`, so its lines are multiples of 4 elements. Rounding shows the compiler that.
    stride_batch, pitch = out_strides[0] // 4 * 4, out_strides[1] // 4 * 4
    if spec.out_transposed:
        inside = (rows < work.m // 4 * 4) & (columns < work.n)
        offsets = batch * stride_batch + columns * pitch + rows
    else:
        inside = (rows < work.m) & (columns < work.n // 4 * 4)
        offsets = batch * stride_batch + rows * pitch + columns

    total = gl.zeros([ROWS, COLUMNS], parts.dtype.element_ty, layout)
    stride_part = gl.num_programs(0) * (spec.block_m * spec.block_n)
    for first in range(0, work.split_k, _PARTS_PER_STEP):
        for i in gl.static_range(_PARTS_PER_STEP):
            total += gl.load(pointers + (first + i) * stride_part, inside & (first + i < work.split_k), 0)
    gl.store(out + offsets, apply_epilogue(total, epilogue, operands, 0, spec), inside)
