"""Prints index expressions for `printer.py`. Each is named once, and outside loops if it does not depend on them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from ..frontend.algebra import (
    Atom,
    Call,
    Expr,
    Variable,
    atom_of,
    call,
    is_constexpr,
    is_host,
    is_natural,
    of,
    show,
    terms_of,
    variables_in,
)
from ..frontend.ir import DYNAMIC_ROLES, Names

_WIDTH = 108  # of a line, before it is indented


@dataclass(frozen=True)
class KernelParameter:
    """A parameter of the printed kernel."""

    name: str
    kind: str  # "pointer", "descriptor", "offsets", "scalar", "fixed scalar", "number" or "constant"
    of: Hashable  # an argument's name, a `Parameter` or an expression


def is_dynamic(expr: Expr) -> bool:
    return any(variable.role in DYNAMIC_ROLES for variable in variables_in(expr))


def _assignment(name: str, value: str) -> list[str]:
    """Returns the lines of an assignment. A long sum or conjunction takes a line for each part."""
    node: Any = ast.parse(value, mode="eval").body
    kind: Any = type(getattr(node, "op", None))
    sign, parts = {ast.Add: "+", ast.BitAnd: "&"}.get(kind), list[ast.expr]()
    if len(name) + len(value) <= _WIDTH or not sign:
        return [f"{name} = {value}"]
    while isinstance(node, ast.BinOp) and isinstance(node.op, kind):
        parts, node = [node.right, *parts], node.left
    texts = [ast.unparse(part) for part in (node, *parts)]
    texts = [text if sign == "+" or text.isidentifier() else f"({text})" for text in texts]
    return [f"{name} = (", f"    {texts[0]}", *(f"    {sign} {text}" for text in texts[1:]), ")"]


class Indexer:
    """Prints expressions, and collects the assignments and the kernel parameters that they need.

    With `wide`, indices have 64 bits.
    """

    def __init__(self, names: Names, wide: bool) -> None:
        self.names, self.wide = names, wide
        self.slots: dict[tuple[str, Hashable], KernelParameter] = {}
        self.programs: list[str] = []
        self.hoisted: list[str] = []  # for before the outermost statement that is being printed
        self.local: list[str] = []  # for just before the innermost one
        self.forget: set[Hashable] = set()
        self._named: dict[Hashable, str] = {}

    def slot(self, kind: str, key: Hashable, hint: str) -> str:
        """Returns the name of a kernel parameter, which is declared on its first use."""
        if (kind, key) not in self.slots:
            self.slots[kind, key] = KernelParameter(self.names.fresh(hint), kind, key)
        return self.slots[kind, key].name

    def named(self, key: Hashable, hint: str, text: Callable[[], str], dynamic: bool = False) -> str:
        """Returns a variable that holds `text()`, which is assigned the first time that `key` is asked for."""
        if key not in self._named:
            value = text()
            if not value.isidentifier():
                name = self.names.fresh(hint)
                (self.local if dynamic else self.hoisted).extend(_assignment(name, value))
                value = name
            self._named[key] = value
            self.forget.update([key] * dynamic)
        return self._named[key]

    def end_block(self, kept: set[Hashable]) -> None:
        """Forgets the names that were made inside a loop or a branch."""
        for key in self.forget - kept:
            del self._named[key]
        self.forget &= kept

    def text(self, expr: Expr) -> str:
        return self._named.get(expr) or show(expr, self._atom)

    def factor(self, expr: Expr) -> str:
        """Returns text that is safe beside any operator."""
        text = self.text(expr)
        return text if text.isidentifier() or text.isdigit() or atom_of(expr) else f"({text})"

    def index(self, expr: Expr, hint: str) -> str:
        """Returns a name for the expression, unless it is as short as one."""
        if isinstance(expr, int) or atom_of(expr) or is_host(expr):
            return self.factor(expr)
        return self.named(expr, hint, lambda: show(expr, self._atom), is_dynamic(expr))

    def shape(self, sizes: tuple[Expr, ...]) -> str:
        return f"({', '.join(self.text(call('padded', size)) for size in sizes)}{',' * (len(sizes) == 1)})"

    def _widened(self, text: str) -> str:
        return f"tl.cast({text}, tl.int64)" if self.wide else text

    def _atom(self, atom: Atom) -> str:
        expr = of(atom)
        if is_constexpr(expr):
            return self.slot("constant", expr, _hint(atom))
        if is_host(expr) and (
            isinstance(atom, Variable) or atom.op == "max" or not all(map(is_natural, atom.operands))
        ):
            name = self.slot("number", expr, _hint(atom))
            return self.named(("wide", expr), f"{name}_64", lambda: self._widened(name))
        if isinstance(atom, Call):
            return self.named(expr, _hint(atom), lambda: self._call(atom), is_dynamic(expr))
        if atom.role == "program":
            return self.programs[int(atom.name)]
        if atom.role == "lane":
            axis, rank = map(int, atom.name.split())
            lanes = f"tl.arange(0, {self.text(atom.extent or 1)}){'.to(tl.int64)' * self.wide}"
            spread = f"{lanes}[{', '.join(':' if other == axis else 'None' for other in range(rank))}]"
            hint = ("columns", "rows", "planes")[min(rank - 1 - axis, 2)]
            return self.named(expr, hint, lambda: spread) if rank > 1 else lanes
        return self._widened(atom.name)

    def _call(self, atom: Call) -> str:
        a, b = atom.operands[0], atom.operands[-1]
        if atom.op == "lookup":
            name = variables_in(a)[0].name
            batch = self.index(atom.operands[1], "batch")
            place = f"{self.slot('offsets', name, f'{name}_offsets')} + {batch}"
            return f"tl.load({place}, ({batch} >= 0) & ({batch} <= {self.text(b)}), 0)"
        if atom.op in ("cdiv", "max"):
            return f"tl.{'cdiv' if atom.op == 'cdiv' else 'maximum'}({self.text(a)}, {self.text(b)})"
        if atom.op not in ("floordiv", "mod"):
            raise TypeError("the size of a tile must be known before the kernel runs")
        return f"{self.index(a, 'flat')} {'//' if atom.op == 'floordiv' else '%'} {self.factor(b)}"


def _hint(atom: Atom) -> str:
    """Returns a readable name for an atom's variable."""
    if isinstance(atom, Variable):
        return atom.name
    own = [variable.name for variable in variables_in(atom.operands[0]) if is_host(of(variable))]
    stem = own[0] if own and len(terms_of(atom.operands[0])) == 1 and is_host(of(atom)) else ""
    if is_constexpr(of(atom)):
        return f"{stem or 'size'}_{atom.op if atom.op in ('padded', 'fixed') else 'part'}".upper()
    kind = {"cdiv": "tiles", "floordiv": "quotient", "mod": "remainder", "max": "length", "lookup": "start"}[atom.op]
    return f"{stem}_{kind}" if stem else kind
