"""What a bundle holds, in the terms of its users. `tilewright inspect` and generated headers show it."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator

from ..plan.values import OWN_DEFAULT
from .bundle import FORMAT_VERSION, Contents
from .manifest import Json


def _real(bits: int) -> float:
    return float(struct.unpack("<d", struct.pack("<q", bits))[0])


def _unique(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))


def _container(kind: str, items: list[str]) -> str:
    if kind == "dict":
        return "{" + ", ".join(f"{key}: {value}" for key, value in zip(items[::2], items[1::2], strict=False)) + "}"
    return f"[{', '.join(items)}]" if kind == "list" else f"({', '.join(items)}{',' * (len(items) == 1)})"


def show_form(form: Json) -> str:
    """Returns the text of a default, or of a parameter's part in a signature."""
    kind = form["kind"]
    if form.get("value") == OWN_DEFAULT:
        return "its default"
    if "items" in form:
        return _container(kind, [show_form(item) for item in form["items"]])
    if kind == "tensor":
        return f"{form['rank']}-D {form['dtype']}"
    if "value" not in form:
        return "None" if kind == "none" else str(kind)
    return str(form["value"]) if kind == "dtype" else repr(_real(form["value"]) if kind == "float" else form["value"])


def _tensor_names(form: Json, name: str) -> Iterator[str]:
    if form["kind"] == "tensor":
        yield name
    items = form.get("items", [])
    for at, item in enumerate(items):
        yield from _tensor_names(item, f"{name}[{show_form(items[at - 1]) if form['kind'] == 'dict' else at}]")


def _show_result(form: Json, tensors: list[str], buffers: list[Json]) -> str:
    if "items" in form:
        return _container(form["kind"], [_show_result(item, tensors, buffers) for item in form["items"]])
    if form["kind"] != "tensor":
        return show_form(form)
    if form["memory"] < len(tensors):
        return f"{'a view of ' * ('offset' in form)}{tensors[form['memory']]}"
    layout = form if "offset" in form else buffers[form["memory"] - len(tensors)]
    return f"a new {len(layout['shape'])}-D {layout['dtype']}"


def _guards(tree: Json) -> list[Json]:
    edges: list[set[int]] = [set() for _ in tree["guards"]]
    for path in tree["paths"]:
        for guard, value in path["steps"]:
            edges[guard] |= {value} - {None}
    return [
        {key: guard[key] for key in ("kind", "text", "origin")}
        # As text, since JSON has no infinity.
        | {"values": [repr(_real(bits)) for bits in sorted(values)] if guard["kind"] == "float" else sorted(values)}
        for guard, values in zip(tree["guards"], edges, strict=True)
    ]


def _written(tree: Json, contents: Contents, known: dict[str, set[int]]) -> set[int]:
    """Returns the memories that a tree's plans may write. `known` has those of the callees that it can call."""
    binaries = contents.binaries
    found = {launch["operands"][at][3] for launch, name in _variants(tree) for at in binaries[name].metadata.writes}
    for path in tree["paths"]:
        guards = (tree["guards"][guard] for guard, _ in path["steps"])
        callees = [guard["callee"] for guard in guards if guard["kind"] == "call"]
        for callee, call in zip(callees, path.get("plan", {}).get("calls", ()), strict=False):
            found |= {memory for at, (memory, _) in enumerate(call["memories"]) if at in known.get(callee, ())}
    return found


def _reached(tree: Json, contents: Contents) -> list[Json]:
    """Returns a tree, and those of all the callees under it."""
    trees, seen = [tree], set()
    for found in trees:
        fresh = _unique(g["callee"] for g in found["guards"] if g["kind"] == "call" and g["callee"] not in seen)
        seen.update(fresh)
        trees += [contents.callees[name] for name in fresh]
    return trees


def _variants(tree: Json) -> list[tuple[Json, str]]:
    """Returns each launch, with the name of each of its binaries."""
    launches = (launch for path in tree["paths"] if "plan" in path for launch in path["plan"]["launches"])
    return [(launch, variant["binary"]) for launch in launches for variant in launch["variants"]]


def _tree(tree: Json, names: list[str], contents: Contents, callee_writes: dict[str, set[int]]) -> Json:
    forms = dict(zip(names, tree["signature"], strict=True))
    tensors = [found for name, form in forms.items() for found in _tensor_names(form, name)]
    plans = [path["plan"] for path in tree["paths"] if "plan" in path]
    used = [variant for reached in _reached(tree, contents) for variant in _variants(reached)]
    written = _written(tree, contents, callee_writes)
    return {
        "target": tree["target"],
        "configuration": tree["configuration"],
        "signature": {name: show_form(form) for name, form in forms.items()},
        "plans": len(plans),
        "guards": _guards(tree),
        "refusals": _unique(path["refusal"]["message"] for path in tree["paths"] if "plan" not in path),
        "returns": _unique(_show_result(plan["result"], tensors, plan["buffers"]) for plan in plans),
        "writes": [name for memory, name in enumerate(tensors) if memory in written],
        "binaries": _unique(name for _, name in used),
    }


def summarise(contents: Contents) -> Json:
    """Returns what `tilewright inspect --json` prints."""
    functions, callee_writes = [], dict[str, set[int]]()
    for name, callee in contents.callees.items():
        callee_writes[name] = _written(callee, contents, callee_writes)
    for function in contents.functions:
        parameters = function["parameters"]
        defaults = [None if p["default"]["kind"] == "default" else show_form(p["default"]) for p in parameters]
        names = [parameter["name"] for parameter in parameters]
        functions.append(
            {
                "name": function["name"],
                "doc": function["doc"],
                "parameters": [{"name": n, "default": default} for n, default in zip(names, defaults, strict=True)],
                "trees": [_tree(tree, names, contents, callee_writes) for tree in function["trees"]],
            }
        )
    trees = [tree for function in contents.functions for tree in function["trees"]]
    kernels = {
        name: launch["kernel"] for tree in (*trees, *contents.callees.values()) for launch, name in _variants(tree)
    }
    shown = ("threads", "registers", "shared_bytes", "scratch_bytes", "least_driver")
    return {
        "format": FORMAT_VERSION,
        "requires": contents.capabilities(),
        "targets": sorted({tree["target"] for function in contents.functions for tree in function["trees"]}),
        "functions": functions,
        "binaries": {
            name: {
                "kernel": kernels.get(name, binary.metadata.symbol),
                "target": binary.target,
                "bytes": len(binary.image),
            }
            | {field: getattr(binary.metadata, field) for field in shown}
            for name, binary in contents.binaries.items()
        },
    }
