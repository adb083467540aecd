"""Every norm is right for values whose squares overflow float32, and for values that do not vary."""

import pytest
import torch
from ops.images import drawn

from tilewright import ops

F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("untuned")

NORMS = {
    "rms_norm": lambda library, x: library.rms_norm(x, x.shape[-1:], eps=1e-12),
    "layer_norm": lambda library, x: library.layer_norm(x, x.shape[-1:], eps=1e-12),
    "group_norm": lambda library, x: library.group_norm(x[None].unflatten(2, (1, -1)), len(x), eps=1e-12),
    "instance_norm": lambda library, x: library.instance_norm(x[None], eps=1e-12),
    "batch_norm": lambda library, x: library.batch_norm(x.T, None, None, training=True, eps=1e-12),
}
# Several rows in a tile, and a row that is split among programs.
WIDTHS = [77, 20_011]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_of_huge_values_is_right_beside_rows_of_small_ones(device, name, width):
    x = drawn(device, (6, width)).clamp(-3, 3)
    x *= torch.tensor([1e38, 1e-3, 1e19, 1e25, 1, 1e18], device=device.name)[:, None]
    x[4], x[4, -1] = -3e38, 3e38  # the distance from the mean overflows too
    torch.testing.assert_close(NORMS[name](ops, x), NORMS[name](F, x.double()).float(), rtol=2e-5, atol=2e-5)


def test_fused_add_rms_norm_of_huge_values_is_right(device):
    x = (drawn(device, (3, 2048)) * 1e37).bfloat16()
    expected = F.rms_norm(x.double(), (2048,)).bfloat16()
    torch.testing.assert_close(ops.fused_add_rms_norm(x, x.clone(), None, 1e-6)[0], expected)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", list(NORMS)[1:])
def test_values_that_do_not_vary_normalize_to_zero(device, name, width):
    x = torch.tensor([3.3, -1e-3, 12345.678, 1.1e20, -3.3e38, 0], device=device.name)[:, None].repeat(1, width)
    assert not NORMS[name](ops, x).any()
