"""What convolutions, pools and norms share: windows over the spatial dimensions, and the place of the channels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...errors import RefusedError
from ...plan.dtypes import DataType
from ...trace import host
from ...trace.numbers import Size, guard, is_integer
from ...trace.tensor import SymTensor
from . import checks

Sizes = int | Sequence[int]  # one for all spatial dimensions, or one for each


class Window(NamedTuple):
    """A sliding window along one dimension, with the padding before and after."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int

    def count(self, length: Size, ceil_mode: bool = False) -> Any:
        """Returns how many windows fit. With `ceil_mode` the last may overhang, if it starts before the far border."""
        room = length + self.before + self.after - self.dilation * (self.size - 1) - 1
        count = (room + (self.stride - 1) * ceil_mode) // self.stride + 1
        if ceil_mode:
            count = count - ((count - 1) * self.stride >= length + self.before)
        if count < 1:
            raise RefusedError(f"a window of {self.size} does not fit a length of {length} with its padding")
        return count


def per_dimension(name: str, given: Sizes, rank: int, least: int = 1) -> tuple[int, ...]:
    values = tuple(given) if isinstance(given, tuple | list) else (given,)
    if len(values) not in (1, rank) or not all(is_integer(value) and value >= least for value in values):
        raise RefusedError(f"{name} must be an int of at least {least}, or {rank} of them, not {given!r}")
    return tuple(map(int, values)) * (rank // len(values))


def batched(input: SymTensor, rank: int) -> Any:
    checks.tensor("input", input, (rank + 1, rank + 2), checks.FLOATS)
    return input if input.ndim == rank + 2 else input.unsqueeze(0)


def has_channels_last(x: SymTensor) -> bool:
    return x.ndim > 2 and guard((x.stride(1) == 1) & (x.shape[1] > 1), "the channels are contiguous")


def channels_to_end(x: SymTensor) -> Any:
    return x.permute(0, *range(2, x.ndim), 1)


def allocate(shape: Sequence[Size], dtype: DataType, channels_last: bool) -> SymTensor:
    if not channels_last:
        return host.empty(tuple(shape), dtype)
    return host.empty((shape[0], *shape[2:], shape[1]), dtype).permute(0, -1, *range(1, len(shape) - 1))


def result_for(
    input: SymTensor, out: SymTensor | None, shape: Sequence[Size], channels_last: bool, inputs: Sequence[object] = ()
) -> SymTensor:
    """Returns the caller's `out` or a new tensor. `shape` has a batch, which the result has only if the input does."""
    lacks = len(shape) - input.ndim
    if out is not None:
        return checks.output(out, shape[lacks:], input.element, (input, *inputs))
    return allocate(shape, input.element, channels_last)[(0,) * lacks]
