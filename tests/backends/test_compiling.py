"""Compiles that do not depend on each other run side by side."""

import threading

import numpy as np
import pytest
import triton
import triton.language as tl

import tilewright as tw
from tilewright.backends.compiler import WORKERS
from tilewright.backends.registry import backend_named


@triton.jit
def fill_kernel(out, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1.0)


@pytest.mark.skipif(WORKERS < 2, reason="needs two processors")
def test_the_candidates_of_a_tuning_compile_at_the_same_time(cold_cache, monkeypatch):
    backend, both = backend_named("cpu"), threading.Barrier(2, timeout=60)
    compile_one, met = backend.compile, []

    def compile_beside_the_other(source, target):
        if source.kernel is fill_kernel:
            met.append(both.wait())
        return compile_one(source, target)

    @tw.function
    def fill(out):
        block = tw.choose("block", (16, 32))
        fill_kernel[(out.numel() // block,)](out, block)

    monkeypatch.setattr(backend, "compile", compile_beside_the_other)
    fill(out := np.zeros(64, "f"))
    assert sorted(met) == [0, 1] and out.all()
