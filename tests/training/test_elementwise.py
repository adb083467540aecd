"""`tw.elementwise` differentiates the body of its function."""

import pytest
import triton
import triton.language as tl
from ops.gradients import agrees
from ops.table import torch

import tilewright as tw
import tilewright.language as ntl
from tilewright.language import libdevice

pytestmark = pytest.mark.usefixtures("untuned")


def test_two_operands_broadcast_and_promote(device):
    @tw.elementwise
    def soft_gate(x, gate, /, floor=0.25):
        return x * ntl.maximum(ntl.sigmoid(gate), floor) ** 2

    def reference(x, gate, floor=0.25):
        return x * gate.sigmoid().clamp(min=floor) ** 2

    x, gate = torch.randn(5, 1, 33, device=device.name), torch.randn(4, 33, device=device.name)
    assert agrees(soft_gate, reference, ((x, gate.half()), {}))
    assert agrees(soft_gate, reference, ((x[0, 0, 0], gate), {"floor": 0.5}))


def every_function(x, y):
    """`x` is between 0.1 and 0.9, and `y` between 1.1 and 1.9."""
    found = ntl.add(x, y) * ntl.sub(x, y) + ntl.mul(x, -y) + x / y + y % x + ntl.fma(x, y, x) + abs(x - 0.5)
    found += libdevice.copysign(x - 0.5, y - 1.5) + ntl.maximum(x, y - 1) + ntl.minimum(y - 1, x) + libdevice.fmod(y, x)
    found += ntl.clamp(x, y - 1.5, y - 1) + x.exp() + libdevice.expm1(y) + ntl.exp2(x) + libdevice.exp10(x) + ntl.log(x)
    found += libdevice.log1p(y) + ntl.log2(y) + libdevice.log10(x) + libdevice.pow(x, y) + ntl.sqrt(x) + ntl.rsqrt(y)
    found += libdevice.cbrt(y) + libdevice.hypot(x, y) + ntl.sigmoid(x) + ntl.sin(x) + ntl.cos(y) + libdevice.tan(x)
    found += libdevice.asin(x) * libdevice.acos(x) + libdevice.atan(y) + libdevice.atan2(x, y) + libdevice.sinh(x)
    found += libdevice.cosh(y) + libdevice.tanh(x) + libdevice.asinh(y) + libdevice.acosh(y) + libdevice.atanh(x)
    return found + ntl.erf(x) + libdevice.erfc(y) + libdevice.erfinv(x) + ntl.floor(4 * x) * y


def in_pytorch(x, y):
    found = (x + y) * (x - y) - x * y + x / y + 2 * y.fmod(x) + x * y + x + (x - 0.5).abs()
    found += (x - 0.5).copysign(y - 1.5) + x.maximum(y - 1) + x.minimum(y - 1)
    found += x.clamp(y - 1.5, y - 1) + x.exp() + y.expm1() + x.exp2() + 10**x + x.log()
    found += y.log1p() + y.log2() + x.log10() + x**y + x.sqrt() + y.rsqrt()
    found += y ** (1 / 3) + x.hypot(y) + x.sigmoid() + x.sin() + y.cos() + x.tan()
    found += x.asin() * x.acos() + y.atan() + x.atan2(y) + x.sinh()
    found += y.cosh() + x.tanh() + y.asinh() + y.acosh() + x.atanh()
    return found + x.erf() + y.erfc() + x.erfinv() + (4 * x).floor() * y


def test_every_known_derivative_agrees_with_pytorchs(device):
    generator = torch.Generator().manual_seed(0)
    x, y = (start + 0.8 * torch.rand(200, dtype=torch.float64, generator=generator) for start in (0.1, 1.1))
    assert agrees(tw.elementwise(every_function), in_pytorch, ((x.to(device.name), y.to(device.name)), {}))


@triton.jit
def cube(x):
    return x * x * x


def test_loops_branches_casts_and_jitted_helpers(device):
    @tw.elementwise
    def newton(x, y):
        root, unused = ntl.zeros_like(x) + 1, y * 2
        for step in range(4):
            root = (root + x / root) / 2 + step
        if x.dtype == tl.float32:
            root *= cube(y).to(tl.float64).to(x.dtype)
        else:
            root = root + y
        return ntl.where(y > 0, root, x.to(tl.int32) * y)

    def reference(x, y):
        root = 1
        for step in range(4):
            root = (root + x / root) / 2 + step
        return torch.where(y > 0, root * y**3, x.int() * y)

    x, y = 1 + 5 * torch.rand(70, device=device.name), torch.randn(70, device=device.name)
    assert agrees(newton, reference, ((x, y), {}))


def test_a_function_that_is_flat_has_zeros_and_no_nans(device):
    x = torch.tensor([-200.0, -1, 4], device=device.name, requires_grad=True)
    tw.elementwise(lambda x: 1 / (1 + ntl.exp(-x * 60)) + ntl.sqrt(ntl.maximum(x, 0)))(x).sum().backward()
    torch.testing.assert_close(x.grad.cpu(), torch.tensor([0, 0, 0.25]))


def test_an_unknown_derivative_is_named_with_its_line_and_can_be_given():
    @tw.elementwise
    def log_gamma(x):
        return libdevice.lgamma(x)

    x = torch.tensor([0.5, 3.0], requires_grad=True)
    with pytest.raises(tw.CompileError, match=r"(?s)derivative of lgamma is not known.*gradient.*test_elementwise.py"):
        log_gamma(x).sum().backward()
    log_gamma.gradient(lambda grad, x: grad * 2 * x)
    log_gamma(x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.detach())
