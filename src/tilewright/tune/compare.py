"""Compares two candidates' outputs on the device, up to rounding."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from __future__ import annotations

import ctypes
import math
from dataclasses import replace

import triton
import triton.language as tl

from .. import _native
from ..errors import CompileError
from ..plan.binary import Target
from ..plan.dtypes import DTYPES
from ..plan.values import TensorInfo, dense_strides
from ..trace.host_code import HostCode
from ..trace.launches import Typed
from ..trace.lower import compile_launches
from ..trace.oracle import CallOracle
from ..trace.run import trace
from ..trace.tensor import SymTensor
from .sandbox import Sandbox, Unsafe, runnable

_BLOCK = 1024
# The error allowed for a float of so many bits, as a share of the largest magnitude in its block.
# Some is needed, since candidates add in different orders.
_TOLERANCES = {8: 0.26, 16: 2e-2, 32: 2e-3, 64: 1e-9}


@triton.jit
def offsets_of(index, sizes, strides):
    offsets = index * 0
    for dim in tl.static_range(len(sizes) - 1, 0, -1):
        offsets += index % sizes[dim] * strides[dim]
        index = index // sizes[dim]
    return offsets + index * strides[0]


@triton.jit(do_not_specialize_on_alignment=["found", "expected"])
def compare_kernel(
    differ, found, expected, count, sizes, found_strides, expected_strides, TOLERANCE: tl.constexpr, BLOCK: tl.constexpr
):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    a = tl.load(found + offsets_of(index, sizes, found_strides), index < count)
    b = tl.load(expected + offsets_of(index, sizes, expected_strides), index < count)
    if TOLERANCE > 0:
        wide: tl.constexpr = tl.float64 if a.dtype == tl.float64 else tl.float32
        a, b = a.to(wide), b.to(wide)
        scale = tl.max(tl.where((index < count) & (b - b == 0), tl.abs(b), 0))
        agree = (a == b) | (tl.abs(a - b) <= TOLERANCE * scale) | ((a != a) & (b != b))
    else:
        agree = a == b
    if tl.max(((index < count) & ~agree).to(tl.int32)):
        tl.store(differ, 1)


def _compare(differ: SymTensor, found: SymTensor, expected: SymTensor) -> None:
    """The host code that sets `differ` to 1 if the tensors differ."""
    tolerance = _TOLERANCES[found.element.bits] * found.is_floating_point()
    layout = (tuple(Typed(number, "i64") for number in part) for part in (found.sizes, found.steps, expected.steps))
    grid = ((found.numel() + _BLOCK - 1) // _BLOCK,)
    compare_kernel[grid](differ, found, expected, Typed(found.numel(), "i64"), *layout, tolerance, _BLOCK)


def _simplified(found: TensorInfo, expected: TensorInfo) -> list[TensorInfo]:
    """Returns the two tensors flattened if possible, and as unsigned if integers, so that fewer binaries are needed."""
    dtype = found.dtype if found.dtype.is_floating_point else DTYPES[f"uint{found.dtype.bits}"]
    count = math.prod(found.shape)
    if not found.shape or found.strides == expected.strides == dense_strides(found.shape):
        return [TensorInfo(dtype, (count,), (1,), tensor.address) for tensor in (found, expected)]
    return [replace(tensor, dtype=dtype) for tensor in (found, expected)]


class Comparer:
    """Runs the comparison kernel in a sandbox's session."""

    def __init__(self, sandbox: Sandbox, target: Target) -> None:
        self._session, self._target = sandbox.session, target
        self._flag = sandbox.allocate(4)
        self._loaded: dict[tuple[TensorInfo, TensorInfo], _native.Function] = {}

    def agree(self, found: TensorInfo, expected: TensorInfo) -> bool:
        """Whether two tensors have the same dtype, shape and values."""
        if (found.dtype, found.shape) != (expected.dtype, expected.shape):
            return False
        session = self._session
        if (found, expected) not in self._loaded:
            values = [TensorInfo(DTYPES["int32"], (1,), (1,), self._flag), *_simplified(found, expected)]
            oracle = CallOracle(session.index, session.model, session.multiprocessors, None)
            traced = trace(HostCode("compare", _compare), "", values, self._target, oracle)
            try:
                launches = compile_launches(traced.tracer, traced.tracer.requests)
            except CompileError as error:  # a target can copy a dtype that it cannot compute with
                raise Unsafe(f"outputs of {found.dtype} cannot be compared: {error}") from None
            self._loaded[found, expected] = runnable(traced, launches, lambda memory: values[memory].address)
        differ = ctypes.c_int32()
        session.clear(self._flag, 4)
        session.run(self._loaded[found, expected])
        session.copy(ctypes.addressof(differ), self._flag, 4)
        session.synchronize()
        return not differ.value
