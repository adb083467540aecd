"""The calls that one `prepare` allows, as a bundle records them and the runtime checks them (`specs.cpp`)."""

from __future__ import annotations

from dataclasses import dataclass

from .values import Form

Extent = int | str  # a fixed size or stride, or the name of a Dim


@dataclass(frozen=True, slots=True)
class Bounds:
    """A `tw.Dim`."""

    name: str
    min: int
    max: int | None
    multiple_of: int


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A `tw.Spec`. Its dtype is in the signature."""

    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...] | str  # or "contiguous", or "any"
    own_memory: bool


@dataclass(frozen=True, slots=True)
class NumberSpec:
    """An int or a float."""

    value: Extent | None  # a fixed number's bits, the name of a Dim, or None for any


@dataclass(frozen=True, slots=True)
class PreparedRange:
    """The specs of one `prepare`, for one combination of dtypes."""

    configuration: str
    signature: tuple[Form, ...]
    dims: tuple[Bounds, ...]
    specs: tuple[TensorSpec | NumberSpec, ...]  # for each tensor and number, in the order of their registers
    strict: bool = False  # a call must lie in one of its function's ranges
    tuned: bool = False  # it was tuned ahead, so the JIT makes no more plans for it
    workspace: int | None = None  # no call needs more bytes of it than this; None if there is no bound
