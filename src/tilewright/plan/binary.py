"""Targets, and the compiled kernels that a backend makes for them."""

from __future__ import annotations

import enum
import hashlib
from dataclasses import dataclass, field
from functools import cached_property

from .traits import Traits


@dataclass(frozen=True, slots=True)
class Target:
    """An architecture to compile for, such as cuda:90. It names no particular device."""

    backend: str
    architecture: int | str
    warp_size: int
    traits: Traits = field(default_factory=Traits, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.backend}:{self.architecture}"


class Property(enum.IntFlag):
    """What a binary may assume of an integer or a pointer. These are Triton's specializations."""

    NONE = 0
    MULTIPLE_OF_16 = 1
    ONE = 2
    FITS_32_BITS = 4

    @classmethod
    def of(cls, value: int) -> Property:
        """Returns all the properties that a value has."""
        return cls((value % 16 == 0) | (value == 1) << 1 | (-(2**31) <= value < 2**31) << 2)


@dataclass(frozen=True, slots=True)
class TensorMap:
    """What the runtime needs, besides a tensor's layout, to encode a TMA descriptor for it."""

    box: tuple[int, ...]  # the block's shape, innermost first
    element_type: int  # a CUtensorMapDataType
    element_bytes: int
    swizzle: int
    fill_nan: bool


@dataclass(frozen=True, slots=True)
class Parameter:
    """One entry of the list that the driver is given.

    `type` is a scalar's ("i32", "u1", "bf16" and so on), "pointer", "tensor_map", or one of two pointers that take
    no operand: "scratch" and "null".
    """

    type: str
    operand: int = 0
    name: str = ""
    map: TensorMap | None = None


@dataclass(frozen=True, slots=True)
class KernelMetadata:
    """What the runtime must know to launch a binary."""

    symbol: str
    parameters: tuple[Parameter, ...]
    writes: tuple[int, ...]  # the operands that it may write through
    threads: int
    shared_bytes: int = 0
    scratch_bytes: int = 0  # for each block
    cluster: int = 1
    cooperative: bool = False
    dependent: bool = False  # it may start before the previous launch has ended
    indirect: bool = False  # it may also write through addresses that it makes from data
    least_driver: int = 0  # the oldest version of the driver that loads it
    registers: int = 0  # 0 where unknown
    work: int = 0  # on a CPU, roughly the operations of one program; 0 if there is no known bound
    settings: str = ""  # its constexprs and options, such as "BLOCK=64, num_warps=4"; only shown


@dataclass(frozen=True)
class Binary:
    """One specialization of a kernel, compiled for one target."""

    target: str
    image: bytes
    metadata: KernelMetadata

    @cached_property
    def digest(self) -> str:
        """The name under which a bundle stores it, once however many plans launch it."""
        return hashlib.sha256(f"{self.target}{self.metadata}".encode() + self.image).hexdigest()[:24]
