"""PyTorch's maths in host code gives what it does with no decorator."""

import pytest
import torch
from torch.nn import functional as F

import tilewright as tw

pytestmark = pytest.mark.usefixtures("untuned")


def agrees(body, *args):
    """Compares the results and the arguments afterwards."""
    ours, theirs = ([arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args] for _ in range(2))
    torch.testing.assert_close((tw.function(body)(*ours), ours), (body(*theirs), theirs))


def test_arithmetic_and_a_sum(device):
    x, y = (torch.randn(3, 5, device=device.name) for _ in range(2))
    agrees(lambda x, y: (x * 2 + y).sum(0) - F.linear(x, y).sum(), x, y)
