"""Code that older versions of Triton or its assembler get wrong is refused."""

import math

import numpy as np
import pytest
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import get_ptxas
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw


@triton.jit
def attention_kernel(queries, keys, values, out, steps, WIDTH: tl.constexpr):
    scaled = (queries.load([0, 0]) * 0.125).to(tl.bfloat16)  # computed, so it stays in registers
    largest, weight = tl.full((128,), -1e30, tl.float32), tl.zeros((128,), tl.float32)
    total = tl.zeros((128, 128), tl.float32)
    for step in range(steps):
        scores = tl.dot(scaled, keys.load([step * WIDTH, 0]).T)
        peak = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - peak[:, None]), tl.exp2(largest - peak)
        total = total * shrink[:, None] + tl.dot(weights.to(tl.bfloat16), values.load([step * WIDTH, 0]))
        largest, weight = peak, weight * shrink + tl.sum(weights, 1)
    out.store([0, 0], (total / weight[:, None]).to(tl.bfloat16))


@tw.function
def attention(queries, keys, out, width):
    boxes = (queries, 128), (keys, int(width)), (keys, int(width)), (out, 128)
    descriptors = [TensorDescriptor.from_tensor(tensor, [rows, 128]) for tensor, rows in boxes]
    attention_kernel[(1,)](*descriptors, keys.shape[0] // width, width, num_warps=8, num_stages=2)


def prepare(width):
    specs = (tw.Spec((rows, 128), "bfloat16", own_memory=True) for rows in (128, 512, 128))
    attention.prepare(*specs, width, targets="cuda:90")


def test_an_operand_that_ptxas_12_would_overwrite_is_refused():
    prepare(64)
    if not get_ptxas(90).version.startswith("12."):
        pytest.skip("this ptxas does not have the fault")
    with pytest.raises(tw.CompileError, match="would overwrite an operand"):
        prepare(128)


def test_where_the_fault_is_absent_the_result_is_right(device):
    torch = pytest.importorskip("torch")
    queries, keys, out = (torch.randn(rows, 128, device=device.name).bfloat16() for rows in (128, 512, 128))
    attention(queries, keys, out, 64)
    expected = ((queries * 0.125).float() @ keys.float().T * math.log(2)).softmax(1) @ keys.float()
    torch.testing.assert_close(out.float(), expected, rtol=0, atol=0.02 * expected.abs().max().item())


@triton.jit
def unpacking_kernel(x, packed, out, DEPTH: tl.constexpr):
    rows = tl.arange(0, 16)[:, None]
    pairs = tl.load(packed + rows * (DEPTH // 2) + tl.arange(0, DEPTH // 2))
    levels = tl.interleave(pairs & 15, pairs >> 4).to(tl.float16)
    tl.store(out + rows * 16 + tl.arange(0, 16), tl.dot(tl.load(x + rows * DEPTH + tl.arange(0, DEPTH)), levels.T))


@tw.function
def unpacking(x, packed):
    unpacking_kernel[(1,)](x, packed, out := tw.empty((16, 16), "float32"), int(x.shape[1]))
    return out


@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="only Triton 3.6 is known to have the fault")
def test_a_product_of_unpacked_values_that_triton_would_repeat_part_of_is_refused():
    unpacking.prepare(tw.Spec((16, 32), "float16"), tw.Spec((16, 16), "uint8"), targets="cuda:80")
    with pytest.raises(tw.CompileError, match="wrong sums"):
        unpacking.prepare(tw.Spec((16, 16), "float16"), tw.Spec((16, 8), "uint8"), targets="cuda:80")


@pytest.mark.parametrize("depth", [16, 32])
def test_a_product_of_unpacked_values_is_right_unless_it_is_refused(device, depth):
    x, levels = np.random.default_rng(0).integers(0, 16, (2, 16, depth), np.uint8)
    try:
        found = unpacking(device.put(x.astype("float16")), device.put(levels[:, ::2] + 16 * levels[:, 1::2]))
    except tw.CompileError as error:
        assert depth == 16 and "wrong sums" in str(error)
    else:
        np.testing.assert_array_equal(device.get(found), x.astype(int) @ levels.T)
