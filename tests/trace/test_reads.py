"""Host code that reads a tensor's values, from Python and from a bundle."""

import builtins
import random

import numpy as np
import pytest
import torch
import triton
from tracing import affine, affine_kernel, counted, plan_count, ramp, reloaded

import tilewright as tw
from tilewright import ops

pytestmark = pytest.mark.usefixtures("untuned")


def vector(dtype, most=64):
    return tw.Spec((tw.Dim("n", max=most),), dtype)


def head(x, counts):
    """Has a buffer that outlasts two reads, a size that is read, and a branch on a value."""
    doubled = affine(x, 2, 0)
    count = counts[-1].item()
    tw.require(0 <= count <= x.shape[0], "too many")
    out = affine(doubled[:count], 1, count)
    return (out, doubled, count) if counts[0] else (doubled[: counts[1]], out, -1)


def expected_head(x, counts):
    out = x[: counts[-1]] * 2 + counts[-1]
    return (out, x * 2, counts[-1]) if counts[0] else ((x * 2)[: counts[1]], out, -1)


def test_values_are_symbolic_in_the_jit_and_in_a_prepared_bundle(device, tmp_path):
    jit, draw = tw.function(head), random.Random(0)
    target = "cpu" if device.name == "cpu" else "cuda:{}{}".format(*torch.cuda.get_device_capability())
    prepared = tw.function(head).prepare(vector("float32"), tw.Spec((3,), "int32"), targets=target)
    for function in jit, reloaded(tmp_path, prepared):
        for _ in range(40):
            x = ramp(draw.randint(1, 64))
            counts = [draw.randint(0, 1), draw.randint(0, len(x)), draw.randint(0, len(x))]
            *tensors, count = function(device.put(x), device.put(np.array(counts, np.int32)))
            *wanted, wanted_count = expected_head(x, counts)
            assert ([t.tolist() for t in tensors], count) == ([t.tolist() for t in wanted], wanted_count)
    assert plan_count(jit) <= 10


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64])
def test_tolist_gives_pytorch_s_values_and_types(dtype, device):
    x = (torch.arange(6, device=device.name).view(2, 3) * 0.75).to(dtype).T
    found = tw.function(lambda x: (x.tolist(), x[1, 1].cpu().item(), x[:0].tolist()))(x)
    assert repr(found) == repr((x.tolist(), x[1, 1].item(), []))


def test_writes_before_a_read_happen_once_and_are_counted_even_if_the_call_is_then_refused(device):
    @tw.function
    def count_up(counter):
        counter += 1
        tw.require(counter.item() < 3, "full")
        counter += 10 * (counter.item() == 2)

    counter = torch.zeros(1, device=device.name)
    for wanted in 1, 12:
        count_up(counter)
        assert counter.item() == wanted
    version = counter._version
    with pytest.raises(tw.RefusedError, match="full"):
        count_up(counter)
    assert counter.item() == 13 and counter._version > version


def test_call_steps_and_nested_reads_go_together(tmp_path):
    scale = tw.function(lambda x: affine(x, int(triton.next_power_of_2(x.shape[0])), 0))
    first = tw.function(lambda x: x[0].item())

    def body(x):
        y = scale(scale(x))
        return scale(scale(ops.add(y, first(y))))

    prepared = tw.function(body).prepare(vector("float32", 4), targets="cpu")
    for function in tw.function(body), reloaded(tmp_path, prepared):
        for n, factor in (1, 1), (3, 16), (2, 4), (4, 16):
            x = ramp(n) + 1
            assert function(x).tolist() == ((x + x[0]) * factor**2).tolist()


def test_prepare_needs_a_bound_to_pin_a_value(tmp_path):
    def repeat(x, times, most=None):
        count = times.item()
        tw.require(most is None or 0 <= count <= most, "out of range")
        return [affine(x, at, 0) for at in range(count)]

    specs = vector("float32"), tw.Spec((), "int64")
    with pytest.raises(tw.TraceError, match="Bound what is read with tw.require"):
        tw.function(repeat).prepare(*specs, targets="cpu")
    loaded = reloaded(tmp_path, tw.function(repeat).prepare(*specs, 3, targets="cpu"))
    assert [y.tolist() for y in loaded(ramp(2), np.array(2), 3)] == [[0, 0], [0, 1]]


@pytest.mark.parametrize("writes_first", [False, True])
def test_what_follows_a_read_is_tuned_unless_an_argument_has_changed(writes_first, cold_cache, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TUNE", "on")
    tried = set()

    @tw.function
    def inner(x):
        tried.add(tw.choose("way", [0, 1]))
        return affine(x, 2, 0)

    @tw.function
    def outer(x):
        x += 1 if writes_first else 0
        return inner(x[: x[-1].to(tw.int64).item()])

    body = outer if writes_first else tw.function(lambda x: inner(x[: x[-1].to(tw.int64).item()]))
    x = np.array([5, 6, 7, 2 - writes_first], np.float32)
    assert body(x).tolist() == [2 * (5 + writes_first), 2 * (6 + writes_first)]
    assert tried == ({0} if writes_first else {0, 1})


def test_explain_tells_of_the_read_and_a_wrong_one_is_refused():
    function = tw.function(lambda x: x.item())
    assert "waits for the device" in function.explain(ramp(1))
    with pytest.raises(tw.RefusedError, match=r"one element .* shape \(2,\)"):
        function(ramp(2))


def test_len_makes_no_plan_for_each_length():
    original = len
    scale = counted(lambda x: affine(x, len(x), len(x.shape)))
    for n in range(2, 22):
        assert scale(ramp(n)).tolist() == (ramp(n) * n + 1).tolist()
    assert len(scale.traces) <= 2 and builtins.len is original


def test_the_message_of_a_failed_assert_can_show_a_tensor_s_value():
    @tw.function
    def checked(labels):
        if torch.max(labels) >= 5:
            raise ValueError(f"label {labels.max()} is too large")

    with pytest.raises(ValueError, match="label 7 is too large"):
        checked(torch.tensor([1, 7]))


def test_a_tensor_in_a_grid_is_read():
    @tw.function
    def add_one_to_blocks(x, blocks):
        affine_kernel[(blocks[0],)](x, x, x.numel(), 1.0, 1.0, 64)

    for blocks in 1, 3, 0:
        x = np.zeros(200, np.float32)
        add_one_to_blocks(x, np.array([blocks]))
        assert x.sum() == 64 * blocks
