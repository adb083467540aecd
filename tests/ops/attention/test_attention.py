"""Attention and the paged cache, against float64."""

import pytest
import torch
from ops.attention.references import (
    BF16,
    CAUSAL,
    F16,
    F32,
    INF,
    NAN,
    close,
    in_pages,
    ints,
    packed_reference,
    reference,
    starts,
)

import tilewright as tw
from tilewright import ops

sdpa = ops.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def untuned_and_seeded(untuned):
    torch.manual_seed(0)


@pytest.fixture
def normal(device):
    return lambda *shape, dtype=F32: torch.randn(shape).to(device.name, dtype)


# ---- Dense


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.ragged
@pytest.mark.sampled(1)
def test_attention_agrees_with_pytorch_at_ragged_lengths(normal, causal):
    for queries, keys in [(130, 130), (70, 201), (201, 70), (128, 128)]:
        q, k, v = normal(2, 6, queries, 32), normal(2, 2, keys, 32), normal(2, 2, keys, 32)
        exact = [x.cpu().double() for x in (q, k, v)]
        expected = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=causal, enable_gqa=True)
        close(sdpa(q, k, v, is_causal=causal, enable_gqa=True), expected)


SIZES = [(24, 24, BF16), (80, 80, F16), (96, 96, BF16), (256, 256, BF16), (192, 128, F16), (5, 3, F32)]


@pytest.mark.parametrize(("size", "value_size", "dtype"), SIZES)
@pytest.mark.sampled(2)
def test_heads_may_have_any_size(normal, size, value_size, dtype):
    q, k, v = (normal(1, 150, 2, n, dtype=dtype).transpose(1, 2) for n in (size, size, value_size))
    close(sdpa(q, k, v, is_causal=True), reference(q, k, v, window_size=CAUSAL))


def test_a_window_limits_both_sides(normal):
    q, k, v = normal(1, 2, 300, 16), normal(1, 2, 270, 16), normal(1, 2, 270, 16)
    for window in [(0, 0), (3, 70), (200, 0), (64, 64), (2**40, 2**40)]:
        close(sdpa(q, k, v, window_size=window), reference(q, k, v, window_size=window))


def test_a_row_with_every_key_masked_gives_zeros(normal):
    q, k, v = (normal(2, 3, 70, 16, dtype=F16) for _ in "qkv")
    kept = normal(2, 1, 70, 70) > 0
    kept[:, :, 5], kept[:, :, 69, :64] = False, False
    for mask in (kept, normal(3, 70, 70, dtype=F16).masked_fill(~kept[0], -INF)):
        found = sdpa(q, k, v, mask, is_causal=True)
        close(found, reference(q, k, v, mask, CAUSAL))
        assert not found[:, :, 5].any()


def test_the_least_finite_mask_is_a_number_as_in_pytorch(normal):
    q, k, v = (normal(1, 1, 20, 16) for _ in "qkv")
    mask = torch.full((20, 20), torch.finfo(F32).min).triu().to(q.device)
    close(sdpa(q, k, v, mask), reference(q, k, v, mask))


def test_a_soft_cap_keeps_huge_logits_finite(normal):
    q, k, v = (normal(1, 2, 70, 16) for _ in "qkv")
    close(sdpa(q, k, v, softcap=1.5), reference(q, k, v, softcap=1.5))
    q, k = (q * 100).round(), (k * 100).round()
    close(sdpa(q, k, v, softcap=30.0), reference(q, k, v, softcap=30.0))


@pytest.mark.parametrize(("dtype", "magnitude"), [(F32, 1e5), (F32, 1e18), (BF16, 1e15), (F16, 1e4)])
@pytest.mark.sampled(1)
def test_huge_scores_pick_the_best_key(normal, dtype, magnitude):
    q, k, v = ((normal(1, 2, 70, 64) * size).to(dtype) for size in (magnitude, magnitude, 1))
    for options in ({}, {"scale": -0.3}, {"scale": 3.0}, {"softcap": 100 * magnitude**2}):
        close(sdpa(q, k, v, window_size=(3, 0), **options), reference(q, k, v, window_size=(3, 0), **options))
    bias = normal(70, 70, dtype=dtype)
    close(sdpa(q, k, v, bias), reference(q, k, v, bias))


def test_scores_near_the_greatest_float_do_not_overflow(normal):
    for dtype in (F32, BF16):
        q, k, v = normal(3, 1, 2, 64, dtype=dtype) * 0
        q[..., 0], k[..., 0], v[:, 1] = 1.8e19, torch.tensor([1.7e19, 1.8e19]), 1
        assert sdpa(q, k, v, scale=1.0).eq(1).all()


def test_the_scale_may_be_zero_or_negative(normal):
    q, k, v = (normal(1, 2, 70, 16) for _ in "qkv")
    for scale in (0.0, -0.5):
        close(sdpa(q, k, v, is_causal=True, scale=scale), reference(q, k, v, window_size=CAUSAL, scale=scale))


def test_any_rank_and_strides_serve(normal):
    q, k, v = normal(2, 3, 2, 16, 20).mT, normal(3, 1, 30, 32)[..., ::2], normal(1, 1, 16).expand(1, 30, 16)
    out = normal(2, 3, 2, 20, 32)
    untouched = out[..., 1::2].clone()
    sdpa(q, k, v, out=out[..., ::2])
    close(out[..., ::2], reference(q, k, v))
    assert torch.equal(out[..., 1::2], untouched)
    close(sdpa(q[0, 0, 0], k[0, 0], k[1, 0]), reference(q[0, 0, :1], k[0], k[1])[0])


def test_empty_tensors_give_empty_results_and_no_keys_give_zeros(normal):
    q = normal(1, 2, 70, 16)
    assert sdpa(q[:0], q[:0], q[:0]).shape == (0, 2, 70, 16)
    assert sdpa(q[:, :, :0], q, q).shape == (1, 2, 0, 16)
    assert torch.equal(sdpa(q, q[:, :, :0], q[:, :, :0]), torch.zeros_like(q))


def test_every_implementation_agrees_on_a_problem_that_fills_a_gpu(normal, device):
    heads = 72 if device.name == "cuda" else 2
    q, k, v = (normal(1, heads, 1000, 128, dtype=BF16) for _ in "qkv")
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    for way in ops.implementations("scaled_dot_product_attention", device.name):
        close(sdpa.configured(implementation=way)(q, k, v, is_causal=True), expected)


@pytest.mark.parametrize(("target", "dtype"), [("cuda:75", "float16"), ("hip:gfx942", "float32")])
@pytest.mark.sampled(1)
def test_the_widest_heads_fit_the_smallest_shared_memory(target, dtype):
    """Compiling refuses a kernel that needs more than its target has."""
    spec = tw.Spec((1, 1, 128, 256), dtype, own_memory=True)
    tw.function(lambda q, k, v: sdpa(q, k, v)).prepare(spec, spec, spec, targets=[target])


# ---- Unequal lengths

OPTIONS = [{"window_size": CAUSAL}, {}, {"window_size": (70, 0), "softcap": 2.0}]


@pytest.mark.parametrize(("options", "dtype"), list(zip(OPTIONS, (BF16, F32, F16), strict=True)))
@pytest.mark.ragged
@pytest.mark.sampled(1)
def test_packed_sequences_do_not_see_each_other(normal, options, dtype):
    lengths = [(70, 70), (0, 5), (1, 200), (130, 150), (9, 0), (20, 7), *[(1, 2)] * 140]
    queries = [normal(n, 4, 24, dtype=dtype) for n, _ in lengths]
    keys, values = ([normal(n, 2, 24, dtype=dtype) for _, n in lengths] for _ in "kv")
    values[1][:] = NAN
    packed = map(torch.cat, (queries, keys, values))
    found = ops.varlen_attn(*packed, starts(queries), starts(keys), 17, 1, enable_gqa=True, **options)
    close(found, packed_reference(queries, keys, values, **options))


def test_only_the_used_keys_of_a_packed_sequence_count(normal):
    q, k, v = (normal(40, 1, 16) for _ in "qkv")
    v[13:20] = NAN
    bounds = ints([0, 20, 40], q, torch.int64)
    found = ops.varlen_attn(q, k, v, bounds, bounds, 20, 20, seqused_k=ints([13, 99], q))
    close(found, packed_reference(q.split(20), (k[:13], k[20:]), (v[:13], v[20:])))


@pytest.mark.parametrize(("options", "page_size", "dtype"), [(OPTIONS[0], 16, BF16), (OPTIONS[2], 5, F32)])
@pytest.mark.ragged
@pytest.mark.sampled(1)
def test_prefill_reads_pages_and_ignores_their_unused_slots(normal, options, page_size, dtype):
    lengths = [(70, 70), (1, 133), (100, 259), (3, 3)]
    queries = [normal(n, 6, 64, dtype=dtype) for n, _ in lengths]
    keys, values = ([normal(n, 2, 64, dtype=dtype) for _, n in lengths] for _ in "kv")
    *caches, table = in_pages(keys, values, page_size)
    paging = {"seqused_k": starts(keys).diff(), "block_table": table, "enable_gqa": True}
    found = ops.varlen_attn(torch.cat(queries), *caches, starts(queries), None, 100, 259, **paging, **options)
    close(found, packed_reference(queries, keys, values, **options))


DECODES = [
    (3, 1, 64, 16, F32, {}),
    (8, 2, 128, 16, BF16, {}),
    (20, 1, 80, 7, F16, {"window_size": (600, 0), "softcap": 2.0}),
    (1, 1, 256, 256, BF16, {"scale": 0.1}),
]


@pytest.mark.parametrize(("heads", "key_heads", "size", "page_size", "dtype", "options"), DECODES)
@pytest.mark.ragged
@pytest.mark.sampled(1)
def test_decoding_ignores_unused_slots_whether_split_or_not(normal, heads, key_heads, size, page_size, dtype, options):
    for lengths in ([0, 1, 37, 130], [1500], [0], [3, 2100]):
        q = normal(len(lengths), heads, size, dtype=dtype)
        keys, values = ([normal(n, key_heads, size, dtype=dtype) for n in lengths] for _ in "kv")
        paged = in_pages(keys, values, page_size, spare=1 if len(lengths) > 2 else 1024 // page_size)
        found = ops.paged_attention(q, *paged, ints(lengths, q), **options)
        close(found, packed_reference(q[:, None], keys, values, **options))


@pytest.mark.parametrize(("heads", "options"), [(6, {}), (14, {"window_size": (600, 0)})])
@pytest.mark.ragged
@pytest.mark.sampled(1)
def test_each_of_a_few_decoded_tokens_sees_the_keys_up_to_its_own(normal, heads, options):
    for lengths in ([0, 2, 37, 130, *[5] * 70], [1500]):
        q = normal(len(lengths), heads, 3, 64, dtype=BF16).transpose(1, 2)
        keys, values = ([normal(n, 2, 64, dtype=BF16) for n in lengths] for _ in "kv")
        found = ops.paged_attention(q, *in_pages(keys, values, 16), ints(lengths, q), **options)
        close(found.flatten(0, 1), packed_reference(q, keys, values, **{"window_size": CAUSAL} | options))


@pytest.mark.parametrize(("stored", "length"), [(torch.float8_e4m3fn, 1500), (torch.float8_e5m2, 70)])
@pytest.mark.ragged
@pytest.mark.sampled(1)
def test_float8_caches_are_written_and_read_under_their_scales(normal, stored, length):
    q, (k, v) = normal(1, 4, 64, dtype=BF16), normal(2, length, 2, 64, dtype=BF16)
    v[5, 0, :2], largest = torch.tensor([1e9, -INF]), torch.finfo(stored).max
    scales = {"k_scale": 0.02, "v_scale": torch.tensor(0.01, device=q.device)}
    caches = torch.full((2, length // 16 + 1, 16, 2, 64), NAN).to(stored).to(q.device)
    ops.reshape_and_cache(k, v, *caches, ints(range(length), q), **scales)
    held = caches.cpu().float().flatten(1, 2)[:, :length]
    for found, given, scale in zip(held, (k, v), (0.02, 0.01), strict=True):
        assert torch.equal(found, (given.cpu().float() / scale).clamp(-largest, largest).to(stored).float())
    table = ints([range(caches.shape[1])], q)
    found = ops.paged_attention(q, *caches, table, ints([length], q), softcap=5.0, **scales)
    close(found, packed_reference([q], [held[0] * 0.02], [held[1] * 0.01], softcap=5.0))


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.sampled(1)
def test_keys_with_one_huge_score_are_averaged_in_packed_and_split_sequences(normal, dtype):
    q, k = torch.full_like(normal(1, 3, 64, dtype=dtype), 2**20), torch.full_like(normal(700, 1, 64, dtype=dtype), 7e5)
    v = normal(700, 1, 64, dtype=dtype) + torch.linspace(0, 50, 700).to(q)[:, None, None]
    expected = v.double().mean(0).expand(1, 3, 64)
    close(ops.paged_attention(q, *in_pages([k], [v], 16), ints([700], q)), expected)
    close(ops.varlen_attn(q, k, v, starts([q]), starts([k]), 1, 700), expected)


def test_pages_that_have_left_the_window_are_not_read(normal):
    q, k, v = normal(1, 2, 16), normal(100, 1, 16), normal(100, 1, 16)
    expected = packed_reference([q], [k], [v], window_size=(20, 0))
    k[:79], v[:79] = NAN, NAN
    *caches, table = in_pages([k], [v], 16)
    close(ops.paged_attention(q, *caches, table, ints([100], q), window_size=(20, 0)), expected)
    paging = {"seqused_k": ints([100], q), "block_table": table, "window_size": (20, 0)}
    close(ops.varlen_attn(q, *caches, ints([0, 1], q), None, 1, 100, **paging), expected)


@pytest.mark.ragged
def test_a_page_out_of_range_reads_as_zeros_and_a_length_is_cut_to_the_table(normal):
    q, cache = normal(2, 3, 64), normal(2, 16, 1, 64)
    found = ops.paged_attention(q, cache, cache, ints([[1, -1, 2], [0, 0, 0]], q), ints([2**31 - 1, -5], q))
    keys = [torch.cat([cache[1], *[cache[0] * 0] * 2]), cache[0, :0]]
    close(found, packed_reference(q[:, None], keys, keys))


def test_decoding_reaches_pages_past_two_billion_elements(normal, device):
    cache = torch.empty(2**21 + 1, 16, 1, 64, dtype=F16, device=device.name)
    q, k = normal(1, 1, 64, dtype=F16), normal(9, 1, 64, dtype=F16)
    cache[-1, :9] = k
    found = ops.paged_attention(q, cache, cache, ints([[2**21]], q), ints([9], q))
    close(found, packed_reference([q], [k], [k]))


def test_a_few_plans_serve_every_length(tmp_path, normal):
    decode = tw.function(lambda *tensors: ops.paged_attention(*tensors))
    cache = tw.Spec((tw.Dim("pages", max=4096), 16, 1, 64), "float32")
    batch, width = tw.Dim("batch", max=256), tw.Dim("width", max=2**16)
    indices = tw.Spec((batch, width), "int32"), tw.Spec((batch,), "int32")
    decode.prepare(tw.Spec((batch, 3, 64), "float32"), cache, cache, *indices, targets=["cpu"])
    tw.save(tmp_path / "decode.twb", [decode])
    loaded = getattr(tw.load(tmp_path / "decode.twb"), decode.__name__)
    for length in (5, 700, 9000):
        q, k = torch.randn(1, 3, 64), torch.randn(length, 1, 64)
        close(loaded(q, *in_pages([k], [k], 16), ints([length], q)), packed_reference([q], [k], [k]))


def test_one_captured_graph_serves_a_growing_sequence(normal, device):
    if device.name != "cuda":
        pytest.skip("needs CUDA graphs")
    q, k, v = normal(1, 8, 128, dtype=BF16), normal(3000, 2, 128, dtype=BF16), normal(3000, 2, 128, dtype=BF16)
    paged, length, graph = in_pages([k], [v], 16), ints([1], q), torch.cuda.CUDAGraph()
    ops.paged_attention(q, *paged, length)
    with torch.cuda.graph(graph):
        out = ops.paged_attention(q, *paged, length)
    for n in (1, 129, 3000):
        length.fill_(n)
        graph.replay()
        close(out, packed_reference([q], [k[:n]], [v[:n]]))


# ---- Writing the cache

SLOTS = [7, -1, 0, 15, 14, -5, 2**31 - 1]  # of which three pages of five hold the first, third and fifth


def cached(cache, rows):
    expected = cache.clone().flatten(0, 1)
    expected[[7, 0, 14]] = rows[[0, 2, 4]].to(cache)
    return expected.view(cache.shape)


@pytest.mark.ragged
def test_tokens_go_to_their_slots_and_those_out_of_range_nowhere(normal):
    k, v, both = (
        normal(7, 70, 48, dtype=BF16)[..., ::2],
        normal(7, 70, 24, dtype=BF16),
        normal(3, 2, 5, 70, 24, dtype=BF16),
    )
    expected = torch.stack([cached(both[:, 0], k), cached(both[:, 1], v)], 1)
    ops.reshape_and_cache(k, v, *both.unbind(1), ints(SLOTS, k, torch.int64))
    assert torch.equal(both, expected)


@pytest.mark.parametrize(
    ("size", "rotated", "is_neox", "dtype"), [(64, 64, True, BF16), (80, 24, True, F32), (96, 48, False, F16)]
)
@pytest.mark.ragged
@pytest.mark.sampled(1)
def test_the_fused_rotation_turns_queries_and_keys_and_copies_values(normal, size, rotated, is_neox, dtype):
    qkv, (key_cache, value_cache) = normal(7, 21 * size, dtype=dtype), normal(2, 3, 5, 3, size, dtype=dtype)
    angles, positions = normal(50, rotated // 2), ints([3, 0, 49, 7, 8, 9, 1], qkv, torch.int64)
    heads = qkv.view(7, 21, size).double()
    halves = (slice(rotated // 2), slice(rotated // 2, rotated))
    x, y = halves if is_neox else (slice(0, rotated, 2), slice(1, rotated, 2))
    turned = torch.complex(heads[:, :18, x], heads[:, :18, y]) * torch.exp(1j * angles[positions, None].double())
    heads[:, :18, x], heads[:, :18, y] = turned.real, turned.imag
    keys, values, before = cached(key_cache, heads[:, 15:18]), cached(value_cache, heads[:, 18:]), qkv.clone()
    table = torch.cat([angles.cos(), angles.sin()], 1)
    q = ops.rotary_embedding_and_cache(positions, qkv, table, key_cache, value_cache, ints(SLOTS, qkv), is_neox)
    close(q, heads[:, :15])
    close(key_cache, keys)
    assert torch.equal(value_cache, values)
    assert torch.equal(qkv, before)


# ---- Refusals

X, CACHE, INDEX = torch.zeros(2, 4, 8, 16), torch.zeros(2, 3, 8, 2, 16), torch.zeros(2, dtype=torch.int32)
Q, TABLE = X[:, :, 0], INDEX[:, None]
REFUSALS = {
    "enable_gqa=True": lambda: sdpa(X, X[:, :2], X[:, :2]),
    "not a multiple": lambda: sdpa(X, X[:, :3], X[:, :3], enable_gqa=True),
    "8 keys but 7 values": lambda: sdpa(X, X, X[:, :, :7]),
    "that of the keys is 8": lambda: sdpa(X, X[..., :8], X),
    "from 1 to 256": lambda: sdpa(*[torch.zeros(1, 257)] * 3),
    "key must be float32": lambda: sdpa(X, X.half(), X),
    "does not broadcast": lambda: sdpa(X, X, X, X),
    "the batches .* do not broadcast": lambda: sdpa(X, *[torch.zeros(3, 4, 8, 16)] * 2),
    "dropout": lambda: sdpa(X, X, X, dropout_p=0.1),
    "softcap must be": lambda: sdpa(X, X, X, softcap=-1.0),
    "window_size must be": lambda: sdpa(X, X, X, window_size=4),
    "overlaps an input": lambda: sdpa(X, X, X, out=X),
    "seq_lens must have the shape": lambda: ops.paged_attention(Q, *CACHE, TABLE, INDEX[:1]),
    "block_tables must be int32 or int64": lambda: ops.paged_attention(Q, *CACHE, TABLE.float(), INDEX),
    "only for float8": lambda: ops.paged_attention(Q, *CACHE, TABLE, INDEX, k_scale=2.0),
    "needs seqused_k": lambda: ops.varlen_attn(Q[:, :2], *CACHE, INDEX, None, 1, 1, block_table=TABLE[:1]),
    "cu_seq_k must be a tensor": lambda: ops.varlen_attn(Q, Q, Q, INDEX, None, 1, 1),
    "key must have the shape": lambda: ops.reshape_and_cache(Q, Q, *CACHE, INDEX),
    "key_cache overlaps": lambda: ops.reshape_and_cache(Q[:, :2], Q[:, :2], CACHE[0], CACHE[0], INDEX),
    "qkv has 64 columns": lambda: ops.rotary_embedding_and_cache(INDEX, Q.flatten(1), Q[0], *CACHE, INDEX),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_wrong_arguments_are_refused_with_the_cause(message):
    with pytest.raises(tw.RefusedError, match=message):
        REFUSALS[message]()
