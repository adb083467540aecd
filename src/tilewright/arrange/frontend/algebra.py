"""`Symbol`, the symbolic integer in which sizes and indices are written, and the algebra on it.

An expression is kept as a sum of products of atoms, in a canonical order, so that equal expressions compare equal. An
atom is a `Variable`, or a `Call` of an operation that is not a polynomial.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Union

from ...errors import ArgumentError

Expr = Union[int, "Symbol"]
# Host code knows these at a launch: a tensor's size or stride, a keyword of the caller's, or a choice of the tuner's.
HOST_ROLES = ("size", "stride", "given", "meta")
serials = itertools.count(1)
# While it is set, an identity numbers fresh symbols in the order in which it meets them.
renumbered: ContextVar[dict[int, int] | None] = ContextVar("renumbered", default=None)


@dataclass(frozen=True, order=True)
class Variable:
    """An unknown integer.

    Its role is one of `HOST_ROLES`, or one that only the kernel knows: "index" (into a level), "program" (a program's
    place in the grid), "lane" (an element's place in a tile), "loop", "value" (computed by the application) or
    "pointer".
    """

    name: str = field(compare=False)
    role: str = field(compare=False)
    constexpr: bool = field(default=False, compare=False)
    lower: int | None = field(default=None, compare=False)
    upper: int | None = field(default=None, compare=False)
    power_of_two: bool = field(default=False, compare=False)
    extent: Expr | None = field(default=None, compare=False)  # an index is below it, and not negative
    serial: int = field(default=0, compare=False)  # tells apart those that have no name yet
    key: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", f"{self.name}:{self.role}:{self.serial}:{key_of(self.extent)}")


@dataclass(frozen=True)
class Call:
    """An operation that sums and products cannot express, such as a division."""

    op: str = field(compare=False)  # a name in OPERATIONS, or "lookup"
    operands: tuple[Expr, ...] = field(compare=False)
    key: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", f"{self.op}({','.join(map(key_of, self.operands))})")


Atom = Variable | Call
Product = tuple[Atom, ...]


class Symbol:
    """A symbolic integer.

    A `constexpr` one is given by keyword at each launch, and is a constant in the kernel. A `meta` one is picked by
    the tuner, among the powers of two within its bounds (32 to 1024 unless they are given).
    """

    __slots__ = ("key", "terms")
    terms: tuple[tuple[Product, int], ...]
    key: str

    def __init__(
        self,
        name: str,
        constexpr: bool | None = None,
        meta: bool | None = None,
        lower_bound: int | None = None,
        upper_bound: int | None = None,
        power_of_two: bool | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.isidentifier():
            raise ArgumentError(f"a Symbol's name must be like a variable's, not {name!r}")
        if lower_bound is not None and upper_bound is not None and lower_bound > upper_bound:
            raise ArgumentError(f"{name} has a lower bound of {lower_bound}, above its upper bound of {upper_bound}")
        options = bool(constexpr or meta), lower_bound, upper_bound, bool(meta) and power_of_two is not False
        variable = Variable(name, "meta" if meta else "given", *options)
        self.terms, self.key = (((variable,), 1),), variable.key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbol) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return show(self, _plain)

    def _identified_by(self) -> object:
        return [(count, [_described(atom) for atom in factors]) for factors, count in self.terms]

    def __add__(self, other: Expr) -> Expr:
        return _sum((*self.terms, *terms_of(other))) if isinstance(other, int | Symbol) else NotImplemented

    def __mul__(self, other: Expr) -> Expr:
        if not isinstance(other, int | Symbol):
            return NotImplemented
        pairs = itertools.product(self.terms, terms_of(other))
        return _sum((tuple(sorted(p + q, key=_KEY)), m * n) for (p, m), (q, n) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Expr) -> Expr:
        return self + -other

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    def __pow__(self, exponent: int) -> Expr:
        return product([self] * exponent) if isinstance(exponent, int) and exponent >= 0 else NotImplemented

    def __floordiv__(self, other: Expr) -> Expr:
        return call("floordiv", self, other) if isinstance(other, int | Symbol) else NotImplemented

    def __rfloordiv__(self, other: int) -> Expr:
        return call("floordiv", other, self) if isinstance(other, int) else NotImplemented

    def __mod__(self, other: Expr) -> Expr:
        return call("mod", self, other) if isinstance(other, int | Symbol) else NotImplemented

    def __rmod__(self, other: int) -> Expr:
        return call("mod", other, self) if isinstance(other, int) else NotImplemented


def _described(atom: Atom) -> object:
    """Returns what identifies an atom in a cache key."""
    if isinstance(atom, Call):
        return atom.op, atom.operands
    numbers = renumbered.get()
    serial = atom.serial and numbers is not None and numbers.setdefault(atom.serial, len(numbers) + 1)
    return f"{atom.name} {atom.role} {serial} {atom.constexpr} {atom.lower} {atom.upper} {atom.power_of_two}"


def block_size(lower_bound: int | None = None, upper_bound: int | None = None) -> Symbol:
    """Returns a fresh meta symbol, whose value the tuner picks."""
    (variable,) = variables_in(Symbol("BLOCK_SIZE", meta=True, lower_bound=lower_bound, upper_bound=upper_bound))
    return of(replace(variable, serial=next(serials)))


_KEY = operator.attrgetter("key")


def key_of(expr: Expr | None) -> str:
    return expr.key if isinstance(expr, Symbol) else str(expr)


# Returns each product with its coefficient. A constant has the empty product.
def terms_of(expr: Expr) -> tuple[tuple[Product, int], ...]:
    return expr.terms if isinstance(expr, Symbol) else (((), expr),) if expr else ()


# Returns the expression that consists of one atom.
def of(atom: Atom) -> Symbol:
    symbol = Symbol.__new__(Symbol)
    symbol.terms, symbol.key = (((atom,), 1),), atom.key
    return symbol


def atom_of(expr: Expr) -> Atom | None:
    """Returns the atom that an expression consists of, or None if it is more than that."""
    terms = terms_of(expr)
    return terms[0][0][0] if len(terms) == 1 and len(terms[0][0]) == 1 and terms[0][1] == 1 else None


def _sum(terms: Iterable[tuple[Product, int]]) -> Expr:
    totals: dict[str, tuple[Product, int]] = {}
    for factors, count in terms:
        key = "*".join(map(_KEY, factors))
        totals[key] = factors, count + totals.get(key, ((), 0))[1]
    keys = sorted(key for key, (_, count) in totals.items() if count)
    if keys in ([], [""]):
        return totals[""][1] if keys else 0
    symbol = Symbol.__new__(Symbol)
    symbol.terms = tuple(totals[key] for key in keys)
    symbol.key = "+".join(key if totals[key][1] == 1 and key else f"{totals[key][1]}*{key}" for key in keys)
    return symbol


# Multiplies expressions, arrays or traced sizes, without starting from a factor of 1.
def product(factors: Iterable[Any]) -> Any:
    result: Any = 1
    for factor in factors:
        result = factor if type(result) is int and result == 1 else result * factor
    return result


def split(expr: Expr, wanted: Callable[[Product], bool]) -> tuple[Expr, Expr]:
    """Returns the sum of the terms that are wanted, and the sum of the rest."""
    terms = terms_of(expr)
    return _sum(term for term in terms if wanted(term[0])), _sum(term for term in terms if not wanted(term[0]))


def atoms_in(expr: Expr) -> Iterator[Atom]:
    for factors, _ in terms_of(expr):
        for atom in factors:
            yield atom
            for operand in atom.operands if isinstance(atom, Call) else ():
                yield from atoms_in(operand)


def variables_in(*exprs: Expr) -> list[Variable]:
    return list(dict.fromkeys(atom for expr in exprs for atom in atoms_in(expr) if isinstance(atom, Variable)))


def is_host(expr: Expr) -> bool:
    """Whether host code can compute it before the launch."""
    return all(variable.role in HOST_ROLES for variable in variables_in(expr))


# Whether it is a `tl.constexpr` in the kernel.
def is_constexpr(expr: Expr) -> bool:
    def constant(atom: Atom) -> bool:
        if isinstance(atom, Variable):
            return atom.constexpr
        return atom.op in ("padded", "fixed") or all(map(is_constexpr, atom.operands))

    return all(constant(atom) for factors, _ in terms_of(expr) for atom in factors)


def is_natural(expr: Expr) -> bool:
    """Whether it is plain from its form that it is never negative."""

    def natural(atom: Atom) -> bool:
        if isinstance(atom, Variable):
            return atom.role != "stride" and (atom.lower or 0) >= 0
        return atom.op == "padded" or (
            atom.op != "lookup" and (any if atom.op == "max" else all)(map(is_natural, atom.operands))
        )

    return all(count > 0 and all(map(natural, factors)) for factors, count in terms_of(expr))


# Returns the next power of two, since Triton's tiles have no other sizes.
def padded(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


OPERATIONS: dict[str, Callable[..., Any]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "cdiv": lambda a, b: (a + b - 1) // b,
    "max": max,
    "padded": padded,  # these two are constants in a kernel, whatever their operand is
    "fixed": lambda a: a,
}


def divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """`q` and `r` with `a == q * b + r`, where `q` takes the terms that `b` divides."""
    if len(terms_of(b)) != 1:
        return (1, 0) if a == b and b != 0 else (0, a)
    ((divisor, scale),) = terms_of(b)
    quotient, rest = [], []
    for factors, count in terms_of(a):
        left = list(factors)
        for atom in divisor:
            if atom in left:
                left.remove(atom)
        if len(left) == len(factors) - len(divisor) and count % scale == 0:
            quotient.append((tuple(left), count // scale))
        else:
            rest.append((factors, count))
    return _sum(quotient), _sum(rest)


# Applies one of `OPERATIONS`, and simplifies the result where it can.
def call(op: str, *operands: Expr) -> Expr:
    a, b = operands[0], operands[-1]
    if op != "lookup" and all(isinstance(operand, int) for operand in operands):
        if op in ("floordiv", "mod", "cdiv") and b == 0:
            return 0  # as along an empty dimension, which has no element to find
        return int(OPERATIONS[op](*operands))
    if op in ("floordiv", "mod", "cdiv"):
        quotient, rest = divide(a, b)
        if rest == 0 or (quotient != 0 and is_natural(rest) and is_natural(quotient)):
            return (quotient if op != "mod" else 0) + (call(op, rest, b) if rest != 0 else 0)
    if (op == "max" and is_natural(a - b)) or (op == "fixed" and is_constexpr(a)):
        return a
    return a if op == "padded" and _is_power_of_two(a) else of(Call(op, operands))


def _is_power_of_two(expr: Expr) -> bool:
    if len(terms := terms_of(expr)) != 1 or padded(terms[0][1]) != terms[0][1]:
        return False
    return all(atom.power_of_two if isinstance(atom, Variable) else atom.op == "padded" for atom in terms[0][0])


# Computes an expression from the values of its atoms, which may be of any type with `+` and `*`.
def evaluate(expr: Expr, value_of: Callable[[Atom], Any]) -> Any:
    total: Any = 0
    for position, (factors, count) in enumerate(terms_of(expr)):
        term = product((*map(value_of, factors), *[count] * (count != 1)))
        total = total + term if position else term
    return total


def substitution(replacement: Callable[[Variable], Expr | None]) -> Callable[[Expr], Expr]:
    """A function that replaces variables, and remembers its work."""
    known: dict[str, Expr] = {}

    def atom_value(atom: Atom) -> Expr:
        if atom.key not in known:
            if isinstance(atom, Call):
                known[atom.key] = call(atom.op, *map(apply, atom.operands))
            elif (found := replacement(atom)) is not None:
                known[atom.key] = found
            else:
                known[atom.key] = of(atom if atom.extent is None else replace(atom, extent=apply(atom.extent)))
        return known[atom.key]

    def apply(expr: Expr) -> Expr:
        result: Expr = evaluate(expr, atom_value)
        return result

    return apply


def substitute(expr: Expr, values: Mapping[Variable, Expr]) -> Expr:
    return substitution(values.get)(expr)


def value_range(expr: Expr) -> tuple[Expr, Expr] | None:
    """Returns the least and the greatest value over all indices, as host expressions, if they can be found."""
    low: Expr = 0
    high: Expr = 0
    for factors, count in terms_of(expr):
        if all(is_host(of(atom)) for atom in factors):
            least = most = product(map(of, factors))
        else:
            ranges = [found for atom in factors if (found := _range_of_atom(atom))]
            if len(ranges) < len(factors) or (len(factors) > 1 and not all(is_natural(r[0]) for r in ranges)):
                return None
            least, most = product(r[0] for r in ranges), product(r[1] for r in ranges)
        low, high = low + count * (least if count > 0 else most), high + count * (most if count > 0 else least)
    return low, high


def _range_of_atom(atom: Atom) -> tuple[Expr, Expr] | None:
    if is_host(of(atom)):
        return of(atom), of(atom)
    if isinstance(atom, Variable):
        return (0, atom.extent - 1) if atom.extent is not None and is_host(atom.extent) else None
    if atom.op not in ("floordiv", "mod") or not is_host(atom.operands[1]):
        return None
    # What is divided is an index within its bounds, or else its element is masked by those.
    inner, divisor = value_range(atom.operands[0]), atom.operands[1]
    return (0, divisor - 1) if atom.op == "mod" else inner and (0, call("floordiv", inner[1], divisor))


def show(expr: Expr, name_of: Callable[[Atom], str]) -> str:
    """Prints an expression as Python. `name_of` must give text that binds as tightly as a name."""
    text = ""
    for factors, count in sorted(terms_of(expr), key=lambda term: (term[1] < 0, not term[0], -len(term[0]))):
        names = [name_of(atom) for atom in sorted(factors, key=lambda atom: is_host(of(atom)))]
        term = " * ".join(names + [str(abs(count))] * (abs(count) != 1 or not names))
        text += f" {'-' if count < 0 else '+'} {term}" if text else "-" * (count < 0) + term
    return text or "0"


def _plain(atom: Atom) -> str:
    return atom.name if isinstance(atom, Variable) else f"{atom.op}({', '.join(map(repr, atom.operands))})"
