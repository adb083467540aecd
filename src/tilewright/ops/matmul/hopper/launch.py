"""The host code of the Hopper kernel: describes the matrices to TMA, divides the work, and launches."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from triton import cdiv

from ....backends.triton_compat.gluon import TensorDescriptor, descriptor, gl
from ....plan.dtypes import float32, int8, int32, int64
from ....trace import host
from ....trace.launches import Typed
from ....trace.numbers import Size, select
from ....trace.recorder import current
from ....trace.tensor import SymTensor
from ..product import Product
from . import ptx
from .epilogue import Epilogue, Strided
from .job import Job
from .kernel import wgmma_product
from .partial_sums import PartialSums
from .schedule import Split, Work
from .tiling import Tiling, stages_in

_BAND_ROWS = 2560  # the most in a band of tiles, which makes the tiles of one wave cover about a square
_THIN_BAND = 4  # tiles
_CACHED_BYTES = 2**23  # that stay in the L2 cache from one wave to the next
_FROZEN_BYTES = 96 * 1024  # that are loaded early. More gain nothing, and hold up the other matrix's first steps.
_PTX_TYPES = {"bfloat16": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "int8": "s8"}
_EVICT_NORMAL, _EVICT_FIRST = 0x10000000, 0x12F00000  # the high words of what `createpolicy` gives
STREAMING_ROWS = 1024  # With no more, all tiles read a weight at about the same time, so the L2 cache need not keep it.
# For each of `Product.operands`, the sides along which it varies: "M", "N", "MN" or "". None if no pointer loads it.
Sides = tuple[str | None, ...]


class Spec(NamedTuple):
    """The constants that the main kernel is compiled for. `Tiling` explains those that it shares."""

    block_m: int
    block_n: int
    block_k: int
    stages: int
    consumers: int
    partitions: tuple[int, ...]  # 0, 1 and so on, since a comprehension in a kernel cannot take a range
    warps: int
    worker_warps: tuple[int, ...]
    worker_registers: tuple[int, ...]
    ping_pong: bool
    rows: int
    chunk: int
    out_buffers: int  # the chunks that each consumer can hold in shared memory
    held: int  # the last chunks of a tile, which wait in registers until the next tile is under way
    rolled: bool  # whether the chunks are finished in a loop, since the epilogue is long
    # Whether each matrix is column-major. Its descriptor then describes the transpose.
    left_transposed: bool
    right_transposed: bool
    out_transposed: bool
    gathered: bool
    routed: bool
    promoted: bool
    block_scaled: bool
    sides: Sides
    activation: str | None
    residual_first: bool
    addend: str | None  # "bias" or "residual", if that is a whole matrix which TMA loads
    elastic: bool
    cluster: tuple[int, int]
    blocks: int
    ring: ptx.Ring | None  # if it is elastic
    frozen: str | None  # "left" or "right", if that matrix is loaded while the kernel before this one still runs
    frozen_steps: int  # the most that are loaded so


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


def all_sides(product: Product) -> Sides:
    return tuple(operand if operand is None else _sides(operand) for operand in product.operands)


def _constant(value: object) -> Any:
    return tuple(map(gl.constexpr, value)) if isinstance(value, tuple) else gl.constexpr(value)


def _ring(product: Product, tiling: Tiling, stage_room: int, has_addend: bool) -> ptx.Ring:
    transposed = is_transposed(product.left), is_transposed(product.right)
    left_box = 64 if transposed[0] or tiling.block_m == 192 else tiling.block_m
    boxes = tiling.right_boxes(transposed[1])
    factors = (_PTX_TYPES[matrix.element.name] for matrix in (product.left, product.right))
    types = ".".join(["s32" if product.left.element is int8 else "f32", *factors])
    rows = tiling.rows * 4 // tiling.warps
    sizes = tiling.block_m, tiling.block_n, rows, tiling.chunk, left_box, boxes, 3 + len(boxes) + has_addend
    promoted_columns = tiling.promoted_columns if product.precision == "promoted" else 0
    return ptx.Ring(*sizes, *transposed, types, promoted_columns, stage_room, tiling.cluster)


def _frozen_side(job: Job, product: Product) -> str | None:
    if job.gathered or product.block_scales:  # their stages are filled by more than TMA
        return None
    return next((side for side in ("right", "left") if getattr(product, side).memory in current().frozen), None)


def _spec(job: Job, product: Product, tiling: Tiling) -> Spec:
    """Returns the constants for the job's product once it is swapped, and no longer has its addend."""
    addend, gathered, rolled = job.addend, job.gathered, job.has_long_epilogue
    sides, out, promoted = all_sides(product), product.out, product.precision == "promoted"
    config, out_buffers = tiling.buffers(
        product.left.itemsize, out.itemsize, addend is not None, sides.count("N"), product.block_scales is not None
    )
    worker_warps, worker_registers = tiling.workers(gathered is not None)
    routed, ring, frozen = job.scattered is not None, None, _frozen_side(job, product)
    if tiling.elastic:
        stage_room, out_buffers = tiling.stage_room(out.itemsize, addend is not None, sides.count("N"))
        ring = _ring(product, tiling, stage_room, addend is not None)
    return Spec(
        *config[:3],
        config.num_stages,
        tiling.consumers,
        tuple(range(1 + len(worker_warps))),
        tiling.warps,
        worker_warps,
        worker_registers,
        ping_pong=tiling.ping_pong,
        rows=tiling.rows,
        chunk=tiling.chunk,
        out_buffers=out_buffers,
        held=0 if promoted or routed or rolled else tiling.held_chunks(out.itemsize, out_buffers, gathered is not None),
        rolled=rolled,
        left_transposed=is_transposed(product.left),
        right_transposed=is_transposed(product.right),
        out_transposed=is_transposed(out),
        gathered=gathered is not None,
        routed=routed,
        promoted=promoted,
        block_scaled=product.block_scales is not None,
        sides=sides,
        activation=product.activation,
        residual_first=job.residual_first,
        addend=addend,
        elastic=tiling.elastic,
        cluster=tiling.cluster,
        blocks=tiling.blocks,
        ring=ring,
        frozen=frozen,
        frozen_steps=_FROZEN_BYTES // (tiling.step_bytes * (tiling.block_m if frozen == "left" else tiling.block_n)),
    )


def _split_tiles(product: Product, tiling: Tiling, split: Split, width: Size) -> Size:
    batch, m, n, _ = product.sizes
    tiles_m, tiles_n = tiling.tiles(m, n, width)
    last_wave = batch * tiles_m * tiles_n % tiling.programs(host.multiprocessors())
    count: Size = select(split.helpers > 0, last_wave, 0)
    return count


def _band(product: Product, tiling: Tiling, tiles_m: Size, tiles_n: Size) -> Size:
    """Returns the tiles along M in a band. Each band reads the whole right matrix.

    Thin bands are best where that costs nothing, since the tiles that share left rows then run side by side.
    """
    _, _, n, k = product.sizes
    is_cheap = (tiles_n <= 2 * _THIN_BAND) | (n * k * product.right.itemsize <= _CACHED_BYTES)
    bands = cdiv(tiles_m, _BAND_ROWS // (tiling.block_m * tiling.cluster[0]))  # even, lest the last one be thin
    band: Size = select(tiles_n < _THIN_BAND, 1, select(is_cheap, _THIN_BAND, cdiv(tiles_m, bands)))
    return band


def _work(product: Product, tiling: Tiling, spec: Spec, split: Split, width: Size) -> Work:
    batch, m, n, k = product.sizes
    (tiles_m, tiles_n), steps = tiling.tiles(m, n, width), cdiv(k, spec.block_k)
    tiles = batch * tiles_m * tiles_n
    split_tiles = _split_tiles(product, tiling, split, width)
    parts = split_tiles * split.helpers
    helping = host.min(parts, tiling.programs(host.multiprocessors()) - split_tiles)
    batch_steps = (select(matrix.stride(0) == 0, 0, 1) for matrix in (product.left, product.right))
    band = _band(product, tiling, tiles_m, tiles_n)
    sizes = m, n, tiles_m, tiles_n, steps, tiles - split_tiles, split_tiles, *split, helping, tiles + parts
    stages: Size = 0
    stage_bytes: Size = 0
    if spec.ring:
        stage_bytes = tiling.stage_bytes(width, spec.right_transposed)
        stages = stages_in(spec.ring.stage_room, stage_bytes)
    of_weight = select((n if tiling.swapped else m) * batch <= STREAMING_ROWS, _EVICT_FIRST, _EVICT_NORMAL)
    policies = (of_weight, _EVICT_NORMAL) if tiling.swapped else (_EVICT_NORMAL, of_weight)
    ring = width, stages, stage_bytes, *policies
    return Work(*(Typed(size, "i32") for size in (*sizes, *batch_steps, band, *ring)))


def _whole_tiles_of(out: SymTensor, width: Size) -> SymTensor:
    """Views the first matrix as a batch of its columns of tiles, so that TMA stores nothing past a tile's width."""
    shape = host.max(out.shape[2] // width, 1), out.shape[1], width
    return out._with(shape, (width * out.stride(2), *out.stride()[1:]))


def launch(job: Job, tiling: Tiling, split: Split, width: Size | None = None) -> None:
    """`width` is that of an elastic tiling's tiles: a multiple of 8, and in a batch a multiple of `tiling.chunk`."""
    width = host.max(width, 1) if tiling.elastic and width is not None else tiling.block_n
    product, addend = job.product.transposed() if tiling.swapped else job.product, job.addend
    preloaded: dict[str, Any] = {addend: None} if addend else {}  # TMA loads it, so the epilogue does not
    rest = replace(product, **preloaded)
    spec = _spec(job, rest, tiling)
    work = _work(product, tiling, spec, split, width)
    is_integer, parts = product.left.element is int8, _split_tiles(product, tiling, split, width) * split.helpers
    sums = host.empty((parts * spec.blocks, spec.block_m, spec.block_n), int32 if is_integer else float32)
    boxes = spec.ring.right_boxes if spec.ring else tiling.widths(spec.promoted, is_integer)
    wgmma_product[(host.min(work.items.value, tiling.programs(host.multiprocessors())),)](
        job.gathered or _describe(product.left, spec.ring.left_box if spec.ring else spec.rows, spec.block_k),
        tuple(_describe(product.right, box, spec.block_k) for box in boxes),
        job.scattered or _describe(product.out, spec.rows, spec.chunk),
        _describe(_whole_tiles_of(product.out, width), spec.rows, spec.chunk) if spec.ring else None,
        _describe(getattr(product, addend), spec.rows, spec.chunk) if addend else None,
        PartialSums(sums, host.empty((parts * spec.blocks, spec.block_m // spec.rows), int64)),
        work,
        _epilogue(rest),
        Spec(*map(_constant, spec)),
        num_warps=spec.warps,
        maxnreg=tiling.launch_registers,
        launch_pdl=True,
        cluster_blocks=spec.blocks if spec.blocks > 1 else None,
    )
