"""Questions about the device answer for the target being traced, and leave nothing behind."""

import functools
import sys
import threading
from unittest import mock

import numpy as np
import pytest
import triton
from tracing import affine, counted

import tilewright as tw

torch = pytest.importorskip("torch")
from torch.cuda import get_device_capability  # noqa: E402

VECTOR = tw.Spec(("n",), "float32")


def answers(question, *targets):
    """What `question(x)` gives in a trace for each target."""
    found = []

    def host(x):
        found.append(question(x))
        return x

    tw.function(host).prepare(VECTOR, targets=targets)
    return found


def outcome(question):
    try:
        return question()
    except Exception as error:  # as on a machine with no GPU
        return type(error)


def test_pytorch_answers_for_each_target():
    def question(x):
        with torch.cuda.device(x.device), torch.cuda.device(x.device.index):
            torch.cuda.set_device(x.device)
            found = torch.cuda.get_device_properties(torch.cuda.current_device())
        assert get_device_capability() == (found.major, found.minor) and torch.cuda.get_device_name(0) == found.name
        assert torch.cuda.is_available() and torch.cuda.device_count() == 1
        shared = getattr(found, "shared_memory_per_block_optin", found.shared_memory_per_block)
        return found.name, found.major, found.minor, shared, found.warp_size, bool(torch.version.hip)

    assert answers(question, "cuda:86", "cuda:90", "hip:gfx942") == [
        ("NVIDIA RTX A6000", 8, 6, 101376, 32, False),
        ("NVIDIA H100", 9, 0, 232448, 32, False),
        ("AMD Instinct MI300X", 9, 4, 65536, 64, True),
    ]
    assert answers(lambda x: (torch.cuda.is_available(), torch.cuda.device_count()), "cpu") == [(False, 0)]


def test_triton_s_driver_answers_for_each_target():
    def question(x):
        driver = triton.runtime.driver.active
        found = driver.utils.get_device_properties(driver.get_current_device())
        assert driver.get_active_torch_device() == x.device == torch.device("cuda:0")
        return driver.get_current_target().arch, found["max_shared_mem"], found.get("cores", 7)

    assert answers(question, "cuda:80", "hip:gfx950") == [(80, 166912, 7), ("gfx950", 163840, 7)]


def test_the_count_of_multiprocessors_is_that_of_the_device_that_runs_the_plan(device):
    @tw.function
    def counts(x):
        by_triton = triton.runtime.driver.active.utils.get_device_properties(0)["multiprocessor_count"]
        return torch.cuda.get_device_properties(x.device).multi_processor_count, by_triton, tw.multiprocessors()

    x = torch.ones(3, device=device.name)
    counts.prepare(VECTOR, targets=["cuda:90", "cpu"])
    first, second, exact = counts(x)
    assert first == second == exact
    assert not x.is_cuda or exact == torch.cuda.get_device_properties(x.device).multi_processor_count


def test_a_figure_that_the_target_does_not_fix_is_an_error():
    with pytest.raises(tw.TraceError, match=r"test_device.py:\d+: a device's total_memory is not known for .* cuda:90"):
        answers(lambda x: torch.cuda.get_device_properties(0).total_memory, "cuda:90")


def test_other_threads_and_later_code_hear_of_the_machine():
    def machine():
        return torch.cuda.is_available(), outcome(torch.cuda.get_device_name), torch.version.hip

    def from_a_thread(x):
        thread = threading.Thread(target=lambda: found.append(machine()))
        thread.start()
        thread.join()

    before, found = machine(), []
    answers(from_a_thread, "cuda:121", "hip:gfx950")
    assert found == [before, before] and machine() == before


def test_a_module_that_host_code_imports_hears_of_the_machine(tmp_path, monkeypatch):
    (tmp_path / "asks_at_import.py").write_text("import torch\nHAS_GPU = torch.cuda.is_available()")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        found = answers(
            lambda x: __import__("asks_at_import").HAS_GPU, "cpu" if torch.cuda.is_available() else "cuda:90"
        )
    assert found == [torch.cuda.is_available()]


@functools.cache
def major():
    return outcome(lambda: torch.cuda.get_device_capability()[0])


@functools.lru_cache(maxsize=1)
def is_new():
    return major() == 12


def test_a_cache_neither_gives_a_trace_the_machine_s_answer_nor_keeps_the_target_s():
    before = major(), is_new()
    assert answers(lambda x: (major(), is_new()), "cuda:75", "cuda:120") == [(7, False), (12, True)]
    assert (major(), is_new()) == before


def test_a_cache_keeps_no_tensor_of_a_trace_and_other_caches_are_left_alone():
    @functools.cache
    def ones(count):
        return torch.ones(count)

    @functools.cache
    def scale():
        return 3.0

    host = counted(lambda x: affine(ones(4), scale(), 0))
    for _ in range(2):
        assert host(torch.zeros(1)).tolist() == [3] * 4
    assert type(ones(4)) is torch.Tensor and scale.cache_info().currsize == 1 and len(host.traces) == 1


def test_a_trace_without_pytorch_s_tensors_can_ask_too():
    host = tw.function(lambda x: triton.runtime.driver.active.get_device_capability(0))
    assert host(np.ones(1)) == (0, 0)
