"""Tensor maps, scratch, clusters, cooperative and dependent launch, warp specialisation and Gluon."""

import contextlib
from ctypes import byref, c_size_t, c_uint8, c_void_p

import numpy as np
import pytest
import torch
from c_library import opened
from gpu import c_api, driver, hopper
from gpu.functions import whole_numbers

import tilewright as tw

SIZE = 1680  # no tile divides it, and there are more tiles than multiprocessors
LEFT, RIGHT = whole_numbers((SIZE, SIZE), 0, "float16"), whole_numbers((SIZE, SIZE), 1, "float16")


@pytest.fixture(autouse=True)
def _needs_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(params=hopper.REFERENCES, ids=lambda body: body.__name__)
def body(request):
    return request.param


def expect(body, found, left=LEFT):
    expected = hopper.REFERENCES[body](left.astype("float32"), RIGHT.astype("float32"))
    assert np.array_equal(found, expected), f"{np.count_nonzero(found != expected)} elements differ"


def tensors():
    return [torch.from_numpy(array).cuda() for array in (LEFT, RIGHT, LEFT * np.nan)]


@contextlib.contextmanager
def arrays():
    with driver.Array(LEFT) as a, driver.Array(RIGHT) as b, driver.Array(LEFT * np.nan) as out:
        yield a, b, out


def test_it_is_right_from_python_and_in_a_pytorch_graph(body):
    function, graph, (a, b, out) = tw.function(body), torch.cuda.CUDAGraph(), tensors()
    function(a, b, out)
    expect(body, out.cpu().numpy())
    with torch.cuda.graph(graph):
        function(a, b, out)
    function(*tensors())  # a graph must have its own copy of each tensor map
    for left in (-LEFT, LEFT):
        a.copy_(torch.from_numpy(left))
        graph.replay()
        expect(body, out.cpu().numpy(), left)


def test_a_prepared_bundle_is_right_from_c_in_two_contexts_and_in_their_graphs(body, tmp_path):
    matrix = tw.Spec((SIZE, SIZE), "float16")
    tw.save(tmp_path / "ops.twb", [tw.function(body).prepare(matrix, matrix, matrix, targets=["cuda:90"])])

    def check(function, context):
        with driver.inside(context), driver.new_stream() as stream, arrays() as (a, b, out):
            c_api.call(function, a, b, out, stream=stream)
            expect(body, out.read())
            with driver.captured(stream, lambda: c_api.call(function, a, b, out, stream=stream)) as graph:
                a.write(-LEFT)
                driver.replay(graph, stream)
            expect(body, out.read(), -LEFT)

    with opened(tmp_path / "ops.twb", body.__name__) as function, driver.new_context() as second:
        check(function, driver.primary_context())
        check(function, second)


def test_a_dependent_launch_becomes_a_programmatic_edge_of_a_graph(stream):
    function = tw.function(hopper.dependent_add).handle
    with (
        arrays() as given,
        driver.captured(stream, lambda: c_api.call(function, *given, stream=stream)) as graph,
    ):
        starts, ends, count = (c_void_p * 8)(), (c_void_p * 8)(), c_size_t(8)
        edges = (c_uint8 * 8 * 8)()  # the third byte of a CUgraphEdgeData is its type
        driver.cu("cuGraphGetEdges_v2", graph, starts, ends, edges, byref(count))
    assert sum(edge[2] for edge in edges[: count.value]) == 1


def test_a_cooperative_grid_that_cannot_be_resident_is_an_error_and_the_next_call_works():
    @tw.function
    def spread(a, b, out, programs):
        hopper.dependent_kernel[(programs,)](a, b, out, a.numel(), launch_cooperative_grid=True)

    a, b, out = (tensor[0] for tensor in tensors())
    with pytest.raises(tw.DeviceError, match="CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE"):
        spread(a, b, out, 100_000)
    spread(a, b, out, 2)
    assert torch.equal(out, a.flip(0) + b)
