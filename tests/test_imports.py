import ast
from pathlib import Path

from processes import run_python

import tilewright

PACKAGE = Path(tilewright.__file__).parent
# Each part may import those before it. The second line is the pipeline.
ORDER = [
    *("errors", "dynamo", "forking", "environment", "log", "_native"),
    *("plan", "arrays", "call", "store", "backends", "trace", "tune", "jit"),
    *("functions", "arrange", "language", "debugging", "visualization", "ops", "torch", "cli", "__main__"),
]


def imported_parts(path):
    package = ["tilewright", *path.relative_to(PACKAGE).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            names = [[*base, *(node.module.split(".") if node.module else []), alias.name] for alias in node.names]
        else:
            continue
        yield from (name[1] for name in names if name[0] == "tilewright" and name[1:] and name[1] in ORDER)


def test_each_folder_imports_only_from_those_before_it():
    edges = set()
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if part != "__init__":
            assert part in ORDER, f"give {part} a place in ORDER"
            edges |= {(part, imported) for imported in imported_parts(path)}
    assert ("tune", "trace") in edges
    assert not [(part, imported) for part, imported in edges if ORDER.index(imported) > ORDER.index(part)]


def test_importing_the_package_brings_in_no_framework_and_opens_no_driver(tmp_path):
    source = """
        import sys
        import tilewright as tw
        tw.load, tw.float32, tw.Error
        print(*{name.partition(".")[0] for name in sys.modules}, open("/proc/self/maps").read())
    """
    words = run_python(tmp_path / "script.py", source)[0].split()
    assert "tilewright" in words
    assert not {"triton", "torch", "cupy"} & set(words)
    assert not [word for word in words if any(name in word for name in ("libcuda", "libamdhip", "libtriton"))]


def test_every_public_name_exists():
    assert all(hasattr(tilewright, name) for name in tilewright.__all__)


def test_a_folder_does_not_hide_the_function_of_the_same_name(tmp_path):
    source = """
        import tilewright as tw
        from tilewright.ops import mm, topk
        print(*map(callable, (tw.jit, tw.ops.matmul, tw.ops.sort)))
    """
    assert run_python(tmp_path / "script.py", source)[0].split() == ["True"] * 3
