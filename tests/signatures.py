"""Kernels with every kind of parameter, and a way to compile one for a target and look inside."""

import ml_dtypes
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor

import tilewright as tw
from tilewright.backends import compiler
from tilewright.backends.registry import backend_named

# A value for each parameter of `scalars_kernel`, and the NumPy type that holds the same bytes.
SCALARS = {
    "flag": (True, "bool"),
    "i8": (-128, "int8"),
    "u8": (255, "uint8"),
    "i16": (-300, "int16"),
    "u16": (65535, "uint16"),
    "i32": (-1, "int32"),
    "u32": (2**32 - 1, "uint32"),
    "i64": (2**40, "int64"),
    "u64": (2**63 + 2048, "uint64"),
    "fp16": (1.5, "float16"),
    "bf16": (1.5, ml_dtypes.bfloat16),
    "whole": (2.0, "float32"),
    "fp32": (0.1, "float32"),
    "fp64": (0.1, "float64"),
}


@triton.jit
def scalars_kernel(
    out, flag, i8: tl.int8, u8: tl.uint8, i16: tl.int16, u16: tl.uint16, i32, u32: tl.uint32, i64, u64,
    fp16: tl.float16, bf16: tl.bfloat16, whole, fp32, fp64: tl.float64,
):  # fmt: skip
    numbers = (flag, i8, u8, i16, u16, i32, u32, i64, u64, fp16, bf16, whole, fp32, fp64)
    for index in tl.static_range(14):
        tl.store(out + index, numbers[index].to(tl.float64))


@triton.jit
def copy_kernel(column, source, sink):
    """The integer in front leaves a gap before the first tensor map."""
    row = 32 * tl.program_id(0)
    sink.store([row, column - 7], source.load([row, column - 7]))


# Later versions of Triton have renamed these.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.jit
def gluon_copy_kernel(source, sink):
    tile = gl.allocate_shared_memory(source.dtype, source.block_type.shape, source.layout)
    arrived = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(arrived, count=1)
    mbarrier.expect(arrived, source.block_type.nbytes)
    tma_load(source, [32 * gl.program_id(0), 0], arrived, tile)
    mbarrier.wait(arrived, phase=0)
    mbarrier.invalidate(arrived)
    tma_store(sink, [32 * gl.program_id(0), 0], tile)
    tma.store_wait(0)


def gluon_copy(x, out):
    layout = gl.NVMMASharedLayout.get_default_for([32, 64], gl.float16)
    source, sink = (GluonDescriptor.from_tensor(tensor, [32, 64], layout) for tensor in (x, out))
    gluon_copy_kernel[(triton.cdiv(x.shape[0], 32),)](source, sink)


class _Found(Exception):
    pass


def first_source(monkeypatch, host, *specs, target):
    """The most specialised source that `prepare` would compile for the host code's first launch, and its target."""

    def stop(source, target):
        raise _Found(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(compiler, "submit", stop)
        try:
            tw.function(host).prepare(*specs, targets=[target])
        except _Found as found:
            return found.args
    raise AssertionError("nothing was launched")


def compiled(monkeypatch, host, *specs, target):
    """Its binary, and what each of Triton's stages made."""
    source, target = first_source(monkeypatch, host, *specs, target=target)
    return backend_named(target.backend).compile_with_stages(source, target)
