"""`tilewright inspect`: prints the summary of a bundle that `store/summary.py` makes."""

from __future__ import annotations

import json
import os
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence

from ..store.bundle import Contents
from ..store.manifest import Json
from ..store.summary import summarise
from .terminal import Commands, command, counted, show, size, table

_MOST_ARGUMENTS = 24  # of a range, without --guards
_INDEX = re.compile(r"(?<=[\[.])\d+(?=[\].])")  # as in layers[3], or in a key such as "layers.3.bias"
_DEEPEST = 32  # the runtime follows no deeper calls


def register(commands: Commands) -> None:
    parser = command(
        commands,
        "inspect",
        _inspect,
        """check a bundle, and show its prepared ranges, workspace, plans and kernels

        It runs none of the bundle's code, and needs no device.""",
    )
    parser.add_argument("bundle", metavar="BUNDLE")
    parser.add_argument("--guards", action="store_true", help="also list the guards and refusals, and every argument")
    parser.add_argument("--json", action="store_true", help="print it all for programs, with nothing shortened")


def overview(contents: Contents, file_size: int) -> str:
    """Returns one line that counts a bundle's functions, plans and binaries."""
    trees = [tree for function in contents.functions for tree in function["trees"]]
    own, nested = (
        sum("plan" in path for tree in group for path in tree["paths"]) for group in (trees, contents.callees.values())
    )
    plans = counted(own + nested, "plan") + f" ({nested:,} in nested calls)" * bool(nested)
    return (
        f"{counted(len(contents.functions), 'function')}, {plans} and "
        f"{counted(len(contents.binaries), 'binary', 'binaries')} for "
        f"{', '.join(sorted({tree['target'] for tree in trees})) or 'no target'} ({size(file_size)})"
    )


def _guard(guard: Json) -> str:
    values = list(map(str, guard["values"]))
    if guard["kind"] == "preference":
        return f"tuned   by {guard['text']}: {counted(len(values), 'result')}"
    if guard["kind"] == "call":
        return f"call    {guard['text']}: {counted(len(values), 'form')} of results  ({guard['origin']})"
    if guard["kind"] == "condition":
        outcome = {"0": " is false", "1": " is true"}.get("".join(values), "")
    else:
        outcome = f" is {', '.join(values if len(values) <= 8 else [*values[:5], '...', *values[-2:]])}"
    return f"guard   {guard['text']}{outcome}  ({guard['origin']})"


def _dim(name: str, dim: Json) -> str:
    span: str = f"{dim['min']} or more" if dim["max"] is None else f"{dim['min']} to {dim['max']}"
    return f"{name} is {span}" + f" in steps of {dim['multiple_of']}" * bool(dim["multiple_of"] > 1)


def _arguments(specs: dict[str, str], in_full: bool) -> list[tuple[str, str]]:
    """Returns a row for each argument. Of many, those that differ only in an index share one, as layers do."""
    if in_full or len(specs) <= _MOST_ARGUMENTS:
        return list(specs.items())
    alike: dict[tuple[str, str], list[str]] = {}
    for name, spec in specs.items():
        alike.setdefault((_INDEX.sub("*", name, count=1), spec), []).append(name)
    rows = [(f"{key} ({len(names)})" if names[1:] else names[0], spec) for (key, spec), names in alike.items()]
    half, hidden = _MOST_ARGUMENTS // 2, len(rows) - _MOST_ARGUMENTS
    return [*rows[:half], (f"({hidden} more)", ""), *rows[-half:]] if hidden > 1 else rows


def _range(prepared: Json, in_full: bool) -> Iterator[str]:
    notes = [f"with {prepared['configuration']}"] * bool(prepared["configuration"])
    notes += [word for word in ("strict", "tuned") if prepared[word]]
    dims = "; ".join(_dim(*entry) for entry in prepared["dims"].items()) or "no size varies"
    yield f"  prepared ({', '.join(notes)}): {dims}" if notes else f"  prepared: {dims}"
    yield table(_arguments(prepared["arguments"], in_full), "    ")
    most = prepared["workspace_bytes"]
    workspace = "no bound, until each Dim has a max" if most is None else f"at most {size(most)}" if most else "none"
    yield f"    workspace: {workspace}"


def _details(tree: Json, indent: str) -> Iterator[str]:
    yield from (f"{indent}{_guard(guard)}" for guard in tree["guards"])
    yield from (f"{indent}refuses {message}" for message in tree["refusals"])


def _nesting(trees: Sequence[Json], callees: Json, shown: set[str], depth: int, in_full: bool) -> Iterator[str]:
    """Yields a line for each function that the trees call, above those that it calls. No callee is counted twice."""
    by_name: dict[str, list[str]] = {}
    for name in dict.fromkeys(name for tree in trees for name in tree["calls"]):
        by_name.setdefault(callees[name]["name"], []).append(name)
    indent = "  " * (2 + depth)
    for name, ids in by_name.items() if depth < _DEEPEST else ():
        fresh = [callees[key] for key in ids if key not in shown]
        shown.update(ids)
        plans = counted(sum(callee["plans"] for callee in fresh), "plan")
        yield f"{indent}calls {name}" + (f": {plans} in {counted(len(fresh), 'tree')}" if fresh else ", as above")
        for callee in fresh if in_full else ():
            yield from _details(callee, f"{indent}  ")
        yield from _nesting(fresh, callees, shown, depth + 1, in_full)


def _span(numbers: Sequence[int | None]) -> str:
    known = sorted({number for number in numbers if isinstance(number, int)})
    return "-".join(map(str, dict.fromkeys(known[:1] + known[-1:]))) or "-"


def _kernels(binaries: Sequence[Json]) -> str:
    """Returns a table with a row for each kernel and tile size. Its binaries differ in the alignment that they need."""
    groups: dict[tuple[str, str], list[Json]] = {}
    for binary in binaries:
        groups.setdefault((binary["kernel"], binary["settings"]), []).append(binary)
    rows = [
        (
            kernel,
            _span([b["threads"] for b in group]),
            _span([b["registers"] or None for b in group]),
            _span([b["spilled_bytes"] for b in group]),
            size(max(b["shared_bytes"] for b in group)),
            len(group),
            settings,
        )
        for (kernel, settings), group in sorted(groups.items(), key=lambda entry: entry[0][0])
    ]
    heading = "kernel", "threads", "registers", "spilled bytes", "shared memory", "binaries", "tiles and settings"
    return table([heading, *rows], "    ")


def _function(function: Json, summary: Json, in_full: bool) -> Iterator[str]:
    parameters = (p["name"] + (f"={p['default']}" if p["default"] else "") for p in function["parameters"])
    yield f"\n{function['name']}({', '.join(parameters)})"
    yield from (f"  {line}" for line in str(function["doc"]).splitlines()[:1])
    if function["captured"]:
        yield f"  holds {counted(len(function['captured']), 'tensor')}"
    for prepared in function["ranges"]:
        yield from _range(prepared, in_full)
    for tree in function["trees"]:
        forms = {
            name: form if in_full or len(form) <= 60 else f"{form[:40]}..." for name, form in tree["signature"].items()
        }
        signature = ", ".join(f"{name}: {form}" for name, form in forms.items())
        configuration = tree["configuration"] and f" with {tree['configuration']}"
        yield f"  {tree['target']}{configuration} ({signature}): {counted(tree['plans'], 'plan')}"
        yield from _details(tree, "    ") if in_full else ()
        yield from _nesting([tree], summary["callees"], set(), 0, in_full)
        if tree["binaries"]:
            yield _kernels([summary["binaries"][name] for name in tree["binaries"]])


def _inspect(options: Namespace) -> None:
    contents, file_size = Contents.read(options.bundle), os.path.getsize(options.bundle)
    summary = summarise(contents)
    if options.json:
        return print(json.dumps({"bytes": file_size} | summary, indent=2))
    show(f"{options.bundle}: {overview(contents, file_size)}")
    if summary["constant_bytes"]:
        show(f"weights: {size(summary['constant_bytes'])}")
    if summary["requires"]:
        show(f"requires {', '.join(summary['requires'])}")
    for function in summary["functions"]:
        show("\n".join(_function(function, summary, options.guards)))
