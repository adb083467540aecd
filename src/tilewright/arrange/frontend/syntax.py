"""Finds the syntax tree of a user's function, and works out which names it assigns and reads."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import linecache
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

Definition = ast.FunctionDef | ast.Lambda
_Stack = tuple[Definition, ...]  # the helpers that are being looked into
# Asking these of a parameter does not read its elements.
_DESCRIBING = ("shape", "ndim", "size", "dtype", "source", "offsets", "mask")


@dataclass(frozen=True, slots=True)
class Origin:
    """A line of the user's source, for error messages."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {linecache.getline(self.file, self.line).strip()}"


@dataclass(frozen=True, eq=False)
class Helper:
    """An application, or a plain Python function that it calls. Its body is inlined into the kernel."""

    node: Definition
    file: str
    signature: inspect.Signature
    outer: Callable[[str], object]  # finds a name that is not its own, or raises NameError

    @property
    def body(self) -> list[ast.stmt]:
        if isinstance(self.node, ast.Lambda):
            return [ast.copy_location(ast.Return(self.node.body), self.node.body)]
        return self.node.body


@functools.lru_cache(maxsize=64)
def _definitions(text: str) -> list[Definition]:
    return [node for node in ast.walk(ast.parse(text)) if isinstance(node, Definition)]


def _definition(function: types.FunctionType) -> Definition:
    code = function.__code__
    found = []
    for node in _definitions("".join(linecache.getlines(code.co_filename, function.__globals__))):
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        if first == code.co_firstlineno and getattr(node, "name", "<lambda>") == code.co_name:
            found.append(node)
    if len(found) > 1 and hasattr(code, "co_positions"):  # lambdas that share a line
        spans = set(code.co_positions())
        found = [
            n
            for n in found
            if isinstance(b := n.body, ast.expr) and (b.lineno, b.end_lineno, b.col_offset, b.end_col_offset) in spans
        ]
    if len(found) != 1:
        raise TypeError(f"the source of {code.co_name} cannot be found. Write it as a def, in a file or a notebook.")
    return found[0]


def helper_of(function: object) -> Helper | None:
    """Returns a user's plain Python function as a `Helper`, and None for anything else."""
    if isinstance(function, Helper):
        return function
    if not isinstance(function, types.FunctionType) or str(function.__module__).startswith("triton."):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def outer(name: str) -> object:
        if name in cells:
            return cells[name].cell_contents
        if name in function.__globals__ or hasattr(builtins, name):
            return function.__globals__.get(name, getattr(builtins, name, None))
        raise NameError(f"name {name!r} is not defined")

    signature = inspect.signature(function, follow_wrapped=False)
    return Helper(_definition(function), function.__code__.co_filename, signature, outer)


def _own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Walks the nodes, without entering the functions that they define."""
    for node in nodes:
        yield node
        if not isinstance(node, Definition):
            yield from _own_nodes(ast.iter_child_nodes(node))


def has_return(statements: Iterable[ast.stmt]) -> bool:
    return any(isinstance(node, ast.Return) for node in _own_nodes(statements))


def _callee(node: ast.expr, find: Callable[[str], object]) -> object:
    """Returns the function that a name or a dotted name refers to, if that is known without running anything."""
    if isinstance(node, ast.Attribute):
        base = _callee(node.value, find)
        return getattr(base, node.attr, None) if isinstance(base, types.ModuleType | type) else None
    try:
        return find(node.id) if isinstance(node, ast.Name) else None
    except (NameError, ValueError):
        return None


def _output_arguments(statements: list[ast.stmt], find: Callable[[str], object], within: _Stack) -> Iterator[ast.Name]:
    """Yields the names that the statements pass as outputs of helpers."""
    for node in _own_nodes(statements):
        if not isinstance(node, ast.Call):
            continue
        function, given = _callee(node.func, find), 0
        while isinstance(function, functools.partial):
            given, function = given + len(function.args), function.func
        if (helper := helper_of(function)) and helper.node not in within:
            positional = zip(list(helper.signature.parameters)[given:], node.args, strict=False)
            passed = (*positional, *((keyword.arg, keyword.value) for keyword in node.keywords))
            outputs = outputs_of(helper, within)
            yield from (value for name, value in passed if name in outputs and isinstance(value, ast.Name))


def assigned_in(statements: list[ast.stmt], find: Callable[[str], object]) -> Counter[str]:
    """Counts how often each name is assigned, directly or as the output of a helper."""
    direct = (n for n in _own_nodes(statements) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    return Counter(node.id for node in (*direct, *_output_arguments(statements, find, ())))


@functools.lru_cache(maxsize=1024)
def _names(statement: ast.stmt) -> tuple[list[ast.Name], list[ast.Name], list[ast.Name]]:
    """Returns the names that a statement assigns, those whose values it reads, and those that it updates in place."""
    nodes = list(ast.walk(statement))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    described = {node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr in _DESCRIBING}
    return (
        [name for name in names if isinstance(name.ctx, ast.Store)],
        [name for name in names if isinstance(name.ctx, ast.Load) and name not in described],
        [node.target for node in nodes if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name)],
    )


def outputs_of(helper: Helper, within: _Stack = ()) -> set[str]:
    """Returns the parameters that a helper assigns and never reads. Assigning one reaches the caller."""
    passed = set(_output_arguments(helper.body, helper.outer, (*within, helper.node)))
    assigned, read = {name.id for name in passed}, set[str]()
    for stored, loaded, updated in map(_names, helper.body):
        assigned.update(name.id for name in stored)
        read.update(name.id for name in (*loaded, *updated) if name not in passed)
    return (assigned - read) & helper.signature.parameters.keys()


def _mentions(node: ast.AST, name: str, context: type[ast.expr_context]) -> bool:
    return any(isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, context) for n in ast.walk(node))


def _reads_first(statements: Iterable[ast.stmt], name: str) -> bool | None:
    """True if the statements may read a name before they assign it, False if they surely assign it first."""
    for node in statements:
        match node:
            case ast.If(test, body, otherwise):
                outcomes = _reads_first(body, name), _reads_first(otherwise, name)
                if _mentions(test, name, ast.Load) or any(outcomes):
                    return True
                if outcomes == (False, False):
                    return False
            case ast.For(target, header, body) | ast.While((_ as target) as header, body):
                if _mentions(header, name, ast.Load) or (
                    not _mentions(target, name, ast.Store) and _reads_first(body, name)
                ):
                    return True
            case ast.AugAssign(target) if _mentions(target, name, ast.Store):
                return True
            case _:
                binders = (n.target for n in ast.walk(node) if isinstance(n, ast.comprehension))
                if not any(_mentions(binder, name, ast.Store) for binder in binders):
                    if _mentions(node, name, ast.Load):
                        return True
                    if not isinstance(node, ast.FunctionDef) and _mentions(node, name, ast.Store):
                        return False
    return None


def is_read_after(loop: ast.stmt, name: str, body: list[ast.stmt]) -> bool:
    """Whether the value that a name has when a loop ends may be read. `body` is that of the loop's function."""

    def after(statements: list[ast.stmt]) -> bool | None:
        for position, node in enumerate(statements):
            if not any(part is loop for part in ast.walk(node)):
                continue
            found = None
            if node is not loop and isinstance(node, ast.If | ast.For | ast.While):
                found = after(node.body if any(loop in ast.walk(part) for part in node.body) else node.orelse)
                if found is None and not isinstance(node, ast.If) and _reads_first([node], name):
                    return True  # in the next turn of a loop around it
            return _reads_first(statements[position + 1 :], name) if found is None else found
        return None

    closures = (node for node in _own_nodes(body) if isinstance(node, Definition))
    free = (node for node in closures if name not in (parameter.arg for parameter in node.args.args))
    return bool(after(body)) or any(_mentions(n, name, ast.Load) and not _mentions(n, name, ast.Store) for n in free)
