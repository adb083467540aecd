"""`grouped_matmul` applies the experts of a mixture to the rows that were routed to them, and `moe_sum` adds them up.

`routing.py` sorts the rows into blocks that have one expert each. A program multiplies one such block.
"""

from __future__ import annotations

import functools
import math

import triton

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import Kernel, make
from ...errors import RefusedError
from ...plan.dtypes import int8, int32, int64, uint8
from ...trace import host, layouts
from ...trace.numbers import is_integer
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import Tile
from ..core.registry import Serves, anywhere, operator, operator_with, pick_implementation
from ..core.tiles import TileConfig, fit_shared_memory, matmul_shared_memory
from ..matmul.dispatch import with_wgmma
from ..matmul.quantized.levels import centered, unpacked, zero_points
from ..matmul.quantized.weights import Format, checked_format
from ..pointwise.engine import copy_into

IMPLEMENTATIONS: dict[str, Serves] = {"wgmma": with_wgmma, "generic": anywhere}
_FLOATS = Format(0, 0, False, 0)  # of weights that are not quantized


def _grouped_matmul(
    format: Format,
    rows: Tile,
    expert: Tile,
    weight: Tile,
    x: Tile,
    used: Tile,
    top_k: Tile,
    out: Tile,
    factors: Tile,
    scales: Tile,
    zeros: Tile,
    steps_in_group: int,
) -> None:
    if expert.offsets(0) * rows.shape[0] < used.source[0]:
        steps = weight[expert]
        block_n, block_k = steps.dtype.shape[0], steps.dtype.shape[1] * (2 if format.bits == 4 else 1)
        columns, valid = steps[0].offsets(1), rows.mask & (rows >= 0) & (rows < out.source.shape[0])
        tokens = ntl.where(valid, rows // top_k, -1)
        total = ntl.zeros((rows.shape[0], block_n), ntl.float32)
        # Triton does not prefetch so small a load as the scales'. Doing it here pays only for tall tiles.
        prefetches = scales is not None and rows.shape[0] >= 64
        if prefetches:
            next_scale = scales.source[expert, columns, 0].load()
        for step in range(steps.shape[0] * ((expert >= 0) & (expert < weight.shape[0]))):
            depths = (step * block_k + ntl.arange(0, block_k))[None, :]
            values, matrix = x.source[tokens[:, None], depths], steps[step]
            if scales is not None:
                group = step // steps_in_group if steps_in_group else 0
                if format.bits == 4 and block_k == 16:  # too shallow to interleave: see backends/miscompiles.py
                    levels = (weight.source[expert, columns[:, None], depths // 2] >> depths % 2 * 4) & 15
                else:
                    levels = unpacked(matrix, format)
                scale = (next_scale if prefetches else scales.source[expert, columns, group]).to(ntl.float32)[:, None]
                points = zero_points(zeros, (expert,), columns, group, format)
                matrix = (centered(levels, points) * scale).to(x.dtype)
                if prefetches and steps_in_group:
                    next_scale = scales.source[expert, columns, (step + 1) // steps_in_group].load()
            total = ntl.dot(values, matrix.T, total, input_precision="ieee")
        if factors is not None:
            total *= factors.source[rows].to(ntl.float32)[:, None]
        out.source[rows[:, None], columns[None, :]].store(total, where=valid[:, None])


@functools.lru_cache(maxsize=256)
def _grouped_matmul_kernel(config: TileConfig, present: tuple[bool, ...], format: Format) -> Kernel:
    """Returns the kernel. `present` says which of `topk_weights`, `scales` and `zeros` there are."""
    stored_k = config.block_k // 2 if format.bits == 4 else config.block_k

    def arrangement(*tensors: Tensor) -> tuple[Tensor | int, ...]:
        rows, experts, weight, *rest = tensors
        weight = weight.tile((1, config.block_n, stored_k)).tile((1, 1, -1)).tile((-1, 1, 1))[0].permute((1, 0))
        weight.dtype = weight.dtype.squeeze((1, 2))
        weight.dtype.dtype = weight.dtype.dtype.squeeze((0, 1))
        weight.dtype.dtype.dtype = weight.dtype.dtype.dtype.squeeze(0)
        rows, experts = (t.unsqueeze(1).expand((-1, weight.shape[1])) for t in (rows.tile((config.block_m,)), experts))
        return rows, experts, weight.expand((rows.shape[0], -1)), *rest, format.group_size // config.block_k

    optional = [Tensor(rank) if given else None for rank, given in zip((1, 3, 3), present, strict=True)]
    tensors = *map(Tensor, (1, 1, 3, 2, 1, 0, 2)), *optional
    return make(
        arrangement,
        functools.partial(_grouped_matmul, format),
        tensors,
        kernel_name="grouped_matmul",
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        schedule="pointers",
    )


def _tile_config(block_m: int, itemsize: int, bits: int, group: int) -> TileConfig:
    """Returns the tiles for blocks of `block_m` rows. No step spans two groups of weights that share a scale."""
    traits = host.traits()
    block_n = 128 if block_m >= 64 and not traits.is_cpu and itemsize == 2 else 64
    block_k = math.gcd(32 if itemsize == 4 else 128 if block_m < 64 else 64, group)
    num_warps = 8 if block_m * block_n > 8192 and bits != 8 else 4
    config = TileConfig(block_m, block_n, block_k, num_warps, 3 if traits.async_copy else 2)
    return fit_shared_memory(config, lambda smaller: matmul_shared_memory(smaller, itemsize), ("block_k", "block_n"))


def _checked_format(x: SymTensor, weight: SymTensor, scales: SymTensor | None, zeros: SymTensor | None) -> Format:
    if weight.is_floating_point():
        if weight.shape[2] != x.shape[1]:
            raise RefusedError(f"a {weight.element} weight of {weight.shape} does not suit an input of {x.shape}")
        host.require(scales is None and zeros is None, "only an int8 or uint8 weight takes scales and zeros")
        return _FLOATS
    if scales is None:
        raise RefusedError(f"scales must be a tensor when weight is {weight.element}")
    checks.tensor("scales", scales, 3, checks.FLOATS)
    return checked_format(x, weight, scales, zeros)


def _launched_wgmma(
    x: SymTensor, weight: SymTensor, rows: SymTensor, indexed: list[SymTensor], top_k: int, block_size: int
) -> bool:
    """Launches Hopper's kernel if it can and may take the experts. `indexed` are the routes, and the factors if any."""
    if not host.traits().wgmma:
        return False
    from ..matmul import hopper  # the generic kernel has no need of Gluon

    takes = hopper.accept_experts(x, weight, rows, indexed, block_size)
    if takes := takes and pick_implementation(IMPLEMENTATIONS, "wgmma", "generic") == "wgmma":
        hopper.multiply_by_experts(x, weight, rows, indexed, top_k, block_size)
    return takes


@operator_with(IMPLEMENTATIONS)
def grouped_matmul(
    input: SymTensor,
    weight: SymTensor,
    sorted_token_ids: SymTensor,
    expert_ids: SymTensor,
    num_tokens_post_padded: SymTensor,
    top_k: int,
    block_size: int,
    topk_weights: SymTensor | None = None,
    scales: SymTensor | None = None,
    zeros: SymTensor | None = None,
    *,
    out: SymTensor | None = None,
) -> SymTensor:
    """`out[t, j] = input[t] @ weight[e].T * topk_weights[t, j]`, where e is the expert that `moe_align_block_size`
    gave to that position. It is 0 if e is -1 or out of range. A dropped position is 0 too, or in `out` is not written.

    `weight` is (experts, columns, depth). An int8 or uint8 one stands for `(weight - zeros) * scales`, which are both
    (experts, columns, groups); zeros default to the middle of the range. A uint8 one of half the depth holds pairs of
    4 bits, low first, and its zeros pair columns. `block_size` is 16, 32, 64 or 128.
    """
    checks.tensor("input", input, 2, checks.FLOATS)
    checks.tensor("weight", weight, 3, (input.element, int8, uint8))
    routes = {
        "sorted_token_ids": sorted_token_ids,
        "expert_ids": expert_ids,
        "num_tokens_post_padded": num_tokens_post_padded,
    }
    for name, route in routes.items():
        checks.tensor(name, route, 1, (int32, int64))
    host.require(is_integer(top_k) and top_k >= 1, "top_k must be a positive int")
    host.require(is_integer(block_size) and block_size in (16, 32, 64, 128), "block_size must be 16, 32, 64 or 128")
    checks.shape("expert_ids", expert_ids, (triton.cdiv(sorted_token_ids.shape[0], block_size),))
    checks.shape("num_tokens_post_padded", num_tokens_post_padded, (1,))
    if isinstance(scales, SymTensor) and scales.ndim == 2:
        scales = scales.unsqueeze(2)
    format = _checked_format(input, weight, scales, zeros)
    count, shape = input.shape[0] * top_k, (input.shape[0], top_k, weight.shape[1])
    if topk_weights is not None:
        checks.tensor("topk_weights", topk_weights, dtypes=checks.FLOATS)
        if topk_weights.numel() != count:
            raise RefusedError(f"topk_weights must have {count} elements, but has the shape {topk_weights.shape}")
        topk_weights = topk_weights.reshape(count)
    optional = topk_weights, scales, zeros
    if out is None:
        out = copy_into(host.empty(shape, input.element), 0)
    else:
        checks.output(out, shape, input.element, (input, weight, *routes.values(), *optional))

    direct = layouts.view_strides(shape, out.stride(), (count, shape[2])) is not None
    rows = out.reshape(count, shape[2])
    given = [tensor for tensor in optional if tensor is not None]
    if format.bits or not _launched_wgmma(input, weight, rows, [*routes.values(), *given], top_k, int(block_size)):
        pick_implementation(IMPLEMENTATIONS, "generic")
        config = _tile_config(int(block_size), input.itemsize, format.bits, format.group_size)
        kernel = _grouped_matmul_kernel(config, tuple(t is not None for t in optional), format)
        kernel(sorted_token_ids, expert_ids, weight, input, num_tokens_post_padded, top_k, rows, *given)
    return out if direct else out.copy_(rows.view(shape))


def _sum_over_experts(x: Tile, out: Tile) -> None:
    total = ntl.zeros(out.shape, ntl.float32)
    for choice in range(x.shape[0]):
        total += x[choice].to(ntl.float32)
    out = total


@functools.cache
def _sum_kernel() -> Kernel:
    def arrangement(x: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        x = x.permute((1, 0, 2)).tile((1, 1, 1024)).tile((-1, 1, 1)).squeeze(0)
        x.dtype = x.dtype.squeeze((1, 2))
        x.dtype.dtype = x.dtype.dtype.squeeze(0)
        return x, out.tile((1, 1024))

    tensors = Tensor(shape=("tokens", None, "hidden")), Tensor(shape=("tokens", "hidden"))
    return make(arrangement, _sum_over_experts, tensors, kernel_name="moe_sum", num_warps=4)


@operator
def moe_sum(input: SymTensor, *, out: SymTensor | None = None) -> SymTensor:
    """Adds up (tokens, topk, hidden) over each token's experts, in float32."""
    checks.tensor("input", input, 3, checks.FLOATS)
    out = checks.output(out, (input.shape[0], input.shape[2]), input.element, (input,))
    _sum_kernel()(input, out)
    return out
