"""One matrix product with an epilogue, and the ways of carrying it out."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from triton import cdiv

from ...plan.dtypes import float32, int8, int32, int64
from ...trace import host
from ...trace.layouts import all_of
from ...trace.numbers import guard
from ..core.dimensions import on_cpu
from ..core.registry import anywhere, on_gpus, pick_implementation, with_tma
from . import kernels
from . import tiles as product_tiles
from .kernels import Form, Tiles

WAYS = {"matrix_vector": anywhere, "split_k": on_gpus, "tma": with_tma, "pointers": anywhere}
_OPERANDS = "scale_a", "scale_b", "bias", "residual"
_WORTH_PACKING = 2**27  # multiplications


@dataclass(frozen=True)
class Product:
    """out = activation(alpha * scale_a * scale_b * (left @ right.mT) + beta * bias) + residual

    `left` is (..., M, K) and `right` is (..., N, K), with the batch of `out`. The other tensors broadcast to `out`.
    """

    left: Any
    right: Any
    out: Any
    scale_a: Any = None
    scale_b: Any = None
    bias: Any = None
    residual: Any = None
    alpha: Any = None
    beta: Any = None
    activation: str | None = None
    precision: str = "full"  # or "tf32", or for 8-bit floats "promoted"

    @property
    def sizes(self) -> tuple[Any, Any, Any, Any]:
        """The batch, M, N and K."""
        *batch, m, k = self.left.shape
        return math.prod(batch), m, self.right.shape[-2], k

    def _operands(self) -> list[Any]:
        given = (getattr(self, name) for name in _OPERANDS)
        return [t if t is None else t[(None,) * (self.out.ndim - t.ndim)] for t in given]

    def transposed(self) -> Product:
        operands = {name: t.mT for name, t in zip(_OPERANDS, self._operands(), strict=True) if t is not None}
        return replace(self, left=self.right, right=self.left, out=self.out.mT, **operands)

    def epilogue(self) -> tuple[Form, list[Any]]:
        """With the arguments that follow `out` in a kernel of that form."""
        operands, numbers, batch = self._operands(), (self.alpha, self.beta), self.out.shape[:-2]
        shapes = tuple(
            t if t is None else (1 if t.shape[-2] == 1 else "M", 1 if t.shape[-1] == 1 else "N") for t in operands
        )
        present = self.alpha is not None, self.beta is not None
        arguments = [t.expand(*batch, *t.shape[-2:]) for t in operands if t is not None]
        arguments += [number * 1.0 for number in numbers if number is not None]
        return Form(len(batch), self.left.element is int8, shapes, present, self.activation), arguments


def few_vectors(matrix: Any, count: Any) -> bool:
    """Whether the matrix is best streamed past so many vectors, one at a time."""
    most = 4 if on_cpu() else 1
    return guard((count <= most) & (matrix.stride(-1) == 1), "a row-major matrix multiplies few vectors")


def by_vectors(p: Product, up: Any = None, norm: tuple[Any, ...] = (), tiles: Tiles | None = None) -> None:
    """`up` is like `p.left`, and `norm` is a gain for each element of K, and an epsilon."""
    form, epilogue = p.epilogue()
    gated = up is not None
    tiles = tiles or product_tiles.for_vectors(p.left.shape[-1])
    norm = norm and (norm[0].expand(p.right.shape), norm[1] * 1.0)
    kernels.by_vectors(form, tiles, gated, bool(norm))(p.left, p.right, *[up] * gated, *norm, p.out, *epilogue)


def by_tiles(p: Product, tiles: Tiles, schedule: str) -> None:
    form, epilogue = p.epilogue()
    kernels.tiled(form, tiles, schedule, p.precision, False)(p.left, p.right, p.out, *epilogue)


def by_parts(p: Product, tiles: Tiles, schedule: str, parts: Any) -> None:
    form, epilogue = p.epilogue()
    count = cdiv(p.left.shape[-1], tiles.depth)
    steps = cdiv(count, parts)
    sums = host.empty((cdiv(count, steps), *p.out.shape), int32 if form.integer else float32)
    kernel = kernels.tiled(Form(form.batch_rank, form.integer), tiles, schedule, p.precision, True)
    kernel(p.left, p.right, sums, STEPS=steps)
    kernels.summed(form)(sums, p.out, *epilogue)


def _is_aligned(matrix: Any, pitch: int = 16) -> Any:
    """Whether TMA can read each matrix of the batch, and its lines are a multiple of `pitch` bytes apart."""
    *outer, row, column = ((step > 0) & (step * matrix.itemsize % pitch == 0) for step in matrix.stride())
    lines = (row & (matrix.stride(-1) == 1)) | (column & (matrix.stride(-2) == 1))
    return lines & (matrix.data_ptr() % 16 == 0) & all_of(outer)


def _packed(matrix: Any) -> Any:
    """A row-major copy whose rows start at multiples of 64 elements."""
    *outer, columns = matrix.shape
    packed = host.empty((*outer, cdiv(columns, 64) * 64), matrix.element)[..., :columns]
    if matrix.stride(-1) != 1:
        kernels.packing(matrix.ndim, 32, 32)(matrix, packed)
    elif _is_aligned(matrix) & (columns * matrix.itemsize % 8 == 0):  # Triton would move one element at a time
        kernels.packing(matrix.ndim, 4, 256)(matrix.view(int64), packed.view(int64))
    else:
        kernels.packing(matrix.ndim, 4, 512)(matrix, packed)
    return packed


def _for_tma(matrix: Any, worth_a_copy: Any, reads: Any) -> Any:
    """TMA is slow on lines that straddle sectors of the cache, so a matrix that it reads often is copied even then."""
    distinct = all_of(step != 0 for step in matrix.stride())  # or else a copy would be larger than the original
    aligned = _is_aligned(matrix, 32) | (_is_aligned(matrix) & (reads < 2048))
    if guard(aligned, f"TMA can read {matrix.memory.name}") or not worth_a_copy & distinct:
        return matrix
    return _packed(matrix.mT).mT if matrix.stride(-2) == 1 else _packed(matrix)


def _on_cpu(p: Product) -> None:
    """Tiles of `right` are quick to load only if they run along N. Failing that, the smaller operand is transposed."""
    _, m, n, _ = p.sizes
    if p.right.stride(-2) != 1:
        p = p.transposed() if m < n else p
        if p.right.stride(-2) != 1 and all_of(step != 0 for step in p.right.stride()):
            p = replace(p, right=_packed(p.right.mT).mT)
    by_tiles(p, product_tiles.for_cpu(p.right.shape[-2]), "pointers")


def _with_descriptors(p: Product, tiles: Tiles, parts: Any = None) -> None:
    batch, m, n, k = p.sizes
    large = (batch * m * n * k >= _WORTH_PACKING) & (host.min(m, n) >= 64)
    p = replace(p, left=_for_tma(p.left, large, n), right=_for_tma(p.right, large, m))
    if parts is not None:
        return by_parts(p, tiles, "descriptors", parts)
    if tiles.rows < 64 and product_tiles.has_large_tiles():  # Hopper's own products have at least 64 rows
        return by_tiles(p.transposed(), product_tiles.across(tiles, batch, n), "descriptors")
    # A persistent program keeps its pipeline's shared memory through the epilogue, which leaves room for one 16-bit
    # tile. Small tiles do better with several programs on each multiprocessor.
    room = tiles.rows >= 128 and tiles.stages * tiles.columns < 1024
    persists = room and p.out.itemsize == 2 and ("M", "N") not in p.epilogue()[0].operands
    by_tiles(p, tiles, "persistent" if persists else "descriptors")


def multiply(p: Product) -> None:
    batch, m, n, k = p.sizes
    if batch * m * n == 0:
        return
    if k == 0:
        return by_vectors(p)
    streamed = p.transposed() if few_vectors(p.right, m) else p if few_vectors(p.left, n) else None
    if streamed and pick_implementation(WAYS, "matrix_vector", *WAYS) == "matrix_vector":
        return by_vectors(streamed)
    if on_cpu():
        return _on_cpu(p) if pick_implementation(WAYS, "pointers", *WAYS) == "pointers" else by_vectors(p)

    tiles, parts = product_tiles.for_gpu(batch, m, n, k, p.left.itemsize, p.precision)
    tma = with_tma(host.target()) and (p.left.itemsize < 4 or p.precision == "tf32")
    way = pick_implementation(WAYS, "split_k" if parts is not None else "tma" if tma else "pointers", *WAYS)
    if way == "split_k":
        parts = 2 if parts is None else parts
        _with_descriptors(p, tiles, parts) if tma else by_parts(p, tiles, "pointers", parts)
    elif way == "tma":
        _with_descriptors(p, tiles)
    elif way == "pointers":
        by_tiles(p, tiles, "pointers")
    else:
        by_vectors(p)
