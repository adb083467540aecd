"""Any text as a C identifier, string or comment that means the same in C99 and in C++."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
    concept const const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast else
    enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid
    typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq
"""
# Of compilers and the C library, where a parameter might well have the same name.
_MACROS = "EOF I INFINITY M_E M_PI NAN NULL complex errno i386 imaginary linux noreturn stderr stdin stdout unix"
_RESERVED = re.compile(
    "|".join((*_KEYWORDS.split(), *_MACROS.split()))
    + r"|(tw|TW|TILEWRIGHT|DLPACK)_\w+|k?DL[A-Z]\w*|(u?int|char)\d+_t|[A-Z0-9_]+_(MAX|MIN|WIDTH)"
)


def spelled(text: str) -> str:
    """Returns text as part of an identifier. Compilers disagree on letters beyond ASCII, so those go by number."""
    numbered = re.sub(r"[^\x00-\x7f]", lambda match: f"u{ord(match[0]):04X}", text)
    return re.sub(r"[\W_]+", "_", numbered)


class Names:
    """Distinct identifiers for one scope."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def claim(self, text: str) -> str:
        """Returns an identifier like `text` that is neither reserved nor taken, and takes it."""
        name = re.sub(r"^(?=\d|_[A-Z]|$)", "n", spelled(text))
        stem, attempt = name.rstrip("_"), 0
        # A suffix cannot leave a reserved family such as `tw_`; a prefix can.
        if _RESERVED.fullmatch(f"{stem}_2"):
            name = stem = f"n_{stem}"
        while name in self._taken or _RESERVED.fullmatch(name):
            attempt += 1
            name = f"{stem}_{attempt if attempt > 1 else ''}"
        self._taken.add(name)
        return name


def string(text: str) -> str:
    """Returns a string literal. Octal escapes have a fixed length, and `?` could start a trigraph."""
    plain = set(range(32, 127)) - set(b'"\\?')
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in text.encode()) + '"'


def comment(text: str) -> str:
    """Returns a wrapped comment that nothing in the text can end early."""
    lines = []
    for line in text.expandtabs().splitlines():
        visible = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
        inert = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?\?)(?=[=/'()!<>-])", " ", visible)
        indent = " " * (len(inert) - len(inert.lstrip()))
        lines += textwrap.wrap(inert, 112, subsequent_indent=indent * 2, break_on_hyphens=False) or [""]
    if len(lines) == 1:
        return f"/** {lines[0]} */"
    return "\n".join(["/**", *(f" * {line}".rstrip() for line in lines), " */"])
