"""The versions of Triton that this folder was tested with."""

import functools

import triton

from ...log import warn

OLDEST, NEWEST = (3, 6), (3, 9)


def caution() -> str:
    """Returns a sentence to add to a message if the installed Triton is not a tested one, or else an empty string."""
    if OLDEST <= tuple(map(int, triton.__version__.split(".")[:2])) <= NEWEST:
        return ""
    oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
    return (
        f"Tilewright is tested with Triton {oldest} to {newest}, and this is {triton.__version__}. "
        f"Upgrade Tilewright, or install triton=={newest}.*."
    )


@functools.cache
def warn_if_untested() -> None:
    """Warns, once in a process, if kernels are compiled with an untested Triton."""
    if text := caution():
        warn(text)
