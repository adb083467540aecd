"""Most benchmarks need a GPU, so nothing else would notice that one no longer starts."""

from pathlib import Path

import pytest
from processes import run_python

FOLDER = Path(__file__).parents[1] / "benchmarks"


def test_every_benchmark_can_be_imported(tmp_path):
    pytest.importorskip("transformers")
    source = """
        import importlib, sys
        sys.path.insert(0, sys.argv[1])
        for name in sys.argv[2:]:
            try:
                importlib.import_module(name)
            except ModuleNotFoundError as error:
                assert error.name == "liger_kernel", error  # a peer
    """
    names = [".".join(path.relative_to(FOLDER).with_suffix("").parts) for path in FOLDER.rglob("*.py")]
    assert "launch" in names
    run_python(tmp_path / "imports.py", source, FOLDER, *names)
