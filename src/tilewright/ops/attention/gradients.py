"""The public backward functions of attention. Each checks its arguments, and picks the portable or Hopper kernels."""

from __future__ import annotations

import math

from ...errors import RefusedError
from ...plan.dtypes import float32
from ...plan.values import MAX_RANK
from ...trace import host
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import Operand
from ..core.registry import anywhere, operator_with, pick_implementation
from .backward import Backward, launch_backward
from .dropout import checked_dropout
from .hopper import backward as hopper
from .hopper.launch import has_wgmma
from .options import MAX_LENGTH, broadcast_mask, check_indices, count_sequences, group_size, head_sizes, score_options

Gradients = tuple[SymTensor, SymTensor, SymTensor]
_IMPLEMENTATIONS = {"wgmma": has_wgmma, "generic": anywhere}


def _check_results(grad_out: SymTensor, query: SymTensor, key: SymTensor, value: SymTensor, out: SymTensor) -> int:
    """Checks what both functions ask of their tensors, and returns the head size of the keys."""
    size, value_size = head_sizes(query, key, value)
    checks.shape("value", value, (*key.shape[:-1], value_size))
    for name, tensor in (("grad_out", grad_out), ("out", out)):
        checks.tensor(name, tensor, dtypes=(query.element,))
        checks.shape(name, tensor, (*query.shape[:-1], value_size))
    return size


def _check_destinations(grads: Gradients, inputs: Gradients, others: tuple[SymTensor | None, ...]) -> None:
    if not isinstance(grads, tuple | list) or len(grads) != 3:
        raise RefusedError("grads must be three tensors: for the query, the key and the value")
    for at, (grad, tensor) in enumerate(zip(grads, inputs, strict=True)):
        checks.tensor(f"grads[{at}]", grad, range(2, 5), (tensor.element,))
        checks.shape(f"grads[{at}]", grad, tensor.shape)
        checks.writable(f"grads[{at}]", grad, (*inputs, *others, *grads[:at]))


def _launch(call: Backward, deterministic: bool) -> None:
    host.require(host.max(call.query.shape[2], call.key.shape[2]) <= MAX_LENGTH, "there may be at most 2**30 positions")
    config = hopper.backward_config(call)
    preferred = ["generic"] if config is None else ["wgmma", "generic"]
    if pick_implementation(_IMPLEMENTATIONS, *preferred) == "wgmma" and config is not None:
        hopper.launch_backward(call, config, bool(deterministic))
    else:
        launch_backward(call)


def _zeros(query: SymTensor, key: SymTensor, value: SymTensor) -> Gradients:
    return host.zeros_like(query), host.zeros_like(key), host.zeros_like(value)


@operator_with(_IMPLEMENTATIONS)
def scaled_dot_product_attention_backward(
    grad_out: SymTensor,
    query: SymTensor,
    key: SymTensor,
    value: SymTensor,
    out: SymTensor,
    lse: SymTensor,
    attn_mask: SymTensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
    seed: Operand | None = None,
    deterministic: bool = False,
    grads: Gradients | None = None,
) -> Gradients:
    """Returns the gradients of the query, the key and the value, each laid out as that tensor is. A mask gets none.

    `out` and `lse` are what `scaled_dot_product_attention` returned for the same arguments. Keys and values must have
    the query's batch dimensions. Unless `deterministic`, the last bits of the query's gradient may vary on Hopper.
    `grads` are three tensors of up to 4 dimensions to write them to, such as the parts of a fused projection's.
    """
    checks.tensor("query", query, range(2, MAX_RANK))
    checks.tensor("key", key, query.ndim)
    checks.tensor("value", value, query.ndim)
    size = _check_results(grad_out, query, key, value, out)
    if query.ndim > 3 and key.shape[:-3] != query.shape[:-3]:
        raise RefusedError(
            f"the query's batch is {query.shape[:-3]} but the key's is {key.shape[:-3]}. "
            "Expand the key and the value, and sum their gradients."
        )
    checks.tensor("lse", lse, dtypes=(float32,))
    checks.shape("lse", lse, query.shape[:-1])
    *batch, heads, length, _ = query[(None,) * max(4 - query.ndim, 0)].shape
    key_heads, keys = key[None].shape[-3:-1]
    group_size(heads, key_heads, enable_gqa)
    mask = broadcast_mask(attn_mask, (*batch, heads, length, keys))
    has_bias = mask is not None and mask.is_floating_point()
    options = score_options(size, scale, softcap, window_size, is_causal=is_causal, has_bias=has_bias)
    dropout = checked_dropout(dropout_p, seed)
    if grads is not None:
        _check_destinations(grads, (query, key, value), (grad_out, out, lse, mask))
    if (query.numel() == 0) | (key.numel() == 0):
        return _zeros(query, key, value) if grads is None else (grads[0].zero_(), grads[1].zero_(), grads[2].zero_())

    def as_4d(tensor: SymTensor) -> SymTensor:
        if tensor.ndim <= 4:
            return tensor[(None,) * (4 - tensor.ndim)]
        return tensor.reshape(math.prod(batch), *tensor.shape[-3:])

    def gradient_of(tensor: SymTensor) -> SymTensor:  # several batch dimensions merge for certain only if row-major
        return host.empty_like(tensor) if tensor.ndim <= 4 else host.empty(tensor.shape, tensor.element)

    gradients = (gradient_of(query), gradient_of(key), gradient_of(value)) if grads is None else (*grads,)
    tensors = *map(as_4d, (grad_out, query, key, value, out)), as_4d(lse[..., None])[..., 0], *map(as_4d, gradients)
    _launch(
        Backward._make((*tensors, None if mask is None else as_4d(mask), None, None, dropout, options)), deterministic
    )
    return gradients


@operator_with(_IMPLEMENTATIONS)
def varlen_attn_backward(
    grad_out: SymTensor,
    query: SymTensor,
    key: SymTensor,
    value: SymTensor,
    out: SymTensor,
    lse: SymTensor,
    cu_seq_q: SymTensor,
    cu_seq_k: SymTensor,
    *,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    seed: Operand | None = None,
    deterministic: bool = False,
) -> Gradients:
    """Returns the gradients of the query, the key and the value of `varlen_attn` without `seqused_k` or pages.

    Rows that belong to no sequence get zeros. The rest is as for `scaled_dot_product_attention_backward`.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.tensor(name, tensor, 3)
    size = _check_results(grad_out, query, key, value, out)
    checks.tensor("lse", lse, dtypes=(float32,))
    checks.shape("lse", lse, (query.shape[1], query.shape[0]))
    group_size(query.shape[1], key.shape[1], enable_gqa)
    count = count_sequences(cu_seq_q)
    check_indices("cu_seq_k", cu_seq_k, 1, count + 1)
    options, dropout = score_options(size, scale, softcap, window_size), checked_dropout(dropout_p, seed)
    gradients = _zeros(query, key, value)

    def by_heads(tensor: SymTensor) -> SymTensor:
        return tensor.transpose(0, 1)[None]

    if (query.numel() > 0) & (key.numel() > 0) & (count > 0):
        tensors = *map(by_heads, (grad_out, query, key, value, out)), lse[None], *map(by_heads, gradients)
        _launch(Backward._make((*tensors, None, cu_seq_q, cu_seq_k, dropout, options)), deterministic)
    return gradients
