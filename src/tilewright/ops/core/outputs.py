"""The outputs of operators that reduce or order along dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...errors import RefusedError
from ...plan.dtypes import int64
from ...trace.tensor import SymTensor
from . import checks


def reduced_shape(input: SymTensor, dims: Sequence[int], keepdim: bool) -> tuple[Any, ...]:
    return tuple(1 if at in dims else size for at, size in enumerate(input.shape) if keepdim or at not in dims)


def with_dims(out: SymTensor, dims: Sequence[int], keepdim: bool) -> SymTensor:
    """A result as it would be with `keepdim`."""
    for dim in () if keepdim else dims:
        out = out.unsqueeze(dim)
    return out


def paired_outputs(out: Any, shape: Sequence[Any], input: SymTensor) -> tuple[Any, Any]:
    """Values of the input's dtype, and their indices."""
    if out is not None and (not isinstance(out, tuple | list) or len(out) != 2):
        raise RefusedError("out must be a pair of tensors, for the values and the indices")
    values = checks.output(out and out[0], shape, input.element, [input])
    return values, checks.output(out and out[1], shape, int64, [input, values])
