"""The table's rows for the softmaxes and the norms over rows. `ops/test_table.py` runs them."""

import math

from ops.table import LONG, Row, T, assert_matches, call, torch

F = torch.nn.functional
OTHER_DTYPES = ["dtype must be float32 or float16 or bfloat16"]
LINES = [call(T(37, 61), -1), call(T(3, 70, 19), 1), call(T(2, LONG), 1), call(T(1100, 17), 0), call(T(2, 1500), 1)]
LINES += [call(T(9, 7, values="special"), 1), call(T(), 0), call(T(0, 3), 1), call(T(3, 0), 1), call(T(4, 1), 1)]
NORMS = [call(T(37, 96), (96,), T(96)), call(T(2, 3, 5, 7), (5, 7), T(5, 7)), call(T(3, 2, 1500), (1500,), eps=0.1)]
NORMS += [call(T(2, LONG), (LONG,), T(LONG)), call(T(0, 3), (3,)), call(T(1), (1,))]


def causal_softmax(scores):
    queries, keys = scores.shape[-2:]
    return scores.masked_fill(~torch.ones(queries, keys).bool().tril(keys - queries), -math.inf).softmax(-1)


def rms_norm(x, shape, weight=None, eps=None):
    return F.rms_norm(x, shape, weight, 2.0**-23 if eps is None else eps)


def check_shares(found, expected, args, kwargs):
    """The shares of a long row are all far below any absolute tolerance."""
    assert_matches(found, expected)
    step = torch.finfo(expected.dtype).eps
    torch.testing.assert_close(found, expected, rtol=max(2 * step, 1e-5), atol=1e-7, equal_nan=True)


# PyTorch has samples of its own for these.
WITH_SAMPLES = [
    Row(
        "softmax",
        [*LINES, call(T(5, 33), 1, torch.float32)],
        reference=torch.softmax,
        refused=OTHER_DTYPES,
        count=4,
        check=check_shares,
    ),
    Row("log_softmax", LINES, reference=torch.log_softmax, refused=OTHER_DTYPES),
    Row("rms_norm", NORMS, reference=rms_norm, count=3),
    Row("layer_norm", [*NORMS, call(T(5, 33), (33,), T(33), T(33))], count=3),
]
ROWS = [
    *WITH_SAMPLES,
    Row(
        "causal_softmax",
        [call(T(2, 3, 37, 37)), call(T(5, 70)), call(T(2, 3, LONG)), call(T(2, 0, 4)), call(T(1, 1))],
        reference=causal_softmax,
        count=3,
        check=check_shares,
    ),
]
