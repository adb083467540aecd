"""A BERT encoder with mean pooling, written over `tilewright.ops`, and the same in PyTorch to check it by."""

from dataclasses import dataclass
from typing import Any

import tilewright as tw
from tilewright import ops


@dataclass(frozen=True)
class Encoder:
    """The defaults are those of BERT-base."""

    layers: int = 12
    hidden: int = 768
    heads: int = 12
    vocabulary: int = 30522
    longest: int = 512

    def shapes(self) -> dict[str, Any]:
        hidden = self.hidden
        norm = [(hidden,), (hidden,)]
        sizes = {"qkv": (3 * hidden, hidden), "out": (hidden, hidden), "up": (4 * hidden, hidden)}
        layer = {name: [size, size[:1]] for name, size in (sizes | {"down": (hidden, 4 * hidden)}).items()}
        layers = [layer | {"attention_norm": norm, "mlp_norm": norm}] * self.layers
        return {"words": (self.vocabulary, hidden), "places": (self.longest, hidden), "norm": norm, "layers": layers}

    def weights(self, make: Any, shapes: Any = None) -> Any:
        """Returns `make(shape)` for each weight, in dicts and lists."""
        shapes = shapes or self.shapes()
        if isinstance(shapes, dict):
            return {name: self.weights(make, part) for name, part in shapes.items()}
        return [self.weights(make, part) for part in shapes] if isinstance(shapes, list) else make(shapes)

    def specs(self, dtype: str, most_batch: int = 64) -> tuple[Any, ...]:
        sizes = tw.Dim("batch", max=most_batch), tw.Dim("length", max=self.longest)
        return self.weights(lambda shape: tw.Spec(shape, dtype)), tw.Spec(sizes, "int64"), tw.Spec(sizes, "bool")

    def encode(self, weights: Any, tokens: Any, mask: Any) -> Any:
        batch, length = tokens.shape
        x = ops.add(ops.embedding(tokens, weights["words"]), weights["places"][:length])
        x = ops.layer_norm(x, self.hidden, *weights["norm"])
        for layer in weights["layers"]:
            qkv = ops.linear(x, *layer["qkv"]).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
            attended = tw.empty(x.shape, x.dtype)
            by_head = attended.view(batch, length, self.heads, -1).transpose(1, 2)
            ops.scaled_dot_product_attention(*qkv, mask[:, None, None], out=by_head)
            x = ops.layer_norm(ops.linear(attended, *layer["out"], residual=x), self.hidden, *layer["attention_norm"])
            up = ops.linear(x, *layer["up"], activation="gelu")
            x = ops.layer_norm(ops.linear(up, *layer["down"], residual=x), self.hidden, *layer["mlp_norm"])
        return ops.div(ops.sum(ops.mul(x, mask[..., None]), 1), ops.sum(mask, 1, keepdim=True))

    def in_pytorch(self, weights: Any, tokens: Any, mask: Any) -> Any:
        from torch.nn import functional as F

        batch, length = tokens.shape
        x = F.layer_norm(weights["words"][tokens] + weights["places"][:length], [self.hidden], *weights["norm"])
        for layer in weights["layers"]:
            qkv = F.linear(x, *layer["qkv"]).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(*qkv, mask[:, None, None]).transpose(1, 2).flatten(2)
            x = F.layer_norm(F.linear(attended, *layer["out"]) + x, [self.hidden], *layer["attention_norm"])
            up = F.gelu(F.linear(x, *layer["up"]))
            x = F.layer_norm(F.linear(up, *layer["down"]) + x, [self.hidden], *layer["mlp_norm"])
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
