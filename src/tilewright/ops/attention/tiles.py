"""Chooses the tile sizes of the portable attention kernels, from the shapes and the target's traits.

In a `TileConfig`, block_m counts queries (or heads, in decoding), block_n counts keys, and block_k is the padded head.
"""

from __future__ import annotations

from dataclasses import dataclass

import triton

from ...trace import host
from ...trace.numbers import Size, specialize
from ..core.tiles import MIN_DOT_SIZE, TileConfig, fit_shared_memory, pipeline_buffers

_LARGE_SHARED_MEMORY = 200 * 1024


@dataclass(frozen=True)
class _Option:
    """A config under the label by which tuning files know it."""

    config: TileConfig | None  # None for the Hopper kernel, which has tiles of its own

    def __str__(self) -> str:
        if self.config is None:
            return "wgmma"
        block_m, block_n, _, warps, stages = self.config
        return f"Tiling(rows={block_m}, keys={block_n}, warps={warps}, stages={stages})"


def padded_head(size: int) -> int:
    """Returns the width of a tile that holds a head."""
    return max(int(triton.next_power_of_2(size)), MIN_DOT_SIZE)


def _fitted(config: TileConfig, itemsize: int, mask_itemsize: int = 0) -> TileConfig:
    """Returns `config`, made smaller if its queries and its buffers of keys, values and masks need that."""
    if not host.traits().tensor_core_dtypes:
        itemsize = 4  # operands are widened before they are stored

    def bytes_needed(tiles: TileConfig) -> int:
        step = tiles.block_n * (2 * tiles.block_k * itemsize + tiles.block_m * mask_itemsize)
        return tiles.block_m * tiles.block_k * itemsize + pipeline_buffers(tiles) * step

    return fit_shared_memory(config, bytes_needed, ("block_n", "block_m"))


def _prefill_candidates(
    width: int, itemsize: int, length: Size, total_queries: Size, masked: bool, few_registers: bool
) -> list[TileConfig]:
    traits = host.traits()
    if itemsize == 4:
        return [TileConfig(32, 32 if width <= 128 else 16, width, 4, 2)]
    if traits.shared_memory < _LARGE_SHARED_MEMORY:
        return [TileConfig(64, 64 if width <= 64 else 32, width, 4, 2 if traits.async_copy else 1)]
    if width > 128:
        return [TileConfig(64, 32, width, 4, 2) if masked else TileConfig(128, 64, width, 8, 2)]
    small = TileConfig(64, 64, width, 4, 2 if masked else 3)
    if masked or (length <= 64) | (total_queries < 512 * traits.multiprocessors):
        return [small]
    # With 4 warps, two programs share a multiprocessor, and one's softmax overlaps the other's products.
    if width == 128:
        return [*[TileConfig(128, 64, width, 4, 2)] * few_registers, small, TileConfig(128, 128, width, 8, 3)]
    return [TileConfig(128, 64, width, 4, 3), TileConfig(64, 128, width, 4, 3), small]


def prefill_config(
    head_size: int,
    itemsize: int,
    length: Size,
    total_queries: Size,
    *,
    mask_itemsize: int = 0,
    few_registers: bool = False,
    after_wgmma: bool = False,
) -> TileConfig | None:
    """Returns the tiles for sequences of `length` queries, with `total_queries` in all heads of all sequences.

    A kernel needs `few_registers` if it holds no addresses, window or soft cap. The tuner may pick another candidate.
    With `after_wgmma` the default is None, for the Hopper kernel, but a stored winner may name portable tiles.
    """
    width = padded_head(head_size)
    if host.traits().is_cpu:
        configs = [TileConfig(16 if length <= 16 else 64, 64, width, 4, 2)]
    else:
        candidates = _prefill_candidates(width, itemsize, length, total_queries, mask_itemsize > 0, few_registers)
        configs = [_fitted(config, itemsize, mask_itemsize) for config in candidates]
    return host.choose("tiling", map(_Option, dict.fromkeys([*[None] * after_wgmma, *configs]))).config


def backward_configs(head_size: int, itemsize: int, mask_itemsize: int) -> tuple[TileConfig, TileConfig]:
    """Returns the tiles of the kernel for the queries' gradients, and of that for the keys' and the values'."""
    traits, width = host.traits(), padded_head(head_size)
    if traits.is_cpu:
        return (TileConfig(64, 64, width, 4, 2),) * 2
    # A program holds the rows whose gradients it sums, and streams those of the other side past them.
    if itemsize == 4:
        held, streamed, warps = [32 if width <= 128 else 16] * 2, 16, 4
    elif traits.shared_memory < _LARGE_SHARED_MEMORY:
        held, streamed, warps = [64 if width <= 128 else 32] * 2, 32, 4
    elif width <= 128:
        held, streamed, warps = ([64, 64], 64, 4) if width <= 64 else ([128, 128], 64, 8)
    else:
        held, streamed, warps = [128, 64], 32, 8
    itemsize = itemsize if traits.tensor_core_dtypes else 4

    def bytes_needed(tiles: TileConfig) -> int:
        """Here block_m is the side that is held. Weights and their gradients may pass through shared memory too."""
        row, scores = 2 * width * itemsize, tiles.block_m * tiles.block_n
        step = tiles.block_n * row + scores * mask_itemsize
        return tiles.block_m * row + (pipeline_buffers(tiles) + (not traits.wgmma)) * step + 2 * scores * itemsize

    wanted = (TileConfig(rows, streamed, width, warps, 2 if traits.async_copy else 1) for rows in held)
    of_queries, of_keys = (fit_shared_memory(config, bytes_needed, ("block_n", "block_m")) for config in wanted)
    return of_queries, of_keys._replace(block_m=of_keys.block_n, block_n=of_keys.block_m)


def with_block_table(config: TileConfig) -> TileConfig:
    """Returns `config` for keys in pages. Triton shares the stages between the table and the loads that need it."""
    return config._replace(num_stages=2 * config.num_stages - 1)


def resident_decoders() -> int:
    """Returns how many programs of the decoding kernel a multiprocessor runs at once."""
    return 3 if host.traits().shared_memory >= _LARGE_SHARED_MEMORY else 4


def decode_config(
    head_size: int, itemsize: int, cache_itemsize: int, rows: Size, programs: Size, keys: Size
) -> TileConfig:
    """Returns the tiles for decoding, where `rows` queries share each head, and a program has at most `keys` keys."""
    traits, width = host.traits(), padded_head(head_size)
    if traits.is_cpu:
        return TileConfig(specialize(triton.next_power_of_2(host.min(rows, 16))), 32, width, 4, 2)
    if itemsize == 4 or not traits.async_copy:
        config = TileConfig(16, 32 if width <= 128 else 16, width, 4, 2)
    elif traits.shared_memory < _LARGE_SHARED_MEMORY:
        config = TileConfig(16, min(2**13 // width, 128), width, 4, 2)
    elif (programs <= traits.multiprocessors) & (keys <= min(2**13 // width, 128)):
        config = TileConfig(16, min(2**13 // width, 128), width, 4, 1)
    elif (programs <= traits.multiprocessors) & (keys <= 256):
        # So few steps gain nothing from a pipeline, which takes more code and shared memory.
        config = TileConfig(16, min(2**14 // width, 256), width, 8, 1)
    elif programs <= traits.multiprocessors:
        # Each program has a multiprocessor to itself and waits for memory, so it asks for much at once.
        config = TileConfig(16, min(2**14 // width, 256), width, 8, 3)
    elif rows > 16:
        config = TileConfig(64, min(2**13 // width, 64), width, 4, 3)
    elif cache_itemsize == 1:
        config = TileConfig(16, min(2**14 // width, 256), width, 4, 3)
    elif (programs > 3 * traits.multiprocessors) & (programs <= 4 * traits.multiprocessors):
        # With half the buffers a fourth program fits each multiprocessor, and none is left for a second wave.
        config = TileConfig(16, min(2**13 // width, 128), width, 4, 3)
    else:
        return with_block_table(TileConfig(16, min(2**13 // width, 128), width, 4, 3))
    return _fitted(config, itemsize)
