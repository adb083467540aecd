"""Operators whose elements follow from their positions: ranges, borders, triangles and repeats."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from ... import language as ntl
from ...errors import RefusedError
from ...plan.dtypes import DataType, as_dtype, float32, float64, int64
from ...trace import host
from ...trace.layouts import all_of
from ...trace.numbers import Scalar, Size, is_integer
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import Tile
from ..core.promotion import boolean, check_fits, convert
from ..core.registry import operator
from ..pointwise.engine import as_bits, copy_into
from .engine import generate


def _stepped(route: tuple[DataType, ...], position: Tile, start: Tile, step: Tile) -> Tile:
    return convert(start + position[0].to(route[0]) * step, *route)


@operator
def arange(
    start: Scalar, end: Scalar | None = None, step: Scalar = 1, *, dtype: object = None, out: SymTensor | None = None
) -> SymTensor:
    """The numbers from `start` up to `end`, or with one argument from 0 up to it: int64 if all are ints, and else
    float32. Outside host code, `out` says which device and which kind of array."""
    start, end = (0, start) if end is None else (start, end)
    exact = all(is_integer(checks.number("start, end and step", value)) for value in (start, end, step))
    if out is not None:
        checks.tensor("out", out)
    result = as_dtype(dtype) if dtype is not None else out.element if out is not None else int64 if exact else float32
    if result is boolean or not (exact or result.is_floating_point):
        raise RefusedError(f"a range of {result} cannot be made from {start}, {end} and {step}")
    if not ((step > 0) & (start <= end)) | ((step < 0) & (start >= end)):
        raise RefusedError(f"steps of {step} do not lead from {start} to {end}")
    count: Any = -((start - end) // step) if exact else math.ceil((end - start) / step)
    function = functools.partial(_stepped, (int64 if exact else float64, result))
    numbers = (start, step) if exact else (start * 1.0, step * 1.0)
    return generate("arange", function, checks.output(out, (count,), result), *numbers)


def _in_triangle(lower: bool, position: Tile, input: Tile, diagonal: Tile) -> Tile:
    above = position[-1] - position[-2]
    return input.source[position].load(where=above <= diagonal if lower else above >= diagonal)


def _triangle(name: str, input: SymTensor, diagonal: Size, out: SymTensor | None) -> SymTensor:
    checks.tensor("input", input, range(2, 17))
    host.require(is_integer(diagonal), "diagonal must be an int")
    out = checks.output(out, input.shape, input.element, in_place=[input])
    generate(name, functools.partial(_in_triangle, name == "tril"), as_bits(out), as_bits(input), diagonal)
    return out


@operator
def tril(input: SymTensor, diagonal: int = 0, *, out: SymTensor | None = None) -> SymTensor:
    """Each matrix with zeros above a diagonal. Those above the main one are positive. `out` may be `input`."""
    return _triangle("tril", input, diagonal, out)


@operator
def triu(input: SymTensor, diagonal: int = 0, *, out: SymTensor | None = None) -> SymTensor:
    """Each matrix with zeros below a diagonal. Those above the main one are positive. `out` may be `input`."""
    return _triangle("triu", input, diagonal, out)


# By mode: the index that is read in place of `at`, which may lie outside `range(size)`.
_BORDERS = {
    "constant": lambda at, size: at,
    "replicate": lambda at, size: ntl.minimum(ntl.maximum(at, 0), size - 1),
    "reflect": lambda at, size: size - 1 - ntl.abs(size - 1 - ntl.abs(at)),
    "circular": lambda at, size: ntl.where(at < 0, at + size, ntl.where(at < size, at, at - size)),
}


def _padded(border: Tile, route: tuple[DataType, ...], position: Tile, input: Tile, value: Tile, *before: Tile) -> Tile:
    kept = len(position) - len(before)
    moved = [border(position[kept + at] - width, input.source.shape[kept + at]) for at, width in enumerate(before)]
    place = (*position[:kept], *moved)
    return ntl.where(input.source[place].mask, input.source[place], convert(value, *route))


@operator
def pad(
    input: SymTensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: Scalar | None = None,
    *,
    out: SymTensor | None = None,
) -> SymTensor:
    """Adds a border. `pad` has the widths before and after the last dimension, then those of the one before it, and so
    on; a negative one cuts. `mode` is "constant", with `value` or 0, "reflect", "replicate" or "circular"."""
    checks.tensor("input", input)
    if not isinstance(pad, tuple | list) or not all(map(is_integer, pad)) or len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise RefusedError(f"pad must have two ints for each of at most {input.ndim} dimensions, not {pad}")
    if mode not in _BORDERS:
        raise RefusedError(f"mode must be one of {', '.join(_BORDERS)}, not {mode!r}")
    value = 0 if value is None else checks.number("value", value)
    if mode != "constant" and value != 0:
        raise RefusedError(f"the mode {mode!r} takes no value")
    check_fits(input.element, value)
    shape, befores, inner = list(input.shape), list[Size](), input
    for dim, before, after in zip(range(input.ndim)[::-1], pad[::2], pad[1::2], strict=False):
        size, widest = shape[dim], host.max(before, after)
        shape[dim] = size + before + after
        kept = size + host.min(before, 0) + host.min(after, 0)
        fits = {"constant": kept >= 0, "replicate": size > 0, "reflect": widest < size, "circular": widest <= kept}
        if not fits[mode] & (shape[dim] >= 0):
            raise RefusedError(f"a size of {size} cannot be padded by {before} and {after} in the mode {mode!r}")
        if mode == "circular":  # it wraps around what is left after cutting
            inner, before = inner.narrow(dim, host.max(-before, 0), kept), host.max(before, 0)
        befores.insert(0, before)
    out = checks.output(out, shape, input.element, [input])
    if not befores:
        return copy_into(out, input)
    route = int64 if is_integer(value) else float64, input.element
    return generate("pad", functools.partial(_padded, _BORDERS[mode], route), out, inner, value, *befores)


@operator
def repeat(input: SymTensor, repeats: Sequence[int], *, out: SymTensor | None = None) -> SymTensor:
    """`input` laid end to end `repeats[d]` times along each dimension d. Extra counts add dimensions in front."""
    checks.tensor("input", input)
    if not isinstance(repeats, tuple | list) or len(repeats) < input.ndim or not all(map(is_integer, repeats)):
        raise RefusedError(f"repeats must have an int for each of at least {input.ndim} dimensions, not {repeats}")
    host.require(all_of(count >= 0 for count in repeats), "repeats must not be negative")
    source = input[(None,) * (len(repeats) - input.ndim)]
    shape = [count * size for count, size in zip(repeats, source.shape, strict=True)]
    target = out = checks.output(out, shape, input.element, [input])
    for dim in reversed(range(len(repeats))):
        if repeats[dim] != 1:
            size, sizes, strides = source.shape[dim], list(target.shape), list(target.stride())
            sizes[dim : dim + 1], strides[dim:dim] = (repeats[dim], size), [size * strides[dim]]
            source, target = source.unsqueeze(dim), target._with(sizes, strides)
    copy_into(target, source)
    return out
