"""The gradient of an embedding table, without atomics.

Sorting the tokens makes a run of each. The sorted order is cut into chunks, so that programs can share a long run. One
launch sums the run with which each chunk starts. A second adds those sums to the run's rows that come before them.
"""

from __future__ import annotations

import functools

import triton

from ... import language as ntl
from ... import ops
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import Kernel, make
from ...errors import RefusedError
from ...plan.dtypes import DataType, float64, int32, int64
from ...trace import host
from ...trace.numbers import is_integer
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import Tile
from ..core.dimensions import block_size_for
from ..core.promotion import compute_dtype
from ..core.registry import operator
from ..pointwise.engine import copy_into

_ELEMENTS = 2048  # of a tile
_ROWS_IN_FLIGHT = 4  # a step of a loop loads this many, which then wait for memory together


def _add_rows(total: Tile, matrix: Tile, order: Tile, starts: Tile, ends: Tile, columns: Tile) -> Tile:
    """Returns `total` plus the rows `order[start:end]` of a matrix, for each start and end. `order` may be None."""
    result = total
    for step in range(0, ntl.max(ends - starts), _ROWS_IN_FLIGHT):
        places = [starts + step + at for at in range(_ROWS_IN_FLIGHT)]
        rows = places if order is None else [order.source[at].load(where=at < ends) for at in places]
        loaded = [matrix.source[row, columns].load(where=at < ends) for row, at in zip(rows, places, strict=True)]
        for values in tuple(loaded):
            result += values.to(total.dtype)
    return result


def _sum_chunks(real: DataType, sums: Tile, grad: Tile, order: Tile, ends: Tile, chunk: Tile) -> None:
    starts = sums.offsets(0)[:, None].to(ntl.int64) * chunk
    stops = ntl.minimum(ends.source[starts], starts + chunk)
    sums = _add_rows(ntl.zeros(sums.shape, real), grad, order, starts, stops, sums.offsets(1)[None, :])


def _sum_runs(
    real: DataType, grad: Tile, sums: Tile, order: Tile, ends: Tile, chunk: Tile, tokens: Tile, out: Tile
) -> None:
    """The program that has the first position of a run sums it. Only the positions of `grad`'s tile are used."""
    starts, columns = grad.offsets(0)[:, None].to(ntl.int64), grad.offsets(1)[None, :]
    is_first = (starts == 0) | (ends.source[starts - 1] == starts)
    stops, first_chunk = ntl.where(is_first, ends.source[starts], 0), ntl.cdiv(starts, chunk)
    total = _add_rows(
        ntl.zeros(grad.shape, real), grad, order, starts, ntl.minimum(stops, first_chunk * chunk), columns
    )
    total = _add_rows(total, sums, None, first_chunk, ntl.cdiv(stops, chunk), columns)
    out.source[tokens.source[starts], columns].store(total, where=stops > 0)


@functools.lru_cache(maxsize=64)
def _kernels(real: DataType, columns: int) -> list[Kernel]:
    def arrangement(walked: Tensor, *shared: Tensor) -> tuple[Tensor, ...]:
        return walked.tile((_ELEMENTS // columns, columns)), *shared

    def kernel(name: str, application: checks.Application, *more: Tensor) -> Kernel:
        tensors = Tensor(2), Tensor(2), Tensor(1), Tensor(1), Tensor(0, dtype=int64), *more
        bound = functools.partial(application, real)
        return make(arrangement, bound, tensors, kernel_name=name, num_warps=4, num_stages=1, schedule="pointers")

    return [kernel("sum_chunks", _sum_chunks), kernel("embedding_backward", _sum_runs, Tensor(1), Tensor(2))]


@operator
def embedding_backward(
    grad_output: SymTensor,
    input: SymTensor,
    num_weights: int,
    padding_idx: int | None = None,
    *,
    out: SymTensor | None = None,
) -> SymTensor:
    """The gradient of `embedding`'s weight of `num_weights` rows, summed in float32 or wider and in a fixed order.

    The row `padding_idx` is 0; a negative one counts from the end. Indices that are out of range are skipped.
    """
    checks.tensor("input", input, dtypes=(int64, int32))
    checks.tensor("grad_output", grad_output, input.ndim + 1, (*checks.FLOATS, float64))
    checks.shape("grad_output", grad_output, (*input.shape, grad_output.shape[-1]))
    if not is_integer(num_weights) or num_weights < 0:
        raise RefusedError(f"num_weights must be an int that is not negative, not {num_weights}")
    if padding_idx is not None and not (is_integer(padding_idx) and -num_weights <= padding_idx < num_weights):
        raise RefusedError(f"padding_idx must be one of the {num_weights} rows, not {padding_idx}")
    count, width, real = input.numel(), grad_output.shape[-1], compute_dtype(grad_output.element)
    out = copy_into(checks.output(out, (num_weights, width), grad_output.element, (grad_output, input)), 0)
    if count == 0 or out.numel() == 0:
        return out
    rows, (tokens, order) = grad_output.reshape(count, width), ops.sort(input.reshape(count))
    ends = ops.searchsorted(tokens, tokens, right=True)
    chunk = 1 << host.max((count.bit_length() - 1) // 2, 4)  # near the root, so that neither launch has a long loop
    sums = host.empty((triton.cdiv(count, chunk), width), real)
    sum_chunks, sum_runs = _kernels(real, block_size_for(width, _ELEMENTS, 16))
    sum_chunks(sums, rows, order, ends, chunk)
    sum_runs(rows, sums, order, ends, chunk, tokens, out)
    if padding_idx is not None:
        copy_into(out[padding_idx], 0)
    return out
