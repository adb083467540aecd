"""Controls a stand-in driver, and reads what it has seen."""

import contextlib
import ctypes
import functools
import json
import secrets
from ctypes import c_char_p, c_int64, c_void_p
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from standin.foreign import ForeignArray


class Call(SimpleNamespace):
    """One entry of the journal. A launch has `parameters`: the bytes of each, as many as its binary declares."""

    def values(self):
        return [int.from_bytes(bytes(parameter), "little", signed=True) for parameter in self.parameters]


@dataclass(frozen=True)
class Machine:
    name: str
    file: str
    device_type: int  # DLPack's
    target: str
    load_call: str
    launch_call: str

    @functools.cached_property
    def _library(self):
        library = ctypes.CDLL(self.file)
        library.standin_take_journal.restype = c_char_p
        library.standin_create_context.restype = library.standin_create_stream.restype = c_void_p
        return library

    def array(self, values, device=0, dtype=None):
        return ForeignArray(np.asarray(values, dtype), (self.device_type, device))

    def configure(self, **settings):
        for name, value in settings.items():
            self._library.standin_set(name.encode(), c_int64(value))

    def be_a_new_model(self):
        """One for which no test has stored tuning results."""
        self.configure(model=secrets.randbits(31))

    def fail(self, name="", nth=1):
        """Fails the nth call from now that has this name, or any name. 0 fails none."""
        self._library.standin_fail(name.encode(), nth)

    def journal(self):
        """The calls since it was last read. Any misuse of the driver among them fails the test."""
        calls = [Call(**json.loads(line)) for line in self._library.standin_take_journal().splitlines()]
        misuses = [call for call in calls if hasattr(call, "misuse")]
        assert not misuses, misuses[:3]
        return calls

    def launches(self):
        return [call for call in self.journal() if hasattr(call, "kernel")]

    def live(self):
        self._library.standin_count(counts := (c_int64 * 3)())
        return SimpleNamespace(allocations=counts[0], events=counts[1], modules=counts[2])

    def thread_state(self):
        self._library.standin_thread_state(state := (c_int64 * 2)())
        return tuple(state)

    def create_context(self, device=0):
        return self._library.standin_create_context(device)

    def destroy_context(self, context):
        self._library.standin_destroy_context(c_void_p(context))

    def create_stream(self, context, green=False):
        stream = self._library.standin_create_stream(c_void_p(context))
        if green:
            self._library.standin_make_green(c_void_p(stream))
        return stream

    def pause(self, stream):
        self._library.standin_pause(c_void_p(stream))

    def run_waiting(self, stream):
        """Runs the launches that the stream has captured, or has queued since it was paused."""
        self._library.standin_run_waiting(c_void_p(stream))

    @contextlib.contextmanager
    def current(self, context):
        self._library.standin_push(c_void_p(context))
        try:
            yield context
        finally:
            self._library.standin_pop()

    @contextlib.contextmanager
    def capturing(self, stream):
        self._library.standin_capture(c_void_p(stream), 1)
        try:
            yield
        finally:
            self._library.standin_capture(c_void_p(stream), 0)


CUDA = Machine("cuda", "libcuda.so.1", 2, "cuda:90", "cuLibraryLoadData", "cuLaunchKernelEx")
HIP = Machine("hip", "libamdhip64.so.7", 10, "hip:gfx942", "hipModuleLoadData", "hipModuleLaunchKernel")
