"""The table's rows for the operators that put elements in order. `ops/test_table.py` runs them."""

from ops.table import Row, S, T, assert_matches, call, exact, torch

LINES = [call(S(37, 61), 0), call(S(3, 5, 40), -1), call(S(5, 20, 3), 1), call(S(2, 4500), 1), call(T(), 0)]
LINES += [call(T(0, 3), 1), call(T(3, 0), 1), call(T(3, 1), 1), call(T(11_000), 0)]
SORTS = [call(*args, descending) for args, _ in LINES for descending in (False, True)]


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


# PyTorch has samples of its own for these.
WITH_SAMPLES = [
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
]
