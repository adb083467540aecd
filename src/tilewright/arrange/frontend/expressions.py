"""Reads an application's expressions. What Python can compute now is computed, and the rest becomes Triton."""

from __future__ import annotations

import abc
import ast
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import triton.language as tl

from ...backends.triton_compat.generated import is_from_triton, runs_at_compile_time
from .algebra import Symbol, is_host, is_natural
from .attributes import attribute, subscript
from .derivative import derivative, differentiate
from .emitter import Emitter, masks_of
from .syntax import Helper, helper_of
from .triton_calls import triton_call
from .values import Code, Gathered, Method, View, is_static

_OPERATORS: dict[type, Callable[..., Any]] = {
    getattr(ast, node): getattr(operator, name)
    for node, name in map(
        str.split,
        """Add add,Sub sub,Mult mul,Div truediv,FloorDiv floordiv,Mod mod,Pow pow,LShift lshift,RShift rshift,BitOr or_,
        BitXor xor,BitAnd and_,MatMult matmul,USub neg,UAdd pos,Invert invert,Not not_,Eq eq,NotEq ne,Lt lt,LtE le,
        Gt gt,GtE ge,Is is_,IsNot is_not""".split(","),
    )
}
_OPERATORS |= {ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b}
_ON_SEQUENCES = (len, tuple, list, zip, enumerate, reversed)  # these never look into an item
CallArgument = tuple[Any, ast.expr | None]  # a value, and how the caller wrote it


def _is_computed(value: object) -> bool:
    """Whether only the kernel can know the value."""
    return isinstance(value, Code | View | Gathered | Symbol)


class ExpressionReader(abc.ABC):
    """Evaluates expressions. Names and scopes are left to its subclass in `statements.py`."""

    out: Emitter

    @abc.abstractmethod
    def find(self, name: str) -> Any: ...

    @abc.abstractmethod
    def inline(self, helper: Helper, args: list[CallArgument], kwargs: dict[str, CallArgument]) -> Any: ...

    @abc.abstractmethod
    def closure(self, node: ast.Lambda | ast.FunctionDef) -> Helper: ...

    @abc.abstractmethod
    def comprehension(self, node: ast.ListComp | ast.GeneratorExp) -> tuple[Any, ...]: ...

    def value(self, node: ast.expr) -> Any:
        out = self.out
        match node:
            case ast.Constant(literal):
                return literal
            case ast.Name(name):
                return self.find(name)
            case ast.Attribute(base, name):
                return attribute(out, self.value(base), name)
            case ast.Subscript(base, index):
                return subscript(out, self.value(base), self.value(index))
            case ast.Slice(lower, upper, step):
                return slice(*(part and self.value(part) for part in (lower, upper, step)))
            case ast.Tuple(items) | ast.List(items):
                return tuple(value for value, _ in self._positional(items))
            case ast.BinOp(left, op, right):
                return self.binary(op, self.value(left), self.value(right))
            case ast.UnaryOp(op, operand):
                value = self.value(operand)
                if not _is_computed(value) or (isinstance(value, Symbol) and isinstance(op, ast.USub)):
                    return _OPERATORS[type(op)](value)
                return Code(ast.UnaryOp(op, (value := out.code(value)).node), value.masks)
            case ast.Compare(left, ops, others):
                values = [self.value(part) for part in (left, *others)]
                return functools.reduce(
                    functools.partial(self.binary, ast.BitAnd()), map(self._compare, ops, values, values[1:])
                )
            case ast.BoolOp(op, parts):
                return self._boolean(op, parts)
            case ast.IfExp(test, body, otherwise):
                if not _is_computed(condition := self.value(test)):
                    return self.value(body if condition else otherwise)
                before = len(out.body.uses)
                a, b = out.code(self.value(body)), out.code(self.value(otherwise))
                self._need_no_writes(before)
                return Code(ast.IfExp(out.node(condition), a.node, b.node), tuple(m for m in a.masks if m in b.masks))
            case ast.Call(function, args, keywords):
                return self.call(self.value(function), self._positional(args), self._keywords(keywords))
            case ast.Lambda():
                return self.closure(node)
            case ast.ListComp() | ast.GeneratorExp():
                return self.comprehension(node)
        raise SyntaxError(f"{type(node).__name__} expressions cannot be used in an application")

    def _need_no_writes(self, before: int) -> None:
        if any(use.writes for use in self.out.body.uses[before:]):
            raise SyntaxError("a write cannot be part of a conditional expression. Use an if statement.")

    def sequence(self, value: Any) -> tuple[Any, ...]:
        """Returns the items of a value that is being unpacked or looped over."""
        if _is_computed(value):
            raise TypeError(
                "only a tuple or another sequence that is known before the kernel runs can be unpacked here"
            )
        return tuple(value)

    def _positional(self, nodes: Sequence[ast.expr]) -> list[CallArgument]:
        found: list[CallArgument] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                found += [(item, None) for item in self.sequence(self.value(node.value))]
            else:
                found.append((self.value(node), node))
        return found

    def _keywords(self, keywords: Sequence[ast.keyword]) -> dict[str, CallArgument]:
        found: dict[str, CallArgument] = {}
        for keyword in keywords:
            value = self.value(keyword.value)
            found |= {keyword.arg: (value, keyword.value)} if keyword.arg else {k: (v, None) for k, v in value.items()}
        return found

    def binary(self, op: ast.operator, a: object, b: object) -> Any:
        if not (_is_computed(a) or _is_computed(b)):
            return _OPERATORS[type(op)](a, b)
        if isinstance(a, int | Symbol) and isinstance(b, int | Symbol):
            # Python and Triton round differently below 0.
            divides = isinstance(op, ast.FloorDiv | ast.Mod) and is_natural(a) and is_natural(b) and is_host(b)
            if divides or isinstance(op, ast.Add | ast.Sub | ast.Mult):
                return _OPERATORS[type(op)](a, b)
        if isinstance(op, ast.MatMult):
            raise TypeError("tiles are multiplied with ntl.dot(a, b), not with @")
        if isinstance(op, ast.Pow) and type(b) is int and 0 < b <= 8:
            return functools.reduce(functools.partial(self.binary, ast.Mult()), [self.out.settle(a, "base")] * b)
        a, b = self.out.code(a), self.out.code(b)
        return Code(ast.BinOp(a.node, op, b.node), masks_of(a, b))

    def _compare(self, op: ast.cmpop, a: object, b: object) -> Any:
        if (is_static(a) and is_static(b)) or (isinstance(op, ast.Is | ast.IsNot) and (a is None or b is None)):
            return _OPERATORS[type(op)](a, b)
        a, b = self.out.code(a), self.out.code(b)
        op = {ast.Is: ast.Eq(), ast.IsNot: ast.NotEq()}.get(type(op), op)
        return Code(ast.Compare(a.node, [op], [b.node]), masks_of(a, b))

    def _boolean(self, op: ast.boolop, parts: Sequence[ast.expr]) -> Any:
        """Evaluates `and` or `or`, with Python's short circuit where an operand is known."""
        first = self.value(parts[0])
        if len(parts) == 1 or (not _is_computed(first) and bool(first) == isinstance(op, ast.Or)):
            return first
        before = len(self.out.body.uses)
        rest = self._boolean(op, parts[1:])
        if not _is_computed(first):
            return rest
        self._need_no_writes(before)
        first, rest = self.out.code(first), self.out.code(rest)
        return Code(ast.BoolOp(op, [first.node, rest.node]), masks_of(first, rest))

    def call(self, function: object, args: list[CallArgument], kwargs: dict[str, CallArgument]) -> Any:
        """Inlines a helper, runs a function whose arguments are known, or leaves the call to the kernel."""
        while isinstance(function, functools.partial):
            args = [*((value, None) for value in function.args), *args]
            kwargs = {name: (value, None) for name, value in function.keywords.items()} | kwargs
            function = function.func
        if inspect.ismethod(function) and helper_of(function.__func__):
            args, function = [(function.__self__, None), *args], function.__func__
        if function is derivative:
            return differentiate(self, *(value for value, _ in args))
        if self.out.inlines_jit and is_from_triton(function):
            function = helper_of(getattr(function, "fn", None)) or function
        if helper := helper_of(function):
            return self.inline(helper, args, kwargs)
        values, named = [value for value, _ in args], {name: value for name, (value, _) in kwargs.items()}
        if isinstance(function, Method):
            return function.function(*values, **named)
        if not isinstance(function, Code):
            if not callable(function):
                raise TypeError(f"a {type(function).__name__} cannot be called")
            of_triton, constant = is_from_triton(function), runs_at_compile_time(function)
            if is_static((*values, *named.values())) and (constant or not of_triton) and function is not print:
                return function(*values, **named)
            if function in _ON_SEQUENCES and not any(map(_is_computed, values)):
                return function(*values, **named)
            if function is isinstance:
                return isinstance(*values)
            if function is abs:
                function = tl.abs
            elif not of_triton and function not in (min, max, len, print, range):
                name = getattr(function, "__name__", function)
                raise TypeError(f"{name} cannot take a value that the kernel computes. Use tilewright.language.")
        return triton_call(self.out, function, values, named)
