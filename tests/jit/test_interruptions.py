"""A first call that is interrupted, or forked from, leaves the next call working."""

import contextlib
import sys

import numpy as np
import pytest
from processes import run_python
from tracing import affine

import tilewright as tw

X = np.ones(3, np.float32)


def test_an_interrupt_at_any_line_of_the_recording_leaves_the_thread_usable():
    torch = pytest.importorskip("torch")
    files = ("trace/run.py", "hooks.py", "torch/overrides.py", "contextlib.py", "jit/versions.py")

    def interrupt_at(count):
        def hook(frame, event, arg):
            nonlocal count
            if frame.f_code.co_filename.endswith(files) and event == "line" and (count := count - 1) == 0:
                raise KeyboardInterrupt
            return hook

        function = tw.function(lambda x: x.shape[0] + 1)
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(hook)
            function(X)
            sys.settrace(None)
        assert function(X) == 4 and torch.ones(2).sum().item() == 2
        return count > 0

    assert next(count for count in range(1, 5000) if interrupt_at(count)) > 100
    assert tw.function(lambda x: affine(x, 2, 0))(X)[0] == 2
    assert not torch.overrides._get_current_function_mode_stack()


def test_a_child_forked_during_the_first_call_can_call(tmp_path):
    source = """
        import faulthandler, os, threading, time
        import numpy as np
        import tilewright as tw

        def call():
            return tw.function(lambda x: x.shape[0])(np.ones(2, np.float32))

        (thread := threading.Thread(target=call)).start()
        children = []
        while thread.is_alive() and len(children) < 3:
            time.sleep(0.01)
            if not (pid := os.fork()):
                faulthandler.dump_traceback_later(40, exit=True)
                os._exit(int(call() != 2))
            children.append(pid)
        print(*(os.waitpid(pid, 0)[1] for pid in children))
    """
    statuses, errors = run_python(tmp_path / "script.py", source)
    assert set(statuses.split()) == {"0"}, errors
