"""The operators that make quantized weights for `linear`: from floats, and from the tensors of GPTQ and AWQ."""

from __future__ import annotations

import functools

from triton import cdiv

from .... import language as ntl
from .... import ops
from ....arrange.frontend.tensor import Tensor
from ....arrange.host.kernel import make
from ....errors import RefusedError
from ....plan.dtypes import DTYPES, float32, int8, int32, int64, uint8
from ....trace import host
from ....trace.numbers import Size, is_integer, specialize
from ....trace.tensor import SymTensor
from ...core import checks
from ...core.checks import Application, Tile
from ...core.registry import operator
from .levels import zero_points
from .weights import GROUP_MULTIPLE, Format

Quantized = tuple[SymTensor, SymTensor, SymTensor | None]
# The dtype that holds each format's levels, and the least and the greatest of them.
_LEVELS = {"int4": (uint8, 0, 15), "int8": (int8, -128, 127), "float8_e4m3fn": (DTYPES["float8_e4m3fn"], -448, 448)}


def _arrangement(out: Tensor, *others: Tensor | None) -> tuple[Tensor | None, ...]:
    return out.tile((16, 64)), *others


def _fill(name: str, application: Application, out: SymTensor, *others: SymTensor | None) -> SymTensor:
    """Runs an application for each tile of the matrix `out`, and returns that. It reads `others` as it likes."""
    tensors = [None if tensor is None else Tensor(tensor.ndim) for tensor in (out, *others)]
    kernel = make(_arrangement, application, tensors, kernel_name=name, num_warps=4, num_stages=1)
    kernel(out, *(tensor for tensor in others if tensor is not None))
    return out


def _places(out: Tile) -> tuple[Tile, Tile]:
    return out.offsets(0)[:, None], out.offsets(1)[None, :]


def _range(minima: Tile, maxima: Tile, rows: Tile, groups: Tile) -> tuple[Tile, Tile]:
    """Returns the ends of each group's range, which takes in 0. A NaN stays."""
    low, high = minima.source[rows, groups].to(ntl.float32), maxima.source[rows, groups].to(ntl.float32)
    return ntl.where(low > 0, 0.0, low), ntl.where(high < 0, 0.0, high)


def _scales(least: int, greatest: int, has_zeros: bool, out: Tile, minima: Tile, maxima: Tile) -> None:
    low, high = _range(minima, maxima, *_places(out))
    if has_zeros:
        out.store(high / (greatest - least) - low / (greatest - least))
    elif least == 0:  # the weight of the greatest magnitude gets the level -8, which has no opposite
        out.store(ntl.where(high > -low, high, low) / -8)
    else:
        out.store(ntl.where(high > -low, high, -low) / greatest)


def _steps(value: Tile, scale: Tile) -> Tile:
    return ntl.where(scale == 0, 0.0, ntl.div_rn(value.to(ntl.float32), scale.to(ntl.float32)))


def _level(value: Tile, least: int, greatest: int) -> Tile:
    return ntl.where(value >= least, ntl.minimum(value, greatest), least)


def _zeros(least: int, greatest: int, bits: int, out: Tile, minima: Tile, maxima: Tile, scales: Tile) -> None:
    def zero(rows: Tile, groups: Tile) -> Tile:
        steps = _steps(_range(minima, maxima, rows, groups)[0], scales.source[rows, groups].load())
        return _level(least - ntl.libdevice.rint(steps), least, greatest).to(ntl.int32)

    rows, groups = _places(out)
    out.store(zero(2 * rows, groups) | zero(2 * rows + 1, groups) << 4 if bits == 4 else zero(rows, groups))


def _levels(least: int, greatest: int, format: Format, out: Tile, weight: Tile, scales: Tile, zeros: Tile) -> None:
    def level(rows: Tile, columns: Tile) -> Tile:
        groups = columns // format.group_size if format.group_size else 0 * columns
        steps = _steps(weight.source[rows, columns].load(), scales.source[rows, groups].load())
        if greatest == 448:
            return _level(steps, least, greatest)
        nearest = ntl.libdevice.rint(steps) + zero_points(zeros, (), rows, groups, format)
        return _level(nearest, least, greatest).to(ntl.int32)

    rows, columns = _places(out)
    out.store(
        level(rows, 2 * columns) | level(rows, 2 * columns + 1) << 4 if format.bits == 4 else level(rows, columns)
    )


@operator
def quantize_weight(
    weight: SymTensor, format: str, *, group_size: int | None = None, zero_point: bool = False
) -> Quantized:
    """Rounds a matrix to "int4", "int8" or "float8_e4m3fn", and returns the `(weight, scales, zeros)` for `linear`.

    Each run of `group_size` in a row has a scale, or by default each row. Scales are float32, but for int4 they have
    the matrix's dtype. `zeros` is None without `zero_point`, which fits the integers to each group's own range.
    """
    checks.tensor("weight", weight, 2, checks.FLOATS)
    if not isinstance(format, str) or format not in _LEVELS:
        raise RefusedError(f"format must be one of {', '.join(map(repr, _LEVELS))}, not {format!r}")
    (rows, depth), (dtype, least, greatest), bits = weight.shape, _LEVELS[format], 4 if format == "int4" else 8
    host.require(not (zero_point and dtype.is_floating_point), "a float8 weight takes no zero point")
    if depth == 0 or depth * bits % 8:
        raise RefusedError(f"rows of {depth} weights do not fill one or more whole bytes of {format}")
    size = depth if group_size is None else group_size
    if group_size is not None and (not is_integer(size) or size <= 0 or size % GROUP_MULTIPLE or depth % size):
        raise RefusedError(f"group_size must be a multiple of {GROUP_MULTIPLE} that divides {depth}, but is {size}")
    grouped = weight.unflatten(1, (depth // size, size))
    ends, zeros = (ops.amin(grouped, 2), ops.amax(grouped, 2)), None
    scales = host.empty(grouped.shape[:2], weight.element if bits == 4 else float32)
    _fill("quantize_scales", functools.partial(_scales, least, greatest, bool(zero_point)), scales, *ends)
    if zero_point:
        zeros = host.empty((cdiv(rows * bits, 8), depth // size), dtype)
        _fill("quantize_zeros", functools.partial(_zeros, least, greatest, bits), zeros, *ends, scales)
    described = Format(bits, 0 if group_size is None else specialize(size), bool(zero_point), 8 if bits == 4 else 0)
    levels = host.empty((rows, depth * bits // 8), dtype)
    _fill("quantize", functools.partial(_levels, least, greatest, described), levels, weight, scales, zeros)
    return levels, scales, zeros


def _repack(
    bits: int, packed_dim: int, paired_dim: int, interleaved: bool, offset: int, out: Tile, words: Tile, order: Tile
) -> None:
    """`words` is packed along `packed_dim`, and `out` pairs 4-bit fields along `paired_dim`."""

    def field(rows: Tile, columns: Tile) -> Tile:
        if order is not None:
            columns = order.source[columns].load()
        place = (columns if packed_dim else rows) % (32 // bits)
        word = (
            words.source[rows, columns // (32 // bits)] if packed_dim else words.source[rows // (32 // bits), columns]
        )
        if interleaved:  # the even places come first, and then the odd ones
            place = place // 2 + place % 2 * 4
        return (word >> (place * bits).to(ntl.int32)) + offset & (1 << bits) - 1

    rows, columns = _places(out)
    if bits == 8:
        out.store(field(rows, columns))
    elif paired_dim:
        out.store(field(rows, 2 * columns) | field(rows, 2 * columns + 1) << 4)
    else:
        out.store(field(2 * rows, columns) | field(2 * rows + 1, columns) << 4)


def _check_stored(qweight: SymTensor, qzeros: SymTensor, scales: SymTensor) -> None:
    checks.tensor("qweight", qweight, 2, (int32,))
    checks.tensor("qzeros", qzeros, 2, (int32,))
    checks.tensor("scales", scales, 2, checks.FLOATS)
    host.require(scales.numel() > 0, "scales must not be empty")


def _repacked_zeros(qzeros: SymTensor, rows: Size, bits: int, interleaved: bool, offset: int) -> SymTensor:
    zeros = host.empty((rows * bits // 8, qzeros.shape[0]), uint8)
    return _fill("repack_zeros", functools.partial(_repack, bits, 0, 0, interleaved, offset), zeros, qzeros.mT, None)


def _order_of_groups(g_idx: SymTensor, groups: Size) -> SymTensor | None:
    """Returns the order of columns that puts each group together, or None if they are so already."""
    expected = ops.arange(groups, dtype=g_idx.element)[:, None]
    if ops.all(ops.eq(g_idx.unflatten(0, (groups, -1)), expected)).item():
        return None
    ranked, order = ops.sort(g_idx)
    is_even = ops.all(ops.eq(ranked.unflatten(0, (groups, -1)), expected)).item()
    host.require(is_even, "g_idx must give the same number of columns to each group of scales")
    found: SymTensor = order
    return found


@operator
def repack_gptq(
    qweight: SymTensor, qzeros: SymTensor, scales: SymTensor, g_idx: SymTensor | None, *, v2: bool = False
) -> tuple[SymTensor, SymTensor, SymTensor, SymTensor | None]:
    """Returns `(weight, scales, zeros, order)` for `linear`, from a GPTQ layer of 4 or 8 bits.

    `order` is None, unless `g_idx` scatters the groups, as `desc_act` does. `linear` must then be given
    `input[..., order]`. `v2` is for the checkpoint format "gptq_v2", whose zeros are not stored less one.
    """
    _check_stored(qweight, qzeros, scales)
    groups, rows = scales.shape
    bits = 4 if qzeros.shape[1] * 8 == rows else 8
    if (qzeros.shape[0] != groups) | (qzeros.shape[1] * 32 != rows * bits):
        raise RefusedError(f"qzeros of {qzeros.shape} are not 4 or 8 bits for each of scales of {scales.shape}")
    checks.shape("qweight", qweight, (qweight.shape[0], rows))
    depth, order = qweight.shape[0] * (32 // bits), None
    if depth % groups:
        raise RefusedError(f"rows of {depth} cannot be divided into {groups} equal groups")
    if g_idx is not None:
        checks.tensor("g_idx", g_idx, 1, (int32, int64))
        checks.shape("g_idx", g_idx, (depth,))
        order = _order_of_groups(g_idx, groups)
    levels = host.empty((rows, depth * bits // 8), uint8)
    _fill("repack", functools.partial(_repack, bits, 1, 1, False, 0), levels, qweight.mT, order)
    zeros = _repacked_zeros(qzeros, rows, bits, False, 0 if v2 else 1)
    return levels, host.empty((rows, groups), scales.element).copy_(scales.mT), zeros, order


@operator
def repack_awq(qweight: SymTensor, qzeros: SymTensor, scales: SymTensor) -> Quantized:
    """Returns `(weight, scales, zeros)` for `linear`, from a 4-bit AWQ layer of the version "gemm"."""
    _check_stored(qweight, qzeros, scales)
    (groups, rows), depth = scales.shape, qweight.shape[0]
    if (qweight.shape[1] * 8 != rows) | (depth % (2 * groups) != 0):
        raise RefusedError(f"qweight of {qweight.shape} and scales of {scales.shape} are not a 4-bit layer for gemm")
    checks.shape("qzeros", qzeros, (groups, rows // 8))
    levels = host.empty((rows, depth // 2), uint8)
    _fill("repack", functools.partial(_repack, 4, 0, 1, True, 0), levels, qweight.mT, None)
    zeros = _repacked_zeros(qzeros, rows, 4, True, 0)
    return levels, host.empty((rows, groups), scales.element).copy_(scales.mT), zeros
