"""NumPy's broadcasting rules, for sizes that may be symbolic. No function here branches on which size is the 1."""

from __future__ import annotations

from collections.abc import Sequence

from ...errors import RefusedError
from ...trace.layouts import Shape, all_of, statically_equal
from ...trace.numbers import Size, guard, select
from ...trace.tensor import SymTensor


def all_broadcast(shapes: Sequence[Shape], target: Sequence[Size]) -> bool:
    """Returns whether every shape broadcasts to `target`, at the cost of one guard."""
    pairs = (pair for shape in shapes for pair in zip(reversed(shape), reversed(target), strict=False))
    return all(len(shape) <= len(target) for shape in shapes) and guard(
        all_of((size == wanted) | (size == 1) for size, wanted in pairs), "the shapes broadcast"
    )


def broadcast_shapes(shapes: Sequence[Shape], what: str = "the shapes") -> Shape:
    """Returns the shape that all of `shapes` broadcast to, or refuses the call. The message calls them `what`."""
    rank = max(map(len, shapes))
    common, *others = ((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes)
    for other in others:
        common = tuple(
            a if statically_equal(a, b) or statically_equal(b, 1) else select(a == 1, b, a)
            for a, b in zip(common, other, strict=True)
        )
    if not all_broadcast(shapes, common):
        raise RefusedError(f"{what} {list(shapes)} do not broadcast")
    return common


def broadcast_to(tensor: SymTensor, shape: Sequence[Size]) -> SymTensor:
    """Returns `tensor.expand(shape)` with no check, for a shape that the tensor is known to broadcast to."""
    added = len(shape) - tensor.ndim
    own = zip(tensor.shape, shape[added:], tensor.stride(), strict=True)
    return tensor._with(tuple(shape), (0,) * added + tuple(select(a == b, stride, 0) for a, b, stride in own))


def broadcast_argument(name: str, tensor: SymTensor, shape: Sequence[Size]) -> SymTensor:
    """Returns the argument `name` expanded to `shape`, or refuses the call if it does not broadcast to that."""
    if not all_broadcast([tensor.shape], shape):
        raise RefusedError(f"{name} has the shape {tensor.shape}, which does not broadcast to {tuple(shape)}")
    return broadcast_to(tensor, shape)
