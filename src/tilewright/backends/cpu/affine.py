"""Reads one row of a tile as `start + column * step`, and one row of a mask as a span of columns.

Either form comes with conditions, such as that no integer wraps within the row, which the kernel tests as it runs.
"""

from __future__ import annotations

from dataclasses import dataclass

from .scalars import bits, c_type, formula, is_float, pointee_bytes
from .tiles import Elementwise, Iota, Reindexed, Tile
from .writer import ZERO, Index, Term, Writer

Conditions = tuple[Term, ...]


@dataclass(frozen=True, slots=True)
class AffineRow:
    """A row whose elements are `start + column * step`, in the wrapping arithmetic of its tile's type."""

    start: Term
    step: Term
    conditions: Conditions = ()


@dataclass(frozen=True, slots=True)
class Span:
    """A row of a mask that is true from `first` up to `end`, and false elsewhere. `end` is never below `first`."""

    first: Term
    end: Term
    conditions: Conditions = ()


class RowAnalysis:
    """Finds those two forms. Throughout, `index` names the row's first element, and `axis` is the row's own."""

    def __init__(self, out: Writer, columns: int) -> None:
        self._out, self._columns = out, columns
        self._lines: dict[tuple[Tile, Index, int], AffineRow | None] = {}

    def _define(self, ctype: str, template: str, *terms: Term) -> Term:
        return self._out.define(ctype, template.format(*terms, n=self._columns, last=self._columns - 1), *terms)

    @staticmethod
    def _source(tile: Reindexed, index: Index, axis: int) -> tuple[Tile, Index, int]:
        return (
            tile.source,
            tuple(index[p] if isinstance(p, int) else Term(p) for p in tile.picks),
            tile.picks.index(axis),
        )

    def affine(self, tile: Tile, index: Index, axis: int) -> AffineRow | None:
        """Returns a row of integers or pointers as a start and a step, or None if it has no such form."""
        if axis not in tile.axes:
            return AffineRow(self._out.element(tile, index), ZERO)
        if isinstance(tile, Iota):
            return AffineRow(Term(str(tile.start)), Term("1"))
        if isinstance(tile, Reindexed):
            return self.affine(*self._source(tile, index, axis))
        if not isinstance(tile, Elementwise) or is_float(tile.type) or bits(tile.type) == 1:
            return None
        if (tile, index, axis) not in self._lines:
            self._lines[tile, index, axis] = self._mapped(tile, index, axis)
        return self._lines[tile, index, axis]

    def _does_not_wrap(self, line: AffineRow, tile: Tile, natural: bool = False) -> Conditions:
        """Returns the condition that no element of a row wraps, with room left to subtract two of them."""
        width = min(bits(tile.type), 62)
        bounds = f"{0 if natural else -(2 ** (width - 1))}, {2 ** (width - 1) - 1}"
        wide = "__int128" if bits(tile.type) == 64 else "int64_t"
        test = f"tw_within({{0}}, {bounds}) & tw_within({{0}} + ({wide}){{1}} * {{last}}, {bounds})"
        return (self._define("int", test, line.start, line.step),)

    def _mapped(self, tile: Elementwise, index: Index, axis: int) -> AffineRow | None:
        name, ctype, operands = tile.op.name.partition(".")[2], c_type(tile.type), tile.operands
        if name == "select":
            return self._selected(tile, index, axis)
        if any(is_float(operand.type) or bits(operand.type) == 1 for operand in operands):
            return None
        lines = [line for operand in operands if (line := self.affine(operand, index, axis))]
        if not lines or len(lines) < len(operands):
            return None
        a, b = lines[0], lines[-1]
        conditions = tuple(dict.fromkeys(a.conditions + b.conditions))

        def applied(*terms: Term) -> Term:
            text = formula(tile.op, [term.text for term in terms], [operand.type for operand in operands], tile.type)
            return self._out.define(ctype, text, *terms)

        start = applied(*(line.start for line in lines))
        if name in ("addi", "subi", "trunci", "bitcast", "ptr_to_int", "int_to_ptr"):
            return AffineRow(start, applied(*(line.step for line in lines)), conditions)
        if name in ("muli", "shli") and b.step == ZERO:
            return AffineRow(start, applied(a.step, b.start), conditions)
        if name == "muli" and a.step == ZERO:
            return AffineRow(start, applied(a.start, b.step), conditions)
        if name in ("extsi", "extui"):
            step = self._define(ctype, "{0}", a.step)
            return AffineRow(start, step, conditions + self._does_not_wrap(a, operands[0], natural=name == "extui"))
        if name == "addptr":
            step = self._define(ctype, f"{{0}} + (int64_t){{1}} * {pointee_bytes(tile.type)}", a.step, b.step)
            narrow = b.step != ZERO and bits(operands[1].type) < 64
            return AffineRow(start, step, conditions + (self._does_not_wrap(b, operands[1]) if narrow else ()))
        if name in ("divsi", "remsi") and b.step == ZERO:
            rest = self._define(ctype, "{1} > 0 ? {0} % {1} : 0", a.start, b.start)
            within = self._define("int", "({1} >= 0) & ({0} + {1} * {last} < {2})", rest, a.step, b.start)
            conditions += (*self._does_not_wrap(a, operands[0], natural=True), within)
            return AffineRow(start, a.step if name == "remsi" else ZERO, conditions)
        if name in ("minsi", "maxsi"):
            below = self._below(a, b, operands[0], strict=True)
            return self._one_side(below, *((a, b) if name == "minsi" else (b, a)), ctype)
        return None

    def _selected(self, tile: Elementwise, index: Index, axis: int) -> AffineRow | None:
        span = self.span(tile.operands[0], index, axis)
        a, b = (self.affine(operand, index, axis) for operand in tile.operands[1:])
        return self._one_side(span, a, b, c_type(tile.type)) if span and a and b else None

    def _one_side(self, span: Span, a: AffineRow, b: AffineRow, ctype: str) -> AffineRow:
        """Returns `a` if the span covers the whole row and `b` if it is empty, on the condition that one holds."""
        empty = self._define("int", "{0} == {1}", span.first, span.end)
        whole = self._define("int", "{0} | ({2} - {1} == {n})", empty, span.first, span.end)
        start, step = (
            self._define(ctype, "{0} ? {2} : {1}", empty, *pair) for pair in ((a.start, b.start), (a.step, b.step))
        )
        return AffineRow(start, step, (*span.conditions, *a.conditions, *b.conditions, whole))

    def _below(self, a: AffineRow, b: AffineRow, like: Tile, strict: bool, natural: bool = False) -> Span:
        """Returns the columns in which `a` is below `b`."""
        gap = self._define("int64_t", f"(int64_t){{0}} - {{1}}{'' if strict else ' - 1'}", a.start, b.start)
        slope = self._define("int64_t", "(int64_t){0} - {1}", a.step, b.step)
        first = self._define("int64_t", "{1} < 0 ? tw_negatives(-1 - {0}, -{1}, {n}) : 0", gap, slope)
        end = self._define("int64_t", "{1} < 0 ? {n} : tw_negatives({0}, {1}, {n})", gap, slope)
        exact = self._does_not_wrap(a, like, natural) + self._does_not_wrap(b, like, natural)
        return Span(first, end, a.conditions + b.conditions + exact)

    def span(self, mask: Tile, index: Index, axis: int) -> Span | None:
        """Returns a row of a mask as one span of columns, or None if it has no such form."""
        if axis not in mask.axes:
            return Span(ZERO, self._define("int64_t", "{0} ? {n} : 0", self._out.element(mask, index)))
        if isinstance(mask, Reindexed):
            return self.span(*self._source(mask, index, axis))
        if not isinstance(mask, Elementwise):
            return None
        if mask.op.name == "arith.andi":
            one, other = (self.span(operand, index, axis) for operand in mask.operands)
            if not one or not other:
                return None
            first = self._define("int64_t", "{0} > {1} ? {0} : {1}", one.first, other.first)
            end = self._define("int64_t", "{0} < {1} ? {0} : {1}", one.end, other.end)
            return Span(
                first, self._define("int64_t", "{0} < {1} ? {1} : {0}", end, first), one.conditions + other.conditions
            )
        if mask.op.name != "arith.cmpi" or (predicate := mask.op.number("predicate")) < 2:
            return None
        a, b = (self.affine(operand, index, axis) for operand in mask.operands)
        if not a or not b:
            return None
        order = (predicate - 2) % 4  # <, <=, >, >=
        return self._below(*((a, b) if order < 2 else (b, a)), mask.operands[0], order % 2 == 0, natural=predicate >= 6)
