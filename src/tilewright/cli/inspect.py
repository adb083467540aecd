"""`tilewright inspect`: prints the summary of a bundle that `store/summary.py` makes."""

from __future__ import annotations

import json
import os
from argparse import Namespace
from collections.abc import Iterator

from .. import _native
from ..errors import BundleError
from ..store.bundle import Contents
from ..store.manifest import Json
from ..store.summary import summarise
from .terminal import Commands, command, counted, show, size, table


def register(commands: Commands) -> None:
    parser = command(
        commands,
        "inspect",
        _inspect,
        """check a bundle, and list its functions, targets, guards and binaries

        It runs none of the bundle's code, and needs no device.""",
    )
    parser.add_argument("bundle", metavar="BUNDLE")
    parser.add_argument("--json", action="store_true", help="print the same for programs, with nothing shortened")


def read(path: str) -> tuple[Contents, int]:
    """Returns a bundle's checked contents, and its size."""
    try:
        content = _native.read_container(os.fsencode(path))
        return Contents.unpack(content), len(content)
    except BundleError as error:
        raise BundleError(f"{path}: {error}") from None


def overview(contents: Contents, file_size: int) -> str:
    """Returns one line that counts a bundle's functions, plans and binaries."""
    trees = [tree for function in contents.functions for tree in function["trees"]]
    plans = sum("plan" in path for tree in trees for path in tree["paths"])
    return (
        f"{counted(len(contents.functions), 'function')}, {counted(plans, 'plan')} and "
        f"{counted(len(contents.binaries), 'binary', 'binaries')} for "
        f"{', '.join(sorted({tree['target'] for tree in trees})) or 'no target'} ({size(file_size)})"
    )


def _guard(guard: Json) -> str:
    values = list(map(str, guard["values"]))
    if guard["kind"] == "preference":
        return f"tuned   by {guard['text']}: {counted(len(values), 'result')}"
    if guard["kind"] == "condition":
        outcome = {"0": " is false", "1": " is true"}.get("".join(values), "")
    else:
        outcome = f" is {', '.join(values if len(values) <= 8 else [*values[:5], '...', *values[-2:]])}"
    return f"guard   {guard['text']}{outcome}  ({guard['origin']})"


def _function(function: Json, binaries: Json) -> Iterator[str]:
    parameters = (p["name"] + (f"={p['default']}" if p["default"] else "") for p in function["parameters"])
    yield f"\n{function['name']}({', '.join(parameters)})"
    yield from (f"  {line}" for line in str(function["doc"]).splitlines()[:1])
    for tree in function["trees"]:
        signature = ", ".join(f"{name}: {form}" for name, form in tree["signature"].items())
        configuration = tree["configuration"] and f" with {tree['configuration']}"
        yield f"  {tree['target']}{configuration} ({signature}): {counted(tree['plans'], 'plan')}"
        yield from (f"    {_guard(guard)}" for guard in tree["guards"])
        yield from (f"    refuses {message}" for message in tree["refusals"])
        rows = [
            (b["kernel"], b["threads"], b["registers"] or "-", size(b["shared_bytes"]), size(b["bytes"]))
            for b in map(binaries.__getitem__, tree["binaries"])
        ]
        if rows:
            yield table([("kernel", "threads", "registers", "shared memory", "size"), *rows], "    ")


def _inspect(options: Namespace) -> None:
    contents, file_size = read(options.bundle)
    summary = summarise(contents)
    if options.json:
        return print(json.dumps({"bytes": file_size} | summary, indent=2))
    show(f"{options.bundle}: {overview(contents, file_size)}")
    if summary["requires"]:
        show(f"requires {', '.join(summary['requires'])}")
    for function in summary["functions"]:
        show("\n".join(_function(function, summary["binaries"])))
