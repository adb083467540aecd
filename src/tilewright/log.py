"""All that Tilewright tells the user besides errors: the log, warnings and a line of progress."""

import contextlib
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType

from .environment import switch
from .errors import TilewrightWarning

_PACKAGE = os.path.dirname(__file__) + os.sep
_FIRST_LINE_SECONDS, _LONGEST_PAUSE_SECONDS = 3.0, 15.0  # of progress in a log
_is_quiet = ContextVar("is_quiet", default=False)
_is_in_a_job = ContextVar("is_in_a_job", default=False)  # whose progress is being shown

Report = Callable[[str], None]  # sets the detail of a line of progress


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
def _with(flag: ContextVar[bool], value: bool) -> Iterator[None]:
    token = flag.set(value)
    try:
        yield
    finally:
        flag.reset(token)


def silenced(is_quiet: bool) -> contextlib.AbstractContextManager[None]:
    """Shows neither progress nor notices while it is entered, if `is_quiet`."""
    return _with(_is_quiet, is_quiet)


def _is_wanted() -> bool:
    return bool(sys.stderr) and not _is_quiet.get() and switch("TILEWRIGHT_PROGRESS", True)


def _write(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the log's reader has gone, which is no reason to stop
        print(f"tilewright: {text}", file=sys.stderr, flush=True)


def notice(message: str) -> None:
    """Tells at once of something about a job's progress, on a terminal or in a log."""
    if _is_wanted():
        _write(message)


@contextlib.contextmanager
def _on_a_terminal(title: str) -> Iterator[Report]:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        task = display.add_task(title, total=None)
        yield lambda detail: display.update(task, description=f"{title}: {detail}")


@contextlib.contextmanager
def _in_a_log(title: str) -> Iterator[Report]:
    """Writes whole lines at growing intervals. A thread does that, since one step of the work may take long."""
    start, ended, latest = time.monotonic(), threading.Event(), [title]

    def write(text: str) -> None:
        _write(f"[{time.monotonic() - start:.0f} s] {text}")

    def repeat() -> None:
        pause = _FIRST_LINE_SECONDS
        while not ended.wait(pause):
            write(latest[0])
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)

    def report(detail: str) -> None:
        latest[0] = f"{title}: {detail}"

    writer = threading.Thread(target=repeat, name="tilewright-progress", daemon=True)
    with contextlib.suppress(RuntimeError):  # no thread starts once the interpreter is ending
        writer.start()
    try:
        yield report
    finally:
        ended.set()
    if time.monotonic() - start > _FIRST_LINE_SECONDS:
        write(f"{title}: done")


@contextlib.contextmanager
def progress(title: str, in_logs: bool = True) -> Iterator[Report]:
    """Shows how work goes on: in one line on a terminal, and with `in_logs` in a pipe or a file too, if it takes long.

    Work that is part of another job shows nothing of its own.
    """
    is_terminal = bool(sys.stderr and sys.stderr.isatty())
    if _is_in_a_job.get() or not (_is_wanted() and (is_terminal or in_logs)):
        yield lambda detail: None
        return
    with (_on_a_terminal if is_terminal else _in_a_log)(title) as report, _with(_is_in_a_job, True):
        yield report
