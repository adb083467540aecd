"""What host code may do, and the errors for what it may not."""

import random
import re
import warnings

import numpy as np
import pytest
import triton
import triton.language as tl
from sample_kernels import add_kernel
from tracing import affine, affine_kernel, counted, marked_line, ramp, reloaded, saved_plans
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw


def workspace_of(function, *args):
    return int(re.search(r"workspace: (\d+)", function.explain(*args))[1])


def test_temporaries_share_the_workspace_once_their_lives_have_ended(device):
    @counted
    def chain(x):
        for step in range(6):
            x = affine(x, 2, step)
        return x

    for n in (1024, 100):
        assert np.array_equal(device.get(chain(device.put(ramp(n)))), ramp(n) * 64 + 57)
    assert len(chain.traces) == 1
    assert workspace_of(chain, device.put(ramp(1024))) == 2 * 4096


def test_large_temporaries_share_with_each_other_and_not_with_small_ones(device):
    @tw.function
    def layers(x):
        for widening in (3, 4):
            wide = tw.empty((widening, x.shape[0]), x.dtype)
            wide.copy_(x)
            x = affine(affine(wide[-1], 1, 1), 1, 1)
        return affine(x, 1, 1)

    x = device.put(ramp(1024))
    assert np.array_equal(device.get(layers(x)), ramp(1024) + 5)
    assert workspace_of(layers, x) == (4 + 2) * 4096


@pytest.mark.parametrize("seed", range(6))
def test_temporaries_that_are_alive_together_never_overlap(seed, device):
    def program(x, step):
        draw, values = random.Random(seed), [x]
        for shift in range(14):
            source = draw.choice(values[-5:])
            values.append(step(source[draw.choice((0, 0, 40)) :], shift))
        return [step(value, 0) for value in draw.sample(values, 4)]

    traced = tw.function(lambda x: program(x, lambda source, shift: affine(source, 2, shift)))
    for n in (700, 3000):
        expected = program(ramp(n), lambda source, shift: source * 2 + shift)
        assert all(map(np.array_equal, map(device.get, traced(device.put(ramp(n)))), expected))


def test_zeros_are_cleared_on_every_call_and_in_a_reused_slot(device):
    @tw.function
    def body(x):
        dirtied = affine(affine(x, 0, 9), 1, 0)
        return dirtied, affine(tw.zeros(x.shape), 1, 1), tw.zeros_like(x, "int32")

    for _ in range(2):
        assert [device.get(part).tolist() for part in body(device.put(ramp(5)))] == [[9] * 5, [1] * 5, [0] * 5]


def test_a_result_may_be_an_argument_or_a_view_that_keeps_its_base_alive(device):
    @tw.function
    def body(x):
        made = affine(x, 1, 100)
        return x, x[1], made[:, 1:].T, made.view(-1), made

    x = device.put(ramp(2, 3))
    same, row, corner, flat, made = body(x)
    assert same is x
    x[1, 0], made[0, 1] = -1, -2
    assert device.get(row).tolist() == [-1, 4, 5] and device.get(flat)[1] == -2
    del made, flat
    body(x)
    assert corner.tolist() == [[-2, 104], [102, 105]]


def test_host_code_sees_when_two_arguments_are_the_same_memory():
    same = tw.function(lambda x, y: "same" if x.data_ptr() == y.data_ptr() else "distinct")
    x = ramp(4)
    assert [same(x, ramp(4)), same(x, x), same(x, x[1:])] == ["distinct", "same", "distinct"]


def test_containers_go_in_and_come_out(device):
    @counted
    def body(tensors, options):
        outputs = [affine(x, options["scale"], shift) for x, shift in zip(tensors, options["shifts"], strict=True)]
        return {"outputs": outputs, "facts": (tensors[0].shape, options["name"], None, tensors[0].dtype == "float32")}

    x = device.put(ramp(3))
    for scale, name in ((2, "a"), (3, "a"), (3, "b")):
        result = body([x, x], {"scale": scale, "shifts": (0.5, 1), "name": name})
        assert [part.tolist() for part in result["outputs"]] == [list(ramp(3) * scale + shift) for shift in (0.5, 1)]
        assert result["facts"] == ((3,), name, None, True)
    assert len(body.traces) == 2


def test_keywords_and_defaults_bind_as_in_python():
    def body(x, /, a=2, *rest, b=(1, 0.5), flag=False, then=abs, **more):
        return then(-a), rest, b, flag, more

    traced, x = tw.function(body), ramp(1)
    calls = [((), {}), ((3,), {"flag": True}), ((), {"a": 4, "b": None}), ((5, 6, "7"), {"x": 1, "z": [2.0]})]
    for args, kwargs in calls * 2:
        assert traced(x, *args, **kwargs) == body(x, *args, **kwargs)
    with pytest.raises(TypeError, match="multiple values"):
        traced(x, 1, a=2)


@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=["x"])
def mark_kernel(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + index, 2 if EVEN else 1, index < n)


def test_heuristics_become_guards_and_a_callable_grid_sees_them(device):
    @counted
    def mark(x):
        mark_kernel[lambda meta: (meta["n"] // meta["BLOCK"] + (not meta["EVEN"]),)](x, x.numel(), BLOCK=8)
        return x

    for n in (8, 9, 24, 30, 0):
        assert mark(device.put(ramp(n))).tolist() == [1 if n % 8 else 2] * n
    assert len(mark.traces) == 2


def test_nested_functions_take_tensors_and_sizes_from_their_caller(device, tmp_path):
    inner = tw.function(lambda x, shift=1: affine(x, 2, shift))

    @tw.function
    def outer(x):
        return inner(inner(x), shift=x.shape[0])

    assert outer(device.put(ramp(3))).tolist() == [5, 9, 13]
    assert len(saved_plans(tmp_path, outer)) == 1
    assert reloaded(tmp_path, outer)(device.put(ramp(2))).tolist() == [4, 8]


def test_a_choice_takes_its_default_or_what_is_configured(untuned, cold_cache):
    @tw.function
    def inner(x):
        affine(x, 1, 0)
        return tw.choose("tile", [(64, 32), (16, 16)]), tw.choose("how", [min, max, lambda *n: 0])(1, 2)

    outer, x = tw.function(lambda x: (inner(x), inner.configured(how=max)(x))), ramp(1)
    assert inner(x) == ((64, 32), 1)
    assert inner.configured(tile=(16, 16), how="#2")(x) == ((16, 16), 0)
    assert outer(x) == (((64, 32), 1), ((64, 32), 2))
    assert outer.configured(tile=(16, 16), how=min)(x) == (((16, 16), 1), ((16, 16), 2))
    with pytest.raises(tw.ArgumentError, match=r"tile=7 is not an option. These are: \(64, 32\); \(16, 16\)"):
        inner.configured(tile=7)(x)
    with pytest.raises(tw.ArgumentError, match="no choice named 'tiles'"):
        inner.configured(tiles=(16, 16))(x)


@triton.jit
def double_kernel(source, to):
    at = [tl.program_id(0) * 8, 0]
    to.store(at, source.load(at) * 2)


def test_a_host_descriptor_follows_the_sizes_of_each_call(device):
    @counted
    def double(x):
        out = tw.empty_like(x)
        double_kernel[(triton.cdiv(x.shape[0], 8),)](*(TensorDescriptor.from_tensor(t, [8, 16]) for t in (x, out)))
        return out

    for shape in ((11, 12), (20, 8)):
        assert np.array_equal(device.get(double(device.put(ramp(*shape)))), ramp(*shape) * 2)
    assert len(double.traces) == 1
    with pytest.raises(AssertionError, match="16-byte"):
        double(device.put(ramp(4, 5)))


def test_host_code_knows_its_target_and_multiprocessors(device):
    facts = tw.function(lambda x: (tw.target().backend, x.device.type, x.is_cuda, tw.multiprocessors() > 0))
    assert facts(device.put(ramp(1))) == (device.name, device.name, device.name == "cuda", True)


class Unwanted(Exception):
    pass


def picky(x):
    affine(x, 0, 0, out=x)
    assert x.shape[0] != 1  # here
    tw.require(x.shape[0] != 2, "not two")
    if x.shape[0] == 3:
        raise Unwanted(f"{x.shape[0]} is unwanted")


def test_a_refusal_is_the_hosts_exception_writes_nothing_and_is_saved(tmp_path):
    traced = tw.function(picky)
    traced(ramp(4))
    refusals = [(1, AssertionError, "!= 1"), (2, tw.RefusedError, "not two"), (3, Unwanted, "3 is unwanted")]
    for n, kind, message in refusals * 2:
        x = np.ones(n, np.float32)
        with pytest.raises(kind, match=message):
            traced(x)
        assert x.all()
    loaded = reloaded(tmp_path, traced)
    for n, _, message in refusals:
        with pytest.raises(tw.RefusedError, match=message):
            loaded(ramp(n))


def uses_numpy(x):
    return np.sum(x)  # here


def has_no_rule(x):
    return x.cholesky()  # here


def uses_an_array_that_it_made(x):
    add_kernel[(1,)](x, np.ones(4, np.float32), x, 4, 1024)  # here


def warms_up(x):
    add_kernel.warmup(x, x, x, 4, 1024, grid=(1,))  # here


def inspects_a_launch(x):
    launched = add_kernel[(1,)](x, x, x, 4, 1024)
    return launched.n_regs  # here


def has_a_float_grid(x):
    add_kernel[(x.numel() / 2,)](x, x, x, 4, 1024)  # here


def forgets_an_argument(x):
    add_kernel[(1,)](x, x, x, 4)  # here


def wants_an_address(x):
    return int(tw.empty(4).data_ptr())  # here


@pytest.mark.parametrize(
    ("body", "remedy"),
    [
        (uses_numpy, "Use tilewright.ops.sum"),
        (has_no_rule, "tilewright.ops, tw.elementwise or a kernel"),
        (uses_an_array_that_it_made, "Pass it as an argument"),
        (warms_up, "Launch it"),
        (inspects_a_launch, "see explain"),
        (has_a_float_grid, "one to three ints"),
        (forgets_an_argument, "BLOCK"),
        (wants_an_address, "pass the tensor itself"),
    ],
)
def test_what_a_plan_cannot_hold_is_an_error_at_its_line(body, remedy):
    with pytest.raises(tw.TraceError, match=f"^{marked_line(body)}: .*{remedy}"):
        tw.function(body)(ramp(4))


@pytest.mark.parametrize("result", [object(), {1: 2}, {3}])
def test_a_result_that_a_plan_cannot_hold_is_an_error(result):
    def body(x):  # here
        return result

    with pytest.raises(tw.TraceError, match=f"^{marked_line(body)}: .*returns a"):
        tw.function(body)(ramp(1))


def test_a_returned_launch_is_none():
    assert tw.function(lambda x: affine_kernel[(1,)](x, x, 1, 1.0, 1.0, 64))(ramp(1)) is None


def test_misplaced_decorators_and_calls_say_what_to_do():
    with pytest.raises(tw.ArgumentError, match="on the host code that launches"):
        tw.function(affine_kernel)
    with pytest.raises(tw.TraceError, match="Put @tw.function on"):
        tw.empty(3)
    with pytest.raises(tw.ArgumentError, match="no argument is a tensor"):
        tw.function(lambda n: n)(3)


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize("body", [lambda x: random.random(), lambda x: np.random.rand(), lambda x: GENERATOR.random()])
def test_a_random_draw_is_warned_of(body):
    with pytest.warns(tw.TilewrightWarning, match=r"test_host_code.py:\d+: <lambda> draws a random number once"):
        tw.function(body)(ramp(1))


def counts_rows(x):
    return int(x.shape[0])  # here


@pytest.mark.parametrize(
    ("body", "arguments", "cause"),
    [
        (counts_rows, lambda n: [ramp(n)], rf"{marked_line(counts_rows)} needs the exact value of x.shape\[0\]"),
        (lambda x, name: 0, lambda n: [ramp(1), f"layer {n}"], "its argument name"),
    ],
)
def test_a_function_that_keeps_making_plans_is_warned_of_once(body, arguments, cause):
    traced = tw.function(body)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in range(60):
            traced(*arguments(n))
    assert len(caught) == 1 and re.search(cause, str(caught[0].message)) and caught[0].filename == __file__


def test_plans_for_powers_of_two_draw_no_warning():
    traced = tw.function(lambda x, n: int(triton.next_power_of_2(n)))
    assert [traced(ramp(1), 3 << bits) for bits in range(40)] == [4 << bits for bits in range(40)]
