"""Operators. Each is a `tw.function`, with PyTorch's name and meaning where PyTorch has it, and vLLM's otherwise."""

import importlib
from typing import Any

# A family is imported when one of its operators is first used.
_FAMILIES = {
    "indexing.embeddings": "embedding rotary_embedding",
    "indexing.gradients": "embedding_backward",
    "pointwise.gated": "gelu_and_mul silu_and_mul",
    "norm.layer_norm": "fused_add_rms_norm layer_norm rms_norm",
    "norm.gradients": "layer_norm_backward log_softmax_backward rms_norm_backward softmax_backward",
    "loss.cross_entropy": "cross_entropy cross_entropy_backward",
    "loss.linear": "linear_cross_entropy",
    "sort.sampling": "sample",
    "norm.softmax": "causal_softmax log_softmax softmax",
    "matmul.operators": "matmul mm bmm addmm addmv gemm linear norm_linear gated_linear scaled_mm",
    "matmul.quantized.conversion": "quantize_weight repack_awq repack_gptq",
    "attention.operators": "scaled_dot_product_attention paged_attention varlen_attn",
    "attention.gradients": "scaled_dot_product_attention_backward varlen_attn_backward",
    "attention.kv_cache": "reshape_and_cache rotary_embedding_and_cache",
    "pointwise.arithmetic": "abs acosh add atan clamp cos cosh div exp fmax log maximum minimum mul neg pow "
    "remainder round rsqrt sgn sign sin sqrt sub tanh",
    "pointwise.logic": "bitwise_and bitwise_not bitwise_or eq ge gt isinf isnan le lt masked_fill ne signbit where",
    "indexing.copies": "cast cat copy diag fill rot90 select_copy stack",
    "indexing.gathers": "gather index index_put index_select scatter scatter_add searchsorted",
    "indexing.patterns": "arange pad repeat tril triu",
    "pointwise.dropout": "alpha_dropout dropout",
    "pointwise.activations": "celu gelu relu sigmoid silu threshold",
    "sort.operators": "argsort median msort quantile sort topk",
    "reduce.reductions": "all amax amin any argmax bincount cumprod cumsum logsumexp max mean min prod sum",
    "reduce.statistics": "std var vector_norm",
    "core.registry": "implementations",
    "conv.convolution": "conv1d conv2d conv3d",
    "conv.pooling": """max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d lp_pool1d lp_pool2d lp_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d adaptive_avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool3d""",
    "conv.gradients": "convolution_backward max_pool_backward avg_pool_backward adaptive_avg_pool_backward",
    "norm.channel_norms": "batch_norm instance_norm group_norm",
    "norm.channel_gradients": "batch_norm_backward group_norm_backward",
    "moe.routing": "topk_softmax topk_sigmoid grouped_topk moe_align_block_size",
    "moe.experts": "grouped_matmul moe_sum",
    "optim.adamw": "adamw",
}

__all__ = sorted(name for names in _FAMILIES.values() for name in names.split())

# The first import of a subpackage binds its name here. Get that over with, so that these names are the operators.
for _name in ("matmul", "sort"):
    importlib.import_module(f".{_name}", __name__)
    del globals()[_name]


def __getattr__(name: str) -> Any:
    for family, names in _FAMILIES.items():
        if name in names.split():
            return globals().setdefault(name, getattr(importlib.import_module(f".{family}", __name__), name))
    raise AttributeError(f"module 'tilewright.ops' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
