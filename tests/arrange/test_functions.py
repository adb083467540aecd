"""A kernel is a function like any other, and prints as readable Triton."""

import ast

import numpy as np
import pytest
import triton.language as tl
from arrangements import X, add, copy, matmul, matmul_arrangement, run, tiled, zeros
from tracing import reloaded, saved_plans

import tilewright as tw
import tilewright.language as ntl
from tilewright import Tensor

pytestmark = pytest.mark.usefixtures("untuned")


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


@pytest.mark.parametrize(("target", "early"), [("cuda:80", False), ("cuda:90", True), ("hip:gfx942", False)])
def test_a_kernel_that_starts_early_waits_before_all_else(target, early):
    kernel = tw.make(tiled, add, (Tensor(1),) * 3, kernel_name=target.replace(":", ""))
    kernel.prepare(*[tw.Spec((64,), "float32")] * 3, targets=target)
    ((_, printed),) = kernel._launchers[0]._kernels.values()
    assert ("gdc_wait()" in ast.unparse(ast.parse(printed.text).body[-1].body[0])) == early


def test_a_tile_size_that_is_no_power_of_two_can_be_a_candidate(device):
    size = tw.Symbol("SIZE", meta=True, lower_bound=5, upper_bound=12, power_of_two=False)

    def application(x, out):
        out = ntl.sum(x)

    kernel = tw.make(lambda x, out: tiled(x, out, size=size), application, (Tensor(1), Tensor(1)))
    found = run(device, kernel.configured(SIZE=6), X, zeros(19))
    np.testing.assert_array_equal(found, np.repeat(np.add.reduceat(X, range(0, 19, 6)), 6)[:19])


def test_whole_rows_need_a_plan_for_each_power_of_two_and_not_for_each_width(tmp_path):
    kernel = tw.make(lambda x, out: (x.tile((1, -1)), out.tile((1, -1))), copy, [Tensor(shape=("m", "width"))] * 2)
    for width in range(65, 128):
        kernel(np.ones((2, width), "f"), out := zeros(2, width))
        assert out.all()
    assert len(saved_plans(tmp_path, kernel)) == 1


def test_the_printed_kernel_is_the_golden_one(request):
    source = tw.make(matmul_arrangement, matmul, (Tensor(shape=tuple(sizes)) for sizes in ("mk", "kn", "mn"))).source
    assert source == (request.path.parent / "golden/matmul.txt").read_text()
    assert ast.parse(source) and max(map(len, source.splitlines())) <= 120


def test_the_language_has_real_names():
    assert set(tl.__all__) <= set(vars(ntl)) and ntl.dot is tl.dot and callable(ntl.libdevice.tanh)
