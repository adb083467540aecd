"""The table's rows for the operators that move elements. `ops/test_table.py` runs them."""

from ops.table import EVERY_DTYPE, S, T, call, exact, torch

# PyTorch has samples of its own for these.
WITH_SAMPLES = [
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
]
ROWS = [
    *WITH_SAMPLES,
    exact(
        "copy",
        [call(S(70, 131)), call(S(2, 3, 67, 65)), call(S(3, 5, 2, 7)), call(T(0, 3)), call(T())],
        torch.clone,
        count=3,
    ),
    exact("cast", [call(T(37, 61), dtype) for dtype in (*EVERY_DTYPE, torch.float8_e4m3fn)], torch.Tensor.to, count=3),
    exact("select_copy", [call(T(5, 6, 7), 1, -2), call(T(5), 0, 4), call(T(3, 0), 0, 0)], count=1),
]
