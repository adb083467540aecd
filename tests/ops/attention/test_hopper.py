"""The Gluon kernels for Hopper. They are compiled anywhere, and checked against float64 where there is such a GPU."""

import re

import pytest
import torch
from devices import HAS_GPU
from ops.attention.references import (
    BF16,
    CAUSAL,
    F16,
    F32,
    INF,
    NAN,
    close,
    close_gradients,
    in_pages,
    ints,
    packed_reference,
    reference,
    reference_gradients,
    reference_scores,
    starts,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from tracing import compiled_for_hopper

import tilewright as tw
from tilewright import ops
from tilewright.store.bundle import Contents

# These refuse a call that the kernel cannot serve, so no test passes by way of the portable kernel.
sdpa = ops.scaled_dot_product_attention.configured(implementation="wgmma")
varlen = ops.varlen_attn.configured(implementation="wgmma")
backward = ops.scaled_dot_product_attention_backward.configured(implementation="wgmma")
varlen_backward = ops.varlen_attn_backward.configured(implementation="wgmma")


@pytest.fixture
def normal(untuned):
    if not HAS_GPU or "wgmma" not in ops.implementations("varlen_attn", "cuda"):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    return lambda *shape, dtype=BF16: torch.randn(shape).to("cuda", dtype)


def test_only_hopper_lists_the_kernel():
    for name in ("scaled_dot_product_attention", "varlen_attn"):
        found = [
            target
            for target in ("cpu", "cuda:80", "cuda:90", "cuda:100")
            if "wgmma" in ops.implementations(name, target)
        ]
        assert found == ["cuda:90"]


def spec(*shape, dtype="bfloat16"):
    return tw.Spec(shape, dtype, own_memory=True)


def test_the_widest_heads_compile_within_shared_memory():
    tensors = *[spec(2, 4, 300, 256)] * 3, spec(2, 1, 1, 300, dtype="bool")
    tw.function(lambda q, k, v, mask: sdpa(q, k, v, mask, is_causal=True)).prepare(*tensors, targets=["cuda:90"])


def test_a_mask_of_any_length_leaves_the_portable_kernels_scores_in_their_registers():
    """Triton can move each tile of scores to the layout of the mask's load, which takes three times as long."""
    attend = tw.function(lambda *tensors: ops.scaled_dot_product_attention(*tensors))
    found = compiled_for_hopper(attend, *[spec(2, 4, 101, 128)] * 3, spec(2, 1, 101, 101, dtype="bool"))
    converted = {
        kind for each in found for kind in re.findall(r"convert_layout \S+ : tensor<(\w+)", each.stages["ttgir"])
    }
    assert "64x64xi8" in converted and "64x64xf32" not in converted


def test_long_sequences_with_narrow_heads_compile():
    tensors = [spec(4, 32, 2048, 64)] * 3
    tw.function(lambda *tensors: sdpa(*tensors, is_causal=True, return_lse=True)).prepare(*tensors, targets=["cuda:90"])


def test_the_backward_pass_compiles():
    tensors = *[spec(2, 4, 300, 128)] * 5, spec(2, 4, 300, dtype="float32")
    tw.function(lambda *tensors: backward(*tensors, is_causal=True)).prepare(*tensors, targets=["cuda:90"])


def test_layers_around_the_kernel_share_their_temporaries(tmp_path):
    def workspace(layers):
        def stack(x):
            for _ in range(layers):
                x = sdpa(x, x, x)
            return x

        tw.save(tmp_path / "stack.twb", [tw.function(stack).prepare(spec(2, 4, 300, 64), targets=["cuda:90"])])
        return Contents.read(tmp_path / "stack.twb").functions[0]["ranges"][0]["workspace"]

    assert 0 < workspace(4) == workspace(12)


def test_prefill_from_pages_compiles():
    def prefill(q, cache, bounds, table):
        return varlen(q, cache, cache, bounds, None, 300, 300, seqused_k=table[:, 0], block_table=table)

    indices = spec(3, dtype="int32"), spec(2, 9, dtype="int32")
    tw.function(prefill).prepare(spec(300, 2, 64), spec(9, 64, 2, 64), *indices, targets=["cuda:90"])


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("window", [(-1, -1), CAUSAL, (150, 30)])
@pytest.mark.parametrize(("size", "value_size", "dtype"), [(64, 64, BF16), (80, 128, F16), (256, 200, BF16)])
def test_ragged_lengths_and_grouped_heads(normal, size, value_size, dtype, window):
    for queries, keys in [(1, 1), (197, 197), (70, 530), (530, 70), (384, 384)]:
        q, k = normal(2, queries, 6, size, dtype=dtype).transpose(1, 2), normal(2, 2, keys, size, dtype=dtype)
        v = normal(2, 2, keys, value_size, dtype=dtype)
        out, lse = sdpa(q, k, v, window_size=window, enable_gqa=True, return_lse=True)
        close(out, reference(q, k, v, window_size=window))
        close(lse, reference_scores(q, k, window_size=window).logsumexp(-1))


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_programs_that_take_many_tiles_cover_them_all(normal, size, causal):
    for heads, length in [(37, 700), (67, 2100), (5, 4203)]:
        q, k, v = torch.randn(3, 2, heads, length, size, device="cuda", dtype=BF16)
        expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)
        found = sdpa(q, k, v, is_causal=causal, out=torch.full_like(q, NAN))
        torch.testing.assert_close(found.float(), expected, rtol=2e-2, atol=2e-2)
        assert torch.equal(sdpa(q, k, v, is_causal=causal), found)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "dtype"), [(64, F16), (128, BF16)])
def test_scores_may_rise_or_fall_along_the_keys_at_any_rate(normal, size, dtype):
    q, k, v = normal(3, 1, 2, 900, size, dtype=dtype)
    q[..., 0], k[..., 0] = torch.linspace(-12, 12, 900), torch.linspace(0, 900, 900)
    out, lse = sdpa(q, k, v, return_lse=True)
    close(out, reference(q, k, v))
    torch.testing.assert_close(lse.cpu().double(), reference_scores(q, k).logsumexp(-1), rtol=1e-5, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.ragged
def test_many_long_sequences_with_narrow_heads_under_padding_and_packed(normal):
    lengths, (q, k, v) = [1100, 1031, 1301], normal(3, 3, 1301, 32, 64).transpose(2, 3)
    mask = (torch.arange(1301) < torch.tensor(lengths)[:, None])[:, None, None].cuda()
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask)
    close(sdpa(q, k, v, mask), expected)
    parts = [[it[at, :, :n].transpose(0, 1) for at, n in enumerate(lengths)] for it in (q, k, v, expected)]
    *packed, expected = map(torch.cat, parts)
    close(varlen(*packed, starts(parts[0]), starts(parts[1]), 1301, 1301), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"softcap": 50.0, "scale": 0.5}, {"scale": -0.2}, {"scale": 1e9}])
def test_caps_and_odd_scales(normal, options):
    q, k, v = normal(3, 1, 2, 300, 64, dtype=F16)
    close(sdpa(q, k, v, is_causal=True, **options), reference(q, k, v, window_size=CAUSAL, **options))


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(("size", "dtype"), [(64, torch.bool), (128, torch.bool), (128, BF16), (64, F32)])
def test_whole_masks_broadcast_over_batches_or_heads(normal, size, dtype):
    q, k, v = normal(2, 3, 200, size), *normal(2, 2, 3, 336, size)
    for outer in [(2, 3), (2, 1), (3,), ()]:
        kept = normal(*outer, 200, 336) > 0
        kept[..., 5, :], kept[..., 6, :300] = False, False
        mask = kept if dtype is torch.bool else normal(*kept.shape, dtype=dtype).masked_fill(~kept, -INF)
        close(sdpa(q, k, v, mask), reference(q, k, v, mask))


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.bool), (1, BF16), (101, torch.bool), (101, BF16)])
def test_the_portable_kernels_take_masks_of_odd_lengths(normal, size, rows, dtype):
    (grad, q), (k, v), kept = normal(2, 2, 3, 101, size), normal(2, 2, 3, 197, size), normal(2, 1, rows, 197) > 0
    mask = kept if dtype is torch.bool else normal(*kept.shape).masked_fill(~kept, -INF)
    out, lse = ops.scaled_dot_product_attention(q, k, v, mask, return_lse=True)
    close(out, reference(q, k, v, mask))
    found = ops.scaled_dot_product_attention_backward.configured(implementation="generic")(
        grad, q, k, v, out, lse, mask
    )
    close_gradients(found, reference_gradients(reference, grad, q, k, v, mask=mask))


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(("hidden", "causal"), [(None, False), (None, True), (-3e38, False), (-3e38, True)])
def test_padding_masks_of_every_form(normal, hidden, causal):
    q, k, v = normal(3, 6, 2, 401, 64)
    keys = torch.arange(401, device="cuda")
    kept = torch.stack([keys >= 0, keys < 130, keys > 270, keys < 0, keys % 3 > 0, (keys < 9) | (keys > 390)])[
        :, None, None
    ]
    mask = kept if hidden is None else torch.where(kept, 0, hidden).to(BF16)
    close(sdpa(q, k, v, mask, is_causal=causal), reference(q, k, v, mask, CAUSAL if causal else (-1, -1)))


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(("size", "window"), [(64, CAUSAL), (128, (-1, -1)), (256, (70, 0))])
def test_packed_sequences_neither_read_nor_write_each_other(normal, size, window):
    lengths = [(70, 70), (0, 5), (1, 200), (330, 450), (9, 0), (20, 7), *[(1, 2)] * 140]
    queries = [normal(n, 4, size) for n, _ in lengths]
    keys, values = ([normal(n, 2, size) for _, n in lengths] for _ in "kv")
    values[1][:] = NAN
    q, k, v = torch.cat([*queries, normal(3, 4, size)]), torch.cat(keys), torch.cat(values)
    options = {"window_size": window, "enable_gqa": True, "return_lse": True}
    out, lse = varlen(q, k, v, starts(queries), starts(keys), 330, 450, out=torch.ones_like(q), **options)
    close(out[:-3], packed_reference(queries, keys, values, window_size=window))
    scores = reference_scores(queries[3].transpose(0, 1), keys[3].transpose(0, 1), window_size=window, shift=120)
    close(lse[:, 71:401], scores.logsumexp(-1))
    assert out[-3:].eq(1).all()


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(("size", "page_size"), [(128, 16), (64, 48), (256, 256)])
def test_prefill_ignores_unused_slots_and_reads_missing_pages_as_zeros(normal, size, page_size):
    lengths = [(70, 70), (1, 133), (300, 559), (3, 3)]
    queries = [normal(n, 6, size) for n, _ in lengths]
    keys, values = ([normal(n, 2, size) for _, n in lengths] for _ in "kv")
    *caches, table = in_pages(keys, values, page_size)
    table[2, 1], keys[2][page_size : 2 * page_size], values[2][page_size : 2 * page_size] = -1, 0, 0
    paging = {"seqused_k": ints([n for _, n in lengths], table), "block_table": table, "enable_gqa": True}
    interleaved = torch.stack(caches, 1).unbind(1)
    found = varlen(torch.cat(queries), *interleaved, starts(queries), None, 300, 559, window_size=CAUSAL, **paging)
    close(found, packed_reference(queries, keys, values, window_size=CAUSAL))


# ---- Backward


def gradients(grad, q, k, v, mask=None, deterministic=False, **options):
    options |= {"attn_mask": mask, "enable_gqa": True}
    return backward(grad, q, k, v, *sdpa(q, k, v, return_lse=True, **options), deterministic=deterministic, **options)


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("window", [(-1, -1), CAUSAL, (150, 30)])
@pytest.mark.parametrize(("size", "value_size", "dtype"), [(64, 64, BF16), (80, 128, F16)])
def test_gradients_at_ragged_lengths_with_grouped_heads(normal, size, value_size, dtype, window):
    for queries, keys in [(1, 1), (197, 197), (70, 530), (530, 70), (384, 384)]:
        q, k = normal(2, queries, 6, size, dtype=dtype).transpose(1, 2), normal(2, 2, keys, size, dtype=dtype)
        grad, v = normal(2, 6, queries, value_size, dtype=dtype), normal(2, 2, keys, value_size, dtype=dtype)
        found = gradients(grad, q, k, v, window_size=window)
        close_gradients(found, reference_gradients(reference, grad, q, k, v, window_size=window))


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("size", [64, 128])
def test_programs_take_many_tiles_of_keys_including_those_that_no_query_sees(normal, size):
    (grad, q), (k, v) = normal(2, 10, 8, 197, size), normal(2, 10, 8, 530, size)
    expected = reference_gradients(reference, grad, q, k, v, window_size=CAUSAL)
    k[:, :, 256:], v[:, :, 256:] = NAN, NAN
    close_gradients(gradients(grad, q, k, v, window_size=CAUSAL), expected)


@pytest.mark.gpu
@pytest.mark.ragged
def test_keys_under_a_padding_mask_get_no_gradient(normal):
    grad, q, k, v = normal(4, 4, 2, 401, 64)
    keys = torch.arange(401, device="cuda")
    mask = torch.stack([keys < 130, keys > 270, keys < 0, keys % 3 > 0])[:, None, None]
    found = gradients(grad, q, k, v, mask)
    close_gradients(found, reference_gradients(reference, grad, q, k, v, mask=mask))
    assert not found[1].masked_select(~mask.mT).any()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
def test_deterministic_gradients_repeat_and_agree_with_the_others(normal, size):
    tensors = normal(4, 2, 9, 1500, size)
    first, second, fast = (gradients(*tensors, is_causal=True, deterministic=it) for it in (True, True, False))
    assert all(map(torch.equal, first, second))
    close_gradients(first, [it.cpu().double() for it in fast])


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(("size", "window"), [(64, CAUSAL), (128, (-1, -1)), (128, (70, 0))])
def test_packed_sequences_get_their_own_gradients(normal, size, window):
    lengths = [(70, 70), (0, 5), (1, 200), (330, 450), (9, 0), (20, 7), *[(1, 2)] * 140]
    query_lengths, key_lengths = zip(*lengths, strict=True)
    (grad, q), (k, v) = normal(2, sum(query_lengths) + 3, 4, size), normal(2, sum(key_lengths) + 2, 2, size)
    grad[-3:], q[-3:], k[-2:], v[-2:] = NAN, NAN, NAN, NAN
    bounds = starts(q[:-3].split(query_lengths)), starts(k[:-2].split(key_lengths))
    options = {"window_size": window, "enable_gqa": True}
    results = varlen(q, k, v, *bounds, 330, 450, return_lse=True, **options)

    def packed(q, k, v):
        keys, values = k[:-2].split(key_lengths), v[:-2].split(key_lengths)
        return packed_reference(q[:-3].split(query_lengths), keys, values, window_size=window)

    found = varlen_backward(grad, q, k, v, *results, *bounds, **options)
    close_gradients(found, reference_gradients(packed, grad[:-3], q, k, v))


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("spread", [1, 8])  # of the scores: at 8, a few keys have most of each query's weight
def test_errors_are_at_most_twice_those_of_pytorchs_kernel(normal, spread, size, causal):
    grad, *inputs = normal(4, 2, 7, 1500, size)
    inputs[0] *= spread

    def pytorch(dtype):
        leaves = [it.to(dtype).detach().requires_grad_() for it in inputs]
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=causal)
        return out, *torch.autograd.grad(out, leaves, grad.to(dtype))

    found = sdpa(*inputs, is_causal=causal), *gradients(grad, *inputs, is_causal=causal)
    for ours, theirs, exact in zip(found, pytorch(BF16), pytorch(torch.float64), strict=True):
        for order in (2, INF):
            assert (ours - exact).norm(order) <= 2 * (theirs - exact).norm(order)
