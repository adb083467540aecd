"""How functions and operators meet autograd, autocast, checkpointing and `torch.compile`."""

import gc
import weakref

import numpy as np
import pytest
from ops.gradients import agrees
from ops.table import torch
from processes import run_python
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tilewright import ops

F = torch.nn.functional
SETTINGS = {"factor": 1.0}
pytestmark = pytest.mark.usefixtures("untuned")


def leaves(device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator) / 4).to(device.name).requires_grad_() for shape in shapes]


def scaled_rows():
    @tw.function
    def scale_rows(x, factors, shift=0.0):
        return x * factors[:, None] + shift

    return scale_rows


def test_a_function_gets_its_gradient_from_one_decorator(device):
    scale_rows = scaled_rows()

    @scale_rows.gradient
    def backward(grad, x, factors, needs):
        return grad * factors[:, None], (grad * x).sum(1) if "factors" in needs else None, grad

    tensors = leaves(device, (5, 9), (5,), (9,))
    assert agrees(scale_rows, scale_rows.__wrapped__, (tensors, {}))
    assert agrees(scale_rows, scale_rows.__wrapped__, (tensors[:1], {"factors": tensors[1]}), fixed=["factors"])


def test_a_forward_pass_of_its_own_saves_more_and_results_may_nest(device):
    def forward(parts):
        joined = ops.cat(parts)
        return {"exp": joined.exp(), "rest": (joined * 2, joined.argmax())}, joined.exp()

    function = tw.function(lambda parts: forward(parts)[0])

    @function.gradient(forward=forward)
    def backward(grad, saved, parts_shape):
        return {"parts": (grad["exp"] * saved + grad["rest"][0] * 2).split([shape[0] for shape in parts_shape])}

    a, b = leaves(device, (3,), (4,))
    function([a, b.detach(), b])["exp"].sum().backward()
    torch.testing.assert_close((a.grad, b.grad), (a.detach().exp(), b.detach().exp()))


def test_the_gradients_of_a_dict_are_matched_by_key():
    weigh = tw.function(lambda parts: parts["a"] * 2 + parts["b"][0] * 3 + parts["b"][1] * 4)
    weigh.gradient(lambda grad: {"parts": {"b": [grad * 3, grad * 4], "a": grad * 2}})
    a, b, c = (torch.ones(1, requires_grad=True) for _ in range(3))
    assert torch.autograd.grad(weigh({"a": a, "b": [b, c]}), (a, b, c)) == (2, 3, 4)
    with torch.no_grad():
        assert weigh.backward(a, {"a": a, "b": [b, c]}) == {"parts": {"a": 2, "b": [3, 4]}}
    weigh.gradient(lambda grad: {"parts": {"b": None}})
    assert torch.autograd.grad(weigh({"a": a.detach(), "b": [b, c]}), b, allow_unused=True) == (None,)
    with pytest.raises(tw.ArgumentError, match="must give parts a tensor for each"):
        weigh({"a": a, "b": [b, c]}).backward()


def test_a_write_to_memory_that_a_result_shares_is_an_error_and_not_a_wrong_gradient():
    x = torch.ones(3, requires_grad=True)
    (head := tw.function(lambda x: x[:1])).gradient(lambda grad: F.pad(grad, (0, 2)))
    (both := tw.function(lambda x: (y := x * 2, y[:1]))).gradient(lambda grad: 2 * (grad[0] + F.pad(grad[1], (0, 2))))
    assert torch.autograd.grad(head(x) + both(x)[1], x)[0].tolist() == [3, 0, 0]
    part = head(whole := x * 1)
    whole.mul_(2)
    for write in (lambda: head(x * 1).mul_(2), lambda: both(x)[0].mul_(2), part.sum):
        with pytest.raises(RuntimeError, match="is a view and .* modified inplace"):
            write()


@pytest.mark.parametrize("pick", [lambda m, x: m.topk(x, 2), lambda m, x: m.max(x, 1)], ids=["topk", "max"])
def test_values_that_come_with_indices_may_be_written_to(device, pick):
    ours, theirs = (lambda x, module=module: pick(module, x)[0].mul_(3) for module in (ops, torch))
    assert agrees(ours, theirs, (leaves(device, (4, 8)), {}))


LOSSES = {
    "lazy zeros": lambda y: y.sgn().sum(),
    "a lazy negation": lambda y: (torch.complex(torch.ones_like(y), y).conj() * (1 + 2j)).real.sum(),
    "sparse": lambda y: F.embedding(torch.tensor([1]), y, sparse=True).sum(),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_a_gradient_from_pytorch_need_not_be_dense_values_in_memory(kind):
    x = torch.randn(4, 8, requires_grad=True)
    ours, theirs = (torch.autograd.grad(LOSSES[kind](sin(x)), x)[0] for sin in (ops.sin, torch.sin))
    torch.testing.assert_close(ours, theirs.to_dense())


def test_the_backward_pass_follows_python_state(monkeypatch):
    double = tw.function(lambda x: x * 2)
    double.gradient(lambda grad: grad * SETTINGS["factor"])
    x = torch.ones(3, requires_grad=True)
    for factor in (2.0, 5.0):
        monkeypatch.setitem(SETTINGS, "factor", factor)
        assert torch.autograd.grad(double(x).sum(), x)[0].tolist() == [factor] * 3


def test_a_captured_tensor_is_watched_without_walking_pythons_state_again(monkeypatch):
    held, x = {"factors": torch.full((3,), 2.0)}, torch.ones(3, requires_grad=True)
    (scale := tw.function(lambda x: x * held["factors"])).gradient(lambda grad: grad * held["factors"])
    scale(x).sum().backward()
    monkeypatch.setattr("tilewright.trace.state._walk", None)
    held["factors"] = torch.full((3,), 5.0)
    scale(x).sum().backward()
    assert x.grad.tolist() == [7] * 3
    held["factors"] = torch.ones(3, requires_grad=True)
    with pytest.raises(tw.ArgumentError, match="factors.*needs a gradient"):
        scale(x)


def test_only_what_a_rule_names_is_kept_and_nothing_outlives_the_backward_pass():
    x = torch.randn(4, 8, requires_grad=True)
    ops.sum(ops.softmax(ops.add(x, 1))).backward()  # tracing leaves cycles
    gc.disable()
    try:
        first = x * 1
        second = ops.add(first, 1)
        third = ops.softmax(second)
        loss, references = ops.sum(third), [weakref.ref(t.untyped_storage()) for t in (first, second, third)]
        del first, second, third
        assert [reference() is not None for reference in references] == [False, False, True]
        loss.backward()
        assert references[2]() is None
    finally:
        gc.enable()


def test_a_saved_tensor_that_is_overwritten_is_noticed():
    x = torch.randn(4, requires_grad=True) * 1
    y = ops.sin(x)
    with torch.no_grad():
        ops.neg(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # which PyTorch's forward mode calls
def test_what_has_no_gradient_says_so():
    x, ints = torch.randn(1, 2, 16, requires_grad=True), torch.zeros(1, 1, dtype=torch.int32)
    cache = torch.zeros(1, 16, 2, 16)
    with pytest.raises(tw.ArgumentError, match="paged_attention has no gradient"):
        ops.paged_attention(x, cache, cache, ints, ints[0])
    with pytest.raises(tw.ArgumentError, match="x needs gradients.*@function.gradient"):
        scaled_rows()(x[0], torch.ones(2))
    with pytest.raises(tw.ArgumentError, match="which out= would lose"):
        ops.exp(x, out=torch.empty(1, 2, 16))
    with pytest.raises(tw.ArgumentError, match="exp has no second derivative"):
        torch.autograd.grad(ops.exp(x).sum(), x, create_graph=True)
    with pytest.raises(tw.ArgumentError, match="exp has no forward mode"), forward_ad.dual_level():
        ops.exp(forward_ad.make_dual(x, torch.ones_like(x)))
    with pytest.raises(tw.ArgumentError, match="does not work under torch.func"):
        torch.func.grad(lambda x: ops.exp(x).sum())(x)
    with pytest.raises(tw.ArgumentError, match="library of the first array"):
        ops.mul(np.ones(16, np.float32), x)
    assert not ops.gt(x, 0).requires_grad
    assert hasattr(ops.gelu, "backward") and not hasattr(ops.gt, "backward")


def test_every_operator_has_a_rule_but_those_that_the_manual_excepts():
    names = {name for name in ops.__all__ if name != "implementations" and not name.endswith("_backward")}
    assert {name for name in names if getattr(ops, name)._rule is None} == {
        *"adamw arange paged_attention reshape_and_cache rotary_embedding_and_cache".split(),
        *"scaled_mm quantize_weight repack_awq repack_gptq".split(),
    }


def test_a_gradient_that_would_be_lost_or_wrong_is_an_error():
    x, factors = torch.ones(2, 3, requires_grad=True), torch.ones(2, requires_grad=True)
    with pytest.raises(tw.ArgumentError, match="takes y, which is not one of x, factors, shift"):
        scaled_rows().gradient(lambda grad, y: grad)
    with pytest.raises(tw.ArgumentError, match="is an operator"):
        ops.gelu.gradient(lambda grad: grad)
    for backward, message in [
        (lambda grad: grad, "no gradient for factors"),
        (lambda grad: (grad, grad), r"factors has the shape \(2,\), but its gradient has \(2, 3\)"),
        (lambda grad: {"y": grad}, "no parameter 'y'"),
        (lambda grad: (grad, 1.0), "must give factors a tensor"),
        (lambda grad: ([grad, grad], None), "must give x a tensor"),
    ]:
        (function := scaled_rows()).gradient(backward)
        with pytest.raises(tw.Error, match=message):
            function(x, factors).sum().backward()
    for body, message in [(lambda x: x.mul_(2), "wrote to x"), (lambda x: x * factors[0], "factors")]:
        (function := tw.function(body)).gradient(lambda grad: grad)
        with pytest.raises(tw.Error, match=message):
            function(x * 1)


def test_a_backward_pass_is_bundled_and_runs_without_autograd(tmp_path):
    x, gain, weight, grad = (torch.randn(shape) for shape in [(5, 16), (16,), (8, 16), (5, 8)])
    specs = [tw.Spec(tensor.shape, tw.float32) for tensor in (grad, x, gain, weight)]
    tw.save(tmp_path / "backward.twb", [ops.norm_linear.backward.prepare(*specs, targets=["cpu"])])
    found = tw.load(tmp_path / "backward.twb").norm_linear_backward(*(t.numpy() for t in (grad, x, gain, weight)))
    inputs = [tensor.requires_grad_() for tensor in (x, gain, weight)]
    expected = torch.autograd.grad(F.linear(F.rms_norm(x, (16,), gain, 1e-6), weight), inputs, grad)
    assert list(found) == ["input", "norm_weight", "weight"]
    for ours, theirs in zip(found.values(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_a_backward_pass_takes_a_gradient_of_floats_that_is_nested_as_the_result():
    x, grad = torch.tensor([1.0, 9, 5]), torch.tensor([2.0, 3])
    assert ops.topk.backward((grad, None), x, 2)["input"].tolist() == [0, 2, 3]
    with pytest.raises(tw.RefusedError, match=r"result is \(\(2,\), \(2,\)\) .* its gradient is \(2,\)"):
        ops.topk.backward(grad, x, 2)
    with pytest.raises(tw.RefusedError, match="as a tensor of floats"):
        ops.gelu.backward(x.long(), x)


@tw.elementwise
def leaky(x):
    return tw.language.where(x > 0, x, 0.1 * x)


halve = tw.function(lambda x: x / 2)
halve.gradient(lambda grad: grad / 2)


def loss_of(x, gain, first, second, labels):
    hidden = leaky(ops.linear(ops.rms_norm(x, gain.shape, gain), first))
    return ops.cross_entropy(ops.linear(halve(hidden), second), labels)


def loss_in_pytorch(x, gain, first, second, labels):
    hidden = F.leaky_relu(F.linear(F.rms_norm(x, gain.shape, gain), first), 0.1)
    return F.cross_entropy(F.linear(hidden / 2, second), labels)


def assert_trains_alike(device, function, rows=6, tolerance=1e-5, dtype=None):
    inputs, labels = leaves(device, (rows, 16), (16,), (24, 16), (7, 24)), torch.arange(rows, device=device.name) % 7
    found = []
    for run in (function, loss_in_pytorch):
        with torch.autocast(device.name, dtype, enabled=dtype is not None):
            loss = run(*inputs, labels)
        found.append([loss, *torch.autograd.grad(loss, inputs)])
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)


def test_autocast_casts_products_with_and_without_gradients(device):
    assert_trains_alike(device, loss_of, tolerance=1e-2, dtype=torch.bfloat16)
    x, weight = (tensor.detach() for tensor in leaves(device, (6, 16), (24, 16)))
    with torch.autocast(device.name, torch.bfloat16):
        assert ops.linear(x, weight).dtype == ops.linear(x.half(), weight).dtype == torch.bfloat16
        assert ops.linear(x, weight, out=x.new_empty(6, 24)).dtype == ops.exp(x).dtype == torch.float32
    assert ops.linear(x, weight).dtype == torch.float32


def test_a_users_backward_pass_has_the_autocast_of_its_forward_pass():
    product = tw.function(lambda a, b: a @ b)
    product.gradient(lambda grad, a, b: (grad @ b.T, a.T @ grad))
    a, b = (torch.ones(4, 4, requires_grad=True) for _ in range(2))
    with torch.autocast("cpu", torch.bfloat16):
        result = product(a, b)
    result.sum().backward()
    assert result.dtype == torch.bfloat16 and a.grad.dtype == torch.float32 and a.grad.eq(4).all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(device, reentrant):
    inputs, labels = leaves(device, (6, 16), (16,), (24, 16), (7, 24)), torch.arange(6, device=device.name)
    expected = torch.autograd.grad(loss_of(*inputs, labels), inputs)
    checkpoint(loss_of, *inputs, labels, use_reentrant=reentrant).backward()
    torch.testing.assert_close([tensor.grad for tensor in inputs], list(expected), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["aot_eager", "tilewright"])
def test_a_whole_graph_is_compiled_with_its_backward_pass(device, backend):
    torch.compiler.reset()
    compiled = torch.compile(loss_of, fullgraph=True, backend=backend)
    for rows in (6, 9, 11):  # the second makes the size dynamic
        assert_trains_alike(device, compiled, rows)


def test_autocast_and_checkpointing_inside_a_compiled_graph(device):
    def checkpointed(*args):
        return checkpoint(loss_of, *args, use_reentrant=False)

    compiled = torch.compile(checkpointed, fullgraph=True, backend="inductor" if device.name == "cuda" else "aot_eager")
    assert_trains_alike(device, compiled, tolerance=1e-2, dtype=torch.bfloat16)


def test_a_compiled_graph_sees_writes_and_leaves_refusals_to_the_call():
    def writes(x, out):
        ops.add(x, 1, out=out[1:])
        return out * 2

    def refuses(x):
        try:
            return ops.mm(x, x)
        except tw.RefusedError:
            return x + 1

    x, out = torch.ones(2, 3), torch.zeros(3, 3)
    assert torch.compile(writes, fullgraph=True, backend="aot_eager")(x, out)[:, 0].tolist() == [0, 4, 4]
    assert out[:, 0].tolist() == [0, 2, 2]
    assert torch.compile(refuses, backend="aot_eager")(x).eq(2).all()


def test_an_exported_model_has_the_operator_and_not_its_training_pass():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return ops.linear(x, self.weight, self.bias, activation="gelu")

    layer, x = Layer(8, 8), torch.randn(6, 8)
    program = torch.export.export(layer, (x,))
    (call,) = [node for node in program.graph.nodes if node.op == "call_function"]
    assert isinstance(call.meta["val"], torch.Tensor)
    with torch.no_grad():
        torch.testing.assert_close(program.module()(x), layer(x))


def test_operators_that_were_made_before_dynamo_was_imported_are_compiled_too(tmp_path):
    source = """
        import sys
        from tilewright.ops import rms_norm
        assert "torch" not in sys.modules
        import torch
        x = torch.full((2, 4), 3.0)
        print(torch.compile(lambda x: rms_norm(x + 1, 4), fullgraph=True, backend="aot_eager")(x).sum().item())
    """
    assert float(run_python(tmp_path / "script.py", source)[0]) == pytest.approx(8)
