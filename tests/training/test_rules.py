"""The gradients of elementwise operators, reductions, norms, products and losses, beside PyTorch's in float64."""

import functools
from dataclasses import replace

import pytest
from ops.gradients import agrees, check_gradients, check_op_info_gradients
from ops.norm import cases as norm
from ops.pointwise import cases as pointwise
from ops.reduce import cases as reduce
from ops.table import FLOATS, Row, T, call, check_op_info, check_row, sharded, torch

from tilewright import ops

F = torch.nn.functional
ACTIVATIONS = {None: lambda x: x, "relu": F.relu, "silu": F.silu, "gelu": F.gelu}
ACTIVATIONS["gelu_tanh"] = functools.partial(F.gelu, approximate="tanh")
pytestmark = pytest.mark.usefixtures("untuned")


def classes(*shape, count=7):
    return T(*shape, dtype=torch.int64, values=range(count))


def gemm(a, b, c=None, *, alpha=1, beta=1, trans_a=False, trans_b=False):
    return alpha * (a.mT if trans_a else a) @ (b.mT if trans_b else b) + (0 if c is None else beta * c)


def linear(x, weight, bias=None, *, activation=None, residual=0):
    return ACTIVATIONS[activation](F.linear(x, weight, bias)) + residual


def norm_linear(x, gain, weight, bias=None, *, eps=1e-6):
    return F.linear(x if gain is None else F.rms_norm(x, gain.shape, gain, eps), weight, bias)


def gated_linear(x, weight, *, activation="silu", norm_weight=None):
    gate, up = norm_linear(x, norm_weight, weight).chunk(2, -1)
    return ACTIVATIONS[activation](gate) * up


def linear_cross_entropy(x, matrix, target, *, linear_bias=None, **options):
    logits = F.linear(x, matrix, linear_bias)
    loss = F.cross_entropy(logits.reshape(-1, len(matrix)), target.flatten(), **options)
    return loss.view(target.shape) if options.get("reduction") == "none" else loss


MATMULS = [(T(37, 20), T(20, 33)), (T(2, 3, 9, 20), T(20, 8)), (T(2, 1, 9, 20), T(3, 20, 8)), (T(20), T(3, 20, 8))]
MATMULS += [(T(3, 9, 20), T(20)), (T(20), T(20)), (T(20), T(20, 8)), (T(0, 4), T(4, 3)), (T(144, 256), T(256, 136))]
PRODUCTS_WITH_SAMPLES = [
    Row("matmul", [call(*pair) for pair in MATMULS], slack=2),
    Row("mm", [call(*MATMULS[0]), call(*MATMULS[-1])], slack=2),
    Row("bmm", [call(T(3, 17, 20), T(3, 20, 9))], slack=2),
    Row("addmm", [call(T(33), *MATMULS[0]), call(T(37, 1), *MATMULS[0], alpha=0.5, beta=-2)], slack=2),
    Row("addmv", [call(T(37), T(37, 20), T(20)), call(T(), T(37, 20), T(20), alpha=0.5, beta=0)], slack=2),
    Row(
        "linear",
        [
            call(T(2, 19, 24), T(40, 24)),
            call(T(24), T(40, 24), T(40)),
            *(call(T(19, 8), T(40, 8), T(40), activation=name, residual=T(19, 40)) for name in ACTIVATIONS),
        ],
        reference=linear,
        refused=["weight must have 2 dimensions", "bias must have the shape"],
        slack=4,
    ),
]
PRODUCTS = [
    *PRODUCTS_WITH_SAMPLES,
    Row(
        "gemm",
        [call(T(2, 20, 9), T(2, 8, 20), T(8), trans_a=True, trans_b=True, alpha=2, beta=3), call(*MATMULS[0])],
        reference=gemm,
        slack=2,
    ),
    Row(
        "norm_linear",
        [call(T(2, 19, 24), T(24), T(40, 24), T(40), eps=0.1), call(T(1, 24), T(24), T(40, 24))],
        reference=norm_linear,
        slack=4,
    ),
    Row(
        "gated_linear",
        [call(T(2, 19, 8), T(40, 8), norm_weight=T(8)), call(T(1, 8), T(40, 8), activation="gelu_tanh")],
        reference=gated_linear,
        slack=8,
    ),
]
OPTIONS = [{}, {"reduction": "none", "ignore_index": 2}, {"reduction": "sum", "label_smoothing": 0.2}]
OPTIONS += [{"weight": T(7, values="positive"), "label_smoothing": 0.1, "ignore_index": 0}]
CROSS_ENTROPY = Row(
    "cross_entropy",
    [
        *(call(T(*x), classes(*y), **more) for x, y in [((33, 7), (33,)), ((3, 7, 5), (3, 5))] for more in OPTIONS),
        *(call(T(9, 7, 2), T(9, 7, 2, values="positive"), **more) for more in (OPTIONS[0], OPTIONS[2])),
        call(T(3, 40_001), classes(3, count=40_001), label_smoothing=0.1),
        call(T(3, 20_000), classes(3, count=20_000)),
        call(T(7), classes()),
        call(T(0, 7), classes(0), reduction="sum"),
    ],
    count=4,
)
LINEAR_CROSS_ENTROPY = Row(
    "linear_cross_entropy",
    [
        *(call(T(2, 150, 8), T(7, 8), classes(2, 150), linear_bias=T(7), **more) for more in OPTIONS),
        call(T(1300, 8), T(45, 8), classes(1300, count=45), reduction="sum"),
        call(T(8), T(7, 8), classes()),
    ],
    reference=linear_cross_entropy,
    slack=4,
    count=3,
)


def celu(x, alpha=1.0):
    """PyTorch's own gradient rounds `alpha` to float32."""
    return torch.where(x > 0, x, alpha * (x.clamp(max=0) / alpha).expm1())


def differentiable(rows):
    """Returns the rows of the operators that have gradients, for the dtypes that do."""
    rows = [row for row in rows if getattr(ops, row.name)._rule.gradient.backward and row.name != "bincount"]
    rows = [replace(row, reference=celu) if row.name == "celu" else row for row in rows]
    return [replace(row, dtypes=[dtype for dtype in row.dtypes if dtype in FLOATS], count=1) for row in rows]


ROWS = [*differentiable([*pointwise.ROWS, *reduce.ROWS, *norm.ROWS]), *PRODUCTS]
WITH_SAMPLES = differentiable([*pointwise.WITH_SAMPLES, *reduce.WITH_SAMPLES, *norm.WITH_SAMPLES])
WITH_SAMPLES += [*PRODUCTS_WITH_SAMPLES, CROSS_ENTROPY]


@pytest.mark.parametrize("row", sharded(ROWS), ids=str)
@pytest.mark.sampled(16)
def test_a_gradient_agrees_with_pytorchs(row, device):
    check_gradients(row, device)


@pytest.mark.parametrize("row", sharded(WITH_SAMPLES, by_dtype=True), ids=str)
@pytest.mark.sampled(6)
def test_a_gradient_agrees_on_pytorchs_own_samples(row, device):
    check_op_info_gradients(row, device, fixed=["weight"] * (row.name == "cross_entropy"))


@pytest.mark.parametrize(("width", "fixed"), [(24, ["x", "gain"]), (24, ["weight"]), (8200, [])])
def test_norm_linear_with_some_tensors_frozen_or_long_rows(device, width, fixed):
    def ours(x, gain, weight):
        return ops.norm_linear(x, gain, weight)

    shapes, generator = {"x": (5, width), "gain": (width,), "weight": (7, width)}, torch.Generator().manual_seed(0)
    named = {name: torch.randn(shape, generator=generator).to(device.name) for name, shape in shapes.items()}
    assert agrees(ours, norm_linear, ((), named), 4, fixed)


def test_kernels_whose_programs_loop_over_many_tiles(device):
    generator = torch.Generator().manual_seed(0)
    shapes = (1203, 1040), (1040,), (5, 20_000)
    x, gain, logits = (torch.randn(shape, generator=generator).to(device.name, torch.bfloat16) for shape in shapes)
    assert agrees(ops.rms_norm, F.rms_norm, ((x, (1040,), gain, 1e-5), {}))
    labels = torch.tensor([0, 19_999, -100, 8192, 7], device=device.name)
    ours, theirs = logits.requires_grad_(), logits.detach().double().requires_grad_()
    ops.cross_entropy(ours, labels).backward()
    F.cross_entropy(theirs, labels).backward()
    torch.testing.assert_close(ours.grad.double(), theirs.grad, rtol=1e-2, atol=0)


@pytest.mark.parametrize("row", sharded([CROSS_ENTROPY, LINEAR_CROSS_ENTROPY]), ids=str)
def test_a_loss_and_its_gradients_agree_with_pytorchs(row, device):
    def in_any_dtype(found, expected, args, kwargs):
        tolerance = 4 * torch.finfo(args[0].dtype).eps + 1e-5
        torch.testing.assert_close(found.to(expected.dtype), expected, rtol=tolerance, atol=4 * tolerance)

    check_row(replace(row, check=in_any_dtype), device)
    check_gradients(row, device, fixed=["weight"])


@pytest.mark.parametrize("row", sharded([CROSS_ENTROPY], by_dtype=True), ids=str)
def test_cross_entropy_agrees_on_pytorchs_own_samples(row, device):
    check_op_info(row, device, count=3)
