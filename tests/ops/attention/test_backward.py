"""The gradients of attention and its dropout, against PyTorch's autograd in float64."""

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
    close_gradients,
    ints,
    packed_reference,
    reference,
    reference_gradients,
    reference_scores,
    starts,
)

import tilewright as tw
from tilewright import ops

sdpa, backward = ops.scaled_dot_product_attention, ops.scaled_dot_product_attention_backward


@pytest.fixture
def normal(device, untuned):
    torch.manual_seed(0)
    return lambda *shape, dtype=F32: torch.randn(shape).to(device.name, dtype)


def gradients(grad, q, k, v, mask=None, **options):
    options |= {"attn_mask": mask, "enable_gqa": True}
    return backward(grad, q, k, v, *sdpa(q, k, v, return_lse=True, **options), **options)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("size", "value_size", "dtype", "options"),
    [(32, 32, F32, {"window_size": CAUSAL}), (24, 40, BF16, {"window_size": (70, 9), "softcap": 1.5, "scale": -0.4})],
)
@pytest.mark.sampled(1)
def test_gradients_at_ragged_lengths_with_grouped_heads(normal, size, value_size, dtype, options):
    for queries, keys in [(130, 130), (70, 201), (201, 70)]:
        q, grad = (
            normal(2, queries, 6, size, dtype=dtype).transpose(1, 2),
            normal(2, 6, queries, value_size, dtype=dtype),
        )
        k, v = normal(2, 2, keys, size, dtype=dtype), normal(2, 2, keys, value_size, dtype=dtype)
        found = gradients(grad, q, k, v, **options)
        close_gradients(found, reference_gradients(reference, grad, q, k, v, **options))
        assert found[0].stride() == q.stride()


@pytest.mark.parametrize("is_bias", [False, True])
@pytest.mark.sampled(1)
def test_a_query_that_sees_no_key_adds_no_gradient(normal, is_bias):
    grad, q, k, v = normal(4, 2, 2, 3, 70, 16, dtype=F16)
    kept = normal(2, 1, 1, 70, 70) > 0
    kept[..., 5, :], kept[..., 69, :64] = False, False
    mask = normal(3, 70, 70, dtype=F16).masked_fill(~kept, -INF) if is_bias else kept
    found = gradients(grad, q, k, v, mask)
    close_gradients(found, reference_gradients(reference, grad, q, k, v, mask=mask))
    assert not found[0][..., 5, :].any()


@pytest.mark.ragged
@pytest.mark.parametrize("is_bias", [False, True])
@pytest.mark.sampled(1)
def test_a_mask_with_one_row_serves_every_query_in_both_passes(normal, is_bias):
    (grad, q), (k, v) = normal(2, 2, 4, 131, 16, dtype=F16), normal(2, 2, 2, 150, 16, dtype=F16)
    masks = normal(2, 4, 1, 300, dtype=F16)
    masks[0, 1] = -1  # a head that sees nothing
    masks = masks.masked_fill(masks < 0, -INF) if is_bias else masks > 0
    for mask in (masks[:, :1, :, :150], masks[..., ::2], masks[1, 0, 0, 150:].expand(131, 150), masks[..., :1]):
        close(sdpa(q, k, v, mask, enable_gqa=True), reference(q, k, v, mask))
        close_gradients(gradients(grad, q, k, v, mask), reference_gradients(reference, grad, q, k, v, mask=mask))


def test_gradients_are_written_to_the_parts_of_one_tensor(normal):
    qkv, grad = normal(2, 70, 8, 64, dtype=BF16), normal(2, 4, 70, 64, dtype=BF16)
    of_qkv = torch.full_like(qkv, NAN)
    (q, k, v), parts = ([part.transpose(1, 2) for part in whole.split((4, 2, 2), 2)] for whole in (qkv, of_qkv))
    found = backward(grad, q, k, v, *sdpa(q, k, v, enable_gqa=True, return_lse=True), enable_gqa=True, grads=parts)
    assert [tensor.data_ptr() for tensor in found] == [part.data_ptr() for part in parts]
    close_gradients(parts, reference_gradients(reference, grad, q, k, v))


def test_no_queries_or_no_keys_give_zeros(normal):
    x = normal(1, 2, 70, 16)
    for q, k in [(x, x[:, :, :0]), (x[:, :, :0], x)]:
        found = backward(q, q, k, k, q, q[..., 0])
        assert all(torch.equal(a, torch.zeros_like(b)) for a, b in zip(found, (q, k, k), strict=True))


@pytest.mark.ragged
def test_packed_sequences_get_their_own_gradients_and_spare_rows_zeros(normal):
    lengths = [(70, 70), (0, 5), (1, 200), (130, 150), (9, 0), (20, 7), *[(1, 2)] * 140]
    query_lengths, key_lengths = zip(*lengths, strict=True)
    (grad, q), (k, v) = normal(2, sum(query_lengths) + 3, 4, 24), normal(2, sum(key_lengths) + 2, 2, 24)
    grad[-3:], q[-3:], k[-2:], v[-2:] = NAN, NAN, NAN, NAN
    bounds = starts(q[:-3].split(query_lengths)), starts(k[:-2].split(key_lengths))
    options = {"window_size": CAUSAL, "enable_gqa": True}
    results = ops.varlen_attn(q, k, v, *bounds, 130, 200, return_lse=True, **options)

    def packed(q, k, v):
        keys, values = k[:-2].split(key_lengths), v[:-2].split(key_lengths)
        return packed_reference(q[:-3].split(query_lengths), keys, values, window_size=CAUSAL)

    found = ops.varlen_attn_backward(grad, q, k, v, *results, *bounds, **options)
    close_gradients(found, reference_gradients(packed, grad[:-3], q, k, v))


def dropped_weights(q, k, **options):
    """With the identity for values, attention returns its weights."""
    identity = torch.eye(k.shape[-2], dtype=k.dtype, device=k.device).expand(*k.shape[:-1], -1)
    return sdpa(q, k, identity, **options)


def test_dropout_zeroes_independent_weights_and_scales_the_rest(normal):
    q, k = normal(2, 2, 150, 16), normal(2, 2, 128, 16)
    found = dropped_weights(q, k, dropout_p=0.3, seed=5)
    kept = (found != 0).cpu()
    close(found, reference_scores(q, k).softmax(-1) * kept / 0.7)
    assert abs(kept.float().mean() - 0.7) < 0.01
    another = dropped_weights(q, k, dropout_p=0.3, seed=6).cpu() != 0
    for other in [another, *(kept.roll(1, dim) for dim in range(4)), *(kept.roll(n, 3) for n in (2, 8, 64))]:
        assert abs((kept & other).float().mean() - 0.49) < 0.01
    assert not dropped_weights(q, k, dropout_p=1.0, seed=5).any()


def test_the_backward_pass_and_packed_sequences_drop_the_same_weights(normal):
    (grad, q), (k, v) = normal(2, 2, 2, 150, 16), normal(2, 2, 2, 128, 16)
    factors = (dropped_weights(q, k, dropout_p=0.3, seed=5) != 0).cpu() / 0.7
    expected = reference_gradients(lambda q, k, v: reference_scores(q, k).softmax(-1) * factors @ v, grad, q, k, v)
    close_gradients(gradients(grad, q, k, v, dropout_p=0.3, seed=5), expected)

    def pack(tensor):
        return tensor.transpose(1, 2).flatten(0, 1)

    tensors, bounds = [*map(pack, (q, k, v))], (ints([0, 150, 300], q), ints([0, 128, 256], q))
    options = {"dropout_p": 0.3, "seed": ints(5, q, torch.int64)}
    results = ops.varlen_attn(*tensors, *bounds, 150, 128, return_lse=True, **options)
    close_gradients(ops.varlen_attn_backward(pack(grad), *tensors, *results, *bounds, **options), map(pack, expected))


X = torch.zeros(2, 4, 8, 16)
REFUSALS = {
    "lse must be float32": lambda: backward(X, X, X, X, X, X[..., 0].half()),
    "lse must have the shape": lambda: backward(X, X, X, X, X, X[..., 0, :]),
    "grad_out must have the shape": lambda: backward(X[:1], X, X, X, X, X[..., 0]),
    "Expand the key": lambda: backward(X, X, X[:1], X[:1], X, X[..., 0]),
    "grads must be three": lambda: backward(X, X, X, X, X, X[..., 0], grads=[X.clone()]),
    r"grads\[2\] overlaps": lambda: backward(X, X, X, X, X, X[..., 0], grads=[X.clone(), *[X.clone()] * 2]),
    "dropout needs seed": lambda: backward(X, X, X, X, X, X[..., 0], dropout_p=0.1),
    "dropout_p must be": lambda: sdpa(X, X, X, dropout_p=1.5, seed=0),
    "cu_seq_k must have the shape": lambda: ops.varlen_attn_backward(
        *[X[0]] * 5, X[0, ..., 0].T, ints([0, 4], X), ints([0, 2, 4], X)
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_wrong_arguments_are_refused_with_the_cause(message):
    with pytest.raises(tw.RefusedError, match=message):
        REFUSALS[message]()
