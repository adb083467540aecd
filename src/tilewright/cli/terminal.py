"""What the subcommands share: declaring themselves, and printing."""

from __future__ import annotations

import argparse
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TextIO, TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], int | None], doc: str
) -> argparse.ArgumentParser:
    """Adds a subcommand and returns its parser. The first line of `doc` goes into the list of commands."""
    doc = inspect.cleandoc(doc)
    parser = commands.add_parser(
        name, help=doc.partition("\n")[0], description=doc, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.set_defaults(run=run, parser=parser)
    return parser


def _write(stream: TextIO, text: str) -> None:
    """Prints with escapes, since names from users' files must neither drive the terminal nor fail to encode."""
    visible = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    encoding = stream.encoding or "utf-8"
    print(visible.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def show(text: str) -> None:
    """Prints what was asked for, on stdout."""
    _write(sys.stdout, text)


def say(text: str) -> None:
    """Prints progress or an error, on stderr."""
    _write(sys.stderr, text)


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def size(count: float) -> str:
    """Returns a number of bytes in the largest unit that suits it."""
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.{unit != 'B':d}f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def table(rows: Iterable[Sequence[object]], indent: str = "") -> str:
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
