"""With `strict=True`, the specs are a check on every call."""

import ctypes
import enum
import json

import numpy as np
import pytest
from c_library import TENSOR, Failure, Tensor, Value, check, opened, runtime
from tracing import affine, counted, ramp, reloaded

import tilewright as tw
from tilewright import _native
from tilewright.cli import main

LENGTH = tw.Dim("length", 2, 256, multiple_of=2)
MATRIX = tw.Spec(("batch", LENGTH), "float32")


def body(x, others, count=3, scale=1.0):
    return affine(x, scale, count)


@pytest.fixture(params=["jit", "bundle"])
def strictly(request, tmp_path):
    def prepared(function, *specs, **more):
        function.prepare(*specs, **more, targets="cpu", strict=True)
        return function if request.param == "jit" else reloaded(tmp_path, function)

    return prepared


def others(**changes):
    return {"mask": ramp(3, 4), "bias": ramp(4)} | changes


def test_a_call_outside_the_specs_is_refused_with_the_difference(strictly):
    specs = {"mask": MATRIX, "bias": tw.Spec((4,), "float32", (1,))}
    function = strictly(tw.function(body), MATRIX, specs, tw.Dim("count", max=9), 2.0)
    x = ramp(3, 4)
    np.testing.assert_array_equal(function(x, others(), 1, 2.0), 2 * x + 1)
    np.testing.assert_array_equal(function(x, dict(reversed(others().items())), 9, 2.0), 2 * x + 9)
    assert function(ramp(2, 8)[:1, :4], others(mask=ramp(1, 4)), 1, 2.0).shape == (1, 4)
    for arguments, message in [
        ((ramp(3, 258), others()), "x.shape[1] is 258, but Dim('length') is at most 256"),
        ((ramp(3, 0), others()), "x.shape[1] is 0, but Dim('length') is at least 2"),
        ((ramp(3, 5), others()), "x.shape[1] is 5, but Dim('length') is a multiple of 2"),
        ((x, others(mask=ramp(1, 4))), "others['mask'].shape[0] is 1, but x.shape[0] is 3, and both are Dim('batch')"),
        ((x, {"bias": ramp(5), "mask": x}), "others['bias'].shape[0] is 5, but must be 4"),
        ((x, others(bias=ramp(8)[::2])), "others['bias'].stride(0) is 2, but must be 1"),
        ((ramp(4, 3).T, others()), "x must be contiguous, but its stride(1) is 3 and not 1"),
        ((x, {"mask": x}), "others lacks the key 'bias'"),
        ((x, others(more=x)), "others has the key 'more', which was not prepared"),
        ((x.astype(np.float64), others()), "x is 2-D float64, but was prepared as 2-D float32"),
        ((x, others(), 10, 2.0), "count is 10, but Dim('count') is at most 9"),
        ((x, others(), 1, 0.5), "scale is 0.5, but must be 2"),
    ]:
        with pytest.raises(tw.NoPlanError, match="strict=True") as caught:
            function(*(*arguments, 1, 2.0)[:4])
        assert str(caught.value).startswith(f"body: {message}.")


def test_without_it_a_call_outside_the_specs_runs_if_a_plan_fits(tmp_path):
    function = reloaded(tmp_path, tw.function(body).prepare(MATRIX, MATRIX, targets="cpu"))
    np.testing.assert_array_equal(function(ramp(1, 513), ramp(7, 7)), ramp(1, 513) + 3)
    assert json.loads(_native.sections((tmp_path / "saved.twb").read_bytes())[0])["requires"] == []


def test_own_memory_is_checked(strictly):
    own, plain = tw.Spec(("n",), "float32", own_memory=True), tw.Spec(("m",), "float32", "any")
    function, memory = strictly(tw.function(body), own, [plain, plain]), ramp(64)
    memory = memory[-memory.ctypes.data % 16 // 4 :]
    assert function(memory[8:12], [memory[:8], memory[7::-1]]).tolist() == (memory[8:12] + 3).tolist()
    with pytest.raises(tw.NoPlanError, match="x has own_memory, but does not start at a multiple of 16 bytes"):
        function(memory[1:4], [ramp(2), ramp(2)])
    with pytest.raises(tw.NoPlanError, match=r"x has own_memory, but overlaps others\[1\]"):
        function(memory[8:12], [ramp(9), memory[8::-1]])


def test_a_call_may_fit_any_range_that_its_function_was_prepared_for(strictly):
    function = tw.function(body).prepare(tw.Spec((7, 7), "float32"), None, int, float, targets="cpu")
    function = strictly(function, MATRIX, None)
    assert function(ramp(7, 7), None, -5, 0.0).max() == -5 and function(ramp(1, 2), None).max() == 4
    with pytest.raises(tw.NoPlanError, match="count is 4, but must be 3 in the nearest of 2 prepared ranges"):
        function(ramp(1, 2), None, 4)


def test_plans_from_earlier_calls_do_not_widen_it_and_configurations_are_apart(strictly):
    function = tw.function(lambda x: affine(x, tw.choose("scale", (1,)), 0))
    function(ramp(1, 3)), function.configured(scale=1)(ramp(1, 3))
    function = strictly(function, MATRIX)
    with pytest.raises(tw.NoPlanError, match="a multiple of 2"):
        function(ramp(1, 3))
    assert function.configured(scale=1)(ramp(1, 3)).shape == (1, 3)


def test_it_holds_for_every_python_state_and_for_targets_that_are_traced_later():
    class Mode(enum.IntEnum):
        FAST = 1

    settings = {"shift": 0}
    function = counted(lambda x, mode: affine(x, mode.value, settings["shift"]))
    function.prepare(MATRIX, Mode.FAST, targets="cuda:90", strict=True)
    for settings["shift"] in (0, 1):
        assert function(ramp(1, 2), Mode.FAST).max() == 1 + settings["shift"]
        function.traces.clear()
        with pytest.raises(tw.NoPlanError, match="at most 256"):
            function(ramp(1, 300), Mode.FAST)
        assert not function.traces


def call_from_c(handle, x):
    shape = (ctypes.c_int64 * x.ndim)(*x.shape)
    tensor = Tensor(x.ctypes.data, (1, 0), x.ndim, 2 | 32 << 8 | 1 << 16, shape)
    argument = Value(TENSOR, 0, 0, ctypes.addressof(tensor))
    check(runtime().tw_call(ctypes.c_void_p(handle), ctypes.byref(argument), ctypes.c_size_t(1), None, None, None))


def test_c_callers_are_held_to_it(tmp_path):
    @tw.function
    def double(x):
        affine(x, 2, 0, out=x)

    tw.save(tmp_path / "saved.twb", [double.prepare(MATRIX, targets="cpu", strict=True)])
    with opened(tmp_path / "saved.twb", "double") as saved:
        for handle in (saved, double.handle):
            inside, outside = ramp(1, 256), ramp(1, 514)
            call_from_c(handle, inside)
            with pytest.raises(Failure, match=r"x.shape\[1\] is 514, but Dim\('length'\) is at most 256"):
                call_from_c(handle, outside)
            assert (inside.max(), outside.max()) == (510, 513)


def test_merging_keeps_the_ranges_of_all_parts(tmp_path):
    for size in (3, 5):
        function = tw.function(body).prepare(tw.Spec((size,), "float32"), None, targets="cpu", strict=size == 3)
        tw.save(tmp_path / f"{size}.twb", [function])
    assert main(["merge", *(str(tmp_path / f"{size}.twb") for size in (3, 5, 3)), "-o", str(tmp_path / "m.twb")]) == 0
    merged = tw.load(tmp_path / "m.twb").body
    assert [len(merged(ramp(size), None)) for size in (3, 5)] == [3, 5]
    with pytest.raises(tw.NoPlanError, match="the nearest of 2 prepared ranges"):
        merged(ramp(4), None)


def test_a_bundle_that_is_not_strict_names_the_difference_too(tmp_path):
    function = reloaded(tmp_path, tw.function(body).prepare(MATRIX, {"mask": MATRIX, "n": int}, targets="cpu"))
    with pytest.raises(tw.NoPlanError, match="others lacks the key 'mask'. It has plans for"):
        function(ramp(2, 2), {"n": 1})
