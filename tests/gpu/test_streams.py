"""Streams of other libraries and of green contexts, and the memory pool.

A race is made certain by keeping a stream busy: a call on the wrong stream runs at once, and reads old values.
"""

import os
from ctypes import byref, c_int, c_uint, c_uint64, create_string_buffer

import numpy as np
import pytest
import sample_kernels as kernels
import torch
from gpu import c_api, driver, functions

import tilewright as tw

add, add_into = tw.function(kernels.add), tw.function(kernels.add_into)
SHAPE = 64, 64
_BUSY_CYCLES = 400_000_000  # about 0.2 s
_SM_RESOURCE, _GREEN_DEFAULT_STREAM, _NON_BLOCKING, _POOL_BYTES_RESERVED = 1, 1, 1, 5


def keep_busy(handle):
    with torch.cuda.stream(torch.cuda.ExternalStream(handle)):
        torch.cuda._sleep(_BUSY_CYCLES)


def test_pytorch_without_the_exchange_api_runs_on_its_current_stream(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TORCH_SHORTCUT", "off")
    old = type("OldTensor", (torch.Tensor,), {"__dlpack_c_exchange_api__": None})
    x, out = (torch.ones(SHAPE, device="cuda").as_subclass(old) for _ in range(2))
    add_into(x, x, out)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # it holds only what is launched on the current stream
        add_into(x, x, out)
    x.fill_(4)
    graph.replay()
    assert out.unique().tolist() == [8]


@pytest.mark.parametrize("first", ["torch", "cupy"])
def test_pytorch_and_cupy_each_busy_on_its_own_stream_do_not_race(first):
    cupy = pytest.importorskip("cupy")
    tensor, array = torch.zeros(SHAPE, device="cuda"), cupy.zeros(SHAPE, "float32")
    arguments = (tensor, array, array) if first == "torch" else (array, tensor, tensor)
    ours, theirs = torch.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
    streams = (ours.cuda_stream, theirs.ptr) if first == "torch" else (theirs.ptr, ours.cuda_stream)
    torch.cuda.synchronize()
    with torch.cuda.stream(ours), theirs:
        # The first round loads every kernel. Then the call must wait for the second library, and that for the call.
        for value, busy in enumerate((None, streams[1], streams[0]), 1):
            torch.cuda.synchronize()
            if busy:
                keep_busy(busy)
            tensor.fill_(value)
            array.fill(10 * value)
            add_into(*arguments)
            assert float(arguments[2].min()) == 11 * value


def test_cupy_s_managed_memory_is_the_gpu_s():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        x = cupy.ones(SHAPE, "float32")
    assert float(add(x, x).min()) == 2


def test_jax_s_producer_is_waited_for_and_its_consumer_waits():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU")

    @jax.jit
    def slowly(value):
        large = jax.lax.fori_loop(0, 200, lambda _, x: jax.numpy.roll(x, 1) + 1, jax.numpy.full(2**25, value))
        return large[:4096].reshape(SHAPE)

    for value in map(np.float32, (1, 2, 3)):
        x = slowly(value)
        assert float((add(x, x) + 1).min()) == 2 * (value + 200) + 1
    torch.cuda._sleep(_BUSY_CYCLES)  # on the null stream, where the call runs
    assert float((add(x, x) + 1).min()) == 407
    with pytest.raises(tw.ArgumentError, match="out is read-only"):
        add_into(x, x, x)


def test_a_stream_of_a_green_context_runs_a_call(stream):
    whole, part, groups = create_string_buffer(1024), create_string_buffer(1024), c_uint(1)  # room for a CUdevResource
    driver.cu("cuDeviceGetDevResource", 0, whole, _SM_RESOURCE)
    driver.cu("cuDevSmResourceSplitByCount", part, byref(groups), whole, None, 0, 16)
    description = driver.made_by("cuDevResourceGenerateDesc", part, 1)
    green = driver.made_by("cuGreenCtxCreate", description, 0, _GREEN_DEFAULT_STREAM)
    green_stream = driver.made_by("cuGreenCtxStreamCreate", green, _NON_BLOCKING, 0)
    try:
        with driver.Array(np.ones(SHAPE, "f")) as x:
            with c_api.result_of(tw.function(functions.add_twice).handle, x, x, stream=green_stream) as result:
                driver.cu("cuStreamSynchronize", green_stream)
                assert (driver.download(result.data, SHAPE, "f") == 3).all()
            driver.cu("cuStreamSynchronize", green_stream)
    finally:
        driver.cu("cuStreamDestroy_v2", green_stream)
        driver.cu("cuGreenCtxDestroy", green)


def test_the_pool_keeps_a_c_call_s_memory_across_a_synchronisation(stream):
    pool, reserved = driver.made_by("cuDeviceGetDefaultMemPool", 0), c_uint64()
    with driver.Array(np.ones(SHAPE, "f")) as x:
        c_api.call(tw.function(functions.add_twice).handle, x, x, stream=stream)
        driver.cu("cuStreamSynchronize", stream)
        driver.cu("cuMemPoolGetAttribute", pool, c_int(_POOL_BYTES_RESERVED), byref(reserved))
    assert reserved.value > 0
