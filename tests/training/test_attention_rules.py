"""The gradients of attention, of the operators that work in place, and of those that draw or quantize."""

import math

import pytest
from ops.gradients import agrees, check_op_info_gradients
from ops.table import Row, torch

import tilewright as tw
from tilewright import ops

F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("untuned")


def randn(device, *shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device.name, dtype) for shape in shapes]


def attention(query, key, value, mask=0, *, is_causal=False, window_size=(-1, -1), softcap=None, enable_gqa=False):
    key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool)
    seen = seen.tril() if is_causal else seen
    seen = seen if window_size[0] < 0 else seen.triu(-window_size[0])
    return (scores + mask).masked_fill(~seen, -math.inf).softmax(-1) @ value


def test_attention_gives_gradients_to_broadcast_keys_and_to_a_bias(device):
    tensors = randn(device, (2, 4, 19, 16), (2, 21, 16), (1, 2, 21, 16), (4, 1, 21))
    options = {"is_causal": True, "window_size": (7, -1), "softcap": 3.0, "enable_gqa": True}
    assert agrees(ops.scaled_dot_product_attention, attention, (tensors, options), slack=4)


@pytest.mark.parametrize("shape", [(1, 2, 19, 16), (19, 16)], ids=["batch", "batch and heads"])
def test_one_query_attends_to_a_batch_of_keys(device, shape):
    tensors = randn(device, shape, (3, 2, 21, 16), (3, 2, 21, 16))
    torch.testing.assert_close(ops.scaled_dot_product_attention(*tensors), F.scaled_dot_product_attention(*tensors))
    assert agrees(ops.scaled_dot_product_attention, F.scaled_dot_product_attention, (tensors, {}), slack=4)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("batch", [2, 1], ids=["own queries", "shared queries"])
def test_attention_in_bfloat16(batch):
    query, key, value = (torch.randn(2, heads, 300, 64, dtype=torch.bfloat16, device="cuda") for heads in (4, 2, 2))
    options = {"is_causal": True, "enable_gqa": True}
    assert agrees(ops.scaled_dot_product_attention, attention, ((query[:batch], key, value), options))


def test_attention_agrees_on_pytorchs_own_samples(device):
    """They reach 9. Beside keys so large, the rounding of the saved result would swamp the query's gradient."""
    row = Row("scaled_dot_product_attention", [], refused=["seed"], reorder=lambda *xs: [x / 4 for x in xs], slack=4)
    check_op_info_gradients(row, device)


def test_the_log_sum_exp_of_attention_says_that_it_has_no_gradient():
    query = torch.randn(1, 1, 5, 16, requires_grad=True)
    out, lse = ops.scaled_dot_product_attention(query, query, query, return_lse=True)
    out.sum().backward(retain_graph=True)
    assert query.grad.abs().sum() > 0
    with pytest.raises(tw.RefusedError, match="log-sum-exp has no gradient"):
        (out.sum() + lse.sum()).backward()


def test_packed_attention(device):
    starts = torch.tensor([0, 5, 19], dtype=torch.int32, device=device.name)

    def ours(*tensors):
        return ops.varlen_attn(*tensors, starts, starts, 14, 14, window_size=(-1, 0))

    def reference(*tensors):
        sequences = zip(*(x.transpose(0, 1).split([5, 14], 1) for x in tensors), strict=True)
        return torch.cat([attention(*parts, is_causal=True) for parts in sequences], 1).transpose(0, 1)

    assert agrees(ours, reference, (randn(device, *[(19, 2, 16)] * 3), {}), slack=4)


@pytest.mark.parametrize("is_neox", [True, False])
def test_a_rotation_in_place_is_recorded_for_the_tensor_that_it_changes(device, is_neox):
    positions, (angles,) = torch.tensor([3, 0, 7], device=device.name), randn(device, (9, 4))
    cache = torch.cat([angles.cos(), angles.sin()], 1)

    def ours(x):
        joined = x * 1
        ops.rotary_embedding(positions, joined[:, :24], joined[:, 24:36], 12, cache, is_neox)
        return joined

    def reference(x):
        heads, (cos, sin) = x.view(3, 4, 12).clone(), cache[positions, None].cpu().double().chunk(2, -1)
        first, second = (slice(4), slice(4, 8)) if is_neox else (slice(0, 8, 2), slice(1, 8, 2))
        a, b = heads[:, :3, first].clone(), heads[:, :3, second].clone()
        heads[:, :3, first], heads[:, :3, second] = a * cos - b * sin, b * cos + a * sin
        return heads.flatten(1)

    (x,) = randn(device, (3, 48))
    torch.testing.assert_close(ours(x.clone().requires_grad_()).detach().cpu().double(), reference(x.cpu().double()))
    assert agrees(ours, reference, ((x,), {}))


@pytest.mark.parametrize("used", [slice(2), slice(1), slice(1, 2)], ids=["both", "norm", "sum"])
def test_fused_add_rms_norm(device, used):
    def ours(x, residual, weight):
        pair = x * 1, residual * 1
        ops.fused_add_rms_norm(*pair, weight, 1e-5)
        return pair[used]

    def reference(x, residual, weight):
        return (F.rms_norm(x + residual, weight.shape, weight, 1e-5), x + residual)[used]

    assert agrees(ours, reference, (randn(device, (5, 40), (5, 40), (40,)), {}))


@pytest.mark.parametrize("name", ["dropout", "alpha_dropout"])
def test_the_gradient_of_dropout_has_the_same_mask(device, name):
    x = torch.ones(30, 40, device=device.name).T.requires_grad_()
    at_one, at_zero = (getattr(ops, name)(value, 0.3, True, seed=5) for value in (x, x.detach() * 0))
    at_one.sum().backward()
    torch.testing.assert_close(x.grad, at_one.detach() - at_zero)
    assert 0.2 < (x.grad == 0).float().mean() < 0.4


def test_the_weights_of_bincount(device):
    weights = torch.ones(4, device=device.name, requires_grad=True)
    counts = ops.bincount(torch.tensor([2, 0, 9, 2], device=device.name), weights, length=3)
    counts.backward(torch.tensor([10.0, 20, 30], device=device.name))
    assert weights.grad.tolist() == [30, 10, 0, 30]


def test_a_quantized_layer_passes_the_gradient_to_its_input(device):
    x, matrix = randn(device, (5, 64), (24, 64))
    levels, scales, zeros = ops.quantize_weight(matrix, "int8")
    dense = ops.linear(torch.eye(64, device=device.name), levels, scales=scales, zeros=zeros).cpu().double()
    assert agrees(lambda x: ops.linear(x, levels, scales=scales, zeros=zeros), lambda x: x @ dense, ((x,), {}), slack=4)
    with pytest.raises(tw.RefusedError, match="linear has no gradient for scales"):
        ops.linear(x, levels, scales=scales.requires_grad_(), zeros=zeros).sum().backward()
