"""A kernel is a function like any other, and prints as readable Triton."""

import ast

import numpy as np
import pytest
import triton.language as tl
from arrangements import X, add, matmul, matmul_arrangement, tiled
from tracing import reloaded

import tilewright as tw
import tilewright.language as ntl
from tilewright import Tensor


@pytest.fixture(autouse=True)
def defaults(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TUNE", "off")


def test_a_kernel_nests_in_host_code_is_tuned_and_is_prepared_for_every_backend(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TUNE", "on")

    def arrangement(x, y, out, BLOCK=tw.block_size(64, 256)):
        return tiled(x, y, out, size=BLOCK)

    kernel = tw.make(arrangement, add, (Tensor(1),) * 3, num_warps=4, max_num_configs=2)

    @tw.function
    def triple(x):
        out = tw.empty_like(x)
        kernel(x, x, out)
        kernel(out, x, out)
        return out

    x = device.put(X)
    np.testing.assert_array_equal(device.get(triple(x)), 3 * X)
    assert triple.explain(x).count(" µs  BLOCK=") == 2
    triple.prepare(tw.Spec((tw.Dim("n", max=5000),), "float32"), targets=["cpu", "cuda:90", "hip:gfx942"])
    np.testing.assert_array_equal(reloaded(tmp_path, triple)(np.ones(4999, "f")), np.full(4999, 3))


def test_hopper_gets_tensor_maps_and_masks_go_when_the_tiles_divide(tmp_path):
    kernel = tw.make(matmul_arrangement, matmul, (Tensor(2),) * 3, schedule="persistent", kernel_name="persistent")
    kernel.prepare(*[tw.Spec((256, 256), "float16")] * 3, targets="cuda:90")
    texts = [printed.text for _, printed in kernel._launchers[0]._kernels.values()]
    assert any(text.count("_desc.") == 4 and "tl.load" not in text for text in texts)
    assert not any("mask" in text for text in texts) and "mask" in kernel.source
    tw.save(tmp_path / "matmul.twb", [kernel])
    assert b'"tensor-maps"' in (tmp_path / "matmul.twb").read_bytes()


def test_the_printed_kernel_is_the_golden_one(request):
    source = tw.make(matmul_arrangement, matmul, (Tensor(shape=tuple(sizes)) for sizes in ("mk", "kn", "mn"))).source
    assert source == (request.path.parent / "golden/matmul.txt").read_text()
    assert ast.parse(source) and max(map(len, source.splitlines())) <= 120


def test_the_language_has_real_names():
    assert set(tl.__all__) <= set(vars(ntl)) and ntl.dot is tl.dot and callable(ntl.libdevice.tanh)
