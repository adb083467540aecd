"""Finds the parts of an application that have nothing to do with each other, such as a copy beside the main work."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ..frontend.algebra import Symbol, variables_in
from ..frontend.ir import DYNAMIC_ROLES, Body, Placeholder, Statement, Use
from ..frontend.parameters import Argument


def _touched(node: ast.AST) -> Iterator[str | Argument]:
    """Yields the variables that some syntax names, and the arguments that it reaches."""
    for part in ast.walk(node):
        content = part.content if isinstance(part, Placeholder) else None
        if isinstance(part, ast.Name) and part.id not in ("range", "float"):
            yield part.id
        elif isinstance(content, Argument):
            yield content
        elif isinstance(content, Use):
            yield content.access.argument
            for inner in (*content.values, *content.where):
                yield from _touched(inner)
        if isinstance(content, Use | Symbol):
            expressions = content.access.expressions() if isinstance(content, Use) else [content]
            yield from (variable.name for variable in variables_in(*expressions) if variable.role in DYNAMIC_ROLES)


def _touched_by(statement: Statement) -> set[str | Argument]:
    return set(_touched(statement.node)).union(*map(_touched_by, (*statement.body, *statement.otherwise)))


def independent_groups(body: Body) -> list[set[Argument]]:
    """Returns the arguments in groups, such that no value flows from one group into another."""
    groups: list[set[str | Argument]] = []
    for touched in map(_touched_by, body.statements):
        joined = touched.union(*(group for group in groups if group & touched))
        groups = [group for group in groups if not group & touched] + [joined]
    return [{item for item in group if isinstance(item, Argument)} for group in groups]
