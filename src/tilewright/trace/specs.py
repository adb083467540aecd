"""`tw.Spec` and `tw.Dim`, which describe the arguments that `prepare` compiles for.

`described_arguments` turns them into tensors and numbers over variables with ranges (`intervals.py`).
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from ..arrays import simplify
from ..errors import ArgumentError
from ..plan.dtypes import DataType, DTypeLike, as_dtype, unpack_dtype
from ..plan.expr import INT64_MAX, INT64_MIN, ONE, Expr, bits_of, build, constant, leaf
from ..plan.ranges import Bounds, Extent, NumberSpec, TensorSpec
from ..plan.values import MAX_RANK, TensorInfo, container_items
from .intervals import INFINITY, Range, Variable


@dataclass(frozen=True, slots=True)
class Dim:
    """An integer from `min` to `max`, inclusive. Within one `prepare`, the same name is the same number."""

    name: str
    min: int = 1
    max: int | None = None
    multiple_of: int = 1

    def __post_init__(self) -> None:
        numbers = (self.min, self.multiple_of, 0 if self.max is None else self.max)
        if not isinstance(self.name, str) or not all(type(n) is int and INT64_MIN <= n <= INT64_MAX for n in numbers):
            raise ArgumentError(f"{self} needs a string for a name, and 64-bit ints for the rest")
        if self.multiple_of < 1 or not _range(self).admits(Range()):
            raise ArgumentError(f"{self} allows no value")


_Extent = int | str | Dim  # a size or a stride in a Spec


def _range(dim: Dim) -> Range:
    return Range(dim.min, INFINITY if dim.max is None else dim.max, dim.multiple_of)


class Spec:
    """Tensors of one rank.

    A size is an int, a name or a `Dim`. `dtype` may be a tuple of several: specs with equal tuples vary together.
    `strides` is "contiguous", "any", or a tuple like the shape. With `own_memory` the tensor starts at a multiple of
    16 bytes and overlaps no other argument, as a fresh allocation does, which leaves fewer cases to compile.
    """

    def __init__(
        self,
        shape: Sequence[_Extent],
        dtype: DTypeLike | Sequence[DTypeLike],
        strides: str | Sequence[_Extent] = "contiguous",
        *,
        own_memory: bool = False,
    ) -> None:
        self.shape, self.own_memory = _entries(shape, "shape"), bool(own_memory)
        self.dtypes = tuple(map(as_dtype, dtype if isinstance(dtype, tuple | list) else (dtype,)))
        self.strides = strides if strides in ("contiguous", "any") else _entries(strides, "strides")
        if any(size < 0 if isinstance(size, int) else isinstance(size, Dim) and size.min < 0 for size in self.shape):
            raise ArgumentError(f"a Spec's sizes cannot be negative: {self.shape}")
        if not self.dtypes or (isinstance(self.strides, tuple) and len(self.strides) != len(self.shape)):
            raise ArgumentError(f"{self} needs at least one dtype, and as many strides as sizes")

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtypes[0] if len(self.dtypes) == 1 else self.dtypes}, {self.strides!r})"


def _entries(given: Sequence[_Extent], what: str) -> tuple[_Extent, ...]:
    """Checks a Spec's shape or strides, and returns them as a tuple."""
    try:
        if isinstance(given, str) or len(given) > MAX_RANK:
            raise TypeError
        return tuple(entry if isinstance(entry, str | Dim) else operator.index(entry) for entry in given)
    except TypeError:
        others = ", 'contiguous' or 'any'" if what == "strides" else ""
        raise ArgumentError(
            f"a Spec's {what} must be a tuple of at most {MAX_RANK} ints, names or Dims{others}, not {given!r}"
        ) from None


def _leaves(value: object) -> Iterator[object]:
    """Yields the values inside nested tuples, lists and dicts."""
    if container := container_items(value):
        for item in container[1]:
            yield from _leaves(item)
    else:
        yield value


@dataclass(frozen=True)
class Described:
    """The arguments of `prepare`, for one combination of dtypes."""

    values: dict[str, Any]  # for each parameter, as the tracer takes it
    sizes: dict[Expr, str]  # the variable and the name of each Dim, but for those that are only strides
    dims: tuple[Bounds, ...]
    specs: tuple[TensorSpec | NumberSpec, ...]


def _extent(entry: _Extent) -> Extent:
    return entry.name if isinstance(entry, Dim) else entry


class _SpecReader:
    """Turns specs into the tracer's arguments. `picks` has the dtype to take from each tuple of dtypes."""

    def __init__(self, dims: dict[str, Dim], picks: dict[tuple[DataType, ...], DataType]) -> None:
        self._dims, self._picks = dims, picks
        self.used: dict[str, Dim] = {}
        self.sizes: dict[Expr, str] = {}
        self.specs: list[TensorSpec | NumberSpec] = []

    def _number(self, entry: _Extent, is_stride: bool = False) -> Expr:
        if isinstance(entry, int):
            return constant(entry)
        dim = entry if isinstance(entry, Dim) else self._dims.get(entry) or Dim(entry)
        variable = leaf(Variable(f"Dim({dim.name!r})", _range(dim).meet(Range())))
        self.used[dim.name] = dim
        self.sizes |= {} if is_stride else {variable: dim.name}
        return variable

    def _fixed(self, value: Any) -> Any:
        if isinstance(value, int | float) and not isinstance(value, bool):
            self.specs.append(NumberSpec(bits_of(value)))
        return value

    def read(self, value: object, name: str) -> Any:
        if isinstance(value, Spec):
            return self._tensor(value, name)
        if isinstance(value, Dim):
            self.specs.append(NumberSpec(value.name))
            return self._number(value)
        if value is int or value is float:
            self.specs.append(NumberSpec(None))
            return leaf(Variable(name, Range(), real=value is float))
        if isinstance(value, dict):
            return {key: self.read(item, f"{name}[{key!r}]") for key, item in value.items()}
        if isinstance(value, tuple | list):
            items = [self.read(item, f"{name}[{index}]") for index, item in enumerate(value)]
            return items if isinstance(value, list) else tuple(items)
        if (
            value is None
            or isinstance(value, str | bool)
            or (isinstance(value, Enum) and isinstance(value, int | float))
        ):
            return self._fixed(value)
        simple = simplify(value)
        if isinstance(simple, str):
            remedy = "is a tensor; describe it with tw.Spec." if hasattr(value, "__dlpack__") else simple
            raise ArgumentError(f"{name} {remedy}")
        return unpack_dtype(simple[0]) if isinstance(simple, tuple) else self._fixed(simple)

    def _tensor(self, spec: Spec, name: str) -> TensorInfo:
        dtype, shape = self._picks[spec.dtypes], tuple(map(self._number, spec.shape))
        if spec.strides == "any":
            strides = tuple(leaf(Variable(f"{name}.stride({dim})", Range())) for dim in range(len(shape)))
        elif spec.strides == "contiguous":
            products = itertools.accumulate(shape[:0:-1], lambda stride, size: build("mul", size, stride), initial=ONE)
            strides = tuple(products)[: len(shape)][::-1]
        else:
            strides = tuple(self._number(stride, is_stride=True) for stride in spec.strides)
        listed = spec.strides if isinstance(spec.strides, str) else tuple(map(_extent, spec.strides))
        self.specs.append(TensorSpec(tuple(map(_extent, spec.shape)), listed, spec.own_memory))
        address = leaf(Variable(f"{name}.data_ptr()", Range(0, multiple=16 if spec.own_memory else dtype.itemsize)))
        return TensorInfo(dtype, shape, strides, address, spec.own_memory)


def described_arguments(given: dict[str, object]) -> Iterator[Described]:
    """Yields the arguments once for each combination of dtypes."""
    leaves = list(_leaves(given))
    specs = [value for value in leaves if isinstance(value, Spec)]
    dims: dict[str, Dim] = {}
    for entry in (*leaves, *(entry for spec in specs for entry in (*spec.shape, *spec.strides))):
        if isinstance(entry, Dim) and dims.setdefault(entry.name, entry) != entry:
            raise ArgumentError(f"{entry} and {dims[entry.name]} have one name but different bounds")
    groups = list(dict.fromkeys(spec.dtypes for spec in specs))
    for picks in itertools.product(*groups):
        reader = _SpecReader(dims, dict(zip(groups, picks, strict=True)))
        values = {name: reader.read(value, name) for name, value in given.items()}
        bounds = tuple(Bounds(dim.name, dim.min, dim.max, dim.multiple_of) for dim in reader.used.values())
        yield Described(values, reader.sizes, bounds, tuple(reader.specs))
