"""Hopper's own kernel for products. It is compiled everywhere, and compared with PyTorch where there is a Hopper."""

import itertools
import json
import re
import subprocess
from dataclasses import replace
from operator import itemgetter

import pytest
import torch
import torch.nn.functional as F
from devices import HAS_GPU
from released.test_exported_tuning import EXPORTED
from released.tuned_source import OPERATORS
from tracing import compiled_for_hopper, prepared_traces

import tilewright as tw
from tilewright import ops
from tilewright.backends.triton_compat.settings import nvdisasm
from tilewright.cli import main
from tilewright.ops.conv.convolution import fused_convolution
from tilewright.ops.matmul.hopper import accept, costs
from tilewright.ops.matmul.hopper.launch import launch
from tilewright.ops.matmul.hopper.schedule import NO_SPLIT, Split
from tilewright.ops.matmul.hopper.tiling import Tiling
from tilewright.ops.matmul.product import Product
from tilewright.torch import from_export
from tilewright.trace.recorder import current

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
on_hopper = pytest.mark.skipif(
    not (HAS_GPU and "wgmma" in ops.implementations("mm", "cuda")), reason="needs a Hopper GPU"
)
# Ragged in every dimension: less than one wave, several with a remainder that is split, and one tile that is all split.
SIZES = [(203, 328, 80), (2311, 2056, 8208), (24, 40, 16400)]


@pytest.fixture(autouse=True)
def untuned_and_seeded(untuned):
    torch.manual_seed(0)


def normal(*shape, dtype=BF16):
    return torch.randn(shape, device="cuda").to(dtype)


def wgmma(operator, **choices):
    return operator.configured(implementation="wgmma", **choices)


def assert_close(found, expected, tolerance=5e-3):
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


def test_only_hopper_has_it():
    listed = {target: ops.implementations("mm", target) for target in ("cuda:89", "cuda:90", "cuda:100", "cpu")}
    assert [target for target, names in listed.items() if "wgmma" in names] == ["cuda:90"]


def test_asking_for_it_where_it_cannot_run_says_what_it_needs():
    specs = [tw.Spec((64, 64), "float32", own_memory=True)] * 2
    with pytest.raises(tw.RefusedError, match="wgmma needs 16-bit or 8-bit"):
        wgmma(ops.mm).prepare(*specs, targets=["cuda:90"])


def traced_launches(function, *specs, **settings):
    """The names of the kernels in each plan that launches any. `prepare` is stopped before it compiles."""
    traces = prepared_traces(function, *specs, targets=["cuda:90"], **settings)
    plans = ([request.source.name for request in trace.tracer.requests] for trace in traces)
    return list(filter(None, plans))


def spec(*shape, dtype="bfloat16"):
    return tw.Spec(shape, dtype, own_memory=True)


def test_a_small_layer_needs_few_plans_for_any_number_of_rows_and_each_is_one_launch():
    rows = tw.Dim("rows", min=2, max=2**15)
    linear = tw.function(lambda x, weight, stream: ops.linear(x, weight, residual=stream))
    plans = traced_launches(linear, spec(rows, 3072), spec(768, 3072), spec(rows, 768))
    assert 3 <= plans.count(["wgmma_product"]) == len(plans) <= 7
    assert traced_launches(linear, spec(500, 3072), spec(768, 3072), spec(500, 768)) == [["wgmma_product"]]


def test_tiles_that_are_configured_alone_are_still_those_of_the_portable_kernel():
    mm = tw.function(lambda a, b: ops.mm.configured(tiles="128x128x64")(a, b))
    assert traced_launches(mm, spec(2048, 2048), spec(2048, 2048)) == [["product_kernel"]]


def test_a_stored_winner_of_the_portable_kernel_still_launches_that_kernel():
    for name, kernel in (("mm", "product_kernel"), ("conv2d", "convolution_kernel")):
        caller = tw.function(lambda *args, name=name: getattr(ops, name)(*args))
        plans = traced_launches(caller, *OPERATORS[name], tuning=EXPORTED)
        assert any(kernel in plan for plan in plans) and any("wgmma_product" in plan for plan in plans)


def test_narrow_and_unaligned_results_are_left_to_the_portable_kernel():
    linear = tw.function(lambda x, weight: ops.linear(x, weight))
    found = {n: traced_launches(linear, spec(8192, 512), spec(n, 512)) for n in (64, 72, 1001)}
    assert found == {64: [["product_kernel"]], 72: [["wgmma_product"]], 1001: [["product_kernel"]]}


def test_it_takes_the_convolutions_that_have_enough_channels_in_one_group():
    def launches(channels, groups):
        x, weight = (
            spec(count, side, side, depth) for count, side, depth in ((2, 9, channels), (64, 3, channels // groups))
        )
        convolve = tw.function(lambda *tensors: ops.conv2d(*(t.permute(0, 3, 1, 2) for t in tensors), groups=groups))
        return set(map(tuple, traced_launches(convolve, x, weight)))

    assert launches(32, 1) == {("wgmma_product",)}
    assert launches(3, 1) == launches(32, 2) == {("convolution_kernel",)}


def test_a_fused_layer_compiles_with_no_spills(tmp_path, capsys):
    """Spills are also the sign that ptxas no longer finds the loops uniform, which costs up to a third of the speed."""
    layer = tw.function(lambda x, weight, stream: ops.linear(x, weight, activation="gelu", residual=stream))
    layer.prepare(spec(8192, 1024), spec(2048, 1024), spec(8192, 2048), targets=["cuda:90"])
    tw.save(tmp_path / "layer.twb", [layer])
    assert main(["inspect", str(tmp_path / "layer.twb"), "--json"]) == 0
    assert [binary["spilled_bytes"] for binary in json.loads(capsys.readouterr().out)["binaries"].values()] == [0]


def compiled_tiling(label, dtype="bfloat16", **fields):
    @tw.function
    def multiply(a, b, out):
        launch(accept(Product(a, b, out, **fields)), Tiling.labelled(label), NO_SPLIT, 48)

    (compiled,) = compiled_for_hopper(multiply, *[spec(512, 512, dtype=dtype)] * 2, spec(512, 512))
    return compiled


def test_an_elastic_ring_starts_where_shared_memory_does():
    """Its PTX counts on that. The buffers of the results and the partitions' arguments must lie past it."""
    ptx = compiled_tiling("64x64x128B_by1_elastic").stages["ptx"]
    last_barrier = max(map(int, re.findall(r"mbarrier\.init\S+ \[base\+(\d+)\]", ptx)))
    buffers = re.findall(r"add\.s32\s+%r\d+, %r\d+, (\d{6});|\[global_smem\+(\d+)\]", ptx)
    assert min(int("".join(offset)) for offset in buffers) > last_barrier


def test_a_cluster_is_launched_as_one_and_each_of_its_warps_has_a_partition():
    """A warp that only pads a warp group runs none of our code, and the others would wait for it at the barrier."""
    compiled = compiled_tiling("64x64x128B_by1_elastic_2x1")
    workers = [int(count) for count in re.findall(r"partition\d+\(.*\) num_warps\((\d+)\)", compiled.stages["ttgir"])]
    assert compiled.metadata.cluster == 2 and compiled.metadata.threads == 32 * (4 + sum(workers))


def test_float8_products_run_while_the_last_steps_sums_are_added(tmp_path):
    """Where ptxas cannot follow the accumulators, it waits after every wgmma, and only mentions that in its log."""
    compiled = compiled_tiling("64x64x128B_by1_elastic", "float8_e4m3fn", precision="promoted")
    (tmp_path / "kernel.cubin").write_bytes(compiled.image)
    sass = subprocess.run([nvdisasm(), "-c", tmp_path / "kernel.cubin"], capture_output=True, text=True).stdout
    products = re.findall(r"QGMMA.*", sass)
    assert len(products) == 4 * sum("gsb0" in line for line in products) > 0  # in groups of one step
    assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in sass


def test_an_exported_models_weights_are_loaded_early_only_while_nothing_can_be_writing_them():
    """The kernel before the model's first might, and so might the host code that calls the model."""
    layers = torch.nn.Sequential(*(torch.nn.Linear(128, 128, dtype=BF16) for _ in range(3))).requires_grad_(False)
    program = torch.export.export(layers, (torch.zeros(256, 128, dtype=BF16),))

    def loads_early(fuse):
        model, weight = from_export(program, fuse=fuse), layers[2].weight
        outer = tw.function(lambda x: ops.linear(model(x), weight))
        trace = prepared_traces(outer, spec(256, 128), targets=["cuda:90"])[-1]
        specs = (request.source.arguments[-1] for request in in_order(trace))
        return [each.frozen.value is not None for each in specs]

    def in_order(trace):
        """The launches, along the path of each callee that has the most."""
        calls = [(call.position, max(map(in_order, call.traces), key=len)) for call in trace.nested]
        steps = sorted([*calls, *((at, [request]) for at, request in enumerate(trace.requests))], key=itemgetter(0))
        return [request for _, requests in steps for request in requests if request.source.name == "wgmma_product"]

    assert loads_early(fuse=True) == [False, True, True, False]
    assert loads_early(fuse=False) == [False] * 4


KINDS = {"transposed": costs.PLAIN, "fused": costs.PLAIN, "frozen": costs.PLAIN, "int8": costs.PLAIN}
KINDS |= {"promoted": costs.PROMOTED, "blocks": costs.BLOCK_SCALED}


@on_hopper
@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(("kind", "label"), [(kind, label) for kind, table in KINDS.items() for label in table.costs])
def test_every_tiling_is_right_at_every_width_with_its_last_wave_whole_or_split(kind, label):
    m, n, k, fields, tiling = 4104, 4376, 1040, {}, Tiling.labelled(label)
    if kind in ("transposed", "fused", "frozen"):
        a, b = (normal(k, rows).T if kind == "transposed" else normal(rows, k) / 8 for rows in (m, n))
    else:
        a, b = ((normal(rows, k) * 20).clamp(-128, 127).to(torch.int8 if kind == "int8" else FP8) for rows in (m, n))
    out = normal(n, m).T if kind == "transposed" else normal(m, n, dtype=torch.float32 if kind == "int8" else BF16)
    if kind in ("transposed", "frozen"):
        expected = a.double() @ b.double().T
    elif kind == "fused":
        fields = {"bias": normal(n), "residual": normal(m, n)}
        expected = F.gelu(a.double() @ b.double().T + fields["bias"]) + fields["residual"]
    elif kind == "blocks":
        fields = {"block_scales": tuple(normal(rows, 9, dtype=torch.float32) for rows in (m, 35))}
        left, right = (scales.double().repeat_interleave(128, 1)[:, :k] for scales in fields["block_scales"])
        expected = (a.double() * left) @ (b.double() * right.repeat_interleave(128, 0)[:n]).T
    else:
        fields = {"scale_a": normal(m, 1, dtype=torch.float32), "scale_b": normal(1, n, dtype=torch.float32)}
        expected = a.double() @ b.double().T * fields["scale_a"] * fields["scale_b"]

    @tw.function
    def multiply(a, b, out, fields, width, helpers, steps):
        current().frozen.update([b.memory] * (kind == "frozen"))
        product = Product(a, b, out, activation="gelu" if kind == "fused" else None, **fields)
        product = replace(product, precision="promoted" if kind in ("promoted", "blocks") else "full")
        launch(accept(product), tiling, Split(helpers, steps), width)

    # Each width of an elastic tiling has its own instructions.
    widths = range(8, tiling.block_n + 1, 8) if tiling.elastic else [tiling.block_n]
    for width, split in itertools.product(widths, (NO_SPLIT, Split(1, 2), Split(4, 1))):
        multiply(a, b, out.fill_(torch.nan), fields, width, *split)
        assert_close(out, expected, 1e-6 if kind == "int8" else 5e-3)


@on_hopper
@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("layouts", ["nnn", "ntn", "tnn", "ttt"])
def test_every_layout_is_right_and_repeats_its_bits(layouts):
    def matrix(layout, rows, columns):
        # Each is part of a larger one, whose other elements must be neither read nor written.
        rows, columns = (columns, rows) if layout == "t" else (rows, columns)
        whole = torch.full((rows + 8, columns + 64 - columns % 16), torch.nan, dtype=BF16, device="cuda")
        part = whole[:rows, :columns].copy_(normal(rows, columns))
        return whole, part.T if layout == "t" else part

    for m, n, k in SIZES:
        m += -m % 8 * (layouts[2] == "t")
        (_, a), (_, b), (whole, out) = map(matrix, layouts, (m, k, m), (k, n, n))
        first = wgmma(ops.mm)(a, b, out=out).clone()
        assert_close(first, a.double() @ b.double())
        assert whole.isnan().sum() == whole.numel() - m * n
        assert all(torch.equal(wgmma(ops.mm)(a, b, out=out), first) for _ in range(5))


@on_hopper
@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("sizes", [*SIZES, (5000, 4104, 200)])
def test_the_epilogue_updates_a_residual_in_place(sizes):
    m, n, k = sizes
    x, weight, bias, stream = normal(m, k), normal(n, k) / k**0.5, normal(n), normal(m, n)
    expected = F.silu(F.linear(x.double(), weight.double(), bias.double())) + stream.double()
    assert_close(wgmma(ops.linear)(x, weight, bias, activation="silu", residual=stream, out=stream), expected)


@on_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("addend", [(3, 2, 200, 328), (200, 328), (200, 1)])
def test_a_batch_may_share_a_factor_and_an_addend(addend):
    a, b, c = (normal(*shape, dtype=torch.float16) for shape in ((3, 2, 200, 1096), (1096, 328), addend))
    found = wgmma(ops.gemm)(a, b.expand(3, 2, -1, -1), c, alpha=0.25, beta=-3)
    assert_close(found, 0.25 * a.double() @ b.double() - 3 * c.double(), 1e-3)


@on_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("label", [label for label in costs.PLAIN.costs if Tiling.labelled(label).elastic])
def test_an_elastic_tiling_keeps_the_matrices_of_a_batch_apart(label):
    a, b = normal(5, 328, 200, dtype=torch.float16), normal(5, 200, 424, dtype=torch.float16)
    assert_close(wgmma(ops.bmm, tiles=label)(a, b), a.double() @ b.double(), 1e-3)


@on_hopper
@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("kind", ["int8", "float8", "fast", "blocks"])
def test_8_bit_products_apply_their_scales(kind):
    for m, n, k in SIZES:
        dtype = torch.int8 if kind == "int8" else FP8
        a, b = ((normal(rows, k) * 20).clamp(-128, 127).to(dtype) for rows in (m, n))
        shapes = [(m, -(-k // 128)), (-(-k // 128), -(-n // 128))] if kind == "blocks" else [(m, 1), (1, n)]
        scale_a, scale_b = scales = [torch.rand(shape, device="cuda") + 0.5 for shape in shapes]
        if kind == "blocks":
            scale_a = scale_a.repeat_interleave(128, 1)[:, :k]
            scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)[:k, :n]
        found = wgmma(ops.scaled_mm)(a, b.T, *scales, out_dtype=torch.float32, use_fast_accum=kind == "fast")
        tolerance = {"int8": 1e-6, "fast": 2e-2}.get(kind, 1e-3)
        assert_close(found, (a.double() * scale_a) @ (b.double().T * scale_b), tolerance)


@on_hopper
@pytest.mark.gpu
def test_the_runners_up_can_be_asked_for():
    a, b = normal(700, 520), normal(520, 1544)
    for option in ("second", "third"):
        assert_close(wgmma(ops.mm, tiles=option)(a, b), a.double() @ b.double())


@on_hopper
@pytest.mark.gpu
def test_tuning_times_the_first_three_and_updates_a_residual_once(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TUNE", "on")
    layer = tw.function(lambda x, weight, stream: ops.linear(x, weight, residual=stream, out=stream))
    x, weight, stream = normal(300, 8192), normal(1024, 8192) / 64, normal(300, 1024)
    expected = x.double() @ weight.double().T + stream
    assert_close(layer(x, weight, stream), expected)
    explained = layer.explain(x, weight, stream)
    assert all(rank in explained for rank in ("best", "second", "third")) and "dropped" not in explained, explained


@on_hopper
@pytest.mark.gpu
def test_split_tiles_stay_right_when_launches_follow_closely_and_share_the_gpu_with_another_stream():
    """The flags of one launch lie where the sums or the flags of the last one were."""

    @tw.function
    def layers(x, weights):
        for weight in weights:
            x = ops.linear(x, weight)
        return x

    x, weights = normal(40, 8192), [normal(*sizes) / sizes[1] ** 0.5 for sizes in [(1024, 8192), (8192, 1024)] * 3]
    expected = x
    for weight in weights:
        expected = F.linear(expected, weight)
    first, streams, found = layers(x, weights), [torch.cuda.Stream() for _ in range(3)], []
    assert_close(first, expected.double(), 2e-2)
    for stream in streams * 100:
        with torch.cuda.stream(stream):
            found.append(layers(x, weights))
    torch.cuda.synchronize()
    assert all(torch.equal(result, first) for result in found)


def channels_last(*shape):
    return normal(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


@on_hopper
@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("label", costs.GATHERED.costs)
def test_every_tiling_of_a_convolution_is_right(label):
    convolve = wgmma(fused_convolution, tiles=label)
    for images, channels, stride in ((37, 40, 1), (2, 520, 2)):  # several waves, and a few tiles that are split
        x, weight, bias = channels_last(images, channels, 23, 21), channels_last(200, channels, 3, 3) / 16, normal(200)
        total = F.conv2d(x.double(), weight.double(), bias.double(), stride, 1)
        residual = channels_last(*total.shape)
        found = convolve(x, weight, bias, stride, 1, 1, 1, residual=residual, activation="relu")
        assert_close(found, (total + residual).relu())


@on_hopper
@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(
    ("shape", "filters", "placing"),
    [
        ((3, 48, 19, 17), (72, 48, 1, 1), (1, 0, 1)),
        ((3, 48, 19, 17), (72, 48, 1, 1), (2, 0, 1)),
        ((2, 16, 300), (24, 16, 31), (3, 20, 2)),
        ((2, 24, 20, 17), (8, 24, 4, 5), ((1, 2), (0, 6), (3, 1))),
        ((2, 32, 5, 6, 7), (40, 32, 3, 2, 3), ((1, 2, 3), (1, 0, 1), 1)),
    ],
)
def test_a_convolution_takes_any_window_and_keeps_nans_within_theirs(shape, filters, placing):
    x, weight = channels_last(shape[0], shape[1] + 8, *shape[2:])[:, 8:], channels_last(*filters) / 8
    x[(1, 3, *[0] * (len(shape) - 2))] = torch.nan
    total = getattr(F, f"conv{len(shape) - 2}d")(x.cpu().double(), weight.cpu().double(), None, *placing).cuda()
    residual = channels_last(*total.shape)
    found = wgmma(fused_convolution)(x, weight, None, *placing, 1, residual=residual, activation="silu")
    assert torch.equal(found.isnan(), total.isnan())
    assert_close(found.nan_to_num(), F.silu(total + residual).nan_to_num())


@on_hopper
@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("block", [64, 128])
def test_experts_multiply_their_rows_and_a_block_with_no_expert_gives_zeros(block):
    x, weight, factors = normal(3001, 328), normal(5, 1096, 328), normal(3001, 2, dtype=torch.float32)
    ids = torch.randn(3001, 6, device="cuda").topk(2).indices  # the sixth expert has no weights
    routes = ops.moe_align_block_size(ids.int(), block, 6)
    every = F.pad(x.double() @ weight.double().mT, (0, 0, 0, 0, 0, 1))
    expected = every[ids, torch.arange(3001, device="cuda")[:, None]] * factors[..., None]
    out = torch.full_like(expected, torch.nan, dtype=BF16)
    assert_close(wgmma(ops.grouped_matmul)(x, weight, *routes, 2, block, factors, out=out), expected)
