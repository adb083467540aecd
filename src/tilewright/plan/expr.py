"""Expressions over a call's sizes, strides and scalars. Guards, grids and kernel arguments are made of them.

They mean what they do in the runtime (`runtime/src/program.cpp`): int64 with overflow as an error, and float64.
"""

from __future__ import annotations

import contextlib
import math
import operator
import struct
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from ..errors import LimitError

Number = int | float
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


class Leaf(Protocol):
    """A hashable description of an unknown number."""

    @property
    def label(self) -> str: ...
    @property
    def real(self) -> bool: ...
    @property
    def natural(self) -> bool: ...


@dataclass(frozen=True, slots=True)
class Input:
    """A number that the runtime reads from a call's arguments into a register."""

    register: int
    label: str  # for messages, such as "x.shape[0]"
    real: bool = False  # a float64, and not an int64
    natural: bool = False  # never negative


class Expr:
    """A node of an expression. Make one with `constant`, `leaf` or `build`.

    Nodes are interned, so equal expressions are one object and `is` compares them.
    """

    __slots__ = ("__weakref__", "boolean", "natural", "op", "operands", "real", "value")
    op: str  # "constant", "leaf", or a key of OPERATIONS
    operands: tuple[Expr, ...]
    value: Any  # a constant's number, or a leaf's description
    real: bool  # it is a float64
    natural: bool  # it is never negative
    boolean: bool  # it is 0 or 1

    def __repr__(self) -> str:
        return show(self)


def signed(value: int) -> int:
    """Returns the int64 with the low 64 bits of a value."""
    return (value + 2**63) % 2**64 - 2**63


def bits_of(value: Number) -> int:
    """Returns the bits that a register holds for a value, as an int64."""
    return int(struct.unpack("<q", struct.pack("<d", value))[0]) if isinstance(value, float) else signed(value)


def _bucket(state: int, size: int) -> int:
    """Mixes a size's next power of two into a hash, so that one guard can select a tuning bucket."""
    product = (state ^ next_power_of_2(size).bit_length()) * 0x9E3779B97F4A7C15 % 2**64
    return signed(product ^ product >> 32)


def next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length() if value > 0 else 0


OPERATIONS: dict[str, Callable[..., Number]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "shift_left": lambda a, b: a << min(b, 64),
    "shift_right": operator.rshift,
    "next_power_of_2": next_power_of_2,
    "bit_length": int.bit_length,
    "eq": lambda a, b: int(a == b),
    "lt": lambda a, b: int(a < b),
    "select": lambda condition, a, b: a if condition else b,
    "bucket": _bucket,
    "to_float": float,
    "floor": math.floor,
    "ceil": math.ceil,
    "fadd": operator.add,
    "fsub": operator.sub,
    "fmul": operator.mul,
    "fdiv": operator.truediv,
    "fpow": math.pow,
    "feq": lambda a, b: int(a == b),
    "flt": lambda a, b: int(a < b),
}
_REAL = frozenset(("to_float", "fadd", "fsub", "fmul", "fdiv", "fpow"))
_COMPARISONS = frozenset(("eq", "lt", "feq", "flt"))
_BITWISE = frozenset(("bit_and", "bit_or", "bit_xor"))
_COMMUTATIVE = _BITWISE | {"add", "mul", "min", "max", "eq"}
_KEEP_NATURAL = _BITWISE | {"add", "mul", "floordiv", "mod", "min", "shift_left", "shift_right"}

_interned: weakref.WeakValueDictionary[tuple[object, ...], Expr] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def _intern(key: tuple[object, ...], operands: tuple[Expr, ...], value: object, *flags: bool) -> Expr:
    with _interning:
        expr = _interned.get(key)
        if expr is None:
            expr = _interned[key] = Expr()
            expr.op, expr.operands, expr.value = str(key[0]), operands, value
            expr.real, expr.natural, expr.boolean = flags
        return expr


def _checked(value: Number) -> Number:
    if isinstance(value, int) and not INT64_MIN <= value <= INT64_MAX:
        raise LimitError(f"an integer in the host code overflows 64 bits: {value}")
    return value


def constant(value: Number) -> Expr:
    if isinstance(value, float):
        return _intern(("constant", "real", bits_of(value)), (), float(value), True, False, False)
    return _intern(("constant", _checked(value)), (), int(value), False, value >= 0, value in (0, 1))


def leaf(description: Leaf) -> Expr:
    """Returns the expression for an unknown number, such as an `Input`."""
    return _intern(("leaf", description), (), description, description.real, description.natural, False)


ZERO, ONE = constant(0), constant(1)


def apply(op: str, *values: Number) -> Number:
    """Computes an operation on plain numbers. What the runtime would refuse raises `LimitError`."""
    try:
        return _checked(OPERATIONS[op](*values))
    except (ArithmeticError, ValueError) as error:
        raise LimitError(f"the host code cannot compute {op}{values}: {error}") from None


def build(op: str, *operands: Expr) -> Expr:
    """Returns the expression for an operation, with constants folded and simple identities applied."""
    if all(operand.op == "constant" for operand in operands):
        return constant(apply(op, *(operand.value for operand in operands)))
    if op in _COMMUTATIVE and operands[0].op == "constant":
        operands = operands[::-1]
    if simpler := _simplify(op, *operands):
        return simpler
    values = operands[1:] if op == "select" else operands
    gives_an_operand = op in _BITWISE or op in ("select", "min", "max")
    boolean = op in _COMPARISONS or (gives_an_operand and all(value.boolean for value in values))
    natural = (
        boolean
        or op in ("next_power_of_2", "bit_length")
        or (any if op == "max" else all)(value.natural for value in values) * (op in _KEEP_NATURAL or gives_an_operand)
    )
    real = op in _REAL or (op == "select" and values[0].real)
    return _intern((op, *operands), operands, None, real, bool(natural), boolean)


def _simplify(op: str, a: Expr, b: Expr | None = None, c: Expr | None = None) -> Expr | None:
    """Returns a simpler equivalent of an operation, or None. `build` has put any constant on the right."""
    if b is None:
        return None
    if op == "select":
        return (b if a.value else c) if a.op == "constant" else b if b is c else None
    if a is b:
        return {"eq": ONE, "lt": ZERO, "sub": ZERO, "min": a, "max": a, "bit_and": a, "bit_or": a}.get(op)
    if b.op != "constant" or b.real:
        return None
    if b is ZERO and op in ("add", "sub", "bit_or", "bit_xor", "shift_left", "shift_right"):
        return a
    if (b is ZERO and op in ("mul", "bit_and")) or (b is ONE and op == "mod"):
        return ZERO
    if b is ONE and op in ("mul", "floordiv"):
        return a
    if b is ONE and a.boolean and op in ("bit_and", "bit_or"):
        return a if op == "bit_and" else ONE
    if a.natural and b.value <= 0 and (op in ("lt", "min", "max") or (op == "eq" and b.value < 0)):
        return {"min": b, "max": a}.get(op, ZERO)
    if op == "sub" and b.value != INT64_MIN:
        return build("add", a, constant(-b.value))
    if op == "add" and b is ONE and (smeared := _smeared_operand(a)):
        return build("next_power_of_2", build("add", smeared, ONE))
    inner = a.operands[1] if len(a.operands) == 2 and a.operands[1].op == "constant" else None
    if inner and op == a.op and op in ("add", "mul", "bit_xor"):
        with contextlib.suppress(LimitError):  # the two constants may overflow together where the whole does not
            return build(op, a.operands[0], build(op, inner, b))
    if inner and a.op == "mul" and op in ("floordiv", "mod") and b.value and inner.value % b.value == 0:
        return ZERO if op == "mod" else build("mul", a.operands[0], build("floordiv", inner, b))
    return None


def _smeared_operand(expr: Expr) -> Expr | None:
    """Returns `n` if the expression is `n |= n >> 1` up to `n |= n >> 32`, as in `triton.next_power_of_2`."""
    for shift in (32, 16, 8, 4, 2, 1):
        if expr.op != "bit_or" or expr.operands[1] is not build("shift_right", expr.operands[0], constant(shift)):
            return None
        expr = expr.operands[0]
    return expr


def postorder(roots: Iterable[Expr], done: Container[Expr] = ()) -> Iterator[Expr]:
    """Yields each expression under the roots once, operands first, and skips those in `done`."""
    seen: set[Expr] = set()
    for root in roots:
        stack = [(root, False)]
        while stack:
            expr, expanded = stack.pop()
            if expanded:
                yield expr
            elif expr not in seen and expr not in done:
                seen.add(expr)
                stack.append((expr, True))
                stack.extend((operand, False) for operand in reversed(expr.operands))


class Evaluator:
    """Computes the values of expressions for one call, given what is in each register."""

    def __init__(self, inputs: list[Any]) -> None:
        self.inputs = inputs
        self._values: dict[Expr, Any] = {}

    def __call__(self, root: Expr) -> Any:
        values = self._values
        for expr in postorder((root,), values):
            if expr.operands:
                values[expr] = apply(expr.op, *(values[operand] for operand in expr.operands))
            else:
                values[expr] = expr.value if expr.op == "constant" else self.inputs[expr.value.register]
        return values[root]


# Each operation's symbol in Python, and its precedence.
_INFIX = {
    **dict.fromkeys(("add", "fadd"), ("+", 6)),
    **dict.fromkeys(("sub", "fsub"), ("-", 6)),
    **dict.fromkeys(("mul", "fmul"), ("*", 7)),
    **dict.fromkeys(("eq", "feq"), ("==", 1)),
    **dict.fromkeys(("lt", "flt"), ("<", 1)),
    "floordiv": ("//", 7),
    "fdiv": ("/", 7),
    "mod": ("%", 7),
    "shift_left": ("<<", 5),
    "shift_right": (">>", 5),
    "bit_and": ("&", 4),
    "bit_xor": ("^", 3),
    "bit_or": ("|", 2),
}


def show(expr: Expr, outer_precedence: int = 0, depth: int = 8) -> str:
    """Returns the expression as Python would write it, for messages."""
    if not expr.operands:
        return repr(expr.value) if expr.op == "constant" else str(expr.value.label)
    if depth == 0:
        return "..."
    if expr.op not in _INFIX:
        return f"{expr.op}({', '.join(show(operand, 0, depth - 1) for operand in expr.operands)})"
    (a, b), (symbol, precedence) = expr.operands, _INFIX[expr.op]
    if expr.op == "bit_xor" and b is ONE and a.op in ("eq", "lt"):
        (a, b), symbol, precedence = a.operands, "!=" if a.op == "eq" else ">=", 1
    if expr.op == "add" and b.op == "constant" and INT64_MIN < b.value < 0:
        b, symbol = constant(-b.value), "-"
    if a.op == "constant" and symbol in ("<", ">="):
        a, b, symbol = b, a, ">" if symbol == "<" else "<="
    text = f"{show(a, precedence + (precedence == 1), depth - 1)} {symbol} {show(b, precedence + 1, depth - 1)}"
    return f"({text})" if precedence < outer_precedence else text
