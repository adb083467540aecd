"""The system's C compiler."""

from __future__ import annotations

import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from ...errors import CompileError

# None of these changes what a NaN or an infinity does. The last four keep the build's folder out of the binary.
_FLAGS = """-O2 -ftree-vectorize -std=gnu11 -w -fwrapv -fno-strict-aliasing -fno-math-errno -fno-trapping-math
-fno-stack-protector -fPIC -shared -s -fno-ident -Wl,--build-id=none -Wl,--as-needed""".split()
# GCC would otherwise leave loops of unknown length scalar, and turn short copies into calls.
_GCC_FLAGS = ["-fvect-cost-model=dynamic", "-fno-tree-loop-distribute-patterns", "-fpeel-loops"]


def command() -> tuple[str, ...]:
    """Empty if there is no compiler."""
    given = shlex.split(os.environ.get("CC", ""))
    for words in [given] if given else [["cc"], ["gcc"], ["clang"]]:
        if found := shutil.which(words[0]):
            return found, *words[1:]
    return ()


@functools.cache
def version(compiler: tuple[str, ...]) -> str:
    macros = subprocess.run([*compiler, "-dM", "-E", "-xc", os.devnull], capture_output=True, text=True).stdout
    found = [line for line in macros.splitlines() if line.startswith("#define __VERSION__ ")]
    return " ".join([*(line.split(maxsplit=2)[2] for line in found), *compiler[1:]])


def build(source: str, architecture: str, fuse: bool) -> bytes:
    compiler = command()
    flags = [*_FLAGS, f"-march={architecture}", f"-ffp-contract={'fast' if fuse else 'off'}"]
    flags += ["-mprefer-vector-width=512"] * architecture.endswith("v4")
    flags += _GCC_FLAGS * ("clang" not in version(compiler).lower())
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        words = [*compiler, *flags, "-xc", "-", "-o", "kernel.so", "-lm"]
        done = subprocess.run(words, input=source, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise CompileError(f"{compiler[0]} failed with status {done.returncode}:\n{done.stderr[:1500]}")
        return Path(folder, "kernel.so").read_bytes()
