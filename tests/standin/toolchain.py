"""The C++ compiler, with the CUDA and HIP headers that Triton's wheel carries."""

import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

_BACKENDS = Path(find_spec("triton").origin).parent / "backends"
_FLAGS = ["-std=c++17", "-Wall", "-D__HIP_PLATFORM_AMD__"]
_FLAGS += [f"-isystem{_BACKENDS / vendor / 'include'}" for vendor in ("nvidia", "amd")]


def compile_cpp(*arguments):
    command = [os.environ.get("CXX", "c++"), *_FLAGS, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)
