"""Whether two stretches of a device's memory hold the same values, up to rounding."""

from __future__ import annotations

import ctypes
from typing import Any

import triton
import triton.language as tl

from ..plan.binary import Target
from ..plan.dtypes import DTYPES
from ..plan.values import TensorInfo
from ..trace.lower import finish_compiling, start_compiling
from ..trace.oracle import CallOracle
from ..trace.run import trace
from ..trace.tracer import HostCode
from .sandbox import Sandbox, Span, runnable

_BLOCK = 1024
# By a float's bits, as a share of the largest magnitude among its neighbours. Candidates add in different orders.
_TOLERANCES = {8: 0.26, 16: 2e-2, 32: 2e-3, 64: 1e-9}


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["found", "expected"])
def compare_kernel(differ, found, expected, count, TOLERANCE: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(found + index, index < count), tl.load(expected + index, index < count)
    if TOLERANCE:
        wide: tl.constexpr = tl.float64 if a.dtype == tl.float64 else tl.float32
        a, b = a.to(wide), b.to(wide)
        scale = tl.max(tl.where((index < count) & (b - b == 0), tl.abs(b), 0))
        agree = (a == b) | (tl.abs(a - b) <= TOLERANCE * scale) | ((a != a) & (b != b))
    else:
        agree = a == b
    if tl.max(((index < count) & ~agree).to(tl.int32)):
        tl.store(differ, 1)


def _compare(differ: Any, found: Any, expected: Any) -> None:
    tolerance = _TOLERANCES[found.element.bits] * found.is_floating_point()
    compare_kernel[((found.numel() + _BLOCK - 1) // _BLOCK,)](differ, found, expected, found.numel(), tolerance, _BLOCK)


class Comparer:
    def __init__(self, sandbox: Sandbox, target: Target) -> None:
        self._session, self._target = sandbox.session, target
        self._flag = sandbox.allocate(4)
        self._loaded: dict[tuple[Span, int], Any] = {}

    def agree(self, found: Span, expected: int) -> bool:
        session = self._session
        if (found, expected) not in self._loaded:
            dtype = found.dtype if found.dtype.is_floating_point else DTYPES["uint8"]
            values = [TensorInfo(dtype, (found.size // dtype.itemsize,), (1,), at) for at in (found.address, expected)]
            values.insert(0, TensorInfo(DTYPES["int32"], (1,), (1,), self._flag))
            oracle = CallOracle(session.index, session.model, session.multiprocessors, None)
            traced = trace(HostCode("compare", _compare), "", values, self._target, oracle)
            launches = [finish_compiling(r, start_compiling(traced.tracer, r)) for r in traced.tracer.requests]
            self._loaded[found, expected] = runnable(traced, launches, lambda memory: values[memory].address)
        differ = ctypes.c_int32()
        session.clear(self._flag, 4)
        session.run(self._loaded[found, expected])
        session.copy(ctypes.addressof(differ), self._flag, 4)
        session.synchronize()
        return not differ.value
