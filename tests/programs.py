"""Builds C and C++ programs against the installed runtime, and runs them with Python out of reach."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tilewright import _native

PREFIX = Path(_native.__file__).parent
STRICT = ["-Wall", "-Wextra", "-pedantic-errors", "-Werror", f"-I{PREFIX / 'include'}"]
LINK = [f"-L{PREFIX / 'lib'}", f"-Wl,-rpath,{PREFIX / 'lib'}", "-ltilewright", "-ldl"]
C_COMPILERS = [name for name in ("cc", "clang") if shutil.which(name)]
TILEWRIGHT = [sys.executable, "-m", "tilewright"]
CMAKE = shutil.which("cmake", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
needs_cmake = pytest.mark.skipif(not CMAKE, reason="needs CMake")


def run(*command, **options):
    """Its output. It must succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", timeout=240, **options)
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def compile_program(source, output, *flags):
    compiler = ["cc", "-std=c99"] if Path(source).suffix == ".c" else ["c++", "-std=c++17", "-pthread"]
    run(*compiler, *STRICT, source, *flags, *LINK, "-o", output)
    return output


def run_alone(program, *arguments, **options):
    """With no PATH, home or cache: only what finds the GPU is kept."""
    kept = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES") if name in os.environ}
    return run(program, *arguments, env=kept | {"PATH": "/nonexistent"}, cwd="/", **options)
