"""Runs a user's arrangement on symbolic tensors, and shows its results as numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ...errors import ArgumentError
from .tensor import Substitutions, Tensor


def eval(tensor: Tensor, subs: Substitutions | None = None) -> np.ndarray:
    """Returns each element's row-major index in the source, or -1 if it is masked, with all levels' dimensions."""
    return tensor.eval(subs)


def subs(tensor: Tensor, subs: Substitutions) -> Tensor:
    """Returns the arrangement with symbols replaced by ints, and sources' shapes by `{"shape": ...}` or another's."""
    return tensor.subs(subs)


def arranged(arrangement: Callable[..., object], tensors: Sequence[object]) -> tuple[list[object], list[object]]:
    """Returns the sources that the arrangement was given, and its results. One Tensor used twice becomes two."""
    if any(hasattr(tensor, "__dlpack__") for tensor in tensors):
        raise ArgumentError("an arrangement takes symbolic tensors, such as tw.Tensor(2). Give arrays to the kernel.")
    sources = [tensor.renewed() if isinstance(tensor, Tensor) else tensor for tensor in tensors]
    results = arrangement(*sources)
    return sources, [results] if isinstance(results, Tensor) or not isinstance(results, Iterable) else list(results)
