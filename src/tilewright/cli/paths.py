"""`tilewright paths`: tells a C or C++ build where the runtime's headers and library are."""

from __future__ import annotations

import os
import shlex
import sys
from argparse import Namespace
from pathlib import Path

from .. import _native
from .terminal import Commands, command, show, table

_OPTIONS = {
    "cflags": "the compiler's flags",
    "libs": "the linker's flags, with a run path",
    "include": "the folder of tilewright.h and tilewright.hpp",
    "lib": "the folder of libtilewright.so",
    "cmake": "the value for -Dtilewright_DIR",
    "pkgconfig": "the value for PKG_CONFIG_PATH",
}


def prefix() -> Path:
    """Returns the folder of the native files. In an editable installation it is not that of the Python ones."""
    return Path(_native.__file__).parent


def register(commands: Commands) -> None:
    parser = command(
        commands,
        "paths",
        _paths,
        """print flags and folders for compilers, CMake and pkg-config

          cc main.c $(tilewright paths --cflags --libs)
          cmake -B build -Dtilewright_DIR="$(tilewright paths --cmake)"

        With no option it lists them all. A flag that holds a space is quoted for the shell.""",
    )
    for name, text in _OPTIONS.items():
        parser.add_argument(f"--{name}", dest="wanted", action="append_const", const=name, help=text)


def _paths(options: Namespace) -> None:
    include, lib = prefix() / "include", prefix() / "lib"
    values = {
        "cflags": shlex.join([f"-I{include}"]),
        "libs": shlex.join([f"-L{lib}", "-Xlinker", f"-rpath={lib}", "-ltilewright"]),
        "include": include,
        "lib": lib,
        "cmake": lib / "cmake" / "tilewright",
        "pkgconfig": lib / "pkgconfig",
    }
    if not options.wanted:
        return show(table(values.items()))
    # As bytes, since a build needs the exact path whatever the terminal's encoding.
    sys.stdout.buffer.write(b" ".join(os.fsencode(str(values[name])) for name in options.wanted) + b"\n")
