"""Bad input and a failing driver each give an error, launch nothing they should not, and leave the process sound."""

import collections
import dataclasses
import itertools
import secrets

import numpy as np
import pytest
import triton
from abuse.manifests import RELEASED
from c_library import Failure, opened
from numpy.testing import assert_array_equal
from seed import EVERYTHING
from standin.foreign import ForeignArray, call, finish_call, start_call
from standin.functions import VECTOR, add, add_twice, hungry, hungry_arguments, played_add, saved, vectors
from standin.server import in_fork

import tilewright as tw
from tilewright.store.bundle import Contents

_DEVICE, _MEMORY = 6, 7
_CLEANUP = {
    "cuCtxPopCurrent_v2",
    "cuMemFreeAsync",
    "cuEventDestroy_v2",
    "hipSetDevice",
    "hipFreeAsync",
    "hipEventDestroy",
}
# These only load a kernel early, or set up the memory pool.
_FOR_SPEED = ("KernelGetFunction", "DefaultMemPool", "MemPoolGetAttribute", "MemPoolSetAttribute", "StreamIsCapturing")


class _NoCallLeft(Exception):
    pass


def _fail_each_call(machine, attempt, recover):
    """Runs `attempt` in a new fork for each driver call that it makes, with that call failing. Returns how many."""

    def trial(nth):
        before, error = machine.thread_state(), None
        machine.fail(nth=nth)
        try:
            attempt()
        except (Failure, tw.Error) as raised:
            error = raised
        machine.fail(nth=0)
        calls = machine.journal()
        if len(calls) < nth:
            assert error is None, error
            raise _NoCallLeft
        name = calls[nth - 1].call
        assert (error is None and (name in _CLEANUP or name.endswith(_FOR_SPEED))) or f"{name} returned" in str(
            error
        ), (name, error)
        if isinstance(error, Failure):
            assert error.status == (_MEMORY if "alloc" in name.lower() else _DEVICE)
            assert name == machine.launch_call or not any(hasattr(entry, "kernel") for entry in calls)
        assert machine.thread_state() == before, name
        assert (machine.live().allocations, machine.live().events) == (0, 0), name
        recover()
        machine.journal()
        assert machine.live().modules == 1, name

    for nth in itertools.count(1):
        failure = in_fork(lambda nth=nth: trial(nth))
        if failure.endswith("_NoCallLeft\n"):
            return nth - 1
        assert not failure, failure


@pytest.mark.parametrize("place", ["another device", "current context", "stream"])
def test_whichever_driver_call_fails_nothing_leaks_and_the_next_call_works(gpu, tmp_path, place):
    x, y, total = vectors(gpu, device=1)
    context = gpu.create_context(1)
    stream = gpu.create_stream(context) if place == "stream" else None

    current = context if place == "current context" else gpu.create_context(0)
    with opened(saved(tmp_path, add_twice, gpu), "add_twice") as handle, gpu.current(current):
        count = _fail_each_call(
            gpu,
            lambda: start_call(handle, x, y, stream=stream, keep=False),
            lambda: assert_array_equal(call(handle, x, y, stream=stream), total + y.host),
        )
    assert count >= 12


@pytest.mark.parametrize("own_stream", [False, True])
def test_whichever_driver_call_fails_while_results_are_released_they_are_freed(gpu, own_stream):
    x, y, _ = vectors(gpu, device=1)
    stream = gpu.create_stream(gpu.create_context(1)) if own_stream else None
    for nth in itertools.count(1):
        results, before = start_call(add.handle, x, y, stream=stream), gpu.thread_state()
        gpu.journal()
        gpu.fail(nth=nth)
        finish_call(results)
        assert (gpu.live().allocations, gpu.thread_state()) == (0, before), nth
        if len(gpu.journal()) < nth:
            break
    assert nth > 4


def test_whichever_step_of_opting_in_to_shared_memory_fails_the_next_call_opts_in(cuda, tmp_path):
    specs = tw.Spec((16384,), "float64"), tw.Spec((1024,), "int32")
    arguments = hungry_arguments(cuda)
    function = tw.load(saved(tmp_path, hungry, cuda, *specs)).hungry
    assert _fail_each_call(cuda, lambda: function(*arguments), lambda: function(*arguments)) >= 20


def test_whichever_driver_call_fails_for_a_launch_with_every_capability_the_next_call_works(cuda):
    x = cuda.array(np.zeros((64, 64), "float16"))
    function = tw.load(RELEASED).tiles
    assert _fail_each_call(cuda, lambda: function(x, 32, 1.5), lambda: function(x, 32, 1.5)) >= 20


def test_whichever_driver_call_fails_during_tuning_nothing_leaks_and_the_next_call_works(gpu):
    """It takes the first two and the last call of each name; with TILEWRIGHT_TEST_ALL=1, all."""
    x, y, total = vectors(gpu, size=4096)

    def untuned():
        def body(x, y):
            block = tw.choose("block", (512, 1024))
            played_add[(triton.cdiv(x.numel(), block),)](x, y, x, x.numel(), block)

        body.__name__ = f"body_{secrets.token_hex()}"
        return tw.function(body), gpu.array(x.host.copy())

    for _ in range(2):  # the first also loads the kernels
        function, sum_so_far = untuned()
        function(sum_so_far, y)
        names = collections.Counter(entry.call for entry in gpu.journal())
    assert len(names) >= 12
    for name, count in names.items():
        for nth in range(1, count + 1) if EVERYTHING else {1, min(2, count), count}:
            (function, sum_so_far), before = untuned(), gpu.thread_state()
            gpu.fail(name, nth)
            try:
                function(sum_so_far, y)
            except tw.DeviceError as error:
                assert f"{name} returned" in str(error)
                function(sum_so_far, y)
            assert sum(hasattr(entry, "failed") for entry in gpu.journal()) == 1, (name, nth)
            assert (gpu.live().allocations, gpu.live().events, gpu.thread_state()) == (0, 0, before), (name, nth)
            assert_array_equal(sum_so_far.host, total)


def test_a_failed_load_or_launch_names_the_kernel_and_the_driver_call(gpu):
    x, y, total = vectors(gpu)
    gpu.fail(gpu.load_call)
    with pytest.raises(tw.DeviceError, match=f"add: cannot load played_add: {gpu.load_call} .*failed on demand"):
        add(x, y)
    gpu.fail(gpu.launch_call)
    with pytest.raises(tw.DeviceError, match=f"add: played_add failed: {gpu.launch_call} .*failed on demand"):
        add(x, y)
    assert_array_equal(add(x, y).host, total)


def test_a_device_that_does_not_exist_is_an_error(gpu):
    x = vectors(gpu)[0].host
    for device in (2, -1, 64):
        with pytest.raises(tw.DeviceError, match=f"no device {gpu.name}:{device}; the driver has 2"):
            add(gpu.array(x, device), gpu.array(x, device))
    with pytest.raises(tw.DeviceError, match="no driver for DLPack device type 7"):
        add(ForeignArray(x, (7, 0)), ForeignArray(x, (7, 0)))


def test_a_bundle_runs_only_on_devices_that_can_run_its_target(cuda, tmp_path):
    cuda.configure(capability0=86)
    add.prepare(VECTOR, VECTOR, targets=["cuda:80"])
    tw.save(tmp_path / "old.twb", [add])
    function = tw.load(tmp_path / "old.twb").add
    x, y, total = vectors(cuda, device=0)
    assert_array_equal(function(x, y).host, total)
    with pytest.raises(tw.NoPlanError, match="built for cuda:80, and this device runs cuda:90"):
        function(*vectors(cuda, device=1)[:2])


def test_a_driver_older_than_the_binary_needs_is_refused_before_loading(gpu):
    gpu.configure(version=11080)
    with pytest.raises(tw.DeviceError, match=r"played_add needs driver version \d+ or later, but .* has 11080"):
        add(*vectors(gpu)[:2])
    assert gpu.live().modules == 0


def test_bad_arguments_reach_no_kernel(gpu, tmp_path):
    function = tw.load(saved(tmp_path, add, gpu)).add
    x, y, _ = vectors(gpu)
    halves = gpu.array(x.host, dtype="float16")
    with pytest.raises(tw.NoPlanError, match=r"(?s)x: float16\[2500\].*x: 1-D float32"):
        function(halves, halves)
    with pytest.raises(tw.ArgumentError, match="y is missing"):
        function(x)
    with pytest.raises(tw.ArgumentError, match="y is a set"):
        function(x, set())
    with pytest.raises(tw.RefusedError, match="sizes differ"):
        add(x, y[1:])
    with pytest.raises(Failure, match="takes 2 arguments but was given 3"):
        call(function.handle, x, y, 3)
    assert not gpu.launches()


@tw.function
def _two_grids(x, columns, rows):
    played_add[(1,)](x, x, x, 1, 1024)
    played_add[(columns, rows)](x, x, x, 1, 1024)


def test_a_bad_grid_in_the_second_launch_stops_the_first(gpu):
    x = gpu.array([1], dtype="float32")
    for grid in ((-1, 1), (1, -1), (2**31, 1), (1, 65536), (2**32 + 1, 1), (0, -1)):
        with pytest.raises(tw.LimitError, match=rf"the grid of played_add is \({grid[0]}, {grid[1]}, 1\)"):
            _two_grids(x, *grid)
    assert not gpu.launches()
    _two_grids(x, 3, 65535)
    _two_grids(x, 3, 0)
    assert [launch.grid for launch in gpu.launches()] == [[1, 1, 1], [3, 65535, 1], [1, 1, 1]]


def test_hip_refuses_a_grid_of_2_to_the_32_threads(hip):
    x = hip.array([1], dtype="float32")
    with pytest.raises(tw.LimitError, match="4294967296 threads in a grid"):
        _two_grids(x, 2**24, 1)
    assert not hip.launches()
    _two_grids(x, 2**24 - 1, 1)


def test_an_empty_tensor_gives_an_empty_result_with_no_launch_or_allocation(gpu):
    empty = gpu.array(np.zeros(0, "float32"))
    assert add_twice(empty, empty).host.shape == (0,)
    assert call(add_twice.handle, empty, empty).shape == (0,)
    assert not [entry for entry in gpu.journal() if hasattr(entry, "stream")]


def test_a_kernel_that_does_not_fit_the_device_is_refused(cuda):
    cuda.configure(capability0=86, kernel_threads=64)
    with pytest.raises(tw.LimitError, match="needs 131072 bytes of shared memory, and cuda:86 has 101376"):
        hungry(*hungry_arguments(cuda))
    with pytest.raises(tw.DeviceError, match="128 threads but its registers allow 64"):
        add(*vectors(cuda)[:2])
    assert not cuda.launches()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"symbol": "absent"}, tw.DeviceError, "cannot load absent"),
        ({"image": bytes(100)}, tw.DeviceError, "cannot load played_add"),
        ({"threads": 0}, tw.BundleError, "threads"),
        ({"threads": 2048}, tw.LimitError, "2048 threads in a block"),
        ({"shared_bytes": 2**20}, tw.LimitError, "1048576 bytes of shared memory"),
        ({"cluster": 17}, tw.BundleError, "cluster"),
        ({"writes": (3,)}, tw.BundleError, "does not match its operand"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_invalid_metadata_is_an_error_and_not_a_launch(gpu, tmp_path, change, error, message):
    path = saved(tmp_path, add, gpu)
    contents = Contents.unpack(path.read_bytes())
    for name, binary in contents.binaries.items():
        fields = change if "image" in change else {"metadata": dataclasses.replace(binary.metadata, **change)}
        contents.binaries[name] = dataclasses.replace(binary, **fields)
    path.write_bytes(contents.pack())
    x, y, total = vectors(gpu)
    with pytest.raises(error, match=message):
        tw.load(path).add(x, y)
    assert not gpu.launches()
    assert_array_equal(add(x, y).host, total)
