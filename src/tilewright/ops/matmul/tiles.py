"""Chooses the tile sizes of the portable kernels in `kernels.py`, from a product's sizes and the target's traits."""

from __future__ import annotations

from collections.abc import Mapping

from triton import cdiv

from ...trace import host
from ...trace.numbers import Size, guard
from ..core.tiles import TileConfig, fit_shared_memory, matmul_shared_memory
from .packing import is_aligned
from .product import Product

# For 16-bit operands. Each has its speed on a full device, in hundredths of the best one's. Those for asynchronous
# tensor cores were measured on an H100.
_ASYNC_TENSOR_CORES = {
    TileConfig(128, 256, 64, 8, 3): 100,
    TileConfig(128, 128, 64, 4, 5): 96,
    TileConfig(64, 128, 128, 4, 4): 62,
    TileConfig(64, 64, 128, 4, 6): 42,
}
_OTHER_TENSOR_CORES = {TileConfig(128, 128, 32, 4, 3): 100, TileConfig(64, 64, 64, 4, 3): 60}
# With so few rows, the time goes to reading the other operand.
_FEW_ROWS = TileConfig(16, 64, 128, 4, 4)
# On Hopper, for results that TMA cannot store. Three programs share a multiprocessor, which hides their slow stores.
_UNALIGNED_RESULTS = TileConfig(64, 128, 64, 4, 3)
# For float32 operands that keep all their bits.
_NO_TENSOR_CORES = {
    TileConfig(128, 128, 16, 8, 3): 100,
    TileConfig(64, 64, 32, 4, 3): 75,
    TileConfig(32, 32, 32, 4, 3): 40,
}
_FEW_ROWS_NO_TENSOR_CORES = TileConfig(16, 64, 32, 4, 3)


def has_async_tensor_cores() -> bool:
    """Returns whether the tensor cores read shared memory themselves. They then take no fewer than 64 rows."""
    traits = host.traits()
    return traits.wgmma or traits.tensor_memory_columns > 0


def _label(config: TileConfig) -> str:
    """Returns the name of the option, as tuning results store it."""
    return f"{config.block_m}x{config.block_n}x{config.block_k}"


def _programs(config: TileConfig, batch: Size, m: Size, n: Size) -> Size:
    count: Size = batch * cdiv(m, config.block_m) * cdiv(n, config.block_n)
    return count


def _fastest(speeds: Mapping[TileConfig, int], batch: Size, m: Size, n: Size) -> TileConfig:
    """Returns the config with the least estimated time. The last wave of programs takes as long as a full one."""
    waves = {config: cdiv(_programs(config, batch, m, n), host.traits().multiprocessors) for config in speeds}
    times = {config: waves[config] * (config.block_m * config.block_n // speed) for config, speed in speeds.items()}
    while True:
        config = next(iter(times))
        time = times.pop(config)
        if not times or guard(time <= host.min(*times.values()), f"{_label(config)} tiles are the quickest"):
            return config


def _split_k(config: TileConfig, batch: Size, m: Size, n: Size, k: Size) -> Size:
    """Returns into how many parts K is best split. The more programs there are, the less a second launch pays."""
    programs = _programs(config, batch, m, n)
    worthwhile = k // (config.block_k * host.max(programs // 2, 4))
    parts: Size = host.max(1, host.min(host.traits().multiprocessors // programs, worthwhile))
    return parts


def _candidates(product: Product) -> tuple[dict[TileConfig, int], TileConfig]:
    """Returns the configs to choose from, largest first and with their speeds, and the config for few rows."""
    precision = product.precision
    itemsize = 2 if precision == "widened" else product.left.itemsize
    if itemsize == 4 and precision != "tf32":
        return _NO_TENSOR_CORES, _FEW_ROWS_NO_TENSOR_CORES
    promoted = precision == "promoted"  # its second set of sums takes as many registers again

    def adapted(config: TileConfig) -> TileConfig:
        config = config._replace(
            block_k=config.block_k * 2 // itemsize,  # as many bytes as for 16-bit operands
            num_warps=8 if promoted and config.block_m == 128 else config.num_warps,
            num_stages=config.num_stages if host.traits().async_copy else 2,
        )
        return fit_shared_memory(config, lambda smaller: matmul_shared_memory(smaller, itemsize))

    speeds = (_ASYNC_TENSOR_CORES if has_async_tensor_cores() else _OTHER_TENSOR_CORES).items()
    usable = {adapted(config): speed for config, speed in speeds if not promoted or config.block_n <= 128}
    return usable, adapted(_FEW_ROWS)


def gpu_options(product: Product) -> list[str]:
    """Returns the options that `gpu_config` has for aligned results, with no guard on the sizes."""
    return [] if product.block_scales else list(map(_label, _candidates(product)[0]))


def gpu_config(product: Product) -> tuple[TileConfig, Size | None]:
    """Returns the tile sizes, and the number of parts that K is split into, or None if it is not split."""
    batch, m, n, k = product.sizes
    speeds, few_rows = _candidates(product)
    smallest = few_rows if m <= few_rows.block_m else list(speeds)[-1]
    split_k = _split_k(smallest, batch, m, n, k)
    if split_k > 1:
        return smallest, split_k
    if smallest is few_rows:
        return few_rows, None
    unaligned = host.traits().wgmma and product.left.itemsize == 2 and not is_aligned(product.out)
    best = _UNALIGNED_RESULTS if unaligned else _fastest(speeds, batch, m, n)
    offered = {_label(config): config for config in (best, *speeds)}
    config = offered[host.choose("tiles", offered)]
    if config.block_n == 256 and _programs(config, batch, m, n) <= host.traits().multiprocessors:
        # A single wave gains nothing by persisting, so the memory for a tile of results can hold another stage.
        return config._replace(num_stages=4), None
    return config, None


def transposed_config(config: TileConfig, batch: Size, n: Size) -> TileConfig:
    """Returns `config` for computing the product transposed, which suits a left operand with few rows.

    With fewer programs than multiprocessors, nothing else hides a program's load latency, so block_k is doubled.
    """
    alone = batch * cdiv(n, config.block_n) <= host.traits().multiprocessors
    block_k = config.block_k * (2 if alone else 1)
    return config._replace(block_m=config.block_n, block_n=config.block_m, block_k=block_k)


def block_scaled_config() -> TileConfig:
    """Returns tiles whose steps lie within one block of scales."""
    return TileConfig(64, 64, 64, 4, 3 if host.traits().async_copy else 2)


def cpu_config(m: Size, n: Size, k: Size) -> TileConfig:
    if (m > 448) & (n > 112) & (k >= 256):
        return TileConfig(128, 64, 128)
    return TileConfig(16 if m <= 48 else 64, 8 if n <= 8 else 16 if n <= 112 else 64, 64)


def matrix_vector_config(k: Size, gated: bool) -> TileConfig:
    if host.traits().is_cpu:
        return TileConfig(4, 1, 16)
    block_k = next((size for size in (128, 1024) if k <= size), 2048)
    if block_k == 2048 and (gated or k > block_k):  # small programs leave less of the device idle at the end
        return TileConfig(1 if gated else 2, 1, block_k)
    return TileConfig(min(8192 // block_k, 32), 1, block_k)
