import numpy as np
import pytest
import sample_kernels as kernels
from gpu import functions

import tilewright as tw

cupy = pytest.importorskip("cupy")
add_twice = tw.function(functions.add_twice)
LEFT, RIGHT = functions.whole_numbers((40, 96), 0), functions.whole_numbers((40, 96), 1)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[3:, ::2], lambda x: x[::-1]])
def test_cupy_arrays_give_cupy_results(view):
    result = add_twice(view(cupy.asarray(LEFT)), view(cupy.asarray(RIGHT)))
    assert type(result) is cupy.ndarray
    np.testing.assert_array_equal(result.get(), view(LEFT + 2 * RIGHT))


def test_a_view_of_a_result_keeps_its_memory():
    @tw.function
    def corner(x, y):
        return kernels.add(x, y)[2:, 5:].transpose(0, 1)

    x, y = cupy.asarray(LEFT), cupy.asarray(RIGHT)
    result = corner(x, y)
    corner(x, x)
    np.testing.assert_array_equal(result.get(), (LEFT + RIGHT)[2:, 5:].T)


def test_a_graph_on_cupys_current_stream_holds_the_call():
    add_into = tw.function(kernels.add_into)
    x, y = cupy.asarray(LEFT), cupy.asarray(RIGHT)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        add_into(x, y, x)
        graph = stream.end_capture()
        graph.launch()
        graph.launch()
        np.testing.assert_array_equal(x.get(), LEFT + 2 * RIGHT)
