"""Every exception and warning that Tilewright raises."""

import builtins
from typing import NoReturn


class Error(Exception):
    """The base of Tilewright's exceptions."""


class ArgumentError(Error, TypeError, ValueError):
    """An argument is of a kind that cannot be used, or is on the wrong device."""


class RefusedError(Error, ValueError):
    """A function's host code refuses these arguments."""


class NoPlanError(Error):
    """A bundle has no plan for these arguments."""


class LimitError(Error, ValueError):
    """An integer overflows, or a limit of the device or of Tilewright is passed."""


class BundleError(Error, ValueError):
    """A bundle or a file of tuning results cannot be read."""


class DeviceError(Error, RuntimeError):
    """A driver is missing or has failed."""


class OutOfMemoryError(Error, MemoryError):
    """An allocation has failed."""


class TraceError(Error, TypeError):
    """Host code does something that a plan cannot record."""


class CompileError(Error):
    """A kernel cannot be compiled for a target."""


class OutOfResourcesError(CompileError, LimitError):
    """A compiled kernel needs more of something than its target's traits allow."""


class TuningError(Error):
    """None of a function's candidates works."""


class TilewrightWarning(UserWarning):
    """The category of Tilewright's warnings."""


_BY_STATUS: dict[int, type[Error]] = {
    1: ArgumentError,
    2: RefusedError,
    3: NoPlanError,
    4: LimitError,
    5: BundleError,
    6: DeviceError,
    7: OutOfMemoryError,
}
_refusals: dict[type, type[Error]] = {}


def raise_out_of_memory(message: bytes, cause: BaseException) -> NoReturn:
    """Raises for an array library that could not allocate. What is raised is of the library's own class too."""
    kind = type(cause)
    is_shortage = isinstance(cause, MemoryError) or "OutOfMemory" in kind.__name__
    # PyTorch's CPU allocator raises a plain RuntimeError.
    if not is_shortage and not any(words in str(cause) for words in ("allocate memory", "out of memory", "too big")):
        raise cause
    # NumPy's and CuPy's classes take other arguments than a message.
    base = MemoryError if isinstance(cause, MemoryError) else kind
    both = OutOfMemoryError if base is MemoryError else type("OutOfMemoryError", (OutOfMemoryError, base), {})
    raise both(f"{message.decode(errors='replace')}: {cause}") from None


def from_status(status: int, message: bytes, raised: str) -> Error:
    """The exception for a failure in the runtime. `raised` is the class with which saved host code refused."""
    chosen = _BY_STATUS.get(status, Error)
    original = getattr(builtins, raised, None)
    if isinstance(original, type) and issubclass(original, Exception) and not issubclass(chosen, original):
        try:
            chosen = _refusals.setdefault(original, type(raised, (chosen, original), {}))
            return chosen(message.decode(errors="replace"))
        except TypeError:  # a class, such as UnicodeError's children, that needs other arguments
            chosen = RefusedError
    return chosen(message.decode(errors="replace"))
