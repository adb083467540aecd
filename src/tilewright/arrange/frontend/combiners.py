"""Triton functions made from text."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import linecache
import textwrap
from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl

from .syntax import Helper


def define(text: str, names: Mapping[str, Any]) -> Any:
    """The one function that the text defines. Triton reads its source through `linecache`."""
    filename = f"generated_{hashlib.sha256(text.encode()).hexdigest()[:12]}.py"
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    scope, defined = {"__name__": "generated", "triton": triton, **names}, dict[str, Any]()
    exec(compile(text, filename, "exec"), scope, defined)
    return defined.popitem()[1]


def combiner_of(helper: Helper) -> Any:
    """For `reduce` and `associative_scan`, which cannot inline it. Triton takes no lambda, and reads annotations."""
    parameters, names = helper.signature.parameters, {}
    for node in (node for statement in helper.body for node in ast.walk(statement)):
        if isinstance(node, ast.Name) and node.id not in parameters:
            with contextlib.suppress(NameError, ValueError):  # one of its own variables
                value = helper.outer(node.id)
                names[node.id] = tl.constexpr(value) if isinstance(value, int | float) else value
    body = textwrap.indent("\n".join(map(ast.unparse, helper.body)), "    ")
    name = getattr(helper.node, "name", "combine")
    return triton.jit(define(f"def {name}({', '.join(parameters)}):\n{body}\n", names))
