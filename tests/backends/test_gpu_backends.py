"""The compile side of the GPU backends, checked against what Triton's compilers make. It needs no GPU."""

import ast
import re
from collections import namedtuple

import pytest
import triton
import triton.language as tl
from signatures import SCALARS, compiled, copy_kernel, first_source, gluon_copy, gluon_copy_kernel, scalars_kernel
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia import hopper
from triton.language import target_info
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw
from tilewright.backends.registry import backend_named

TARGETS = ["cuda:80", "cuda:90", "cuda:100", "hip:gfx942", "hip:gfx950"]
VECTOR, MATRIX = tw.Spec((64,), "float32"), tw.Spec((64, 256), "float16")
Pair = namedtuple("Pair", "pointer count")


def _bytes_of(parameter):
    if parameter.type in ("pointer", "scratch", "null", "tensor_map"):
        return 128 if parameter.type == "tensor_map" else 8
    return max(int(re.sub(r"\D", "", parameter.type)) // 8, 1)


def _declared(stages):
    """For each parameter that the compiled kernel lists, its size and whether it is an address."""
    if "ptx" in stages:
        entries = re.search(r"\.entry \w+\((.*?)\)", stages["ptx"], re.DOTALL)[1].split(",")
        sizes = [(re.search(r"\.[usbf](\d+) ", e)[1], re.search(r"\[(\d+)\]|$", e)[1] or 1) for e in entries]
        return [
            (max(int(bits) // 8, 1) * int(count), ".ptr" in e) for e, (bits, count) in zip(entries, sizes, strict=True)
        ]
    found = re.findall(r"\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)", stages["amdgcn"])
    return [(int(size), kind == "global_buffer") for size, kind in found if not kind.startswith("hidden")]


@triton.jit
def tuples_kernel(nested, absent, one, unused, WIDTH: tl.constexpr, pair):
    tl.store(nested[0] + one, nested[1][0] + nested[1][1] + nested[2] + WIDTH)
    tl.store(pair.pointer, pair.count)


@triton.jit
def ranks_kernel(line, boxes):
    line.store([0], line.load([32]))
    boxes[1].store([0, 0, 0], boxes[1].load([boxes[0], 0, 0]))


@gluon.jit
def gluon_fill_kernel(out, value, count, WARP: gl.constexpr):
    index = gl.arange(0, 256, layout=gl.BlockedLayout([1], [WARP], [4], [0]))
    gl.store(out + index, value, mask=index < count)


def scalars(x):
    scalars_kernel[(1,)](x, *(value for value, _ in SCALARS.values()))


def tuples(x):
    tuples_kernel[(1,)]((x, (1, 2**40), 0.5), None, 1, x, 8, Pair(x, 3))


def descriptors(x):
    copy_kernel[(1,)](7, *[TensorDescriptor.from_tensor(x, [32, 128])] * 2)


def descriptors_of_other_ranks(x):
    box = TensorDescriptor.from_tensor(x.view(4, 16, 256), [2, 8, 32])
    ranks_kernel[(1,)](TensorDescriptor.from_tensor(x.view(-1), [32]), (2, box))


def gluon_fill(x):
    gluon_fill_kernel[(1,)](x, 0.5, 37, tw.target().warp_size)


def gluon_descriptors(x):
    gluon_copy(x, x)


@pytest.mark.parametrize(
    ("host", "target"),
    [
        *((h, t) for h in (scalars, tuples, descriptors, descriptors_of_other_ranks, gluon_fill) for t in TARGETS),
        (gluon_descriptors, "cuda:90"),
        (gluon_descriptors, "cuda:100"),
    ],
)
def test_our_parameter_list_is_the_compiled_kernel_s(monkeypatch, host, target):
    binary, stages = compiled(monkeypatch, host, MATRIX, target=target)
    parameters = binary.metadata.parameters
    assert [(_bytes_of(p), p.type in ("pointer", "scratch", "null")) for p in parameters] == _declared(stages)
    threads = re.search(r"(?:\.reqntid|\.max_flat_workgroup_size:) (\d+)", stages.get("ptx") or stages["amdgcn"])
    assert binary.metadata.threads == int(threads[1])
    assert binary.metadata.registers > 0
    assert binary.image.startswith(b"\x7fELF")


def test_a_subclass_of_a_descriptor_is_a_descriptor(monkeypatch):
    class Tiles(TensorDescriptor):
        pass

    def host(x):
        copy_kernel[(1,)](7, *[Tiles(x, x.shape, x.stride(), [32, 128])] * 2)

    own, plain = (first_source(monkeypatch, body, MATRIX, target="cuda:90") for body in (host, descriptors))
    assert own == plain


@pytest.mark.skipif(not hasattr(hopper, "TensorDescriptorIm2Col"), reason="this Triton has no im2col descriptors")
def test_an_im2col_descriptor_is_refused_by_name():
    def host(x):
        layout = gl.NVMMASharedLayout.get_default_for([16, 64], gl.float16)
        window = {"element_strides": [1] * 4, "pixel_box_lower_corner": [0, 0], "pixel_box_upper_corner": [0, 0]}
        pixels = hopper.TensorDescriptorIm2Col.from_tensor(x, [16, 64], layout, **window)
        gluon_copy_kernel[(1,)](pixels, pixels)

    with pytest.raises(tw.CompileError, match="TensorDescriptorIm2Col is not supported"):
        tw.function(host).prepare(tw.Spec((1, 4, 4, 64), "float16"), targets=["cuda:90"])


@triton.jit
def specialised_matmul_kernel(a, b, c, depth):
    total = tl.zeros((128, 128), tl.float32)
    for step in tl.range(0, depth, 64, warp_specialize=True):
        total = tl.dot(a.load([0, step]), b.load([0, step]).T, total)
    c.store([0, 0], total.to(tl.float16))


def test_warp_specialisation_launches_the_warps_that_it_adds(monkeypatch):
    def host(a, b, c):
        inputs = (TensorDescriptor.from_tensor(tensor, [128, 64]) for tensor in (a, b))
        specialised_matmul_kernel[(1,)](*inputs, TensorDescriptor.from_tensor(c, [128, 128]), 256, num_warps=4)

    binary, stages = compiled(monkeypatch, host, MATRIX, MATRIX, MATRIX, target="cuda:100")
    assert binary.metadata.threads == int(re.search(r"\.reqntid (\d+)", stages["ptx"])[1]) > 4 * 32


@triton.jit
def target_kernel(out):
    if target_info.is_hip():
        tl.store(out, 942001 if target_info.is_hip_cdna3() else 950001)
    elif target_info.cuda_capability_geq(9, 0):
        tl.store(out, 90001)
    else:
        tl.store(out, 80001)


@pytest.mark.parametrize("target", ["cuda:80", "cuda:90", "hip:gfx942", "hip:gfx950"])
def test_target_info_answers_for_the_requested_target(monkeypatch, target):
    asked = []

    def host(out):
        asked.append((target_info.is_cuda(), target_info.is_hip()))
        target_kernel[(1,)](out)

    _, stages = compiled(monkeypatch, host, tw.Spec((1,), "int32"), target=target)
    assert set(re.findall(r"i32 (\d+001)\b", stages["llir"])) == {re.sub(r"\D", "", target) + "001"}
    assert asked[0] == (target.startswith("cuda"), target.startswith("hip"))


@triton.jit
def ragged_helper(out):
    index = tl.arange(0, 48)  # not a power of two
    tl.store(out + index, 0)


@triton.jit(
    do_not_specialize=["out"],
)
def broken_kernel(out, FAULT: tl.constexpr):
    """A docstring, and a decorator of several lines, come before the fault."""
    if FAULT == "helper":
        ragged_helper(out)
    elif FAULT == "name":
        tl.store(out, misspelt)  # noqa: F821
    elif FAULT == "library":
        tl.store(out, tl.sum(tl.arange(0, 4), axis=3))
    else:
        tl.static_assert(FAULT == "none", "a message of the user's")


@pytest.mark.parametrize(
    ("fault", "cause", "text"),
    [
        ("helper", "power of 2", "index = tl.arange(0, 48)"),
        ("name", "misspelt is not defined", "tl.store(out, misspelt)"),
        ("library", "axis", "tl.store(out, tl.sum("),
        ("assertion", "a message of the user's", "tl.static_assert("),
    ],
)
def test_a_compile_error_points_at_the_user_s_line(fault, cause, text):
    def host(out):
        broken_kernel[(1,)](out, fault)

    with pytest.raises(tw.CompileError, match=cause) as caught:
        tw.function(host).prepare(VECTOR, targets=["cuda:90"])
    with open(__file__) as file:
        line = next(number for number, content in enumerate(file, 1) if content.lstrip().startswith(text))
    assert f"{__file__}:{line}: {text}" in str(caught.value)
    assert f"test_gpu_backends.py:{host.__code__.co_firstlineno + 1}:" in str(caught.value)
    assert len(str(caught.value).splitlines()) <= 4


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("cuda:90", {"num_wraps": 4}, "no parameter 'num_wraps'"),
        ("cuda:90", {"num_warps": 3}, "power of 2"),
        ("cuda:80", {"num_ctas": 2}, "num_ctas > 1"),
        ("hip:gfx942", {"num_ctas": 2}, "num_ctas > 1"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_an_error(target, options, message):
    with pytest.raises(tw.CompileError, match=message):
        tw.function(lambda x: target_kernel[(1,)](x, **options) and None).prepare(VECTOR, targets=[target])


@pytest.mark.parametrize("target", ["cuda", "cuda:sm_90", "cuda:91", "cuda:²", "hip:gfx900", "tpu:4", "", 90])
def test_an_invalid_target_is_an_error_that_lists_valid_ones(target):
    with pytest.raises(tw.ArgumentError, match="cuda:90|hip:gfx942|cpu, cuda, hip"):
        tw.function(scalars).prepare(VECTOR, targets=[target])


def test_every_listed_gpu_target_compiles():
    listed = [target for target in tw.targets() if target.backend in ("cuda", "hip")]
    assert set(TARGETS) <= set(map(str, listed))
    tw.function(lambda x: target_kernel[(1,)](x) and None).prepare(tw.Spec((1,), "int32"), targets=listed)


def test_compiling_survives_the_interpreter_s_race_between_two_parses(monkeypatch):
    parse, calls = ast.parse, []

    def parse_every_other_time(*arguments):
        calls.append(arguments)
        if len(calls) % 2:
            raise SystemError("AST constructor recursion depth mismatch")
        return parse(*arguments)

    source, target = first_source(monkeypatch, tuples, MATRIX, target="cuda:90")
    with monkeypatch.context() as patch:
        patch.setattr(ast, "parse", parse_every_other_time)
        binary = backend_named("cuda").compile(source, target)
    assert calls
    assert binary == backend_named("cuda").compile(source, target)
