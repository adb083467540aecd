"""The kernels of every matrix product. They multiply `left` (..., M, K) by the transpose of `right` (..., N, K)."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from ... import language as ntl
from ...arrange.frontend.algebra import Symbol
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import Kernel, make
from ...plan.dtypes import float32
from ..core import scalars
from ..core.checks import Tile

STEPS = Symbol("STEPS")  # tiles of K in each part of a split product
_PARTS = 8  # partial sums that are loaded at once

ACTIVATIONS = {"relu": scalars.relu, "silu": scalars.silu, "gelu": scalars.gelu, "gelu_tanh": scalars.gelu_by_tanh}


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int = 4
    stages: int = 1


class Form(NamedTuple):
    """What a kernel must know of a product, apart from its tiles."""

    batch_rank: int
    integer: bool
    # For scale_a, scale_b, bias and residual: None, or the shape ("M" or 1, "N" or 1).
    operands: tuple[tuple[Any, Any] | None, ...] = (None,) * 4
    numbers: tuple[bool, bool] = (False, False)  # whether there is an alpha, and a beta
    activation: str | None = None


# ---- Arrangements


def _tensor(form: Form, *sizes: Any, parts: bool = False) -> Tensor:
    return Tensor(shape=(*["PARTS"] * parts, *(f"BATCH_{dim}" for dim in range(form.batch_rank)), *sizes))


def _epilogue_tensors(form: Form) -> list[Tensor | None]:
    operands = [_tensor(form, *shape) if shape else None for shape in form.operands]
    return [*operands, *(Tensor(0, dtype=float32) if present else None for present in form.numbers)]


def _blocks(tensor: Tensor, rows: int, columns: int) -> Any:
    outer = tuple(range(tensor.ndim - 2))
    blocks: Any = tensor.tile((*[1] * len(outer), rows, columns))
    blocks.dtype = blocks.dtype.squeeze(outer)
    return blocks


def _runs(tensor: Tensor, rows: int, depth: int, steps: Any, across: int, count: Any) -> Any:
    """Runs of `steps` tiles along K, on the grid (part, ..., tile of M, tile of N). They repeat `across` one axis."""
    outer = tuple(range(tensor.ndim - 1))
    runs = _blocks(tensor, rows, depth).tile((*[1] * len(outer), steps))
    runs.dtype = runs.dtype.squeeze(outer)
    sizes = [-1] * (tensor.ndim + 1)
    sizes[across] = count
    return runs.permute((len(outer), *outer)).unsqueeze(len(sizes) + across).expand(tuple(sizes))


def _results(tiles: Tiles, form: Form, out: Tensor, epilogue: tuple[Any, ...]) -> tuple[Any, ...]:
    blocks = _blocks(out, tiles.rows, tiles.columns)

    def beside(operand: Tensor, m: Any, n: Any) -> Any:
        own = _blocks(operand, 1 if m == 1 else tiles.rows, 1 if n == 1 else tiles.columns)
        repeats = (count if size == 1 else -1 for size, count in zip((m, n), blocks.shape[-2:], strict=True))
        return own.expand((*[-1] * form.batch_rank, *repeats))

    operands = (shape and beside(operand, *shape) for operand, shape in zip(epilogue, form.operands, strict=False))
    return blocks, form.activation, *operands, *epilogue[len(form.operands) :]


# ---- Applications


def _zeros(shape: Any, integer: bool) -> Tile:
    return ntl.zeros(shape, ntl.int32 if integer else ntl.float32)


def _finished(total: Tile, activation: str | None, *epilogue: Tile) -> Tile:
    scale_a, scale_b, bias, residual, alpha, beta = epilogue
    value = total.to(ntl.float32)
    for factor in (scale_a, scale_b, alpha):
        if factor is not None:
            value = value * factor
    if bias is not None:
        value = value + (bias if beta is None else beta * bias.to(ntl.float32))
    if activation is not None:
        value = ACTIVATIONS[activation](value)
    return value if residual is None else value + residual


@functools.cache
def tiled(form: Form, tiles: Tiles, schedule: str, precision: str, split: bool) -> Kernel:
    """With `split`, `out` has a partial sum for each run of STEPS tiles of K, in a dimension before the others."""
    # Hopper sums 8-bit floats with few bits, so each tile's sum is moved to float32.
    imprecise = tiles.depth if precision == "promoted" else None
    inputs = "tf32" if precision == "tf32" else "ieee"

    def arrangement(left: Tensor, right: Tensor, out: Tensor, *epilogue: Any) -> tuple[Any, ...]:
        results, steps = _results(tiles, form, out, epilogue), STEPS if split else -1
        rows = _runs(left, tiles.rows, tiles.depth, steps, -1, results[0].shape[-1])
        columns = _runs(right, tiles.columns, tiles.depth, steps, -2, results[0].shape[-2])
        columns.dtype.dtype = columns.dtype.dtype.permute((1, 0))
        return rows, columns, *results

    def application(left: Tile, right: Tile, out: Tile, *epilogue: Tile) -> None:
        total = _zeros(out.shape, form.integer)
        for k in range(left.shape[0]):
            total = ntl.dot(left[k], right[k], total, inputs, max_num_imprecise_acc=imprecise, out_dtype=total.dtype)
        out.store(total if split else _finished(total, *epilogue))

    operands = _tensor(form, "M", "K"), _tensor(form, "N", "K"), _tensor(form, "M", "N", parts=split)
    return make(
        arrangement,
        application,
        (*operands, *_epilogue_tensors(form)),
        kernel_name="partial_products" if split else "product",
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        schedule=schedule,
    )


@functools.cache
def summed(form: Form) -> Kernel:
    """Adds partial sums in a fixed order, so that a split product gives the same bits on every run."""
    tiles = Tiles(1, 512, _PARTS)

    def arrangement(parts: Tensor, out: Tensor, *epilogue: Any) -> tuple[Any, ...]:
        ones = [1] * (form.batch_rank + 1)
        stacks: Any = parts.tile((_PARTS, *ones, tiles.columns))
        stacks.dtype = stacks.dtype.squeeze(tuple(range(1, len(ones) + 1)))
        stacks = stacks.tile((-1, *ones, 1))
        stacks.dtype = stacks.dtype.squeeze(tuple(range(1, len(ones) + 2)))
        return stacks, *_results(tiles, form, out, epilogue)

    def application(parts: Tile, out: Tile, *epilogue: Tile) -> None:
        total = _zeros(out.shape, form.integer)
        for k in range(parts.shape[0]):
            total += ntl.sum(parts[k], 0, keep_dims=True)
        out.store(_finished(total, *epilogue))

    tensors = _tensor(form, "M", "N", parts=True), _tensor(form, "M", "N"), *_epilogue_tensors(form)
    return make(arrangement, application, tensors, kernel_name="sum_of_parts", num_warps=4, schedule="pointers")


@functools.cache
def by_vectors(form: Form, tiles: Tiles, gated: bool, normed: bool) -> Kernel:
    """Streams `left` past each row of `right`, with no tensor cores.

    With `gated`, the result is multiplied by the same product of `up`. With `normed`, each row of `right` is RMS-normed
    and multiplied by `gain`: its norm is found on the way, and divides the sums at the end.
    """
    wide = ntl.int32 if form.integer else ntl.float32
    # A GPU's thread holds 8 neighbours. Adding those at once leaves its registers to the loads.
    lanes = tiles.depth // 8 if tiles.depth >= 128 else tiles.depth

    def folded(terms: Tile) -> Tile:
        return terms if lanes == tiles.depth else ntl.sum(ntl.reshape(terms, (terms.shape[0], lanes, 8)), 2)

    def arrangement(left: Any, right: Any, up: Any, gain: Any, eps: Any, out: Any, *epilogue: Any) -> tuple[Any, ...]:
        results = _results(tiles, form, out, epilogue)
        m, n = results[0].shape[-2:]
        left, up = (t if t is None else _runs(t, tiles.rows, tiles.depth, -1, -1, n) for t in (left, up))
        right, gain = (t if t is None else _runs(t, 1, tiles.depth, -1, -2, m) for t in (right, gain))
        return left, right, up, gain, eps, *results

    def application(left: Tile, right: Tile, up: Tile, gain: Tile, eps: Tile, out: Tile, *epilogue: Tile) -> None:
        sums, up_sums = _zeros((tiles.rows, lanes), form.integer), _zeros((tiles.rows, lanes), form.integer)
        squares = _zeros((1, lanes), form.integer)
        for k in range(left.shape[0]):
            vector = right[k].to(wide)
            if normed:
                squares += folded(vector * vector)
                vector = vector * gain[k]
            sums += folded(left[k].to(wide) * vector)
            if gated:
                up_sums += folded(up[k].to(wide) * vector)
        scale = ntl.rsqrt(ntl.sum(squares) / right.source.shape[-1] + eps) if normed else 1
        value = _finished(ntl.sum(sums, 1, keep_dims=True) * scale, *epilogue)
        out.store(value * (ntl.sum(up_sums, 1, keep_dims=True) * scale) if gated else value)

    matrices = _tensor(form, "M", "K"), _tensor(form, "N", "K"), _tensor(form, "M", "K") if gated else None
    norm = (_tensor(form, "N", "K"), Tensor(0, dtype=float32)) if normed else (None, None)
    return make(
        arrangement,
        application,
        (*matrices, *norm, _tensor(form, "M", "N"), *_epilogue_tensors(form)),
        kernel_name="matrix_vector",
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        schedule="pointers",
    )


@functools.cache
def packing(rank: int, rows: int, columns: int) -> Kernel:
    def arrangement(source: Tensor, to: Tensor) -> tuple[Any, ...]:
        return _blocks(source, rows, columns), _blocks(to, rows, columns)

    def application(source: Tile, to: Tile) -> None:
        to.store(source)

    return make(arrangement, application, (Tensor(rank), Tensor(rank)), kernel_name="pack", num_warps=4)
