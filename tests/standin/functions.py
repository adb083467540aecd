"""Host code that the stand-in tests share. Each test runs in its own fork, so it finds these with no plans."""

import numpy as np
import triton
import triton.language as tl

import tilewright as tw

VECTOR = tw.Spec((tw.Dim("n", max=2**20),), "float32")


@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=["x", "y", "out"])
def played_add(x, y, out, n, BLOCK: tl.constexpr):
    """The stand-in knows this kernel by name, and adds as it would."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index, index < n) + tl.load(y + index, index < n), index < n)


@tw.function
def add(x, y):
    tw.require(x.shape == y.shape, "sizes differ")
    out = tw.empty_like(x)
    played_add[(triton.cdiv(x.numel(), 1024),)](x, y, out, x.numel(), 1024)
    return out


@tw.function
def add_twice(x, y):
    """Two launches, a temporary and a result."""
    return add(add(x, y), y)


@tw.function
def tuned_add(x, y):
    out, block = tw.empty_like(x), tw.choose("block", (512, 1024))
    played_add[(triton.cdiv(x.numel(), block),)](x, y, out, x.numel(), block)
    return out


@triton.jit
def gather_kernel(x, order, out, N: tl.constexpr):
    """A gather across warps goes through shared memory, which must hold all N elements."""
    few = tl.arange(0, 1024)
    tl.store(out + few, tl.gather(tl.load(x + tl.arange(0, N)), tl.load(order + few), 0))


@tw.function
def hungry(x, order):
    """Needs 128 KiB of shared memory."""
    gather_kernel[(1,)](x, order, x, 16384, num_warps=32)


def hungry_arguments(machine, device=0):
    return machine.array(np.zeros(16384), device), machine.array(np.zeros(1024, "int32"), device)


def vectors(machine, device=0, size=2500):
    """Two arrays, and their sum."""
    x, y = np.arange(size, dtype="float32"), np.full(size, 0.5 + device, "float32")
    return machine.array(x, device), machine.array(y, device), x + y


def saved(folder, function, machine, *specs):
    function.prepare(*(specs or (VECTOR, VECTOR)), targets=[machine.target])
    tw.save(folder / "saved.twb", [function])
    return folder / "saved.twb"
