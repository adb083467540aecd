"""`grouped_mm` in host code, in a compiled graph with its gradients, and in an exported mixture of experts."""

import itertools

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import grouped_mm
from torch.testing import assert_close

import tilewright as tw
from tilewright.torch import from_export

pytestmark = pytest.mark.usefixtures("untuned")
multiply = tw.function(lambda a, b, offs=None, **options: grouped_mm(a, b, offs=offs, **options))


@pytest.fixture
def normal(device):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape).to(device.name, torch.bfloat16)


def close(found, expected):
    assert_close(found.double(), expected.double(), rtol=0, atol=1e-2 * expected.abs().max().item())


def by_rows(x, weights, ends):
    pieces = [x[start:end] @ w for (start, end), w in zip(itertools.pairwise([0, *ends]), weights, strict=True)]
    return torch.cat([*pieces, x.new_zeros(len(x) - ends[-1], weights.shape[2])])


@pytest.mark.ragged
@pytest.mark.parametrize("ends", [[0, 5, 5, 37], [70, 70, 71, 200], [1, 300, 300, 677]])  # for each size of block
@pytest.mark.sampled(1)
def test_any_dimension_may_be_grouped_and_what_follows_the_last_group_is_ignored(normal, ends):
    x, y, weights = normal(ends[-1] + 3, 72), normal(ends[-1] + 3, 40), normal(4, 72, 40)
    x[ends[-1] :], offs = torch.nan, torch.tensor(ends, dtype=torch.int32, device=x.device)
    expected = by_rows(x.double(), weights.double(), ends)
    close(multiply(x, weights, offs), expected)
    close(multiply(x, weights.mT.contiguous().mT, offs), expected)
    close(multiply(weights.mT, x.T, offs), expected.T)
    sums = [x[start:end].double().T @ y[start:end].double() for start, end in itertools.pairwise([0, *ends])]
    close(multiply(x.T, y, offs), torch.stack(sums))
    close(multiply(weights, weights.mT), weights.double() @ weights.double().mT)
    assert multiply(x[:0], weights, offs * 0).shape == (0, 40)


def test_what_pytorch_refuses_is_refused():
    x, weights, offs = torch.ones(8, 8), torch.ones(2, 8, 8), torch.tensor([4, 8], dtype=torch.int32)
    for arguments, options, cause in [
        ((x, weights), {}, "offs must be a tensor"),
        ((x, weights, offs.long()), {}, "int32"),
        ((x, weights, offs[:1]), {}, "offs"),
        ((x, weights[:, :4], offs), {}, "sizes to sum over"),
        ((weights, weights, offs), {}, "only for a 2-D operand"),
        ((x, weights, offs), {"bias": x}, "no bias"),
        ((x, weights, offs), {"out_dtype": torch.float16}, "out_dtype"),
    ]:
        with pytest.raises(tw.RefusedError, match=cause):
            multiply(*arguments, **options)


def test_a_compiled_graph_has_its_gradients(normal):
    x, weights, grad, ends = normal(48, 32), normal(3, 24, 32).mT, normal(48, 24), [16, 16, 48]
    ours, exact = (
        [tensor.to(dtype).detach().requires_grad_() for tensor in (x, weights)] for dtype in (x.dtype, float)
    )
    compiled = torch.compile(lambda a, b, offs: grouped_mm(a, b, offs=offs), backend="tilewright", fullgraph=True)
    compiled(*ours, torch.tensor(ends, dtype=torch.int32, device=x.device)).backward(grad)
    by_rows(*exact, ends).backward(grad.double())
    for found, expected in zip(ours, exact, strict=True):
        close(found.grad, expected.grad)


def test_a_mixture_of_experts_exports_as_it_stands(device):
    """Every expert takes every token here, so that no rounding can change which are picked."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    experts = {"num_local_experts": 3, "num_experts_per_tok": 3, "initializer_range": 0.1}
    torch.manual_seed(0)
    config = transformers.MixtralConfig(**sizes, **experts, num_hidden_layers=1, vocab_size=100, use_cache=False)
    model = transformers.MixtralModel(config).to(device.name, torch.bfloat16).eval().requires_grad_(False)
    ids = torch.randint(100, (3, 50), device=device.name)
    program = torch.export.export(model, (ids[:2, :9].clone(),), dynamic_shapes=[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}])
    assert any("grouped_mm" in str(node.target) for node in program.graph.nodes)
    found, expected = from_export(program)(ids)["last_hidden_state"], model(ids)[0]
    assert (found - expected).norm() < 0.02 * expected.norm()
