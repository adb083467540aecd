"""The rule for `grouped_mm`, which the mixtures of experts of `transformers` call. It uses the kernels of `ops/moe`."""

from __future__ import annotations

from typing import Any

from ... import ops
from ...errors import RefusedError
from ...ops.core import checks
from ...ops.core.registry import operator
from ...ops.moe.gradients import expert_weight_gradient
from ...plan.dtypes import as_dtype, int32
from ...trace import host
from ...trace.calls import rule
from ...trace.numbers import Size
from ...trace.tensor import SymTensor


def _routes(offs: SymTensor, length: Size) -> tuple[tuple[SymTensor, ...], int]:
    """Returns `moe_align_block_size`'s results for groups that end at `offs`, and its block size."""
    groups = offs.shape[0]
    block_size = 16 if length <= 16 * groups else 64 if host.traits().is_cpu or length <= 128 * groups else 128
    ids = ops.searchsorted(offs, ops.arange(length, dtype=int32), out_int32=True, right=True)
    return ops.moe_align_block_size(ids, block_size, groups), block_size


def _by_rows(rows: SymTensor, matrices: SymTensor, offs: SymTensor) -> SymTensor:
    checks.shape("offs", offs, matrices.shape[:1])
    routes, block_size = _routes(offs, rows.shape[0])
    result: SymTensor = ops.grouped_matmul(rows, matrices.mT, *routes, 1, block_size)
    return result[:, 0]


@rule("_grouped_mm")
@operator
def grouped_mm(
    input: SymTensor,
    mat2: SymTensor,
    offs: SymTensor | None = None,
    bias: SymTensor | None = None,
    out_dtype: Any = None,
) -> SymTensor:
    """`offs` has the end of each group in a 2-D operand. Results past the last, which PyTorch leaves unset, are 0."""
    checks.tensor("input", input, (2, 3), checks.FLOATS)
    checks.tensor("mat2", mat2, (2, 3), (input.element,))
    if bias is not None or (out_dtype is not None and as_dtype(out_dtype) is not input.element):
        raise RefusedError("as in PyTorch, it takes no bias, and out_dtype must be the dtype of the operands")
    if input.shape[-1] != mat2.shape[-2]:
        raise RefusedError(f"the sizes to sum over differ ({input.shape} and {mat2.shape})")
    if input.ndim == mat2.ndim == 3:
        host.require(offs is None, "offs is only for a 2-D operand")
        return ops.bmm(input, mat2)
    checks.tensor("offs", offs, 1, (int32,))
    assert offs is not None
    if mat2.ndim == 3:
        return _by_rows(input, mat2, offs)
    if input.ndim == 3:
        return _by_rows(mat2.mT, input.mT, offs).mT.contiguous()
    routes, block_size = _routes(offs, mat2.shape[0])
    return expert_weight_gradient(input.mT, mat2, offs.shape[0], routes, 1, block_size)
