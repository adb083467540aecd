"""Rules for the operators of backward graphs that have a kernel here, or that PyTorch cannot decompose."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ... import ops
from ...ops.core.promotion import compute_dtype
from ...trace.numbers import Size
from ...trace.tensor import SymTensor
from .aten import empty
from .declare import graph_rule
from .indexing import index_add


@graph_rule("_softmax_backward_data")
def softmax_backward(grad: SymTensor, output: SymTensor, dim: int, input_dtype: Any) -> SymTensor:
    return ops.softmax_backward(grad, output, dim).to(input_dtype)


@graph_rule("_log_softmax_backward_data")
def log_softmax_backward(grad: SymTensor, output: SymTensor, dim: int, input_dtype: Any) -> SymTensor:
    return ops.log_softmax_backward(grad, output, dim).to(input_dtype)


@graph_rule("embedding_dense_backward")
def embedding_backward(
    grad: SymTensor, indices: SymTensor, num_weights: Size, padding_idx: Size, scale_grad_by_freq: bool
) -> SymTensor:
    sums = ops.embedding_backward(grad, indices, num_weights, None if padding_idx < 0 else padding_idx)
    if not scale_grad_by_freq:
        return sums
    counts = ops.embedding_backward(indices.new_ones(*indices.shape, 1, dtype="float32"), indices, num_weights)
    return ops.div(sums, ops.clamp(counts, 1)).to(grad.element)


@graph_rule("masked_scatter_backward")
def masked_scatter_backward(grad: SymTensor, mask: SymTensor, sizes: Sequence[Size]) -> SymTensor:
    """Packs the chosen elements at the start. The others have an index that is out of range, which writes nothing."""
    out, chosen = grad.new_zeros(sizes), mask.expand(grad.shape).flatten()
    places = ops.where(chosen, ops.cumsum(chosen, 0) - 1, out.numel())
    ops.index_put(out.view(-1), [places], grad.flatten(), out=out.view(-1))
    return out


@graph_rule(*(f"replication_pad{rank}d_backward" for rank in (1, 2, 3)))
def replication_pad_backward(grad: SymTensor, input: SymTensor, padding: Sequence[Size]) -> SymTensor:
    sums = grad.to(compute_dtype(grad.element))
    for dim, before in zip(reversed(range(grad.ndim)), padding[::2], strict=False):
        sources = ops.clamp(ops.arange(-before, grad.shape[dim] - before), 0, input.shape[dim] - 1)
        sums = index_add(sums.new_zeros(*sums.shape[:dim], *input.shape[dim:]), dim, sources, sums)
    return sums.to(grad.element)


@graph_rule("_weight_norm_interface_backward")
def weight_norm_backward(grad: SymTensor, v: SymTensor, g: SymTensor, norms: SymTensor, dim: int) -> list[SymTensor]:
    direction = ops.div(v, norms)
    along = (
        ops.sum(grad * direction, [at for at in range(v.ndim) if at != dim], True) if v.ndim > 1 else grad * direction
    )
    return [((grad - direction * along) * ops.div(g, norms)).to(v.element), along.to(g.element)]


graph_rule("_efficientzerotensor")(lambda size, *, dtype=None: empty(size, dtype=dtype).zero_())
