"""What the driver is given for scalars, descriptors, scratch, clusters, launch flags and captured streams."""

import struct

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from numpy.testing import assert_array_equal
from signatures import SCALARS, copy_kernel, gluon_copy, scalars_kernel
from standin.foreign import call
from standin.functions import add_twice, played_add, saved, tuned_add, vectors
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw


def test_every_scalar_reaches_the_driver_as_its_own_bytes(gpu):
    @tw.function
    def launch(out, *numbers):
        scalars_kernel[(1,)](out, *numbers)

    out = gpu.array(np.zeros(16))
    launch(out, *(value for value, _ in SCALARS.values()))
    (seen,) = gpu.launches()
    expected = [np.array(value, dtype).tobytes() for value, dtype in SCALARS.values()]
    assert list(map(bytes, seen.parameters)) == [struct.pack("Q", out.address), *expected, bytes(8), bytes(8)]


@triton.jit
def fill_kernel(out, n):
    index = tl.arange(0, 1024)
    tl.store(out + index, 1.0, index < n)


def test_each_class_of_integer_and_alignment_gets_a_binary_of_its_own(cuda):
    fill = tw.function(lambda out, n: fill_kernel[(1,)](out, n) and None)
    x = cuda.array(np.zeros(128, "float16"))
    for out, n in ((x, 1), (x, 17), (x, 32), (x, 33), (x[1:], 32), (x, 2**40 + 1), (x[8:], 48)):
        fill(out, n)
    launches = cuda.launches()
    handles = [launch.handle for launch in launches]
    assert [handles.index(handle) for handle in handles] == [0, 1, 2, 1, 4, 5, 2]
    assert [launch.values()[1:-2] for launch in launches] == [[], [17], [32], [33], [32], [2**40 + 1], [48]]


@tw.function
def copy(x, out, padding="zero"):
    source, sink = (
        TensorDescriptor(x, x.shape, x.stride(), [32, 128], padding),
        TensorDescriptor.from_tensor(out, [32, 128]),
    )
    copy_kernel[(triton.cdiv(x.shape[0], 32),)](7, source, sink)


def _maps_and_launch(cuda):
    calls = cuda.journal()
    (launch,) = [entry for entry in calls if hasattr(entry, "kernel")]
    return [entry for entry in calls if entry.call == "cuTensorMapEncodeTiled"], launch


@pytest.mark.parametrize(("dtype", "padding"), [("float16", "zero"), (ml_dtypes.bfloat16, "nan"), ("float32", "zero")])
def test_host_descriptors_are_encoded_afresh_for_each_call(cuda, dtype, padding):
    size = np.dtype(dtype).itemsize
    for rows in (100, 40):
        x, out = cuda.array(np.zeros((rows, 256), dtype))[:, 8:208], cuda.array(np.zeros((rows, 200), dtype))
        copy(x, out, padding)
        maps, launch = _maps_and_launch(cuda)
        assert [(entry.address, entry.strides, entry.nan) for entry in maps] == [
            (x.address, [256 * size], padding == "nan"),
            (out.address, [200 * size], False),
        ]
        for entry in maps:
            assert (entry.dtype, entry.shape) == (np.dtype(dtype).name, [200, rows])
            assert (entry.box, entry.swizzle_bytes) == ([128 // size, 32], 128)
        assert [launch.parameters[at][0] for at in (1, 6)] == [entry.serial for entry in maps]
        assert launch.values()[2:6] + launch.values()[7:] == [rows, 200, 256, 1, rows, 200, 200, 1, 0, 0]


def test_layers_share_the_maps_that_are_equal_and_no_others(cuda):
    layer = tw.function(lambda x, out: copy(x, out))
    model = tw.function(lambda inputs, out: [layer(x, out) for x in inputs])
    x, y, out = (cuda.array(np.zeros((40, 256), "float16")) for _ in range(3))
    inputs = [x, x, x, y, y[:20], y[:20]]
    model(inputs, out)
    cuda.journal()
    model(inputs, out)
    calls = cuda.journal()
    maps = {entry.serial: (entry.address, entry.shape[1]) for entry in calls if entry.call == "cuTensorMapEncodeTiled"}
    used = [[maps[entry.parameters[at][0]] for at in (1, 6)] for entry in calls if hasattr(entry, "kernel")]
    assert used == [[(x.address, len(x.host)), (out.address, 40)] for x in inputs]
    assert len(maps) <= 7


def test_a_repeated_call_with_call_steps_encodes_only_the_maps_of_memory_that_has_moved(cuda):
    @tw.function
    def twice(x, y):
        copy(x, y)
        copy(y, out := tw.empty(x.shape, x.dtype))
        return out

    x, y, other = (cuda.array(np.zeros((40, 256), "float16")) for _ in range(3))
    kept, addresses = [], {}
    for source, count in (x, 4), (x, None), (x, 1), (x, 1), (other, 4):
        kept.append(twice(source, y))
        calls = cuda.journal()
        maps = {entry.serial: entry.address for entry in calls if entry.call == "cuTensorMapEncodeTiled"}
        addresses |= maps
        given = [addresses[entry.parameters[at][0]] for entry in calls if hasattr(entry, "kernel") for at in (1, 6)]
        assert given == [source.address, y.address, y.address, kept[-1].address] and count in (None, len(maps))


@triton.jit
def slab_kernel(slabs, out):
    tl.store(out, tl.sum(slabs.load([1, 0, 0]).reshape(16, 32)))


def test_a_descriptor_whose_load_drops_a_dimension_keeps_it_in_the_map(cuda):
    @tw.function
    def host(x, options):
        slab_kernel[(1,)](TensorDescriptor(x, x.shape, x.stride(), [1, 16, 32], **options), x)

    tf32 = {"round_f32_to_tf32": True} if hasattr(TensorDescriptor, "round_f32_to_tf32") else {}
    host(cuda.array(np.zeros((3, 20, 40), "float32")), tf32)
    (entry,), launch = _maps_and_launch(cuda)
    assert (entry.shape, entry.strides, entry.box) == ([40, 20, 3], [160, 3200], [32, 16, 1])
    assert entry.dtype == ("tfloat32" if tf32 else "float32")
    assert launch.values()[1:7] == [3, 20, 40, 800, 40, 1]


def test_the_same_host_code_passes_pointers_where_there_are_no_tensor_maps(gpu):
    gpu.configure(capability0=80)
    x, out = (gpu.array(np.zeros((40, 200), "float16")) for _ in range(2))
    copy(x, out, "nan")
    maps, launch = _maps_and_launch(gpu)
    tf32 = [0] * hasattr(TensorDescriptor, "round_f32_to_tf32")
    layout = [40, 200, 200, 1]
    assert not maps
    assert launch.values() == [7, x.address, *layout, 1, *tf32, *layout, out.address, *layout, 0, *tf32, *layout, 0, 0]


@pytest.mark.parametrize(("version", "rows", "cleared"), [(13010, 8, True), (13010, 512, False), (13020, 8, False)])
def test_the_bit_that_older_drivers_set_wrongly_is_cleared_for_small_tensors(cuda, version, rows, cleared):
    cuda.configure(version=version)
    x = cuda.array(np.zeros((rows, 256), "float16"))
    copy(x, x)
    second_word = int.from_bytes(bytes(_maps_and_launch(cuda)[1].parameters[1][8:16]), "little")
    assert second_word == 2**64 - 1 - cleared * 2**21


@pytest.mark.parametrize("checked_by", ["host code", "runtime"])
def test_a_descriptor_that_breaks_a_rule_is_refused_before_any_launch(cuda, checked_by):
    @tw.function
    def two_launches(flag, x, good):
        played_add[(1,)](flag, flag, flag, 1, 1024)
        source = TensorDescriptor.from_tensor(x if checked_by == "host code" else good, [32, 128])
        source.base, source.shape, source.strides = x, x.shape, x.stride()
        copy_kernel[(1,)](7, source, TensorDescriptor.from_tensor(good, [32, 128]))

    flag, good = cuda.array([1], dtype="float32"), cuda.array(np.zeros((8, 256), "float16"))
    odd = cuda.array(np.zeros((8, 100), "float16"))
    cases = [
        (good[:, 1:], "base must be 16-byte aligned|source of copy_kernel needs an address .* but has 2"),
        (odd, "strides must be 16-byte aligned|source of copy_kernel needs strides .* but has 100"),
        (good[:, ::2], "must be contiguous|needs a last stride of 1, but has 2"),
        (good[:0], "shape must be positive|needs positive sizes, but has 0"),
    ]
    two_launches(flag, good, good)
    assert len(cuda.launches()) == 2
    for x, message in cases:
        with pytest.raises(AssertionError if checked_by == "host code" else tw.ArgumentError, match=message):
            two_launches(flag, x, good)
    with pytest.raises(tw.ArgumentError, match="needs strides .* but has -256"):
        two_launches(flag, good[::-1], good)
    cuda.fail("cuTensorMapEncodeTiled", nth=2)
    with pytest.raises(tw.DeviceError, match="cuTensorMapEncodeTiled returned"):
        two_launches(flag, good, good)
    assert not cuda.launches()


def test_a_gluon_kernel_with_a_descriptor_runs_from_a_prepared_bundle(cuda, tmp_path):
    function = tw.load(saved(tmp_path, tw.function(gluon_copy), cuda, *[tw.Spec((64, 64), "float16")] * 2)).gluon_copy
    x, out = (cuda.array(np.zeros((64, 64), "float16")) for _ in range(2))
    function(x, out)
    maps, launch = _maps_and_launch(cuda)
    assert [(entry.address, entry.box) for entry in maps] == [(x.address, [64, 32]), (out.address, [64, 32])]
    assert (launch.kernel, launch.grid) == ("gluon_copy_kernel", [2, 1, 1])


@triton.jit
def own_descriptor_kernel(x, rows):
    tiles = tl.make_tensor_descriptor(x, [rows, 64], [64, 1], [32, 64])
    tiles.store([32 * tl.program_id(0), 0], tiles.load([0, 0]))


@pytest.mark.parametrize("blocks", [1, 2])
def test_each_launch_gets_scratch_of_its_own_for_every_block(cuda, blocks):
    @tw.function
    def twice(x):
        for _ in range(2):
            own_descriptor_kernel[(5, 3, 2)](x, x.shape[0], num_ctas=blocks)

    call(twice.handle, cuda.array(np.zeros((160, 64), "float32")))
    allocated, *launches, freed = [entry for entry in cuda.journal() if hasattr(entry, "stream")]
    first, second = (launch.values()[-2] for launch in launches)
    needed = 5 * 3 * 2 * blocks * 128
    assert first % 128 == second % 128 == 0
    assert allocated.address <= first <= second - needed <= allocated.address + allocated.bytes - 2 * needed
    assert (freed.call, freed.address) == ("cuMemFreeAsync", allocated.address)


@pytest.mark.parametrize(
    ("options", "attributes"),
    [
        ({}, {}),
        ({"num_ctas": 2}, {"cluster": [2, 1, 1], "spread": 1}),
        ({"num_ctas": 16}, {"cluster": [16, 1, 1], "spread": 1}),
        ({"launch_cooperative_grid": True}, {"cooperative": 1}),
        ({"launch_pdl": True}, {"dependent": 1}),
        (
            {"num_ctas": 2, "launch_cooperative_grid": True, "launch_pdl": True},
            {"cluster": [2, 1, 1], "spread": 1, "cooperative": 1, "dependent": 1},
        ),
    ],
    ids=lambda given: "-".join(given),
)
def test_launch_options_become_launch_attributes(cuda, options, attributes):
    x = vectors(cuda)[0]
    tw.function(lambda x: played_add[(3, 2)](x, x, x, 1, 1024, **options) and None)(x)
    (launch,) = cuda.launches()
    seen = {
        name: value for name, value in vars(launch).items() if name in ("cluster", "spread", "cooperative", "dependent")
    }
    assert seen == attributes
    assert launch.grid == [3 * options.get("num_ctas", 1), 2, 1]


def test_hip_launches_cooperatively_and_ignores_nvidia_s_own_options(hip):
    options = {"launch_cooperative_grid": True, "launch_pdl": True, "maxnreg": 64}
    tw.function(lambda x: played_add[(3,)](x, x, x, 1, 1024, **options) and None)(vectors(hip)[0])
    assert [launch.call for launch in hip.launches()] == ["hipModuleLaunchCooperativeKernel"]


def test_a_first_call_during_capture_is_not_timed_and_is_tuned_later(gpu):
    gpu.be_a_new_model()
    x, y, total = vectors(gpu, size=4096)
    stream = gpu.create_stream(gpu.create_context())
    with gpu.capturing(stream):
        for _ in range(2):
            call(tuned_add.handle, x, y, stream=stream)
    calls = gpu.journal()
    assert not [entry for entry in calls if "Event" in entry.call or "Synchronize" in entry.call]
    assert [(entry.grid[0], entry.captured) for entry in calls if hasattr(entry, "kernel")] == [(8, True)] * 2

    # On the stand-in, fewer programs are faster.
    assert_array_equal(call(tuned_add.handle, x, y, stream=stream), total)
    assert any("EventElapsedTime" in entry.call for entry in gpu.journal())
    call(tuned_add.handle, x, y, stream=stream)
    with gpu.capturing(stream):
        call(tuned_add.handle, x, y, stream=stream)
    assert [launch.grid[0] for launch in gpu.launches()] == [4, 4]
    assert (gpu.live().allocations, gpu.live().events) == (0, 0)


def test_a_captured_call_keeps_its_workspace_inside_the_graph(gpu):
    stream = gpu.create_stream(gpu.create_context())
    with gpu.capturing(stream):
        call(add_twice.handle, *vectors(gpu)[:2], stream=stream)
    work = [entry for entry in gpu.journal() if hasattr(entry, "stream")]
    assert [entry.stream for entry in work] == [stream] * 6
    assert gpu.live().allocations == 0


def test_a_temporary_outlives_a_dependent_launch_unless_its_kernel_waits_first(cuda):
    def double(x, out):
        out.store(x * 2)

    in_the_language = tw.make(lambda x, out: (x.tile((64,)), out.tile((64,))), double, (tw.Tensor(1),) * 2, num_warps=1)

    def in_triton(x, out):
        played_add[(1,)](x, x, out, x.numel(), 1024, launch_pdl=True)

    for step, slots in ((in_the_language, 2), (in_triton, 5)):

        def chain(x, step=step):
            for _ in range(6):
                step(x, x := tw.empty_like(x))
            return x

        function, x = tw.function(lambda x, chain=chain: chain(x)), vectors(cuda, size=1024)[0]
        call(function.handle, x)
        assert [launch.dependent for launch in cuda.launches()] == [1] * 6
        assert f"workspace: {slots * 4096} bytes" in function.explain(x)
