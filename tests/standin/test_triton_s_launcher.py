"""We launch what Triton compiles without its launcher. Here our assumptions meet that launcher and its source."""

import re
from pathlib import Path

import pytest
import triton
import triton.language as tl
from signatures import first_source
from triton.backends.nvidia import driver as nvidia
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

import tilewright as tw
from tilewright.backends.source import Constant
from tilewright.backends.triton_compat import pipeline
from tilewright.backends.triton_compat.hooks import triton_target

HEEDED = """name num_warps num_ctas shared warp_size tmem_size global_scratch_size global_scratch_align launch_pdl
    launch_cooperative_grid tensordesc_meta block_size elem_size elem_type swizzle"""
REFUSED = "profile_scratch_size profile_scratch_align fp4_padded is_im2col elem_bits gsan"


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_triton_s_launcher_reads_no_metadata_that_we_do_not_know(vendor):
    folder = Path(triton.__file__).parent / "backends" / vendor
    packing = re.search(r"def pack_metadata.*?\n\n", (folder / "compiler.py").read_text(), re.DOTALL)[0]
    source = (folder / "driver.py").read_text() + packing
    read = set(re.findall(r'\bmetadata(?:\.get\("|\.|, "|\[")(\w+)', source))
    assert {"shared", "launch_cooperative_grid"} <= read <= set(f"{HEEDED} {REFUSED}".split())


def test_tensor_maps_get_the_element_types_that_triton_gives_them():
    ours = {code: pipeline._HOST_ELEMENT_TYPES.get(code, code) for code in range(16)}
    assert ours == nvidia.TMA_DTYPE_DEVICE_TO_HOST
    assert getattr(nvidia, "TMA_TF32", 11) == pipeline._TF32


@triton.jit(do_not_specialize=["general"], do_not_specialize_on_alignment=["unaligned"])
def numbers_kernel(x, plain, general, unaligned, wide: tl.int64):
    pass


@pytest.mark.parametrize("value", [0, 1, 2, 8, 16, -1, -16, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**63 - 1])
def test_an_integer_gets_the_type_and_the_hints_that_triton_would_give_it(monkeypatch, value):
    def host(x):
        numbers_kernel[(1,)](x, *[value] * 4)

    source, target = first_source(monkeypatch, host, tw.Spec((1,), "float32"), target="cuda:90")
    bind = create_function_from_signature(
        numbers_kernel.signature, numbers_kernel.params, make_backend(triton_target(target))
    )
    theirs = [(kind, hint if kind == "constexpr" else hint == "D") for kind, hint in bind(None, *[value] * 4)[1][1:]]
    ours = [
        ("constexpr", leaf.value) if isinstance(leaf, Constant) else (leaf.type, leaf.multiple_of_16)
        for leaf in source.arguments[1:]
    ]
    assert ours == theirs
