"""Where a C caller's results and temporaries come from."""

import math
from ctypes import c_size_t, c_void_p

import numpy as np
import pytest
from gpu import c_api, driver, functions

import tilewright as tw

LEFT, RIGHT = functions.whole_numbers(70_001, 0), functions.whole_numbers(70_001, 1)
add_twice = tw.function(functions.add_twice)


@pytest.fixture
def inputs(stream):
    with driver.Array(LEFT) as x, driver.Array(RIGHT) as y:
        yield x, y


def read(result):
    return driver.download(result.data, result.shape[: result.ndim], "float32")


def test_the_stream_ordered_allocator_holds_a_result_until_it_is_released(stream, inputs):
    before = driver.pool_bytes()
    with c_api.result_of(add_twice.handle, *inputs, stream=stream) as result:
        np.testing.assert_array_equal(read(result), LEFT + 2 * RIGHT)
        assert LEFT.nbytes <= driver.pool_bytes() - before < 2 * LEFT.nbytes
    c_api.call(add_twice.handle, *inputs, stream=stream)
    assert driver.pool_bytes() == before


def test_a_callers_allocator_provides_the_result_and_the_workspace(stream, inputs):
    live, streams, before = {}, set(), driver.pool_bytes()

    def allocate(context, wanted, is_result, on_stream, data, handle):
        size = math.prod(wanted[0].shape[: wanted[0].ndim]) * (wanted[0].dtype >> 8 & 255) // 8
        data[0] = driver.made_by("cuMemAlloc_v2", c_size_t(size))
        live[data[0]] = "result" if is_result else "workspace"
        streams.add(on_stream)
        return 0

    def release(context, data, handle, on_stream):
        driver.cu("cuStreamSynchronize", c_void_p(on_stream))
        driver.cu("cuMemFree_v2", c_void_p(data))
        released.append(live.pop(data))

    released, allocator = [], c_api.Allocator(None, c_api.Allocate(allocate), c_api.Release(release))
    with c_api.result_of(add_twice.handle, *inputs, stream=stream, allocator=allocator) as result:
        np.testing.assert_array_equal(read(result), LEFT + 2 * RIGHT)
        assert live == {result.data: "result"}
        assert driver.pool_bytes() == before
    assert (released, streams) == (["workspace", "result"], {stream.value})


def test_a_graph_owns_the_result_and_the_temporary_of_a_captured_call(stream, inputs):
    def work():
        with c_api.result_of(add_twice.handle, *inputs, stream=stream) as result:
            driver.cu("cuMemcpyAsync", c_void_p(out.address), c_void_p(result.data), c_size_t(LEFT.nbytes), stream)

    with driver.Array(LEFT * np.nan) as out, driver.captured(stream, work) as graph:
        for scale in (1, 3):
            inputs[0].write(scale * LEFT)
            driver.replay(graph, stream)
            np.testing.assert_array_equal(out.read(), scale * LEFT + 2 * RIGHT)
