"""The reduction engine: how programs share a reduction, and how their partial results are merged.

A tensor is seen as (outer, reduced) or, where a kept dimension is the densest, as (outer, reduced, inner). The reduced
dimension is cut into splits of some tiles each. A program loops over one split, and writes one result for each of its
rows. If there are several splits, a second launch merges those. No atomics are used, so a device gives the same bits
every time.

Sums, extremes and scans (`strided.py`), softmax and the row norms (`rows.py`) and the channel norms all go through
`launch`. They differ in their `Tiling`, and in what they accumulate.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ... import language as ntl
from ...arrange.frontend.algebra import Symbol
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import Kernel, make
from ...plan.dtypes import DataType
from ...trace.numbers import Scalar, Size
from ...trace.tensor import SymTensor
from ..core.checks import Application, Tile
from ..core.registry import anywhere

Statistics = tuple[Tile, ...]
IMPLEMENTATIONS = {"whole": anywhere, "split": anywhere}  # in one launch, or in splits that a second one merges
_STEPS = Symbol("steps")


class Role(enum.Enum):
    """What a program is given of an argument."""

    TILES = enum.auto()  # the tiles of its split, to loop over; or the argument itself, if that is a number
    RESULT = enum.auto()  # the element that belongs to its split
    PREVIOUS = enum.auto()  # the element that belongs to the split before, which is 0 for the first


Argument = tuple[Role, SymTensor | Scalar | None]


@dataclass(frozen=True)
class Tiling:
    """The shape of a reduction's kernel."""

    outer_rank: int  # how many leading dimensions of the tensors are flattened into the outer one
    tile: tuple[int, ...]  # (outer, reduced) or (outer, reduced, inner)
    num_warps: int
    as_rows: bool = False  # the application sees its tiles through `as_rows`, and results without their last axis


def as_rows(level: Tensor, tile: tuple[int, ...]) -> Tensor:
    """Returns the level of a tile with its reduced axis last, and with no outer axis if that has size 1."""
    level = level.permute((0, 2, 1)) if len(tile) == 3 else level
    # With a 2-D tile of one row, Triton 3.6 may pass a statistic between threads a thousand times.
    return level.squeeze(0) if tile[0] == 1 else level


def _arranged(tiling: Tiling, role: Role, tensor: Tensor) -> Tensor:
    tile = tiling.tile
    tensor = tensor.flatten(end_dim=tiling.outer_rank) if tiling.outer_rank > 1 else tensor
    if (reduced_rank := tensor.ndim - len(tile) + 1) > 1:
        tensor = tensor.flatten(start_dim=1, end_dim=1 + reduced_rank)
    if role is Role.PREVIOUS:
        tensor = tensor.pad(((0, 0), (1, 0), (0, 0))[: len(tile)])[:, :-1]
    tiles = tensor.tile(tile if role is Role.TILES else (tile[0], 1, *tile[2:]))
    if tiling.as_rows:
        rows = as_rows(tiles.dtype, tile)
        tiles.dtype = rows if role is Role.TILES else rows.squeeze(-1)
    if role is Role.TILES:
        tiles = tiles.tile((1, _STEPS, 1)[: len(tile)])
        tiles.dtype = tiles.dtype.squeeze((0, 2)[: len(tile) - 1])
    return tiles


def _declared(tiling: Tiling, role: Role, rank: int) -> Tensor:
    """Tensors share the names of their sizes, so that the kernel computes one mask for them all."""
    outer, inner = [f"outer_{dim}" for dim in range(tiling.outer_rank)], ["inner"] * (len(tiling.tile) - 2)
    reduced = [f"reduced_{dim}" for dim in range(rank - len(outer) - len(inner))] if role is Role.TILES else ["splits"]
    return Tensor(shape=(*outer, *reduced, *inner))


@functools.lru_cache(maxsize=1024)
def _kernel(
    name: str,
    function: Application,
    constants: tuple[object, ...],
    tiling: Tiling,
    parameters: tuple[tuple[Role, int | None], ...],
    number_dtype: DataType | None,
) -> Kernel:
    def arrangement(*tensors: Tensor) -> tuple[Tensor, ...]:
        pairs = zip(parameters, tensors, strict=True)
        return tuple(_arranged(tiling, role, tensor) if rank else tensor for (role, rank), tensor in pairs)

    tensors = [
        None if rank is None else _declared(tiling, role, rank) if rank else Tensor(0, dtype=number_dtype)
        for role, rank in parameters
    ]
    application = functools.partial(function, *constants)
    return make(arrangement, application, tensors, kernel_name=name, num_warps=tiling.num_warps, num_stages=1)


def rank_of(value: SymTensor | Scalar | None) -> int | None:
    """Returns a tensor's rank, 0 for a number, and None for an argument that is left out."""
    return None if value is None else value.ndim if isinstance(value, SymTensor) else 0


def launch(
    name: str,
    function: Application,
    constants: tuple[object, ...],
    arguments: Sequence[Argument],
    tiling: Tiling,
    steps: Size,
    number_dtype: DataType | None = None,
) -> None:
    """Runs `function(*constants, *arguments)` in one program for each split, which is `steps` tiles long."""
    parameters = tuple((role, rank_of(value)) for role, value in arguments)
    kernel = _kernel(name, function, constants, tiling, parameters, number_dtype)
    kernel(*(value for _, value in arguments if value is not None), steps=steps)


@dataclass(frozen=True)
class Reduction:
    """A reduction to `count` float32 statistics, such as a mean and a deviation, along the last axis of a tile.

    The statistics of the parts of a row must be enough to find those of the whole. A part may be empty.
    """

    count: int
    read: Callable[..., Tile]  # (*inputs) -> values
    summarize: Callable[..., Statistics]  # (values, mask, number of elements) -> statistics
    merge: Callable[..., Statistics]  # (each part's share of the elements, *statistics by part) -> statistics


def per_row(statistic: Tile) -> Tile:
    """Gives a statistic the last axis that lets it broadcast along its row."""
    return ntl.expand_dims(statistic, -1)


def part_size(length: Tile, index: Tile, span: Tile) -> Tile:
    """Returns how many of `length` elements lie in a part, as a float, when each full part has `span`."""
    return ntl.maximum(ntl.minimum(length - index * span, span), 0).to(ntl.float32)


def fold_steps(reduction: Reduction, summary: Callable[[Tile], tuple[Tile, Statistics]], steps: Tile) -> Statistics:
    """Merges what `summary(step)` gives for each tile of a split: its number of elements, and its statistics."""
    size, found = summary(0)
    for step in range(1, steps):
        more, new = summary(step)
        shares = ntl.join(size, more) / per_row(ntl.maximum(size + more, 1.0))
        found = reduction.merge(shares, *[ntl.join(found[k], new[k]) for k in range(reduction.count)])
        size += more
    return found


def _summarize_split(reduction: Reduction, dim: int, looped: tuple[bool, ...], *operands: Tile) -> None:
    """The operands are a result for each statistic, and then the inputs."""
    inputs = operands[reduction.count :]
    x = inputs[0]

    def summary(step: Tile) -> tuple[Tile, Statistics]:
        values = reduction.read(*[value[step] if loops else value for value, loops in zip(inputs, looped, strict=True)])
        size = part_size(x.source.shape[dim], operands[0].offsets(dim) * x.shape[0] + step, x.dtype.shape[-1])
        return size, reduction.summarize(values, x[step].mask, size)

    found = fold_steps(reduction, summary, x.shape[0])
    for k in tuple(range(reduction.count)):
        operands[k].store(found[k])


def summarize_splits(
    name: str,
    reduction: Reduction,
    inputs: Sequence[SymTensor | Scalar | None],
    results: Sequence[SymTensor],
    tiling: Tiling,
    steps: Size,
) -> None:
    """Writes the statistics of each split to `results`. `inputs` are those of `reduction.read`."""
    constants = reduction, tiling.outer_rank, tuple(isinstance(value, SymTensor) for value in inputs)
    arguments = [*((Role.RESULT, result) for result in results), *((Role.TILES, value) for value in inputs)]
    launch(name, _summarize_split, constants, arguments, tiling, steps)
