"""Decides whether the Hopper kernel can take a product, and with which tiling."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from triton import cdiv

from ....trace import host
from ....trace.layouts import view_strides
from ....trace.numbers import Condition, guard
from ....trace.recorder import current
from ....trace.tensor import SymTensor
from ..packing import is_aligned
from ..product import Product
from . import cost_model
from .job import Job
from .launch import is_transposed, launch
from .schedule import MOST_ITEMS
from .tiling import Tiling

REQUIREMENTS = (
    "needs 16-bit or 8-bit matrices whose rows or columns are contiguous and aligned to 16 bytes, a batch with one "
    "stride, K under 2**25 and fewer than about 2**31 results. 8-bit factors must be contiguous along K."
)
_RANKS = "best", "second", "third"  # by the cost model
_TENSORS = "left", "right", "out", "scale_a", "scale_b", "bias", "residual"


def _with_one_batch_dimension(product: Product) -> Product | None:
    """Returns the product with all its tensors viewed as (batch, rows, columns), if their strides allow that."""
    batch, views = product.out.shape[:-2], dict[str, Any]()
    for name, tensor in zip(_TENSORS, (product.left, product.right, product.out, *product.operands), strict=True):
        if tensor is not None:
            tensor, shape = tensor.expand(*batch, *tensor.shape[-2:]), (math.prod(batch), *tensor.shape[-2:])
            if len(batch) > 1 and view_strides(tensor.shape, tensor.stride(), shape) is None:
                return None
            views[name] = tensor.view(shape) if len(batch) > 1 else tensor if batch else tensor[None]
    return replace(product, **views)


def is_readable(matrix: SymTensor) -> Condition:
    stride_batch = matrix.stride(0)
    batch_fits = (matrix.shape[0] == 1) | ((stride_batch >= 0) & (stride_batch * matrix.itemsize % 16 == 0))
    readable: Condition = is_aligned(matrix._with(matrix.shape[1:], matrix.stride()[1:])) & batch_fits
    return readable


def is_writable(out: SymTensor) -> Condition:
    """TMA stores whole runs of 16 bytes, so it would write past the end of a line of any other length."""
    lines_fit = out.shape[1 if is_transposed(out) else 2] * out.itemsize % 16 == 0
    writable: Condition = is_readable(out) & lines_fit
    return writable


def is_countable(product: Product) -> Condition:
    """Returns whether the kernel can count the product's rows, columns, steps and items with every tiling on offer."""
    batch, m, n, k = product.sizes
    most_tiles = batch * cdiv(m, 64) * cdiv(n, 64) * 2
    countable: Condition = (most_tiles < MOST_ITEMS - 1024) & (m < 2**30) & (n < 2**30) & (k < 2**25)
    return countable


def accept(product: Product) -> Job | None:
    """Returns the job for a product, or None if it does not meet the `REQUIREMENTS`."""
    if product.left.itemsize > 2 or not (flat := _with_one_batch_dimension(product)):
        return None
    along_k = flat.left.itemsize == 2 or (flat.left.stride(-1) == 1) & (flat.right.stride(-1) == 1)
    aligned = is_readable(flat.left) & is_readable(flat.right) & is_writable(flat.out)
    takes = guard(is_countable(flat) & along_k & aligned, "wgmma can take these matrices")
    return Job(flat, addend_of(flat)) if takes else None


def addend_of(product: Product) -> str | None:
    """Returns the name of an operand that TMA can load into the buffers of the results, if there is one."""
    out, (_, _, bias, residual) = product.out, product.operands
    for name, operand in (("residual", residual), ("bias", bias)):
        if operand is not None and operand.element is out.element and not any(n == 1 for n in operand.shape[1:]):
            alike = operand.stride(1 if is_transposed(out) else 2) == 1
            if guard(alike & is_readable(operand) & (operand.stride(0) != 0), f"TMA can read the {name}"):
                return name
    return None


def multiply(job: Job, portable: Iterable[object] = ()) -> bool:
    """Launches a job. Tuning tries the tilings that the cost model ranks first, and `configured` may name any.

    `portable` are the options of the kernel that would take the job otherwise, which tuning tries too, and which stored
    results may name. If one of them is chosen, this launches nothing and returns False.
    """
    offered, named = cost_model.candidates(job), {}
    if current().is_configured("tiles"):
        tilings = map(Tiling.labelled, cost_model.table_of(job).costs)
        named = {tiling.label: tiling for tiling in tilings if cost_model.fits(job, tiling)}
    own = [*_RANKS[: len(offered)], *named]
    option: Any = host.choose("tiles", [*own, *(() if current().is_configured("implementation") else portable)])
    if option not in own:
        return False
    tiling = named.get(option) or cost_model.ranked(job, offered, _RANKS.index(option))
    _, width, split = cost_model.on_the_device(job, tiling)
    launch(job, tiling, split, width)
    return True
