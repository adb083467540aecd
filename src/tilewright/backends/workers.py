"""Child processes for compiling many kernels at once. Threads do not suffice, since Triton's frontend holds the GIL.

A kernel cannot be pickled, so a worker is forked once its parent has all the sources, and is sent only their numbers.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn

from ..errors import CompileError
from ..plan.binary import Binary

_PATIENCE_SECONDS = 600  # for one binary. A child can hang on a lock that another thread held when it was forked.
_parent_ends: weakref.WeakSet[Connection] = weakref.WeakSet()


def _close_parent_ends() -> None:
    """A worker leaves when its pipe ends, so no other child may keep that open."""
    for connection in list(_parent_ends):
        connection.close()


os.register_at_fork(after_in_child=_close_parent_ends)


def _serve(connection: Connection, jobs: Sequence[Callable[[], Binary]]) -> NoReturn:
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # what Ctrl-C means is for the parent to say
        gc.freeze()  # the parent's garbage may hold a device's resources, which a child must not touch
        sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
        while True:
            job = jobs[connection.recv()]
            try:
                connection.send(job())
            except CompileError as error:
                connection.send(error)
    finally:
        os._exit(0)


class Worker:
    """A child that runs jobs by their numbers. If it is lost, this process runs them instead."""

    def __init__(self, jobs: Sequence[Callable[[], Binary]]) -> None:
        self._jobs, self._pid = jobs, 0
        with contextlib.suppress(OSError, RuntimeError), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
            self._connection, theirs = Pipe()
            _parent_ends.add(self._connection)
            with theirs:
                self._pid = os.fork() or _serve(theirs, jobs)

    def run(self, number: int) -> Binary:
        answer: Binary | CompileError | None = None
        if self._pid:
            with contextlib.suppress(OSError, EOFError):
                self._connection.send(number)
                answer = self._connection.recv() if self._connection.poll(_PATIENCE_SECONDS) else None
        if isinstance(answer, CompileError):
            raise answer
        if answer is None:
            self.stop()
        return answer or self._jobs[number]()

    def stop(self) -> None:
        if self._pid:
            with contextlib.suppress(OSError):  # the program may reap all children itself
                if not os.waitpid(self._pid, os.WNOHANG)[0]:
                    os.kill(self._pid, signal.SIGKILL)
                    os.waitpid(self._pid, 0)
            self._connection.close()
            self._pid = 0
