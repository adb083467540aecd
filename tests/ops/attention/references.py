"""Attention in float64, and the inputs that its tests build."""

import torch

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
TOLERANCES = {F32: 2e-5, F16: 3e-3, BF16: 2e-2}
CAUSAL = (-1, 0)
NAN, INF = float("nan"), float("inf")


def close(found, expected):
    tolerance = TOLERANCES[found.dtype]
    torch.testing.assert_close(found.cpu().double(), expected.cpu().double(), rtol=tolerance, atol=tolerance)


def reference_scores(q, k, mask=None, window_size=(-1, -1), softcap=None, scale=None, shift=0):
    """On (..., heads, positions, size). Query i stands at key i + shift."""
    k = k.cpu().double().repeat_interleave(q.shape[-3] // k.shape[-3], -3)
    scores = q.cpu().double() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask.cpu(), -INF) if mask.dtype == torch.bool else scores + mask.cpu().double()
    ahead = torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None] - shift
    left, right = (INF if side < 0 else side for side in window_size)
    return scores.masked_fill((ahead < -left) | (ahead > right), -INF)


def reference(q, k, v, *args, **options):
    scores = reference_scores(q, k, *args, **options)
    blind = (scores == -INF).all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return weights @ v.cpu().double().repeat_interleave(q.shape[-3] // v.shape[-3], -3)


def packed_reference(queries, keys, values, **options):
    """Each is a list of (positions, heads, size)."""
    results = [
        reference(*(x.transpose(0, 1) for x in (q, k, v)), shift=len(k) - len(q), **options).transpose(0, 1)
        for q, k, v in zip(queries, keys, values, strict=True)
    ]
    return torch.cat(results)


def reference_gradients(attention, grad, *tensors, **options):
    """Differentiates one of the references above."""
    exact = [x.cpu().double().requires_grad_() for x in tensors]
    return torch.autograd.grad(attention(*exact, **options), exact, grad.cpu().double())


def close_gradients(found, expected):
    """A gradient is a long sum, so its error goes with the size of its neighbours."""
    for ours, exact in zip(found, expected, strict=True):
        scale = exact.std().clamp(min=1) if exact.numel() > 1 else 1
        close((ours.cpu().double() / scale).to(ours.dtype), exact / scale)


def in_pages(keys, values, page_size, spare=1):
    """Caches that are NaN wherever nothing was put, and their table, whose unused entries are out of range."""
    width = max(map(len, keys)) // page_size + spare
    table = torch.randperm(len(keys) * width).view(len(keys), width)
    caches = [torch.full((table.numel(), page_size, *x[0].shape[1:]), NAN, dtype=x[0].dtype) for x in (keys, values)]
    for row, key, value in zip(table, keys, values, strict=True):
        at = torch.arange(len(key))
        for cache, rows in zip(caches, (key, value), strict=True):
            cache[row[at // page_size], at % page_size] = rows.cpu()
        row[-(-len(key) // page_size) :] = 2**30
    return [x.to(keys[0].device) for x in (*caches, table.int())]


def ints(values, like, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=like.device)


def starts(parts):
    return ints([0, *map(len, parts)], parts[0]).cumsum(0).int()
