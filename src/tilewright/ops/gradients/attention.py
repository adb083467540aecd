"""The gradients of attention and of rotary embeddings."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

from ... import language as ntl
from ... import ops
from ...errors import RefusedError
from ...trace.recorder import current
from ...trace.tensor import SymTensor
from ..attention.options import broadcast_query
from ..core.checks import Tile
from ..indexing.embeddings import rotate
from .pointwise import chain
from .table import Gradients, rule

_Saved = tuple[SymTensor, SymTensor]  # the result of attention, and its log-sum-exp


def _saving_lse(name: str) -> Callable[..., Any]:
    def forward(return_lse: bool, **arguments: Any) -> Any:
        pair = getattr(ops, name)(**arguments, return_lse=True)
        return pair if return_lse else pair[0], pair

    return forward


def is_deterministic() -> bool:
    """Returns whether PyTorch asks for deterministic algorithms, and holds the plan to that answer."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(current().caller.ask(torch.are_deterministic_algorithms_enabled))


def _of_output(grad: Any, return_lse: bool) -> Any:
    if return_lse and grad[1] is not None:
        raise RefusedError("attention's log-sum-exp has no gradient. Detach it.")
    return grad[0] if return_lse else grad


def _of_scores(grad: Tile, scores: Tile, lse: Tile, delta: Tile) -> Tile:
    return ntl.where(lse == -math.inf, 0, ntl.exp(scores - lse)) * (grad - delta)


def _of_mask(grad: SymTensor, saved: _Saved, query: SymTensor, key: SymTensor, value: SymTensor, options: Any) -> Any:
    """Returns the gradient of an additive mask. Unlike the others, it takes the memory of all scores in float32."""
    if options["dropout_p"] != 0:
        raise RefusedError("attention with dropout has no gradient for attn_mask. Detach it.")
    if query.ndim > 2 and key.shape[-3] != query.shape[-3]:
        sizes = *key.shape[:-2], query.shape[-3] // key.shape[-3]
        key, value = (x[..., None, :, :].expand(*sizes, -1, -1).flatten(-4, -3) for x in (key, value))
    scale = query.shape[-1] ** -0.5 if options["scale"] is None else options["scale"]
    scores = ops.mul(ops.matmul(query.float(), key.float().mT), scale)
    if cap := options["softcap"]:
        scores = ops.mul(ops.tanh(ops.div(scores, cap)), cap)
    scores, delta = ops.add(scores, options["attn_mask"]), ops.sum(ops.mul(grad.float(), saved[0]), -1, True)
    found = chain(_of_scores, ops.matmul(grad.float(), value.float().mT), scores, saved[1][..., None], delta)
    left, right = options["window_size"]
    found = ops.tril(found, 0) if options["is_causal"] else found if right < 0 else ops.tril(found, right)
    return found if left < 0 else ops.triu(found, -left)


@rule("scaled_dot_product_attention", forward=_saving_lse("scaled_dot_product_attention"))
def _attention(
    grad: Any, saved: _Saved, query: SymTensor, key: SymTensor, value: SymTensor, return_lse: bool, **options: Any
) -> Gradients:
    query = broadcast_query(query, key, value)
    grad, heads = _of_output(grad, return_lse), key[None].shape[-3:-2] * (query.ndim > 2)
    key, value = (x.expand(*query.shape[:-3], *heads, *x.shape[-2:]) for x in (key, value))
    gradients = ops.scaled_dot_product_attention_backward(
        grad, query, key, value, *saved, deterministic=is_deterministic(), **options
    )
    named = dict(zip(("query", "key", "value"), gradients, strict=True))
    return {**named, "attn_mask": lambda: _of_mask(grad, saved, query, key, value, options)}


@rule("varlen_attn", forward=_saving_lse("varlen_attn"))
def _varlen_attn(grad: Any, saved: _Saved, return_lse: bool, max_q: int, max_k: int, **others: Any) -> Gradients:
    if others.pop("seqused_k") is not None or others.pop("block_table") is not None:
        raise RefusedError("varlen_attn has no gradient with seqused_k or block_table")
    grad = _of_output(grad, return_lse)
    gradients = ops.varlen_attn_backward(grad, out=saved[0], lse=saved[1], deterministic=is_deterministic(), **others)
    return dict(zip(("query", "key", "value"), gradients, strict=True))


def _rotate_copies(query: SymTensor, key: SymTensor | None, **others: Any) -> Any:
    return ops.rotary_embedding(query=ops.copy(query), key=None if key is None else ops.copy(key), **others), None


@rule("rotary_embedding", forward=_rotate_copies, writes=("query", "key"))
def _rotary_embedding(
    grad: Any, positions: SymTensor, head_size: int, cos_sin_cache: SymTensor, is_neox: bool
) -> Gradients:
    """The gradients are turned back by the same angles."""
    gradients = {name: x if x is None else x.clone() for name, x in zip(("query", "key"), grad, strict=True)}
    tensors = {name: x for name, x in gradients.items() if x is not None}
    rotate(positions, tensors, head_size, cos_sin_cache, is_neox, backwards=True)
    return gradients
