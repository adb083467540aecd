"""Lists the public names with their signatures. After a deliberate change, run this file to write public.txt."""

import argparse
import copy
import importlib
import inspect
import re
import subprocess
from pathlib import Path

import triton.language as tl

import tilewright as tw
from tilewright import call, cli, functions
from tilewright.cli.paths import prefix

PINNED = Path(__file__).with_name("public.txt")
MODULES = ("language", "ops", "torch", "debugging", "visualization")
INTERNAL = {"Symbol.key", "Symbol.terms", "Tensor.index_map", "Tensor.renewed"}  # for the package's other modules
RETURNED = {"function(...)": functions.Function, "load(...)": call.Bundle, "load(...)[name]": call.Callable}
# What a released function or command has gained. It is listed without these too, so that its released line stays.
LATER = {
    **{f"tilewright.ops.{name}": {"scales", "zeros"} for name in ("linear", "norm_linear", "gated_linear")},
    "tilewright.ops.paged_attention": {"k_scale", "v_scale"},
    "tilewright.ops.reshape_and_cache": {"k_scale", "v_scale"},
    "tilewright.ops.scaled_dot_product_attention": {"seed", "return_lse"},
    "tilewright.ops.varlen_attn": {"dropout_p", "seed", "return_lse"},
    "tilewright build": {"--tune", "--budget"},
    "tilewright inspect": {"--guards"},
}
LATER_STILL = {"tilewright build": {"--import", "--no-fuse"}}  # after those of LATER were released too


def _signature(value):
    """Without annotations, whose text depends on the version of Python."""
    signature = inspect.signature(value)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return re.sub(r"<(?:function )?([\w.]+)[^<>]* at 0x\w+>", r"<\1>", str(inspect.Signature(parameters)))


def _without(value, later):
    """Only an optional keyword can be added without breaking a caller, so any other parameter is kept."""
    parameters = inspect.signature(value).parameters.values()
    kept = [p for p in parameters if p.name not in later or p.kind != p.KEYWORD_ONLY or p.default is p.empty]

    def released():
        pass

    released.__signature__ = inspect.Signature(kept)
    return released


def _members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tilewright")]
    for member in sorted({member for base in ours for member in vars(base) if not member.startswith("_")}):
        if f"{kind.__name__}.{member}" not in INTERNAL:
            value = getattr(kind, member)
            yield f"{name}.{member}{_signature(value) if inspect.isroutine(value) and callable(value) else ''}"


def _described(name, value):
    if isinstance(value, type) and issubclass(value, BaseException):
        yield f"class {name}({', '.join(base.__name__ for base in value.__bases__)})"
    elif isinstance(value, type):
        yield f"class {name}{_signature(value)}"
        yield from _members(name, value)
    else:
        if name in LATER:
            yield f"{name}{_signature(_without(value, LATER[name]))}"
        yield f"{name}{_signature(value) if callable(value) else ''}"


def _commands(parser):
    if newest := LATER_STILL.get(parser.prog):
        older = copy.copy(parser)
        older._actions = [action for action in parser._actions if newest.isdisjoint(action.option_strings)]
        if len(older._actions) < len(parser._actions):
            yield from _commands(older)
            yield " ".join([parser.prog, *("|".join(a.option_strings) or a.metavar for a in parser._actions[1:])])
            return
    actions = parser._actions
    if later := LATER.get(parser.prog):
        kept = (action for action in actions if action.required or (later | {"-h"}).isdisjoint(action.option_strings))
        yield " ".join([parser.prog, *("|".join(action.option_strings) or action.metavar for action in kept)])
    words = ("|".join(action.option_strings) or action.metavar for action in actions if action.dest != "help")
    yield " ".join([parser.prog, *words])
    for action in actions:
        for child in action.choices.values() if isinstance(action, argparse._SubParsersAction) else ():
            yield from _commands(child)


def lines():
    for module in (tw, *(importlib.import_module(f"tilewright.{name}") for name in MODULES)):
        for name in sorted(
            set(module.__all__) - set(tl.__all__ if module is tw.language else ())
        ):  # those are Triton's
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))
    for name, kind in RETURNED.items():
        yield from _members(f"tilewright.{name}", kind)
    yield from _commands(cli._parser())
    symbols = subprocess.check_output(["readelf", "-W", "--dyn-syms", prefix() / "lib" / "libtilewright.so"], text=True)
    yield from (f"libtilewright.so: {name}" for name in sorted(re.findall(r"\d (tw_\w+)", symbols)))


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in lines()))
