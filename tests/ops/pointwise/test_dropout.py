"""Dropout, whose draws cannot be compared with PyTorch's."""

import pytest
from ops.images import drawn
from ops.table import torch

from tilewright import ops

pytestmark = pytest.mark.usefixtures("untuned")


@pytest.mark.ragged
def test_dropout_drops_its_share_independently_and_scales_the_rest(device):
    x = drawn(device, (301, 333)).abs() + 1
    found = ops.dropout(x, 0.3, seed=5)
    kept = found != 0
    torch.testing.assert_close(found, (x / 0.7).where(kept, 0))
    assert kept.float().mean().item() == pytest.approx(0.7, abs=0.006)
    for other in (*(kept.flatten().roll(n).view_as(x) for n in (1, 2, 4, 1024)), ops.dropout(x, 0.3, seed=6) != 0):
        assert (kept & other).float().mean().item() == pytest.approx(0.49, abs=0.01)


def test_dropout_depends_only_on_the_seed_and_the_position(device):
    x = drawn(device, (40, 70))
    expected = ops.dropout(x.cpu(), seed=2**40)
    seed, out = torch.tensor(2**40, device=device.name), torch.empty_like(x.T.contiguous()).T
    assert torch.equal(ops.dropout(x.T.contiguous().T, seed=seed, out=out).cpu(), expected)
    assert not torch.equal(ops.dropout(x, seed=0).cpu(), expected)


def test_dropout_can_drop_nothing_or_everything(device):
    x = drawn(device, (40, 70))
    assert torch.equal(ops.dropout(x, 0.0, seed=1), x)
    assert torch.equal(ops.dropout(x, training=False), x)
    assert not ops.dropout(x, 1.0, seed=1).any()


def test_alpha_dropout_gives_pytorchs_two_values_and_keeps_the_moments(device):
    x = drawn(device, (301, 333))
    deviation, mean = torch.std_mean(ops.alpha_dropout(x, 0.2, True, seed=3))
    assert (deviation.item(), mean.item()) == pytest.approx((1, 0), abs=0.01)
    ones = torch.ones_like(x)
    expected = torch.alpha_dropout(ones, 0.2, True).unique()
    torch.testing.assert_close(ops.alpha_dropout(ones, 0.2, True, seed=3).unique(), expected)
