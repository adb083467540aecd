"""A kernel with all that shapes its code, apart from the target."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..plan.binary import Property


@dataclass(frozen=True, slots=True)
class Constant:
    value: Any


@dataclass(frozen=True, slots=True)
class Scalar:
    """A number or a pointer that the launch supplies."""

    name: str
    type: str  # Triton's, such as "*fp16" or "i32"; "int" until its width is chosen
    operand: int
    multiple_of_16: bool = False


@dataclass(frozen=True, slots=True)
class Descriptor:
    """A host descriptor. Its operands are its base, shape, strides, and the flags for NaN padding and TF32."""

    name: str
    type: str
    operand: int
    rank: int
    fill_nan: bool
    round_to_tf32: bool


Leaf = Constant | Scalar | Descriptor


def rebuild(like: Any, items: list[Any]) -> tuple[Any, ...]:
    """A tuple, named if `like` is."""
    return type(like)(*items) if hasattr(like, "_fields") else tuple(items)


@dataclass(frozen=True, slots=True)
class KernelSource:
    kernel: Any  # a JITFunction
    arguments: tuple[Any, ...]  # for each of its parameters, a `Leaf` or a tuple of such trees
    options: tuple[tuple[str, Any], ...]  # num_warps and the like

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    def leaves(self) -> Iterator[tuple[tuple[int, ...], Leaf]]:
        """Depth first, which is the order of a compiled kernel's parameters."""

        def visit(path: tuple[int, ...], node: Any) -> Iterator[tuple[tuple[int, ...], Leaf]]:
            if isinstance(node, tuple):
                for index, item in enumerate(node):
                    yield from visit((*path, index), item)
            else:
                yield path, node

        return visit((), self.arguments)

    def specialized(self, needs: tuple[Property, ...]) -> KernelSource:
        def visit(node: Any) -> Any:
            if isinstance(node, tuple):
                return rebuild(node, [visit(item) for item in node])
            if not isinstance(node, Scalar):
                return node
            known = needs[node.operand]
            if known & Property.ONE:
                return Constant(1)
            width = "i32" if known & Property.FITS_32_BITS else "i64"
            aligned = bool(known & Property.MULTIPLE_OF_16)
            return replace(node, type=width if node.type == "int" else node.type, multiple_of_16=aligned)

        return replace(self, arguments=visit(self.arguments))
