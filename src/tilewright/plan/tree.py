"""Plans, and the paths that lead to them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from .binary import Binary, Property
from .expr import Expr
from .values import Form, Layout


@dataclass(frozen=True, slots=True)
class Guard:
    kind: str  # "condition", "int", "float", or "preference" for one that only selects a tuned plan
    expr: Expr
    text: str = field(compare=False)
    origin: str = field(compare=False)  # "kernels.py:14"


@dataclass(frozen=True, slots=True)
class Step:
    guard: Guard
    value: int | None  # a register's bits; None for a preference's default


@dataclass(frozen=True, slots=True)
class Operand:
    kind: str  # "pointer", "int" or "float"
    value: Expr  # for a pointer, its offset in bytes
    watched: Property = Property.NONE
    memory: int = 0  # the tensor arguments come first, then the buffers, then the workspace


@dataclass(frozen=True, slots=True)
class Variant:
    binary: Binary
    needs: tuple[Property, ...]
    prepared: bool = False


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: str
    grid: tuple[Expr, ...]
    operands: tuple[Operand, ...]
    variants: tuple[Variant, ...] = field(compare=False)
    source: str  # the identity of what its variants are compiled from

    def with_variants(self, variants: tuple[Variant, ...]) -> Launch:
        known: dict[tuple[Property, ...], Variant] = {}
        for variant in self.variants + variants:
            if variant.prepared or variant.needs not in known:
                known[variant.needs] = variant
        ranked = sorted(known.values(), key=lambda variant: -sum(needs.bit_count() for needs in variant.needs))
        return replace(self, variants=tuple(ranked))


@dataclass(frozen=True, slots=True)
class Plan:
    """Plans that differ in their variants alone are equal."""

    buffers: tuple[Layout, ...]
    workspace: Expr
    launches: tuple[Launch, ...]
    result: Form
    provisional: bool = False


@dataclass(frozen=True, slots=True)
class Refusal:
    type: str
    message: str


@dataclass(frozen=True, slots=True)
class Root:
    """Selects one of a function's trees."""

    target: str
    signature: tuple[Form, ...]
    inputs: int  # registers
    configuration: str = ""


@dataclass(frozen=True, slots=True)
class Path:
    root: Root
    steps: tuple[Step, ...]
    leaf: Plan | Refusal


@dataclass(frozen=True, slots=True)
class Declared:
    name: str
    kind: str  # the name of an `inspect.Parameter` kind, in lower case
    default: Form


@dataclass(frozen=True, slots=True)
class Interface:
    name: str
    doc: str
    parameters: tuple[Declared, ...]
