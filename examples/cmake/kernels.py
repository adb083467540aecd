"""The source of ops.twb. `tilewright build` runs this file, and gives `prepare` its targets."""

import triton
import triton.language as tl

import tilewright as tw


@triton.jit
def axpy_kernel(alpha, x, y, out, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < n
    tl.store(out + index, alpha * tl.load(x + index, inside) + tl.load(y + index, inside), inside)


@tw.function
def axpy(alpha, x, y):
    """alpha * x + y, for two vectors."""
    tw.require(x.shape == y.shape, "x and y differ in length")
    tw.require(x.is_contiguous() and y.is_contiguous(), "x and y must be dense")
    out = tw.empty_like(x)
    axpy_kernel[(triton.cdiv(x.numel(), 1024),)](alpha, x, y, out, x.numel(), BLOCK=1024)
    return out


# Two names, so that vectors of different lengths meet the function's own refusal.
x, y = (tw.Spec((tw.Dim(name, max=2**30),), "float32") for name in "mn")
axpy.prepare(float, x, y)
