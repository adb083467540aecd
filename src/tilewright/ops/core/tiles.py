"""The tile sizes of a kernel that loops over `tl.dot`, and how to shrink them until they fit the target."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...trace import host

MIN_DOT_SIZE = 16  # `tl.dot` takes no shorter side


class TileConfig(NamedTuple):
    """A program computes block_m by block_n results, and takes block_k terms of their sums at each step."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int = 4
    num_stages: int = 1


def pipeline_buffers(config: TileConfig) -> int:
    """Returns how many copies of a step's operands Triton keeps in shared memory on the target.

    Tensor cores that read shared memory themselves hold one more buffer than those that are fed from registers.
    """
    traits = host.traits()
    reads_shared_memory = traits.wgmma or traits.tensor_memory_columns > 0
    return config.num_stages if reads_shared_memory else max(config.num_stages - 1, 1)


def matmul_shared_memory(config: TileConfig, itemsize: int) -> int:
    """Returns the bytes of shared memory in which a product's loop holds its two operands."""
    return pipeline_buffers(config) * (config.block_m + config.block_n) * config.block_k * itemsize


def _smaller_configs(config: TileConfig, sides: Sequence[str]) -> Iterator[TileConfig]:
    """Yields `config` and then ever smaller ones. The second stage goes last, since no load is hidden without it."""
    yield config
    while config.num_stages > 2:
        yield (config := config._replace(num_stages=config.num_stages - 1))
    while (side := max(sides, key=config._asdict().__getitem__, default="")) and getattr(config, side) > MIN_DOT_SIZE:
        yield (config := config._replace(**{side: getattr(config, side) // 2}))
    yield config._replace(num_stages=1)


def fit_shared_memory(
    config: TileConfig,
    bytes_needed: Callable[[TileConfig], int],
    sides: Sequence[str] = ("block_k", "block_n", "block_m"),
) -> TileConfig:
    """Returns `config` if `bytes_needed(config)` fits the target's shared memory, or else the nearest config that does.

    It drops stages down to two, and then halves the longest of `sides`, the first of equals. If nothing fits, it
    returns the smallest config, for which the compiler reports what is lacking.
    """
    configs = list(_smaller_configs(config, sides))
    return next((found for found in configs if bytes_needed(found) <= host.traits().shared_memory), configs[-1])
