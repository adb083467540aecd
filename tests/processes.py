"""Runs Python in a fresh process that can import the tests' helpers."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

TESTS = Path(__file__).parent


def start_python(script, source, *args, **environment):
    """Kernels need a file, so the source is written to `script` first."""
    Path(script).write_text(textwrap.dedent(source))
    search = os.pathsep.join(filter(None, (str(TESTS), os.environ.get("PYTHONPATH"))))
    return subprocess.Popen(
        [sys.executable, str(script), *map(str, args)],
        env=os.environ | {"PYTHONPATH": search} | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """Its output and its error output. It must succeed."""
    output, errors = process.communicate(timeout=240)
    assert process.returncode == 0, f"exit status {process.returncode}\n{output}\n{errors}"
    return output, errors


def run_python(script, source, *args, **environment):
    return finish(start_python(script, source, *args, **environment))
