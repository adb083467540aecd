"""Functions as PyTorch custom operators."""

import itertools

import pytest
import triton
import triton.language as tl

import tilewright as tw
from tilewright import ops

torch = pytest.importorskip("torch")
register = pytest.importorskip("tilewright.torch").register
_numbers = itertools.count()


@triton.jit
def scale_kernel(x, out, n, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) * factor, at < n)


@tw.function
def scale(x, factor=2, *, out=None):
    tw.require(x.is_contiguous(), "x must be contiguous")
    out = tw.empty_like(x) if out is None else out
    scale_kernel[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), factor * 1.0, BLOCK=64)
    return out


@tw.function
def halves(x):
    """Two views of one buffer, a view of the argument, and a number."""
    doubled, half = scale(x), x.shape[0] // 2
    return doubled[:half], [doubled[half:], x[1:]], half


@tw.function
def shortened(x):
    out = scale(x)
    return out[:4] if x.shape[0] > 10 else out


@pytest.fixture(autouse=True)
def untuned_and_reset(untuned):
    torch._dynamo.reset()


@pytest.fixture
def normal(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device.name)


def registered(function, *args, **options):
    return register(f"tilewright_tests::op_{next(_numbers)}", function, *args, **options)


def with_backward(x):
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    def backward(ctx, gradient):
        return op(gradient.contiguous(), ctx.factor), None, None

    op = registered(scale, (x,), backward=backward, setup_context=setup_context)
    return op


def counting_compiler(graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return backend


def test_the_schema_takes_mutation_from_the_plan(normal):
    x, residual, weight = normal(3, 8), normal(3, 8), normal(8)
    before = x.clone()
    op = registered(ops.fused_add_rms_norm, (x, residual, weight, 1e-6))
    assert torch.equal(x, before), "the example is not run"
    assert [argument.name for argument in op._opoverload._schema.arguments if argument.is_write] == [
        "input",
        "residual",
    ]
    expected = torch.nn.functional.rms_norm(x + residual, (8,), weight, 1e-6)
    assert op(x, residual, weight, 1e-6) is None
    torch.testing.assert_close(x, expected)


def test_opcheck_passes(normal):
    x, weight = normal(5, 8), normal(8)
    for function, args, kwargs in (
        (scale, (x,), {"out": normal(5, 8)}),
        (halves, (x,), {}),
        (ops.rms_norm, (normal(8, 5).T, [8], weight, 1e-5), {}),
        (ops.linear, (x, normal(3, 8)), {"activation": "relu"}),
    ):
        assert set(torch.library.opcheck(registered(function, args, kwargs), args, kwargs).values()) == {"SUCCESS"}
    assert set(torch.library.opcheck(with_backward(x), (x.requires_grad_(), 0.5)).values()) == {"SUCCESS"}


def test_results_are_flattened_and_share_no_memory(normal):
    x = normal(6, 2)
    first, second, tail, half = registered(halves, (x,))(x)
    assert torch.equal(torch.cat([first, second]), 2 * x) and torch.equal(tail, x[1:]) and half == 3
    assert len({tensor.untyped_storage().data_ptr() for tensor in (first, second, tail, x)}) == 4


def test_a_compiled_graph_sees_writes_and_gradients(normal, device):
    x, out = normal(40).requires_grad_(), normal(40)
    pure, into = with_backward(x), registered(scale, (x,), {"out": out})

    @torch.compile(fullgraph=True, backend="inductor" if device.name == "cuda" else "aot_eager")
    def program(x, out):
        into(x.detach(), 5, out)
        return (pure(x, 3) + out).sum()

    program(x, out).backward()
    assert torch.equal(out, 5 * x.detach()) and torch.equal(x.grad, torch.full_like(x, 3))


def test_an_operators_tiles_cause_no_new_graph(normal):
    weight, graphs = normal(24, 16), []
    op = registered(ops.linear, (normal(5, 16), weight))
    program = torch.compile(
        lambda x: op(x, weight) + 1, fullgraph=True, dynamic=True, backend=counting_compiler(graphs)
    )
    for tokens in (3, 7, 64, 301):
        x = normal(tokens, 16)
        torch.testing.assert_close(program(x), x @ weight.T + 1, rtol=1e-4, atol=1e-4)
    assert len(graphs) == 1


def test_a_branch_that_shapes_a_result_becomes_a_guard(normal):
    op, graphs = registered(shortened, (normal(5),)), []
    program = torch.compile(
        lambda x: x.new_ones(op(x).shape), fullgraph=True, dynamic=True, backend=counting_compiler(graphs)
    )
    assert [len(program(normal(n))) for n in (5, 9, 11, 50)] == [5, 9, 4, 4] and len(graphs) == 2


def test_a_write_that_the_example_does_not_make_is_refused(normal):
    x, out = normal(4), normal(4)
    before = out.clone()
    with pytest.raises(tw.ArgumentError, match="writes to out, and the example"):
        registered(scale, (x,))(x, 2, out)
    assert torch.equal(out, before)


def test_without_a_backward_gradients_are_an_error(normal):
    x = normal(4).requires_grad_()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        registered(scale, (x,))(x).sum().backward()


def test_a_function_works_inside_an_autograd_function(normal):
    class Tripled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: scale(x, 3))
        backward = staticmethod(lambda ctx, gradient: scale(gradient.contiguous(), 3))

    x = normal(4).requires_grad_()
    Tripled.apply(x).sum().backward()
    assert x.grad.tolist() == [3] * 4


def test_a_cuda_graph_replays_a_compiled_operator(normal, device):
    if device.name != "cuda":
        pytest.skip("needs a GPU")
    op = registered(ops.softmax, (normal(4, 30_000),))
    program = torch.compile(lambda x: op(x * 2), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = normal(4, 30_000)
        torch.testing.assert_close(program(x), (x * 2).softmax(-1))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("plain", scale, "library::operator"),
        ("a::b", len, "only functions made by"),
        ("a::b", tw.function(lambda *tensors: None), r"cannot take \*tensors"),
    ],
)
def test_what_cannot_be_an_operator_is_refused(name, function, message):
    with pytest.raises(tw.ArgumentError, match=message):
        register(name, function, (torch.ones(2),))
