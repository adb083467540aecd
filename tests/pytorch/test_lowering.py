"""PyTorch's maths in host code gives what it does with no decorator.

A run takes a few of the expressions and of PyTorch's own samples, drawn with the seed of `tests/seed.py`, and
TILEWRIGHT_TEST_ALL=1 takes them all.
"""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ops.table import mapped, sampled
from torch.nn import functional as F

import tilewright as tw
from tilewright.torch import from_export
from tilewright.torch.graph.decompose import decompositions
from tilewright.torch.graph.operators import function_for

pytestmark = pytest.mark.usefixtures("untuned")
aten = torch.ops.aten


def agrees(body, *args):
    """Compares the results and the arguments afterwards."""
    ours, theirs = (mapped(torch.clone, args) for _ in range(2))
    found, expected = tw.function(body)(*ours), body(*theirs)
    torch.testing.assert_close((found, ours), (expected, theirs), rtol=1e-4, atol=1e-5, equal_nan=True)


def assigned(x, index, value):
    x[index] = value


# x and y are float32 of (4, 6), and i has five int32 below 4.
EXPRESSIONS = {
    "arithmetic": lambda x, y, i: (
        (2 - x * y / 3) ** 2 % 1.5,
        -i // 2,
        (i << 2) ^ 5,
        torch.add(x, y, alpha=len(x)),
    ),
    "in place": lambda x, y, i: (x.addcmul_(y, y, value=0.5).clamp_(max=1), y.gt_(0), i.cumsum_(0)),
    "logic": lambda x, y, i: ((x > 0) & ~(y <= 0), x.isfinite().all(), torch.logical_or(x, y > 0).any(1)),
    "casts": lambda x, y, i: (i.long(), i.bool(), i.type_as(x), x.double()),
    "activations": lambda x, y, i: (F.softplus(x), F.logsigmoid(y), F.leaky_relu(x, 0.2, inplace=True), x.exp2()),
    "named results": lambda x, y, i: (x.max(1).values, x.sort(descending=True).indices, y.topk(2).values),
    "statistics": lambda x, y, i: (x.var(1, unbiased=False), x.norm(), F.normalize(y), x.mean(0, keepdim=True)),
    "offsets": lambda x, y, i: F.pad(i.diff().cumsum(0, dtype=torch.int32), (1, 0)),
    "joins": lambda x, y, i: (torch.cat([x, y], 1).roll(2, 1), torch.stack([x, y]).flip(0, 2).movedim(0, -1)),
    "repeats": lambda x, y, i: (x.repeat(2, 1), x.repeat_interleave(2, 0), x.tril(-1)),
    "numbers": lambda x, y, i: (i.new_tensor([[0, x.shape[0]], [7, x.numel()]]), x.new_tensor([0.5, 2])),
    "ranges": lambda x, y, i: (torch.arange(x.shape[1], device=x.device) * x, torch.eye(x.shape[0], device=x.device)),
    "indexing": lambda x, y, i: (x[i], x[:, -i], x[i, None, i], x[..., [0, 2]], x[1, i], x.gather(0, i[None].long())),
    "assignment": lambda x, y, i: (assigned(x, (slice(1, 3), i), 7), assigned(y, y > 0, 0), assigned(x, [3, 0], y[:2])),
    "scatters": lambda x, y, i: (x.index_add_(1, i, y[:, :5], alpha=2), y.scatter_(1, i[:4, None].long(), 1.0)),
    "embeddings": lambda x, y, i: (F.embedding(i, x), F.one_hot(i.long(), 4), x.masked_fill(y < 0, -torch.inf)),
    "products": lambda x, y, i: (x @ y.T, F.linear(x, y), torch.outer(x[0], y[0])),
    "einsum": lambda x, y, i: (torch.einsum("ik,jk->ji", x, y), torch.einsum("...k,k", x, y[0])),
    "norms": lambda x, y, i: (F.layer_norm(x, (6,), y[0], y[1]), x.softmax(-1)),
    "losses": lambda x, y, i: (F.cross_entropy(x, i[:4].long(), ignore_index=1), F.mse_loss(x, y)),
    "resizing": lambda x, y, i: [
        F.interpolate(x[None, None], (3, 9), mode="bicubic", antialias=a) for a in (False, True)
    ],
    "transposed": lambda x, y, i: F.conv_transpose1d(x[None], y.view(4, 2, 3), x[0, :4], 2, 1, 1, 2),
    "extremes": lambda x, y, i: (x.scatter_reduce(1, i.long().expand(4, 5), y, "amax"), x.cummin(1).indices),
    "images": lambda x, y, i: F.interpolate(F.max_pool2d(x[None, None], 2), scale_factor=1.5),
}


@pytest.mark.parametrize("name", sampled(EXPRESSIONS, 4, "expressions"))
def test_an_expression_gives_pytorchs_results(name, device):
    x, y = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0)).to(device.name)
    agrees(EXPRESSIONS[name], x, y, torch.tensor([3, 0, 1, 1, 2], dtype=torch.int32, device=device.name))


def test_cross_entropy_is_the_operator_with_pytorchs_dtypes(device):
    x, labels = torch.randn(4, 6, device=device.name), torch.tensor([5, 0, 1, 1], device=device.name)
    assert "cross_entropy_rows" in tw.function(lambda x, labels: F.cross_entropy(x, labels)).explain(x, labels)
    agrees(lambda x, labels: F.cross_entropy(x, labels, x[0].abs(), ignore_index=0, label_smoothing=0.2), x, labels)
    agrees(lambda x, labels: F.nll_loss(x, labels, x[0].abs(), ignore_index=0), x, labels)
    soft = tw.function(lambda x, wanted: F.cross_entropy(x, wanted, reduction="none"))(x.bfloat16(), x.softmax(1))
    torch.testing.assert_close(soft, F.cross_entropy(x.bfloat16().float(), x.softmax(1), reduction="none"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: F.dropout(x, 0.5), "ops.dropout with a seed"),
        (lambda x: torch.linalg.norm(x, 2), "matrix norm"),
        (lambda x: torch.einsum("ij->k", x), "label of the result"),
        (lambda x: x.new_tensor([[1], [2, 3]]), "different lengths"),
        (lambda x: x[0.5], "indexed by a float"),
    ],
)
def test_what_a_rule_cannot_do_is_refused(body, message):
    with pytest.raises((tw.Error, IndexError), match=message):
        tw.function(body)(torch.zeros(2, 2))


def test_the_rules_do_not_import_pytorch():
    code = "import sys, tilewright.torch.lowering; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_compiled_helper_is_traced_as_plain_python_and_is_still_compiled_outside():
    graphs = []
    helper = torch.compile(lambda x: (x * x).sum(0), backend=lambda graph, _: graphs.append(graph) or graph)
    function, x = tw.function(lambda x: helper(x) + 1), torch.ones(3, 2)
    assert function(x).tolist() == [4, 4] and not graphs
    assert helper(x).tolist() == [3, 3] and len(graphs) == 1


def test_a_helper_may_be_compiled_after_the_first_call():
    helpers = [lambda x: x + 1]
    function, x = tw.function(lambda x: helpers[0](x)), torch.ones(2)
    assert function(x).tolist() == [2, 2]
    helpers[0] = torch.compile(lambda x: x * 5, backend="eager")
    assert function(x).tolist() == [5, 5]


# ---- Graphs. test_opinfo.py has the operators for which PyTorch has samples.


def test_every_core_operator_is_covered_but_those_that_the_reference_leaves_out():
    reference = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "make_reference.py"))
    table = decompositions(composites=True)
    functional = {
        aten.resize_.default: aten.resize.default,
        aten._native_batch_norm_legit.default: aten._native_batch_norm_legit_functional.default,
    }
    core = [functional.get(op, op) for op in reference["core_operators"]()]
    missing = {op.overloadpacket.__name__ for op in core if not (function_for(op) or op in table)}
    assert len(core) > 150 and missing == reference["LEFT_OUT"].keys()


class Calling(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        self.forward = lambda x: body(x)


def exported(body, x, **options):
    return from_export(torch.export.export(Calling(body), (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]), **options)


def filters(x):
    return x[0, :, :3, :3].expand(4, -1, -1, -1) * x[1, :1, 0, :4].view(4, 1, 1, 1)


# x is float32 of (batch, 4, 7, 8).
GRAPHS = {
    "convolution's gradients": lambda x: aten.convolution_backward(
        x[:, :, :4, :4], x, filters(x)[:, :2], [4], [2, 2], [1, 1], [1, 1], False, [0, 0], 2, [True] * 3
    ),
    "a transposed one's": lambda x: aten.convolution_backward(
        x, x[:, :, :3, :6], filters(x), None, [2, 1], [1, 0], [2, 1], True, [0, 0], 1, [True, True, False]
    )[:2],
    "average pools' gradients": lambda x: (
        aten.avg_pool2d_backward(x[..., :4, :5], x, [3, 3], [2, 2], [1, 1], True, False, None),
        aten.avg_pool2d_backward(x[..., :4, :4], x, [2, 2], [], [0, 0], True, True, 5),
        aten._adaptive_avg_pool2d_backward(x[..., :3, :5], x),
        aten._adaptive_avg_pool2d_backward(x, x[..., :3, :5]),
    ),
    "max pools' gradients": lambda x: (
        aten.max_pool2d_with_indices_backward(
            x[..., :5, :6], x, [3, 3], [1, 1], [0, 0], [1, 1], False, F.max_pool2d(x, 3, 1, return_indices=True)[1]
        ),
        aten.adaptive_max_pool3d_backward(x[:, :3, :3, :3], x, F.adaptive_max_pool3d(x, 3, return_indices=True)[1]),
    ),
    "layer norm's gradients": lambda x: aten.native_layer_norm_backward(
        x.sin(), x, [8], x[..., :1].clone(), x[..., 1:2].abs(), x[0, 0, 0], x[0, 0, 1], [True] * 3
    ),
    "group norm's gradients": lambda x: aten.native_group_norm_backward(
        x.sin(), x, x[:, 0, 0, :2].clone(), x[:, 0, 1, :2].abs(), x[0, 0, 0, :4], x.shape[0], 4, 56, 2, [True] * 3
    ),
    "embedding's gradient": lambda x: aten.embedding_dense_backward(x, (x[..., 0] * 9).long() % 5, 5, 1, True),
    "col2im": lambda x: F.fold(x.flatten(2), (8, 9), (2, 2)),
    "resize": lambda x: (x[0] * 2).resize_(2, 3) + 1,
    "a slice by data": lambda x: x.flatten()[(x[0] > 0).sum().item() :].sum(),
    "large heads": lambda x: F.scaled_dot_product_attention(
        x.repeat(1, 1, 1, 40), x[:, :2].repeat(1, 1, 1, 40), x[:, 2:], is_causal=True, enable_gqa=True
    ),
}


@pytest.mark.parametrize("name", sampled(GRAPHS, 1, "graphs"))
def test_a_graph_gives_pytorchs_results_at_two_sizes(name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    x = torch.randn(5, 4, 7, 8, generator=torch.Generator().manual_seed(0)).to(device.name)
    function = exported(GRAPHS[name], x[:3].clone())
    for batch in (x[:3], x):
        torch.testing.assert_close(function(batch), GRAPHS[name](batch), rtol=1e-4, atol=1e-4)


def test_a_result_that_no_node_takes_is_not_computed():
    function = exported(
        lambda x: aten.native_layer_norm(x, [8], None, None, 1e-5)[0], x := torch.ones(3, 8), fuse=False
    )
    assert re.findall(r"(\w+)_kernel\[", function.explain(x)) == ["layer_norm"]


@pytest.mark.parametrize("kernel", sampled(["flash", "efficient", "cudnn"], 1, "attention kernels"))
def test_the_causal_mask_of_a_gpus_attention_kernel_is_aligned_as_in_pytorch(kernel, device):
    query, key = torch.randn(2, 1, 2, 7, 16, generator=torch.Generator().manual_seed(0)).to(device.name)
    lowered = function_for(getattr(aten, f"_scaled_dot_product_{kernel}_attention").default)
    others = (0.0, True) if kernel == "flash" else (None, False, 0.0, True)
    found = tw.function(lambda q, k: lowered(q, k, k, *others, scale=0.5)[0])(query[:, :, :4], key)
    mask = torch.ones(4, 7, dtype=torch.bool, device=device.name).tril(3 if kernel == "flash" else 0)
    expected = F.scaled_dot_product_attention(query[:, :, :4], key, key, mask, scale=0.5)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_complex_result_is_refused():
    with pytest.raises(tw.ArgumentError, match="complex64 is not a supported dtype"):
        exported(lambda x: x.to(torch.complex64), x := torch.ones(5))(x)


def test_random_operators_have_their_distributions_and_each_call_draws_afresh(device):
    def draws(x):
        return torch.rand_like(x), torch.rand_like(x), torch.randn_like(x), F.dropout(x, 0.25)

    function = exported(draws, x := torch.ones(100_000, device=device.name))
    uniform, other, normal, dropped = function(x)
    found = [statistic(values).item() for values in (uniform, normal, dropped) for statistic in (torch.mean, torch.var)]
    assert found == pytest.approx([1 / 2, 1 / 12, 0, 1, 1, 1 / 3], abs=0.03)
    assert uniform.min() >= 0 and uniform.max() < 1
    assert all((uniform == values).sum() < 10 for values in (other, function(x)[0]))
