"""Embeddings of tokens and of positions."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import triton

from ... import language as ntl
from ...arrange.frontend.algebra import Symbol
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import Kernel, make
from ...errors import RefusedError
from ...plan.dtypes import int32, int64
from ...trace import host
from ...trace.numbers import Size, is_integer
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import FLOATS, Tile
from ..core.dimensions import block_size_for
from ..core.registry import operator

_INDICES = (int64, int32)
_GROUPS = Symbol("groups")
_ELEMENTS = 2048  # of a tile; with fewer, Hopper cannot start programs as fast as it can copy
_PAIRS = 1024


@functools.lru_cache(maxsize=256)
def _lookup(rank: int, columns: int) -> Kernel:
    def arrangement(out: Tensor, indices: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        tiles = out.flatten(end_dim=-1).tile((_ELEMENTS // columns, columns))
        return (
            tiles,
            indices.flatten().unsqueeze(1).tile((_ELEMENTS // columns, 1)).expand((-1, tiles.shape[1])),
            weight,
        )

    def application(out: Tile, indices: Tile, weight: Tile) -> None:
        out.store(weight.source[indices, out.offsets(-1)[None, :]])

    sizes = [f"tokens_{dim}" for dim in range(rank)]
    tensors = Tensor(shape=(*sizes, "width")), Tensor(shape=sizes), Tensor(shape=(None, "width"))
    return make(arrangement, application, tensors, kernel_name="embedding", num_warps=4, schedule="pointers")


@operator
def embedding(
    input: SymTensor, weight: SymTensor, padding_idx: int | None = None, *, out: SymTensor | None = None
) -> SymTensor:
    """The rows of `weight` at the indices `input`. An index that is negative or too large gives a row of zeros.
    As in PyTorch, `padding_idx` does not change the result.
    """
    checks.tensor("input", input, dtypes=_INDICES)
    checks.tensor("weight", weight, 2)
    out = checks.output(out, (*input.shape, weight.shape[1]), weight.element, (input, weight))
    to, indices = (out, input) if input.ndim else (out[None], input[None])
    _lookup(indices.ndim, block_size_for(weight.shape[1], _ELEMENTS, 16))(to, indices, weight)
    return out


def _load_pairs(heads: Tile, is_neox: bool) -> Any:
    if is_neox:
        return heads[0].load(), heads[1].load()
    return ntl.split(ntl.reshape(heads, (heads.shape[0], heads.shape[1] // 2, 2)))


def _rotation(is_neox: bool, backwards: bool, positions: Tile, cache: Tile, *tensors: Tile) -> None:
    # All loads come before the first store, so that they wait for memory together.
    position = positions.load()
    pairs = [_load_pairs(heads, is_neox) for heads in tensors]
    cos, sin = cache[position, 0].to(ntl.float32), cache[position, 1].to(ntl.float32)
    for at, (x, y) in enumerate(pairs):
        first, second = (x * cos + y * sin, y * cos - x * sin) if backwards else (x * cos - y * sin, y * cos + x * sin)
        if is_neox:
            tensors[at][0], tensors[at][1] = first, second
        else:
            tensors[at].store(ntl.reshape(ntl.join(first, second), tensors[at].shape))


@functools.lru_cache(maxsize=256)
def _rotary(rank: int, is_neox: bool, backwards: bool, pairs: int, counts: tuple[int, ...]) -> Kernel:
    """A program takes one token, and `counts` heads of each tensor. Neox heads are given as (2, half)."""

    def arrangement(positions: Tensor, cache: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        arranged = []
        for tensor, count in zip(tensors, counts, strict=True):
            if is_neox:
                tiles = tensor.flatten(end_dim=rank).tile((1, count, 1, pairs)).tile((1, 1, 2, 1)).squeeze((2, 3))
                tiles.dtype = tiles.dtype.squeeze((0, 1, 3))
                tiles.dtype.dtype = tiles.dtype.dtype.squeeze((0, 2))
            else:
                tiles = tensor.flatten(end_dim=rank).tile((1, count, 2 * pairs)).squeeze(2)
                tiles.dtype = tiles.dtype.squeeze(0)
            tiles.shape = tiles.shape[0], _GROUPS
            arranged.append(tiles)
        angles = cache.tile((1, 1, pairs)).tile((-1, -1, 1)).squeeze((0, 1, 2))
        angles.dtype = angles.dtype.squeeze(2)
        angles.dtype.dtype = angles.dtype.dtype.squeeze(0)
        return positions.flatten().unsqueeze(1).expand((-1, _GROUPS)), angles, *arranged

    sizes = [f"tokens_{dim}" for dim in range(rank)]
    head = (2, "half") if is_neox else ("width",)
    tensors = [Tensor(shape=sizes), Tensor(shape=(None, 2, "half"))]
    tensors += [Tensor(shape=(*sizes, None, *head)) for _ in counts]
    application = functools.partial(_rotation, is_neox, backwards)
    return make(arrangement, application, tensors, kernel_name="rotary_embedding", num_warps=4, schedule="pointers")


def _heads(name: str, tensor: SymTensor, positions: SymTensor, head_size: Size) -> Any:
    checks.tensor(name, tensor, (positions.ndim + 1, positions.ndim + 2), FLOATS)
    if tensor.ndim == positions.ndim + 1:
        if tensor.shape[-1] % head_size:
            raise RefusedError(f"{name} has {tensor.shape[-1]} columns, which heads of {head_size} do not divide")
        tensor = tensor.unflatten(-1, (tensor.shape[-1] // head_size, head_size))
    checks.shape(name, tensor, (*positions.shape, tensor.shape[-2], head_size))
    return tensor


def rotate(
    positions: SymTensor,
    named: Mapping[str, SymTensor],
    head_size: Size,
    cos_sin_cache: SymTensor,
    is_neox: bool,
    backwards: bool,
) -> None:
    """Turns the query, the key or both in place. `backwards` negates the angles."""
    checks.tensor("positions", positions, range(1, 13), _INDICES)
    checks.tensor("cos_sin_cache", cos_sin_cache, 2, FLOATS)
    half, odd = divmod(cos_sin_cache.shape[1], 2)
    if not is_integer(head_size) or odd or not (half > 0) & (half <= _PAIRS) & (2 * half <= head_size):
        raise RefusedError(
            f"cos_sin_cache has {cos_sin_cache.shape[1]} columns. That must be an even number from 2 to "
            f"{2 * _PAIRS}, and no more than head_size, which is {head_size}."
        )
    tensors = []
    for name, tensor in named.items():
        rotated = _heads(name, tensor, positions, head_size).narrow(-1, 0, 2 * half)
        checks.writable(name, tensor, (positions, cos_sin_cache, named.get("query") if name == "key" else None))
        tensors.append(rotated.unflatten(-1, (2, half)) if is_neox else rotated)
    pairs, heads = int(triton.next_power_of_2(half)), [tensor.shape[positions.ndim] for tensor in tensors]
    most = _PAIRS // pairs
    groups = triton.cdiv(host.max(*heads, 1), most)
    shares = tuple(block_size_for(triton.cdiv(count, host.max(groups, 1)), most) for count in heads)
    kernel = _rotary(positions.ndim, bool(is_neox), backwards, pairs, shares)
    kernel(positions, cos_sin_cache.unflatten(1, (2, half)), *tensors, groups=groups)


@operator
def rotary_embedding(
    positions: SymTensor,
    query: SymTensor,
    key: SymTensor | None,
    head_size: int,
    cos_sin_cache: SymTensor,
    is_neox: bool = True,
) -> tuple[Any, Any]:
    """Rotates `query` and `key` (or None), of shape (*positions.shape, heads, head_size) or with the heads joined, in
    place, and returns them. A row of the cache has n cosines and then n sines, which turn the pairs (i, i + n) if
    `is_neox` and (2i, 2i + 1) otherwise; n is at most 1,024. A position outside the cache makes the pairs 0.
    """
    named = {"query": query} if key is None else {"query": query, "key": key}
    rotate(positions, named, head_size, cos_sin_cache, is_neox, backwards=False)
    return query, key
