"""Where a call runs, and what it leaves of the thread's state."""

import contextlib
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from c_library import Failure, opened
from numpy.testing import assert_array_equal
from standin.foreign import call, finish_call, start_call
from standin.functions import VECTOR, add, add_twice, hungry, hungry_arguments, saved, vectors
from standin.heap import heap_bytes

import tilewright as tw
from tilewright import _native
from tilewright.backends.registry import backend_named


def test_fresh_and_reloaded_handles_follow_contexts_that_come_and_go(cuda, tmp_path):
    path = saved(tmp_path, add, cuda)
    x, y, total = vectors(cuda)
    old = tw.load(path).add

    def check_in(context):
        with cuda.current(context):
            for function in (add, old, tw.load(path).add):
                assert_array_equal(function(x, y).host, total)
        assert [launch.context for launch in cuda.launches()] == [context] * 3

    check_in(a := cuda.create_context())
    check_in(b := cuda.create_context())
    cuda.destroy_context(b)
    check_in(c := cuda.create_context())
    check_in(a)
    assert c == b, "the stand-in should have reused the address"
    assert cuda.live().modules == 1


def test_a_thousand_rounds_of_contexts_on_eight_threads_leave_memory_flat(cuda, tmp_path):
    path, fresh = saved(tmp_path, add_twice, cuda), add_twice.handle
    cuda.configure(recording=0)
    heap = []
    pause = threading.Barrier(8, lambda: heap.append(heap_bytes()), timeout=100)

    def work(index):
        x, y, total = vectors(cuda, index % 2, size=40)
        expected = (total + y.host).tobytes()
        for turn in range(1050):
            first, second = cuda.create_context(index % 2), cuda.create_context(index % 2)
            with cuda.current(first), opened(path, "add_twice") as reloaded:
                before = cuda.thread_state()
                handles = (fresh, reloaded) if turn % 2 else (reloaded, fresh)
                assert call(handles[0], x, y).tobytes() == expected
                assert call(handles[1], x, y, stream=cuda.create_stream(second)).tobytes() == expected
                assert cuda.thread_state() == before
            cuda.destroy_context(first)
            cuda.destroy_context(second)
            if turn in (49, 1049):
                pause.wait()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    # The least that malloc can leak in each round is 32 bytes, or 256,000 in all.
    assert heap[1] - heap[0] < 128_000, heap
    assert vars(cuda.live()) == {"allocations": 0, "events": 0, "modules": 1}


def test_a_thread_with_no_context_uses_the_primary_one_and_is_left_without(cuda):
    x, y, total = vectors(cuda)

    def first_call():
        assert_array_equal(add(x, y).host, total)
        add(x, y)
        return cuda.thread_state()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(first_call).result() == (0, 0)
    calls = cuda.journal()
    (primary,) = [entry.context for entry in calls if entry.call == "cuDevicePrimaryCtxRetain"]
    assert [entry.context for entry in calls if entry.call == "cuLaunchKernelEx"] == [primary] * 2


def test_the_primary_context_is_revived_after_a_reset(cuda):
    x, y, total = vectors(cuda)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(add, x, y).result()
        assert cuda._library.cuDevicePrimaryCtxReset_v2(0) == 0
        assert_array_equal(pool.submit(add, x, y).result().host, total)


def test_a_current_context_that_was_destroyed_is_passed_over(cuda):
    x, y, total = vectors(cuda)
    add(x, y)
    with cuda.current(cuda.create_context()) as context:
        cuda.destroy_context(context)
        assert_array_equal(add(x, y).host, total)
        assert cuda.thread_state() == (context, 1)


def test_tensors_on_device_1_run_there_while_device_0_stays_current(gpu):
    x, y, total = vectors(gpu, device=1)
    with gpu.current(gpu.create_context(0)):
        before = gpu.thread_state()
        result = add(x, y)
        assert gpu.thread_state() == before
    assert_array_equal(result.host, total)
    assert result.device == x.device
    assert [launch.device for launch in gpu.launches()] == [1]


def test_a_stream_decides_the_context_and_carries_all_the_work(cuda):
    x, y, total = vectors(cuda)
    stream = cuda.create_stream(own := cuda.create_context())
    with cuda.current(cuda.create_context()) as other:
        assert_array_equal(call(add_twice.handle, x, y, stream=stream), total + y.host)
        assert cuda.thread_state() == (other, 1)
    work = [entry for entry in cuda.journal() if hasattr(entry, "stream")]
    assert [entry.call for entry in work] == ["cuMemAllocAsync"] * 2 + ["cuLaunchKernelEx"] * 2 + ["cuMemFreeAsync"] * 2
    assert {(entry.stream, entry.context) for entry in work} == {(stream, own)}
    assert work[4].address == work[1].address, "the workspace goes first, before the call returns"


@pytest.mark.parametrize("stream", [1, 2], ids=["legacy", "per-thread"])
def test_the_special_streams_belong_to_the_current_context(gpu, stream):
    x, y, total = vectors(gpu, device=1)
    with gpu.current(gpu.create_context(1)):
        assert_array_equal(call(add.handle, x, y, stream=stream), total)
    assert [(launch.stream, launch.device) for launch in gpu.launches()] == [(stream, 1)]


def test_results_are_freed_in_the_context_of_their_call(cuda):
    x, y, total = vectors(cuda)
    with cuda.current(cuda.create_context()) as own:
        results = start_call(add.handle, x, y)
    with cuda.current(cuda.create_context(1)) as other:
        assert_array_equal(finish_call(results), total)
        assert cuda.thread_state() == (other, 1)
    assert [entry.context for entry in cuda.journal() if entry.call == "cuMemFreeAsync"] == [own]


def test_a_stream_of_another_device_is_refused(gpu):
    x, y, _ = vectors(gpu)
    before = gpu.thread_state()
    with pytest.raises(Failure, match=f"the stream is on {gpu.name}:1 but the tensors are on {gpu.name}:0"):
        call(add.handle, x, y, stream=gpu.create_stream(gpu.create_context(1)))
    assert gpu.thread_state() == before
    assert not gpu.launches()


def test_an_argument_on_the_host_or_on_another_gpu_is_named(gpu):
    x, y, _ = vectors(gpu)
    with pytest.raises(tw.ArgumentError, match=f"add: y is on cpu but x is on {gpu.name}:0"):
        add(x, y.host)
    with pytest.raises(tw.ArgumentError, match=f"add: y is on {gpu.name}:1 but x is on {gpu.name}:0"):
        add(x, gpu.array(y.host, device=1))
    assert not gpu.launches()


@pytest.mark.usefixtures("cold_cache")
def test_sixteen_first_calls_at_once_compile_once_and_load_once(gpu):
    backend, compiled = backend_named(gpu.name), []
    original = backend.compile
    backend.compile = lambda *arguments: compiled.append(arguments) or original(*arguments)
    start = threading.Barrier(16)

    def work(index):
        x = gpu.array(np.full(100, index, "float32"))
        start.wait()
        return add(x, x).host[-1]

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(work, range(16))) == list(range(0, 32, 2))
    assert len(compiled) == 1
    assert [entry.call for entry in gpu.journal()].count(gpu.load_call) == 1


def test_large_shared_memory_works_in_a_second_context_and_on_a_second_device(cuda):
    for device in (0, 0, 1):
        with cuda.current(cuda.create_context(device)):
            hungry(*hungry_arguments(cuda, device))
    launches = cuda.launches()
    assert [launch.device for launch in launches] == [0, 0, 1]
    assert all(launch.shared > 100_000 for launch in launches)
    assert cuda.live().modules == 1


def test_a_warm_call_asks_the_driver_only_where_it_is(cuda):
    x, y, _ = vectors(cuda)
    with cuda.current(cuda.create_context()):
        add(x, y)
        cuda.journal()
        add(x, y)
    assert [entry.call for entry in cuda.journal()] == ["cuCtxGetCurrent", "cuCtxGetDevice", "cuLaunchKernelEx"]


def test_each_device_gets_code_for_its_own_capability(cuda):
    cuda.configure(capability0=86)
    for device in (0, 1, 0):
        x, y, total = vectors(cuda, device)
        assert_array_equal(add(x, y).host, total)
    first, second, third = (launch.handle for launch in cuda.launches())
    assert first == third != second


def test_hip_keeps_one_module_for_each_device(hip, tmp_path):
    path = saved(tmp_path, add, hip)
    for device in (0, 1, 0, 1):
        x, y, total = vectors(hip, device)
        assert_array_equal(add(x, y).host, total)
        assert_array_equal(tw.load(path).add(x, y).host, total)
    calls = hip.journal()
    assert [entry.device for entry in calls if entry.call == "hipModuleLoadData"] == [0, 1]
    assert len({(entry.device, entry.handle, entry.threads) for entry in calls if hasattr(entry, "kernel")}) == 2
    assert calls[-2].threads == 4 * 64


def test_a_stream_of_a_green_context_runs_in_that_context(cuda):
    x, y, total = vectors(cuda)
    stream = cuda.create_stream(context := cuda.create_context(), green=True)
    assert_array_equal(call(add.handle, x, y, stream=stream), total)
    assert [(launch.context, launch.stream) for launch in cuda.launches()] == [(context, stream)]


@pytest.mark.parametrize(
    ("built", "device", "runs"), [(87, 89, False), (86, 87, False), (87, 87, True), (86, 89, True)]
)
def test_a_tegra_shares_binaries_with_no_other_device(cuda, tmp_path, built, device, runs):
    cuda.configure(capability0=device)
    tw.save(tmp_path / "add.twb", [add.prepare(VECTOR, VECTOR, targets=f"cuda:{built}")])
    x, y, total = vectors(cuda)
    with contextlib.nullcontext() if runs else pytest.raises(tw.NoPlanError, match=f"built for cuda:{built}"):
        assert_array_equal(tw.load(tmp_path / "add.twb").add(x, y).host, total)


def test_a_warm_call_takes_no_memory_from_the_system_after_a_synchronisation(gpu):
    x, y, _ = vectors(gpu)
    for _ in range(3):
        gpu.journal()
        call(add_twice.handle, x, y)
        _native.Session(gpu.device_type, 0, 0).synchronize()
    assert [entry.from_system for entry in gpu.journal() if hasattr(entry, "from_system")] == [0, 0]


def test_a_threshold_that_the_program_gave_the_pool_is_kept(cuda):
    _native.Session(cuda.device_type, 0, 0)
    pool, threshold = ctypes.c_void_p(), ctypes.c_uint64(4096)
    cuda._library.cuDeviceGetDefaultMemPool(ctypes.byref(pool), 0)
    cuda._library.cuMemPoolSetAttribute(pool, 4, ctypes.byref(threshold))
    call(add.handle, *vectors(cuda)[:2])
    cuda._library.cuMemPoolGetAttribute(pool, 4, ctypes.byref(threshold))
    assert threshold.value == 4096
