"""Each array library's stream and device are honoured. Small imitations play CuPy and JAX."""

import contextlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from abuse.manifests import RELEASED
from numpy.testing import assert_array_equal
from standin.foreign import ForeignArray

import tilewright as tw

_MANAGED = 13


class CuPyDevice(contextlib.nullcontext):
    def __init__(self, number):
        super().__init__()
        self.id = number


class CuPyArray:
    def __init__(self, values, exported_device, number=0):
        self.memory, self.device = ForeignArray(np.float32(values), exported_device), CuPyDevice(number)

    def __dlpack__(self, stream):
        assert stream == -1
        return self.memory.__dlpack__()


class JaxArray(ForeignArray):
    """Its values arrive only when it is waited for."""

    def block_until_ready(self):
        self.host[:] = 5
        return self


def play_cupy(stream):
    cuda = SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=stream))
    sys.modules["cupy"] = SimpleNamespace(ndarray=CuPyArray, cuda=cuda)


def ordering(machine):
    """The launches and the waits since the last look, each with its stream."""
    calls = [entry for entry in machine.journal() if hasattr(entry, "kernel") or "StreamSynchronize" in entry.call]
    return [("launch" if hasattr(entry, "kernel") else "wait", entry.stream) for entry in calls]


def test_a_call_follows_a_second_library_s_stream_and_ends_before_that_goes_on(gpu):
    play_cupy(stream := gpu.create_stream(gpu.create_context()))
    add_into = tw.load(RELEASED).add_into
    own, other = CuPyArray([1, 2], (gpu.device_type, 0)), gpu.array(np.float32([3, 4]))
    add_into(own, own, own)
    assert ordering(gpu) == [("launch", stream)]
    add_into(own, other, other)
    assert ordering(gpu) == [("wait", 0), ("launch", stream), ("wait", stream)]
    add_into(other, own, own)
    assert ordering(gpu) == [("wait", stream), ("launch", 0), ("wait", 0)]


def test_two_libraries_on_one_stream_need_no_wait(gpu):
    play_cupy(0)
    own, other = CuPyArray([1, 2], (gpu.device_type, 0)), gpu.array(np.float32([3, 4]))
    tw.load(RELEASED).add_into(own, other, other)
    assert ordering(gpu) == [("launch", 0)]


def test_a_capture_takes_two_libraries_without_a_wait_unless_only_the_second_captures(gpu):
    play_cupy(stream := gpu.create_stream(gpu.create_context()))
    add_into = tw.load(RELEASED).add_into
    own, other = CuPyArray([1, 2], (gpu.device_type, 0)), gpu.array(np.float32([3, 4]))
    with gpu.capturing(stream):
        add_into(own, other, other)
        with pytest.raises(tw.ArgumentError, match="CuPyArray.* is being captured"):
            add_into(other, own, own)
    assert ordering(gpu) == [("launch", stream)]


def test_managed_memory_runs_on_its_own_device_though_dlpack_says_0(cuda):
    play_cupy(0)
    managed = CuPyArray([1, 2], (_MANAGED, 0), number=1)
    tw.load(RELEASED).add_into(managed, managed, managed)
    assert [launch.device for launch in cuda.launches()] == [1]


def test_a_jax_array_is_waited_for_is_never_written_and_is_let_go_only_after_the_call(cuda):
    sys.modules["jax"] = SimpleNamespace(Array=JaxArray)
    add_into = tw.load(RELEASED).add_into
    pending, out = JaxArray(np.zeros(2, "f"), (cuda.device_type, 0)), cuda.array(np.zeros(2, "f"))
    add_into(pending, pending, out)
    assert_array_equal(out.host, [10, 10])
    assert ordering(cuda) == [("launch", 0), ("wait", 0)]
    with pytest.raises(tw.ArgumentError, match="out is read-only"):
        add_into(out, out, pending)
