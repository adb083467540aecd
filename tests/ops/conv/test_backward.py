"""The backward operators of convolutions, pools and the norms over channels, called directly."""

import pytest
import torch
from ops.images import DTYPES, LAYOUTS, assert_near, drawn, exact, varied

import tilewright as tw
from tilewright import ops

F, aten = torch.nn.functional, torch.ops.aten
pytestmark = pytest.mark.usefixtures("untuned")

# the input, the weight, and ATen's arguments from the stride to the groups
CONVOLUTIONS = [
    ((2, 18, 9, 10), (20, 18, 3, 2), ([2, 3], [1, 0], [1, 2], False, [0, 0], 1)),
    ((3, 6, 21), (6, 1, 4), ([1], [5], [2], False, [0], 6)),
    ((2, 4, 3, 5, 4), (4, 3, 2, 3, 1), ([2, 1, 3], [0, 1, 0], [1, 1, 1], True, [1, 0, 2], 2)),
]


@pytest.mark.parametrize(("shape", "filters", "geometry", "dtype", "layout"), varied(CONVOLUTIONS, DTYPES, LAYOUTS))
@pytest.mark.sampled(1)
def test_convolution_backward_is_atens(device, shape, filters, geometry, dtype, layout):
    x, weight = drawn(device, shape, dtype, layout), drawn(device, filters, dtype)
    grad = drawn(device, aten.convolution(exact(x), exact(weight), None, *geometry).shape, dtype, layout)
    options = [grad.shape[1]], *geometry, [True] * 3
    expected = aten.convolution_backward(exact(grad), exact(x), exact(weight), *options)
    for found, wanted in zip(ops.convolution_backward(grad, x, weight, *options), expected, strict=True):
        assert_near(found, wanted, dtype)


def test_a_mask_leaves_gradients_out(device):
    x, weight = drawn(device, (2, 3, 5)), drawn(device, (3, 3, 1))
    found = ops.convolution_backward(x, x, weight, output_mask=(False, False, True))
    assert found[:2] == (None, None)
    assert_near(found[2], exact(x).sum((0, 2)), torch.float32)


def test_adaptive_windows_are_found_when_their_products_pass_32_bits(device):
    x, grad = torch.zeros(1, 70001, dtype=torch.float64, requires_grad=True), drawn(device, (1, 50000))
    (expected,) = torch.autograd.grad(F.adaptive_avg_pool1d(x, 50000), x, exact(grad))
    assert_near(ops.adaptive_avg_pool_backward(grad, [70001]), expected, torch.float32)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("grad_output must have the shape", lambda x: ops.convolution_backward(x, x, x.new_ones(4, 4, 3))),
        ("does not suit", lambda x: ops.convolution_backward(x, x, x.new_ones(4, 3, 1))),
        ("output_mask", lambda x: ops.convolution_backward(x, x, x.new_ones(4, 4, 1), output_mask=[True])),
        ("grad_output must have the shape", lambda x: ops.avg_pool_backward(x, [6], 2)),
        ("input_size", lambda x: ops.adaptive_avg_pool_backward(x, [0])),
        ("indices must be int64", lambda x: ops.max_pool_backward(x, [12], x)),
        ("running_mean and running_var", lambda x: ops.batch_norm_backward(x, x, None, None)),
        ("3 groups", lambda x: ops.group_norm_backward(x, x, 3)),
        ("grad_output must have the shape", lambda x: ops.group_norm_backward(x[:1], x, 2)),
    ],
)
def test_arguments_that_do_not_fit_are_refused(message, call):
    with pytest.raises(tw.RefusedError, match=message):
        call(torch.ones(2, 4, 6))
