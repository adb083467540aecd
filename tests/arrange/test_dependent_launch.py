"""A kernel may start while those before it still run. It may prefetch before it waits for them, and do nothing else."""

import functools

import numpy as np
import pytest
from arrangements import add, tiled

import tilewright as tw
from tilewright import Tensor, ops
from tilewright.arrange.host import launcher

pytestmark = pytest.mark.usefixtures("untuned")


def at_the_start(x, index, out):
    x.prefetch()
    index.source[x.offsets(0) + 64].prefetch(where=x.offsets(0) % 32 == 0)
    out.store(x + index)


def after_a_load(x, index, out):
    index.prefetch()
    x.source[index].prefetch()
    out.store(x + index)


def beside_a_raw_pointer(x, index, out):
    first = tw.language.load(x.source.data_ptr())
    x.prefetch()
    out.store(x + index + 0 * first)


@pytest.mark.parametrize(
    ("application", "target", "before", "after"),
    [
        (at_the_start, "cuda:90", 2, 0),
        (after_a_load, "cuda:90", 1, 1),
        (beside_a_raw_pointer, "cuda:90", 0, 1),
        (at_the_start, "hip:gfx942", 0, 0),
    ],
)
def test_only_prefetches_come_before_the_wait(application, target, before, after, monkeypatch):
    texts, define = [], launcher.jit_from_text
    monkeypatch.setattr(launcher, "jit_from_text", lambda text, *a, **k: texts.append(text) or define(text, *a, **k))
    kernel = tw.make(tiled, application, (Tensor(1),) * 3, kernel_name=target.replace(":", ""))
    kernel.prepare(*[tw.Spec((64,), "int32", own_memory=True)] * 3, targets=target)
    early, _, late = texts[0].rpartition("gdc_wait()")
    assert (early.count("prefetch("), late.count("prefetch(")) == (before, after)
    assert "tl.load" not in early and "tl.load" in late


def streaming(policy, x, index, out):
    out.store(index + x.load(where=x.offsets(0) > 0, other=7, eviction_policy=policy))


def test_an_eviction_policy_reaches_the_load_and_changes_no_result(device):
    kernel = tw.make(tiled, functools.partial(streaming, "evict_first"), (Tensor(1),) * 3)
    x = np.arange(100, dtype=np.int32)
    kernel(device.put(x), device.put(x), out := device.put(0 * x))
    np.testing.assert_array_equal(device.get(out), [7, *2 * x[1:]])
    assert kernel.source.count("eviction_policy='evict_first'") == 1


def test_an_unknown_eviction_policy_is_refused():
    with pytest.raises(tw.CompileError, match="eviction_policy must be"):
        tw.make(tiled, functools.partial(streaming, "first"), (Tensor(1),) * 3)


@pytest.mark.ragged
@pytest.mark.parametrize("application", [at_the_start, after_a_load])
def test_a_prefetch_changes_no_result_and_writes_nothing(application, device):
    x, index = np.arange(1000, dtype=np.int32), np.arange(-500, 500, dtype=np.int32) * 1_000_003
    kernel, arrays = tw.make(tiled, application, (Tensor(1),) * 3), [device.put(it) for it in (x, index, 0 * x)]
    kernel(*arrays)
    np.testing.assert_array_equal(device.get(arrays[2]), x + index)
    assert "writes out\n" in kernel.explain(*arrays)


def test_a_product_reads_the_weights_that_the_launch_before_it_wrote(device):
    @tw.function
    def steps(x, weight):
        sums = []
        for _ in range(8):
            ops.add(weight, 1, out=weight)
            sums.append(ops.linear(x, weight))
        return sums

    rows = 8 if device.name == "cpu" else 2048
    x, weight = device.put(np.ones((1, 2048), "f")), device.put(np.zeros((rows, 2048), "f"))
    found = np.stack([device.get(it) for sums in [steps(x, weight) for _ in range(20)] for it in sums])
    np.testing.assert_array_equal(found, np.broadcast_to(2048 * np.arange(1, 161)[:, None, None], found.shape))


def test_small_launches_that_queue_up_behind_a_large_one_each_see_all_earlier_writes(device):
    """Each program reads what another wrote, in the last launch and in earlier ones. Temporaries share memory."""
    add_reversed = tw.make(lambda a, b, out: tiled(a[::-1], b, out, size=1024), add, (Tensor(1),) * 3)

    @tw.function
    def steps(large, x):
        ops.add(large, 1, out=large)
        y = ops.add(large[-x.shape[0] :], x)
        for _ in range(15):
            add_reversed(y, x, total := tw.empty_like(x))
            x, y = y, total
        return y

    x = np.arange(8192, dtype=np.int32)
    large, given = device.put(np.zeros(x.size if device.name == "cpu" else 2**27, np.int32)), device.put(x)
    for count, found in enumerate([steps(large, given) for _ in range(20)], 1):
        a, b = x, x + count
        for _ in range(15):
            a, b = b, b[::-1] + a
        np.testing.assert_array_equal(device.get(found), b)
