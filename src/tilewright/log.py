"""TILEWRIGHT_LOG and warnings."""

import os
import sys
import warnings

from .errors import TilewrightWarning

_PACKAGE = os.path.dirname(__file__) + os.sep


def log(message: str) -> None:
    if os.environ.get("TILEWRIGHT_LOG", "0") not in ("", "0"):
        sys.stderr.write(f"tilewright: {message}\n")


def warn(message: str) -> None:
    """Warns at the nearest line outside this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, TilewrightWarning, stacklevel=level)
