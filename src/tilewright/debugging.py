"""`simulate_arrangement`, which shows the elements that an arrangement gives each program."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from .arrange.frontend.arrangement import arranged
from .arrange.frontend.tensor import Tensor

__all__ = ["simulate_arrangement"]


def simulate_arrangement(
    arrangement: Callable[..., object], tensors: Sequence[object], device: object = None
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Returns `(sources, targets)` as PyTorch tensors of row-major indices, with -1 where masked.

    Sizes must be ints. A target's first dimension counts the programs, and the inner levels follow.
    """
    import torch

    sources, results = arranged(arrangement, tensors)
    targets = []
    for result in (result for result in results if isinstance(result, Tensor)):
        indices = result.eval()
        programs = [math.prod(indices.shape[: result.ndim])] if indices.ndim else []
        targets.append(indices.reshape((*programs, *indices.shape[result.ndim :])))
    originals = [source.eval() for source in sources if isinstance(source, Tensor)]
    placed = [tuple(torch.as_tensor(array, device=device) for array in arrays) for arrays in (originals, targets)]
    return placed[0], placed[1]
