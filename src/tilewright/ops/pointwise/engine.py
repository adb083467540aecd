"""Runs a scalar function over tensors: the one arrangement behind the elementwise operators and the copies."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import make
from ...errors import ArgumentError, RefusedError
from ...jit.function import Function
from ...plan.dtypes import DTYPES, DataType, as_dtype, float32, float64, int64
from ...plan.values import dense_strides
from ...trace import host
from ...trace.layouts import all_of
from ...trace.numbers import guard, is_integer
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.broadcasting import broadcast_shapes, broadcast_to
from ..core.checks import Tile
from ..core.dimensions import (
    CoalescedDim,
    coalesce,
    coalesced_views,
    coarse_block_size,
    on_cpu,
)
from ..core.promotion import compute_dtype, convert, dtype_of, result_type, to_float_dtype

Operand = tuple[Any, tuple[DataType, ...]]  # a tensor or a number, and the dtypes that it is converted through
_SQUARE = 64  # the side of a tile that is transposed
_LONG = 2**22  # elements, beside which one more launch costs nothing


def _arrangement(*tensors: Any, tile: tuple[int, ...], transposing: bool) -> tuple[Any, ...]:
    def arranged(tensor: Any) -> Any:
        if not transposing:
            return (tensor.flatten(end_dim=-1) if tensor.ndim > 2 else tensor).tile(tile)
        # Flattened rows would hide from Triton that an input is contiguous along them.
        tiles = tensor.tile((1,) * (tensor.ndim - 2) + tile)
        tiles.dtype = tiles.dtype.squeeze(tuple(range(tensor.ndim - 2)))
        return tiles

    return tuple(arranged(tensor) if tensor.ndim else tensor for tensor in tensors)


def _application(function: Any, routes: Any, out: Tile, *operands: Tile) -> None:
    out = function(*[convert(value, *route) for value, route in zip(operands, routes, strict=True)])


def _runs(tensors: Sequence[SymTensor]) -> tuple[list[CoalescedDim], bool]:
    """The output's densest dimension comes last. If an input has another, that comes before it, to be transposed."""
    shape = tensors[0].shape
    dense = all_of(
        (step == wanted) | (size == 1)
        for tensor in tensors
        for size, step, wanted in zip(shape, tensor.stride(), dense_strides(shape), strict=True)
    )
    if guard(dense, "the tensors are contiguous and of one shape"):
        return [(tensors[0].numel(), (1,) * len(tensors))], False
    runs = coalesce(tensors, range(len(shape)))
    for at in range(1, len(tensors)):
        for dim, (_, steps) in enumerate(runs[:-1]):
            if (abs(steps[at]) == 1) & (abs(runs[-1][1][at]) > 1):
                runs.insert(-1, runs.pop(dim))
                return runs, True
    return runs, False


def _block(count: Any, itemsize: int) -> int:
    if on_cpu():
        return 4096
    # With less than 4 KB of the widest tensor in each, a GPU cannot start programs as fast as memory serves them.
    return 4096 // itemsize if itemsize < 4 and count > _LONG else 1024


def tile_of_rows(rows: Any, width: Any, itemsize: int) -> tuple[int, int]:
    columns = coarse_block_size(width, block := _block(rows * width, itemsize))
    return block // columns, columns


def _tile(runs: Sequence[CoalescedDim], transposing: bool, itemsize: int) -> tuple[int, ...]:
    if transposing:
        columns = coarse_block_size(runs[-1][0], _SQUARE)
        rows = coarse_block_size(runs[-2][0], _SQUARE) if columns == _SQUARE else _SQUARE**2 // columns
        return rows, _SQUARE**2 // rows
    *outer, width = (size for size, _ in runs)
    return tile_of_rows(math.prod(outer), width, itemsize) if outer else (_block(width, itemsize),)


def run(name: str, function: Any, operands: Sequence[Operand], out: SymTensor) -> None:
    """Stores the function of operands that broadcast to `out`."""
    if out.numel() == 0:
        return
    shaped = [at for at, (value, _) in enumerate(operands) if isinstance(value, SymTensor) and value.ndim]
    tensors = [out, *(broadcast_to(operands[at][0], out.shape) for at in shaped)]
    runs, transposing = _runs(tensors)
    declared, values, routes = [Tensor(len(runs))], [], []
    for at, (value, route) in enumerate(operands):
        if isinstance(value, SymTensor):
            source = value.element
            declared.append(Tensor(len(runs) if at in shaped else 0))
        else:
            source = int64 if is_integer(value) else float32 if compute_dtype(route[0]) is float32 else float64
            declared.append(Tensor(0, dtype=source))
            value = value * 1
        values.append(value)
        routes.append((source, *route))
    tile = _tile(runs, transposing, max(tensor.itemsize for tensor in tensors))
    kernel = make(
        functools.partial(_arrangement, tile=tile, transposing=transposing),
        functools.partial(_application, function, tuple(routes)),
        declared,
        kernel_name=name,
        num_warps=8 if transposing else 4,
        num_stages=1,
        schedule="pointers",
    )
    pieces, count = [coalesced_views(tensors, runs)], runs[0][0]
    # A GPU loads whole vectors only where the length is a multiple of 16.
    if len(runs) == 1 and not on_cpu() and (count > _LONG) & (count % 16 != 0):
        cut = count // tile[0] * tile[0]
        pieces = [[view[part] for view in pieces[0]] for part in (slice(cut), slice(cut, None))]
    for target, *views in pieces:
        given = dict(zip(shaped, views, strict=True))
        kernel(target, *(given.get(at, value) for at, value in enumerate(values)))


def result_for(operands: Sequence[Any], dtype: DataType, out: Any) -> Any:
    """The caller's `out`, which may be one of the operands, or a new tensor with the first one's order in memory."""
    tensors = [value for value in operands if isinstance(value, SymTensor)]
    if not tensors:
        raise RefusedError("at least one operand must be a tensor")
    shape = broadcast_shapes([tensor.shape for tensor in tensors])
    if out is None:
        return broadcast_to(max(tensors, key=lambda tensor: tensor.ndim), shape).like(dtype)
    return checks.output(out, shape, dtype, in_place=[broadcast_to(tensor, shape) for tensor in tensors])


def apply(
    name: str,
    function: Any,
    *operands: Any,
    out: Any,
    parameters: Sequence[Any] = (),
    to_float: bool = False,
    rounds: bool = False,
    dtype: DataType | None = None,
) -> Any:
    """Promotes and broadcasts `operands`. The function gets them, and then `parameters`, in the working dtype.

    Numbers and 0-D tensors keep that precision, unless `rounds` has them rounded to the common dtype first.
    """
    common = to_float_dtype(result_type(operands)) if to_float else result_type(operands)
    inner, dtype = compute_dtype(common), dtype or common
    routed: list[Operand] = [
        (value, (common, inner) if rounds or (isinstance(value, SymTensor) and value.ndim) else (inner,))
        for value in operands
    ]
    for value in parameters:
        if isinstance(value, SymTensor):
            raise RefusedError("a parameter such as alpha must be a number, not a tensor")
        if dtype_of(value).is_floating_point and not common.is_floating_point:
            raise RefusedError(f"with {common} operands, a parameter such as alpha cannot be a float")
        routed.append((value, (inner,)))
    out = result_for(operands, dtype, out)
    run(name, function, routed, out)
    return out


def _same(value: Tile) -> Tile:
    return value


def copy_into(out: SymTensor, value: Any) -> Any:
    """Stores a tensor or a number that broadcasts to `out`, converted to its dtype. They must not overlap."""
    if not isinstance(value, SymTensor):
        run("fill", _same, [(value, (out.element,))], out)
    elif value.element is not out.element:
        run("cast", _same, [(value, (out.element,))], out)
    else:  # one binary serves every dtype of a width
        bits = DTYPES[f"uint{out.element.bits}"]
        run("copy", _same, [(value.view(bits), ())], out.view(bits))
    return out


def contiguous(x: Any) -> Any:
    """`contiguous`, by the copy that is fast when it transposes."""
    return x if x.is_contiguous() else copy_into(host.empty(x.shape, x.element), x)


def elementwise(function: Callable[..., Any] | None = None, *, to_float: bool = False, dtype: Any = None) -> Any:
    """Makes a function of scalars into a `tw.function` of tensors and numbers, with broadcasting, promotion and `out=`.

    With `to_float`, integers are promoted to float32. `dtype` is that of the result, if it is not the promoted one.
    """
    if function is None:
        return functools.partial(elementwise, to_float=to_float, dtype=dtype)
    if not inspect.isfunction(function):
        raise ArgumentError(f"tw.elementwise takes a Python function, not a {type(function).__name__}")
    result = None if dtype is None else as_dtype(dtype)
    name = function.__name__.replace("<lambda>", "elementwise")
    own = list(inspect.signature(function).parameters.values())
    if not own or any(p.name == "out" or p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in own):
        raise ArgumentError(f"{name} must take one or more positional parameters, none of them named out")
    signature = inspect.Signature([*own, inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)])

    def body(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return apply(name, function, *bound.args, out=bound.arguments["out"], to_float=to_float, dtype=result)

    vars(body)["__signature__"], body.__name__, body.__qualname__ = signature, name, function.__qualname__
    body.__doc__, body.__module__ = function.__doc__, function.__module__
    return Function(body, name)
