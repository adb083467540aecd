"""The C++ compiler, with the CUDA and HIP headers that Triton's wheel carries."""

import functools
import hashlib
import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import filelock
from standin.machine import CUDA, HIP

COMPILER = os.environ.get("CXX", "c++")
_BACKENDS = Path(find_spec("triton").origin).parent / "backends"
_FLAGS = ["-std=c++17", "-Wall", "-D__HIP_PLATFORM_AMD__"]
_FLAGS += [f"-isystem{_BACKENDS / vendor / 'include'}" for vendor in ("nvidia", "amd")]


def compile_cpp(*arguments):
    command = [COMPILER, *_FLAGS, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def built_once(settings, sources, make):
    """The folder that `make` has filled, in whichever of the run's processes came first."""
    contents = (path.read_bytes() for path in sorted(sources) if path.is_file())
    digest = hashlib.sha256(b"".join([repr(settings).encode(), *contents]))
    folder = Path(os.environ["TILEWRIGHT_TEST_CACHE"], "built", digest.hexdigest()[:16])
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            (folder / "complete").touch()
    return folder


@functools.cache
def drivers():
    """The folder of the stand-ins."""
    sources = Path(__file__).with_name("driver")

    def make(folder):
        for machine in (CUDA, HIP):
            source = sources / f"{machine.name}.cpp"
            built = compile_cpp("-shared", "-fPIC", "-pthread", source, "-o", folder / machine.file)
            assert built.returncode == 0, built.stderr

    return built_once((COMPILER, _FLAGS), sources.iterdir(), make)
