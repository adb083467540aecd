"""Reads the environment variables that turn something on or off, so that all of them take the same words."""

import os

from .errors import ArgumentError

SWITCH_WORDS = dict.fromkeys(("on", "true", "yes"), True) | dict.fromkeys(("off", "false", "no"), False)


def switch(name: str, default: bool) -> bool:
    """Returns whether the variable `name` is on. A whole number is on unless it is 0."""
    text = os.environ.get(name, "").strip().lower()
    if text.isdecimal():
        return int(text) != 0
    if text and text not in SWITCH_WORDS:
        raise ArgumentError(f"{name} is {text!r}. Give on or off.")
    return SWITCH_WORDS.get(text, default)
