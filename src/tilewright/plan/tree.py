"""Plans, and the paths of guards that lead to them.

A trace yields one `Path`. The runtime merges the paths that have the same `Root` into a decision tree, and each call
walks that tree to a `Plan` or a `Refusal`.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from .binary import Binary, Property
from .expr import Expr
from .values import Form, Layout


@dataclass(frozen=True, slots=True)
class Guard:
    """A question that the host code asked: whether a condition holds, or what a number's exact value is."""

    # "condition", "int" or "float"; "preference" for one that only selects a tuned plan; or "requires_grad", whose
    # expression is the number of a tensor argument.
    kind: str
    expr: Expr
    text: str = field(compare=False)
    origin: str = field(compare=False)  # "kernels.py:14"


@dataclass(frozen=True, slots=True)
class Step:
    """A guard, and the answer that it has on one path."""

    guard: Guard
    value: int | None  # a register's bits; None for a preference's default


@dataclass(frozen=True, slots=True)
class Operand:
    """One value that a launch passes to its kernel."""

    kind: str  # "pointer", "int" or "float"
    value: Expr  # for a pointer, its offset in bytes
    watched: Property = Property.NONE  # the properties that a binary may be specialized on
    memory: int = 0  # the tensor arguments come first, then the buffers, then the workspace


@dataclass(frozen=True, slots=True)
class Variant:
    """One binary for a launch, and the properties that it needs of each operand."""

    binary: Binary
    needs: tuple[Property, ...]
    prepared: bool = False  # it comes from `prepare`, and not from a call


@dataclass(frozen=True, slots=True)
class Launch:
    """One kernel launch. The runtime takes the first variant whose needs the operands meet."""

    kernel: str
    grid: tuple[Expr, ...]
    operands: tuple[Operand, ...]
    variants: tuple[Variant, ...] = field(compare=False)
    source: str  # the identity of what its variants are compiled from

    def with_variants(self, variants: tuple[Variant, ...]) -> Launch:
        """Returns the launch with these variants added, and the most specialized first."""
        known: dict[tuple[Property, ...], Variant] = {}
        for variant in self.variants + variants:
            if variant.prepared or variant.needs not in known:
                known[variant.needs] = variant
        ranked = sorted(known.values(), key=lambda variant: -sum(needs.bit_count() for needs in variant.needs))
        return replace(self, variants=tuple(ranked))


@dataclass(frozen=True, slots=True)
class Plan:
    """What a call does: the buffers that it allocates, the kernels that it launches, and what it returns.

    Plans that differ only in their launches' variants are equal.
    """

    buffers: tuple[Layout, ...]  # those that are returned
    workspace: Expr  # the bytes of the one allocation that holds all temporaries
    launches: tuple[Launch, ...]
    result: Form
    provisional: bool = False  # it was made during a graph capture, untuned, and a later call replaces it


@dataclass(frozen=True, slots=True)
class Refusal:
    """The exception that the host code raised on a path, by the name of its class."""

    type: str
    message: str


@dataclass(frozen=True, slots=True)
class Root:
    """What selects one of a function's trees."""

    target: str
    signature: tuple[Form, ...]
    inputs: int  # the number of registers that the arguments fill
    configuration: str = ""


@dataclass(frozen=True, slots=True)
class Path:
    """One way through the host code: the answers to its guards, and what it then does."""

    root: Root
    steps: tuple[Step, ...]
    leaf: Plan | Refusal


@dataclass(frozen=True, slots=True)
class Declared:
    """One parameter of a function."""

    name: str
    kind: str  # the name of an `inspect.Parameter` kind, in lower case
    default: Form


@dataclass(frozen=True, slots=True)
class Interface:
    """A function's name, docstring and parameters, which is what binding a call needs."""

    name: str
    doc: str
    parameters: tuple[Declared, ...]
