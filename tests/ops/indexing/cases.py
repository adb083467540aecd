"""The table's rows for the operators that move elements. `ops/test_table.py` runs them."""

from ops.table import EVERY_DTYPE, FLOATS, INTEGERS, Row, S, T, call, exact, torch


def indices(*shape, among, dtype=torch.int64):
    return T(*shape, dtype=dtype, values=among if isinstance(among, range) else range(among))


def index_put(x, given, values, accumulate=False):
    values = values if torch.is_tensor(values) else torch.tensor(values).to(x.dtype)
    return torch.ops.aten.index_put(x, given, values, accumulate)


SCATTERS = [
    call(T(9, 70), 1, indices(7, 33, among=70), T(9, 40)),
    call(T(5, 3, 4), -3, indices(90, 3, 2, among=5), T(90, 3, 4)),
    call(T(7), 0, indices(3000, among=7, dtype=torch.int32), T(3000, values=range(2))),
    call(T(3, 4), 1, indices(3, 0, among=4), T(3, 4)),
    call(T(), 0, indices(among=1), T()),
]
SELECTIONS = [
    (T(9, 70), [indices(5, 3, among=range(-9, 9))]),
    (T(4, 5, 6), [None, indices(7, 1, among=5), indices(3, among=range(-6, 6), dtype=torch.int32)]),
    (T(4, 5, 6, 3), [None, indices(7, among=5), None, indices(among=3)]),
    (T(40), [indices(0, among=40)]),
    (T(40), [indices(among=40)]),
]
BORDERS = [call(S(2, 5, 37), (3, 2, -1, 4), mode) for mode in ("constant", "reflect", "replicate", "circular")]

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
    exact("gather", [call(*args[:3]) for args, _ in SCATTERS], refused=["index must be int64 or int32"]),
    exact(
        "index_select",
        [call(T(9, 3, 70), dim, indices(40, among=3)) for dim in range(3)]
        + [call(T(5, 2), 0, indices(among=5)), call(T(5), 0, indices(0, among=5))],
    ),
    Row("scatter_add", SCATTERS, EVERY_DTYPE, slack=10),
    *(
        exact(name, [call(S(37, 61)), call(S(2, 3, 9, 5), -2), call(S(3, 300), 7), call(T(0, 3))], count=1)
        for name in ("tril", "triu")
    ),
    exact(
        "pad",
        [*BORDERS, call(T(70), (1, 0)), call(T(3, 0), (2, 1), value=3), call(T(3, 4), (0, 1, 1, 0), value=0.7)],
    ),
    exact(
        "repeat",
        [call(T(3, 37), (2, 3)), call(T(5), (4, 1, 1)), call(T(), ()), call(T(2, 3), (0, 2))],
        torch.Tensor.repeat,
        count=1,
    ),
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
    # Where indices are equal, so must the values be.
    exact(
        "scatter", [call(*args[:3], 3) for args, _ in SCATTERS] + [call(T(70, 9), 1, indices(70, 1, among=9), T(70, 2))]
    ),
    exact("index", [call(*pair) for pair in SELECTIONS], torch.ops.aten.index),
    Row(
        "index_put",
        [call(*pair, value, adds) for pair in SELECTIONS for value in (2, T()) for adds in (False, True)]
        + [call(*SELECTIONS[0], T(5, 3, 70), True), call(*SELECTIONS[1], T(4, 1, 1))],
        (*FLOATS, *INTEGERS),
        index_put,
    ),
]
