"""Which arguments a kernel may write. Tuning copies only those, so one that is missed would corrupt a caller's data."""

import pytest
import triton
import triton.language as tl
from signatures import compiled, copy_kernel, gluon_copy
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw


@triton.jit
def plain(a, b, c, n):
    tl.store(c, tl.load(a) + tl.load(b))


@triton.jit
def atomics(a, b, c, n):
    tl.atomic_add(a, tl.load(b))
    tl.atomic_cas(c, tl.load(b), tl.load(b + 1))


@triton.jit
def scatter(a, b, c, n):
    tl.store(c + tl.load(a + tl.arange(0, 8)), tl.load(b))


@triton.jit
def selected(a, b, c, n):
    tl.store(tl.where(tl.load(c) > 0, a, b), 1)


@triton.jit
def branched(a, b, c, n):
    if n > 2:
        source, sink = a, b
    else:
        source, sink = a + n, c
    tl.store(sink, tl.load(source))


@triton.jit
def advanced_in_a_loop(a, b, c, n):
    for _ in range(n):
        tl.store(b, tl.load(a))
        a += 1
        b += 1


@triton.jit
def swapped_in_a_loop(a, b, c, n):
    for _ in range(n):
        tl.store(b, tl.load(a) + tl.load(c))
        a, b = b, a


@triton.jit
def swapped_in_a_while(a, b, c, n):
    while tl.load(a) > 0:
        b, c = c, b
    tl.store(b, 0)


@triton.jit
def first_unless_small(first, second, n):
    if n > 2:
        return first
    return second


@triton.jit
def returned_early(a, b, c, n):
    tl.store(first_unless_small(a, c, n), tl.load(b))


@triton.jit(noinline=True)
def move(source, sink):
    tl.store(sink, tl.load(source))


@triton.jit
def not_inlined(a, b, c, n):
    move(c, a)


@triton.jit
def recast(a, b, c, n):
    tl.store(b.to(tl.pointer_type(tl.int8)), tl.load(a).to(tl.int8))


@triton.jit
def address_as_data(a, b, c, n):
    tl.store(c, a.to(tl.int64))


@triton.jit
def own_descriptors(a, b, c, n):
    source = tl.make_tensor_descriptor(a, [64], [1], [16])
    tl.make_tensor_descriptor(b, [64], [1], [16]).store([0], source.load([0]))


@triton.jit
def assembly(a, b, c, n):
    tl.inline_asm_elementwise("st.global.u32 [$1], $2; mov.u32 $0, 0;", "=r,l,r", [b, n], tl.int32, False, 1)


@triton.jit
def assembly_on_an_integer(a, b, c, n):
    address = b.to(tl.int64) + 8
    tl.inline_asm_elementwise("st.global.u32 [$1], $2; mov.u32 $0, 0;", "=r,l,r", [address, n], tl.int32, False, 1)


@triton.jit
def assembly_on_a_table(a, b, c, n):
    tl.inline_asm_elementwise("st.global.u32 [$1], $2; mov.u32 $0, 0;", "=r,l,r", [tl.load(a), n], tl.int32, False, 1)


@triton.jit
def read_through_a_table(a, b, c, n):
    tl.store(c, tl.load(tl.load(a).to(tl.pointer_type(tl.int64))))


@triton.jit
def written_through_a_table(a, b, c, n):
    tl.store(tl.load(a).to(tl.pointer_type(tl.int64)), 1)


@gluon.jit
def gluon_move(source, sink):
    gl.store(sink, gl.load(source))


@gluon.jit
def gluon_helper(a, b, c, n):
    gluon_move(a, b)


def _written(binary):
    names = {parameter.operand: parameter.name for parameter in binary.metadata.parameters if parameter.name}
    return " ".join(names[operand] for operand in binary.metadata.writes)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (plain, "c"),
        (atomics, "a c"),
        (scatter, "c"),
        (selected, "a b"),
        (branched, "b c"),
        (advanced_in_a_loop, "b"),
        (swapped_in_a_loop, "a b"),
        (swapped_in_a_while, "b c"),
        (returned_early, "a c"),
        (not_inlined, "a"),
        (recast, "b"),
        (address_as_data, "c"),
        (own_descriptors, "b"),
        (assembly, "b"),
        (assembly_on_an_integer, "b"),
        (assembly_on_a_table, "a b c"),
        (read_through_a_table, "c"),
        (written_through_a_table, "a b c"),
        (gluon_helper, "b"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_write_set_has_what_may_be_written_and_no_more(monkeypatch, kernel, expected):
    def host(a, b, c):
        kernel[(1,)](a, b, c, 5)

    binary, _ = compiled(monkeypatch, host, *[tw.Spec((64,), "int64")] * 3, target="cuda:90")
    assert _written(binary) == expected
    assert binary.metadata.indirect == (kernel in (written_through_a_table, assembly_on_a_table))


def _copy(x, out):
    copy_kernel[(1,)](7, TensorDescriptor.from_tensor(x, [32, 64]), TensorDescriptor.from_tensor(out, [32, 64]))


@pytest.mark.parametrize(("host", "target"), [(_copy, "cuda:90"), (_copy, "hip:gfx942"), (gluon_copy, "cuda:90")])
def test_a_host_descriptor_that_is_only_loaded_from_is_not_written(monkeypatch, host, target):
    binary, _ = compiled(monkeypatch, host, *[tw.Spec((64, 64), "float16")] * 2, target=target)
    assert _written(binary) == "sink"
