"""Pictures of arrangements. They need matplotlib."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrange.frontend.arrangement import arranged
from .arrange.frontend.tensor import Tensor
from .errors import LimitError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["visualize", "visualize_arrangement"]

_Color = str | Sequence[float]  # as matplotlib takes it
_MOST_ELEMENTS = 4096
_GAP = 0.35  # around a tile, in elements
_INCHES = 0.3  # of an element


def _figure(width: float, height: float) -> tuple[Figure, Axes]:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("pictures need matplotlib: pip install 'tilewright[pictures]'") from None
    figure = Figure((width * _INCHES, height * _INCHES))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-_GAP, width - _GAP), ylim=(height - _GAP, -_GAP), aspect="equal")
    axes.set_axis_off()
    return figure, axes


class _Picture:
    """The drawing of one arrangement.

    Each level is a grid whose columns are its last dimension, and whose rows are all the others.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._grids = [(math.prod(level.shape[:-1]), math.prod(level.shape[-1:])) for level in tensor._levels()]
        count = math.prod(size for grid in self._grids for size in grid)
        if isinstance(count, int) and count > _MOST_ELEMENTS:
            raise LimitError(f"a picture has at most {_MOST_ELEMENTS} elements, and this one would have {count}")
        self._indices = tensor.eval().reshape([size for grid in self._grids for size in grid])

    def extent(self, level: int = 0) -> tuple[Any, Any]:
        """Returns the width and height of one level, in elements."""
        if level == len(self._grids):
            return 1, 1
        (rows, columns), (width, height) = self._grids[level], self.extent(level + 1)
        gap = _GAP * (level + 1 < len(self._grids))
        return columns * (width + gap) + gap, rows * (height + gap) + gap

    def draw(self, axes: Axes, x: float, y: float, color: _Color, place: tuple[int, ...] = ()) -> None:
        from matplotlib.patches import Rectangle

        level = len(place) // 2
        if level == len(self._grids):
            index = self._indices[place]
            fill = {"facecolor": color, "alpha": 0.45} if index >= 0 else {"facecolor": "0.9"}
            axes.add_patch(Rectangle((x, y), 1, 1, edgecolor="white", **fill))
            axes.text(x + 0.5, y + 0.5, index if index >= 0 else "", ha="center", va="center", fontsize=7)
            return
        (width, height), gap = self.extent(level + 1), _GAP * (level + 1 < len(self._grids))
        for row, column in np.ndindex(self._grids[level]):
            self.draw(
                axes, x + gap + column * (width + gap), y + gap + row * (height + gap), color, (*place, row, column)
            )
        if level:
            axes.add_patch(Rectangle((x, y), *self.extent(level), fill=False, edgecolor="0.2", linewidth=1.6 / level))


def visualize(tensor: Tensor, color: _Color | None = None, save_path: str | os.PathLike[str] | None = None) -> Figure:
    """Returns a matplotlib figure of nested tiles. An element shows its index in the source, or is grey if masked."""
    picture = _Picture(tensor)
    figure, axes = _figure(*(size + 2 * _GAP for size in picture.extent()))
    picture.draw(axes, 0, 0, color or "C0")
    if save_path is not None:
        figure.savefig(save_path)
    return figure


def visualize_arrangement(arrangement: Callable[..., object], tensors: Sequence[object]) -> Figure:
    """Returns a matplotlib figure with a row for each result: its source, and what the arrangement makes of it."""
    rows = [(_Picture(t.source), _Picture(t)) for t in arranged(arrangement, tensors)[1] if isinstance(t, Tensor)]
    left, right = (max(row[side].extent()[0] for row in rows) for side in (0, 1))
    heights = [max(picture.extent()[1] for picture in row) + 1 for row in rows]
    figure, axes = _figure(left + right + 2 + 2 * _GAP, sum(heights))
    for number, (source, result) in enumerate(rows):
        top = sum(heights[:number])
        source.draw(axes, 0, top, f"C{number}")
        axes.text(left + 1, top + source.extent()[1] / 2, "→", ha="center", va="center")
        result.draw(axes, left + 2, top, f"C{number}")
    return figure
