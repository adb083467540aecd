"""Rules that make tensors from numbers. `trace/torch_mode.py` has taken out `device` and its kin."""

from __future__ import annotations

from typing import Any

from ...trace import host
from ...trace.calls import rule
from ...trace.tensor import SymTensor


@rule("tensor")
def tensor(data: Any, *, dtype: Any) -> SymTensor:
    if not isinstance(data, list | tuple):
        return host.empty((), dtype).fill_(data)
    rows = [tensor(row, dtype=dtype) for row in data]
    out = host.empty((len(rows), *(rows[0].shape if rows else ())), dtype)
    for at, row in enumerate(rows):
        out[at] = row
    return out
