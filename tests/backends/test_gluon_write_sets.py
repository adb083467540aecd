"""Write sets of Gluon kernels, whose addresses pass through warp partitions, shared memory and the copy engine."""

import pytest
from signatures import GluonDescriptor, compiled, tma_load, tma_store
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma

import tilewright as tw

copy_to_shared = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 1, [1, 0]))


@gluon.jit
def tile_at(base):
    rows, columns = gl.arange(0, 64, gl.SliceLayout(1, ROWS)), gl.arange(0, 64, gl.SliceLayout(0, ROWS))
    return base + rows[:, None] * 64 + columns[None, :]


@gluon.jit
def reduced(a, b, c):
    gl.store(b + gl.arange(0, 64, gl.SliceLayout(1, ROWS)), gl.max(gl.load(tile_at(a)), 1).to(gl.float16))


@gluon.jit
def one_helper_for_all(a, b, c):
    gl.store(tile_at(c), gl.load(tile_at(a)) + gl.load(tile_at(b)))


@gluon.jit
def staged(a, b, c):
    tile = gl.allocate_shared_memory(gl.float16, [64, 64], PLAIN)
    copy_to_shared(tile, tile_at(c))
    async_copy.commit_group()
    async_copy.wait_group(0)
    gl.store(tile_at(a), tile.load(ROWS))


@gluon.jit
def watch(source):
    gl.load(source, volatile=True)


@gluon.jit
def move(source, sink):
    gl.store(sink, gl.load(source))


@gluon.jit
def stored_by_a_worker(a, b, c):
    gl.warp_specialize([(watch, (a,)), (move, (b, c))], [1], [24])


@gluon.jit
def advance(base, by):
    return (base + gl.load(by).to(gl.int32),)


@gluon.jit
def returned_by_a_partition(a, b, c):
    (sink,) = gl.warp_specialize([(advance, (b, a)), (watch, (c,))], [1], [24])
    gl.store(sink, 1)


@gluon.jit
def address_from_shared_memory(a, b, c):
    lane: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    table = gl.load(a.to(gl.pointer_type(gl.int64)) + gl.arange(0, 128, lane))
    kept = gl.allocate_shared_memory(gl.int64, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]), table)
    gl.store(kept.load(lane).to(gl.pointer_type(gl.int32)), 1)


@gluon.jit
def produce(a, b, tiles, full):
    mbarrier.expect(full, 2 * a.block_type.nbytes)
    tma_load(a, [0, 0], full, tiles.index(0))
    tma_load(b, [0, 0], full, tiles.index(1))


@gluon.jit
def consume(c, tiles, full):
    sums: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    mbarrier.wait(full, 0)
    product = warpgroup_mma(tiles.index(0), tiles.index(1), gl.zeros([64, 64], gl.float32, sums))
    tiles.index(0).store((product - gl.max(product, 1)[:, None]).to(gl.float16))
    fence_async_shared()
    tma_store(c, [0, 0], tiles.index(0))
    tma.store_wait(0)


@gluon.jit
def pipeline(a, b, c):
    tiles = gl.allocate_shared_memory(gl.float16, [2, 64, 64], a.layout)
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=1)
    gl.warp_specialize([(consume, (c, tiles, full)), (produce, (a, b, tiles, full))], [1], [24])


@gluon.jit
def pipeline_with_a_storing_worker(a, b, c):
    tiles = gl.allocate_shared_memory(gl.float16, [2, 64, 64], a.layout)
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=1)
    gl.warp_specialize([(produce, (b, c, tiles, full)), (consume, (a, tiles, full))], [4], [128])


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (reduced, "b"),
        (one_helper_for_all, "c"),
        (staged, "a"),
        (stored_by_a_worker, "c"),
        (returned_by_a_partition, "b"),
        (address_from_shared_memory, "a b c"),
        (pipeline, "c"),
        (pipeline_with_a_storing_worker, "a"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_write_set_has_what_may_be_written_and_no_more(monkeypatch, kernel, expected):
    def host(*tensors):
        if kernel.__name__.startswith("pipeline"):
            layout = gl.NVMMASharedLayout.get_default_for([64, 64], gl.float16)
            tensors = [GluonDescriptor.from_tensor(tensor, [64, 64], layout) for tensor in tensors]
        kernel[(1,)](*tensors)

    metadata = compiled(monkeypatch, host, *[tw.Spec((64, 64), "float16")] * 3, target="cuda:90")[0].metadata
    names = {parameter.operand: parameter.name for parameter in metadata.parameters if parameter.name}
    assert " ".join(names[operand] for operand in metadata.writes) == expected
    assert metadata.indirect == (kernel is address_from_shared_memory)
