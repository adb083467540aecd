"""Fusion keeps PyTorch's results, with fewer launches."""

import math

import pytest
import torch
from exporting import Module, agreeing, launches
from torch import nn
from torch.export import Dim
from torch.nn import functional

pytestmark = pytest.mark.usefixtures("untuned")


def batch_norm(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    return norm


def spelled_gelu(x, factor=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + factor * x**3)))


def heads(x):
    return x.unflatten(-1, (2, 16)).transpose(1, 2)


def attention(m, x, causal=False, padded=False):
    positions = torch.arange(x.shape[1], device=x.device)
    mask = (positions <= positions[:, None]) if causal else torch.ones((), dtype=torch.bool, device=x.device)
    mask = mask & ((x[:, None, None, :, 0] > 0) | (positions == 0)) if padded else mask
    mask = mask.expand(x.shape[0], 1, x.shape[1], x.shape[1])
    found = functional.scaled_dot_product_attention(heads(m.q(x)), heads(m.k(x)), heads(m.v(x)), mask)
    return found.transpose(1, 2).flatten(2)


def rotary(m, x):
    low, high = x.chunk(2, -1)
    return x * m.a.bias + torch.cat((-high, low), -1) * m.b.bias


def twice_used(m, x):
    y = m.a(x)
    return y.relu(), y + x


# What a module computes, and the most launches that it may take.
TEXT = {
    "weights alone": (lambda m, x: x @ (m.a.weight.exp() @ m.b.weight).t(), 1),
    "a chain": (lambda m, x: torch.where(x > 0, x.sin() * 2, m.a.bias).clamp(max=1) + x.flip(0).exp(), 2),
    "a chain into a norm": (lambda m, x: functional.layer_norm(x * 2 + m.a.bias, (32,), m.b.bias).tanh(), 1),
    "a spelled RMS norm": (lambda m, x: m.a.bias * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6), 1),
    "a chain into a sum": (lambda m, x: (x * x.sigmoid()).sum(1), 1),
    "an epilogue": (lambda m, x: x + spelled_gelu(m.a(x)), 1),
    "a residual past a reshape": (lambda m, x: x + m.a(heads(x).transpose(1, 2).reshape(-1, 32)).view_as(x), 1),
    "almost an activation": (lambda m, x: spelled_gelu(m.a(x), 0.4), 2),
    "a product that is used twice": (twice_used, 3),
    "a shared input": (lambda m, x: functional.silu(m.a(x)) * m.b(x), 2),
    "a mask of ones": (attention, 2),
    "a causal mask": (lambda m, x: attention(m, x, causal=True), 2),
    "a causal mask with padding": (lambda m, x: attention(m, x, causal=True, padded=True), 5),
    "halves that swap": (rotary, 4),
}


@pytest.mark.parametrize("name", TEXT)
def test_products_chains_and_masks(name, device):
    torch.manual_seed(0)
    function, most = TEXT[name]
    module = Module(function, **{layer: nn.Linear(32, 32) for layer in "abqkv"}).to(device.name)
    x, y = torch.randn(2, 5, 32, device=device.name), torch.randn(3, 20, 32, device=device.name)
    sizes = [{0: Dim("batch", max=4), 1: Dim.DYNAMIC(max=32)}]
    assert 0 < launches(agreeing(module, x, sizes=sizes, others=[(y,)], tolerance=1e-4), x) <= most


def test_a_convolution_takes_in_its_norm_residual_and_activation(device, monkeypatch):
    def block(m, x):
        y = m.first_norm(m.first(x)).relu()
        return m.last_norm((y + m.second_norm(m.second(y))).relu()).mean((2, 3))

    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    layers = {"first": nn.Conv2d(3, 16, 3, bias=False), "second": nn.Conv2d(16, 16, 3, padding=1)}
    module = Module(block, **layers, **{f"{name}_norm": batch_norm(16) for name in ("first", "second", "last")})
    x = torch.randn(2, 3, 9, 9, device=device.name)
    assert 0 < launches(agreeing(module.to(device.name), x, tolerance=1e-4), x) <= 5


def test_each_step_of_a_chain_is_rounded_as_in_pytorch(device):
    module = Module(lambda m, x: ((x + 256) - 256) * 3 + (x * 100).to(torch.int8))
    agreeing(module, torch.linspace(-1, 1, 50, dtype=torch.bfloat16, device=device.name), tolerance=0)
