"""Values that Triton knows when it compiles, though the reader does not: those that follow from constexprs.

Triton makes a tensor of whatever is assigned to a variable, which fails for a string and spoils a size. So where a
branch on a constexpr assigns such a value, it stays an expression: `"ieee" if PRECISION == 2 else "tf32"`.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Mapping

from .algebra import Symbol, is_constexpr
from .ir import Element, Placeholder, Reference, Use
from .values import Code

_OPERATIONS = (ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.UnaryOp)


def as_constant(node: ast.expr, definitions: Mapping[str, ast.expr]) -> ast.expr | None:
    """Returns an equal expression that Triton evaluates when it compiles, or None if there is none.

    `definitions` has the value of each variable that is assigned only once.
    """
    match node:
        case ast.Constant() | Placeholder(content=Element() | Reference()):
            return node
        case Placeholder(content=Symbol() as symbol):
            return node if is_constexpr(symbol) else None
        case Placeholder(content=Use("load", access)):
            return node if access.argument.declared.constexpr else None
        case ast.Attribute(ast.Name(name), "dtype") if name in definitions:
            return node
        case ast.Name(name) if name in definitions:
            return as_constant(definitions[name], definitions)
    if not isinstance(node, _OPERATIONS):
        return None
    operands = {
        child: as_constant(child, definitions) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)
    }
    if None in operands.values():
        return None
    result = copy.copy(node)
    for name, value in ast.iter_fields(node):
        setattr(
            result, name, [operands.get(v, v) for v in value] if type(value) is list else operands.get(value, value)
        )
    return result


def is_string(value: object) -> bool:
    """Whether it is a string, or a choice that may give one."""
    match value:
        case Code(node) | ast.Constant(node):
            return is_string(node)
        case ast.IfExp(_, body, otherwise):
            return is_string(body) or is_string(otherwise)
    return isinstance(value, str)
