"""The runtime declares the drivers' ABI itself, so that it builds with no toolkit. Here that meets the real headers."""

import os
import re
import subprocess
from pathlib import Path

from c_library import RUNTIME
from processes import run_python
from standin.toolchain import compile_cpp

CHECKS = Path(__file__).with_name("driver") / "abi_checks.cpp"
DECLARATIONS = Path(__file__).parents[2] / "runtime" / "drivers"


def test_our_declarations_match_the_headers_in_triton_s_wheel():
    checked = compile_cpp("-fsyntax-only", f"-I{DECLARATIONS}", CHECKS)
    assert checked.returncode == 0, checked.stderr


def test_a_wrong_constant_parameter_or_field_would_be_caught(tmp_path):
    mistakes = {
        "kMajor": ("X(kMajor, 75,", "X(kMajor, 74,"),
        "cuMemAllocAsync": ("cuMemAllocAsync, void**, size_t", "cuMemAllocAsync, void**, unsigned"),
        "cuCtxGetDevice": ("cuCtxGetDevice, int*", "cuCtxGetDevice, long*"),
        "hipGetDevice": ("X(hipGetDevice, int*", "X(hipGetDevice, int*, int"),
        "cuMemcpyDtoH": ("X(cuInit, unsigned)", "X(cuMemcpyDtoH, void*, void*, size_t)"),
        "l2CacheSize": ("skipped4[224]", "skipped4[220]"),
    }
    for name in ("cuda_api.h", "hip_api.h"):
        text = (DECLARATIONS / name).read_text()
        for right, wrong in mistakes.values():
            text = text.replace(right, wrong)
        (tmp_path / name).write_text(text)
    errors = compile_cpp("-fsyntax-only", f"-I{tmp_path}", CHECKS).stderr
    assert set(mistakes) <= set(re.findall(r"error: .*mismatch in (\w+)", errors))


def test_the_runtime_links_neither_python_nor_a_driver():
    dynamic = subprocess.run(
        ["readelf", "-dW", "--dyn-syms", RUNTIME], capture_output=True, text=True, check=True
    ).stdout
    needed = set(re.findall(r"\(NEEDED\).*\[([\w+]+)", dynamic))
    assert "libc" in needed
    assert needed <= {"libc", "libm", "libdl", "libpthread", "libstdc++", "libgcc_s", "ld"}
    assert not re.findall(r"UND (?:_?Py|cu[A-Z]|hip[A-Z])\w+", dynamic)


def test_a_driver_that_lacks_a_function_is_an_error_at_first_use(tmp_path):
    assert compile_cpp("-shared", "-xc++", os.devnull, "-o", tmp_path / "libcuda.so.1").returncode == 0
    source = """
        import tilewright as tw
        from tilewright import _native

        assert "libcuda" not in open("/proc/self/maps").read()
        try:
            _native.Session(2, 0, 0)
        except tw.DeviceError as error:
            print(error)
    """
    output, _ = run_python(tmp_path / "old.py", source, LD_LIBRARY_PATH=tmp_path)
    assert "lacks cuInit; it must support CUDA 12.0 or later" in output
