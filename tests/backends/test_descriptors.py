"""The same host code serves devices with tensor maps and those where descriptors are pointers."""

import descriptor_kernels as kernels
import numpy as np
import pytest

import tilewright as tw
from tilewright.store.bundle import Contents

tile_add, own_descriptors = tw.function(kernels.tile_add), tw.function(kernels.own_descriptors)
persistent_matmul, padded = tw.function(kernels.persistent_matmul), tw.function(kernels.padded)


def normal(shape, seed, dtype="float16"):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize(
    ("body", "target", "maps", "scratch"),
    [
        (kernels.tile_add, "cuda:80", 0, 0),
        (kernels.tile_add, "cuda:90", 3, 0),
        (kernels.own_descriptors, "cuda:80", 0, 0),
        (kernels.own_descriptors, "cuda:90", 0, 3 * 128),
    ],
)
def test_descriptors_are_tensor_maps_on_hopper_and_pointers_before(body, target, maps, scratch, tmp_path):
    matrix = tw.Spec((64, 256), "float16")
    tw.save(tmp_path / "ops.twb", [tw.function(body).prepare(matrix, matrix, matrix, targets=[target])])
    binaries = Contents.unpack((tmp_path / "ops.twb").read_bytes()).binaries.values()
    found = {(sum(p.type == "tensor_map" for p in b.metadata.parameters), b.metadata.scratch_bytes) for b in binaries}
    assert found == {(maps, scratch)}


@pytest.mark.parametrize("function", [tile_add, own_descriptors], ids=["host", "kernel"])
@pytest.mark.parametrize("shape", [(70, 208), (3, 16), (515, 400)])
def test_ragged_tiles_are_added_and_nothing_beyond_them_is_written(device, function, shape):
    rows, columns = shape
    a, b = normal(shape, 0), normal((rows + 1, columns + 32), 1)
    expected = np.full((rows + 2, columns + 16), 7, "float16")
    canvas = device.put(expected)
    function(device.put(a), device.put(b)[1:, 32:], canvas[1:-1, :columns])
    expected[1:-1, :columns] = a + b[1:, 32:]
    np.testing.assert_array_equal(device.get(canvas), expected)


def test_a_persistent_matmul_matches_float64(device):
    a, b = normal((300, 200), 0), normal((136, 200), 1)
    out = device.put(np.full((300, 136), np.nan, "float16"))
    persistent_matmul(device.put(a), device.put(b), out)
    np.testing.assert_allclose(device.get(out), a.astype(float) @ b.astype(float).T, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("padding", "filler"), [("zero", 0), ("nan", np.nan)])
def test_a_load_past_the_edge_gives_the_padding(device, padding, filler):
    x = normal((1, 5, 12), 0, "float32")
    expected = np.pad(x, ((0, 1), (0, 3), (0, 4)), constant_values=filler)
    np.testing.assert_array_equal(device.get(padded(device.put(x), padding)), expected)


def test_a_misaligned_tensor_is_refused_after_an_aligned_call(device):
    a, out = device.put(normal((4, 48), 0)), device.put(np.zeros((4, 32), "float16"))
    tile_add(a[:, :32], a[:, :32], device.put(np.zeros((4, 32), "float16")))
    with pytest.raises(AssertionError, match="base must be 16-byte aligned"):
        tile_add(a[:, 1:33], a[:, :32], out)
    with pytest.raises(AssertionError, match="strides must be 16-byte aligned"):
        tile_add(device.put(normal((4, 36), 0))[:, :32], a[:, :32], out)
    assert not device.get(out).any()
