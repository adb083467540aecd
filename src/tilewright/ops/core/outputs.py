"""The outputs of operators that reduce or order along dimensions."""

from __future__ import annotations

from collections.abc import Sequence

from ...errors import RefusedError
from ...plan.dtypes import int64
from ...trace.layouts import Shape
from ...trace.numbers import Size
from ...trace.tensor import SymTensor
from . import checks

Pair = tuple[SymTensor, SymTensor]  # values, and their indices


def reduced_shape(input: SymTensor, dims: Sequence[int], keepdim: bool) -> Shape:
    return tuple(1 if at in dims else size for at, size in enumerate(input.shape) if keepdim or at not in dims)


def with_dims(out: SymTensor, dims: Sequence[int], keepdim: bool) -> SymTensor:
    """Views a result as it would be with `keepdim`."""
    for dim in () if keepdim else dims:
        out = out.unsqueeze(dim)
    return out


def paired_outputs(out: Pair | None, shape: Sequence[Size], input: SymTensor) -> Pair:
    """Returns the caller's `out`, checked, or new tensors: for values of the input's dtype, and their indices."""
    if out is not None and (not isinstance(out, tuple | list) or len(out) != 2):
        raise RefusedError("out must be a pair of tensors, for the values and the indices")
    values = checks.output(out[0] if out else None, shape, input.element, [input])
    return values, checks.output(out[1] if out else None, shape, int64, [input, values])
