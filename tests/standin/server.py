"""Runs each test in a fork of one process, which finds the stand-ins first on its library path.

So a test starts with no driver open and no kernel loaded, yet pays for no import. A crash fails that test alone.
"""

import importlib
import os
import pickle
import signal
import sys
import traceback
import warnings

from standin.machine import Machine

import tilewright as tw


def _described(error):
    """Assertions are not rewritten here, so a bare one is followed by its local variables."""
    text = "".join(traceback.format_exception(error))
    if isinstance(error, AssertionError) and not error.args:
        frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
        text += "".join(f"  {name} = {value!r:.400}\n" for name, value in frame.f_locals.items())
    return text


def in_fork(body):
    """Returns the text of its failure, which is empty for a success."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(200)
            body()
        except BaseException as error:
            os.write(writing, _described(error).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        failure = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return failure or (f"the process ended with status {status}" if status else "")


def _run(test, arguments, environment):
    def body():
        os.environ.update(environment)
        test(**arguments)
        for machine in arguments.values():
            if isinstance(machine, Machine):
                machine.journal()

    return in_fork(body)


def _serve():
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    warnings.simplefilter("error", tw.TilewrightWarning)
    tw.targets()
    while sys.stdin.buffer.peek(1):
        module, name, arguments, environment = pickle.load(sys.stdin.buffer)
        pickle.dump(_run(getattr(importlib.import_module(module), name), arguments, environment), answers)


if __name__ == "__main__":
    _serve()
