"""What format1.twb was built from. That file stands for those that users already have, so it is never built again."""

from pathlib import Path

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw

TARGETS = ["cpu:x86-64", "cuda:90", "hip:gfx942"]
VECTOR = tw.Spec((tw.Dim("n", min=0, max=2**20),), "float32")


@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=["x", "y", "out"])
def played_add(x, y, out, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index, index < n) + tl.load(y + index, index < n), index < n)


@tw.function
def add_into(x, y, out):
    """Adds two vectors."""
    if not x.shape == y.shape == out.shape:
        raise ValueError("sizes differ")
    played_add[(triton.cdiv(x.numel(), 1024),)](x, y, out, x.numel(), 1024)
    return out


@tw.function
def add_many(x, y):
    total = add_into(x, y, tw.empty_like(x))
    for _ in range(tw.choose("more", (1, 2))):
        total = add_into(total, y, tw.empty_like(x))
    return total


@tw.function
def describe(x, count, options, scale=0.5, *, name="é"):
    rows = x.shape[0]
    numbers = (rows * count - 7) // 3, count % 5, tw.min(rows, count) << 2, scale * rows / 4
    return {"row": x[-1], "numbers": numbers, "rest": [options["flag"], name, x.dtype, None, 2 * options["size"]]}


@tw.function
def tuned(x):
    return tw.choose("block", (128, 256, 512))


@triton.jit(do_not_specialize=["step", "scale"], do_not_specialize_on_alignment=["out"])
def tiles_kernel(source, out, step: tl.int8, scale: tl.float16):
    sink = tl.make_tensor_descriptor(out, [64, 64], [64, 1], [32, 64])
    sink.store([32 * tl.program_id(0), 0], source.load([step * tl.program_id(0), 0]) * scale)


@tw.function
def tiles(x, step, scale):
    out, options = tw.empty_like(x), {"num_ctas": 2, "launch_cooperative_grid": True, "launch_pdl": True}
    tiles_kernel[(2,)](TensorDescriptor.from_tensor(x, [32, 64]), out, step, scale, **options)
    return out


add_into.prepare(VECTOR, VECTOR, tw.Spec((tw.Dim("m", min=0, max=2**20),), "float32"), targets=TARGETS)
add_many.prepare(VECTOR, VECTOR, targets=TARGETS)
add_many.configured(more=2).prepare(VECTOR, VECTOR, targets=TARGETS)
describe.prepare(tw.Spec(("m", "n"), "float32", "any"), int, {"flag": True, "size": int}, float, targets=TARGETS[0])
tuned.prepare(VECTOR, targets="cuda:90", tuning=Path(__file__).with_name("tuning.json"))
tiles.prepare(tw.Spec((64, 64), "float16"), tw.Dim("step", max=100), float, targets="cuda:90")
