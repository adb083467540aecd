"""`torch.compile(model, backend="tilewright")`."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("untuned")


@pytest.fixture(autouse=True)
def forget_graphs():
    torch.manual_seed(0)
    torch.compiler.reset()


def test_a_model_follows_its_sizes_and_its_parameters(device):
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, activation=nn.SiLU()).eval().to(device.name)
    fast = torch.compile(model, backend="tilewright", fullgraph=True)
    with torch.no_grad():
        for batch, length in (2, 5), (3, 9), (4, 12):
            x = torch.randn(batch, length, 32, device=device.name)
            assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
            model.linear1.weight.mul_(1.5)


@pytest.mark.parametrize("fuse", [True, False])
def test_mutations_views_numbers_and_graph_breaks(device, fuse):
    def step(x, total, factor):
        total.add_(x.sum(0) * factor)
        if total.sum() > 0:
            x = x.t()[1:]
        return x, (x * torch.tensor(2.0)).softmax(-1), x.shape[0]

    fast = torch.compile(step, backend="tilewright", options={"fuse": fuse})
    for factor in (2.0, -3.0):
        x, ours, theirs = (torch.ones(shape, device=device.name) for shape in ((4, 3), 3, 3))
        assert_close((fast(x, ours, factor), ours), (step(x, theirs, factor), theirs))


def test_mistakes_are_named():
    x = torch.ones(4)
    with pytest.raises(Exception, match="has no option 'fusion'"):
        torch.compile(lambda x: x + 1, backend="tilewright", options={"fusion": False})(x)
    with pytest.raises(Exception, match=r"(?s)cannot run.*_fft_r2c.*test_compile\.py"):
        torch.compile(lambda x: torch.fft.rfft(x).abs(), backend="tilewright")(x)
