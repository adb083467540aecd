"""The elementwise engine: it runs a scalar function over tensors of any strides.

Every elementwise operator, copy, cast and fill goes through `run`, and so do `copy_`, `fill_` and `zeros` in host code.
Operators call `apply`, which promotes and broadcasts first. `decorator.py` does the same for a user's function.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence

from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import Kernel, make
from ...errors import ArgumentError, RefusedError
from ...plan.dtypes import DTYPES, DataType, float32, float64, int64
from ...plan.values import dense_strides
from ...trace import calls, host
from ...trace.host_code import HostCode
from ...trace.layouts import all_of, statically_equal
from ...trace.nesting import call_nested
from ...trace.numbers import Scalar, Size, guard, is_integer
from ...trace.recorder import current
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.broadcasting import broadcast_shapes, broadcast_to
from ..core.checks import Operand, Tile
from ..core.dimensions import (
    CoalescedDim,
    coalesce,
    coalesced_views,
    coarse_block_size,
    on_cpu,
)
from ..core.promotion import compute_dtype, convert, dtype_of, for_store, result_type, to_float_dtype

Routed = tuple[Operand, tuple[DataType, ...]]  # an operand, and the dtypes that it is converted through
ScalarFunction = Callable[..., Tile]

_TRANSPOSED_SIDE = 64  # of a tile that is transposed
_LONG = 2**22  # elements, beside which one more launch costs nothing
_FLAT_BLOCK = 1024
_Taker = Callable[[ScalarFunction, Sequence[Routed], SymTensor], None]
_deferred: contextvars.ContextVar[_Taker | None] = contextvars.ContextVar("deferred", default=None)


def _arrangement(*tensors: Tensor, tile: tuple[int, ...], transposing: bool) -> tuple[Tensor, ...]:
    def arranged(tensor: Tensor) -> Tensor:
        if not transposing:
            extra = tensor.ndim - len(tile)
            return (tensor.flatten(end_dim=extra + 1) if extra else tensor).tile(tile)
        # Flattened rows would hide from Triton that an input is contiguous along them.
        tiles = tensor.tile((1,) * (tensor.ndim - 2) + tile)
        tiles.dtype = tiles.dtype.squeeze(tuple(range(tensor.ndim - 2)))
        return tiles

    return tuple(arranged(tensor) if tensor.ndim else tensor for tensor in tensors)


def _application(
    function: ScalarFunction, routes: Sequence[Sequence[DataType]], dtype: DataType, out: Tile, *operands: Tile
) -> None:
    result = function(*[convert(value, *route) for value, route in zip(operands, routes, strict=True)])
    out = result if function is _identity else for_store(result, dtype)


def _dimensions(tensors: Sequence[SymTensor]) -> tuple[list[CoalescedDim], bool]:
    """Returns the dimensions that the kernel sees, and whether it must transpose the last two.

    The output's densest dimension comes last. If an input has another, that comes just before it.
    """
    shape = tensors[0].shape
    dense = all_of(
        (stride == wanted) | (size == 1)
        for tensor in tensors
        for size, stride, wanted in zip(shape, tensor.stride(), dense_strides(shape), strict=True)
    )
    if guard(dense, "the tensors are contiguous and of one shape"):
        return [(tensors[0].numel(), (1,) * len(tensors))], False
    dims = coalesce(tensors, range(len(shape)))
    for at in range(1, len(tensors)):
        for dim, (_, strides) in enumerate(dims[:-1]):
            if (abs(strides[at]) == 1) & (abs(dims[-1][1][at]) > 1):
                dims.insert(-1, dims.pop(dim))
                return dims, True
    return dims, False


def _block_size(count: Size, itemsize: int) -> int:
    if on_cpu():
        return 4096
    # With less than 4 KB of the widest tensor in each, a GPU cannot start programs as fast as memory serves them.
    return 4096 // itemsize if itemsize < 4 and count > _LONG else 1024


def tile_of_rows(rows: Size, width: Size, itemsize: int) -> tuple[int, int]:
    """Returns the tile for a matrix whose rows are contiguous."""
    columns = coarse_block_size(width, block := _block_size(rows * width, itemsize))
    return block // columns, columns


def _tile(dims: Sequence[CoalescedDim], transposing: bool, itemsize: int) -> tuple[int, ...]:
    if transposing:
        side = _TRANSPOSED_SIDE
        columns = coarse_block_size(dims[-1][0], side)
        rows = coarse_block_size(dims[-2][0], side) if columns == side else side**2 // columns
        return rows, side**2 // rows
    *outer, width = (size for size, _ in dims)
    return tile_of_rows(math.prod(outer), width, itemsize) if outer else (_block_size(width, itemsize),)


def source_dtype(value: Operand, route: Sequence[DataType]) -> DataType:
    """Returns the dtype in which a kernel is given an operand."""
    if isinstance(value, SymTensor):
        return value.element
    return int64 if is_integer(value) else float32 if compute_dtype(route[0]) is float32 else float64


def _kernel(
    name: str,
    function: ScalarFunction,
    operands: Sequence[Routed],
    out: SymTensor,
    tile: tuple[int, ...],
    transposing: bool,
) -> Kernel:
    declared, routes = [Tensor(out.ndim)], []
    for value, route in operands:
        source = source_dtype(value, route)
        if isinstance(value, SymTensor):
            declared.append(Tensor(out.ndim if value.ndim else 0))
        else:
            declared.append(Tensor(0, dtype=source))
        routes.append((source, *route))
    return make(
        functools.partial(_arrangement, tile=tile, transposing=transposing),
        functools.partial(_application, function, tuple(routes), out.element),
        declared,
        kernel_name=name,
        num_warps=8 if transposing else 4,
        num_stages=1,
        schedule="pointers",
    )


@contextlib.contextmanager
def deferred_to(taker: _Taker) -> Iterator[None]:
    """Has `run` hand over its work instead of launching it, so that several maps can become one kernel."""
    token = _deferred.set(taker)
    try:
        yield
    finally:
        _deferred.reset(token)


def run(name: str, function: ScalarFunction, operands: Sequence[Routed], out: SymTensor) -> None:
    """Stores in `out` the function of operands that broadcast to it. `name` is the kernel's."""
    if taker := _deferred.get():
        return taker(function, operands, out)
    if out.numel() == 0:
        return
    values = [value if isinstance(value, SymTensor) else value * 1 for value, _ in operands]  # a bool becomes an int
    shaped = {at: value for at, value in enumerate(values) if isinstance(value, SymTensor) and value.ndim}
    tensors = [out, *(broadcast_to(value, out.shape) for value in shaped.values())]
    dims, transposing = _dimensions(tensors)
    itemsize = max(tensor.itemsize for tensor in tensors)
    # A flat tile suits every shape, so it is the one to take where no size may be asked about.
    transposing = transposing and current().adds_guards
    tile = _tile(dims, transposing, itemsize) if current().adds_guards else (_FLAT_BLOCK,)
    pieces, count = [coalesced_views(tensors, dims)], dims[0][0]
    kernel = _kernel(name, function, operands, pieces[0][0], tile, transposing)
    # A GPU loads whole vectors only where the length is a multiple of 16.
    if len(dims) == 1 and not on_cpu() and (count > _LONG) & (count % 16 != 0):
        cut = count // tile[0] * tile[0]
        pieces = [[view[part] for view in pieces[0]] for part in (slice(cut), slice(cut, None))]
    for target, *views in pieces:
        given = dict(zip(shaped, views, strict=True))
        kernel(target, *(given.get(at, value) for at, value in enumerate(values)))


def result_for(operands: Sequence[Operand], dtype: DataType, out: SymTensor | None) -> SymTensor:
    """Returns the caller's `out`, which may be an operand, or a new tensor with the first one's order in memory."""
    tensors = [value for value in operands if isinstance(value, SymTensor)]
    if not tensors:
        raise RefusedError("at least one operand must be a tensor")
    shape = broadcast_shapes([tensor.shape for tensor in tensors])
    if out is None:
        return broadcast_to(max(tensors, key=lambda tensor: tensor.ndim), shape).like(dtype)
    return checks.output(out, shape, dtype, in_place=[broadcast_to(tensor, shape) for tensor in tensors])


def promoted(operands: Sequence[Operand], to_float: bool, rounds: bool = False) -> tuple[list[Routed], DataType]:
    """Returns the operands with their routes to the working dtype, and their common dtype."""
    common = to_float_dtype(result_type(operands)) if to_float else result_type(operands)
    inner = compute_dtype(common)
    routed: list[Routed] = [
        (value, (common, inner) if rounds or (isinstance(value, SymTensor) and value.ndim) else (inner,))
        for value in operands
    ]
    return routed, common


def apply(
    name: str,
    function: ScalarFunction,
    *operands: Operand,
    out: SymTensor | None,
    parameters: Sequence[Scalar] = (),
    to_float: bool = False,
    rounds: bool = False,
    dtype: DataType | None = None,
) -> SymTensor:
    """Promotes and broadcasts `operands`. The function gets them, and then `parameters`, in the working dtype.

    Numbers and 0-D tensors keep that precision, unless `rounds` has them rounded to the common dtype first.
    """
    routed, common = promoted(operands, to_float, rounds)
    inner, dtype = compute_dtype(common), dtype or common
    for value in parameters:
        if isinstance(value, SymTensor):
            raise RefusedError("a parameter such as alpha must be a number, not a tensor")
        if dtype_of(value).is_floating_point and not common.is_floating_point:
            raise RefusedError(f"with {common} operands, a parameter such as alpha cannot be a float")
        routed.append((value, (inner,)))
    out = result_for(operands, dtype, out)
    run(name, function, routed, out)
    return out


def _identity(value: Tile) -> Tile:
    return value


def as_bits(tensor: SymTensor) -> SymTensor:
    """Views a tensor as its bits. One binary then serves every dtype of a width, even one a target lacks."""
    return tensor.view(DTYPES[f"uint{tensor.element.bits}"])


def copy_into(out: SymTensor, value: Operand) -> SymTensor:
    """Stores a tensor or a number that broadcasts to `out`, converted to its dtype. They must not overlap."""
    if isinstance(value, SymTensor):
        if value.element is out.element:
            run("copy", _identity, [(as_bits(value), ())], as_bits(out))
        else:
            run("cast", _identity, [(value, (out.element,))], out)
    else:
        # A new buffer has no gaps, whatever the order of its dimensions.
        to = out._with((out.numel(),), (1,)) if out.whole else out
        if statically_equal(value, 0) or statically_equal(value, 0.0):
            to, value = as_bits(to), 0
        run("fill", _identity, [(value, (to.element,))], to)
    return out


_COPY = HostCode("copy_", copy_into, library=True)


def _copy_in_host_code(out: SymTensor, value: Operand) -> None:
    """Does `copy_into` so that it adds no plans to the caller's.

    Where there are call steps, it is one more. Otherwise it takes a form that serves every size and layout.
    """
    tracer = current()
    is_step = bool(tracer.nested) and tracer.adds_guards and not tracer.in_operator and isinstance(value, SymTensor)
    with tracer.own_launches(guards=is_step):
        call_nested(_COPY, "", (out, value), {}) if is_step else copy_into(out, value)


calls.WRITES.update(copy_=_copy_in_host_code, fill_=_copy_in_host_code)


def contiguous(x: SymTensor) -> SymTensor:
    """Returns `x.contiguous()`, by the copy that is fast when it transposes."""
    return x if x.is_contiguous() else copy_into(host.empty(x.shape, x.element), x)


def elementwise_body(
    name: str, function: ScalarFunction, to_float: bool, dtype: DataType | None
) -> Callable[..., SymTensor]:
    """Returns the host code that applies a function of scalars. It has that function's parameters, and `out`."""
    own = list(inspect.signature(function).parameters.values())
    if not own or any(p.name == "out" or p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in own):
        raise ArgumentError(f"{name} must take one or more positional parameters, none of them named out")
    signature = inspect.Signature([*own, inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)])

    def body(*args: Operand, **kwargs: Operand | None) -> SymTensor:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return apply(name, function, *bound.args, out=bound.arguments["out"], to_float=to_float, dtype=dtype)

    vars(body)["__signature__"], body.__name__, body.__qualname__ = signature, name, function.__qualname__
    body.__doc__, body.__module__ = function.__doc__, function.__module__
    return body
