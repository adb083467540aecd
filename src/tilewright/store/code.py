"""Reads Python code for `identity.py`: its source, the names that it uses, and those that it writes to."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import textwrap
from collections.abc import Iterator
from types import CodeType

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_MUTATORS = frozenset("add append appendleft clear extend insert pop popitem remove setdefault update".split())


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def names_in(code: CodeType) -> frozenset[str]:
    """Returns the names of all the globals and attributes that the code mentions."""
    return frozenset(name for part in _with_nested(code) for name in part.co_names)


@functools.lru_cache(maxsize=4096)
def globals_in(code: CodeType) -> frozenset[str]:
    """Returns the globals that the code reads. `x.shape` is no use of a global named `shape`."""
    instructions = (instruction for part in _with_nested(code) for instruction in dis.get_instructions(part))
    return frozenset(step.argval for step in instructions if step.opname in _GLOBAL_LOADS)


@functools.lru_cache(maxsize=4096)
def source_of(code: CodeType, filename: str) -> str:
    """Returns the code's text, or else its bytecode. `filename` is for the cache: equal code may be in two files."""
    try:
        return inspect.getsource(code)
    except (OSError, SyntaxError):  # typed at a prompt
        constants = [source_of(c, filename) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
        return f"{code.co_code.hex()} {code.co_names} {constants}"


def _updated(node: ast.AST) -> ast.expr | None:
    """Returns what a statement or a call changes in place, if anything."""
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return node.value
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATORS:
        return node.func.value
    return None


def updated_in(code: CodeType) -> set[str]:
    """Returns the outer variables and the attributes that the code updates, as it would a memo, a log or a counter."""
    try:
        tree = ast.parse(textwrap.dedent(source_of(code, code.co_filename)))
    except SyntaxError:  # a lambda amid other text, or no source
        return set()
    outer, found = globals_in(code) | set(code.co_freevars), set()
    for node in ast.walk(tree):
        target = _updated(node)
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(node, ast.Global | ast.Nonlocal):
            found.update(node.names)
        elif isinstance(target, ast.Name) and target.id in outer:
            found.add(target.id)
        elif isinstance(target, ast.Attribute):
            found.add(target.attr)
    return found
