"""A Llama for training: an `nn.Module` over `tilewright.ops`, with the weights of a `transformers` model."""

from typing import Any

import torch
from torch import Tensor, nn

import tilewright as tw
from tilewright import ops

# Each parameter of a layer, and the weights of `transformers` whose rows it joins.
PARTS = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "output": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_and_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}
CAUSAL = {"is_causal": True, "enable_gqa": True}


def split(qkv: Any, heads: tuple[int, int, int]) -> list[Any]:
    """Views (batch, tokens, width) as the query, the key and the value, each of (batch, tokens, heads, size)."""
    return qkv.unflatten(2, (sum(heads), -1)).split(heads, 2)


def rotate(qkv: Any, heads: tuple[int, int, int], positions: Any, angles: Any) -> None:
    query, key, _ = split(qkv, heads)
    ops.rotary_embedding(positions, query, key, query.shape[3], angles)


def attend_and_save(x: Any, gain: Any, weight: Any, positions: Any, angles: Any, heads: Any, eps: float) -> Any:
    qkv = ops.norm_linear(x, gain, weight.to(x.dtype), eps=eps)
    rotate(qkv, heads, positions, angles[0])
    parts = split(qkv, heads)
    out = tw.empty(parts[0].shape, x.dtype)
    by_heads = [part.transpose(1, 2) for part in (*parts, out)]
    _, lse = ops.scaled_dot_product_attention(*by_heads[:3], **CAUSAL, return_lse=True, out=by_heads[3])
    result = out.flatten(2)
    return result, (qkv, result, lse)


@tw.function
def attend(x: Any, gain: Any, weight: Any, positions: Any, angles: Any, heads: Any, eps: float) -> Any:
    """The first half of a layer, up to its output projection.

    These operators would work under autograd one by one. As one function with a gradient of its own, they can rotate
    in place and share one buffer, which spares autograd's copies.
    """
    return attend_and_save(x, gain, weight, positions, angles, heads, eps)[0]


@attend.gradient(forward=attend_and_save)
def attend_backward(
    grad: Any, saved: Any, x: Any, gain: Any, weight: Any, positions: Any, angles: Any, heads: Any, eps: float
) -> Any:
    qkv, out, lse = saved
    grad, out = (tensor.unflatten(2, (heads[0], -1)) for tensor in (grad, out))
    of_qkv = tw.empty(qkv.shape, qkv.dtype)
    by_heads = [part.transpose(1, 2) for part in (grad, *split(qkv, heads), out, *split(of_qkv, heads))]
    ops.scaled_dot_product_attention_backward(*by_heads[:5], lse, **CAUSAL, grads=by_heads[5:])
    rotate(of_qkv, heads, positions, angles[1])
    found = ops.norm_linear.backward(of_qkv, x, gain, weight.to(x.dtype), eps=eps)
    return found["input"], found["norm_weight"], found["weight"]


class Layer(nn.Module):
    def __init__(self, source: nn.Module, config: Any) -> None:
        super().__init__()
        self.heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
        self.eps = config.rms_norm_eps
        for name, parts in PARTS.items():
            joined = torch.cat([source.get_submodule(part).weight.detach() for part in parts])
            self.register_parameter(name, nn.Parameter(joined))

    def forward(self, x: Tensor, positions: Tensor, angles: Tensor) -> Tensor:
        attended = attend(x, self.attention_norm, self.qkv, positions, angles, self.heads, self.eps)
        x = ops.linear(attended, self.output, residual=x)
        hidden = ops.gated_linear(x, self.gate_and_up, norm_weight=self.mlp_norm, eps=self.eps)
        return ops.linear(hidden, self.down, residual=x)


class Llama(nn.Module):
    """Returns the mean loss of predicting each token from those before it."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        config, model = source.config, source.model
        if config.model_type != "llama" or config.attention_bias or config.mlp_bias or config.hidden_act != "silu":
            raise ValueError("this example takes models of the type llama, with SiLU and no biases")
        self.eps = config.rms_norm_eps
        self.embedding = nn.Parameter(model.embed_tokens.weight.detach().clone())
        self.layers = nn.ModuleList(Layer(layer, config) for layer in model.layers)
        self.norm = nn.Parameter(model.norm.weight.detach().clone())
        self.head = None if config.tie_word_embeddings else nn.Parameter(source.lm_head.weight.detach().clone())
        positions = torch.arange(config.max_position_embeddings, device=source.device)
        cos, sin = (both[0].chunk(2, 1)[0] for both in model.rotary_emb(positions.float(), positions[None]))
        # The second table turns the gradients back.
        self.register_buffer("angles", torch.stack([torch.cat([cos, sin], 1), torch.cat([cos, -sin], 1)]), False)

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.shape[1] > self.angles.shape[1]:
            raise ValueError(f"the model takes at most {self.angles.shape[1]} tokens in a row, not {tokens.shape[1]}")
        x = ops.embedding(tokens, self.embedding)
        if torch.is_autocast_enabled(x.device.type):
            x = ops.cast(x, torch.get_autocast_dtype(x.device.type))
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand(tokens.shape)
        for layer in self.layers:
            x = layer(x, positions, self.angles)
        x = ops.rms_norm(x, x.shape[-1], self.norm, self.eps)
        following = nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)
        return ops.linear_cross_entropy(x, self.embedding if self.head is None else self.head, following)


def write_back(state: dict[str, Tensor], source: Any) -> None:
    """Puts the `state_dict()` of a `Llama` into the `transformers` model that it was made from."""
    model = source.model
    places = {"embedding": [model.embed_tokens], "norm": [model.norm], "head": [source.lm_head]}
    for at, layer in enumerate(model.layers):
        places |= {f"layers.{at}.{name}": list(map(layer.get_submodule, parts)) for name, parts in PARTS.items()}
    for name, joined in state.items():
        for module, rows in zip(places[name], joined.split([len(m.weight) for m in places[name]]), strict=True):
            module.weight.detach().copy_(rows)
