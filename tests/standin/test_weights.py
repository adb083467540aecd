"""Where a bundle's weights lie on a GPU, and when they leave it."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from standin.functions import add, saved, vectors

import tilewright as tw

SIZE = 2560


def bundle_with_a_weight(folder, machine):
    weight = np.full(SIZE, 0.5, "float32")

    def shift(x):
        return add(x, weight)

    return saved(folder, tw.function(shift), machine, tw.Spec((SIZE,), "float32"))


@pytest.mark.parametrize("can_map", [True, False])
def test_weights_are_mapped_outside_the_pool_and_leave_with_their_bundle(can_map, cuda, tmp_path):
    cuda.configure(cannot_map=not can_map)
    shift, (x, _, total) = tw.load(bundle_with_a_weight(tmp_path, cuda)).shift, vectors(cuda, size=SIZE)
    for _ in range(2):
        assert_array_equal(shift(x).host, total)
    allocations = [(entry.call, entry.bytes) for entry in cuda.journal() if hasattr(entry, "bytes")]
    assert allocations == [("cuMemCreate", 2**21) if can_map else ("cuMemAllocAsync", 4 * SIZE)]
    del shift
    gc.collect()
    assert cuda.journal() and cuda.live().allocations == 0


def test_weights_that_could_not_be_mapped_leave_nothing_behind(cuda, tmp_path):
    shift, (x, _, total) = tw.load(bundle_with_a_weight(tmp_path, cuda)).shift, vectors(cuda, size=SIZE)
    for name in "cuMemAddressReserve", "cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemcpyAsync":
        cuda.fail(name)
        with pytest.raises(tw.Error, match=f"{name} returned"):
            shift(x)
        assert cuda.live().allocations == 0
    assert_array_equal(shift(x).host, total)
    assert len(cuda.launches()) == 1
