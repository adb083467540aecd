"""Forms that NineToothed accepts and its users rely on, with the nearest wrong call that is still refused."""

import numpy as np
import pytest
import torch
from arrangements import X, copy, run, tiled, zeros

import tilewright as tw
import tilewright.language as ntl
from tilewright import Tensor

pytestmark = pytest.mark.usefixtures("untuned")


@pytest.mark.parametrize("declared", [int, 256, tw.int8, torch.float64])
def test_a_tensor_keeps_its_own_dtype_whatever_is_declared(device, declared):
    kernel = tw.make(tiled, copy, (Tensor(1, dtype=declared), Tensor(1, dtype=declared)))
    np.testing.assert_array_equal(run(device, kernel, X / 4, zeros(19)), X / 4)


def test_shape_options_can_come_from_a_generator():
    def application(x, out):
        out = x

    tensors = [Tensor(2, shape_options=({"constexpr": dim == 1} for dim in range(2))) for _ in range(2)]
    source = tw.make(tiled, application, tensors).source
    assert "x_size_1: tl.constexpr" in source and "x_size_0: tl.constexpr" not in source
    with pytest.raises(tw.ArgumentError, match="1 entries for 2 dimensions"):
        Tensor(2, shape_options=iter([None]))


def test_a_tile_of_indices_gathers_and_scatters_within_a_tile(device):
    def application(x, out):
        lanes = ntl.arange(0, x.shape[0])
        picked = x[x.shape[0] - 1 - lanes]
        out[lanes] = picked + ntl.sum(ntl.full(picked.shape, 1, ntl.float32), 0)

    kernel = tw.make(lambda *tensors: tiled(*tensors, size=6), application, (Tensor(1), Tensor(1)))
    np.testing.assert_array_equal(run(device, kernel, X[:12], zeros(12)), X[:12].reshape(2, 6)[:, ::-1].ravel() + 8)


def test_indices_that_are_padding_or_outside_the_tile_write_nothing(device):
    def application(places, x, out):
        out[places] = x

    kernel = tw.make(lambda *tensors: tiled(*tensors, size=4), application, [Tensor(1) for _ in range(3)])
    found = run(device, kernel, np.int32([3, 4, -1, 1, 1, 2]), X[:6], np.full(6, -1, "f"))
    assert found.tolist() == [-1, 4, -1, 1, -1, 5]


def test_a_tile_of_indices_picks_from_a_middle_level_for_each_element(device):
    def arrangement(x, rows, out):
        x = x.tile((1, 8)).tile((-1, 1)).squeeze(0)
        x.dtype = x.dtype.squeeze(1)
        x.dtype.dtype = x.dtype.dtype.squeeze(0)
        return x, rows.tile((8,)), out.tile((8,))

    def application(x, rows, out):
        out = x[rows]

    x, rows = np.arange(57, dtype="f").reshape(3, 19), np.arange(19) * 7 % 3
    found = run(device, tw.make(arrangement, application, (Tensor(2), Tensor(1), Tensor(1))), x, rows, zeros(19))
    np.testing.assert_array_equal(found, x[rows, np.arange(19)])


def test_a_call_may_leave_out_dropped_sources_and_fixed_scalars(device):
    def arrangement(out, spare, x, eps, scale):
        return x.tile((8,)), out.tile((8,)), scale

    def application(x, out, scale):
        out = x * scale

    kernel = tw.make(arrangement, application, (Tensor(1), Tensor(2), Tensor(1), Tensor(0), Tensor(0, value=3)))
    x = device.put(X)
    calls = [
        lambda out: kernel(x, out, 3),
        lambda out: kernel(x, out=out),
        lambda out: kernel(out, device.put(zeros(1, 1)), x, 0.5, 3),
        tw.function(lambda out: kernel(out.fill_(1), out)),
    ]
    for call, expected in zip(calls, [3 * X] * 3 + [3], strict=True):
        call(out := device.put(zeros(19)))
        np.testing.assert_array_equal(device.get(out), expected)
    with pytest.raises(tw.ArgumentError, match="out is missing"):
        kernel(x)


def test_a_source_that_gives_its_size_to_another_cannot_be_left_out():
    kernel = tw.make(lambda x, like, out: (x.expand(like.shape), out), copy, [Tensor(1) for _ in range(3)])
    with pytest.raises(tw.ArgumentError, match="missing"):
        kernel(X, zeros(19))


def test_a_meta_tensor_stands_in_for_one_that_a_constexpr_turns_off(device):
    biased = tw.Symbol("BIASED", constexpr=True)

    def application(x, bias, out):
        total = x
        if biased:
            total += bias
        out = total

    kernel = tw.make(tiled, application, [Tensor(1) for _ in range(3)])
    absent = torch.empty(19, device="meta")
    np.testing.assert_array_equal(run(device, kernel, X, absent, zeros(19), BIASED=0), X)
    np.testing.assert_array_equal(run(device, kernel, X, X, zeros(19), BIASED=1), 2 * X)
    with pytest.raises(tw.CompileError, match="bias is a meta tensor"):
        run(device, kernel, X, absent, zeros(19), BIASED=1)


def test_a_padded_tensor_needs_only_as_many_tiles_as_the_other(device):
    def arrangement(x, out):
        return x.pad(((5, 0),)).tile((8,)).tile((-1,)), out.tile((8,)).tile((-1,))

    def reverse(x, out):
        for i in range(x.shape[0]):
            out[i] = ntl.flip(x[x.shape[0] - 1 - i], 0)

    kernel = tw.make(arrangement, reverse, (Tensor(1), Tensor(1)))
    np.testing.assert_array_equal(run(device, kernel, X, zeros(19)), X[::-1])
    with pytest.raises(tw.RefusedError, match="do not match: 3 against 2"):
        kernel(X, zeros(16))


def test_a_broadcast_dimension_may_be_longer_than_the_grid():
    def arrangement(x, bias, out):
        x, out = (tensor.tile((2, -1)) for tensor in (x, out))
        return x, bias.tile((1, -1)), out

    def application(x, bias, out):
        out = x + bias

    kernel = tw.make(arrangement, application, [Tensor(2) for _ in range(3)])
    x, bias, out = torch.arange(24.0).view(6, 4), torch.arange(4.0), torch.zeros(6, 4)
    kernel(x, bias.expand(6, 4), out)
    assert torch.equal(out, x + bias)
    for wrong in (bias.repeat(6, 1), bias.expand(2, 4)):
        with pytest.raises(tw.RefusedError, match="x and bias do not match"):
            kernel(x, wrong, out)


def test_unrelated_work_need_not_have_the_grid_s_shape(device):
    def application(x, out, entry, cache):
        cache = entry
        out = x + 1

    kernel = tw.make(lambda *tensors: tiled(*tensors, size=2), application, [Tensor(n) for n in (1, 1, 2, 2)])
    entry, out, cache = X[:12].reshape(3, 4), device.put(zeros(19)), device.put(zeros(3, 4))
    kernel(device.put(X), out, device.put(entry), cache)
    np.testing.assert_array_equal(device.get(cache), entry)
    np.testing.assert_array_equal(device.get(out), X + 1)
    run(device, kernel, X, out, zeros(3, 0), zeros(3, 0))
    with pytest.raises(tw.RefusedError, match="entry has 12 tiles, but there are only 10 programs"):
        kernel(X, zeros(19), zeros(6, 8), zeros(6, 8))
    with pytest.raises(tw.RefusedError, match="entry and cache do not match"):
        kernel(X, zeros(19), entry, zeros(4, 3))


def test_related_work_must_have_the_grid_s_shape():
    def application(x, out, entry):
        total = ntl.sum(entry)
        out = x + total

    kernel = tw.make(lambda *tensors: tiled(*tensors, size=2), application, [Tensor(n) for n in (1, 1, 2)])
    with pytest.raises(tw.RefusedError, match="x and entry do not match"):
        kernel(X, zeros(19), zeros(3, 4))
