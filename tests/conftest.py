import collections
import gc
import os
import shutil
import sys
import tempfile

import pytest
from devices import DEVICES, HAS_GPU
from seed import HOW_TO_REPEAT, sampled

# These take longest, so they start first, and no worker is left with one at the end.
LONG_FILES = """abuse/test_address_sanitizer.py pytorch/test_models.py test_docs.py ops/attention/test_attention.py
test_llama.py ops/matmul/test_matmul.py abuse/test_thread_sanitizer.py ops/test_table.py pytorch/test_fusion.py
training/test_example.py training/test_autograd.py training/test_rules.py pytorch/test_compile_training.py
test_adoption.py ops/attention/test_backward.py ops/attention/test_hopper.py test_benchmarks.py""".split()


def keep_bytecode(folder):
    """Where packages have no bytecode and none may be written, each child process would compile PyTorch afresh."""
    if sys.dont_write_bytecode and not os.path.exists(pytest.__cached__):
        sys.dont_write_bytecode = False
        sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(folder)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_configure(config):
    """Gives the run a cache of its own, which its workers and child processes share."""
    config.addinivalue_line("markers", "sampled(count): a run takes that many of the cases that need no GPU")
    config.option.loadscopereorder = False  # pytest-xdist would start with the files that have the most tests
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


def unsampled(items):
    """Returns the cases of `sampled` tests that this run leaves out. A GPU runs all of its own."""
    tests = collections.defaultdict(list)
    for item in items:
        if (marker := item.get_closest_marker("sampled")) and not item.get_closest_marker("gpu"):
            tests[item.nodeid.partition("[")[0], marker.args[0]].append(item)
    return {item for (name, count), cases in tests.items() for item in set(cases) - set(sampled(cases, count, name))}


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.gpu)
            item.add_marker(pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU and PyTorch for it"))
    yield  # the sample is drawn from what `-k` and `-m` have left
    left_out = unsampled(items)
    config.hook.pytest_deselected(items=list(left_out))
    places = {config.rootpath / "tests" / name: at for at, name in enumerate(LONG_FILES)}
    items[:] = sorted((it for it in items if it not in left_out), key=lambda it: places.get(it.path, len(places)))


def pytest_collection_finish(session):
    """Spares the garbage collector the million objects that PyTorch's import leaves."""
    gc.freeze()
    session.config.add_cleanup(gc.unfreeze)  # or Triton would report leaks at exit
    gc.set_threshold(20_000)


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
