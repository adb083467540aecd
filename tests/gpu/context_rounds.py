"""Launches from 8 threads while contexts come and go. It runs in a process of its own, to watch its memory."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import ml_dtypes
import numpy as np
import sample_kernels as kernels
from c_library import opened
from gpu import c_api, driver
from gpu.functions import add_twice, whole_numbers

import tilewright as tw

THREADS, SIZE = 8, 45_327


def _resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def run(path, rounds):
    """After each round: the bytes that are resident on the host, free on the device, and taken from its pool."""
    fresh, allocating = tw.function(kernels.add_into), tw.function(add_twice)
    vector = tw.Spec((SIZE,), "bfloat16")
    saved = tw.function(kernels.add_into).prepare(vector, vector, vector, targets=[driver.target()])
    tw.save(path, [saved])
    kept, together = tw.load(path).add_into, Barrier(THREADS, timeout=60)

    def launch(context, seed):
        left, right = (whole_numbers(SIZE, (seed, side), ml_dtypes.bfloat16) for side in (0, 1))
        with (
            driver.inside(context),
            driver.new_stream() as stream,
            driver.Array(left) as x,
            driver.Array(right) as y,
            driver.Array(left) as out,
            opened(path, "add_into") as reopened,
        ):
            together.wait()
            for call in (
                lambda: fresh(x, y, out),
                lambda: kept(x, y, out),
                lambda: tw.load(path).add_into(x, y, out),
                lambda: c_api.call(fresh.handle, x, y, out, stream=stream),
                lambda: c_api.call(reopened, x, y, out),
            ):
                out.write(np.nan)
                call()
                assert np.array_equal(out.read(), left + right)
                assert driver.current_context() == context.value
            with c_api.result_of(allocating.handle, x, y, stream=stream) as result:
                assert np.array_equal(driver.download(result.data, SIZE, left.dtype), left + right + right)
            driver.cu("cuStreamSynchronize", stream)

    first, readings = driver.primary_context(), []
    with ThreadPoolExecutor(THREADS) as pool:

        def launch_in(*contexts):
            for context in contexts:
                list(pool.map(launch, [context] * THREADS, range(THREADS)))

        for _ in range(rounds):
            launch_in(first)
            with driver.new_context() as second:
                launch_in(second)
            with driver.new_context() as third:
                launch_in(third, first)
            with driver.inside(first):
                taken = driver.pool_bytes()
                readings.append((_resident_bytes(), driver.free_bytes(), taken))
    return readings
