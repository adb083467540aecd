"""Reads: host code needs a tensor's values, as in `x.item()`.

A read ends a plan. The runtime runs that plan, waits for the device, and puts the values in new registers. It then
walks on to the next plan, so a value is symbolic like any size. A trace that meets a read whose values its oracle
lacks ends there, and the host code is traced again from its start once the call has them.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..errors import LimitError, RefusedError
from ..plan.dtypes import DataType, float64, int64
from ..plan.expr import ZERO, Input, leaf
from ..plan.tree import Guard, Operand, Read, Step
from .numbers import SymFloat, SymInt, expr_of, specialize
from .recorder import origin, untraceable

if TYPE_CHECKING:
    from .tensor import SymTensor
    from .tracer import Tracer

MOST_VALUES = 2**16  # of one read


class ReadPending(BaseException):
    """Ends a trace at a read. Host code must not catch it."""


@dataclass(frozen=True)
class Cut:
    """A read's place in a trace: how many launches, call steps and memories come before it."""

    launches: int = 0
    calls: int = 0
    memories: int = 0
    read: Read | None = None
    origin: str = ""


def _read(tracer: Tracer, tensor: SymTensor, count: int) -> list[Any]:
    dtype: DataType = tensor.element
    if dtype.name == "uint64":
        raise untraceable("a value of uint64 cannot be read", "Convert the tensor with .to(tw.int64).")
    tracer.before_read()
    wide = tensor.to(float64 if dtype.is_floating_point else int64, memory_format="torch.contiguous_format")
    wide = wide if count == 1 else wide.contiguous()
    # The next plan relies on this one's buffers, so it follows only a plan that has the same.
    form = zlib.crc32(repr([count, *((made.element, made.ndim) for made in tracer.tensors)]).encode())
    read = Read(Operand("pointer", expr_of(wide.offset), memory=wide.memory.index), count, form)
    cut = Cut(len(tracer.requests), len(tracer.nested), len(tracer.tensors), read, origin())
    labels = [f"{f'value {at}' if count > 1 else 'the value'} read at {cut.origin}" for at in range(count)]
    if not tracer.oracle.read(dtype, labels):
        tracer.pending = cut
        raise ReadPending
    tracer.cuts.append(cut)
    tracer.steps.append(Step(Guard("read", ZERO, f"a read of {tensor.memory.name}", cut.origin), form, count))
    first, tracer.registers = tracer.registers, tracer.registers + count
    kind = SymFloat if dtype.is_floating_point else SymInt
    values: list[Any] = [
        kind(leaf(Input(first + at, label, kind is SymFloat)), tracer) for at, label in enumerate(labels)
    ]
    return [value != 0 for value in values] if dtype.name == "bool" else values


def item(tracer: Tracer, tensor: SymTensor) -> Any:
    if tensor.numel() != 1:
        raise RefusedError(f"only a tensor of one element is a number or a truth, not one of shape {tensor.shape}")
    return _read(tracer, tensor, 1)[0]


def tolist(tracer: Tracer, tensor: SymTensor) -> Any:
    """A list has a fixed length, so this makes a plan for each shape."""

    def nested(values: Iterator[Any], shape: Sequence[int]) -> Any:
        return [nested(values, shape[1:]) for _ in range(shape[0])] if shape else next(values)

    shape = specialize(tensor.shape)
    if (count := math.prod(shape)) > MOST_VALUES:
        raise LimitError(f"{origin()}: tolist() reads at most {MOST_VALUES} values, and this tensor has {count}")
    return nested(iter(_read(tracer, tensor, count) if count else ()), shape)


class OnHost:
    """Stands for `x.cpu()`, which host code can only read."""

    def __init__(self, tensor: SymTensor) -> None:
        self.item, self.tolist, self.shape, self._tensor = tensor.item, tensor.tolist, tensor.shape, tensor

    def __getitem__(self, index: Any) -> OnHost:
        return OnHost(self._tensor[index])

    def __bool__(self) -> bool:
        return bool(self._tensor)

    def __int__(self) -> int:
        return int(self._tensor)

    def __float__(self) -> float:
        return float(self._tensor)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise untraceable("a plan has no tensors on the host", "Compute on the device, and use .item() or .tolist().")
