"""What the table cannot hold: indices out of range, sorted inputs, and results that have no input."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops

pytestmark = pytest.mark.usefixtures("untuned")
WILD = np.array([-(2**62), -5, -4, -1, 0, 3, 4, 2**31, 2**32 + 1])


def test_an_index_out_of_range_reads_zero(device):
    x, wild = device.put(np.arange(1, 13, dtype=np.float32))[4:8], device.put(WILD)
    assert ops.gather(x, 0, wild).tolist() == ops.index_select(x, 0, wild).tolist() == [0, 0, 0, 0, 5, 8, 0, 0, 0]
    assert ops.index(x, [wild]).tolist() == [0, 0, 5, 8, 5, 8, 0, 0, 0]


def test_an_index_out_of_range_writes_nothing(device):
    whole, wild = device.put(np.zeros(12, np.float32)), device.put(WILD)
    x = whole[4:8]
    ops.scatter(x, 0, wild, 1, out=x)
    ops.index_put(x, [wild], 2, accumulate=True, out=x)
    assert whole.tolist() == [0] * 4 + [5, 0, 0, 5] + [0] * 4


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_agrees_with_numpy(device, side):
    rng = np.random.default_rng(0)
    values = rng.integers(-2, 22, (3, 50))
    for length in (0, 1, 32, 37):
        rows = np.sort(rng.integers(0, 20, (3, length)))
        found = ops.searchsorted(device.put(rows), device.put(values), right=side == "right")
        assert found.tolist() == [np.searchsorted(*pair, side).tolist() for pair in zip(rows, values, strict=True)]


@pytest.mark.parametrize("bounds", [(5,), (3, 3), (7, -3000, -2), (2**40, 2**40 + 3), (0.5, 2, 0.25)])
def test_arange_agrees_with_numpy(device, bounds):
    expected = np.arange(*bounds)
    assert ops.arange(*bounds, out=device.put(np.zeros_like(expected))).tolist() == expected.tolist()


def test_bad_arguments_are_refused():
    x, index = np.zeros((2, 3), np.float32), np.zeros((3, 3), np.int64)
    for message, attempt in {
        "does not fit in that of input": lambda: ops.gather(x, 1, index),
        "does not fit in that of src": lambda: ops.scatter(x, 0, index, x.copy()),
        "must be int64 or int32": lambda: ops.index(x, [x]),
        "3 indices for a tensor of 2": lambda: ops.index(x, [index] * 3),
        "overlaps an input": lambda: ops.index_put(x, [index[0]], x[0], out=x),
        "cannot be padded by 3 and 0": lambda: ops.pad(x, (3, 0), "reflect"),
        "do not lead from": lambda: ops.arange(0, 3, -1, out=x[0]),
    }.items():
        with pytest.raises(tw.RefusedError, match=message):
            attempt()
