"""`build`, and the C entry point of a kernel that is built ahead of time."""

import ctypes
import enum
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright import Tensor, _native


class Sign(enum.Enum):
    PLUS = 1
    MINUS = -1


def premake(ndim, dtype=tw.float32, sign=Sign.PLUS, block=64):
    def arrangement(x, alpha, out):
        return x.flatten().tile((block,)), alpha, out.flatten().tile((block,))

    def application(x, alpha, out):
        out = x * alpha * sign.value

    fixed = Tensor(shape=(None, 3)[:ndim], dtype=dtype)
    return arrangement, application, (fixed, Tensor(0, dtype=tw.float32), fixed)


CONFIGS = [
    ((1,), {}, {"num_warps": 4}),
    ((1,), {"block": 128}, {"num_warps": 2}),
    ((1, tw.float16, Sign.MINUS), {}, {}),
]


def test_build_selects_by_the_callers_values_and_tunes_the_rest(device):
    kernel = tw.build(premake, CONFIGS, meta_parameters=["block"], kernel_name="scale", lazy=False)
    x, out = device.put(np.ones(5, "e")), device.put(np.zeros(5, "e"))
    kernel(x, 2.0, out, 1, tw.float16, Sign.MINUS)
    assert device.get(out).tolist() == [-2] * 5
    x, out = device.put(np.ones(5, "f")), device.put(np.zeros(5, "f"))
    assert kernel.explain(x, 2.0, out, 1, tw.float32, 1).count(" µs  block=") == 2
    with pytest.raises(tw.RefusedError, match="scale was not built for these values of ndim, dtype, sign"):
        kernel(x, 2.0, out, 2, tw.float32, 1)


def test_a_lazy_build_waits_for_the_first_call():
    calls = []
    kernel = tw.build(lambda ndim: calls.append(ndim) or premake(ndim), [((1,), {}, {})], lazy=True)
    assert not calls
    kernel(np.ones(2, "f"), 3.0, out := np.zeros(2, "f"), 1)
    assert calls == [1] and out.tolist() == [3, 3]


CALLER = """
#include "scale.h"
extern "C" int call(void* x, void* out, uint64_t size, int dtype, int sign) {
  int64_t every = 1, every_other = 2;
  double alpha = 1.5;
  const NineToothedTensor from = {x, &size, &every_other}, factor = {&alpha, 0, 0}, to = {out, &size, &every};
  static_assert(NINETOOTHED_FLOAT16 == 8 && NINETOOTHED_UINT8 == 4 && NINETOOTHED_FLOAT64 == 11, "");
  return launch_scale(0, from, factor, to, 1, dtype, sign);
}
"""


def test_existing_c_callers_find_their_entry_point(device, tmp_path):
    tw.build(
        premake, CONFIGS[::2], meta_parameters=["block"], caller=device.name, kernel_name="scale", output_dir=tmp_path
    )
    (tmp_path / "caller.cpp").write_text(CALLER)
    package = Path(_native.__file__).parent
    flags = ["-fPIC", "-Wall", "-Werror", f"-I{package}/include"]
    subprocess.run(["cc", "-std=c99", "-c", "scale.c", *flags], cwd=tmp_path, check=True)
    link = [f"-L{package}/lib", f"-Wl,-rpath,{package}/lib", "-ltilewright"]
    subprocess.run(
        ["c++", "-shared", "caller.cpp", "scale.o", *flags, *link, "-o", "caller.so"], cwd=tmp_path, check=True
    )

    def call(x, out, *rest):
        addresses = (ctypes.c_void_p(a.ctypes.data if device.name == "cpu" else a.data_ptr()) for a in (x, out))
        return ctypes.CDLL(str(tmp_path / "caller.so")).call(*addresses, ctypes.c_uint64(len(out)), *rest)

    x, out = device.put(np.arange(200, dtype="e")), device.put(np.zeros(100, "e"))
    assert call(x, out, 8, -1) == 0
    np.testing.assert_array_equal(device.get(out), np.arange(0, 200, 2) * -1.5)
    assert call(x, out, 9, -1) != 0


def test_building_for_cuda_needs_no_gpu_but_needs_dtypes(tmp_path):
    tw.make(*premake(1), caller="cuda", kernel_name="scale", output_dir=tmp_path / "made")
    assert sorted(path.name for path in (tmp_path / "made").iterdir()) == ["scale.c", "scale.h", "scale.twb"]
    assert b'"cuda:' in (tmp_path / "made/scale.twb").read_bytes()
    with pytest.raises(tw.ArgumentError, match="x needs a dtype"):
        tw.make(*premake(1, None), caller="cuda", output_dir=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
