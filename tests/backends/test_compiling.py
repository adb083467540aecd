"""Compiles that do not depend on each other run side by side."""

import os
import threading

import numpy as np
import pytest
import triton
import triton.language as tl

import tilewright as tw
from tilewright.backends import compiler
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


@triton.jit(do_not_specialize_on_alignment=["out"])
def number_kernel(out, NUMBER: tl.constexpr, SALT: tl.constexpr):
    tl.static_assert(NUMBER != 13, "unlucky")
    tl.store(out, NUMBER)


@pytest.fixture
def prepare_numbers(cold_cache, monkeypatch, tmp_path, request):
    """Prepares a binary for each number up to the last. Returns the function, and the process that made each binary."""
    backend, parent = backend_named("cpu"), os.getpid()
    compile_one = backend.compile
    monkeypatch.setattr(compiler, "WORKERS", 2)

    def prepare(last, crashes_at=None, target="cpu"):
        def compile_and_sign(source, target):
            if source.arguments[1].value == crashes_at and os.getpid() != parent:
                os._exit(1)
            with open(tmp_path / "makers", "a") as file:
                print(os.getpid(), file=file)
            return compile_one(source, target)

        monkeypatch.setattr(backend, "compile", compile_and_sign)
        (tmp_path / "makers").touch()
        function = tw.function(lambda out, number, salt: number_kernel[(1,)](out, number, salt))
        function.prepare(tw.Spec((1,), "int32"), tw.Dim("number", max=last), request.node.name, targets=target)
        for number in range(1, last + 1) if target == "cpu" else ():
            function(out := np.zeros(1, "int32"), number, request.node.name)
            assert out == number
        return list(map(int, (tmp_path / "makers").read_text().split()))

    return prepare


def test_prepare_compiles_many_binaries_in_several_processes(prepare_numbers, cold_cache):
    makers = prepare_numbers(8)
    assert len(makers) == 8 and len(set(makers)) == 2 and os.getpid() not in makers
    assert len(list(cold_cache.glob("binaries/*"))) == 8
    for thread in threading.enumerate():
        if thread.name == "tilewright-worker":
            thread.join()
    assert not any(os.path.exists(f"/proc/{maker}") for maker in makers)


def test_a_few_binaries_start_no_process(prepare_numbers):
    assert prepare_numbers(3) == [os.getpid()] * 3


def test_the_work_of_a_process_that_dies_is_done_all_the_same(prepare_numbers):
    makers = prepare_numbers(8, crashes_at=2)
    assert len(makers) == 8 and os.getpid() in makers


def test_an_error_in_another_process_names_its_lines(prepare_numbers):
    with pytest.raises(tw.CompileError, match=r"(?s)test_compiling.py:\d+: cannot compile.*unlucky.*static_assert"):
        prepare_numbers(13)


@pytest.mark.parametrize("target", ["cuda:90", "hip:gfx942"])
def test_processes_compile_for_a_gpu_after_their_parent_has(prepare_numbers, cold_cache, target):
    prepare_numbers(1, target=target), prepare_numbers(9, target=target)
    assert len(list(cold_cache.glob("binaries/*"))) == 9
