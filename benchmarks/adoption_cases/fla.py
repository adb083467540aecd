"""flash-linear-attention. What takes `cu_seqlens` is used both dense and packed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from fla import layers, modules, ops
from fla.modules import activations
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.fused_cross_entropy import cross_entropy_loss
from fla.modules.fused_kl_div import fused_kl_div_loss
from fla.modules.fused_linear_cross_entropy import fused_linear_cross_entropy_loss
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.modules.norm.l2norm import l2norm
from fla.modules.norm.layernorm import layer_norm
from fla.modules.rotary import rotary_embedding
from fla.modules.token_shift import token_shift
from fla.ops.hgrn import fused_recurrent_hgrn
from fla.ops.utils import mean_pooling
from torch.nn import functional as F

from . import Sizes, Use


def _attention(function: Callable[..., object], gates: str, s: Sizes, packed: bool) -> object:
    """`gates` has a letter for each further argument: a decay for each head or key, or a rate of learning."""
    q, k, v = (s.per_head(packed, s.head) for _ in range(3))
    makers = {
        "h": lambda: F.logsigmoid(s.per_head(packed, dtype=torch.float32)),
        "k": lambda: F.logsigmoid(s.per_head(packed, s.head, dtype=torch.float32)) / 4,
        "b": lambda: s.per_head(packed).sigmoid(),
    }
    given = (makers[gate]() for gate in gates)
    return function(q, F.normalize(k, dim=-1), v, *given, cu_seqlens=s.boundaries(packed))


def _forward_only(function: Callable[..., Any]) -> Callable[..., torch.Tensor]:
    """The library refuses the backward pass of a decay for each head on Hopper, before Triton 3.7.1."""
    return lambda *args, **kwargs: function(*args, **kwargs)[0].detach()


def _sequence(s: Sizes, packed: bool) -> torch.Tensor:
    return s.per_head(packed, s.hidden // s.heads).flatten(2)


def _rotary(s: Sizes, packed: bool) -> object:
    angles = [s.normal(s.tokens, s.head // 2).detach() for _ in range(2)]
    return rotary_embedding(s.per_head(packed, s.head), *angles, cu_seqlens=s.boundaries(packed))


_OVER_SEQUENCES: dict[str, Callable[[Sizes, bool], object]] = {
    "chunk_simple_gla": partial(_attention, ops.chunk_simple_gla, ""),
    "chunk_delta_rule": partial(_attention, ops.chunk_delta_rule, "b"),
    "chunk_gla": partial(_attention, ops.chunk_gla, "k"),
    "chunk_gated_delta_rule": partial(_attention, _forward_only(ops.chunk_gated_delta_rule), "hb"),
    "recurrent_gla": partial(_attention, ops.fused_recurrent_gla, "k"),
    "recurrent_delta_rule": partial(_attention, ops.fused_recurrent_delta_rule, "b"),
    "hgrn": lambda s, p: fused_recurrent_hgrn(_sequence(s, p), -_sequence(s, p).abs(), cu_seqlens=s.boundaries(p)),
    "causal_conv1d": lambda s, p: causal_conv1d(
        _sequence(s, p), s.normal(s.hidden, 4), s.gain(), activation="silu", cu_seqlens=s.boundaries(p)
    ),
    "token_shift": lambda s, p: token_shift(_sequence(s, p), s.boundaries(p)),
    "mean_pooling": lambda s, p: mean_pooling(s.per_head(p, s.head), 16, s.boundaries(p)),
    "rotary": _rotary,
}
USES: dict[str, Use] = {
    f"{name}{', packed' * packed}": lambda s, use=use, packed=packed: use(s, packed)
    for name, use in _OVER_SEQUENCES.items()
    for packed in (False, True)
} | {
    "layer_norm": lambda s: layer_norm(s.states(), s.gain(), s.gain(), s.states(), prenorm=True),
    "gated_norm": lambda s: rms_norm_gated(s.states(), s.states(), s.gain(), None),
    "l2norm": lambda s: l2norm(s.states()),
    "swiglu": lambda s: activations.swiglu(s.states(), s.states()),
    "logsigmoid": lambda s: activations.logsigmoid(s.states()),
    "cross_entropy": lambda s: cross_entropy_loss(s.rows(s.vocabulary), s.labels()),
    "linear_cross_entropy": lambda s: fused_linear_cross_entropy_loss(s.rows(), s.labels(), s.projection()),
    "kl_div": lambda s: fused_kl_div_loss(s.rows(), s.rows().detach(), s.projection(), s.projection().detach()),
}


def model(s: Sizes) -> tuple[torch.nn.Module, Callable[[], torch.Tensor]]:
    """Returns four layers of gated linear attention, and a function that gives their loss."""
    labels = s.labels()

    class Layer(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norms = torch.nn.ModuleList(modules.RMSNorm(s.hidden) for _ in range(2))
            self.attention = layers.GatedLinearAttention(hidden_size=s.hidden, num_heads=s.hidden // s.head)
            self.mlp = modules.GatedMLP(s.hidden, intermediate_size=2 * s.hidden)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            x = x + self.attention(self.norms[0](x))[0]
            return x + self.mlp(self.norms[1](x))

    table, tokens = torch.nn.Embedding(s.vocabulary, s.hidden), labels.clamp(min=0).view(s.batch, s.length)
    net = torch.nn.Sequential(table, *(Layer() for _ in range(4)), modules.RMSNorm(s.hidden))
    net.to(s.device, s.gain().dtype)
    return net, lambda: fused_linear_cross_entropy_loss(net(tokens).flatten(0, 1), labels, table.weight)
