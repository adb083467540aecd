"""Picks an implementation for a `Product`, and launches its kernels. Read `multiply` first."""

from __future__ import annotations

import math
from dataclasses import replace

from triton import cdiv

from ...errors import RefusedError
from ...plan.binary import Target
from ...plan.dtypes import float32, int32
from ...trace import host
from ...trace.numbers import Scalar, Size, guard
from ...trace.recorder import current
from ...trace.tensor import SymTensor
from ..core.registry import Serves, anywhere, on_gpus, pick_implementation, with_tma
from ..core.tiles import TileConfig
from . import kernels, tiles
from .packing import pack_for_tma
from .product import Product, Signature

NARROW = 64  # columns. A single product of 16 bits with no more is quicker in the portable kernels.
_MOST_CACHED_BYTES = 24 * 2**20  # of a matrix that the next call may find in the L2 cache: half of an H100's


def with_wgmma(target: Target) -> bool:
    return target.traits.wgmma


IMPLEMENTATIONS: dict[str, Serves] = {
    "matrix_vector": anywhere,
    "split_k": on_gpus,
    "tma": with_tma,
    "pointers": anywhere,
    "wgmma": with_wgmma,
}


def pick(default: str) -> str:
    """Returns `default`, unless the operator is configured with another implementation."""
    return pick_implementation(IMPLEMENTATIONS, default, *IMPLEMENTATIONS)


def may_use_wgmma() -> bool:
    """Returns whether the target has it, unless `configured` names tiles alone: those are the portable kernels'."""
    return host.traits().wgmma and (current().is_configured("implementation") or not current().is_configured("tiles"))


def suits_matrix_vector(matrix: SymTensor, vectors: Size) -> bool:
    """Returns whether the matrix is best multiplied by so many vectors one at a time."""
    most = 4 if host.traits().is_cpu else 1
    return guard((vectors <= most) & (matrix.stride(-1) == 1), "a row-major matrix multiplies few vectors")


def launch_matrix_vector(
    product: Product, up: SymTensor | None = None, norm: tuple[SymTensor, Scalar] | None = None
) -> None:
    """Multiplies `product.left` by each row of `product.right`.

    `up` is a second matrix like `product.left`, whose product multiplies the result. `norm` is the gain and the epsilon
    of an RMS norm that each row goes through first.
    """
    gated, config = up is not None, tiles.matrix_vector_config(product.left.shape[-1], up is not None)
    size = math.prod(product.left.shape[-2:]) * product.left.itemsize * (2 if gated else 1)
    streamed = not host.traits().is_cpu and guard(size > _MOST_CACHED_BYTES, "the matrix is too large to stay cached")
    kernel = kernels.matrix_vector(product.signature(), config, gated, norm is not None, streamed)
    gating = () if up is None else (up,)
    norming = () if norm is None else (norm[0].expand(product.right.shape), norm[1] * 1.0)
    kernel(product.left, product.right, *gating, *norming, product.out, *product.epilogue_arguments())


def _launch_tiled(product: Product, config: TileConfig, schedule: str, along_k: bool = False) -> None:
    kernel = kernels.tiled_product(product.signature(), config, schedule, product.precision, False, along_k)
    kernel(product.left, product.right, *product.block_scales or (), product.out, *product.epilogue_arguments())


def _launch_split_k(product: Product, config: TileConfig, schedule: str, split_k: Size) -> None:
    signature = product.signature()
    total_steps = cdiv(product.left.shape[-1], config.block_k)
    steps = cdiv(total_steps, split_k)
    parts = host.empty((cdiv(total_steps, steps), *product.out.shape), int32 if signature.integer else float32)
    no_epilogue = Signature(signature.batch_rank, signature.integer)
    kernel = kernels.tiled_product(no_epilogue, config, schedule, product.precision, True)
    kernel(product.left, product.right, parts, STEPS=steps)
    kernels.sum_of_parts(signature)(parts, product.out, *product.epilogue_arguments())


def _launch_block_scaled(product: Product) -> None:
    host.require(pick("pointers") == "pointers", "only the implementations wgmma and pointers take scales for blocks")
    _launch_tiled(product, tiles.block_scaled_config(), "pointers")


def _launch_on_cpu(product: Product) -> None:
    # Tiles are quick to load only along memory. The kernel transposes those of `right` if they run along K.
    along_k = guard(product.right.stride(-1) == 1, "the right matrix is contiguous along K")
    _launch_tiled(product, tiles.cpu_config(*product.sizes[1:]), "pointers", along_k)


def _launch_with_tma(product: Product, config: TileConfig) -> None:
    batch, _, n, _ = product.sizes
    if config.block_m < 64 and tiles.has_async_tensor_cores():
        return _launch_tiled(product.transposed(), tiles.transposed_config(config, batch, n), "descriptors")
    # A persistent program keeps its pipeline's shared memory through the epilogue, which leaves room for one 16-bit
    # tile. Small tiles do better with several programs on each multiprocessor.
    has_room = config.block_m >= 128 and config.num_stages * config.block_n < 1024
    persists = has_room and product.out.itemsize == 2 and ("M", "N") not in product.signature().operands
    _launch_tiled(product, config, "persistent" if persists else "descriptors")


def _prefers_wgmma(product: Product) -> bool:
    if current().is_configured("implementation"):
        return pick("pointers") == "wgmma"
    if not may_use_wgmma() or product.left.itemsize > 2:
        return False
    # Small or narrow matrices leave most of each tile empty, with only one tile at a time on each multiprocessor.
    batch, m, n, k = product.sizes
    wide = (n > NARROW) | (product.left.itemsize == 1)
    return guard(((batch == 1) & wide) | ((batch > 1) & (host.min(m, n, k) >= 32)), "the matrices fill wgmma's tiles")


def _launch_on_gpu(product: Product) -> None:
    if _prefers_wgmma(product):
        from . import hopper  # other implementations have no need of Gluon

        product = pack_for_tma(product) if product.left.itemsize <= 2 else product
        if (job := hopper.accept(product)) and hopper.multiply(job, tiles.gpu_options(product)):
            return
        if current().is_configured("implementation"):
            raise RefusedError(f"the implementation wgmma {hopper.REQUIREMENTS}")
    if product.block_scales:
        return _launch_block_scaled(product)
    config, split_k = tiles.gpu_config(product)
    tma = host.traits().tma and (product.left.itemsize < 4 or product.precision == "tf32")
    implementation = pick("split_k" if split_k is not None else "tma" if tma else "pointers")
    if implementation == "split_k":
        product, schedule = (pack_for_tma(product), "descriptors") if tma else (product, "pointers")
        _launch_split_k(product, config, schedule, 2 if split_k is None else split_k)
    elif implementation == "tma":
        _launch_with_tma(pack_for_tma(product), config)
    elif implementation == "pointers":
        _launch_tiled(product, config, "pointers")
    else:
        launch_matrix_vector(product)


def multiply(product: Product) -> None:
    """Launches the kernels that compute `product.out`."""
    batch, m, n, k = product.sizes
    if batch * m * n == 0:
        return
    if k == 0:
        return launch_matrix_vector(replace(product, block_scales=None))
    if product.block_scales:
        return _launch_block_scaled(product) if host.traits().is_cpu else _launch_on_gpu(product)
    few_rows = suits_matrix_vector(product.right, m)
    if (few_rows or suits_matrix_vector(product.left, n)) and pick("matrix_vector") == "matrix_vector":
        launch_matrix_vector(product.transposed() if few_rows else product)
    elif not host.traits().is_cpu:
        _launch_on_gpu(product)
    elif pick("pointers") == "pointers":
        _launch_on_cpu(product)
    else:
        launch_matrix_vector(product)
