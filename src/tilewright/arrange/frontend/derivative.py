"""Differentiates a function of scalars while an application is read. `tw.elementwise` gets its gradients here.

The function is inlined like any helper, into statements that are kept aside. They are then emitted one by one, and
before each assignment comes that of its tangent: the derivative of the value with respect to one argument. Branches and
loops stay as they are, and carry the tangents beside the values.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ...errors import CompileError
from .emitter import Emitter, name_node
from .ir import Placeholder, Statement
from .syntax import Origin, helper_of
from .values import Code


class Reader(Protocol):
    """What is needed here of the `ExpressionReader` that has met a call of `derivative`."""

    out: Emitter

    def call(self, function: object, args: list[Any], kwargs: dict[str, Any]) -> Any: ...

    def binary(self, op: ast.operator, a: object, b: object) -> Any: ...


def derivative(function: Callable[..., Any], position: int, like: Any, *arguments: Any) -> Any:
    """In an application, returns the derivative of `function(*arguments)` with respect to one of the arguments.

    It has the shape and the dtype of the tile `like`.
    """
    raise TypeError("derivative can only be called in an application")


def _quotient(a: Any, b: Any) -> Any:
    return 1 / b, -(a / b) / b


def _greater(a: Any, b: Any) -> Any:
    share = tl.where(a == b, 0.5, (a > b).to(a.dtype))
    return share, 1 - share


def _logistic(x: Any) -> Any:
    small = tl.exp(-tl.abs(x))
    return small / ((1 + small) * (1 + small))


# The derivative of each function or operator by each of its arguments. The names are Triton's, libdevice's and `ast`'s.
_TABLE: dict[str, Callable[..., Any]] = {
    "Add add": lambda a, b: (1, 1),
    "Sub sub": lambda a, b: (1, -1),
    "Mult mul": lambda a, b: (b, a),
    "Div fdiv div_rn fast_dividef": _quotient,
    "Mod fmod": lambda a, b: (1, -libdevice.trunc(a / b)),
    "USub": lambda x: -1,
    "fma": lambda a, b, c: (b, a, 1),
    "abs": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "copysign": lambda a, b: (libdevice.copysign(a * 0 + 1, a) * libdevice.copysign(a * 0 + 1, b), 0),
    "maximum max": _greater,
    "minimum min": lambda a, b: _greater(-a, -b),
    "clamp": lambda x, low, high: ((x >= low) & (x <= high), x < low, x > high),
    "exp expm1 fast_expf": lambda x: tl.exp(x),
    "exp2": lambda x: tl.exp2(x) * 0.6931471805599453,
    "exp10": lambda x: libdevice.exp10(x) * 2.302585092994046,
    "log fast_logf": lambda x: 1 / x,
    "log1p": lambda x: 1 / (1 + x),
    "log2": lambda x: 1.4426950408889634 / x,
    "log10": lambda x: 0.4342944819032518 / x,
    "pow": lambda a, b: (
        tl.where(b == 0, 0, b * libdevice.pow(a, b - 1)),
        tl.where(a == 0, 0, libdevice.pow(a, b) * tl.log(a)),
    ),
    "sqrt sqrt_rn": lambda x: 0.5 / tl.sqrt(x),
    "rsqrt": lambda x: -0.5 / (x * tl.sqrt(x)),
    "cbrt": lambda x: 1 / (3 * libdevice.cbrt(x) ** 2),
    "hypot": lambda a, b: (a / libdevice.hypot(a, b), b / libdevice.hypot(a, b)),
    "sigmoid": _logistic,
    "sin": lambda x: tl.cos(x),
    "cos": lambda x: -tl.sin(x),
    "tan": lambda x: 1 + libdevice.tan(x) ** 2,
    "asin": lambda x: 1 / tl.sqrt(1 - x * x),
    "acos": lambda x: -1 / tl.sqrt(1 - x * x),
    "atan": lambda x: 1 / (1 + x * x),
    "atan2": lambda a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "sinh": lambda x: libdevice.cosh(x),
    "cosh": lambda x: libdevice.sinh(x),
    "tanh": lambda x: 4 * _logistic(2 * x),
    "asinh": lambda x: 1 / tl.sqrt(x * x + 1),
    "acosh": lambda x: 1 / tl.sqrt(x * x - 1),
    "atanh": lambda x: 1 / (1 - x * x),
    "erf": lambda x: tl.exp(-x * x) * 1.1283791670955126,
    "erfc": lambda x: tl.exp(-x * x) * -1.1283791670955126,
    "erfinv": lambda x: tl.exp(libdevice.erfinv(x) ** 2) * 0.886226925452758,
}
_SLOPES = {name: slopes for names, slopes in _TABLE.items() for name in names.split()}
# These are constant between their steps, or give integers or bools.
_FLAT = """floor ceil trunc rint round nearbyint llrint isnan isinf isfinited finitef signbit zeros_like Compare BoolOp
FloorDiv BitAnd BitOr BitXor LShift RShift Invert Not""".split()


def _chained(slope: Any, tangent: Any) -> Any:
    """A zero wins over an infinity. Otherwise `1 / (1 + exp(-x))` would have NaNs where it is flat."""
    return tl.where((slope == 0) | (tangent == 0), 0, slope * tangent)


@triton.jit
def tangent_of_cast(value, tangent):  # type: ignore[no-untyped-def]
    if value.dtype.is_floating():
        return tangent
    else:
        return tl.zeros_like(tangent)


def _parts(node: ast.expr) -> tuple[str, list[ast.expr]]:
    """Returns the name of what an expression does, and the values that it does that to."""
    match node:
        case ast.BinOp(left, op, right):
            return type(op).__name__, [left, right]
        case ast.UnaryOp(op, operand):
            return type(op).__name__, [operand]
        case ast.IfExp(test, body, otherwise):
            return "where", [test, body, otherwise]
        case ast.Call(function, args, keywords):
            given = [*args, *(keyword.value for keyword in keywords)]
            if isinstance(function, ast.Attribute):
                return function.attr, [function.value, *given]
            return function.content.value.__name__ if isinstance(function, Placeholder) else ast.unparse(
                function
            ), given
        case ast.Attribute(_, "dtype" | "shape" | "type" | "numel"):
            return "Constant", []
    return type(node).__name__, [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]


def _assignments(statements: Sequence[Statement]) -> Iterator[tuple[str, ast.expr]]:
    for statement in statements:
        yield from _assigned(statement.node)
        yield from _assignments([*statement.body, *statement.otherwise])


def _assigned(node: ast.stmt) -> list[tuple[str, ast.expr]]:
    """Returns the variables that a statement assigns, each with the expression that it comes from."""
    match node:
        case ast.AugAssign(ast.Name(name), op, value):
            return [(name, ast.BinOp(name_node(name), op, value))]
        case ast.Assign([target], value):
            return [(part.id, value) for part in ast.walk(target) if isinstance(part, ast.Name)]
    return []


class _Tangents:
    """Emits statements again, with a tangent for each variable that depends on the argument."""

    def __init__(self, reader: Reader, statements: Sequence[Statement], argument: str, zero: Code) -> None:
        self._reader, self._out, self._zero = reader, reader.out, zero
        assignments = list(_assignments(statements))
        self._names = {argument: self._out.body.names.fresh(f"d_{argument}")}
        while found := [name for name, value in assignments if name not in self._names and self._depends(value)]:
            self._names |= {name: self._out.body.names.fresh(f"d_{name}") for name in dict.fromkeys(found)}
        self._out.assign(self._names[argument], self._tile(1))

    def _depends(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Name):
            return node.id in self._names
        name, operands = _parts(node)
        return name not in _FLAT and any(map(self._depends, operands))

    def _call(self, function: object, *args: object) -> Any:
        return self._reader.call(function, [(value, None) for value in args], {})

    def _tile(self, value: object) -> Code:
        """Gives a value the shape and the dtype of every tangent, since a loop cannot change those of a variable."""
        total = self._reader.binary(ast.Add(), self._zero, value)
        return Code(self._out.call(tl.cast, total, Code(ast.Attribute(self._zero.node, "dtype", ast.Load()))))

    def of(self, node: ast.expr) -> Code:
        """Returns the tangent of an expression."""
        if not self._depends(node):
            return self._zero
        if isinstance(node, ast.Name):
            return Code(name_node(self._names[node.id]))
        name, operands = _parts(node)
        keywords = {keyword.arg for keyword in getattr(node, "keywords", ())}
        if name == "where" and not keywords:
            return Code(self._out.call(tl.where, Code(operands[0]), *map(self.of, operands[1:])))
        if name in ("to", "cast") and "bitcast" not in keywords:
            return Code(self._out.call(tangent_of_cast, Code(node), self.of(operands[0])))
        count = _SLOPES[name].__code__.co_argcount if name in _SLOPES else 0
        if (
            not count
            or len(operands) < count
            or keywords - {"propagate_nan"}
            or any(map(self._depends, operands[count:]))
        ):
            raise CompileError(
                f"the derivative of {'a bitcast' if 'bitcast' in keywords else name} is not known here. Give the "
                f"function its backward pass with @function.gradient.\n  {self._out.origin}"
            )
        slopes = self._call(_SLOPES[name], *(self._tile(Code(operand)) for operand in operands[:count]))
        total = self._zero
        for slope, operand in zip(slopes if count > 1 else (slopes,), operands, strict=False):
            if self._depends(operand):
                term = self._call(_chained, self._tile(slope), self.of(operand))
                total = self._reader.binary(ast.Add(), total, term)
        return total

    def emit(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            self._out.origin = statement.origin
            for name, value in _assigned(statement.node):
                if name in self._names:
                    self._out.assign(self._names[name], self._tile(self.of(value)))
            again = self._out.emit(statement.node)
            for block, into in ((statement.body, again.body), (statement.otherwise, again.otherwise)):
                with self._out.within(again, into):
                    self.emit(block)


def differentiate(reader: Reader, function: object, position: int, like: object, *arguments: object) -> Code:
    """Reads a call of `derivative`."""
    out, origin = reader.out, reader.out.origin
    zero = out.settle(Code(out.call(tl.zeros_like, like)), "zero")
    # Each gets a variable of its own, since two arguments may be one value.
    given = [out.settle(Code(out.node(value)), "x") for value in arguments]
    with out.aside() as statements:
        returned = reader.call(function, [(value, None) for value in given], {})
        if helper := helper_of(function):  # so that an error in what it returns names its own last line
            out.origin = Origin(helper.file, helper.body[-1].lineno)
        result = out.settle(Code(out.node(returned)), "y")
    tangents = _Tangents(reader, statements, given[position].node.id, zero)
    tangents.emit(statements)
    out.origin = origin
    return tangents.of(result.node)
