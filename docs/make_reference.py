"""Writes reference.md from the operators' signatures and docstrings. Run it after changing either."""

import inspect
from pathlib import Path

from tilewright import ops

PAGE = Path(__file__).with_name("reference.md")
# The modules of tilewright.ops that each section covers.
SECTIONS = {
    "Matrix products": "products",
    "Attention": "attention sequences kv_cache",
    "Softmaxes and norms": "softmaxes norms channel_norms",
    "Embeddings and sampling": "embeddings sampling",
    "Mixtures of experts": "routing experts",
    "Arithmetic": "arithmetic",
    "Comparisons and bits": "logic",
    "Activations and dropout": "nonlinear gates noise",
    "Copies": "movement",
    "Reductions": "reductions selection",
    "Sorting": "ordering",
    "Convolutions and pools": "convolution pooling",
    "Listing implementations": "registry",
}
INTRODUCTION = """\
<!-- Written by make_reference.py from the docstrings. -->
# Operator reference

Everything in `tilewright.ops`. [Operators](operators.md) has the rules that they share, and what they refuse."""


def entry(name):
    function = getattr(ops, name)
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return f"### {name}\n\n`{name}{inspect.Signature(parameters)}`\n\n{inspect.getdoc(function)}"


def page():
    index, entries = ["| Section | Names |", "|---|---|"], []
    for title, modules in SECTIONS.items():
        names = [name for name in ops.__all__ if getattr(ops, name).__module__.split(".")[-1] in modules.split()]
        index.append(f"| {title} | {', '.join(f'[{name}](#{name})' for name in names)} |")
        entries += [f"## {title}", *map(entry, names)]
    return "\n\n".join([INTRODUCTION, "\n".join(index), *entries]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
