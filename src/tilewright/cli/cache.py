"""`tilewright cache`: shows, clears and exports what `store/cache.py` keeps."""

from __future__ import annotations

from argparse import Namespace

from ..errors import Error
from ..store import cache, tuning
from .terminal import Commands, command, counted, say, show, size, table


def register(commands: Commands) -> None:
    parser = command(
        commands,
        "cache",
        _show,
        """show or clear the cache, or export its tuning results

        TILEWRIGHT_CACHE_DIR moves the cache, and TILEWRIGHT_CACHE_LIMIT bounds its size.""",
    )
    actions = parser.add_subparsers(title="actions", metavar="ACTION")
    command(actions, "show", _show, "print its folder, its limit and what it holds (the default)")
    clear = command(actions, "clear", _clear, "remove its entries, and no other file in its folder")
    clear.add_argument("--only", choices=cache.KINDS, help="remove this kind of entry alone")
    export = command(actions, "export", _export, "write its tuning results to a file, for `build --tuning`")
    export.add_argument("file", metavar="FILE")


def _usage(kind: str) -> str:
    entries = cache.entries(kind)
    return f"{counted(len(entries), 'entry', 'entries')}, {size(sum(status.st_size for _, status in entries))}"


def _show(options: Namespace) -> None:
    held = [(kind, _usage(kind)) for kind in cache.KINDS]
    show(table([("folder", cache.folder()), ("limit", size(cache.size_limit())), *held]))


def _clear(options: Namespace) -> None:
    entries = [path for kind in ([options.only] if options.only else cache.KINDS) for path, _ in cache.entries(kind)]
    for path in entries:
        path.unlink(missing_ok=True)
    say(f"removed {counted(len(entries), 'entry', 'entries')} from {cache.folder()}")


def _export(options: Namespace) -> None:
    if not cache.entries("tuning"):
        raise Error(
            f"{cache.folder()} has no tuning results. Call the functions on the device to tune for, then export."
        )
    say(f"wrote {counted(tuning.export(options.file), 'tuning result')} to {options.file}")
