"""What a backend compiles: a kernel with all that shapes its code, apart from the target. The tracer makes these."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from ..plan.binary import Property

if TYPE_CHECKING:
    from triton import JITFunction

_Item = TypeVar("_Item")


@dataclass(frozen=True, slots=True)
class Constant:
    """A constexpr, or an argument that the kernel is specialized on."""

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
Node = Leaf | tuple["Node", ...]  # a kernel's argument may be a tuple of others


def rebuild(like: Sequence[object], items: list[_Item]) -> tuple[_Item, ...]:
    """Returns the items as a tuple, which is named if `like` is."""
    return like._make(items) if hasattr(like, "_make") else tuple(items)


@dataclass(frozen=True, slots=True)
class KernelSource:
    """One launch of a kernel, without the values of its operands."""

    kernel: JITFunction
    arguments: tuple[Node, ...]  # one for each of its parameters
    options: tuple[tuple[str, Any], ...]  # num_warps and the like

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    def leaves(self) -> Iterator[tuple[tuple[int, ...], Leaf]]:
        """Yields each leaf with its path of indices, depth first. A compiled kernel's parameters have that order."""

        def visit(path: tuple[int, ...], node: Node) -> Iterator[tuple[tuple[int, ...], Leaf]]:
            if isinstance(node, tuple):
                for index, item in enumerate(node):
                    yield from visit((*path, index), item)
            else:
                yield path, node

        return visit((), self.arguments)

    def specialized(self, needs: tuple[Property, ...]) -> KernelSource:
        """Returns the source whose code may assume `needs`, which has an entry for each operand."""

        def visit(node: Node) -> Node:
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

        return replace(self, arguments=tuple(map(visit, self.arguments)))
