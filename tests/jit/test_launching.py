"""Faults of launching that show in the values, on every device present."""

import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import sample_kernels as kernels
import triton
import triton.language as tl
from numpy.testing import assert_allclose, assert_array_equal
from signatures import SCALARS, scalars_kernel

import tilewright as tw

add, add_into = tw.function(kernels.add), tw.function(kernels.add_into)


def random(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@tw.function
def scalars(out, *numbers):
    scalars_kernel[(1,)](out, *numbers)


def _seen(device, **changes):
    out = device.put(np.zeros(len(SCALARS)))
    scalars(out, *(changes.get(name, value) for name, (value, _) in SCALARS.items()))
    return dict(zip(SCALARS, device.get(out).tolist(), strict=True))


def test_the_kernel_sees_every_scalar_type(device):
    assert _seen(device) == {name: float(np.array(value, dtype)) for name, (value, dtype) in SCALARS.items()}


@pytest.mark.parametrize("name", ["fp16", "bf16", "fp32"])
def test_float_scalars_round_to_the_nearest_value_of_their_type(device, name):
    ties = [1 + 2.0**-11, 1 + 3 * 2.0**-11, 1 + 2.0**-8, 1 + 3 * 2.0**-8, 2.0**-25, 3 * 2.0**-25]
    edges = [0.0, -0.0, 65504.0, 65519.0, 65520.0, 3.4e38, 1e300, -np.inf, np.nan]
    spread = random(100) * np.float32(2) ** np.arange(-50, 50, dtype="float32")
    values = [*ties, *edges, *spread.tolist()]
    with np.errstate(over="ignore"):
        expected = np.array(values).astype(SCALARS[name][1]).astype("float64")
    found = np.array([_seen(device, **{name: value})[name] for value in values])
    assert_array_equal(found, expected)
    assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


@pytest.mark.parametrize(("name", "value"), [("i8", 129), ("u8", -1), ("i16", 2**15 + 1), ("u32", 2**32 + 1)])
def test_an_integer_that_its_declared_type_cannot_hold_is_refused(device, name, value):
    with pytest.raises(tw.LimitError, match=f"{name} of scalars_kernel holds .* but would be {value}"):
        _seen(device, **{name: value})


@triton.jit
def count_kernel(out, n):
    index = tl.arange(0, 1024)
    tl.store(out + index, index * 0 + n, index < n)


def test_no_specialisation_leaks_into_the_next_call(device):
    @tw.function
    def count(out, n):
        count_kernel[(1,)](out, n)

    for n in (1, 17, 32, 33, 2**40 + 1, -1, 1):
        out = device.put(np.zeros(1024, "int64"))
        count(out, n)
        assert_array_equal(device.get(out), np.where(np.arange(1024) < n, n, 0))


def test_a_misaligned_view_is_right_after_an_aligned_call(device):
    x = random(4097, dtype="float16")
    there = device.put(x)
    for part in (slice(0, 4096), slice(1, 4097)):
        assert_array_equal(device.get(add(there[part], there[:4096])), x[part] + x[:4096])


def test_a_row_stride_of_4100_is_right_after_an_aligned_call(device):
    softmax = tw.function(kernels.softmax)
    for stride in (4096, 4100):
        x = random(3, stride, dtype="float16")
        weights = np.exp(x[:, :1024].astype("float64"))
        found = device.get(softmax(device.put(x)[:, :1024]))
        assert_allclose(found, weights / weights.sum(1, keepdims=True), rtol=2e-3, atol=1e-7)


def test_a_bfloat16_add_of_45327_elements_is_exact_and_stops_at_the_end(device):
    x, y = random(2, 45327, dtype=ml_dtypes.bfloat16)
    out = device.put(np.full(46000, 7, ml_dtypes.bfloat16))
    add_into(device.put(x), device.put(y), out[:45327])
    expected = (x.astype("float32") + y.astype("float32")).astype(ml_dtypes.bfloat16)
    assert_array_equal(device.get(out).astype("float32"), np.append(expected.astype("float32"), [7] * 673))


def test_one_tensor_may_be_every_argument(device):
    x = random(3000)
    one, other = device.put(x), device.put(x)
    assert_array_equal(device.get(add_into(one, one, other)), x + x)
    assert add_into(one, one, one) is one
    assert_array_equal(device.get(one), x + x)


def test_a_result_that_is_a_view_of_an_argument_shares_its_memory(device):
    @tw.function
    def double_tail(x):
        return add_into(x[1000:], x[1000:], x[1000:])

    x = random(3000)
    there = device.put(x)
    tail = double_tail(there)
    tail[0] = 5
    assert_array_equal(device.get(there), [*x[:1000], 5, *2 * x[1001:]])
    del there
    assert_array_equal(device.get(tail)[1:], 2 * x[1001:])


@pytest.mark.parametrize("shape", [(0,), (3, 0)])
def test_an_empty_tensor_gives_an_empty_result(device, shape):
    empty = device.put(np.zeros(shape, "float32"))
    assert tuple(add(empty, empty).shape) == shape


def test_a_bad_grid_in_the_second_launch_stops_the_first(device):
    @tw.function
    def two_grids(x, columns, rows):
        add_into(x, x, x)
        kernels.add_kernel[(columns, rows)](x, x, x, x.numel(), 1024)

    x = device.put(np.ones(3000, "float32"))
    for grid in ((-1, 1), (2**31, 1), (1, 65536), (2**32 + 1, 1)):
        with pytest.raises(tw.LimitError, match=rf"the grid of add_kernel is \({grid[0]}, {grid[1]}, 1\)"):
            two_grids(x, *grid)
    two_grids(x, 0, 1)
    assert_array_equal(device.get(x), np.full(3000, 2))


def test_float16_passed_to_a_bundle_for_float32_names_both(device, tmp_path):
    x = device.put(random(3000))
    function = tw.function(kernels.add)
    function(x, x)
    tw.save(tmp_path / "add.twb", [function])
    halves = device.put(random(3000, dtype="float16"))
    with pytest.raises(tw.NoPlanError, match=r"(?s)x: float16\[3000\].*x: 1-D float32"):
        tw.load(tmp_path / "add.twb").add(halves, halves)


def test_sixteen_threads_make_the_first_call_with_one_trace(device):
    traces, start = [], threading.Barrier(16)

    @tw.function
    def double(x):
        traces.append(1)
        return kernels.add(x, x)

    def work(index):
        x = device.put(np.full(3000, index, "float32"))
        start.wait()
        return device.get(double(x))

    with ThreadPoolExecutor(16) as pool:
        assert_array_equal(list(pool.map(work, range(16))), np.arange(0, 32, 2)[:, None].repeat(3000, 1))
    assert len(traces) == 1


@triton.jit
def spread_kernel(out, numbers):
    for index in tl.static_range(len(numbers)):
        tl.store(out + index, numbers[index])


def test_each_of_many_operands_takes_part_in_choosing_the_binary(device):
    @tw.function
    def spread(out, numbers):
        spread_kernel[(1,)](out, numbers)

    out = device.put(np.zeros(34, np.int64))
    for place, value in ((0, 1), (14, 2), (15, 2), (31, 2**40), (33, 2), (0, 1)):
        numbers = tuple(value if index == place else 1 for index in range(34))
        spread(out, numbers)
        assert tuple(device.get(out)) == numbers


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("kind", ["meta", "sparse", "fake", "negated", "gradients"])
def test_a_pytorch_tensor_whose_memory_is_not_its_value_is_refused(device, torch, kind):
    plain = torch.ones(3000, device=device.name)
    unusual = {
        "meta": lambda: plain.to("meta"),
        "sparse": plain.to_sparse,
        "fake": lambda: torch._subclasses.FakeTensorMode().from_tensor(plain),
        "negated": lambda: torch.complex(plain, plain).conj().imag,
        "gradients": lambda: plain.clone().requires_grad_(),
    }[kind]()
    add(plain, plain)
    cause = {"sparse": "not a dense tensor", "fake": "FakeTensor"}.get(kind, kind)
    with pytest.raises(tw.ArgumentError, match=f"add: y .*{cause}"):
        add(plain, unusual)


@pytest.mark.parametrize("found", [True, False])
def test_pytorch_tensors_read_alike_with_and_without_the_shortcut(device, torch, monkeypatch, found):
    from tilewright.arrays import torch_shortcut

    monkeypatch.setenv("TILEWRIGHT_TORCH_SHORTCUT", "on" if found else "off")
    assert bool(torch_shortcut.find()) == found, torch_shortcut.obstacle()
    kind = type("NewToTheExtension", (torch.Tensor,), {})
    x = torch.arange(6000.0, device=device.name)[1::2].as_subclass(kind)
    assert add(x, x).tolist() == list(range(2, 12000, 4))
    weight = x.detach().requires_grad_()
    for unusual, cause in ((torch.complex(x, x).conj().imag, "negated"), (weight[:], "gradients")):
        with pytest.raises(tw.ArgumentError, match=cause):
            add(x, unusual.as_subclass(kind))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert add(weight, x + 1).tolist() == list(range(3, 12000, 4))


def test_a_parameter_is_accepted_where_gradients_are_off(device, torch):
    weight = torch.nn.Parameter(torch.ones(3000, device=device.name))
    with torch.no_grad():
        total = add(weight, weight)
    assert type(total) is torch.Tensor
    assert total.tolist() == [2] * 3000


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
def test_a_read_only_numpy_array_is_read_and_never_written(dtype):
    frozen, other = np.ones(3000, dtype), np.ones(3000, dtype)
    frozen.flags.writeable = False
    assert add_into(frozen, frozen, other).tolist() == [2] * 3000
    with pytest.raises(tw.ArgumentError, match="out is read-only"):
        add_into(other, other, frozen)
    assert frozen.tolist() == [1] * 3000


def test_numpy_arrays_with_negative_or_zero_strides_give_right_values():
    x = random(30, 50)
    for view in (x[::-1], x[:, ::-2], np.broadcast_to(x[0], x.shape)):
        assert_array_equal(add(view, view), view + view)


def test_numpy_arrays_that_a_kernel_cannot_address_are_refused():
    x = np.ones(8, "float32")
    for unusual, cause in (
        (x.astype(">f4"), "dtype >f4"),
        (np.zeros(8, "i1,f4")["f1"], "stride"),
        (np.frombuffer(bytearray(33), "float32", offset=1), "not aligned"),
        (np.ma.array(x, mask=x > 0), "MaskedArray"),
    ):
        with pytest.raises(tw.ArgumentError, match=f"add: y .*{cause}"):
            add(x, unusual)
