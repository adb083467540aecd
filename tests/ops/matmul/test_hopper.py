"""Hopper's own kernel for products. It is compiled everywhere, and compared with PyTorch where there is a Hopper."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from devices import HAS_GPU

import tilewright as tw
from tilewright import ops
from tilewright.ops.matmul.hopper import costs
from tilewright.ops.matmul.hopper.launch import launch
from tilewright.ops.matmul.product import Product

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


def traced_launches(function, *specs):
    """The names of the kernels in each plan that `prepare` makes, which is stopped before it compiles."""
    stop = mock.Mock(side_effect=InterruptedError)
    with mock.patch("tilewright.jit.function.compile_all", stop), contextlib.suppress(InterruptedError):
        function.prepare(*specs, targets=["cuda:90"])
    return [[request.source.name for request in trace.tracer.requests] for trace in stop.call_args.args[0]]


def test_free_sizes_need_few_plans_and_every_one_has_room_for_a_residual():
    m, n, k = (
        tw.Dim(name, min=64 * (name != "m") + 2, max=2**15, multiple_of=64 if name != "m" else 1) for name in "mnk"
    )
    specs = [tw.Spec(shape, "bfloat16", own_memory=True) for shape in ((m, k), (n, k), (m, n))]
    plans = traced_launches(
        tw.function(lambda x, weight, stream: wgmma(ops.linear)(x, weight, residual=stream)), *specs
    )
    assert 4 <= sum("wgmma_product" in names for names in plans) <= 40


def test_a_fused_layer_compiles():
    linear = tw.function(lambda x, weight, stream: wgmma(ops.linear)(x, weight, activation="gelu", residual=stream))
    specs = [tw.Spec(shape, "bfloat16", own_memory=True) for shape in ((600, 1024), (2048, 1024), (600, 2048))]
    assert all(names[0] == "wgmma_product" for names in traced_launches(linear, *specs))
    linear.prepare(*specs, targets=["cuda:90"])


def tilings_of(table):
    return dict.fromkeys(tiling for offered in table.values() for tiling in offered)


KINDS = {"transposed": costs.PLAIN, "fused": costs.PLAIN, "int8": costs.PLAIN}
KINDS |= {"promoted": costs.PROMOTED, "blocks": costs.BLOCK_SCALED}


@on_hopper
@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(
    ("kind", "tiling"),
    [(kind, tiling) for kind, table in KINDS.items() for tiling in tilings_of(table)],
    ids=lambda value: getattr(value, "label", value),
)
def test_every_tiling_is_right_with_its_last_wave_whole_or_split(kind, tiling):
    m, n, k, fields = 4104, 4376, 1040, {}
    if kind in ("transposed", "fused"):
        a, b = (normal(k, rows).T if kind == "transposed" else normal(rows, k) / 8 for rows in (m, n))
    else:
        a, b = ((normal(rows, k) * 20).clamp(-128, 127).to(torch.int8 if kind == "int8" else FP8) for rows in (m, n))
    out = normal(n, m).T if kind == "transposed" else normal(m, n, dtype=torch.float32 if kind == "int8" else BF16)
    if kind == "transposed":
        expected = a.double() @ b.double().T
    elif kind == "fused":
        fields = {"bias": normal(n), "residual": normal(1, m, n)}
        expected = F.gelu(a.double() @ b.double().T + fields["bias"]) + fields["residual"][0]
    elif kind == "blocks":
        fields = {"block_scales": tuple(normal(rows, 9, dtype=torch.float32) for rows in (m, 35))}
        left, right = (scales.double().repeat_interleave(128, 1)[:, :k] for scales in fields["block_scales"])
        expected = (a.double() * left) @ (b.double() * right.repeat_interleave(128, 0)[:n]).T
    else:
        fields = {"scale_a": normal(m, 1, dtype=torch.float32), "scale_b": normal(1, n, dtype=torch.float32)}
        expected = a.double() @ b.double().T * fields["scale_a"] * fields["scale_b"]

    @tw.function
    def multiply(a, b, out, fields, split_k):
        product = Product(a[None], b[None], out[None], activation="gelu" if kind == "fused" else None, **fields)
        product = replace(product, precision="promoted" if kind in ("promoted", "blocks") else "full")
        launch(product, tiling, split_k, "residual" if kind == "fused" else None)

    for split_k in (1, 3):
        multiply(a, b, out.fill_(torch.nan), fields, split_k)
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
