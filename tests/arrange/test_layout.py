"""The language's stages, and the files in them, import in one direction."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import tilewright.arrange

ROOT = Path(tilewright.arrange.__file__).parent
STAGES = ["frontend", "codegen", "host", "ninetoothed"]


def imports():
    """Maps each module, as (stage, file), to those of the language that it imports, at the top or in a function."""
    graph = {(path.parent.name, path.stem): set() for path in ROOT.glob("*/*.py")}
    for (stage, file), imported in graph.items():
        for node in ast.walk(ast.parse((ROOT / stage / f"{file}.py").read_text())):
            if isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), f"tilewright.arrange.{stage}")
                names = (f"{base}.{alias.name}".split(".") for alias in node.names)
                imported.update(tuple(name[2:4]) for name in names if name[:2] == ["tilewright", "arrange"])
    return graph


def test_each_stage_imports_only_from_those_before_it():
    edges = {(stage, other) for (stage, _), imported in imports().items() for other, _ in imported}
    assert ("host", "codegen") in edges
    assert not [(stage, other) for stage, other in edges if STAGES.index(other) > STAGES.index(stage)]


def test_no_files_import_each_other_in_a_circle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())
    assert order.index(("frontend", "index_map")) < order.index(("frontend", "tensor"))
