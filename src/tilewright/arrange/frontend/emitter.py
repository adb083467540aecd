"""Appends statements to an `ir.Body` for the reader: values become syntax, and parameters become loads and stores."""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import triton.language as tl

from ...backends.source import rebuild
from ...backends.triton_compat.generated import is_from_triton, triton_dtype
from ...plan.dtypes import find_dtype
from . import intrinsics
from .algebra import Expr, Symbol, Variable, of
from .combiners import combiner_of
from .ir import Access, Body, Placeholder, Reference, Statement, Use
from .syntax import Origin, helper_of
from .values import Code, Gathered, Source, View, bounded


def name_node(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def masks_of(*values: object) -> tuple[ast.expr, ...]:
    """Returns the masks of all the values, each once."""
    return tuple(dict.fromkeys(mask for value in values if isinstance(value, Code) for mask in value.masks))


def _is_of_one_element(mask: ast.expr) -> bool:
    access = mask.content.access if isinstance(mask, Placeholder) else None
    return access is not None and not access.has_computed_index and all(size == 1 for size in access.shape)


class Emitter:
    """Builds one body. It knows which block is open, and which tiles have been loaded in it already."""

    def __init__(self) -> None:
        self.body = Body()
        self.origin = Origin("", 0)
        self.inside: tuple[ast.stmt, ...] = ()
        self.has_side_effects = False  # whether anything is written, printed or asserted
        self.inlines_jit = False  # whether a user's `triton.jit` functions are inlined like helpers
        self.definitions: dict[str, ast.expr] = {}  # of the variables that are assigned only once
        self._statements = self.body.statements
        self._loaded: dict[Access, Code] = {}
        self._plain: set[Use] = set()  # loads with no condition of the user's
        self._blocks_with_side_effects: set[ast.stmt] = set()

    # ---- Statements

    def emit(self, node: ast.stmt) -> Statement:
        self._statements.append(Statement(node, self.origin))
        return self._statements[-1]

    def assign(self, name: str, value: object) -> None:
        node = self.node(value)
        if isinstance(node, ast.BinOp) and isinstance(node.left, ast.Name) and node.left.id == name:
            self.emit(ast.AugAssign(name_node(name), node.op, node.right))
        else:
            self.emit(ast.Assign([name_node(name)], node))

    def settle(self, value: object, hint: str) -> Any:
        """Returns the value as it is now, in a variable of its own that no later assignment or store changes."""
        if isinstance(value, tuple | list):
            return rebuild(value, [self.settle(item, hint) for item in value])
        if isinstance(value, Gathered) or (isinstance(value, View) and value.is_innermost and not value.described):
            return self.load(value)
        if not isinstance(value, Code) or value.settled:
            return value
        name = self.body.names.fresh(hint)
        self.assign(name, value)
        self.definitions[name] = value.node
        return Code(name_node(name), value.masks, value.view, settled=True)

    def side_effect(self) -> None:
        """Notes that memory may change here, so that no earlier load is reused."""
        self.has_side_effects, self._loaded = True, {}
        self._blocks_with_side_effects.update(self.inside)

    def hoist_loads(self, loop: Statement) -> None:
        """Moves loop-invariant loads to before the loop, which must be the last statement so far."""

        def is_invariant(statement: Statement) -> bool:
            use = getattr(getattr(statement.node, "value", None), "content", None)
            return isinstance(use, Use) and use in self._plain and not use.access.is_dynamic

        if loop.node not in self._blocks_with_side_effects:
            self._statements[-1:-1] = filter(is_invariant, loop.body)
            loop.body[:] = [statement for statement in loop.body if not is_invariant(statement)]

    @contextlib.contextmanager
    def within(self, statement: Statement, statements: list[Statement]) -> Iterator[None]:
        """Emits into `statements`, a block of the loop or branch `statement`."""
        before = self._statements, self.inside
        self._statements, self.inside, self._loaded = statements, (*self.inside, statement.node), {}
        yield
        self._statements, self.inside, self._loaded = *before, {}

    @contextlib.contextmanager
    def aside(self) -> Iterator[list[Statement]]:
        """Emits into a list of its own, for code that must see every step of a function."""
        before, self._statements, self.inlines_jit = self._statements, [], True
        yield self._statements
        self._statements, self.inlines_jit = before, False

    # ---- Values

    def code(self, value: object) -> Code:
        """Returns any value as one of the kernel's. A parameter is loaded."""
        if isinstance(value, View | Gathered):
            return self.load(value)
        return value if isinstance(value, Code) else Code(self._literal(value))

    def node(self, value: object) -> ast.expr:
        return self.code(value).node

    def _literal(self, value: object) -> ast.expr:
        if isinstance(value, Symbol):
            self.body.symbols.append(value)
            return Placeholder(value)
        if isinstance(value, tuple | list):
            return ast.Tuple([self.node(item) for item in value], ast.Load())
        if isinstance(value, slice):
            return ast.Slice(
                *(None if part is None else self.node(part) for part in (value.start, value.stop, value.step))
            )
        if isinstance(value, tl.PropagateNan):  # it is an int in some versions
            return ast.Attribute(self.node(tl.PropagateNan), value.name, ast.Load())
        if isinstance(value, tl.constexpr) or (isinstance(value, enum.Enum) and not isinstance(value, numbers.Number)):
            return self.node(value.value)
        if value is None or isinstance(value, bool | str):
            return ast.Constant(value)
        if isinstance(value, numbers.Real):
            number = int(value) if isinstance(value, numbers.Integral) else float(value)
            if isinstance(number, float) and not math.isfinite(number):
                return ast.Call(name_node("float"), [ast.Constant(str(number))], [])
            return (
                ast.UnaryOp(ast.USub(), ast.Constant(-number)) if math.copysign(1, number) < 0 else ast.Constant(number)
            )
        if not isinstance(value, tl.dtype) and (dtype := find_dtype(value)):
            value = triton_dtype(dtype)
        if value in (range, min, max, int, float, len, print):
            return name_node(getattr(value, "__name__", ""))
        if helper := helper_of(value):
            value = combiner_of(helper)
        if isinstance(value, Source):
            raise TypeError("a source is not a value. Index it, or use its shape, stride() or data_ptr().")
        if not is_from_triton(value):
            raise TypeError(f"a {type(value).__name__} cannot be used in a kernel. Pass tensors as its arguments.")
        self.body.references.append(value)
        return Placeholder(Reference(value))

    def call(self, function: object, *args: object, **kwargs: object) -> ast.expr:
        keywords = [ast.keyword(name, self.node(value)) for name, value in kwargs.items()]
        return ast.Call(self.node(function), [self.node(value) for value in args], keywords)

    def broadcast_mask(self, mask: ast.expr, value: Code) -> ast.expr:
        """Returns a mask in the shape of a value that it belongs to."""
        return self.call(tl.broadcast_to, Code(mask), Code(ast.Attribute(value.node, "shape", ast.Load())))

    # ---- Parameters

    def index(self, value: object, of_level: bool) -> Expr:
        """Returns a value as an index into a level of an arrangement, or else into a source."""
        if isinstance(value, int | Symbol):
            return value
        if of_level:
            value = self.code(value)
            masks = [mask for mask in value.masks if not _is_of_one_element(mask)]
            kept = [Code(functools.reduce(lambda a, b: ast.BinOp(a, ast.BitAnd(), b), masks))] if masks else []
            node = self.call(intrinsics.as_index, value, *kept)
        else:
            node = self.call(intrinsics.as_indices, value)
        return of(Variable(self.settle(Code(node), "index").node.id, "value"))

    def gather(self, source: Source, indices: Sequence[object]) -> Gathered:
        argument = source.parameter.argument
        if len(indices) != argument.rank or any(index is None or isinstance(index, slice) for index in indices):
            wanted = f"an integer or a tile for each of its {argument.rank} dimensions"
            raise IndexError(f"the source of {source.parameter.name} takes {wanted}")
        indices = [index if isinstance(index, int | Symbol) else self.code(index) for index in indices]
        pairs = [
            bounded(self.index(i, of_level=False), n) for i, n in zip(indices, argument.declared.shape, strict=True)
        ]
        coordinates = tuple(index for index, _ in pairs)
        bounds = (*(bound for _, bound in pairs), *argument.jagged_bounds(coordinates))
        return Gathered(Access(argument, None, coordinates, bounds, ()), masks_of(*indices))

    def use(
        self, action: str, access: Access, *values: object, where: Sequence[ast.expr] = (), **keywords: object
    ) -> Placeholder:
        """Records an action on a tile, and returns the placeholder for its text."""
        named = tuple(ast.keyword(name, self.node(value)) for name, value in keywords.items())
        use = Use(action, access, tuple(map(self.node, values)), tuple(where), named, self.inside, self.origin)
        self.body.uses.append(use)
        if use.writes:
            self.side_effect()
        return Placeholder(use)

    def masks(self, place: View | Gathered, only: int | None = None) -> tuple[ast.expr, ...]:
        return place.masks if isinstance(place, Gathered) else (self.use("mask", place.access(only)),)

    def _where(self, place: View | Gathered, where: object) -> tuple[Access, list[ast.expr]]:
        given = [] if where is None else [self.node(where)]
        return (place.access, [*place.masks, *given]) if isinstance(place, Gathered) else (place.access(), given)

    def load(
        self, place: View | Gathered, where: object = None, other: object = None, eviction_policy: str | None = None
    ) -> Code:
        if eviction_policy not in (None, "evict_first", "evict_last"):
            raise ValueError(f"eviction_policy must be 'evict_first' or 'evict_last', not {eviction_policy!r}")
        access, conditions = self._where(place, where)
        if access.argument.declared.constexpr:
            return Code(self.use("load", access), settled=True)
        plain = where is None and other is None and isinstance(place, View)
        if plain and access in self._loaded:
            return self._loaded[access]
        other = next(value for value in (other, access.argument.declared.other, 0.0) if value is not None)
        hint = (access.parameter or access.argument).name
        policy = {"eviction_policy": eviction_policy} if eviction_policy else {}
        hole = self.use("load", access, other, where=conditions, **policy)
        loaded: Code = self.settle(Code(hole, self.masks(place)), hint)
        loaded = replace(loaded, view=place if isinstance(place, View) else None)
        if plain:
            self._loaded[access] = loaded
            self._plain.add(hole.content)
        return loaded

    def store(self, place: View | Gathered, value: object, where: object = None) -> None:
        access, conditions = self._where(place, where)
        value = self.code(value)
        self.body.flows += [(mask.content.access, access) for mask in value.masks if isinstance(mask, Placeholder)]
        self.emit(ast.Expr(self.use("store", access, value, where=conditions)))

    def prefetch(self, place: View | Gathered, where: object = None) -> None:
        access, conditions = self._where(place, where)
        self.emit(ast.Expr(self.use("prefetch", access, where=conditions)))

    def atomic(self, name: str, place: View | Gathered, value: object, where: object = None, **options: object) -> Code:
        access, conditions = self._where(place, where)
        old: Code = self.settle(
            Code(self.use(name, access, value, where=conditions, **options), self.masks(place)), "old"
        )
        return old
