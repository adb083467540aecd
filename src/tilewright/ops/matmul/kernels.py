"""The portable kernels of matrix products. They multiply `left` (..., M, K) by the transpose of `right` (..., N, K).

Each function here builds the kernel for one `Signature` and one `TileConfig`. `dispatch.py` launches them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ... import language as ntl
from ...arrange.frontend.algebra import Expr, Symbol
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import Kernel, make
from ...backends.prefetch import LINE_BYTES
from ...plan.dtypes import float32
from ..core.checks import Tile
from ..core.tiles import TileConfig
from .product import ACTIVATIONS, SCALE_BLOCK, Precision, Signature

STEPS = Symbol("STEPS")  # the tiles of K in each part of a split product
_PARTS_PER_LOAD = 8  # partial sums that are loaded at once
_KEPT_KERNELS = 512
_PREFETCHED_OF_A_ROW = 1024  # bytes
_MOST_PREFETCHED_ROWS = 4096  # Prefetching more than 4 MiB of a matrix was slower than none on an H200.

Arranged = tuple[Tensor | str | None, ...]  # an arrangement's result: tensors, absent ones, and the activation's name

# ---- Arrangements


def _declare(signature: Signature, *sizes: str | int, parts: bool = False) -> Tensor:
    return Tensor(shape=(*["PARTS"] * parts, *(f"BATCH_{dim}" for dim in range(signature.batch_rank)), *sizes))


def _declare_epilogue(signature: Signature) -> list[Tensor | None]:
    operands = [_declare(signature, *shape) if shape else None for shape in signature.operands]
    return [*operands, *(Tensor(0, dtype=float32) if present else None for present in signature.numbers)]


def _tile_matrices(tensor: Tensor, rows: int, columns: int) -> Tensor:
    """Cuts each matrix of a batch into 2-D tiles."""
    batch = tuple(range(tensor.ndim - 2))
    tiles = tensor.tile((*[1] * len(batch), rows, columns))
    tiles.dtype = tiles.dtype.squeeze(batch)
    return tiles


def _k_loops(tensor: Tensor, rows: int, block_k: int, steps: Expr, repeat_axis: int, repeats: Expr) -> Tensor:
    """Gives each program of the grid (part, ..., tile of M, tile of N) a run of `steps` tiles along K.

    An operand has only one of M and N, so it is repeated along the other, which is `repeat_axis`.
    """
    outer = tuple(range(tensor.ndim - 1))
    loops = _tile_matrices(tensor, rows, block_k).tile((*[1] * len(outer), steps))
    loops.dtype = loops.dtype.squeeze(outer)
    sizes: list[Expr] = [-1] * (tensor.ndim + 1)
    sizes[repeat_axis] = repeats
    return loops.permute((len(outer), *outer)).unsqueeze(len(sizes) + repeat_axis).expand(tuple(sizes))


def _arrange_epilogue(
    signature: Signature, config: TileConfig, out: Tensor, epilogue: Sequence[Tensor | None]
) -> tuple[Tensor, Arranged]:
    """Returns the tiles of `out`, and the arguments of `_apply_epilogue` arranged to go with them."""
    tiles = _tile_matrices(out, config.block_m, config.block_n)

    def broadcast(operand: Tensor, m: str | int, n: str | int) -> Tensor:
        own = _tile_matrices(operand, 1 if m == 1 else config.block_m, 1 if n == 1 else config.block_n)
        repeats = (count if size == 1 else -1 for size, count in zip((m, n), tiles.shape[-2:], strict=True))
        return own.expand((*[-1] * signature.batch_rank, *repeats))

    pairs = zip(epilogue, signature.operands, strict=False)
    operands = (broadcast(operand, *shape) if operand and shape else None for operand, shape in pairs)
    return tiles, (signature.activation, *operands, *epilogue[len(signature.operands) :])


# ---- Applications


def _accumulator(shape: Sequence[int], integer: bool) -> Tile:
    return ntl.zeros(shape, ntl.int32 if integer else ntl.float32)


def _decode(factor: Tile) -> Tile:
    """Returns the float16 of a uint8 that holds a float8_e4m3fn, and any other tile as it is."""
    if factor.dtype.is_uint8():
        bits = factor.to(ntl.uint16)
        # The exponents' biases differ by 8, and the greatest magnitude is the only NaN.
        halves = ntl.where(bits & 0x7F == 0x7F, 0x7E00, (bits & 0x80) << 8 | (bits & 0x7F) << 7)
        return halves.to(ntl.uint16).to(ntl.float16, bitcast=True) * 256
    return factor


def _apply_epilogue(total: Tile, activation: str | None, *epilogue: Tile) -> Tile:
    scale_a, scale_b, bias, residual, alpha, beta = epilogue
    value = total.to(ntl.float32)
    for factor in (scale_a, scale_b, alpha):
        if factor is not None:
            value = value * factor
    if bias is not None:
        value = value + (bias if beta is None else beta * bias.to(ntl.float32))
    if activation is not None:
        value = ACTIVATIONS[activation](value)
    return value if residual is None else value + residual


@functools.lru_cache(maxsize=_KEPT_KERNELS)
def tiled_product(
    signature: Signature, config: TileConfig, schedule: str, precision: Precision, split: bool, along_k: bool = False
) -> Kernel:
    """Returns the usual kernel: each program computes one tile of `out` with `dot`.

    With `split`, `out` has a partial sum for each run of STEPS tiles of K, in a dimension before the others. With
    `along_k`, the tiles of `right` are loaded as (N, K), and then transposed.
    """
    # Hopper sums 8-bit floats with few bits, so each tile's sum is moved to float32.
    imprecise = config.block_k if precision == "promoted" else None
    inputs = "tf32" if precision == "tf32" else "ieee"

    def arrangement(
        left: Tensor,
        right: Tensor,
        scales_a: Tensor | None,
        scales_b: Tensor | None,
        out: Tensor,
        *epilogue: Tensor | None,
    ) -> Arranged:
        (tiles, rest), steps = _arrange_epilogue(signature, config, out, epilogue), STEPS if split else -1
        rows = _k_loops(left, config.block_m, config.block_k, steps, -1, tiles.shape[-1])
        columns = _k_loops(right, config.block_n, config.block_k, steps, -2, tiles.shape[-2])
        if not along_k:
            columns.dtype.dtype = columns.dtype.dtype.permute((1, 0))
        return rows, columns, scales_a, scales_b, tiles, *rest

    def multiply_add(left: Tile, right: Tile, total: Tile) -> Tile:
        if precision == "widened":  # one step's sum of int8 products is exact in float32
            return total + ntl.dot(_decode(left).to(ntl.float16), _decode(right).to(ntl.float16)).to(total.dtype)
        return ntl.dot(left, right, total, inputs, max_num_imprecise_acc=imprecise, out_dtype=total.dtype)

    def application(left: Tile, right: Tile, scales_a: Tile, scales_b: Tile, out: Tile, *epilogue: Tile) -> None:
        total = _accumulator(out.shape, signature.integer)
        for k in range(left.shape[0]):
            if scales_a is None:
                total = multiply_add(left[k], ntl.trans(right[k]) if along_k else right[k], total)
            else:
                block = k * config.block_k // SCALE_BLOCK
                scale_a = scales_a.source[out.offsets(0), block].load()
                scale_b = scales_b.source[out.offsets(1) // SCALE_BLOCK, block].load()
                product = multiply_add(left[k], right[k], _accumulator(out.shape, False))
                total += product * (scale_a[:, None] * scale_b[None, :])
        out.store(total if split else _apply_epilogue(total, *epilogue))

    factors = _declare(signature, "M", "K"), _declare(signature, "N", "K")
    block_scales = [Tensor(2) if signature.block_scaled else None for _ in factors]
    return make(
        arrangement,
        application,
        (*factors, *block_scales, _declare(signature, "M", "N", parts=split), *_declare_epilogue(signature)),
        kernel_name="partial_products" if split else "product",
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        schedule=schedule,
    )


@functools.lru_cache(maxsize=_KEPT_KERNELS)
def sum_of_parts(signature: Signature) -> Kernel:
    """Returns the kernel that finishes a split product. It adds in a fixed order, so every run gives the same bits."""
    config = TileConfig(1, 512, _PARTS_PER_LOAD)

    def arrangement(parts: Tensor, out: Tensor, *epilogue: Tensor | None) -> Arranged:
        ones = [1] * (signature.batch_rank + 1)
        stacks = parts.tile((config.block_k, *ones, config.block_n))
        stacks.dtype = stacks.dtype.squeeze(tuple(range(1, len(ones) + 1)))
        stacks = stacks.tile((-1, *ones, 1))
        stacks.dtype = stacks.dtype.squeeze(tuple(range(1, len(ones) + 2)))
        tiles, rest = _arrange_epilogue(signature, config, out, epilogue)
        return stacks, tiles, *rest

    def application(parts: Tile, out: Tile, *epilogue: Tile) -> None:
        total = _accumulator(out.shape, signature.integer)
        for k in range(parts.shape[0]):
            total += ntl.sum(parts[k], 0, keep_dims=True)
        out.store(_apply_epilogue(total, *epilogue))

    tensors = _declare(signature, "M", "N", parts=True), _declare(signature, "M", "N"), *_declare_epilogue(signature)
    return make(arrangement, application, tensors, kernel_name="sum_of_parts", num_warps=4, schedule="pointers")


@functools.lru_cache(maxsize=_KEPT_KERNELS)
def matrix_vector(signature: Signature, config: TileConfig, gated: bool, normed: bool, streamed: bool) -> Kernel:
    """Returns the kernel that multiplies `left` by each row of `right` in turn, with no tensor cores.

    With `gated`, the result is multiplied by the same product of `up`. With `normed`, each row of `right` is RMS-normed
    and multiplied by `gain`: its norm is found on the way, and divides the sums at the end. With `streamed`, the
    matrices are first to leave the L2 cache, which then keeps a model's activations and keys.
    """
    wide, policy = ntl.int32 if signature.integer else ntl.float32, "evict_first" if streamed else None
    # A GPU's thread holds 8 neighbours. Adding those at once leaves its registers to the loads.
    lanes = config.block_k // 8 if config.block_k >= 128 else config.block_k

    def sum_neighbours(terms: Tile) -> Tile:
        return terms if lanes == config.block_k else ntl.sum(ntl.reshape(terms, (terms.shape[0], lanes, 8)), 2)

    def arrangement(
        left: Tensor,
        right: Tensor,
        up: Tensor | None,
        gain: Tensor | None,
        eps: Tensor | None,
        out: Tensor,
        *epilogue: Tensor | None,
    ) -> Arranged:
        tiles, rest = _arrange_epilogue(signature, config, out, epilogue)
        m, n = tiles.shape[-2:]
        rows, up = (t if t is None else _k_loops(t, config.block_m, config.block_k, -1, -1, n) for t in (left, up))
        vectors, gain = (t if t is None else _k_loops(t, 1, config.block_k, -1, -2, m) for t in (right, gain))
        return rows, vectors, up, gain, eps, tiles, *rest

    def application(left: Tile, right: Tile, up: Tile, gain: Tile, eps: Tile, out: Tile, *epilogue: Tile) -> None:
        batch = [out[0, 0].offsets(dim) for dim in range(signature.batch_rank)]
        rows = out.offsets(signature.batch_rank)[:, None]
        line = 8 * LINE_BYTES // left.source.dtype.primitive_bitwidth
        columns = ntl.arange(0, _PREFETCHED_OF_A_ROW // LINE_BYTES)[None, :] * line
        if not gated:
            left.source[(*batch, rows, columns)].prefetch(where=left.source.shape[-2] <= _MOST_PREFETCHED_ROWS)
        loaded = [operand if operand is None else operand.load() for operand in epilogue[1:]]  # so the end is quick
        sums = _accumulator((config.block_m, lanes), signature.integer)
        up_sums = _accumulator((config.block_m, lanes), signature.integer)
        squares = _accumulator((1, lanes), signature.integer)
        for k in range(left.shape[0]):
            vector = _decode(right[k]).to(wide)
            if normed:
                squares += sum_neighbours(vector * vector)
                vector = vector * gain[k]
            sums += sum_neighbours(_decode(left[k].load(eviction_policy=policy)).to(wide) * vector)
            if gated:
                up_sums += sum_neighbours(up[k].load(eviction_policy=policy).to(wide) * vector)
        scale = ntl.rsqrt(ntl.sum(squares) / right.source.shape[-1] + eps) if normed else 1
        value = _apply_epilogue(ntl.sum(sums, 1, keep_dims=True) * scale, epilogue[0], *loaded)
        out.store(value * (ntl.sum(up_sums, 1, keep_dims=True) * scale) if gated else value)

    factors = _declare(signature, "M", "K"), _declare(signature, "N", "K")
    up = _declare(signature, "M", "K") if gated else None
    norm = (_declare(signature, "N", "K"), Tensor(0, dtype=float32)) if normed else (None, None)
    return make(
        arrangement,
        application,
        (*factors, up, *norm, _declare(signature, "M", "N"), *_declare_epilogue(signature)),
        kernel_name="matrix_vector",
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        schedule="pointers",
    )


@functools.lru_cache(maxsize=_KEPT_KERNELS)
def pack(rank: int, rows: int, columns: int) -> Kernel:
    """Returns the kernel that copies a batch of matrices, in tiles of `rows` by `columns`."""

    def arrangement(source: Tensor, to: Tensor) -> Arranged:
        return _tile_matrices(source, rows, columns), _tile_matrices(to, rows, columns)

    def application(source: Tile, to: Tile) -> None:
        to.store(source)

    return make(arrangement, application, (Tensor(rank), Tensor(rank)), kernel_name="pack", num_warps=4)
