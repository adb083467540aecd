"""The compile side of a backend. Provisional: docs/backends.md tells how to write one."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..plan.binary import Binary, Parameter, Property, Target, TensorMap
from .source import Descriptor, KernelSource, Scalar


class Backend(abc.ABC):
    """The compiler for one family of devices. A driver in the runtime launches what it makes."""

    name: str
    architectures: tuple[str, ...]  # those that `tw.targets()` lists; `target` may accept more
    options: frozenset[str]  # the launch keywords that shape its code; it is never given others
    specializes = Property.MULTIPLE_OF_16 | Property.ONE | Property.FITS_32_BITS  # what changes its code

    @abc.abstractmethod
    def target(self, architecture: str) -> Target:
        """Returns the target, with its traits, or raises ValueError. An empty architecture asks for a default."""

    def missing(self) -> str:
        """Returns what this machine lacks to compile for it, or an empty string."""
        return ""

    @abc.abstractmethod
    def toolchain(self, target: Target) -> str:
        """Returns the versions and settings that shape its code. They are part of each cache key."""

    @abc.abstractmethod
    def compile(self, source: KernelSource, target: Target) -> Binary:
        """Returns a kernel's binary. It may be called from several threads at once."""


@dataclass(frozen=True, slots=True)
class Convention:
    """How a compiler lays out a kernel's parameters."""

    trailing: tuple[str, ...] = ()  # the types of the parameters that follow the kernel's own
    widened: Mapping[str, str] = field(default_factory=dict)  # such as {"u1": "i32", "fp16": "fp32"}
    descriptor_flags: int = 1  # how many flags a descriptor has where it is passed as a pointer

    def parameters(self, source: KernelSource, maps: Mapping[int, TensorMap] | None = None) -> tuple[Parameter, ...]:
        """Returns what the driver is to pass. `maps` has the descriptors that are tensor maps, by first operand."""
        found: list[Parameter] = []
        for _, leaf in source.leaves():
            if isinstance(leaf, Scalar):
                kind = "pointer" if leaf.type.startswith("*") else "u1" if leaf.type == "i1" else leaf.type
                found.append(Parameter(self.widened.get(kind, kind), leaf.operand, leaf.name))
            elif isinstance(leaf, Descriptor):
                found += self._descriptor(leaf, (maps or {}).get(leaf.operand))
        return (*found, *map(Parameter, self.trailing))

    def _descriptor(self, leaf: Descriptor, tensor_map: TensorMap | None) -> list[Parameter]:
        def consecutive(kind: str, start: int, count: int, what: str) -> list[Parameter]:
            first = leaf.operand + 1 + start
            return [
                Parameter(self.widened.get(kind, kind), first + i, f"{leaf.name}.{what}[{i}]") for i in range(count)
            ]

        rank = leaf.rank
        strides = consecutive("i64", rank, rank, "strides")
        tail = consecutive("i32", 0, rank, "shape") + strides
        if tensor_map:
            return [Parameter("tensor_map", leaf.operand, leaf.name, tensor_map), *tail]
        flags = consecutive("u1", 2 * rank, self.descriptor_flags, "flags")
        return [
            Parameter("pointer", leaf.operand, leaf.name),
            *consecutive("i64", 0, rank, "shape"),
            *strides,
            *flags,
            *tail,
        ]
