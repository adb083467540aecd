"""A test that takes `cuda`, `hip` or `gpu` runs in another process, where that stand-in plays the driver."""

import os
import pickle
import subprocess
import sys

import pytest
from processes import TESTS
from standin.machine import CUDA, HIP, Machine
from standin.toolchain import drivers


@pytest.fixture(scope="session")
def standin_server():
    first = {"LD_LIBRARY_PATH": drivers(), "PYTHONPATH": TESTS}
    paths = {name: os.pathsep.join(filter(None, (str(path), os.environ.get(name)))) for name, path in first.items()}
    command, environment = [sys.executable, "-m", "standin.server"], os.environ | paths | {"OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield server


@pytest.fixture
def cuda(standin_server):
    return CUDA


@pytest.fixture
def hip(standin_server):
    return HIP


@pytest.fixture(params=["cuda", "hip"])
def gpu(request, standin_server):
    return {"cuda": CUDA, "hip": HIP}[request.param]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    code = pyfuncitem.function.__code__
    arguments = {name: pyfuncitem.funcargs[name] for name in code.co_varnames[: code.co_argcount]}
    if not any(isinstance(value, Machine) for value in arguments.values()):
        return None
    server = pyfuncitem.funcargs["standin_server"]
    settings = {name: value for name, value in os.environ.items() if name.startswith("TILEWRIGHT_")}
    pickle.dump((f"standin.{pyfuncitem.path.stem}", code.co_name, arguments, settings), server.stdin)
    server.stdin.flush()
    if failure := pickle.load(server.stdout):
        pytest.fail(failure, pytrace=False)
    return True
