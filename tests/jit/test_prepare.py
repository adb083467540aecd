"""`prepare` over ranges. Whatever is called here is a saved and reloaded bundle, which cannot trace."""

import math
import random

import numpy as np
import pytest
import triton
import triton.language as tl
from tracing import affine, counted, marked_line, ramp, reloaded, saved_plans

import tilewright as tw

ANY = tw.Spec((1,), "float32")


@triton.jit
def row_sums_kernel(out, x, columns, row_stride, column_stride, scale, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * row_stride + column * column_stride, column < columns, other=0.0)
    tl.store(out + tl.program_id(0), tl.sum(row, 0) * scale)


def row_sums(x, scale=1.0):
    rows, columns = x.shape
    if columns == 13:
        raise ValueError(f"{rows} rows of thirteen")
    out = tw.empty(rows)
    row_sums_kernel[(rows,)](out, x, columns, *x.stride(), scale, tw.max(triton.next_power_of_2(columns), 32))
    return affine(out, -1, 0) if rows % 3 == 0 else out


def target_of(device):
    return tw.function(lambda x: str(tw.target()))(device.put(ramp(1)))


def some_matrix(draw, device, rows, columns, dense):
    """With any alignment."""
    row_step, column_step = (1, 1) if dense else (draw.randint(1, 2), draw.randint(1, 3))
    shape, start = (rows * row_step, columns * column_step), draw.randrange(5)
    flat = device.put(np.arange(start + shape[0] * shape[1], dtype=np.float32) % 11)[start:]
    x = flat.reshape(shape) if dense or draw.random() < 0.5 else flat.reshape(shape[::-1]).T
    return x[::row_step, ::column_step]


@pytest.mark.parametrize("strides", ["contiguous", "any"])
def test_a_bundle_serves_every_input_within_its_specs_and_is_never_wrong_outside(strides, device, tmp_path):
    spec = tw.Spec((tw.Dim("rows", min=0, max=50), tw.Dim("columns", max=60)), "float32", strides)
    loaded = reloaded(tmp_path, tw.function(row_sums).prepare(spec, float, targets=target_of(device)))
    draw, outcomes = random.Random(0), set()
    for _ in range(600):
        rows, columns = draw.choice((0, 1, 16, draw.randint(0, 70))), draw.choice((1, 16, 32, draw.randint(1, 90)))
        dense, scale = draw.random() < 0.5, draw.choice((1.0, -0.5))
        x = some_matrix(draw, device, rows, columns, dense)
        within = rows <= 50 and columns <= 60 and (dense or strides == "any")
        try:
            found = loaded(x, scale).tolist()
        except tw.RefusedError as error:
            assert columns == 13 and "rows of thirteen" in str(error)
            outcomes.add("refused")
        except tw.NoPlanError as error:
            assert not within and "Prepare it for these arguments" in str(error)
            outcomes.add("no plan")
        else:
            assert columns != 13 and found == [sum(row) * scale * (1 if rows % 3 else -1) for row in x.tolist()]
            outcomes.add(within)
    assert outcomes == {"refused", "no plan", True, False}


def branchy(x, n):
    rows, columns = x.shape
    taken = [int(triton.next_power_of_2(rows + n * n) // 8), int(tw.min(columns // 5, 2))]
    while columns > 2 * rows:
        columns = (columns + 1) // 2
        taken.append("halved")
    if rows * n % 4 == 1 or abs(n) > columns - rows:
        taken.append(int(n // 3))
    return taken, "wide" if x.numel() / 2 > 20.5 else "narrow", x[1:, n:].shape


def test_every_input_within_the_ranges_takes_the_path_that_python_does(tmp_path):
    spec = tw.Spec((tw.Dim("rows", max=6), tw.Dim("columns", min=3, max=14)), "float32")
    loaded = reloaded(tmp_path, tw.function(branchy).prepare(spec, tw.Dim("n", min=-3, max=4), targets="cpu"))
    eager = tw.function(branchy)  # it needs no ranges
    for rows, columns, n in np.ndindex(6, 12, 8):
        x = ramp(rows + 1, columns + 3)
        assert loaded(x, n - 3) == eager(x, n - 3)


def test_only_the_branches_that_the_specs_leave_open_are_followed(tmp_path):
    def body(x, y):
        return [bool(test) for test in (x.shape == y.shape, x.shape[0] % 8 == 0, x.shape[0] > 64, x.is_contiguous())]

    def paths(first, second):
        specs = tw.Spec((first,), "float32"), tw.Spec((second,), "float32")
        return len(saved_plans(tmp_path, tw.function(body).prepare(*specs, targets="cpu")))

    assert paths("n", "m") == 8
    assert paths("n", "n") == 4
    assert paths(tw.Dim("n", max=64), "n") == 2
    assert paths(tw.Dim("n", min=65, multiple_of=16), "n") == 1
    assert paths(24, 24) == 1


def test_a_miss_names_the_guard_and_its_line(tmp_path):
    def body(x):
        return "short" if x.shape[0] <= 8 else "long"  # here

    loaded = reloaded(tmp_path, tw.function(body).prepare(tw.Spec((tw.Dim("n", max=8),), "float32"), targets="cpu"))
    with pytest.raises(tw.NoPlanError, match=rf"float32\[9\].*\n.*needs .*x.shape\[0\].* 8.* \({marked_line(body)}\)"):
        loaded(ramp(9))


def test_scalars_stay_symbolic_and_other_arguments_are_fixed(tmp_path):
    @tw.function
    def body(x, count, scale, mode, flag, extra=(2, None)):
        return (count * extra[0] if count > 0 else scale / 2), flag and mode

    loaded = reloaded(tmp_path, body.prepare(ANY, int, float, mode="fast", flag=True, targets=["cpu"]))
    assert loaded(ramp(1), 2**40, 0.1, "fast", True) == (2**41, "fast")
    assert loaded(ramp(1), -3, 0.1, "fast", True) == (0.05, "fast")
    with pytest.raises(tw.NoPlanError, match="'fast'"):
        loaded(ramp(1), 1, 0.1, "slow", True)


def test_equal_dtype_tuples_vary_together_and_others_multiply(tmp_path):
    reals, whole = tw.Spec((1,), ("float16", "float32")), tw.Spec((1,), (tw.int8, np.int32))
    function = tw.function(lambda x, y, z: x.itemsize + y.itemsize + z.itemsize)
    loaded = reloaded(tmp_path, function.prepare(reals, reals, whole, targets="cpu"))
    assert len(saved_plans(tmp_path, function)) == 4
    assert loaded(*(np.zeros(1, dtype) for dtype in ("float16", "float16", "int32"))) == 8
    with pytest.raises(tw.NoPlanError, match="float16"):
        loaded(*(np.zeros(1, dtype) for dtype in ("float16", "float32", "int32")))


def test_each_target_gets_its_own_trace(tmp_path):
    seen = []
    function = tw.function(lambda x: seen.append((str(tw.target()), x.device.type, tw.target().warp_size)))
    function.prepare(ANY, targets=["cuda:90", "hip:gfx942", "cuda:90"])
    assert seen == [("cuda:90", "cuda", 32), ("hip:gfx942", "hip", 64)]


def test_a_prepared_function_is_not_traced_again_when_it_is_called(device):
    function = counted(lambda x: affine(x, 2, 0))
    function.prepare(tw.Spec((tw.Dim("n", max=999),), "float32"), targets=target_of(device))
    assert function(device.put(ramp(4))[1:]).tolist() == [2, 4, 6] and len(function.traces) == 1


@triton.jit
def gather_kernel(out, x, n, stride):
    index = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out + index, tl.load(x + index * stride, index < n), index < n)


@pytest.mark.parametrize(
    ("size", "strides", "narrow", "wide"),
    [
        (tw.Dim("n", max=4096), "contiguous", 3, 0),
        (tw.Dim("n", max=4096, multiple_of=16), "contiguous", 2, 0),
        (tw.Dim("n", max=4096), (tw.Dim("step", max=8),), 3, 0),
        ("n", "contiguous", 3, 2),
    ],
)
def test_a_launch_has_at_most_three_binaries_and_wide_ones_only_for_wide_sizes(size, strides, narrow, wide, tmp_path):
    @tw.function
    def gather(x):
        gather_kernel[(triton.cdiv(x.numel(), 64),)](tw.empty(x.shape), x, x.numel(), x.stride(0))

    ((launch,),) = (
        plan["launches"]
        for plan in saved_plans(tmp_path, gather.prepare(tw.Spec((size,), "float32", strides), targets="cuda:80"))
    )
    fits = [bool(variant["needs"][2] & 4) for variant in launch["variants"]]
    assert (fits.count(True), fits.count(False)) == (narrow, wide)


def test_pinning_an_unbounded_value_names_the_dim_and_the_line():
    def body(x):
        return int(triton.next_power_of_2(x.shape[1]))  # here

    with pytest.raises(tw.TraceError, match=rf"^{marked_line(body)}: .*Bound Dim\('width'\) with max="):
        tw.function(body).prepare(tw.Spec(("height", "width"), "float32"), targets="cpu")


def test_a_loop_that_halves_an_unbounded_size_ends(tmp_path):
    def halvings(x, n):
        count = 0
        while n > 255:
            n, count = n // 256, count + 1
        return count

    loaded = reloaded(tmp_path, tw.function(halvings).prepare(ANY, int, targets="cpu"))
    assert [loaded(ramp(1), n) for n in (-5, 255, 256, 2**63 - 1)] == [0, 0, 1, 7]


def test_a_value_that_passes_through_floats_is_pinned_over_its_bounded_dim(tmp_path):
    function = tw.function(lambda x, n: (int(n / 4), math.sqrt(n % 3)))
    loaded = reloaded(tmp_path, function.prepare(ANY, tw.Dim("n", min=-70, max=70), targets="cpu"))
    assert all(loaded(ramp(1), n) == (int(n / 4), math.sqrt(n % 3)) for n in range(-70, 71))


def counts_up(x):
    count = 0
    while count < x.shape[0]:
        count += 1


@pytest.mark.parametrize(
    ("body", "bound", "message"),
    [
        (
            lambda x: [int(size) for size in x.shape],
            3000,
            r"4096 plans.*\n  test_prepare.py:\d+: .* Dim\('n'\).* 3000 values",
        ),
        (lambda x: int(x.shape[0]), 5000, r"more than 4096 here. Narrow Dim\('n'\)"),
        (counts_up, None, r"test_prepare.py:\d+: .* more than 128 times.*Narrow Dim\('n'\)"),
    ],
)
def test_too_many_plans_are_refused_within_a_few_traces(body, bound, message):
    function = counted(body)
    with pytest.raises(tw.Error, match=message):
        function.prepare(tw.Spec((tw.Dim("n", max=bound), tw.Dim("m", max=bound)), "float32"), targets="cpu")
    assert len(function.traces) <= 2


def test_branches_that_multiply_are_refused_long_before_each_is_traced(monkeypatch):
    monkeypatch.setattr("tilewright.trace.growth.MAX_PATHS", 200)
    function = counted(lambda x, numbers: [bool(number) for number in numbers])
    with pytest.raises(tw.LimitError, match="more than 200 plans"):
        function.prepare(ANY, [int] * 20, targets="cpu")
    assert len(function.traces) < 20


def test_specs_that_the_host_code_always_refuses_raise_its_refusal():
    with pytest.raises(ValueError, match="rows of thirteen"):
        tw.function(row_sums).prepare(tw.Spec(("n", 13), "float32"), targets="cpu")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda f: tw.Dim("n", min=5, max=7, multiple_of=4), "allows no value"),
        (lambda f: tw.Spec("n", "float32"), "must be a tuple"),
        (lambda f: tw.Spec((-1,), "float32"), "negative"),
        (lambda f: tw.Spec((1,), "float33"), "not a supported dtype"),
        (lambda f: tw.Spec((1, 2), "float32", (1,)), "as many strides"),
        (lambda f: f.prepare(ANY, 1), "needs targets"),
        (lambda f: f.prepare(ANY, 1, targets="cuda:x"), "not a target"),
        (lambda f: f.prepare(ANY, targets="cpu"), "n is missing"),
        (lambda f: f.prepare(ramp(1), 1, targets="cpu"), "describe it with tw.Spec"),
        (lambda f: f.prepare(tw.Spec((tw.Dim("n"),), "int8"), tw.Dim("n", max=4), targets="cpu"), "different bounds"),
    ],
)
def test_a_bad_spec_is_an_error_that_names_the_cause(mistake, message):
    with pytest.raises(tw.ArgumentError, match=message):
        mistake(tw.function(lambda x, n: n))


def test_a_promise_of_own_memory_leaves_fewer_paths_and_is_checked(tmp_path):
    def body(x, out):
        tw.ops.softmax(x, out=out)
        return bool(x.data_ptr() % 16)

    spec = tw.Spec((8,), "float32", own_memory=True)
    function = tw.function(body).prepare(spec, spec, targets="cpu")
    assert len(saved_plans(tmp_path, function)) == 1
    loaded, memory = reloaded(tmp_path, function), np.zeros(16, "f")
    assert not loaded(memory[:8], memory[8:]) and memory[8:].tolist() == [0.125] * 8
    with pytest.raises(tw.NoPlanError, match="out lies apart from the inputs"):
        loaded(memory[:8], memory[4:12])


def test_a_bundle_matches_a_dict_by_its_keys_and_names_one_that_differs(tmp_path):
    function = tw.function(lambda given: given["inner"]["b"].shape[0] * 10 + given["a"].shape[0])
    function.prepare(
        {"inner": {"b": tw.Spec(("b",), "float32"), "c": 1}, "a": tw.Spec(("a",), "float32")}, targets="cpu"
    )
    loaded = reloaded(tmp_path, function)
    assert loaded({"a": ramp(2), "inner": {"c": 1, "b": ramp(3)}}) == 32
    with pytest.raises(tw.NoPlanError, match=r"given\['inner'\] lacks the key 'c'"):
        loaded({"a": ramp(2), "inner": {"b": ramp(3)}})
    with pytest.raises(tw.NoPlanError, match=r"given\['a'\] is 2-D float32, but was prepared as 1-D float32"):
        loaded({"a": ramp(2, 2), "inner": {"c": 1, "b": ramp(3)}})
