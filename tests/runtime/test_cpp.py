"""tilewright.hpp in a program of its own, and the JIT for C++ callers inside a Python process."""

import ctypes
import re
from pathlib import Path

import numpy as np
import pytest
import sample_kernels as kernels
import triton
import triton.language as tl
from processes import run_python
from programs import compile_program, run_alone

import tilewright as tw

SOURCES = Path(__file__).parent / "cpp"
OK, REFUSED, NO_PLAN, PYTHON = 0, 2, 3, 8


def test_the_cpp_header_owns_converts_and_throws(tmp_path):
    def last_row(x):
        return x[-1]

    def echo(x, items, table, nothing, dtype, last=42):
        return items, table, nothing, dtype, last

    def chosen(x):
        return tw.choose("block", (1, 2, 3)) if x.shape[0] <= 4 else 0

    vector, short = (tw.Spec((tw.Dim("n", max=limit),), "float32") for limit in (2**20, 4))
    specs = {
        kernels.add: [vector] * 2,
        kernels.add_into: [vector] * 3,
        last_row: [tw.Spec(("m", "n"), "float32", "any")],
        echo: [vector, (int, float, True, "é"), {"sizes": [int, int]}, None, tw.bfloat16],
        chosen: [short],
    }
    functions = [tw.function(body).prepare(*arguments, targets="cpu") for body, arguments in specs.items()]
    functions[-1].configured(block=2).prepare(short, targets="cpu")
    tw.save(tmp_path / "api.twb", functions)
    assert run_alone(compile_program(SOURCES / "api.cpp", tmp_path / "api"), tmp_path / "api.twb") == ""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compile_program(SOURCES / "caller.cpp", tmp_path_factory.mktemp("cpp") / "caller.so", "-shared", "-fPIC")


@pytest.fixture
def call(library, device):
    """Gives the status, and the function's int or the message. A call that succeeds must have doubled its input."""
    caller = ctypes.CDLL(str(library))
    caller.last_message.restype = ctypes.c_char_p

    def call(function, size, configuration=""):
        values = np.arange(size, dtype=np.float32)
        x, out, returned = device.put(values), device.put(np.zeros_like(values)), ctypes.c_int64()
        pointers = [ctypes.c_void_p(t.ctypes.data if device.name == "cpu" else t.data_ptr()) for t in (x, out)]
        place = {"cpu": 1, "cuda": 2}[device.name]
        handle = ctypes.c_void_p(function.handle)
        status = caller.call(
            handle, configuration.encode(), place, *pointers, ctypes.c_int64(size), ctypes.byref(returned)
        )
        np.testing.assert_array_equal(device.get(out), 2 * values * (status == OK))
        return status, returned.value if status == OK else caller.last_message().decode()

    return call


def slow_by_default(x, out):
    for _ in range(tw.choose("times", (200, 1, 100))):
        kernels.add_into(x, x, out)
    return 0


def test_a_miss_is_traced_compiled_and_tuned_once(call, cold_cache, monkeypatch, capfd):
    monkeypatch.setenv("TILEWRIGHT_LOG", "1")

    @triton.jit
    def double(x, out, n):
        index = tl.program_id(0) * 256 + tl.arange(0, 256)
        tl.store(out + index, 2 * tl.load(x + index, index < n), index < n)

    @tw.function
    def function(x, out):
        for _ in range(tw.choose("times", (200, 1))):
            double[(triton.cdiv(x.numel(), 256),)](x, out, x.numel())
        return 7

    assert call(function, 4001) == (OK, 7)
    log = capfd.readouterr().err
    assert "compile double" in log and "times=1 wins" in log and "trace function" in log
    assert call(function, 3999) == (OK, 7)
    assert capfd.readouterr().err == ""


def test_an_explicit_configuration_is_compiled_and_never_tuned(call):
    @tw.function
    def function(x, out):
        kernels.add_into(x, x, out)
        return tw.choose("number", (10, 20, 30))

    assert [call(function, 100, f"number={number}") for number in (30, 10, 30)] == [(OK, 30), (OK, 10), (OK, 30)]
    status, message = call(function, 100, "number=40")
    assert status != OK and "number=40 is not an option" in message


def test_a_python_exception_comes_back_as_a_status_and_the_next_call_works(call):
    @tw.function
    def function(x, out):
        if x.shape[0] == 1:
            raise NameError("a slip in “host code” at 100%s \udc80")
        tw.require(x.shape[0] > 2, "too short")
        kernels.add_into(x, x, out)
        return 0

    status, message = call(function, 1)
    assert status == PYTHON and "NameError: a slip in “host code” at 100%s" in message
    status, message = call(function, 2)
    assert status == REFUSED and "too short" in message
    assert call(function, 3) == (OK, 0)


@triton.jit
def unfit_kernel(out, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 100, "the block is too small")
    tl.store(out, 1.0)


def test_a_failed_tuning_comes_back_as_a_status_with_the_reason(call):
    @tw.function
    def function(x, out):
        unfit_kernel[(1,)](out, tw.choose("block", (1, 2)))

    status, message = call(function, 10)
    assert status == PYTHON and "TuningError" in message
    assert "none of its 2 candidates" in message and "the block is too small" in message


def test_a_bad_cache_path_does_not_stop_the_call(call, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(tw.TilewrightWarning, match="cannot be written"):
        assert call(tw.function(slow_by_default), 4001) == (OK, 0)


def test_while_and_after_python_shuts_down_plans_run_and_a_miss_names_its_guard(library, tmp_path):
    script = """
        import atexit, ctypes, sys
        caller = ctypes.CDLL(sys.argv[1])
        atexit.register(lambda: caller.report(handle))  # runs after Tilewright's own handler
        import sample_kernels as kernels, numpy as np, tilewright as tw

        @tw.function
        def function(x, out):
            if x.shape[0] <= 4:
                kernels.add_into(x, x, out)
            return 0

        function(np.ones(2, np.float32), np.ones(2, np.float32))
        handle = ctypes.c_void_p(function.handle)
        caller.report_at_exit(handle)
    """
    output, _ = run_python(tmp_path / "leaving.py", script, library)
    assert re.fullmatch(rf"({OK} 4 \n{NO_PLAN} 0 .*\n.*x\.shape\[0\] .* 4\)? \(leaving\.py:9\).*\n){{2}}", output), (
        output
    )
