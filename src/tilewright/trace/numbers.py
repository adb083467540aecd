"""Symbolic numbers: what host code gets for a size, a stride or a scalar argument while it is traced.

Arithmetic on one builds an expression (`plan/expr.py`). A branch on one asks the oracle and records a guard. Anything
else, such as `int()` or `range()`, specializes it: the plan is then guarded on its exact value.
"""

from __future__ import annotations

import builtins
import dis
import functools
import numbers
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal, TypeGuard

from .. import _native
from ..plan.expr import INT64_MAX, INT64_MIN, ONE, Expr, build, constant, show
from .recorder import Recorder, current, untraceable


class Symbolic:
    """A number whose value only a call knows. It is valid during the trace that made it."""

    __slots__ = ("_expr", "_recorder")
    _traced = True
    __array_ufunc__ = None  # makes NumPy's scalars defer to the methods here

    def __init__(self, expr: Expr, recorder: Recorder) -> None:
        self._expr, self._recorder = expr, recorder

    def _specialized(self) -> Any:
        """Returns the plain value, and guards the plan on it."""
        expr = expr_of(self)
        return expr.value if expr.op == "constant" else self._recorder.pin(expr)

    def __bool__(self) -> bool:
        return bool(_binary("ne", self, 0))

    def __int__(self) -> int:
        return int(self._specialized())

    def __float__(self) -> float:
        return float(self._specialized())

    def __hash__(self) -> int:
        return hash(self._specialized())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._specialized(), digits)

    def __format__(self, specification: str) -> str:
        """Formats the value. In the message of an error it shows the expression, so as not to specialize."""
        expr = self._recorder.resolve(self._expr)
        if expr.op != "constant":
            stale = self._recorder is not _native.recorder.get()
            if stale or (not self._recorder.oracle.is_single(expr) and _is_raising()):
                return show(expr)
        return format(self._specialized(), specification)

    def __repr__(self) -> str:
        return format(self)

    def __pos__(self) -> Any:
        return self * 1

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return select(self <= 0, 0 - self, self)

    def __divmod__(self, other: Scalar) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Scalar) -> Any:
        return other // self, other % self

    def __deepcopy__(self, memo: object) -> Symbolic:
        return self

    def __copy__(self) -> Symbolic:
        return self

    def __getattr__(self, name: str) -> Any:
        """Serves the other methods of `int` and `float` by specializing."""
        if name.startswith("_") or not hasattr(float if self._expr.real else int, name):
            raise AttributeError(f"a number has no attribute {name!r}")
        return getattr(self._specialized(), name)

    if TYPE_CHECKING:  # the operators themselves are added at the end of this module

        def _operator(self, other: Scalar) -> Any: ...

        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _operator
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _operator
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _operator
        __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _operator
        __lt__ = __le__ = __gt__ = __ge__ = _operator


@functools.lru_cache(maxsize=2)  # one for int and one for float
def _torch_subclass(plain: type, symbolic: str) -> type:
    return type(plain.__name__, (plain, getattr(sys.modules["torch"], symbolic)), {})


def _apparent_class(plain: type, symbolic: str) -> type:
    """Returns the `__class__` that makes `isinstance(n, int)` or `isinstance(n, float)` true.

    PyTorch's argument parser specializes or rejects a number unless it seems to be a `torch.SymInt` or
    `torch.SymFloat`, so the class derives from that too while PyTorch is in use.
    """
    return _torch_subclass(plain, symbolic) if getattr(_native.recorder.get(), "watches_torch", False) else plain


class SymInt(Symbolic):
    """A symbolic integer in the range of int64."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _apparent_class(int, "SymInt")

    def __index__(self) -> int:
        return int(self)

    def __invert__(self) -> Any:
        return -1 - self

    def __floor__(self) -> Any:
        return +self

    __ceil__ = __trunc__ = __floor__

    def bit_length(self) -> Any:
        return wrap(build("bit_length", expr_of(self)))


class SymBool(SymInt):
    """A symbolic condition. Combining it with `&` and `|` adds no guard; taking its truth adds one."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return bool

    def _specialized(self) -> bool:
        return bool(self)

    def __bool__(self) -> bool:
        return self._recorder.decide(expr_of(self))


class SymUnsigned(SymInt):
    """An int of 2**63 or more. A kernel can be given it, but any arithmetic specializes it."""

    __slots__ = ()

    def _specialized(self) -> int:
        return int(super()._specialized()) % 2**64

    def bit_length(self) -> Any:
        return 64


class SymFloat(Symbolic):
    """A symbolic float64."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _apparent_class(float, "SymFloat")

    def __floor__(self) -> Any:
        return wrap(build("floor", expr_of(self)))

    def __ceil__(self) -> Any:
        return wrap(build("ceil", expr_of(self)))

    def __trunc__(self) -> Any:
        return select(_binary("lt", self, 0), self.__ceil__(), self.__floor__())

    def __int__(self) -> int:
        return int(self.__trunc__())


Size = int | SymInt  # any integer of host code: a size, a stride or an int argument
Scalar = int | float | Symbolic
Condition = bool | SymBool

# The prefixes of the bytecode instructions that consume the value of an expression.
_ENDS_AN_EXPRESSION = ("RAISE", "STORE", "RETURN", "POP", "JUMP", "YIELD")


def _is_raising() -> bool:
    """Whether the host code is building the message of a `raise` or an `assert`."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "tilewright.trace.tracer":
        later = (step.opname for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
        if next((name for name in later if name.startswith(_ENDS_AN_EXPRESSION)), "") == "RAISE_VARARGS":
            return True
        frame = frame.f_back
    return False


# These look at `type(value)`, since `isinstance` believes `__class__`.
def is_symbolic(value: object) -> TypeGuard[Symbolic]:
    return issubclass(type(value), Symbolic)


def is_integer(value: object) -> bool:
    return issubclass(type(value), (int, SymInt, numbers.Integral))


def is_number(value: object) -> bool:
    return issubclass(type(value), (int, Symbolic, numbers.Real))


def last_known(value: Scalar) -> Expr:
    """Returns a number's expression, even after its trace has ended."""
    if is_symbolic(value):
        return value._recorder.resolve(value._expr)
    return constant(int(value) if is_integer(value) else float(value))


def expr_of(value: Scalar) -> Expr:
    """Returns a number's expression. A symbolic one must belong to the running trace."""
    expr = last_known(value)
    if expr.op != "constant" and is_symbolic(value) and value._recorder is not _native.recorder.get():
        raise untraceable(f"{show(expr)} was kept from an earlier trace", "Host code must not store its values.")
    return expr


def wrap(expr: Expr, boolean: bool = False) -> Any:
    """Returns the number for an expression: a plain one if the guards so far fix its value, else a symbolic one."""
    if expr.op != "constant":
        expr = current().resolve(expr)
    if expr.op == "constant":
        return bool(expr.value) if boolean else expr.value
    return (SymBool if boolean else SymFloat if expr.real else SymInt)(expr, current())


def specialize(value: Any) -> Any:
    """Returns the value with each symbolic number in it made plain, and guards the plan on those numbers."""
    if is_symbolic(value):
        return value._specialized()
    if isinstance(value, tuple | list):
        items = [specialize(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else items if isinstance(value, list) else tuple(items)
    return value


def guard(condition: Condition, text: str, promised: bool = False) -> bool:
    """Returns `bool(condition)`, and records the guard under `text` for messages.

    A `promised` condition is taken as true without asking the oracle. Calls are still held to it.
    """
    return bool(current().decide(expr_of(condition), text, promised) if is_symbolic(condition) else condition)


def _fits_register(value: Scalar) -> bool:
    """Whether the runtime can compute with the number as an int64 or a float64."""
    if is_symbolic(value):
        return type(value) is not SymUnsigned
    return not is_integer(value) or INT64_MIN <= int(value) <= INT64_MAX


def _as_float(expr: Expr) -> Expr:
    return expr if expr.real else build("to_float", expr)


def select(condition: Condition, if_true: Scalar, if_false: Scalar) -> Any:
    """Returns one of two numbers without a guard, like `tl.where`. An int beside a float becomes a float."""
    if not is_symbolic(condition):
        return if_true if condition else if_false
    a, b = expr_of(if_true), expr_of(if_false)
    return wrap(build("select", expr_of(condition), *((_as_float(a), _as_float(b)) if a.real or b.real else (a, b))))


def extreme(name: Literal["min", "max"], values: tuple[Scalar, ...]) -> Any:
    """Returns the `min` or `max` of some numbers without a guard."""

    def pair(a: Scalar, b: Scalar) -> Any:
        if not (is_symbolic(a) or is_symbolic(b)) or not (_fits_register(a) and _fits_register(b)):
            return getattr(builtins, name)(a, b)
        if is_integer(a) and is_integer(b):
            return wrap(build(name, expr_of(a), expr_of(b)))
        return select(b < a if name == "min" else a < b, b, a)

    return functools.reduce(pair, values)


def _negated(condition: Expr) -> Expr:
    return build("bit_xor", condition, ONE)


def _compare(name: str, a: Expr, b: Expr) -> Expr:
    """Writes any of Python's six comparisons with the runtime's "equal" and "less than"."""
    if name in ("gt", "ge"):
        name, a, b = "l" + name[1], b, a
    if name == "ne":
        return _negated(_compare("eq", a, b))
    if a.real:
        return build("bit_or", build("flt", a, b), build("feq", a, b)) if name == "le" else build("f" + name, a, b)
    return _negated(build("lt", b, a)) if name == "le" else build(name, a, b)


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# From Python's name for an operator to the runtime's.
_INT_OPERATIONS = {name: name for name in ("add", "sub", "mul", "floordiv", "mod")} | {
    "and": "bit_and",
    "or": "bit_or",
    "xor": "bit_xor",
    "lshift": "shift_left",
    "rshift": "shift_right",
}
_FAST_OPERATORS = ("add", "sub", "mul")
_FLOAT_OPERATIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv", "pow": "fpow"}


def _binary(name: str, left: Scalar, right: Scalar) -> Any:
    """Applies Python's operator `__name__`. Where the runtime has no such operation, it specializes both sides."""
    if name in _FAST_OPERATORS and type(left) is SymInt and type(right) in (SymInt, int) and _fits_register(right):
        # Most of a long trace is spent here.
        a = expr_of(left)
        return wrap(a if name == "mul" and type(right) is int and right == 1 else build(name, a, expr_of(right)))
    if not (is_number(left) and is_number(right)):
        return NotImplemented
    plain = getattr(operator, f"__{name}__")
    if name in _COMPARISONS and type(left) is SymInt and not is_symbolic(right) and not _fits_register(right):
        return plain(0, right)
    if not (_fits_register(left) and _fits_register(right)):
        return plain(specialize(left), specialize(right))
    a, b = expr_of(left), expr_of(right)
    if name == "pow" and not a.real and not b.real:
        if not 0 <= (exponent := specialize(right)) < 64:
            return plain(specialize(left), exponent)
        return functools.reduce(operator.mul, [left] * exponent, 1)
    if a.real or b.real or name == "truediv":
        a, b = _as_float(a), _as_float(b)
    if name in _COMPARISONS:
        return wrap(_compare(name, a, b), boolean=True)
    op = (_FLOAT_OPERATIONS if a.real else _INT_OPERATIONS).get(name)
    if op is None or a.op == b.op == "constant":
        return plain(specialize(left), specialize(right))
    if name in ("floordiv", "mod", "truediv") and not _is_positive(b) and right == 0:
        raise ZeroDivisionError("division by zero")
    both_bool = all(issubclass(type(value), bool | SymBool) for value in (left, right))
    return wrap(build(op, a, b), boolean=both_bool and op.startswith("bit_"))


def _is_positive(expr: Expr) -> bool:
    if expr.op == "constant":
        return bool(expr.value > 0)
    return expr.op == "max" and any(map(_is_positive, expr.operands))


def _method(name: str, reflected: bool) -> Callable[[Symbolic, Scalar], Scalar]:
    return lambda self, other: _binary(name, other, self) if reflected else _binary(name, self, other)


for _name in (*_COMPARISONS, *_INT_OPERATIONS, *_FLOAT_OPERATIONS):
    setattr(Symbolic, f"__{_name}__", _method(_name, False))
    if _name not in _COMPARISONS:
        setattr(Symbolic, f"__r{_name}__", _method(_name, True))
