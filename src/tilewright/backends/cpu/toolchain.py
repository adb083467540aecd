"""Finds and runs the system's C compiler."""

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
# The levels of x86-64 by their instructions, since GCC knows their names only from version 11 on.
_V2 = "-march=x86-64 -msse4.2 -mpopcnt"
_V3 = f"{_V2} -mavx2 -mbmi -mbmi2 -mf16c -mfma -mlzcnt -mmovbe"
_V4 = f"{_V3} -mavx512f -mavx512bw -mavx512cd -mavx512dq -mavx512vl -mprefer-vector-width=512"
_LEVELS = {"x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}


def command() -> tuple[str, ...]:
    """Returns the compiler's path and the flags that CC adds, or nothing if there is no compiler."""
    try:
        given = shlex.split(os.environ.get("CC", ""))
    except ValueError:  # an unclosed quote
        return ()
    for words in [given] if given else [["cc"], ["gcc"], ["clang"]]:
        if found := shutil.which(words[0]):
            return os.path.abspath(found), *words[1:]
    return ()


def missing() -> str:
    """Returns why there is no compiler, or an empty string."""
    if command():
        return ""
    if given := os.environ.get("CC", "").strip():
        return f"there is no C compiler at {given!r}, which is the value of CC. Correct that variable, or unset it."
    return "there is no C compiler. Install gcc or clang, or set CC."


def _run(words: list[str], text: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(words, input=text, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CompileError(f"the C compiler {words[0]} cannot be run: {error.strerror}. Check CC.") from None


@functools.lru_cache(maxsize=16)
def version(compiler: tuple[str, ...]) -> str:
    """Returns the compiler's `__VERSION__` and the flags that CC adds."""
    macros = _run([*compiler, "-dM", "-E", "-xc", os.devnull]).stdout
    found = [line for line in macros.splitlines() if line.startswith("#define __VERSION__ ")]
    return " ".join([*(line.split(maxsplit=2)[2] for line in found), *compiler[1:]])


def build(source: str, architecture: str, fuse: bool) -> bytes:
    """Compiles C to a shared library. `fuse` lets multiplies and adds become one instruction."""
    compiler = command()
    instructions = _LEVELS.get(architecture, f"-march={architecture}").split()
    flags = [*_FLAGS, *instructions, f"-ffp-contract={'fast' if fuse else 'off'}"]
    flags += _GCC_FLAGS * ("clang" not in version(compiler).lower())
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        # It runs in the caller's folder, to which any path in CC is relative, as in "ccache ./mycc".
        done = _run([*compiler, *flags, "-xc", "-", "-o", os.path.join(folder, "kernel.so"), "-lm"], source)
        if done.returncode:
            raise CompileError(f"{compiler[0]} failed with status {done.returncode}:\n{done.stderr[:1500]}")
        return Path(folder, "kernel.so").read_bytes()
