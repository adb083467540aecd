"""The host code of the Hopper kernel: describes the matrices to TMA, divides the work, and launches."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from triton import cdiv

from ....backends.triton_compat.gluon import TensorDescriptor, descriptor, gl
from ....plan.dtypes import float32, int8, int32
from ....trace import host
from ....trace.launches import Typed
from ....trace.layouts import statically_equal
from ....trace.numbers import Size, select
from ....trace.tensor import SymTensor
from ..product import Product
from .epilogue import Epilogue, Strided, finish_split_tiles
from .kernel import wgmma_product
from .schedule import MOST_ITEMS, Work
from .tiling import Tiling

_REGISTERS = 65536  # of a multiprocessor
_BAND_ROWS = 2560  # the most in a band of tiles, which makes the tiles of one wave cover about a square


class Spec(NamedTuple):
    """The constants that the kernels are compiled for. `Tiling` explains those that it shares."""

    block_m: int
    block_n: int
    block_k: int
    stages: int
    consumers: int
    ping_pong: bool
    rows: int
    chunk: int
    out_buffers: int  # the chunks that each consumer can hold in shared memory
    held: int  # the last chunks of a tile, which wait in registers until the next tile is under way
    # Whether each matrix is column-major. Its descriptor then describes the transpose.
    left_transposed: bool
    right_transposed: bool
    out_transposed: bool
    promoted: bool
    block_scaled: bool
    # The sides along which each operand of the epilogue varies: "M", "N", "MN" or "". None if no pointer loads it.
    scale_a: str | None
    scale_b: str | None
    bias: str | None
    residual: str | None
    activation: str | None
    addend: str | None  # "bias" or "residual", if that is a whole matrix which TMA loads


def is_transposed(matrix: SymTensor) -> bool:
    return bool(matrix.stride(-1) != 1)


def _describe(matrix: SymTensor, rows: int, columns: int) -> TensorDescriptor:
    """Returns a descriptor for blocks of a batch of matrices. A column-major one is described by its transpose."""
    if is_transposed(matrix):
        matrix, rows, columns = matrix.mT, columns, rows
    # TMA takes no stride of 0, so a matrix that the whole batch shares is described once.
    shared = (matrix.stride(0) == 0) | (matrix.shape[0] == 1)
    shape = select(shared, 1, matrix.shape[0]), *matrix.shape[1:]
    strides = select(shared, matrix.shape[1] * matrix.stride(1), matrix.stride(0)), matrix.stride(1), 1
    return descriptor(matrix._with(shape, strides), (1, rows, columns))


def _sides(operand: SymTensor) -> str:
    return "".join(side for side, size in zip("MN", operand.shape[1:], strict=True) if size != 1)


def _strided(operand: SymTensor | None) -> Strided | None:
    if operand is None:
        return None
    stride_m, stride_n = (operand.stride(dim) if side in _sides(operand) else 0 for dim, side in enumerate("MN", 1))
    return Strided(operand, Typed(select(operand.shape[0] == 1, 0, operand.stride(0)), "i64"), stride_m, stride_n)


def _epilogue(product: Product) -> Epilogue:
    scale_a, scale_b, bias, residual = map(_strided, product.operands)
    alpha, beta = (None if number is None else Typed(number * 1.0, "fp32") for number in (product.alpha, product.beta))
    block_scales = tuple(Strided(t, Typed(0, "i64"), *t.stride()) for t in product.block_scales or ())
    return Epilogue(scale_a, scale_b, bias, residual, alpha, beta, block_scales)


def _constants(spec: Spec) -> Spec:
    return Spec(*map(gl.constexpr, spec))


def launch(
    product: Product, tiling: Tiling, split_k: Size, addend: str | None, band_rows: Size = _BAND_ROWS, warm: Size = 1
) -> None:
    """Launches a product that has one batch dimension. The tiles of its last wave are split into `split_k` parts."""
    product = product.transposed() if tiling.swapped else product
    left, right, out = product.left, product.right, product.out
    promoted = product.precision == "promoted"
    widths = tiling.widths(promoted, is_integer=not product.left.is_floating_point())
    config, out_buffers = tiling.buffers(left.itemsize, out.itemsize, addend is not None)
    operands = zip(Epilogue._fields, product.operands, strict=False)
    sides: dict[str, Any] = {name: operand if operand is None else _sides(operand) for name, operand in operands}
    spec = Spec(
        *config[:3],
        stages=config.num_stages,
        consumers=tiling.consumers,
        ping_pong=tiling.ping_pong,
        rows=tiling.rows,
        chunk=tiling.chunk,
        out_buffers=out_buffers,
        held=0 if promoted else tiling.held_chunks(out.itemsize, out_buffers),
        left_transposed=is_transposed(left),
        right_transposed=is_transposed(right),
        out_transposed=is_transposed(out),
        promoted=promoted,
        block_scaled=product.block_scales is not None,
        activation=product.activation,
        addend=None,
        **sides,
    )

    batch, m, n, k = product.sizes
    tiles_m, tiles_n, steps = cdiv(m, config.block_m), cdiv(n, config.block_n), cdiv(k, config.block_k)
    tiles = batch * tiles_m * tiles_n
    part_steps = cdiv(steps, split_k)
    split_k = 1 if statically_equal(split_k, 1) else cdiv(steps, part_steps)
    split_tiles = select(split_k > 1, tiles % host.multiprocessors(), 0)
    items = tiles + split_tiles * (split_k - 1)
    host.require(items < MOST_ITEMS, f"the tiles {tiling.label} are too small for so many results")
    batch_steps = (select(matrix.stride(0) == 0, 0, 1) for matrix in (left, right))
    band = cdiv(tiles_m, cdiv(tiles_m, band_rows // config.block_m))  # a thin last band would share too little
    sizes = m, n, tiles_m, tiles_n, steps, tiles - split_tiles, split_tiles, split_k, part_steps, items
    work = Work(*(Typed(size, "i32") for size in (*sizes, *batch_steps, band, warm)))
    parts = host.empty(
        (split_tiles * split_k, config.block_m, config.block_n), int32 if left.element is int8 else float32
    )

    preloaded: dict[str, Any] = {addend: None} if addend else {}  # TMA loads it, so the epilogue does not
    wgmma_product[(host.min(items, host.multiprocessors()),)](
        _describe(left, tiling.rows, config.block_k),
        tuple(_describe(right, width, config.block_k) for width in widths),
        _describe(out, tiling.rows, tiling.chunk),
        _describe(getattr(product, addend), tiling.rows, tiling.chunk) if addend else None,
        parts,
        work,
        _epilogue(replace(product, **preloaded)),
        _constants(spec._replace(addend=addend, **preloaded)),
        num_warps=4,
        maxnreg=min(_REGISTERS // (128 * (tiling.consumers + 1)) // 8 * 8, 168),
        launch_pdl=True,
    )
    if not statically_equal(split_k, 1):
        rows, columns = 32, min(tiling.chunk, 32)
        strides = Typed(out.stride(0), "i64"), Typed(out.stride(2 if spec.out_transposed else 1), "i64")
        finish_split_tiles[split_tiles, config.block_m // rows, config.block_n // columns](
            parts, out, strides, work, _epilogue(product), rows, columns, _constants(spec), launch_pdl=True
        )
