"""Turns a plain Python helper into the `triton.jit` function that `reduce` and `associative_scan` take."""

from __future__ import annotations

import ast
import contextlib
import textwrap

import triton.language as tl

from ...backends.triton_compat.generated import jit_from_text
from .syntax import Helper


def combiner_of(helper: Helper) -> object:
    """Returns the helper as a `triton.jit` function.

    It is printed afresh as a plain def, because Triton takes no lambda and would read its annotations.
    """
    parameters, names = helper.signature.parameters, {}
    for node in (node for statement in helper.body for node in ast.walk(statement)):
        if isinstance(node, ast.Name) and node.id not in parameters:
            with contextlib.suppress(NameError, ValueError):  # one of its own variables
                value = helper.outer(node.id)
                names[node.id] = tl.constexpr(value) if isinstance(value, int | float) else value
    body = textwrap.indent("\n".join(map(ast.unparse, helper.body)), "    ")
    name = getattr(helper.node, "name", "combine")
    return jit_from_text(f"def {name}({', '.join(parameters)}):\n{body}\n", names)
