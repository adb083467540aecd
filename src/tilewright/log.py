"""All that Tilewright tells the user besides errors: the log, warnings and a line of progress."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from types import FrameType

from .environment import switch
from .errors import TilewrightWarning

_PACKAGE = os.path.dirname(__file__) + os.sep


def log(message: str) -> None:
    """Writes a line to stderr if TILEWRIGHT_LOG is on."""
    if switch("TILEWRIGHT_LOG", False):
        sys.stderr.write(f"tilewright: {message}\n")


def _is_dynamo(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"


def warn(message: str) -> None:
    """Warns at the nearest line outside this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and (frame.f_code.co_filename.startswith(_PACKAGE) or _is_dynamo(frame)):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, TilewrightWarning, stacklevel=level)


@contextlib.contextmanager
def progress(title: str) -> Iterator[Callable[[str], None]]:
    """Shows a line while work goes on, on a terminal only. The function that it yields sets the line's detail."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda detail: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        task = display.add_task(title, total=None)
        yield lambda detail: display.update(task, description=f"{title}: {detail}")
