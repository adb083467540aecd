"""The names of one call of an application or a helper: what each stands for, and what assigning to it does.

A local is only a name for a value while the application is read. It gets a variable in the kernel when the kernel
computes it, or when a loop or a branch assigns it.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import triton.language as tl

from .algebra import Symbol
from .constants import as_constant, is_string
from .emitter import Emitter, name_node
from .expressions import ExpressionReader
from .ir import Use, placeholders_in
from .parameters import Naming
from .syntax import Helper, Origin, assigned_in
from .values import Code, Gathered, View

RESULT = "the result"  # a local that no user can name


@dataclass
class Context:
    """What all frames of one application share."""

    out: Emitter
    naming: Naming
    unread: dict[tuple[int, str], Origin] = field(default_factory=dict)


class Scope(ExpressionReader):
    """Looks up and assigns names. Statements are left to its subclass in `statements.py`."""

    def __init__(self, context: Context, helper: Helper, depth: int) -> None:
        self.out, self._context, self._helper, self._depth = context.out, context, helper, depth
        self.values: dict[str, Any] = {}
        self.outputs: dict[str, Callable[[object], None]] = {}
        self._stores: set[str] = set()  # the outputs that are not a caller's variable
        self._variables: dict[str, str] = {}
        self._constants: set[str] = set()  # the locals that have held a constexpr with no variable
        self._outer_blocks = len(self.out.inside)
        self._assignments = assigned_in(helper.body, helper.outer) + Counter(
            [*helper.signature.parameters, RESULT, RESULT]
        )

    def find(self, name: str) -> Any:
        if name in self.values:
            self._context.unread.pop((id(self), name), None)
            return self.values[name]
        if name in self._assignments:
            raise NameError(f"{name} is read before it is assigned, or is assigned only inside a loop that has ended")
        value = self._helper.outer(name)
        value = value.value if isinstance(value, tl.constexpr) else value
        return self._context.naming.named(value)

    def _variable(self, name: str) -> str:
        if name not in self._variables:
            self._variables[name] = self.out.body.names.fresh("result" if name == RESULT else name)
        return self._variables[name]

    def _bind(self, name: str, value: object, varies: bool = False, constexpr: bool = False) -> None:
        """Assigns a name. `varies` says that the assignment may not run, or may run again."""
        if name in self.outputs:
            return self.outputs[name](value)
        if not name.startswith("_"):
            self._context.unread[id(self), name] = self.out.origin
        if not varies and (constant := self._constant(value, constexpr)) is not None:
            self.values[name] = constant
            self._constants.add(name)
            return
        once = self._assignments[name] == 1
        varies = not once and (varies or len(self.out.inside) > self._outer_blocks)
        if isinstance(value, tuple | list | View | Gathered):
            value = self.out.settle(value, name)
        if not varies and (not isinstance(value, Code) or value.settled):
            self.values[name] = value
            return
        if isinstance(value, tuple) and name == RESULT:
            for position, item in enumerate(value):
                self._bind(f"_{name} {position}", item, varies=True)
            self.values[name] = tuple(self.values[f"_{name} {position}"] for position in range(len(value)))
            return
        value = self.out.code(value)
        if once:  # an unrolled loop runs the assignment again, and the earlier value may still be in use
            self._variables.pop(name, None)
        self.out.assign(self._variable(name), value)
        if once:
            self.out.definitions[self._variable(name)] = value.node
        self.values[name] = Code(name_node(self._variable(name)), value.masks, settled=once)

    def _constant(self, value: object, declared: bool) -> object:
        """Returns a string, or a value that is declared a constexpr, in a form that needs no variable. Else None."""
        blocks = self.out.inside[self._outer_blocks :]
        if not is_string(value) and not (declared and blocks and self.out.body.static_branches.issuperset(blocks)):
            return None
        if not isinstance(value, Code):
            return value if isinstance(value, str | int | float | Symbol) else None
        node = as_constant(value.node, self.out.definitions)
        return node and Code(node, settled=True)

    def _assign(self, target: ast.expr, value: object) -> None:
        if isinstance(target, ast.Name):
            return self._bind(target.id, value)
        if isinstance(target, ast.Tuple | ast.List):
            if isinstance(value, Code):
                names = [self.out.body.names.fresh(getattr(item, "id", "item")) for item in target.elts]
                self.out.emit(ast.Assign([ast.Tuple(list(map(name_node, names)), ast.Load())], value.node))
                value = [Code(name_node(name), settled=True) for name in names]
            if len(items := self.sequence(value)) != len(target.elts):
                raise ValueError(f"{len(items)} values cannot be unpacked into {len(target.elts)}")
            parts = []
            for at, (item, part) in enumerate(zip(target.elts, items, strict=True)):
                earlier = {self._variables.get(node.id) for done in target.elts[:at] for node in _names_in(done)}
                safe = isinstance(part, Code) and not self.outputs.keys() - self._stores
                safe = safe and earlier.isdisjoint(node.id for node in _names_in(part.node))
                parts.append(part if safe else self.out.settle(part, f"new_{getattr(item, 'id', 'item')}"))
            for item, part in zip(target.elts, parts, strict=True):
                self._assign(item, part)
            return
        if not isinstance(place := self.value(target), View | Gathered):
            raise TypeError("only names, parameters and their parts can be assigned. Use ntl.where on a local tile.")
        self.out.store(place, value)

    def _make_assignable(self, statements: list[ast.stmt]) -> list[str]:
        """Gives a variable to each local that these statements assign."""
        names = [name for name in assigned_in(statements, self.find) if name not in self.outputs]
        for name in names:
            self._give_variable(name)
        return names

    def _is_variable(self, name: str, value: object) -> bool:
        return isinstance(value, Code) and getattr(value.node, "id", "") == self._variables.get(name)

    def _give_variable(self, name: str) -> None:
        """Moves a local's value into its own variable of the kernel, so that a block can assign it."""
        value = self.values.get(name)
        assignable = isinstance(value, Code | Symbol | int | float | tuple | View) and not is_string(value)
        if assignable and not self._is_variable(name, value) and name not in self.outputs:
            self._bind(name, value, varies=True)

    def _merge(
        self, names: Sequence[str], first: dict[str, object], second: dict[str, object], test: ast.expr | None = None
    ) -> None:
        """Joins the locals after a loop or a branch. Only masks that name nothing from inside it still hold.

        `test` picks `first` when the kernel is compiled, if the branch is on a constexpr.
        """
        self.values = first | second
        for name in names:
            if self._assignments[name] > 1 and isinstance(value := self.values.get(name), Code):
                masks = dict.fromkeys(m for values in (first, second) for m in getattr(values.get(name), "masks", ()))
                self.values[name] = Code(value.node, tuple(filter(_outlives_its_block, masks)))
        for name in sorted(self._constants & first.keys() & second.keys()):
            a, b = first[name], second[name]
            if a is b or (isinstance(a, str) and a == b) or (self._is_variable(name, a) and self._is_variable(name, b)):
                continue
            if test is None:
                raise TypeError(f"{name} is a string, so only a condition on constexprs can choose it")
            node = ast.IfExp(test, self.out.node(a), self.out.node(b))
            kept = getattr(self.values[name], "masks", ())
            self.values[name] = Code(node, kept, settled=not any(self._is_variable(name, v) for v in (a, b)))


def _names_in(node: ast.AST) -> list[ast.Name]:
    return [part for part in ast.walk(node) if isinstance(part, ast.Name)]


def _outlives_its_block(mask: ast.expr) -> bool:
    uses = [use for use in placeholders_in(mask) if isinstance(use, Use)]
    return not any(use.access.is_dynamic for use in uses) and not _names_in(mask)
