"""Attention and the paged cache, in bfloat16, with the 32 query heads and 8 key heads of Llama 1B and 8B."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from operator_cases import Case
from tilewright import ops

HEADS, KEY_HEADS, PAGE = 32, 8, 16
HEAD_SIZES = {"1B": 64, "8B": 128}
BACKENDS = {"FlashAttention-2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def ints(*values: int) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def pytorch(backend: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    """On (batch, positions, heads, head size)."""
    with sdpa_kernel(BACKENDS[backend]):
        by_heads = (x.transpose(1, 2) for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(*by_heads, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)


def shuffled_pages(k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, ...]:
    order = torch.randperm(k.shape[0] * k.shape[1] // PAGE, device="cuda")
    return *(x.view(-1, PAGE, *x.shape[2:])[order] for x in (k, v)), order.argsort().view(len(k), -1).int()


def causal(name: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Case:
    def ours() -> torch.Tensor:
        by_heads = (x.transpose(1, 2) for x in (q, k, v))
        return ops.scaled_dot_product_attention(*by_heads, is_causal=True, enable_gqa=True).transpose(1, 2)

    peers = {backend: partial(pytorch, backend, q, k, v, True) for backend in BACKENDS}
    return Case("causal attention", name, ours, peers, flops=2 * q.numel() * q.shape[1])


def prefill(name: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Case:
    *caches, table = shuffled_pages(k, v)
    tokens, starts, lengths = q.shape[1], ints(0, q.shape[1]), ints(q.shape[1])
    options = {"window_size": (-1, 0), "enable_gqa": True, "seqused_k": lengths, "block_table": table}
    ours = partial(ops.varlen_attn, q[0], *caches, starts, None, tokens, tokens, **options)
    peers = {"FlashAttention-2 without pages": lambda: pytorch("FlashAttention-2", q, k, v, True)[0]}
    return Case("prefill from pages", name, ours, peers, flops=2 * q.numel() * tokens)


def decode(model: str, batch: int, length: int) -> Case:
    size = HEAD_SIZES[model]
    q, k, v = normal(batch, 1, HEADS, size), *normal(2, batch, length, KEY_HEADS, size)
    ours = partial(ops.paged_attention, q[:, 0], *shuffled_pages(k, v), ints(*[length] * batch))
    peers = {"FlashAttention-2 without pages": lambda: pytorch("FlashAttention-2", q, k, v, False)[:, 0]}
    return Case("paged attention", f"{model}, {batch} of {length}", ours, peers, bytes=2 * k.nbytes)


def rotation(model: str, tokens: int) -> Case:
    size = HEAD_SIZES[model]
    qkv, table, caches = normal(tokens, 48 * size), normal(4096, size), normal(2, 256, PAGE, KEY_HEADS, size)
    positions, slots = torch.arange(tokens, device="cuda"), torch.randperm(4096, device="cuda")[:tokens]

    def peer() -> torch.Tensor:
        heads, (cos, sin) = qkv.view(tokens, -1, size), table[positions, None].chunk(2, -1)
        x, y = heads[:, :-KEY_HEADS].chunk(2, -1)
        turned = torch.cat([x * cos - y * sin, y * cos + x * sin], -1)
        caches[0].flatten(0, 1)[slots], caches[1].flatten(0, 1)[slots] = turned[:, HEADS:], heads[:, -KEY_HEADS:]
        return turned[:, :HEADS]

    ours = partial(ops.rotary_embedding_and_cache, positions, qkv, table, *caches, slots)
    name = f"{model}, {tokens} tokens"
    return Case("rotary_embedding_and_cache", name, ours, {"PyTorch": peer}, 2 * qkv.nbytes)


def cache_write(model: str, tokens: int) -> Case:
    new, caches = normal(2, tokens, KEY_HEADS, HEAD_SIZES[model]), normal(2, 256, PAGE, KEY_HEADS, HEAD_SIZES[model])
    slots, theirs = torch.randperm(4096, device="cuda")[:tokens], caches.clone()

    def ours() -> torch.Tensor:
        ops.reshape_and_cache(*new, *caches, slots)
        return caches.flatten(1, 2)

    peers = {"PyTorch": lambda: theirs.flatten(1, 2).index_copy_(1, slots, new)}
    return Case("reshape_and_cache", f"{model}, {tokens} tokens", ours, peers, 2 * new.nbytes)


def cases() -> Iterator[Case]:
    q, k, v = normal(3, 4, 32, 4096, 128).transpose(2, 3)
    yield causal("4×32×4096×128", q, k, v)
    for model, size in HEAD_SIZES.items():
        for tokens in (16, 512, 4096):
            q, k, v = normal(1, tokens, HEADS, size), *normal(2, 1, tokens, KEY_HEADS, size)
            yield causal(f"{model}, {tokens} tokens", q, k, v)
            yield prefill(f"{model}, {tokens} tokens", q, k, v)
        for batch, length in ((1, 128), (1, 256), (1, 4096), (16, 512), (32, 4096)):
            yield decode(model, batch, length)
        for tokens in (1, 16, 512, 4096):
            yield rotation(model, tokens)
            yield cache_write(model, tokens)
