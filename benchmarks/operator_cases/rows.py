"""The transformer's memory-bound operators, beside PyTorch, torch.compile and Liger. In bfloat16 unless it is said."""

import importlib.util
from functools import cache, partial

import torch
import torch.nn.functional as F

from operator_cases import Case
from tilewright import ops

TOKENS = 1, 16, 512, 4096
HIDDEN, MLP, VOCABULARY = (2048, 4096), (8192, 14336), 128256
LARGE, ODD = (16384, 4096), (1001, 3333)
torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def from_liger(module, function, *arguments):
    """Returns a call of one of Liger's autograd functions, or None if Liger is not installed."""
    if not importlib.util.find_spec("liger_kernel"):
        return None
    return lambda: getattr(importlib.import_module(f"liger_kernel.ops.{module}"), function).apply(*arguments)


def case(group, name, ours, plain, arguments, size, liger=None, **options):
    compiled = cache(partial(torch.compile, plain, dynamic=False))  # merely wrapping a function imports Inductor
    peers = {"PyTorch": partial(plain, *arguments), "torch.compile": lambda: compiled()(*arguments)}
    return Case(group, name, ours, peers | ({"Liger": liger} if liger else {}), size, **options)


def norms(rows, width):
    x, residual, weight, bias = normal(rows, width), normal(rows, width), normal(width), normal(width)
    name, size, kept, out = f"{rows}×{width}", x.nbytes, residual.clone(), torch.empty_like(x)

    def rms_norm(x, weight):
        return F.rms_norm(x, x.shape[-1:], weight, 1e-6)

    def added(x, residual, weight):
        return rms_norm(total := x + residual, weight), total

    def layer_norm(x, weight, bias):
        return F.layer_norm(x, x.shape[-1:], weight, bias)

    ours = partial(ops.rms_norm, x, (width,), weight, 1e-6)
    liger = from_liger("rms_norm", "LigerRMSNormFunction", x, weight, 1e-6)
    yield case("rms_norm", name, ours, rms_norm, (x, weight), 2 * size, liger)
    ours = partial(ops.fused_add_rms_norm, x, kept, weight, 1e-6, out=out)
    liger = from_liger("fused_add_rms_norm", "LigerFusedAddRMSNormFunction", x, residual, weight, 1e-6)
    yield case("fused_add_rms_norm", name, ours, added, (x, residual, weight), 4 * size, liger)
    ours = partial(ops.layer_norm, x, (width,), weight, bias)
    liger = from_liger("layer_norm", "LigerLayerNormFunction", x, weight, bias, 1e-5)
    yield case("layer_norm", name, ours, layer_norm, (x, weight, bias), 2 * size, liger)


def gates(rows, width):
    x = normal(rows, 2 * width)
    name, size, halves = f"{rows}×{width}", x.nbytes * 3 // 2, [half.contiguous() for half in x.chunk(2, -1)]

    def silu(x):
        return F.silu(x[:, :width]) * x[:, width:]

    def gelu(x):
        return F.gelu(x[:, :width], approximate="tanh") * x[:, width:]

    liger = from_liger("swiglu", "LigerSiLUMulFunction", *halves)
    yield case("silu_and_mul", name, partial(ops.silu_and_mul, x), silu, (x,), size, liger)
    liger = from_liger("geglu", "LigerGELUMulFunction", *halves)
    yield case("gelu_and_mul", name, partial(ops.gelu_and_mul, x, "tanh"), gelu, (x,), size, liger)


def softmaxes(rows, width, dtype=torch.bfloat16):
    x = normal(rows, width, dtype=dtype)
    name = f"{rows}×{width}{', float32' * (dtype == torch.float32)}"
    liger = from_liger("softmax", "LigerSoftmaxFunction", x) if width <= 65536 else None  # it refuses longer rows
    yield case("softmax", name, partial(ops.softmax, x), lambda x: x.softmax(-1), (x,), 2 * x.nbytes, liger)
    yield case("log_softmax", name, partial(ops.log_softmax, x), lambda x: x.log_softmax(-1), (x,), 2 * x.nbytes)


def causal_softmax(heads, tokens):
    x = normal(heads, tokens, tokens)

    def plain(x):
        at = torch.arange(tokens, device="cuda")
        return x.masked_fill(at > at[:, None], -torch.inf).softmax(-1)

    return case(
        "causal_softmax", f"{heads}×{tokens}×{tokens}", partial(ops.causal_softmax, x), plain, (x,), 2 * x.nbytes
    )


def rotary(tokens, size):
    query, key, table = (
        normal(tokens, 32, size),
        normal(tokens, 8, size),
        normal(tokens, size).div_(2).clamp_(-0.7, 0.7),
    )
    positions, ours, theirs = (
        torch.arange(tokens, device="cuda"),
        (query.clone(), key.clone()),
        (query.clone(), key.clone()),
    )

    def plain(query, key, table, positions):
        cos, sin = table[positions, None].chunk(2, -1)
        halves = (heads.chunk(2, -1) for heads in (query, key))
        return tuple(torch.cat([x * cos - y * sin, y * cos + x * sin], -1) for x, y in halves)

    angles = [half.repeat(1, 1, 2) for half in table.chunk(2, -1)]
    liger = from_liger("rope", "LigerRopeFunction", *(heads[None].transpose(1, 2) for heads in theirs), *angles)
    work, moved = partial(ops.rotary_embedding, positions, *ours, size, table), 2 * (query.nbytes + key.nbytes)
    return case(
        "rotary_embedding",
        f"{tokens} tokens, heads of {size}",
        work,
        plain,
        (query, key, table, positions),
        moved,
        liger,
    )


def embedding(tokens, weight):
    ids, width = torch.randint(len(weight), (tokens,), device="cuda"), weight.shape[1]
    ours = partial(ops.embedding, ids, weight)
    return case(
        "embedding", f"{tokens}×{width}", ours, lambda *given: F.embedding(*given), (ids, weight), 4 * tokens * width
    )


def choices(rows):
    x, name = normal(rows, VOCABULARY), f"{rows}×{VOCABULARY}"
    yield case("argmax", name, partial(ops.argmax, x, -1), lambda x: x.argmax(-1), (x,), x.nbytes, tolerance=0)

    def plain(x):
        values, places = x.topk(50)
        shares = values.float().softmax(-1)
        shares = shares * (shares.cumsum(-1) - shares < 0.9)
        return places.gather(1, (shares / torch.empty_like(shares).exponential_()).argmax(-1, keepdim=True))

    def check(drawn):
        assert (x.gather(1, drawn[:, None]) >= x.topk(50).values[:, -1:]).all()

    ours = partial(ops.sample, x, 1.0, 50, 0.9, seed=0)
    yield case("sample", f"top 50 and 0.9, {name}", ours, plain, (x,), x.nbytes, check=check)


def cases():
    for shape in (*((tokens, width) for width in HIDDEN for tokens in TOKENS), LARGE, ODD):
        yield from norms(*shape)
    for shape in (*((tokens, width) for width in MLP for tokens in TOKENS), ODD):
        yield from gates(*shape)
    for shape in (LARGE, ODD, (1, VOCABULARY), (16, VOCABULARY)):
        yield from softmaxes(*shape)
    yield from softmaxes(32, 151936, torch.float32)
    yield causal_softmax(32, 512)
    yield causal_softmax(8, 4096)
    for width in HIDDEN:
        weight = normal(32000, width)
        for tokens in (*TOKENS, *[16384] * (width == 4096)):
            yield rotary(tokens, width // 32)
            yield embedding(tokens, weight)
    for rows in TOKENS[:3]:
        yield from choices(rows)
