"""The gradients of convolutions, pools and the norms over channels under autograd, beside PyTorch's."""

import pytest
import torch
from ops.conv import test_convolution, test_pooling
from ops.gradients import agrees, check_op_info_gradients
from ops.images import DTYPES, LAYOUTS, assert_near, drawn, exact, varied
from ops.table import Row, mapped, sampled, sharded
from ops.test_image_samples import NAMES

from tilewright import ops

F = torch.nn.functional
pytestmark = [
    pytest.mark.usefixtures("untuned"),
    pytest.mark.filterwarnings("ignore:Using padding=.same."),
]


def assert_agrees(name, *args, fixed=(), **options):
    assert agrees(getattr(ops, name), getattr(F, name), (args, options), 2, fixed)


@pytest.mark.parametrize(
    ("shape", "filters", "options", "dtype", "layout"), varied(test_convolution.CASES, DTYPES, LAYOUTS)
)
@pytest.mark.sampled(1)
def test_a_convolution_has_pytorchs_gradients(device, shape, filters, options, dtype, layout):
    x, weight, bias = (drawn(device, sizes, dtype, layout) for sizes in (shape, filters, (1, filters[0])))
    assert_agrees(f"conv{len(shape) - 2}d", x, weight, bias[0], **options)


@pytest.mark.parametrize(
    ("name", "shape", "args", "options", "dtype", "layout"), varied(test_pooling.CASES, DTYPES, LAYOUTS)
)
@pytest.mark.sampled(2)
def test_a_pool_has_pytorchs_gradients(device, name, shape, args, options, dtype, layout):
    x = drawn(device, shape, dtype, layout)
    assert_agrees(name, x.abs() if name == "lp_pool3d" else x, *args, **options)  # a negative sum has no root


# the name, the shape, and the options; `tracked` adds running moments
NORMS = [
    ("batch_norm", (3, 5, 7, 9), {"training": True}, True),
    ("batch_norm", (300, 70), {"training": True, "eps": 0.5}, True),
    ("batch_norm", (2, 3, 2500), {}, True),
    ("instance_norm", (2, 6, 3, 4, 5), {}, False),
    ("instance_norm", (2, 6, 50), {"use_input_stats": False}, True),
    ("group_norm", (3, 12, 17, 19), {"num_groups": 3}, False),
    ("group_norm", (4, 18), {"num_groups": 2}, False),
]


@pytest.mark.parametrize(
    ("name", "shape", "options", "tracked", "dtype", "layout", "affine"), varied(NORMS, DTYPES, LAYOUTS, (True, False))
)
@pytest.mark.sampled(2)
def test_a_norm_has_pytorchs_gradients(device, name, shape, options, tracked, dtype, layout, affine):
    vectors = drawn(device, (4, shape[1]), dtype if layout == "first" else torch.float32)
    options = options | ({"weight": vectors[0], "bias": vectors[1]} if affine else {})
    running = {"running_mean": vectors[2].clone(), "running_var": vectors[3].abs() + 0.1} if tracked else {}
    assert_agrees(name, drawn(device, shape, dtype, layout) + 3, **options, **running, fixed=running)


def test_training_moves_the_running_moments_once_for_each_call(device):
    x, mean, var = drawn(device, (3, 5, 7, 9)), *torch.ones(2, 5, device=device.name).unbind()
    mean, var, expected = mean.clone(), var.clone(), [exact(mean), exact(var)]
    for _ in range(2):
        F.batch_norm(exact(x), *expected, training=True)
    sum(ops.batch_norm(x.requires_grad_(), mean, var, training=True) for _ in range(2)).sum().backward()
    for found, wanted in zip((mean, var), expected, strict=True):
        assert_near(found, wanted, torch.float32)


def with_fixed_moments(batch_norm):
    """PyTorch's samples give the running moments by position, and they have no gradients."""
    return lambda x, *args, **options: batch_norm(x, *mapped(torch.Tensor.detach, args[:2]), *args[2:], **options)


@pytest.mark.parametrize(
    "row", sharded([Row(name, [], slack=2) for name in sampled(NAMES, 1, "gradients")], by_dtype=True), ids=str
)
def test_gradients_agree_on_pytorchs_own_samples(device, row, monkeypatch):
    for module in (ops, F):
        monkeypatch.setattr(module, "batch_norm", with_fixed_moments(module.batch_norm))
    fixed = "running_mean", "running_var"
    check_op_info_gradients(row, device, ["at least 2 dimensions"], variants=("",), fixed=fixed)
