"""The table's rows for the elementwise operators. `ops/test_table.py` runs them."""

import functools

from ops.table import EVERY_DTYPE, FLOATS, INTEGERS, Row, S, T, call, torch

F = torch.nn.functional
NONZERO = functools.partial(T, values="nonzero")
NUMBERS = (*FLOATS, *INTEGERS)
UNARY = [call(S(37, 61)), call(S(3, 5, 2, 7)), call(T(0, 3)), call(T())]
PAIRS = [(S(37, 61), S(37, 61)), (S(5, 1, 33), S(4, 1)), (S(70), 2), (S(9, 9), -0.1), (S(6, 5), T()), (T(0, 3), T(3))]
PAIRS += [(S(33, 2), S(33, 2, dtype=dtype)) for dtype in (torch.float16, torch.uint8)]
PAIRS += [(S(40), T(dtype=torch.float64))]
BINARY = [call(*pair) for pair in PAIRS]
DIVISIONS = [(T(37, 61), NONZERO(61)), (T(50), 2), (T(50), -0.3), (S(2000), S(2000, dtype=torch.float32))]
GATES = [call(T(37, 122)), call(T(2, 3, 5002)), call(T(6)), call(T(0, 4)), call(T(3, 0))]


def elementwise(names, calls, dtypes=EVERY_DTYPE, **options):
    return [Row(name, calls, dtypes, widen=False, count=1, **options) for name in names.split()]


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


def gated(activation):
    def reference(x, **options):
        gate, up = x.unflatten(-1, (2, x.shape[-1] // 2)).unbind(-2)
        return activation(gate, **options) * up

    return reference


# PyTorch has samples of its own for these.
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
    *elementwise("clamp", [call(S(9, 9), 0, 2), call(S(9), max=0.5), call(S(9, 9), S(9), S(9, 1))], NUMBERS),
    *elementwise("masked_fill", [call(S(37, 61), T(61, dtype=torch.bool), value) for value in (3, -0.5, T())]),
    *elementwise(
        "where",
        [call(T(*pair[0].shape[-1:], dtype=torch.bool), *pair) for pair in PAIRS],
        reference=torch.where,
        reorder=lambda x, condition, y: (condition, x, y),
    ),
]
ROWS = [
    *WITH_SAMPLES,
    Row("silu_and_mul", [*GATES, call(T(9, 40, values="special"))], reference=gated(F.silu)),
    Row(
        "gelu_and_mul",
        [call(*args, approximate=way) for args, _ in GATES for way in ("none", "tanh")],
        reference=gated(F.gelu),
        count=3,
    ),
]
