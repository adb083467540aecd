from dataclasses import replace

import numpy as np
import pytest
import sample_kernels as kernels
import torch
from c_library import Failure, opened
from gpu import c_api, driver
from gpu.functions import whole_numbers

import tilewright as tw
from tilewright.store.bundle import Contents

add_into = tw.function(kernels.add_into)


@pytest.mark.parametrize("stray", [torch.ones(8), np.ones(8, "float32")], ids=["torch", "numpy"])
def test_an_argument_on_the_host_is_named(stray):
    x, out = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda")
    with pytest.raises(tw.ArgumentError, match="add_into: y is on cpu but x is on cuda:0"):
        add_into(x, stray, out)
    assert not out.any()


def test_a_device_that_does_not_exist_is_an_error(stream):
    with driver.Array(np.ones(8, "float32")) as x:
        x.tensor.device[1] = torch.cuda.device_count()
        with pytest.raises(Failure, match="there is no device cuda:") as failure:
            c_api.call(add_into.handle, x, x, x)
    assert failure.value.status == c_api.DEVICE


@pytest.mark.parametrize(
    "spoil",
    [
        lambda binary: replace(binary, image=b"not a kernel"),
        lambda binary: replace(binary, metadata=replace(binary.metadata, symbol="absent")),
    ],
    ids=["image", "symbol"],
)
def test_a_failed_load_is_an_error_and_the_next_call_works(stream, tmp_path, spoil):
    host = whole_numbers(64, 0)
    with driver.Array(host) as x:
        add_into(x, x, x)
        tw.save(tmp_path / "good.twb", [add_into])
        good = Contents.unpack((tmp_path / "good.twb").read_bytes())
        bad = replace(good, binaries={name: spoil(binary) for name, binary in good.binaries.items()})
        (tmp_path / "bad.twb").write_bytes(bad.pack())

        with pytest.raises(tw.DeviceError, match="cannot load .*CUDA_ERROR_"):
            tw.load(tmp_path / "bad.twb").add_into(x, x, x)
        with opened(tmp_path / "bad.twb", "add_into") as broken, pytest.raises(Failure) as failure:
            c_api.call(broken, x, x, x)
        assert failure.value.status == c_api.DEVICE

        tw.load(tmp_path / "good.twb").add_into(x, x, x)
        np.testing.assert_array_equal(x.read(), 4 * host)


def test_a_grid_past_the_limit_in_the_second_launch_stops_the_first():
    @tw.function
    def twice(x, rows):
        kernels.add_into(x, x, x)
        kernels.add_kernel[1, rows](x, x, tw.empty_like(x), x.numel(), BLOCK=1024)

    x = torch.ones(64, device="cuda")
    with pytest.raises(tw.LimitError, match="dimension 1 must be 0 to 65535"):
        twice(x, 65536)
    twice(x, 65535)
    assert x.tolist() == [2] * 64


def test_a_result_larger_than_the_device_is_an_error_and_the_next_call_works(stream):
    @tw.function
    def enormous(x):
        return tw.empty((x.numel() << 40,), x.dtype)

    host = whole_numbers(64, 0)
    with pytest.raises(torch.OutOfMemoryError):
        enormous(torch.ones(64, device="cuda"))
    with driver.Array(host) as x:
        with pytest.raises(Failure, match="cannot allocate") as failure:
            c_api.call(enormous.handle, x, stream=stream)
        assert failure.value.status == c_api.MEMORY
        c_api.call(add_into.handle, x, x, x, stream=stream)
        np.testing.assert_array_equal(x.read(), 2 * host)
