"""Every exception and warning that Tilewright raises."""

import builtins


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
