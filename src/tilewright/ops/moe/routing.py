"""Routes tokens to the experts of a mixture.

The `topk` operators pick each token's experts. `moe_align_block_size` then sorts the tokens by expert, into the blocks
that `experts.grouped_matmul` multiplies.
"""

from __future__ import annotations

import functools
import math

import triton

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import Kernel, make
from ...errors import RefusedError
from ...plan.dtypes import float32, int32, int64
from ...trace import host
from ...trace.numbers import Scalar, Size, is_integer, is_number
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import Tile
from ..core.registry import operator

_MOST_EXPERTS = 4096  # a token's scores are one tile
_IDS_PER_STEP = 2048


def _argmax(keys: Tile, available: Tile, numbers: Tile, axis: int) -> Tile:
    """Returns the greatest of the keys that are `available`, and the lowest of the `numbers` that has it."""
    greatest = ntl.max(keys, axis, keep_dims=True, where=available)
    return greatest, ntl.min(numbers, axis, keep_dims=True, where=available & (keys == greatest))


def _in_best_groups(keys: Tile, valid: Tile, count: int, by_pairs: bool) -> Tile:
    """Marks the experts of the `count` best groups. A group scores its best key, or `by_pairs` the sum of two."""
    members, groups = ntl.arange(0, keys.shape[2])[None, None, :], ntl.arange(0, keys.shape[1])[None, :, None]
    group_score, member = _argmax(keys, valid, members, 2)
    if by_pairs:
        group_score += ntl.max(keys, 2, keep_dims=True, where=valid & (members != member))
        group_score = ntl.where(group_score == group_score, group_score, -math.inf)
    available = ntl.max(valid.to(ntl.int32), 2, keep_dims=True) > 0
    for _ in range(count):
        available &= groups != _argmax(group_score, available, groups, 1)[1]
    return valid & ~available


def _route(
    logits: Tile, bias: Tile, factor: Tile, weights: Tile, ids: Tile, scoring: str, renormalize: bool, kept: int
) -> None:
    """Picks each token's experts from its `kept` best groups. The logits are (tokens, groups, experts in a group)."""
    tokens, groups, members = logits.shape
    valid, values = logits.mask, logits.to(ntl.float32)
    numbers = ntl.arange(0, groups)[None, :, None] * members + ntl.arange(0, members)[None, None, :]
    if scoring == "softmax":
        values = ntl.exp(values - ntl.max(ntl.max(values, 2, where=valid), 1)[:, None, None])
        scores = values / ntl.sum(ntl.sum(values, 2, where=valid), 1)[:, None, None]
    else:
        scores = ntl.sigmoid(values)
    keys = scores if bias is None else scores + bias.to(ntl.float32)
    keys = ntl.where(keys == keys, keys, -math.inf)
    available = valid if kept == groups else _in_best_groups(keys, valid, kept, bias is not None and members > 1)

    width = triton.next_power_of_2(groups) * triton.next_power_of_2(members)
    keys, scores, available = [ntl.reshape(tile, (tokens, width)) for tile in (keys, scores, available)]
    numbers, places = ntl.reshape(numbers, (1, width)), ntl.arange(0, ids.shape[1])[None, :]
    chosen, shares = ntl.zeros(ids.shape, ntl.int32), ntl.zeros(ids.shape, ntl.float32)
    for place in range(ids.shape[1]):
        expert = _argmax(keys, available, numbers, 1)[1]
        taken = available & (numbers == expert)
        chosen = ntl.where(places == place, expert, chosen)
        shares = ntl.where(places == place, ntl.sum(scores, 1, keep_dims=True, where=taken), shares)
        available &= ~taken
    if renormalize:
        total = ntl.sum(shares, 1, keep_dims=True)
        shares /= ntl.where(total > 0, total, 1)
    weights = shares * factor
    ids = chosen


@functools.lru_cache(maxsize=256)
def _routing_kernel(
    groups: int, members: int, topk: int, biased: bool, scoring: str, renormalize: bool, kept: int
) -> Kernel:
    tokens = max(256 // triton.next_power_of_2(groups * members), 1)

    def arrangement(logits: Tensor, bias: Tensor | None, factor: Tensor, *results: Tensor) -> tuple[object, ...]:
        rows = [result.tile((tokens, -1)) for result in results]
        return (
            logits.tile((tokens, -1, -1)),
            bias and bias.tile((-1, -1, -1)),
            factor,
            *rows,
            scoring,
            renormalize,
            kept,
        )

    tensors = (
        Tensor(shape=("tokens", groups, members)),
        Tensor(shape=(1, groups, members)) if biased else None,
        Tensor(0, dtype=float32),
        *(Tensor(shape=("tokens", topk)) for _ in range(2)),
    )
    return make(arrangement, _route, tensors, kernel_name="route", num_warps=1 if groups * members <= 512 else 4)


def _topk(
    logits: SymTensor,
    topk: Size,
    renormalize: bool,
    bias: SymTensor | None,
    scoring: str,
    groups: Size = 1,
    kept: Size = 1,
    factor: Scalar = 1.0,
) -> tuple[SymTensor, SymTensor]:
    checks.tensor("gating_output", logits, 2, checks.FLOATS)
    tokens, experts = logits.shape
    host.require(all(map(is_integer, (topk, groups, kept))), "the numbers of experts and of groups must be ints")
    if experts > _MOST_EXPERTS:
        raise RefusedError(f"there can be at most {_MOST_EXPERTS} experts, not {experts}")
    if not 1 <= kept <= groups or experts % groups:
        raise RefusedError(f"{experts} experts cannot be divided into {groups} groups of which {kept} are kept")
    groups, members = int(groups), int(experts // groups)
    if not 1 <= topk <= members * kept:
        raise RefusedError(f"topk must be from 1 to {members * kept}, the number of experts on offer, not {topk}")
    if bias is not None:
        checks.tensor("e_score_correction_bias", bias, 1, checks.FLOATS)
        checks.shape("e_score_correction_bias", bias, (experts,))
    biases = [] if bias is None else [bias.unflatten(0, (1, groups, members))]
    weights, ids = host.empty((tokens, topk), float32), host.empty((tokens, topk), int32)
    kernel = _routing_kernel(groups, members, int(topk), bias is not None, scoring, bool(renormalize), int(kept))
    kernel(logits.unflatten(1, (groups, members)), *biases, factor * 1.0, weights, ids)
    return weights, ids


@operator
def topk_softmax(
    gating_output: SymTensor, topk: int, renormalize: bool = False, e_score_correction_bias: SymTensor | None = None
) -> tuple[SymTensor, SymTensor]:
    """Each token's best experts by the softmax of (tokens, experts), best first: float32 weights and int32 ids.

    The bias sways the choice but not the weights. Ties go to the lower id, NaN comes last, and a token's ids differ.
    """
    return _topk(gating_output, topk, renormalize, e_score_correction_bias, "softmax")


@operator
def topk_sigmoid(
    gating_output: SymTensor, topk: int, renormalize: bool = False, e_score_correction_bias: SymTensor | None = None
) -> tuple[SymTensor, SymTensor]:
    """`topk_softmax`, with the sigmoid of each logit as its score."""
    return _topk(gating_output, topk, renormalize, e_score_correction_bias, "sigmoid")


@operator
def grouped_topk(
    gating_output: SymTensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int,
    topk_group: int,
    scoring_func: str = "softmax",
    routed_scaling_factor: float = 1.0,
    e_score_correction_bias: SymTensor | None = None,
) -> tuple[SymTensor, SymTensor]:
    """`topk_softmax` or `topk_sigmoid` among the `topk_group` best groups of neighbouring experts, with scaled weights.

    A group is as good as its best score, or with a bias as the sum of its best two.
    """
    host.require(scoring_func in ("softmax", "sigmoid"), "scoring_func must be 'softmax' or 'sigmoid'")
    host.require(is_number(routed_scaling_factor), "routed_scaling_factor must be a number")
    choice = num_expert_group, topk_group, routed_scaling_factor
    return _topk(gating_output, topk, renormalize, e_score_correction_bias, scoring_func, *choice)


def _count_rows(ids: Tile, counts: Tile) -> None:
    """Each program counts the rows of one expert."""
    found = ntl.zeros(ids.dtype.shape, ntl.int32)
    for i in range(ids.shape[0]):
        found += ((ids[i] == counts.offsets(0)) & ids[i].mask).to(ntl.int32)
    counts = ntl.sum(found)


def _fill(vector: Tile, start: Tile, end: Tile, step: Tile, value: Tile) -> None:
    """Stores `value` to every `step`th run of 256 elements from `start` to `end`."""
    for first in range(start, end, step * 256):
        places = first + ntl.arange(0, 256)
        vector.source[places].store(value, where=places < end)


def _place_rows(
    ids: Tile, counts: Tile, expert_map: Tile, block: Tile, rows: Tile, block_experts: Tile, used: Tile
) -> None:
    """Each program places the rows of one expert, and fills its share of what no expert uses."""
    expert, experts, absent = counts.offsets(0), counts.source.shape[0], ids.source.shape[0]
    others = ntl.arange(0, experts)
    blocks = ntl.cdiv(counts.source[others], block)
    first, total = ntl.sum(blocks, 0, where=others < expert), ntl.sum(blocks, 0)
    end, cursor = first + ntl.cdiv(counts, block), first * block
    for i in range(ids.shape[0]):
        own = (ids[i] == expert) & ids[i].mask
        rows.source[cursor + ntl.cumsum(own.to(ntl.int32), 0) - 1].store(ids[i].offsets(0), where=own)
        cursor += ntl.sum(own.to(ntl.int32), 0)
    _fill(rows, cursor, end * block, 1, absent)
    _fill(rows, total * block + expert * 256, rows.source.shape[0], experts, absent)
    _fill(block_experts, first, end, 1, expert if expert_map is None else expert_map.source[expert])
    _fill(block_experts, total + expert * 256, block_experts.source.shape[0], experts, -1)
    used.source[0].store(total * block, where=expert == 0)


@functools.lru_cache(maxsize=256)
def _alignment_kernels(experts: int, mapped: bool) -> tuple[Kernel, Kernel]:
    def arrangement(*tensors: Tensor) -> tuple[Tensor, ...]:
        return tensors[0].tile((_IDS_PER_STEP,)).tile((-1,)).expand((experts,)), *tensors[1:]

    shared = Tensor(1), Tensor(shape=(experts,))
    rest = Tensor(1) if mapped else None, Tensor(0), Tensor(1), Tensor(1), Tensor(1)
    return (
        make(arrangement, _count_rows, shared, kernel_name="count_rows", num_warps=8),
        make(arrangement, _place_rows, (*shared, *rest), kernel_name="place_rows", num_warps=8),
    )


@operator
def moe_align_block_size(
    topk_ids: SymTensor,
    block_size: int,
    num_experts: int,
    expert_map: SymTensor | None = None,
    pad_sorted_ids: bool = False,
) -> tuple[SymTensor, SymTensor, SymTensor]:
    """Sorts the positions of `topk_ids` by expert, stably, and pads each expert's to whole blocks with
    `topk_ids.numel()`. Ids out of range are dropped.

    Returns the positions, each block's expert through `expert_map` (-1 if it is unused), and the length in use.
    """
    checks.tensor("topk_ids", topk_ids, dtypes=(int32, int64))
    host.require(is_integer(block_size) and block_size >= 1, "block_size must be a positive int")
    host.require(
        is_integer(num_experts) and 1 <= num_experts <= _MOST_EXPERTS, f"num_experts must be from 1 to {_MOST_EXPERTS}"
    )
    if expert_map is not None:
        checks.tensor("expert_map", expert_map, 1, (int32, int64))
        checks.shape("expert_map", expert_map, (num_experts,))
    count = topk_ids.numel()
    length = count + host.min(count, num_experts) * (block_size - 1)
    host.require(length + block_size < 2**31 - 2**21, "the padded positions must fit in int32")
    blocks = triton.cdiv(length, block_size)
    rows, block_experts = (
        host.empty(blocks * block_size if pad_sorted_ids else length, int32),
        host.empty(blocks, int32),
    )
    ids, counts, used = topk_ids.reshape(count), host.empty(num_experts, int32), host.empty(1, int32)
    counter, placer = _alignment_kernels(int(num_experts), expert_map is not None)
    counter(ids, counts)
    placer(ids, counts, *([] if expert_map is None else [expert_map]), block_size, rows, block_experts, used)
    return rows, block_experts, used
