"""Nested functions keep trees of their own, and give what they would if they were inlined."""

import collections
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from tracing import affine, counted, plan_count, ramp, reloaded

import tilewright as tw
from tilewright import _native, ops


def manifest_of(folder, *functions):
    tw.save(folder / "saved.twb", functions)
    return json.loads(_native.sections((folder / "saved.twb").read_bytes())[0])


def plans_in(manifest):
    trees = [*manifest.get("callees", ()), *(tree for entry in manifest["functions"] for tree in entry["trees"])]
    return sum("plan" in path for tree in trees for path in tree["paths"])


def by_octave(x):
    """Multiplies by the next power of two of the length, with a plan for each."""
    return affine(x, int(triton.next_power_of_2(x.shape[0])), 0)


def expected_by_octave(x):
    return x * triton.next_power_of_2(len(x))


octave = tw.function(by_octave)
double = tw.function(lambda x: affine(x, 2, 0))


def vector(name, most=64):
    return tw.Spec((tw.Dim(name, max=most),), "float32")


def both_ways(folder, body, *specs):
    """Returns the function for the JIT, and the same from a bundle that was prepared."""
    return tw.function(body), reloaded(folder, tw.function(body).prepare(*specs, targets="cpu"))


def test_plans_of_independent_calls_add_in_prepare(tmp_path):
    @tw.function
    def each(vectors):
        return [octave(x) for x in vectors]

    each.prepare([vector(f"n{i}") for i in range(10)], targets="cpu")
    manifest = manifest_of(tmp_path, each)
    assert "calls" in manifest["requires"]
    assert plans_in(manifest) <= 2 * 7 + 1  # the first parameter of each call has the same name
    inputs = [ramp(n) for n in (1, 2, 3, 5, 9, 17, 33, 64, 7, 20)]
    for found, x in zip(tw.load(tmp_path / "saved.twb").each(inputs), inputs, strict=True):
        np.testing.assert_array_equal(found, expected_by_octave(x))


def test_plans_of_independent_calls_add_in_the_jit():
    each = counted(lambda a, b, c: (octave(a), octave(b), octave(c)))
    draw = random.Random(0)
    for _ in range(300):
        inputs = [ramp(draw.choice((1, 2, 4, 8, 16))) for _ in range(3)]
        for found, x in zip(each(*inputs), inputs, strict=True):
            np.testing.assert_array_equal(found, expected_by_octave(x))
    assert len(each.traces) <= 10 and plan_count(each) <= 10


def by_length_and_address(x):
    if x.shape[0] == 3:
        return affine(x, 7, 0)
    return affine(x, 2 if 12 // (x.shape[0] - 3) > 4 else 5, 1 if x.data_ptr() % 8 == 0 else 0)


def test_calls_that_differ_a_little_from_an_earlier_one_take_their_own_paths(tmp_path):
    inner, draw = tw.function(by_length_and_address), random.Random(0)
    specs = [vector(f"n{i}", 8) for i in range(8)]
    for each in both_ways(tmp_path, lambda vectors: [inner(x) for x in vectors], specs):
        for _ in range(40):
            inputs = [ramp(10)[draw.randrange(2) :][: draw.choice((3, 4, 4, 5, 8))] for _ in specs]
            for found, x in zip(each(inputs), inputs, strict=True):
                wanted = x * 7 if len(x) == 3 else x * (2 if len(x) < 6 else 5) + (x.ctypes.data % 8 == 0)
                np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("modulus", [8, 16, 24, 64])
def test_equal_calls_follow_what_guards_and_plans_read_of_their_addresses(modulus, tmp_path):
    in_a_guard = tw.function(lambda x: affine(x, 2 if (x.data_ptr() + 4 * x.shape[0]) % modulus else 3, 0))
    in_a_plan = tw.function(lambda x: x.data_ptr() % modulus)
    memory = ramp(256)
    inputs = [memory[start : start + 2] for start in (0, 64, 4, 2, 6, 14, 30, 1, 68, 62)]
    expected = [x * (2 if (x.ctypes.data + 8) % modulus else 3) for x in inputs]

    def body(vectors):
        return [in_a_guard(x) for x in vectors], [in_a_plan(x) for x in vectors]

    for function in both_ways(tmp_path, body, [tw.Spec((2,), "float32")] * len(inputs)):
        for _ in range(2):
            scaled, remainders = function(inputs)
            np.testing.assert_array_equal(scaled, expected)
            assert remainders == [x.ctypes.data % modulus for x in inputs]


def test_repeated_calls_follow_their_sizes_addresses_and_values_in_any_thread(tmp_path):
    """More calls take turns than the runtime remembers."""

    def body(x, y):
        return octave(double(x)), octave(y)[1:]

    def repeat(function, seed):
        draw, memory = random.Random(seed), np.zeros(70, np.float32)
        for _ in range(100):
            start, length = draw.randrange(3), draw.choice((2, 3, 9, 64))
            for _ in range(draw.randint(1, 4)):
                memory[:] = np.arange(70) + draw.randrange(9)
                x, y = memory[start : start + length], memory[:5]
                first, second = function(x, y)
                assert (first == expected_by_octave(2 * x)).all() and (second == 8 * y[1:]).all()

    for function in both_ways(tmp_path, body, vector("n"), vector("m")):
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(repeat, [function] * 3, range(3)))


def test_a_lone_call_needs_nothing_new_of_the_runtime(tmp_path):
    prepared = tw.function(lambda x: double(octave(x))).prepare(vector("n"), targets="cpu")
    assert "calls" not in manifest_of(tmp_path, prepared)["requires"]


def test_equal_calls_are_traced_once():
    layer = counted(lambda x, weights: affine(x, 1, weights.shape[0]))

    @tw.function
    def model(x, weights):
        for index in range(12):
            x = layer(x, weights[index + 1])
        return x

    np.testing.assert_array_equal(model(ramp(8), ramp(13, 4)), ramp(8) + 48)
    assert len(layer.traces) <= 3  # inlined, on the first call's result, and on a call step's
    layer.traces.clear()
    model.prepare(vector("n"), tw.Spec((13, 4), "float32"), targets="cpu")
    assert len(layer.traces) <= 8 + 2  # it starts by inlining


def test_functions_of_a_bundle_share_their_callees(tmp_path):
    def first(a, b):
        return octave(a), octave(b)

    def second(a, b):
        return octave(b), octave(a)

    functions = [tw.function(body).prepare(vector("m"), vector("n"), targets="cpu") for body in (first, second)]
    assert len(manifest_of(tmp_path, *functions)["callees"]) == 1


Pair = collections.namedtuple("Pair", "head count")


@tw.function
def assorted(x, scale):
    y = octave(affine(x, scale, 1))
    return {"same": x, "view": x[1:], "new": y, "part": Pair(y[:1], x.shape[0] + 1), "flag": True, "dtype": x.dtype}


def test_results_keep_their_structure_and_aliasing(tmp_path):
    def outer(a, b, scale):
        octave(a)
        made = assorted(b, scale)
        assert made["same"] is b and made["flag"] is True and made["dtype"] is torch.float32
        affine(made["part"].head, 0, made["part"].count, out=made["part"].head)
        return made["new"], double(made["view"])

    for function in both_ways(tmp_path, outer, vector("m"), vector("n"), float):
        for n in (1, 2, 37):
            new, doubled = function(ramp(3), ramp(n), 0.5)
            wanted = expected_by_octave(ramp(n) * 0.5 + 1)
            wanted[0] = n + 1
            np.testing.assert_array_equal(new, wanted)
            np.testing.assert_array_equal(doubled, ramp(n)[1:] * 2)


def test_launches_and_calls_run_in_the_order_written(tmp_path):
    step = tw.function(lambda x, shift: affine(octave(x), 1, shift, out=x))

    def outer(x, other):
        for shift in range(3):
            affine(x, 1, 1, out=x)
            step(x, shift)
            step(other, shift)
        affine(x, -1, 0, out=x)

    for function in both_ways(tmp_path, outer, vector("m"), vector("n")):
        x, other, wanted = ramp(3), ramp(5), ramp(3)
        function(x, other)
        for shift in range(3):
            wanted = (wanted + 1) * 4 + shift
        np.testing.assert_array_equal(x, -wanted)
        x.flags.writeable, other.flags.writeable = True, False
        with pytest.raises(tw.ArgumentError, match="other is read-only"):
            function(x, other)


def test_a_caller_branches_on_sizes_that_depend_on_the_callee_s_path(tmp_path):
    @tw.function
    def padded(x):
        return tw.zeros(8 if x.shape[0] <= 8 else 4 * x.shape[0])

    def outer(a, b):
        octave(a)
        return octave(affine(padded(b), 0, 1))

    for function in both_ways(tmp_path, outer, vector("m"), vector("n")):
        for n, size in (3, 8), (9, 36), (64, 256):
            np.testing.assert_array_equal(function(ramp(2), ramp(n)), expected_by_octave(np.ones(size)))


@tw.function
def short_only(x):
    tw.require(x.shape[0] <= 8, "too long")
    return octave(x)


def test_a_callee_s_refusal_reaches_the_caller_before_any_launch(tmp_path):
    def outer(a, b):
        affine(octave(a), 1, 1, out=a)
        return short_only(b)

    for function in both_ways(tmp_path, outer, vector("m"), vector("n")):
        a = ramp(4)
        with pytest.raises(tw.RefusedError, match="too long"):
            function(a, ramp(9))
        np.testing.assert_array_equal(a, ramp(4))
        np.testing.assert_array_equal(function(a, ramp(8)), ramp(8) * 8)


def test_a_caller_may_catch_a_callee_s_refusal(tmp_path):
    def outer(a, b):
        octave(a)
        try:
            return short_only(b)
        except tw.RefusedError:
            return double(b)

    for function in both_ways(tmp_path, outer, vector("m", 4), vector("n", 16)):
        for n, factor in (8, 8), (9, 2), (3, 4):
            np.testing.assert_array_equal(function(ramp(2), ramp(n)), ramp(n) * factor)


class Settings:
    scale = 1
    kept = None
    position = 0


@tw.function
def scaled(x):
    return affine(x, Settings.scale, 0)


@tw.function
def keeping(x):
    Settings.kept = affine(x, 1, 3)


@tw.function
def advancing(x):
    Settings.position += 1
    return affine(octave(x), 0, Settings.position)


@tw.function
def appending(results, x):
    results.append(affine(x, 1, 3))


def changes_a_global(x):
    for Settings.scale in (2, 3, 5):
        x = scaled(x)
    Settings.scale = 1
    return x


def reads_what_a_callee_kept(x):
    keeping(x)
    kept, Settings.kept = Settings.kept, None
    return kept


def counts_calls(x):
    results = [advancing(x) for _ in range(3)]
    Settings.position = 0
    return results[-1]


def passes_a_list(x):
    appending(results := [], x)
    return results[0]


def closes_over_a_size(x):
    n = x.shape[0]
    return tw.function(lambda y: affine(y, n, 0))(x)


def views_beyond_the_argument(x):
    return tw.function(lambda y: y)(double(widened(x[:1], x.shape[0])))


widened = tw.function(lambda head, n: head.as_strided((n,), (1,)))


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        (changes_a_global, ramp(5) * 30),
        (reads_what_a_callee_kept, ramp(5) + 3),
        (counts_calls, np.full(5, 3)),
        (passes_a_list, ramp(5) + 3),
        (closes_over_a_size, ramp(5) * 5),
        (views_beyond_the_argument, ramp(5) * 2),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_cannot_cross_a_call_is_still_right(body, wanted, tmp_path):
    def outer(a, b, x):
        octave(a), octave(b)
        return body(x)

    for function in both_ways(tmp_path, outer, vector("l", 2), vector("m", 2), vector("n", 8)):
        np.testing.assert_array_equal(function(ramp(1), ramp(2), ramp(5)), wanted)


def test_a_callee_sees_whether_an_argument_requires_gradients():
    inner = tw.function(lambda x: affine(x, 1 + x.requires_grad, 0))
    outer = tw.function(lambda a, x: (octave(a), inner(x))[1])
    with torch.no_grad():
        for needs in (False, True, False):
            assert outer(torch.ones(2), torch.ones(2, requires_grad=needs)).tolist() == [1 + needs] * 2


def test_a_configuration_reaches_callees():
    inner = tw.function(lambda x: affine(x, tw.choose("scale", (1, 7)), 0))
    outer = tw.function(lambda x: inner(inner(octave(x))))
    np.testing.assert_array_equal(outer.configured(scale=7)(ramp(1) + 1), [49])
    with pytest.raises(tw.ArgumentError, match="no choice named 'other'"):
        outer.configured(other=7)(ramp(1))


@triton.jit
def note_address(table, x):
    tl.store(table, x.to(tl.int64))


@triton.jit
def add_one_through(table, out):
    pointer = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(pointer, tl.load(pointer) + 1)
    tl.store(out, tl.load(pointer))


@tw.function
def following(table, wanted):
    out = tw.empty(1)
    add_one_through[(1,)](table, out) if wanted > 0 else out.zero_()
    return out


def test_a_temporary_stays_in_place_for_a_callee_that_follows_addresses():
    @tw.function
    def outer(x, wanted):
        table, kept = tw.empty(1, "int64"), double(x)
        note_address[(1,)](table, kept)
        return double(double(double(x))), following(table, wanted)

    for wanted in (0, 1, 0, 1):
        assert outer(ramp(1) + 1, wanted)[1] == [3 * wanted]


def test_explain_shows_the_nesting():
    outer = tw.function(lambda x: assorted(assorted(double(x), 2.0)["new"], 2.0)["new"])
    lines = outer.explain(ramp(4)).splitlines()
    calls = [line for line in lines if line.lstrip().startswith("call ")]
    assert [line.split("  (")[0] for line in calls[:2]] == ["  call assorted", "      call by_octave"]
    assert lines[-1].startswith("workspace: ")


def test_operators_and_copies_agree_with_pytorch_for_random_sizes(tmp_path):
    def block(x, weight, bias):
        hidden = ops.linear(ops.softmax(x), weight, bias)
        ops.add(hidden, bias, out=hidden)
        return ops.relu(hidden).t().contiguous()[1:]

    specs = tw.Spec((tw.Dim("rows", max=9), 8), "float32"), tw.Spec((5, 8), "float32"), tw.Spec((5,), "float32")
    generator = torch.Generator().manual_seed(0)
    for function in both_ways(tmp_path, block, *specs):
        for rows in (1, 9, 4):
            x, weight, bias = (torch.randn(shape, generator=generator) for shape in ((rows, 8), (5, 8), (5,)))
            wanted = (x.softmax(-1) @ weight.T + 2 * bias).relu().T[1:]
            torch.testing.assert_close(function(x, weight, bias), wanted)
