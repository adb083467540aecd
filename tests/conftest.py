import os
import shutil
import sys
import tempfile

import pytest
from devices import DEVICES, HAS_GPU
from seed import HOW_TO_REPEAT


def keep_bytecode(folder):
    """Where packages have no bytecode and none may be written, each child process would compile PyTorch afresh."""
    if sys.dont_write_bytecode and not os.path.exists(pytest.__cached__):
        sys.dont_write_bytecode = False
        sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(folder)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_configure(config):
    """Gives the run a cache of its own, which its workers and child processes share."""
    keep_bytecode(config.rootpath / "build" / "bytecode")
    if not os.environ.get("TILEWRIGHT_TEST_CACHE"):
        folder = os.environ["TILEWRIGHT_TEST_CACHE"] = tempfile.mkdtemp(prefix="tilewright-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["TILEWRIGHT_CACHE_DIR"] = os.environ["TILEWRIGHT_TEST_CACHE"]
    for name in ("TILEWRIGHT_TUNE", "TILEWRIGHT_LOG", "TILEWRIGHT_CACHE_LIMIT"):
        os.environ.pop(name, None)
    os.environ["TILEWRIGHT_PROGRESS"] = "off"  # or what a test finds on stderr would depend on the machine's speed


def pytest_report_header():
    return HOW_TO_REPEAT


def pytest_terminal_summary(terminalreporter, exitstatus):
    """Repeats the seed beside any failures, since `--quiet` drops the header."""
    if exitstatus == pytest.ExitCode.TESTS_FAILED:
        terminalreporter.write_line(HOW_TO_REPEAT)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.gpu)
            item.add_marker(pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU and PyTorch for it"))


@pytest.fixture(params=[pytest.param(d, id=d.name, marks=[pytest.mark.gpu] * (d.name != "cpu")) for d in DEVICES])
def device(request):
    """Each device present."""
    return request.param


@pytest.fixture
def untuned(monkeypatch):
    """Every choice takes its default."""
    monkeypatch.setenv("TILEWRIGHT_TUNE", "off")


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    """An empty cache folder, for this process and its children."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
