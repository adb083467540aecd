"""Writes reference.md from the operators' signatures and docstrings. Run it after changing either."""

import inspect
from pathlib import Path

import torch

from tilewright import ops
from tilewright.trace import calls

PAGE = Path(__file__).with_name("reference.md")
# The modules of tilewright.ops that each section covers.
SECTIONS = {
    "Matrix products": "matmul.operators",
    "Quantized weights": "matmul.quantized.conversion",
    "Attention": "attention.operators attention.gradients attention.kv_cache",
    "Softmaxes and norms": "norm.softmax norm.layer_norm norm.gradients norm.channel_norms norm.channel_gradients",
    "Embeddings and sampling": "indexing.embeddings indexing.gradients sort.sampling",
    "Mixtures of experts": "moe.routing moe.experts",
    "Arithmetic": "pointwise.arithmetic",
    "Comparisons and bits": "pointwise.logic",
    "Activations and dropout": "pointwise.activations pointwise.gated pointwise.dropout",
    "Copies": "indexing.copies indexing.patterns",
    "Indexing by tensors": "indexing.gathers",
    "Reductions": "reduce.reductions reduce.statistics",
    "Sorting": "sort.operators",
    "Convolutions and pools": "conv.convolution conv.pooling conv.gradients",
    "Losses": "loss.cross_entropy loss.linear",
    "Optimizers": "optim.adamw",
    "Listing implementations": "core.registry",
}
INTRODUCTION = """\
<!-- Written by make_reference.py from the docstrings. -->
# Operator reference

Everything in `tilewright.ops`. [Operators](operators.md) has the rules that they share, and what they refuse."""
RULES = """\
## PyTorch's operators in host code

[Host code](host-code.md#pytorchs-maths) may call these as functions of `torch` or `torch.nn.functional`, as methods,
and in place, wherever PyTorch has that form. PyTorch's Python functions that are made of them work too."""
CORE = """\
## Core ATen in exported models

`tilewright.torch.from_export` and the backend of `torch.compile` run {covered} of the {total} operators that PyTorch
tags as Core ATen. They also run the operators above, and all that PyTorch decomposes into these. No tensor may be
complex or sparse."""
LEFT_OUT = {
    "_fft_c2r": "its input is complex",
    "_fft_r2c": "its result is complex",
}
LIMITS = """\
- Products, convolutions, attention, norms and pools take float32, float16 and bfloat16.
- Random operators have PyTorch's distributions, but draw other numbers than it would. Each keeps a counter among the
  weights, which every call advances.
- `_embedding_bag` and the attention kernels refuse to give the results that serve only PyTorch's backward pass.
- An index that is out of range is no error: it reads 0, and writes nothing. In `cross_entropy` it gives NaN."""


def entry(name):
    function = getattr(ops, name)
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return f"### {name}\n\n`{name}{inspect.Signature(parameters)}`\n\n{inspect.getdoc(function)}"


def core_operators():
    """Returns the overloads in the Core ATen set."""
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    parts = (name.partition(".") for name in sorted(names))
    every = (getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in parts)
    return [op for op in every if torch.Tag.core in op.tags]


def coverage():
    """The tests check that `LEFT_OUT` has exactly the operators that cannot be lowered."""
    names = sorted({op.overloadpacket.__name__ for op in core_operators()})
    covered = [name for name in names if name not in LEFT_OUT]
    rows = ["| Left out | Why |", "|---|---|", *(f"| `{name}` | {why} |" for name, why in LEFT_OUT.items())]
    listed = ", ".join(f"`{name}`" for name in covered)
    return [CORE.format(covered=len(covered), total=len(names)), listed, "\n".join(rows), LIMITS]


def page():
    index, entries = ["| Section | Names |", "|---|---|"], []
    for title, modules in SECTIONS.items():
        homes = [f"{ops.__name__}.{module}" for module in modules.split()]
        names = [name for name in ops.__all__ if getattr(ops, name).__module__ in homes]
        index.append(f"| {title} | {', '.join(f'[{name}](#{name})' for name in names)} |")
        entries += [f"## {title}", *map(entry, names)]
    rules = ", ".join(f"`{name}`" for name in calls.names())
    return "\n\n".join([INTRODUCTION, "\n".join(index), *entries, RULES, rules, *coverage()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
