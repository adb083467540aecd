"""The gradient of the experts' weights. A program has one tile of one expert's, and loops over that expert's rows."""

from __future__ import annotations

import functools

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import Kernel, make
from ...trace import host
from ...trace.tensor import SymTensor
from ..core.checks import Tile
from ..core.registry import operator

_BLOCKS_PER_STEP = 256
_ROWS_PER_STEP = 32


def _sum_outer_products(
    out: Tile, grad: Tile, x: Tile, rows: Tile, experts: Tile, used: Tile, top_k: Tile, block_size: Tile
) -> None:
    expert, end = out.offsets(0), used.source[0].to(ntl.int32)
    first, last = end, end * 0
    for step in range(0, ntl.cdiv(end, block_size), _BLOCKS_PER_STEP):
        blocks = step + ntl.arange(0, _BLOCKS_PER_STEP)
        is_own, starts = experts.source[blocks].load(other=-1) == expert, (blocks * block_size).to(ntl.int32)
        first = ntl.minimum(first, ntl.min(ntl.where(is_own, starts, end)))
        last = ntl.maximum(last, ntl.max(ntl.where(is_own, starts + block_size, 0)).to(ntl.int32))
    total = ntl.zeros(out.shape, ntl.float32)
    for start in range(first, ntl.minimum(last, end), _ROWS_PER_STEP):
        places = start + ntl.arange(0, _ROWS_PER_STEP)
        row = rows.source[places].load(
            where=(places < end) & (experts.source[places // block_size] == expert), other=-1
        )
        left = grad.source[row[:, None], out.offsets(1)[None, :]].load()
        right = x.source[ntl.where(row < 0, -1, row // top_k)[:, None], out.offsets(2)[None, :]]
        total = ntl.dot(left.T, right, total, input_precision="ieee")
    out = total


@functools.cache
def _kernel(side: int) -> Kernel:
    def arrangement(out: Tensor, *shared: Tensor) -> tuple[Tensor, ...]:
        tiles = out.tile((1, side, side))
        tiles.dtype = tiles.dtype.squeeze(0)
        return tiles, *shared

    tensors = [Tensor(rank) for rank in (3, 2, 2, 1, 1, 1, 0, 0)]
    name = "expert_weight_gradient"
    return make(
        arrangement, _sum_outer_products, tensors, kernel_name=name, num_warps=4, num_stages=2, schedule="pointers"
    )


@operator
def expert_weight_gradient(
    grad: SymTensor, input: SymTensor, num_experts: int, routes: tuple[SymTensor, ...], top_k: int, block_size: int
) -> SymTensor:
    """The gradient of `grouped_matmul`'s weight, given a row of `grad` for each position. It is not public.

    `routes` are the results of `moe_align_block_size`.
    """
    out = host.empty((num_experts, grad.shape[1], input.shape[1]), input.element)
    if out.numel() != 0:
        side = 128 if input.itemsize == 2 and not host.traits().is_cpu else 64
        _kernel(side)(out, grad, input, *routes, top_k, block_size)
    return out
