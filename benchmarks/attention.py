"""Attention beside cuDNN and FlashAttention-2, forward and backward, and decoding beside the bandwidth of a copy.

A case is named batch×heads×positions×head size. Tensors are bfloat16, laid out as (batch, positions, heads, head size).
Heads of "32/8" are 32 heads of queries that share 8 heads of keys.
"""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from operator_cases import Case
from operators import METHOD, Timed, prepare
from report import Report, command_line, destination
from timing import copy_bandwidth, side_stream
from turns import Failure, measure_all

SIZES = [(64, 12, 197), (32, 12, 512), (8, 32, 1024), (5, 20, 2500), (4, 32, 4096), (2, 16, 8192), (1, 16, 16384)]
GROUPED = [(4, 32, 2048, 64), (1, 32, 8192, 64)]  # with 8 heads of keys
BACKENDS = {"cuDNN": "CUDNN_ATTENTION", "FlashAttention-2": "FLASH_ATTENTION"}
PAGE = 16


def normal(batch: int, heads: int, length: int, size: int) -> Any:
    import torch

    return torch.randn(batch, length, heads, size, dtype=torch.bfloat16, device="cuda").transpose(1, 2)


def pytorch(peer: str, *tensors: Any, **options: Any) -> Any:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(getattr(SDPBackend, BACKENDS[peer])):
        return torch.nn.functional.scaled_dot_product_attention(*tensors, **options)


def after_forward(forward: Callable[[], Any], backward: Callable[[Any], Any]) -> Callable[[], Any]:
    """Returns a call of `backward`. Its forward pass runs once, on the stream where autograd will be captured."""
    import torch

    saved = []

    def call() -> Any:
        if not saved:
            torch.cuda.synchronize()
            with torch.cuda.stream(side_stream()):
                saved.append(forward())
            torch.cuda.synchronize()
        return backward(saved[0])

    return call


def inputs_of(shape: tuple[int, int, int, int], causal: bool, group: int) -> tuple[str, list[Any], dict[str, bool]]:
    """Returns a case's name, its query, key and value, and its options. `group` query heads share a head of keys."""
    batch, heads, length, size = shape
    name = "×".join(map(str, (batch, heads if group == 1 else f"{heads}/{heads // group}", length, size)))
    tensors = [normal(batch, count, length, size) for count in (heads, heads // group, heads // group)]
    return name, tensors, {"is_causal": causal, "enable_gqa": group > 1}


def forward(shape: tuple[int, int, int, int], causal: bool, group: int = 1) -> Case:
    from tilewright import ops

    name, inputs, options = inputs_of(shape, causal, group)
    ours = partial(ops.scaled_dot_product_attention, *inputs, **options)
    peers = {peer: partial(pytorch, peer, *inputs, **options) for peer in BACKENDS}
    table = "forward, causal" if causal else "forward"
    return Case(table, name, ours, peers, flops=(2 if causal else 4) * inputs[0].numel() * shape[2])


def backward(shape: tuple[int, int, int, int], causal: bool, group: int = 1) -> Case:
    import torch

    from tilewright import ops

    grad, (name, inputs, options) = normal(*shape), inputs_of(shape, causal, group)
    ours = after_forward(
        partial(ops.scaled_dot_product_attention, *inputs, **options, return_lse=True),
        lambda results: ops.scaled_dot_product_attention_backward(grad, *inputs, *results, **options),
    )

    def theirs(peer: str) -> Callable[[], Any]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        differentiate = partial(torch.autograd.grad, inputs=leaves, grad_outputs=grad, retain_graph=True)
        return after_forward(partial(pytorch, peer, *leaves, **options), differentiate)

    table, peers = "backward, causal" if causal else "backward", {peer: theirs(peer) for peer in BACKENDS}
    return Case(table, name, ours, peers, flops=(5 if causal else 10) * grad.numel() * shape[2])


def padded(shape: tuple[int, int, int, int]) -> Case:
    """The sequences' lengths go evenly from the whole to half of it. Only visible keys count as work."""
    import torch

    from tilewright import ops

    batch, _, length, _ = shape
    q, k, v = (normal(*shape) for _ in "qkv")
    mask = (torch.arange(length) < torch.linspace(length, length // 2, batch)[:, None])[:, None, None].cuda()
    ours = partial(ops.scaled_dot_product_attention, q, k, v, mask)
    peers = {"cuDNN": partial(pytorch, "cuDNN", q, k, v, mask)}
    return Case("forward, padding mask", "×".join(map(str, shape)), ours, peers, flops=3 * q.numel() * length)


def decode(batch: int, length: int, size: int, tokens: int, stored: str) -> Case:
    """32 query heads share 8 heads of keys. The peer has no pages, and reads the same numbers as bfloat16."""
    import torch
    from torch.nn.attention.bias import causal_lower_right

    from tilewright import ops

    q, dtype = normal(batch, 32, tokens, size), getattr(torch, stored)
    k, v = (normal(batch, 8, length, size).to(dtype).bfloat16() for _ in "kv")
    order = torch.randperm(batch * length // PAGE, device="cuda")
    caches = [tensor.transpose(1, 2).view(-1, PAGE, 8, size)[order].to(dtype) for tensor in (k, v)]
    paging = order.argsort().view(batch, -1).int(), torch.full((batch,), length, dtype=torch.int32, device="cuda")
    ours = partial(ops.paged_attention, q[:, :, 0] if tokens == 1 else q.transpose(1, 2), *caches, *paging)
    mask = None if tokens == 1 else causal_lower_right(tokens, length)

    def peer() -> Any:
        out = pytorch("FlashAttention-2", q, k, v, attn_mask=mask, enable_gqa=True)
        return out[:, :, 0] if tokens == 1 else out.transpose(1, 2)

    name = f"{batch} of {length}, heads of {size}, {stored}" + f", {tokens} tokens" * (tokens > 1)
    return Case("paged decoding", name, ours, {"FlashAttention-2 without pages": peer}, bytes=2 * caches[0].nbytes)


def cases_of(parts: list[str]) -> Iterator[Case]:
    for causal in (False, True) * ("forward" in parts):
        yield from (forward((*sizes, size), causal) for size in (64, 128) for sizes in SIZES)
        yield from (forward((batch, heads // 2, length, 256), causal) for batch, heads, length in SIZES[::2])
        yield from (forward(shape, causal, group=4) for shape in GROUPED * causal)
    if "padding" in parts:
        yield from map(
            padded, [(1, 12, 77, 64), (8, 12, 100, 64), (4, 8, 197, 128), (32, 12, 512, 64), (8, 16, 2048, 128)]
        )
    for causal in (False, True) * ("backward" in parts):
        yield from (backward((*sizes, size), causal) for size in (64, 128) for sizes in (*SIZES[:2], *SIZES[2::2]))
        yield from (backward(shape, causal, group=4) for shape in GROUPED * causal)
    for size in (64, 128) * ("decoding" in parts):
        yield decode(128, 2048, size, 1, "bfloat16")
        for tokens, stored in ((1, "bfloat16"), (4, "bfloat16"), (1, "float8_e4m3fn")):
            yield decode(32, 4096, size, tokens, stored)


def main() -> None:
    parts = ["forward", "padding", "backward", "decoding"]
    options = command_line(__doc__, parts).parse_args()
    os.environ["TILEWRIGHT_TUNE"] = "off"
    report = Report(" ".join(["python benchmarks/attention.py", *options.parts]), METHOD)
    results = measure_all(cases_of, options.parts or parts, partial(prepare, most_peers=None), float("inf"))
    failures = [result for result in results if isinstance(result, Failure)]
    if failures:
        report.remarks.append("Some cases have no result.")
    for result in results:
        if isinstance(result, Timed):
            report.add_times(*result)
    report.add("The device", "Copy bandwidth", {"PyTorch": copy_bandwidth() / 1e12}, "TB/s")
    report.finish(destination("attention", options, not failures))
    sys.exit("\n".join(f"\nFailed: {failure}" for failure in failures) or 0)


if __name__ == "__main__":
    main()
