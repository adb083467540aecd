"""Tuning a prepared range ahead of its calls."""

import itertools
import re

import numpy as np
import pytest
import triton
import triton.language as tl
from tracing import affine, counted, ramp, reloaded, slow_add

import tilewright as tw
from tilewright.cli import main
from tilewright.tune import ahead, bench

pytestmark = pytest.mark.usefixtures("cold_cache")
SLOW = 20_000
N = tw.Dim("n", max=40)
VECTOR = tw.Spec((N,), "float32")


@pytest.fixture
def log(monkeypatch, capsys):
    """Gives the first two words of what has been logged since it was last asked, as in ("tune", "body")."""
    monkeypatch.setenv("TILEWRIGHT_LOG", "1")
    return lambda: re.findall(r"tilewright: (\w+) (\w+)", capsys.readouterr().err)


def accumulate(out, x):
    """The default is slow, unless the length is at most 4."""
    rounds = tw.choose("rounds", (0, SLOW) if x.numel() <= 4 else (SLOW, 0))
    slow_add(out, x, rounds)
    return rounds


def test_no_call_in_the_range_traces_compiles_or_tunes(device, log, tmp_path):
    function, x = counted(accumulate), device.put(ramp(41))
    example = device.put(ramp(7)), device.put(ramp(7))
    function.prepare(VECTOR, VECTOR, tune=True, example=example)
    assert log().count(("tune", "accumulate")) == 7
    assert example[0].tolist() == ramp(7).tolist()
    loaded = reloaded(tmp_path, function)
    function.traces.clear()
    for call, n in itertools.product((function, loaded), range(1, 41)):
        out = device.put(ramp(41))
        assert call(out[1 : n + 1], x[:n]) == 0
        np.testing.assert_array_equal(device.get(out)[1 : n + 1], 2 * ramp(n) + 1)
    assert not function.traces and not log()
    assert function(device.put(ramp(99)), device.put(ramp(99))) == 0 and ("tune", "accumulate") in log()


def test_a_second_process_finds_it_all_in_the_cache(log):
    made = []

    def example(n):
        made.append(n)
        return {"x": ramp(n), "out": ramp(n)}

    tw.function(accumulate).prepare(VECTOR, VECTOR, tune=True, example=example)
    assert made == [1, 40, 32, 16, 8, 4, 2, 1] and log()
    again = tw.function(accumulate).prepare(VECTOR, VECTOR, tune=True, example=example)
    assert made[8:] == [1] and log() == [("prepare", "accumulate")]
    assert again(ramp(33), ramp(33)) == 0


def test_nested_functions_are_tuned_for_the_sizes_that_they_are_given(log):
    inner = tw.function(accumulate)

    @counted
    def outer(a, b):
        return inner(tw.zeros(a.numel()), a.view(-1)), inner(b, b)

    matrix = tw.Spec((tw.Dim("rows", max=3), tw.Dim("columns", max=5)), "float32")
    outer.prepare(matrix, tw.Spec((tw.Dim("n", 17, 40),), "float32"), tune=True, example=(ramp(2, 2), ramp(20)))
    assert log().count(("tune", "accumulate")) == 7  # up to 16 for the first call, and 32 and 64 for the second
    outer.traces.clear()
    for rows, columns, n in itertools.product(range(1, 4), range(1, 6), (17, 32, 33)):
        assert outer(ramp(rows, columns), ramp(n)) == (0, 0)
    assert outer(ramp(2, 9)[:1, :5], ramp(17)) == (0, 0)  # with one row, its stride does not count
    assert not outer.traces and not log()


def test_a_choice_that_only_a_winner_leads_to_is_tuned_too():
    inner = tw.function(lambda x: accumulate(x, x))

    def body(x):
        if tw.choose("how", ("slowly", "nested")) == "nested":
            return inner(x)
        slow_add(x, x, 50 * SLOW)
        return -1

    spec = tw.Spec((tw.Dim("n", 5, 8),), "float32")
    assert tw.function(body).prepare(spec, tune=True, example=(ramp(8),))(ramp(6)) == 0


@triton.jit(do_not_specialize=["n", "rounds"])
def lookup_kernel(out, table, indices, n, rounds):
    index = tl.arange(0, 64)
    tl.store(out + index, tl.load(table + tl.load(indices + index, index < n, 0)), index < n)


def test_an_example_is_cut_and_repeated_so_that_its_values_stay_valid(monkeypatch):
    seen, check = {}, bench.DeviceBench.check

    def spy(self, candidate):
        tensor = self._sandbox.tensor(1)
        seen[tensor.shape] = found = np.empty(tensor.shape, np.int32)
        self._session.copy(found.ctypes.data, tensor.address, found.nbytes)
        check(self, candidate)

    @tw.function
    def lookup(table, indices):
        out = tw.empty(indices.shape, table.dtype)
        lookup_kernel[(1,)](out, table, indices, indices.numel(), tw.choose("rounds", (0, 1)))
        return out

    monkeypatch.setattr(bench.DeviceBench, "check", spy)
    indices = np.array([[1, 2, 3], [4, 5, 6]], np.int32)
    spec = tw.Spec((tw.Dim("rows", 3, 4), tw.Dim("columns", max=2)), "int32")
    lookup.prepare(tw.Spec((8,), "float32"), spec, tune=True, example=(ramp(8), indices[:, ::-1]))
    assert seen[4, 2].tolist() == [[3, 2], [6, 5]] * 2 and seen[4, 1].tolist() == [[3], [6]] * 2


def test_what_the_budget_does_not_reach_takes_the_defaults_and_is_not_tuned_later(log, monkeypatch):
    tune = ahead.RangeTuner._tune
    monkeypatch.setattr(ahead.RangeTuner, "_tune", lambda self, key, end: tune(self, key, end * (not self.results)))
    function = counted(accumulate)
    with pytest.warns(tw.TilewrightWarning, match="6 of 7 buckets take the defaults"):
        function.prepare(VECTOR, VECTOR, tune=True, example=(ramp(3), ramp(3)))
    function.traces.clear(), log()
    assert [function(ramp(n), ramp(n)) for n in (40, 32, 5)] == [0, SLOW, SLOW]
    assert not function.traces and not log()


def test_a_search_that_the_budget_cuts_short_stores_nothing(cold_cache):
    with pytest.warns(tw.TilewrightWarning, match="7 of 7 buckets .* budget of 0.001 s ran out"):
        tw.function(accumulate).prepare(VECTOR, VECTOR, tune=0.001, example=(ramp(3), ramp(3)))
    assert not list(cold_cache.glob("tuning/*"))


def test_each_dtype_is_tuned_on_its_own_example():
    spec = tw.Spec((8,), ("float32", "float64"))
    wide = ramp(8).astype(np.float64)
    function = tw.function(accumulate).prepare(spec, spec, tune=True, example=[(wide, wide), (ramp(8), ramp(8))])
    assert function(wide, wide) == function(ramp(8), ramp(8)) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": "cpu"}, "has choices to tune, which needs real inputs"),
        ({"example": ramp(3)}, "an example is a tuple .* not a ndarray"),
        ({"example": (ramp(3), ramp(3, 1))}, "x is a 2-D float32 tensor, but its spec is a 1-D float32 tensor"),
        ({"example": lambda: ()}, r"must take each Dim by keyword: \(n\)"),
        ({"example": lambda n: (ramp(n), ramp(3))}, r"for \{'n': 40\}, the example's x has the shape \(3,\)"),
        ({"example": (ramp(3), ramp(3)), "targets": "cuda:90"}, "runs none of the targets cuda:90"),
        ({"tune": "yes"}, "Give True, False, or a budget in seconds"),
    ],
)
def test_a_wrong_example_or_budget_is_named(options, message):
    with pytest.raises(tw.ArgumentError, match=message):
        tw.function(accumulate).prepare(VECTOR, VECTOR, **{"tune": True} | options)


def test_a_dim_with_no_end_cannot_be_tuned_for():
    spec = tw.Spec(("n",), "float32")
    with pytest.raises(tw.ArgumentError, match=r"Dim\('n'\) has no end"):
        tw.function(accumulate).prepare(spec, spec, tune=True, example=(ramp(3), ramp(3)))


def test_a_function_keeps_its_own_parameters_with_the_names_of_options(tmp_path):
    named = tw.function(lambda x, tune=False, *, strict=False, example=0: (tune, strict, example))
    named.prepare(VECTOR, tune=True, strict=True, example=3, targets="cpu")
    assert reloaded(tmp_path, named)(ramp(99), True, strict=True, example=3) == (True, True, 3)
    gathering = tw.function(lambda x, **others: others).prepare(VECTOR, strict=True, strict_=True, targets="cpu")
    assert gathering(ramp(3), strict=True) == {"strict": True}
    with pytest.raises(tw.NoPlanError, match="at most 40"):
        gathering(ramp(99), strict=True)


def test_a_function_with_no_choices_needs_no_example():
    function = counted(lambda x: affine(x, 2, 0)).prepare(VECTOR, tune=True, targets="cpu")
    assert function(ramp(3)).tolist() == [0, 2, 4] and len(function.traces) == 1


def test_build_tunes_only_when_it_is_told_to(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernels.py").write_text(
        "import tilewright as tw\n"
        "from tracing import ramp, slow_add\n"
        "@tw.function\n"
        "def twice(x):\n"
        f"    slow_add(x, x, rounds := tw.choose('rounds', ({SLOW}, 0)))\n"
        "    return rounds\n"
        "twice.prepare(tw.Spec((tw.Dim('n', max=8),), 'float32'), example=lambda n: (ramp(n),))\n"
    )
    assert main(["build", "--tune", "kernels.py", "--budget", "100"]) == 0
    assert tw.load("kernels.twb").twice(ramp(5)) == 0
    assert main(["build", "kernels.py", "-t", "cpu"]) == 0
    assert tw.load("kernels.twb").twice(ramp(5)) == SLOW
    with pytest.raises(SystemExit):
        main(["build", "kernels.py", "--budget", "100"])
