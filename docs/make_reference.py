"""Writes reference.md from the operators' signatures and docstrings. Run it after changing either."""

import inspect
from pathlib import Path

from tilewright import ops
from tilewright.trace import calls

PAGE = Path(__file__).with_name("reference.md")
# The modules of tilewright.ops that each section covers.
SECTIONS = {
    "Matrix products": "matmul.operators",
    "Attention": "attention.operators attention.gradients attention.kv_cache",
    "Softmaxes and norms": "norm.softmax norm.layer_norm norm.channel_norms",
    "Embeddings and sampling": "indexing.embeddings sort.sampling",
    "Mixtures of experts": "moe.routing moe.experts",
    "Arithmetic": "pointwise.arithmetic",
    "Comparisons and bits": "pointwise.logic",
    "Activations and dropout": "pointwise.activations pointwise.gated pointwise.dropout",
    "Copies": "indexing.copies indexing.patterns",
    "Indexing by tensors": "indexing.gathers",
    "Reductions": "reduce.reductions reduce.statistics",
    "Sorting": "sort.operators",
    "Convolutions and pools": "conv.convolution conv.pooling",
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


def entry(name):
    function = getattr(ops, name)
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return f"### {name}\n\n`{name}{inspect.Signature(parameters)}`\n\n{inspect.getdoc(function)}"


def page():
    index, entries = ["| Section | Names |", "|---|---|"], []
    for title, modules in SECTIONS.items():
        homes = [f"{ops.__name__}.{module}" for module in modules.split()]
        names = [name for name in ops.__all__ if getattr(ops, name).__module__ in homes]
        index.append(f"| {title} | {', '.join(f'[{name}](#{name})' for name in names)} |")
        entries += [f"## {title}", *map(entry, names)]
    rules = ", ".join(f"`{name}`" for name in calls.names())
    return "\n\n".join([INTRODUCTION, "\n".join(index), *entries, RULES, rules]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
