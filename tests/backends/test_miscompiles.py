"""Hopper code that older assemblers get wrong is refused."""

import math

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
