"""A Llama-family model as host code. Each of its functions becomes one plan."""

import math
from typing import Any

import tilewright as tw
import tilewright.language as ntl
from tilewright import ops

PAGE = 16  # tokens
Tensors = dict[str, Any]


def slot_of(table: Any, sequence: Any, position: Any) -> Any:
    return table.source[sequence, position // PAGE] * PAGE + position % PAGE


def place_prompts(positions: Any, slots: Any, table: Any) -> None:
    positions = positions.offsets(1)[None, :]
    slots = slot_of(table, slots.offsets(0)[:, None], slots.offsets(1)[None, :])


def advance(lengths: Any, positions: Any, slots: Any, table: Any) -> None:
    position = lengths.load()
    positions, slots, lengths = position, slot_of(table, slots.offsets(0), position), position + 1


def fill_rotations(cos: Any, sin: Any, decay: Any, factor: Any, slope: Any, start: Any) -> None:
    """Llama 3 divides the low frequencies by `factor`, and blends those in between."""
    frequency = ntl.exp(cos.offsets(1) * decay)
    blend = ntl.minimum(ntl.maximum(frequency * slope - start, 0.0), 1.0)
    angles = cos.offsets(0)[:, None] * (frequency * (blend + (1 - blend) / factor)).to(ntl.float32)
    cos, sin = ntl.cos(angles), ntl.sin(angles)


def tiled(application: Any, tile: tuple[int, ...], tensors: list[Any], *shared: Any) -> Any:
    def arrangement(*given: Any) -> tuple[Any, ...]:
        return *(tensor.tile(tile) for tensor in given[: len(tensors)]), *given[len(tensors) :]

    return tw.make(arrangement, application, [*tensors, *shared], num_warps=4)


PLACE_PROMPTS = tiled(place_prompts, (1, 128), [tw.Tensor(2, jagged_dim=1) for _ in range(2)], tw.Tensor(2))
ADVANCE = tiled(advance, (128,), [tw.Tensor(1) for _ in range(3)], tw.Tensor(2))
ROTATIONS = tiled(
    fill_rotations, (8, 64), [tw.Tensor(2), tw.Tensor(2)], *(tw.Tensor(0, dtype=tw.float64) for _ in range(4))
)


class Llama:
    """`model` is always the first result of `allocate`. Row s of `table` lists the cache's pages for sequence s."""

    def __init__(self, config: dict[str, Any], dtype: Any) -> None:
        self.config, self.dtype, self.eps = config, dtype, config["rms_norm_eps"]
        self.rope = {"rope_theta": config.get("rope_theta", 1e4)}
        self.rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
        needed = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
        if wrong := {key: config[key] for key, value in needed.items() if config.get(key, value) != value}:
            raise ValueError(f"this example cannot run a model with {wrong}")
        if self.rope.get("rope_type", self.rope.get("type")) not in (None, "default", "llama3"):
            raise ValueError(f"this example cannot run a model with the rotary embedding {self.rope}")
        hidden, mlp, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
        self.key_heads, self.size = config.get("num_key_value_heads", heads), config.get("head_dim") or hidden // heads
        queries, keys = (heads * self.size, hidden), (self.key_heads * self.size, hidden)
        # The checkpoint's tensors that make up each of a layer's, one after another.
        self.layer = {
            "attention_norm": {"input_layernorm": (hidden,)},
            "qkv": {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys},
            "output": {"self_attn.o_proj": queries[::-1]},
            "mlp_norm": {"post_attention_layernorm": (hidden,)},
            "gate_and_up": {"mlp.gate_proj": (mlp, hidden), "mlp.up_proj": (mlp, hidden)},
            "down": {"mlp.down_proj": (hidden, mlp)},
        }
        self.others = {"model.embed_tokens": (config["vocab_size"], hidden), "model.norm": (hidden,)}
        self.others |= {} if config.get("tie_word_embeddings") else {"lm_head": (config["vocab_size"], hidden)}

    def shapes(self, pages: Any, longest: Any) -> dict[str, tuple[Any, ...]]:
        layers, shapes = self.config["num_hidden_layers"], dict(self.others)
        for name, parts in self.layer.items():
            rows, *columns = zip(*parts.values(), strict=True)
            shapes[name] = layers, sum(rows), *(sizes[0] for sizes in columns)
        cache = layers, pages, PAGE, self.key_heads, self.size
        return shapes | {"keys": cache, "values": cache, "rotations": (longest, self.size)}

    def allocate(self, anything: Any, tokens: int) -> tuple[Tensors, Tensors]:
        """The model with a cache for `tokens`, on the device of `anything`; and the views that a checkpoint fills."""
        pages = (tokens + PAGE - 1) // PAGE
        model = {name: tw.empty(shape, self.dtype) for name, shape in self.shapes(pages, pages * PAGE).items()}
        views = {f"{name}.weight": model[name] for name in self.others}
        for name, parts in self.layer.items():
            for layer, whole in enumerate(model[name].unbind()):
                pieces = whole.split([shape[0] for shape in parts.values()])
                views |= {f"model.layers.{layer}.{part}.weight": view for part, view in zip(parts, pieces, strict=True)}
        rope, factor = self.rope, self.rope.get("factor", 1.0)
        low, high = rope.get("low_freq_factor", 0.0), rope.get("high_freq_factor", 1.0)
        slope = rope.get("original_max_position_embeddings", 1) / (2 * math.pi * (high - low))
        decay = -2 * math.log(rope["rope_theta"]) / self.size
        ROTATIONS(*model["rotations"].chunk(2, 1), decay, factor, slope, low / (high - low))
        return model, views

    def load(self, view: Any, stored: Any) -> None:
        """Fills one of `allocate`'s views."""
        tw.require(view.shape == stored.shape, "a tensor of the checkpoint has another shape than its config says")
        view.copy_(stored)

    def _layers(self, model: Tensors, tokens: Any, positions: Any, slots: Any, attend: Any) -> Any:
        x = ops.embedding(tokens, model["model.embed_tokens"])
        for layer in range(self.config["num_hidden_layers"]):
            weights = {name: model[name][layer] for name in self.layer}
            cache = model["keys"][layer], model["values"][layer]
            qkv = ops.norm_linear(x, weights["attention_norm"], weights["qkv"], eps=self.eps)
            query = ops.rotary_embedding_and_cache(positions, qkv, model["rotations"], *cache, slots)
            ops.linear(attend(query, *cache).flatten(1), weights["output"], residual=x, out=x)
            gated = ops.gated_linear(x, weights["gate_and_up"], norm_weight=weights["mlp_norm"], eps=self.eps)
            ops.linear(gated, weights["down"], residual=x, out=x)
        return x

    def _logits(self, model: Tensors, x: Any) -> Any:
        return ops.norm_linear(x, model["model.norm"], model.get("lm_head", model["model.embed_tokens"]), eps=self.eps)

    def prefill(self, model: Tensors, table: Any, lengths: Any, tokens: Any, starts: Any) -> Any:
        """The logits after each prompt. Prompt s is `tokens[starts[s]:starts[s + 1]]`, and has `lengths[s]` tokens."""
        count = tokens.shape[0]
        positions, slots = tw.empty(count, tw.int32), tw.empty(count, tw.int32)
        PLACE_PROMPTS((positions, starts, count), (slots, starts, count), table)

        def attend(*inputs: Any) -> Any:
            options = {"window_size": (-1, 0), "enable_gqa": True, "seqused_k": lengths, "block_table": table}
            return ops.varlen_attn(*inputs, starts, None, count, count, **options)

        x = self._layers(model, tokens, positions, slots, attend)
        return self._logits(model, ops.embedding(ops.sub(starts[1:], 1), x))

    def decode(self, model: Tensors, table: Any, lengths: Any, tokens: Any) -> Any:
        """The logits after one more token of each sequence. It counts that token in `lengths`."""
        positions, slots = tw.empty_like(lengths), tw.empty_like(lengths)
        ADVANCE(lengths, positions, slots, table)
        x = self._layers(model, tokens, positions, slots, lambda *inputs: ops.paged_attention(*inputs, table, lengths))
        return self._logits(model, x)

    def pick(
        self, logits: Any, lengths: Any, tokens: Any, temperature: float, top_k: int, top_p: float, seed: int
    ) -> None:
        """Writes the next token of each sequence. The lengths grow on the device, so a graph draws anew each time."""
        if temperature == 0:
            ops.argmax(logits, -1, out=tokens)
        else:
            ops.sample(logits, temperature, top_k, top_p, seed=seed, offset=lengths[:1], out=tokens)

    def functions(self) -> dict[str, Any]:
        return {name: tw.function(getattr(self, name)) for name in ("allocate", "load", "prefill", "decode", "pick")}
