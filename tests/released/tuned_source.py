"""What exported_tuning.json holds results for. The first release wrote that file, so it is never written again.

Its entries came from that release's own tracer, cache and export. They were not timed: each winner was set to the last
option on offer, so that it differs from the default. The operators' are for cuda:90, and the rest for cpu:x86-64.
"""

import triton
import triton.language as tl

import tilewright as tw
from tilewright import ops


def spec(*shape, dtype="float16"):
    return tw.Spec(shape, dtype, own_memory=True)


MATRIX, BATCH, VECTOR = spec(2048, 2048), spec(2, 2048, 2048), spec(2048)
FP8, SCALE = spec(2048, 2048, dtype="float8_e4m3fn"), spec(1, dtype="float32")
HEADS, PACKED, STARTS = spec(4, 16, 2048, 64), spec(8192, 16, 64), spec(5, dtype="int32")
OPERATORS = {
    "addmm": (VECTOR, MATRIX, MATRIX),
    "bmm": (BATCH, BATCH),
    "gated_linear": (MATRIX, MATRIX),
    "gemm": (MATRIX, MATRIX),
    "linear": (MATRIX, MATRIX, VECTOR),
    "matmul": (BATCH, MATRIX),
    "mm": (MATRIX, MATRIX),
    "norm_linear": (MATRIX, VECTOR, MATRIX),
    "scaled_mm": (FP8, FP8, SCALE, SCALE),
    "conv1d": (spec(8, 128, 1024), spec(128, 128, 3)),
    "conv2d": (spec(8, 128, 32, 32), spec(128, 128, 3, 3)),
    "conv3d": (spec(2, 64, 16, 16, 16), spec(64, 64, 3, 3, 3)),
    "scaled_dot_product_attention": (HEADS, HEADS, HEADS),
    "varlen_attn": (PACKED, PACKED, PACKED, STARTS, STARTS, 2048, 2048),
}


@triton.jit
def mark_kernel(out, MARK: tl.constexpr):
    tl.store(out, MARK)


marking = triton.autotune([triton.Config({"MARK": 1}), triton.Config({"MARK": 2})], key=[])(mark_kernel)


def filler(size):
    """A kernel in the language, which writes its tile's size. All that this makes have the name "application"."""

    def application(out):
        out = tl.zeros(out.shape, tl.float32) + out.shape[0]

    return tw.make(lambda out: out.tile((size,)), application, (tw.Tensor(1),))


fill = filler(tw.Symbol("WIDTH", meta=True, lower_bound=2, upper_bound=4))
fill_too = filler(tw.Symbol("LENGTH", meta=True, lower_bound=8, upper_bound=16))


@tw.function
def plain(x):
    return tw.choose("way", (1, 2))


@tw.function
def calls_an_operator(x):
    return tw.choose("way", (1, 2)) + ops.add(x, x).ndim - 1


@tw.function
def calls_kernels(x):
    fill(x[:1])
    fill_too(x[1:2])
    marking[(1,)](x[2:])
    return tw.choose("way", (1, 2))


@tw.function
def bmm(a, b, allow_tf32=False, out=None):
    """It has an operator's name, signature and choice."""
    ops.add(a[0, 0], b[0, 0])
    return tw.choose("tiles", ((64, 64), (128, 128)))[0]


FUNCTIONS = {function: (spec(3, dtype="float32"),) for function in (plain, calls_an_operator, calls_kernels)}
FUNCTIONS[bmm] = OPERATORS["bmm"]
