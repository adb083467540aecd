"""`Tensor`, and the meta-operations from which an arrangement is written.

A meta-operation moves no data. It gives a level new indices, and defines the old ones in terms of them.
`Tensor.index_map` follows those definitions back to the source.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, SupportsIndex, TypeVar

import numpy as np

from ...errors import ArgumentError
from ...plan.dtypes import DataType, find_dtype
from ...plan.values import MAX_RANK
from .algebra import Expr, Symbol, Variable, call, is_natural, of, product, serials, substitution, variables_in
from .index_map import Bound, IndexMap, source_indices, unravel

# Symbols to ints, and sources to another Tensor or to {"shape": ...}.
Substitutions = Mapping[Any, Any]
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Declaration:
    """What the user said of a source tensor when making it."""

    shape: tuple[Expr, ...]
    dtype: DataType | None
    jagged_dim: int | None
    other: int | float | None
    constexpr: bool
    value: object


def _indices(count: int) -> tuple[Variable, ...]:
    return tuple(Variable("index", "index", serial=next(serials)) for _ in range(count))


def _size(value: object, what: str, least: int = 0) -> Expr:
    """Returns `value` as a size, or raises an error that calls it `what`."""
    if isinstance(value, Symbol):
        return value
    if not isinstance(value, SupportsIndex) or operator.index(value) < least:
        raise ArgumentError(f"{what} must be a Symbol or an int of at least {least}, not {value!r}")
    return operator.index(value)


def _declared_size(given: Expr | str | None, options: Mapping[str, Any] | None, name: str) -> Expr:
    if given is not None and not isinstance(given, str):
        return _size(given, "a size")
    (variable,) = variables_in(Symbol(given or name, **(options or {})))
    return of(replace(variable, role="size", power_of_two=False, serial=0 if given else next(serials)))


def _at_least_0(size: Expr) -> Expr:
    return size if is_natural(size) else call("max", size, 0)


class Tensor:
    """A symbolic tensor, or one level of an arrangement of one.

    `shape` holds ints, symbols, names or None. Sizes of the same name must agree. `other` is what masked elements
    read as. `shape_options` are `Symbol` keywords for the sizes: one dict for all, or a dict or None for each.
    `Tensor(0)` is a scalar; with `constexpr` it is a constant in the kernel, and `value` fixes it.
    """

    def __init__(
        self,
        ndim: int | None = None,
        shape: Sequence[int | Symbol | str | None] | None = None,
        dtype: object = None,
        jagged_dim: int | None = None,
        other: int | float | None = None,
        shape_options: Mapping[str, Any] | Iterable[Mapping[str, Any] | None] | None = None,
        constexpr: bool | None = None,
        value: object = None,
        name: str | None = None,
    ) -> None:
        rank = len(shape) if ndim is None and shape is not None else ndim
        if type(rank) is not int or not 0 <= rank <= MAX_RANK or (shape is not None and len(shape) != rank):
            raise ArgumentError(f"a Tensor needs an ndim from 0 to {MAX_RANK}, or a shape; got {ndim!r} and {shape!r}")
        for_all = shape_options is None or isinstance(shape_options, Mapping)
        options: list[Any] = [shape_options] * rank if for_all else list(shape_options or ())
        if len(options) != rank:
            raise ArgumentError(f"shape_options has {len(options)} entries for {rank} dimensions")
        if rank and (constexpr or value is not None):
            raise ArgumentError("only a Tensor(0) can be a constexpr or have a value")
        if jagged_dim is not None and not (-rank < jagged_dim < rank and jagged_dim):
            raise ArgumentError(f"jagged_dim must be one of the {rank} dimensions after the batch, not {jagged_dim}")
        self.name = name
        self._shape = tuple(
            _declared_size(size, option, f"size_{dim}")
            for dim, (size, option) in enumerate(zip(shape or [None] * rank, options, strict=True))
        )
        self.dtype: Any = find_dtype(dtype)  # NineToothed ignores what is no dtype, and its users pass such values
        self.source = self
        jagged_dim = jagged_dim and jagged_dim % rank
        self._declared = Declaration(
            self._shape, self.dtype, jagged_dim, other, bool(constexpr) or value is not None, value
        )
        self._indices = self._coordinates = _indices(rank)
        self._definitions: dict[Variable, Expr] = {}
        self._bounds: tuple[Bound, ...] = ()

    @property
    def shape(self) -> tuple[Expr, ...]:
        return self._shape

    @shape.setter
    def shape(self, sizes: Sequence[Expr]) -> None:
        new = tuple(_size(size, "a size") for size in self._per_dimension(sizes, "shape"))
        changed = zip(self._indices, self._shape, new, strict=True)
        self._bounds += tuple(Bound(of(index), old) for index, old, size in changed if size != old)
        self._shape = new

    @property
    def ndim(self) -> int:
        return len(self._shape)

    def size(self, dim: int | None = None) -> Any:
        return self._shape if dim is None else self._shape[self._axis(dim)]

    def __repr__(self) -> str:
        return f"Tensor(shape={self._shape}{f', dtype={self.dtype}' if self.dtype else ''})"

    def _identified_by(self) -> object:
        definitions = [(of(index), value) for index, value in self._definitions.items()]
        return self._declared, self._shape, [*map(of, self._indices)], definitions, self._bounds, self.dtype

    def _axis(self, dim: int, extra: int = 0) -> int:
        rank = self.ndim + extra
        if not isinstance(dim, int) or not -rank <= dim < rank:
            raise ArgumentError(f"dimension {dim!r} is out of range for a level of {self.ndim} dimensions")
        return dim % rank

    def _per_dimension(self, values: Sequence[_T], what: str) -> Sequence[_T]:
        if not isinstance(values, Sequence) or len(values) != self.ndim:
            raise ArgumentError(
                f"{what} needs an entry for each of this level's {self.ndim} dimensions, not {values!r}"
            )
        return values

    def _levels(self) -> list[Tensor]:
        return [self, *(self.dtype._levels() if isinstance(self.dtype, Tensor) else ())]

    def _copy(self) -> Tensor:
        result = copy.copy(self)
        result.dtype = self.dtype._copy() if isinstance(self.dtype, Tensor) else self.dtype
        return result

    def _derived(
        self, shape: Sequence[Expr], old: Callable[[list[Symbol]], Sequence[Expr]], checked: Sequence[int] = ()
    ) -> Tensor:
        """Returns this level with a new shape and new indices.

        `old` gives the old indices from the new ones. Those at the dimensions in `checked` may fall outside the old
        shape, so they are masked.
        """
        result = self._copy()
        result._shape, result._indices = tuple(shape), _indices(len(shape))
        result._definitions = self._definitions | dict(
            zip(self._indices, old(list(map(of, result._indices))), strict=True)
        )
        result._bounds += tuple(Bound(of(self._indices[dim]), self._shape[dim]) for dim in checked)
        return result

    def tile(
        self,
        tile_shape: Sequence[Expr],
        strides: Sequence[Expr] | None = None,
        dilation: Sequence[Expr] | None = None,
        floor_mode: bool = False,
    ) -> Tensor:
        """Adds a level: element j of tile i is at `i * stride + j * dilation`. A size of -1 takes the dimension."""
        sizes, steps, gaps, counts = [], [], [], []
        for length, size, step, gap in zip(
            self._shape,
            self._per_dimension(tile_shape, "tile_shape"),
            self._per_dimension(strides or [-1] * self.ndim, "strides"),
            self._per_dimension(dilation or [1] * self.ndim, "dilation"),
            strict=True,
        ):
            sizes.append(length if size == -1 else _size(size, "a tile's size", 1))
            steps.append(sizes[-1] if step in (-1, None) else _size(step, "a stride", 1))
            gaps.append(_size(gap, "a dilation", 1))
            reach = length - gaps[-1] * (sizes[-1] - 1) - 1
            count = call("floordiv" if floor_mode else "cdiv", reach + steps[-1], steps[-1]) if reach != 0 else 1
            counts.append(_at_least_0(count))
        inner = copy.copy(self)
        inner._shape, inner._indices, inner._definitions, inner._bounds = tuple(sizes), _indices(self.ndim), {}, ()
        places = list(zip(steps, inner._indices, gaps, strict=True))
        outer = self._derived(
            counts,
            lambda new: [i * step + of(j) * gap for i, (step, j, gap) in zip(new, places, strict=True)],
            () if floor_mode else range(self.ndim),
        )
        inner.dtype, outer.dtype = outer.dtype, inner
        return outer

    def expand(self, shape: Sequence[Expr]) -> Tensor:
        """Broadcasts the level. -1 keeps a dimension, and any other size repeats its first element."""
        repeated = [dim for dim, size in enumerate(self._per_dimension(shape, "expand")) if size != -1]
        sizes = [_size(shape[dim], "a size") if dim in repeated else old for dim, old in enumerate(self._shape)]
        return self._derived(sizes, lambda new: [0 if dim in repeated else i for dim, i in enumerate(new)], repeated)

    def squeeze(self, dim: int | Sequence[int]) -> Tensor:
        """Drops dimensions, keeping the first element of each."""
        dropped = [self._axis(one) for one in (dim if isinstance(dim, Sequence) else (dim,))]
        return self[tuple(0 if axis in dropped else slice(None) for axis in range(self.ndim))]

    def unsqueeze(self, dim: int) -> Tensor:
        """Inserts a dimension of size 1."""
        return self[(slice(None),) * self._axis(dim, extra=1) + (None,)]

    def permute(self, dims: Sequence[int]) -> Tensor:
        """Reorders the dimensions."""
        order = [self._axis(dim) for dim in self._per_dimension(dims, "permute")]
        if len(set(order)) != self.ndim:
            raise ArgumentError(f"permute needs each dimension once, not {dims}")
        return self._derived(
            [self._shape[d] for d in order], lambda new: [new[order.index(d)] for d in range(self.ndim)]
        )

    def flatten(self, start_dim: int | None = None, end_dim: int | None = None) -> Tensor:
        """Merges the dimensions `start_dim:end_dim`. As in a slice, the end is not included."""
        start, end, _ = slice(start_dim, end_dim).indices(self.ndim)
        merged, after = self._shape[start:end], self._shape[max(start, end) :]
        shape = (*self._shape[:start], product(merged), *after)
        return self._derived(shape, lambda new: [*new[:start], *unravel(new[start], merged), *new[start + 1 :]])

    def ravel(self) -> Tensor:
        """Joins all levels into one, with their shapes one after the other."""
        levels, result = self._levels(), copy.copy(self)
        result._shape = tuple(size for level in levels for size in level._shape)
        result._indices = tuple(index for level in levels for index in level._indices)
        result._definitions = {index: value for level in levels for index, value in level._definitions.items()}
        result._bounds = tuple(bound for level in levels for bound in level._bounds)
        result.dtype = levels[-1].dtype
        return result

    def pad(self, pad: Sequence[Sequence[Expr]]) -> Tensor:
        """Adds a masked border: (before, after) for each dimension, from the first."""
        if not all(isinstance(pair, Sequence) and len(pair) == 2 for pair in self._per_dimension(pad, "pad")):
            raise ArgumentError(f"pad needs a pair (before, after) for each dimension, not {pad!r}")
        borders = [(_size(before, "padding"), _size(after, "padding")) for before, after in pad]
        shape = [size + before + after for size, (before, after) in zip(self._shape, borders, strict=True)]
        return self._derived(shape, lambda new: [i - b[0] for i, b in zip(new, borders, strict=True)], range(self.ndim))

    def __getitem__(self, index: object) -> Tensor:
        parts = list(index) if isinstance(index, tuple) else [index]
        ellipses = [at for at, part in enumerate(parts) if part is ...] or [len(parts)]
        rest = self.ndim - sum(part is not None and part is not ... for part in parts)
        if rest < 0 or len(ellipses) > 1:
            raise IndexError(f"too many indices for a level of {self.ndim} dimensions")
        parts[ellipses[0] : ellipses[0] + 1] = [slice(None)] * rest
        shape: list[Expr] = []
        lines: list[tuple[Expr, int, Expr]] = []  # for each old dimension: its start, its new dimension and its step
        for part in parts:
            size = 1 if part is None else self._shape[len(lines)]
            if part is None or isinstance(part, slice):
                start, length, step = _slice(part or slice(None), size)
                lines += [(start, len(shape), step)] * (part is not None)
                shape.append(length)
                continue
            if isinstance(part, int) and isinstance(size, int) and not -size <= part < size:
                raise IndexError(f"index {part} is out of range for size {size}")
            lines.append((size + part if isinstance(part, int) and part < 0 else _size(part, "an index"), 0, 0))
        return self._derived(
            shape,
            lambda new: [start + new[dim] * step if step else start for start, dim, step in lines],
            [dim for dim, (_, _, step) in enumerate(lines) if not step],
        )

    def __iter__(self) -> NoReturn:
        raise TypeError("a symbolic tensor cannot be iterated over")

    def index_map(self, slot: Callable[[int, int], Expr], rename: Callable[[Variable], Expr | None]) -> IndexMap:
        """Returns where each element is in the source, in terms of `slot(level, axis)` for each index.

        `rename` may replace the other variables.
        """
        levels = self._levels()
        slots = {
            index: slot(depth, axis) for depth, level in enumerate(levels) for axis, index in enumerate(level._indices)
        }
        definitions = {index: value for level in levels for index, value in level._definitions.items()}

        def replacement(variable: Variable) -> Expr | None:
            if variable.role != "index":
                return rename(variable)
            if variable not in slots and variable not in definitions:
                raise ArgumentError("a level's dtype was replaced by something not derived from it")
            return slots[variable] if variable in slots else apply(definitions[variable])

        apply = substitution(replacement)
        return IndexMap(
            tuple(tuple(map(apply, level._shape)) for level in levels),
            tuple(apply(of(index)) for index in self._coordinates),
            tuple(dict.fromkeys(bound.mapped(apply) for level in levels for bound in level._bounds)),
        )

    def subs(self, subs: Substitutions) -> Tensor:
        """Returns the arrangement with symbols replaced by ints, and sources' shapes by `{"shape": ...}`."""
        values: dict[Variable, Expr] = {}
        for key, value in subs.items():
            pairs = [(key, value)]
            if isinstance(key, Tensor):
                shape = value.shape if isinstance(value, Tensor) else value["shape"]
                pairs = list(
                    zip(key.source._declared.shape, key.source._per_dimension(tuple(shape), "a shape"), strict=True)
                )
            for old, new in pairs:
                if isinstance(old, Symbol) and [old] == list(map(of, variables_in(old))):
                    values[variables_in(old)[0]] = _size(new, f"the value of {old}")
                elif old != new:
                    raise ArgumentError(f"{old!r} cannot be replaced by {new!r}: it is not a plain symbol")
        apply, result, source = substitution(values.get), self._copy(), self.source._copy()
        for level in (*result._levels(), source):
            level._shape, level.source = tuple(map(apply, level._shape)), source
            level._definitions = {index: apply(value) for index, value in level._definitions.items()}
            level._bounds = tuple(bound.mapped(apply) for bound in level._bounds)
            level._declared = replace(level._declared, shape=tuple(map(apply, level._declared.shape)))
        return result

    def eval(self, subs: Substitutions | None = None) -> np.ndarray:
        """Returns a NumPy array of each element's row-major index in the source, or -1 where it is masked."""
        concrete = self.subs(subs or {})
        return source_indices(concrete.index_map, concrete.source._declared.shape)

    def renewed(self) -> Tensor:
        """Returns a copy whose unnamed sizes are independent of this tensor's."""
        unnamed = [v for v in variables_in(*self._declared.shape) if v.role == "size" and v.serial]
        result = self.subs({of(variable): of(replace(variable, serial=next(serials))) for variable in unnamed})
        return result.source if self.source is self else result


def _slice(part: slice, size: Expr) -> tuple[Expr, Expr, Expr]:
    """Returns the start, length and step of a slice, as Python would find them."""
    step = 1 if part.step is None else part.step
    if not isinstance(step, int | Symbol) or step == 0:
        raise ArgumentError(f"a slice's step must be a Symbol or an int other than 0, not {step!r}")
    backwards = isinstance(step, int) and step < 0
    first, last = (-1, size - 1) if backwards else (0, size)

    def clamped(value: Expr | None, default: Expr) -> Expr:
        if value is None:
            return default
        if isinstance(value, int) and value < 0:
            return call("max", size + value, first)
        return last - _at_least_0(last - call("max", _size(value, "a slice's bound"), first))

    start, stop = clamped(part.start, last if backwards else first), clamped(part.stop, first if backwards else last)
    return (
        start,
        call("cdiv", _at_least_0(start - stop if backwards else stop - start), -step if backwards else step),
        step,
    )
