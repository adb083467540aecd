import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sample_kernels as kernels
from gpu import c_api, driver
from gpu.functions import large_matmul, whole_numbers
from processes import run_python

import tilewright as tw
from tilewright.store.bundle import Contents

LEFT, RIGHT = whole_numbers(5000, 0), whole_numbers(5000, 1)


def test_fresh_and_reloaded_handles_survive_20_rounds_of_contexts_with_no_growth(tmp_path):
    source = """
        import json, sys
        from gpu import context_rounds
        print(json.dumps(context_rounds.run(sys.argv[1], 20)))
    """
    output, _ = run_python(tmp_path / "rounds.py", source, tmp_path / "ops.twb")
    print(output)
    resident, free, taken = np.array(json.loads(output)).T
    assert not taken.any()
    # Heaps settle during the first rounds. Between these readings, 640 bundles are opened and 1,900 calls made.
    assert resident[15:].min() - resident[5:10].max() < 2**20
    if "PYTEST_XDIST_WORKER" not in os.environ:  # free memory is the whole card's
        assert free[15:].max() >= free[5:10].min()


@pytest.mark.parametrize("language", ["python", "c", "c on a stream"])
def test_a_first_call_from_a_thread_with_no_context_leaves_it_with_none(stream, language):
    add = tw.function(kernels.add_into)

    def first_call(*arrays):
        before = driver.current_context()
        if language == "python":
            add(*arrays)
        else:
            c_api.call(add.handle, *arrays, stream=None if language == "c" else stream)
        return before, driver.current_context()

    with driver.Array(LEFT) as x, driver.Array(RIGHT) as y, driver.Array(LEFT * np.nan) as out:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(first_call, x, y, out).result() == (None, None)
        np.testing.assert_array_equal(out.read(), LEFT + RIGHT)


def test_a_stream_decides_the_context_and_the_current_one_stays(stream):
    add, primary = tw.function(kernels.add_into), driver.primary_context()
    with (
        driver.new_context() as second,
        driver.inside(second),
        driver.new_stream() as its_stream,
        driver.Array(LEFT) as x,
        driver.Array(RIGHT) as y,
    ):
        with driver.inside(primary):
            c_api.call(add.handle, x, y, x, stream=its_stream)
            assert driver.current_context() == primary.value
        np.testing.assert_array_equal(x.read(), LEFT + RIGHT)


def test_a_kernel_with_100_kb_of_shared_memory_runs_in_a_second_context(tmp_path):
    if driver.target() not in ("cuda:80", "cuda:90", "cuda:100"):
        pytest.skip("this GPU has too little shared memory")
    matmul = tw.function(large_matmul)
    left, right = whole_numbers((256, 512), 0, "float16"), whole_numbers((512, 384), 1, "float16")
    expected = left.astype("float32") @ right.astype("float32")

    def check(context):
        blank = np.full(expected.shape, np.nan, "float16")
        with driver.inside(context), driver.Array(left) as a, driver.Array(right) as b, driver.Array(blank) as out:
            matmul(a, b, out)
            np.testing.assert_array_equal(out.read(), expected)

    # The context that loads the kernel is gone when the others use it.
    with driver.new_context() as first:
        check(first)
    with driver.new_context() as second:
        check(second)
    check(driver.primary_context())
    tw.save(tmp_path / "ops.twb", [matmul])
    binaries = Contents.unpack((tmp_path / "ops.twb").read_bytes()).binaries.values()
    assert min(binary.metadata.shared_bytes for binary in binaries) >= 100_000


def test_a_thread_with_no_context_can_call_after_the_device_is_reset(tmp_path):
    source = """
        import ctypes, sample_kernels, tilewright as tw, numpy as np
        from gpu import c_api, driver

        add = tw.function(sample_kernels.add_into)
        for _ in range(2):
            with driver.new_context() as other:
                with driver.inside(other):  # pinned memory that every context can use
                    address = driver.made_by("cuMemHostAlloc", ctypes.c_size_t(400), 3).value
                host = np.ctypeslib.as_array((ctypes.c_float * 100).from_address(address))
                x = object.__new__(driver.Array)
                host[:], x.tensor = 1, c_api.describe(address, host.shape, host.dtype)
                add(x, x, x)
                with driver.inside(driver.primary_context()):
                    driver.cu("cuCtxSynchronize")
                print(host.sum())
            driver.cu("cuDevicePrimaryCtxReset_v2", 0)
    """
    assert run_python(tmp_path / "reset.py", source)[0].split() == ["200.0"] * 2
