"""The table's rows for the reductions and scans. `ops/test_table.py` runs them."""

import math

from ops.table import EVERY_DTYPE, FLOATS, INTEGERS, LONG, Row, S, T, assert_matches, call, exact, torch

REDUCTIONS = [call(T(37, 61), dim) for dim in (0, -1)] + [call(S(7, 3, 33), 1, True), call(S(3, 4), 0), call(T(), 0)]
REDUCTIONS += [call(T(2, LONG), 1), call(T(3000, 20), 0), call(T(0, 3), 0), call(T(0, 3), 1), call(T(4, 1), 1)]
OVER_SEVERAL = [*REDUCTIONS, call(T(5, 6, 7, 9), (0, 2)), call(T(5, 6, 7), (-1, 0), True), call(T(201, 300), (0, 1))]


def bincount(x, weights=None, *, length):
    kept = (x.long() >= 0) & (x.long() < length)
    if weights is not None and weights.dtype != torch.float32:
        weights = weights.double()
    counts = torch.bincount(x[kept], None if weights is None else weights[kept], length)
    return counts if weights is None else counts.to(weights.dtype)


def within_rounding(slack):
    """Where 1e4 and -1e4 cancel, a float32 sum keeps their rounding error, in some orders of addition."""

    def check(found, expected, args, kwargs):
        cancels = expected.dtype == torch.float32 and (args[0] == -1e4).any()
        assert_matches(found, expected, 100 if cancels else slack)

    return check


# PyTorch has samples of its own for these.
WITH_SAMPLES = [
    Row(
        "sum",
        [*OVER_SEVERAL, call(T(9, 9)), call(T(9, 9), 1, dtype=torch.float64)],
        EVERY_DTYPE,
        check=within_rounding(10),
        count=3,
    ),
    Row("mean", [*OVER_SEVERAL, call(T(9, 9))], FLOATS, check=within_rounding(1)),
    Row("prod", [*REDUCTIONS[:5], *REDUCTIONS[7:], call(T(3, 4))], EVERY_DTYPE, slack=10, count=1),
    *(exact(name, [*OVER_SEVERAL, call(T(50, 2, values=range(2)), 1)], count=1) for name in ("any", "all")),
    Row(
        "cumprod",
        [call(T(37, 9), 1), call(T(5, 70), 0), call(T(2, LONG, values=range(1, 2)), 1)],
        EVERY_DTYPE,
        slack=10,
        count=1,
    ),
    Row("logsumexp", OVER_SEVERAL, EVERY_DTYPE, count=3),
    Row("cumsum", [call(*args[:2]) for args, _ in REDUCTIONS], EVERY_DTYPE, slack=30, count=3),
    *(exact(name, OVER_SEVERAL) for name in ("amax", "amin")),
    *(exact(name, [*REDUCTIONS, call(T(9, 9)), call(S(37, 61), S(37, 61))], count=3) for name in ("max", "min")),
    Row(
        "argmax",
        [
            *REDUCTIONS,
            call(T(3, 70, 19), 1),
            call(S(9, 7), 1),
            call(T(3, 0), 0),
            call(T(5, 6, 7)),
            call(T(5, 6, 7), -2, True),
            call(T(4, 3), None, True),
            call(T(2, LONG, values=range(9)), 1),
        ],
        EVERY_DTYPE,
        widen=False,
        count=5,
    ),
]
ROWS = [
    *WITH_SAMPLES,
    *(
        Row(
            name,
            [*(call(*args[:2]) for args, _ in OVER_SEVERAL), call(T(9, 9), correction=0, keepdim=True)],
            FLOATS,
            count=1,
        )
        for name in ("var", "std")
    ),
    Row(
        "vector_norm",
        [
            call(args[0], order, *args[1:])
            for args, _ in OVER_SEVERAL[1::2]
            for order in (2, 1, 0, 2.5, -1, math.inf, -math.inf)
        ],
        FLOATS,
        torch.linalg.vector_norm,
    ),
    Row(
        "bincount",
        [call(T(n), *weights, length=12) for n in (0, 99, LONG) for weights in ([], [T(n, dtype=torch.float32)])],
        INTEGERS,
        bincount,
        widen=False,
        slack=30,
    ),
]
