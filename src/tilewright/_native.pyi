from collections import abc
from contextvars import ContextVar
from typing import Any

MAX_PLANS: int
MISSING: object  # what a check on Python state expects where there must be no value
# The recorder of the trace in progress. While it is set, a call goes to the function's `_inline`.
recorder: ContextVar[Any]

class CallAgain(Exception):
    """A miss raises it to have the call from Python start over. Nothing may have run."""

class Function:
    configuration: str
    generation: int
    address: int
    is_tuned_ahead: bool
    @staticmethod
    def declare(bundle: bytes, owner: object | None, /) -> Function: ...
    def advance(self) -> None: ...
    def extend(self, bundle: bytes, /) -> None: ...
    def configured(self, text: str, /) -> Function: ...
    def forward_to(self, holder: Function | None, /) -> None: ...
    def take_specs_from(self, front: Function, /) -> None: ...
    def describe_call(
        self, values: list[Any], state: State | None, /
    ) -> tuple[list[Any], tuple[int, int, int], list[tuple[int, object]], list[object]]: ...

class State:
    def __init__(
        self,
        checks: tuple[object, ...],
        members: tuple[object, ...],
        plans: Function | None,
        serves_c: bool,
        tensors: object = None,
        /,
    ) -> None: ...
    def holds(self) -> bool: ...

class Bundle:
    @staticmethod
    def read(bundle: bytes, /) -> Bundle: ...
    @staticmethod
    def open(path: bytes, /) -> Bundle: ...
    def interfaces(self) -> list[tuple[str, str, list[tuple[str, str]]]]:
        """Returns each function's name and doc, and the name and kind of each of its parameters."""
    def find(self, name: str, /) -> Function: ...

class Callable:
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

class Session:
    index: int
    target: str
    model: str
    multiprocessors: int
    cache_bytes: int
    driver_version: int
    def __init__(self, device_type: int, index: int, stream: int, /) -> None: ...
    def runs(self, target: str, /) -> bool: ...
    def load(self, bundle: bytes, /) -> None: ...
    def capturing(self) -> bool: ...
    def allocate(self, size: int, /) -> int: ...
    def release(self, address: int, /) -> None: ...
    def clear(self, address: int, size: int, /) -> None: ...
    def copy(self, to: int, source: int, size: int, /) -> None: ...
    def synchronize(self) -> None: ...
    def call(
        self,
        function: Function,
        values: list[Any],
        places: list[tuple[int, int]],
        take_result: abc.Callable[[Any], Any],
        flush: tuple[int, int] | None,
        /,
    ) -> tuple[Any, float, list[tuple[str, str, float]]]:
        """Calls a function as a C program does, and waits for it.

        The arrays in `values` give only shapes: `places` has the address on the device and the packed dtype of each.
        `take_result` gets the result, with each tensor as a `TensorInfo` whose memory is freed afterwards. With
        `flush`, an address and a size, each launch is timed alone after that memory is cleared. Returns what
        `take_result` did, the call's seconds, and the label, kernel and seconds of each timed launch.
        """
    def captured(self, function: Function, /) -> list[Any]:
        """Returns a `TensorInfo` for each tensor that a bundle holds for the function, as it is on this device."""
    def run(self, trial: Function, /) -> None: ...
    def time(self, trial: Function, /) -> float: ...

def are_alike(a: object, b: object, /) -> bool: ...
def attach(
    callable: Callable, function: Function, states: object, names: tuple[str, ...], positional: int, /
) -> None: ...
def divert(callable: Callable, gradients: bool, autocast: bool, /) -> None:
    """Has the calls that need gradients, or those under `torch.autocast`, go to the method `_diverted`."""

def describe_array(array: object, /) -> tuple[Any, tuple[int, int, int]] | str:
    """Returns its `TensorInfo` and its place, or why it cannot be an argument."""

def check_front(front: bytes, /) -> None:
    """Checks all of a bundle that comes before its constants."""

def read_container(path: bytes, /) -> bytes:
    """Checks a whole file, and returns what comes before its constants."""

def sections(bundle: bytes, /) -> tuple[bytes, bytes]: ...
def device_types() -> list[int]: ...
def load_driver(path: str, /) -> None: ...
