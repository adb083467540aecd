"""Reads one row of a tile as `start + column * step`, and one row of a mask as a run of columns.

Either form comes with conditions, such as that no integer wraps within the row, which the kernel tests as it runs.
"""

from __future__ import annotations

from dataclasses import dataclass

from .scalars import bits, c_type, formula, is_float, pointee_bytes
from .tiles import Iota, Mapped, Moved, Tile
from .writer import ZERO, Index, Term, Writer

Conditions = tuple[Term, ...]


@dataclass(frozen=True, slots=True)
class Line:
    """Exact in the wrapping arithmetic of its tile's type."""

    start: Term
    step: Term
    conditions: Conditions = ()


@dataclass(frozen=True, slots=True)
class Run:
    """The mask is true from `first` up to `end`, and false elsewhere. `end` is never below `first`."""

    first: Term
    end: Term
    conditions: Conditions = ()


class Rows:
    """An index names the row's first element, and `axis` is the one along which it runs."""

    def __init__(self, out: Writer, columns: int) -> None:
        self._out, self._columns = out, columns
        self._lines: dict[tuple[Tile, Index, int], Line | None] = {}

    def _define(self, ctype: str, template: str, *terms: Term) -> Term:
        return self._out.define(ctype, template.format(*terms, n=self._columns, last=self._columns - 1), *terms)

    @staticmethod
    def _source(tile: Moved, index: Index, axis: int) -> tuple[Tile, Index, int]:
        return (
            tile.source,
            tuple(index[p] if isinstance(p, int) else Term(p) for p in tile.picks),
            tile.picks.index(axis),
        )

    def line(self, tile: Tile, index: Index, axis: int) -> Line | None:
        if axis not in tile.axes:
            return Line(self._out.element(tile, index), ZERO)
        if isinstance(tile, Iota):
            return Line(Term(str(tile.start)), Term("1"))
        if isinstance(tile, Moved):
            return self.line(*self._source(tile, index, axis))
        if not isinstance(tile, Mapped) or is_float(tile.type) or bits(tile.type) == 1:
            return None
        if (tile, index, axis) not in self._lines:
            self._lines[tile, index, axis] = self._mapped(tile, index, axis)
        return self._lines[tile, index, axis]

    def _unwrapped(self, line: Line, tile: Tile, natural: bool = False) -> Conditions:
        """That the row's true values stay in their type, with room to subtract two of them."""
        width = min(bits(tile.type), 62)
        bounds = f"{0 if natural else -(2 ** (width - 1))}, {2 ** (width - 1) - 1}"
        wide = "__int128" if bits(tile.type) == 64 else "int64_t"
        test = f"tw_within({{0}}, {bounds}) & tw_within({{0}} + ({wide}){{1}} * {{last}}, {bounds})"
        return (self._define("int", test, line.start, line.step),)

    def _mapped(self, tile: Mapped, index: Index, axis: int) -> Line | None:
        name, ctype, operands = tile.op.name.partition(".")[2], c_type(tile.type), tile.operands
        if name == "select":
            return self._selected(tile, index, axis)
        if any(is_float(operand.type) or bits(operand.type) == 1 for operand in operands):
            return None
        lines = [line for operand in operands if (line := self.line(operand, index, axis))]
        if not lines or len(lines) < len(operands):
            return None
        a, b = lines[0], lines[-1]
        conditions = tuple(dict.fromkeys(a.conditions + b.conditions))

        def applied(*terms: Term) -> Term:
            text = formula(tile.op, [term.text for term in terms], [operand.type for operand in operands], tile.type)
            return self._out.define(ctype, text, *terms)

        start = applied(*(line.start for line in lines))
        if name in ("addi", "subi", "trunci", "bitcast", "ptr_to_int", "int_to_ptr"):
            return Line(start, applied(*(line.step for line in lines)), conditions)
        if name in ("muli", "shli") and b.step == ZERO:
            return Line(start, applied(a.step, b.start), conditions)
        if name == "muli" and a.step == ZERO:
            return Line(start, applied(a.start, b.step), conditions)
        if name in ("extsi", "extui"):
            step = self._define(ctype, "{0}", a.step)
            return Line(start, step, conditions + self._unwrapped(a, operands[0], natural=name == "extui"))
        if name == "addptr":
            step = self._define(ctype, f"{{0}} + (int64_t){{1}} * {pointee_bytes(tile.type)}", a.step, b.step)
            narrow = b.step != ZERO and bits(operands[1].type) < 64
            return Line(start, step, conditions + (self._unwrapped(b, operands[1]) if narrow else ()))
        if name in ("divsi", "remsi") and b.step == ZERO:
            rest = self._define(ctype, "{1} > 0 ? {0} % {1} : 0", a.start, b.start)
            within = self._define("int", "({1} >= 0) & ({0} + {1} * {last} < {2})", rest, a.step, b.start)
            conditions += (*self._unwrapped(a, operands[0], natural=True), within)
            return Line(start, a.step if name == "remsi" else ZERO, conditions)
        if name in ("minsi", "maxsi"):
            below = self._below(a, b, operands[0], strict=True)
            return self._one_side(below, *((a, b) if name == "minsi" else (b, a)), ctype)
        return None

    def _selected(self, tile: Mapped, index: Index, axis: int) -> Line | None:
        run = self.run(tile.operands[0], index, axis)
        a, b = (self.line(operand, index, axis) for operand in tile.operands[1:])
        return self._one_side(run, a, b, c_type(tile.type)) if run and a and b else None

    def _one_side(self, run: Run, a: Line, b: Line, ctype: str) -> Line:
        """`a` where the run is and `b` elsewhere, if one of them has the whole row."""
        empty = self._define("int", "{0} == {1}", run.first, run.end)
        whole = self._define("int", "{0} | ({2} - {1} == {n})", empty, run.first, run.end)
        start, step = (
            self._define(ctype, "{0} ? {2} : {1}", empty, *pair) for pair in ((a.start, b.start), (a.step, b.step))
        )
        return Line(start, step, (*run.conditions, *a.conditions, *b.conditions, whole))

    def _below(self, a: Line, b: Line, like: Tile, strict: bool, natural: bool = False) -> Run:
        gap = self._define("int64_t", f"(int64_t){{0}} - {{1}}{'' if strict else ' - 1'}", a.start, b.start)
        slope = self._define("int64_t", "(int64_t){0} - {1}", a.step, b.step)
        first = self._define("int64_t", "{1} < 0 ? tw_negatives(-1 - {0}, -{1}, {n}) : 0", gap, slope)
        end = self._define("int64_t", "{1} < 0 ? {n} : tw_negatives({0}, {1}, {n})", gap, slope)
        exact = self._unwrapped(a, like, natural) + self._unwrapped(b, like, natural)
        return Run(first, end, a.conditions + b.conditions + exact)

    def run(self, mask: Tile, index: Index, axis: int) -> Run | None:
        if axis not in mask.axes:
            return Run(ZERO, self._define("int64_t", "{0} ? {n} : 0", self._out.element(mask, index)))
        if isinstance(mask, Moved):
            return self.run(*self._source(mask, index, axis))
        if not isinstance(mask, Mapped):
            return None
        if mask.op.name == "arith.andi":
            one, other = (self.run(operand, index, axis) for operand in mask.operands)
            if not one or not other:
                return None
            first = self._define("int64_t", "{0} > {1} ? {0} : {1}", one.first, other.first)
            end = self._define("int64_t", "{0} < {1} ? {0} : {1}", one.end, other.end)
            return Run(
                first, self._define("int64_t", "{0} < {1} ? {1} : {0}", end, first), one.conditions + other.conditions
            )
        if mask.op.name != "arith.cmpi" or (predicate := mask.op.number("predicate")) < 2:
            return None
        a, b = (self.line(operand, index, axis) for operand in mask.operands)
        if not a or not b:
            return None
        order = (predicate - 2) % 4  # <, <=, >, >=
        return self._below(*((a, b) if order < 2 else (b, a)), mask.operands[0], order % 2 == 0, natural=predicate >= 6)
