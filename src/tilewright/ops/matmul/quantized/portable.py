"""The kernels for quantized weights that every target has: one dequantizes a matrix, and one multiplies vectors."""

from __future__ import annotations

import functools
import math

from .... import language as ntl
from ....arrange.frontend.tensor import Tensor
from ....arrange.host.kernel import Kernel, make
from ....plan.dtypes import DataType
from ....trace import host
from ....trace.tensor import SymTensor
from ...core.checks import Tile
from ..product import ACTIVATIONS, Product
from .levels import centered, unpacked, zero_points
from .weights import Format, QuantizedWeight


def _weights(levels: Tile, scales: Tile, zeros: Tile, rows: Tile, step: Tile, block_k: int, format: Format) -> Tile:
    """Returns a tile of the matrix in float32. `block_k` divides a group."""
    width = block_k * format.bits // 8
    stored = levels.source[rows[:, None], step * width + ntl.arange(0, width)[None, :]].load()
    group = step // (format.group_size // block_k) if format.group_size else 0
    values = centered(unpacked(stored, format), zero_points(zeros, (), rows, group, format))
    return values * scales.source[rows, group].to(ntl.float32)[:, None]


def _declare(format: Format) -> tuple[Tensor | None, ...]:
    return Tensor(2), Tensor(2), Tensor(2) if format.has_zeros else None


@functools.lru_cache(maxsize=256)
def _dequantize_kernel(format: Format, block_n: int, block_k: int) -> Kernel:
    def arrangement(out: Tensor, *matrix: Tensor | None) -> tuple[Tensor | None, ...]:
        return out.tile((block_n, block_k)), *matrix

    def application(out: Tile, levels: Tile, scales: Tile, zeros: Tile) -> None:
        step = out[0, 0].offsets(1) // block_k
        out.store(_weights(levels, scales, zeros, out.offsets(0), step, block_k, format))

    return make(arrangement, application, (Tensor(2), *_declare(format)), kernel_name="dequantize", num_warps=4)


def dequantize(weight: QuantizedWeight, dtype: DataType) -> SymTensor:
    """Returns the matrix as floats of `dtype`."""
    rows, stored = weight.levels.shape
    out: SymTensor = host.empty((rows, stored * (8 // weight.format.bits)), dtype)
    block_k = math.gcd(weight.format.group_size, 128)
    _dequantize_kernel(weight.format, 4096 // block_k, block_k)(out, *weight.tensors)
    return out


@functools.lru_cache(maxsize=256)
def _matrix_vector_kernel(
    format: Format, block_n: int, block_k: int, activation: str | None, gated: bool, present: tuple[bool, ...]
) -> Kernel:
    """Returns the kernel. `present` says whether there is a bias, and a residual."""

    def arrangement(out: Tensor, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        tiles = out.tile((1, block_n))
        tiles.dtype = tiles.dtype.squeeze(0)
        return tiles, *others

    def application(out: Tile, x: Tile, levels: Tile, scales: Tile, zeros: Tile, bias: Tile, residual: Tile) -> None:
        token, rows = out[0].offsets(0), out.offsets(1)
        sums, up_sums = ntl.zeros((block_n, block_k), ntl.float32), ntl.zeros((block_n, block_k), ntl.float32)
        for step in range(ntl.cdiv(x.source.shape[1], block_k)):
            vector = x.source[token, step * block_k + ntl.arange(0, block_k)[None, :]].to(ntl.float32)
            sums += _weights(levels, scales, zeros, rows, step, block_k, format) * vector
            if gated:
                up_sums += _weights(levels, scales, zeros, out.source.shape[1] + rows, step, block_k, format) * vector
        value = ntl.sum(sums, 1)
        if bias is not None:
            value += bias.source[rows].to(ntl.float32)
        if activation is not None:
            value = ACTIVATIONS[activation](value)
        if gated:
            value *= ntl.sum(up_sums, 1)
        if residual is not None:
            value += residual.source[token, rows].to(ntl.float32)
        out.store(value)

    optional = [Tensor(rank) if given else None for rank, given in zip((1, 2), present, strict=True)]
    tensors = Tensor(2), Tensor(2), *_declare(format), *optional
    return make(arrangement, application, tensors, kernel_name="quantized_matrix_vector", num_warps=4, num_stages=1)


def launch_matrix_vector(product: Product, weight: QuantizedWeight, gated: bool) -> None:
    """Multiplies the matrix by each row of `product.left` in turn, with no tensor cores."""
    block_n, longest = (4, 64) if host.traits().is_cpu else (16, 256)
    optional = product.bias, product.residual
    present, block_k = tuple(t is not None for t in optional), math.gcd(weight.format.group_size, longest)
    kernel = _matrix_vector_kernel(weight.format, block_n, block_k, product.activation, gated, present)
    kernel(product.out, product.left, *weight.tensors, *(t for t in optional if t is not None))
