"""The elementwise operators, the movements and the reductions, beside PyTorch's."""

import functools

import pytest
from ops.table import (
    EVERY_DTYPE,
    FLOATS,
    INTEGERS,
    Row,
    T,
    assert_matches,
    call,
    check_op_info,
    check_row,
    sampled,
    torch,
)

S = functools.partial(T, values="special")
NONZERO = functools.partial(T, values="nonzero")
NUMBERS = (*FLOATS, *INTEGERS)
LONG = 40_001  # a row that is split among programs

UNARY = [call(S(37, 61)), call(S(3, 5, 2, 7)), call(T(0, 3)), call(T())]
PAIRS = [(S(37, 61), S(37, 61)), (S(5, 1, 33), S(4, 1)), (S(70), 2), (S(9, 9), -0.1), (S(6, 5), T()), (T(0, 3), T(3))]
PAIRS += [(S(33, 2), S(33, 2, dtype=dtype)) for dtype in (torch.float16, torch.uint8)]
PAIRS += [(S(40), T(dtype=torch.float64))]
BINARY = [call(*pair) for pair in PAIRS]
DIVISIONS = [(T(37, 61), NONZERO(61)), (T(50), 2), (T(50), -0.3), (S(2000), S(2000, dtype=torch.float32))]
REDUCTIONS = [call(T(37, 61), dim) for dim in (0, -1)] + [call(S(7, 3, 33), 1, True), call(S(3, 4), 0), call(T(), 0)]
REDUCTIONS += [call(T(2, LONG), 1), call(T(3000, 20), 0), call(T(0, 3), 0), call(T(0, 3), 1), call(T(4, 1), 1)]
OVER_SEVERAL = [*REDUCTIONS, call(T(5, 6, 7, 9), (0, 2)), call(T(5, 6, 7), (-1, 0), True), call(T(201, 300), (0, 1))]
LINES = [call(S(37, 61), 0), call(S(3, 5, 40), -1), call(S(5, 20, 3), 1), call(S(2, 4500), 1), call(T(), 0)]
LINES += [call(T(0, 3), 1), call(T(3, 0), 1), call(T(3, 1), 1), call(T(11_000), 0)]
SORTS = [call(*args, descending) for args, _ in LINES for descending in (False, True)]


def elementwise(names, calls, dtypes=EVERY_DTYPE, **options):
    return [Row(name, calls, dtypes, widen=False, count=1, **options) for name in names.split()]


def exact(name, calls, reference=None, **options):
    return Row(name, calls, EVERY_DTYPE, reference, widen=False, slack=0, **options)


def in_float32(function):
    """PyTorch's CPU kernels round some steps to 16 bits."""

    def reference(*args, **kwargs):
        dtype = function(*args, **kwargs).dtype
        if dtype not in (torch.float16, torch.bfloat16):
            return function(*args, **kwargs)
        wide = [
            value.to(dtype if value.ndim else value.dtype).float() if torch.is_tensor(value) else value
            for value in args
        ]
        return function(*wide, **kwargs).to(dtype)

    return reference


def stably(function):
    return lambda x, dim=-1, descending=False, stable=True: function(x, dim=dim, descending=descending, stable=True)


def check_indexed_values(position):
    """For operators whose choice among equal elements PyTorch leaves open. `dim` is the argument at `position`."""

    def check(found, expected, args, kwargs):
        if torch.is_tensor(expected):
            return assert_matches(found, expected, 0)
        x, dim = args[0], kwargs.get("dim", args[position] if len(args) > position else -1)
        values, indices = (one if one.ndim == x.ndim else one.unsqueeze(dim) for one in found)
        assert_matches(found[0], expected[0], 0)
        assert_matches(x.gather(dim, indices), values, 0)
        assert not x.ndim or (indices.sort(dim).values.diff(dim=dim) > 0).all()

    return check


def bincount(x, weights=None, *, length):
    kept = (x.long() >= 0) & (x.long() < length)
    if weights is not None and weights.dtype != torch.float32:
        weights = weights.double()
    counts = torch.bincount(x[kept], None if weights is None else weights[kept], length)
    return counts if weights is None else counts.to(weights.dtype)


WITH_SAMPLES = [
    *elementwise("neg abs sign sgn signbit isinf isnan relu bitwise_not", UNARY),
    *elementwise("exp log sqrt rsqrt sin cos tanh cosh acosh atan sigmoid", UNARY),
    *elementwise("silu", UNARY, FLOATS),
    *elementwise("gelu", [call(T(37, 61), approximate=way) for way in ("none", "tanh")] + UNARY[2:], FLOATS),
    *elementwise("celu", [*UNARY, call(S(99), 0.3)], FLOATS),
    *elementwise("threshold", [call(S(37, 61), 1, 7), call(S(99, dtype=torch.float32), 0.5, -1.5)], NUMBERS),
    *elementwise("round", [*UNARY, *(call(S(99), decimals=n) for n in (-2, 1))], reference=in_float32(torch.round)),
    *elementwise("mul maximum minimum fmax eq ne lt le gt ge bitwise_and bitwise_or", BINARY),
    *elementwise("add", [*BINARY, call(S(9, 9), S(9), alpha=3)], reference=in_float32(torch.add)),
    *elementwise("sub", [*BINARY, call(S(9, 9), S(9), alpha=0.5)], reference=in_float32(torch.sub)),
    Row(
        "div",
        [*BINARY, *(call(*pair, rounding_mode=mode) for pair in DIVISIONS for mode in ("trunc", "floor"))],
        EVERY_DTYPE,
        in_float32(torch.div),
        widen=False,
        count=3,
    ),
    *elementwise("remainder", [call(*pair) for pair in DIVISIONS], NUMBERS),
    *elementwise("pow", [*BINARY, call(2, T(50)), call(S(50), 0.5), call(S(50), 3)], NUMBERS),
    *elementwise("clamp", [call(S(9, 9), -1, 2), call(S(9), max=0.5), call(S(9, 9), S(9), S(9, 1))], NUMBERS),
    *elementwise(
        "where",
        [call(T(*pair[0].shape[-1:], dtype=torch.bool), *pair) for pair in PAIRS],
        reference=torch.where,
        reorder=lambda x, condition, y: (condition, x, y),
    ),
    exact("fill", [call(T(37, 61), 3), call(T(5), 0.1), call(T(), True), call(T(2, 0), 1), call(T(4, 3), T())]),
    exact(
        "cat",
        [
            call([T(3, 5), T(0), T(70, 5)]),
            call([T(9, 1, 4), T(9, 7, 4, dtype=torch.float32)], -2),
            call([T(3, n, 5) for n in (1, 0, 40, 2, 1, 7, 3, 1, 1, 250)], 1),
        ],
    ),
    exact("stack", [call([T(3, 5)] * 3, dim) for dim in (0, 1, -1)] + [call([T(), T()])]),
    exact("diag", [call(T(*shape), n) for shape in ((33,), (0,), (5, 9)) for n in (0, 2, -7)]),
    exact("rot90", [call(T(70, 3, 67), k, (2, 0)) for k in range(-1, 3)] + [call(T(0, 2))]),
    Row("sum", [*OVER_SEVERAL, call(T(9, 9)), call(T(9, 9), 1, dtype=torch.float64)], EVERY_DTYPE, slack=10, count=3),
    Row("mean", [*OVER_SEVERAL, call(T(9, 9))], FLOATS),
    Row("logsumexp", OVER_SEVERAL, EVERY_DTYPE, count=3),
    Row("cumsum", [call(*args[:2]) for args, _ in REDUCTIONS], EVERY_DTYPE, slack=30, count=3),
    *(exact(name, OVER_SEVERAL) for name in ("amax", "amin")),
    *(exact(name, [*REDUCTIONS, call(T(9, 9)), BINARY[0]], count=3) for name in ("max", "min")),
    exact("sort", SORTS, stably(torch.sort), count=3),
    exact("argsort", SORTS, stably(torch.argsort), count=1),
    exact("msort", [call(args[0]) for args, _ in LINES], count=1),
    exact(
        "topk",
        [call(x, k, dim, largest) for (x, dim), _ in LINES for k, largest in ((1, True), (19, False), (2500, True))],
        lambda x, k, dim=-1, largest=True, sorted=True: torch.topk(x, k, dim, largest),
        check=check_indexed_values(2),
    ),
    exact("median", [*LINES[:5], LINES[-1], call(T(9, 8)), call(T(9, 8), 1, True)], check=check_indexed_values(1)),
    Row(
        "quantile",
        [call(T(7, 30, 3), 0.3, 1, interpolation=way) for way in ("linear", "lower", "higher", "midpoint", "nearest")]
        + [call(S(40, 4), 0.5, -1, True), call(T(50, 50), T(3, values=range(2))), call(T(), 1)],
        (torch.float32, torch.float64),
        widen=False,
    ),
]
ROWS = [
    *WITH_SAMPLES,
    exact("copy", [call(S(70, 131)), call(S(2, 3, 67, 65)), *UNARY[1:]], torch.clone, count=3),
    exact("cast", [call(T(37, 61), dtype) for dtype in (*EVERY_DTYPE, torch.float8_e4m3fn)], torch.Tensor.to, count=3),
    exact("select_copy", [call(T(5, 6, 7), 1, -2), call(T(5), 0, 4), call(T(3, 0), 0, 0)], count=1),
    Row(
        "bincount",
        [call(T(n), *weights, length=12) for n in (0, 99, LONG) for weights in ([], [T(n, dtype=torch.float32)])],
        INTEGERS,
        bincount,
        widen=False,
        slack=30,
    ),
]


pytestmark = pytest.mark.usefixtures("untuned")


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_an_operator_agrees_with_pytorch(row, device):
    check_row(row, device)


@pytest.mark.parametrize("row", sampled(WITH_SAMPLES, 16, 0), ids=str)
def test_an_operator_agrees_on_pytorchs_own_samples(row, device):
    check_op_info(row, device)
