"""Says which products the Gluon kernels take, chooses one of them and its tiles, and launches it.

`mma_kernel.py` takes them all. For 4 bits in groups of 128 or more, `vector_kernel.py` is quicker for one token, and
`wgmma_kernel.py` for many tokens and a large matrix.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from triton import cdiv
from triton.language import constexpr

from ....plan.dtypes import bfloat16, int32
from ....trace import host
from ....trace.launches import Typed
from ....trace.numbers import Condition, Scalar, Size, guard
from ....trace.tensor import SymTensor
from ..packing import pack
from ..product import Product
from .weights import FLOAT8, QuantizedWeight

MOST_TOKENS = 256  # beyond which it is quicker to dequantize the matrix once


class Tiling(NamedTuple):
    """A program multiplies block_n rows of the matrix by block_m tokens. A warp takes up to `depth` of K in a step.

    With wgmma, a program has two warp groups, each with `tiles` such tiles.
    """

    block_m: int
    block_n: int
    warps_n: int
    warps_k: int
    depth: int
    stages: int
    tiles: int = 1


# For each number of tokens, the tiling for a matrix that gives each multiprocessor several programs, and for the rest.
_TILINGS = {
    1: (Tiling(1, 32, 1, 4, 128, 3), Tiling(1, 16, 1, 8, 128, 4)),
    8: (Tiling(8, 64, 2, 2, 128, 4), Tiling(8, 32, 1, 8, 128, 3)),
    16: (Tiling(16, 64, 2, 2, 128, 3), Tiling(16, 32, 1, 4, 128, 4)),
    32: (Tiling(32, 64, 2, 2, 128, 3), Tiling(32, 32, 2, 4, 128, 4)),
    64: (Tiling(64, 128, 4, 1, 128, 3), Tiling(32, 64, 2, 4, 128, 4)),
}
_WIDE = 96  # rows for each multiprocessor
_LONGEST_VECTOR = 2**15  # that the kernel for one token keeps in shared memory


class Spec(NamedTuple):
    """The kernel's constants: a `Tiling`, a `Format`, and what it does besides the product."""

    block_m: int
    block_n: int
    warps_n: int
    warps_k: int
    depth: int
    stages: int
    tiles: int
    bits: int
    group_size: int
    has_zeros: bool
    middle: int
    activation: str | None
    gated: bool
    dependent: bool


class Matrix(NamedTuple):
    """A matrix that is read or written an element at a time."""

    pointer: SymTensor
    row_stride: Typed
    column_stride: Typed


def _matrix(tensor: SymTensor | None) -> Matrix | None:
    return None if tensor is None else Matrix(tensor, Typed(tensor.stride(0), "i64"), Typed(tensor.stride(1), "i64"))


def _has_whole_vectors(matrix: SymTensor) -> Condition:
    """Returns whether each row is dense and starts at a multiple of 16 bytes."""
    pitch = (matrix.shape[0] == 1) | (matrix.stride(0) * matrix.itemsize % 16 == 0)
    aligned: Condition = pitch & (matrix.stride(1) == 1) & (matrix.data_ptr() % 16 == 0)
    return aligned


def accepts(product: Product, weight: QuantizedWeight) -> bool:
    """Returns whether the target has the kernel, and the kernel can read this matrix as it lies."""
    traits, levels = host.traits(), weight.levels
    if host.target().backend != "cuda" or not traits.async_copy or product.left.itemsize != 2:
        return False
    if weight.format.group_size % 32 or (levels.element in FLOAT8 and "float8_e4m3fn" not in traits.tensor_core_dtypes):
        return False
    rows, stored = levels.shape
    sizes = (stored > 0) & (stored % 16 == 0) & (host.max(rows, stored) < 2**29)
    return guard(sizes & _has_whole_vectors(levels), "the quantized rows are whole vectors of 16 bytes")


def fuses_norm(x: SymTensor, gain: SymTensor) -> bool:
    """Returns whether the kernel can norm `x`. It applies the gain first, which could overflow float16."""
    if x.element is not bfloat16 or gain.element is not bfloat16:
        return False
    return guard((x.shape[0] == 1) & _has_whole_vectors(gain[None]), "one token is normed by a dense gain")


def _shared_memory(tiling: Tiling, bits: int) -> int:
    """Returns the bytes of the ring, with a row for a gain, and of the tables."""
    share = tiling.depth * (tiling.block_n * bits // 8 + 2 * tiling.block_m + 2) + 8 * tiling.block_n
    return tiling.stages * tiling.warps_k * share


def fitted(tiling: Tiling, weight: QuantizedWeight) -> Tiling:
    """Returns `tiling` with steps that lie in a group and have as many bytes as for 4 bits, and a ring that fits."""
    bits = weight.format.bits
    tiling = tiling._replace(depth=math.gcd(weight.format.group_size, tiling.depth * 4 // bits))
    while _shared_memory(tiling, bits) > host.traits().shared_memory:
        tiling = (
            tiling._replace(stages=tiling.stages - 1) if tiling.stages > 3 else tiling._replace(depth=tiling.depth // 2)
        )
    return tiling


def _mma_tiling(count: Size, weight: QuantizedWeight) -> Tiling:
    *sizes, largest = _TILINGS
    wide, narrow = _TILINGS[next((size for size in sizes if count <= size), largest)]
    return fitted(wide if weight.levels.shape[0] >= _WIDE * host.traits().multiprocessors else narrow, weight)


def _vector_tiling(rows: Size, depth: Size) -> tuple[Tiling, int]:
    """Returns a tiling whose stages are the steps of the token, and how many programs share a multiprocessor."""
    few_tiles = rows <= 32 * host.traits().multiprocessors
    warps, resident = (8, 2) if (depth > _LONGEST_VECTOR // 2) | (few_tiles & (depth > 4096)) else (4, 3)
    return Tiling(1, 16, 1, warps, 512, next(steps for steps in (2, 4, 8) if depth <= steps * warps * 512)), resident


def _wgmma_tiling(count: Size, rows: Size) -> Tiling:
    """Returns the smallest tiles that need no second wave of programs, or else the largest."""

    def fits(block_m: int) -> bool:
        return bool(cdiv(rows, 128) * cdiv(count, block_m) <= host.traits().multiprocessors)

    if count <= 16:
        return Tiling(16, 64, 4, 1, 128, 4)
    if count <= 32 or fits(32):
        return Tiling(32, 64, 4, 1, 128, 6)
    if fits(64):
        return Tiling(64, 64, 4, 1, 128, 5)
    return Tiling(64, 64, 4, 1, 128, 5, 2) if count <= 64 else Tiling(128, 64, 4, 1, 128, 4)


def _suits_wgmma(x: SymTensor, levels: SymTensor) -> bool:
    """That kernel does not split K, so it is slower unless the other has several programs for each multiprocessor."""
    if not host.traits().wgmma:
        return False
    count, multiprocessors = x.shape[0], host.traits().multiprocessors
    rows = levels.shape[0] * cdiv(count, 64)
    fills = ((count > 8) & (rows > 80 * multiprocessors)) | ((count > 16) & (rows > 32 * multiprocessors))
    has_rows_apart = (x.stride(0) >= x.shape[1]) & (levels.stride(0) >= levels.shape[1])  # as TMA needs
    return guard(fills & has_rows_apart, "a quantized product fills the device with wgmma's tiles")


def multiply(product: Product, weight: QuantizedWeight, norm: tuple[SymTensor, Scalar] | None, gated: bool) -> None:
    """Launches a product that `accepts` has taken, with a norm only if `fuses_norm` has."""
    from ....backends.triton_compat.gluon import descriptor  # other targets have no need of Gluon
    from .mma_kernel import quantized_product
    from .vector_kernel import quantized_vector_product
    from .wgmma_kernel import quantized_wgmma_product

    x = product.left if guard(_has_whole_vectors(product.left), "the tokens are whole vectors") else pack(product.left)
    (count, width), depth, levels = product.out.shape, x.shape[1], weight.levels
    rows, dependent = levels.shape[0], host.traits().dependent_launch
    bias = None if product.bias is None else product.bias[None]
    tensors = tuple(map(_matrix, (weight.scales, weight.zeros, product.out, bias, product.residual)))
    gain, eps = (None, None) if norm is None else (norm[0], Typed(norm[1] * 1.0, "fp32"))
    sizes, pitch = [Typed(size, "i32") for size in (count, width, depth)], Typed(levels.stride(0), "i64")

    def launch(kernel: Any, tiling: Tiling, programs: Size, *arguments: Any, **options: int) -> None:
        host.require(count <= 65535 * tiling.block_m, "there are too many tokens for the implementation matrix_vector")
        constants: Any = map(constexpr, (*tiling, *weight.format, product.activation, gated, dependent))
        options |= {"num_warps": tiling.warps_k * tiling.warps_n, "launch_pdl": dependent}
        kernel[programs, cdiv(count, tiling.block_m)](*arguments, Spec(*constants), **options)

    has_long_groups = weight.format.bits == 4 and weight.format.group_size % 128 == 0
    if has_long_groups and guard((count == 1) & (depth <= _LONGEST_VECTOR), "a quantized matrix multiplies one token"):
        (tiling, resident), tiles = _vector_tiling(rows, depth), cdiv(rows, 16)
        programs = cdiv(tiles, cdiv(tiles, resident * host.multiprocessors()))  # which all have about as many tiles
        inputs, registers = (x, levels, gain, *tensors, eps, *sizes[1:], pitch), 256 // (resident * tiling.warps_k) * 8
        launch(quantized_vector_product, tiling, programs, *inputs, maxnreg=registers)
    elif has_long_groups and _suits_wgmma(x, levels):
        tiling = _wgmma_tiling(count, rows)
        # A consumer's registers, and the mean with those of the producer. With few tokens, two programs fit.
        registers, mean = (104, 80) if tiling.block_m * tiling.tiles <= 32 else (240, 168)
        described = descriptor(x, (tiling.block_m, 128)), descriptor(levels.view(int32), (32 if gated else 64, 16))
        programs = cdiv(rows, 2 * tiling.tiles * 64)
        launch(quantized_wgmma_product, tiling, programs, *described, tensors, *sizes, registers, maxnreg=mean)
    else:
        tiling, pitches = _mma_tiling(count, weight), (Typed(x.stride(0), "i64"), pitch)
        launch(quantized_product, tiling, cdiv(rows, tiling.block_n), x, levels, gain, *tensors, eps, *sizes, pitches)
