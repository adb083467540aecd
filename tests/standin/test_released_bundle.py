"""The GPU code in tests/released/format1.twb reaches the driver as it did at its release."""

import numpy as np
import pytest
from abuse.manifests import RELEASED
from numpy.testing import assert_array_equal
from standin.foreign import call
from standin.functions import vectors

import tilewright as tw


def test_its_kernels_are_launched(gpu):
    x, y, total = vectors(gpu)
    assert_array_equal(call(tw.load(RELEASED).add_many.handle, x, y), total + y.host)
    threads = {"cuda": 128, "hip": 256}[gpu.name]
    assert [(launch.grid, launch.threads) for launch in gpu.launches()] == [([3, 1, 1], threads)] * 2


def test_a_launch_with_every_capability_keeps_its_parameters_and_attributes(cuda):
    x = cuda.array(np.zeros((64, 64), "float16"))
    out = tw.load(RELEASED).tiles(x, 32, 1.5)
    encoded, launch = (entry for entry in cuda.journal() if hasattr(entry, "box") or hasattr(entry, "kernel"))
    assert (encoded.address, encoded.dtype, encoded.shape, encoded.strides) == (x.address, "float16", [64, 64], [128])
    assert (launch.grid, launch.cluster, launch.cooperative, launch.dependent) == ([4, 1, 1], [2, 1, 1], 1, 1)
    *values, scratch, null = launch.values()[1:]
    assert values == [64, 64, 64, 1, out.address, 32, np.float16(1.5).view("i2")] and scratch and not null


@pytest.mark.parametrize(("model", "size", "block"), [(1, 513, 256), (2, 1024, 512), (2, 1025, 128)])
def test_its_tuning_is_found_by_the_device_s_model_and_the_size_s_bucket(cuda, model, size, block):
    cuda.configure(model=model)
    assert tw.load(RELEASED).tuned(vectors(cuda, size=size)[0]) == block
