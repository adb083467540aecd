"""What the Gluon kernels for quantized weights share: which rows of the matrix a tile has, and how its sums are stored.

A tile has `spec.block_n` rows. If the product is gated, half are rows of the gate, and the others their partners in up.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment"

from __future__ import annotations

from ....backends.triton_compat.gluon import constexpr_function, gl, jit
from ..hopper.epilogue import activate


@constexpr_function
def bases(rank, dim, start, end):
    """Returns the bases of a linear layout that count along one dimension, in steps of `start` up to `end`."""
    return [[(1 << bit) * (dim == d) for d in range(rank)] for bit in range(20) if start <= 1 << bit < end]


@constexpr_function
def coalesced(columns, vector, warps):
    """Returns the layout in which neighbouring threads have neighbouring vectors of a row."""
    lanes = min(columns // vector, 32)
    across = min(columns // vector // lanes, warps)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps // across, across], [1, 0])


@constexpr_function
def _in_pairs(layout):
    """Returns a layout of two dimensions with a third, whose two elements a thread has."""
    return gl.BlockedLayout([1, 1, 2], [*layout.threads_per_warp, 1], [*layout.warps_per_cta, 1], [2, 1, 0])


@jit
def matrix_rows(tile, places, width, spec):
    """Returns the matrix's row for each place in a tile. Places past the end repeat the last, and are not stored."""
    outputs: gl.constexpr = spec.block_n // 2 if spec.gated else spec.block_n
    rows = gl.minimum(tile * outputs + places % outputs, width - 1)
    return (rows + places // outputs * width).to(gl.int64)


@jit
def element(matrix, rows, columns):
    """Returns pointers into a `Matrix`."""
    return matrix.pointer + rows.to(gl.int64) * matrix.row_stride + columns.to(gl.int64) * matrix.column_stride


@jit
def load_addend(matrix, tokens, columns, inside):
    """Loads a bias or a residual, or returns 0 if there is none."""
    if matrix is None:
        return 0
    else:
        return gl.load(element(matrix, tokens, columns), inside)


@jit
def finished(sums, bias, residual, spec):
    """Returns the results of a product that is not gated."""
    return activate(sums + bias.to(gl.float32), spec.activation) + residual.to(gl.float32)


@jit
def store_tile(total, tile, out, bias, residual, count, width, spec):
    """Finishes and stores a tile's sums, which are (rows, tokens)."""
    outputs: gl.constexpr = spec.block_n // 2 if spec.gated else spec.block_n
    layout: gl.constexpr = coalesced(outputs, 1, spec.warps_k * spec.warps_n)
    tokens = gl.program_id(1) * spec.block_m + gl.arange(0, total.shape[1], gl.SliceLayout(1, layout))[:, None]
    columns = tile * outputs + gl.arange(0, outputs, gl.SliceLayout(0, layout))[None, :]
    inside = (tokens < gl.minimum(count, (gl.program_id(1) + 1) * spec.block_m)) & (columns < width)
    if spec.gated:
        pairs = total.reshape(2, outputs, total.shape[1]).permute(2, 1, 0)
        gate, up = gl.split(gl.convert_layout(pairs, _in_pairs(layout)))
        value = gl.convert_layout(activate(gate, spec.activation) * up, layout)
    else:
        value = gl.convert_layout(total.permute(1, 0), layout)
        biases = load_addend(bias, 0 * columns, columns, columns < width)
        residuals = load_addend(residual, tokens, columns, inside)
        value = finished(value, biases, residuals, spec)
    gl.store(element(out, tokens, columns), value, inside)
