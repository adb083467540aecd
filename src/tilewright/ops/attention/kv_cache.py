"""The operators that write keys and values into a paged cache of (pages, page size, key heads, head size)."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import make
from ...errors import RefusedError
from ...plan.dtypes import DTYPES, float32, int32, int64
from ...trace import host
from ...trace.numbers import Size, is_number, specialize
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import Operand, Tile
from ..core.registry import operator

INDEX_DTYPES = (int32, int64)
_FLOAT8 = (DTYPES["float8_e4m3fn"], DTYPES["float8_e5m2"])
_TILE_ELEMENTS = 1024


class Scales(NamedTuple):
    """What the elements of float8 caches are multiplied by, to give keys and values. Other caches have None."""

    key: Operand | None = None
    value: Operand | None = None

    def arguments(self) -> list[Operand]:
        """Returns what a launch passes."""
        return [scale for scale in self if scale is not None]

    def parameters(self) -> list[Tensor | None]:
        """Returns how `make` declares them."""
        return [None if scale is None else Tensor(0, dtype=float32) for scale in self]


def checked_scales(
    like: SymTensor, key_cache: SymTensor, value_cache: SymTensor, k_scale: Operand | None, v_scale: Operand | None
) -> Scales:
    """Checks that both caches have the dtype of `like` or one of float8, and returns their scales."""
    checks.tensor("key_cache", key_cache, 4, (like.element, *_FLOAT8))
    checks.tensor("value_cache", value_cache, 4, (key_cache.element,))
    if key_cache.element not in _FLOAT8:
        host.require(k_scale is None and v_scale is None, "k_scale and v_scale are only for float8 caches")
        return Scales()

    def checked(name: str, scale: Operand | None) -> Operand:
        if scale is None:
            return 1.0
        if not isinstance(scale, SymTensor) and is_number(scale):
            return scale * 1.0
        checks.tensor(name, scale, [0], [float32])
        return scale

    return Scales(checked("k_scale", k_scale), checked("v_scale", v_scale))


def page_size(cache: SymTensor) -> int:
    """Returns how many tokens a page of the cache holds, as a constant."""
    host.require(cache.shape[1] > 0, "a page must hold at least one token")
    size: int = specialize(cache.shape[1])
    return size


def _check_caches(
    key_cache: SymTensor, value_cache: SymTensor, slot_mapping: SymTensor, tokens: Size, *inputs: Operand
) -> None:
    """Checks that the caches can take `tokens` rows, and overlap no input."""
    checks.shape("value_cache", value_cache, (*key_cache.shape[:3], value_cache.shape[3]))
    checks.tensor("slot_mapping", slot_mapping, 1, INDEX_DTYPES)
    checks.shape("slot_mapping", slot_mapping, (tokens,))
    checks.writable("key_cache", key_cache, (value_cache, slot_mapping, *inputs))
    checks.writable("value_cache", value_cache, (slot_mapping, *inputs))


def _declare_cache(cache: SymTensor) -> Tensor:
    return Tensor(shape=(None, page_size(cache), None, specialize(cache.shape[3])))


def _heads_in_a_tile(size: int) -> int:
    """Returns the power of two of heads that about fill a tile."""
    return 1 << (max(_TILE_ELEMENTS // max(size, 1), 1).bit_length() - 1)


def _by_heads(tensor: Tensor, heads: int) -> Tensor:
    """Tiles (tokens, heads, head size) so that a program takes some whole heads of one token."""
    tiles = tensor.tile((1, heads, -1)).squeeze(2)
    tiles.dtype = tiles.dtype.squeeze(0)
    return tiles


def _write(cache: Tile, slot: Tile, heads: Tile, columns: Tile, values: Tile, where: Tile = None) -> None:
    """Stores values in a slot. A negative slot is out of range like one past the end, and nothing is written."""
    size = cache.source.shape[1]
    cache.source[slot // size, slot % size, heads, columns].store(values, where=where)


def _cache_arrangement(key: Tensor, value: Tensor, *others: Tensor | None) -> tuple[Tensor | None, ...]:
    heads = _heads_in_a_tile(max(key.size(2), value.size(2)))
    return _by_heads(key, heads), _by_heads(value, heads), *others


def _cache_application(
    key: Tile, value: Tile, key_cache: Tile, value_cache: Tile, slots: Tile, key_scale: Tile, value_scale: Tile
) -> None:
    def scaled(rows: Tile, scale: Tile) -> Tile:
        if scale is None:
            return rows
        largest = 448.0 if key_cache.source.dtype == ntl.float8e4nv else 57344.0
        return ntl.clamp(ntl.div_rn(rows.to(ntl.float32), scale), -largest, largest, ntl.PropagateNan.ALL)

    slot, keys, values = slots.source[key[0, 0].offsets(0)], scaled(key, key_scale), scaled(value, value_scale)
    _write(key_cache, slot, key.offsets(1)[:, None], key.offsets(2)[None, :], keys)
    _write(value_cache, slot, value.offsets(1)[:, None], value.offsets(2)[None, :], values)


@operator
def reshape_and_cache(
    key: SymTensor,
    value: SymTensor,
    key_cache: SymTensor,
    value_cache: SymTensor,
    slot_mapping: SymTensor,
    *,
    k_scale: Operand | None = None,
    v_scale: Operand | None = None,
) -> None:
    """Copies (tokens, key heads, head size) into caches of (pages, page size, key heads, head size).

    Slot s is row `s % page size` of page `s // page size`. A token whose slot is negative or past the end is skipped.
    Float8 caches get key / `k_scale` and value / `v_scale`, cut to the dtype's finite range.
    """
    checks.tensor("key", key, 3, checks.FLOATS)
    checks.tensor("value", value, 3, (key.element,))
    scales = checked_scales(key, key_cache, value_cache, k_scale, v_scale)
    _check_caches(key_cache, value_cache, slot_mapping, key.shape[0], key, value, *scales.arguments())
    checks.shape("key", key, (key.shape[0], *key_cache.shape[2:]))
    checks.shape("value", value, (key.shape[0], *value_cache.shape[2:]))
    host.require(host.min(key.shape[2], value.shape[2]) > 0, "a head must have at least one element")
    sources = [Tensor(shape=("tokens", "heads", specialize(tensor.shape[2]))) for tensor in (key, value)]
    declared = *sources, _declare_cache(key_cache), _declare_cache(value_cache), Tensor(1), *scales.parameters()
    kernel = make(_cache_arrangement, _cache_application, declared, kernel_name="reshape_and_cache", num_warps=4)
    kernel(key, value, key_cache, value_cache, slot_mapping, *scales.arguments())


def _rotary_arrangement(qkv: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    return _by_heads(qkv, _heads_in_a_tile(qkv.size(2))), *others


def _rotary_application(
    is_neox: bool, qkv: Tile, out: Tile, key_cache: Tile, value_cache: Tile, slots: Tile, positions: Tile, table: Tile
) -> None:
    token, heads = qkv[0, 0].offsets(0), qkv.offsets(1)[:, None]
    key_heads = heads - out.source.shape[1]
    value_heads = key_heads - key_cache.source.shape[2]
    slot, position = slots.source[token], positions.source[token]
    size, rotary_dim = qkv.source.shape[2], table.source.shape[1]

    def read(columns: Tile, kept: Tile) -> Tile:
        return qkv.source[token, heads, columns].load(where=kept)

    def write(columns: Tile, kept: Tile, rotated: Tile, plain: Tile) -> None:
        """Writes each head to the query or to one of the caches. For the other two, its index is out of range."""
        out.source[token, heads, columns].store(rotated, where=kept)
        _write(key_cache, slot, key_heads, columns, rotated, kept)
        _write(value_cache, slot, value_heads, columns, plain, kept)

    pairs = ntl.arange(0, rotary_dim // 2)[None, :]
    paired = pairs < rotary_dim // 2
    cos = table.source[position, pairs].to(ntl.float32)
    sin = table.source[position, rotary_dim // 2 + pairs].to(ntl.float32)
    if is_neox:
        x, y = read(pairs, paired), read(rotary_dim // 2 + pairs, paired)
        write(pairs, paired, x * cos - y * sin, x)
        write(rotary_dim // 2 + pairs, paired, y * cos + x * sin, y)
    else:
        both = ntl.arange(0, rotary_dim)[None, :]
        plain = read(both, both < rotary_dim)
        x, y = ntl.split(ntl.reshape(plain, (qkv.shape[0], rotary_dim // 2, 2)))
        write(both, both < rotary_dim, ntl.interleave(x * cos - y * sin, y * cos + x * sin), plain)
    if rotary_dim < size:
        rest = rotary_dim + ntl.arange(0, size - rotary_dim)[None, :]
        kept = read(rest, None)
        write(rest, None, kept, kept)


@operator
def rotary_embedding_and_cache(
    positions: SymTensor,
    qkv: SymTensor,
    cos_sin_cache: SymTensor,
    key_cache: SymTensor,
    value_cache: SymTensor,
    slot_mapping: SymTensor,
    is_neox: bool = True,
    *,
    out: SymTensor | None = None,
) -> SymTensor:
    """Does `rotary_embedding` and `reshape_and_cache` in one launch, and returns the rotated query.

    `qkv` is a fused projection of (tokens, (heads + 2 * key heads) * head size), which stays as it is. The result is
    (tokens, heads, head size). A position out of range has a cosine and a sine of 0.
    """
    checks.tensor("qkv", qkv, 2, checks.FLOATS)
    checks.tensor("cos_sin_cache", cos_sin_cache, 2, checks.FLOATS)
    checks.tensor("positions", positions, 1, INDEX_DTYPES)
    tokens, columns = qkv.shape
    checks.shape("positions", positions, (tokens,))
    checks.tensor("key_cache", key_cache, 4, (qkv.element,))
    checks.tensor("value_cache", value_cache, 4, (qkv.element,))
    inputs = qkv, cos_sin_cache, positions
    _check_caches(key_cache, value_cache, slot_mapping, tokens, *inputs)
    checks.shape("value_cache", value_cache, key_cache.shape)
    key_heads, size, rotary_dim = key_cache.shape[2], specialize(key_cache.shape[3]), specialize(cos_sin_cache.shape[1])
    if rotary_dim % 2 or not 0 < rotary_dim <= size:
        raise RefusedError(f"cos_sin_cache must have an even number of columns from 2 to {size}, but has {rotary_dim}")
    heads = columns // size - 2 * key_heads
    if (columns % size != 0) | (heads < 1):
        raise RefusedError(f"qkv has {columns} columns, which is not (heads + 2 * {key_heads}) * {size}")
    out = checks.output(out, (tokens, heads, size), qkv.element, (*inputs, key_cache, value_cache, slot_mapping))
    by_heads = [Tensor(shape=("tokens", None, size)) for _ in (qkv, out)]
    kernel = make(
        _rotary_arrangement,
        functools.partial(_rotary_application, bool(is_neox)),
        (
            *by_heads,
            _declare_cache(key_cache),
            _declare_cache(value_cache),
            Tensor(1),
            Tensor(1),
            Tensor(shape=(None, rotary_dim)),
        ),
        kernel_name="rotary_embedding_and_cache",
        num_warps=2,
    )
    kernel(
        qkv.unflatten(1, (columns // size, size)), out, key_cache, value_cache, slot_mapping, positions, cos_sin_cache
    )
    return out
