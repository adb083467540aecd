"""Tuning results in the cache, and in the files that carry them to other machines."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Callable
from typing import Any

from ..errors import BundleError
from ..plan.tuning import Labels, Subject, Timing, TuningKey, TuningResult
from . import cache
from .files import write_whole
from .identity import identity

FORMAT_VERSION = 1
_MAX_FILE_BYTES = 64 * 2**20

# The first release did not write whether an entry was an operator's. These operators had a choice then, with this name
# and labels of this form, which tells their entries from those of a user's function with the same name.
_PRODUCTS = "addmm addmv bmm gated_linear gemm linear matmul mm norm_linear scaled_mm".split()
_FIRST_RELEASE_CHOICES = {
    **dict.fromkeys(_PRODUCTS, ("tiles", r"\d+x\d+x\d+")),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), ("tiles", r"\((\d+, ){6}'\w+'\)")),
    **dict.fromkeys(("scaled_dot_product_attention", "varlen_attn"), ("tiling", r"Tiling\(rows=\d+, keys=.*\)")),
}


def _to_json(result: TuningResult) -> dict[str, Any]:
    return {
        **dataclasses.asdict(result.key.subject),
        "model": result.key.model,
        "bucket": result.key.bucket,
        "winner": dict(result.winner),
        "table": [{"choices": dict(t.labels), "seconds": t.seconds, "problem": t.problem} for t in result.table],
    }


def _typed(value: object, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"{value!r} should be of type {kind.__name__}")
    return value


def _labels(choices: object) -> Labels:
    return tuple((name, _typed(label, str)) for name, label in _typed(choices, dict).items())


def _was_an_operator(name: str, candidates: list[Labels]) -> bool:
    """Whether an entry that the first release wrote is an operator's."""
    if name not in _FIRST_RELEASE_CHOICES:
        return False
    choice, form = _FIRST_RELEASE_CHOICES[name]
    return any(dict(labels).keys() == {choice} and re.fullmatch(form, labels[0][1]) for labels in candidates)


def _from_json(entry: dict[str, Any]) -> TuningResult:
    name, digest, signature, target = (_typed(entry[key], str) for key in ("name", "identity", "signature", "target"))
    bucket = tuple(_typed(size, int) for size in _typed(entry["bucket"], list))
    table = tuple(Timing(_labels(row["choices"]), row["seconds"], row["problem"]) for row in entry["table"])
    winner, first_release = _labels(entry["winner"]), "library" not in entry
    if first_release:
        library = _was_an_operator(name, [winner, *(row.labels for row in table)])
    else:
        library = _typed(entry["library"], bool)
    key = TuningKey(Subject(name, digest, signature, target, library), _typed(entry["model"], str), bucket)
    return TuningResult(key, winner, table, by_name=first_release and not library)


def stored(key: TuningKey, toolchain: str) -> TuningResult | None:
    """Returns the result that the disk cache has for a key and a compiler's version, if any."""
    content = cache.read("tuning", identity(key, toolchain))
    return None if content is None else _from_json(json.loads(content))


def fetch(key: TuningKey, toolchain: str, tune: Callable[[], TuningResult]) -> TuningResult:
    """Returns the cached result, or tunes and stores it. Of the processes that share a cache, only one tunes."""
    content = cache.fetch("tuning", identity(key, toolchain), lambda: json.dumps(_to_json(tune())).encode())
    return _from_json(json.loads(content))


def export(path: str | os.PathLike[str]) -> int:
    """Writes the cache's results, the most recently used for each key, and returns their number."""
    contents = (cache.read("tuning", entry.name) for entry, _ in cache.entries("tuning"))
    results = {}
    for entry in map(json.loads, filter(None, contents)):  # each goes out as it is, whichever release wrote it
        key = _from_json(entry).key
        results[key.anonymous() if key.subject.library else key] = entry
    entries = [results[key] for key in sorted(results, key=repr)]
    document = {"tilewright_tuning": FORMAT_VERSION, "results": entries}
    write_whole(path, json.dumps(document, indent=1).encode() + b"\n")
    return len(results)


def read_file(path: str | os.PathLike[str]) -> list[TuningResult]:
    """Returns the results in a file that `export` wrote."""
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise ValueError("it is past the limit of 64 MiB")
        document = json.loads(content)
        if document["tilewright_tuning"] != FORMAT_VERSION:
            raise ValueError(
                f"it has format {document['tilewright_tuning']}, and this Tilewright reads {FORMAT_VERSION}"
            )
        return [_from_json(entry) for entry in document["results"]]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it lacks the field {error}" if isinstance(error, KeyError) else error
        raise BundleError(
            f"{os.fspath(path)} cannot be read as tuning results: {cause}. `tilewright cache export` writes them."
        ) from None
