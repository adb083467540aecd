"""Liger-Kernel."""

from collections.abc import Callable

import torch
from liger_kernel import transformers as layers
from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction
from liger_kernel.transformers import functional as F

from . import Sizes, Use


def _heads(s: Sizes) -> torch.Tensor:
    return s.per_head(False, s.head).transpose(1, 2)


def _angles(s: Sizes, *outer: int) -> list[torch.Tensor]:
    return [s.normal(*outer, s.length, s.head).detach() for _ in range(2)]


def _teacher(s: Sizes) -> tuple[torch.Tensor, torch.Tensor]:
    return s.rows().detach(), s.projection().detach()


def _mixing(s: Sizes) -> object:
    streams, dtype = 4, torch.float32
    x, shares = s.normal(s.batch, s.length, streams, s.hidden), streams * (streams + 2)
    numbers = s.normal(shares, dtype=dtype), *(s.normal(dtype=dtype) for _ in range(3))
    phi = s.normal(streams * s.hidden, shares, scale=0.05)
    return F.liger_mhc_forward(x, torch.tanh, phi, *numbers, allow_fp32=True)


USES: dict[str, Use] = {
    "rms_norm": lambda s: F.liger_rms_norm(s.states(), s.gain(), 1e-6),
    "add_rms_norm": lambda s: F.liger_fused_add_rms_norm(s.states(), s.states(), s.gain(), 1e-6),
    "modulated_rms_norm": lambda s: F.liger_modulated_rms_norm(s.states(), s.gain(), s.normal(s.batch, s.hidden)),
    "layer_norm": lambda s: F.liger_layer_norm(s.states(), s.gain(), s.gain(), 1e-6),
    "group_norm": lambda s: F.liger_group_norm(s.normal(s.batch, 8, s.hidden), s.normal(8), s.normal(8), 8, 2, 1e-6),
    "poly_norm": lambda s: F.liger_poly_norm(s.states(), s.normal(3), s.normal()),
    "dyt": lambda s: F.liger_dyt(s.states(), s.normal(1), s.gain(), s.gain()),
    "swiglu": lambda s: F.liger_swiglu(s.states(), s.states()),
    "geglu": lambda s: F.liger_geglu(s.states(), s.states()),
    "relu_squared": lambda s: F.liger_relu_squared(s.states()),
    "softmax": lambda s: F.liger_softmax(s.states()),
    "sparsemax": lambda s: F.liger_sparsemax(s.states()),
    "rope": lambda s: F.liger_rope(_heads(s), _heads(s), *_angles(s, 1)),
    "mrope": lambda s: F.liger_qwen2vl_mrope(_heads(s), _heads(s), *_angles(s, 3, s.batch), [4, 6, 6]),
    "embedding": lambda s: LigerEmbeddingFunction.apply(s.projection().float(), s.labels().clamp(min=0)),
    "cross_entropy": lambda s: F.liger_cross_entropy(s.rows(s.vocabulary) * 1, s.labels(), label_smoothing=0.1),
    "linear_cross_entropy": lambda s: F.liger_fused_linear_cross_entropy(s.rows(), s.projection(), s.labels()),
    "kl_div": lambda s: F.liger_kl_div(s.log_shares(), s.log_shares().exp().detach(), reduction="batchmean"),
    "jsd": lambda s: F.liger_jsd(s.log_shares(), s.log_shares().detach(), s.labels()),
    "linear_jsd": lambda s: F.liger_fused_linear_jsd(s.rows(), s.projection(), *_teacher(s), s.labels()),
    "tvd": lambda s: F.liger_tvd(s.log_shares().exp(), s.log_shares().exp().detach(), s.labels(), "batchmean"),
    "attention_residual": lambda s: F.liger_attn_res(s.normal(3, s.batch, s.length, s.hidden), s.gain(), s.gain()),
    "hyper_connections": _mixing,
}


def model(s: Sizes) -> tuple[torch.nn.Module, Callable[[], torch.Tensor]]:
    """Returns four layers like Llama's, and a function that gives their loss."""
    heads, labels = s.hidden // s.head, s.labels()
    angles, tokens = _angles(s, 1), labels.clamp(min=0).view(s.batch, s.length)

    class Layer(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norms = torch.nn.ModuleList(layers.LigerRMSNorm(s.hidden) for _ in range(2))
            self.qkv, self.out, self.up = (torch.nn.Linear(s.hidden, n * s.hidden, False) for n in (3, 1, 4))
            self.down = torch.nn.Linear(2 * s.hidden, s.hidden, False)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            attended = torch.nn.functional.scaled_dot_product_attention(*F.liger_rope(q, k, *angles), v, is_causal=True)
            x = x + self.out(attended.transpose(1, 2).flatten(2))
            return x + self.down(F.liger_swiglu(*self.up(self.norms[1](x)).chunk(2, -1)))

    table = torch.nn.Embedding(s.vocabulary, s.hidden)
    net = torch.nn.Sequential(table, *(Layer() for _ in range(4)), layers.LigerRMSNorm(s.hidden))
    net.to(s.device, angles[0].dtype)
    return net, lambda: F.liger_fused_linear_cross_entropy(net(tokens).flatten(0, 1), table.weight, labels)
